"""Which estimators compiled programs can run, and which of them can share one."""

import copy
import numbers
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from sklearn import preprocessing
from sklearn.pipeline import Pipeline

from jdimred._numerics.models import FATAL, Status
from jdimred._runtime import programs
from jdimred._runtime.method import Job
from jdimred._tables import placement
from jdimred.estimators._base import ESTIMATORS, Estimator, Schema
from jdimred.estimators._problem import Problem
from jdimred.estimators.scaler import StandardScaler
from jdimred.experiments._passes import COUNT, Real, verb_of

# A few milliseconds, beside the second or two that another program would take to compile.
_CHEAP_PRODUCTS, _CHEAP_ROWS, _FEW_FOLDS = 1 << 27, 1024, 10


class NotCompiledError(Exception):
    """Only real estimators can run these steps on this table."""


def _takes_target(step: Estimator, problem: Problem) -> bool:
    """Whether the step would read ``y`` as the last step does."""
    kind = step._method.target
    if kind == "either" and problem.y is not None and problem.y.ndim == 1:
        weights = problem.weights if len(problem.y) == len(problem) else None
        classes = step._encode(problem.y, weights, problem.categories is not None)[0]
        kind = "numbers" if classes is None else "classes"
    return kind == "none" or kind == problem.kind


def steps_of(estimator: Any, problem: Problem) -> list[Estimator]:
    """The steps that a compiled program has to run for this estimator."""
    steps = [estimator]
    if isinstance(estimator, Pipeline):
        steps = [step for _, step in estimator.steps if step not in (None, "passthrough")]
    for at, step in enumerate(steps):
        if type(step) is preprocessing.StandardScaler:
            steps[at] = StandardScaler(**step.get_params())
        # A subclass may have changed what its method does.
        elif type(step) not in ESTIMATORS.values() or step._fits_alone:
            raise NotCompiledError
    if not steps or not hasattr(steps[-1]._method.core, verb_of(steps[-1]._method)):
        raise NotCompiledError
    if (
        getattr(steps[-1], "kernel", None) == "precomputed"
        or steps[-1]._method.target != problem.kind
    ):
        raise NotCompiledError
    if not all(_takes_target(step, problem) for step in steps):
        raise NotCompiledError
    while steps[-1]._method.ignores_units and len(steps) > 1 and type(steps[-2]) is StandardScaler:
        del steps[-2]
    return steps


def _nested(candidates: list[list[Estimator]]) -> dict[int, int]:
    """The most components of each step at which candidates differ in that, and are nested."""
    found = {}
    for at, steps in enumerate(zip(*candidates, strict=False)):
        counts = {getattr(step, "n_components", None) for step in steps}
        are_counts = all(isinstance(count, numbers.Integral) and count > 0 for count in counts)  # type: ignore[operator]
        nests = all(step._is_nested() for step in steps)
        if len(counts) > 1 and are_counts and nests:
            found[at] = max(counts)  # type: ignore[type-var]
    return found  # type: ignore[return-value]


def _jobs(steps: list[Any], schema: Schema, n_rows: int, nested: dict[int, int]) -> list[Job]:
    """A step whose width depends on the data fills up with zeros, which later ones must ignore."""
    jobs, has_zeros = list[Job](), False
    for at, step in enumerate(steps):
        counts = {COUNT: np.asarray(step.n_components, np.int32)} if at in nested else {}
        if counts:
            step = copy.copy(step).set_params(n_components=nested[at])
        step._check_arguments()
        target = step._method.target
        own = replace(schema, classes=None) if target == "none" else schema
        job = step._job(n_rows, own if target == "numbers" else replace(own, n_targets=0), 2)
        minds_zeros = target == "none" or (
            job.width and not job.shared(job.shape[1] + 1, 2 + own.n_classes)
        )
        if job.in_stages or (has_zeros and minds_zeros if at == len(steps) - 1 else job.width):
            raise NotCompiledError
        lets_nan_by = any(later._missing_advice is None for later in steps[at + 1 :])
        job = (lets_nan_by and job.retry_more_precisely(Status.NON_FINITE)) or job
        jobs.append(job.having(**counts))
        width = job.settings.get("n_components") or job.settings.get("k")
        has_zeros |= bool(counts) or not (width or type(step) is StandardScaler)
        schema = replace(schema, n_features=width or schema.n_features)
    return jobs


