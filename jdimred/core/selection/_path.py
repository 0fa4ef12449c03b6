"""The record of a search, and the subset that it settles on."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jdimred._numerics.scales import eps
from jdimred._numerics.status import is_fatal, spoil
from jdimred.core._model import model, static


@model
class SearchModel:
    """Every step that a search tried, of which it may have kept only the first few.

    Attributes
    ----------
    scores, score_stds : (d,)
        The mean and the standard deviation over the folds at each step, then NaN. A search that
        takes columns out starts with the score of all.
    sizes : (d,)
        The number of columns at each step, then 0.
    order : (d,)
        The columns as they were added or taken out, then -1.
    ranking : (d,)
        1 for a kept column, 2 for those that one step more would keep, and so on.
    support : (d,) bool
    status : int
    """

    scores: Array
    score_stds: Array
    sizes: Array
    order: Array
    ranking: Array
    support: Array
    status: Array
    width: int = static()


@partial(jax.jit, static_argnames=("forward", "best", "width"))
def settle(
    scores: Array,
    stds: Array,
    sizes: Array,
    order: Array,
    status: Array,
    *,
    forward: bool,
    tol: ArrayLike | None,
    best: bool,
    width: int,
) -> SearchModel:
    """Keep the last subset, or the last before a step gains less than ``tol``.

    With ``best`` keep instead the smallest of those so far that no other beats.
    """
    size, reached = len(order), sizes > 0
    if tol is not None:
        fell_short = jnp.diff(scores, prepend=-jnp.inf) < tol
        reached &= jnp.cumsum(fell_short) == 0
    if best:
        top = jnp.max(jnp.where(reached, scores, -jnp.inf))
        tied = reached & (scores >= top - 4 * eps(scores.dtype) * jnp.abs(top))
        count = jnp.min(jnp.where(tied, sizes, size))
    else:
        count = sizes[jnp.sum(reached) - 1]

    # The size of the smallest subset that holds each column.
    steps = jnp.arange(size)
    needs = jnp.full(size, size + 1 if forward else 0, steps.dtype)
    needs = needs.at[jnp.where(order < 0, size, order)].set(
        steps + 1 if forward else size - steps, mode="drop"
    )
    visited = jnp.zeros(size + 2, jnp.int32).at[sizes + 1].set((sizes >= count).astype(jnp.int32))
    ranking = 1 + jnp.cumsum(visited, dtype=jnp.int32)[needs]
    support = (ranking == 1) & ~is_fatal(status)
    return spoil(SearchModel(scores, stds, sizes, order, ranking, support, status, width), status)


def record(by_fold: Any, sizes: Any, order: Any, n_features: int) -> tuple[Any, ...]:
    """The first arguments of `settle`, from the scores (steps, folds), in JAX or in NumPy."""

    def padded(values: Any, filler: float) -> Any:
        pad = values.__array_namespace__().pad
        return pad(values, (0, n_features - len(values)), constant_values=filler)

    counts = (padded(sizes.astype("int32"), 0), padded(order.astype("int32"), -1))
    return padded(by_fold.mean(axis=1), jnp.nan), padded(by_fold.std(axis=1), jnp.nan), *counts
