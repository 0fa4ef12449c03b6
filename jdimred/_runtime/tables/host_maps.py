"""Affine maps of a host table, applied where it lies.

A single product or scaling costs less than handing the rows to XLA, and compiles nothing.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.sparse import issparse

from jdimred._numerics import hardware
from jdimred._runtime import placement, threads
from jdimred._runtime.tables import sparse_rows

_BLOCK_BYTES = 1 << 20
_LEAST_BLOCKS_FOR_LANES = 3
_SAMPLE_ROWS = 16
_FEW_AXES = 16
_THREADED_PRODUCT = 1 << 18


def applies_to(x: Any, model: Any) -> bool:
    """Whether ``x`` is better off here than on the device."""
    on_host = isinstance(x, np.ndarray) and isinstance(model.status, np.ndarray)
    return issparse(x) or (on_host and hardware.on_cpu())


def _in_blocks(
    work: Callable[[Any, slice], Any], x: Any, width: int, products: bool = True
) -> None:
    """``work(rows, span)`` of each block that fits in a core's cache, side by side."""
    if issparse(x):
        sparse_rows.each_tile(x, work)
        return
    by_column = abs(x.strides[0]) < abs(x.strides[1])
    size = max(_BLOCK_BYTES // (4 * max(x.shape[1], width)), 2048 if by_column else 16, 2 * width)
    count = -(-len(x) // size)
    lanes = threads.cores() if x.nbytes >= _LEAST_BLOCKS_FOR_LANES * _BLOCK_BYTES else 1
    count = min(-(-count // lanes) * lanes, len(x))

    def lane(indices: Iterator[int]) -> None:
        with np.errstate(all="ignore"):
            for index in indices:
                span = slice(index * len(x) // count, (index + 1) * len(x) // count)
                work(x[span], span)

    with threads.serial_lapack(products and x.size * width >= _THREADED_PRODUCT):
        threads.in_lanes(lane, count, lanes)


def _projector(x: Any, centre: np.ndarray, axes: np.ndarray) -> Callable[[Any], np.ndarray]:
    """``(rows - centre) @ axes.T``, centred after the product where that loses at most two bits."""
    dtype = np.promote_types(placement.result_dtype(x), axes.dtype)
    # BLAS repacks many columns whatever their order, but is quicker on a few that lie by row.
    by_row = issparse(x) or len(axes) <= _FEW_AXES
    columns = axes.T.astype(dtype, order="C" if by_row else "K", copy=False)

    def centred_first(rows: Any) -> np.ndarray:
        return np.subtract(rows, centre, dtype=dtype) @ columns

    if not issparse(x):
        # With many axes the product dwarfs the centring.
        if x.dtype != dtype or x.nbytes <= _BLOCK_BYTES // 4 or len(axes) > _FEW_AXES:
            return centred_first
        with np.errstate(all="ignore"):
            spread = np.median(np.abs(centred_first(x[:: -(-len(x) // _SAMPLE_ROWS)])), axis=0)
            rounded = np.sqrt(np.einsum("kd,kd,d->k", axes, axes, centre**2))
        if not np.all(rounded <= sparse_rows.MOST_SPREADS_FROM_ZERO * spread):
            return centred_first
    shift = (centre.astype(np.float64) @ columns).astype(dtype)

    def centred_after(rows: Any) -> np.ndarray:
        scores = rows @ columns
        scores -= shift
        return scores

    return centred_after


def project(x: Any, centre: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """``(x - centre) @ axes.T``."""
    scores = _projector(x, centre, axes)
    out = np.empty((x.shape[0], len(axes)), placement.result_dtype(x))
    _in_blocks(lambda rows, span: np.copyto(out[span], scores(rows)), x, len(axes))
    return out


def highest(x: Any, centre: np.ndarray, axes: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Where each row of ``(x - centre) @ axes.T + offsets`` is highest; -1 if it is not finite."""
    scores, out = _projector(x, centre, axes), np.empty(x.shape[0], np.int32)

    def work(rows: Any, span: slice) -> None:
        values = scores(rows)
        lost = ~np.isfinite(values[:, 0])
        values += offsets
        out[span] = np.where(lost, -1, values.argmax(axis=1))

    _in_blocks(work, x, len(axes))
    return out


def rescale(x: np.ndarray, centre: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """``(x - centre) / scale``."""
    out = np.empty_like(x, placement.result_dtype(x))
    if abs(x.strides[0]) < abs(x.strides[1]) and len(x) > x.shape[1]:
        # A data frame's cells lie by column, so its blocks are runs of columns.
        source, target = x.T, out.T
        centre, scale = centre[:, None], scale[:, None]
    else:
        source, target = x, out

    def work(rows: np.ndarray, span: slice) -> None:
        own = span if centre.ndim == 2 else slice(None)
        np.subtract(rows, centre[own], out=target[span], casting="unsafe")
        np.divide(target[span], scale[own], out=target[span], casting="unsafe")

    _in_blocks(work, source, 1, products=False)
    return out
