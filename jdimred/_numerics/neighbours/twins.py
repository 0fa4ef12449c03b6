"""For each row, the first row that is identical to it."""

import jax.numpy as jnp
from jax import Array, lax

from jdimred._numerics.indexing import scrambled


def of_rows(rows: Array, present: Array) -> Array:
    """The lowest index of an equal present row, or -1 for an absent one."""
    n_rows = len(rows)
    # The two zeros are equal, but their bits are not.
    words = lax.bitcast_convert_type(jnp.where(rows == 0, 0, rows), jnp.uint32).reshape(n_rows, -1)
    salts = scrambled(jnp.arange(1, words.shape[1] + 1, dtype=jnp.uint32))
    a, b = (jnp.sum(scrambled(words, salts + i), axis=1, dtype=jnp.uint32) for i in range(2))
    index = jnp.arange(n_rows, dtype=jnp.int32)
    n_slots = 4 << n_rows.bit_length()

    def settle(state: tuple[Array, Array]) -> tuple[Array, Array]:
        # Equal rows hash to one slot. Those that find a different row there try again.
        attempt, first = state
        slots = jnp.where(first < n_rows, n_slots, scrambled(a + attempt * b, attempt) % n_slots)
        held = jnp.full(n_slots + 1, n_rows, jnp.int32).at[slots].min(index)[slots]
        settled = (first == n_rows) & (a[held] == a) & (b[held] == b)
        return attempt + 1, jnp.where(settled, held, first)

    start = (jnp.uint32(0), jnp.where(present, jnp.int32(n_rows), -1))
    first = lax.while_loop(lambda state: jnp.any(state[1] == n_rows), settle, start)[1]
    return jnp.where(present & jnp.any(words != words[first], axis=1), index, first)


def of_graph(indices: Array, distances: Array, present: Array) -> Array:
    """The lowest index among the rows that links of length 0 join each row to."""
    index = jnp.arange(len(indices), dtype=jnp.int32)
    linked = jnp.where(distances == 0, indices, index[:, None])

    def lower(state: tuple[Array, Array]) -> tuple[Array, Array]:
        first = state[1]
        least = jnp.minimum(first, jnp.min(first[linked], axis=1))
        return first, least.at[linked].min(least[:, None])

    first = lax.while_loop(lambda state: jnp.any(state[0] != state[1]), lower, (index - 1, index))
    return jnp.where(present, first[1], -1)
