"""Rotations of factor loadings toward simple structure.

Criteria are minimised by gradient projection (Jennrich, Psychometrika 66 and 67) from several
starts, because they have local minima. Reference: Browne, Multivariate Behavioral Research 36.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jdimred._numerics import descent, eigen, linalg
from jdimred._numerics.arithmetic import eps, inner, matmul, reciprocal, safe_sqrt
from jdimred._numerics.indexing import noise
from jdimred._numerics.linalg import invert_small
from jdimred._numerics.models import Status, flag, model, nan_if_fatal, unless_fatal
from jdimred._numerics.stages import jit
from jdimred._numerics.table import as_rows, working_dtype

_OBLIQUE = ("promax", "oblimin", "geomin", "target")
METHODS = ("varimax", "quartimax", "equamax", "bifactor", "procrustes", *_OBLIQUE)
WITH_TARGET = ("procrustes", "target")
_MAX_ITER = 5000
_GEOMIN_OFFSET = 0.01
_PROMAX_POWER = 4


@model
class Rotation:
    """Rotated factors, sorted by variance, each with its largest loading positive.

    Attributes
    ----------
    loadings : (d, k)
        The pattern: ``unrotated @ inv(matrix).T``.
    matrix : (k, k)
        Scores on the unrotated factors, times this, are scores on the rotated ones.
    factor_correlation : (k, k)
    factor_variance : (k,)
        ``diag(factor_correlation @ loadings.T @ loadings)``, which sums to the communalities.
    status : int
    """

    loadings: Array
    matrix: Array
    factor_correlation: Array
    factor_variance: Array
    status: Array


def _crawford_ferguson(kappa: float, loadings: Array) -> Array:
    squares = loadings**2
    in_row = jnp.sum(squares, axis=1, keepdims=True) - squares
    in_column = jnp.sum(squares, axis=0) - squares
    return jnp.sum(squares * ((1 - kappa) * in_row + kappa * in_column)) / 4


def _biquartimin(loadings: Array) -> Array:
    """Jennrich and Bentler, Psychometrika 76 (2011). The first factor is free."""
    return _crawford_ferguson(0, loadings[:, 1:])


def _distance(target: Array, loadings: Array) -> Array:
    return jnp.sum((~jnp.isnan(target) * (loadings - jnp.nan_to_num(target))) ** 2)


def _geomin(loadings: Array) -> Array:
    return jnp.sum(jnp.exp(jnp.mean(jnp.log(loadings**2 + _GEOMIN_OFFSET), axis=1)))


def _orthogonal(matrix: Array) -> Array:
    """The orthogonal matrix nearest to one that is close already (Newton and Schulz)."""
    return lax.fori_loop(0, 5, lambda _, m: 1.5 * m - 0.5 * matmul(inner(m, m), m), matrix)


def _unit_columns(matrix: Array) -> Array:
    return matrix / jnp.linalg.norm(matrix, axis=0)


def _dual(matrix: Array) -> Array:
    """``inv(matrix).T``."""
    return matmul(matrix, invert_small(matmul(matrix.T, matrix))[0])


def _minimise(
    criterion: Callable[[Array], Array], size: Array, loadings: Array, starts: Array, oblique: bool
) -> tuple[Array, Array]:
    """The best matrix from these starts, and whether it is stationary."""
    dtype, given = loadings.dtype, loadings
    loadings, size = lax.stop_gradient((loadings, size))
    tolerance = eps(dtype) ** 0.7

    def evaluate(matrix: Array, _: None) -> descent.Point:
        dual = _dual(matrix) if oblique else matrix
        rotated = matmul(loadings, dual)
        value, slope = jax.value_and_grad(lambda pattern: criterion(pattern) / size)(rotated)
        coupling = matmul(rotated.T, slope)
        if oblique:
            gradient = -inner(dual, coupling)
            gradient = gradient - matrix * jnp.sum(matrix * gradient, axis=0)
        else:
            gradient = matmul(matrix, coupling - coupling.T) / 2
        rounding = 16 * eps(dtype) * (value + eps(dtype) ** 0.5)
        return descent.Point(value, gradient, gradient, jnp.linalg.norm(gradient), rounding)

    def run(start: Array) -> tuple[Array, descent.Point, Array]:
        project, steps = _unit_columns if oblique else _orthogonal, descent.guarded_steps(True)
        return descent.descend(evaluate, project, start, None, steps, tolerance, _MAX_ITER)

    matrices, points, _ = jax.vmap(run)(starts)
    best = jnp.argmin(jnp.where(jnp.isnan(points.distance), jnp.inf, points.value))

    def near(matrix: Array, move: Array) -> Array:
        """An allowed matrix, to second order in an unconstrained ``move``."""
        if oblique:
            return _unit_columns(matrix + move)
        turn = (move - move.T) / 2
        return matrix + matmul(matrix, turn + matmul(turn, turn) / 2)

    def objective(loadings: Array, size: Array, matrix: Array, move: Array) -> Array:
        moved = near(matrix, move)
        return criterion(matmul(loadings, _dual(moved) if oblique else moved)) / size

    stationarity = Partial(jax.grad(objective, 3), given, size, matrices[best])
    move = descent.differentiable(stationarity, jnp.zeros_like(starts[0]))
    return near(matrices[best], move), points.distance[best] <= tolerance


def _promax(loadings: Array, orthogonal: Array) -> Array:
    """Regress a power of the varimax loadings on them (Hendrickson and White, 1964)."""
    simple = matmul(loadings, orthogonal)
    simple = simple * reciprocal(jnp.max(jnp.abs(simple)))
    target = simple * jnp.abs(simple) ** (_PROMAX_POWER - 1)
    # A factor without loadings stays as it is.
    empty = jnp.diag(jnp.sum(simple**2, axis=0) <= eps(simple.dtype))
    inverse = invert_small(matmul(simple.T, simple) + empty)[0]
    fitted = matmul(inverse, matmul(simple.T, target) + empty)
    return matmul(orthogonal, _unit_columns(_dual(_unit_columns(fitted))))


def _search(
    loadings: Array, method: str, normalize: bool, n_starts: int, key: Array | None, target: Any
) -> tuple[Array, Array]:
    n_variables, count = loadings.shape
    lengths = safe_sqrt(jnp.sum(loadings**2, axis=1, keepdims=True))
    weighted = loadings * reciprocal(lengths) if normalize else loadings
    shape, dtype = (n_starts * count, count), loadings.dtype
    draws = noise(shape, dtype) if key is None else jax.random.normal(key, shape, dtype)
    starts = jax.vmap(linalg.orthonormal)(draws.reshape(n_starts, count, count))
    starts = starts.at[0].set(jnp.eye(count, dtype=dtype))
    squares = jnp.sum(weighted**2, axis=1)
    if method in WITH_TARGET:
        # A descent cannot reflect, so the starts have both determinants.
        starts = starts.at[1::2, :, 0].multiply(-1)
        distance = partial(_distance, target * reciprocal(lengths) if normalize else target)
        return _minimise(distance, jnp.sum(squares), weighted, starts, method == "target")
    if method == "bifactor":
        # Half of the starts begin with the factor that loads most evenly.
        general = matmul(invert_small(matmul(loadings.T, loadings))[0], jnp.sum(loadings, axis=0))
        seeded = draws.reshape(starts.shape)[1::2].at[:, 0].set(jnp.nan_to_num(general))
        starts = starts.at[1::2].set(jax.vmap(linalg.orthonormal)(seeded).mT)
    if method == "geomin":
        return _minimise(_geomin, jnp.sum(squares + _GEOMIN_OFFSET), weighted, starts, True)
    kappa = {"varimax": 1, "promax": 1, "equamax": count / 2}.get(method, 0) / n_variables
    size = jnp.maximum(jnp.sum(squares**2), jnp.finfo(dtype).tiny)
    criterion = _biquartimin if method == "bifactor" else partial(_crawford_ferguson, kappa)
    matrix, converged = _minimise(criterion, size, weighted, starts, method == "oblimin")
    return _promax(loadings, matrix) if method == "promax" else matrix, converged


@jit
def rotate(
    loadings: ArrayLike,
    *,
    method: str | None = "varimax",
    normalize: bool | None = None,
    n_starts: int = 10,
    target: ArrayLike | None = None,
    key: Array | None = None,
) -> Rotation:
    """Rotate the loadings (d, k) of uncorrelated factors.

    Parameters
    ----------
    method : str or None
        "varimax", "quartimax", "equamax", "bifactor" and "procrustes" keep the factors
        uncorrelated, and "promax", "oblimin", "geomin" and "target" do not. "oblimin" is direct
        quartimin, "geomin" has offset 0.01 and "promax" power 4. "bifactor" puts a general factor
        first. None only sorts and signs.
    target : (d, k), optional
        What "target" and "procrustes" come as near to as they can, in its order. NaN is free.
    normalize : bool, optional
        Kaiser normalisation: give every variable the same length while rotating. As in R, the
        default is to do so for "varimax" and "promax" only.
    n_starts : int
        The first start is the identity. ``key`` draws the others; there is a fixed default.
    """
    loadings = as_rows(loadings)
    loadings = loadings.astype(working_dtype(loadings.dtype))
    if method not in (None, *METHODS) or n_starts < 1:
        given = f"got {method!r} and {n_starts}"
        raise ValueError(f"method must be None or one of {METHODS} and n_starts positive, {given}.")
    if jnp.shape(0 if target is None else target) != loadings.shape * (method in WITH_TARGET):
        raise ValueError(
            f"A target of shape {loadings.shape} goes with the rotations {WITH_TARGET}."
        )
    target = None if target is None else jnp.asarray(target, loadings.dtype)
    status = flag(~jnp.isfinite(loadings), Status.NON_FINITE)
    matrix = identity = jnp.eye(loadings.shape[1], dtype=loadings.dtype)
    if method is not None and loadings.shape[1] > 1:
        normalize = method in ("varimax", "promax") if normalize is None else normalize
        matrix, converged = _search(loadings, method, normalize, n_starts, key, target)
        status = unless_fatal(status, flag(~converged, Status.NOT_CONVERGED))

    oblique = method in _OBLIQUE
    pattern = matmul(loadings, _dual(matrix) if oblique else matrix)
    variance = jnp.sum(pattern * matmul(loadings, matrix), axis=0)
    order = jnp.argsort(-(variance.at[0].set(jnp.inf) if method == "bifactor" else variance))
    sign = eigen.signs(pattern.T, eps(loadings.dtype))
    if target is not None:
        agreement = jnp.sum(pattern * jnp.nan_to_num(target), axis=0)
        order, sign = jnp.arange(len(order)), jnp.where(agreement == 0, sign, jnp.sign(agreement))
    pattern, matrix = (pattern * sign)[:, order], (matrix * sign)[:, order]
    correlation = matmul(matrix.T, matrix) if oblique else identity
    return nan_if_fatal(Rotation(pattern, matrix, correlation, variance[order], status))
