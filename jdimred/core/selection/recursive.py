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
from jdimred._numerics.control import rarely
from jdimred._numerics.linear.cholesky import solve_semidefinite
from jdimred._numerics.products import inner, matmul, with_diagonal
from jdimred._numerics.scales import eps
from jdimred._numerics.status import is_fatal
from jdimred._numerics.tables.rows import ArrayRows, Rows, Tile
from jdimred.core._solvers import within_class
from jdimred.core.selection import _linear, _path, _updates
from jdimred.core.selection._linear import BY_FOLD, Linear
from jdimred.core.selection._path import SearchModel
from jdimred.core.selection._support import check_count
from jdimred.core.selection._support import transform as transform
from jdimred.core.selection._updates import Shrinking

_RUN = 64


class Elimination(NamedTuple):
    """``merits`` are from the start of the step that is under way. ``size`` is the first size."""

    subset: Shrinking
    merits: Array
    size: Array


def sizes_visited(n_features: int, count: int, step: int) -> np.ndarray:
    return np.append(np.arange(n_features, count, -step), count)


@jax.jit
def without_dependence(problem: Linear) -> Linear:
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
    return problem._replace(targets=rarely(leans, cleaned, problem.targets))


@jax.jit
def start(problem: Linear, size: ArrayLike) -> Elimination:
    """The model of the first ``size`` columns."""
    subset = _updates.inverted(
        problem.within(), problem.targets, jnp.arange(len(problem.scale)) < size
    )
    return Elimination(subset, jnp.zeros_like(problem.spread), jnp.asarray(size, jnp.int32))


@jax.jit
def advance(
    problem: Linear, state: Elimination, count: ArrayLike, step: ArrayLike
) -> tuple[Elimination, Array, Array]:
    """Take out a run of columns, down to ``count``. Returns them, then -1s, and each new coef."""

    def pick(merits: Array, chosen: Array, coef: Array, _: Array) -> tuple[Array, Array]:
        fresh = (state.size - jnp.sum(chosen)) % step == 0
        merits = jnp.where(fresh, jnp.sum((coef * problem.spread) ** 2, axis=0), merits)
        column = lax.argmin(jnp.where(chosen, jnp.nan_to_num(merits), jnp.inf), 0, jnp.int32)
        return merits, jnp.where(jnp.sum(chosen) > count, column, -1)

    most = min(_RUN, len(state.merits))
    subset, merits, order, coefs = _updates.removed(
        problem.within(), problem.targets, state.subset, pick, state.merits, most
    )
    return Elimination(subset, merits, state.size), order, coefs


def _term(problem: Linear, coefs: Array, tile: Tile) -> Array:
    z = problem.standardised(tile)
    fitted = inner(coefs.reshape(-1, z.shape[1]), z).reshape(*coefs.shape[:2], -1)

    def of_model(coef: Array, fitted: Array) -> Array:
        return _linear.total(problem, z, tile, fitted.T, inner(problem.targets, coef))

    return jax.vmap(of_model)(coefs, fitted)


def totals(problem: Linear, coefs: Array, test: Rows) -> Array:
    """`_linear.total` over the rows, for each of a stack of coefficients."""
    return test.sum(Partial(_term, problem, coefs), width=coefs.shape[0] * coefs.shape[1])


def _eliminate(problem: Linear, test: ArrayRows, count: int, step: int) -> tuple[Array, Array]:
    """The order of removal, and the score after each removal, from none on."""
    size = len(problem.scale) - problem.is_numeric
    problem = without_dependence(problem)
    state = start(problem, size)
    sums = jnp.zeros(size + _RUN + 1, test.dtype)
    sums = sums.at[:1].set(totals(problem, state.subset.coef[None], test))

    def run(carry: tuple[Elimination, Array, Array]) -> tuple[Elimination, Array, Array]:
        state, order, sums = carry
        done = jnp.sum(order >= 0)
        state, columns, coefs = advance(problem, state, count, step)
        sums = lax.dynamic_update_slice_in_dim(sums, totals(problem, coefs, test), done + 1, 0)
        return state, lax.dynamic_update_slice_in_dim(order, columns, done, 0), sums

    def unfinished(carry: tuple[Elimination, Array, Array]) -> Array:
        return (jnp.sum(carry[0].subset.chosen) > count) & ~is_fatal(problem.status)

    order = jnp.full(size + _RUN, -1, jnp.int32)
    order, sums = lax.while_loop(unfinished, run, (state, order, sums))[1:]
    return order, _linear.scores(problem, sums, test)


@partial(
    jax.jit,
    static_argnames=(
        "n_features_to_select",
        "n_classes",
        "step",
        "n_folds",
        "best",
        "log_loss",
        "dtype",
    ),
)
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
    rows = _linear.table(x, y, weights, dtype, n_classes)
    size = rows.n_features - (not n_classes)
    count = check_count("n_features_to_select", n_features_to_select, size)
    sizes = sizes_visited(size, count, step)
    # A fold that holds nothing out comes last, and gives the order.
    train, test = _linear.split(rows, 0 * rows.labels - 1 if folds is None else folds, n_folds + 1)
    test = ArrayRows(rows.x, test.weights.at[-1].set(rows.weights), rows.labels)

    def of_fold(train: ArrayRows, test: ArrayRows) -> tuple[Any, ...]:
        problem = _linear.pose_rows(
            train, n_classes, log_loss=log_loss, priors=priors, shrinkage=shrinkage
        )
        return problem, *_eliminate(problem, test, count, step)

    problems, orders, scores = jax.vmap(of_fold, (BY_FOLD, BY_FOLD))(train, test)
    by_fold = scores[: n_folds or 1, size - sizes].T
    record = _path.record(by_fold, jnp.asarray(sizes), orders[-1, : size - count], size)
    status, width = _linear.status_of(problems, test), size if best else count
    return _path.settle(*record, status, forward=False, tol=None, best=best, width=width)
