"""A fitted factor model, and its figures in the units of the data."""

import jax
import jax.numpy as jnp
from jax import Array

from jdimred._numerics.products import inner
from jdimred.core._model import location, model, static


@model
class FactorModel:
    """Factors sorted by variance. Those past ``rank`` have no loadings.

    Attributes
    ----------
    mean, scale : (d,)
        ``scale`` is the standard deviation, dividing by n.
    correlations : (d, d), or (n, d) for wide data
        The matrix that was fitted, or rows whose cross-product it is.
    loadings, structure : (d, k)
        The pattern, and the correlations of the variables with the factors.
    uniquenesses, communalities : (d,)
    heywood : (d,) bool
        Which uniquenesses are held at their lower bound.
    factor_correlation : (k, k)
    factor_variance, explained_variance_ratio : (k,)
        On the correlation scale, and as a share of d.
    unrotated_loadings, rotation_matrix : (d, k), (k, k)
        ``structure = unrotated_loadings @ rotation_matrix``.
    chi_square, dof, rmsea, tli, bic : float
        The likelihood ratio test with Bartlett's correction, and the indices made from it.
        NaN for a singular matrix or a model that is not identified.
    n_samples, min_pair_count, smoothing : float
        As in `jdimred.core.correlation.Correlation`.
    n_iter, rank, status : int
    """

    mean: Array = location()
    scale: Array
    correlations: Array
    loadings: Array
    structure: Array
    uniquenesses: Array
    communalities: Array
    heywood: Array
    factor_correlation: Array
    factor_variance: Array
    explained_variance_ratio: Array
    unrotated_loadings: Array
    rotation_matrix: Array
    chi_square: Array
    dof: Array
    rmsea: Array
    tli: Array
    bic: Array
    n_samples: Array
    min_pair_count: Array
    smoothing: Array
    n_iter: Array
    rank: Array
    status: Array
    scores: str = static()
    allows_gaps: bool = static()


@jax.jit
def components(model: FactorModel) -> Array:
    """The loadings in the data's units, (k, d)."""
    return model.loadings.T * model.scale


@jax.jit
def noise_variance(model: FactorModel) -> Array:
    """The uniquenesses in the data's units, (d,)."""
    return model.uniquenesses * model.scale**2


@jax.jit
def covariance(model: FactorModel) -> Array:
    """The covariance (d, d) that the model implies, in the data's units."""
    common = model.unrotated_loadings * model.scale[:, None]
    return inner(common, common) + jnp.diag(noise_variance(model))
