"""Every row's nearest others: exactly for few rows, and for many from the nearest leaves.

How many leaves to visit is measured, not assumed: the exact neighbours of a sample of rows show
how far down its leaf's list a row has to go. Data with no structure is searched in full.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdimred._numerics.arithmetic import materialize, matmul, reciprocal
from jdimred._numerics.indexing import running_sum, sum_by, take
from jdimred._numerics.neighbours import nearest
from jdimred._numerics.neighbours.nearest import Nearest
from jdimred._numerics.stages import jit, map_stage
from jdimred._numerics.tuning import current

_MAX_EXACT_ROWS = 4096
# On the sample. The excess over the 0.95 that is promised covers the bins and the sample's error.
_RECALL = 0.968
_SAMPLE_BLOCKS = 4
_LEAVES_AT_ONCE = 2
_BINS_EACH = 5
_LABEL = "Neighbours"
_MAX_LEAVES = 4096
_SAMPLE = 64
_POWER_STEPS = 3
# A row this many mean squared distances from its leaf's mean is left out of the centre.
_STRAY = 4


class Leaves(NamedTuple):
    """Rows (L, b, d), their indices (L, b), which are -1 for absent ones, and centres (L, d)."""

    rows: Array
    indices: Array
    centres: Array


def _exact_block(
    index: Array, chosen: Array, rows: Array, present: Array, centre: Array, count: int
) -> Nearest:
    own = nearest.block_of(chosen, index, min(current().neighbour_queries, len(chosen)))
    return nearest.exact(rows[own], own, rows, present, centre, count)


@jit
def _chosen(rows: Array, present: Array, size: int | None) -> tuple[Array, Array]:
    return nearest.chosen(present, size), nearest.middle(rows, present)


def _exact(rows: Array, present: Array, count: int, size: int | None) -> tuple[Array, Nearest]:
    """All rows or a sample of ``size``, and blocks of their neighbours."""
    chosen, centre = _chosen(rows, present, size=size)
    blocks = -(-len(chosen) // current().neighbour_queries)
    data = (chosen, rows, present, centre)
    return chosen, map_stage(_LABEL, _exact_block, blocks, *data, count=count)


def _remoteness(leaf: Array, tree: Leaves) -> Array:
    """For each leaf, an integer that is lower the sooner ``leaf`` should visit it.

    Every row votes for the centres that are nearly its nearest, so one that a cut has parted
    from its group finds it again.
    """
    centre = tree.centres[leaf]
    rows, centres = materialize(tree.rows[leaf] - centre), materialize(tree.centres - centre)
    squares = nearest.by_products(rows, centres)
    squares = jnp.maximum(squares.astype(jnp.float32), jnp.finfo(jnp.float32).tiny)
    # Absent rows gather at the end, so a leaf with any row has one at its start.
    squares = materialize(jnp.where(tree.indices[:, 0] >= 0, squares, jnp.inf))
    shares = materialize((jnp.min(squares, axis=1, keepdims=True) / squares) ** 4)
    votes = matmul(jnp.ones(len(shares), jnp.float32), shares)
    return nearest.ordinals(-votes.at[leaf].set(jnp.inf))


def _places(tree: Leaves, n_rows: int) -> Array:
    """Where each row lies among those of all leaves."""
    indices = tree.indices.reshape(-1)
    targets = jnp.where(indices < 0, n_rows, indices)
    return jnp.zeros(n_rows, jnp.int32).at[targets].set(nearest.numbered(indices >= 0), mode="drop")


@jit
def _plan(tree: Leaves, remoteness: Array, sample: Array, truth: Nearest, n_rows: int) -> Array:
    """How many leaves each leaf must visit."""
    leaf_of = _places(tree, n_rows) // tree.indices.shape[1]
    indices = truth.indices.reshape(len(sample), -1)
    lists = remoteness[leaf_of[sample]]
    needed = jnp.take_along_axis(lists, leaf_of[indices], axis=1)
    ranks = jnp.sum(lists[:, None] <= needed[..., None], axis=2, dtype=jnp.int32)
    ranks = jnp.sort(jnp.where(indices < 0, 0, ranks).reshape(-1))
    return ranks[int(_RECALL * len(ranks))]


def _search_leaf(
    leaf: Array, tree: Leaves, remoteness: Array, visits: Array, rows: Array, count: int
) -> Nearest:
    """The neighbours of a leaf's rows.

    A candidate falls in the bin of its position in its leaf, and a bin keeps only its best two.
    That is a few vector instructions for each, and with five bins to a neighbour loses one in 150.
    """
    n_leaves, size = tree.indices.shape
    # A turn fills the bins once, from ``side`` leaves, and a round is ``deep`` turns.
    side = min(1 << (_BINS_EACH * count // size).bit_length(), n_leaves)
    deep = min(max(_LEAVES_AT_ONCE // side, 1), n_leaves // side)
    # The last digits of a distance make room for a leaf, or for the turn in which it is visited.
    digits = _MAX_LEAVES - 1
    order = lax.sort(remoteness[leaf] & ~digits | jnp.arange(n_leaves, dtype=jnp.int32)) & digits
    queries, own = tree.rows[leaf], tree.indices[leaf]
    rounds = jnp.where(own[0] >= 0, -(-visits // (side * deep)), 0)

    def judge(squares_to: Callable[[Array], Array]) -> tuple[Array, Array]:
        def visit(round_: Array, bins: tuple[Array, Array]) -> tuple[Array, Array]:
            visited = lax.dynamic_slice_in_dim(order, round_ * side * deep, side * deep)
            squares = squares_to(take(tree.rows, visited).reshape(-1, queries.shape[1]))
            squares = jnp.where(take(tree.indices, visited).reshape(-1) < 0, jnp.inf, squares)
            keys = lax.bitcast_convert_type(squares.astype(jnp.float32), jnp.int32)
            best, second = bins
            for layer, offered in enumerate(jnp.split(keys, deep, axis=1)):
                offered = offered & ~digits | round_ * deep + layer
                second = jnp.minimum(second, jnp.maximum(best, offered))
                best = jnp.minimum(best, offered)
            return best, second

        empty = jnp.full((size, side * size), nearest.ordinals(jnp.float32(jnp.inf)))
        keys = jnp.concatenate(lax.fori_loop(jnp.int32(0), rounds, visit, (empty, empty)), axis=1)
        # A row's own leaf comes first, so it meets itself in turn 0 and in the bin of its position.
        bins = jnp.arange(keys.shape[1], dtype=jnp.int32) % (side * size)
        itself = (bins == jnp.arange(size)[:, None]) & (keys & digits == 0)
        squares = jnp.where(itself, jnp.inf, lax.bitcast_convert_type(keys & ~digits, jnp.float32))
        kept, places = nearest.smallest(squares, count)
        turns = jnp.take_along_axis(keys, places, axis=1, mode="clip") & digits
        bins = places % (side * size)
        indices = tree.indices[order[turns * side + bins // size], bins % size]
        return jnp.where(kept < jnp.inf, indices, -1), kept[:, -1]

    return nearest.measured(queries, rows, nearest.compare(judge, queries, tree.centres[leaf]))


@jit
def _in_order(blocks: Nearest, tree: Leaves | None, present: Array) -> Nearest:
    found = nearest.joined(blocks, len(present) if tree is None else tree.indices.size)
    if tree is not None:
        places = _places(tree, len(present))
        found = Nearest(found.indices[places], found.distances[places])
    kept = present[:, None]
    return Nearest(jnp.where(kept, found.indices, -1), jnp.where(kept, found.distances, jnp.inf))


def search(rows: Array, present: Array, count: int, exact: bool) -> Nearest:
    """The ``count`` nearest other present rows of each row."""
    if exact or len(rows) <= max(_MAX_EXACT_ROWS, 16 * count):
        return _in_order(_exact(rows, present, count, None)[1], None, present)
    tree = _grow_leaves(rows, present)
    n_leaves = len(tree.centres)
    remoteness = map_stage(_LABEL, _remoteness, n_leaves, tree)
    sample = _exact(rows, present, count, _SAMPLE_BLOCKS * current().neighbour_queries)
    visits = _plan(tree, remoteness, *sample, n_rows=len(rows))
    blocks = map_stage(_LABEL, _search_leaf, n_leaves, tree, remoteness, visits, rows, count=count)
    return _in_order(blocks, tree, present)


def _shape_for(n_rows: int) -> tuple[int, int]:
    """The number of leaves, a power of two, and their size."""
    count = min(1 << ((n_rows - 1) // current().neighbour_queries).bit_length(), _MAX_LEAVES)
    return count, -(-n_rows // count)


def _mean(rows: Array, included: Array) -> Array:
    shares = included.astype(rows.dtype)
    return matmul(shares * reciprocal(jnp.sum(shares)), rows)


def _centre(rows: Array, present: Array) -> Array:
    squares = jnp.where(present, jnp.sum((rows - _mean(rows, present)) ** 2, axis=1), 0)
    return _mean(rows, present & (squares * jnp.sum(present) <= _STRAY * jnp.sum(squares)))


def _principal_direction(rows: Array, present: Array) -> Array:
    offsets = (rows - _mean(rows, present)) * present[:, None]

    def power_step(_: int, direction: Array) -> Array:
        scores = matmul(offsets, direction * reciprocal(jnp.max(jnp.abs(direction))))
        return matmul(scores * reciprocal(jnp.max(jnp.abs(scores))), offsets)

    direction = lax.fori_loop(0, _POWER_STEPS, power_step, offsets[0])
    return direction * reciprocal(jnp.max(jnp.abs(direction)))


def _halved(keys: Array, first: Array, half: Array) -> Array:
    """The place of each key (L, b) once the ``half`` lowest of its node are moved to the front.

    ``first`` is the first leaf of each leaf's node. Bisection is many times quicker than a sort.
    """

    def total(marks: Array) -> Array:
        return sum_by(first, jnp.sum(marks, axis=1, dtype=jnp.int32), len(first))[first, None]

    def before(marks: Array) -> Array:
        running = running_sum(marks.reshape(-1)).reshape(marks.shape) - marks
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


@jit
def _grow_leaves(rows: Array, present: Array) -> Leaves:
    """Cut the rows into equal leaves at medians of principal directions.

    Absent rows gather in the last ones.
    """
    count, size = _shape_for(len(rows))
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
    filled = jnp.where(indices[..., None] >= 0, rows[indices], centres[:, None])
    return Leaves(filled, indices, centres)
