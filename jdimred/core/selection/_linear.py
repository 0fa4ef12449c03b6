"""LDA and least squares on a subset of the columns, as one problem: ``coef = targets inv(W)``.

W is the correlation matrix within classes. For LDA the targets are the class means. For least
squares there is one class, y is the last column of the table, and the target is its row of W.
Neither depends on which other columns are in the subset, so both are computed once.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics.arithmetic import eps, matmul, reciprocal, safe_sqrt
from jdimred._numerics.models import Status, flag, unless_fatal
from jdimred._numerics.moments import Tile, deviations, residual_dof
from jdimred._numerics.stages import jit
from jdimred._numerics.table import ArrayTable, Table, as_supervised
from jdimred.core import moments
from jdimred.core._solvers import discriminant
from jdimred.core.moments import Moments

# Accuracies this close differ only by rounding.
TIE = 2e-7
# In standard deviations. Classes are as surely told apart across this gap as across any wider one,
# which would cost the others their digits and make every column's noise look like a coefficient.
_WIDEST_GAP = 12


class Linear(NamedTuple):
    """The problem on one set of training rows, on columns of unit variance within classes.

    ``scale`` standardises a column, and ``std`` is then its total standard deviation.
    ``norm`` turns the scatter into W, shrinkage included; the diagonal of W is 1. Classes are
    scored by accuracy or, given the ``greatest_loss`` that one row may count for, by log loss.
    """

    summary: Moments
    scale: Array
    std: Array
    norm: Array
    targets: Array
    log_priors: Array
    status: Array
    greatest_loss: Array | None = None

    @property
    def is_numeric(self) -> bool:
        return len(self.log_priors) == 1

    @property
    def candidates(self) -> Array:
        """Which columns of the table may be chosen."""
        return jnp.arange(len(self.scale)) < len(self.scale) - self.is_numeric

    def within(self) -> Array:
        """W, apart from its diagonal."""
        return self.summary.scaled_scatter * self.norm * self.norm[:, None]

    def standardised(self, tile: Tile) -> Array:
        """Each row less the mean of its own class."""
        means, unit = self.summary.means, self.summary.unit
        return deviations(means, unit, tile) * (unit * self.scale)


def _products_with(summary: Moments, column: Array, tile: Tile) -> Array:
    z = deviations(summary.means, summary.unit, tile)
    return matmul(z[:, column] * tile.weights, z)


def scatter_row(summary: Moments, train: Table | None, column: ArrayLike) -> Array:
    """One row of the scaled scatter: from the rows, if the moments hold only its diagonal."""
    if train is None:
        return summary.scaled_scatter[column]
    return train.sum(Partial(_products_with, summary, column))


def _narrowed(means: Array) -> Array:
    """Class means (K, d) up to a shift, with no gap between neighbours above `_WIDEST_GAP`."""
    order = jnp.argsort(means, axis=0)
    ordered = jnp.take_along_axis(means, order, axis=0)
    steps = jnp.minimum(jnp.diff(ordered, axis=0, prepend=ordered[:1]), _WIDEST_GAP)
    return jnp.put_along_axis(means, order, jnp.cumsum(steps, axis=0), axis=0, inplace=False)


@jit
def for_classes(
    summary: Moments,
    priors: ArrayLike | None = None,
    shrinkage: ArrayLike = 0.0,
    unbiased: ArrayLike = True,
    greatest_loss: ArrayLike | None = None,
) -> Linear:
    """The problem of `jdimred.core.lda`. Unless ``unbiased``, its covariance divides by n."""
    classes = discriminant.weigh_classes(summary.counts, priors, summary.status)
    total = jnp.sum(classes.counts)
    within_std = summary.std(jnp.where(unbiased, classes.divisor, total))
    _, offsets, active, scale = discriminant.median_offsets(summary, within_std)
    scale = reciprocal(scale)
    standard = _narrowed(offsets * scale)
    present, shares = classes.counts[:, None] > 0, classes.counts / total
    targets = jnp.where(present, standard - matmul(classes.priors, standard), 0)
    between = jnp.where(present, standard - matmul(shares, standard), 0)
    amount = jnp.asarray(shrinkage, scale.dtype)
    status = classes.status | flag(~((amount >= 0) & (amount <= 1)), Status.BAD_SETTING)
    std = safe_sqrt((summary.std(total) * scale) ** 2 + matmul(shares, between**2))
    norm = active * safe_sqrt(1 - amount) * reciprocal(safe_sqrt(summary.scaled_squares))
    loss = None if greatest_loss is None else jnp.asarray(greatest_loss, scale.dtype)
    return Linear(summary, scale, std, norm, targets, jnp.log(classes.priors), status, loss)


@jit
def for_numbers(summary: Moments, last_row: Array) -> Linear:
    """Least squares with an intercept. ``last_row`` is the `scatter_row` of y."""
    total, status = residual_dof(summary.counts, summary.status, 0)
    norm, std = reciprocal(safe_sqrt(summary.scaled_squares)), summary.std(total)
    scale = reciprocal(std).at[-1].set(1 / jnp.where(std[-1] > 0, std[-1], 1))
    targets = (last_row * norm * norm[-1])[None]
    return Linear(summary, scale, std * scale, norm, targets, 0 * summary.counts, status)


def pose(summary: Moments, train: Table | None, n_classes: int | None, **settings: Any) -> Linear:
    """The problem with these moments. It needs their rows only if they are diagonal."""
    if n_classes:
        return for_classes(summary, **settings)
    return for_numbers(summary, scatter_row(summary, train, len(summary.unit) - 1))


def loss_of_certainty(dtype: DTypeLike) -> float:
    """The most that one row counts for: as in scikit-learn, no probability is below epsilon."""
    return -math.log(eps(dtype))


def by_log_loss(problem: Linear) -> Linear:
    dtype = problem.scale.dtype
    greatest = jnp.full_like(problem.status, loss_of_certainty(dtype), dtype)
    return problem._replace(greatest_loss=greatest)


def pose_rows(train: Table, n_classes: int | None, log_loss: bool, **settings: Any) -> Linear:
    problem = pose(train.moments(n_classes or 1), None, n_classes, **settings)
    return by_log_loss(problem) if log_loss and n_classes else problem


def table(x: Any, y: Any, weights: Any, dtype: Any, n_classes: int | None) -> ArrayTable:
    """The rows, with a numeric target as their last column."""
    table = as_supervised(x, y, weights, dtype, n_classes)
    return table if n_classes else table.with_target()  # type: ignore[return-value]


def split(table: ArrayTable, folds: ArrayLike, n_folds: int) -> tuple[ArrayTable, ArrayTable]:
    """Each fold's training and held-out rows, which differ only in their weights (F, n)."""
    if jnp.shape(folds) != (table.n_rows,):
        raise ValueError(f"folds must have shape ({table.n_rows},), got {jnp.shape(folds)}.")
    held = jnp.asarray(folds) == jnp.arange(n_folds)[:, None]
    parts = (jnp.where(held, 0, table.weights), jnp.where(held, table.weights, 0))
    train, test = (replace(table, weights=part, is_unweighted=False) for part in parts)
    return train, test


