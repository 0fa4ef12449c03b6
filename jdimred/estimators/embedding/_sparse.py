"""A SciPy matrix that stores the distances to each row's neighbours, and no others."""

from typing import Any

import numpy as np
from scipy import sparse

from jdimred._runtime import placement
from jdimred.core._embedding.space import without_rounding


def read(X: Any) -> sparse.csr_array:
    """Checked distances. A stored 0 is a distance, and so is kept."""
    graph = sparse.csr_array(X, copy=True)
    graph.sum_duplicates()
    graph.data = graph.data.astype(placement.result_dtype(graph.data))
    graph.data = without_rounding(graph.data) if graph.nnz else graph.data
    bad = ~(np.isfinite(graph.data) & (graph.data >= 0))
    if bad.any():
        row = np.searchsorted(graph.indptr, bad.argmax(), side="right") - 1
        raise ValueError(
            f"Distances must be finite and not negative; row {row} has {graph.data[bad][0]}."
        )
    return graph


def links(graph: sparse.csr_array, count: int, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices and distances (n_rows, k) of up to ``count`` nearest other rows of each."""
    entries = graph.tocoo()
    kept = np.flatnonzero(entries.row != entries.col)
    kept = kept[np.lexsort((entries.data[kept], entries.row[kept]))]
    rows = entries.row[kept]
    ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
    kept, rows, ranks = (part[ranks < count] for part in (kept, rows, ranks))
    shape = (n_rows, ranks.max(initial=0) + 1)
    indices, distances = np.full(shape, -1, np.int32), np.full(shape, np.inf, graph.dtype)
    indices[rows, ranks], distances[rows, ranks] = entries.col[kept], entries.data[kept]
    return indices, distances


def dense(graph: sparse.csr_array, shape: tuple[int, int]) -> np.ndarray:
    """The distances in the corner of a table, which is infinite where none is stored."""
    table, entries = np.full(shape, np.inf, graph.dtype), graph.tocoo()
    table[entries.row, entries.col] = entries.data
    return table


def require_neighbours(counts: np.ndarray, least: int, reason: str) -> None:
    if counts.min() < least:
        raise ValueError(
            f"Row {counts.argmin()} of the graph has {counts.min()} neighbours, "
            f"but {reason} takes at least {least}."
        )
