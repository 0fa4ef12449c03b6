"""Gathers, scatters and stand-ins for random draws: quick on a CPU, and repeatable everywhere."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jdimred._numerics.arithmetic import power_of_two
from jdimred._numerics.stages import jit, while_loop
from jdimred._numerics.tuning import current

_DROPPED: Any = {"mode": "drop", "wrap_negative_indices": False}


def take(table: Array, indices: Array) -> Array:
    """``table[indices]`` for indices known to be in range and not negative."""
    trailing = tuple(range(indices.ndim, indices.ndim + table.ndim - 1))
    numbers = lax.GatherDimensionNumbers(trailing, (0,), (0,))
    sizes = (1, *table.shape[1:])
    return lax.gather(table, indices[..., None], numbers, sizes, mode="promise_in_bounds")


def sliced(arrays: Any, start: Any, size: int) -> Any:
    """``array[start : start + size]`` of each array in a tree. A late start is moved back."""
    cut = partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
    return jax.tree.map(lambda array: cut(array, start, size), arrays)


def written(array: Array, start: Any, values: Array) -> Array:
    """``array`` with ``values`` from ``start`` on."""
    return lax.dynamic_update_slice_in_dim(array, values, start, 0, allow_negative_indices=False)


def running_sum(values: Array) -> Array:
    """The cumulative sum of integers or booleans, in int32."""
    sums = jnp.cumsum(values, dtype=jnp.int32)
    # JAX 0.12.2 cannot compile for a GPU a fusion of these sums with their last, at some lengths.
    return sums if current().is_sequential else lax.optimization_barrier(sums)


def sum_by(indices: Array, values: Array, size: int, are_shares: bool = False) -> Array:
    """The sum of the ``values`` at each index below ``size``. Larger indices are dropped.

    ``are_shares`` says that they are at most 1, and need no more digits than 1 has.
    """
    totals = jnp.zeros((size, *values.shape[indices.ndim :]), values.dtype)
    if current().is_sequential or not jnp.issubdtype(values.dtype, jnp.floating):
        return totals.at[indices].add(values, **_DROPPED)
    # An accelerator adds in no fixed order, which only integers forgive. Two of them, for the
    # leading and the following digits, keep about as much as a float32 sum would. Each sum has
    # its own scale, so a large or a crowded one costs the others nothing.
    bound = totals + 1
    if not are_shares:
        bits = lax.bitcast_convert_type(jnp.abs(values), jnp.dtype(f"int{8 * values.itemsize}"))
        largest = totals.astype(bits.dtype).at[indices].max(bits, **_DROPPED)
        bound = power_of_two(lax.bitcast_convert_type(largest, values.dtype))
    counts = sum_by(indices, (values != 0).astype(jnp.int32), size)
    steps = 2.0**28 / power_of_two(counts.astype(values.dtype))
    own_bound, own_steps = (part.at[indices].get(mode="clip") for part in (bound, steps))
    scaled = values / own_bound * own_steps
    parts = jnp.stack([jnp.round(scaled), jnp.round((scaled - jnp.round(scaled)) * own_steps)], -1)
    sums = sum_by(indices, parts.astype(jnp.int32), size).astype(values.dtype)
    return jnp.where(
        bound < jnp.inf, (sums[..., 0] + sums[..., 1] / steps) / steps * bound, jnp.nan
    )


def added_at(totals: Array, indices: Array, values: Array) -> Array:
    """``totals`` plus `sum_by`, in place where that repeats."""
    if current().is_sequential:
        return totals.at[indices].add(values, **_DROPPED)
    return totals + sum_by(indices, values, len(totals))


def scrambled(numbers: Array, seed: Array | int = 0) -> Array:
    """Well-mixed uint32 for each integer. It compiles and runs far faster than a PRNG."""
    state = numbers.astype(jnp.uint32) ^ jnp.asarray(seed, jnp.uint32)
    for multiplier in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        state = state * jnp.uint32(multiplier)
        state = state ^ (state >> 15)
    return state


def noise(shape: tuple[int, int], dtype: DTypeLike) -> Array:
    """Fixed values in [-1, 1], from an integer hash that compiles far faster than a PRNG."""
    state = scrambled(jnp.arange(1, shape[0] * shape[1] + 1, dtype=jnp.uint32))
    return ((state >> 9).astype(dtype).reshape(shape) + 0.5) / 2.0**22 - 1


@jit
def even_sample(weights: Array, count: int, key: Array | None = None) -> Array:
    """Row indices, one drawn from each of ``count`` equal slices of the total weight.

    Slices end on whole repeats, so a row of weight 1 is drawn twice only if rows run out, and
    integer weights draw what repeated rows would. Without a key the draw is fixed.
    """
    weights = lax.stop_gradient(weights)
    # In integers the running sum is exact, and never rises at an absent row.
    whole = jnp.all(weights % 1 == 0)
    grain = jnp.maximum(jnp.sum(weights) / 2**30, whole)
    ends = running_sum(jnp.ceil(weights / grain).astype(jnp.int32))
    method = "scan" if current().is_sequential else "compare_all"
    found = jnp.searchsorted(ends, even_positions(ends[-1], count, key), "right", method=method)
    return jnp.minimum(found, len(weights) - 1)


def even_positions(total: Any, count: int, key: Array | None) -> Array:
    """`even_sample` of ``total`` rows of weight 1."""
    steps = jnp.arange(count + 1, dtype=jnp.int32)
    spill = (steps.astype(jnp.float32) * (total % count) / count).astype(jnp.int32)
    edges = steps * (total // count) + spill
    if key is None:
        draws = (noise((1, count), jnp.float32)[0] + 1) / 2
    else:
        draws = jax.random.uniform(key, (count,), jnp.float32)
    return jnp.minimum(edges[:-1] + (draws * jnp.diff(edges)).astype(jnp.int32), total - 1)


@jit
def capped(weights: Array, count: int) -> Array:
    """The weights, with those cut down that would fill more than one of ``count`` slices."""
    weights = lax.stop_gradient(weights)

    def lower(state: tuple[Array, Array]) -> tuple[Array, Array]:
        heavy = weights >= state[1]
        slices = jnp.maximum(count - jnp.sum(heavy), 1).astype(weights.dtype)
        cap = jnp.sum(jnp.where(heavy, 0, weights)) / slices
        return state[1], jnp.where(cap > 0, jnp.minimum(cap, state[1]), state[1])

    none = jnp.full((), jnp.inf, weights.dtype)
    cap = while_loop(lambda state: state[1] < state[0], lower, lower((none, none)), 1)[1]
    return jnp.minimum(weights, cap)
