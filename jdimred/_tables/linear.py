"""Simple maps of a host table, applied where it lies.

A single product or scaling costs less than handing the rows to XLA, and compiles nothing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

from jdimred._numerics.tuning import current
from jdimred._tables import blocks, placement, sparse, threads

_FEW_AXES = 16
_FEW_CLASSES = 8
# The scale of the differences between discriminants that decide a class.
_LOG_ODDS = 16.0
_MAX_ROUNDING = 1e-4
_FEW_CELLS = 1 << 14
_MANY_ROWS = 2048
_MAX_VALUES = 1 << 21


class LinearMap(NamedTuple):
    """``(x - centre) @ axes.T``, or ``(x - centre) / axes`` if ``axes`` is a vector.

    ``std`` is the scale of each score, against which rounding is judged. With ``offsets`` the
    result is the index at which scores plus offsets are highest. ``then`` is applied to the scores.
    """

    centre: Any
    axes: Any
    std: Any = 1.0
    offsets: np.ndarray | None = None
    then: Callable[[np.ndarray], Any] | None = None

    def __call__(self, x: Any, n_outputs: int) -> np.ndarray:
        centre, axes, std, offsets, then = self
        dtype = placement.result_dtype(x)
        if axes.ndim == 1:
            return _rescaled(x, centre, axes)
        if offsets is not None:
            return _highest(x, centre, axes, offsets)
        if then is None:
            return _projected(x, centre, axes[:n_outputs], np.ravel(std)[:n_outputs], dtype)
        scores = _projected(x, centre, axes, std, np.promote_types(dtype, axes.dtype))
        return placement.cast(np.asarray(then(scores)), dtype)


def bayes_rule(scores: LinearMap, centroids: np.ndarray, priors: np.ndarray) -> LinearMap | None:
    """The map to the most probable of spherical classes with these centroids among the scores.

    None if a class lies so far out that rounding could decide between near ones.
    """
    squares = np.vecdot(centroids, centroids)
    if not squares.max() * np.finfo(squares.dtype).eps < _MAX_ROUNDING:
        return None
    # BLAS's threads, once woken, would spin on the cores.
    large = centroids.size * scores.axes.shape[1] >= blocks.THREADED_PRODUCT
    with threads.serial_lapack(large), np.errstate(divide="ignore"):
        return LinearMap(scores.centre, centroids @ scores.axes, 1.0, np.log(priors) - squares / 2)


def applies_to(x: Any, model: Any) -> bool:
    """Whether ``x`` is better off here than on the device."""
    if isinstance(x, np.ndarray):
        return isinstance(model.status, np.ndarray) and current().use_blas
    return issparse(x)


def _in_blocks(x: Any, work: Callable[[Any, slice], Any], width: int) -> None:
    def of_tile(rows: Any, span: slice) -> None:
        for at in placement.chunks(rows.shape[0], _MAX_VALUES // max(width, 1)):
            work(sparse.row_range(rows, at), slice(span.start + at.start, span.start + at.stop))

    if isinstance(x, np.ndarray):
        blocks.over(x, work, width)
    else:
        sparse.each_tile(x, of_tile)


def _far_columns(centre: np.ndarray, axes: np.ndarray, std: Any) -> np.ndarray:
    """The columns to centre before the product, so that scores lose at most two bits of ``std``."""
    with np.errstate(all="ignore"):
        shares = np.nan_to_num((axes * centre / np.reshape(std, (-1, 1))) ** 2).max(axis=0)
        order = np.argsort(shares)
        return order[np.cumsum(shares[order]) > sparse.MAX_STDS_FROM_ZERO**2]


def _may_centre_after(x: np.ndarray, centre: np.ndarray, axes: np.ndarray, std: Any) -> bool:
    """Whether taking the centre off after the product saves time, and loses at most two bits."""
    if x.dtype != axes.dtype or x.nbytes <= current().block_bytes // 4:
        return False
    if not centre.any():
        return True
    # With many axes the product dwarfs the centring, and with few rows this check does.
    if len(axes) > _FEW_AXES or len(x) < _MANY_ROWS or x.nbytes < 4 * current().block_bytes:
        return False
    with np.errstate(all="ignore"):
        rounded = np.sqrt(axes**2 @ centre**2)
    return bool(np.all(rounded <= sparse.MAX_STDS_FROM_ZERO * std))


def _scorer(x: Any, centre: np.ndarray, axes: np.ndarray, std: Any) -> tuple[Any, Any]:
    """``scores(rows, out=None)``, and any shift to take from them for ``(rows - centre) axes'``."""
    dtype = np.promote_types(placement.result_dtype(x), axes.dtype)
    axes, centre = axes.astype(dtype, copy=False), centre.astype(dtype, copy=False)

    def centred_first(rows: np.ndarray, out: Any = None) -> np.ndarray:
        return blocks.product(blocks.by_row(np.subtract, rows, centre), axes.T, out)

    def as_they_are(rows: np.ndarray, out: Any = None) -> np.ndarray:
        return blocks.product(rows, axes.T, out)

    def of_sparse(rows: Any, out: Any = None) -> np.ndarray:
        scores = rows @ near.T
        if len(far):
            scores += (rows[:, far].toarray() - centre[far]) @ axes[:, far].T
        if out is not None:
            out[:] = scores
        return scores

    near = axes
    if issparse(x):
        far, near = _far_columns(centre, axes, std), np.array(axes, order="F")
        near[:, far] = 0
    elif not _may_centre_after(x, centre, axes, std):
        return centred_first, None
    shift = np.einsum("kd,d->k", near, centre, dtype=float).astype(dtype) if centre.any() else None
    return of_sparse if issparse(x) else as_they_are, shift


