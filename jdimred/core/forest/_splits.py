"""The best split of each of a group of nodes, from histograms of their rows.

Most nodes hold a few rows, and reading 256 bins for each would cost far more than filling them.
So a node lays 32 slots over the range that its own rows take in a column. A slot is one bin
wherever that range is at most 32 bins, and otherwise up to eight.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdimred._numerics.indexing import sliced
from jdimred.core.forest import _lists
from jdimred.core.forest._bins import N_BINS, Binned, cells
from jdimred.core.forest._lists import UNCHECKED, Tree, below, indices, mixed, take, unfused

N_SLOTS = 32
NEVER = N_BINS - 1
"""The rule that sends every row left. A rule is ``column << 8 | last bin that goes left``."""

_RANGE_ROWS = 8
_WRITTEN_OUT = 128


class Draws(NamedTuple):
    """The rows of open nodes, node after node, with their weight in the tree's bootstrap."""

    row: Array
    int_weights: Array
    owner: Array


class Nodes(NamedTuple):
    """Open nodes. ``tried`` columns gave no split; ``low`` and ``high`` bound the target."""

    number: Array
    tree: Array
    seed: Array
    start: Array
    size: Array
    depth: Array
    tried: Array
    low: Array
    high: Array


class Group(NamedTuple):
    """M consecutive nodes of a level, from the one numbered ``first``, and the level's rows."""

    nodes: Nodes
    first: Array
    draws: Draws
    chunk_size: int

    def fold(self, step: Callable[[Array, Draws, Tree], Tree], carry: Tree) -> Tree:
        """Pass ``carry = step(place, rows, carry)`` over chunks of the group's rows.

        Places and owners count from the group's first. Rows past its last have no weight.
        """

        def of_chunk(place: Array, in_group: Array, carry: Tree) -> Tree:
            row, weights, owner = sliced(self.draws, self.nodes.start[0] + place, self.chunk_size)
            rows = Draws(row, in_group * weights, in_group * (owner - self.first))
            return step(place, rows, carry)

        total = jnp.sum(self.nodes.size, dtype=jnp.int32)
        return _lists.over_chunks(jnp.int32(0), total, self.chunk_size, of_chunk, carry)


class Splits(NamedTuple):
    """``gain`` is the fall in impurity, and ``int_weights`` (2 M, K) is each side's weight."""

    found: Array
    tried: Array
    rule: Array
    gain: Array
    int_weights: Array


def upper_weights(table: Binned, rows: Draws, low: Array, high: Array) -> Array:
    """A share of each row's weight, from none if its target is ``low`` to all if it is ``high``.

    With these as a second class and the rest as the first, Gini impurity is twice the variance,
    so one search serves both kinds of target.
    """
    share = (take(table.target, rows.row) - low) / (high - low)
    share = jnp.where(rows.int_weights * (high > low) > 0, share, 0)
    return jnp.minimum(jnp.round(rows.int_weights * share).astype(jnp.int32), rows.int_weights)


def _columns(nodes: Nodes, shuffles: Array, count: int) -> Array:
    """The next ``count`` columns (M, count) of each node's walk through its tree's shuffle.

    A stride with no factor in common with their number visits each column once.
    """
    size = shuffles.shape[1]
    strides = [s for s in range(1, min(size, 1000) + 1) if math.gcd(s, size) == 1]
    stride = take(jnp.asarray(strides, jnp.int32), below(mixed(nodes.seed, 2), len(strides)))
    steps = nodes.tried[:, None] + indices(count)
    places = lax.rem(below(nodes.seed, size)[:, None] + steps * stride[:, None], np.int32(size))
    return take(shuffles.ravel(), nodes.tree[:, None] * size + places)


