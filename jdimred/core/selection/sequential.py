"""Add, or take out, the column that leaves the best cross-validated score, one at a time.

The model is LDA, scored by accuracy, or least squares, scored by R². All candidates of a step
are scored at once, and the scores are those that refitting would give. Where columns tie at an
accuracy no better than naming the largest class, the log loss decides between them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics.models import Status, flag, unless_fatal
from jdimred._numerics.moments import class_counts
from jdimred._numerics.stages import TRACED, Driver, jit
from jdimred.core.selection import _linear, _support, _updates
from jdimred.core.selection._linear import BY_FOLD, TIE
from jdimred.core.selection._support import SearchModel, check_count, transform as transform


class Subsets(NamedTuple):
    """A way to score subsets of the columns, whose ``state`` stands for the present one.

    ``scores(state, candidates, log_loss)`` is (folds, d): each fold's score after moving each of
    the candidates, and -inf for other columns. ``move(state, step, column)`` is the next state.
    ``chance`` is the accuracy up to which ties go by the log loss, or None if they never do.
    """

    scores: Callable[[Any, Any, bool], Any]
    move: Callable[[Any, Any, Any], Any]
    chance: Any


def search(
    loops: Driver, subsets: Subsets, state: Any, n_features: int, count: int, tol: Any, score: Any
) -> tuple[Any, Any]:
    """The last state, and the column and the scores (folds,) of each of up to ``count`` moves.

    A driver that can stop does so when a move gains less than ``tol`` on the ``score`` before it.
    """

    def step(carry: tuple[Any, Any, Any], index: Any) -> tuple[Any, Any, Any]:
        state, candidates, before = carry
        by_fold = subsets.scores(state, candidates, False)
        means = by_fold.mean(axis=0)
        best, column, tied = means.max(), means.argmax(), means >= means.max() - TIE
        if subsets.chance is not None:
            column = loops.cond_if_any(
                (best <= subsets.chance + TIE) & (tied.sum() > 1),
                lambda: subsets.scores(state, tied, True).mean(axis=0).argmax(),
                column,
            )
        state = subsets.move(state, index, column)
        carry = (state, candidates & (column != np.arange(n_features)), best)
        return carry, (column, by_fold[:, column]), tol is None or best - before >= tol

    carry, moves = loops.scan("Steps", step, (state, np.ones(n_features, bool), score), count)
    return carry[0], moves


@jit
def fit(
    x: ArrayLike,
    y: ArrayLike,
    folds: ArrayLike,
    *,
    n_folds: int,
    n_features_to_select: int,
    n_classes: int | None = None,
    direction: str = "forward",
    tol: ArrayLike | None = None,
    best: bool = False,
    log_loss: bool = False,
    weights: ArrayLike | None = None,
    priors: ArrayLike | None = None,
    shrinkage: ArrayLike = 0.0,
    dtype: DTypeLike | None = None,
) -> SearchModel:
    """Search until ``n_features_to_select`` columns of ``x`` (n, d) are chosen, or are left.

    Parameters
    ----------
    folds : (n,) integers in ``0 .. n_folds - 1``
        The fold that holds each row out.
    direction : "forward" or "backward"
    tol : float, optional
        Keep the last subset before a step gains less than this.
    best : bool
        Keep the subset on the way that scores best.
    log_loss : bool
        Score classes by the mean log probability of the true one, in place of the accuracy.
    priors, shrinkage
        As in `jdimred.core.lda.fit`, but the shrinkage is never estimated.
    """
    if direction not in ("forward", "backward"):
        raise ValueError(f'direction must be "forward" or "backward", got {direction!r}.')
    table, forward = _linear.table(x, y, weights, dtype, n_classes), direction == "forward"
    size = table.n_features - (not n_classes)
    count = check_count("n_features_to_select", n_features_to_select, size)
    train, test = _linear.split(table, folds, n_folds)
    pose = partial(_linear.pose_rows, n_classes=n_classes, log_loss=log_loss)
    problems = jax.vmap(partial(pose, priors=priors, shrinkage=shrinkage), (BY_FOLD,))(train)

    @partial(jax.vmap, in_axes=(0, 0, BY_FOLD))
    def scores(problem: _linear.Linear, state: Any, test: Any) -> tuple[Array, Array]:
        found = _updates.totals(problem, state, test)
        return jax.tree.map(lambda totals: _linear.scores(problem, totals, test), found)

    @jax.vmap
    def start(problem: _linear.Linear) -> Any:
        return _updates.empty(problem, count) if forward else _updates.full(problem)

    def of_candidates(state: tuple[Any, Array], candidates: Array, by_log_loss: bool) -> Array:
        posed = _linear.by_log_loss(problems) if by_log_loss else problems
        return jnp.where(candidates, scores(posed, state[0], test)[1][:, :size], -jnp.inf)

    def move(state: tuple[Any, Array], place: Array, column: Array) -> tuple[Any, Array]:
        if not forward:
            return jax.vmap(_updates.without, (0, 0, None))(problems, state[0], column), state[1]
        add = partial(_updates.with_column, train=None, place=place, column=column)
        unresolved = jnp.any(jax.vmap(_updates.is_unresolved)(problems, state[0]))
        return jax.vmap(add)(problems, state[0]), state[1] | unresolved

    held_out = jax.vmap(lambda w: class_counts(w, table.labels, n_classes or 1)[0])(test.weights)
    chance = jnp.mean(jnp.max(held_out, axis=1) / jnp.sum(held_out, axis=1))
    subsets = Subsets(of_candidates, move, chance if n_classes and not log_loss else None)
    states, places = start(problems), jnp.arange(count if forward else size - count)
    found = search(TRACED, subsets, (states, jnp.bool(False)), size, len(places), None, 0 * chance)
    (_, unresolved), (order, by_fold) = found
    if not forward:
        by_fold = jnp.concatenate([scores(problems, states, test)[0][None], by_fold])
    status = unless_fatal(_linear.status_of(problems, test), flag(unresolved, Status.UNRESOLVED))
    sizes = places + 1 if forward else jnp.arange(size, count - 1, -1)
    width = size if not forward and (best or tol is not None) else count
    record = _support.padded(by_fold, sizes, order, size)
    return _support.settle(record, status, forward=forward, tol=tol, best=best, width=width)
