"""Quadratic discriminant analysis: Bayes' rule for normal classes, each with its own covariance.

Reference: Friedman, Regularized discriminant analysis, JASA 84 (1989).
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import eigen
from jdimred._numerics.arithmetic import (
    inner,
    materialize,
    matmul,
    reciprocal,
    safe_sqrt,
    squared_lengths,
)
from jdimred._numerics.models import Status, flag, location, model, nan_if_fatal, unless_fatal
from jdimred._numerics.moments import Moments, is_coarse
from jdimred._numerics.stages import jit, staged
from jdimred._numerics.table import Table, as_rows, as_table, map_rows
from jdimred.core import _bayes
from jdimred.core._solvers import discriminant, whitening, within_class


@model
class QDAModel:
    """A normal distribution for each class.

    Attributes
    ----------
    counts, priors : (K,)
    means : (K, d)
    xbar : (d,)
        The prior-weighted mean.
    whitening : (K, d, d)
        Rows that give a class unit covariance. Those of dependent columns are zero.
    covariance : (K, d, d)
    log_determinants : (K,)
    deficient : (K,) bool
        The classes whose own covariance is singular. If any is, all are regularised.
    status : int
    """

    counts: Array
    priors: Array
    means: Array = location()
    xbar: Array = location()
    whitening: Array
    covariance: Array
    log_determinants: Array
    deficient: Array
    status: Array

    def squared_distances(self, tile: Array) -> Array:
        def of_class(own: tuple[Array, Array]) -> Array:
            return squared_lengths(inner(materialize(tile - own[0]), own[1]))

        return lax.map(of_class, (self.means, self.whitening)).T

    def log_densities(self, tile: Array) -> Array:
        return -(self.squared_distances(tile) + self.log_determinants) / 2


decision_function, predict = _bayes.decision_function, _bayes.predict
predict_proba, predict_log_proba = _bayes.predict_proba, _bayes.predict_log_proba


@jit
def fit_moments(
    moments: Moments,
    *,
    priors: ArrayLike | None = None,
    pooling: ArrayLike = 0.0,
    shrinkage: ArrayLike = 0.0,
    reg_param: ArrayLike = 0.0,
    always_shrink: bool = False,
) -> QDAModel:
    """`fit`, from moments that were fitted with ``by_class=True``."""
    if not moments.is_by_class:
        raise ValueError("QDA needs each class's scatter; fit the moments with by_class=True.")
    classes = discriminant.weigh_classes(moments.counts, priors, moments.status)
    std, present = moments.std(classes.divisor), classes.counts > 0
    scale = discriminant.median_offsets(moments, std).scale
    amounts = jnp.stack([jnp.asarray(own, std.dtype) for own in (pooling, shrinkage, reg_param)])
    (pooling, shrinkage, reg_param), inverse = amounts, reciprocal(scale)
    varies, norm = scale > 0, jnp.where(scale == std, moments.unit * inverse, 0)
    size = jnp.sum(varies, dtype=std.dtype)

    def regularised(scatter: Array, dof: Array) -> Array:
        """A column that varies only between classes has the variance 1 in all."""
        matrix = scatter * reciprocal(dof) + jnp.diag(varies & (scale != std))
        target = jnp.diag(varies) * jnp.trace(matrix) * reciprocal(size)
        squares = jnp.sum(matrix**2) * (size * reciprocal(jnp.trace(matrix))) ** 2
        amount = (
            within_class.estimated_shrinkage(squares, size, dof) if always_shrink else shrinkage
        )
        matrix = (1 - amount) * matrix + amount * target
        return (1 - reg_param) * matrix + jnp.diag(reg_param * inverse * inverse)

    # On the scale of the pooled correlations.
    scatters = moments.scaled_scatter * norm * norm[:, None]
    total, dofs = jnp.sum(scatters, axis=0), jnp.maximum(classes.counts - 1, 0)
    dofs = (1 - pooling) * dofs + pooling * classes.divisor
    own = jax.vmap(regularised)((1 - pooling) * scatters + pooling * total, dofs)
    pooled = regularised(total, classes.divisor)

    # Where no class has rows enough, the pooled covariance needs help too, as in LDA.
    is_few = jnp.sum(classes.counts) < within_class.ROWS_PER_COLUMN * size
    is_few &= jnp.any(present & (dofs < size)) & (shrinkage == 0) & (reg_param == 0)
    amount = within_class.estimated_shrinkage(jnp.sum(pooled**2), size, classes.divisor)
    pooled = whitening.shrunk(pooled, is_few * amount)
    common = whitening.of_matrix(pooled)
    relative = jax.vmap(lambda matrix: inner(matmul(common.rows, matrix), common.rows))(own)

    def factored(shares: Array) -> tuple[whitening.Whitening, Array]:
        mixed = (1 - shares) * relative + shares * jnp.diag(common.kept)
        return jax.vmap(whitening.by_cholesky, (0, None))(mixed, common.kept)

    absent = (~present).astype(std.dtype)[:, None, None]
    first, deficient = lax.stop_gradient(factored(absent))
    # The pooled covariance then counts as one more row for each column, in every class.
    extra = jnp.any(deficient) * jnp.sum(common.kept, dtype=std.dtype)
    shares = jnp.maximum((extra * reciprocal(extra + dofs))[:, None, None], absent)
    found = factored(shares)[0]

    means = jnp.where(present[:, None], moments.means, moments.means[jnp.argmax(present)])
    coarse = is_coarse(means[0], std + jnp.ptp(means, axis=0), moments.data_eps)
    flags = flag(deficient, Status.SINGULAR) | flag(coarse, Status.COARSE_COLUMN)
    flags |= flag(first.is_inexact | common.is_inexact, Status.UNRESOLVED)
    status = classes.status | flag(~((amounts >= 0) & (amounts <= 1)), Status.BAD_SETTING)
    shared = common.log_determinant + 2 * jnp.sum(jnp.log(jnp.where(varies, scale, 1)))
    fitted = QDAModel(
        counts=classes.counts,
        priors=classes.priors,
        means=means,
        xbar=matmul(classes.priors, means),
        whitening=matmul(found.rows, common.rows * inverse),
        covariance=((1 - shares) * own + shares * pooled) * scale * scale[:, None],
        log_determinants=found.log_determinant + shared,
        deficient=deficient,
        status=unless_fatal(status, flags),
    )
    return nan_if_fatal(fitted)


@staged
def fit(
    x: ArrayLike | Table,
    y: ArrayLike | None,
    *,
    n_classes: int,
    priors: ArrayLike | None = None,
    pooling: ArrayLike = 0.0,
    shrinkage: ArrayLike = 0.0,
    reg_param: ArrayLike = 0.0,
    always_shrink: bool = False,
    weights: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> QDAModel:
    """Fit a normal distribution to each class of ``x`` (n, d), dividing by its rows less one.

    In this order, ``pooling`` mixes in the pooled scatter, ``shrinkage`` a multiple of its
    diagonal, and ``reg_param`` the identity. ``always_shrink`` estimates each class's
    shrinkage. ``Status.SINGULAR`` says that a class was still
    ``deficient``.
    """
    rule: Any = {"pooling": pooling, "shrinkage": shrinkage, "reg_param": reg_param}
    rule |= {"always_shrink": always_shrink}
    moments = as_table(x, y, weights, dtype).moments_by_class(n_classes)
    return fit_moments(moments, priors=priors, **rule)


@jit
def transform(model: QDAModel, x: ArrayLike) -> Array:
    """Mahalanobis' distance (n, K) of each row from each class."""
    x = as_rows(x, len(model.xbar))
    return map_rows(lambda tile: safe_sqrt(model.squared_distances(tile)), x, len(model.priors))


@jit
def scalings(model: QDAModel) -> Array:
    """The variances (K, d) along each class's principal axes."""
    return jax.vmap(eigen.all_eigenpairs)(model.covariance).values


@jit
def rotations(model: QDAModel) -> Array:
    """Those axes, as columns (K, d, d)."""
    return jax.vmap(eigen.all_eigenpairs)(model.covariance).vectors.mT
