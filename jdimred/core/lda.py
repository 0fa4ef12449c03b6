"""Linear discriminant analysis, as a projection and as a classifier.

The axes solve ``S_b a = ratio S_w a`` and have unit pooled within-class variance. The pooled
covariance divides by n - K. Priors weight the between-class scatter and move the intercept.
Reference: Venables and Ripley, *Modern Applied Statistics with S* (2002), section 12.1.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import arithmetic, eigen, models
from jdimred._numerics.arithmetic import eps, inner, matmul, reciprocal, safe_sqrt, two_sum
from jdimred._numerics.models import Status, flag, location, model, static, unless_fatal
from jdimred._numerics.moments import Tile, is_coarse
from jdimred._numerics.stages import jit, staged
from jdimred._numerics.table import Residuals, Table, as_rows, as_table, map_rows
from jdimred.core import _bayes
from jdimred.core._solvers import discriminant, within_class
from jdimred.core._solvers.discriminant import Axes, Classes
from jdimred.core._solvers.within_class import Solution
from jdimred.core.moments import Moments

SOLVERS = ("cholesky", "svd")
# In standard deviations. The axes take a class that is further from the others to be this far.
_FURTHEST = 1e10
# Largest first, so that a tie goes to the safer.
_SHRINKAGES = (1, 0.8, 0.6, 0.4, 0.2, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5, 1e-6)
_FOLDS = 5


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


decision_function, predict = _bayes.decision_function, _bayes.predict
predict_proba, predict_log_proba = _bayes.predict_proba, _bayes.predict_log_proba


class _Frame(NamedTuple):
    """The origin, the class means less it, the ``std`` within classes, and `column_scales`."""

    xbar: Array
    offsets: Array
    standardised: Array
    std: Array
    active: Array
    scale: Array


def _structure(within: Any, frame: _Frame, classes: Classes, axes: Array) -> Array:
    """Total correlations (d, a) of the columns with standardised axes."""
    shares, relative_std = classes.counts / classes.divisor, frame.std * reciprocal(frame.scale)
    offsets = frame.standardised - matmul(shares / jnp.sum(shares), frame.standardised)
    covariance = within_class.times(within, axes * relative_std) * relative_std
    covariance += matmul(inner(axes, offsets) * shares, offsets)
    column_std = safe_sqrt(relative_std**2 + matmul(shares, offsets**2))
    axis_std = safe_sqrt(jnp.sum(covariance * axes, axis=1))
    return covariance.T * reciprocal(axis_std) * reciprocal(column_std)[:, None]


def _frame(moments: Moments, classes: Classes, from_median: bool) -> _Frame:
    present, priors = moments.counts[:, None] > 0, classes.priors
    within_std = moments.std(classes.divisor)
    if from_median:
        anchor, offsets, active, scale = discriminant.median_offsets(moments, within_std)
    else:
        anchor = moments.means[jnp.argmax(priors)]
        offsets = jnp.where(present, (moments.means - anchor) + moments.mean_residuals, 0)
        active, scale = discriminant.column_scales(within_std, jnp.ptp(offsets, axis=0))
    standard = jnp.clip(offsets * reciprocal(scale), -_FURTHEST, _FURTHEST)
    middle = matmul(priors, standard)
    xbar, residual = two_sum(anchor, middle * scale)
    offsets = jnp.where(present, offsets - middle * scale, 0) + residual
    standard = jnp.where(present, standard - middle, 0)
    return _Frame(xbar, offsets, standard, within_std, active, scale)


def _far_classes(centroids: Array, frame: _Frame, classes: Classes, by_svd: bool) -> Array:
    """The flag that rounding beside a far class may have confused others."""
    far = eps(centroids.dtype) * jnp.max(jnp.abs(centroids), axis=1) > 1e-3
    if by_svd:
        return flag(jnp.sum(far) > 1, Status.UNRESOLVED)
    # The largest gap of a column with no spread says nothing of its smallest.
    separating = jnp.any(~frame.active & (frame.scale > 0)) & (jnp.sum(classes.counts > 0) > 2)
    return flag(jnp.any(far) | separating, Status.UNRESOLVED)


def _axes(
    solve: Callable[..., Solution], between: Array, classes: Classes, count: int, by_svd: bool
) -> tuple[Axes, Array]:
    """Solve ``B' B a = ratio W a`` with ``solve(rows) = rows inv(W)``; also give the shrinkage."""
    if by_svd:
        lengths, basis = discriminant.orthonormal_factor(between)
        solved = solve(basis)
        axes = discriminant.axes_by_svd(lengths, basis, solved.rows, classes, count)
    else:
        solved = solve(between)
        axes = discriminant.axes_of(between, solved.rows, solved.ridge, classes, count)
    return axes._replace(status=axes.status | solved.status), solved.shrinkage


