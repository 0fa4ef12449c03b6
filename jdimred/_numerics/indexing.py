"""Gathers and scatters for inner loops: quick on a CPU, and repeatable everywhere."""

import jax.numpy as jnp
from jax import Array, lax

from jdimred._numerics import hardware
from jdimred._numerics.scales import power_of_two


def take(table: Array, indices: Array) -> Array:
    """``table[indices]`` for indices known to be in range and not negative."""
    trailing = tuple(range(indices.ndim, indices.ndim + table.ndim - 1))
    numbers = lax.GatherDimensionNumbers(trailing, (0,), (0,))
    sizes = (1, *table.shape[1:])
    return lax.gather(table, indices[..., None], numbers, sizes, mode="promise_in_bounds")


def sum_by(indices: Array, values: Array, size: int) -> Array:
    """The sum of the ``values`` at each index below ``size``. Larger indices are dropped."""
    totals = jnp.zeros((size, *values.shape[indices.ndim :]), values.dtype)
    if hardware.on_cpu() or not jnp.issubdtype(values.dtype, jnp.floating):
        return totals.at[indices].add(values, mode="drop", wrap_negative_indices=False)
    # An accelerator adds in no fixed order, which only integers forgive. Two of them, for the
    # leading and the following digits, keep about as much as a float32 sum would.
    counts = sum_by(indices, jnp.ones(indices.shape, jnp.int32), size)
    steps = 2.0**29 / power_of_two(jnp.max(counts).astype(values.dtype))
    unit = power_of_two(jnp.max(jnp.abs(values))) * 2 / steps
    leading = jnp.round(values / unit)
    following = jnp.round((values / unit - leading) * steps)
    high, low = (
        sum_by(indices, part.astype(jnp.int32), size).astype(values.dtype)
        for part in (leading, following)
    )
    return (high + low / steps) * unit


def scrambled(numbers: Array, seed: Array | int = 0) -> Array:
    """Well-mixed uint32 for each integer. It compiles and runs far faster than a PRNG."""
    state = numbers.astype(jnp.uint32) ^ jnp.asarray(seed, jnp.uint32)
    for multiplier in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        state = state * jnp.uint32(multiplier)
        state = state ^ (state >> 15)
    return state
