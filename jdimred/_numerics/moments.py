"""Weighted class counts, class means and one pooled centred scatter, and how they combine."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jdimred._numerics import arithmetic, linalg
from jdimred._numerics.arithmetic import eps, matmul, power_of_two, reciprocal, safe_sqrt, two_sum
from jdimred._numerics.indexing import sum_by
from jdimred._numerics.models import Status, flag, location, model, static, unless_fatal
from jdimred._numerics.stages import jit
from jdimred._numerics.tuning import current

_UNSEEN_UNIT = 2.0**-30
_RUN = 1 << 16
Sums = tuple[Array, Array | list[list[Array]]]


class Tile(NamedTuple):
    x: Array
    weights: Array
    labels: Array


def blank(values: Array, weights: Array) -> Array:
    """Zero the non-finite cells of absent rows. The finite ones carry that weight's gradient."""
    return jnp.where(jnp.isfinite(values) | (weights != 0)[:, None], values, 0)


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
    scaled_scatter : (d, d); (d,) for the diagonal alone; (K, d, d) for each class's own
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
    def is_by_class(self) -> bool:
        return self.scaled_scatter.ndim == self.unit.ndim + 2

    @property
    def scatter(self) -> Array:
        """The pooled within-class scatter in the data's units."""
        return _rescaled(self, self.unit)

    @property
    def scaled_squares(self) -> Array:
        """The diagonal of the pooled ``scaled_scatter``."""
        if self.is_diagonal:
            return self.scaled_scatter
        squares = jnp.diagonal(self.scaled_scatter, axis1=-2, axis2=-1)
        return jnp.sum(squares, axis=-2) if self.is_by_class else squares

    def std(self, divisor: ArrayLike) -> Array:
        """Each column's within-class standard deviation, for this divisor."""
        return self.unit * safe_sqrt(self.scaled_squares / divisor)


def _rescaled(moments: Moments, factor: Array) -> Array:
    # One factor at a time: the square of a constant column's factor may overflow.
    if moments.is_diagonal:
        return moments.scaled_scatter * factor * factor
    return moments.scaled_scatter * factor[..., None, :] * factor[..., :, None]


def _of_class(table: Array, labels: Array) -> Array:
    return table if table.shape[0] == 1 else table.at[labels].get(mode="clip")


def _class_sums(values: Array, tile: Tile, n_classes: int) -> Array:
    if n_classes <= current().fused_classes:
        # These fuse into one pass, where a thin product is several times slower.
        shares = [tile.weights * ((tile.labels == k) | (n_classes == 1)) for k in range(n_classes)]
        return jnp.stack([jnp.sum(values * share[:, None], axis=0) for share in shares])
    if n_classes == 1:
        return matmul(tile.weights, values)[None]
    if n_classes > current().indicator_classes:
        return sum_by(tile.labels, values * tile.weights[:, None], n_classes)
    # A product rather than a scatter-add, which on CUDA does not repeat exactly.
    return matmul((tile.labels == jnp.arange(n_classes)[:, None]) * tile.weights, values)


def deviations(centres: Array, unit: Array, tile: Tile) -> Array:
    """Each row less the centre of its class, in units."""
    return blank((tile.x - _of_class(centres, tile.labels)) * (1 / unit), tile.weights)


@jit
def class_counts(weights: Array, labels: Array, n_classes: int) -> tuple[Array, Array, Array]:
    """Each class's total weight and first present row, and the flags of weights and labels."""
    if n_classes == 1:
        labels = jnp.zeros(len(labels), jnp.int32)
    n_rows, classes = len(labels), jnp.arange(n_classes)[:, None]
    index = jnp.arange(n_rows, dtype=jnp.int32)
    places = jnp.where(weights > 0, index, n_rows - 1)
    if n_classes > current().indicator_classes:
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
    # Without the barrier, each sum of the counts becomes another sum over the rows.
    counts = lax.optimization_barrier(counts) if current().avoids_waits else counts
    return counts, first, status.astype(jnp.int32)


def first_order_term(pivots: Array, tile: Tile) -> tuple[Array, Array]:
    # Constant weights would cost a batch a transposed copy.
    present = tile._replace(weights=(tile.weights != 0).astype(tile.weights.dtype))
    offsets = jnp.where(tile.weights[:, None] != 0, tile.x - _of_class(pivots, tile.labels), 0)
    size = _class_sums(jnp.abs(offsets), present, 1)[0]
    return _class_sums(offsets, tile, pivots.shape[0]), size


