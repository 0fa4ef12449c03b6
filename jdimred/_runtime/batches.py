"""Run a core function on many tables, in chunks of one shape that fit in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from jdimred._numerics.tuning import current
from jdimred._runtime import executor, programs
from jdimred._runtime.driver import each
from jdimred._runtime.executor import Dataset, Group
from jdimred._runtime.method import Job
from jdimred._tables import placement, shards, threads
from jdimred._tables.placement import AnyArray

PerMember = AnyArray | Sequence[np.ndarray]
Shape = tuple[int, ...]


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
            sharded = shards.is_sharded(self.xs)
            x = shards.member(self.xs, index) if sharded else self.xs[index]  # type: ignore[arg-type]
            return Dataset(x, labels, weights)


def like_member(xs: PerMember, index: int) -> AnyArray:
    """Something with the dtype and place of a member, without slicing a device array."""
    return xs if isinstance(xs, jax.Array) else xs[index]


def take(tree: Any, indices: Any) -> Any:
    """The members of a stacked tree at ``indices``."""
    with placement.precision(placement.FLOAT64):
        return jax.tree.map(lambda leaf: leaf[indices], tree)


def _gather(parts: PerMember, indices: np.ndarray, shape: Shape, dtype: np.dtype) -> AnyArray:
    """The members at ``indices`` as one stack. Host members are padded to ``shape``."""
    if isinstance(parts, jax.Array):
        return parts if np.array_equal(indices, np.arange(len(parts))) else parts[indices]
    out = placement.aligned_empty((len(indices), *shape), dtype)
    if isinstance(parts, np.ndarray):
        run = np.array_equal(indices, indices[0] + np.arange(len(indices)))
        placement.fill(out, parts[indices[0] : indices[-1] + 1] if run else parts[indices])
    else:
        for place, index in zip(out, indices, strict=True):
            part = parts[index]
            placement.fill(place, np.zeros((0,) * len(shape)) if part is None else part)
    return out


def _chunk_bytes(on_device: bool) -> int:
    return current().device_chunk_bytes if on_device else current().chunk_bytes


def in_chunks(
    compute: Callable[[np.ndarray], Any],
    n_members: int,
    member_bytes: int,
    on_device: bool = False,
    least: int = 1,
) -> Any:
    """Join ``compute(positions)`` over runs of equal length. The last repeats its end."""
    budget = _chunk_bytes(on_device)
    most = placement.round_up(max(budget // (2 * member_bytes), 1))
    size = min(n_members if on_device else placement.round_up(max(n_members, least)), most)
    if n_members > size:
        # Even chunks, so that the last is not mostly padding.
        size = placement.round_up(-(-n_members // -(-n_members // size)), 4)
    # Host data goes to all devices in turn, unless the caller has chosen one.
    chosen = jax.default_device.value
    devices = [chosen] if on_device or chosen is not None else jax.local_devices()

    def of_chunk(chunk: int) -> Any:
        with jax.default_device(devices[chunk % len(devices)] if len(devices) > 1 else chosen):
            result = compute(np.minimum(np.arange(size) + chunk * size, n_members - 1))
        return result if on_device else placement.to_host(result)

    # A member too large for the cache is large enough for XLA to spread over the cores.
    workers = threads.cores() if member_bytes <= budget else 1
    workers = -(-workers // len(devices)) * len(devices)
    workers = 1 if on_device and not current().on_host else workers
    with threads.serial_lapack(current().on_host and member_bytes <= budget):
        results = each("Fits", of_chunk, -(-n_members // size), workers)
    if len(results) == 1 and size == n_members:
        return results[0]
    join = jax.numpy.concatenate if on_device else np.concatenate
    return jax.tree.map(lambda *leaves: join(leaves)[:n_members], *results)


def _storage(xs: PerMember, members: np.ndarray) -> np.dtype:
    if isinstance(xs, np.ndarray | jax.Array):
        return placement.storage_dtype(xs)
    return placement.storage_dtype(xs[members[0]])


def _one_by_one(xs: PerMember, index: int, dtype: np.dtype) -> bool:
    """Whether members need what only `executor` does: narrowing, or reading in windows."""
    member = like_member(xs, index)
    large = isinstance(member, np.ndarray) and placement.is_large(member)
    return large or executor.must_narrow(dtype)


def stack(results: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)


def _each_member(*data: Any, function: Any, keyword: str | None = None, **settings: Any) -> Any:
    """``function`` of each member in a device's stack. The last argument goes to ``keyword``."""

    def member(own: tuple[Any, ...]) -> Any:
        keyed = {keyword: own[-1]} if keyword else {}
        return function(*own[: len(own) - len(keyed)], **keyed, **settings)

    member_bytes = sum(leaf.nbytes // len(leaf) for leaf in jax.tree.leaves(data))
    size = max(_chunk_bytes(True) // (2 * member_bytes), 1)
    return jax.lax.map(member, data, batch_size=size)


def fit(job: Job, batch: Batch, members: np.ndarray) -> Any:
    """The stacked models of ``members``, which all take this job."""
    xs, dtype, on_device = batch.xs, job.dtype, isinstance(batch.xs, jax.Array)
    if _one_by_one(xs, members[0], dtype):
        return stack([executor.fit(job, batch[index]) for index in members])
    n_rows, storage = job.shape[0], _storage(xs, members)

    def targets(indices: np.ndarray) -> AnyArray | None:
        if batch.labels is None:
            return None
        like = np.asarray(batch.labels[members[0]])
        shape = (n_rows, *like.shape[1:])
        return _gather(batch.labels, indices, shape, executor.target_dtype(like, dtype))

    def weights(indices: np.ndarray) -> AnyArray | None:
        if batch.weights is not None:
            return _gather(batch.weights, indices, (n_rows,), dtype)
        if on_device:
            return None
        sizes = [xs.shape[1]] if isinstance(xs, np.ndarray) else [len(xs[i]) for i in indices]
        present = np.arange(n_rows) < np.array(sizes)[:, None]
        return np.broadcast_to(present, (len(indices), n_rows)).astype(dtype, order="C")

    def compute(positions: np.ndarray) -> Any:
        at = members[positions]
        tables = _gather(xs, at, job.shape, storage)
        return executor.run(job, tables, targets(at), weights(at), stacked=True)

    with placement.precision(dtype), executor.on_device_of(like_member(xs, members[0])):
        if not (isinstance(xs, jax.Array) and shards.is_sharded(xs)):
            size = job.cells * dtype.itemsize
            return in_chunks(compute, len(members), size, on_device, current().min_members)
        # Each device fits the members that it holds, and only the models are collected.
        everyone = np.arange(len(xs))
        data = (*job.arguments(xs, targets(everyone)), weights(everyone))
        settings = job.settings | {"function": job.method.core.fit, "keyword": "weights"}
        found = executor.map_parts(_each_member, xs, data, settings=settings)
        return take(placement.to_host(found), members)


def apply(function: Any, group: Group, xs: PerMember, shape: Shape, inverse: bool) -> AnyArray:
    """``function`` of a group's models and its members' tables, stacked.

    Host tables are padded to ``shape``, and so the results have that many rows.
    """
    models, members, places = group
    first, on_device = like_member(xs, members[0]), isinstance(xs, jax.Array)
    dtype, model_dtype = placement.result_dtype(first), executor.model_dtype(models)
    if _one_by_one(xs, members[0], np.promote_types(dtype, model_dtype)):
        tables = (placement.resized(xs[index], 1, shape[1]) for index in members)
        own = (take(models, place) for place in places)
        singles = map(partial(executor.apply, function, inverse=inverse), own, tables)
        return stack([placement.resized(result, 0, shape[0]) for result in singles])
    width = max(shape[1], executor.widest(models, stacked=True))
    if on_device:
        xs = placement.resized(xs, 2, shape[1])  # type: ignore[arg-type]
    if isinstance(xs, jax.Array) and shards.is_sharded(xs):
        # Members that these models do not serve borrow one, and their results are dropped.
        borrowed = np.full(len(xs), places[0])
        borrowed[members] = places
        data, settings = (take(models, borrowed), xs), {"function": function}
        with placement.precision(dtype, model_dtype):
            found = executor.map_parts(_each_member, xs, data, settings=settings)
            found = placement.cast(found, dtype)
        return found if len(members) == len(xs) else placement.to_numpy(found)[members]

    def compute(positions: np.ndarray) -> Any:
        whole = np.array_equal(places[positions], np.arange(len(models.status)))
        chunk = models if whole else take(models, places[positions])
        tables = _gather(xs, members[positions], shape, _storage(xs, members))
        return programs.call(function, chunk, tables, stacked=True)

    with placement.precision(dtype, model_dtype), executor.on_device_of(first):
        size = shape[0] * width * dtype.itemsize
        found = in_chunks(compute, len(members), size, on_device, current().min_members)
        return placement.cast(found, dtype)
