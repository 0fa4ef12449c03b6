"""Principal component analysis: the leading eigenpairs of ``C = Z' W Z / (n - 1)``.

``Z`` is the centred (and optionally standardised) table, ``W`` the weights and ``n`` their sum.
Reference: Jolliffe, *Principal Component Analysis* (2002).
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import eigen
from jdimred._numerics.linear import lapack
from jdimred._numerics.products import inner, matmul
from jdimred._numerics.rows import Rows, as_rows, as_table, map_rows
from jdimred._numerics.scales import eps, power_of_two, reciprocal, resolution, root
from jdimred._numerics.status import Status, flag, is_fatal, spoil, unless_fatal
from jdimred.core import columns
from jdimred.core._model import location, model, static
from jdimred.core._solvers import em, latent, spectrum
from jdimred.core.columns import Columns
from jdimred.core.moments import Moments, accumulate, freedom, is_coarse, of_one_class, pool


@model
class PCAModel:
    """Principal axes. Those past ``rank`` are zero.

    Attributes
    ----------
    mean, scale : (d,)
        ``scale`` is the standard deviation under ``standardize``, and otherwise 1.
    components : (k, d)
        Orthonormal rows, each with its largest entry positive.
    explained_variance, explained_variance_ratio, singular_values : (k,)
    noise_variance : float
        The mean variance of the components left out.
    n_samples : float
        The total weight.
    rank, status : int
    """

    mean: Array = location()
    scale: Array
    components: Array
    explained_variance: Array
    explained_variance_ratio: Array
    singular_values: Array
    noise_variance: Array
    n_samples: Array
    rank: Array
    status: Array
    whiten: bool = static()
    allows_gaps: bool = static()


def _scaling(moments: Moments, standardize: bool) -> tuple[Array, Array]:
    """The factor for columns that are in the moments' units, and the unit they then share."""
    if standardize:
        variances = moments.scaled_squares / (moments.counts[0] - 1)
        return reciprocal(root(variances)), jnp.ones_like(moments.counts[0])
    common = power_of_two(jnp.max(jnp.where(moments.scaled_squares > 0, moments.unit, 0)))
    # A constant column's unit is arbitrary. The cap keeps its factor from overflowing.
    return jnp.minimum(moments.unit / common, 1 / eps(common.dtype)), common


@partial(jax.jit, static_argnames="standardize")
def _frame(moments: Moments, standardize: bool) -> spectrum.Frame:
    return spectrum.Frame.of(moments, _scaling(moments, standardize)[0])