@jit
def centres_and_unit(pivots: Array, counts: Array, sums: Array, size: Array) -> tuple[Array, Array]:
    centres = jnp.where(counts[:, None] > 0, pivots + sums * reciprocal(counts)[:, None], 0)
    return lax.stop_gradient((centres, power_of_two(size)))


@jit
def class_centres(sample: Array, labels: Array, pivots: Array) -> tuple[Array, Array]:
    """`column_centres`, roughly, from a sample of the present rows."""
    weights = jnp.ones_like(sample[:, 0])
    counts = class_counts(weights, labels, pivots.shape[0])[0]
    pivots = jnp.where(jnp.isfinite(pivots), pivots, 0)
    sums, size = first_order_term(pivots, Tile(sample, weights, labels))
    # A column that is constant here may vary elsewhere. Squares that are too large for a small
    # unit show as infinity, whereas those too small for a large one would vanish unseen.
    unit = power_of_two(jnp.where(size > 0, size, _UNSEEN_UNIT))
    return lax.stop_gradient((pivots + sums * reciprocal(counts)[:, None], unit))


def full_term(centres: Array, unit: Array, tile: Tile) -> tuple[Array, list[list[Array]]]:
    """One tile's share of the second pass."""
    z, (n_classes, width) = deviations(centres, unit, tile), centres.shape
    if n_classes > current().fused_classes:
        return _class_sums(z, tile, n_classes), arithmetic.scatter_blocks(z, tile.weights)
    # A few more columns give the class sums in the same product, and save a pass.
    members = (tile.labels[:, None] == jnp.arange(n_classes)) | (n_classes == 1)
    whole = arithmetic.assemble(arithmetic.scatter_blocks(jnp.hstack([z, members]), tile.weights))
    return whole[width:, :width], [[whole[:width, :width]]]


def class_term(moments: Moments, tile: Tile) -> Array:
    """One tile's share of each class's scatter about its mean."""
    drift = _of_class(moments.mean_residuals / moments.unit, tile.labels)
    z = deviations(moments.means, moments.unit, tile) - drift

    def of_class(code: Array) -> Array:
        weights = tile.weights * (tile.labels == code)
        return arithmetic.assemble(arithmetic.scatter_blocks(z, weights))

    return lax.map(of_class, jnp.arange(len(moments.counts)))


def diagonal_term(centres: Array, unit: Array, tile: Tile) -> tuple[Array, Array]:
    z = deviations(centres, unit, tile)
    squares = _class_sums(arithmetic.materialize(blank(z * z, tile.weights)), tile, 1)[0]
    return _class_sums(z, tile, centres.shape[0]), squares


@jit
def from_sums(
    counts: Array, centres: Array, unit: Array, sums: Sums, status: Array, data_eps: float
) -> Moments:
    """Finish the second pass: the corrected two-pass algorithm of Chan, Golub and LeVeque."""
    totals, squares = sums
    drift = totals * reciprocal(counts)[:, None]
    if isinstance(squares, list):
        scatter = arithmetic.assemble(squares) - matmul(totals.T, drift)
    else:
        scatter = squares - jnp.sum(totals * drift, axis=0)
    means, residuals = two_sum(jnp.where(counts[:, None] > 0, centres, 0), drift * unit)
    status = unless_fatal(status, flag(~jnp.isfinite(means), Status.NON_FINITE))
    return Moments(counts, means, residuals, unit, scatter, status, data_eps)


@jit
def cancellation_level(moments: Moments, centres: Array) -> Array:
    """1 if the correction cancelled more than a bit, and 2 if a square left the dtype's range."""
    drift = ((moments.means - centres) + moments.mean_residuals) / moments.unit
    drift = jnp.where(moments.counts[:, None] > 0, drift, 0)
    squares = moments.scaled_squares
    in_range = (squares < jnp.inf) & (squares > jnp.finfo(squares.dtype).tiny ** 0.5)
    constant = (squares == 0) & jnp.all(drift == 0, axis=0)
    return jnp.max(~constant * jnp.where(in_range, matmul(moments.counts, drift**2) > squares, 2))


