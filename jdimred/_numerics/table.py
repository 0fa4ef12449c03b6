"""A table, which gives moments, products with its centred rows, and samples of them.

Methods read their data only through `Table`. All its answers are written here as passes over
tiles. A subclass supplies the tiles, and replaces the passes that it can do more quickly.
"""

import abc
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import arithmetic, eigen
from jdimred._numerics.arithmetic import eps, gram, inner, materialize, matmul, safe_sqrt
from jdimred._numerics.eigen import Eigenpairs, Spectrum
from jdimred._numerics.indexing import capped, even_positions, even_sample, sliced, written
from jdimred._numerics.krylov import krylov_block_size, krylov_eigenpairs, krylov_guess
from jdimred._numerics.moments import (
    Moments,
    Tile,
    blank,
    centres_and_unit,
    class_counts,
    class_term,
    deviations,
    diagonal_term,
    first_order_term,
    from_sums,
    full_term,
)
from jdimred._numerics.stages import jit
from jdimred._numerics.tuning import current

Carry = TypeVar("Carry")

_MAX_FOLDED_ROWS = 4096
_SAMPLE_ROWS = 1024


def add_trees(a: Carry, b: Carry) -> Carry:
    return jax.tree.map(jnp.add, a, b)


def zeros_like_tree(tree: Carry) -> Carry:
    return jax.tree.map(jnp.zeros_like, tree)


def _add_term(term: Partial, total: Carry, tile: Tile) -> Carry:
    return add_trees(total, term(tile))


class Frame(NamedTuple):
    """Rows are analysed as ``((x - centre) / unit - drift) * factor``.

    ``drift`` is what rounding cut from the centre. ``factor`` standardises, or brings all
    columns to one unit.
    """

    centre: Array
    unit: Array
    drift: Array
    factor: Array

    @staticmethod
    def of(moments: Moments, factor: Array) -> "Frame":
        return Frame(moments.means, moments.unit, moments.mean_residuals / moments.unit, factor)

    def apply(self, tile: Tile) -> Array:
        z = (deviations(self.centre, self.unit, tile) - self.drift) * self.factor
        return blank(z, tile.weights)

    def weighted(self, tile: Tile) -> Array:
        """Rows whose cross-product is the weighted scatter."""
        return self.apply(tile) * safe_sqrt(tile.weights)[:, None]


