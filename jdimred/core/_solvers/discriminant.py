"""What linear and kernel discriminant analysis share: priors and Fisher's axes."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jdimred._numerics import eigen, linalg
from jdimred._numerics.arithmetic import eps, inner, matmul, reciprocal, resolution, safe_sqrt
from jdimred._numerics.models import Status, flag, unless_fatal
from jdimred._numerics.moments import residual_dof
from jdimred.core.moments import Moments

# Below this share of the gap between classes, a column's spread within them is only rounding.
_NO_STD = 1e-12
# Such a column has an infinite Fisher ratio. It is given this share of the gap as its spread.
_STAND_IN_STD = 1e-2
# Class means with less variance than this on an axis, in units of that within, coincide there.
_NEGLIGIBLE = 1e-6


class Classes(NamedTuple):
    counts: Array
    priors: Array
    divisor: Array
    max_rank: Array
    status: Array


class Axes(NamedTuple):
    """Discriminant axes as rows, with the prior-weighted variance of the class means on each."""

    vectors: Array
    between_variance: Array
    rank: Array
    status: Array


def count_axes(n_components: int | None, n_classes: int, n_features: int) -> tuple[int, int]:
    """How many axes there are, and how many of them ``transform`` returns."""
    if n_classes < 2:
        raise ValueError(f"Discriminant analysis needs at least 2 classes, got {n_classes}.")
    most = min(n_classes - 1, n_features)
    if n_components is not None and not 1 <= n_components <= most:
        limit = f"min(n_classes - 1, n_features) = {most}"
        raise ValueError(f"n_components must be from 1 to {limit}, got {n_components}.")
    return most, n_components or most


def weigh_classes(counts: Array, priors: ArrayLike | None, status: Array) -> Classes:
    """Priors over the classes that have rows, and the divisor n - K of the pooled covariance."""
    shares = counts
    if priors is not None:
        shares = jnp.asarray(priors, counts.dtype)
        if shares.shape != counts.shape:
            raise ValueError(f"priors must have shape {counts.shape}, got {shares.shape}.")
        status |= flag(~((shares >= 0) & (shares < jnp.inf)), Status.BAD_SETTING)
        shares = jnp.where(counts > 0, shares, 0)
    status = unless_fatal(status, flag(jnp.sum(shares > 0) < 2, Status.TOO_FEW_CLASSES))
    divisor, status = residual_dof(counts, status, jnp.sum(counts > 0, dtype=counts.dtype))
    priors = shares * reciprocal(jnp.sum(shares))
    return Classes(counts, priors, divisor, jnp.sum(shares > 0) - 1, status)


def column_scales(within_std: Array, gap: Array) -> tuple[Array, Array]:
    """Which columns vary within classes, and the scale of each, given the ``gap`` between them."""
    gap = lax.stop_gradient(gap)
    active = within_std > _NO_STD * gap
    return active, jnp.where(active, within_std, _STAND_IN_STD * gap)


class MedianOffsets(NamedTuple):
    """Class means (K, d) less the ``median`` of each column's, and the `column_scales`."""

    median: Array
    offsets: Array
    active: Array
    scale: Array


