"""A large host table, fed to the device in windows of one fixed shape."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial, reduce
from types import SimpleNamespace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jdimred._numerics.indexing import sliced
from jdimred._numerics.moments import Moments, Tile, cancellation_level, class_centres, from_sums
from jdimred._numerics.stages import jit
from jdimred._numerics.table import Carry, Centred, Frame, Table, add_trees, adding
from jdimred._numerics.tuning import current
from jdimred._tables import blocks, placement, threads
from jdimred._tables.placement import (
    AnyArray,
    aligned_empty,
    device_memory,
    storage_dtype,
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Window:
    """Consecutive rows as a flat run of cells, which begin at ``lead``.

    The CPU backend reads host memory in place only from a 64-byte boundary, where a row rarely
    starts. So the run starts at the boundary before the first row.
    """

    cells: AnyArray
    lead: ArrayLike
    shape: tuple[int, int] = field(metadata={"static": True})
    by_column: bool = field(metadata={"static": True})
    n_padding: int = field(default=0, metadata={"static": True})

    def table(self) -> Array:
        n_rows, n_features = self.shape
        if self.by_column:
            return jnp.reshape(self.cells, (n_features, -1))[:, :n_rows].T
        run = sliced(self.cells, self.lead, n_rows * n_features)
        return run.reshape(self.shape)


class _SideBySide:
    """Two tables as one, whose rows are joined only as they are read."""

    flags = SimpleNamespace(c_contiguous=False)

    def __init__(self, x: np.ndarray, y: np.ndarray, dtype: np.dtype):
        self.parts, self.dtype, self.shape = (x, y), dtype, (len(x), x.shape[1] + y.shape[1])
        self.size, self.itemsize = x.size + y.size, dtype.itemsize
        self.nbytes, self.strides = self.size * self.itemsize, (self.shape[1], 1)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        return np.hstack([part[rows] for part in self.parts], dtype=self.dtype)


def _starts(n_rows: int, size: int) -> list[int]:
    """Where windows start. The last is moved back to fit, and so repeats some rows."""
    return [min(start, n_rows - size) for start in range(0, n_rows, size)]


def _readable_in_place(x: np.ndarray) -> bool:
    return x.flags.c_contiguous and x.flags.aligned and x.dtype == storage_dtype(x)


def _window(x: np.ndarray, start: int, size: int) -> Window:
    dtype, shape = storage_dtype(x), (size, x.shape[1])
    slack = placement.ALIGNMENT // dtype.itemsize if current().on_host else 0
    length = size * x.shape[1]
    if _readable_in_place(x):
        first = start * x.shape[1]
        lead = (x.ctypes.data // dtype.itemsize + first) % slack if slack else 0
        if lead <= first and first - lead + length + slack <= x.size:
            run = x.reshape(-1)[first - lead : first - lead + length + slack]
            return Window(run, np.int32(lead), shape, False)
    part = x[start : start + size]
    if blocks.lies_by_column(x):
        # A DataFrame's cells lie by column. Copy them so, and let the device transpose. Columns
        # a power of two apart would all compete for the same cache lines.
        columns = placement.padded(part.T, (x.shape[1], size + slack))
        return Window(columns.reshape(-1), np.int32(0), shape, True)
    run = aligned_empty((length + slack,), dtype)
    placement.fill(run[:length].reshape(shape), part)
    return Window(run, np.int32(0), shape, False)


def _tile(window: Window, weights: Array, labels: Array) -> Tile:
    x = jnp.pad(window.table(), ((0, 0), (0, window.n_padding)))
    return Tile(x.astype(weights.dtype), weights, labels)


@partial(jit, donated="carry")
def _step(step: Partial, carry: Carry, part: tuple[Window, Array, Array]) -> Carry:
    return step(carry, _tile(*part))


@jit
def _zeros_like_term(term: Partial, part: tuple[Window, Array, Array]) -> Any:
    return jax.tree.map(jnp.zeros_like, term(_tile(*part)))


@jit
def _judged_moments(
    counts: Array, centres: Array, unit: Array, sums: Any, status: Array, data_eps: float
) -> tuple[Moments, Array]:
    found = from_sums(counts, centres, unit, sums, status, data_eps)
    return found, cancellation_level(found, centres)


_add = jit(add_trees, donated="a")


def _placed(arrays: Any) -> Any:
    # On a CPU a compiled call takes host arrays several times faster than `device_put` does.
    return arrays if current().on_host else jax.device_put(arrays)


def _spare_memory() -> int:
    """Bytes of the device that may hold a copy of a host table between passes."""
    found = device_memory()
    return (found["bytes_limit"] - found["bytes_in_use"]) // 2 if found else 256 << 20


@cache
def _even_shares(count: int) -> np.ndarray:
    return (np.arange(count) + np.random.default_rng(0).random(count)) / count


class HostTable(Table):
    """`Table` whose passes are Python loops over compiled steps.

    No step's shape depends on the row count, and memory beyond the table is a few windows,
    unless the device has room to keep them between passes. ``weights`` and ``labels`` are
    padded to a bucket, and zeros stand in for any of the ``n_features`` that ``x`` lacks.
    """

    def __init__(
        self, x: np.ndarray, labels: np.ndarray, weights: np.ndarray, n_features: int = 0
    ) -> None:
        self.x, self.host_labels, self.host_weights = x, labels, weights
        self.n_padding = max(n_features - x.shape[1], 0)
        free = current().on_host and _readable_in_place(x)
        self._keeps = free or x.size * storage_dtype(x).itemsize <= _spare_memory()
        self._kept: dict[tuple[int, int], tuple[Window, Array, Array]] = {}

    @cached_property
    def weights(self) -> Array:  # type: ignore[override]
        return jax.device_put(self.host_weights)

    @cached_property
    def labels(self) -> Array:  # type: ignore[override]
        return jax.device_put(self.host_labels)

    @property
    def n_rows(self) -> int:
        return len(self.host_weights)

    @property
    def dtype(self) -> np.dtype:
        return self.host_weights.dtype

    @property
    def n_features(self) -> int:
        return self.x.shape[1] + self.n_padding

    def widened(self, array: np.ndarray, n_axes: int = 1) -> np.ndarray:
        """``array`` with the padding of the columns on its last axes."""
        shape = array.shape[:-n_axes] + (self.n_features,) * n_axes
        return placement.padded(array, shape) if self.n_padding else array

    @property
    def source_dtype(self) -> np.dtype:
        return storage_dtype(self.x)

    @property
    def n_present(self) -> ArrayLike:
        return np.int32(np.count_nonzero(self.host_weights[: len(self.x)] != 0))

    def take(self, indices: ArrayLike) -> Array:
        chosen = self.x[np.minimum(np.asarray(indices), len(self.x) - 1)]
        return _placed(self.widened(chosen.astype(self.dtype, copy=False)))

    def sample(
        self, count: int, key: Array | None = None, once: bool = False
    ) -> tuple[Array, Array]:
        indices = np.asarray(self.draw(count, key, once))
        return self.take(indices), _placed(self.host_labels[indices])

    def sample_rows(self, count: int) -> tuple[Array, Array]:
        # Drawing by weight takes several passes over the weights.
        indices = (_even_shares(count) * len(self.x)).astype(int)
        if not self.host_weights[indices].all():
            return self.sample(count)
        return self.take(indices), _placed(self.host_labels[indices])

    def moments(self, n_classes: int = 1, diagonal: bool = False) -> Moments:
        """The first pass reads only a sample, unless the second shows that to be too rough."""
        counts, first, status = self.class_counts(n_classes)
        # Enough rows to place each class within a standard deviation of its mean.
        size = next((size for size in (32, 64) if size**2 >= self.n_rows), 256)
        sample = self.sample_rows(max(size, min(4 * n_classes, 2048)))
        centres, unit = class_centres(*sample, self.take(first))
        for _ in range(2):
            sums = self.sums_about(centres, unit, diagonal)
            found, fault = _judged_moments(counts, centres, unit, sums, status, self.data_eps)
            if (level := int(np.asarray(fault))) != 1:
                break
            centres = found.means
        return super().moments(n_classes, diagonal) if level else found

    def with_target(self) -> Self:
        y = self.host_labels[: len(self.x)].reshape(len(self.x), -1)
        joined: Any = _SideBySide(self.x, y, np.promote_types(storage_dtype(self.x), self.dtype))
        if self.n_rows < joined.shape[1] or joined.nbytes <= current().block_bytes:
            joined = joined[:]
        return type(self)(joined, np.zeros(self.n_rows, np.int32), self.host_weights)

    def without_columns(self, unwanted: ArrayLike) -> Self:
        if not np.any(unwanted):
            return self
        return type(self)(np.where(unwanted, 0, self.x), self.host_labels, self.host_weights)

    def centred(self, frame: Frame) -> Centred:
        return Centred(self, frame, narrow=current().on_host)

    def whole(self) -> Array:
        return jax.device_put(placement.padded(self.x, (self.n_rows, self.n_features), self.dtype))

    def _part(self, index: int, size: int) -> tuple[Window, Array, Array]:
        return self._kept.get((index, size)) or self._send(index, size)

    def _send(self, index: int, size: int) -> tuple[Window, Array, Array]:
        start = max(min(index * size, len(self.x) - size), 0)
        vectors = (self.host_weights[start : start + size], self.host_labels[start : start + size])
        weights, labels = (placement.lengthened(vector, size) for vector in vectors)
        weights[: index * size - start] = 0
        window = replace(_window(self.x, start, size), n_padding=self.n_padding)
        part = _placed((window, weights, labels))
        if self._keeps:
            self._kept[index, size] = part
        return part

    def _fold(self, step: Partial, carry: Any, size: int, indices: Iterable[int]) -> Any:
        for index in indices:
            carry = _step(step, carry, self._part(index, size))
            if current().on_host or not self._keeps:
                # Dispatch runs ahead of the device, and would pile up copies.
                jax.tree.leaves(carry)[0].block_until_ready()
        return carry

    def fold(self, step: Partial, carry: Carry, width: int = 0) -> Carry:
        size = placement.window_rows(self.x, width)
        return self._fold(step, carry, size, range(-(-len(self.x) // size)))

    def sum(self, term: Partial, width: int = 0) -> Any:
        size = placement.window_rows(self.x, width)
        # One lane's products keep the device busy while another prepares its window.
        count, workers = -(-len(self.x) // size), current().windows_in_flight
        first, sent = self._part(0, size), [threading.Event() for _ in range(count)]

        def send_ahead() -> None:
            try:
                for index in range(count):
                    self._part(index, size)
                    sent[index].set()
            finally:
                for event in sent:
                    event.set()

        # Transfers overlap only if the thread that starts them never waits for a sum.
        sender = threads.started(send_ahead) if self._keeps and not current().on_host else None

        def worker(indices: Iterable[int]) -> Any:
            ready = (index for index in indices if not sender or sent[index].wait())
            return self._fold(adding(term), _zeros_like_term(term, first), size, ready)

        sums = threads.in_workers(worker, count, workers)
        return reduce(_add, sums)


@jit
def _on_window(model: Any, window: Window, function: Callable[[Any, Array], Array]) -> Array:
    return function(model, window.table())


def map_windows(function: Any, model: Any, x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """``function(model, x)`` window by window, with real results in ``dtype``."""
    size, model = placement.window_rows(x), jax.device_put(model)
    if current().on_host:
        # The last window is mostly repeats, which a model of many basis rows would feel.
        size = min(size, max(placement.power_of_four(len(x) // 16), 256))
    out: np.ndarray | None = None
    pending: list[tuple[int, Array]] = []
    starts = _starts(len(x), size)
    for start in starts:
        result = _on_window(model, _window(x, start, size), function)
        pending.append((start, result))
        if out is None:
            real = result.dtype.kind == "f"
            out = np.empty((len(x), *result.shape[1:]), dtype if real else result.dtype)
        # A few windows stay in flight, so that copying overlaps with computing.
        while len(pending) > (0 if start == starts[-1] else 3):
            at, done = pending.pop(0)
            with np.errstate(over="ignore"):
                out[at : at + size] = done
    assert out is not None
    return out
