"""t-distributed stochastic neighbour embedding.

The map minimises ``KL(P || Q) = sum_ij p_ij log(p_ij / q_ij)``. ``P`` holds symmetric Gaussian
affinities between neighbours, and ``q_ij`` is proportional to a Student kernel of the distance
in the map. Reference: van der Maaten and Hinton, "Visualizing data using t-SNE" (2008).
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import xlogy
from jax.typing import ArrayLike

from jdimred._numerics.scales import reciprocal
from jdimred._numerics.stages import TRACED, Stages
from jdimred._numerics.status import spoil
from jdimred.core import neighbours
from jdimred.core._embedding import affinities, descent, field, maps, student
from jdimred.core._embedding import graph as graphs
from jdimred.core._embedding import start as starts
from jdimred.core._embedding.graph import Graph
from jdimred.core._model import model
from jdimred.core.neighbours import Neighbours

METHODS = ("auto", "exact", "fft")
N_STEPS = 500

# By number of components, the rows up to which summing over all pairs is the quicker way.
_MOST_EXACT_ROWS = {1: 1024, 2: 3072, 3: 12_288}
_START_SPREAD = 1e-2
_EARLY_SHARE = 0.2
_MOMENTUM = (0.8, 0.9)
_LATE = 1.0
_PLACING_NEIGHBOURS = 15
_PLACING_PERPLEXITY = 5.0
_PLACING_RATE = 0.5
_STATIC = ("n_components", "max_iter", "init", "method")


@model
class TSNEModel(maps.Map):
    """A t-SNE map.

    Attributes
    ----------
    embedding : (n, n_components)
        NaN for a masked row.
    kl_divergence : float
    perplexity : float
        Lower than was asked for if there are too few distinct rows.
    learning_rate : float
        After the early exaggeration.
    n_iter, status : int
    twins, space
        As in `neighbours.Neighbours`.
    field
        The map's potential on a grid, or None if forces are summed over pairs.
    """

    kl_divergence: Array
    perplexity: Array
    learning_rate: Array
    n_iter: Array
    field: field.Field | None


def _size(present: Array, like: Array) -> Array:
    return jnp.sum(present, dtype=like.dtype)


def _conditional(found: Neighbours, perplexity: ArrayLike) -> tuple[Array, Array]:
    """``p_j|i``, and the perplexity that it has."""
    others = _size(found.space.present, found.distances) - 1
    perplexity = jnp.asarray(perplexity, others.dtype)
    # With a perplexity of all the other rows every affinity is the same, and no map is better.
    perplexity = jnp.where(perplexity < others, perplexity, jnp.maximum(others / 3, 1))
    return affinities.gaussian(found.distances, perplexity), perplexity


def _joint(indices: Array, conditional: Array, returned: Array) -> Graph:
    weights = conditional + jnp.maximum(returned, 0)
    total = 2 * jnp.sum(conditional)
    return graphs.join(indices, weights * reciprocal(total), returned >= 0)


def _potential(points: Array, present: Array, exact: bool) -> tuple[Array, Array, Any]:
    """The normalisation of Q, the slope (n, c) of each point's share of it, and the field."""
    grid = None if exact else field.of(points, present)
    values, slopes = field.at(grid, points) if grid else student.potential(points, points, present)
    # Each point counts itself.
    return jnp.sum(jnp.where(present, values - 1, 0)), slopes, grid


def _rate(learning_rate: ArrayLike | None, n_rows: Array, exaggeration: ArrayLike) -> Array:
    """By default the longest step that the attraction allows (Belkina et al., 2019)."""
    if learning_rate is None:
        return n_rows / (4 * exaggeration)
    return jnp.asarray(learning_rate, n_rows.dtype)


def _step(
    step: Array,
    motion: descent.Motion,
    graph: Graph,
    present: Array,
    n_early: ArrayLike,
    early_exaggeration: ArrayLike,
    learning_rate: ArrayLike | None,
    exact: bool,
) -> descent.Motion:
    points = motion.points
    real = partial(jnp.asarray, dtype=points.dtype)
    early = real(step) < n_early
    exaggeration = jnp.where(early, real(early_exaggeration), 1)
    total, slopes, _ = _potential(points, present, exact)
    attraction = graphs.by_row(graph, points, student.attraction)
    forces = 2 * (exaggeration * attraction - slopes * reciprocal(total)) * present[:, None]
    rate = _rate(learning_rate, _size(present, points), exaggeration) * jnp.where(
        early, 1, real(_LATE)
    )
    motion = descent.with_gains(motion, forces, rate, real(_MOMENTUM)[1 - early])
    return motion._replace(points=starts.centred(motion.points, present))


