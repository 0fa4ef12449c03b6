"""What a fitted map holds, and how new rows are placed in it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jdimred._numerics.models import Status, flag, location, model, static, unless_fatal
from jdimred._numerics.neighbours import nearest
from jdimred._numerics.table import as_rows
from jdimred._numerics.tuning import current
from jdimred.core._embedding import forces
from jdimred.core._embedding.forces import squared_distances
from jdimred.core._embedding.space import Space
from jdimred.core.neighbours import Neighbours

_PLACING_STEPS = 60
_MARGIN = 0.1


@model
class Map:
    """The fields that the models of t-SNE and UMAP share.

    ``origin`` (d,) is 0, unless the rows were moved before the fit to spare their digits.
    """

    embedding: Array
    origin: Array = location()
    duplicate_of: Array
    space: Space
    status: Array
    n_components: int = static()


def _reined_in(points: Array, found: Neighbours) -> Array:
    """Rows without links feel only repulsion. Bring them back to just outside the others."""
    listed = jnp.zeros(len(points) + 1, bool).at[found.indices].set(True)[:-1]
    linked = (listed | jnp.any(found.indices >= 0, axis=1))[:, None]
    low = jnp.min(jnp.where(linked, points, jnp.inf), axis=0)
    high = jnp.max(jnp.where(linked, points, -jnp.inf), axis=0)
    middle, reach = (low + high) / 2, (0.5 + _MARGIN) * jnp.max(high - low)
    excess = jnp.max(jnp.abs(points - middle), axis=1, keepdims=True) / reach
    adrift = ~linked & found.space.present[:, None] & (excess > 1) & (reach > 0)
    return jnp.where(adrift, middle + (points - middle) / excess, points)


def fields(points: Array, found: Neighbours, valid_settings: ArrayLike) -> dict[str, Any]:
    """The fields of `Map`. A repeated row takes the place of its first; a masked one is NaN."""
    status = unless_fatal(found.status, flag(~jnp.asarray(valid_settings), Status.BAD_SETTING))
    status = unless_fatal(status, flag(~jnp.isfinite(points), Status.BAD_SETTING))
    points = _reined_in(points, found)
    return {
        "embedding": jnp.where(
            found.duplicate_of[:, None] < 0, jnp.nan, points[found.duplicate_of]
        ),
        "origin": jnp.zeros(found.space.n_features, points.dtype),
        "duplicate_of": found.duplicate_of,
        "space": found.space,
        "status": status,
        "n_components": points.shape[1],
    }


def known_points(fitted: Map) -> Array:
    """The embedding, with the masked rows at the origin."""
    return jnp.where(fitted.duplicate_of[:, None] < 0, 0, fitted.embedding)


def place(
    fitted: Map,
    x: ArrayLike,
    n_neighbors: int,
    weigh: Callable[[Array], Array],
    pushes: Callable[[Array, Array, Array, Array], Array],
    rate: ArrayLike,
) -> Array:
    """The position (m, c) of each row of ``x``, which depends on no other row.

    ``weigh(distances)`` gives the weights of a row's neighbours, and
    ``pushes(step, points, anchors, weights)`` what moves it among their positions.
    """
    x, space, known = as_rows(x, fitted.space.n_features), fitted.space, known_points(fitted)
    low, high = jnp.min(known, axis=0), jnp.max(known, axis=0)

    def block(index: Array) -> Array:
        rows = nearest.block_of(x, index, current().neighbour_queries) - fitted.origin
        indices, distances = space.nearest_to(rows, min(n_neighbors, len(known)))
        anchors, weights = known[indices], weigh(distances)
        weights /= jnp.sum(weights, axis=1, keepdims=True)

        def step(at: Array, motion: forces.Motion) -> forces.Motion:
            pushed = pushes(at, motion.points, anchors, weights)
            motion = forces.with_adam(motion, pushed, at, _PLACING_STEPS, rate)
            return motion._replace(points=jnp.clip(motion.points, low, high))

        start = forces.at_rest(_medoid(anchors, weights))
        points = lax.fori_loop(jnp.int32(0), jnp.int32(_PLACING_STEPS), step, start).points
        closest = _chosen(anchors, jnp.argmin(distances, axis=1))
        points = jnp.where(jnp.min(distances, axis=1, keepdims=True) == 0, closest, points)
        # A row that is related to none is set apart, beyond a corner of the map.
        related = jnp.any(indices >= 0, axis=1, keepdims=True)
        points = jnp.where(related, points, high + _MARGIN * (high - low))
        usable = jnp.all(space.allows(rows), axis=1, keepdims=True)
        return jnp.where(usable, points, jnp.nan)

    blocks = jnp.arange(-(-len(x) // current().neighbour_queries), dtype=jnp.int32)
    return nearest.joined(lax.map(block, blocks), len(x))


def _chosen(anchors: Array, which: Array) -> Array:
    return jnp.take_along_axis(anchors, which[:, None, None], axis=1)[:, 0]


def _medoid(anchors: Array, weights: Array) -> Array:
    """The anchor amid most weight. Their mean could lie in the void between two clusters."""

    def cost(candidates: Array) -> Array:
        return jnp.sum(weights * jnp.log1p(squared_distances(candidates, anchors)), axis=1)

    costs = jnp.where(weights > 0, jax.vmap(cost, 1, 1)(anchors), jnp.inf)
    return _chosen(anchors, jnp.argmin(costs, axis=1))
