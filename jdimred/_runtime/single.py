"""Run a core function on one table, wherever it lies and however large it is."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from scipy.sparse import issparse

from jdimred._numerics import hardware
from jdimred._numerics.tables.rows import Rows
from jdimred._runtime import buckets, calls, forks, memory, placement, threads
from jdimred._runtime.placement import FLOAT32, FLOAT64, AnyArray
from jdimred._runtime.tables import blas_rows, host_rows, shards, sparse_rows

# Of a derived matrix: a temporary, the result, and its copy on the host.
_COPIES = 3


@dataclass(frozen=True)
class Dataset:
    """A table with optional class codes and weights, one a row, on the host.

    The table may be a CSR array. For a stream it is a stand-in, and ``moments`` has the rest.
    """

    x: AnyArray
    labels: np.ndarray | None = None
    weights: np.ndarray | None = None
    moments: Any = None

    @property
    def n_present(self) -> int:
        return self.x.shape[0] if self.weights is None else int(np.count_nonzero(self.weights))

    def present(self) -> np.ndarray:
        """The rows that have weight, on the host. Of a sparse table, only the first of them."""
        x: Any = self.x if issparse(self.x) else placement.to_numpy(self.x)
        x = x if self.weights is None else x[self.weights != 0]
        return x[: max((1 << 24) // x.shape[1], 2)].toarray() if issparse(x) else x


@dataclass(frozen=True)
class Job:
    """A call of a core ``fit``, and the shape to which host data is padded for it.

    ``shiftable`` says that moving all rows by a vector only moves the model's locations.
    ``largest_factorisation`` is the order of the largest matrix that LAPACK is expected to see,
    and ``width`` the number of kernel values a row. ``windowed`` says that the fit reads `Rows`.
    """

    fit: Any
    settings: calls.Settings
    shape: tuple[int, int]
    shiftable: bool = True
    largest_factorisation: int = 0
    width: int = 0
    windowed: bool = True
    sparse: bool = False

    @property
    def cells(self) -> int:
        return self.shape[0] * max(self.shape[1], self.width)

    def having(self, **settings: Any) -> "Job":
        return replace(self, settings=self.settings | settings)

    def dtype(self, x: AnyArray) -> np.dtype:
        """The dtype that ``x`` is worked on in."""
        return self.settings.get("dtype") or placement.result_dtype(x)

    def sharing_cores(self) -> AbstractContextManager[None]:
        """The context in which LAPACK has threads only if its matrices can use them."""
        return threads.serial_lapack(hardware.on_cpu() and 32 < self.largest_factorisation <= 512)

    def run(self, arguments: tuple[Any, ...], weights: Any, stacked: bool = False) -> Any:
        members = len(arguments[0]) if stacked else 1
        effort = calls.effort_for(members * self.cells)
        return calls.call(
            self.fit,
            *arguments,
            weights=weights,
            settings=self.settings,
            stacked=stacked,
            effort=effort,
        )

    def arguments(self, x: Any, labels: Any) -> tuple[Any, ...]:
        return (x, labels) if "n_classes" in self.settings else (x,)


def on_device_of(x: AnyArray) -> AbstractContextManager[Any]:
    """The context in which work goes to, and is tuned for, the device that holds ``x``."""
    if isinstance(x, jax.Array) and len(x.devices()) == 1:
        return jax.default_device(next(iter(x.devices())))
    return nullcontext()


def must_narrow(*dtypes: np.dtype) -> bool:
    return FLOAT64 in dtypes and not hardware.has_float64()


def narrowed(x: AnyArray, offset: np.ndarray) -> np.ndarray:
    """``x - offset`` in float32, subtracted in float64 so that a far origin costs no digits."""
    return np.subtract(x, offset, out=np.empty(x.shape, FLOAT32), casting="unsafe")


def centre(data: Dataset, shiftable: bool) -> np.ndarray:
    """A point amid the present rows, or the origin for a method that a shift would change."""
    x = np.asarray(data.x)
    present = np.arange(len(x)) if data.weights is None else np.flatnonzero(data.weights)
    if not shiftable or not present.size:
        return np.zeros(x.shape[1])
    return np.nan_to_num(
        np.median(x[present[:: present.size // 64 + 1]], axis=0), posinf=0, neginf=0
    )


def label_dtype(labels: Any, dtype: np.dtype) -> np.dtype:
    """Class codes are int32, and a numeric target has the working dtype."""
    return dtype if labels is not None and labels.dtype.kind == "f" else np.dtype(np.int32)


def _vectors(data: Dataset, size: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The labels and weights, padded to ``size``."""
    labels, weights = np.zeros(size, label_dtype(data.labels, dtype)), np.zeros(size, dtype)
    labels[: data.x.shape[0]] = 0 if data.labels is None else data.labels
    weights[: data.x.shape[0]] = 1 if data.weights is None else data.weights
    return labels, weights


def _in_stages(job: Job, rows: Rows, labels: np.ndarray) -> Any:
    """Outside jit a fit is a sequence of compiled stages, with Python loops between."""
    calls.make_room()
    model = inspect.unwrap(job.fit)(*job.arguments(rows, labels), **job.settings)
    return placement.to_host(model, copy=False)


def _fit_spread(job: Job, x: jax.Array, data: Dataset) -> Any:
    if not job.windowed:
        return fit(job, replace(data, x=jax.device_put(placement.to_numpy(x))))
    spread = replace(job, fit=shards.fit_over(job.fit, x))
    arguments = job.arguments(shards.laid(x), data.labels)
    with shards.on_mesh_of(x):
        return shards.local(jax.block_until_ready(spread.run(arguments, data.weights)))


