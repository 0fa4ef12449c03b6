"""Partial least squares: the axes of one table that covary most with what is left of another.

It is the kernel algorithm of Dayal and MacGregor, Journal of Chemometrics 11 (1997), which gives
the components of NIPALS without deflating ``x``.
"""

from dataclasses import replace
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import eigen, linalg
from jdimred._numerics.arithmetic import (
    eps,
    inner,
    matmul,
    power_of_two,
    reciprocal,
    resolution,
    safe_sqrt,
)
from jdimred._numerics.models import (
    Status,
    flag,
    location,
    model,
    nan_if_fatal,
    static,
    unless_fatal,
)
from jdimred._numerics.moments import Moments, pool, residual_dof
from jdimred._numerics.stages import jit, staged
from jdimred._numerics.table import Residuals, Table, as_rows, map_rows
from jdimred.core._solvers import two_tables, within_class

_BY_COMPONENT = ["x_weights", "x_loadings", "x_rotations", "y_loadings", "score_std"]
_BY_COMPONENT += ["explained_variance_ratio", "y_explained_variance_ratio"]


@model
class PLSModel:
    """Components of the scaled tables, as columns. Those past ``rank`` are zero.

    Attributes
    ----------
    x_mean, x_scale : (d,)
    y_mean, y_scale : (t,)
    x_weights, x_loadings, x_rotations : (d, k)
        Orthonormal axes of the deflated table, each with its largest entry positive; the slopes of
        the columns on the scores; and the axes that give the scores from the table itself.
    y_loadings : (t, k)
    score_std, explained_variance_ratio, y_explained_variance_ratio : (k,)
    rank, status : int
    """

    x_mean: Array = location()
    x_scale: Array
    y_mean: Array
    y_scale: Array
    x_weights: Array
    x_loadings: Array
    x_rotations: Array
    y_loadings: Array
    score_std: Array
    explained_variance_ratio: Array
    y_explained_variance_ratio: Array
    rank: Array
    status: Array
    n_components: int = static()


Model = TypeVar("Model", bound=PLSModel)


def scaling(std: Array, scale: bool) -> Array:
    """What each column is divided by."""
    return jnp.where((std > 0) & scale, std, 1)


def components(
    correlation: Array, cross: Array, x_std: Array, y_std: Array, count: int, data_eps: float
) -> dict[str, Any]:
    """The fields of a model that go by component, with its rank and status.

    ``correlation`` is that of x, as a matrix or as rows, and ``cross`` (t, d) that of y with x. The
    standard deviations are those after scaling.
    """
    if not 1 <= count <= len(x_std):
        raise ValueError(f"n_components must be from 1 to {len(x_std)}, got {count}.")
    x_unit, y_unit = power_of_two(jnp.max(x_std)), power_of_two(jnp.max(y_std))
    x_std, y_std, dtype = x_std / x_unit, y_std / y_unit, cross.dtype
    x_total, y_total = jnp.sum(x_std**2), jnp.sum(y_std**2)

    def component(state: tuple[Array, Array], at: Array) -> Any:
        covariance, (weights, loadings, rotations) = state
        weight = matmul(two_tables.leading_direction(covariance), covariance)
        weight -= matmul(matmul(weights, weight), weights)
        length = safe_sqrt(jnp.sum(weight**2))
        weight *= reciprocal(length)
        rotation = weight - matmul(matmul(loadings, weight), rotations)
        image = within_class.times(correlation, (rotation * x_std)[None])[0] * x_std
        variance = jnp.sum(rotation * image)

        # What is left of the covariance and of the variance, beside the terms that they sum.
        left = length * reciprocal(safe_sqrt(jnp.sum((weight * x_std) ** 2) * y_total))
        own = variance * reciprocal(jnp.sum((rotation * x_std) ** 2))
        is_real = (left > 4 * eps(dtype)) & (own > max(16 * eps(dtype), 64 * data_eps**2))
        is_weak = (jnp.minimum(left, own) < resolution(dtype)) & (dtype == jnp.float32)

        inverse = reciprocal(is_real * variance)
        slopes = matmul(covariance, rotation) * inverse
        found = jnp.stack([weight * is_real, image * inverse, rotation * is_real])
        state = covariance - slopes[:, None] * image, state[1].at[:, at].set(found)
        return state, (slopes, is_real * variance, is_weak)

    start = cross * x_std * y_std[:, None], jnp.zeros((3, count, len(x_std)), dtype)
    (_, found), (slopes, variances, is_weak) = lax.scan(component, start, jnp.arange(count))
    sign = eigen.signs(found[0], data_eps)
    weights, loadings, rotations = found.mT * sign
    return {
        "x_weights": weights,
        "x_loadings": loadings,
        "x_rotations": rotations,
        "y_loadings": slopes.T * sign * (y_unit / x_unit),
        "score_std": safe_sqrt(variances) * x_unit,
        "explained_variance_ratio": variances * jnp.sum(loadings**2, axis=0) * reciprocal(x_total),
        "y_explained_variance_ratio": variances * jnp.sum(slopes**2, axis=1) * reciprocal(y_total),
        "rank": jnp.sum(variances > 0, dtype=jnp.int32),
        "status": flag(is_weak, Status.UNRESOLVED),
        "n_components": count,
    }


