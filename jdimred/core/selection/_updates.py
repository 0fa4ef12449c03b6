"""Add a column to a linear model, or take one out, by a change of rank one.

For column j, let u be what the model's other columns leave of a row's cell, c what they leave of
the target, and p the variance of u. The column's share of a prediction is ``u c / p``. So one
product scores all candidates of a step. Reference: Goodnight, *A tutorial on the SWEEP operator*,
The American Statistician 33 (1979).

W has the ridge of `jdimred.core.lda`, a little above rounding, so a dependent column adds nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jdimred._numerics import linalg
from jdimred._numerics.arithmetic import eps, inner, materialize, matmul, reciprocal
from jdimred._numerics.moments import Tile
from jdimred._numerics.stages import cond_if_any, jit
from jdimred._numerics.table import Table
from jdimred.core.selection import _linear
from jdimred.core.selection._linear import Linear


class Growing(NamedTuple):
    """A subset to add to. ``columns`` (k,) are its members, and unused places have zero rows.

    ``rows`` (k, d) regress every column on them. ``slopes`` and ``pivots`` are each c and p.
    """

    columns: Array
    rows: Array
    coef: Array
    slopes: Array
    pivots: Array

    def parts(self, problem: Linear, z: Array) -> tuple[Array, Array, Array, Array, Array]:
        """``z @ coef.T``, ``targets @ coef.T``, and each column's u, c and signed 1 / p."""
        own = materialize(z[:, self.columns])
        cross = inner(problem.targets[:, self.columns], self.coef)
        left = z - matmul(own, self.rows)
        return inner(own, self.coef), cross, left, self.slopes, 1 / self.pivots


class Shrinking(NamedTuple):
    """A subset to take from: the inverse of its W, with zeros for the other columns.

    ``exact`` is the diagonal as it was last computed afresh.
    """

    chosen: Array
    inverse: Array
    coef: Array
    exact: Array

    def parts(self, problem: Linear, z: Array) -> tuple[Array, Array, Array, Array, Array]:
        """As `Growing.parts`, with u and c divided by p, and the factor changed to match."""
        factor = -reciprocal(jnp.diagonal(self.inverse))
        cross = inner(problem.targets, self.coef)
        return inner(z, self.coef), cross, matmul(z, self.inverse), self.coef, factor


@jit
def empty(problem: Linear, room: int) -> Growing:
    (n_targets, size), dtype = problem.targets.shape, problem.targets.dtype
    rows, coef = jnp.zeros((room, size), dtype), jnp.zeros((n_targets, room), dtype)
    pivots = jnp.full(size, 1 + linalg.least_ridge(dtype), dtype)
    return Growing(jnp.zeros(room, jnp.int32), rows, coef, problem.targets, pivots)


def widened(state: Growing, room: int) -> Growing:
    more = (0, room - len(state.columns))
    rows, coef = jnp.pad(state.rows, (more, (0, 0))), jnp.pad(state.coef, ((0, 0), more))
    return state._replace(columns=jnp.pad(state.columns, more), rows=rows, coef=coef)


@jit
def _added(problem: Linear, state: Growing, place: Array, column: Array, scatter: Array) -> Growing:
    ridge, pivot = linalg.least_ridge(scatter.dtype), state.pivots[column]
    within = scatter * problem.norm * problem.norm[column]
    left = (within - matmul(within[state.columns], state.rows)).at[column].set(pivot)
    row, weight = left / pivot, state.slopes[:, column, None] / pivot
    through = state.rows[:, column].at[place].set(-1)
    return Growing(
        columns=state.columns.at[place].set(column.astype(jnp.int32)),
        rows=state.rows - through[:, None] * row,
        coef=state.coef - weight * through,
        slopes=state.slopes - weight * left,
        pivots=jnp.maximum(state.pivots - left * row, ridge),
    )


def with_column(problem: Linear, state: Growing, train: Any, place: Any, column: Any) -> Growing:
    """The subset with ``column`` at ``place``. ``train`` is as for `_linear.scatter_row`."""
    scatter = _linear.scatter_row(problem.summary, train, column)
    return _added(problem, state, place, column, scatter)


@jit
def is_unresolved(problem: Linear, state: Growing) -> Array:
    """Whether the ridge costs a candidate a part of its fit, or rounding could decide a row."""
    own = jnp.max(state.slopes**2, axis=0) / state.pivots * problem.candidates
    fit = own + jnp.max(jnp.sum(problem.targets[:, state.columns] * state.coef, axis=1))
    rounding = eps(own.dtype) ** 0.5
    limit = 1 - 8 * rounding if problem.is_numeric else 1 / rounding
    close = jnp.any(fit * problem.candidates > limit)
    return close | jnp.any(linalg.least_ridge(own.dtype) * own > 3e-3 * fit * state.pivots)


@jit
def inverted(within: Array, targets: Array, chosen: Array) -> Shrinking:
    pairs = chosen & chosen[:, None]
    given = jnp.concatenate([targets * chosen, jnp.diag(chosen.astype(within.dtype))])
    solved = linalg.solve_semidefinite(jnp.where(pairs, within, 0), given)[0]
    inverse = solved[len(targets) :]
    return Shrinking(chosen, inverse, solved[: len(targets)], jnp.diagonal(inverse))


