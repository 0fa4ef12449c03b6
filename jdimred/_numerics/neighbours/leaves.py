"""Rows dealt into leaves of equal size by a tree of median cuts along principal directions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdimred._numerics.neighbours import nearest
from jdimred._numerics.products import matmul
from jdimred._numerics.scales import reciprocal

_MOST_LEAVES = 4096
_SAMPLE = 48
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
    count = min(1 << ((n_rows - 1) // nearest.block_rows()).bit_length(), _MOST_LEAVES)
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
        keys = jnp.where(order >= 0, scores.reshape(-1), jnp.inf)
        return lax.sort((jnp.repeat(first, size), keys, order), num_keys=2, is_stable=False)[2]

    depth = jnp.int32(count.bit_length() - 1)
    indices = lax.fori_loop(jnp.int32(0), depth, cut, order).reshape(count, size)
    centres = jax.vmap(_centre)(rows[indices], indices >= 0)
    return Leaves(
        jnp.where(indices[..., None] >= 0, rows[indices], centres[:, None]), indices, centres
    )
