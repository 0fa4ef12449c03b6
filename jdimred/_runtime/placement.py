"""Which dtype a table is computed in, and how arrays and models move between host and device."""

import dataclasses
import math
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from jdimred._numerics import hardware

Model = TypeVar("Model")
AnyArray = np.ndarray | jax.Array

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
ALIGNMENT = 64
_FLOATS = (FLOAT32, FLOAT64, np.dtype(np.float16), np.dtype(jnp.bfloat16))


def storage_dtype(x: AnyArray) -> np.dtype:
    """The dtype in which cells go to the device. Host integers count as float64."""
    if not isinstance(x, np.ndarray) and isinstance(x, jax.Array):
        return x.dtype
    native = x.dtype.newbyteorder("=") if not x.dtype.isnative else x.dtype
    return native if native in _FLOATS else FLOAT64


def result_dtype(x: AnyArray) -> np.dtype:
    """The dtype of results: float64 for 8-byte cells, and otherwise float32."""
    return FLOAT64 if storage_dtype(x).itemsize == 8 else FLOAT32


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
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        from jax.experimental.multihost_utils import process_allgather

        with precision(array.dtype):
            return process_allgather(array, tiled=True)
    return np.asarray(array)


def to_host(tree: Model, copy: bool = True) -> Model:
    """The same tree with writable NumPy arrays. Without ``copy``, those it has are kept."""
    leaves, structure = jax.tree.flatten(tree)
    if not hardware.on_cpu():
        for leaf in leaves:
            if isinstance(leaf, jax.Array) and leaf.is_fully_addressable:
                leaf.copy_to_host_async()
    # Asking each leaf where it lies would take longer than a small fit.
    fetch = np.asarray if jax.process_count() == 1 else to_numpy
    arrays = (fetch(leaf) for leaf in leaves)
    return jax.tree.unflatten(
        structure, [a.copy() if copy or not a.flags.writeable else a for a in arrays]
    )


def cast(tree: Model, dtype: np.dtype) -> Model:
    """The same tree with its real arrays in ``dtype``."""

    def converted(leaf: AnyArray) -> AnyArray:
        if leaf.dtype == dtype or leaf.dtype.kind != "f":
            return leaf
        # A float64 model's log probability may be below all that float32 has.
        with precision(leaf.dtype, dtype), np.errstate(over="ignore"):
            return leaf.astype(dtype)

    return jax.tree.map(converted, tree)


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
