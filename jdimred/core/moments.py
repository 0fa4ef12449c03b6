"""Weighted class counts, class means and one pooled centred scatter.

Moments of separate rows `merge` into the moments of all of them, and every linear method has a
``fit_moments``. So they can be accumulated over a stream or inside a training step.
"""

from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics.moments import Moments as Moments, merge as merge, pool as pool
from jdimred._numerics.stages import staged
from jdimred._numerics.table import Table, as_table


@staged
def fit(
    x: ArrayLike | Table,
    y: ArrayLike | None = None,
    *,
    n_classes: int = 1,
    weights: ArrayLike | None = None,
    diagonal: bool = False,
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
    """
    if (y is None) != (n_classes == 1):
        raise ValueError("Give both y and n_classes (at least 2), or neither.")
    return as_table(x, y, weights, dtype).moments(n_classes, diagonal)
