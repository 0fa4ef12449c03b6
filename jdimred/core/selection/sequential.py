"""Add, or take out, the column that leaves the best cross-validated score, one at a time.

The model is LDA, scored by accuracy, or least squares, scored by R². All candidates of a step
are scored at once, and the scores are those that refitting would give. Where columns tie at an
accuracy no better than naming the largest class, the log loss decides between them.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics.control import rarely
from jdimred._numerics.status import Status, flag, unless_fatal
from jdimred.core import moments
from jdimred.core.selection import _linear, _path, _updates
from jdimred.core.selection._linear import BY_FOLD, TIE
from jdimred.core.selection._path import SearchModel
from jdimred.core.selection._support import check_count
from jdimred.core.selection._support import transform as transform


@partial(
    jax.jit,
    static_argnames=(
        "n_folds",
        "n_features_to_select",
        "n_classes",
        "direction",
        "best",
        "log_loss",
        "dtype",
    ),
)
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
    rows, forward = _linear.table(x, y, weights, dtype, n_classes), direction == "forward"
    size = rows.n_features - (not n_classes)
    count = check_count("n_features_to_select", n_features_to_select, size)
    train, test = _linear.split(rows, folds, n_folds)
    pose = partial(
        _linear.pose_rows,
        n_classes=n_classes,
        log_loss=log_loss,
        priors=priors,
        shrinkage=shrinkage,
    )
    problems = jax.vmap(pose, (BY_FOLD,))(train)

    @partial(jax.vmap, in_axes=(0, 0, BY_FOLD))
    def scores(problem: _linear.Linear, state: Any, test: Any) -> tuple[Array, Array]:
        found = _updates.totals(problem, state, test)
        return jax.tree.map(lambda totals: _linear.scores(problem, totals, test), found)

    @jax.vmap
    def start(problem: _linear.Linear) -> Any:
        return _updates.empty(problem, count) if forward else _updates.full(problem)

    @partial(jax.vmap, in_axes=(0, 0, None, None))
    def move(problem: _linear.Linear, state: Any, place: Array, column: Array) -> tuple[Any, Array]:
        if not forward:
            return _updates.without(problem, state, column), jnp.bool(False)
        moved = _updates.with_column(problem, state, None, place, column)
        return moved, _updates.is_unresolved(problem, state)

    held_out = jax.vmap(lambda own: moments.census(own, rows.labels, n_classes or 1)[0])(
        test.weights
    )
    chance = jnp.mean(jnp.max(held_out, axis=1) / jnp.sum(held_out, axis=1))

    def likeliest(states: Any, means: Array) -> Array:
        logs = jnp.mean(scores(_linear.by_log_loss(problems), states, test)[1], axis=0)
        return lax.argmax(jnp.where(means >= jnp.max(means) - TIE, logs, -jnp.inf), 0, jnp.int32)

    def step(carry: tuple[Any, Array], place: Array) -> tuple[tuple[Any, Array], tuple[Array, ...]]:
        states, untouched = carry
        by_fold = scores(problems, states, test)[1][:, :size]
        means = jnp.where(untouched, jnp.mean(by_fold, 0), -jnp.inf)
        column = lax.argmax(means, 0, jnp.int32)
        if n_classes and not log_loss:
            column = rarely(
                means[column] <= chance + TIE, partial(likeliest, states, means), column
            )
        states, unresolved = move(problems, states, place, column)
        return (states, untouched.at[column].set(False)), (column, by_fold[:, column], unresolved)

    states, places = start(problems), jnp.arange(count if forward else size - count)
    order, by_fold, unresolved = lax.scan(step, (states, jnp.ones(size, bool)), places)[1]
    if not forward:
        by_fold = jnp.concatenate([scores(problems, states, test)[0][None], by_fold])
    status = _linear.status_of(problems, test)
    status = unless_fatal(status, flag(unresolved, Status.UNRESOLVED))
    sizes = places + 1 if forward else jnp.arange(size, count - 1, -1)
    width = size if not forward and (best or tol is not None) else count
    record = _path.record(by_fold, sizes, order, size)
    return _path.settle(*record, status, forward=forward, tol=tol, best=best, width=width)
