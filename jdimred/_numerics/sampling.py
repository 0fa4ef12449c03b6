"""Cheap, repeatable stand-ins for random draws."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jdimred._numerics.indexing import scrambled


def noise(shape: tuple[int, int], dtype: DTypeLike) -> Array:
    """Fixed values in [-1, 1], from an integer hash that compiles far faster than a PRNG."""
    state = scrambled(jnp.arange(1, shape[0] * shape[1] + 1, dtype=jnp.uint32))
    return ((state >> 9).astype(dtype).reshape(shape) + 0.5) / 2.0**22 - 1


@partial(jax.jit, static_argnames="count")
def spread_rows(weights: Array, count: int, key: Array | None = None) -> Array:
    """Row indices, one drawn from each of ``count`` equal slices of the total weight.

    Slices end on whole repeats, so a row of weight 1 is drawn twice only if rows run out, and
    integer weights draw what repeated rows would. Without a key the draw is fixed.
    """
    weights = lax.stop_gradient(weights)
    grain = jnp.min(jnp.where(weights > 0, weights, 1), initial=1)
    ends = jnp.cumsum(weights / grain)
    edges = jnp.floor(jnp.arange(count + 1, dtype=ends.dtype) * ends[-1] / count)
    if key is None:
        draws = (noise((1, count), jnp.float32)[0] + 1) / 2
    else:
        draws = jax.random.uniform(key, (count,), jnp.float32)
    positions = edges[:-1] + jnp.floor(draws * jnp.diff(edges))
    last = jnp.max(jnp.where(weights > 0, jnp.arange(weights.shape[0]), 0))
    return jnp.minimum(jnp.searchsorted(ends, positions, side="right"), last)
