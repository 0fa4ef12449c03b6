"""Weighted class counts, class means and one pooled centred scatter.

Moments of separate rows `merge` into the moments of all of them, and every linear method has a
``fit_moments``. So they can be accumulated over a stream or inside a training step.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import hardware
from jdimred._numerics.indexing import sum_by
from jdimred._numerics.linear import lapack
from jdimred._numerics.products import assemble, laid_out, matmul, scatter_blocks, with_diagonal
from jdimred._numerics.scales import eps, power_of_two, reciprocal, resolution, root, two_sum
from jdimred._numerics.status import Status, flag, unless_fatal
from jdimred._numerics.tables.direct import DirectRows
from jdimred._numerics.tables.rows import Rows, Tile, as_rows, blank
from jdimred._numerics.tables.sparse import SparseRows
from jdimred.core._model import location, model, static

_SAMPLE_ROWS = 256
_UNSEEN_UNIT = 2.0**-30
# For more, sums by class are not products with a (classes, rows) table of indicators.
_FEW_CLASSES = 64
_RUN = 1 << 16


@model
class Moments:
    """Sufficient statistics of weighted rows in K classes.

    Attributes
    ----------
    counts : (K,)
        Total weight of each class.
    means, mean_residuals : (K, d)
        Class means, and what rounding cut from them. The second keeps differences between
        means accurate far from the origin.
    unit : (d,)
        A power of two that scales with each column's spread, so that squares stay in range.
    scaled_scatter : (d, d), or (d,) for the diagonal alone
        ``sum_i w_i z_i z_i'`` with ``z_i = (x_i - mean of its class) / unit``.
    status : int
    data_eps : float
        Machine epsilon of the data.
    """

    counts: Array
    means: Array = location()
    mean_residuals: Array
    unit: Array
    scaled_scatter: Array
    status: Array
    data_eps: float = static()

    @property
    def is_diagonal(self) -> bool:
        return self.scaled_scatter.ndim == self.unit.ndim

    @property
    def scatter(self) -> Array:
        """The pooled within-class scatter in the data's units."""
        return _rescaled(self, self.unit)

    @property
    def scaled_squares(self) -> Array:
        """The diagonal of ``scaled_scatter``."""
        if self.is_diagonal:
            return self.scaled_scatter
        return jnp.diagonal(self.scaled_scatter, axis1=-2, axis2=-1)

    def spread(self, divisor: ArrayLike) -> Array:
        """Each column's within-class standard deviation, for this divisor."""
        return self.unit * root(self.scaled_squares / divisor)


def _rescaled(moments: Moments, factor: Array) -> Array:
    # One factor at a time: the square of a constant column's factor may overflow.
    if moments.is_diagonal:
        return moments.scaled_scatter * factor * factor
    return moments.scaled_scatter * factor[..., None, :] * factor[..., :, None]


def _of_class(table: Array, labels: Array) -> Array:
    return table if table.shape[0] == 1 else table.at[labels].get(mode="clip")


def _class_sums(values: Array, tile: Tile, n_classes: int) -> Array:
    if not hardware.on_cpu() and n_classes <= 8:
        # These fuse into one pass, where a thin product is several times slower.
        shares = [tile.weights * ((tile.labels == k) | (n_classes == 1)) for k in range(n_classes)]
        return jnp.stack([jnp.sum(values * share[:, None], axis=0) for share in shares])
    if n_classes == 1:
        return matmul(tile.weights, values)[None]
    if hardware.on_cpu() and n_classes > _FEW_CLASSES:
        return sum_by(tile.labels, values * tile.weights[:, None], n_classes)
    # A product rather than a scatter-add, which on CUDA does not repeat exactly.
    return matmul((tile.labels == jnp.arange(n_classes)[:, None]) * tile.weights, values)


def _width(n_classes: int) -> int:
    """The cells for each row that `_class_sums` makes, where they can be many."""
    return 0 if hardware.on_cpu() else n_classes


def deviations(centres: Array, unit: Array, tile: Tile) -> Array:
    """Each row less the centre of its class, in units."""
    return blank((tile.x - _of_class(centres, tile.labels)) * (1 / unit), tile.weights)


