"""t-distributed stochastic neighbour embedding.

The map minimises ``KL(P || Q) = sum_ij p_ij log(p_ij / q_ij)``. ``P`` holds symmetric Gaussian
affinities between neighbours, and ``q_ij`` is proportional to a Student kernel of the distance
in the map. Reference: van der Maaten and Hinton, "Visualizing data using t-SNE" (2008).
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import xlogy
from jax.typing import ArrayLike

from jdimred._numerics.arithmetic import reciprocal
from jdimred._numerics.models import model, nan_if_fatal
from jdimred._numerics.stages import Descent, driver, jit, staged
from jdimred.core import neighbours
from jdimred.core._embedding import field, forces, graph as graphs, maps, start as starts
from jdimred.core._embedding.forces import Motion, student_log_kernel, student_potential
from jdimred.core._embedding.graph import Graph
from jdimred.core.neighbours import Neighbours

METHODS = ("auto", "exact", "fft")
N_STEPS = 350

# By number of components, the rows up to which summing over all pairs is the quicker way.
_MAX_EXACT_ROWS = {1: 1024, 2: 3072, 3: 24_576}
_START_EXTENT = 1e-2
# The first quarter of the steps are the early ones. Rates are for each row, and both pairs were
# chosen for the least divergence in few steps.
_EARLY_PART = 4
_RATES = (0.25, 0.5)
_MOMENTA = (0.8, 0.9)
_PLACING_NEIGHBOURS = 30
_PLACING_PERPLEXITY = 10.0
_PLACING_RATE = 0.5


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
    duplicate_of, space
        As in `neighbours.Neighbours`.
    field
        The map's potential on a grid, or None if forces are summed over pairs.
    """

    kl_divergence: Array
    perplexity: Array
    learning_rate: Array
    n_iter: Array
    field: field.Field | None


class _Terms(NamedTuple):
    """What the descent reads. The last three are for the early steps, and then for the others."""

    graph: Graph
    present: Array
    n_steps: Array
    exaggerations: Array
    rates: Array
    momenta: Array


@jit
def _conditional(found: Neighbours, perplexity: ArrayLike) -> tuple[Neighbours, Array, Array]:
    """The related neighbours, ``p_j|i`` over them, and the perplexity that it has."""
    found = neighbours.related(found)
    others = jnp.sum(found.space.present, dtype=found.distances.dtype) - 1
    perplexity = jnp.asarray(perplexity, others.dtype)
    # With a perplexity of all the other rows every affinity is the same, and no map is better.
    perplexity = jnp.where(perplexity < others, perplexity, jnp.maximum(others / 3, 1))
    return found, graphs.gaussian(found.distances, perplexity), perplexity


@jit
def _terms(
    links: tuple[Array, ...], present: Array, n_steps: Any, exaggeration: Any, learning_rate: Any
) -> _Terms:
    indices, conditional, returned = links
    real = partial(jnp.asarray, dtype=conditional.dtype)
    joint = (conditional + jnp.maximum(returned, 0)) * reciprocal(2 * jnp.sum(conditional))
    exaggerations = jnp.stack([real(exaggeration), real(1)])
    # The attraction allows longer steps the more rows share it (Belkina et al., 2019).
    rates = real(jnp.sum(present)) * real(_RATES) / exaggerations
    rates = rates if learning_rate is None else jnp.full(2, real(learning_rate))
    graph = graphs.join(indices, joint, returned >= 0)
    return _Terms(graph, present, jnp.int32(n_steps), exaggerations, rates, real(_MOMENTA))


def _potential(points: Array, present: Array, exact: bool) -> tuple[Array, Array, Any]:
    """The normalisation of Q, the slope (n, c) of each point's share of it, and the field."""
    grid = None if exact else field.of(points, present)
    values, slopes = field.at(grid, points) if grid else student_potential(points, points, present)
    # Each point counts itself.
    return jnp.sum(jnp.where(present, values - 1, 0)), slopes, grid


def _attraction(_: Array, motion: Motion, terms: _Terms) -> Array:
    return graphs.by_row(terms.graph, motion.points, forces.student_attraction)


def _repulsion(_: Array, motion: Motion, terms: _Terms, exact: bool) -> Array:
    total, slopes, _grid = _potential(motion.points, terms.present, exact)
    return slopes * -reciprocal(total) * terms.present[:, None]


