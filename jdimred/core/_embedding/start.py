"""Where the points stand before the descent."""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdimred._numerics import eigen
from jdimred._numerics.arithmetic import eps, inner, matmul, reciprocal, safe_sqrt
from jdimred._numerics.indexing import running_sum, scrambled, sum_by, take
from jdimred._numerics.neighbours import nearest
from jdimred._numerics.stages import jit
from jdimred.core import pca
from jdimred.core._embedding import graph as graphs
from jdimred.core._embedding.forces import Motion, at_rest
from jdimred.core._embedding.graph import Graph
from jdimred.core._embedding.space import Space

STARTS = ("pca", "spectral", "random")

_GROUPS = 192
_SPARE_MODES = 2
_LONGEST_EDGE = 256
_SMOOTHING = 0.85
_SMOOTHING_STEPS = 5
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
    count = jnp.sum(present, dtype=points.dtype)
    return points * safe_sqrt(count * reciprocal(_first_squares(points)))


def _tamed(points: Array, present: Array, each_axis: bool) -> Array:
    """Of about unit spread in the bulk, and within 3 of its middle.

    An outlier or a small island takes up a whole axis, and would leave the others a dot.
    """
    sample = jnp.sort(points[nearest.chosen(present, 101)], axis=0)
    extents = (sample[95] - sample[5]) / 3
    extents = extents if each_axis else jnp.max(extents)
    scaled = (points - (sample[95] + sample[5]) / 2) * reciprocal(extents)
    return centred(jnp.clip(scaled, -3, 3), present)


def _first_squares(points: Array) -> Array:
    return jnp.sum(points[:, 0] ** 2)


def _noise(space: Space, key: Array | None, n_components: int) -> Array:
    shape = (len(space.rows), n_components)
    bits = scrambled(jnp.arange(shape[0] * shape[1]).reshape(shape), seed_of(key))
    return _standard((bits >> 8).astype(space.rows.dtype), space.present)


@jit
def _principal(space: Space, n_components: int) -> Array:
    count = min(n_components, *space.rows.shape)
    if not count:
        return jnp.zeros((len(space.rows), n_components), space.rows.dtype)
    axes = pca.fit(space.rows, n_components=count, weights=space.present.astype(space.rows.dtype))
    # A lone row has no axes.
    scores = jnp.nan_to_num(pca.transform(axes, space.rows))
    scores = jnp.pad(scores, ((0, 0), (0, n_components - count)))
    return _tamed(scores, space.present, each_axis=False)


def _groups(graph: Graph, count: int) -> Array:
    """Each row's nearest of ``count`` seeds along the edges, from 1; or 0 if it reaches none."""
    linked = graph.degrees > 0
    number = running_sum(linked)
    share = jnp.minimum(count / jnp.maximum(number[-1], 1).astype(jnp.float32), 1)
    seed, previous = (jnp.ceil(at * share).astype(jnp.int32) for at in (number, number - 1))
    # The length of a path and the seed that it leads to share one integer.
    step, unreached = 1 << count.bit_length(), 1 << 30
    paths = jnp.where(linked & (seed > previous), jnp.minimum(seed, count), unreached)
    strongest = jnp.max(graph.weights)

    def shortest(_: Array, there: Array, weights: Array) -> Array:
        lengths = jnp.minimum(4 * strongest / weights, _LONGEST_EDGE).astype(jnp.int32) * step
        return jnp.min(jnp.where(weights > 0, there + lengths, unreached), axis=1)

    def grow(state: tuple[Array, Array]) -> tuple[Array, Array]:
        offers = graphs.by_segment(graph, state[1], shortest)
        paths = state[1].at[graph.heads].min(jnp.where(offers > 0, offers, unreached))
        return jnp.any((state[1] == unreached) & (paths < unreached)), paths

    return lax.while_loop(lambda state: state[0], grow, (jnp.bool_(True), paths))[1] % step


def _slowest(walk: Array, hints: Array, count: int) -> Array:
    """The leading eigenvectors (count, m) of a walk; among equals, those near ``hints``."""
    hints *= reciprocal(safe_sqrt(_first_squares(hints)))
    return eigen.all_eigenpairs(walk + _TIE_BREAK * matmul(hints, hints.T)).vectors[:count]