@partial(jax.jit, static_argnames="n_classes")
def census(weights: Array, labels: Array, n_classes: int) -> tuple[Array, Array, Array]:
    """Each class's total weight and first present row, and the flags of weights and labels."""
    if n_classes == 1:
        labels = jnp.zeros_like(labels)
    n_rows, classes = len(labels), jnp.arange(n_classes)[:, None]
    index = jnp.arange(n_rows, dtype=jnp.int32)
    places = jnp.where(weights > 0, index, n_rows - 1)
    if hardware.on_cpu() and n_classes > _FEW_CLASSES:
        codes, n_runs = jnp.clip(labels, 0, n_classes - 1), -(-n_rows // _RUN)
        # In runs of rows, since one long sum would round.
        counts = sum_by(index // _RUN * n_classes + codes, weights, n_runs * n_classes)
        counts = jnp.sum(counts.reshape(n_runs, n_classes), axis=0)
        first = jnp.full(n_classes, n_rows - 1, jnp.int32).at[codes].min(places)
    else:
        counts = jnp.sum(jnp.where(labels == classes, weights, 0), axis=1)
        first = jnp.min(jnp.where(labels == classes, places, n_rows - 1), axis=1)
    bad_weight = ~((weights >= 0) & (weights < jnp.inf))
    bad_label = ((labels < 0) | (labels >= n_classes)) & (weights != 0)
    status = jnp.max(bad_weight * int(Status.BAD_WEIGHTS) + bad_label * int(Status.BAD_LABELS))
    return counts, first, status.astype(jnp.int32)


def census_of(rows: Rows, n_classes: int) -> tuple[Array, Array, Array]:
    if isinstance(rows, DirectRows):
        return rows.census(n_classes)
    return census(rows.weights, rows.labels, n_classes)


def _first_order(pivots: Array, tile: Tile) -> tuple[Array, Array]:
    offsets = jnp.where(tile.weights[:, None] != 0, tile.x - _of_class(pivots, tile.labels), 0)
    size = _class_sums(jnp.abs(offsets), tile._replace(weights=jnp.ones_like(tile.weights)), 1)[0]
    return _class_sums(offsets, tile, pivots.shape[0]), size


@jax.jit
def _centres_and_unit(
    pivots: Array, counts: Array, sums: Array, size: Array
) -> tuple[Array, Array]:
    centres = jnp.where(counts[:, None] > 0, pivots + sums * reciprocal(counts)[:, None], 0)
    return lax.stop_gradient((centres, power_of_two(size)))


def locate(rows: Rows, counts: Array, pivots: Array) -> tuple[Array, Array]:
    """The first pass: each class's centre and each column's unit.

    Sums are taken about a pivot row of the class, so a constant column's centre is exact.
    """
    return _centres_and_unit(
        pivots, counts, *rows.sum(Partial(_first_order, pivots), _width(len(pivots)))
    )


@jax.jit
def locate_by_sample(sample: Array, labels: Array, pivots: Array) -> tuple[Array, Array]:
    """`locate`, roughly, from a sample of the present rows."""
    weights = jnp.ones_like(sample[:, 0])
    counts = census(weights, labels, pivots.shape[0])[0]
    pivots = jnp.where(jnp.isfinite(pivots), pivots, 0)
    sums, size = _first_order(pivots, Tile(sample, weights, labels))
    # A column that is constant here may vary elsewhere. Squares that are too large for a small
    # unit show as infinity, whereas those too small for a large one would vanish unseen.
    unit = power_of_two(jnp.where(size > 0, size, _UNSEEN_UNIT))
    return lax.stop_gradient((pivots + sums * reciprocal(counts)[:, None], unit))


def full_term(centres: Array, unit: Array, tile: Tile) -> tuple[Array, list[list[Array]]]:
    """One tile's share of the second pass."""
    z = deviations(centres, unit, tile)
    return _class_sums(z, tile, centres.shape[0]), scatter_blocks(z, tile.weights)


def _diagonal_term(centres: Array, unit: Array, tile: Tile) -> tuple[Array, Array]:
    z = deviations(centres, unit, tile)
    squares = _class_sums(laid_out(blank(z * z, tile.weights)), tile, 1)[0]
    return _class_sums(z, tile, centres.shape[0]), squares


@partial(jax.jit, static_argnames="data_eps")
def from_sums(
    counts: Array,
    centres: Array,
    unit: Array,
    sums: tuple[Array, Array | list[list[Array]]],
    status: Array,
    data_eps: float,
) -> Moments:
    """Finish the second pass: the corrected two-pass algorithm of Chan, Golub and LeVeque."""
    totals, squares = sums
    drift = totals * reciprocal(counts)[:, None]
    if isinstance(squares, list):
        scatter = assemble(squares) - matmul(totals.T, drift)
    else:
        scatter = squares - jnp.sum(totals * drift, axis=0)
    means, residuals = two_sum(jnp.where(counts[:, None] > 0, centres, 0), drift * unit)
    status = unless_fatal(status, flag(~jnp.isfinite(means), Status.NON_FINITE))
    return Moments(counts, means, residuals, unit, scatter, status, data_eps)


@jax.jit
def fault_about(moments: Moments, centres: Array) -> Array:
    """1 if the correction cancelled more than a bit, and 2 if a square left the dtype's range."""
    drift = ((moments.means - centres) + moments.mean_residuals) / moments.unit
    drift = jnp.where(moments.counts[:, None] > 0, drift, 0)
    squares = moments.scaled_squares
    in_range = (squares < jnp.inf) & (squares > jnp.finfo(squares.dtype).tiny ** 0.5)
    constant = (squares == 0) & jnp.all(drift == 0, axis=0)
    return jnp.max(~constant * jnp.where(in_range, matmul(moments.counts, drift**2) > squares, 2))


def _sample_size(rows: Rows, n_classes: int) -> int:
    """Enough rows to place each class within a spread of its mean, and few beside the table."""
    least = next((size for size in (32, 64) if size**2 >= rows.n_rows), _SAMPLE_ROWS)
    return max(least, min(4 * n_classes, 8 * _SAMPLE_ROWS))


def accumulate(rows: Rows, n_classes: int = 1, diagonal: bool = False) -> Moments:
    """The moments of `Rows`, in two passes. With one class, labels are ignored.

    Outside ``jit`` the first pass reads only a sample, unless that proves too rough.
    """

    def about(centres: Array, unit: Array) -> Moments:
        if isinstance(rows, DirectRows):
            sums = rows.sums_about(centres, unit, diagonal)
        else:
            term = Partial(_diagonal_term if diagonal else full_term, centres, unit)
            sums = rows.sum(term, _width(n_classes))
        return from_sums(counts, centres, unit, sums, status, rows.data_eps)

    counts, first, status = census_of(rows, n_classes)
    if isinstance(rows, SparseRows):
        means, residuals, unit, scatter = rows.summary(n_classes, diagonal)
        status = unless_fatal(status, flag(~jnp.isfinite(means), Status.NON_FINITE))
        return Moments(counts, means, residuals, unit, scatter, status, rows.data_eps)
    pivots = rows.take(first)
    if not rows.is_traced:
        centres, unit = locate_by_sample(*rows.glance(_sample_size(rows, n_classes)), pivots)
        moments = about(centres, unit)
        if (fault := int(fault_about(moments, centres))) == 1:
            centres, moments = moments.means, about(moments.means, unit)
            fault = int(fault_about(moments, centres))
        if not fault:
            return moments
    return about(*locate(rows, counts, pivots))


@partial(jax.jit, static_argnames=("n_classes", "diagonal", "dtype"))
def fit(
    x: ArrayLike | Rows,
    y: ArrayLike | None = None,
    *,
    n_classes: int = 1,
    weights: ArrayLike | None = None,
    diagonal: bool = False,
    dtype: DTypeLike | None = None,
) -> Moments:
    """Compute the moments of a table.

    Parameters
    ----------
    x : (n, d)
    y : (n,) integer codes in ``0 .. n_classes - 1``, optional
        A class may have no rows.
    diagonal : bool
        Keep only each column's sum of squares, which is all that scaling needs.
    """
    if (y is None) != (n_classes == 1):
        raise ValueError("Give both y and n_classes (at least 2), or neither.")
    return accumulate(as_rows(x, y, weights, dtype), n_classes, diagonal)


def _with_spread_of(
    parts: tuple[Moments, ...], gaps: Array, gap_weights: Array
) -> tuple[Array, Array]:
    """Unit and scaled scatter of the ``parts`` together with weighted rows ``gaps``."""
    gaps = jnp.where(gap_weights[:, None] > 0, gaps, 0)
    size = jnp.max(jnp.abs(gaps), axis=0)
    for part in parts:
        size = jnp.maximum(size, jnp.where(part.scaled_squares > 0, part.unit, 0))
    unit = power_of_two(size)
    z = gaps / unit
    weighted = z * gap_weights[:, None]
    scatter = jnp.sum(weighted * z, axis=0) if parts[0].is_diagonal else matmul(weighted.T, z)
    for part in parts:
        scatter = scatter + _rescaled(part, part.unit / unit)
    return unit, scatter


@jax.jit
def merge(a: Moments, b: Moments) -> Moments:
    """The moments of the rows of ``a`` and ``b`` together.

    ``S = S_a + S_b + sum_k (n_ak n_bk / n_k) g_k g_k'``, where ``g_k`` is the gap between the
    two means of class k (Chan, Golub and LeVeque, 1983). Nothing is ever subtracted.
    """
    if a.means.shape != b.means.shape or a.is_diagonal != b.is_diagonal:
        raise ValueError(
            "Moments to merge must have the same classes, columns and `diagonal` setting; "
            f"the means have shapes {a.means.shape} and {b.means.shape}."
        )
    counts = a.counts + b.counts
    gaps = (b.means - a.means) + (b.mean_residuals - a.mean_residuals)
    share = (b.counts * reciprocal(counts))[:, None]
    # Step from the heavier side, so that an empty side leaves the other's mean untouched.
    from_b = share > 0.5
    step = jnp.where(
        from_b,
        b.mean_residuals - gaps * (a.counts * reciprocal(counts))[:, None],
        a.mean_residuals + gaps * share,
    )
    means, residuals = two_sum(jnp.where(from_b, b.means, a.means), step)
    unit, scatter = _with_spread_of((a, b), gaps, a.counts * share[:, 0])
    data_eps = max(a.data_eps, b.data_eps)
    return Moments(counts, means, residuals, unit, scatter, a.status | b.status, data_eps)


def of_one_class(total: Array, mean: Array, unit: Array, scaled_scatter: Array) -> Moments:
    """The moments that a model was fitted to, from what it kept of them."""
    means = mean[None]
    return Moments(
        total[None], means, 0 * means, unit, scaled_scatter, jnp.int32(0), eps(unit.dtype)
    )


def centred_means(moments: Moments, shares: Array) -> tuple[Array, Array, Array]:
    """The average of the class means by ``shares``, its residual, and the means less it."""
    anchor = moments.means[jnp.argmax(shares)]
    offsets = (moments.means - anchor) + moments.mean_residuals
    step = matmul(shares, offsets)
    return *two_sum(anchor, step), jnp.where(moments.counts[:, None] > 0, offsets - step, 0)


def pool(moments: Moments) -> Moments:
    """The moments of the same rows as one class, whose scatter is the total scatter."""
    if moments.counts.shape[0] == 1:
        return moments
    total = jnp.sum(moments.counts, keepdims=True)
    mean, residual, gaps = centred_means(moments, moments.counts * reciprocal(total))
    unit, scatter = _with_spread_of((moments,), gaps, moments.counts)
    return Moments(
        total, mean[None], residual[None], unit, scatter, moments.status, moments.data_eps
    )


def freedom(counts: Array, status: Array, lost: ArrayLike) -> tuple[Array, Array]:
    """The divisor ``total weight - lost``, and ``status`` flagged if nothing is left of it."""
    total = jnp.sum(counts)
    divisor = total - lost
    enough = divisor > eps(counts.dtype) ** 0.5 * total
    return divisor, unless_fatal(status, flag(~enough, Status.TOO_LITTLE_WEIGHT))


def is_well_conditioned(moments: Moments) -> Array:
    """Whether the scatter is known to about three digits in every direction, not only the large."""
    norm = reciprocal(root(moments.scaled_squares))
    matrix = moments.scaled_scatter * norm * norm[:, None]
    margin = resolution(norm.dtype) * jnp.linalg.norm(matrix)
    return jnp.isfinite(lapack.cholesky(with_diagonal(matrix, 1 - margin))[-1, -1])


def is_coarse(mean: Array, spread: Array, data_eps: float) -> Array:
    """Which columns vary, but by so few rounding steps that rounding shapes their spread."""
    return (spread > 0) & (spread < 4 * data_eps * abs(mean))
