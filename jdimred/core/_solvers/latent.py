"""Rows with gaps under the model ``z = L f + e``, with ``f ~ N(0, I)`` and independent noise.

Factor analysis and probabilistic PCA are both this model.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jdimred._numerics.linear.cholesky import invert_small
from jdimred._numerics.products import inner, matmul, namespace, times_each


class Posterior(NamedTuple):
    """Each row's factors given its observed cells: mean, covariance, log det of the precision."""

    scores: Array
    covariance: Array
    log_determinant: Array


def posterior(
    z: Array, seen: Array, loadings: Array, noise: Array, prior: float = 1.0
) -> Posterior:
    """``z`` (n, d) is 0 where not ``seen``. If ``seen`` is one row, all share one covariance."""
    weighted, count = loadings / noise[:, None], loadings.shape[1]
    each = (weighted[:, :, None] * loadings[:, None, :]).reshape(-1, count * count)
    information = matmul(seen.astype(z.dtype), each).reshape(-1, count, count)
    inverse, log_determinant = jax.vmap(invert_small)(
        information + prior * jnp.eye(count, dtype=z.dtype)
    )
    scores = times_each(inverse, matmul(z, weighted))
    return Posterior(scores, inverse, log_determinant)


def score_weights(loadings: Array, noise: Array, prior: float) -> Array:
    """The rows (k, d) whose products with a complete ``z`` are its `posterior` scores."""
    weighted = loadings.T / noise
    identity = np.eye(len(weighted), dtype=weighted.dtype)
    information = matmul(weighted, loadings) + prior * identity
    on_host = namespace(information) is np
    return matmul(np.linalg.inv(information) if on_host else invert_small(information)[0], weighted)


def log_likelihood(
    z: Array, seen: Array, loadings: Array, noise: Array, scale: Array, found: Posterior
) -> Array:
    """The log density (n,) of the observed cells, in units ``scale`` times those of ``z``."""
    constants = math.log(2 * math.pi) + jnp.log(noise) + 2 * jnp.log(scale)
    residuals = jnp.where(seen, z - inner(found.scores, loadings), 0)
    cells = matmul(residuals**2, 1 / noise) + matmul(seen.astype(z.dtype), constants)
    return -(cells + jnp.sum(found.scores**2, axis=1) + found.log_determinant) / 2


def unless_empty(values: Array, tile: Array) -> Array:
    """``values`` (n, ...), and NaN for the rows of ``tile`` that have no cell to tell them."""
    empty = jnp.all(jnp.isnan(tile), axis=1)
    return jnp.where(empty.reshape(-1, *[1] * (values.ndim - 1)), jnp.nan, values)