def _move(step: Array, motion: Motion, terms: _Terms, pull: Array, push: Array) -> Motion:
    phase = (step >= terms.n_steps // _EARLY_PART).astype(jnp.int32)
    total = 2 * (terms.exaggerations[phase] * pull + push)
    return forces.with_gains(motion, total, terms.rates[phase], terms.momenta[phase])


_DESCENTS = [Descent((_attraction, partial(_repulsion, exact=e)), _move) for e in (False, True)]


@jit
def _finish(
    points: Array, found: Neighbours, terms: _Terms, reached: Any, exact: bool
) -> TSNEModel:
    def divergence(here: Array, there: Array, weights: Array) -> Array:
        return jnp.sum(xlogy(weights, weights) - weights * student_log_kernel(here, there), axis=1)

    points = starts.centred(points, terms.present)
    total, _, grid = _potential(points, terms.present, exact)
    kl = jnp.sum(graphs.by_segment(terms.graph, points, divergence))
    within_reach = (reached < found.indices.shape[1]) | (reached == 1)
    valid = (reached >= 1) & within_reach & (terms.exaggerations[0] >= 1) & (terms.rates[1] >= 0)
    fitted = TSNEModel(
        **maps.fields(points, found, valid),
        kl_divergence=kl + xlogy(jnp.sum(terms.graph.degrees), total),
        perplexity=reached,
        learning_rate=terms.rates[1],
        n_iter=terms.n_steps,
        field=grid,
    )
    return nan_if_fatal(fitted)


@staged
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
        The factor on P during the first quarter of the steps.
    learning_rate : float, optional
        By default ``n / (4 early_exaggeration)`` at first, and then ``n / 2``.
    max_iter : int
        The number of steps.
    init : {"pca", "spectral", "random"}
    start : (n, n_components), optional
        The first positions, in place of ``init``.
    method : {"auto", "exact", "fft"}
        Whether the repulsion is summed over all pairs or interpolated from a grid.
    key : JAX key, optional
        Draws a random start, or the slight jitter of another. None is a fixed draw.
    """
    if n_components not in _MAX_EXACT_ROWS:
        raise ValueError(f"t-SNE's n_components must be 1, 2 or 3, got {n_components}.")
    if method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}, got {method!r}.")
    few = len(found.indices) <= _MAX_EXACT_ROWS[n_components]
    exact = few if method == "auto" else method == "exact"
    found, conditional, reached = _conditional(found, perplexity=perplexity)
    links = (found.indices, conditional, graphs.returned(found.indices, conditional))
    schedule = (np.int32(max_iter), early_exaggeration, learning_rate)
    terms = _terms(links, found.space.present, *schedule)
    motion = starts.choose(init, start, found.space, terms.graph, key, n_components, _START_EXTENT)
    motion = driver.get().descend("t-SNE", _DESCENTS[exact], max_iter, motion, terms)
    return _finish(motion.points, found, terms, reached, exact=exact)


@partial(staged, forwards_to=fit_neighbours)
def fit(
    x: ArrayLike,
    *,
    n_neighbors: int = 90,
    metric: str = "euclidean",
    mask: ArrayLike | None = None,
    **settings: Any,
) -> TSNEModel:
    """Map the rows of ``x`` (n, d): `neighbours.fit`, then `fit_neighbours` with ``settings``.

    ``n_neighbors`` fixes shapes, so it does not follow the perplexity; give three times that.
    """
    found = neighbours.fit(x, n_neighbors=n_neighbors, metric=metric, mask=mask)
    return fit_neighbours(found, **settings)


@jit
def transform(model: TSNEModel, x: ArrayLike) -> Array:
    """The place (m, n_components) of each row of ``x`` (m, d) in the frozen map.

    Each minimises its own divergence, at a perplexity of 10. A training row gets its own place.
    """
    known, present = maps.known_points(model), model.space.present

    def weigh(distances: Array) -> Array:
        return graphs.gaussian(distances, jnp.minimum(model.perplexity, _PLACING_PERPLEXITY))

    def pushes(_: Array, points: Array, anchors: Array, weights: Array) -> Array:
        grid = model.field
        total, slopes = (
            field.at(grid, points) if grid else student_potential(points, known, present)
        )
        return forces.student_attraction(points, anchors, weights) - slopes / total[:, None]

    return maps.place(model, x, _PLACING_NEIGHBOURS, weigh, pushes, _PLACING_RATE)
