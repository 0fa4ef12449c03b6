"""Where the points stand before the descent."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdimred._numerics import eigen
from jdimred._numerics.indexing import scrambled, sum_by, take
from jdimred._numerics.products import matmul
from jdimred._numerics.scales import eps, reciprocal, root
from jdimred._numerics.stages import Stages
from jdimred.core import pca
from jdimred.core._embedding import graph as graphs
from jdimred.core._embedding.descent import Motion, at_rest
from jdimred.core._embedding.graph import Graph
from jdimred.core._embedding.space import Space

STARTS = ("pca", "spectral", "random")

_GROUPS = 192
_SMOOTHING_STEPS = 4
# The weight of the principal axes beside the graph. It only decides between equal eigenvalues.
_TIE_BREAK = 1e-4
# How much of the principal axes a spectral start keeps, so that no component starts as a point.
_INNER_SHAPE = 0.05
_JITTER = 0.01


def seed_of(key: Array | None) -> Array:
    """One uint32 from a JAX key of either kind. No key is a fixed seed."""
    words = jnp.zeros(2, jnp.uint32) if key is None else jax.random.key_data(key)
    return jnp.sum(scrambled(words, scrambled(jnp.arange(1, len(words) + 1))), dtype=jnp.uint32)


def centred(points: Array, present: Array) -> Array:
    """The points about their mean, with the absent ones at it."""
    points = jnp.where(present[:, None], points, 0)
    mean = jnp.sum(points, axis=0) / jnp.maximum(jnp.sum(present, dtype=points.dtype), 1)
    return jnp.where(present[:, None], points - mean, 0)


def _standard(points: Array, present: Array) -> Array:
    points = centred(points, present)
    return points * root(jnp.sum(present, dtype=points.dtype) * reciprocal(_first_squares(points)))


def _first_squares(points: Array) -> Array:
    return jnp.sum(points[:, 0] ** 2)


def _noise(space: Space, key: Array | None, n_components: int) -> Array:
    shape = (len(space.rows), n_components)
    bits = scrambled(jnp.arange(shape[0] * shape[1]).reshape(shape), seed_of(key))
    return _standard((bits >> 8).astype(space.rows.dtype), space.present)


def _principal(space: Space, n_components: int) -> Array:
    count = min(n_components, *space.rows.shape)
    if not count:
        return jnp.zeros((len(space.rows), n_components), space.rows.dtype)
    axes = pca.fit(space.rows, n_components=count, weights=space.present.astype(space.rows.dtype))
    # A lone row has no axes.
    scores = jnp.nan_to_num(pca.transform(axes, space.rows))
    return _standard(jnp.pad(scores, ((0, 0), (0, n_components - count))), space.present)


def _groups(graph: Graph, count: int) -> Array:
    """Connected groups grown from ``count`` seeds, numbered from 1. No seed reaches those of 0."""
    linked = graph.degrees > 0
    number = jnp.cumsum(linked, dtype=jnp.int32)
    share = jnp.minimum(count / jnp.maximum(number[-1], 1).astype(jnp.float32), 1)
    seed, previous = (jnp.ceil(at * share).astype(jnp.int32) for at in (number, number - 1))
    groups = jnp.where(linked & (seed > previous), jnp.minimum(seed, count), 0)

    def reached(_: Array, there: Array, weights: Array) -> Array:
        return jnp.max(jnp.where(weights > 0, there, 0), axis=1)

    def grow(state: tuple[Array, Array]) -> tuple[Array, Array]:
        groups = state[1]
        offers = (
            jnp.zeros_like(groups).at[graph.heads].max(graphs.by_segment(graph, groups, reached))
        )
        return jnp.any((groups == 0) & (offers > 0)), jnp.where(groups > 0, groups, offers)

    return lax.while_loop(lambda state: state[0], grow, (jnp.bool_(True), groups))[1]


def _spectral(graph: Graph, guide: Array, present: Array) -> Array:
    """The slowest modes of a random walk on the graph (Belkin and Niyogi, 2003).

    They are found among the functions that are constant on connected groups of rows, and then
    smoothed. In a graph of several components the slowest modes are all equally slow; of those,
    the ones nearest to ``guide`` are taken, so that the components lie as their rows do.
    """
    n_rows, n_components = guide.shape
    count = max(min(n_rows, _GROUPS), n_components + 1)
    groups = _groups(graph, count)
    cells = take(groups, graph.heads)[:, None] * (count + 1) + take(groups, graph.tails)
    between = sum_by(cells, graph.weights, (count + 1) ** 2).reshape(count + 1, -1)[1:, 1:]
    masses = jnp.sum(between, axis=1)
    norm, trivial = reciprocal(root(masses)), root(masses * reciprocal(jnp.sum(masses)))
    hints = sum_by(groups, guide * graph.degrees[:, None], count + 1)[1:] * norm[:, None]
    hints -= trivial[:, None] * matmul(trivial, hints)
    hints *= reciprocal(root(_first_squares(hints)))
    # The constant mode and the empty groups are sent below all the others.
    walk = between * norm * norm[:, None] - 3 * (trivial * trivial[:, None] + jnp.diag(masses == 0))
    modes = eigen.all_eigenpairs(walk + _TIE_BREAK * matmul(hints, hints.T)).vectors[:n_components]
    modes = modes * eigen.signs(modes, eps(modes.dtype))[:, None] * norm
    points = _standard(take(jnp.pad(modes.T, ((1, 0), (0, 0))), groups), present)
    points = jnp.where(groups[:, None] > 0, points, guide)

    def neighbour_sum(_: Array, there: Array, weights: Array) -> Array:
        return jnp.sum(there * weights[..., None], axis=1)

    def smooth(_: int, points: Array) -> Array:
        means = graphs.by_row(graph, points, neighbour_sum) * reciprocal(graph.degrees)[:, None]
        return (points + 2 * means) / 3

    if count < n_rows:
        points = lax.fori_loop(0, _SMOOTHING_STEPS, smooth, points)
    return _standard(points, present) + _INNER_SHAPE * guide


def _jittered(
    points: Array | None, space: Space, key: Array | None, n_components: int, spread: float
) -> Motion:
    noise = _noise(space, key, n_components)
    return at_rest(spread * (noise if points is None else points + _JITTER * noise))


def _given(points: Array, space: Space, n_components: int) -> Motion:
    shape = (len(space.rows), n_components)
    if points.shape != shape:
        raise ValueError(f"init must have shape {shape}, got {points.shape}.")
    return at_rest(jnp.where(space.present[:, None], points.astype(space.rows.dtype), 0))


def choose(
    stages: Stages,
    name: str,
    given: Array | None,
    space: Space,
    graph: Graph,
    key: Array | None,
    n_components: int,
    spread: float,
) -> Motion:
    """The ``given`` points, or else the start called ``name`` with this spread on its first axis.

    Precomputed distances have no principal axes, and start spectrally instead.
    """
    if name not in STARTS:
        raise ValueError(f"init must be one of {STARTS}, got {name!r}.")
    if given is not None:
        return stages.call(_given, given, space, n_components=n_components)
    points = None
    if name != "random":
        points = stages.call(_principal, space, n_components=n_components)
    if name == "spectral" or (name == "pca" and space.metric == "precomputed"):
        points = stages.call(_spectral, graph, points, space.present)
    return stages.call(_jittered, points, space, key, n_components=n_components, spread=spread)
