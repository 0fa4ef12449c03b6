"""A table seen as a sequence of weighted tiles.

Methods read their data only through `Rows`, so one implementation serves an array under
``jit`` and a host table that is fed to the device tile by tile.
"""

import abc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import control, hardware, scales
from jdimred._numerics.sampling import spread_rows

Carry = TypeVar("Carry")

_MAX_FOLDED_ROWS = 4096


class Tile(NamedTuple):
    x: Array
    weights: Array
    labels: Array


def blank(values: Array, weights: Array) -> Array:
    """Zero the non-finite cells of absent rows. The finite ones carry that weight's gradient."""
    return jnp.where(jnp.isfinite(values) | (weights != 0)[:, None], values, 0)


def _add_term(term: Partial, total: Carry, tile: Tile) -> Carry:
    return jax.tree.map(jnp.add, total, term(tile))


class Rows(abc.ABC):
    """Rows with a weight and a class code each. ``weights`` has the working dtype.

    Steps and terms are ``Partial``s of module-level functions, so that they can be compiled
    once and called with new arrays. ``width`` is that of the widest array a step makes.
    """

    weights: Array
    labels: Array
    is_traced: ClassVar[bool] = False
    """Whether passes are traced, so that a loop around them must be too."""

    @property
    @abc.abstractmethod
    def n_features(self) -> int: ...

    @property
    @abc.abstractmethod
    def source_dtype(self) -> np.dtype: ...

    @abc.abstractmethod
    def take(self, indices: Array) -> Array:
        """The rows at ``indices``."""

    @abc.abstractmethod
    def whole(self) -> Array:
        """All rows as one array, for the solvers that need them side by side."""

    @abc.abstractmethod
    def fold(self, step: Partial, carry: Carry, width: int = 0) -> Carry:
        """Pass ``carry = step(carry, tile)`` over the tiles."""

    @abc.abstractmethod
    def sum(self, term: Partial, width: int = 0) -> Any:
        """Add up ``term(tile)`` over the tiles."""

    def rarely(self, condition: Array, passes: Callable[[], Carry], usual: Carry) -> Carry:
        """`control.rarely`, for a branch that reads the rows."""
        if self.is_traced:
            return control.rarely(condition, passes, usual)
        return passes() if condition else usual

    @property
    def loop(self) -> control.Loop:
        """``lax.while_loop``, for steps that read the rows."""
        return lax.while_loop if self.is_traced else control.host_loop

    def as_tile(self) -> Tile:
        return Tile(self.whole(), self.weights, self.labels)

    def sample(self, count: int, key: Array | None, weights: Array) -> tuple[Array, Array]:
        """Rows drawn evenly by ``weights``, and their labels."""
        indices = spread_rows(weights, count, key)
        return self.take(indices), self.labels[indices]

    def glance(self, count: int) -> tuple[Array, Array]:
        """Some present rows and their labels, for a first guess."""
        return self.sample(count, None, self.weights)

    @property
    def n_rows(self) -> int:
        return self.weights.shape[0]

    @property
    def n_present(self) -> ArrayLike:
        return jnp.sum(self.weights > 0)

    @property
    def dtype(self) -> np.dtype:
        return self.weights.dtype

    @property
    def data_eps(self) -> float:
        """The relative rounding of the data, which a wider working dtype does not undo."""
        narrow = self.source_dtype.itemsize <= 4 or self.dtype.itemsize <= 4
        return scales.eps(np.float32 if narrow else np.float64)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ArrayRows(Rows):
    """Rows of one array, traced or on the device."""

    x: Array
    weights: Array = field()
    labels: Array = field()
    is_traced: ClassVar[bool] = True

    @property
    def n_features(self) -> int:
        return self.x.shape[1]

    @property
    def source_dtype(self) -> np.dtype:
        return self.x.dtype

    def take(self, indices: Array) -> Array:
        return self.x.at[indices].get(mode="clip").astype(self.dtype)

    def whole(self) -> Array:
        return self.x.astype(self.dtype)

    def _tiling(self, width: int) -> tuple[int, int]:
        return _tiling(self.n_rows, max(width, self.n_features), self.dtype)

    def _tile(self, index: Array | int, size: int) -> Tile:
        if size == self.n_rows:
            return self.as_tile()
        # The last tile is moved back to fit, and the rows it repeats are given no weight.
        start = jnp.minimum(index * size, self.n_rows - size)
        x, weights, labels = (
            lax.dynamic_slice_in_dim(part, start, size, allow_negative_indices=False)
            for part in (self.x, self.weights, self.labels)
        )
        fresh = start + jnp.arange(size) >= index * size
        return Tile(x.astype(self.dtype), jnp.where(fresh, weights, 0), labels)

    def fold(self, step: Partial, carry: Carry, width: int = 0) -> Carry:
        count, size = self._tiling(width)
        if count == 1:
            return step(carry, self._tile(0, size))
        # Checkpointed, so that a backward pass does not keep every centred tile.
        body = jax.checkpoint(lambda i, c: step(c, self._tile(i, size)), prevent_cse=False)
        return lax.fori_loop(0, count, body, carry)

    def sum(self, term: Partial, width: int = 0) -> Any:
        count, size = self._tiling(width)
        if count == 1:
            return term(self._tile(0, size))
        shapes = jax.eval_shape(lambda: term(self._tile(0, size)))
        return self.fold(adding(term), jax.tree.map(jnp.zeros_like, shapes), width)