@jit
def fit_moments(
    moments: Moments,
    *,
    n_targets: int,
    n_components: int = 2,
    scale: bool | str = True,
    residuals: Residuals | None = None,
) -> PLSModel:
    """`fit`, from the moments of ``x`` and ``y`` side by side."""
    moments = pool(moments)
    divisor, status = residual_dof(moments.counts, moments.status, 1)
    d, mean, std = len(moments.unit) - n_targets, moments.means[0], moments.std(divisor)
    joint = within_class.correlation(moments, residuals)
    if within_class.is_wide(joint):
        own, cross = joint[:, :d], matmul(joint[:, d:].T, joint[:, :d])
        own = own if within_class.is_wide(own) else matmul(own.T, own)
    else:
        own, cross = joint[:d, :d], joint[d:, :d]
    x_scale, y_scale = scaling(std[:d], bool(scale)), scaling(std[d:], scale is True)
    sizes = std[:d] / x_scale, std[d:] / y_scale
    found = components(own, cross, *sizes, n_components, moments.data_eps)
    found["status"] = unless_fatal(status, found["status"] | two_tables.coarse_flags(moments, d))
    return nan_if_fatal(PLSModel(mean[:d], x_scale, mean[d:], y_scale, **found))


@staged
def fit(
    x: ArrayLike | Table,
    y: ArrayLike | None,
    *,
    n_components: int = 2,
    scale: bool | str = True,
    weights: ArrayLike | None = None,
    n_targets: int | None = None,
    dtype: DTypeLike | None = None,
) -> PLSModel:
    """Regress ``y`` (n,) or (n, t) on a few components of ``x`` (n, d).

    ``scale`` gives the columns of both tables unit variance, and "x" those of ``x`` alone. If
    n < d, no (d, d) matrix is built.
    """
    given = two_tables.summarise(x, y, weights, dtype, n_targets)
    return fit_moments(**given, n_components=n_components, scale=scale)


@jit
def truncate(model: Model, count: ArrayLike) -> Model:
    """The model of the first ``count`` components. The others become zero."""
    kept = jnp.arange(model.n_components) < count
    fields = {name: getattr(model, name) * kept for name in _BY_COMPONENT}
    return replace(model, **fields, rank=jnp.minimum(model.rank, count).astype(jnp.int32))


def projection(model: PLSModel) -> tuple[Array, Array]:
    """The ``centre`` (d,) and ``axes`` (k, d) with which `transform` is ``(x - centre) axes'``."""
    return model.x_mean, model.x_rotations.T / model.x_scale


@jit
def transform(model: PLSModel, x: ArrayLike) -> Array:
    """The scores (n, k) of ``x`` (n, d)."""
    centre, axes = projection(model)
    return map_rows(lambda tile: inner(tile - centre, axes), as_rows(x, len(centre)))


@jit
def inverse_transform(model: PLSModel, z: ArrayLike) -> Array:
    """The rows (n, d) that the scores ``z`` (n, k) stand for."""
    return inner(as_rows(z, model.n_components), model.x_loadings) * model.x_scale + model.x_mean


@jit
def predict(model: PLSModel, x: ArrayLike) -> Array:
    """The targets (n, t) of ``x`` (n, d)."""
    return inner(transform(model, x), model.y_loadings) * model.y_scale + model.y_mean


@jit
def coef(model: PLSModel) -> Array:
    """The slopes (t, d) of `predict`."""
    return matmul(model.y_loadings, projection(model)[1]) * model.y_scale[:, None]


@jit
def intercept(model: PLSModel) -> Array:
    """`predict` at the origin, (t,)."""
    return model.y_mean - matmul(coef(model), model.x_mean)


@jit
def vip(model: PLSModel) -> Array:
    """Each variable's importance in the projection, (d,). The squares average 1."""
    shares = model.y_explained_variance_ratio
    squares = matmul(model.x_weights**2, shares) * reciprocal(jnp.sum(shares))
    return safe_sqrt(len(model.x_mean) * squares)


@jit
def y_rotations(model: PLSModel) -> Array:
    """The axes (t, k) that give scores from the scaled targets: the loadings' pseudo-inverse."""
    values, vectors = linalg.right_singular(model.y_loadings)
    inverse = reciprocal(values * (values > eps(values.dtype) ** 0.5 * values[0]))
    return matmul(inner(model.y_loadings, vectors) * inverse * inverse, vectors)