class Table(abc.ABC):
    """Rows with a weight and a class code each. ``weights`` has the working dtype.

    Steps and terms are ``Partial``s of module-level functions, so that they can be compiled
    once and called with new arrays. ``width`` is that of the widest array a step makes.
    """

    weights: Array
    labels: Array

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

    def as_tile(self) -> Tile:
        return Tile(self.whole(), self.weights, self.labels)

    def draw(self, count: int, key: Array | None, once: bool) -> Array:
        """The indices of rows drawn evenly by weight. With ``once``, no heavy row comes twice."""
        return even_sample(capped(self.weights, count) if once else self.weights, count, key)

    def sample(
        self, count: int, key: Array | None = None, once: bool = False
    ) -> tuple[Array, Array]:
        """The rows of a `draw`, and their labels."""
        indices = self.draw(count, key, once)
        return self.take(indices), self.labels[indices]

    def sample_rows(self, count: int) -> tuple[Array, Array]:
        """Some present rows and their labels, for a first guess."""
        return self.sample(count)

    def class_counts(self, n_classes: int) -> tuple[Array, Array, Array]:
        return class_counts(self.weights, self.labels, n_classes)

    def sums_about(self, centres: Array, unit: Array, diagonal: bool) -> tuple[Any, Any]:
        """Weighted class sums (K, d) of ``z = (x - centres[label]) / unit``, and its scatter."""
        return self._sum_by_class(diagonal_term if diagonal else full_term, centres, unit)

    def _sum_by_class(self, term: Any, centres: Array, *others: Array) -> Any:
        width = len(centres) * (len(centres) <= current().indicator_classes)
        return self.sum(Partial(term, centres, *others), width)

    def moments(self, n_classes: int = 1, diagonal: bool = False) -> Moments:
        """The moments, in two passes. With one class, labels are ignored.

        The first takes its sums about a row of each class, so a constant column's centre is exact.
        """
        counts, first, status = self.class_counts(n_classes)
        pivots = self.take(first)
        firsts = self._sum_by_class(first_order_term, pivots)
        centres, unit = centres_and_unit(pivots, counts, *firsts)
        sums = self.sums_about(centres, unit, diagonal)
        return from_sums(counts, centres, unit, sums, status, self.data_eps)

    def class_scatters(self, moments: Moments) -> Any:
        """Each class's scatter (K, d, d) about the means of ``moments``, in their units."""
        return self.sum(Partial(class_term, moments))

    def moments_by_class(self, n_classes: int) -> Moments:
        found = self.moments(n_classes, diagonal=True)
        return replace(found, scaled_scatter=self.class_scatters(found))

    def without_columns(self, unwanted: ArrayLike) -> Self:
        """The table with no NaN or infinity in the columns of this mask."""
        return self

    def with_target(self) -> Self:
        """The table with its numeric target as its last columns, and one class."""
        raise NotImplementedError

    @property
    def forms_scatter(self) -> bool:
        """Whether the (d, d) scatter is cheaper to solve with than `residuals` are."""
        return self.n_rows >= self.n_features

    def residuals(self, moments: Moments) -> "Residuals":
        """What gives the rows less their class means, to a solver that needs no scatter."""
        return _DenseResiduals(self.as_tile())

    def centred(self, frame: Frame) -> "Centred":
        return Centred(self, frame)

    def squares_outside(self, frame: Frame, axes: Array) -> Array:
        """The weighted sum of the rows' squared distances from the span of orthonormal axes."""
        return self.sum(Partial(_outside_term, frame, axes))

    def with_gram(self, origin: Array, scale: Array, limit: float) -> tuple[Any, Any] | None:
        """``Z = (x - origin) sqrt(scale)`` and ``Z Z'``, if the table has a quicker way than XLA.

        None if it has not, or if a row of Z has a squared length above ``limit``.
        """
        return None

    def without_gradient(self) -> Self:
        return self

    def differentiable(self, frame: Frame, pairs: Eigenpairs) -> Eigenpairs:
        """Eigenpairs of the scatter in ``frame``, with any derivative that the rows give them."""
        return pairs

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
        return eps(np.float32 if narrow else np.float64)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ArrayTable(Table):
    """Rows of one array, traced or on the device."""

    x: Array
    weights: Array = field()
    labels: Array = field()
    is_unweighted: bool = field(default=False, kw_only=True, metadata={"static": True})

    def draw(self, count: int, key: Array | None, once: bool) -> Array:
        if self.is_unweighted and self.n_rows >= count:
            return even_positions(self.n_rows, count, key)
        return super().draw(count, key, once)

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

    def without_gradient(self) -> Self:
        return lax.stop_gradient(self)

    def _own(self, vector: Array) -> Array:
        """The entries of the weights or labels that belong to ``x``."""
        return vector

    def with_target(self) -> Self:
        y = self._own(self.labels).reshape(len(self.x), -1).astype(self.dtype)
        return replace(self, x=jnp.hstack([self.x, y]), labels=constant(self.n_rows, 0, jnp.int32))

    def without_columns(self, unwanted: ArrayLike) -> Self:
        return replace(self, x=jnp.where(unwanted, 0, self.x))

    def differentiable(self, frame: Frame, pairs: Eigenpairs) -> Eigenpairs:
        return eigen.differentiable(Partial(_scatter_times, self, frame), pairs)

    def _tiling(self, width: int) -> tuple[int, int]:
        return _tiling(self.n_rows, max(width, self.n_features), self.dtype)

    def _tile(self, index: Array | int, size: int) -> Tile:
        if size == self.n_rows:
            return self.as_tile()
        # The last tile is moved back to fit, and the rows it repeats are given no weight.
        start = jnp.minimum(index * size, self.n_rows - size)
        x, weights, labels = sliced((self.x, self.weights, self.labels), start, size)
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
        return self.fold(adding(term), zeros_like_tree(shapes), width)


