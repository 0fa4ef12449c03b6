"""Rows dealt into leaves of equal size by a tree of median cuts along principal directions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdimred._numerics.indexing import sum_by
from jdimred._numerics.neighbours import nearest
from jdimred._numerics.products import matmul
from jdimred._numerics.scales import reciprocal

MOST_LEAVES = 4096
_SAMPLE = 64
_POWER_STEPS = 3
# A row this many mean squared distances from its leaf's mean is left out of the centre.
_STRAY = 4


class Leaves(NamedTuple):
    """Rows (L, b, d), their indices (L, b), which are -1 for absent ones, and centres (L, d)."""

    rows: Array
    indices: Array
    centres: Array


def shape_for(n_rows: int) -> tuple[int, int]:
    """The number of leaves, a power of two, and their size."""
    count = min(1 << ((n_rows - 1) // nearest.block_rows()).bit_length(), MOST_LEAVES)
    return count, -(-n_rows // count)


def _mean(rows: Array, included: Array) -> Array:
    shares = included.astype(rows.dtype)
    return matmul(shares * reciprocal(jnp.sum(shares)), rows)


def _centre(rows: Array, present: Array) -> Array:
    squares = jnp.where(present, jnp.sum((rows - _mean(rows, present)) ** 2, axis=1), 0)
    return _mean(rows, present & (squares * jnp.sum(present) <= _STRAY * jnp.sum(squares)))


def _principal_direction(rows: Array, present: Array) -> Array:
    gaps = (rows - _mean(rows, present)) * present[:, None]

    def power_step(_: int, direction: Array) -> Array:
        scores = matmul(gaps, direction * reciprocal(jnp.max(jnp.abs(direction))))
        return matmul(scores * reciprocal(jnp.max(jnp.abs(scores))), gaps)

    direction = lax.fori_loop(0, _POWER_STEPS, power_step, gaps[0])
    return direction * reciprocal(jnp.max(jnp.abs(direction)))


def _halved(keys: Array, first: Array, half: Array) -> Array:
    """The place of each key (L, b) once the ``half`` lowest of its node are moved to the front.

    ``first`` is the first leaf of each leaf's node. Bisection is many times quicker than a sort.
    """

    def total(marks: Array) -> Array:
        return sum_by(first, jnp.sum(marks, axis=1, dtype=jnp.int32), len(first))[first, None]

    def before(marks: Array) -> Array:
        running = jnp.cumsum(marks.reshape(-1), dtype=jnp.int32).reshape(marks.shape) - marks
        return running - running[first, :1]

    def refine(bit: Array, median: Array) -> Array:
        higher = median + (jnp.int32(1) << (31 - bit))
        return jnp.where(total(keys < higher) <= half, higher, median)

    lowest = jnp.full((len(keys), 1), jnp.iinfo(jnp.int32).min, jnp.int32)
    median = lax.fori_loop(jnp.int32(0), jnp.int32(32), refine, lowest)
    below, tied = keys < median, keys == median
    low = below | (tied & (before(tied) < half - total(below)))
    place, lows = jnp.arange(keys.size, dtype=jnp.int32).reshape(keys.shape), before(low)
    return jnp.where(low, place[first, :1] + lows, place + half - lows)


def grow(rows: Array, present: Array) -> Leaves:
    """Cut the rows into leaves. Absent rows gather in the last ones."""
    count, size = shape_for(len(rows))
    order = nearest.block_of(nearest.numbered(present), jnp.int32(0), count * size, -1)
    leaf = jnp.arange(count, dtype=jnp.int32)

    def cut(level: Array, order: Array) -> Array:
        # Each leaf works out its node's direction, so that all levels have the same shapes.
        span = count >> level
        first = leaf // span * span
        steps = jnp.arange(_SAMPLE, dtype=jnp.int32) * (span * size // _SAMPLE)
        sample = order[first[:, None] * size + steps]
        directions = jax.vmap(_principal_direction)(rows[sample], sample >= 0)
        scores = jax.vmap(matmul)(rows[order].reshape(count, size, -1), directions)
        keys = nearest.ordinals(jnp.where(order.reshape(count, size) >= 0, scores, jnp.inf))
        return order.at[_halved(keys, first, span * size // 2).reshape(-1)].set(order)

    depth = jnp.int32(count.bit_length() - 1)
    indices = lax.fori_loop(jnp.int32(0), depth, cut, order).reshape(count, size)
    centres = jax.vmap(_centre)(rows[indices], indices >= 0)
    return Leaves(
        jnp.where(indices[..., None] >= 0, rows[indices], centres[:, None]), indices, centres
    )