BY_FOLD = ArrayTable(None, 0, None)  # type: ignore[arg-type]
"""The axes over which ``vmap`` takes a result of `split`."""


def status_of(problems: Linear, test: ArrayTable) -> Array:
    """The flags of all folds together. Each must hold some rows out."""
    status = lax.reduce_or(problems.status, (0,))
    return unless_fatal(status, flag(jnp.sum(test.weights, axis=1) == 0, Status.TOO_LITTLE_WEIGHT))


def margins(problem: Linear, fitted: Array, cross: Array, labels: Array) -> Array:
    """The log odds (m, K) of each row's own class against every class.

    ``fitted`` is ``standardised @ coef.T`` and ``cross`` is ``targets @ coef.T``.
    """
    lengths, priors = jnp.diagonal(cross), problem.log_priors
    apart = (lengths + lengths[:, None]) / 2 - cross + priors[:, None] - priors
    own = labels[:, None] == jnp.arange(len(cross))
    ahead = jnp.sum(jnp.where(own, fitted, 0), axis=1, keepdims=True) - fitted
    return jnp.where(own, 0, ahead + apart.at[labels].get(mode="clip"))


def threat(problem: Linear, margin: Array, labels: Array, rivals: Array) -> Array:
    """Whether a rival class wins, or for the log loss its odds. These add up over the rivals."""
    if problem.greatest_loss is None:
        # A tie goes to the lower class code.
        return ~jnp.where(labels <= rivals, margin >= 0, margin > 0)
    return jnp.where(labels == rivals, 0, jnp.exp(-margin))


def credit(problem: Linear, weights: Array, threats: Array) -> Array:
    """The weight of the rows that are right, or their log likelihood, from summed threats."""
    if problem.greatest_loss is None:
        return matmul(weights, (threats == 0).astype(weights.dtype))
    return -matmul(weights, jnp.fmin(jnp.log1p(threats), problem.greatest_loss))


def total(problem: Linear, z: Array, tile: Tile, fitted: Array, cross: Array) -> Array:
    """One model's `credit` on a tile, or its weighted squared errors."""
    if problem.is_numeric:
        return matmul(tile.weights, jnp.where(tile.weights != 0, z[:, -1] - fitted[:, 0], 0) ** 2)
    ahead = margins(problem, fitted, cross, tile.labels)
    threats = threat(problem, ahead, tile.labels[:, None], jnp.arange(len(cross)))
    return credit(problem, tile.weights, jnp.sum(threats, axis=1, dtype=z.dtype))


def scores(problem: Linear, totals: Array, test: ArrayTable) -> Array:
    """Means over the rows, or R², from what `total` adds up."""
    if not problem.is_numeric:
        return totals / jnp.sum(test.weights)
    target = moments.fit(test.x[:, -1:], weights=test.weights, diagonal=True)
    return r_squared(totals, (target.std(1)[0] * problem.scale[-1]) ** 2)


def r_squared(errors: Any, squares: Any) -> Any:
    """For a constant target it is 1 if there is no error, and else 0."""
    constant = squares == 0
    return (1 - errors / (squares + constant)) * (squares != 0) + constant * (errors == 0)
