"""How well a map keeps each row's neighbours. All pairs are compared, a block at a time.

Both measures read the rank, among all rows, of each of a point's neighbours in the map.
Rows at the same distance share the better rank.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jdimred._numerics.arithmetic import mirrored
from jdimred._numerics.neighbours import nearest
from jdimred._numerics.stages import jit, map_stage, staged
from jdimred._numerics.table import as_rows
from jdimred._numerics.tuning import current
from jdimred.core._embedding import space as spaces


@jit
def _prepared(x: Array, z: Array, metric: str, n_scored: int) -> tuple[Array, Array, Array]:
    x = as_rows(x, len(x) if metric == "precomputed" else None)
    rows = mirrored(spaces.as_real(x)) if metric == "precomputed" else spaces.scaled(x, metric)[0]
    scored = nearest.chosen(nearest.everyone(len(x)), n_scored if n_scored < len(x) else None)
    return rows, spaces.scaled(as_rows(z), "euclidean")[0], scored


def _block_ranks(
    index: Array, rows: Array, points: Array, scored: Array, count: int, size: int, given: bool
) -> Array:
    own, everyone = nearest.block_of(scored, index, size), nearest.everyone(len(rows))
    centre = nearest.middle(points, everyone)
    mapped = nearest.exact(points[own], own, points, everyone, centre, count).indices
    others = own[:, None] != jnp.arange(len(rows))

    def judge(distances_to: Callable[[Array], Array]) -> tuple[Array, Array]:
        distances = distances_to(rows)
        reached = jnp.take_along_axis(distances, mapped, axis=1)
        distances = jnp.where(others, distances, jnp.inf)

        def rank(limits: Array) -> Array:
            return 1 + jnp.sum(distances < limits[:, None], axis=1, dtype=jnp.int32)

        return jax.lax.map(rank, reached.T).T, jnp.max(reached, axis=1)

    if given:
        return judge(lambda matrix: matrix[own])[0]
    return nearest.compare(judge, rows[own], nearest.middle(rows, everyone))


def _ranks(x: Any, z: Any, n_neighbors: int, metric: str, max_rows: int | None) -> Array:
    spaces.check_metric(metric)
    n_rows, n_points = jnp.shape(x)[0], jnp.shape(z)[0]
    if n_rows != n_points:
        raise ValueError(f"The data has {n_rows} rows, but the map has {n_points}.")
    if not 1 <= n_neighbors < n_rows / 2:
        limit = f"half of the {n_rows} rows"
        raise ValueError(f"n_neighbors must be positive and below {limit}, got {n_neighbors}.")
    n_scored = min(n_rows, max_rows or n_rows)
    data = _prepared(x, z, metric=metric, n_scored=n_scored)
    queries = current().neighbour_queries
    size = min(max(queries * 32_768 // n_rows, 16), queries, n_scored)
    settings = {"count": n_neighbors, "size": size, "given": metric == "precomputed"}
    blocks = map_stage("Ranks", _block_ranks, -(-n_scored // size), *data, **settings)
    return nearest.joined(blocks, n_scored)


@staged
def _mean_within(ranks: Array, x: Array, z: Array, scale: float | None) -> Array:
    """The share of ranks up to k, or 1 less ``scale`` times their mean excess over it."""
    excess = jnp.maximum(ranks - ranks.shape[1], 0).astype(spaces.as_real(z).dtype)
    score = 1 - jnp.mean(jnp.minimum(excess, 1) if scale is None else excess * scale)
    return jnp.where(jnp.all(jnp.isfinite(x)) & jnp.all(jnp.isfinite(z)), score, jnp.nan)


@jit
def neighbor_recall(
    x: ArrayLike,
    z: ArrayLike,
    *,
    n_neighbors: int = 10,
    metric: str = "euclidean",
    max_rows: int | None = None,
) -> Array:
    """The share of each point's nearest in the map ``z`` (n, c) that are its nearest in ``x``.

    With ``max_rows``, only an even sample of rows is scored, still against all the others.
    NaN if any cell is not finite.
    """
    ranks = _ranks(x, z, n_neighbors, metric, max_rows)
    return _mean_within(ranks, x, z, scale=None)


@staged
def trustworthiness(
    x: ArrayLike,
    z: ArrayLike,
    *,
    n_neighbors: int = 5,
    metric: str = "euclidean",
    max_rows: int | None = None,
) -> Array:
    """``1 - 2 mean(max(rank - k, 0)) / (2n - 3k - 1)`` over each point's k nearest in the map.

    The arguments are those of `neighbor_recall`. Reference: Venna and Kaski (2001).
    """
    ranks = _ranks(x, z, n_neighbors, metric, max_rows)
    scale = 2 / (2 * jnp.shape(x)[0] - 3 * n_neighbors - 1)
    return _mean_within(ranks, x, z, scale=scale)
