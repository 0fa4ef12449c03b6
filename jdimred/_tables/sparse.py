"""A SciPy sparse table: summarised on the host, and centred only as it is multiplied."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike
from scipy.sparse import csr_array

from jdimred._numerics import eigen
from jdimred._numerics.arithmetic import materialize, matmul, reciprocal, safe_sqrt
from jdimred._numerics.eigen import Spectrum
from jdimred._numerics.indexing import sum_by
from jdimred._numerics.krylov import krylov_block_size, krylov_eigenpairs
from jdimred._numerics.models import Status
from jdimred._numerics.moments import Moments, Tile
from jdimred._numerics.stages import jit
from jdimred._numerics.table import Carry, Frame, Table, add_trees
from jdimred._numerics.tuning import current
from jdimred._tables import placement, threads
from jdimred._tables.placement import FLOAT64, lengthened

_BLOCK = 64
Result = TypeVar("Result")

# The scores of this many rows stay in a CPU's cache between the two products of a pass.
_TILE_ROWS = 1 << 15
_MAX_TILES = 16
# Taking a mean off after a product loses as many bits as it is larger than the spread.
MAX_STDS_FROM_ZERO = 4
# The rounding of one far class can hide another, and leaves a little of its own mean.
_CENTRING_ROUNDS = 4
_FEW_CLASSES = 16
_DENSE_SHARE = 0.1
_DENSE_CELLS = 1 << 21


class SparseTile(NamedTuple):
    """Rows in compressed form both ways, since a product is fast only along the compression."""

    x: Any
    transposed: Any
    roots: Array
    labels: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseCentred:
    """The matrix ``Z = diag(roots) (X - offsets[labels]) diag(factor)``, never written out."""

    tiles: tuple[SparseTile, ...]
    offsets: Array
    factor: Array

    @property
    def shape(self) -> tuple[int, int]:
        return sum(len(tile.roots) for tile in self.tiles), len(self.factor)

    def _scores(self, block: Array) -> list[Array]:
        columns = materialize((block * self.factor).T)
        shifts = matmul(self.offsets, columns)
        return [(t.x @ columns - shifts[t.labels]) * t.roots[:, None] for t in self.tiles]

    def _class_sums(self, labels: Array, scores: Array) -> Array:
        if len(self.offsets) > _BLOCK:
            return sum_by(labels, scores, len(self.offsets))
        member = labels == jnp.arange(len(self.offsets))[:, None]
        return matmul(member.astype(scores.dtype), scores)

    def _combined(self, scores: list[Array]) -> Array:
        scores = [part * t.roots[:, None] for t, part in zip(self.tiles, scores, strict=True)]
        pairs = list(zip(self.tiles, scores, strict=True))
        total: Any = sum(t.transposed @ part for t, part in pairs)
        shares: Any = sum(self._class_sums(t.labels, part) for t, part in pairs)
        return (total.T - matmul(shares.T, self.offsets)) * self.factor

    def standardised(self, moments: Moments) -> Self:
        return replace(self, factor=self.factor * reciprocal(safe_sqrt(moments.scaled_squares)))

    def krylov(self, count: int, tolerance: ArrayLike, wanted: ArrayLike | None) -> Spectrum:
        """The steps between products grow with the vectors' length, so take the shorter side."""
        wide = self.shape[0] < self.shape[1]
        guess: Any = np.zeros((krylov_block_size(count), min(self.shape)), self.factor.dtype)
        operator = self.gram_times if wide else self.scatter_times
        found = krylov_eigenpairs(operator, guess, count, tolerance, current().on_host, wanted)
        return eigen.with_axes(found, self.combine(found.pairs.vectors)) if wide else found

    @jit
    def project(self, block: Array) -> Array:
        """``block @ Z.T``."""
        return jnp.concatenate(self._scores(block)).T

    @jit
    def combine(self, rows: Array) -> Array:
        """``rows @ Z``."""
        return self._combined(jnp.split(rows.T, len(self.tiles)))

    @jit
    def scatter_times(self, block: Array) -> Array:
        """``block @ Z.T @ Z``."""
        return self._combined(self._scores(block))

    @jit
    def gram_times(self, rows: Array) -> Array:
        """``rows @ Z @ Z.T``."""
        return self.project(self.combine(rows))

    @jit
    def squares_along(self, block: Array) -> Array:
        """The diagonal of ``block @ Z.T @ Z @ block.T``."""
        return sum(jnp.sum(part**2, axis=0) for part in self._scores(block))  # type: ignore[return-value]

    @jit
    def gram(self) -> Array:
        """``Z @ Z.T``."""
        size = self.shape[0]

        def strip(first: Array) -> Array:
            chosen = first + jnp.arange(_BLOCK)[:, None] == jnp.arange(size)
            return self.gram_times(chosen.astype(self.factor.dtype))

        return lax.map(strip, jnp.arange(0, size, _BLOCK)).reshape(-1, size)[:size]


