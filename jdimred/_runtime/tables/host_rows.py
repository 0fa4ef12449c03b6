"""A large host table, fed to the device in windows of one fixed shape."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jdimred._numerics import hardware
from jdimred._numerics.sampling import spread_rows
from jdimred._numerics.tables.rows import Carry, Rows, Tile, adding
from jdimred._runtime import buckets, calls, threads
from jdimred._runtime.placement import ALIGNMENT, AnyArray, aligned_empty, storage_dtype
from jdimred._runtime.tables import blocks

_WINDOW_BYTES = 32 << 20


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

    def table(self) -> Array:
        n_rows, n_features = self.shape
        if self.by_column:
            return jnp.reshape(self.cells, (n_features, -1))[:, :n_rows].T
        run = lax.dynamic_slice_in_dim(
            self.cells, self.lead, n_rows * n_features, allow_negative_indices=False
        )
        return run.reshape(self.shape)


def _full_window(x: np.ndarray, width: int = 0) -> int:
    itemsize = max(storage_dtype(x).itemsize, 4)
    transferable = buckets.round_up(max(_WINDOW_BYTES // (2 * itemsize * x.shape[1]), 256))
    return min(hardware.tile_rows(max(width, x.shape[1]), itemsize), transferable)


def is_large(x: np.ndarray) -> bool:
    return x.shape[0] > _full_window(x)


def window_rows(x: np.ndarray, width: int = 0) -> int:
    """The rows in a window of ``x``, for a step that makes arrays ``width`` wide."""
    size = _full_window(x, width)
    if len(x) <= size:
        return buckets.round_up(len(x), 2)
    # The last window is mostly repeats, which shows if there are few.
    few = hardware.on_cpu() and len(x) < 4 * size
    return max(size // 4, min(size, 1024)) if few else size


def _starts(n_rows: int, size: int) -> list[int]:
    """Where windows start. The last is moved back to fit, and so repeats some rows."""
    return [min(start, n_rows - size) for start in range(0, n_rows, size)]


def _readable_in_place(x: np.ndarray) -> bool:
    return x.flags.c_contiguous and x.flags.aligned and x.dtype == storage_dtype(x)


def _window(x: np.ndarray, start: int, size: int) -> Window:
    dtype, shape = storage_dtype(x), (size, x.shape[1])
    slack = ALIGNMENT // dtype.itemsize if hardware.on_cpu() else 0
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
        columns = buckets.padded(part.T, (x.shape[1], size + slack))
        return Window(columns.reshape(-1), np.int32(0), shape, True)
    run = aligned_empty((length + slack,), dtype)
    buckets.fill(run[:length].reshape(shape), part)
    return Window(run, np.int32(0), shape, False)


def _tile(window: Window, weights: Array, labels: Array) -> Tile:
    return Tile(window.table().astype(weights.dtype), weights, labels)


def _step(step: Partial, carry: Carry, part: tuple[Window, Array, Array]) -> Carry:
    return step(carry, _tile(*part))


def _zeros_like_term(term: Partial, part: tuple[Window, Array, Array]) -> Any:
    return jax.tree.map(jnp.zeros_like, term(_tile(*part)))


def _add(a: Carry, b: Carry) -> Carry:
    return jax.tree.map(jnp.add, a, b)


def _placed(arrays: Any) -> Any:
    # On a CPU a compiled call takes host arrays several times faster than `device_put` does.
    return arrays if hardware.on_cpu() else jax.device_put(arrays)


@cache
def _spread_shares(count: int) -> np.ndarray:
    return (np.arange(count) + np.random.default_rng(0).random(count)) / count


class HostRows(Rows):
    """`Rows` whose passes are Python loops over compiled steps.

    No step's shape depends on the row count, and memory beyond the table is a few windows,
    unless the device has room to keep them between passes. ``weights`` and ``labels`` are
    padded to a bucket.
    """

    def __init__(self, x: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        self.x, self.host_labels, self.host_weights = x, labels, weights
        free = hardware.on_cpu() and _readable_in_place(x)
        self._keeps = free or x.size * storage_dtype(x).itemsize <= hardware.spare_memory()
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
        return self.x.shape[1]

    @property
    def source_dtype(self) -> np.dtype:
        return storage_dtype(self.x)

    @property
    def n_present(self) -> ArrayLike:
        return np.int32(np.count_nonzero(self.host_weights[: len(self.x)] != 0))

    def take(self, indices: ArrayLike) -> Array:
        chosen = self.x[np.minimum(np.asarray(indices), len(self.x) - 1)]
        return _placed(chosen.astype(self.dtype, copy=False))

    def sample(self, count: int, key: Array | None, weights: Array) -> tuple[Array, Array]:
        indices = np.asarray(spread_rows(weights, count, key))
        return self.take(indices), _placed(self.host_labels[indices])

    def glance(self, count: int) -> tuple[Array, Array]:
        # Drawing by weight takes several passes over the weights.
        indices = (_spread_shares(count) * len(self.x)).astype(int)
        if not self.host_weights[indices].all():
            return self.sample(count, None, self.weights)
        return self.take(indices), _placed(self.host_labels[indices])

    def whole(self) -> Array:
        return jax.device_put(buckets.padded(self.x, (self.n_rows, self.n_features), self.dtype))

    def _part(self, index: int, size: int) -> tuple[Window, Array, Array]:
        if (index, size) in self._kept:
            return self._kept[index, size]
        start = max(min(index * size, len(self.x) - size), 0)
        weights, labels = (
            buckets.padded(vector[start : start + size], (size,), vector.dtype)
            for vector in (self.host_weights, self.host_labels)
        )
        weights[: index * size - start] = 0
        part: Any = _window(self.x, start, size), weights, labels
        part = _placed(part)
        if self._keeps:
            self._kept[index, size] = part
        return part

    def _fold(self, step: Partial, carry: Any, size: int, indices: Iterable[int]) -> Any:
        advance = calls.jit(_step, donate_argnums=1)
        for index in indices:
            carry = advance(step, carry, self._part(index, size))
            if hardware.on_cpu() or not self._keeps:
                # Dispatch runs ahead of the device, and would pile up copies.
                jax.tree.leaves(carry)[0].block_until_ready()
        return carry

    def fold(self, step: Partial, carry: Carry, width: int = 0) -> Carry:
        size = window_rows(self.x, width)
        return self._fold(step, carry, size, range(-(-len(self.x) // size)))

    def sum(self, term: Partial, width: int = 0) -> Any:
        size = window_rows(self.x, width)
        # One lane's products keep the device busy while another prepares its window.
        count, lanes = -(-len(self.x) // size), 2 if hardware.on_cpu() else 4
        if self._keeps and not hardware.on_cpu():
            # Transfers overlap only if all are under way before anything waits for one.
            for index in range(count):
                self._part(index, size)
        first = self._part(0, size)

        def lane(indices: Iterable[int]) -> Any:
            return self._fold(adding(term), calls.jit(_zeros_like_term)(term, first), size, indices)

        sums = threads.in_lanes(lane, count, lanes)
        return reduce(calls.jit(_add, donate_argnums=0), sums)


def _on_window(model: Any, window: Window, function: Callable[[Any, Array], Array]) -> Array:
    return function(model, window.table())


def map_windows(
    function: Callable[[Any, Array], Array], model: Any, x: np.ndarray, dtype: np.dtype
) -> np.ndarray:
    """``function(model, x)`` window by window, with real results in ``dtype``."""
    size, model = window_rows(x), jax.device_put(model)
    out: np.ndarray | None = None
    pending: list[tuple[int, Array]] = []
    starts = _starts(len(x), size)
    for start in starts:
        result = calls.call(
            _on_window, model, _window(x, start, size), settings={"function": function}
        )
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
