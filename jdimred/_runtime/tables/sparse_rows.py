"""A SciPy sparse table: summarised on the host, multiplied on the device."""

from collections.abc import Callable, Iterator
from functools import cached_property, reduce
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from scipy import sparse

from jdimred._numerics import hardware
from jdimred._numerics.tables.rows import Carry, Tile
from jdimred._numerics.tables.sparse import Centred, SparseRows, SparseTile
from jdimred._runtime import buckets, calls, placement, threads
from jdimred._runtime.placement import FLOAT64

Result = TypeVar("Result")

# The scores of this many rows stay in a CPU's cache between the two products of a pass.
_TILE_ROWS = 1 << 15
_MOST_TILES = 16
# Taking a mean off after a product loses as many bits as it is larger than the spread.
MOST_SPREADS_FROM_ZERO = 4
# The rounding of one far class can hide another, and leaves a little of its own mean.
_CENTRING_ROUNDS = 4
_FEW_CLASSES = 16
_DENSE_SHARE = 0.1
_DENSE_CELLS = 1 << 21


def row_range(x: Any, start: int, stop: int) -> Any:
    """``x[start:stop]`` without copying the entries."""
    ends = x.indptr[start : stop + 1]
    part = sparse.csr_array((len(ends) - 1, x.shape[1]), dtype=x.dtype)
    entries = slice(ends[0], ends[-1])
    part.data, part.indices, part.indptr = x.data[entries], x.indices[entries], ends - ends[0]
    return part


