"""Rows whose target is a class code or a number."""

from dataclasses import replace

import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics.tables.rows import Rows, as_rows


def rows_with_target(
    x: ArrayLike | Rows,
    y: ArrayLike | None,
    weights: ArrayLike | None,
    dtype: DTypeLike | None,
    n_classes: int | None,
) -> Rows:
    """`as_rows`. Without classes, the labels are the numbers ``y``."""
    if isinstance(x, Rows) or n_classes:
        return as_rows(x, y, weights, dtype)
    rows = as_rows(x, None, weights, dtype)
    target = jnp.asarray(y, rows.dtype)
    if target.shape != (rows.n_rows,):
        raise ValueError(f"y must have shape ({rows.n_rows},) to match x, got {target.shape}.")
    return replace(rows, labels=target)  # type: ignore[type-var]