def _windows(table: Binned, draws: Draws, nodes: Nodes, columns: Array) -> tuple[Array, Array]:
    """The bin at which the slots start, and the logarithm of their width.

    The range of a large node is judged from a few rows. Its outer slots take whatever is beyond.
    """

    def widen(step: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        rows = take(draws.row, nodes.start + step * nodes.size // _RANGE_ROWS)
        seen = cells(table.bins, rows[:, None], columns)
        return jnp.minimum(bounds[0], seen), jnp.maximum(bounds[1], seen)

    empty = (jnp.full_like(columns, N_BINS), jnp.zeros_like(columns))
    low, high = lax.fori_loop(jnp.int32(0), jnp.int32(_RANGE_ROWS), widen, empty)
    n_bins = take(table.n_bins, columns)
    margin = jnp.where(nodes.size[:, None] > _RANGE_ROWS, ((high - low) >> 2) + 1, 0)
    low, high = jnp.maximum(low - margin, 0), jnp.minimum(high + margin, n_bins - 1)
    shift = 32 - lax.clz(jnp.maximum(high - low, 0) // N_SLOTS)
    width = N_SLOTS << shift
    return jnp.clip((low + high + 1 - width) >> 1, 0, jnp.maximum(n_bins - width, 0)), shift


def _best_slots(histogram: Array, totals: Array, least: Array) -> Array:
    """For each column and node, the bits of the best gain with the last left slot in the lowest.

    It is negative if no split leaves ``least`` int_weights on both sides. With class weights ``l``
    on the left, the gain is ``W / (L R) sum_k (l_k - L p_k)^2``, in which nothing large cancels.
    """
    total = jnp.sum(totals, axis=0, dtype=jnp.int32)
    shares = totals.astype(jnp.float32) / total.astype(jnp.float32)

    def over_classes(term: Callable[..., Array], *arrays: Array) -> Array:
        # Written out, the sum fuses with what follows, which on a CPU is faster.
        if len(totals) <= _WRITTEN_OUT:
            return reduce(jnp.add, map(term, *arrays))
        terms = term(*arrays)
        return jnp.sum(terms, axis=0, dtype=terms.dtype)

    def step(slot: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        left = state[0] + lax.dynamic_index_in_dim(histogram, slot, keepdims=False)
        int_weights = over_classes(lambda own: own, left)
        weight, rest = int_weights.astype(jnp.float32), (total - int_weights).astype(jnp.float32)
        gain = over_classes(lambda own, share: (own - share * weight) ** 2, left, shares[:, None])
        gain = gain * (weight + rest) / (weight * rest)
        key = (lax.bitcast_convert_type(gain, jnp.int32) | (N_SLOTS - 1)) - slot
        allowed = (int_weights >= least) & (total - int_weights >= least)
        return left, jnp.maximum(state[1], jnp.where(allowed, key, -1))

    start = jnp.zeros_like(histogram[0]), jnp.full_like(histogram[0, 0], -1)
    return lax.fori_loop(jnp.int32(0), jnp.int32(N_SLOTS - 1), step, start)[1]


def _histogram(table: Binned, group: Group, windows: Array, n_classes: int) -> Array:
    """The weight in each slot, class, column and node. Nodes are last, as the axis to vectorise."""
    count, n_columns = windows.shape
    plane, n_planes = n_columns * count, n_classes or 2

    def fill(_: Array, rows: Draws, sums: Array) -> Array:
        window = take(windows, rows.owner)
        offset = cells(table.bins, rows.row[:, None], window >> 10) - ((window >> 2) & 255)
        slot = jnp.clip(offset >> (window & 3), 0, N_SLOTS - 1)
        if n_classes:
            first = rows.owner + plane * take(table.target, rows.row).astype(jnp.int32)
            amounts = [rows.int_weights]
        else:
            bounds = take([group.nodes.low, group.nodes.high], rows.owner)
            upper = upper_weights(table, rows, *bounds)
            first, amounts = rows.owner, [rows.int_weights - upper, upper]
        at = slot * (n_planes * plane) + indices(n_columns) * count + first[:, None]
        amounts = [jnp.broadcast_to(amount[:, None], at.shape) for amount in amounts]
        at, amounts = unfused((at, amounts), rows.int_weights[0] >= 0)
        for step, amount in enumerate(amounts):
            sums = sums.at[at + step * plane].add(amount, **UNCHECKED)
        return sums

    empty = jnp.zeros(N_SLOTS * n_planes * plane, jnp.int32)
    return group.fold(fill, empty).reshape(N_SLOTS, n_planes, n_columns, count)


def search(
    table: Binned, group: Group, shuffles: Array, least: Array, n_classes: int, max_features: int
) -> Splits:
    """Try ``max_features`` columns at each node, leaving ``least`` weight on both sides."""
    nodes, count = group.nodes, len(group.nodes.number)
    columns = _columns(nodes, shuffles, max_features)
    origins, shifts = _windows(table, group.draws, nodes, columns)
    packed = columns << 10 | origins << 2 | shifts
    histogram = _histogram(table, group, packed, n_classes)
    totals = jnp.sum(histogram[:, :, 0], axis=0, dtype=jnp.int32)
    keys = _best_slots(histogram, totals, least)

    node, best = indices(count), lax.argmax(keys // N_SLOTS, 0, jnp.int32)
    key, window = take(keys.ravel(), best * count + node), packed[node, best]
    last, slots = ~key & (N_SLOTS - 1), indices(N_SLOTS)[:, None]
    planes = indices(N_SLOTS * len(totals))[:, None] * keys.size
    own = take(histogram.ravel(), planes + best * count + node).reshape(N_SLOTS, -1, count)
    filled = jnp.sum(own, axis=1, dtype=jnp.int32)
    # The cut goes midway across the empty slots, as it would between two values.
    following = jnp.min(jnp.where((slots > last) & (filled > 0), slots, N_SLOTS), axis=0)
    cut = ((window >> 2) & 255) + (((last + 1 + following) << (window & 3)) >> 1) - 1
    found = key >= 0
    left = jnp.sum(jnp.where(((slots <= last) | ~found)[:, None], own, 0), axis=0, dtype=jnp.int32)
    gain = lax.bitcast_convert_type(key & -N_SLOTS, jnp.float32)
    if not n_classes:
        gain = gain * (nodes.high - nodes.low) ** 2 / 2
    return Splits(
        found=found,
        tried=jnp.where(found, 0, nodes.tried + max_features),
        rule=jnp.where(found, window >> 10 << 8 | cut, NEVER),
        gain=jnp.where(found, gain, 0),
        int_weights=jnp.stack([left.T, (totals - left).T], axis=1).reshape(2 * count, -1),
    )
