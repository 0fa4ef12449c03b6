"""The dtype that a table is computed in, its padding, and moves between host and device.

Row counts are rounded up to a few sizes, or buckets, so that a new count compiles nothing.
"""

import dataclasses
import math
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jdimred._numerics.tuning import current, default_device

Model = TypeVar("Model")
AnyArray = np.ndarray | jax.Array

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
ALIGNMENT = 64
_FLOATS = (FLOAT32, FLOAT64, np.dtype(np.float16), np.dtype(jnp.bfloat16))
# Below this many cells a call's overhead outweighs any padding.
_FREE_CELLS = 4096

_FINE_FROM = 512
_CHEAP_CELLS = 1 << 17
_MAX_PADDED_COLUMNS = 256


def storage_dtype(x: AnyArray) -> np.dtype:
    """The dtype in which cells go to the device. Host integers count as float64."""
    if not isinstance(x, np.ndarray) and isinstance(x, jax.Array):
        return x.dtype
    native = x.dtype.newbyteorder("=") if not x.dtype.isnative else x.dtype
    return native if native in _FLOATS else FLOAT64


def result_dtype(x: AnyArray) -> np.dtype:
    """The dtype of results: float64 for 8-byte cells, and otherwise float32."""
    return FLOAT64 if storage_dtype(x).itemsize == 8 else FLOAT32


def widest_dtype() -> np.dtype:
    return FLOAT64 if current().has_float64 else FLOAT32


def precision(*dtypes: DTypeLike) -> AbstractContextManager[Any]:
    """The context in which JAX keeps float64 if any of these is, whatever its global flag."""
    return jax.enable_x64(FLOAT64 in dtypes)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that JAX's CPU backend can read in place; it copies any other."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def to_numpy(array: Any) -> np.ndarray:
    """``np.asarray``, which also fetches the parts that other processes hold."""
    is_here = getattr(array, "is_fully_addressable", True) or array.is_fully_replicated
    if not is_here:
        from jax.experimental.multihost_utils import process_allgather

        with precision(array.dtype):
            return process_allgather(array, tiled=True)
    return np.asarray(array)


def to_host(tree: Model, copy: bool = True) -> Model:
    """The same tree with writable NumPy arrays. Without ``copy``, those it has are kept."""
    leaves, structure = jax.tree.flatten(tree)
    if not current().on_host:
        for leaf in leaves:
            if isinstance(leaf, jax.Array) and leaf.is_fully_addressable:
                leaf.copy_to_host_async()
    # Asking each leaf where it lies would take longer than a small fit.
    fetch = np.asarray if jax.process_count() == 1 else to_numpy
    arrays = (fetch(leaf) for leaf in leaves)
    owned = [a.copy() if copy or not a.flags.writeable else a for a in arrays]
    return jax.tree.unflatten(structure, owned)


def cast(tree: Model, dtype: np.dtype) -> Model:
    """The same tree with its real arrays in ``dtype``."""

    def converted(leaf: Any) -> Any:
        if leaf.dtype == dtype or leaf.dtype.kind != "f":
            return leaf
        # A float64 model's log probability may be below all that float32 has.
        with precision(leaf.dtype, dtype), np.errstate(over="ignore"):
            return leaf.astype(dtype)

    return converted(tree) if type(tree) is np.ndarray else jax.tree.map(converted, tree)


def resized(array: AnyArray, axis: int, size: int) -> AnyArray:
    """``array`` cut, or padded with zeros, to ``size`` along ``axis``."""
    missing = size - array.shape[axis]
    if missing == 0:
        return array
    if missing < 0:
        return array[(slice(None),) * (axis % array.ndim) + (slice(size),)]
    widths = [(0, missing * (i == axis % array.ndim)) for i in range(array.ndim)]
    return array.__array_namespace__().pad(array, widths)


def shifted(model: Model, offset: np.ndarray) -> Model:
    """The model of the same rows with ``offset`` (..., d) added to each."""

    def moved(value: np.ndarray) -> np.ndarray:
        return value + (offset if value.ndim == offset.ndim else offset[..., None, :])

    places = {name: moved(value) for name, value in locations(model).items()}
    return dataclasses.replace(model, **places)  # type: ignore[type-var]


def locations(model: Any) -> dict[str, np.ndarray]:
    """The fields of a model that move with the data. The last is where it centres rows."""
    kind: Any = type(model)
    return {name: getattr(model, name) for name in _location_names(kind)}


@cache
def _location_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.metadata.get("location")]