def _rough_modes(graph: Graph, groups: Array, guide: Array, n_groups: int, count: int) -> Array:
    """The slowest modes (n, count) among the functions that are constant on each group."""
    cells = take(groups, graph.heads)[:, None] * (n_groups + 1) + take(groups, graph.tails)
    between = sum_by(cells, graph.weights, (n_groups + 1) ** 2).reshape(n_groups + 1, -1)[1:, 1:]
    masses = jnp.sum(between, axis=1)
    norm, constant = reciprocal(safe_sqrt(masses)), safe_sqrt(masses * reciprocal(jnp.sum(masses)))
    hints = sum_by(groups, guide * graph.degrees[:, None], n_groups + 1)[1:] * norm[:, None]
    hints -= constant[:, None] * matmul(constant, hints)
    # The constant mode and the empty groups are sent below all the others, and then to zero.
    idle = constant * constant[:, None] + jnp.diag(masses == 0)
    modes = _slowest(between * norm * norm[:, None] - 3 * idle, hints, count)
    modes = (modes - matmul(modes, idle)) * norm
    return take(jnp.pad(modes.T, ((1, 0), (0, 0))), groups)


@jit
def _spectral(graph: Graph, guide: Array, present: Array) -> Array:
    """The slowest modes of a random walk on the graph (Belkin and Niyogi, 2003), in two levels.

    Spare modes are found on groups of rows and smoothed, and the best of their combinations are
    kept (Rayleigh-Ritz). In a graph of several components many modes are equally slow; of those,
    the ones nearest to ``guide`` are taken, so that the components lie as their rows do.
    """
    n_rows, n_components = guide.shape
    count = n_components + _SPARE_MODES
    n_groups = max(min(n_rows, _GROUPS), count + 1)
    groups = _groups(graph, n_groups)

    def neighbour_sum(_: Array, there: Array, weights: Array) -> Array:
        return reduce(jnp.add, (there[:, j] * weights[:, j, None] for j in range(there.shape[1])))

    def smooth(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        modes = state[0] + _SMOOTHING * (state[1] - state[0])
        sums = graphs.by_row(graph, modes, neighbour_sum)
        return modes, sums * reciprocal(graph.degrees)[:, None]

    rough = _rough_modes(graph, groups, guide, n_groups, count)
    modes, images = lax.fori_loop(0, _SMOOTHING_STEPS, smooth, (rough, rough))
    weighted = (modes * graph.degrees[:, None]).T
    sizes, axes = eigen.all_eigenpairs(matmul(weighted, modes))
    basis = axes * jnp.where(sizes > 1e-3 * sizes[0], reciprocal(safe_sqrt(sizes)), 0)[:, None]
    weighted = matmul(basis, weighted)
    # The shift puts the slowest real mode above the directions that were dropped.
    walk = inner(matmul(weighted, images + 2 * modes), basis)
    points = inner(matmul(_slowest(walk, matmul(weighted, guide), n_components), basis), modes)
    points = _standard((points * eigen.signs(points, eps(points.dtype))[:, None]).T, present)
    points = _tamed(points + _INNER_SHAPE * guide, present, each_axis=True)
    return jnp.where(groups[:, None] > 0, points, guide)


@jit
def _jittered(points: Any, space: Space, key: Any, n_components: int, extent: Any) -> Motion:
    noise = _noise(space, key, n_components)
    points = noise if points is None else points + _JITTER * noise
    return at_rest(jnp.asarray(extent, noise.dtype) * points)


@jit
def _given(points: Array, space: Space, n_components: int) -> Motion:
    shape = (len(space.rows), n_components)
    if points.shape != shape:
        raise ValueError(f"init must have shape {shape}, got {points.shape}.")
    return at_rest(jnp.where(space.present[:, None], points.astype(space.rows.dtype), 0))


def choose(
    name: str, given: Any, space: Space, graph: Graph, key: Any, n_components: int, extent: Any
) -> Motion:
    """The ``given`` points, or else the start called ``name``, of about this spread.

    Precomputed distances have no principal axes, and start spectrally instead.
    """
    if name not in STARTS:
        raise ValueError(f"init must be one of {STARTS}, got {name!r}.")
    if given is not None:
        return _given(given, space, n_components=n_components)
    points = None
    if name != "random":
        points = _principal(space, n_components=n_components)
    if name == "spectral" or (name == "pca" and space.metric == "precomputed"):
        points = _spectral(graph, points, space.present)
    return _jittered(points, space, key, n_components=n_components, extent=extent)
