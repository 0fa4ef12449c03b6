"""The fit to a table with gaps: probabilistic PCA."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jdimred._numerics import eigen
from jdimred._numerics.linear import lapack
from jdimred._numerics.scales import eps, reciprocal, resolution
from jdimred._numerics.status import Status, flag, is_fatal, unless_fatal
from jdimred._numerics.tables.rows import Rows
from jdimred.core import columns
from jdimred.core._solvers import em, spectrum
from jdimred.core.columns import Columns
from jdimred.core.moments import Moments
from jdimred.core.pca._model import PCAModel, finish, scaling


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
    factor = scaling(moments, standardize)[0] * (squares > 0)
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
    leading = eigen.Spectrum(pairs, 0 * noise, unfinished)
    fitted = finish(moments, leading, n_present, None, standardize, whiten, "em")[0]
    # The variance is that of the model, not of the cells that happen to be there.
    noise *= total / (total - 1) * scaling(moments, standardize)[1] ** 2
    variance = fitted.explained_variance
    outside = jnp.sum(frame.factor > 0, dtype=noise.dtype) - fitted.rank
    limit = resolution(noise.dtype) * variance[0]
    variances = (moments.spread(total) / fitted.scale) ** 2
    lost = (noise < limit) & ~spectrum.is_only_dependence(noise.dtype, variances, limit)
    return replace(
        fitted,
        mean=fitted.mean + found.mean * reciprocal(frame.factor) * frame.unit,
        explained_variance_ratio=variance * reciprocal(jnp.sum(variance) + outside * noise),
        noise_variance=jnp.where(is_fatal(fitted.status), jnp.nan, noise),
        status=unless_fatal(fitted.status, flag(lost, Status.UNRESOLVED)),
        allows_gaps=True,
    )


def fit_with_gaps(
    rows: Rows, count: int, standardize: bool, whiten: bool, tol: ArrayLike | None
) -> PCAModel:
    moments, frame, total = _as_if_complete(columns.accumulate(rows), rows.weights, standardize)
    tol = max(eps(rows.dtype) ** 0.5, 1e-6) if tol is None else tol
    found, unfinished = em.solve(rows, frame, total, count, tol)
    return _finish_em(moments, frame, found, rows.n_present, unfinished, standardize, whiten)
