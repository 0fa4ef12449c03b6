"""Run a core function on many tables, in chunks of one shape that fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jdimred._numerics import hardware
from jdimred._runtime import buckets, calls, placement, single, threads
from jdimred._runtime.placement import AnyArray
from jdimred._runtime.single import Dataset, Job
from jdimred._runtime.tables import host_rows, shards

PerMember = AnyArray | Sequence[np.ndarray]


@dataclass(frozen=True)
class Batch:
    """Tables with optional codes and weights: each a stack, or a sequence if ragged."""

    xs: PerMember
    labels: PerMember | None = None
    weights: PerMember | None = None

    def __getitem__(self, index: int) -> Dataset:
        parts = (self.labels, self.weights)
        labels, weights = (None if part is None else np.asarray(part[index]) for part in parts)
        with placement.precision(placement.FLOAT64):
            spread = shards.is_spread(self.xs)
            x = shards.member(self.xs, index) if spread else self.xs[index]  # type: ignore[arg-type]
            return Dataset(x, labels, weights)


def like_member(xs: PerMember, index: int) -> AnyArray:
    """Something with the dtype and place of a member, without slicing a device array."""
    return xs if isinstance(xs, jax.Array) else xs[index]


def take(tree: Any, indices: Any) -> Any:
    """The members of a stacked tree at ``indices``."""
    with placement.precision(placement.FLOAT64):
        return jax.tree.map(lambda leaf: leaf[indices], tree)


def _gather(
    parts: PerMember, indices: np.ndarray, shape: tuple[int, ...], dtype: np.dtype
) -> AnyArray:
    """The members at ``indices`` as one stack. Host members are padded to ``shape``."""
    if isinstance(parts, jax.Array):
        return parts if np.array_equal(indices, np.arange(len(parts))) else parts[indices]
    out = placement.aligned_empty((len(indices), *shape), dtype)
    if isinstance(parts, np.ndarray):
        run = np.array_equal(indices, indices[0] + np.arange(len(indices)))
        buckets.fill(out, parts[indices[0] : indices[-1] + 1] if run else parts[indices])
    else:
        for place, index in zip(out, indices, strict=True):
            buckets.fill(
                place, np.zeros((0,) * len(shape)) if parts[index] is None else parts[index]
            )
    return out


def _chunk_bytes(on_device: bool) -> int:
    return (4 << 20) if hardware.on_cpu() else (512 << 20 if on_device else 32 << 20)


def in_chunks(
    compute: Callable[[np.ndarray], Any], n_members: int, member_bytes: int, on_device: bool
) -> Any:
    """Join ``compute(positions)`` over runs of equal length. The last repeats its end."""
    budget = _chunk_bytes(on_device)
    most = buckets.round_up(max(budget // (2 * member_bytes), 1))
    size = min(n_members if on_device else buckets.round_up(n_members), most)
    if n_members > size:
        # Even chunks, so that the last is not mostly padding.
        size = buckets.round_up(-(-n_members // -(-n_members // size)), 4)
    results: list[Any] = [None] * -(-n_members // size)

    # Host data goes to all devices in turn, unless the caller has chosen one.
    chosen = jax.default_device.value
    devices = [chosen] if on_device or chosen is not None else jax.local_devices()

    def work(chunks: Iterator[int]) -> None:
        for chunk in chunks:
            with jax.default_device(devices[chunk % len(devices)] if len(devices) > 1 else chosen):
                result = compute(np.minimum(np.arange(size) + chunk * size, n_members - 1))
            results[chunk] = result if on_device else placement.to_host(result)

    # A member too large for the cache is large enough for XLA to spread over the cores.
    lanes = threads.cores() if member_bytes <= budget else 1
    lanes = -(-lanes // len(devices)) * len(devices)
    with threads.serial_lapack(hardware.on_cpu() and member_bytes <= budget):
        threads.in_lanes(work, len(results), 1 if on_device and not hardware.on_cpu() else lanes)
    if len(results) == 1 and size == n_members:
        return results[0]
    join = jax.numpy.concatenate if on_device else np.concatenate
    return jax.tree.map(lambda *leaves: join(leaves)[:n_members], *results)


def _storage(xs: PerMember, members: np.ndarray) -> np.dtype:
    if isinstance(xs, np.ndarray | jax.Array):
        return placement.storage_dtype(xs)
    return placement.storage_dtype(xs[members[0]])


def _one_by_one(xs: PerMember, index: int, dtype: np.dtype) -> bool:
    """Whether members need what only `single` does: narrowing, or reading in windows."""
    member = like_member(xs, index)
    large = isinstance(member, np.ndarray) and host_rows.is_large(member)
    return large or single.must_narrow(dtype)


def stack(results: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)


def _each_member(*data: Any, function: Any, keyword: str | None = None, **settings: Any) -> Any:
    """``function`` of each member in a device's stack. The last argument goes to ``keyword``."""

    def member(own: tuple[Any, ...]) -> Any:
        keyed = {keyword: own[-1]} if keyword else {}
        return function(*own[: len(own) - len(keyed)], **keyed, **settings)

    member_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(data)) // len(
        jax.tree.leaves(data)[0]
    )
    size = max(_chunk_bytes(True) // (2 * member_bytes), 1)
    return jax.lax.map(member, data, batch_size=size)


def _fit_spread(job: Job, xs: jax.Array, batch: Batch, dtype: np.dtype) -> Any:
    """Each device fits the members that it holds, and only the models are collected."""
    everyone, shape = np.arange(len(xs)), xs.shape[1:2]
    vectors = [
        None if part is None else _gather(part, everyone, shape, kind)
        for part, kind in ((batch.labels, _label_dtype(batch, dtype)), (batch.weights, dtype))
    ]
    data = (*job.arguments(xs, vectors[0]), vectors[1])
    settings = job.settings | {"function": job.fit, "keyword": "weights"}
    with placement.precision(dtype):
        return placement.to_host(shards.map_parts(_each_member, xs, data, settings=settings))


def _label_dtype(batch: Batch, dtype: np.dtype) -> np.dtype:
    given = (part for part in ([] if batch.labels is None else batch.labels) if part is not None)
    return single.label_dtype(next(given, None), dtype)


def fit(job: Job, batch: Batch, members: np.ndarray) -> Any:
    """The stacked models of ``members``, which all take this job."""
    xs, first = batch.xs, like_member(batch.xs, members[0])
    dtype, on_device = job.dtype(first), isinstance(xs, jax.Array)
    if _one_by_one(xs, members[0], dtype):
        return stack([single.fit(job, batch[index]) for index in members])
    if isinstance(xs, jax.Array) and shards.is_spread(xs):
        return take(_fit_spread(job, xs, batch, dtype), members)
    n_rows, storage, label_dtype = job.shape[0], _storage(xs, members), _label_dtype(batch, dtype)

    def chunk_weights(indices: np.ndarray) -> AnyArray | None:
        if batch.weights is not None:
            return _gather(batch.weights, indices, (n_rows,), dtype)
        if on_device:
            return None
        sizes = [xs.shape[1]] if isinstance(xs, np.ndarray) else [len(xs[i]) for i in indices]
        present = np.arange(n_rows) < np.array(sizes)[:, None]
        return np.broadcast_to(present, (len(indices), n_rows)).astype(dtype, order="C")

    def compute(positions: np.ndarray) -> Any:
        indices, labels = members[positions], batch.labels
        if labels is not None:
            labels = _gather(labels, indices, (n_rows,), label_dtype)
        arguments = job.arguments(_gather(xs, indices, job.shape, storage), labels)
        return job.run(arguments, chunk_weights(indices), stacked=True)

    with placement.precision(dtype), single.on_device_of(first):
        return in_chunks(compute, len(members), job.cells * dtype.itemsize, on_device)


def apply(
    function: Callable[..., Any],
    models: Any,
    places: np.ndarray,
    xs: PerMember,
    members: np.ndarray,
    shape: tuple[int, int],
    inverse: bool,
) -> AnyArray:
    """``function`` of the models at ``places`` and the tables at ``members``, stacked.

    Host tables are padded to ``shape``, and so the results have that many rows.
    """
    first, on_device = like_member(xs, members[0]), isinstance(xs, jax.Array)
    dtype, model_dtype = placement.result_dtype(first), single.model_dtype(models)
    if _one_by_one(xs, members[0], np.promote_types(dtype, model_dtype)):
        tables = (placement.resized(xs[index], 1, shape[1]) for index in members)
        singles = (
            single.apply(function, take(models, place), table, inverse)
            for place, table in zip(places, tables, strict=True)
        )
        return stack([placement.resized(result, 0, shape[0]) for result in singles])
    width = max(shape[1], single.widest(models, stacked=True))
    if on_device:
        xs = placement.resized(xs, 2, shape[1])  # type: ignore[arg-type]
    if isinstance(xs, jax.Array) and shards.is_spread(xs):
        # Members that these models do not serve borrow one, and their results are dropped.
        borrowed = np.full(len(xs), places[0])
        borrowed[members] = places
        data, settings = (take(models, borrowed), xs), {"function": function}
        with placement.precision(dtype, model_dtype):
            found = placement.cast(
                shards.map_parts(_each_member, xs, data, settings=settings), dtype
            )
        return found if len(members) == len(xs) else placement.to_numpy(found)[members]

    def compute(positions: np.ndarray) -> Any:
        whole = np.array_equal(places[positions], np.arange(len(models.status)))
        chunk = models if whole else take(models, places[positions])
        tables = _gather(xs, members[positions], shape, _storage(xs, members))
        return calls.call(function, chunk, tables, stacked=True)

    with placement.precision(dtype, model_dtype), single.on_device_of(first):
        size = shape[0] * width * dtype.itemsize
        return placement.cast(in_chunks(compute, len(members), size, on_device), dtype)
