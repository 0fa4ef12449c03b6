"""A NumPy table in blocks that fit a core's cache, worked on side by side."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from itertools import groupby
from typing import Any

import numpy as np

from jdimred._numerics.tuning import current
from jdimred._tables import threads

THREADED_PRODUCT = 1 << 18
_LONG_RUN = 2048
_FEW_COLUMNS = 3
_SHORT_SUM = 64
# A sum over more rows than this would lose digits.
_MAX_ROWS = 1 << 14


def lies_by_column(x: np.ndarray) -> bool:
    """Whether a column's cells are neighbours in memory, as a data frame's are."""
    return abs(x.strides[0]) < abs(x.strides[1])


def _added(total: Any, more: Any) -> Any:
    if total is None:
        return more
    for part, addend in zip(total, more, strict=True):
        part += addend
    return total


def _sum(terms: Iterator[Any]) -> Any:
    """In two stages, so that rounding does not pile up over thousands of blocks."""
    runs = groupby(enumerate(terms), lambda pair: pair[0] // _SHORT_SUM)
    sums = (reduce(_added, (term for _, term in run), None) for _, run in runs)
    return reduce(_added, sums, None)


def over(x: np.ndarray, work: Callable[[np.ndarray, slice], Any], width: int = 0) -> Any:
    """Run ``work(rows, span)`` on each block, and add up the tuples of new arrays it may return.

    ``width`` is the number of columns that a row is multiplied by. Non-finite cells raise no
    warning: the callers look for them in the results.
    """
    (n_rows, n_features), tuned = x.shape, current()
    is_product = x.size * width >= THREADED_PRODUCT
    if x.nbytes <= tuned.block_bytes and n_rows <= _MAX_ROWS and not is_product:
        with np.errstate(all="ignore"):
            return work(x, slice(0, n_rows))
    # BLAS packs the other operand anew for each block, which a tall block repays.
    least = max(_LONG_RUN if lies_by_column(x) else 8, min(2 * width, 2 * _LONG_RUN))
    size = tuned.block_bytes // (max(x.itemsize, 4) * max(n_features, width))
    size = min(max(size, least), _MAX_ROWS)
    shares = max(x.nbytes // tuned.bytes_per_worker, x.size * width // tuned.products_per_worker)
    workers = min(threads.cores(), shares + 1)
    # Each thread keeps sums of its own. If those cannot fit, BLAS's threads share out one product.
    side_by_side = workers * n_features * width <= tuned.max_accumulator_cells
    workers = workers if side_by_side else 1
    count = min(-(-n_rows // (size * workers)) * workers, n_rows)

    def worker(indices: Iterator[int]) -> Any:
        spans = (slice(i * n_rows // count, (i + 1) * n_rows // count) for i in indices)
        with np.errstate(all="ignore"):
            return _sum(work(x[span], span) for span in spans)

    with threads.serial_lapack(side_by_side):
        return reduce(_added, threads.in_workers(worker, count, workers))


def gram(x: np.ndarray, mapped: Callable[..., np.ndarray] = lambda part, _: part) -> np.ndarray:
    """``Z @ Z.T``, where ``Z[:, span]`` is ``mapped(x[:, span], span)``."""

    def square(part: np.ndarray, span: slice) -> tuple[np.ndarray]:
        z = mapped(part.T, span)
        return (product(z, z.T),)

    return over(x.T, square, len(x))[0]


def product(a: np.ndarray, b: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """``a @ b``. ``matmul`` holds the interpreter for a small result, and ``dot`` copies slices."""
    if not (a.flags.forc and b.flags.forc and (out is None or out.dtype == a.dtype == b.dtype)):
        return np.matmul(a, b, out)
    if b.shape[1] > _FEW_COLUMNS or len(b) < _LONG_RUN // 2 or len(a) < 8:
        return np.dot(a, b, out)
    # Reading a block from the cache a few times costs less than packing it for one product.
    return np.stack([np.dot(a, column) for column in np.ascontiguousarray(b.T)], axis=1, out=out)


def by_row(operation: Any, rows: np.ndarray, vector: np.ndarray, out: Any = None) -> np.ndarray:
    """``operation(rows, vector)``, in the vector's dtype.

    NumPy's loop starts afresh on every row, so short rows are joined into long ones.
    """
    count, apply = _LONG_RUN // len(vector), partial(operation, dtype=vector.dtype)
    joinable = rows.flags.c_contiguous and (out is None or out.flags.c_contiguous)
    if count < 8 or len(rows) < 8 * count or not joinable:
        return apply(rows, vector, out)
    if out is None:
        out = np.empty_like(rows, vector.dtype)
    head, run = len(rows) // count * count, vector[None].repeat(count, axis=0).reshape(-1)
    apply(rows[:head].reshape(-1, len(run)), run, out[:head].reshape(-1, len(run)))
    apply(rows[head:], vector, out[head:])
    return out


def column_sums(rows: np.ndarray) -> np.ndarray:
    """In two stages, since BLAS would add one row after another and lose digits."""
    count = len(rows) // _SHORT_SUM if rows.flags.c_contiguous else 0
    head, ones = count * _SHORT_SUM * (count > 1), np.ones(len(rows), rows.dtype)
    total = np.dot(ones[head:], rows[head:])
    if head:
        parts = np.dot(ones[:_SHORT_SUM], rows[:head].reshape(_SHORT_SUM, -1))
        total += np.dot(ones[:count], parts.reshape(count, -1))
    return total


def are_finite(cells: np.ndarray) -> bool:
    """True only if no cell is NaN or infinite. It may also be false because one is huge."""
    if cells.dtype.char not in "fd":
        with np.errstate(all="ignore"):
            return bool(np.isfinite(cells.sum()))
    if cells.flags.forc and (cells.size <= 10_000 or threads.serial_lapack.is_held):
        # Quicker than a sum, but on a longer run BLAS would wake its threads.
        run = cells.ravel("K")
        return bool(np.vdot(run, run) < np.inf)
    return bool(np.isfinite(cells).all())


def all_finite(x: np.ndarray) -> bool:
    """`are_finite`, of an array of any size."""
    if x.size <= 10_000 or x.ndim != 2:
        return are_finite(x)
    table = x.T if lies_by_column(x) else x
    return not over(table, lambda rows, _: (np.array([not are_finite(rows)]),))[0].item()
