"""Four ways to the leading eigenpairs of the scatter of centred, scaled rows."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import eigen, hardware
from jdimred._numerics.control import host_loop
from jdimred._numerics.eigen import Eigenpairs, Spectrum
from jdimred._numerics.linear import lapack
from jdimred._numerics.products import gram, inner, laid_out, matmul
from jdimred._numerics.scales import eps, reciprocal, resolution, root
from jdimred._numerics.status import Status, flag
from jdimred._numerics.tables.direct import DirectRows, Products
from jdimred._numerics.tables.rows import Rows, Tile, blank
from jdimred._numerics.tables.sparse import Centred, SparseRows
from jdimred.core.moments import Moments, deviations

SOLVERS = ("covariance", "gram", "krylov", "svd")
_SAMPLE_ROWS = 1024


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
        return self.apply(tile) * root(tile.weights)[:, None]

    def implicit(self, rows: SparseRows | DirectRows) -> Any:
        """`weighted`, for all rows, as `jdimred._numerics.tables.direct.Products`."""
        return rows.centred(self.centre, *_in_data_units(self))


@jax.jit
def _in_data_units(frame: Frame) -> tuple[Array, Array]:
    return frame.drift * frame.unit, frame.factor / frame.unit


def count_axes(n_components: int | None, most: int) -> int:
    if n_components is None:
        return most
    if not isinstance(n_components, int) or not 1 <= n_components <= most:
        raise ValueError(
            f"n_components must be an integer from 1 to {most}, got {n_components!r}. "
            "A share of the variance goes in `variance_fraction`."
        )
    return n_components


def within_fraction(values: Array, total: Array, fraction: ArrayLike) -> tuple[Array, Array]:
    """Which values it takes to reach this fraction of the total, and the flag of a bad one."""
    fraction = jnp.asarray(fraction, values.dtype)
    bad = flag(~((fraction > 0) & (fraction <= 1)), Status.BAD_SETTING)
    return jnp.cumsum(values) - values < fraction * total, bad


def is_only_dependence(dtype: DTypeLike, column_squares: Array, limit: Array) -> Array:
    """Whether what lies below ``limit`` is only a dependence among the columns.

    So it is if no dtype is wider, and no column is itself that small.
    """
    smallest = jnp.min(jnp.where(column_squares > 0, column_squares, jnp.inf))
    return (smallest >= limit) & (dtype == jnp.float64)


def judge(
    found: Spectrum, column_squares: Array, by_svd: bool, data_eps: float
) -> tuple[Array, Array]:
    """Which eigenpairs are above the solver's noise, and which have too few digits."""
    values, power = found.pairs.values, 2 if by_svd else 1
    real = values > (16 * eps(values.dtype)) ** power * values[0]
    limit = resolution(values.dtype, data_eps) ** power * values[0]
    if by_svd:
        return real, (values < limit) & ~is_only_dependence(values.dtype, column_squares, limit)
    return real, (values < limit) | found.is_blurred()


def tie_flag(found: Spectrum, kept: Array) -> Array:
    """`eigen.tie_flag` of the kept values, and the one after them."""
    return eigen.tie_flag(jnp.where(jnp.append(True, kept), found.values_and_next, 0))


def choose_solver(n_rows: int, n_features: int, count: int, sparse: bool = False) -> str:
    """The solver that needs the least time for ``count`` eigenpairs at this shape."""
    # A Krylov fit takes about eight passes. An accelerator forms a product so much faster
    # than it runs the small steps between passes that they pay only much later.
    blocks_to_win = 48 if hardware.on_cpu() else 320
    block = eigen.krylov_block_size(count)
    if min(n_rows, n_features) >= (max(6 * block, 256) if sparse else blocks_to_win * block):
        return "krylov"
    return "covariance" if n_rows >= n_features else "gram"


def solver_for(rows: Rows, count: int, solver: str) -> str:
    if solver == "auto":
        return choose_solver(rows.n_rows, rows.n_features, count, isinstance(rows, SparseRows))
    if solver not in SOLVERS:
        raise ValueError(f"solver must be 'auto' or one of {SOLVERS}, got {solver!r}.")
    return solver


@partial(jax.jit, static_argnames="count")
def by_covariance(moments: Moments, factor: Array, count: int) -> Spectrum:
    return eigen.leading_spectrum(moments.scaled_scatter * factor * factor[:, None], count)


def _scatter_term(frame: Frame, block: Array, tile: Tile) -> Array:
    z = laid_out(frame.apply(tile))
    scores = blank(matmul(z, laid_out(block.T)), tile.weights)
    return matmul(laid_out((scores * tile.weights[:, None]).T), z)


def _scatter_times(rows: Rows, frame: Frame, block: Array) -> Array:
    return rows.sum(Partial(_scatter_term, frame, block))


def _squares_term(frame: Frame, axes: Array, tile: Tile) -> Array:
    scores = blank(inner(laid_out(frame.apply(tile)), axes), tile.weights)
    return matmul(tile.weights, blank(scores**2, tile.weights))


def squares_along(rows: Rows, frame: Frame, axes: Array) -> Array:
    """The weighted sum of the squared scores on each axis."""
    if isinstance(rows, SparseRows | DirectRows):
        return frame.implicit(rows).squares_along(axes)
    return rows.sum(Partial(_squares_term, frame, axes))