def _projected(x: Any, centre: np.ndarray, axes: np.ndarray, std: Any, dtype: Any) -> np.ndarray:
    scores, shift = _scorer(x, centre, axes, std)
    out = np.empty((x.shape[0], len(axes)), dtype)

    def work(rows: Any, span: slice) -> None:
        found = scores(rows, out[span])
        if shift is not None:
            blocks.by_row(np.subtract, found, shift, out[span])

    _in_blocks(x, work, len(axes))
    return out


def _best_of_few(x: Any, centre: np.ndarray, axes: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """`_highest`, without NumPy starting a loop on every row. Only differences matter."""
    dtype = np.promote_types(placement.result_dtype(x), axes.dtype)
    out = np.empty(x.shape[0], np.intp)
    gaps = _projected(x, centre, axes[1:] - axes[0], _LOG_ODDS, dtype)

    def work(rows: np.ndarray, span: slice) -> None:
        best, place = np.full_like(rows[:, 0], offsets[0]), np.zeros(len(rows), np.int8)
        for index, values in enumerate(rows.T, 1):
            values = values + offsets[index]
            np.maximum(place, (values > best) * np.int8(index), out=place)
            np.maximum(best, values, out=best)
        out[span] = np.where(np.isfinite(rows[:, 0]), place, -1)

    blocks.over(gaps, work)
    return out


def _highest(x: Any, centre: np.ndarray, axes: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Where each row of ``(x - centre) @ axes.T + offsets`` is highest; -1 if it is not finite."""
    if len(axes) <= _FEW_CLASSES and x.shape[0] * x.shape[1] > _FEW_CELLS:
        return _best_of_few(x, centre, axes, offsets)
    scores, shift = _scorer(x, centre, axes, _LOG_ODDS)
    out, offsets = np.empty(x.shape[0], np.intp), offsets if shift is None else offsets - shift

    def work(rows: Any, span: slice) -> None:
        values = scores(rows)
        finite = np.isfinite(values[:, 0])
        values += offsets
        out[span] = np.where(finite, values.argmax(axis=1), -1)

    _in_blocks(x, work, len(axes))
    return out


def _rescaled(x: np.ndarray, centre: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """``(x - centre) / scale``."""
    out = np.empty_like(x, placement.result_dtype(x))
    dtype = np.promote_types(out.dtype, centre.dtype)
    centre, scale = centre.astype(dtype, copy=False), scale.astype(dtype, copy=False)

    def of_rows(rows: np.ndarray, span: slice) -> None:
        own = out[span]
        blocks.by_row(np.divide, blocks.by_row(np.subtract, rows, centre, own), scale, own)

    def of_columns(columns: np.ndarray, span: slice) -> None:
        own = out.T[span]
        np.divide(np.subtract(columns, centre[span, None], own), scale[span, None], own)

    blocks.over(*((x.T, of_columns) if blocks.lies_by_column(x) else (x, of_rows)))
    return out


def take_columns(x: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """``x[:, kept]``, for increasing indices."""
    if blocks.lies_by_column(x):
        return x.T[kept].T
    out = np.empty((len(x), len(kept)), x.dtype)

    def work(rows: np.ndarray, span: slice) -> None:
        if len(kept) == x.shape[1]:
            out[span] = rows
        else:
            # Only the default mode goes through a buffer.
            rows.take(kept, 1, out[span], mode="clip")

    blocks.over(x, work)
    return out
