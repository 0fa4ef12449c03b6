"""Fit the members of a batch in groups that share one compiled program."""

from collections import defaultdict
from typing import Any, NamedTuple

import jax
import numpy as np

from jdimred._runtime import batches, memory
from jdimred._runtime.batches import Batch
from jdimred._runtime.single import Job
from jdimred.core import FATAL
from jdimred.estimators._support.base import Estimator
from jdimred.estimators.batched.members import Members

# A stack compiles for one shape only, so it can afford buckets that pad less.
STACKED_STEPS = 8


class Group(NamedTuple):
    """Stacked models of one shape, and the place among them of each member that they serve."""

    models: Any
    members: np.ndarray
    places: np.ndarray


def _plan(template: Estimator, members: Members, n_classes: int) -> list[tuple[Job, np.ndarray]]:
    """The distinct jobs, each with the members that take it."""
    steps = None if isinstance(members.xs, jax.Array) else STACKED_STEPS if members.stacked else 1
    if members.stacked:
        n_rows, n_features = members.shapes[0].tolist()
        return [(template._job(n_rows, n_features, n_classes, steps), members.usable)]
    members.attempt(lambda index: template._check_size(*members.shapes[index].tolist()))
    by_shape = defaultdict(list)
    jobs: dict[Any, Job] = {}
    served: dict[Any, list[int]] = defaultdict(list)
    for index in members.usable.tolist():
        by_shape[tuple(members.shapes[index].tolist())].append(index)
    for (n_rows, n_features), indices in by_shape.items():
        job = template._job(n_rows, n_features, n_classes, steps)
        key = (job.shape, job.settings.get("n_landmarks"))
        jobs.setdefault(key, job)
        served[key] += indices
    return [(jobs[key], np.sort(served[key])) for key in jobs]


def fit_groups(
    template: Estimator, members: Members, batch: Batch, classes: Any, names: Any
) -> tuple[list[Group], dict[int, str]]:
    """Fit the usable members, refitting those that a stricter job may help."""
    if np.any(members.shapes[:, 0] == members.shapes[:, 1]):
        members.attempt(lambda index: template._check_table(batch[index].x))
    if template._fits_alone:
        alone = members.attempt(lambda index: template._fit_alone(batch[index], classes, names))
        served = members.usable
        stacked = batches.stack([alone[index] for index in served]) if served.size else None
        return [Group(stacked, served, np.arange(len(served)))] if served.size else [], {}
    groups: list[Group] = []
    cautions: dict[int, str] = {}
    n_classes = 0 if classes is None else len(classes)
    pending = _plan(template, members, n_classes) if members.usable.size else []
    while pending:
        job, served = pending.pop()
        like = batches.like_member(members.xs, served[0])
        memory.require(template._need(job), job.dtype(like))
        models = batches.fit(job, batch, served)
        statuses = np.asarray(models.status)
        done = statuses == 0
        for status in np.unique(statuses[~done]).tolist():
            places = np.flatnonzero(statuses == status)
            if again := template._retry(job, status, like):
                pending.append((again, served[places]))
            elif status & FATAL:
                for index in served[places].tolist():
                    members.errors[index] = template._failure(status, batch[index], names)
            else:
                done[places] = True
                # Only the first member's text is ever shown.
                first = batches.take(models, int(places[0])), batch[int(served[places[0]])]
                if text := " ".join(text for _, text in template._cautions(*first, names)):
                    cautions |= dict.fromkeys(served[places].tolist(), text)
        if done.any():
            groups.append(Group(models, served[done], np.flatnonzero(done)))
    return groups, cautions
