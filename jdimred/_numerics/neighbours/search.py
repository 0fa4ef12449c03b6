"""Every row's nearest others: exactly for few rows, and for many from the nearest leaves.

How many leaves to visit is measured, not assumed: the exact neighbours of a sample of rows show
how far down its leaf's list a row has to go. Data with no structure is searched in full.
"""

import jax.numpy as jnp
from jax import Array

from jdimred._numerics.neighbours import leaves, nearest
from jdimred._numerics.neighbours.leaves import Leaves
from jdimred._numerics.neighbours.nearest import Nearest
from jdimred._numerics.sampling import spread_rows
from jdimred._numerics.stages import Stages

MOST_EXACT_ROWS = 4096
# On the sample. The excess over the 0.95 that is promised is about three standard errors.
_RECALL = 0.965
_SAMPLE_BLOCKS = 4
_LABEL = "Neighbours"


def _exact_block(
    index: Array, chosen: Array, rows: Array, present: Array, centre: Array, count: int
) -> Nearest:
    own = nearest.block_of(chosen, index, min(nearest.block_rows(), len(chosen)))
    return nearest.exact(rows[own], own, rows, present, centre, count)


def _chosen(rows: Array, present: Array, size: int | None) -> tuple[Array, Array]:
    every = jnp.arange(len(rows), dtype=jnp.int32)
    chosen = every if size is None else spread_rows(present.astype(jnp.float32), size)
    return chosen.astype(jnp.int32), nearest.middle(rows, present)


def _exact(
    stages: Stages, rows: Array, present: Array, count: int, size: int | None = None
) -> tuple[Array, Nearest]:
    """All rows or a sample of ``size``, and blocks of their neighbours."""
    chosen, centre = stages.call(_chosen, rows, present, size=size)
    blocks = -(-len(chosen) // nearest.block_rows())
    data = (chosen, rows, present, centre)
    return chosen, stages.map(_LABEL, _exact_block, blocks, *data, count=count)


def _detours(leaf: Array, tree: Leaves) -> Array:
    """For each leaf, how much farther its centre is than the nearest, from some row of ``leaf``.

    The least over the rows, so that one which a cut has parted from its group finds it again.
    """
    centre = tree.centres[leaf]
    squares = nearest.by_products(tree.rows[leaf] - centre, tree.centres - centre)
    squares = jnp.where(jnp.any(tree.indices >= 0, axis=1), squares, jnp.inf)
    detours = jnp.min(squares - jnp.min(squares, axis=1, keepdims=True), axis=0)
    return detours.astype(jnp.float32).at[leaf].set(-1)


def _places(tree: Leaves, n_rows: int) -> Array:
    """Where each row lies among those of all leaves."""
    indices = tree.indices.reshape(-1)
    targets = jnp.where(indices < 0, n_rows, indices)
    return jnp.zeros(n_rows, jnp.int32).at[targets].set(nearest.numbered(indices >= 0), mode="drop")


def _plan(
    tree: Leaves, detours: Array, sample: Array, truth: Nearest, n_rows: int
) -> tuple[Array, Array]:
    """The detours, and how many leaves each leaf must visit."""
    leaf_of = _places(tree, n_rows) // tree.indices.shape[1]
    indices = truth.indices.reshape(len(sample), -1)
    lists = detours[leaf_of[sample]]
    needed = jnp.take_along_axis(lists, leaf_of[indices], axis=1)
    ranks = jnp.sum(lists[:, None] <= needed[..., None], axis=2, dtype=jnp.int32)
    ranks = jnp.sort(jnp.where(indices < 0, 0, ranks).reshape(-1))
    return detours, ranks[int(_RECALL * len(ranks))]


def _search_leaf(
    leaf: Array, tree: Leaves, detours: Array, visits: Array, rows: Array, count: int
) -> Nearest:
    n_leaves, size = tree.indices.shape
    # Each round sorts the best so far again, so it should bring many more candidates than that.
    width = min(1 << (max(8 * count, 256) // size).bit_length(), n_leaves)
    order = jnp.argsort(detours[leaf])

    def candidates(round_: Array) -> tuple[Array, Array]:
        visited = nearest.block_of(order, round_, width)
        return tree.rows[visited].reshape(width * size, -1), tree.indices[visited].reshape(-1)

    queries, own = tree.rows[leaf], tree.indices[leaf]
    rounds = jnp.where(jnp.any(own >= 0), -(-visits // width), 0)
    indices = nearest.among(candidates, rounds, queries, own, tree.centres[leaf], count)
    return nearest.measured(queries, rows, indices)


def _in_order(blocks: Nearest, tree: Leaves | None, present: Array) -> Nearest:
    found = nearest.joined(blocks, len(present) if tree is None else tree.indices.size)
    if tree is not None:
        places = _places(tree, len(present))
        found = Nearest(found.indices[places], found.distances[places])
    kept = present[:, None]
    return Nearest(jnp.where(kept, found.indices, -1), jnp.where(kept, found.distances, jnp.inf))


def search(stages: Stages, rows: Array, present: Array, count: int, exact: bool) -> Nearest:
    """The ``count`` nearest other present rows of each row."""
    if exact or len(rows) <= max(MOST_EXACT_ROWS, 16 * count):
        return stages.call(_in_order, _exact(stages, rows, present, count)[1], None, present)
    tree = stages.call(leaves.grow, rows, present)
    n_leaves = len(tree.centres)
    detours = stages.map(_LABEL, _detours, n_leaves, tree)
    sample = _exact(stages, rows, present, count, _SAMPLE_BLOCKS * nearest.block_rows())
    plan = stages.call(_plan, tree, detours, *sample, n_rows=len(rows))
    blocks = stages.map(_LABEL, _search_leaf, n_leaves, tree, *plan, rows, count=count)
    return stages.call(_in_order, blocks, tree, present)