class Residuals(Protocol):
    def standardised(self, moments: Moments) -> Any:
        """Z, an array or an operator, such that ``Z' Z`` is the correlation within classes."""


class _DenseResiduals(NamedTuple):
    tile: Tile

    def standardised(self, moments: Moments) -> Array:
        drift = (moments.mean_residuals / moments.unit).at[self.tile.labels].get(mode="clip")
        z = deviations(moments.means, moments.unit, self.tile) - drift
        norm = arithmetic.reciprocal(safe_sqrt(moments.scaled_squares))
        return z * safe_sqrt(self.tile.weights)[:, None] * norm


class Centred:
    """Products with the matrix Z of a table's weighted rows in a frame."""

    def __init__(self, table: Table, frame: Frame, narrow: bool = False) -> None:
        self.table, self.frame, self.narrow = table, frame, narrow

    @cached_property
    def _whole(self) -> Array:
        return _weighted(self.frame, self.table.as_tile())

    def scatter_times(self, block: Array) -> Any:
        """``block @ Z.T @ Z``."""
        return _scatter_times(self.table, self.frame, block)

    def squares_along(self, block: Array) -> Any:
        """The diagonal of ``block @ Z.T @ Z @ block.T``."""
        return self.table.sum(Partial(_squares_term, self.frame, block))

    def gram(self) -> Any:
        """``Z @ Z.T``."""
        return _gram(self._whole)

    def combine(self, block: Array) -> Any:
        """``block @ Z``."""
        return _product(block, self._whole)

    def krylov(self, count: int, tolerance: ArrayLike, wanted: ArrayLike | None) -> Spectrum:
        """The leading eigenpairs of ``Z.T @ Z``. Those of a sample save a pass or two."""
        size, table = krylov_block_size(count), self.table
        guess: Any = np.zeros((size, table.n_features), table.dtype)
        if table.n_rows >= 8 * _SAMPLE_ROWS and size <= min(_SAMPLE_ROWS // 4, table.n_features):
            guess = _guess_from(self.frame, table.sample_rows(_SAMPLE_ROWS)[0], size)
        return krylov_eigenpairs(self.scatter_times, guess, count, tolerance, self.narrow, wanted)


_weighted, _gram, _product = jit(Frame.weighted), jit(gram), jit(matmul)


def _scatter_times(table: Table, frame: Frame, block: Array) -> Array:
    return table.sum(Partial(_scatter_term, frame, block))


def _scatter_term(frame: Frame, block: Array, tile: Tile) -> Array:
    z = materialize(frame.apply(tile))
    scores = blank(matmul(z, materialize(block.T)), tile.weights)
    return matmul(materialize((scores * tile.weights[:, None]).T), z)


def _squares_term(frame: Frame, axes: Array, tile: Tile) -> Array:
    scores = blank(inner(materialize(frame.apply(tile)), axes), tile.weights)
    return matmul(tile.weights, blank(scores**2, tile.weights))


def _outside_term(frame: Frame, axes: Array, tile: Tile) -> Array:
    z = materialize(frame.weighted(tile))
    return jnp.sum(materialize(z - matmul(inner(z, axes), axes)) ** 2)


@jit
def _guess_from(frame: Frame, sample: Array, block: int) -> Array:
    ones = jnp.ones_like(sample[:, 0])
    return krylov_guess(materialize(frame.apply(Tile(sample, ones, ones))), block)


def adding(term: Partial) -> Partial:
    """The step that adds ``term(tile)`` to its carry."""
    return Partial(_add_term, term)


def _tiling(n_rows: int, width: int, dtype: np.dtype) -> tuple[int, int]:
    """The number of equal tiles that cover ``n_rows``, and their size."""
    count = max(-(-n_rows // current().tile_rows(width, dtype.itemsize)), 1)
    return count, -(-n_rows // count)


def working_dtype(dtype: DTypeLike) -> np.dtype:
    """JAX's floating dtype for this one, and at least float32."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError("Complex data is not supported.")
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.promote_types(jax.dtypes.canonicalize_dtype(dtype), jnp.float32)
    return jax.dtypes.canonicalize_dtype(float)


def as_rows(x: ArrayLike, n_features: int | None = None) -> Array:
    """Check at trace time that ``x`` is a table, of ``n_features`` columns if given."""
    x = jnp.asarray(x)
    if x.ndim != 2 or 0 in x.shape:
        raise ValueError(f"x must have shape (rows, columns) and not be empty, got {x.shape}.")
    if n_features not in (None, x.shape[1]):
        raise ValueError(f"x has {x.shape[1]} columns, but the model expects {n_features}.")
    return x


def require_square(what: str, *shape: int) -> None:
    if shape[0] != shape[1]:
        raise ValueError(f"{what} must be square, got shape {shape}.")


def constant(n_rows: int, value: int, dtype: DTypeLike) -> Array:
    """One value for each row. Many are hidden from the compiler, which is slow to fold them."""
    values = jnp.full(n_rows, value, dtype)
    return lax.optimization_barrier(values) if n_rows > _MAX_FOLDED_ROWS else values


def as_supervised(
    x: Any, y: Any, weights: Any, dtype: Any, n_classes: int | None = None, columns: bool = False
) -> Table:
    """`as_table`. Without classes, ``y`` holds numbers: (n,), or with ``columns`` also (n, t)."""
    if isinstance(x, Table) or n_classes:
        return as_table(x, y, weights, dtype)
    table = as_table(x, None, weights, dtype)
    target = jnp.asarray(y, table.dtype)
    if target.shape[:1] != (table.n_rows,) or target.ndim > 1 + columns:
        raise ValueError(f"y must have shape ({table.n_rows},) to match x, got {target.shape}.")
    return replace(table, labels=target)  # type: ignore[type-var]


def as_table(x: Any, labels: Any = None, weights: Any = None, dtype: Any = None) -> Table:
    """Check shapes at trace time and wrap the arrays. `Table` pass through."""
    if isinstance(x, Table):
        return x
    x = as_rows(x)
    n_rows = x.shape[0]
    dtype, is_unweighted = working_dtype(x.dtype if dtype is None else dtype), weights is None
    weights = constant(n_rows, 1, dtype) if weights is None else jnp.asarray(weights, dtype)
    labels = constant(n_rows, 0, jnp.int32) if labels is None else jnp.asarray(labels)
    for name, vector in (("weights", weights), ("y", labels)):
        if vector.shape != (n_rows,):
            raise ValueError(f"{name} must have shape ({n_rows},) to match x, got {vector.shape}.")
    if jnp.issubdtype(labels.dtype, jnp.inexact):
        raise TypeError(f"y must hold integer class codes, got {labels.dtype}.")
    return ArrayTable(x, weights, labels.astype(jnp.int32), is_unweighted=is_unweighted)


def map_rows(function: Callable[[Array], Array], x: Array, width: int = 0) -> Array:
    """Apply a row-wise ``function`` tile by tile, so its temporaries stay small."""
    dtype = working_dtype(x.dtype)
    count, size = _tiling(x.shape[0], max(width, x.shape[1]), dtype)
    if count == 1:
        return function(x.astype(dtype))

    def write(index: Array, out: Array) -> Array:
        # Both slices clamp their start alike, so the last tile rewrites a few rows.
        tile = sliced(x, index * size, size).astype(dtype)
        return written(out, index * size, function(tile))

    like = jax.eval_shape(function, jax.ShapeDtypeStruct((size, x.shape[1]), dtype))
    return lax.fori_loop(0, count, write, jnp.zeros((x.shape[0], *like.shape[1:]), like.dtype))
