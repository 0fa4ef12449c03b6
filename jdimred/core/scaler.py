"""Standardisation: ``z = (x - mean) / scale``."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import models
from jdimred._numerics.arithmetic import eps
from jdimred._numerics.models import Status, flag, location, model, static, unless_fatal
from jdimred._numerics.moments import is_coarse
from jdimred._numerics.stages import jit, staged
from jdimred._numerics.table import Table, as_rows, as_table
from jdimred.core import columns
from jdimred.core.columns import Columns
from jdimred.core.moments import Moments


@model
class ScalerModel:
    """Column means and standard deviations, dividing by the total weight.

    Attributes
    ----------
    mean, var : (d,)
    scale : (d,)
        The standard deviation, and 1 for a constant column. It is right even where ``var``
        is too small or too large for the dtype.
    n_samples_seen : (d,)
        The weight of the rows that have each column.
    status : int
    """

    mean: Array = location()
    var: Array
    scale: Array
    n_samples_seen: Array
    status: Array
    with_mean: bool = static()
    with_std: bool = static()


@jit
def fit_moments(
    moments: Moments | Columns, *, with_mean: bool = True, with_std: bool = True
) -> ScalerModel:
    """`fit`, from the moments of the rows or of their columns."""
    found = columns.of_moments(moments) if isinstance(moments, Moments) else moments
    mean, std = found.means, found.std(found.counts)
    status = unless_fatal(found.status, flag(~(found.counts > 0), Status.TOO_LITTLE_WEIGHT))
    status = unless_fatal(status, flag(is_coarse(mean, std, found.data_eps), Status.COARSE_COLUMN))
    scale = jnp.where(std > 0, std, 1)
    fitted = ScalerModel(mean, std**2, scale, found.counts, status, with_mean, with_std)
    return models.nan_if_fatal(fitted)


@staged
def fit(
    x: ArrayLike | Table,
    *,
    weights: ArrayLike | None = None,
    with_mean: bool = True,
    with_std: bool = True,
    skip_nan: bool = False,
    dtype: DTypeLike | None = None,
) -> ScalerModel:
    """Find the weighted mean and standard deviation of each column of ``x`` (n, d).

    ``with_mean`` and ``with_std`` say which of the two `transform` applies. With ``skip_nan``,
    NaN is a missing value and each column is judged by the cells it has.
    """
    table = as_table(x, None, weights, dtype)
    moments = columns.of_rows(table, True) if skip_nan else table.moments(diagonal=True)
    return fit_moments(moments, with_mean=with_mean, with_std=with_std)


@jit
def to_moments(model: ScalerModel) -> Columns:
    """The moments of the training columns."""
    counts, mean = model.n_samples_seen, model.mean
    varies = (model.var > 0) | (model.scale != 1)
    parts = (mean, 0 * mean, model.scale, counts * varies)
    return Columns(counts, *parts, jnp.int32(0), eps(mean.dtype))


@jit
def transform(model: ScalerModel, x: ArrayLike) -> Array:
    """Standardise ``x`` (n, d)."""
    x = as_rows(x, model.mean.shape[0])
    x = x - (model.mean if model.with_mean else 0 * model.mean)
    return x / model.scale if model.with_std else x


@jit
def inverse_transform(model: ScalerModel, z: ArrayLike) -> Array:
    """Undo `transform`."""
    z = as_rows(z, model.mean.shape[0])
    z = z * model.scale if model.with_std else z
    return z + (model.mean if model.with_mean else 0 * model.mean)
