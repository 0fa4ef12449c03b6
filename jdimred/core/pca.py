"""Principal component analysis: the leading eigenpairs of ``C = Z' W Z / (n - 1)``.

``Z`` is the centred (and optionally standardised) table, ``W`` the weights and ``n`` their sum.
Reference: Jolliffe, *Principal Component Analysis* (2002).
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import eigen
from jdimred._numerics.products import inner, matmul
from jdimred._numerics.rows import Rows, as_rows, as_table, map_rows
from jdimred._numerics.scales import eps, power_of_two, reciprocal, resolution, root
from jdimred._numerics.status import Status, flag, spoil, unless_fatal
from jdimred.core._model import location, model, static
from jdimred.core._solvers import spectrum
from jdimred.core.moments import Moments, accumulate, freedom, is_coarse, pool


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


def _count(n_components: int | None, most: int) -> int:
    if n_components is None:
        return most
    if not isinstance(n_components, int) or not 1 <= n_components <= most:
        raise ValueError(
            f"n_components must be an integer from 1 to {most}, got {n_components!r}. "
            "A share of the variance goes in `variance_fraction`."
        )
    return n_components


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


@partial(jax.jit, static_argnames=("standardize", "whiten", "squared"))
def _finish(
    moments: Moments,
    pairs: eigen.Eigenpairs,
    n_present: ArrayLike,
    variance_fraction: ArrayLike | None,
    unfinished: ArrayLike,
    standardize: bool,
    whiten: bool,
    squared: bool,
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
        fraction = jnp.asarray(variance_fraction, dtype)
        wanted &= jnp.cumsum(values) - values < fraction * total
        status |= flag(~((fraction > 0) & (fraction <= 1)), Status.BAD_SETTING)

    # An axis is noise below the solver's rounding, or below that of the cells it combines.
    power = 1 if squared else 2
    solver_noise = (16 * eps(dtype)) ** power * values[0]
    offsets = jnp.where(spread > 0, mean / moments.unit * factor, 0)
    cell_noise = matmul(axes**2, squares + divisor * offsets**2) * (moments.data_eps / 2) ** 2
    kept = wanted & (values > jnp.maximum(solver_noise, cell_noise))
    unresolved = wanted & (values < resolution(dtype) ** power * values[0])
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
) -> PCAModel:
    """`fit`, from the moments of the rows. Classes, if any, are pooled."""
    if moments.is_diagonal:
        raise ValueError("PCA needs the full scatter; fit the moments with diagonal=False.")
    moments = pool(moments)
    count = _count(n_components, moments.unit.shape[0])
    pairs = spectrum.by_covariance(moments, _frame(moments, standardize).factor, count)
    enough = moments.unit.shape[0] + 1
    return _finish(moments, pairs, enough, variance_fraction, False, standardize, whiten, True)


@partial(jax.jit, static_argnames=("n_components", "standardize", "whiten", "solver", "dtype"))
def fit(
    x: ArrayLike | Rows,
    *,
    n_components: int | None = None,
    variance_fraction: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    standardize: bool = False,
    whiten: bool = False,
    solver: str = "auto",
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
    tol : float, optional
        The relative residual at which "krylov" stops; by default ``4 sqrt(epsilon)``.
    """
    rows = as_rows(x, None, weights, dtype)
    count = _count(n_components, min(rows.n_rows, rows.n_features))
    if solver == "auto":
        solver = spectrum.choose_solver(rows.n_rows, rows.n_features, count)
    if solver not in spectrum.SOLVERS:
        raise ValueError(f"solver must be 'auto' or one of {spectrum.SOLVERS}, got {solver!r}.")
    moments = accumulate(rows, diagonal=solver != "covariance")
    frame = _frame(moments, standardize)
    unfinished: Array | bool = False
    if solver == "covariance":
        pairs = spectrum.by_covariance(moments, frame.factor, count)
    else:
        pairs, unfinished = spectrum.from_rows(rows, frame, count, solver, tol)
    squared = solver != "svd"
    return _finish(
        moments, pairs, rows.n_present, variance_fraction, unfinished, standardize, whiten, squared
    )


@jax.jit
def transform(model: PCAModel, x: ArrayLike) -> Array:
    """The scores (n, k) of ``x`` (n, d)."""
    axes = model.components / model.scale
    if model.whiten:
        axes = axes * reciprocal(root(model.explained_variance))[:, None]
    return map_rows(lambda tile: inner(tile - model.mean, axes), as_table(x, axes.shape[1]))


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


@jax.jit
def score_samples(model: PCAModel, x: ArrayLike) -> Array:
    """The log likelihood (n,) of each row under probabilistic PCA (Tipping and Bishop, 1999).

    Outside the components the variance is ``noise_variance``. If that is zero, it is the
    likelihood within their span.
    """
    variances, noise = model.explained_variance, model.noise_variance
    n_outside = jnp.where(noise > 0, model.mean.shape[0] - model.rank, 0).astype(noise.dtype)
    noisy = jnp.where(noise > 0, noise, 1)
    constant = jnp.sum(jnp.log(jnp.where(variances == 0, 1, variances))) + n_outside * jnp.log(
        noisy
    )
    constant += 2 * jnp.sum(jnp.log(model.scale)) + (model.rank + n_outside) * math.log(2 * math.pi)

    def log_likelihood(tile: Array) -> Array:
        z = (tile - model.mean) / model.scale
        scores = inner(z, model.components)
        outside = jnp.sum((z - matmul(scores, model.components)) ** 2, axis=1) * reciprocal(noise)
        return -(matmul(scores**2, reciprocal(variances)) + outside + constant) / 2

    return map_rows(log_likelihood, as_table(x, model.mean.shape[0]))