def median_offsets(moments: Moments, within_std: Array) -> MedianOffsets:
    """The classes as seen from their middle, where a far one costs the others no digits.

    A column is judged by its smallest gap between classes that is more than noise.
    """
    present = moments.counts[:, None] > 0
    ordered = jnp.sort(jnp.where(present, lax.stop_gradient(moments.means), jnp.inf), axis=0)
    median = ordered[(jnp.sum(present) - 1) // 2]
    offsets = jnp.where(present, (moments.means - median) + moments.mean_residuals, 0)
    gaps = ordered[1:] - ordered[:-1]
    noise = within_std / 4 + 4 * moments.data_eps * jnp.abs(ordered[:-1])
    smallest = jnp.min(jnp.where(gaps > noise, gaps, jnp.inf), axis=0)
    gap = jnp.minimum(smallest, jnp.ptp(offsets, axis=0))
    return MedianOffsets(median, offsets, *column_scales(within_std, gap))


def between_factor(gaps: Array, classes: Classes) -> Array:
    """Rows ``B`` with ``B' B`` the prior-weighted covariance of the class means, at most d."""
    factor = gaps * safe_sqrt(classes.priors)[:, None]
    return linalg.triangle(factor) if factor.shape[0] > factor.shape[1] + 1 else factor


def fisher_axes(between: Array, solved: Array, classes: Classes, count: int, noise: Any) -> Axes:
    """Solve ``B' B a = value W a`` with ``a' W a = 1``.

    ``between`` is ``B inv(W) B'`` and ``solved`` is ``B inv(W)``, so the eigenproblem is only
    as large as the number of classes. ``noise`` is the error of the values, where it is more
    than rounding.
    """
    values, mixing = eigen.leading_eigenpairs((between + between.T) / 2, count)
    floor = 16 * eps(values.dtype) * values[0] + noise
    wanted = _wanted(classes, count)
    kept = wanted & (values > floor)
    inexact = kept & (values < resolution(values.dtype) * values[0] + 4 * noise)
    status = flag(inexact | (wanted & ~kept & (floor > _NEGLIGIBLE)), Status.UNRESOLVED)
    status |= flag(~jnp.isfinite(between), Status.NOT_POSITIVE_DEFINITE)
    values = jnp.where(kept, values, 0)
    vectors = matmul(mixing * reciprocal(safe_sqrt(values))[:, None], solved)
    return Axes(vectors, values, jnp.sum(kept, dtype=jnp.int32), status | eigen.tie_flag(values))


def _wanted(classes: Classes, count: int) -> Array:
    return jnp.arange(count) < classes.max_rank


def axes_of(factor: Array, solved: Array, ridge: ArrayLike, classes: Classes, count: int) -> Axes:
    """`fisher_axes` for ``solved = factor inv(W + ridge I)``, flagged if the ridge mattered."""
    between = inner(solved, factor)
    axes = fisher_axes(between, solved, classes, count, 0.0)
    # To first order, this is the share of each axis's separation that the ridge cost.
    cost = ridge * jnp.sum(axes.vectors**2, axis=1)
    return axes._replace(status=axes.status | flag(cost > 3e-3, Status.UNRESOLVED))


def orthonormal_factor(factor: Array) -> tuple[Array, Array]:
    """Lengths ``s`` and orthonormal rows ``Q`` with ``B' B = Q' s^2 Q``. Noise is left zero."""
    lengths, basis = linalg.right_singular(factor)
    real = lengths > 16 * eps(lengths.dtype) * lengths[0]
    return lengths * real, basis * real[:, None]


def axes_by_svd(lengths: Array, basis: Array, solved: Array, classes: Classes, count: int) -> Axes:
    """`fisher_axes` for an `orthonormal_factor` and ``solved = Q inv(W)``.

    No gap between classes is squared, so a far class costs the weak axes half as many digits.
    """
    metric = inner(solved, basis)
    values, rotation = eigen.all_eigenpairs((metric + metric.T) / 2)
    roots = safe_sqrt(jnp.where(values > 16 * eps(values.dtype) * values[0], values, 0))
    stds, mixing = linalg.right_singular(lengths[:, None] * rotation.T * roots)
    kept = _wanted(classes, count) & (stds[:count] > 16 * eps(stds.dtype) * stds[0])
    vectors = matmul(mixing[:count] * kept[:, None] * reciprocal(roots), matmul(rotation, solved))
    status = flag(~jnp.isfinite(metric), Status.NOT_POSITIVE_DEFINITE)
    return Axes(vectors, (stds[:count] * kept) ** 2, jnp.sum(kept, dtype=jnp.int32), status)


def ratios(axes: Axes, classes: Classes) -> Array:
    """Between- over within-class scatter on each axis."""
    return axes.between_variance * jnp.sum(classes.counts) / classes.divisor


def fields(axes: Axes, classes: Classes, n_components: int) -> dict[str, Any]:
    """The fields that the models of LDA and GDA share."""
    shares = axes.between_variance * reciprocal(jnp.sum(axes.between_variance))
    sizes = {"rank": axes.rank, "n_components": n_components}
    explained = {"fisher_ratios": ratios(axes, classes), "explained_variance_ratio": shares}
    return {"counts": classes.counts, "priors": classes.priors, **explained, **sizes}
