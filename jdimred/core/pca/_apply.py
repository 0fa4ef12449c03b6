"""What a fitted PCA makes of rows."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jdimred._numerics.products import inner, matmul, namespace
from jdimred._numerics.scales import eps, reciprocal, root
from jdimred._numerics.tables.rows import as_table, map_rows
from jdimred.core._solvers import latent
from jdimred.core.pca._model import PCAModel


def _map(model: PCAModel, function: Callable[[Array], Array], x: ArrayLike) -> Array:
    x = as_table(x, len(model.mean))
    if not model.allows_gaps:
        return map_rows(function, x)
    width = len(model.components) ** 2
    return map_rows(lambda tile: latent.unless_empty(function(tile), tile), x, width)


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
    unscaled = namespace(model.scale) is np and np.all(model.scale == 1)
    axes = model.components if unscaled else model.components / model.scale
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
    width = len(model.components) ** 2
    return map_rows(partial(_filled, model), as_table(x, len(model.mean)), width)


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
    likelihood within their span, and -inf for a row outside it. With gaps it is that of the cells
    there are.
    """
    variances, noise = model.explained_variance, model.noise_variance
    n_outside = jnp.where(noise > 0, model.mean.shape[0] - model.rank, 0).astype(noise.dtype)
    constant = jnp.sum(jnp.log(jnp.where(variances == 0, 1, variances)))
    constant += n_outside * jnp.log(jnp.where(noise > 0, noise, 1))
    constant += 2 * jnp.sum(jnp.log(model.scale)) + (model.rank + n_outside) * math.log(2 * math.pi)

    # The rows may have been stored in float32, whatever they are now.
    rounding = 1024 * eps(jnp.float32) * jnp.sum(variances)
    cell_rounding = 256 * eps(jnp.float32) ** 2 * jnp.sum((model.mean / model.scale) ** 2)

    def log_likelihood(tile: Array) -> Array:
        if model.allows_gaps:
            given = _as_latent(model, tile)
            return latent.log_likelihood(*given, model.scale, latent.posterior(*given))
        within, outside = _distances(model, tile)
        impossible = (noise == 0) & (outside > rounding * (1 + within) + cell_rounding)
        return jnp.where(
            impossible, -jnp.inf, -(within + outside * reciprocal(noise) + constant) / 2
        )

    return _map(model, log_likelihood, x)
