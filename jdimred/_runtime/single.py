"""Run a core function on one table, wherever it lies and however large it is."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jdimred._numerics import hardware
from jdimred._runtime import buckets, calls, host_rows, placement, threads
from jdimred._runtime.placement import FLOAT32, FLOAT64, AnyArray


@dataclass(frozen=True)
class Dataset:
    """A table with optional class codes and weights, one a row, on the host."""

    x: AnyArray
    labels: np.ndarray | None = None
    weights: np.ndarray | None = None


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


def fit(job: Job, data: Dataset) -> Any:
    """The fitted model: on the device for a device table, else in NumPy arrays."""
    x, dtype = data.x, job.dtype(data.x)
    if must_narrow(dtype):
        offset = centre(data, job.shiftable)
        model = fit(job, replace(data, x=narrowed(x, offset)))
        return placement.shifted(placement.cast(model, FLOAT64), offset)
    with placement.precision(dtype), on_device_of(x), job.sharing_cores():
        if isinstance(x, jax.Array):
            arguments = job.arguments(x, data.labels)
            model = job.run(arguments, data.weights)
            model.status.block_until_ready()
            return model
        in_windows = job.windowed and host_rows.is_large(x) and job.shape[1] == x.shape[1]
        n_rows = job.shape[0]
        if in_windows and n_rows >= x.shape[1] and n_rows != job.width:
            # Only the weights and labels are padded, which costs next to nothing.
            n_rows = buckets.power_of_four(n_rows)
        weights, labels = np.zeros(n_rows, dtype), np.zeros(n_rows, label_dtype(data.labels, dtype))
        weights[: len(x)] = 1 if data.weights is None else data.weights
        labels[: len(x)] = 0 if data.labels is None else data.labels
        if in_windows:
            # Outside jit a fit is a sequence of compiled stages, with Python loops between.
            rows = host_rows.HostRows(x, labels, weights)
            model = inspect.unwrap(job.fit)(*job.arguments(rows, labels), **job.settings)
        else:
            arguments = job.arguments(buckets.padded(x, job.shape), labels)
            model = job.run(arguments, weights)
        return placement.to_host(model)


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
    dtype = placement.result_dtype(x)
    if must_narrow(dtype, model_dtype(model)):
        return _apply_narrowed(function, model, x, inverse)
    with placement.precision(dtype, model_dtype(model)), on_device_of(x):
        if isinstance(x, jax.Array):
            return placement.cast(calls.call(function, model, x), dtype)
        if host_rows.is_large(x):
            return host_rows.map_windows(function, model, x, dtype)
        table = buckets.padded(x, (buckets.for_rows(*x.shape), x.shape[1]))
        effort = calls.effort_for(len(table) * max(x.shape[1], widest(model)))
        result = np.asarray(calls.call(function, model, table, effort=effort))[: len(x)]
        return np.array(result, dtype if result.dtype.kind == "f" else None)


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


def derive(
    function: Callable[..., Any],
    model: Any,
    stacked: bool = False,
    settings: calls.Settings | None = None,
) -> Any:
    """``function(model)``, in the place of the model."""
    leaf = jax.tree.leaves(model)[0]
    with placement.precision(FLOAT32 if must_narrow(leaf.dtype) else leaf.dtype):
        result = calls.call(function, model, stacked=stacked, settings=settings)
    return result if isinstance(leaf, jax.Array) else placement.to_host(result)