def _tile_size(n_rows: int) -> int:
    count = min(-(-n_rows // _TILE_ROWS), _MOST_TILES)
    return buckets.round_up(-(-n_rows // count), 8)


def each_tile(x: Any, work: Callable[[Any, slice], Result]) -> list[Result]:
    """``work(rows, span)`` of each tile, in threads: SciPy's loops release the interpreter."""
    size = _tile_size(x.shape[0])
    results: list[Any] = [None] * -(-x.shape[0] // size)

    def lane(indices: Iterator[int]) -> None:
        with np.errstate(all="ignore"):
            for index in indices:
                span = slice(index * size, (index + 1) * size)
                results[index] = work(row_range(x, span.start, span.stop), span)

    threads.in_lanes(lane, len(results), threads.cores())
    return results


def dense_parts(x: Any) -> Iterator[np.ndarray]:
    size = max(min(_DENSE_CELLS // x.shape[1], 8192), 1)
    return (row_range(x, start, start + size).toarray() for start in range(0, x.shape[0], size))


def _with_data(x: Any, data: np.ndarray) -> Any:
    part = row_range(x, 0, x.shape[0])
    part.data = data
    return part


def _indicators(codes: np.ndarray, values: np.ndarray, n_classes: int) -> Any:
    """A sparse (n, K) table with each row's value in the column of its class."""
    return sparse.csr_array((values, codes, np.arange(len(codes) + 1)), (len(codes), n_classes))


def _on_device(x: Any, shape: tuple[int, int], room: int, dtype: np.dtype) -> Any:
    # Importing this takes longer than many a dense fit.
    from jax.experimental.sparse import BCSR

    ends = np.pad(x.indptr, (0, shape[0] - x.shape[0]), mode="edge").astype(np.int32)
    entries = buckets.padded(x.data, (room,), dtype), buckets.padded(x.indices, (room,), ends.dtype)
    return BCSR(jax.device_put((*entries, ends)), shape=shape)


class SciPyRows(SparseRows):
    """Rows of a CSR array without duplicate entries. ``weights`` has the working dtype."""

    def __init__(self, x: Any, labels: np.ndarray, weights: np.ndarray) -> None:
        self.weights, self.labels = jax.device_put((weights, labels))
        present = weights[: x.shape[0]] != 0
        self._x = x if present.all() else x[present]
        self._weights, self._labels = (part[: len(present)][present] for part in (weights, labels))
        self._positions = np.maximum(np.cumsum(present) - 1, 0)
        self._stored, self._shift = self._x, np.zeros(x.shape[1])

    @property
    def n_features(self) -> int:
        return self._x.shape[1]

    @property
    def source_dtype(self) -> np.dtype:
        return self._x.dtype

    def take(self, indices: Array) -> Array:
        chosen = self._x[self._positions.take(np.asarray(indices), mode="clip")]
        return jax.device_put(chosen.toarray().astype(self.dtype))

    def whole(self) -> Array:
        raise ValueError("This solver would make the sparse table dense. Use the default one.")

    def _dense_tiles(self, width: int) -> Iterator[Tile]:
        size = hardware.tile_rows(max(width, self.n_features), self.dtype.itemsize)
        for start in range(0, self._x.shape[0], size):
            x, span = row_range(self._x, start, start + size).toarray(), slice(start, start + size)
            yield Tile(
                buckets.padded(x, (size, self.n_features), self.dtype),  # type: ignore[arg-type]
                *(buckets.padded(v[span], (size,), v.dtype) for v in (self._weights, self._labels)),  # type: ignore[arg-type]
            )

    def fold(self, step: Partial, carry: Carry, width: int = 0) -> Carry:
        for tile in self._dense_tiles(width):
            carry = jax.block_until_ready(calls.jit(_call)(step, carry, tile))
        return carry

    def sum(self, term: Partial, width: int = 0) -> Any:
        terms = (jax.block_until_ready(calls.jit(_call)(term, t)) for t in self._dense_tiles(width))
        return reduce(lambda a, b: jax.tree.map(jnp.add, a, b), terms)

    def _sums(self, n_classes: int) -> tuple[np.ndarray, np.ndarray]:
        """Each class's weighted column sums, and all classes' sums of squares."""

        def sums(part: Any, span: slice) -> np.ndarray:
            weights, data = self._weights[span].astype(FLOAT64), part.data.astype(FLOAT64)
            shares = _indicators(self._codes[span], weights, n_classes)
            if n_classes <= _FEW_CLASSES:
                firsts = _with_data(part, data).T @ shares.toarray()
            else:
                firsts = (shares.T.tocsr() @ _with_data(part, data)).toarray().T
            return np.column_stack(
                [firsts, _with_data(part, np.square(data, out=data)).T @ weights]
            )

        total = np.sum(each_tile(self._stored, sums), axis=0).T
        return total[:-1], total[-1]

    def _centre(self, steps: np.ndarray) -> None:
        """Store the rows less these further ``steps`` (K, d) toward their class's mean."""
        self._shift = (self._shift + steps).astype(self._x.dtype).astype(FLOAT64)
        member = _indicators(self._codes, np.ones(len(self._codes), self.dtype), len(steps))
        self._stored = self._x - member @ sparse.csr_array(self._shift.astype(self.dtype))

    def _cross_product(self, unit: np.ndarray) -> np.ndarray:
        x, roots = self._stored, np.sqrt(self._weights.astype(FLOAT64))
        total = np.zeros((self.n_features, self.n_features))
        dense = x.nnz > _DENSE_SHARE * x.shape[0] * x.shape[1]
        size = hardware.tile_rows(self.n_features, 8) if dense else x.shape[0]
        for start in range(0, x.shape[0], size):
            part = row_range(x, start, start + size)
            weighted = np.repeat(roots[start : start + size], np.diff(part.indptr))
            z = _with_data(part, part.data * weighted / unit[part.indices])
            z = z.toarray() if dense else z
            total += z.T @ z if dense else (z.T.tocsr() @ z).toarray()
        return total

    @np.errstate(all="ignore")
    def summary(self, n_classes: int, diagonal: bool) -> tuple[Array, ...]:
        # Means are taken off after the sums, in float64, and only where they are not large.
        self._codes = self._labels if n_classes > 1 else np.zeros(len(self._labels), np.int32)
        counts = np.bincount(self._codes, self._weights, n_classes)[:, None]
        for remaining in reversed(range(_CENTRING_ROUNDS)):
            firsts, raw = self._sums(n_classes)
            offsets = np.where(counts > 0, firsts / counts, 0)
            squares = raw - np.sum(firsts * offsets, axis=0)
            # A class that lies so far from zero has few zeros, so centring adds few entries.
            far = firsts * offsets > MOST_SPREADS_FROM_ZERO**2 * np.maximum(squares, 0)
            if not (remaining and far.any()):
                break
            self._centre(np.where(far, offsets, 0))
        varies = ~(squares <= 1024 * np.finfo(FLOAT64).eps * raw)
        unit = np.exp2(np.floor(np.log2(squares / counts.sum()) / 2))
        unit = np.where(varies, unit, unit[varies].max() if varies.any() else 1)
        if diagonal:
            scatter = varies * squares / unit / unit
        else:
            scatter = self._cross_product(unit)
            scatter -= (firsts / unit).T @ (offsets / unit)
            scatter[~varies] = scatter[:, ~varies] = 0
        shift = self._shift * (counts > 0)
        means = np.where(np.isfinite(raw), shift + offsets, np.nan).astype(self.dtype)
        parts = (means, (shift - means) + offsets, unit, scatter)
        return jax.device_put(tuple(part.astype(self.dtype, copy=False) for part in parts))

    @cached_property
    def _tiles(self) -> tuple[SparseTile, ...]:
        x, size = self._stored, _tile_size(self._x.shape[0])
        most = np.diff(x.indptr[::size], append=x.nnz).max()
        room, shape = buckets.round_up(int(most) + 1, 4), (size, self.n_features)

        def tile(part: Any, span: slice) -> SparseTile:
            vectors = (np.sqrt(self._weights[span]), self._codes[span])
            return SparseTile(
                _on_device(part, shape, room, self.dtype),
                _on_device(part.T.tocsr(), shape[::-1], room, self.dtype),
                *(jax.device_put(buckets.padded(v, (size,), v.dtype)) for v in vectors),
            )

        return tuple(each_tile(x, tile))

    def centred(self, centres: Array, residuals: Array, factor: Array) -> Centred:
        centres, residuals = placement.to_host((centres, residuals))
        offsets = ((centres - self._shift) + residuals).astype(self.dtype)
        return Centred(self._tiles, jax.device_put(offsets), factor)


def _call(function: Partial, *arguments: Any) -> Any:
    return function(*arguments)
