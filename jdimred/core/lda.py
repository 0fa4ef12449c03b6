"""Linear discriminant analysis, as a projection and as a classifier.

The axes solve ``S_b a = ratio S_w a`` and have unit pooled within-class variance. The pooled
covariance divides by n - K. Priors weight the between-class scatter and move the intercept.
Reference: Venables and Ripley, *Modern Applied Statistics with S* (2002), section 12.1.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import eigen
from jdimred._numerics.products import inner, matmul, with_diagonal
from jdimred._numerics.scales import eps, reciprocal, root, two_sum
from jdimred._numerics.status import Status, flag, spoil, unless_fatal
from jdimred._numerics.tables.rows import Rows, Tile, as_rows, as_table, map_rows
from jdimred._numerics.tables.sparse import Centred, SparseRows
from jdimred.core._bayes import decision_function as decision_function
from jdimred.core._bayes import predict as predict
from jdimred.core._bayes import predict_log_proba as predict_log_proba
from jdimred.core._bayes import predict_proba as predict_proba
from jdimred.core._model import location, model, static
from jdimred.core._solvers import discriminant, within_class
from jdimred.core.moments import Moments, accumulate, deviations, is_coarse

SOLVERS = ("cholesky", "svd")
# In standard deviations. The axes take a class that is further from the others to be this far.
_FURTHEST = 1e10


@model
class LDAModel:
    """All ``a = min(K - 1, d)`` discriminant axes. Those past ``rank`` are zero.

    Attributes
    ----------
    counts, priors : (K,)
        Both are zero for a class that has no rows.
    means : (K, d)
    xbar : (d,)
        The prior-weighted mean, which `transform` sends to the origin.
    scalings : (d, a)
    centroids : (K, a)
        The class means on the axes.
    fisher_ratios, explained_variance_ratio : (a,)
        Between- over within-class scatter on each axis, and its share of their sum.
    structure : (d, a)
        The correlation of each variable with each axis over the training rows.
    shrinkage : float
    within_std : (d,)
    within : (d, d), or (n, d) for wide data
        The within-class correlation, or rows whose cross-product it is. A large sparse table
        leaves it empty.
    rank, status : int
    n_components : int
        How many axes `transform` returns. Classification uses all.
    """

    counts: Array
    priors: Array
    means: Array = location()
    xbar: Array = location()
    scalings: Array
    centroids: Array
    fisher_ratios: Array
    explained_variance_ratio: Array
    structure: Array
    shrinkage: Array
    within_std: Array
    within: Array
    rank: Array
    status: Array
    n_components: int = static()

    def scores(self, tile: Array, count: int | None = None) -> Array:
        return inner(tile - self.xbar, self.scalings[:, :count].T)

    def spherical(self) -> tuple[Callable[[Array], Array], Array, tuple[int, int]]:
        return self.scores, self.centroids, (self.xbar.shape[0], 0)


def _structure(
    within: Array | Centred,
    relative_std: Array,
    gaps: Array,
    classes: discriminant.Classes,
    axes: Array,
) -> Array:
    """Total correlations (d, a), from standardised gaps and axes."""
    shares = classes.counts / classes.divisor
    gaps = gaps - matmul(shares / jnp.sum(shares), gaps)
    covariance = within_class.times(within, axes * relative_std) * relative_std
    covariance += matmul(inner(axes, gaps) * shares, gaps)
    column_std = root(relative_std**2 + matmul(shares, gaps**2))
    axis_std = root(jnp.sum(covariance * axes, axis=1))
    return covariance.T * reciprocal(axis_std) * reciprocal(column_std)[:, None]


def _within(moments: Moments, wide_rows: Tile | Centred | None) -> Array | Centred:
    """The within-class correlation, in the form that `within_class` takes."""
    norm = reciprocal(root(moments.scaled_squares))
    if wide_rows is None:
        return moments.scaled_scatter * norm * norm[:, None]
    if isinstance(wide_rows, Centred):
        return replace(wide_rows, factor=wide_rows.factor * norm)
    drift = (moments.mean_residuals / moments.unit).at[wide_rows.labels].get(mode="clip")
    within = deviations(moments.means, moments.unit, wide_rows) - drift
    return within * root(wide_rows.weights)[:, None] * norm


class _Frame(NamedTuple):
    """The origin, the class means less it, and `discriminant.column_scales`."""

    xbar: Array
    gaps: Array
    standard_gaps: Array
    active: Array
    scale: Array


def _frame(moments: Moments, priors: Array, within_std: Array, from_median: bool) -> _Frame:
    present = moments.counts[:, None] > 0
    if from_median:
        anchor, offsets, active, scale = discriminant.median_offsets(moments, within_std)
    else:
        anchor = moments.means[jnp.argmax(priors)]
        offsets = jnp.where(present, (moments.means - anchor) + moments.mean_residuals, 0)
        active, scale = discriminant.column_scales(within_std, jnp.ptp(offsets, axis=0))
    standard = jnp.clip(offsets * reciprocal(scale), -_FURTHEST, _FURTHEST)
    middle = matmul(priors, standard)
    xbar, residual = two_sum(anchor, middle * scale)
    gaps = jnp.where(present, offsets - middle * scale, 0) + residual
    return _Frame(xbar, gaps, jnp.where(present, standard - middle, 0), active, scale)


def _far_classes(centroids: Array, frame: _Frame, by_svd: bool) -> Array:
    """The flag that rounding beside a far class may have confused others."""
    far = eps(centroids.dtype) * jnp.max(jnp.abs(centroids), axis=1) > 1e-3
    if by_svd:
        return flag(jnp.sum(far) > 1, Status.UNRESOLVED)
    # The largest gap of a column with no spread says nothing of its smallest.
    separating = jnp.any(~frame.active & (frame.scale > 0)) & (len(centroids) > 2)
    return flag(jnp.any(far) | separating, Status.UNRESOLVED)


@partial(jax.jit, static_argnames=("n_components", "always_shrink", "solver", "sweep"))
def _solve(
    moments: Moments,
    wide_rows: Tile | Centred | None,
    priors: ArrayLike | None,
    shrinkage: ArrayLike | None,
    n_components: int | None,
    always_shrink: bool,
    solver: str,
    sweep: bool = False,
) -> LDAModel:
    count, n_components = discriminant.count_axes(n_components, *moments.means.shape)
    if always_shrink and shrinkage is not None:
        raise ValueError("Give either a shrinkage or always_shrink=True, not both.")
    if solver not in SOLVERS:
        raise ValueError(f"solver must be one of {SOLVERS}, got {solver!r}.")
    classes = discriminant.weigh_classes(moments.counts, priors, moments.status)
    within, within_std = _within(moments, wide_rows), moments.spread(classes.divisor)
    by_svd = solver == "svd"
    frame = xbar, gaps, standard_gaps, active, scale = _frame(
        moments, classes.priors, within_std, by_svd
    )

    factor = discriminant.between_factor(standard_gaps, classes)
    by_chance = jnp.sum(classes.priors * (1 - classes.priors) * reciprocal(classes.counts))
    solve = partial(
        within_class.solve,
        within,
        active,
        signal=factor * reciprocal(root(by_chance)),
        total=jnp.sum(classes.counts),
        divisor=classes.divisor,
        shrinkage=shrinkage,
        always_shrink=always_shrink,
        by_spectrum=sweep or by_svd,
    )
    if by_svd:
        lengths, basis = discriminant.orthonormal_factor(factor)
        solution = solve(basis)
        axes = discriminant.axes_by_svd(lengths, basis, solution.rows, classes, count)
    else:
        solution = solve(factor)
        axes = discriminant.axes_of(factor, solution.rows, solution.ridge, classes, count)

    scalings = axes.vectors * reciprocal(scale)
    sign = eigen.signs(scalings, moments.data_eps)[:, None]
    standard_axes, scalings = axes.vectors * sign, scalings * sign
    centroids, amount = inner(gaps, scalings), solution.shrinkage
    status = classes.status | flag(~((amount >= 0) & (amount <= 1)), Status.BAD_SETTING)
    coarse = is_coarse(xbar, within_std + jnp.max(jnp.abs(gaps), axis=0), moments.data_eps)
    status = unless_fatal(
        status,
        axes.status
        | solution.status
        | _far_classes(centroids, frame, by_svd)
        | flag(coarse, Status.COARSE_COLUMN),
    )
    fisher_ratios, explained = discriminant.ratios(axes, classes)
    relative_std = within_std * reciprocal(scale)
    fitted = LDAModel(
        counts=classes.counts,
        priors=classes.priors,
        means=jnp.where(classes.counts[:, None] > 0, moments.means, jnp.nan),
        xbar=xbar,
        scalings=scalings.T,
        centroids=centroids,
        fisher_ratios=fisher_ratios,
        explained_variance_ratio=explained,
        structure=_structure(within, relative_std, standard_gaps, classes, standard_axes),
        shrinkage=amount,
        within_std=within_std,
        within=moments.means[:0] if isinstance(within, Centred) else within,
        rank=axes.rank,
        status=status,
        n_components=n_components,
    )
    return spoil(fitted, status)


@partial(jax.jit, static_argnames=("n_components", "always_shrink", "solver", "sweep"))
def fit_moments(
    moments: Moments,
    *,
    n_components: int | None = None,
    priors: ArrayLike | None = None,
    shrinkage: ArrayLike | None = None,
    always_shrink: bool = False,
    solver: str = "cholesky",
    sweep: bool = False,
) -> LDAModel:
    """`fit`, from the class moments of the rows.

    ``sweep`` solves by an eigendecomposition, which a ``vmap`` over ``shrinkage`` shares.
    """
    if moments.is_diagonal:
        raise ValueError("LDA needs the full scatter; fit the moments with diagonal=False.")
    return _solve(moments, None, priors, shrinkage, n_components, always_shrink, solver, sweep)


@partial(jax.jit, static_argnames=("n_classes", "n_components", "always_shrink", "solver", "dtype"))
def fit(
    x: ArrayLike | Rows,
    y: ArrayLike | None,
    *,
    n_classes: int,
    n_components: int | None = None,
    weights: ArrayLike | None = None,
    priors: ArrayLike | None = None,
    shrinkage: ArrayLike | None = None,
    always_shrink: bool = False,
    solver: str = "cholesky",
    dtype: DTypeLike | None = None,
) -> LDAModel:
    """Find the discriminant axes of labelled rows.

    Parameters
    ----------
    x : (n, d)
        If n < d, no (d, d) matrix is built.
    y : (n,) integer codes in ``0 .. n_classes - 1``
    n_components : int, optional
        How many axes `transform` returns; all by default.
    priors : (n_classes,), optional
        The class shares by default. Rescaled to sum to 1 over the classes that have rows.
    shrinkage : float in [0, 1], optional
        The within-class covariance becomes ``(1 - s) S + s diag(S)``. By default s is 0,
        unless there are fewer than three rows per varying column; then it is estimated.
    always_shrink : bool
        Estimate the shrinkage however many rows there are.
    solver : {"cholesky", "svd"}
        The first sets ``Status.UNRESOLVED`` if a class lies too far from the others for it, or
        the axes lean on nearly dependent columns. The second copes with both, is several times
        slower, and has no derivative.
    """
    rows = as_rows(x, y, weights, dtype)
    wide = rows.n_rows < rows.n_features
    wide_rows: Tile | Centred | None
    if isinstance(rows, SparseRows) and within_class.is_implicit(rows.n_rows, rows.n_features):
        moments = accumulate(rows, n_classes, diagonal=True)
        wide_rows = rows.centred(moments.means, moments.mean_residuals, 1 / moments.unit)
    else:
        moments = accumulate(rows, n_classes, diagonal=wide)
        wide_rows = rows.as_tile() if wide else None
    return _solve(moments, wide_rows, priors, shrinkage, n_components, always_shrink, solver)


@jax.jit
def to_moments(model: LDAModel) -> Moments:
    """The class moments of the training rows."""
    means, unit = jnp.nan_to_num(model.means), jnp.where(model.within_std > 0, model.within_std, 1)
    scatter = within_class.as_matrix(model.within) * _divisor(model)
    return Moments(model.counts, means, 0 * means, unit, scatter, jnp.int32(0), eps(unit.dtype))


def projection(model: LDAModel) -> tuple[Array, Array]:
    """The ``centre`` (d,) and ``axes`` (k, d) with which `transform` is ``(x - centre) axes'``."""
    return model.xbar, model.scalings[:, : model.n_components].T


