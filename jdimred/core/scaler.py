"""Standardisation: ``z = (x - mean) / scale``."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics.rows import Rows, as_rows, as_table
from jdimred._numerics.status import Status, flag, spoil, unless_fatal
from jdimred.core._model import location, model, static
from jdimred.core.moments import Moments, accumulate, freedom, is_coarse, pool


@model
class ScalerModel:
    """Column means and standard deviations, dividing by the total weight.

    Attributes
    ----------
    mean, var : (d,)
    scale : (d,)
        The standard deviation, and 1 for a constant column. It is right even where ``var``
        is too small or too large for the dtype.
    n_samples_seen : float
    status : int
    """

    mean: Array = location()
    var: Array
    scale: Array
    n_samples_seen: Array
    status: Array
    with_mean: bool = static()
    with_std: bool = static()


@partial(jax.jit, static_argnames=("with_mean", "with_std"))
def fit_moments(moments: Moments, *, with_mean: bool = True, with_std: bool = True) -> ScalerModel:
    """`fit`, from the moments of the rows."""
    moments = pool(moments)
    total, status = freedom(moments.counts, moments.status, 0)
    mean, spread = moments.means[0], moments.spread(total)
    coarse = is_coarse(mean, spread, moments.data_eps)
    status = unless_fatal(status, flag(coarse, Status.COARSE_COLUMN))
    scale = jnp.where(spread > 0, spread, 1)
    return spoil(ScalerModel(mean, spread**2, scale, total, status, with_mean, with_std), status)


@partial(jax.jit, static_argnames=("with_mean", "with_std", "dtype"))
def fit(
    x: ArrayLike | Rows,
    *,
    weights: ArrayLike | None = None,
    with_mean: bool = True,
    with_std: bool = True,
    dtype: DTypeLike | None = None,
) -> ScalerModel:
    """Find the weighted mean and standard deviation of each column of ``x`` (n, d).

    ``with_mean`` and ``with_std`` say which of the two `transform` applies.
    """
    moments = accumulate(as_rows(x, None, weights, dtype), diagonal=True)
    return fit_moments(moments, with_mean=with_mean, with_std=with_std)


@jax.jit
def transform(model: ScalerModel, x: ArrayLike) -> Array:
    """Standardise ``x`` (n, d)."""
    x = as_table(x, model.mean.shape[0])
    x = x - (model.mean if model.with_mean else 0 * model.mean)
    return x / model.scale if model.with_std else x


@jax.jit
def inverse_transform(model: ScalerModel, z: ArrayLike) -> Array:
    """Undo `transform`."""
    z = as_table(z, model.mean.shape[0])
    z = z * model.scale if model.with_std else z
    return z + (model.mean if model.with_mean else 0 * model.mean)
