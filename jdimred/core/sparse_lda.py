"""Sparse discriminant analysis: a group lasso chooses columns, and LDA is fitted to those.

The lasso minimises ``tr(V T V') / 2 - tr(V B') + penalty sum_j |V_j|`` for the total correlation T
and the standardised class means B (Gaynanova, Booth and Wells, JASA 111, 2016). A column enters all
axes or none.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics.arithmetic import reciprocal, safe_sqrt
from jdimred._numerics.indexing import noise
from jdimred._numerics.models import Status, flag, model, nan_if_fatal, unless_fatal
from jdimred._numerics.moments import Moments, centred_means, pool
from jdimred._numerics.stages import jit, staged
from jdimred._numerics.table import Residuals, Table, as_table
from jdimred.core import lda
from jdimred.core._solvers import within_class

# This share of the identity in T makes the solution unique, and lets columns outnumber rows.
_RIDGE = 0.05
_TOLERANCE = 1e-4
_MAX_STEPS, _MAX_HALVINGS = 20_000, 16
_LEAST_PENALTY = 1e-4


@model
class SparseLDAModel(lda.LDAModel):
    """An `LDAModel` of the columns in ``support`` (d,), with the ``penalty`` that chose them."""

    support: Array
    penalty: Array


decision_function, predict = lda.decision_function, lda.predict
predict_proba, predict_log_proba = lda.predict_proba, lda.predict_log_proba
projection, transform, coef, intercept = lda.projection, lda.transform, lda.coef, lda.intercept


def _lengths(columns: Array) -> Array:
    return jnp.linalg.norm(columns, axis=0)


def _lasso(times: Any, rate: Array, means: Array, penalty: Array, start: Array) -> Any:
    """By accelerated proximal gradients with restarts. Also gives whether it fell short."""

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        last, ahead, run, count, _ = state
        moved = ahead - rate * (times(ahead) - means)
        new = moved * jnp.maximum(1 - rate * penalty * reciprocal(_lengths(moved)), 0)
        run = jnp.where(jnp.sum((ahead - new) * (new - last)) > 0, 0, run + 1)
        is_short = jnp.max(_lengths(new - ahead)) > rate * _TOLERANCE
        return new, new + run / (run + 3) * (new - last), run, count + 1, is_short

    state: Any = start, start, 0 * rate, jnp.int32(0), jnp.bool_(True)
    found = lax.while_loop(lambda state: state[4] & (state[3] < _MAX_STEPS), step, state)
    return found[0], found[4]


def _select(correlation: Array, means: Array, penalty: Any, count: Any) -> tuple[Array, ...]:
    """The support, the penalty as a share of the least that keeps nothing, and whether inexact."""

    def times(rows: Array) -> Array:
        return (1 - _RIDGE) * within_class.times(correlation, rows) + _RIDGE * rows

    def power(_: Array, row: Array) -> Array:
        return times(row / jnp.linalg.norm(row))

    top = jnp.linalg.norm(lax.fori_loop(0, 30, power, noise((1, means.shape[1]), means.dtype)))
    means *= reciprocal(jnp.max(_lengths(means)))
    solve = partial(_lasso, times, 1 / (1.2 * top), means)
    if count is None:
        axes, is_short = solve(penalty, 0 * means)
        return _lengths(axes) > 0, penalty, is_short

    def halve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        """``best`` has the highest penalty so far that keeps enough columns."""
        low, high, last, best, _, tries = state
        middle = jnp.maximum(jnp.sqrt(low * high), high / 2)
        axes, is_short = solve(middle, last)
        enough = jnp.sum(_lengths(axes) > 0) >= count
        best = jnp.where(enough | (low == _LEAST_PENALTY), axes, best)
        return (
            *jnp.where(enough, *jnp.array([[middle, high], [low, middle]])),
            axes,
            best,
            is_short,
            tries + 1,
        )

    def goes_on(state: tuple[Array, ...]) -> Array:
        return (jnp.sum(_lengths(state[3]) > 0) != count) & (state[5] < _MAX_HALVINGS)

    ends = jnp.array([_LEAST_PENALTY, 1], means.dtype)
    state = *ends, 0 * means, 0 * means, jnp.bool_(False), jnp.int32(0)
    low, _, _, best, is_short, _ = lax.while_loop(goes_on, halve, state)
    # Columns that enter together, as copies do, go by their size and then their order.
    places = jnp.argsort(jnp.argsort(-_lengths(best), stable=True))
    return (places < count) & (_lengths(best) > 0), low, is_short


@jit
def fit_moments(
    moments: Moments,
    *,
    penalty: ArrayLike = 0.3,
    n_features_to_select: ArrayLike | None = None,
    n_components: int | None = None,
    priors: ArrayLike | None = None,
    residuals: Residuals | None = None,
) -> SparseLDAModel:
    """`fit`, from the class moments of the rows."""
    total = pool(moments)
    shares, penalty = moments.counts / total.counts[0], jnp.asarray(penalty, moments.unit.dtype)
    means = centred_means(moments, shares)[2] * reciprocal(total.std(total.counts[0]))
    given = within_class.correlation(total, residuals), means * safe_sqrt(shares)[:, None], penalty
    support, penalty, is_short = _select(*lax.stop_gradient(given), n_features_to_select)

    # The other columns become constant.
    both = support if moments.is_diagonal else support & support[:, None]
    parts = {"means": moments.means * support, "mean_residuals": moments.mean_residuals * support}
    chosen = replace(moments, **parts, scaled_scatter=moments.scaled_scatter * both)  # type: ignore[arg-type]
    fitted = lda.fit_moments(chosen, n_components=n_components, priors=priors, residuals=residuals)
    status = fitted.status | flag(~((penalty > 0) & (penalty < 1)), Status.BAD_SETTING)
    fields: Any = vars(fitted) | {
        "means": jnp.where(support, fitted.means, moments.means),
        "xbar": jnp.where(support, fitted.xbar, total.means[0]),
        "status": unless_fatal(status, flag(is_short, Status.NOT_CONVERGED)),
    }
    return nan_if_fatal(SparseLDAModel(**fields, support=support, penalty=penalty))


@staged
def fit(
    x: ArrayLike | Table,
    y: ArrayLike | None,
    *,
    n_classes: int,
    penalty: ArrayLike = 0.3,
    n_features_to_select: ArrayLike | None = None,
    n_components: int | None = None,
    priors: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> SparseLDAModel:
    """Find discriminant axes that use few columns of ``x`` (n, d).

    ``penalty`` is a share, in (0, 1), of the least that would keep no column. With
    ``n_features_to_select`` it is instead searched for. The rest is as in `jdimred.core.lda.fit`.
    """
    moments, residuals = within_class.summarise(as_table(x, y, weights, dtype), n_classes)
    rule: Any = {"penalty": penalty, "n_features_to_select": n_features_to_select}
    return fit_moments(
        moments, n_components=n_components, priors=priors, residuals=residuals, **rule
    )