def _outside_term(frame: Frame, axes: Array, tile: Tile) -> Array:
    z = laid_out(frame.weighted(tile))
    return jnp.sum(laid_out(z - matmul(inner(z, axes), axes)) ** 2)


def squares_outside(rows: Rows, frame: Frame, axes: Array) -> Array:
    """The weighted sum of the rows' squared distances from the span of orthonormal axes."""
    return rows.sum(Partial(_outside_term, frame, axes))


@jax.jit
def _with_axes(left: Spectrum, axes: Array) -> Spectrum:
    """The spectrum of ``Z' Z``, from that of ``Z Z'`` and its vectors times Z."""
    values = left.pairs.values
    real = values > 16 * eps(values.dtype) * values[0]
    axes = axes * (real * reciprocal(jnp.linalg.norm(axes, axis=1)))[:, None]
    return left._replace(pairs=Eigenpairs(values, axes))


@partial(jax.jit, static_argnames="count")
def _by_gram(frame: Frame, tile: Tile, count: int) -> Spectrum:
    z = frame.weighted(tile)
    left = eigen.leading_spectrum(gram(z), count)
    return _with_axes(left, matmul(left.pairs.vectors, z))


@partial(jax.jit, static_argnames="count")
def _left_spectrum(square: Array, count: int) -> Spectrum:
    found = eigen.leading_spectrum(square, min(count, len(square)))
    padded = (jnp.zeros((count, *v.shape[1:]), v.dtype).at[: len(v)].set(v) for v in found.pairs)
    return found._replace(pairs=Eigenpairs(*padded))


def _by_own_gram(z: Products, count: int) -> Spectrum:
    left = _left_spectrum(z.gram(), count)
    return _with_axes(left, z.combine(left.pairs.vectors))


def _by_sparse_krylov(z: Centred, count: int, tol: ArrayLike) -> Spectrum:
    """The steps between products grow with the length of the vectors, so take the shorter side."""
    wide = z.shape[0] < z.shape[1]
    guess = jnp.zeros((eigen.krylov_block_size(count), min(z.shape)), z.factor.dtype)
    operator = z.gram_times if wide else z.scatter_times
    found = eigen.krylov_eigenpairs(operator, guess, count, tol, host_loop)
    return _with_axes(found, z.combine(found.pairs.vectors)) if wide else found


def _absorb(frame: Frame, triangle: Array, tile: Tile) -> Array:
    return lapack.triangle(jnp.concatenate([triangle, frame.weighted(tile)]))


@partial(jax.jit, static_argnames="count")
def _singular_pairs(matrix: Array, count: int) -> Spectrum:
    values, axes = lapack.right_singular(matrix)
    return Spectrum.of(Eigenpairs(values**2, axes), count)


def _by_svd(rows: Rows, frame: Frame, count: int) -> Spectrum:
    if rows.n_rows < rows.n_features:
        matrix = frame.weighted(rows.as_tile())
    else:
        empty = jnp.zeros((rows.n_features, rows.n_features), rows.dtype)
        matrix = rows.fold(Partial(_absorb, frame), empty)
    return _singular_pairs(matrix, count)


@partial(jax.jit, static_argnames="block")
def _guess_from(frame: Frame, sample: Array, block: int) -> Array:
    ones = jnp.ones_like(sample[:, 0])
    return eigen.krylov_guess(laid_out(frame.apply(Tile(sample, ones, ones))), block)


def _guess(rows: Rows, frame: Frame, block: int) -> Array:
    """Axes of a sample of the rows, which save a pass or two over all of them."""
    if rows.n_rows < 8 * _SAMPLE_ROWS or block > min(_SAMPLE_ROWS // 4, rows.n_features):
        return jnp.zeros((block, rows.n_features), rows.dtype)
    return _guess_from(frame, rows.glance(_SAMPLE_ROWS)[0], block)


def from_rows(rows: Rows, frame: Frame, count: int, solver: str, tol: ArrayLike | None) -> Spectrum:
    """Eigenpairs by a solver that reads the rows."""
    tol = jnp.asarray(4 * eps(rows.dtype) ** 0.5 if tol is None else tol, rows.dtype)
    if isinstance(rows, SparseRows | DirectRows) and solver == "gram":
        return _by_own_gram(frame.implicit(rows), count)
    if isinstance(rows, SparseRows) and solver == "krylov":
        return _by_sparse_krylov(frame.implicit(rows), count, tol)
    traced = rows.is_traced
    operator = Partial(_scatter_times, rows, frame)
    if traced:
        rows, frame, tol = lax.stop_gradient((rows, frame, tol))
    if solver == "gram":
        found = _by_gram(frame, rows.as_tile(), count)
    elif solver == "svd":
        found = _by_svd(rows, frame, count)
    else:
        direct = frame.implicit(rows) if isinstance(rows, DirectRows) else None
        found = eigen.krylov_eigenpairs(
            direct.scatter_times if direct else partial(_scatter_times, rows, frame),
            _guess(rows, frame, eigen.krylov_block_size(count)),
            count,
            tol,
            rows.loop,
        )
    return found._replace(pairs=eigen.differentiable(operator, found.pairs)) if traced else found