def _shared(jobs: list[Job], n_columns: int, n_classes: int) -> list[Job] | None:
    """The steps for a padded table, each taking the spare axes of the one before, if they can."""
    found = []
    for job in jobs:
        # Columns of zeros have a likelihood, but do not change a prediction.
        ignores_zeros = jobs[-1].takes_y or n_columns == job.shape[1]
        if not ignores_zeros or not (wider := job.shared(n_columns, n_classes)):
            return None
        # No model is cut here, so a step that feeds another keeps what a cut would restore.
        kept = {k: v for k, v in job.settings.items() if k in wider.cut and job is not jobs[-1]}
        found.append(wider.having(**kept))
        n_columns = wider.settings.get("n_components") or n_columns
    return found


class Bucket(NamedTuple):
    n_rows: int
    test_rows: int
    n_columns: int
    n_classes: int


class Sizes(NamedTuple):
    """The most that any member has of each."""

    n_rows: int
    n_folds: int
    train_rows: int
    test_rows: int


def _buckets(schema: Schema, sizes: Sizes, is_supervised: bool) -> list[Bucket]:
    """The sizes to pad to, coarsest first. The last pads only rows."""
    (n_rows, n_folds, _, longest), n_features = sizes, schema.n_features
    test_rows, n_classes = placement.round_up(longest, 4 if longest > 32 else 1), schema.n_classes
    fine = Bucket(placement.round_up(max(n_rows, 256)), test_rows, n_features, n_classes)
    if not is_supervised:
        return [fine]
    rows, room = placement.power_of_four(max(longest, 256)), placement.round_up(max(n_features, 16))
    is_cheap = n_folds * room**2 * (rows + room) <= _CHEAP_PRODUCTS
    if is_cheap and rows <= _CHEAP_ROWS and n_folds <= _FEW_FOLDS:
        n_rows = n_folds * rows if n_rows <= n_folds * rows else fine.n_rows
        return [Bucket(n_rows, rows, room, -(-n_classes // 12) * 12), fine]
    room = placement.bucket_for_columns(n_features, False) or n_features
    return [fine._replace(n_columns=room, n_classes=placement.bucket_for_classes(n_classes)), fine]


@dataclass(frozen=True)
class Sweep:
    """Candidates that differ only in real-valued settings, and so share one program."""

    jobs: list[Job]
    real: Real
    swept: Real
    candidates: list[int]

    @property
    def cells(self) -> int:
        return max(job.cells for job in self.jobs)

    def call(self, program: Callable[..., Any], *data: Any, **settings: Any) -> Any:
        steps = tuple((job.method, programs.split(job.settings)[0]) for job in self.jobs)
        return programs.call(program, self.real, *data, settings=settings | {"steps": steps})

    def retry_more_precisely(self, status: int) -> "Sweep | None":
        stricter = [not status & FATAL and job.retry_more_precisely(status) for job in self.jobs]
        jobs = [new or old for new, old in zip(stricter, self.jobs, strict=True)]
        return replace(self, jobs=jobs) if any(stricter) else None


def _sweeps(candidates: list[list[Job]]) -> list[Sweep]:
    grouped = defaultdict(list)
    for index, jobs in enumerate(candidates):
        fixed, traced = zip(*(programs.split(job.settings) for job in jobs), strict=True)
        layout = tuple(tuple((k, np.shape(v)) for k, v in part.items()) for part in traced)
        kinds = tuple((job.method, job.shape, job.width) for job in jobs)
        grouped[kinds, fixed, layout].append((index, jobs, traced))
    sweeps = []
    for members in grouped.values():
        indices, all_jobs, settings = zip(*members, strict=True)
        real, swept = [], []
        for parts in zip(*settings, strict=True):
            stacks = {name: np.array([part[name] for part in parts]) for name in parts[0]}
            swept.append({name: own for name, own in stacks.items() if (own != own[0]).any()})
            real.append({name: value for name, value in parts[0].items() if name not in swept[-1]})
        sweeps.append(Sweep(all_jobs[0], real, swept, list(indices)))
    return sweeps


def plan(
    candidates: list[list[Estimator]], schema: Schema, sizes: Sizes, runs_once: bool
) -> tuple[list[Sweep], Bucket]:
    """If the work ``runs_once`` it pads more, so that tables of many shapes share few programs."""
    nested = _nested(candidates)
    try:
        jobs = [_jobs(steps, schema, sizes.train_rows, nested) for steps in candidates]
    except ValueError:
        # The width that a step was checked against may not be the one that it will be given.
        raise NotCompiledError from None
    buckets = _buckets(schema, sizes, jobs[0][-1].takes_y)
    for bucket in buckets * runs_once:
        if all(wider := [_shared(own, bucket.n_columns, bucket.n_classes) for own in jobs]):
            return _sweeps([own or [] for own in wider]), bucket
    return _sweeps(jobs), buckets[-1]