def adding(term: Partial) -> Partial:
    """The step that adds ``term(tile)`` to its carry."""
    return Partial(_add_term, term)


def _tiling(n_rows: int, width: int, dtype: np.dtype) -> tuple[int, int]:
    """The number of equal tiles that cover ``n_rows``, and their size."""
    count = max(-(-n_rows // hardware.tile_rows(width, dtype.itemsize)), 1)
    return count, -(-n_rows // count)


def working_dtype(dtype: DTypeLike) -> np.dtype:
    """JAX's floating dtype for this one, and at least float32."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError("Complex data is not supported.")
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.promote_types(jax.dtypes.canonicalize_dtype(dtype), jnp.float32)
    return jax.dtypes.canonicalize_dtype(float)


def as_table(x: ArrayLike, n_features: int | None = None) -> Array:
    """Check at trace time that ``x`` is a table, of ``n_features`` columns if given."""
    x = jnp.asarray(x)
    if x.ndim != 2 or 0 in x.shape:
        raise ValueError(f"x must have shape (rows, columns) and not be empty, got {x.shape}.")
    if n_features not in (None, x.shape[1]):
        raise ValueError(f"x has {x.shape[1]} columns, but the model expects {n_features}.")
    return x


def constant(n_rows: int, value: int, dtype: DTypeLike) -> Array:
    """One value for each row. Many are hidden from the compiler, which is slow to fold them."""
    values = jnp.full(n_rows, value, dtype)
    return lax.optimization_barrier(values) if n_rows > _MAX_FOLDED_ROWS else values


def as_rows(
    x: ArrayLike | Rows,
    labels: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> Rows:
    """Check shapes at trace time and wrap the arrays. `Rows` pass through."""
    if isinstance(x, Rows):
        return x
    x = as_table(x)
    n_rows = x.shape[0]
    dtype = working_dtype(x.dtype if dtype is None else dtype)
    weights = constant(n_rows, 1, dtype) if weights is None else jnp.asarray(weights, dtype)
    labels = constant(n_rows, 0, jnp.int32) if labels is None else jnp.asarray(labels)
    for name, vector in (("weights", weights), ("y", labels)):
        if vector.shape != (n_rows,):
            raise ValueError(f"{name} must have shape ({n_rows},) to match x, got {vector.shape}.")
    if jnp.issubdtype(labels.dtype, jnp.inexact):
        raise TypeError(f"y must hold integer class codes, got {labels.dtype}.")
    return ArrayRows(x, weights, labels.astype(jnp.int32))


def map_rows(function: Callable[[Array], Array], x: Array, width: int = 0) -> Array:
    """Apply a row-wise ``function`` tile by tile, so its temporaries stay small."""
    dtype = working_dtype(x.dtype)
    count, size = _tiling(x.shape[0], max(width, x.shape[1]), dtype)
    if count == 1:
        return function(x.astype(dtype))

    def write(index: Array, out: Array) -> Array:
        # Both slices clamp their start alike, so the last tile rewrites a few rows.
        tile = lax.dynamic_slice_in_dim(x, index * size, size).astype(dtype)
        return lax.dynamic_update_slice_in_dim(out, function(tile), index * size, 0)

    like = jax.eval_shape(function, jax.ShapeDtypeStruct((size, x.shape[1]), dtype))
    return lax.fori_loop(0, count, write, jnp.zeros((x.shape[0], *like.shape[1:]), like.dtype))
