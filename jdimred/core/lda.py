"""Linear discriminant analysis, as a projection and as a classifier.

The axes solve ``S_b a = ratio S_w a`` and have unit pooled within-class variance. The pooled
covariance divides by n - K. Priors weight the between-class scatter and move the intercept.
Reference: Venables and Ripley, *Modern Applied Statistics with S* (2002), section 12.1.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import eigen
from jdimred._numerics.products import inner, matmul, with_diagonal
from jdimred._numerics.scales import eps, reciprocal, root
from jdimred._numerics.status import Status, flag, spoil, unless_fatal
from jdimred._numerics.tables.rows import Rows, Tile, as_rows, as_table, map_rows
from jdimred._numerics.tables.sparse import Centred, SparseRows
from jdimred.core._bayes import decision_function as decision_function
from jdimred.core._bayes import predict as predict
from jdimred.core._bayes import predict_log_proba as predict_log_proba
from jdimred.core._bayes import predict_proba as predict_proba
from jdimred.core._model import location, model, static
from jdimred.core._solvers import discriminant, within_class
from jdimred.core.moments import Moments, accumulate, centred_means, deviations, is_coarse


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


@partial(jax.jit, static_argnames=("n_components", "always_shrink", "sweep"))
def _solve(
    moments: Moments,
    wide_rows: Tile | Centred | None,
    priors: ArrayLike | None,
    shrinkage: ArrayLike | None,
    n_components: int | None,
    always_shrink: bool,
    sweep: bool = False,
) -> LDAModel:
    count, n_components = discriminant.count_axes(n_components, *moments.means.shape)
    if always_shrink and shrinkage is not None:
        raise ValueError("Give either a shrinkage or always_shrink=True, not both.")
    classes = discriminant.weigh_classes(moments.counts, priors, moments.status)
    xbar, xbar_residual, gaps = centred_means(moments, classes.priors)

    norm = reciprocal(root(moments.scaled_squares))
    within: Array | Centred
    if wide_rows is None:
        within = moments.scaled_scatter * norm * norm[:, None]
    elif isinstance(wide_rows, Centred):
        within = replace(wide_rows, factor=wide_rows.factor * norm)
    else:
        drift = (moments.mean_residuals / moments.unit).at[wide_rows.labels].get(mode="clip")
        within = deviations(moments.means, moments.unit, wide_rows) - drift
        within = within * root(wide_rows.weights)[:, None] * norm

    within_std = moments.spread(classes.divisor)
    active, scale = discriminant.column_scales(within_std, gaps)
    standard_gaps = gaps * reciprocal(scale)
    factor = discriminant.between_factor(standard_gaps, classes)
    solution = within_class.solve(
        within,
        active,
        factor,
        jnp.sum(classes.counts),
        classes.divisor,
        shrinkage,
        always_shrink,
        sweep,
    )
    axes = discriminant.axes_of(factor, solution.rows, solution.ridge, classes, count)
    scalings = axes.vectors * reciprocal(scale)
    sign = eigen.signs(scalings, moments.data_eps)[:, None]
    standard_axes, scalings = axes.vectors * sign, scalings * sign

    amount = solution.shrinkage
    status = classes.status | flag(~((amount >= 0) & (amount <= 1)), Status.BAD_SETTING)
    coarse = is_coarse(xbar, within_std + jnp.max(jnp.abs(gaps), axis=0), moments.data_eps)
    unfinished = flag(solution.unfinished, Status.NOT_CONVERGED)
    status = unless_fatal(status, axes.status | unfinished | flag(coarse, Status.COARSE_COLUMN))
    fisher_ratios, explained = discriminant.ratios(axes, classes)
    relative_std = within_std * reciprocal(scale)
    fitted = LDAModel(
        counts=classes.counts,
        priors=classes.priors,
        means=jnp.where(classes.counts[:, None] > 0, moments.means, jnp.nan),
        xbar=xbar,
        scalings=scalings.T,
        centroids=inner(gaps + xbar_residual, scalings),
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


@partial(jax.jit, static_argnames=("n_components", "always_shrink", "sweep"))
def fit_moments(
    moments: Moments,
    *,
    n_components: int | None = None,
    priors: ArrayLike | None = None,
    shrinkage: ArrayLike | None = None,
    always_shrink: bool = False,
    sweep: bool = False,
) -> LDAModel:
    """`fit`, from the class moments of the rows.

    ``sweep`` solves by an eigendecomposition, which a ``vmap`` over ``shrinkage`` shares.
    """
    if moments.is_diagonal:
        raise ValueError("LDA needs the full scatter; fit the moments with diagonal=False.")
    return _solve(moments, None, priors, shrinkage, n_components, always_shrink, sweep)


@partial(jax.jit, static_argnames=("n_classes", "n_components", "always_shrink", "dtype"))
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
    return _solve(moments, wide_rows, priors, shrinkage, n_components, always_shrink)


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
    return matmul(gaps.T * model.priors * jnp.sum(model.counts), gaps)


@jax.jit
def covariance(model: LDAModel) -> Array:
    """The pooled within-class covariance (d, d), after shrinkage."""
    pooled = within_scatter(model) / _divisor(model)
    return with_diagonal((1 - model.shrinkage) * pooled, jnp.diagonal(pooled))
