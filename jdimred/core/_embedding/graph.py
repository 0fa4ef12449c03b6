"""Affinities between neighbours, and their symmetric graph in arrays of fixed shape."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jdimred._numerics.arithmetic import materialize, reciprocal
from jdimred._numerics.indexing import running_sum, scrambled, sliced, sum_by, take, written
from jdimred._numerics.neighbours import nearest
from jdimred._numerics.stages import map_stage
from jdimred._numerics.tuning import current

# The rate is sought within this many doublings either way of one over the median gap.
_OCTAVES = 32
_HALVINGS = 22
# As in umap-learn: a bandwidth is at least this share of the row's mean distance.
_MIN_BANDWIDTH = 1e-3
_LABEL = "Affinities"


def _relative(distances: Array) -> tuple[Array, Array]:
    """Distances in units of each row's largest, or 0 for no neighbour; and where there is one."""
    linked = distances < jnp.inf
    distances = jnp.where(linked, distances, 0)
    return distances * reciprocal(jnp.max(distances, axis=1, keepdims=True)), linked


def _rate(gaps: Array, too_wide: Callable[[Array], Array]) -> Array:
    """The rate (n, 1) at which ``too_wide(rate * gaps)`` stops holding, by bisection."""

    def halve(step: Array, octave: Array) -> Array:
        stride = _OCTAVES * 0.5 ** (step + 1).astype(gaps.dtype)
        return octave + jnp.where(too_wide(jnp.exp2(octave) * gaps)[:, None], stride, -stride)

    # A few far neighbours must not hide the gaps between the near ones.
    typical = jnp.exp(jnp.sum(jnp.log(jnp.where(gaps > 0, gaps, 1)), axis=1) / gaps.shape[1])
    start = jnp.minimum(-jnp.log2(typical), 80)[:, None]
    return jnp.exp2(lax.fori_loop(0, _HALVINGS, halve, start))


def gaussian(distances: Array, perplexity: ArrayLike) -> Array:
    """``p_j|i`` proportional to ``exp(-rate_i d_ij^2)``, with the entropy ``log(perplexity)``."""
    distances, linked = _relative(distances)
    nearest = jnp.min(jnp.where(linked, distances, 1), axis=1, keepdims=True)
    gaps = jnp.where(linked, (distances - nearest) * (distances + nearest), 0)

    def too_wide(exponents: Array) -> Array:
        weights = jnp.exp(-exponents) * linked
        total = jnp.sum(weights, axis=1)
        return jnp.log(total) + jnp.sum(weights * exponents, axis=1) / total > jnp.log(perplexity)

    weights = jnp.exp(-_rate(gaps, too_wide) * gaps) * linked
    return weights * reciprocal(jnp.sum(weights, axis=1, keepdims=True))


def fuzzy(distances: Array) -> Array:
    """``exp(-(d_ij - rho_i) / sigma_i)``, which sums to ``log2(k + 1)`` over k neighbours.

    ``rho_i`` is the least distance above 0.
    """
    distances, linked = _relative(distances)
    nearest = jnp.min(jnp.where(distances > 0, distances, 1), axis=1, keepdims=True)
    gaps = jnp.maximum(distances - nearest, 0)
    size = jnp.sum(linked, axis=1, dtype=gaps.dtype) + 1

    def too_wide(exponents: Array) -> Array:
        return jnp.sum(jnp.exp(-exponents) * linked, axis=1) > jnp.log2(size)

    steepest = size * reciprocal(_MIN_BANDWIDTH * jnp.sum(distances, axis=1))
    return jnp.exp(-jnp.minimum(_rate(gaps, too_wide), steepest[:, None]) * gaps) * linked


class Graph(NamedTuple):
    """Each row's edges fill as many segments as they need, of which ``used`` hold any.

    ``heads`` (s,) is the row of each segment, in order; ``tails`` and ``weights`` are (s, w).
    An empty place has the weight 0. ``degrees`` (n,) sums each row's weights.
    """

    heads: Array
    tails: Array
    weights: Array
    used: Array
    degrees: Array