@jit
def fit_moments(
    moments: Moments,
    *,
    n_components: int | None = None,
    priors: ArrayLike | None = None,
    shrinkage: ArrayLike | None = None,
    always_shrink: bool = False,
    solver: str = "cholesky",
    sweep: bool = False,
    residuals: Residuals | None = None,
) -> LDAModel:
    """`fit`, from the class moments of the rows.

    ``sweep`` solves by an eigendecomposition, which a ``vmap`` over ``shrinkage`` shares.
    ``residuals`` are the rows less their class means, which stand in for a full scatter.
    """
    count, n_components = discriminant.count_axes(n_components, *moments.means.shape)

    if always_shrink and shrinkage is not None:
        raise ValueError("Give either a shrinkage or always_shrink=True, not both.")
    if solver not in SOLVERS:
        raise ValueError(f"solver must be one of {SOLVERS}, got {solver!r}.")
    classes = discriminant.weigh_classes(moments.counts, priors, moments.status)
    by_svd = solver == "svd"
    frame = _frame(moments, classes, by_svd)
    classes = classes._replace(max_rank=jnp.minimum(classes.max_rank, jnp.sum(frame.scale > 0)))

    # The equation, on columns of unit variance within classes.
    within = within_class.correlation(moments, residuals)
    between = discriminant.between_factor(frame.standardised, classes)
    rule = within_class.Rule(shrinkage, always_shrink, by_spectrum=sweep or by_svd)
    solve = partial(within_class.solve, within, frame.active, between, classes, rule)
    axes, amount = _axes(solve, between, classes, count, by_svd)

    # Its answer in the data's units, and what to report of it.
    scalings = axes.vectors * reciprocal(frame.scale)
    sign = eigen.signs(scalings, moments.data_eps)[:, None]
    centroids = inner(frame.offsets, scalings * sign)
    status = classes.status | flag(~((amount >= 0) & (amount <= 1)), Status.BAD_SETTING)
    reach = frame.std + jnp.max(jnp.abs(frame.offsets), axis=0)
    coarse = flag(is_coarse(frame.xbar, reach, moments.data_eps), Status.COARSE_COLUMN)
    far = _far_classes(centroids, frame, classes, by_svd)
    fitted = LDAModel(
        **discriminant.fields(axes, classes, n_components),
        means=jnp.where(classes.counts[:, None] > 0, moments.means, jnp.nan),
        xbar=frame.xbar,
        scalings=(scalings * sign).T,
        centroids=centroids,
        structure=_structure(within, frame, classes, axes.vectors * sign),
        shrinkage=amount,
        within_std=frame.std,
        within=within if isinstance(within, Array) else moments.means[:0],
        status=unless_fatal(status, axes.status | far | coarse),
    )
    return models.nan_if_fatal(fitted)


def by_shrinkage(solve: Callable[..., Any], shrinkages: Array, x: Array) -> tuple[Array, Array]:
    """The log posteriors (G, n, K) of ``x`` at each shrinkage, and the statuses.

    ``solve`` is `fit_moments` with all else given. One eigendecomposition serves.
    """
    fitted = jax.vmap(lambda amount: solve(shrinkage=amount, sweep=True))(shrinkages)
    # The centre does not depend on the shrinkage, so the rows are centred only once.
    centre = fitted.xbar[0]
    return jax.vmap(lambda own: predict_log_proba(replace(own, xbar=centre), x))(
        fitted
    ), fitted.status


@jit
def _best_shrinkage(tile: Tile, n_classes: int, priors: Any) -> Array:
    """That of the least held-out Brier score, which unlike accuracy seldom ties."""
    x, weights, labels = lax.stop_gradient(tile)
    member, grid = labels[:, None] == jnp.arange(n_classes), jnp.asarray(_SHRINKAGES, x.dtype)
    # The rows of each class are dealt out in turn.
    turns = jnp.sum(jnp.cumsum(member & (weights != 0)[:, None], axis=0) * member, axis=1) + labels

    def losses(fold: Array) -> Array:
        is_held_out = turns % _FOLDS == fold
        table = as_table(x, labels, weights * ~is_held_out)
        moments, residuals = within_class.summarise(table, n_classes)
        solve = partial(fit_moments, moments, residuals=residuals, priors=priors)
        errors = jnp.exp(by_shrinkage(solve, grid, x)[0]) - member
        return matmul(jnp.nan_to_num(jnp.sum(errors**2, axis=2)), weights * is_held_out)

    return grid[jnp.argmin(jnp.sum(lax.map(losses, jnp.arange(_FOLDS)), axis=0))]


