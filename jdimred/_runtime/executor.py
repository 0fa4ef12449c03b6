"""The one way from a table to a model, and from a model to results: place, pad, run and retry."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from scipy.sparse import issparse

from jdimred._numerics.stages import Speculation
from jdimred._numerics.table import Table
from jdimred._numerics.tuning import current
from jdimred._runtime import programs
from jdimred._runtime.driver import FULL_OPT_LEVEL, in_stages, map_opt_level
from jdimred._runtime.method import (
    RARE_CASE,
    Job,
    Need,
    Padding,
    Settings,
    fits_in_memory,
    require_memory,
)
from jdimred._tables import blas, host, placement, shards, sparse, threads
from jdimred._tables.placement import FLOAT32, FLOAT64, AnyArray

# Of a derived matrix: a temporary, the result, and its copy on the host.
_COPIES = 3
# A small device table that happens to fill its bucket shares the program of those that do not.
_ALWAYS_WEIGHTED = 1 << 16
Verb = Callable[..., Any]


@dataclass(frozen=True)
class Dataset:
    """A table with, on the host, optional weights and a target: class codes or numbers.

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


class Group(NamedTuple):
    """Stacked results of one job, and the place among them of each member that they serve."""

    models: Any
    members: np.ndarray
    places: np.ndarray


def settle(job: Any, members: np.ndarray, attempt: Callable[[Any, np.ndarray], Any]) -> list[Group]:
    """``attempt(job, members)``, repeated more precisely for those whose ``status`` asks for it."""
    groups, pending = [], [(job, members)]
    while pending:
        job, members = pending.pop()
        results = attempt(job, members)
        statuses, done = np.asarray(results.status).reshape(-1), np.ones(len(members), bool)
        for status in set(statuses.tolist()) - {0}:
            if stricter := job.retry_more_precisely(status):
                done[statuses == status] = False
                pending.append((stricter, members[statuses == status]))
        if len(places := done.nonzero()[0]):
            groups.append(Group(results, members[places], places))
    return groups


def settle_one(job: Any, attempt: Callable[[Any], Any]) -> Any:
    """`settle` for a batch of one, whose result is not stacked."""
    return settle(job, np.zeros(1, int), lambda job, _: attempt(job))[0].models


def sharing_cores(order: int) -> AbstractContextManager[None]:
    """The context in which LAPACK has threads only if matrices of this order can use them."""
    is_serial = 32 < order <= current().max_serial_factorisation
    return threads.serial_lapack(True) if is_serial else nullcontext()


def on_device_of(x: AnyArray) -> AbstractContextManager[Any]:
    """The context in which work goes to, and is tuned for, the device that holds ``x``."""
    if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
        return jax.default_device(min(x.sharding.addressable_devices, key=attrgetter("id")))
    return nullcontext()


def must_narrow(*dtypes: np.dtype) -> bool:
    return FLOAT64 in dtypes and not current().has_float64


def narrowed(x: AnyArray, offset: np.ndarray) -> np.ndarray:
    """``x - offset`` in float32, subtracted in float64 so that a far origin costs no digits."""
    return np.subtract(x, offset, out=np.empty(x.shape, FLOAT32), casting="unsafe")


