"""How reliably a sum of items measures what they share.

References: Cronbach, Psychometrika 16 (1951); McDonald, *Test Theory* (1999).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jdimred._numerics.arithmetic import matmul
from jdimred._numerics.stages import jit
from jdimred.core import factor
from jdimred.core._solvers import within_class
from jdimred.core.correlation import Correlation

_MIN_LOADING = 0.3


class Reliability(NamedTuple):
    """``loadings`` (d,) are on one factor, most of them positive. Omega is that of this factor."""

    alpha: Array
    standardized_alpha: Array
    omega: Array
    alpha_if_dropped: Array
    loadings: Array


def _alpha(count: Array | int, variances: Array, total: Array) -> Array:
    """Of ``count`` items whose variances add up to ``variances``, and whose sum has ``total``."""
    return jnp.where(count > 1, count * (1 - variances / total) / (count - 1), jnp.nan)


@jit
def of_items(correlation: Correlation) -> Reliability:
    """The reliability of the sum of all columns."""
    r, size = correlation.matrix, len(correlation.matrix)
    std = correlation.scale / jnp.max(correlation.scale)
    covariance, count = r * std * std[:, None], jnp.asarray(size, r.dtype)
    variances, total = jnp.diagonal(covariance), jnp.sum(covariance)
    rest = total - 2 * jnp.sum(covariance, axis=0) + variances
    if size > 2:
        loadings = factor.fit_correlation(r, correlation.n_samples, n_components=1).loadings[:, 0]
    else:
        # Two items do not identify a factor, so they share it equally.
        loadings = jnp.sqrt(jnp.abs(r[0, 1])) * jnp.sign(r[0])
    loadings *= jnp.where(jnp.sum(jnp.sign(loadings)) + jnp.mean(loadings) < 0, -1, 1)
    shared = jnp.sum(loadings) ** 2
    return Reliability(
        _alpha(count, jnp.sum(variances), total),
        _alpha(count, count, jnp.sum(r)),
        shared / (shared + jnp.sum(1 - loadings**2)),
        _alpha(count - 1, jnp.sum(variances) - variances, rest),
        loadings,
    )


@jit
def of_factors(model: factor.FactorModel) -> Array:
    """For each factor's scale, its number of items, standardised alpha and omega: (k, 3).

    The scale adds the standardised items that load most on the factor, and by at least 0.3, each
    with the sign of its loading.
    """
    strength = jnp.abs(model.loadings.T)
    is_item = (strength == jnp.max(strength, axis=0)) & (strength >= _MIN_LOADING)
    keys = is_item * jnp.sign(model.loadings.T)
    counts = jnp.sum(keys**2, axis=1)
    totals = jnp.sum(within_class.times(model.correlations, keys) * keys, axis=1)
    common = jnp.sum(matmul(keys, model.unrotated_loadings) ** 2, axis=1)
    omega = common / (common + matmul(keys**2, model.uniquenesses))
    return jnp.column_stack([counts, _alpha(counts, counts, totals), omega])
