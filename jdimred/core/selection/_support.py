"""What selections share: a mask of the kept columns, and the record of a search for it."""

from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jdimred._numerics.arithmetic import eps
from jdimred._numerics.indexing import running_sum
from jdimred._numerics.models import is_fatal, model, nan_if_fatal, static
from jdimred._numerics.stages import jit
from jdimred._numerics.table import as_rows


class Selection(Protocol):
    """``width`` is the number of columns that `transform` returns, at least the number kept."""

    @property
    def support(self) -> Array: ...

    @property
    def status(self) -> Array: ...

    @property
    def width(self) -> int: ...


def ranks(merits: Array) -> Array:
    """1 for the greatest. Ties go to the lowest index, and NaN comes last."""
    order = jnp.argsort(-merits, stable=True)
    return jnp.zeros(len(order), jnp.int32).at[order].set(jnp.arange(1, len(order) + 1, dtype="i4"))


def check_count(name: str, count: int, n_features: int) -> int:
    if not 1 <= count <= n_features:
        raise ValueError(f"{name} must be from 1 to n_features={n_features}, got {count}.")
    return count


@jit
def transform(model: Selection, x: ArrayLike) -> Array:
    """The kept columns of ``x`` (n, d) in their order, then zeros up to ``model.width``."""
    x = as_rows(x, len(model.support))
    kept = jnp.nonzero(model.support, size=model.width, fill_value=x.shape[1])[0]
    columns = x.at[:, kept].get(mode="fill", fill_value=0)
    return jnp.where(is_fatal(model.status), jnp.nan, columns)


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


@jit
def settle(
    path: tuple[Any, ...], status: Any, forward: bool, tol: Any, best: bool, width: int
) -> SearchModel:
    """Keep the last subset, or the last before a step gains less than ``tol``.

    With ``best`` keep instead the smallest of those so far that no other beats.
    """
    by_fold, sizes, order = path
    size, reached = len(order), sizes > 0
    scores, stds = jnp.mean(by_fold, axis=1), jnp.std(by_fold, axis=1)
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
    moved = needs.at[jnp.where(order < 0, size, order)]
    needs = moved.set(steps + 1 if forward else size - steps, mode="drop")
    visited = jnp.zeros(size + 2, jnp.int32).at[sizes + 1].set((sizes >= count).astype(jnp.int32))
    ranking = 1 + running_sum(visited)[needs]
    support = (ranking == 1) & ~is_fatal(status)
    return nan_if_fatal(SearchModel(scores, stds, sizes, order, ranking, support, status, width))


def padded(by_fold: Array, sizes: Any, order: Array, n_features: int) -> tuple[Array, Array, Array]:
    """The ``path`` of `settle`, from the scores (steps, folds) of the steps taken."""
    spare = n_features - len(by_fold)
    by_fold = jnp.pad(by_fold, ((0, spare), (0, 0)), constant_values=jnp.nan)
    order = jnp.pad(order.astype(jnp.int32), (0, n_features - len(order)), constant_values=-1)
    return by_fold, jnp.pad(jnp.asarray(sizes, jnp.int32), (0, spare)), order
