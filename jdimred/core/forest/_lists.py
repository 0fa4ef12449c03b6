"""Gathers, scatters and loops over lists whose length is known only at run time.

A list is the front of a buffer, and is worked through in chunks of one size. Buffers have a
chunk to spare at the end, so that a slice never has to be moved back to fit.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jdimred._numerics import indexing
from jdimred._numerics.indexing import running_sum, sliced, written
from jdimred._numerics.tuning import current

Tree = TypeVar("Tree")

UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
DROPPED: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
NOWHERE = jnp.iinfo(jnp.int32).max
"""An index at which a write is dropped."""

_WORD = 32


def indices(count: int) -> Array:
    return jnp.arange(count, dtype=jnp.int32)


def take(arrays: Tree, at: Array) -> Tree:
    return jax.tree.map(lambda array: indexing.take(array, at), arrays)


def put(arrays: Tree, at: Array, values: Tree, where: Array) -> Tree:
    """Write ``values`` where wanted. The rest go to the last place, which must be a spare one.

    Skipping them would be a branch that a CPU cannot predict.
    """

    def into(array: Array, new: Array) -> Array:
        return array.at[jnp.where(where, at, len(array) - 1)].set(new, **UNCHECKED)

    return jax.tree.map(into, arrays, values)


def over_chunks(start: Array, stop: Array, size: int, step: Any, carry: Tree) -> Tree:
    """Pass ``carry = step(first, in_list, carry)`` over the chunks of ``range(start, stop)``."""

    def advance(state: tuple[Array, Tree]) -> tuple[Array, Tree]:
        first, carry = state
        return first + size, step(first, indices(size) < stop - first, carry)

    return lax.while_loop(lambda state: state[0] < stop, advance, (start, carry))[1]


def copied(source: Tree, length: Array, buffers: Tree, size: int) -> Tree:
    """``buffers`` with the lists of ``source``. Swapping the two would copy all their length."""

    def step(first: Array, _: Array, buffers: Tree) -> Tree:
        return jax.tree.map(lambda a, b: written(a, first, b), buffers, sliced(source, first, size))

    return over_chunks(jnp.int32(0), length, size, step, buffers)


def running_count(flags: Array) -> Array:
    """The cumulative sum of booleans."""
    if not current().is_sequential or len(flags) % _WORD:
        return running_sum(flags)
    # Counting the bits of packed words takes a third of the time of XLA's cumulative sum.
    bit = jnp.arange(_WORD, dtype=jnp.uint32)
    words = jnp.sum(flags.reshape(-1, _WORD).astype(jnp.uint32) << bit, axis=1, dtype=jnp.uint32)
    counts = lax.population_count(words)
    within = lax.population_count(words[:, None] << (_WORD - 1 - bit))
    before = jnp.cumsum(counts, dtype=jnp.uint32) - counts
    return (before[:, None] + within).ravel().astype(jnp.int32)


def appended(lists: Tree, length: Array, keep: Array, values: Tree) -> tuple[Tree, Array]:
    """``lists`` with the kept ``values`` added at their end, and the new length."""
    ends = length + running_count(keep)
    return put(lists, ends - 1, values, keep), ends[-1]


def where_true(flags: Array, spare: int) -> tuple[Array, Array]:
    """The list of the indices at which ``flags`` holds, and its length."""
    empty = jnp.zeros(len(flags) + spare + 1, jnp.int32)
    found, length = appended(empty, jnp.int32(0), flags, indices(len(flags)))
    return found[:-1], length


def unfused(arrays: Tree, always: Array) -> Tree:
    """``arrays``, computed in their own shape. ``always`` is true, unknown to the compiler.

    XLA flattens the indices of a scatter, and on a CPU then computes them with a division for
    each cell, barrier or not. It cannot see through a branch.
    """
    if not current().is_sequential:
        return arrays
    return lax.cond(always, lambda same: same, lambda _: jax.tree.map(jnp.zeros_like, _), arrays)


def mixed(seed: Array, salt: ArrayLike) -> Array:
    """32 random bits for each pair.

    A draw depends on its own seed alone, so neither padding nor batching changes a tree.
    """
    return indexing.scrambled(indexing.scrambled(jnp.asarray(salt) + 1), seed)


def below(bits: Array, bound: ArrayLike) -> Array:
    """An integer in ``range(bound)`` from random bits."""
    return lax.rem(bits, jnp.maximum(bound, 1).astype(jnp.uint32)).astype(jnp.int32)
