"""Held-out outputs of jdimred estimators, by the cheapest program that equals real refits.

An output is a row's log posterior (K,), or its log likelihood (1,). A step is a method with the
settings that fix its shapes. ``real`` holds each step's other settings that are the same for all
candidates, and ``swept`` those that differ, stacked.

An order says which row of the table stands in each place, while labels and folds stay put. The
identity is plain cross-validation; any other is a permutation test.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from jdimred._numerics.models import FATAL, Status
from jdimred._numerics.moments import Moments
from jdimred._numerics.table import as_table
from jdimred._runtime import batches, executor, programs
from jdimred._runtime.method import Job, Method, Settings
from jdimred._runtime.programs import Fixed
from jdimred._runtime.progress import tracked
from jdimred._tables import placement
from jdimred._tables.placement import lengthened
from jdimred.core.folds import without_each
from jdimred.estimators import _messages as messages
from jdimred.estimators._base import ESTIMATORS, Estimator, Schema
from jdimred.estimators._problem import Folds, Problem

Steps = tuple[tuple[Method, Fixed], ...]
Real = list[Settings]

# An eigendecomposition costs about this many Cholesky factorisations.
_MIN_SWEEP = 8
IMPRECISE = int(Status.UNRESOLVED | Status.NOT_CONVERGED)
_MAX_SCATTER_CELLS = 1 << 26
# Up to this many columns, even a table with fewer rows is fitted from its moments.
_MAX_MERGED_WIDE = 128
# A few milliseconds, beside the second or two that another program would take to compile.
_CHEAP_PRODUCTS, _CHEAP_ROWS, _FEW_FOLDS = 1 << 27, 1024, 10


def _output(method: Method, model: Any, x: Array) -> tuple[Array, Array]:
    if method.target == "classes":
        return method.core.predict_log_proba(model, x), model.status
    return method.core.score_samples(model, x)[:, None], model.status


def _candidates(function: Callable[[Real], Any], real: Real, swept: Real) -> Any:
    def one(own: Real) -> Any:
        return function([shared | part for shared, part in zip(real, own, strict=True)])

    if not any(swept):
        return jax.tree.map(lambda leaf: leaf[None], one(swept))
    return lax.map(one, swept)


def _refit_units(real: Real, swept: Real, data: Any, units: Any, *, steps: Steps) -> Any:
    """Fit the steps in turn to each unit's training rows. Outputs are (units, G, rows, K)."""
    x, weights = data

    def unit(train: Array, labels: Array, present: Array, test: Array) -> tuple[Array, Array]:
        def candidate(settings: Real) -> tuple[Array, Array]:
            rows, held_out, status = x[train], x[test], jnp.int32(0)
            for position, ((method, fixed), own) in enumerate(zip(steps, settings, strict=True)):
                given = (rows, labels) if method.target == "classes" else (rows,)
                own = dict(fixed) | own | {"weights": weights[train] * present}
                model = method.core.fit(*given, **own)
                status |= model.status
                if position < len(steps) - 1:
                    rows, held_out = (method.core.transform(model, z) for z in (rows, held_out))
            return _output(method, model, held_out)[0], status

        return _candidates(candidate, real, swept)

    return jax.vmap(unit)(*units)


def _merge_folds(real: Real, swept: Real, data: Any, tests: Any, *, steps: Steps) -> Any:
    """Fit each fold from the merged moments of the others. Outputs are (P, F, G, rows, K)."""
    (x, weights), (orders, labels, present) = data, tests
    method, fixed = steps[0][0], dict(steps[0][1])

    def summarise(rows: Array, y: Array, own_weights: Array) -> Moments:
        return as_table(rows, y, own_weights, fixed.get("dtype")).moments(fixed.get("n_classes", 1))

    def fold(summary: Moments, rows: Array) -> tuple[Array, Array]:
        solve = partial(method.solve, summary, **fixed)
        for name, values in swept[0].items():
            if name in method.sweeps and len(swept[0]) == 1 and len(values) >= _MIN_SWEEP:
                return method.sweeps[name](partial(solve, **real[0]), values, rows)
        return _candidates(lambda own: _output(method, solve(**own[0]), rows), real, swept)

    def ordering(test: Array) -> tuple[Array, Array]:
        parts = jax.vmap(summarise)(x[test], labels, weights[test] * present)
        return jax.vmap(fold)(without_each(parts), x[test])

    return jax.vmap(ordering)(orders)


def _leave_one_out(real: Real, data: Any, orders: Any, y: Any, steps: Steps, formula: Any) -> Any:
    """Leave-one-out in closed form. Outputs are (P, rows, K), with a mask of the inexact rows."""
    settings = {k: v for k, v in (dict(steps[0][1]) | real[0]).items() if k in formula.stage.names}
    x, weights = data
    return jax.vmap(lambda at: formula(x[at], y, weights=weights[at], **settings))(orders)