def round_up(count: int, steps: int = 1) -> int:
    """The next size at or above ``count``, of ``steps`` sizes to each doubling."""
    step = max((1 << (count - 1).bit_length()) // (2 * steps), 1)
    return -(-count // step) * step


def chunks(count: int, size: int) -> list[slice]:
    """Cut ``range(count)`` into runs of ``size``, of at least 1. The last may be shorter."""
    size = max(size, 1)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def power_of_four(count: int) -> int:
    return 4 ** -(-(count - 1).bit_length() // 2)


def bucket_for_rows(n_rows: int, n_features: int) -> int:
    """The bucket for work that is linear in the rows."""
    n_rows = max(n_rows, min(_FREE_CELLS // n_features, 256), 4)
    coarse = power_of_four(n_rows)
    return coarse if coarse * n_features <= _CHEAP_CELLS else round_up(n_rows)


def bucket_for_columns(n_features: int, is_cheap: bool) -> int:
    """The bucket for columns, or 0 where a solve would feel the padding.

    Columns are cheap if the rows are few, or the work is on pairs of them.
    """
    n_features = max(n_features, current().min_columns)
    step = 4 if n_features <= 8 and not is_cheap else 8 if n_features <= 64 else 16
    return -(-n_features // step) * step * (n_features <= _MAX_PADDED_COLUMNS)


def bucket_for_classes(n_classes: int) -> int:
    return n_classes and round_up(-(-n_classes // 4) * 4, 4 if n_classes <= 64 else n_classes)


def bucket_for_fit(n_rows: int, n_features: int, pairwise: bool, steps: int = 1) -> int:
    """The bucket for a fit. ``pairwise`` says that it works on all pairs of rows.

    A wide table stays wide, since solvers are chosen by the padded shape.
    """
    wide = n_rows < n_features
    if (wide or pairwise) and n_rows > _FINE_FROM:
        # Padding costs its cube here, and soon more than another compilation.
        steps = max(steps, min(round_up(n_rows) // (2 * _FINE_FROM), 16), 2)
    elif pairwise and n_rows > _FINE_FROM // 4:
        steps = max(steps, 2)
    size = round_up(max(n_rows, current().min_rows), steps)
    if wide:
        return min(size, n_features - 1)
    return size if pairwise or steps > 1 else max(size, bucket_for_rows(n_rows, n_features))


def padded(array: np.ndarray, shape: tuple[int, ...], dtype: np.dtype | None = None) -> np.ndarray:
    """A copy of ``array`` in the corner of a larger one that is otherwise zero."""
    dtype = storage_dtype(array) if dtype is None else dtype
    if math.prod(shape) <= _FREE_CELLS:
        # JAX copies so few cells in less time than it takes to align them.
        out = np.zeros(shape, dtype)
        out[tuple(map(slice, array.shape))] = array
        return out
    fill(out := aligned_empty(shape, dtype), array)
    return out


def lengthened(array: np.ndarray, n_rows: int, dtype: np.dtype | None = None) -> Any:
    """`padded` with rows, in its own dtype by default."""
    return padded(array, (n_rows, *array.shape[1:]), dtype or array.dtype)


def fill(out: np.ndarray, array: np.ndarray) -> None:
    """Write ``array`` into the corner of ``out``, and zeros elsewhere."""
    corner: tuple[slice, ...] = ()
    for size, room in zip(array.shape, out.shape, strict=True):
        if size < room:
            out[(*corner, slice(size, None))] = 0
        corner += (slice(size),)
    out[corner] = array


def _full_window(x: np.ndarray, width: int = 0) -> int:
    itemsize = max(storage_dtype(x).itemsize, 4)
    rows = current().window_bytes // (2 * itemsize * x.shape[1])
    transferable = round_up(max(rows, 256))
    return min(current().tile_rows(max(width, x.shape[1]), itemsize), transferable)


def is_large(x: np.ndarray) -> bool:
    return x.shape[0] > _full_window(x)


def window_rows(x: np.ndarray, width: int = 0) -> int:
    """The rows in a window of ``x``, for a step that makes arrays ``width`` wide."""
    size = _full_window(x, width)
    if len(x) <= size:
        return round_up(len(x), 2)
    # The last window is mostly repeats, which shows if there are few.
    few = current().on_host and len(x) < 4 * size
    return max(size // 4, min(size, 1024)) if few else size


def device_memory() -> dict[str, int]:
    """The statistics of the device that work now goes to. A CPU has none."""
    return default_device().memory_stats() or {}
