"""Simple maps of a host table, applied where it lies.

A single product or scaling costs less than handing the rows to XLA, and compiles nothing.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import issparse

from jdimred._numerics import hardware
from jdimred._runtime import placement, threads
from jdimred._runtime.tables import blocks, sparse_rows

_FEW_AXES = 16
_FEW_CLASSES = 8
# The scale of the differences between discriminants that decide a class.
_LOG_ODDS = 16.0
_FEW_CELLS = 1 << 14
_MANY_ROWS = 2048
_MOST_VALUES = 1 << 21


def applies_to(x: Any, model: Any) -> bool:
    """Whether ``x`` is better off here than on the device."""
    if isinstance(x, np.ndarray):
        return isinstance(model.status, np.ndarray) and hardware.on_cpu()
    return issparse(x)


def _in_blocks(x: Any, work: Callable[[Any, slice], Any], width: int) -> None:
    most = max(_MOST_VALUES // max(width, 1), 1)

    def of_tile(rows: Any, span: slice) -> None:
        for start in range(0, rows.shape[0], most):
            part = sparse_rows.row_range(rows, start, start + most)
            work(part, slice(span.start + start, span.start + start + part.shape[0]))

    if isinstance(x, np.ndarray):
        blocks.over(x, work, width)
    else:
        sparse_rows.each_tile(x, of_tile)


def _far_columns(centre: np.ndarray, axes: np.ndarray, std: Any) -> np.ndarray:
    """The columns to centre before the product, so that scores lose at most two bits of ``std``."""
    with np.errstate(all="ignore"):
        shares = np.nan_to_num((axes * centre / np.reshape(std, (-1, 1))) ** 2).max(axis=0)
        order = np.argsort(shares)
        return order[np.cumsum(shares[order]) > sparse_rows.MOST_SPREADS_FROM_ZERO**2]


def _may_centre_after(x: np.ndarray, centre: np.ndarray, axes: np.ndarray, std: Any) -> bool:
    """Whether taking the centre off after the product saves time, and loses at most two bits."""
    if x.dtype != axes.dtype or x.nbytes <= blocks.BLOCK_BYTES // 4:
        return False
    if not centre.any():
        return True
    # With many axes the product dwarfs the centring, and with few rows this check does.
    if len(axes) > _FEW_AXES or len(x) < _MANY_ROWS or x.nbytes < 4 * blocks.BLOCK_BYTES:
        return False
    with np.errstate(all="ignore"):
        rounded = np.sqrt(axes**2 @ centre**2)
    return bool(np.all(rounded <= sparse_rows.MOST_SPREADS_FROM_ZERO * std))


def _scorer(
    x: Any, centre: np.ndarray, axes: np.ndarray, std: Any
) -> tuple[Callable[..., np.ndarray], np.ndarray | None]:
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


def project(x: Any, centre: np.ndarray, axes: np.ndarray, std: Any) -> np.ndarray:
    """``(x - centre) @ axes.T``, in the dtype of ``x``. ``std`` is the scale of each score."""
    return _projected(x, centre, axes, std, placement.result_dtype(x))


def small_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """``a @ b``, without waking BLAS's threads, which would then spin on the cores."""
    with threads.serial_lapack(a.size * b.shape[1] >= blocks.THREADED_PRODUCT):
        return a @ b


def _highest_of_few(
    x: Any, centre: np.ndarray, axes: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """`highest`, without NumPy starting a loop on every row. Only differences matter."""
    dtype, out = (
        np.promote_types(placement.result_dtype(x), axes.dtype),
        np.empty(x.shape[0], np.intp),
    )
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


def highest(x: Any, centre: np.ndarray, axes: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Where each row of ``(x - centre) @ axes.T + offsets`` is highest; -1 if it is not finite."""
    if len(axes) <= _FEW_CLASSES and x.shape[0] * x.shape[1] > _FEW_CELLS:
        return _highest_of_few(x, centre, axes, offsets)
    scores, shift = _scorer(x, centre, axes, _LOG_ODDS)
    out, offsets = np.empty(x.shape[0], np.intp), offsets if shift is None else offsets - shift

    def work(rows: Any, span: slice) -> None:
        values = scores(rows)
        finite = np.isfinite(values[:, 0])
        values += offsets
        out[span] = np.where(finite, values.argmax(axis=1), -1)

    _in_blocks(x, work, len(axes))
    return out


def rescale(x: np.ndarray, centre: np.ndarray, scale: np.ndarray) -> np.ndarray:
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


def map_rows(
    function: Callable[[Any], Any], x: np.ndarray, n_results: int, width: int
) -> np.ndarray:
    """A row-wise ``function`` that multiplies by ``width`` columns and gives ``n_results``."""
    out = np.empty((len(x), n_results), placement.result_dtype(x))

    def work(rows: np.ndarray, span: slice) -> None:
        out[span] = function(rows.astype(out.dtype, copy=False))

    blocks.over(x, work, width, most=max(_MOST_VALUES // width, 1))
    return out
