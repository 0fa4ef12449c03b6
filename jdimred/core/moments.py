"""Weighted class counts, class means and one pooled centred scatter.

Moments of separate rows `merge` into the moments of all of them, and every linear method has a
``fit_moments``. So they can be accumulated over a stream or inside a training step.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics.arithmetic import eps
from jdimred._numerics.models import Status, flag
from jdimred._numerics.moments import Moments as Moments, merge as merge, pool as pool
from jdimred._numerics.stages import jit, staged
from jdimred._numerics.table import Table, as_table


@staged
def fit(
    x: ArrayLike | Table,
    y: ArrayLike | None = None,
    *,
    n_classes: int = 1,
    weights: ArrayLike | None = None,
    diagonal: bool = False,
    by_class: bool = False,
    dtype: DTypeLike | None = None,
) -> Moments:
    """Compute the moments of a table.

    Parameters
    ----------
    x : (n, d)
    y : (n,) integer codes in ``0 .. n_classes - 1``, optional
        A class may have no rows.
    diagonal : bool
        Keep only each column's sum of squares, which is all that scaling needs.
    by_class : bool
        Keep each class's own scatter, which QDA needs.
    """
    if (y is None) != (n_classes == 1):
        raise ValueError("Give both y and n_classes (at least 2), or neither.")
    table = as_table(x, y, weights, dtype)
    return table.moments_by_class(n_classes) if by_class else table.moments(n_classes, diagonal)


def empty(
    n_features: int, *, n_classes: int = 1, diagonal: bool = False, dtype: DTypeLike = jnp.float32
) -> Moments:
    """The moments of no rows, from which `update` starts."""
    means = jnp.zeros((n_classes, n_features), dtype)
    scatter = jnp.zeros((n_features,) * (1 if diagonal else 2), dtype)
    return Moments(means[:, 0], means, means, 1 + means[0], scatter, jnp.int32(0), eps(dtype))


@jit
def update(
    moments: Moments,
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    decay: ArrayLike = 1.0,
    skip_non_finite: bool = False,
) -> Moments:
    """The moments with the rows of ``x`` added, and of the same type, so a loop can carry them.

    The weight of all earlier rows is first multiplied by ``decay``. With ``skip_non_finite``, a
    batch that holds NaN or infinity leaves the moments as they were.
    """
    table = as_table(x, y, weights, moments.unit.dtype)
    kept, own = jnp.asarray(decay, table.dtype), table.weights
    if skip_non_finite:
        is_finite = jnp.all(jnp.isfinite(table.whole()) | (own == 0)[:, None])
        kept, own = jnp.where(is_finite, kept, 1), own * is_finite
        x = jnp.where(is_finite, table.whole(), 0)
    kind: Any = {"diagonal": moments.is_diagonal, "by_class": moments.is_by_class}
    new = fit(x, y, n_classes=len(moments.counts), weights=own, dtype=table.dtype, **kind)
    status = moments.status | flag(~((kept >= 0) & (kept <= 1)), Status.BAD_SETTING)
    faded = {"counts": kept * moments.counts, "scaled_scatter": kept * moments.scaled_scatter}
    merged = merge(replace(moments, **faded, status=status), new)  # type: ignore[arg-type]
    return replace(merged, data_eps=moments.data_eps)
