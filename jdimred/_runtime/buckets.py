"""Row counts rounded up to a few sizes, so that a new count is not a new compilation."""

import numpy as np

from jdimred._runtime.placement import aligned_empty, storage_dtype

# Below this many cells a call's overhead outweighs any padding.
_FREE_CELLS = 4096
_LEAST_ROWS = 32
_FINE_FROM = 512
_CHEAP_CELLS = 1 << 17


def round_up(count: int, steps: int = 1) -> int:
    """The next size at or above ``count``, of ``steps`` sizes to each doubling."""
    step = max((1 << (count - 1).bit_length()) // (2 * steps), 1)
    return -(-count // step) * step


def power_of_four(count: int) -> int:
    return 4 ** -(-(count - 1).bit_length() // 2)


def for_rows(n_rows: int, n_features: int) -> int:
    """The bucket for work that is linear in the rows."""
    n_rows = max(n_rows, min(_FREE_CELLS // n_features, 256), 4)
    coarse = power_of_four(n_rows)
    return coarse if coarse * n_features <= _CHEAP_CELLS else round_up(n_rows)


def for_fit(n_rows: int, n_features: int, pairwise: bool, steps: int = 1) -> int:
    """The bucket for a fit. ``pairwise`` says that it works on all pairs of rows.

    A wide table stays wide, since solvers are chosen by the padded shape.
    """
    wide = n_rows < n_features
    if (wide or pairwise) and n_rows > _FINE_FROM:
        # Padding costs its cube here, and soon more than another compilation.
        steps = max(steps, min(round_up(n_rows) // (2 * _FINE_FROM), 16), 2)
    elif pairwise and n_rows > _FINE_FROM // 4:
        steps = max(steps, 2)
    size = round_up(max(n_rows, _LEAST_ROWS), steps)
    if wide:
        return min(size, n_features - 1)
    return size if pairwise or steps > 1 else max(size, for_rows(n_rows, n_features))


def padded(array: np.ndarray, shape: tuple[int, ...], dtype: np.dtype | None = None) -> np.ndarray:
    """A copy of ``array`` in the corner of a larger one that is otherwise zero."""
    out = aligned_empty(shape, storage_dtype(array) if dtype is None else dtype)
    fill(out, array)
    return out


def fill(out: np.ndarray, array: np.ndarray) -> None:
    """Write ``array`` into the corner of ``out``, and zeros elsewhere."""
    corner: tuple[slice, ...] = ()
    for size, room in zip(array.shape, out.shape, strict=True):
        if size < room:
            out[(*corner, slice(size, None))] = 0
        corner += (slice(size),)
    out[corner] = array