def full(problem: Linear) -> Shrinking:
    return inverted(problem.within(), problem.targets, problem.candidates)


class _Run(NamedTuple):
    """Removals so far. They have taken ``lines.T @ lines`` from the inverse."""

    goes_on: Array
    length: Array
    carry: Any
    chosen: Array
    coef: Array
    diagonal: Array
    lines: Array
    order: Array
    coefs: Array


Pick = Callable[[Any, Array, Array, Array], tuple[Any, Array]]


def removed(
    within: Array, targets: Array, state: Shrinking, pick: Pick, carry: Any, most: int
) -> tuple[Shrinking, Any, Array, Array]:
    """Take out up to ``most`` columns. Returns the state, the carry, those columns and each coef.

    ``pick(carry, chosen, coef, diagonal)`` gives the carry and the next column, or -1 to stop.
    The list of columns ends in -1s. The inverse is changed once for the whole run. A run ends
    early, and the inverse is computed afresh, when a subtraction has cancelled too many digits,
    as it does when one of two duplicates goes.
    """
    size, dtype = len(state.chosen), within.dtype

    def is_spent(chosen: Array, diagonal: Array) -> Array:
        return jnp.any(chosen & ~(diagonal > eps(dtype) ** 0.25 * state.exact))

    def remove(run: _Run) -> _Run:
        carry, column = pick(run.carry, run.chosen, run.coef, run.diagonal)
        norm = jnp.where(column < 0, 0, lax.rsqrt(run.diagonal[column]))
        line = (state.inverse[column] - matmul(run.lines[:, column], run.lines)) * norm * run.chosen
        chosen, diagonal = run.chosen & (jnp.arange(size) != column), run.diagonal - line**2
        coef = (run.coef - run.coef[:, column, None] * norm * line) * chosen
        goes_on = (column >= 0) & (run.length + 1 < most) & ~is_spent(chosen, diagonal)
        records = zip((run.lines, run.order, run.coefs), (line, column, coef), strict=True)
        lists = (earlier.at[run.length].set(new) for earlier, new in records)
        return _Run(goes_on, run.length + 1, carry, chosen, coef, diagonal, *lists)

    lines, coefs = jnp.zeros((most, size), dtype), jnp.zeros((most, *targets.shape), dtype)
    subset = (state.chosen, state.coef, jnp.diagonal(state.inverse))
    order = jnp.full(most, -1, jnp.int32)
    run = _Run(jnp.bool(True), jnp.int32(0), carry, *subset, lines, order, coefs)
    run = lax.while_loop(lambda run: run.goes_on, remove, run)
    pairs = run.chosen & run.chosen[:, None]
    inverse = jnp.where(pairs, state.inverse - matmul(run.lines.T, run.lines), 0)
    usual = Shrinking(run.chosen, inverse, run.coef, state.exact)
    afresh = partial(inverted, within, targets, run.chosen)
    after = cond_if_any(is_spent(run.chosen, run.diagonal), afresh, usual)
    return after, run.carry, run.order, run.coefs


@jit
def without(problem: Linear, state: Shrinking, column: Array) -> Shrinking:
    def pick(*_: Any) -> tuple[None, Array]:
        return None, column.astype(jnp.int32)

    return removed(problem.within(), problem.targets, state, pick, None, 1)[0]


def _candidate_term(problem: Linear, state: Growing | Shrinking, tile: Tile) -> tuple[Array, Array]:
    z, labels = problem.standardised(tile), tile.labels[:, None]
    fitted, cross, left, slopes, factor = state.parts(problem, z)
    own = _linear.total(problem, z, tile, fitted, cross)
    if problem.is_numeric:
        errors = z[:, -1:] - fitted - left * (slopes * factor)
        return own, matmul(tile.weights, jnp.where(tile.weights[:, None] != 0, errors, 0) ** 2)
    ahead = _linear.margins(problem, fitted, cross, tile.labels)

    def threat(rivals: Array, margin: Array, gaps: Array) -> Array:
        return _linear.threat(problem, margin + (left + gaps / 2) * (gaps * factor), labels, rivals)

    if len(slopes) == 2:
        gaps = jnp.where(labels == 1, slopes[1] - slopes[0], slopes[0] - slopes[1])
        threats = threat(1 - labels, jnp.sum(ahead, axis=1, keepdims=True), gaps)
    else:
        mine = slopes.at[tile.labels].get(mode="clip")

        def of(rival: Any) -> Array:
            return threat(rival, ahead[:, rival, None], mine - slopes[rival])

        threats = lax.fori_loop(1, len(slopes), lambda k, so_far: so_far + of(k), of(0), unroll=4)
    return own, _linear.credit(problem, tile.weights, threats)


def totals(problem: Linear, state: Growing | Shrinking, test: Table) -> tuple[Array, Array]:
    """`_linear.total` over the rows: for the subset, and (d,) with each column added or taken."""
    return test.sum(Partial(_candidate_term, problem, state))