def forms_scatter(n_rows: int, n_features: int) -> bool:
    """Whether a sparse table of this shape is solved from its scatter, or by products alone."""
    return n_features <= min(n_rows, 4096)


def row_range(x: Any, span: slice) -> Any:
    """``x[span]`` without copying the entries."""
    ends = x.indptr[span.start : span.stop + 1]
    part = csr_array((len(ends) - 1, x.shape[1]), dtype=x.dtype)
    entries = slice(ends[0], ends[-1])
    part.data, part.indices, part.indptr = x.data[entries], x.indices[entries], ends - ends[0]
    return part


def _tile_size(n_rows: int) -> int:
    count = min(-(-n_rows // _TILE_ROWS), _MAX_TILES)
    return placement.round_up(-(-n_rows // count), 8)


def each_tile(x: Any, work: Callable[[Any, slice], Result]) -> list[Result]:
    """``work(rows, span)`` of each tile, in threads: SciPy's loops release the interpreter."""
    spans = placement.chunks(x.shape[0], _tile_size(x.shape[0]))
    of_tile = np.errstate(all="ignore")(lambda at: work(row_range(x, spans[at]), spans[at]))
    return threads.each(of_tile, len(spans), threads.cores())


def dense_parts(x: Any) -> Iterator[np.ndarray]:
    spans = placement.chunks(x.shape[0], min(_DENSE_CELLS // x.shape[1], 8192))
    return (row_range(x, span).toarray() for span in spans)


def _with_data(x: Any, data: np.ndarray) -> Any:
    part = row_range(x, slice(0, x.shape[0]))
    part.data = data
    return part


def _indicators(codes: np.ndarray, values: np.ndarray, n_classes: int) -> Any:
    """A sparse (n, K) table with each row's value in the column of its class."""
    return csr_array((values, codes, np.arange(len(codes) + 1)), (len(codes), n_classes))


def _on_device(x: Any, shape: tuple[int, int], room: int, dtype: np.dtype) -> Any:
    # Importing this takes longer than many a dense fit.
    from jax.experimental.sparse import BCSR

    ends = np.pad(x.indptr, (0, shape[0] - x.shape[0]), mode="edge").astype(np.int32)
    entries = lengthened(x.data, room, dtype), lengthened(x.indices, room, ends.dtype)
    return BCSR(jax.device_put((*entries, ends)), shape=shape)


class SparseTable(Table):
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

    @property
    def n_present(self) -> ArrayLike:
        return np.int32(len(self._weights))

    def take(self, indices: Array) -> Array:
        chosen = self._x[self._positions.take(np.asarray(indices), mode="clip")]
        return jax.device_put(chosen.toarray().astype(self.dtype))

    def whole(self) -> Array:
        raise ValueError("This solver would make the sparse table dense. Use the default one.")

    def _dense_tiles(self, width: int) -> Iterator[Tile]:
        size = current().tile_rows(max(width, self.n_features), self.dtype.itemsize)
        for span in placement.chunks(self._x.shape[0], size):
            x = lengthened(row_range(self._x, span).toarray(), size, self.dtype)
            yield Tile(x, *(lengthened(v[span], size) for v in (self._weights, self._labels)))

    def fold(self, step: Partial, carry: Carry, width: int = 0) -> Carry:
        for tile in self._dense_tiles(width):
            carry = jax.block_until_ready(_call(step, (carry, tile)))
        return carry

    def sum(self, term: Partial, width: int = 0) -> Any:
        terms = (jax.block_until_ready(_call(term, (t,))) for t in self._dense_tiles(width))
        return reduce(lambda *pair: _call(Partial(add_trees), pair), terms)

    def _sums(self, n_classes: int) -> tuple[np.ndarray, np.ndarray]:
        """Each class's weighted column sums, and all classes' sums of squares."""

        def sums(part: Any, span: slice) -> np.ndarray:
            weights, data = self._weights[span].astype(FLOAT64), part.data.astype(FLOAT64)
            shares = _indicators(self._codes[span], weights, n_classes)
            if n_classes <= _FEW_CLASSES:
                firsts = _with_data(part, data).T @ shares.toarray()
            else:
                firsts = (shares.T.tocsr() @ _with_data(part, data)).toarray().T
            squares = _with_data(part, np.square(data, out=data)).T @ weights
            return np.column_stack([firsts, squares])

        total = np.sum(each_tile(self._stored, sums), axis=0).T
        return total[:-1], total[-1]

    def _centre(self, steps: np.ndarray) -> None:
        """Store the rows less these further ``steps`` (K, d) toward their class's mean."""
        self._shift = (self._shift + steps).astype(self._x.dtype).astype(FLOAT64)
        member = _indicators(self._codes, np.ones(len(self._codes), self.dtype), len(steps))
        self._stored = self._x - member @ csr_array(self._shift.astype(self.dtype))

    def _cross_product(self, unit: np.ndarray) -> np.ndarray:
        x, roots = self._stored, np.sqrt(self._weights.astype(FLOAT64))
        total = np.zeros((self.n_features, self.n_features))
        dense = x.nnz > _DENSE_SHARE * x.shape[0] * x.shape[1]
        size = current().tile_rows(self.n_features, 8) if dense else x.shape[0]
        for span in placement.chunks(x.shape[0], size):
            part = row_range(x, span)
            weighted = np.repeat(roots[span], np.diff(part.indptr))
            z = _with_data(part, part.data * weighted / unit[part.indices])
            z = z.toarray() if dense else z
            total += z.T @ z if dense else (z.T.tocsr() @ z).toarray()
        return total

    @np.errstate(all="ignore")
    def moments(self, n_classes: int = 1, diagonal: bool = False) -> Moments:
        # Means are taken off after the sums, in float64, and only where they are not large.
        self._codes = self._labels if n_classes > 1 else np.zeros(len(self._labels), np.int32)
        counts = np.bincount(self._codes, self._weights, n_classes)[:, None]
        for remaining in reversed(range(_CENTRING_ROUNDS)):
            firsts, raw = self._sums(n_classes)
            offsets = np.where(counts > 0, firsts / counts, 0)
            squares = raw - np.sum(firsts * offsets, axis=0)
            # A class that lies so far from zero has few zeros, so centring adds few entries.
            far = firsts * offsets > MAX_STDS_FROM_ZERO**2 * np.maximum(squares, 0)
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
        arrays: Any = jax.device_put(tuple(part.astype(self.dtype, copy=False) for part in parts))
        totals, _, status = self.class_counts(n_classes)
        if not int(status) and not np.isfinite(means).all():
            status = np.int32(Status.NON_FINITE)  # type: ignore[assignment]
        return Moments(totals, *arrays, status, self.data_eps)  # type: ignore[call-arg]

    @cached_property
    def _tiles(self) -> tuple[SparseTile, ...]:
        x, size = self._stored, _tile_size(self._x.shape[0])
        most = np.diff(x.indptr[::size], append=x.nnz).max()
        room, shape = placement.round_up(int(most) + 1, 4), (size, self.n_features)

        def tile(part: Any, span: slice) -> SparseTile:
            vectors = (np.sqrt(self._weights[span]), self._codes[span])
            rows = _on_device(part, shape, room, self.dtype)
            columns = _on_device(part.T.tocsr(), shape[::-1], room, self.dtype)
            return SparseTile(
                rows, columns, *jax.device_put([lengthened(v, size) for v in vectors])
            )

        return tuple(each_tile(x, tile))

    @np.errstate(all="ignore")
    def centred(self, frame: Frame) -> Any:
        centres, unit, drift, factor = map(np.asarray, frame)
        offsets = ((centres - self._shift) + drift * unit).astype(self.dtype)
        return SparseCentred(self._tiles, *jax.device_put((offsets, factor / unit)))

    @property
    def forms_scatter(self) -> bool:
        return forms_scatter(self.n_rows, self.n_features)

    def residuals(self, moments: Moments) -> SparseCentred:
        host = placement.to_host(moments, copy=False)
        return self.centred(Frame.of(host, np.ones_like(host.unit)))  # type: ignore[arg-type]


@jit
def _call(function: Partial, arguments: tuple[Any, ...]) -> Any:
    return function(*arguments)
