"""Distances from one block of queries, their exact neighbours, and rows that are identical."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jdimred._numerics.arithmetic import eps, inner, materialize
from jdimred._numerics.indexing import even_sample, scrambled
from jdimred._numerics.stages import cond_if_any
from jdimred._numerics.table import constant
from jdimred._numerics.tuning import current

Result = TypeVar("Result")

# The share by which a squared distance that decides a comparison may be wrong.
_TOLERANCE = 1e-3
_MAX_DIRECT_COLUMNS = 4
_CENTRE_ROWS = 15


class Nearest(NamedTuple):
    """For each query, the indices (m, k) of rows and their distances, nearest first."""

    indices: Array
    distances: Array


def block_of(table: Array, index: Array, size: int, filler: ArrayLike = 0) -> Array:
    """Block ``index`` of the rows of ``table``, filled up where it runs past the end."""
    positions = index * size + jnp.arange(size, dtype=jnp.int32)
    inside = (positions < len(table)).reshape(-1, *[1] * (table.ndim - 1))
    return jnp.where(inside, table.at[positions].get(mode="clip"), filler)


def joined(blocks: Result, n_rows: int) -> Result:
    """Stacked blocks as ``n_rows`` rows."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:n_rows], blocks)


def everyone(n_rows: int) -> Array:
    """The mask of all rows."""
    return constant(n_rows, True, bool)


def chosen(present: Array, count: int | None) -> Array:
    """The indices of an even sample of ``count`` present rows, or of all rows."""
    if count is None:
        return jnp.arange(len(present), dtype=jnp.int32)
    return even_sample(present.astype(jnp.float32), count).astype(jnp.int32)


def numbered(present: Array) -> Array:
    """Each row's index, or -1 if it is absent."""
    return jnp.where(present, jnp.arange(len(present), dtype=jnp.int32), -1)


def middle(rows: Array, present: Array) -> Array:
    """A point amid the rows, which a few wild ones do not move."""
    sample = rows[chosen(present, _CENTRE_ROWS)]
    return jnp.sort(sample, axis=0)[_CENTRE_ROWS // 2]


def smallest(values: Array, count: int) -> tuple[Array, Array]:
    """The ``count`` smallest of each row, in float32, and their positions."""
    # A GPU sorts whole rows to keep ties in order.
    may_reorder = current().avoids_waits and jax.__version_info__ >= (0, 12, 2)
    top_k: Any = partial(lax.top_k, **{"is_stable": False} if may_reorder else {})
    # top_k turns into a full sort for float64, or if a slice of its result is fused with it.
    negated, positions = lax.optimization_barrier(top_k(-values.astype(jnp.float32), count))
    return -negated, positions


def ordinals(values: Array) -> Array:
    """int32 in the order of the values, whose minima and digits are cheap."""
    bits = lax.bitcast_convert_type(values.astype(jnp.float32), jnp.int32)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def by_products(queries: Array, rows: Array) -> Array:
    """Squared distances (m, n), which lose digits for rows far from the origin."""
    lengths = jnp.sum(queries**2, axis=1)[:, None] + jnp.sum(rows**2, axis=1)
    return lengths - 2 * inner(queries, rows)


def _by_differences(queries: Array, rows: Array) -> Array:
    if rows.shape[1] <= _MAX_DIRECT_COLUMNS:
        pairs = zip(queries.T, rows.T, strict=True)
        return reduce(jnp.add, ((a[:, None] - b) ** 2 for a, b in pairs))
    return lax.map(lambda query: jnp.sum((rows - query) ** 2, axis=1), queries)


def compare(judge: Callable[[Any], tuple[Result, Array]], queries: Array, centre: Array) -> Result:
    """What ``judge`` makes of a function from rows to their squared distances (m, n) to queries.

    It also returns the squared distance (m,) on which each verdict turns. Where products about
    ``centre`` cannot resolve that, as in a tight group far away, differences are taken instead.
    """
    if queries.shape[1] <= _MAX_DIRECT_COLUMNS:
        return judge(partial(_by_differences, queries))[0]
    centred = materialize(queries - centre)
    verdict, decisive = judge(lambda rows: by_products(centred, materialize(rows - centre)))
    lost = decisive * _TOLERANCE < eps(queries.dtype) * jnp.sum(centred**2, axis=1)

    def repaired() -> Result:
        careful = judge(partial(_by_differences, queries))[0]
        return jax.tree.map(lambda a, b: jnp.where(lost[:, None], a, b), careful, verdict)

    return cond_if_any(jnp.any(lost), repaired, verdict)


def measured(queries: Array, rows: Array, indices: Array) -> Nearest:
    """The distances to the rows at ``indices``, from differences, so that equal rows are at 0."""

    def of_query(pair: tuple[Array, Array]) -> Array:
        return jnp.sqrt(jnp.sum((rows.at[pair[1]].get(mode="clip") - pair[0]) ** 2, axis=1))

    # The gathered rows are written out, and should stay in a CPU's cache.
    room = current().gathered_cells // (indices.shape[1] * rows.shape[1])
    size = 1 << max(room, 1).bit_length() - 1 if room < len(queries) else len(queries)
    distances = lax.map(of_query, (queries, indices), batch_size=size)
    return Nearest(indices, jnp.where(indices < 0, jnp.inf, distances))


def exact(
    queries: Array, own: Array, rows: Array, present: Array, centre: Array, count: int
) -> Nearest:
    """The ``count`` nearest present rows of each query, other than its ``own`` index."""
    rounds = -(-len(rows) // (16 * current().neighbour_queries))
    size, indices = -(-len(rows) // rounds), numbered(present)

    def judge(squares_to: Callable[[Array], Array]) -> tuple[Array, Array]:
        def merge(round_: Array, best: Nearest) -> Nearest:
            offered = block_of(indices, round_, size, -1)
            squares = squares_to(block_of(rows, round_, size)).astype(jnp.float32)
            squares = jnp.where((offered < 0) | (offered == own[:, None]), jnp.inf, squares)
            kept, places = smallest(jnp.concatenate([best.distances, squares], axis=1), count)
            earlier = jnp.take_along_axis(best.indices, places, axis=1, mode="clip")
            return Nearest(jnp.where(places < count, earlier, round_ * size + places - count), kept)

        shape = (len(queries), count)
        nothing = Nearest(jnp.full(shape, -1, jnp.int32), jnp.full(shape, jnp.inf, jnp.float32))
        best = lax.fori_loop(jnp.int32(0), jnp.int32(rounds), merge, nothing)
        return jnp.where(best.distances < jnp.inf, best.indices, -1), best.distances[:, -1]

    return measured(queries, rows, compare(judge, queries, centre))


def duplicate_rows(rows: Array, present: Array) -> Array:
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


def duplicates_in_graph(indices: Array, distances: Array, present: Array) -> Array:
    """The lowest index among the rows that links of length 0 join each row to."""
    index = jnp.arange(len(indices), dtype=jnp.int32)
    linked = jnp.where(distances == 0, indices, index[:, None])

    def lower(state: tuple[Array, Array]) -> tuple[Array, Array]:
        first = state[1]
        least = jnp.minimum(first, jnp.min(first[linked], axis=1))
        return first, least.at[linked].min(least[:, None])

    first = lax.while_loop(lambda state: jnp.any(state[0] != state[1]), lower, (index - 1, index))
    return jnp.where(present, first[1], -1)
