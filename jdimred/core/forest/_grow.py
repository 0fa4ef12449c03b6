"""Grow a batch of trees level by level.

The open nodes of all trees form one list, and their rows another, in the same order. A level is
worked through a group of nodes at a time. It writes the two lists of the next level, without
the rows that have reached a leaf, so that the cost follows the rows that are left.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdimred._numerics.indexing import added_at, running_sum, sliced, written
from jdimred._numerics.tuning import current
from jdimred.core.forest import _lists, _splits
from jdimred.core.forest._bins import MAX_DRAWS, Binned, cells
from jdimred.core.forest._lists import DROPPED, NOWHERE, copied, indices, mixed, put, take
from jdimred.core.forest._splits import N_SLOTS, NEVER, Draws, Group, Nodes, Splits


class Trees(NamedTuple):
    """The nodes of a batch of trees, whose roots come first.

    A row goes to node ``left + 1`` if its bin in column ``rule >> 8`` exceeds ``rule & 255``,
    and else to ``left``. A leaf leads to itself. ``value`` holds the class shares, or the mean.
    """

    rule: Array
    left: Array
    value: Array


class Limits(NamedTuple):
    max_depth: Array
    min_weight: Array


class _Growth(NamedTuple):
    """``lefts`` is scratch. The ends are those of the lists of the next level."""

    trees: Trees
    gains: Array
    nodes: Nodes
    draws: Draws
    lefts: Array
    n_nodes: Array
    nodes_end: Array
    draws_end: Array


def goes_right(bins: Array, rows: Array, rule: Array) -> Array:
    return cells(bins, rows, rule >> 8) > (rule & 255)


def bag(table: Binned, seeds: Array, bootstrap: bool) -> Array:
    """How often each tree (T, n) draws each row, in as many draws as there are rows."""
    place = indices(len(table.int_weights))
    present = jnp.broadcast_to(place < table.n_present, (len(seeds), len(place)))
    if not bootstrap:
        return present.astype(jnp.int32)
    drawn = _lists.below(mixed(mixed(seeds, 3)[:, None], place), table.n_present)
    at = jnp.where(present, indices(len(seeds))[:, None] * len(place) + drawn, NOWHERE)
    times = jnp.zeros(present.size, jnp.int32).at[at].add(1, **DROPPED)
    return jnp.minimum(times, MAX_DRAWS).reshape(present.shape)


def _sizes(n_classes: int, max_features: int, n_draws: int) -> tuple[int, int]:
    """The nodes in a group and the rows in a chunk: on a CPU, what stays in the cache."""
    slots, visits = current().histogram_cells, current().forest_visits
    each = N_SLOTS * (n_classes or 2) * max_features
    # Below some dozens of nodes, starting an operation costs more than missing the cache.
    group = max(slots // each, min(48, 16 * slots // each))
    rows = min(visits // max_features, visits // 16, n_draws)
    # Not a power of two, at which the slots of a node would compete for one cache line.
    return min(group, n_draws // 16) // 16 * 16 + 8, max(rows // 32 * 32, 32)


def _planted(table: Binned, seeds: Array, times: Array, width: int, spare: Any) -> _Growth:
    """The state in which every root is open."""
    (n_trees, n_rows), most = times.shape, times.size
    tree, sizes = indices(n_trees), jnp.sum(times > 0, axis=1, dtype=jnp.int32)
    drawn, n_draws = _lists.where_true(times.ravel() > 0, spare[1])
    bounds = (jnp.full(n_trees, end(table.target)) for end in (jnp.min, jnp.max))
    starts = running_sum(sizes) - sizes
    roots = Nodes(tree, tree, seeds, starts, sizes, 0 * tree, 0 * tree, *bounds)
    values = jnp.zeros((2 * most, width), jnp.float32)
    return _Growth(
        trees=Trees(jnp.full(2 * most, NEVER, jnp.int32), indices(2 * most), values),
        gains=jnp.zeros(n_trees * table.bins.shape[1], jnp.float32),
        # An open node that is not a root has two rows or more.
        nodes=jax.tree.map(lambda part: jnp.pad(part, (0, most // 2 + spare[0])), roots),
        draws=Draws(
            drawn % n_rows, take((times * table.int_weights).ravel(), drawn), drawn // n_rows
        ),
        lefts=jnp.zeros(most + spare[1] + 1, jnp.int32),
        n_nodes=jnp.int32(n_trees),
        nodes_end=jnp.sum(sizes > 0, dtype=jnp.int32),
        draws_end=n_draws,
    )


def _count_lefts(table: Binned, group: Group, rule: Array, lefts: Array) -> Array:
    """``lefts``, with the number of the group's first i rows that go left at each i."""

    def count(place: Array, rows: Draws, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        right = goes_right(table.bins, rows.row, take(rule, rows.owner))
        counted = carry[1] + _lists.running_count(~right)
        return written(carry[0], place + 1, counted), counted[-1]

    return group.fold(count, (lefts, jnp.int32(0)))[0]


def _sides(lefts: Array, place: Array, rows: Draws) -> tuple[Array, Array]:
    """Each row's child, and the number of earlier rows of the group that went the same way."""
    counted = sliced(lefts, place, len(rows.row) + 1)
    right, before = counted[1:] == counted[:-1], counted[:-1]
    return 2 * rows.owner + right, jnp.where(right, place + indices(len(right)) - before, before)


def _numeric_values(table: Binned, group: Group, lefts: Array, int_weights: Array) -> list[Array]:
    """Each child's least, greatest and mean target.

    The mean is summed within the child's own range, so that it keeps its digits when the
    parent held an outlier.
    """

    def bound(place: Array, rows: Draws, bounds: list[Array]) -> list[Array]:
        child = jnp.where(rows.int_weights > 0, _sides(lefts, place, rows)[0], NOWHERE)
        target = take(table.target, rows.row)
        low, high = (bound.at[child] for bound in bounds)
        return [low.min(target, **DROPPED), high.max(target, **DROPPED)]

    def add(place: Array, rows: Draws, sums: Array) -> Array:
        child = _sides(lefts, place, rows)[0]
        upper = _splits.upper_weights(table, rows, *take([low, high], child))
        return sums.at[child].add(upper, **_lists.UNCHECKED)

    far = jnp.full(len(int_weights), jnp.inf, jnp.float32)
    low, high = group.fold(bound, [far, -far])
    share = group.fold(add, jnp.zeros_like(int_weights)).astype(jnp.float32) / int_weights
    return [low, high, (low + (high - low) * share)[:, None]]


def _split(
    table: Binned, group: Group, splits: Splits, limits: Limits, n_classes: int, state: _Growth
) -> _Growth:
    """Record these splits, and add the children that stay open to the next level.

    A node that found no split is its own left child, and goes on to other columns.
    """
    nodes, n_features = group.nodes, table.bins.shape[1]
    lefts = _count_lefts(table, group, splits.rule, state.lefts)
    offset = nodes.start - nodes.start[0]
    before, after = take(lefts, offset), take(lefts, offset + nodes.size)
    size = jnp.stack([after - before, nodes.size - after + before], axis=1).ravel()
    int_weights = jnp.sum(splits.int_weights, axis=1, dtype=jnp.int32)
    if n_classes:
        value = splits.int_weights.astype(jnp.float32) / int_weights[:, None]
        low = high = jnp.zeros(len(int_weights), jnp.float32)
        is_mixed = jnp.max(splits.int_weights, axis=1) < int_weights
    else:
        low, high, value = _numeric_values(table, group, lefts, int_weights)
        is_mixed = low < high

    parent, found, tried = jax.tree.map(lambda part: part.repeat(2), (nodes, *splits[:2]))
    depth, side = parent.depth + found, indices(len(size)) & 1
    is_open = is_mixed & (depth < limits.max_depth) & (tried < n_features)
    is_open &= int_weights >= 2 * limits.min_weight
    kept = jnp.where(is_open, size, 0)
    n_nodes = state.n_nodes + 2 * running_sum(splits.found)
    nodes_end = state.nodes_end + running_sum(is_open)
    draws_end = state.draws_end + running_sum(kept)
    number = jnp.where(found, n_nodes.repeat(2) - 2 + side, parent.number)
    seed = jnp.where(found, mixed(parent.seed, side), parent.seed)
    children = Nodes(number, parent.tree, seed, draws_end - kept, size, depth, tried, low, high)
    passed = jnp.stack([before, offset - before], axis=1).ravel()
    origin = jnp.where(is_open, children.start - passed, -NOWHERE)

    def move(place: Array, rows: Draws, draws: Draws) -> Draws:
        child, rank = _sides(lefts, place, rows)
        at = take(origin, child) + rank
        moved = rows._replace(owner=take(nodes_end, child) - 1)
        return put(draws, at, moved, (at >= 0) & (rows.int_weights > 0))

    trees = state.trees
    rule, left = put(trees[:2], nodes.number, (splits.rule, n_nodes - 2), splits.found)
    column = nodes.tree * n_features + (splits.rule >> 8)
    return _Growth(
        trees=Trees(rule, left, put(trees.value, number, value, size > 0)),
        gains=added_at(state.gains, column, splits.gain),
        nodes=put(state.nodes, nodes_end - 1, children, is_open),
        draws=group.fold(move, state.draws),
        lefts=lefts,
        n_nodes=n_nodes[-1],
        nodes_end=nodes_end[-1],
        draws_end=draws_end[-1],
    )


def grow(
    table: Binned, seeds: Array, times: Array, limits: Limits, n_classes: int, max_features: int
) -> tuple[Trees, Array]:
    """The trees of these bags (T, n), and the impurity that each removed by each column (T, d)."""
    n_features = table.bins.shape[1]
    count, chunk_size = _sizes(n_classes, max_features, times.size)
    spare = 4 * count, 4 * chunk_size
    shuffles = jnp.argsort(mixed(mixed(seeds, 4)[:, None], indices(n_features))).astype(jnp.int32)

    def level(carry: tuple[Nodes, Draws, _Growth]) -> tuple[Nodes, Draws, _Growth]:
        state = carry[2]
        nodes = copied(state.nodes, state.nodes_end, carry[0], spare[0])
        draws = copied(state.draws, state.draws_end, carry[1], spare[1])

        def step(first: Array, in_level: Array, state: _Growth) -> _Growth:
            own = sliced(nodes, first, count)
            start, size = jnp.where(in_level, own.start, own.start[0]), in_level * own.size
            group = Group(own._replace(start=start, size=size), first, draws, chunk_size)
            least = limits.min_weight
            splits = _splits.search(table, group, shuffles, least, n_classes, max_features)
            return _split(table, group, splits, limits, n_classes, state)

        fresh = state._replace(nodes_end=jnp.int32(0), draws_end=jnp.int32(0))
        return nodes, draws, _lists.over_chunks(jnp.int32(0), state.nodes_end, count, step, fresh)

    state = _planted(table, seeds, times, n_classes or 1, spare)
    start: Any = *jax.tree.map(jnp.zeros_like, (state.nodes, state.draws)), state
    state = lax.while_loop(lambda carry: carry[2].nodes_end > 0, level, start)[2]
    return state.trees, state.gains.reshape(len(seeds), n_features)
