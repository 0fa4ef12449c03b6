"""Streams of many datasets, side by side."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jdimred._runtime import batches, placement
from jdimred._runtime.placement import FLOAT64
from jdimred.core import FATAL
from jdimred.estimators._support.base import Schema
from jdimred.estimators._support.streams import state
from jdimred.estimators._support.streams.single import Streaming
from jdimred.estimators._support.streams.state import Stream
from jdimred.estimators.batched import members as reading
from jdimred.estimators.batched.groups import Group, fit_groups
from jdimred.estimators.batched.members import Members


def _stacked(groups: list[Group], size: int) -> Any:
    """The moments of all members, which are empty for those in no group."""

    def stack(*leaves: Any) -> np.ndarray:
        out = np.zeros((size, *leaves[0].shape[1:]), leaves[0].dtype)
        for group, leaf in zip(groups, leaves, strict=True):
            out[group.members] = np.asarray(leaf)[group.places]
        return out

    summary = jax.tree.map(stack, *(group.models for group in groups))
    return replace(summary, unit=np.where(summary.unit > 0, summary.unit, 1))


def of_chunks(
    template: Streaming, members: Members, ys: Any, sample_weight: Any, n_features: int, names: Any
) -> Stream:
    """The stream of one chunk for each member. A bad chunk adds nothing, but an error."""
    reader = template._summariser(precise=True)
    batch, classes = reading.read_batch(members, ys, sample_weight, reader)
    groups = fit_groups(reader, members, batch, classes, names)[0]
    if not groups:
        raise ValueError(f"No chunk could be used. Dataset 0: {members.errors[0]}")
    schema = Schema(n_features, names, classes, members.dtype)
    return Stream(_stacked(groups, len(members)), reading.count_present(members, batch), schema)


def of_fitted(fitted: dict[int, Streaming], size: int) -> Stream:
    """The stream that continues these members' fits."""
    streams: list[Any] = [estimator._stream_so_far() for estimator in fitted.values()]
    served, n_rows = np.array(list(fitted)), np.zeros(size, np.int64)
    n_rows[served] = [stream.n_rows for stream in streams]
    summaries = batches.stack([stream.summary for stream in streams])
    summary = _stacked([Group(summaries, served, np.arange(len(served)))], size)
    return Stream(summary, n_rows, streams[0].schema)


def solve(
    template: Streaming, stream: Stream
) -> tuple[list[Group], dict[int, str], dict[int, str]]:
    """The models, why each member without one failed, and what the others should know."""
    schema, size = stream.schema, len(stream.n_rows)

    def compute(positions: np.ndarray) -> Any:
        summary, n_rows = batches.take((stream.summary, stream.n_rows), positions)
        return template._models_of(summary, n_rows, schema)

    member_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(stream.summary)) // size
    with placement.precision(FLOAT64):
        models = batches.in_chunks(compute, size, 4 * member_bytes, False)
    errors, cautions = {}, {}
    for index, status in enumerate(models.status.tolist()):
        try:
            template._check_size(int(stream.n_rows[index]), schema.n_features)
        except ValueError as error:
            errors[index] = str(error)
        if status and index not in errors:
            data = state.stand_in(batches.take(stream.summary, index), schema.dtype)
            if status & FATAL:
                errors[index] = template._failure(status, data, schema.names)
            elif found := template._cautions(batches.take(models, index), data, schema.names):
                cautions[index] = " ".join(text for _, text in found)
    served = np.delete(np.arange(size), list(errors))
    return [Group(models, served, served)] if served.size else [], errors, cautions
