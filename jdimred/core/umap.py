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

from jdimred._numerics.arithmetic import reciprocal
from jdimred._numerics.indexing import take
from jdimred._numerics.models import model, nan_if_fatal
from jdimred._numerics.neighbours import nearest
from jdimred._numerics.stages import Descent, driver, jit, staged
from jdimred.core import neighbours
from jdimred.core._embedding import forces, graph as graphs, maps, start as starts
from jdimred.core._embedding.forces import Crowd, Curve, Motion, fitted_curve
from jdimred.core._embedding.graph import Graph
from jdimred.core.neighbours import Neighbours

# What each point sees in one epoch.
_NEIGHBOURS_DRAWN = 8
_NEGATIVE_SAMPLES = 16
_SHARING = 128
# In units of the spread. A start as wide as the finished map need not spend epochs growing.
_START_EXTENT = 6.0
_RATE = 1.0
_PLACING_RATE = 0.1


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
    duplicate_of, space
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
    penalties = jnp.where((own < 0) | (other < 0), unknown, (own != other) * between)
    weakened = weights * jnp.exp(-penalties)
    scale = reciprocal(jnp.max(weakened, axis=1).at[indices].max(weakened))
    restored = _union(weakened * scale[:, None], weakened * scale[indices])
    return jnp.where(share > 0, restored, weights)


@jit
def _directed(found: Neighbours) -> tuple[Neighbours, Array]:
    """The related neighbours, and each row's own weights for them."""
    found = neighbours.related(found)
    return found, graphs.fuzzy(found.distances)


@jit
def _graph(links: tuple[Array, ...], y: Array | None, target_weight: Any) -> tuple[Graph, Array]:
    indices, directed, returned = links
    weights = jnp.where(indices < 0, 0, _union(directed, jnp.maximum(returned, 0)))
    if y is not None:
        weights = _supervised(indices, weights, y, target_weight)
    return graphs.join(indices, weights, returned >= 0), weights


@jit
def _terms(graph: Graph, found: Neighbours, key: Any, n_epochs: Any, rates: Any) -> _Terms:
    min_dist, spread, repulsion, learning_rate = (
        jnp.asarray(r, graph.weights.dtype) for r in rates
    )
    seed, sets = starts.seed_of(key), min(max(found.indices.shape[1] // 3, 4), 32)
    drawn = graphs.draws(graph, sets * _NEIGHBOURS_DRAWN, seed)
    # The draws are in the order of the edges, so every set takes from all along it.
    drawn = drawn.reshape(_NEIGHBOURS_DRAWN, sets, -1).transpose(1, 2, 0)
    crowd, curve = Crowd.of(found.space.present, seed), fitted_curve(min_dist, spread)
    return _Terms(drawn, crowd, curve, repulsion, _RATE * learning_rate * spread, n_epochs)


def _attraction(step: Array, motion: Motion, terms: _Terms) -> Array:
    there = take(motion.points, terms.neighbours[step % len(terms.neighbours)])
    return terms.curve.attraction(motion.points, lax.optimization_barrier(there))


def _repulsion(step: Array, motion: Motion, terms: _Terms) -> Array:
    # Rows share their strangers in blocks, which saves nearly all of the gathers.
    n_rows = len(motion.points)
    size = min(n_rows, _SHARING)
    sets = -(-n_rows // size)
    negative_samples = take(motion.points, terms.crowd.draw(step, (sets, 1, _NEGATIVE_SAMPLES)))
    blocks = jnp.pad(motion.points, ((0, sets * size - n_rows), (0, 0))).reshape(sets, size, -1)
    pushes = jax.vmap(terms.curve.repulsion)(blocks, lax.optimization_barrier(negative_samples))
    return terms.repulsion * nearest.joined(pushes, n_rows)


def _move(step: Array, motion: Motion, terms: _Terms, pull: Array, push: Array) -> Motion:
    return forces.with_adam(motion, pull + push, step, terms.n_epochs, terms.rate)


_DESCENT = Descent((_attraction, _repulsion), _move)


@jit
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
    return nan_if_fatal(fitted)


@staged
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
    """
    if n_components < 1:
        raise ValueError(f"n_components must be a positive integer, got {n_components}.")
    n_epochs = default_epochs(len(found.indices)) if n_epochs is None else n_epochs
    found, directed = _directed(found)
    links = (found.indices, directed, graphs.returned(found.indices, directed))
    graph, weights = _graph(links, y, target_weight=target_weight)
    rates = (min_dist, spread, repulsion_strength * negative_sample_rate, learning_rate)
    terms = _terms(graph, found, key, np.int32(n_epochs), rates)
    extent = _START_EXTENT * spread
    motion = starts.choose(init, start, found.space, graph, key, n_components, extent)
    motion = driver.get().descend("UMAP", _DESCENT, n_epochs, motion, terms)
    return _finish(motion.points, found, weights, terms, target_weight=target_weight)


@partial(staged, forwards_to=fit_neighbours)
def fit(
    x: ArrayLike,
    y: Array | None = None,
    *,
    n_neighbors: int = 15,
    metric: str = "euclidean",
    mask: ArrayLike | None = None,
    **settings: Any,
) -> UMAPModel:
    """Map the rows of ``x`` (n, d): `neighbours.fit`, then `fit_neighbours` with ``settings``.

    As in umap-learn, ``n_neighbors`` counts the row itself.
    """
    found = neighbours.fit(x, n_neighbors=n_neighbors - 1, metric=metric, mask=mask)
    return fit_neighbours(found, y, **settings)


@jit
def transform(model: UMAPModel, x: ArrayLike) -> Array:
    """The place (m, n_components) of each row of ``x`` (m, d) in the frozen map.

    All meet the same strangers, so none depends on another. A training row gets its own place.
    """
    known, curve = maps.known_points(model), Curve(model.a, model.b, model.spread)
    crowd = Crowd.of(model.space.present, model.seed)

    def pushes(step: Array, points: Array, anchors: Array, weights: Array) -> Array:
        negative_samples = take(known, crowd.draw(step, (1, 4 * _NEGATIVE_SAMPLES)))
        attraction = curve.attraction(points, anchors, weights * anchors.shape[1])
        return attraction + model.repulsion * curve.repulsion(points, negative_samples)

    rate = _PLACING_RATE * model.spread
    return maps.place(model, x, model.indices.shape[1], graphs.fuzzy, pushes, rate)