def fit(job: Job, data: Dataset) -> Any:
    """The fitted model: on the device for a device table, else in NumPy arrays."""
    forks.require_own_threads()
    x, dtype = data.x, job.dtype(data.x)
    if must_narrow(dtype) and issparse(x):
        return placement.cast(fit(job, replace(data, x=x.astype(FLOAT32))), FLOAT64)
    if must_narrow(dtype):
        offset = centre(data, job.shiftable)
        model = fit(job, replace(data, x=narrowed(x, offset)))
        return placement.shifted(placement.cast(model, FLOAT64), offset)
    with placement.precision(dtype), on_device_of(x), job.sharing_cores():
        if issparse(x):
            labels, weights = _vectors(data, x.shape[0], dtype)
            return _in_stages(job, sparse_rows.SciPyRows(x, labels, weights), labels)
        if isinstance(x, jax.Array) and shards.is_spread(x):
            return _fit_spread(job, x, data)
        if isinstance(x, jax.Array):
            arguments = job.arguments(x, data.labels)
            model = job.run(arguments, data.weights)
            model.status.block_until_ready()
            return model
        in_windows = job.windowed and blas_rows.is_read_in_place(x) and job.shape[1] == x.shape[1]
        n_rows = job.shape[0]
        if in_windows and n_rows >= x.shape[1] and n_rows != job.width:
            # Only the weights and labels are padded, which costs next to nothing.
            n_rows = buckets.power_of_four(n_rows)
        labels, weights = _vectors(data, n_rows, dtype)
        if in_windows:
            return _in_stages(job, blas_rows.rows_of(x, labels, weights), labels)
        arguments = job.arguments(buckets.padded(x, job.shape), labels)
        return placement.to_host(job.run(arguments, weights))


def model_dtype(model: Any) -> np.dtype:
    return jax.tree.leaves(model)[0].dtype


def widest(model: Any, stacked: bool = False) -> int:
    """The longest axis of a model, which bounds the values that applying it makes for a row."""
    return max(max(leaf.shape[stacked:], default=1) for leaf in jax.tree.leaves(model))


def apply(function: Callable[..., Any], model: Any, x: AnyArray, inverse: bool = False) -> AnyArray:
    """``function(model, x)`` for a row-wise function, in the dtype and place of ``x``.

    ``inverse`` says that the results, not ``x``, are in the space of the training rows.
    """
    if isinstance(x, jax.core.Tracer):
        return function(model, x)
    forks.require_own_threads()
    dtype = placement.result_dtype(x)
    if issparse(x):
        return np.concatenate([apply(function, model, part) for part in sparse_rows.dense_parts(x)])
    if must_narrow(dtype, model_dtype(model)):
        return _apply_narrowed(function, model, x, inverse)
    with placement.precision(dtype, model_dtype(model)), on_device_of(x):
        if isinstance(x, jax.Array) and shards.is_spread(x):
            return placement.cast(shards.map_parts(function, x, (model, x), shared=1), dtype)
        if isinstance(x, jax.Array):
            return placement.cast(calls.call(function, _beside(model, x), x), dtype)
        if host_rows.is_large(x):
            return host_rows.map_windows(function, model, x, dtype)
        table = buckets.padded(x, (buckets.for_rows(*x.shape), x.shape[1]))
        effort = calls.effort_for(len(table) * max(x.shape[1], widest(model)))
        result = np.asarray(calls.call(function, model, table, effort=effort))[: len(x)]
        return placement.cast(result.copy(), dtype)


def _beside(model: Any, x: jax.Array) -> Any:
    leaf = jax.tree.leaves(model)[0]
    elsewhere = isinstance(leaf, jax.Array) and leaf.devices() != x.devices()
    return jax.device_put(model, next(iter(x.devices()))) if elsewhere else model


def _apply_narrowed(
    function: Callable[..., Any], model: Any, x: AnyArray, inverse: bool
) -> AnyArray:
    model = placement.to_host(model)
    places = placement.locations(model).values()
    offset = [np.zeros(()), *places][-1] * getattr(model, "with_mean", True)
    model = placement.cast(placement.shifted(model, -offset), FLOAT32)
    table = narrowed(x, 0 if inverse else offset)  # type: ignore[arg-type]
    result = apply(function, model, table)
    result = placement.cast(result + offset if inverse else result, placement.result_dtype(x))
    return jax.device_put(result, x.sharding) if isinstance(x, jax.Array) else result


def _require_room(function: Callable[..., Any], model: Any, stacked: bool) -> None:
    """Refuse a result that cannot fit. A wide model is far smaller than its (d, d) matrices."""
    leaf = jax.tree.leaves(model)[0]
    members = len(leaf) if stacked else 1
    if memory.fits(memory.Need(_COPIES * members * widest(model, stacked) ** 2), leaf.dtype):
        return
    shapes = jax.eval_shape(jax.vmap(function) if stacked else function, model)
    largest = max(jax.tree.leaves(shapes), key=lambda part: part.size)
    what = f"a {' x '.join(f'{size:,}' for size in largest.shape)} matrix"
    need = memory.Need(_COPIES * largest.size, what, "Use fewer columns.")
    memory.require(need, leaf.dtype)


def derive(
    function: Callable[..., Any],
    model: Any,
    stacked: bool = False,
    settings: calls.Settings | None = None,
) -> Any:
    """``function(model)``, in the place of the model."""
    leaf = jax.tree.leaves(model)[0]
    with placement.precision(FLOAT32 if must_narrow(leaf.dtype) else leaf.dtype):
        _require_room(partial(function, **settings or {}), model, stacked)
        result = calls.call(function, model, stacked=stacked, settings=settings)
    return result if isinstance(leaf, jax.Array) else placement.to_host(result)
