"""Truncated singular value decomposition: ``X ~ U S V'``, with no centring.

``X V V'`` is the best approximation of that rank (Eckart and Young, 1936).
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import eigen
from jdimred._numerics.arithmetic import eps, inner, matmul, power_of_two, reciprocal, safe_sqrt
from jdimred._numerics.eigen import Spectrum
from jdimred._numerics.models import model, nan_if_fatal, unless_fatal
from jdimred._numerics.moments import residual_dof
from jdimred._numerics.stages import jit, staged
from jdimred._numerics.table import Frame, Table, as_rows, as_table, map_rows
from jdimred.core._solvers import spectrum
from jdimred.core.moments import Moments


@model
class SVDModel:
    """Right singular vectors, by falling singular value. Those past ``rank`` are zero.

    Attributes
    ----------
    components : (k, d)
        ``V'``: orthonormal rows, each with its largest entry positive.
    singular_values : (k,)
    explained_variance, explained_variance_ratio : (k,)
        The variance of each score, dividing by n, and its share of the columns' variance.
        These need not fall: the first axis often follows the mean.
    n_samples : float
    rank, status : int
    """

    components: Array
    singular_values: Array
    explained_variance: Array
    explained_variance_ratio: Array
    n_samples: Array
    rank: Array
    status: Array


@jit
def _frames(moments: Moments) -> tuple[Frame, Frame]:
    """The rows in one unit: as they are, and centred."""
    unit = jnp.where(moments.scaled_squares > 0, moments.unit, 0)
    common = power_of_two(jnp.max(jnp.maximum(unit, jnp.abs(moments.means[0]))))
    zero, one = jnp.zeros_like(moments.means), jnp.ones_like(unit)
    return Frame(zero, common * one, zero, one), Frame.of(moments, unit / common)


@jit
def _by_covariance(moments: Moments, count: int, wanted: Any) -> eigen.Spectrum:
    plain, centred = _frames(moments)
    mean = moments.means[0] / plain.unit
    scatter = moments.scaled_scatter * centred.factor * centred.factor[:, None]
    return eigen.leading_spectrum(scatter + moments.counts[0] * mean * mean[:, None], count, wanted)


@jit
def _less_the_mean(moments: Moments, pairs: eigen.Eigenpairs) -> tuple[Array, Array, Array]:
    """Each axis's centred sum of squares, as its eigenvalue less the mean's part of it.

    That difference can cancel for one axis at most, since the mean's shares of the eigenvalues add
    up to 1 or less. A mask of that axis and its vector (1, d) follow, so that it can be measured.
    """
    mean = moments.means[0] / _frames(moments)[0].unit
    part = moments.counts[0] * matmul(pairs.vectors, mean) ** 2
    real = pairs.values > 16 * eps(part.dtype) * pairs.values[0]
    worst = jnp.argmax(jnp.where(real, part * reciprocal(pairs.values), 0))
    return pairs.values - part, jnp.arange(len(part)) == worst, pairs.vectors[worst][None]


@jit
def _finish(
    moments: Moments, found: Spectrum, measured: Any, max_ranks: Any, fraction: Any, by_svd: bool
) -> SVDModel:
    (values, axes), (plain, centred) = found.pairs, _frames(moments)
    common = plain.unit[0]
    squares, doubtful, _ = _less_the_mean(moments, found.pairs)
    squares = jnp.where(doubtful, measured, jnp.maximum(squares, 0))
    n_samples, status = residual_dof(moments.counts, moments.status, 0)
    total = jnp.sum(moments.scaled_squares * centred.factor**2)
    n_columns = jnp.sum((moments.scaled_squares > 0) | (moments.means[0] != 0))
    wanted = spectrum.within_rank(values, n_columns, *max_ranks)
    if fraction is not None:
        within, flags = spectrum.within_fraction(squares, total, fraction)
        wanted, status = wanted & within.at[0].set(True), status | flags
    columns = moments.scaled_squares * centred.factor**2
    columns += n_samples * (moments.means[0] / common) ** 2
    real, unresolved = spectrum.judge(found, columns, by_svd, moments.data_eps)
    # An axis is also noise below the rounding of the cells that it combines.
    kept = wanted & real & (values > moments.data_eps**2 * matmul(axes**2, columns))
    values, squares = (jnp.where(kept, part, 0) for part in (values, squares))
    axes = jnp.where(kept[:, None], axes, 0)
    variance = squares / n_samples * common * common

    flags = spectrum.flags(found, moments, kept, wanted & unresolved, ~jnp.isfinite(variance))
    status = unless_fatal(status, flags)
    fitted = SVDModel(
        components=axes * eigen.signs(axes, moments.data_eps)[:, None],
        singular_values=safe_sqrt(values) * common,
        explained_variance=variance,
        explained_variance_ratio=squares * reciprocal(total),
        n_samples=n_samples,
        rank=jnp.sum(kept, dtype=jnp.int32),
        status=status,
    )
    return nan_if_fatal(fitted)


@staged
def fit(
    x: ArrayLike | Table,
    *,
    n_components: int | None = None,
    variance_fraction: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    solver: str = "auto",
    tol: ArrayLike | None = None,
    max_rank: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> SVDModel:
    """Find the leading singular values and vectors of ``x`` (n, d).

    The settings are those of `jdimred.core.pca.fit`.
    """
    table = as_table(x, None, weights, dtype)
    count = spectrum.count_axes(n_components, min(table.n_rows, table.n_features), max_rank)
    solver = spectrum.solver_for(table, count, solver)
    moments = table.moments(diagonal=solver != "covariance")
    plain, centred = _frames(moments)
    if solver == "covariance":
        found = _by_covariance(moments, count, max_rank)
    else:
        found = spectrum.from_rows(table, plain, count, max_rank, solver, tol)
    squares = table.centred(centred).squares_along(_less_the_mean(moments, found.pairs)[2])
    max_ranks = (table.n_present, max_rank)
    return _finish(moments, found, squares, max_ranks, variance_fraction, solver == "svd")


@jit
def truncate(model: SVDModel, count: ArrayLike) -> SVDModel:
    """The model of the first ``count`` components. The others become zero."""
    cut = spectrum.first_axes(model, jnp.arange(len(model.components)) < count)
    return replace(cut, rank=jnp.minimum(model.rank, count).astype(jnp.int32))


def projection(model: SVDModel) -> tuple[Array, Array]:
    """The ``centre`` (d,) and ``axes`` (k, d) with which `transform` is ``(x - centre) axes'``."""
    return 0 * model.components[0], model.components


@jit
def transform(model: SVDModel, x: ArrayLike) -> Array:
    """The scores ``X V`` (n, k), which for the training rows are ``U S``."""
    axes = model.components
    x = as_rows(x, axes.shape[1])
    # Only a table that has to be converted needs tiles.
    return inner(x, axes) if x.dtype == axes.dtype else map_rows(lambda tile: inner(tile, axes), x)


@jit
def left_vectors(model: SVDModel, x: ArrayLike) -> Array:
    """``X V inv(S)`` (n, k), which for the training rows is ``U``."""
    return transform(model, x) * reciprocal(model.singular_values)


@jit
def inverse_transform(model: SVDModel, z: ArrayLike) -> Array:
    """``z V'`` (n, d). Of the training scores, this is the best approximation of rank k."""
    return matmul(as_rows(z, model.components.shape[0]), model.components)
