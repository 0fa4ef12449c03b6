"""The scores and the likelihood of rows."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jdimred._numerics.linear.cholesky import least_ridge
from jdimred._numerics.products import inner, matmul
from jdimred._numerics.tables.rows import as_table, map_rows
from jdimred.core._solvers import latent
from jdimred.core.factor._model import FactorModel

_MAX_ERROR = 2


def _standardised(model: FactorModel, tile: Array) -> tuple[Array, Array, Array, Array]:
    """The arguments of `latent.posterior`. Without gaps all rows share one precision matrix."""
    seen = ~jnp.isnan(tile) if model.allows_gaps else jnp.ones_like(tile[:1], bool)
    z = jnp.where(seen, (tile - model.mean) / model.scale, 0)
    return z, seen, model.unrotated_loadings, model.uniquenesses


def _prior(model: FactorModel) -> float:
    # Bartlett's scores have no prior. A trace of one gives 0 for a factor that nothing measures.
    return 1.0 if model.scores == "regression" else least_ridge(model.mean.dtype)


def _is_determined(model: FactorModel, found: latent.Posterior) -> Array:
    """Which Bartlett scores (n, k) have an error not far above a factor's spread, or the least."""
    turn = model.rotation_matrix
    pairs = (turn[:, None] * turn).reshape(-1, len(turn))

    def variances(posterior: latent.Posterior) -> Array:
        return matmul(posterior.covariance.reshape(-1, turn.size), pairs)

    complete = latent.posterior(*_standardised(model, model.mean[None]), _prior(model))
    # Rounding can give a singular precision matrix a huge variance of either sign.
    return jnp.abs(variances(found)) <= _MAX_ERROR**2 * jnp.maximum(variances(complete), 1)


def projection(model: FactorModel) -> tuple[Array, Array]:
    """The ``centre`` (d,) and ``axes`` (k, d) with which `transform` is ``(x - centre) axes'``.

    This holds for rows without gaps.
    """
    weights = latent.score_weights(model.unrotated_loadings, model.uniquenesses, _prior(model))
    return model.mean, matmul(model.rotation_matrix.T, weights) / model.scale


@jax.jit
def transform(model: FactorModel, x: ArrayLike) -> Array:
    """The factor scores (n, k) of ``x`` (n, d), from the covariance that the model implies.

    A row with no cells has NaN, and so has a Bartlett score that the row's cells do not determine.
    """
    centre, axes = projection(model)

    def scores(tile: Array) -> Array:
        if not model.allows_gaps:
            return inner(tile - centre, axes)
        found = latent.posterior(*_standardised(model, tile), _prior(model))
        rotated = matmul(found.scores, model.rotation_matrix)
        if model.scores == "bartlett":
            rotated = jnp.where(_is_determined(model, found), rotated, jnp.nan)
        return latent.unless_empty(rotated, tile)

    return map_rows(scores, as_table(x, model.mean.shape[0]), model.rotation_matrix.size)


@jax.jit
def score_samples(model: FactorModel, x: ArrayLike) -> Array:
    """The Gaussian log likelihood (n,) of each row, in the data's units."""

    def log_likelihood(tile: Array) -> Array:
        given = _standardised(model, tile)
        found = latent.log_likelihood(*given, model.scale, latent.posterior(*given))
        return latent.unless_empty(found, tile) if model.allows_gaps else found

    return map_rows(log_likelihood, as_table(x, len(model.mean)), model.rotation_matrix.size)