@partial(jax.jit, static_argnames=("standardize", "whiten", "solver"))
def _finish(
    moments: Moments,
    pairs: eigen.Eigenpairs,
    n_present: ArrayLike,
    variance_fraction: ArrayLike | None,
    unfinished: ArrayLike,
    standardize: bool,
    whiten: bool,
    solver: str,
) -> PCAModel:
    """Decide which eigenpairs count, and express them in the data's units."""
    values, axes = pairs
    dtype, n_features = values.dtype, axes.shape[1]
    divisor, status = freedom(moments.counts, moments.status, 1)
    mean, spread = moments.means[0], moments.spread(divisor)
    factor, common = _scaling(moments, standardize)
    squares = moments.scaled_squares * factor**2
    total = jnp.sum(squares)

    # Centring costs a dimension, and so does each constant column.
    wanted = jnp.arange(values.shape[0]) < jnp.minimum(n_present - 1, jnp.sum(spread > 0))
    if variance_fraction is not None:
        within, flags = spectrum.within_fraction(values, total, variance_fraction)
        wanted, status = wanted & within, status | flags

    # An axis is noise below the solver's rounding, or below that of the cells it combines.
    power = 2 if solver == "svd" else 1
    solver_noise = (16 * eps(dtype)) ** power * values[0]
    offsets = jnp.where(spread > 0, mean / moments.unit * factor, 0)
    cell_noise = matmul(axes**2, squares + divisor * offsets**2) * (moments.data_eps / 2) ** 2
    kept = wanted & (values > jnp.maximum(solver_noise, cell_noise))
    unresolved = wanted & (values < resolution(dtype) ** power * values[0])
    # Moments leave no rows to refit from.
    kept &= ~unresolved if solver == "moments" else True
    rank = jnp.sum(kept, dtype=jnp.int32)
    # A coarse column can make one axis noise although a later one is not.
    source = jnp.searchsorted(jnp.cumsum(kept), jnp.arange(1, kept.size + 1), method="compare_all")
    values = values.at[source].get(mode="fill", fill_value=0)
    axes = axes.at[source].get(mode="fill", fill_value=0)

    variance = values / divisor * common * common
    representable = (values == 0) | ((variance >= jnp.finfo(dtype).tiny) & (variance < jnp.inf))
    left_out = jnp.minimum(jnp.maximum(moments.counts[0], n_present), n_features) - rank
    rest = total - jnp.sum(values)
    noise = jnp.where(rest > 16 * eps(dtype) * total, rest, 0) * reciprocal(left_out)
    status = unless_fatal(
        status,
        flag(~representable, Status.OUT_OF_RANGE)
        | flag(is_coarse(mean, spread, moments.data_eps), Status.COARSE_COLUMN)
        | flag(unresolved, Status.UNRESOLVED)
        | flag(unfinished, Status.NOT_CONVERGED),
    )
    fitted = PCAModel(
        mean=mean,
        scale=jnp.where((spread > 0) & standardize, spread, 1),
        components=axes * eigen.signs(axes, moments.data_eps)[:, None],
        explained_variance=variance,
        explained_variance_ratio=values * reciprocal(total),
        singular_values=root(values) * common,
        noise_variance=noise / divisor * common * common,
        n_samples=moments.counts[0],
        rank=rank,
        status=status,
        whiten=whiten,
        allows_gaps=False,
    )
    return spoil(fitted, status)


@partial(jax.jit, static_argnames=("n_components", "standardize", "whiten"))
def fit_moments(
    moments: Moments,
    *,
    n_components: int | None = None,
    variance_fraction: ArrayLike | None = None,
    standardize: bool = False,
    whiten: bool = False,
    n_rows: ArrayLike | None = None,
) -> PCAModel:
    """`fit`, from the moments of the rows. Classes, if any, are pooled.

    Components that a scatter cannot resolve are zero, and flagged. ``n_rows`` bounds the rank.
    """
    if moments.is_diagonal:
        raise ValueError("PCA needs the full scatter; fit the moments with diagonal=False.")
    moments = pool(moments)
    count = spectrum.count_axes(n_components, moments.unit.shape[0])
    pairs = spectrum.by_covariance(moments, _frame(moments, standardize).factor, count)
    n_rows = moments.unit.shape[0] + 1 if n_rows is None else n_rows
    return _finish(moments, pairs, n_rows, variance_fraction, False, standardize, whiten, "moments")


@jax.jit
def to_moments(model: PCAModel) -> Moments:
    """The moments of the training rows, if no variance was left out and they had no gaps."""
    axes = model.components * model.singular_values[:, None]
    return of_one_class(model.n_samples, model.mean, model.scale, matmul(axes.T, axes))


@partial(jax.jit, static_argnames="standardize")
def _as_if_complete(
    found: Columns, weights: Array, standardize: bool
) -> tuple[Moments, spectrum.Frame, Array]:
    """Moments that give each column its observed spread, their frame, and its observed squares."""
    total = jnp.sum(weights)
    squares = found.scaled_squares * reciprocal(found.counts) * total
    status = unless_fatal(found.status, flag(found.counts == 0, Status.TOO_LITTLE_WEIGHT))
    parts = (found.means[None], found.mean_residuals[None], found.unit, squares)
    moments = Moments(total[None], *parts, status, found.data_eps)
    factor = _scaling(moments, standardize)[0] * (squares > 0)
    return moments, spectrum.Frame.of(moments, factor), jnp.sum(found.scaled_squares * factor**2)


