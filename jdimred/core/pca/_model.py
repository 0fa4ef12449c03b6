"""A fitted PCA, and how eigenpairs become one."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jdimred._numerics import eigen
from jdimred._numerics.products import matmul
from jdimred._numerics.scales import eps, power_of_two, reciprocal, root
from jdimred._numerics.status import Status, flag, spoil, unless_fatal
from jdimred.core._model import location, model, static
from jdimred.core._solvers import spectrum
from jdimred.core.moments import Moments, freedom, is_coarse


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
        The mean variance of the components left out.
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


@partial(jax.jit, static_argnames=("standardize", "whiten", "solver"))
def finish(
    moments: Moments,
    pairs: eigen.Eigenpairs,
    n_present: ArrayLike,
    variance_fraction: ArrayLike | None,
    unfinished: ArrayLike,
    standardize: bool,
    whiten: bool,
    solver: str,
) -> PCAModel:
    """Decide which eigenpairs count, and express them in the data's units."""
    values, axes = pairs
    dtype, n_features = values.dtype, axes.shape[1]
    divisor, status = freedom(moments.counts, moments.status, 1)
    mean, spread = moments.means[0], moments.spread(divisor)
    factor, common = scaling(moments, standardize)
    squares = moments.scaled_squares * factor**2
    total = jnp.sum(squares)

    # Centring costs a dimension, and so does each constant column.
    wanted = jnp.arange(values.shape[0]) < jnp.minimum(n_present - 1, jnp.sum(spread > 0))
    if variance_fraction is not None:
        within, flags = spectrum.within_fraction(values, total, variance_fraction)
        wanted, status = wanted & within, status | flags

    # An axis is noise below the solver's rounding, or below that of the cells it combines.
    solver_noise, resolved = spectrum.limits(values, solver == "svd", moments.data_eps)
    offsets = jnp.where(spread > 0, mean / moments.unit * factor, 0)
    cell_noise = matmul(axes**2, squares + divisor * offsets**2) * (moments.data_eps / 2) ** 2
    kept = wanted & (values > jnp.maximum(solver_noise, cell_noise))
    unresolved = wanted & (values < resolved)
    # Moments leave no rows to refit from.
    kept &= ~unresolved if solver == "moments" else True
    rank = jnp.sum(kept, dtype=jnp.int32)
    # A coarse column can make one axis noise although a later one is not.
    source = jnp.searchsorted(jnp.cumsum(kept), jnp.arange(1, kept.size + 1), method="compare_all")
    values = values.at[source].get(mode="fill", fill_value=0)
    axes = axes.at[source].get(mode="fill", fill_value=0)

    variance = values / divisor * common * common
    representable = (values == 0) | ((variance >= jnp.finfo(dtype).tiny) & (variance < jnp.inf))
    left_out = jnp.minimum(jnp.maximum(moments.counts[0], n_present), n_features) - rank
    rest = total - jnp.sum(values)
    noise = jnp.where(rest > 16 * eps(dtype) * total, rest, 0) * reciprocal(left_out)
    status = unless_fatal(
        status,
        flag(~representable, Status.OUT_OF_RANGE)
        | flag(is_coarse(mean, spread, moments.data_eps), Status.COARSE_COLUMN)
        | flag(unresolved, Status.UNRESOLVED)
        | flag(unfinished, Status.NOT_CONVERGED),
    )
    fitted = PCAModel(
        mean=mean,
        scale=jnp.where((spread > 0) & standardize, spread, 1),
        components=axes * eigen.signs(axes, moments.data_eps)[:, None],
        explained_variance=variance,
        explained_variance_ratio=values * reciprocal(total),
        singular_values=root(values) * common,
        noise_variance=noise / divisor * common * common,
        n_samples=moments.counts[0],
        rank=rank,
        status=status,
        whiten=whiten,
        allows_gaps=False,
    )
    return spoil(fitted, status)
