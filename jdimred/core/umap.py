"""Uniform manifold approximation and projection.

Rows are joined in a fuzzy graph of neighbours. In the map, points at a distance d are joined
with the strength ``w = 1 / (1 + a d^(2b))``. Each point climbs ``log w`` toward neighbours that
are drawn by their weight, and ``log(1 - w)`` away from rows that are drawn at random.
Reference: McInnes, Healy and Melville, arXiv:1802.03426 (2018).
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jdimred._numerics.indexing import scrambled, take
from jdimred._numerics.neighbours import nearest
from jdimred._numerics.scales import reciprocal
from jdimred._numerics.stages import TRACED, Stages
from jdimred._numerics.status import spoil
from jdimred.core import neighbours
from jdimred.core._embedding import affinities, descent, maps, membership
from jdimred.core._embedding import graph as graphs
from jdimred.core._embedding import start as starts
from jdimred.core._embedding.graph import Graph
from jdimred.core._embedding.membership import Curve
from jdimred.core._model import model
from jdimred.core.neighbours import Neighbours

# What each point sees in one epoch.
_NEIGHBOURS_DRAWN = 8
_STRANGERS_DRAWN = 16
_START_SPREAD = 4.0
_RATE = 0.5
_PLACING_RATE = 0.1
_BOOST = 1.5
_STATIC = ("n_components", "n_epochs", "init")


@model
class UMAPModel(maps.Map):
    """A UMAP map.

    Attributes
    ----------
    embedding : (n, n_components)
        NaN for a masked row.
    indices, memberships : (n, k)
        Each row's neighbours, or -1, and the symmetric weights of the graph's edges to them.
    a, b : float
    repulsion : float
        The weight of the strangers against that of the neighbours.
    seed, status : int
    twins, space
        As in `neighbours.Neighbours`.
    """

    indices: Array
    memberships: Array
    a: Array
    b: Array
    repulsion: Array
    seed: Array


class _Draws(NamedTuple):
    """Sets of neighbours (s, n, w) that take turns, and the present rows to draw strangers from."""

    neighbours: Array
    members: Array
    n_members: Array
    seed: Array


def default_epochs(n_rows: int) -> int:
    return 500 if n_rows <= 10_240 else 120


def _union(a: Array, b: Array) -> Array:
    return a + b - a * b


def _supervised(indices: Array, weights: Array, y: Array, target_weight: ArrayLike) -> Array:
    """Weaken edges between classes, then give each row an edge of full weight again."""
    if y.shape != indices.shape[:1] or not jnp.issubdtype(y.dtype, jnp.integer):
        raise ValueError(f"y must be {len(indices)} integer codes, got {y.dtype} of {y.shape}.")
    own, other = y[:, None], y[indices]
    # Beyond 60 the weights would underflow, and a row with no neighbour of its class be adrift.
    between = jnp.minimum(2.5 / (1 - jnp.asarray(target_weight, weights.dtype)), 60)
    weights *= jnp.exp(-jnp.where((own < 0) | (other < 0), 1, (own != other) * between))
    scale = reciprocal(jnp.max(weights, axis=1).at[indices].max(weights))
    return _union(weights * scale[:, None], weights * scale[indices])


def _graph(
    indices: Array, directed: Array, returned: Array, y: Array | None, target_weight: ArrayLike
) -> tuple[Graph, Array]:
    weights = jnp.where(indices < 0, 0, _union(directed, jnp.maximum(returned, 0)))
    if y is not None:
        weights = _supervised(indices, weights, y, target_weight)
    return graphs.join(indices, weights, returned >= 0), weights


def _members(present: Array) -> tuple[Array, Array]:
    return jnp.nonzero(present, size=len(present))[0].astype(jnp.int32), jnp.sum(present)


def _draws(graph: Graph, present: Array, key: Array | None, n_neighbors: int) -> _Draws:
    seed, sets = starts.seed_of(key), min(max(n_neighbors // 2, 4), 32)
    drawn = graphs.draws(graph, sets * _NEIGHBOURS_DRAWN, seed)
    # The draws are in order of the edges, so every set takes from all along it.
    drawn = drawn.reshape(_NEIGHBOURS_DRAWN, sets, -1).transpose(1, 2, 0)
    return _Draws(drawn, *_members(present), seed)


def _strangers(members: Array, count: Array, seed: Array, step: Array, sets: int) -> Array:
    """Present rows (sets, w), drawn afresh for each step."""
    numbers = jnp.arange(sets * _STRANGERS_DRAWN, dtype=jnp.uint32).reshape(sets, -1)
    bits = scrambled(numbers, scrambled(step + 1, seed))
    return take(members, bits % jnp.maximum(count, 1).astype(jnp.uint32))


def _epoch(
    step: Array,
    motion: descent.Motion,
    draws: _Draws,
    curve: Curve,
    repulsion: Array,
    n_epochs: ArrayLike,
    learning_rate: ArrayLike,
) -> descent.Motion:
    points = motion.points
    (n_rows, n_components), size = points.shape, min(len(points), 128)
    drawn = draws.neighbours[step % len(draws.neighbours)]
    attraction = curve.attraction(points, lax.optimization_barrier(take(points, drawn)))
    # Rows share their strangers in blocks, which saves nearly all of the gathers.
    sets = -(-n_rows // size)
    strangers = take(points, _strangers(draws.members, draws.n_members, draws.seed, step, sets))
    blocks = jnp.pad(points, ((0, sets * size - n_rows), (0, 0))).reshape(sets, size, n_components)
    pushes = jax.vmap(curve.repulsion)(blocks, lax.optimization_barrier(strangers[:, None]))
    forces = attraction + repulsion * nearest.joined(pushes, n_rows)
    return descent.with_adam(motion, forces, step, n_epochs, _RATE * learning_rate)


def _constants(
    like: Array,
    min_dist: ArrayLike,
    spread: ArrayLike,
    repulsion_strength: ArrayLike,
    negative_sample_rate: ArrayLike,
    learning_rate: ArrayLike,
    target_weight: ArrayLike,
) -> tuple[Curve, Array, Array]:
    """The curve, the weight of the strangers, and whether all settings are in range."""
    min_dist, spread = jnp.asarray(min_dist, like.dtype), jnp.asarray(spread, like.dtype)
    repulsion = jnp.asarray(repulsion_strength * negative_sample_rate, like.dtype) * _BOOST
    valid = (min_dist >= 0) & (min_dist <= spread) & (spread > 0) & (repulsion >= 0)
    rate, share = (jnp.asarray(value, like.dtype) for value in (learning_rate, target_weight))
    valid &= (rate >= 0) & (share >= 0) & (share <= 1)
    return membership.fitted(min_dist, spread), repulsion, valid


def _finish(
    points: Array,
    found: Neighbours,
    weights: Array,
    curve: Curve,
    repulsion: Array,
    seed: Array,
    valid: Array,
) -> UMAPModel:
    fitted = UMAPModel(
        **maps.fields(starts.centred(points, found.space.present), found, valid),
        indices=found.indices,
        memberships=weights,
        a=curve.a,
        b=curve.b,
        repulsion=repulsion,
        seed=seed,
    )
    return spoil(fitted, fitted.status)


@partial(jax.jit, static_argnames=(*_STATIC, "stages"))
def fit_neighbours(
    found: Neighbours,
    y: Array | None = None,
    *,
    n_components: int = 2,
    min_dist: ArrayLike = 0.1,
    spread: ArrayLike = 1.0,
    n_epochs: int | None = None,
    learning_rate: ArrayLike = 1.0,
    repulsion_strength: ArrayLike = 1.0,
    negative_sample_rate: ArrayLike = 5.0,
    target_weight: ArrayLike = 0.5,
    init: str = "spectral",
    start: Array | None = None,
    key: Array | None = None,
    stages: Stages = TRACED,
) -> UMAPModel:
    """Map rows whose neighbours are known.

    Parameters
    ----------
    found : `neighbours.Neighbours`
        Of other rows, and so one fewer than the ``n_neighbors`` of `fit`.
    y : (n,) integer codes, optional
        Classes to draw apart. A negative code is an unknown class.
    n_components : int
    min_dist, spread : float
        Points nearer than ``min_dist`` are fully joined, and ``spread`` is the scale beyond it.
    n_epochs : int, optional
        `default_epochs` by default.
    learning_rate : float
    repulsion_strength, negative_sample_rate : float
        The repulsion is proportional to both.
    target_weight : float in [0, 1]
        How much the classes count.
    init : {"spectral", "pca", "random"}
    start : (n, n_components), optional
        The first positions, in place of ``init``.
    key : JAX key, optional
        None is a fixed draw.
    stages
        As in `neighbours.fit`.
    """
    if n_components < 1:
        raise ValueError(f"n_components must be a positive integer, got {n_components}.")
    n_rows, n_neighbors = found.indices.shape
    n_epochs = default_epochs(n_rows) if n_epochs is None else n_epochs
    curve, repulsion, valid = stages.call(
        _constants,
        found.space.unit,
        min_dist=min_dist,
        spread=spread,
        repulsion_strength=repulsion_strength,
        negative_sample_rate=negative_sample_rate,
        learning_rate=learning_rate,
        target_weight=target_weight,
    )
    directed = stages.call(affinities.fuzzy, found.distances)
    links = (found.indices, directed, graphs.returned(stages, found.indices, directed))
    graph, weights = stages.call(_graph, *links, y, target_weight=target_weight)
    motion = starts.choose(
        stages, init, start, found.space, graph, key, n_components, _START_SPREAD
    )
    draws = stages.call(_draws, graph, found.space.present, key, n_neighbors=n_neighbors)
    schedule = {"n_epochs": float(n_epochs), "learning_rate": learning_rate}
    motion = stages.repeat("UMAP", _epoch, n_epochs, motion, draws, curve, repulsion, **schedule)
    return stages.call(_finish, motion.points, found, weights, curve, repulsion, draws.seed, valid)


@partial(jax.jit, static_argnames=(*_STATIC, "n_neighbors", "metric", "stages"))
def fit(
    x: ArrayLike,
    y: Array | None = None,
    *,
    n_neighbors: int = 15,
    metric: str = "euclidean",
    mask: ArrayLike | None = None,
    stages: Stages = TRACED,
    **settings: Any,
) -> UMAPModel:
    """Map the rows of ``x`` (n, d): `neighbours.fit`, then `fit_neighbours` with ``settings``.

    As in umap-learn, ``n_neighbors`` counts the row itself.
    """
    found = stages.fit(neighbours.fit, x, n_neighbors=n_neighbors - 1, metric=metric, mask=mask)
    return stages.fit(fit_neighbours, found, y, **settings)


@jax.jit
def transform(model: UMAPModel, x: ArrayLike) -> Array:
    """The place (m, n_components) of each row of ``x`` (m, d) in the frozen map.

    All meet the same strangers, so none depends on another. A training row gets its own place.
    """
    known, curve = maps.known_points(model), Curve(model.a, model.b)
    members = _members(model.space.present)

    def forces(step: Array, points: Array, anchors: Array, weights: Array) -> Array:
        strangers = take(known, _strangers(*members, model.seed, step, 4).reshape(1, -1))
        attraction = curve.attraction(points, anchors, weights * anchors.shape[1])
        return attraction + model.repulsion * curve.repulsion(points, strangers)

    return maps.place(model, x, model.indices.shape[1], affinities.fuzzy, forces, _PLACING_RATE)