@partial(jax.jit, static_argnames=("standardize", "whiten"))
def _finish_em(
    moments: Moments,
    frame: spectrum.Frame,
    found: em.Estimate,
    n_present: ArrayLike,
    unfinished: Array,
    standardize: bool,
    whiten: bool,
) -> PCAModel:
    lengths, axes = lapack.right_singular(found.loadings.T)
    total, noise = moments.counts[0], found.noise**2
    pairs = eigen.Eigenpairs((lengths**2 + noise) * total, axes)
    fitted = _finish(moments, pairs, n_present, None, unfinished, standardize, whiten, "em")
    # The variance is that of the model, not of the cells that happen to be there.
    noise *= total / (total - 1) * _scaling(moments, standardize)[1] ** 2
    variance = fitted.explained_variance
    outside = jnp.sum(frame.factor > 0, dtype=noise.dtype) - fitted.rank
    unresolved = flag(noise < resolution(noise.dtype) * variance[0], Status.UNRESOLVED)
    return replace(
        fitted,
        mean=fitted.mean + found.mean * reciprocal(frame.factor) * frame.unit,
        explained_variance_ratio=variance * reciprocal(jnp.sum(variance) + outside * noise),
        noise_variance=jnp.where(is_fatal(fitted.status), jnp.nan, noise),
        status=unless_fatal(fitted.status, unresolved),
        allows_gaps=True,
    )


def _fit_with_gaps(
    rows: Rows, count: int, standardize: bool, whiten: bool, tol: ArrayLike | None
) -> PCAModel:
    moments, frame, total = _as_if_complete(columns.accumulate(rows), rows.weights, standardize)
    tol = max(eps(rows.dtype) ** 0.5, 1e-6) if tol is None else tol
    found, unfinished = em.solve(rows, frame, total, count, tol)
    return _finish_em(moments, frame, found, rows.n_present, unfinished, standardize, whiten)