def steps_of(estimator: Any) -> list[Estimator] | None:
    """The estimator's steps, if a compiled program can run them all."""
    steps = [estimator]
    if isinstance(estimator, Pipeline):
        steps = [step for _, step in estimator.steps if step not in (None, "passthrough")]
    # A subclass may have changed what its method does.
    if not steps or not all(type(step) in ESTIMATORS.values() for step in steps):
        return None
    *earlier, last = (step._method for step in steps)
    prepares = all(method.target == "none" and method.statistic for method in earlier)
    scores = any(hasattr(last.core, verb) for verb in ("predict_log_proba", "score_samples"))
    return steps if prepares and scores and not get_tags(steps[-1]).input_tags.pairwise else None


@dataclass(frozen=True)
class _Sweep:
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

    def retry_more_precisely(self, status: int) -> "_Sweep | None":
        stricter = [not status & FATAL and job.retry_more_precisely(status) for job in self.jobs]
        jobs = [new or old for new, old in zip(stricter, self.jobs, strict=True)]
        return replace(self, jobs=jobs) if any(stricter) else None


class _Outputs(NamedTuple):
    values: np.ndarray
    status: int


def _jobs(steps: list[Estimator], problem: Problem, folds: Folds) -> list[Job]:
    dtype = placement.result_dtype(problem.x)
    schema, jobs = Schema(problem.x.shape[1], None, problem.classes, dtype), list[Job]()
    for step in steps:
        job = step._job(folds.most_training_rows, schema, 2)
        lets_nan_by = any(later._missing_advice is None for later in steps[len(jobs) + 1 :])
        jobs.append((lets_nan_by and job.retry_more_precisely(Status.NON_FINITE)) or job)
        schema = replace(schema, n_features=job.settings.get("n_components") or schema.n_features)
    return jobs


def _shared(jobs: list[Job], n_columns: int, n_classes: int) -> list[Job] | None:
    """The steps for a padded table, each taking the spare axes of the one before, if they can."""
    found = []
    for job in jobs:
        # Columns of zeros have a likelihood, but do not change a class.
        ignores_zeros = n_classes or n_columns == job.shape[1]
        if not ignores_zeros or not (wider := job.shared(n_columns, n_classes)):
            return None
        # No model is cut here, so a step that feeds another keeps what a cut would restore.
        kept = {k: v for k, v in job.settings.items() if k in wider.cut and job is not jobs[-1]}
        found.append(wider.having(**kept))
        n_columns = wider.settings.get("n_components") or n_columns
    return found


class _Bucket(NamedTuple):
    n_rows: int
    test_rows: int
    n_columns: int
    n_classes: int


