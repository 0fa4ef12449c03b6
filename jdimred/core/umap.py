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
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jdimred._numerics.indexing import take
from jdimred._numerics.neighbours import nearest
from jdimred._numerics.scales import reciprocal
from jdimred._numerics.stages import TRACED, Descent, Stages
from jdimred._numerics.status import spoil
from jdimred.core import neighbours
from jdimred.core._embedding import affinities, descent, maps, membership
from jdimred.core._embedding import graph as graphs
from jdimred.core._embedding import start as starts
from jdimred.core._embedding.descent import Motion
from jdimred.core._embedding.graph import Graph
from jdimred.core._embedding.membership import Crowd, Curve
from jdimred.core._model import model
from jdimred.core.neighbours import Neighbours

# What each point sees in one epoch.
_NEIGHBOURS_DRAWN = 8
_STRANGERS_DRAWN = 16
_SHARING = 128
# In units of the spread. A start as wide as the finished map need not spend epochs growing.
_START_SPREAD = 6.0
_RATE = 1.0
_PLACING_RATE = 0.1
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
    a, b, spread : float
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
    spread: Array
    repulsion: Array
    seed: Array


class _Terms(NamedTuple):
    """What the descent reads. The sets of ``neighbours`` (s, n, w) take turns."""

    neighbours: Array
    crowd: Crowd
    curve: Curve
    repulsion: Array
    rate: Array
    n_epochs: Array


def default_epochs(n_rows: int) -> int:
    return 500 if n_rows <= 10_240 else 100


def _union(a: Array, b: Array) -> Array:
    return a + b - a * b


def _supervised(indices: Array, weights: Array, y: Array, target_weight: ArrayLike) -> Array:
    """Weaken edges between classes, then give each row an edge of full weight again."""
    if y.shape != indices.shape[:1] or not jnp.issubdtype(y.dtype, jnp.integer):
        raise ValueError(f"y must be {len(indices)} integer codes, got {y.dtype} of {y.shape}.")
    own, other = y[:, None], y[indices]
    # Beyond 60 the weights would underflow, and a row with no neighbour of its class be adrift.
    share = jnp.asarray(target_weight, weights.dtype)
    between = jnp.minimum(5 * share / (1 - share), 60)
    unknown = jnp.minimum(between / 5, 1)
    weakened = weights * jnp.exp(
        -jnp.where((own < 0) | (other < 0), unknown, (own != other) * between)
    )
    scale = reciprocal(jnp.max(weakened, axis=1).at[indices].max(weakened))
    restored = _union(weakened * scale[:, None], weakened * scale[indices])
    return jnp.where(share > 0, restored, weights)


def _graph(
    indices: Array, directed: Array, returned: Array, y: Array | None, target_weight: ArrayLike
) -> tuple[Graph, Array]:
    weights = jnp.where(indices < 0, 0, _union(directed, jnp.maximum(returned, 0)))
    if y is not None:
        weights = _supervised(indices, weights, y, target_weight)
    return graphs.join(indices, weights, returned >= 0), weights


def _terms(
    graph: Graph,
    present: Array,
    key: Array | None,
    n_epochs: Array,
    n_neighbors: int,
    min_dist: ArrayLike,
    spread: ArrayLike,
    repulsion_strength: ArrayLike,
    negative_sample_rate: ArrayLike,
    learning_rate: ArrayLike,
) -> _Terms:
    real = partial(jnp.asarray, dtype=graph.weights.dtype)
    seed, sets = starts.seed_of(key), min(max(n_neighbors // 3, 4), 32)
    drawn = graphs.draws(graph, sets * _NEIGHBOURS_DRAWN, seed)
    return _Terms(
        # The draws are in the order of the edges, so every set takes from all along it.
        drawn.reshape(_NEIGHBOURS_DRAWN, sets, -1).transpose(1, 2, 0),
        Crowd.of(present, seed),
        membership.fitted(real(min_dist), real(spread)),
        real(repulsion_strength) * real(negative_sample_rate),
        _RATE * real(learning_rate) * real(spread),
        n_epochs,
    )


def _attraction(step: Array, motion: Motion, terms: _Terms) -> Array:
    there = take(motion.points, terms.neighbours[step % len(terms.neighbours)])
    return terms.curve.attraction(motion.points, lax.optimization_barrier(there))


def _repulsion(step: Array, motion: Motion, terms: _Terms) -> Array:
    # Rows share their strangers in blocks, which saves nearly all of the gathers.
    n_rows = len(motion.points)
    size = min(n_rows, _SHARING)
    sets = -(-n_rows // size)
    strangers = take(motion.points, terms.crowd.draw(step, (sets, 1, _STRANGERS_DRAWN)))
    blocks = jnp.pad(motion.points, ((0, sets * size - n_rows), (0, 0))).reshape(sets, size, -1)
    pushes = jax.vmap(terms.curve.repulsion)(blocks, lax.optimization_barrier(strangers))
    return terms.repulsion * nearest.joined(pushes, n_rows)


def _move(
    step: Array, motion: Motion, terms: _Terms, attraction: Array, repulsion: Array
) -> Motion:
    return descent.with_adam(motion, attraction + repulsion, step, terms.n_epochs, terms.rate)


_DESCENT = Descent((_attraction, _repulsion), _move)


def _finish(
    points: Array, found: Neighbours, weights: Array, terms: _Terms, target_weight: ArrayLike
) -> UMAPModel:
    share = jnp.asarray(target_weight, points.dtype)
    valid = (terms.curve.a > 0) & (terms.repulsion >= 0) & (terms.rate >= 0)
    valid &= (share >= 0) & (share <= 1)
    fitted = UMAPModel(
        **maps.fields(starts.centred(points, found.space.present), found, valid),
        indices=found.indices,
        memberships=weights,
        a=terms.curve.a,
        b=terms.curve.b,
        spread=terms.curve.spread,
        repulsion=terms.repulsion,
        seed=terms.crowd.seed,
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
        How much the classes count: at 0, not at all.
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
    found = stages.call(neighbours.related, found)
    directed = stages.call(affinities.fuzzy, found.distances)
    links = (found.indices, directed, graphs.returned(stages, found.indices, directed))
    graph, weights = stages.call(_graph, *links, y, target_weight=target_weight)
    terms = stages.call(
        _terms,
        graph,
        found.space.present,
        key,
        np.int32(n_epochs),
        n_neighbors=n_neighbors,
        min_dist=min_dist,
        spread=spread,
        repulsion_strength=repulsion_strength,
        negative_sample_rate=negative_sample_rate,
        learning_rate=learning_rate,
    )
    motion = starts.choose(
        stages, init, start, found.space, graph, key, n_components, _START_SPREAD * spread
    )
    motion = stages.descend("UMAP", _DESCENT, n_epochs, motion, terms)
    return stages.call(_finish, motion.points, found, weights, terms, target_weight=target_weight)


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
    known, curve = maps.known_points(model), Curve(model.a, model.b, model.spread)
    crowd = Crowd.of(model.space.present, model.seed)

    def forces(step: Array, points: Array, anchors: Array, weights: Array) -> Array:
        strangers = take(known, crowd.draw(step, (1, 4 * _STRANGERS_DRAWN)))
        attraction = curve.attraction(points, anchors, weights * anchors.shape[1])
        return attraction + model.repulsion * curve.repulsion(points, strangers)

    rate = _PLACING_RATE * model.spread
    return maps.place(model, x, model.indices.shape[1], affinities.fuzzy, forces, rate)