def _directory_block(index: Array, indices: Array, size: int) -> Array:
    """Each row's links by rising index, with the column in the last digits."""
    n_rows, count = indices.shape
    links = nearest.block_of(indices, index, size)
    entries = jnp.where(links < 0, n_rows, links) * count + jnp.arange(count, dtype=jnp.int32)
    return lax.sort(entries, is_stable=False)


def _returned(index: Array, directory: Array, indices: Array, weights: Array, size: int) -> Array:
    count, entries = indices.shape[1], directory.reshape(-1)
    wanted = (index * size + jnp.arange(size, dtype=jnp.int32)[:, None]) * count
    starts = jnp.maximum(nearest.block_of(indices, index, size), 0) * count

    def narrow(bit: Array, passed: Array) -> Array:
        further = jnp.minimum(passed + ((1 << (count.bit_length() - 1)) >> bit), count - 1)
        return jnp.where(take(entries, starts + further) < wanted + count, further, passed)

    last = lax.fori_loop(jnp.int32(0), jnp.int32(count.bit_length()), narrow, 0 * starts)
    column = take(entries, starts + last) - wanted
    listed = (column >= 0) & (column < count)
    return jnp.where(listed, take(weights.reshape(-1), starts + jnp.where(listed, column, 0)), -1)


def returned(indices: Array, weights: Array) -> Array:
    """For each link i -> j, the weight of j -> i, or -1 if j does not list i. By binary search."""
    n_rows, count = indices.shape
    if 3 * n_rows * (count + 32) >= 1 << 31:
        raise ValueError(f"{n_rows} rows of {count} neighbours are more links than can be indexed.")
    size = min(max(current().neighbour_queries * 64 // count, 1), n_rows)
    blocks = -(-n_rows // size)
    directory = map_stage(_LABEL, _directory_block, blocks, indices, size=size)
    found = map_stage(_LABEL, _returned, blocks, directory, indices, weights, size=size)
    return nearest.joined(found, n_rows)


def _arrivals(targets: Array, n_rows: int) -> Array:
    """How many earlier links have the same target. Those to ``n_rows`` do not count."""
    if current().is_sequential:
        # A row has no target twice, so a running count takes the place of a slow sort.
        def count(seen: Array, row: Array) -> tuple[Array, Array]:
            seen = seen.at[row].add(1, mode="promise_in_bounds", wrap_negative_indices=False)
            return seen, take(seen, row) - 1

        return lax.scan(count, jnp.zeros(n_rows + 1, jnp.int32), targets)[1]
    place = jnp.arange(targets.size, dtype=jnp.int32)
    ordered, order = lax.sort((targets.reshape(-1), place), num_keys=1)
    first = lax.cummax(jnp.where(ordered != jnp.roll(ordered, 1), place, 0))
    return place.at[order].set(place - first).reshape(targets.shape)


def _block_size(n_segments: int, width: int) -> int:
    return min(n_segments, current().edges_at_once // width)


def join(indices: Array, weights: Array, mutual: Array) -> Graph:
    """The graph of links (n, k) with symmetric ``weights``, and of the reverse of one-way ones."""
    n_rows, count = indices.shape
    width = 8 if count < 32 else 32
    most = 2 * n_rows * count // width + n_rows
    block = _block_size(most, width)
    n_segments = -(-most // block) * block

    one_way = (indices >= 0) & ~mutual
    targets = jnp.where(one_way, indices, n_rows)
    outgoing = jnp.sum(indices >= 0, axis=1, dtype=jnp.int32)
    lengths = -(-(outgoing + sum_by(targets, one_way.astype(jnp.int32), n_rows)) // width)
    ends = running_sum(lengths)
    starts, nowhere = (ends - lengths) * width, n_segments * width
    forward = jnp.where(indices >= 0, starts[:, None] + jnp.arange(count, dtype=jnp.int32), nowhere)
    backward = (starts + outgoing).at[targets].get(mode="clip") + _arrivals(targets, n_rows)
    backward = jnp.where(one_way, backward, nowhere)

    def filled(ahead: Array, behind: Array) -> Array:
        table = jnp.zeros(nowhere, ahead.dtype)
        for places, values in ((forward, ahead), (backward, behind)):
            table = table.at[places].set(values, mode="drop", wrap_negative_indices=False)
        return table.reshape(n_segments, width)

    rows = jnp.broadcast_to(jnp.arange(n_rows, dtype=jnp.int32)[:, None], indices.shape)
    passed = running_sum(sum_by(ends, jnp.ones_like(ends), n_segments))
    heads, table = jnp.minimum(passed, n_rows - 1), filled(weights, weights)
    degrees = sum_by(heads, jnp.sum(table, axis=1), n_rows)
    return Graph(heads, filled(indices, rows), table, ends[-1], degrees)


def by_segment(graph: Graph, values: Array, term: Callable[[Array, Array, Array], Array]) -> Array:
    """``term(here, there, weights)`` of each segment, and 0 for the unused ones.

    ``here`` (s, ...) and ``there`` (s, w, ...) are the ``values`` at the two ends of the edges.
    """
    size = _block_size(*graph.tails.shape)

    def block(index: Array | int) -> Array:
        heads, tails, weights = sliced(graph[:3], index * size, size)
        # Fused with a gather, the arithmetic would not be vectorised.
        here, there = materialize((take(values, heads), take(values, tails)))
        return term(here, there, weights)

    if size == len(graph.heads):
        return block(0)
    like = jax.eval_shape(block, 0)

    def write(index: Array, out: Array) -> Array:
        return written(out, index * size, block(index))

    out = jnp.zeros((len(graph.heads), *like.shape[1:]), like.dtype)
    return lax.fori_loop(jnp.int32(0), -(-graph.used // size), write, out)


def by_row(graph: Graph, values: Array, term: Callable[[Array, Array, Array], Array]) -> Array:
    """`by_segment`, summed over each row's segments."""
    # An accelerator would add the zeros of all unused segments to one row, one after another.
    heads = jnp.where(jnp.arange(len(graph.heads)) < graph.used, graph.heads, len(graph.degrees))
    return sum_by(heads, by_segment(graph, values, term), len(graph.degrees))


def draws(graph: Graph, count: int, seed: Array) -> Array:
    """``count`` neighbours of each row, (count, n), drawn evenly by weight.

    A row with no edges draws itself.
    """
    n_rows, width = len(graph.degrees), graph.tails.shape[1]
    # In whole steps, running sums are exact: those of uint32 wrap around, and differences undo it.
    scale = take(reciprocal(graph.degrees), graph.heads)[:, None] * (count << 12)
    steps = jnp.round(graph.weights * scale).astype(jnp.uint32).reshape(-1)
    before = (jnp.cumsum(steps, dtype=jnp.uint32) - steps).reshape(-1, width)
    segment = jnp.arange(len(graph.heads), dtype=jnp.int32)
    first = jnp.zeros(n_rows, jnp.int32).at[graph.heads].max(-segment + len(segment))
    first = len(segment) - take(first, graph.heads)
    offset = scrambled(graph.heads, seed) >> 20
    slot = (before - take(before[:, 0], first)[:, None] + offset[:, None]) >> 12
    # Each slot goes to the last edge that starts at or before it.
    place = jnp.where(graph.weights > 0, jnp.arange(steps.size).reshape(-1, width), -1)
    marks = jnp.full((count, n_rows), -1, jnp.int32)
    marks = marks.at[slot, graph.heads[:, None]].max(place.astype(jnp.int32), mode="drop")

    def carry_down(last: Array, row: Array) -> tuple[Array, Array]:
        last = jnp.maximum(last, row)
        tails = take(graph.tails.reshape(-1), jnp.maximum(last, 0))
        return last, jnp.where(last < 0, jnp.arange(n_rows, dtype=jnp.int32), tails)

    return lax.scan(carry_down, marks[0], marks)[1]