def _buckets(problem: Problem, folds: Folds) -> list[_Bucket]:
    """The sizes to pad to, coarsest first. The last pads only rows."""
    longest, n_features, n_classes = int(folds.sizes.max()), problem.x.shape[1], problem.n_classes
    test_rows = placement.round_up(longest, 4 if longest > 64 else 1)
    fine = _Bucket(placement.round_up(max(len(problem), 256)), test_rows, n_features, n_classes)
    if not n_classes:
        return [fine]
    rows, room = placement.power_of_four(max(longest, 256)), placement.round_up(max(n_features, 16))
    is_cheap = len(folds) * room**2 * (rows + room) <= _CHEAP_PRODUCTS
    if is_cheap and rows <= _CHEAP_ROWS and len(folds) <= _FEW_FOLDS:
        n_rows = len(folds) * rows if len(problem) <= len(folds) * rows else fine.n_rows
        return [_Bucket(n_rows, rows, room, -(-n_classes // 12) * 12), fine]
    room = placement.bucket_for_columns(n_features, False) or n_features
    return [fine._replace(n_columns=room, n_classes=placement.bucket_for_classes(n_classes)), fine]


def _sweeps(candidates: list[list[Job]]) -> list[_Sweep]:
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
        sweeps.append(_Sweep(all_jobs[0], real, swept, list(indices)))
    return sweeps


def _padded_rows(parts: list[np.ndarray], size: int) -> tuple[np.ndarray, np.ndarray]:
    """Lists of rows brought to one length by repeating their last, and which entries count."""
    lengths = np.array([len(part) for part in parts])[:, None]
    position = np.arange(size)
    ends = np.cumsum(lengths)[:, None]
    rows = np.concatenate(parts)[ends - lengths + np.minimum(position, lengths - 1)]
    return rows, position < lengths


class HeldOut:
    """The outputs (P, G, held-out rows, K) of G candidates under P orders.

    If it ``runs_once``, it pads more, so that tables of many shapes share few programs.
    """

    def __init__(
        self, candidates: list[list[Estimator]], problem: Problem, folds: Folds, runs_once: bool
    ) -> None:
        self._problem, self._folds, self._count = problem, folds, len(candidates)
        self._dtype, self._reported = placement.result_dtype(problem.x), 0
        jobs, buckets = (
            [_jobs(steps, problem, folds) for steps in candidates],
            _buckets(problem, folds),
        )
        chosen = buckets[-1]
        for bucket in buckets * runs_once:
            if all(wider := [_shared(own, bucket.n_columns, bucket.n_classes) for own in jobs]):
                jobs, chosen = [own or [] for own in wider], bucket
                break
        self._sweeps, (size, self._test_rows, n_columns, self._n_classes) = _sweeps(jobs), chosen
        self._merges_wide = chosen is not buckets[-1] and n_columns <= _MAX_MERGED_WIDE

        with placement.precision(self._dtype):
            x = executor.extended(problem.x, (size, n_columns))
            self._data = jax.device_put((x, lengthened(problem.weights, size, self._dtype)))

    def __call__(self, orders: np.ndarray) -> np.ndarray | None:
        """None if some fit failed or stayed imprecise, which real estimators have to settle."""
        outputs = self._empty(len(orders), self._count)
        for sweep in tracked(self._sweeps, len(self._sweeps), "Settings"):
            found, status = executor.settle_one(sweep, partial(self._run, orders=orders))
            if status & (FATAL | Status.COARSE_COLUMN | IMPRECISE):
                return None
            messages.warn_of_refits(status & ~self._reported, "folds")
            self._reported |= status
            outputs[:, sweep.candidates] = found
        return outputs[..., : self._problem.n_classes or 1]

    def _empty(self, n_orders: int, n_candidates: int) -> np.ndarray:
        each = (len(self._folds.held_out), self._n_classes or 1)
        return np.empty((n_orders, n_candidates, *each), self._dtype)

    def _run(self, sweep: _Sweep, orders: np.ndarray) -> _Outputs:
        folds, weights, n_features = self._folds, self._problem.weights, self._problem.x.shape[1]
        job, tall = sweep.jobs[0], len(folds.held_out) - folds.sizes.max() >= n_features
        merges = len(sweep.jobs) == 1 and job.method.reads_moments(job.settings)
        with placement.precision(*(job.dtype for job in sweep.jobs)):
            if merges and (tall or self._merges_wide) and folds.trains is None:
                if job.method.leave_one_out and folds.sizes.max() == 1 and not any(sweep.swept):
                    rows_per_column = (weights.sum() - weights.max()) / n_features
                    if formula := job.method.leave_one_out(job.settings, rows_per_column):
                        return self._by_formula(sweep, orders, formula)
                if len(folds) * n_features**2 <= _MAX_SCATTER_CELLS:
                    return self._by_moments(sweep, orders)
            units = np.argwhere(np.ones((len(orders), len(folds)), bool))
            out = self._empty(len(orders), len(sweep.candidates))
            return self._by_refit(sweep, orders, units, out)

    def _by_moments(self, sweep: _Sweep, orders: np.ndarray) -> _Outputs:
        folds, n_features = self._folds, self._data[0].shape[1]
        tests, present = _padded_rows(np.split(folds.held_out, folds.starts[1:]), self._test_rows)
        labels = self._problem.codes[tests]

        def compute(chosen: np.ndarray) -> Any:
            given = orders[chosen][:, tests], labels, present
            return sweep.call(_merge_folds, sweep.swept, self._data, given)

        size = len(folds) * n_features * (self._test_rows + n_features) * self._dtype.itemsize
        outputs, statuses = batches.in_chunks(compute, len(orders), size)
        return _Outputs(outputs.swapaxes(1, 2)[:, :, present], _together(statuses))

    def _by_formula(self, sweep: _Sweep, orders: np.ndarray, formula: Any) -> _Outputs:
        size, held_out = len(self._data[0]), self._folds.held_out
        labels = lengthened(self._problem.codes, size, np.dtype(np.int32))
        padding = np.arange(orders.shape[1], size, dtype=orders.dtype)
        whole = np.hstack([orders, np.tile(padding, (len(orders), 1))])

        def compute(at: np.ndarray) -> Any:
            return sweep.call(_leave_one_out, self._data, whole[at], labels, formula=formula)

        outputs, inexact, statuses = batches.in_chunks(compute, len(orders), self._data[0].nbytes)
        found = _Outputs(outputs[:, None, held_out], _together(statuses))
        units = np.argwhere(inexact[:, held_out])
        if found.status & FATAL or not len(units):
            return found
        refitted = self._by_refit(sweep, orders, units, found.values)
        return found._replace(status=found.status | refitted.status)

    def _by_refit(self, sweep: _Sweep, orders: Any, units: np.ndarray, out: np.ndarray) -> _Outputs:
        """``out``, with the outputs of these (order, fold) pairs written into it."""
        folds, train_rows = self._folds, min(job.shape[0] for job in sweep.jobs)

        def compute(chosen: np.ndarray) -> Any:
            order, which = units[chosen, :1], units[chosen, 1]
            train, present = _padded_rows([*map(folds.train, which)], train_rows)
            test = _padded_rows([*map(folds.test, which)], self._test_rows)[0]
            rows = (orders[order, train], self._problem.codes[train], present, orders[order, test])
            return sweep.call(_refit_units, sweep.swept, self._data, rows)

        found, statuses = batches.in_chunks(compute, len(units), sweep.cells * self._dtype.itemsize)
        for (order, fold), values in zip(units, found, strict=True):
            target = out[order, :, folds.span(fold)]
            target[...] = values[:, : target.shape[1]]
        return _Outputs(out, _together(statuses))


def _together(statuses: np.ndarray) -> int:
    return int(np.bitwise_or.reduce(statuses, None))