@staged
def fit(
    x: ArrayLike | Table,
    y: ArrayLike | None,
    *,
    n_classes: int,
    n_components: int | None = None,
    weights: ArrayLike | None = None,
    priors: ArrayLike | None = None,
    shrinkage: ArrayLike | None = None,
    always_shrink: bool = False,
    by_folds: bool = False,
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
    by_folds : bool
        Choose the shrinkage by five-fold cross-validation.
    solver : {"cholesky", "svd"}
        The first sets ``Status.UNRESOLVED`` if a class lies too far from the others for it, or
        the axes lean on nearly dependent columns. The second copes with both, is several times
        slower, and has no derivative.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> model = core.lda.fit(X, y, n_classes=3)
    >>> core.lda.predict(model, X[::50]).tolist()
    [0, 1, 2]
    """
    table = as_table(x, y, weights, dtype)
    moments, residuals = within_class.summarise(table, n_classes)
    if by_folds:
        shrinkage = _best_shrinkage(table.as_tile(), n_classes, priors)
    rule: Any = {"shrinkage": shrinkage, "always_shrink": always_shrink, "solver": solver}
    rule |= {"n_components": n_components, "priors": priors}
    return fit_moments(moments, residuals=residuals, **rule)


@partial(jit, forwards_to=fit)
def fit_with_covariance(
    x: ArrayLike, y: ArrayLike, *, covariance: ArrayLike, weights: Any = None, **settings: Any
) -> LDAModel:
    """`fit`, with a given ``covariance`` (d, d) within classes."""
    table = as_table(x, y, weights, settings.pop("dtype", None))
    found = table.moments(settings.pop("n_classes"), diagonal=True)
    scaled = jnp.asarray(covariance, table.dtype) / found.unit / found.unit[:, None]
    divisor = jnp.sum(found.counts - (found.counts > 0))
    return fit_moments(replace(found, scaled_scatter=scaled * divisor), **settings)


@jit
def to_moments(model: LDAModel) -> Moments:
    """The class moments of the training rows."""
    means, unit = jnp.nan_to_num(model.means), jnp.where(model.within_std > 0, model.within_std, 1)
    scatter = within_class.as_matrix(model.within) * _divisor(model)
    return Moments(model.counts, means, 0 * means, unit, scatter, jnp.int32(0), eps(unit.dtype))


def projection(model: LDAModel) -> tuple[Array, Array]:
    """The ``centre`` (d,) and ``axes`` (k, d) with which `transform` is ``(x - centre) axes'``."""
    return model.xbar, model.scalings[:, : model.n_components].T


@jit
def transform(model: LDAModel, x: ArrayLike) -> Array:
    """The discriminant scores (n, n_components) of ``x`` (n, d)."""
    scores = partial(model.scores, count=model.n_components)
    return map_rows(scores, as_rows(x, model.xbar.shape[0]))


@jit
def coef(model: LDAModel) -> Array:
    """The slopes of `decision_function`: (K, d), or (1, d) for two classes."""
    slopes = inner(model.centroids, model.scalings)
    return slopes[1:] - slopes[:1] if slopes.shape[0] == 2 else slopes


@jit
def intercept(model: LDAModel) -> Array:
    """`decision_function` at the origin: (K,), or (1,) for two classes."""
    at_centre = decision_function(model, model.xbar[None]).reshape(-1)
    return at_centre - matmul(coef(model), model.xbar)


def _divisor(model: LDAModel) -> Array:
    return jnp.sum(model.counts - (model.counts > 0))


@jit
def within_scatter(model: LDAModel) -> Array:
    """``S_w = sum_i w_i (x_i - mean_k)(x_i - mean_k)'``, (d, d), before shrinkage."""
    correlation = within_class.as_matrix(model.within)
    return correlation * model.within_std * model.within_std[:, None] * _divisor(model)


@jit
def between_scatter(model: LDAModel) -> Array:
    """``S_b = n sum_k prior_k (mean_k - xbar)(mean_k - xbar)'``, (d, d)."""
    offsets = jnp.where(model.counts[:, None] == 0, 0, model.means - model.xbar)
    offsets = offsets - matmul(model.priors, offsets)
    return matmul(offsets.T * model.priors * jnp.sum(model.counts), offsets)


@jit
def covariance(model: LDAModel) -> Array:
    """The pooled within-class covariance (d, d), after shrinkage."""
    pooled = within_scatter(model) / _divisor(model)
    return arithmetic.with_diagonal((1 - model.shrinkage) * pooled, jnp.diagonal(pooled))
