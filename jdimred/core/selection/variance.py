"""Drop the columns that hardly vary."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import models
from jdimred._numerics.arithmetic import reciprocal
from jdimred._numerics.models import Status, flag, is_fatal, model, static, unless_fatal
from jdimred._numerics.moments import is_coarse
from jdimred._numerics.stages import jit, staged
from jdimred._numerics.table import Table, as_table
from jdimred.core import columns
from jdimred.core.columns import Columns
from jdimred.core.selection._support import transform as transform


@model
class VarianceModel:
    """The columns whose variance is above a threshold. If none is, the setting is flagged.

    Attributes
    ----------
    variances : (d,)
        Dividing by the total weight. 0 for a column that is all NaN.
    support : (d,) bool
    status : int
    """

    variances: Array
    support: Array
    status: Array
    width: int = static()


@jit
def _choose(found: Columns, extent: Array | None, threshold: ArrayLike) -> VarianceModel:
    std = jnp.where(found.counts > 0, found.std(found.counts), 0)
    coarse = is_coarse(found.means, std, found.data_eps)
    if extent is not None:
        std = std * reciprocal(extent[1] - extent[0])
    threshold = jnp.asarray(threshold, std.dtype)
    # A spread may be too small to square.
    support = jnp.where(threshold == 0, std > 0, std**2 > threshold)
    unusable = ~jnp.any(support) | ~(threshold >= 0)
    status = unless_fatal(found.status, flag(unusable, Status.BAD_SETTING))
    status = unless_fatal(status, flag(coarse, Status.COARSE_COLUMN))
    return models.nan_if_fatal(VarianceModel(std**2, support & ~is_fatal(status), status, len(std)))


@staged
def fit(
    x: ArrayLike | Table,
    *,
    threshold: ArrayLike = 0.0,
    by_range: bool = False,
    skip_nan: bool = False,
    weights: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> VarianceModel:
    """Keep the columns of ``x`` (n, d) whose variance is above ``threshold``.

    With ``by_range`` it is the variance after scaling to [0, 1]. With ``skip_nan``, NaN is a
    missing value and each column is judged by the cells it has.
    """
    table = as_table(x, None, weights, dtype)
    found = columns.of_rows(table, skip_nan)
    return _choose(found, columns.extent(table) if by_range else None, threshold)