def _combined(parts: list[Moments], differences: Array, weights: Array) -> tuple[Array, Array]:
    """Unit and scaled scatter of the ``parts`` together with weighted rows ``differences``."""
    differences = jnp.where(weights[:, None] > 0, differences, 0)
    size = jnp.max(jnp.abs(differences), axis=0)
    for part in parts:
        size = jnp.maximum(size, jnp.where(part.scaled_squares > 0, part.unit, 0))
    unit = power_of_two(size)
    z = differences / unit
    weighted = z * weights[:, None]
    if parts[0].is_by_class:
        scatter = weighted[:, :, None] * z[:, None]
    else:
        scatter = jnp.sum(weighted * z, axis=0) if parts[0].is_diagonal else matmul(weighted.T, z)
    for part in parts:
        scatter = scatter + _rescaled(part, part.unit / unit)
    return unit, scatter


@jit
def merge(a: Moments, b: Moments) -> Moments:
    """The moments of the rows of ``a`` and ``b`` together.

    ``S = S_a + S_b + sum_k (n_ak n_bk / n_k) g_k g_k'``, where ``g_k`` is the gap between the
    two means of class k (Chan, Golub and LeVeque, 1983). Nothing is ever subtracted.
    """
    if a.means.shape != b.means.shape or a.scaled_scatter.shape != b.scaled_scatter.shape:
        raise ValueError(
            "Moments to merge must have the same classes, columns and kind of scatter; "
            f"the means have shapes {a.means.shape} and {b.means.shape}."
        )
    counts = a.counts + b.counts
    differences = (b.means - a.means) + (b.mean_residuals - a.mean_residuals)
    share = (b.counts * reciprocal(counts))[:, None]
    # Step from the heavier side, so that an empty side leaves the other's mean untouched.
    from_b = share > 0.5
    back = b.mean_residuals - differences * (a.counts * reciprocal(counts))[:, None]
    step = jnp.where(from_b, back, a.mean_residuals + differences * share)
    means, residuals = two_sum(jnp.where(from_b, b.means, a.means), step)
    unit, scatter = _combined([a, b], differences, a.counts * share[:, 0])
    data_eps = max(a.data_eps, b.data_eps)
    return Moments(counts, means, residuals, unit, scatter, a.status | b.status, data_eps)


def of_one_class(total: Array, mean: Array, unit: Array, scatter: Array) -> Moments:
    """The moments that a model was fitted to, from what it kept of them."""
    means = mean[None]
    return Moments(total[None], means, 0 * means, unit, scatter, jnp.int32(0), eps(unit.dtype))


def centred_means(moments: Moments, shares: Array) -> tuple[Array, Array, Array]:
    """The average of the class means by ``shares``, its residual, and the means less it."""
    anchor = moments.means[jnp.argmax(shares)]
    offsets = (moments.means - anchor) + moments.mean_residuals
    step = matmul(shares, offsets)
    return *two_sum(anchor, step), jnp.where(moments.counts[:, None] > 0, offsets - step, 0)


def pool(moments: Moments) -> Moments:
    """The moments of the same rows as one class, whose scatter is the total scatter."""
    if moments.is_by_class:
        moments = replace(moments, scaled_scatter=jnp.sum(moments.scaled_scatter, axis=0))
    if moments.counts.shape[0] == 1:
        return moments
    total = jnp.sum(moments.counts, keepdims=True)
    mean, residual, differences = centred_means(moments, moments.counts * reciprocal(total))
    unit, scatter = _combined([moments], differences, moments.counts)
    parts = (total, mean[None], residual[None], unit, scatter)
    return Moments(*parts, moments.status, moments.data_eps)


def residual_dof(counts: Array, status: Array, lost: ArrayLike) -> tuple[Array, Array]:
    """The divisor ``total weight - lost``, and ``status`` flagged if nothing is left of it."""
    total = jnp.sum(counts)
    divisor = total - lost
    enough = divisor > eps(counts.dtype) ** 0.5 * total
    return divisor, unless_fatal(status, flag(~enough, Status.TOO_LITTLE_WEIGHT))


def is_well_conditioned(moments: Moments) -> Array:
    """Whether the scatter is known to about three digits in every direction, not only the large."""
    norm = reciprocal(safe_sqrt(moments.scaled_squares))
    matrix = moments.scaled_scatter * norm * norm[:, None]
    margin = arithmetic.resolution(norm.dtype) * jnp.linalg.norm(matrix)
    return jnp.isfinite(linalg.cholesky(arithmetic.with_diagonal(matrix, 1 - margin))[-1, -1])


def is_coarse(mean: Array, std: Array, data_eps: float) -> Array:
    """Which columns vary, but by so few rounding steps that rounding shapes their spread."""
    return (std > 0) & (std < 4 * data_eps * abs(mean))
