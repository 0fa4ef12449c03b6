"""A fitted PCA, and how eigenpairs become one."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jdimred._numerics import eigen
from jdimred._numerics.products import matmul
from jdimred._numerics.scales import eps, power_of_two, reciprocal, resolution, root
from jdimred._numerics.status import Status, flag, is_fatal, spoil, unless_fatal
from jdimred.core._model import location, model, static
from jdimred.core._solvers import spectrum
from jdimred.core.moments import Moments, freedom, is_coarse

# A result less than this many times its rounding has under three digits.
_FEW_DIGITS = 1024


@model
class PCAModel:
    """Principal axes. Those past ``rank`` are zero.

    Attributes
    ----------
    mean, scale : (d,)
        ``scale`` is the standard deviation under ``standardize``, and otherwise 1.
    components : (k, d)
        Orthonormal rows, each with its largest entry positive.
    explained_variance, explained_variance_ratio, singular_values : (k,)
    noise_variance : float
        The variance that the components leave, over the d - rank other directions.
    n_samples : float
        The total weight.
    rank, status : int
    """

    mean: Array = location()
    scale: Array
    components: Array
    explained_variance: Array
    explained_variance_ratio: Array
    singular_values: Array
    noise_variance: Array
    n_samples: Array
    rank: Array
    status: Array
    whiten: bool = static()
    allows_gaps: bool = static()


def scaling(moments: Moments, standardize: bool) -> tuple[Array, Array]:
    """The factor for columns that are in the moments' units, and the unit they then share."""
    if standardize:
        variances = moments.scaled_squares / (moments.counts[0] - 1)
        return reciprocal(root(variances)), jnp.ones_like(moments.counts[0])
    common = power_of_two(jnp.max(jnp.where(moments.scaled_squares > 0, moments.unit, 0)))
    # A constant column's unit is arbitrary. The cap keeps its factor from overflowing.
    return jnp.minimum(moments.unit / common, 1 / eps(common.dtype)), common


def _column_squares(moments: Moments, factor: Array) -> tuple[Array, Array]:
    """Each column's sum of squares, and that of the rounding in its cells."""
    squares = moments.scaled_squares * factor**2
    offsets = jnp.where(squares > 0, moments.means[0] / moments.unit * factor, 0)
    return squares, (squares + (moments.counts[0] - 1) * offsets**2) * (moments.data_eps / 2) ** 2


def _per_direction(squares: Array, moments: Moments, rank: Array, common: Array) -> Array:
    """The noise variance that this sum of squares outside the components makes."""
    n_outside = (len(moments.unit) - rank).astype(squares.dtype)
    return squares * reciprocal(n_outside) / (moments.counts[0] - 1) * common * common


@partial(jax.jit, static_argnames=("standardize", "whiten", "solver"))
def finish(
    moments: Moments,
    found: eigen.Spectrum,
    n_present: ArrayLike,
    variance_fraction: ArrayLike | None,
    standardize: bool,
    whiten: bool,
    solver: str,
) -> tuple[PCAModel, Array]:
    """Decide which eigenpairs count, and express them in the data's units.

    The noise variance is a difference. The second result says that it has lost most digits.
    """
    values, axes = found.pairs
    dtype = values.dtype
    divisor, status = freedom(moments.counts, moments.status, 1)
    mean, spread = moments.means[0], moments.spread(divisor)
    factor, common = scaling(moments, standardize)
    squares, cell_noise = _column_squares(moments, factor)
    total = jnp.sum(squares)

    # Centring costs a dimension, and so does each constant column.
    full_rank = jnp.minimum(n_present - 1, jnp.sum(spread > 0))
    wanted = jnp.arange(values.shape[0]) < full_rank
    if variance_fraction is not None:
        within, flags = spectrum.within_fraction(values, total, variance_fraction)
        wanted, status = wanted & within, status | flags
    # An axis is noise below the solver's rounding, or below that of the cells it combines.
    real, unresolved = spectrum.judge(found, squares, solver == "svd", moments.data_eps)
    kept = wanted & real & (values > matmul(axes**2, cell_noise))
    if solver == "moments":
        # They leave no rows to refit from.
        kept &= values >= resolution(dtype, moments.data_eps) * values[0]
    rank = jnp.sum(kept, dtype=jnp.int32)
    # A coarse column can make one axis noise although a later one is not.
    source = jnp.searchsorted(jnp.cumsum(kept), jnp.arange(1, kept.size + 1), method="compare_all")
    values = values.at[source].get(mode="fill", fill_value=0)
    axes = axes.at[source].get(mode="fill", fill_value=0)

    variance = values / divisor * common * common
    representable = (values == 0) | ((variance >= jnp.finfo(dtype).tiny) & (variance < jnp.inf))
    rest, leaves_some = total - jnp.sum(values), rank < full_rank
    rest = jnp.where(leaves_some & (rest > 16 * eps(dtype) * total), rest, 0)
    lost = leaves_some & (rest < _FEW_DIGITS * eps(dtype) * total) & (solver == "moments")
    status = unless_fatal(
        status,
        flag(~representable, Status.OUT_OF_RANGE)
        | flag(is_coarse(mean, spread, moments.data_eps), Status.COARSE_COLUMN)
        | flag((wanted & unresolved) | lost, Status.UNRESOLVED)
        | flag(found.unfinished, Status.NOT_CONVERGED)
        | spectrum.tie_flag(found, kept),
    )
    fitted = PCAModel(
        mean=mean,
        scale=jnp.where((spread > 0) & standardize, spread, 1),
        components=axes * eigen.signs(axes, moments.data_eps)[:, None],
        explained_variance=variance,
        explained_variance_ratio=values * reciprocal(total),
        singular_values=root(values) * common,
        noise_variance=_per_direction(rest, moments, rank, common),
        n_samples=moments.counts[0],
        rank=rank,
        status=status,
        whiten=whiten,
        allows_gaps=False,
    )
    cancelled = leaves_some & (rest < 4 * eps(dtype) ** 0.5 * total) & ~is_fatal(status)
    return spoil(fitted, status), cancelled


@partial(jax.jit, static_argnames="standardize")
def measured_noise(
    fitted: PCAModel, moments: Moments, outside: Array, standardize: bool
) -> tuple[Array, Array]:
    """The noise variance and the status, given the rows' squares ``outside`` the components."""
    factor, common = scaling(moments, standardize)
    squares, cell_noise = _column_squares(moments, factor)
    rounding = eps(outside.dtype) ** 2 * jnp.sum(squares)
    in_cells = matmul(1 - jnp.sum(fitted.components**2, axis=0), cell_noise)
    real = outside > 16 * (16 * rounding + in_cells)
    limit = _FEW_DIGITS**2 * rounding
    lost = (outside < limit) & ~spectrum.is_only_dependence(outside.dtype, squares, limit)
    noise = _per_direction(jnp.where(real, outside, 0), moments, fitted.rank, common)
    return noise, fitted.status | flag(lost, Status.UNRESOLVED)
