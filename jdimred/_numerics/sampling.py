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
    # In integers the running sum is exact, and never rises at an absent row.
    whole = jnp.all(weights % 1 == 0)
    grain = jnp.maximum(jnp.sum(weights) / 2**30, whole)
    ends = jnp.cumsum(jnp.ceil(weights / grain).astype(jnp.int32), dtype=jnp.int32)
    steps = jnp.arange(count + 1, dtype=jnp.int32)
    spill = (steps.astype(jnp.float32) * (ends[-1] % count) / count).astype(jnp.int32)
    edges = steps * (ends[-1] // count) + spill
    if key is None:
        draws = (noise((1, count), jnp.float32)[0] + 1) / 2
    else:
        draws = jax.random.uniform(key, (count,), jnp.float32)
    positions = edges[:-1] + (draws * jnp.diff(edges)).astype(jnp.int32)
    found = jnp.searchsorted(ends, jnp.minimum(positions, ends[-1] - 1), side="right")
    return jnp.minimum(found, len(weights) - 1)


@partial(jax.jit, static_argnames="count")
def capped(weights: Array, count: int) -> Array:
    """The weights, with those cut down that would fill more than one of ``count`` slices."""
    weights = lax.stop_gradient(weights)

    def lower(state: tuple[Array, Array]) -> tuple[Array, Array]:
        heavy = weights >= state[1]
        slices = jnp.maximum(count - jnp.sum(heavy), 1).astype(weights.dtype)
        cap = jnp.sum(jnp.where(heavy, 0, weights)) / slices
        return state[1], jnp.where(cap > 0, jnp.minimum(cap, state[1]), state[1])

    none = jnp.full((), jnp.inf, weights.dtype)
    cap = lax.while_loop(lambda state: state[1] < state[0], lower, lower((none, none)))[1]
    return jnp.minimum(weights, cap)
