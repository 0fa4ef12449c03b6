"""Fit the members of a batch, or of a stack of streams, in groups that share one program."""

from dataclasses import replace
from functools import cache
from typing import Any

import jax
import numpy as np

from jdimred._numerics.models import FATAL
from jdimred._runtime import batches, executor
from jdimred._runtime.batches import Batch
from jdimred._runtime.executor import Dataset, Group
from jdimred._runtime.method import Job
from jdimred.estimators import _streams
from jdimred.estimators._base import Estimator, Schema
from jdimred.estimators._streams import Stream, Summariser
from jdimred.estimators.batched import members as reading
from jdimred.estimators.batched.index import Index
from jdimred.estimators.batched.members import Members, count_present

# A stack compiles for one shape only, so it can afford buckets that pad less.
STACKED_STEPS = 8


def _group_of(results: list[Any], members: np.ndarray) -> Group:
    return Group(batches.stack(results), members, np.arange(len(members)))


def _plan(template: Estimator, members: Members, schema: Schema) -> list[tuple[Job, np.ndarray]]:
    """The distinct jobs, each with the members that take it."""
    if members.stacked:
        steps = None if isinstance(members.xs, jax.Array) else STACKED_STEPS
        return [(template._job(int(members.shapes[0, 0]), schema, steps), members.usable)]

    @cache
    def job_for(n_rows: int, n_features: int) -> Job:
        return template._job(n_rows, replace(schema, n_features=n_features), 1)

    members.attempt(lambda index: template._check_size(*members.shapes[index].tolist()))
    plans: dict[Any, tuple[Job, list[int]]] = {}
    for index in members.usable.tolist():
        job = job_for(*members.shapes[index].tolist())
        plans.setdefault((job.shape, job.settings.get("n_landmarks")), (job, []))[1].append(index)
    return [(job, np.array(served)) for job, served in plans.values()]


def _reviewed(
    template: Estimator, groups: list[Group], data: Any, names: Any, members: Members
) -> list[Group]:
    """The groups without the members that failed. Reasons and cautions go to ``members``."""
    usable, errors, cautions = [], members.errors, members.cautions
    for models, served, places in groups:
        statuses = np.asarray(models.status)[places]
        for status in set(statuses.tolist()) - {0}:
            alike = statuses == status
            if status & FATAL:
                failed = served[alike].tolist()
                errors |= {at: str(template._failure(status, data(at), names)) for at in failed}
                continue
            # Only the first member's text is ever shown.
            first = batches.take(models, int(places[alike][0])), data(int(served[alike][0]))
            if text := " ".join(text for _, text in template._cautions(*first, names)):
                cautions |= dict.fromkeys(served[alike].tolist(), text)
        if (kept := statuses & FATAL == 0).any():
            usable.append(Group(models, served[kept], places[kept]))
    if not usable:
        raise members.nothing_usable("fitted")
    return usable


def fit_groups(template: Estimator, members: Members, batch: Batch, schema: Schema) -> list[Group]:
    """Fit the usable members."""
    if np.any(members.shapes[:, 0] == members.shapes[:, 1]):
        members.attempt(lambda index: template._check_table(batch[index].x))
    groups: list[Group] = []
    if template._fits_alone:
        alone = members.attempt(lambda index: template._fit_alone(batch[index], schema))
        if (served := members.usable).size:
            groups = [_group_of([alone[at] for at in served], served)]
    elif members.usable.size:
        for job, served in _plan(template, members, schema):
            job.require_memory()
            groups += executor.settle(job, served, lambda job, at: batches.fit(job, batch, at))
    return _reviewed(template, groups, batch.__getitem__, schema.names, members)


def _stacked(groups: list[Group], size: int) -> Any:
    """The moments of all members, which are empty for those in no group."""

    def stack(*leaves: Any) -> np.ndarray:
        out = np.zeros((size, *leaves[0].shape[1:]), leaves[0].dtype)
        for group, leaf in zip(groups, leaves, strict=True):
            out[group.members] = np.asarray(leaf)[group.places]
        return out

    summary = jax.tree.map(stack, *(group.models for group in groups))
    return replace(summary, unit=np.where(summary.unit > 0, summary.unit, 1))


def with_chunks(
    stream: Stream | None, template: Any, members: Members, ys: Any, sample_weight: Any
) -> Stream:
    """The stream after one more chunk for each member. A bad chunk adds nothing, but an error."""
    known = stream and (stream.schema.n_features, stream.schema.names)
    members.require(*known or members.common_columns())
    reader = Summariser(template._method, precise=True)
    weights = reading.read_weights(members, sample_weight)
    labels = reading.read_labels(members, ys, weights, reader._target_kind(ys))
    batch, schema = reading.encoded(members, labels, weights, reader, ys)
    summary = _stacked(fit_groups(reader, members, batch, schema), len(members))
    return _streams.joined(stream, Stream(summary, count_present(members, batch), schema))


def stream_of_fitted(stack: Any) -> Stream:
    """The stream that continues the fits of a `Stack`."""
    served, size = np.concatenate([group.members for group in stack.groups]), len(stack.n_outputs)
    streams = [stack.member(index, own_classes=False)._stream_so_far() for index in served]
    n_rows = np.zeros(size, np.int64)
    n_rows[served] = [stream.n_rows for stream in streams]
    summary = _stacked([_group_of([stream.summary for stream in streams], served)], size)
    return Stream(summary, n_rows, streams[0].schema)


def solve_streams(template: Estimator, stream: Stream, index: Index) -> tuple[list[Group], Members]:
    """The models, and the members with their problems."""
    schema, members = stream.schema, Members(index, [], np.zeros((len(index), 2), int))
    members.attempt(lambda at: template._check_size(int(stream.n_rows[at]), schema.n_features))
    groups = _streams.solve(template, stream, members.usable) if members.usable.size else []

    def data(index: int) -> Dataset:
        return _streams.stand_in(batches.take(stream.summary, index), schema.dtype)

    return _reviewed(template, groups, data, schema.names, members), members