def _finish(
    points: Array,
    found: Neighbours,
    graph: Graph,
    perplexity: Array,
    early_exaggeration: ArrayLike,
    learning_rate: ArrayLike | None,
    n_iter: ArrayLike,
    exact: bool,
) -> TSNEModel:
    def divergence(here: Array, there: Array, weights: Array) -> Array:
        return jnp.sum(xlogy(weights, weights) - weights * student.log_kernel(here, there), axis=1)

    present = found.space.present
    total, _, grid = _potential(points, present, exact)
    kl = jnp.sum(graphs.by_segment(graph, points, divergence)) + xlogy(
        jnp.sum(graph.degrees), total
    )
    rate = _rate(learning_rate, _size(present, points), 1.0)
    within_reach = (perplexity < found.indices.shape[1]) | (perplexity == 1)
    valid = (
        (perplexity >= 1)
        & within_reach
        & (jnp.asarray(early_exaggeration, rate.dtype) >= 1)
        & (rate >= 0)
    )
    fitted = TSNEModel(
        **maps.fields(points, found, valid),
        kl_divergence=kl,
        perplexity=perplexity,
        learning_rate=rate,
        n_iter=jnp.asarray(n_iter, jnp.int32),
        field=grid,
    )
    return spoil(fitted, fitted.status)


@partial(jax.jit, static_argnames=(*_STATIC, "stages"))
def fit_neighbours(
    found: Neighbours,
    *,
    n_components: int = 2,
    perplexity: ArrayLike = 30.0,
    early_exaggeration: ArrayLike = 12.0,
    learning_rate: ArrayLike | None = None,
    max_iter: int = N_STEPS,
    init: str = "pca",
    start: Array | None = None,
    method: str = "auto",
    key: Array | None = None,
    stages: Stages = TRACED,
) -> TSNEModel:
    """Map rows whose neighbours are known.

    Parameters
    ----------
    found : `neighbours.Neighbours`
        About three times as many for each row as the perplexity. No more than it is fatal.
    n_components : {1, 2, 3}
    perplexity : float
        The effective number of neighbours of each row.
    early_exaggeration : float
        The factor on P during the first fifth of the steps.
    learning_rate : float, optional
        By default ``n / 4`` over the exaggeration in force.
    max_iter : int
        The number of steps.
    init : {"pca", "spectral", "random"}
    start : (n, n_components), optional
        The first positions, in place of ``init``.
    method : {"auto", "exact", "fft"}
        Whether the repulsion is summed over all pairs or interpolated from a grid.
    key : JAX key, optional
        Draws a random start, or the slight jitter of another. None is a fixed draw.
    stages
        As in `neighbours.fit`.
    """
    if n_components not in _MOST_EXACT_ROWS:
        raise ValueError(f"t-SNE's n_components must be 1, 2 or 3, got {n_components}.")
    if method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}, got {method!r}.")
    few = len(found.indices) <= _MOST_EXACT_ROWS[n_components]
    settings = {
        "early_exaggeration": early_exaggeration,
        "learning_rate": learning_rate,
        "exact": few if method == "auto" else method == "exact",
    }
    conditional, reached = stages.call(_conditional, found, perplexity=perplexity)
    returned = graphs.returned(stages, found.indices, conditional)
    graph = stages.call(_joint, found.indices, conditional, returned)
    motion = starts.choose(
        stages, init, start, found.space, graph, key, n_components, _START_SPREAD
    )
    data = (graph, found.space.present)
    n_early = _EARLY_SHARE * max_iter
    motion = stages.repeat("t-SNE", _step, max_iter, motion, *data, n_early=n_early, **settings)
    n_iter = float(max_iter)
    return stages.call(_finish, motion.points, found, graph, reached, n_iter=n_iter, **settings)


@partial(jax.jit, static_argnames=(*_STATIC, "n_neighbors", "metric", "stages"))
def fit(
    x: ArrayLike,
    *,
    n_neighbors: int = 90,
    metric: str = "euclidean",
    mask: ArrayLike | None = None,
    stages: Stages = TRACED,
    **settings: Any,
) -> TSNEModel:
    """Map the rows of ``x`` (n, d): `neighbours.fit`, then `fit_neighbours` with ``settings``.

    ``n_neighbors`` fixes shapes, so it does not follow the perplexity; give three times that.
    """
    found = stages.fit(neighbours.fit, x, n_neighbors=n_neighbors, metric=metric, mask=mask)
    return stages.fit(fit_neighbours, found, **settings)


@jax.jit
def transform(model: TSNEModel, x: ArrayLike) -> Array:
    """The place (m, n_components) of each row of ``x`` (m, d) in the frozen map.

    Each minimises its own divergence, at a perplexity of 5. A training row gets its own place.
    """
    known, present = maps.known_points(model), model.space.present

    def weigh(distances: Array) -> Array:
        return affinities.gaussian(distances, jnp.minimum(model.perplexity, _PLACING_PERPLEXITY))

    def forces(_: Array, points: Array, anchors: Array, weights: Array) -> Array:
        grid = model.field
        total, slopes = (
            field.at(grid, points) if grid else student.potential(points, known, present)
        )
        return student.attraction(points, anchors, weights) - slopes / total[:, None]

    return maps.place(model, x, _PLACING_NEIGHBOURS, weigh, forces, _PLACING_RATE)
