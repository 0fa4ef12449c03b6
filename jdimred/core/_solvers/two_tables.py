"""What methods of two tables share. In the moments, the second's columns come last."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jdimred._numerics import eigen
from jdimred._numerics.arithmetic import eps, gram, power_of_two
from jdimred._numerics.models import Status, flag
from jdimred._numerics.moments import Moments, is_coarse
from jdimred._numerics.table import Residuals, as_supervised
from jdimred.core._solvers import within_class

_FEW_ROWS = 32


def summarise(x: Any, y: Any, weights: Any, dtype: Any, n_targets: int | None) -> dict[str, Any]:
    """What a ``fit_moments`` is given of the two tables."""
    table = as_supervised(x, y, weights, dtype, columns=True)
    joined = table.with_target()
    found = joined.n_features - table.n_features
    if n_targets not in (None, found):
        raise ValueError(f"y has {found} columns, but n_targets is {n_targets}.")
    residuals: Residuals | None
    moments, residuals = within_class.summarise(joined)
    moments = replace(moments, data_eps=table.data_eps)
    return {"moments": moments, "residuals": residuals, "n_targets": found}


def coarse_flags(moments: Moments, size: int) -> Array:
    """A target that only the working dtype has made coarse is mended by a wider one."""
    mean, std = moments.means[0], moments.std(moments.counts[0])
    status = flag(is_coarse(mean, std, moments.data_eps)[:size], Status.COARSE_COLUMN)
    return status | flag(is_coarse(mean, std, 256 * eps(mean.dtype))[size:], Status.UNRESOLVED)


def leading_direction(rows: Array) -> Array:
    """The unit combination of the rows that is longest."""
    if len(rows) == 1:
        return jnp.ones(1, rows.dtype)
    square = gram(rows / power_of_two(jnp.max(jnp.abs(rows))))
    return eigen.leading_eigenpairs(square, len(rows) if len(rows) <= _FEW_ROWS else 1).vectors[0]