@jax.jit
def transform(model: LDAModel, x: ArrayLike) -> Array:
    """The discriminant scores (n, n_components) of ``x`` (n, d)."""
    scores = partial(model.scores, count=model.n_components)
    return map_rows(scores, as_table(x, model.xbar.shape[0]))


@jax.jit
def coef(model: LDAModel) -> Array:
    """The slopes of `decision_function`: (K, d), or (1, d) for two classes."""
    slopes = inner(model.centroids, model.scalings)
    return slopes[1:] - slopes[:1] if slopes.shape[0] == 2 else slopes


@jax.jit
def intercept(model: LDAModel) -> Array:
    """`decision_function` at the origin: (K,), or (1,) for two classes."""
    at_centre = decision_function(model, model.xbar[None]).reshape(-1)
    return at_centre - matmul(coef(model), model.xbar)


def _divisor(model: LDAModel) -> Array:
    return jnp.sum(model.counts - (model.counts > 0))


@jax.jit
def within_scatter(model: LDAModel) -> Array:
    """``S_w = sum_i w_i (x_i - mean_k)(x_i - mean_k)'``, (d, d), before shrinkage."""
    correlation = within_class.as_matrix(model.within)
    return correlation * model.within_std * model.within_std[:, None] * _divisor(model)


@jax.jit
def between_scatter(model: LDAModel) -> Array:
    """``S_b = n sum_k prior_k (mean_k - xbar)(mean_k - xbar)'``, (d, d)."""
    gaps = jnp.where(model.counts[:, None] == 0, 0, model.means - model.xbar)
    gaps = gaps - matmul(model.priors, gaps)
    return matmul(gaps.T * model.priors * jnp.sum(model.counts), gaps)


@jax.jit
def covariance(model: LDAModel) -> Array:
    """The pooled within-class covariance (d, d), after shrinkage."""
    pooled = within_scatter(model) / _divisor(model)
    return with_diagonal((1 - model.shrinkage) * pooled, jnp.diagonal(pooled))
