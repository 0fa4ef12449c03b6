"""How strongly each row is drawn to each of its neighbours, on a scale of its own."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jdimred._numerics.scales import reciprocal

# The rate is sought within this many doublings either way of one over the median gap.
_OCTAVES = 32
_HALVINGS = 22
# As in umap-learn: a bandwidth is at least this share of the row's mean distance.
_LEAST_BANDWIDTH = 1e-3


def _relative(distances: Array) -> tuple[Array, Array]:
    """Distances in units of each row's largest, or 0 for no neighbour; and where there is one."""
    linked = distances < jnp.inf
    distances = jnp.where(linked, distances, 0)
    return distances * reciprocal(jnp.max(distances, axis=1, keepdims=True)), linked


def _rate(gaps: Array, too_wide: Callable[[Array], Array]) -> Array:
    """The rate (n, 1) at which ``too_wide(rate * gaps)`` stops holding, by bisection."""

    def halve(step: Array, octave: Array) -> Array:
        stride = _OCTAVES * 0.5 ** (step + 1).astype(gaps.dtype)
        return octave + jnp.where(too_wide(jnp.exp2(octave) * gaps)[:, None], stride, -stride)

    # A few far neighbours must not hide the gaps between the near ones.
    typical = jnp.exp(jnp.sum(jnp.log(jnp.where(gaps > 0, gaps, 1)), axis=1) / gaps.shape[1])
    start = jnp.minimum(-jnp.log2(typical), 80)[:, None]
    return jnp.exp2(lax.fori_loop(0, _HALVINGS, halve, start))


def gaussian(distances: Array, perplexity: ArrayLike) -> Array:
    """``p_j|i`` proportional to ``exp(-rate_i d_ij^2)``, with the entropy ``log(perplexity)``."""
    distances, linked = _relative(distances)
    nearest = jnp.min(jnp.where(linked, distances, 1), axis=1, keepdims=True)
    gaps = jnp.where(linked, (distances - nearest) * (distances + nearest), 0)

    def too_wide(exponents: Array) -> Array:
        weights = jnp.exp(-exponents) * linked
        total = jnp.sum(weights, axis=1)
        return jnp.log(total) + jnp.sum(weights * exponents, axis=1) / total > jnp.log(perplexity)

    weights = jnp.exp(-_rate(gaps, too_wide) * gaps) * linked
    return weights * reciprocal(jnp.sum(weights, axis=1, keepdims=True))


def fuzzy(distances: Array) -> Array:
    """``exp(-(d_ij - rho_i) / sigma_i)``, which sums to ``log2(k + 1)`` over k neighbours.

    ``rho_i`` is the least distance above 0.
    """
    distances, linked = _relative(distances)
    nearest = jnp.min(jnp.where(distances > 0, distances, 1), axis=1, keepdims=True)
    gaps = jnp.maximum(distances - nearest, 0)
    size = jnp.sum(linked, axis=1, dtype=gaps.dtype) + 1

    def too_wide(exponents: Array) -> Array:
        return jnp.sum(jnp.exp(-exponents) * linked, axis=1) > jnp.log2(size)

    steepest = size * reciprocal(_LEAST_BANDWIDTH * jnp.sum(distances, axis=1))
    return jnp.exp(-jnp.minimum(_rate(gaps, too_wide), steepest[:, None]) * gaps) * linked