def centre(data: Dataset, shiftable: bool) -> np.ndarray:
    """A point amid the present rows, or the origin for a method that a shift would change."""
    x = np.asarray(data.x)
    present = np.arange(len(x)) if data.weights is None else np.flatnonzero(data.weights)
    if not shiftable or not present.size:
        return np.zeros(x.shape[1])
    middle = np.median(x[present[:: present.size // 64 + 1]], axis=0)
    return np.nan_to_num(middle, posinf=0, neginf=0)


def padded_vectors(data: Dataset, size: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The target and the weights, for ``size`` rows."""
    y = np.zeros(0, np.int32) if data.labels is None else data.labels
    labels = np.zeros((size, *y.shape[1:]), target_dtype(y, dtype))
    weights = np.zeros(size, dtype)
    labels[: len(y)], weights[: data.x.shape[0]] = y, 1 if data.weights is None else data.weights
    return labels, weights


def target_dtype(y: np.ndarray, dtype: np.dtype) -> np.dtype:
    """Class codes are int32, and numbers have the working dtype."""
    return dtype if y.dtype.kind == "f" else np.dtype(np.int32)


@cache
def _speculative(fit: Verb) -> Verb:
    def usual_fit(*data: Any, **settings: Any) -> Any:
        with programs.driving(speculation := Speculation()):
            model = fit(*data, **settings)
        return replace(model, status=model.status | jnp.int32(speculation.failed) * RARE_CASE)

    return usual_fit


def run(job: Job, x: Any, y: Any, weights: Any, stacked: bool = False) -> Any:
    """The job's model of a `Table`, an array, or a stack of arrays."""
    fit, arguments = job.method.core.fit, job.arguments(x, y)
    opt_level = current().opt_level(job.cells * (len(x) if stacked else 1))
    if job.in_stages:
        opt_level = FULL_OPT_LEVEL if stacked else map_opt_level(job.shape[0])
    if isinstance(x, Table) or (job.in_stages and not stacked):
        with in_stages(opt_level if job.in_stages else None):
            return fit(*arguments, weights=weights, **job.settings)
    # A wait is nothing beside a large fit, and a second fit is much.
    if job.speculates and not job.in_stages and job.cells <= current().speculative_cells:
        fit = _speculative(fit)
    options: Settings = {"settings": job.settings, "stacked": stacked, "opt_level": opt_level}
    return programs.call(fit, *arguments, weights=weights, **options)


def table_for(x: np.ndarray) -> type[host.HostTable] | None:
    """What reads ``x`` in place, unless one program on a padded copy is quicker."""
    # Few rows leave BLAS little to gain, and a wide table takes more stages.
    least = current().min_blas_cells * (4 if len(x) < 4 * x.shape[1] else 1)
    if current().use_blas and (x.size > least or placement.is_large(x)):
        return blas.BlasTable
    return host.HostTable if placement.is_large(x) else None


def _with_zeros(x: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    return jnp.pad(
        x.astype(dtype), [(0, size - own) for size, own in zip(shape, x.shape, strict=True)]
    )


def extended(x: Any, shape: tuple[int, ...], dtype: np.dtype | None = None) -> Any:
    """`placement.padded`, on the device if ``x`` is."""
    if not isinstance(x, jax.Array):
        return placement.padded(x, shape, dtype)
    if (shape, dtype := dtype or x.dtype) == (x.shape, x.dtype):
        return x
    with placement.precision(x.dtype, dtype):
        return programs.call(_with_zeros, x, settings={"shape": shape, "dtype": dtype}, opt_level=0)


def _fit_sharded(job: Job, x: jax.Array, data: Dataset) -> Any:
    if not job.reads_table:
        return fit(job, replace(data, x=jax.device_put(placement.to_numpy(x))))
    function = shards.fit_over(job.method.core.fit, x)
    arguments = job.arguments(shards.resharded(x), data.labels)
    with shards.on_mesh_of(x):
        found = programs.call(function, *arguments, weights=data.weights, settings=job.settings)
        return shards.local(jax.block_until_ready(found))


def fit(job: Job, data: Dataset) -> Any:
    """The fitted model: on the device for a device table, else in NumPy arrays."""
    programs.require_own_threads()
    x, dtype, n_rows = data.x, job.dtype, job.shape[0]
    if must_narrow(dtype):
        offset = np.zeros(x.shape[1]) if issparse(x) else centre(data, job.shiftable)
        narrow = replace(data, x=x.astype(FLOAT32) if issparse(x) else narrowed(x, offset))
        model = fit(replace(job, data_dtype=FLOAT32), narrow)
        return placement.shifted(
            placement.cast(model, FLOAT64), placement.padded(offset, job.shape[1:])
        )
    with placement.precision(dtype), on_device_of(x), sharing_cores(job.largest_factorisation):
        if isinstance(x, jax.Array) and shards.is_sharded(x):
            return _fit_sharded(job, x, data)
        if isinstance(x, jax.Array):
            y, weights = data.labels, data.weights
            if job.shape != x.shape or x.size <= _ALWAYS_WEIGHTED:
                x, (y, weights) = extended(x, job.shape), padded_vectors(data, n_rows, dtype)
            model = run(job, x, y, weights)
            # The status, and the few numbers that go into warnings, come in one wait.
            for leaf in () if current().on_host else jax.tree.leaves(model):
                if not leaf.ndim:
                    leaf.copy_to_host_async()
            return model
        if issparse(x):
            y, weights = padded_vectors(data, n_rows, dtype)
            return placement.to_host(run(job, sparse.SparseTable(x, y, weights), y, weights), False)
        kind = table_for(x) if job.reads_table else None
        if kind and n_rows >= x.shape[1] and n_rows != job.width:
            # Only the weights and labels are padded, which costs next to nothing.
            n_rows = placement.power_of_four(n_rows)
        y, weights = padded_vectors(data, n_rows, dtype)

        table = kind(x, y, weights, job.shape[1]) if kind else placement.padded(x, job.shape)
        return placement.to_host(run(job, table, y, weights), copy=kind is None)


@lru_cache(maxsize=256)
def _corners(method: Any, sizes: tuple[tuple[str, int], ...]) -> dict[str, tuple[slice, ...]]:
    dims, size_of = method.padding.dims, dict(sizes).get
    return {name: tuple(slice(size_of(a)) for a in letters) for name, letters in dims.items()}


def _cut_fields(fields: Settings, method: Any, sizes: Any) -> Settings:
    return {name: field[_corners(method, sizes)[name]] for name, field in fields.items()}


def cut(model: Any, job: Job) -> Any:
    """The model without what `Job.shared` added."""
    if not job.cut:
        return model
    sizes, fields = tuple(job.cut.items()), vars(model)
    corners = _corners(job.method, sizes).items()
    if isinstance(model.status, np.ndarray):
        parts = {name: np.ascontiguousarray(fields[name][at]) for name, at in corners}
    else:
        parts = {
            name: fields[name]
            for name, at in corners
            if np.broadcast_to(0, fields[name].shape)[at].size < fields[name].size
        }
        with placement.precision(model_dtype(model)):
            settings = {"method": job.method, "sizes": sizes}
            parts = parts and programs.call(_cut_fields, parts, settings=settings, opt_level=0)
    return type(model)(**fields | parts | {name: size for name, size in sizes if name in fields})


def model_dtype(model: Any) -> np.dtype:
    return jax.tree.leaves(model)[0].dtype


def widest(model: Any, stacked: bool = False) -> int:
    """The longest axis of a model, which bounds the values that applying it makes for a row."""
    return max((1, *(size for leaf in jax.tree.leaves(model) for size in leaf.shape[stacked:])))


def apply(
    function: Verb, model: Any, x: AnyArray, inverse: bool = False, padding: Padding | None = None
) -> AnyArray:
    """``function(model, x)`` for a row-wise function, in the dtype and place of ``x``.

    ``inverse`` says that the results, not ``x``, are in the space of the training rows.
    """
    if isinstance(x, jax.core.Tracer):
        return function(model, x)
    programs.require_own_threads()
    dtype = placement.result_dtype(x)
    if issparse(x):
        return np.concatenate([apply(function, model, part) for part in sparse.dense_parts(x)])
    if must_narrow(dtype, model_dtype(model)):
        return _apply_narrowed(function, model, x, inverse)
    with placement.precision(dtype, model_dtype(model)), on_device_of(x):
        if isinstance(x, jax.Array) and shards.is_sharded(x):
            return placement.cast(map_parts(function, x, (model, x), shared=1), dtype)
        if isinstance(x, jax.Array):
            return placement.cast(programs.call(function, _beside(model, x), x), dtype)
        if placement.is_large(x):
            with in_stages():
                return host.map_windows(function, model, x, dtype)
        width = x.shape[1]
        if padding and isinstance(model.status, np.ndarray) and (read := padding.for_verbs(model)):
            width = placement.bucket_for_columns(width, len(x) <= 256) or width
            model = _widened(read, padding, width) if width > x.shape[1] else read
        table = placement.padded(x, (placement.bucket_for_rows(len(x), width), width))
        opt_level = current().opt_level(len(table) * max(x.shape[1], widest(model)))
        result = np.asarray(programs.call(function, model, table, opt_level=opt_level))[: len(x)]
        return placement.cast(result.copy(), dtype)


def _widened(model: Any, padding: Padding, width: int) -> Any:
    fields = {}
    for name, letters in padding.dims.items():
        if "d" in letters and (field := getattr(model, name)) is not None:
            shape = tuple(
                width if a == "d" else n for a, n in zip(letters, field.shape, strict=True)
            )
            fields[name] = placement.padded(field, shape)
    return replace(model, **fields)


def _beside(model: Any, x: jax.Array) -> Any:
    leaf = jax.tree.leaves(model)[0]
    elsewhere = isinstance(leaf, jax.Array) and leaf.devices() != x.devices()
    return jax.device_put(model, next(iter(x.devices()))) if elsewhere else model


def _apply_narrowed(function: Verb, model: Any, x: AnyArray, inverse: bool) -> AnyArray:
    model = placement.to_host(model)
    places = placement.locations(model).values()
    offset = [np.zeros(()), *places][-1] * getattr(model, "with_mean", True)
    model = placement.cast(placement.shifted(model, -offset), FLOAT32)
    table = narrowed(x, 0 if inverse else offset)  # type: ignore[arg-type]
    result = apply(function, model, table)
    result = placement.cast(result + offset if inverse else result, placement.result_dtype(x))
    return jax.device_put(result, x.sharding) if isinstance(x, jax.Array) else result


def _require_room(function: Verb, model: Any, stacked: bool) -> None:
    """Refuse a result that cannot fit. A wide model is far smaller than its (d, d) matrices."""
    leaf = jax.tree.leaves(model)[0]
    members = len(leaf) if stacked else 1
    if fits_in_memory(Need(_COPIES * members * widest(model, stacked) ** 2), leaf.dtype):
        return
    shapes = jax.eval_shape(jax.vmap(function) if stacked else function, model)
    largest = max(jax.tree.leaves(shapes), key=lambda part: part.size)
    what = f"a {' x '.join(f'{size:,}' for size in largest.shape)} matrix"
    need = Need(_COPIES * largest.size, what, "Use fewer columns.")
    require_memory(need, leaf.dtype)


def derive(function: Verb, model: Any, stacked: bool = False, settings: Any = None) -> Any:
    """``function(model)``, in the place of the model."""
    leaf = jax.tree.leaves(model)[0]
    with (
        on_device_of(leaf),
        placement.precision(FLOAT32 if must_narrow(leaf.dtype) else leaf.dtype),
    ):
        _require_room(partial(function, **settings or {}), model, stacked)
        result = programs.call(function, model, stacked=stacked, settings=settings)
    return result if isinstance(leaf, jax.Array) else placement.to_host(result)


def map_parts(function: Verb, x: Array, data: Any, shared: int = 0, settings: Any = None) -> Any:
    """``function(*data)`` on each device's part of the first axis, as that of ``x`` is cut.

    Every device gets the first ``shared`` arguments whole. The result lies as ``x`` does.
    """
    layout, given = shards.by_first_axis(x), x.sharding
    data = tuple(shards.resharded(x) if part is x else placement.to_host(part) for part in data)
    with shards.on_mesh_of(x):
        result = programs.call(shards.map_over(function, layout, shared), *data, settings=settings)
    return jax.device_put(result, NamedSharding(given.mesh, layout.spec))  # type: ignore[attr-defined]
