"""Recursive feature elimination: drop the columns with the smallest coefficients, and refit.

The model is LDA or least squares on standardised columns, so units do not matter. Reference:
Guyon, Weston, Barnhill and Vapnik, Machine Learning 46 (2002).
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import eigen
from jdimred._numerics.arithmetic import eps, inner, matmul, with_diagonal
from jdimred._numerics.linalg import solve_semidefinite
from jdimred._numerics.models import is_fatal
from jdimred._numerics.moments import Tile
from jdimred._numerics.stages import cond_if_any, jit, while_loop
from jdimred._numerics.table import ArrayTable
from jdimred.core._solvers import within_class
from jdimred.core.selection import _linear, _support, _updates
from jdimred.core.selection._linear import BY_FOLD, Linear
from jdimred.core.selection._support import SearchModel, check_count, transform as transform
from jdimred.core.selection._updates import Shrinking

_RUN = 64


class _Elimination(NamedTuple):
    """``merits`` are from the start of the step under way. ``order`` and ``totals`` are so far."""

    problem: Linear
    subset: Shrinking
    merits: Array
    order: Array
    totals: Array


def sizes_visited(n_features: int, count: int, step: int) -> np.ndarray:
    return np.append(np.arange(n_features, count, -step), count)


def _without_dependence(problem: Linear) -> Linear:
    """The problem whose targets have nothing along columns' dependence up to rounding.

    Such a direction would get huge coefficients, and those would decide which column goes.
    """
    chosen, counts = problem.candidates, problem.summary.counts
    within = with_diagonal(jnp.where(chosen & chosen[:, None], problem.within(), 0), 1)
    targets = problem.targets * chosen

    def cleaned() -> Array:
        values, vectors = eigen.all_eigenpairs(within)
        along = inner(targets, vectors)
        squares = matmul(counts, along**2) / max(len(counts) - 1, 1)
        rounding = len(values) * eps(values.dtype) * values[0]
        real = within_class.is_real_direction(values, squares, rounding)
        return problem.targets - matmul(along * ~real, vectors)

    leans = within_class.leans_on_dependence(solve_semidefinite(within, targets, purify=True))
    return problem._replace(targets=cond_if_any(leans, cleaned, problem.targets))


@jit
def _start(problem: Linear, size: ArrayLike) -> tuple[_Elimination, Array]:
    """The model of the first ``size`` columns, and its coefficients as a stack of one."""
    problem, room = _without_dependence(problem), len(problem.scale) + _RUN + 1
    chosen, zeros = jnp.arange(len(problem.scale)) < size, jnp.zeros(room, problem.scale.dtype)
    subset = _updates.inverted(problem.within(), problem.targets, chosen)
    order = jnp.full(room, -1, jnp.int32)
    return _Elimination(problem, subset, 0 * problem.scale, order, zeros), subset.coef[None]


@jit
def _advance(state: _Elimination, size: Any, count: Any, step: Any) -> tuple[Any, Array, Array]:
    """Take out a run of columns. Returns each new coefficient, and the place of their totals."""
    problem, done = state.problem, jnp.sum(state.order >= 0, dtype=jnp.int32)

    def pick(merits: Array, chosen: Array, coef: Array, _: Array) -> tuple[Array, Array]:
        fresh = (size - jnp.sum(chosen)) % step == 0
        merits = jnp.where(fresh, jnp.sum((coef * problem.std) ** 2, axis=0), merits)
        column = lax.argmin(jnp.where(chosen, jnp.nan_to_num(merits), jnp.inf), 0, jnp.int32)
        return merits, jnp.where(jnp.sum(chosen) > count, column, -1)

    most = min(_RUN, len(state.merits))
    system = (problem.within(), problem.targets, state.subset)
    subset, merits, columns, coefs = _updates.removed(*system, pick, state.merits, most)
    order = lax.dynamic_update_slice_in_dim(state.order, columns, done, 0)
    return state._replace(subset=subset, merits=merits, order=order), coefs, done + 1


def _term(problem: Linear, coefs: Array, tile: Tile) -> Array:
    z = problem.standardised(tile)
    fitted = inner(coefs.reshape(-1, z.shape[1]), z).reshape(*coefs.shape[:2], -1)

    def of_model(coef: Array, fitted: Array) -> Array:
        return _linear.total(problem, z, tile, fitted.T, inner(problem.targets, coef))

    return jax.vmap(of_model)(coefs, fitted)


@jit
def _recorded(state: _Elimination, totals: Array, place: ArrayLike) -> _Elimination:
    return state._replace(totals=lax.dynamic_update_slice_in_dim(state.totals, totals, place, 0))


@jit
def _is_unfinished(state: _Elimination, count: ArrayLike) -> Array:
    return (jnp.sum(state.subset.chosen) > count) & ~is_fatal(state.problem.status)


def eliminate(problem: Linear, test: Any, size: Any, count: Any, step: Any) -> tuple[Array, Array]:
    """The order in which the first ``size`` columns go, down to ``count``, and then -1s.

    With ``test`` rows, the second result is their `_linear.total` after each removal, from none on.
    """

    def scored(state: _Elimination, coefs: Array, place: Any) -> _Elimination:
        if test is None:
            return state
        totals = test.sum(Partial(_term, state.problem, coefs), coefs.shape[0] * coefs.shape[1])
        return _recorded(state, totals, place)

    goes_on, state = (
        partial(_is_unfinished, count=count),
        scored(*_start(problem, size), np.int32(0)),
    )
    state = while_loop(goes_on, lambda state: scored(*_advance(state, size, count, step)), state)
    return state.order, state.totals


@jit
def fit(
    x: ArrayLike,
    y: ArrayLike,
    folds: ArrayLike | None = None,
    *,
    n_features_to_select: int,
    n_classes: int | None = None,
    step: int = 1,
    n_folds: int = 0,
    best: bool = False,
    log_loss: bool = False,
    weights: ArrayLike | None = None,
    priors: ArrayLike | None = None,
    shrinkage: ArrayLike = 0.0,
    dtype: DTypeLike | None = None,
) -> SearchModel:
    """Take ``step`` columns at a time out of ``x`` (n, d), down to ``n_features_to_select``.

    Parameters
    ----------
    folds : (n,) integers in ``0 .. n_folds - 1``, optional
        Each fold repeats the elimination on its training rows, and scores it on the rows that it
        holds out. Without folds the accuracy or R² is that on the training rows.
    best : bool
        Keep the number of columns that scores best over the folds.
    log_loss : bool
        Score classes by the mean log probability of the true one, in place of the accuracy.
    priors, shrinkage
        As in `jdimred.core.lda.fit`, but the shrinkage is never estimated.
    """
    if step < 1 or (folds is None) != (n_folds == 0) or (best and folds is None):
        raise ValueError("step must be positive, and folds come with n_folds. best needs them.")
    table = _linear.table(x, y, weights, dtype, n_classes)
    size = table.n_features - (not n_classes)
    count = check_count("n_features_to_select", n_features_to_select, size)
    sizes = sizes_visited(size, count, step)
    # A fold that holds nothing out comes last, and gives the order.
    folds = 0 * table.labels - 1 if folds is None else folds
    train, test = _linear.split(table, folds, n_folds + 1)
    test = ArrayTable(table.x, test.weights.at[-1].set(table.weights), table.labels)

    def of_fold(train: ArrayTable, test: ArrayTable) -> tuple[Any, ...]:
        problem = _linear.pose_rows(train, n_classes, log_loss, priors=priors, shrinkage=shrinkage)
        order, totals = eliminate(problem, test, size, count, step)
        return problem, order, _linear.scores(problem, totals, test)

    problems, orders, scores = jax.vmap(of_fold, (BY_FOLD, BY_FOLD))(train, test)
    by_fold = scores[: n_folds or 1, size - sizes].T
    record = _support.padded(by_fold, sizes, orders[-1, : size - count], size)
    status, width = _linear.status_of(problems, test), size if best else count
    return _support.settle(record, status, forward=False, tol=None, best=best, width=width)