@partial(
    jax.jit, static_argnames=("n_components", "standardize", "whiten", "solver", "missing", "dtype")
)
def fit(
    x: ArrayLike | Rows,
    *,
    n_components: int | None = None,
    variance_fraction: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    standardize: bool = False,
    whiten: bool = False,
    solver: str = "auto",
    missing: str | None = None,
    tol: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> PCAModel:
    """Find the principal axes of a table.

    Parameters
    ----------
    x : (n, d)
    n_components : int, optional
        ``min(n, d)`` by default.
    variance_fraction : float, optional
        Keep the fewest axes that explain this share of the variance, and zero the others.
    standardize : bool
        Analyse the correlation matrix, so that the columns' units do not matter.
    whiten : bool
        Have `transform` give scores of unit variance.
    solver : {"auto", "covariance", "gram", "krylov", "svd"}
        All but "svd" square the condition number, and set ``Status.UNRESOLVED`` when a
        requested component is too small for that.
    missing : None or "em"
        "em" takes NaN for a gap, and fits probabilistic PCA to the cells there are by maximum
        likelihood. It needs ``n_components``, and has no derivative.
    tol : float, optional
        The relative residual at which "krylov" stops; by default ``4 sqrt(epsilon)``. For "em",
        the relative distance left to go; by default ``sqrt(epsilon)``, and at least 1e-6.
    """
    rows = as_rows(x, None, weights, dtype)
    count = spectrum.count_axes(n_components, min(rows.n_rows, rows.n_features))
    if missing is not None:
        if missing != "em" or n_components is None or variance_fraction is not None:
            raise ValueError("missing must be None, or 'em' with a number for n_components.")
        return _fit_with_gaps(rows, count, standardize, whiten, tol)
    solver = spectrum.solver_for(rows, count, solver)
    moments = accumulate(rows, diagonal=solver != "covariance")
    frame = _frame(moments, standardize)
    unfinished: Array | bool = False
    if solver == "covariance":
        pairs = spectrum.by_covariance(moments, frame.factor, count)
    else:
        pairs, unfinished = spectrum.from_rows(rows, frame, count, solver, tol)
    return _finish(
        moments, pairs, rows.n_present, variance_fraction, unfinished, standardize, whiten, solver
    )


def _map(model: PCAModel, function: Callable[[Array], Array], x: ArrayLike) -> Array:
    width = model.allows_gaps * len(model.components) ** 2
    return map_rows(function, as_table(x, len(model.mean)), width)


def _as_latent(model: PCAModel, tile: Array) -> tuple[Array, Array, Array, Array]:
    """The arguments of `latent.posterior`."""
    seen, noise = ~jnp.isnan(tile), model.noise_variance
    loadings = model.components.T * root(model.explained_variance - noise)
    z = jnp.where(seen, (tile - model.mean) / model.scale, 0)
    return z, seen, loadings, jnp.full_like(model.mean, noise)


def _filled(model: PCAModel, tile: Array) -> Array:
    if not model.allows_gaps:
        return tile
    _, seen, loadings, _ = given = _as_latent(model, tile)
    expected = inner(latent.posterior(*given).scores, loadings) * model.scale + model.mean
    return jnp.where(seen, tile, expected)


def projection(model: PCAModel) -> tuple[Array, Array]:
    """The ``centre`` (d,) and ``axes`` (k, d) with which `transform` is ``(x - centre) axes'``."""
    axes = model.components / model.scale
    if model.whiten:
        variance = model.explained_variance
        axes = axes / (variance + (variance == 0))[:, None] ** 0.5
    return model.mean, axes


@jax.jit
def transform(model: PCAModel, x: ArrayLike) -> Array:
    """The scores (n, k) of ``x`` (n, d)."""
    centre, axes = projection(model)
    return _map(model, lambda tile: inner(_filled(model, tile) - centre, axes), x)


@jax.jit
def impute(model: PCAModel, x: ArrayLike) -> Array:
    """``x`` (n, d) with each gap at its expected value, for a model fitted with ``missing``."""
    return _map(model, partial(_filled, model), x)


@jax.jit
def inverse_transform(model: PCAModel, z: ArrayLike) -> Array:
    """The rows (n, d) in the span of the components that have scores ``z`` (n, k)."""
    axes = loadings(model).T if model.whiten else model.components
    return matmul(as_table(z, axes.shape[0]), axes * model.scale) + model.mean


@jax.jit
def loadings(model: PCAModel) -> Array:
    """Components times their standard deviations, (d, k).

    Under ``standardize`` these are the correlations of the variables with the scores.
    """
    return model.components.T * root(model.explained_variance)


def _distances(model: PCAModel, tile: Array) -> tuple[Array, Array]:
    z = (_filled(model, tile) - model.mean) / model.scale
    scores = inner(z, model.components)
    outside = (z - matmul(scores, model.components)) ** 2
    within = matmul(scores**2, reciprocal(model.explained_variance))
    return within, matmul(outside, jnp.ones_like(z[0]))


@jax.jit
def t_squared(model: PCAModel, x: ArrayLike) -> Array:
    """Hotelling's T-squared (n,): the squared scores over their variances, summed."""
    return _map(model, lambda tile: _distances(model, tile)[0], x)


@jax.jit
def residual(model: PCAModel, x: ArrayLike) -> Array:
    """The squared distance (n,) of each row from the span of the components: Q, or SPE."""
    return _map(model, lambda tile: _distances(model, tile)[1], x)


@jax.jit
def score_samples(model: PCAModel, x: ArrayLike) -> Array:
    """The log likelihood (n,) of each row under probabilistic PCA (Tipping and Bishop, 1999).

    Outside the components the variance is ``noise_variance``. If that is zero, it is the
    likelihood within their span. With gaps it is that of the cells there are.
    """
    variances, noise = model.explained_variance, model.noise_variance
    n_outside = jnp.where(noise > 0, model.mean.shape[0] - model.rank, 0).astype(noise.dtype)
    constant = jnp.sum(jnp.log(jnp.where(variances == 0, 1, variances)))
    constant += n_outside * jnp.log(jnp.where(noise > 0, noise, 1))
    constant += 2 * jnp.sum(jnp.log(model.scale)) + (model.rank + n_outside) * math.log(2 * math.pi)

    def log_likelihood(tile: Array) -> Array:
        if model.allows_gaps:
            given = _as_latent(model, tile)
            return latent.log_likelihood(*given, model.scale, latent.posterior(*given))
        within, outside = _distances(model, tile)
        return -(within + outside * reciprocal(noise) + constant) / 2

    return _map(model, log_likelihood, x)
