"""Recognise a correlation or covariance matrix that was given in place of a table."""

from typing import Any

import numpy as np
from scipy.sparse import issparse

from jdimred._runtime.placement import to_numpy

_MIN_SIZE = 3
# Published matrices are rounded.
_TOLERANCE = 1e-3
_CORNER = 16


def _as_correlations(x: Any) -> np.ndarray | None:
    """The matrix scaled to a unit diagonal, if it is symmetric or one triangle, and within 1."""
    x = to_numpy(x).astype(np.float64)
    if not np.all((np.diagonal(x) > 0) & (np.diagonal(x) < np.inf)):
        return None
    scale = np.sqrt(np.diagonal(x))
    scaled = np.nan_to_num(x / scale / scale[:, None], posinf=2, neginf=2)
    lower, upper = np.tril(scaled, -1), np.triu(scaled, 1).T
    mirrored = not lower.any() or not upper.any() or np.abs(lower - upper).max() <= _TOLERANCE
    return scaled if mirrored and np.abs(scaled).max() <= 1 + _TOLERANCE else None


def is_covariance(x: Any) -> bool:
    """Whether ``x`` has that form, whole or as one triangle. A diagonal table does not count."""
    if issparse(x) or x.shape[0] != x.shape[1] or x.shape[0] < _MIN_SIZE:
        return False
    # Nearly every square table of observations is cleared by its corner.
    corner = _as_correlations(x[:_CORNER, :_CORNER])
    scaled = None if corner is None or (corner == 1).all() else _as_correlations(x)
    return scaled is not None and bool(np.count_nonzero(scaled) > len(scaled))


def is_correlation(x: Any) -> bool:
    """`is_covariance`, with ones on the diagonal and not only ones and zeros elsewhere."""
    if not is_covariance(x):
        return False
    x = to_numpy(x)
    return bool(np.allclose(np.diagonal(x), 1, atol=_TOLERANCE) and np.nan_to_num(x % 1).any())
