"""Drop the columns that hardly vary."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics.scales import reciprocal
from jdimred._numerics.status import Status, flag, is_fatal, spoil, unless_fatal
from jdimred._numerics.tables.rows import Rows, as_rows
from jdimred.core import columns, moments
from jdimred.core._model import model, static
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


@jax.jit
def _choose(found: Columns, extent: Array | None, threshold: ArrayLike) -> VarianceModel:
    spread = jnp.where(found.counts > 0, found.spread(found.counts), 0)
    coarse = moments.is_coarse(found.means, spread, found.data_eps)
    if extent is not None:
        spread = spread * reciprocal(extent[1] - extent[0])
    threshold = jnp.asarray(threshold, spread.dtype)
    # A spread may be too small to square.
    support = jnp.where(threshold == 0, spread > 0, spread**2 > threshold)
    unusable = ~jnp.any(support) | ~(threshold >= 0)
    status = unless_fatal(found.status, flag(unusable, Status.BAD_SETTING))
    status = unless_fatal(status, flag(coarse, Status.COARSE_COLUMN))
    return spoil(VarianceModel(spread**2, support & ~is_fatal(status), status, len(spread)), status)


@partial(jax.jit, static_argnames=("by_range", "skip_nan", "dtype"))
def fit(
    x: ArrayLike | Rows,
    *,
    threshold: ArrayLike = 0.0,
    by_range: bool = False,
    skip_nan: bool = False,
    weights: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> VarianceModel:
    """Keep the columns of ``x`` (n, d) whose variance is above ``threshold``.

    With ``by_range`` it is the variance after scaling to [0, 1]. With ``skip_nan``, NaN is a gap
    and each column is judged by the cells it has.
    """
    rows = as_rows(x, None, weights, dtype)
    if skip_nan:
        found = columns.accumulate(rows)
    else:
        found = columns.of_moments(moments.accumulate(rows, diagonal=True))
    return _choose(found, columns.extent(rows) if by_range else None, threshold)
