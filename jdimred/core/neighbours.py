"""The nearest neighbours of each row, from which t-SNE and UMAP start.

One search serves any number of maps: pass its result to their ``fit_neighbours``.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jdimred._numerics.arithmetic import mirrored
from jdimred._numerics.models import Status, flag, model, unless_fatal
from jdimred._numerics.neighbours import nearest, search
from jdimred._numerics.neighbours.nearest import Nearest, everyone
from jdimred._numerics.stages import jit, staged
from jdimred._numerics.table import as_rows
from jdimred.core._embedding import space as spaces
from jdimred.core._embedding.space import Space

# Beside the largest cell. Neighbours are ranked by float32 squares, which underflow below it.
_MIN_GAP = 1e-17


@model
class Neighbours:
    """Each row's nearest others, nearest first to within rounding.

    Attributes
    ----------
    indices, distances : (n, k)
        A neighbour that does not exist has the index -1 and an infinite distance.
    typical : (n,)
        Each row's distance from the average row, or infinity if it is not known.
    duplicate_of : (n,)
        The first row that is identical to each, or -1 for a masked row. Only such first rows
        have neighbours or are neighbours, unless the distances were given.
    space
        The rows, kept to find the neighbours of new ones.
    status : int
    """

    distances: Array
    indices: Array
    typical: Array
    duplicate_of: Array
    space: Space
    status: Array


def _mask(mask: ArrayLike | None, n_rows: int) -> Array:
    mask = everyone(n_rows) if mask is None else jnp.asarray(mask)
    if mask.shape != (n_rows,) or mask.dtype != bool:
        raise ValueError(f"mask must be {n_rows} booleans, got {mask.dtype} of shape {mask.shape}.")
    return mask


@jit
def _distinct(x: Array, mask: Array | None, metric: str) -> tuple[Space, Array, Array]:
    x = as_rows(x)
    mask = _mask(mask, len(x))
    finite = jnp.all(jnp.isfinite(x), axis=1)
    rows, unit = spaces.scaled(jnp.where((mask & finite)[:, None], x, 0), metric)
    first = nearest.duplicate_rows(rows, mask)
    space = Space(rows, unit, first == jnp.arange(len(x)), metric)
    return space, first, flag(mask & ~finite, Status.NON_FINITE)


@jit
def _finish(found: Nearest, space: Space, first: Array, status: Array) -> Neighbours:
    typical = space.distances(space.typical_lengths(space.rows, own=1))
    distances = space.distances(found.distances)
    underflow = 2 * jnp.sum(found.distances[:, 0] < _MIN_GAP) > jnp.sum(space.present)
    overflow = (distances == jnp.inf) & (found.indices >= 0)
    status = unless_fatal(status, flag(underflow | overflow, Status.OUT_OF_RANGE))
    return Neighbours(distances, found.indices, typical, first, space, status)


def related(found: Neighbours) -> Neighbours:
    """Without the links that only tie with many others, no nearer than the average row."""
    indices, distances = spaces.related(Nearest(found.indices, found.distances), found.typical)
    return replace(found, indices=indices, distances=distances)


def _typical_of_graph(distances: Array) -> Array:
    """The longest link, if most rows need none so long."""
    last = jnp.max(jnp.where(distances < jnp.inf, distances, 0), axis=1)
    exceptional = 2 * jnp.sum(last == jnp.max(last)) < jnp.sum(last > 0)
    return jnp.full_like(last, jnp.where(exceptional, jnp.max(last), jnp.inf))


def _of_links(indices: Array, distances: Array, mask: Array, status: Array) -> Neighbours:
    n_rows = len(indices)
    linked = (indices >= 0) & (indices != jnp.arange(n_rows)[:, None]) & mask[:, None]
    status |= flag(linked & jnp.isnan(distances), Status.NON_FINITE)
    status |= flag(linked & ((distances < 0) | (indices >= n_rows)), Status.OUT_OF_RANGE)
    linked &= (distances < jnp.inf) & (indices < n_rows) & mask.at[indices].get(mode="clip")
    links = (jnp.where(linked, distances, jnp.inf), jnp.where(linked, indices, -1))
    distances, indices = jax.lax.sort(links, num_keys=1)
    space = Space(distances[:, :0], jnp.ones((), distances.dtype), mask, "precomputed")
    first = nearest.duplicates_in_graph(indices, distances, mask)
    return Neighbours(distances, indices, _typical_of_graph(distances), first, space, status)


@jit
def _of_matrix(matrix: Array, mask: Array | None, count: int) -> Neighbours:
    matrix = spaces.as_real(as_rows(matrix, len(matrix)))
    mask = _mask(mask, len(matrix))
    pairs = mask & mask[:, None]
    matrix = spaces.without_rounding(jnp.where(pairs, mirrored(matrix, pairs), 0))
    status = flag(~jnp.isfinite(matrix), Status.NON_FINITE)
    others = pairs & ~jnp.eye(len(matrix), dtype=bool)
    like_itself = jnp.diagonal(matrix) > jnp.max(jnp.where(others, matrix, 0), axis=1) / 2
    similarities = 2 * jnp.sum(like_itself) > jnp.sum(mask)
    status = unless_fatal(status, flag((matrix < 0) | similarities, Status.OUT_OF_RANGE))
    matrix = jnp.where(others, matrix, jnp.inf)
    found = _of_links(*spaces.least(matrix, count), mask, status)
    return replace(found, typical=spaces.typical_of_given(matrix))


@jit
def from_graph(
    indices: ArrayLike, distances: ArrayLike, *, mask: ArrayLike | None = None
) -> Neighbours:
    """Neighbours that were found elsewhere.

    Parameters
    ----------
    indices, distances : (n, k)
        In any order, with no index twice in a row. A row's own index is passed over, and so is
        a negative one.
    mask : (n,) bool, optional
    """
    indices, distances = jnp.asarray(indices, jnp.int32), spaces.as_real(as_rows(distances))
    if indices.shape != distances.shape:
        raise ValueError(f"indices has shape {indices.shape}, but distances {distances.shape}.")
    return _of_links(indices, distances, _mask(mask, len(indices)), jnp.int32(0))


@staged
def fit(
    x: ArrayLike,
    *,
    n_neighbors: int,
    metric: str = "euclidean",
    mask: ArrayLike | None = None,
    exact: bool = False,
) -> Neighbours:
    """Find the nearest other rows of each row.

    Parameters
    ----------
    x : (n, d)
        Or the (n, n) distances, or one triangle of them, if ``metric`` is "precomputed".
    n_neighbors : int
        At most ``n - 1`` are returned.
    metric : {"euclidean", "cosine", "precomputed"}
    mask : (n,) bool, optional
        A row where it is false is absent, even if it holds NaN.
    exact : bool
        Compare all pairs. Otherwise more than 4096 rows are searched only as far as it takes
        to find 95% of the true neighbours, as measured on a sample.
    """
    spaces.check_metric(metric)
    if n_neighbors < 1:
        raise ValueError(f"n_neighbors must be a positive integer, got {n_neighbors}.")
    count = min(n_neighbors, max(jnp.shape(x)[0] - 1, 1))
    if metric == "precomputed":
        return _of_matrix(x, mask, count=count)
    space, first, status = _distinct(x, mask, metric=metric)
    found = search.search(space.rows, space.present, count, exact)
    return _finish(found, space, first, status)
