"""Send each row down the trees that did not draw it, as it is and with one cell replaced.

Replacing a cell changes a prediction only if it turns the row off its path. So a row's one
descent notes each column's first such turn, and only those detours are followed to a leaf. The
cost grows with the depth of the trees, and not with the number of columns.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jdimred._numerics.indexing import added_at, running_sum, sliced, sum_by, written
from jdimred._numerics.tuning import current
from jdimred.core.forest import _lists
from jdimred.core.forest._bins import Binned, cells
from jdimred.core.forest._grow import Trees, goes_right
from jdimred.core.forest._lists import appended, below, indices, mixed, put, take
from jdimred.core.forest._splits import NEVER

_STEPS_AT_ONCE = 8


class Trials(NamedTuple):
    """Pairs of a tree and a row that it left out. The row borrows cells from ``donor``."""

    tree: Array
    row: Array
    donor: Array
    weight: Array


class _Walk(NamedTuple):
    """A detour is a row of three: its trial, ``column << 8 | the donor's bin``, and its node."""

    leaves: Array
    detours: Array
    n_detours: Array
    rises: Array


def goes_on(trees: Trees, node: Array) -> Array:
    return jnp.any(take(trees.rule, node) != NEVER)


def leaves(trees: Trees, bins: Array, rows: Array, node: Array) -> Array:
    """The leaves at which ``rows`` arrive from ``node``."""

    def descend(node: Array) -> Array:
        return take(trees.left, node) + goes_right(bins, rows, take(trees.rule, node))

    return lax.while_loop(partial(goes_on, trees), descend, node)


def pair(table: Binned, seeds: Array, left_out: Array, spare: int) -> tuple[Trials, Array]:
    n_trees, n_rows = left_out.shape
    pairs, n_trials = _lists.where_true(left_out.ravel(), spare)
    tree, row = pairs // n_rows, pairs % n_rows
    counts = jnp.sum(left_out, axis=1, dtype=jnp.int32)
    starts = running_sum(counts) - counts
    drawn = below(mixed(take(mixed(seeds, 5), tree), row), take(counts, tree))
    donor = take(row, take(starts, tree) + drawn)
    # Weighing a pair by both rows is as good as drawing the donor by weight.
    weight = take(table.int_weights, row).astype(jnp.float32) * take(table.int_weights, donor)
    weight = jnp.where(indices(len(pairs)) < n_trials, weight, 0)
    totals = sum_by(tree, weight, n_trees)
    return Trials(tree, row, donor, jnp.where(weight > 0, weight / take(totals, tree), 0)), n_trials


def measure(
    table: Binned, trees: Trees, seeds: Array, left_out: Array, n_classes: int, permute: bool
) -> tuple[Array, Array]:
    """The sum (n, K) of each row's predictions, and each tree's rise in loss (T, d).

    The loss is the squared error, or one less the probability of the true class.
    """
    (n_trees, n_rows), n_features = left_out.shape, table.bins.shape[1]
    most = current().out_of_bag_rows
    size = max(min(most, left_out.size // 4, (most << 11) // n_features) // 32, 1) * 32
    trials, n_trials = pair(table, seeds, left_out, size)

    def loss(node: Array, row: Array) -> Array:
        target = take(table.target, row)
        if n_classes:
            return 1 - take(trees.value.ravel(), node * n_classes + target.astype(jnp.int32))
        return (take(trees.value.ravel(), node) - target) ** 2

    def last(walk: _Walk) -> tuple[_Walk, Array]:
        return walk, sliced(walk.detours, jnp.maximum(walk.n_detours - size, 0), size)

    def follow(carry: tuple[_Walk, Array]) -> tuple[_Walk, Array]:
        """Take the last detours a few steps further, and put back those that are not done.

        They are read in the round before, or the compiler would copy the list that it writes to.
        """
        walk, (trial, cell, node) = carry[0], carry[1].T
        start = jnp.maximum(walk.n_detours - size, 0)
        row = take(trials.row, trial)

        def descend(_: Array, node: Array) -> Array:
            rule = take(trees.rule, node)
            own = cells(table.bins, row, rule >> 8)
            seen = jnp.where(rule >> 8 == cell >> 8, cell & 255, own)
            return take(trees.left, node) + (seen > (rule & 255))

        node = lax.fori_loop(0, _STEPS_AT_ONCE, descend, node)
        in_list, done = start + indices(size) < walk.n_detours, take(trees.rule, node) == NEVER
        rise = take(trials.weight, trial) * (loss(node, row) - loss(take(walk.leaves, trial), row))
        at = take(trials.tree, trial) * n_features + (cell >> 8)
        rises = added_at(walk.rises, at, jnp.where(in_list & done, rise, 0))
        rest = appended(walk.detours, start, in_list & ~done, jnp.stack([trial, cell, node], 1))
        return last(_Walk(walk.leaves, *rest, rises))

    def walk_chunk(first: Array, in_list: Array, walk: _Walk) -> _Walk:
        tree, row, donor, _ = sliced(trials, first, size)
        if not permute:
            found = leaves(trees, table.bins, row, tree)
            return walk._replace(leaves=written(walk.leaves, first, found))

        def descend(state: tuple[Array, ...]) -> tuple[Array, ...]:
            node, turned, detours, n_detours = state
            rule, left = take(trees.rule, node), take(trees.left, node)
            right, borrowed = goes_right(table.bins, row, rule), cells(table.bins, donor, rule >> 8)
            at = indices(size) * n_features + (rule >> 8)
            turns = in_list & ((borrowed > (rule & 255)) != right) & ~take(turned, at)
            new = jnp.stack([first + indices(size), rule >> 8 << 8 | borrowed, left + ~right], 1)
            turned = put(turned, at, turns, turns)
            return left + right, turned, *appended(detours, n_detours, turns, new)

        state: Any = (tree, jnp.zeros(size * n_features + 1, bool), walk.detours, walk.n_detours)
        found, _, detours, n_detours = lax.while_loop(
            lambda at: goes_on(trees, at[0]), descend, state
        )
        walk = _Walk(written(walk.leaves, first, found), detours, n_detours, walk.rises)
        least = jnp.where(first + size < n_trials, size, 1)
        return lax.while_loop(lambda carry: carry[0].n_detours >= least, follow, last(walk))[0]

    detours = jnp.zeros((size * (n_features + 2) * permute, 3), jnp.int32)
    rises = jnp.zeros(n_trees * n_features, jnp.float32)
    walk = _Walk(jnp.zeros_like(trials.row), detours, jnp.int32(0), rises)
    walk = _lists.over_chunks(jnp.int32(0), n_trials, size, walk_chunk, walk)

    trial = _lists.running_count(left_out.ravel()).reshape(left_out.shape) - 1

    def vote(tree: Array, votes: Array) -> Array:
        value = take(trees.value, take(walk.leaves, jnp.maximum(trial[tree], 0)))
        return votes + jnp.where(left_out[tree][:, None], value, 0)

    votes = lax.fori_loop(0, n_trees, vote, jnp.zeros((n_rows, n_classes or 1), jnp.float32))
    return votes, walk.rises.reshape(n_trees, n_features)
