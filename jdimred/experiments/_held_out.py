"""Held-out outputs of jdimred estimators, by the cheapest program that equals real refits.

An order says which row of the table stands in each place, while labels and folds stay put. The
identity is plain cross-validation; any other is a permutation test.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from sklearn.pipeline import Pipeline

from jdimred._numerics import hardware
from jdimred._runtime import batches, buckets, calls, placement, single
from jdimred._runtime.placement import FLOAT32, FLOAT64
from jdimred._runtime.progress import tracked
from jdimred.core import FATAL, Status, lda
from jdimred.core._solvers.within_class import ROWS_PER_COLUMN
from jdimred.estimators import PCA, StandardScaler
from jdimred.estimators._support import messages
from jdimred.estimators._support.base import Estimator
from jdimred.estimators._support.problem import Folds, Problem
from jdimred.experiments import _programs

IMPRECISE = int(Status.UNRESOLVED | Status.NOT_CONVERGED)
_MOST_SCATTER_CELLS = 1 << 26
_REFITS_AT_ONCE = 1 << 24


def steps_of(estimator: Any) -> list[Estimator] | None:
    """The estimator's steps, if a compiled program can run them all."""
    steps = [estimator]
    if isinstance(estimator, Pipeline):
        steps = [step for _, step in estimator.steps if step not in (None, "passthrough")]
    if not steps or not all(type(step) in (StandardScaler, PCA) for step in steps[:-1]):
        return None
    last = steps[-1]
    ours = isinstance(last, Estimator) and type(last).__module__.startswith("jdimred.")
    scored = ours and any(hasattr(last._core, f) for f in ("predict_log_proba", "score_samples"))
    return steps if scored and not last.__sklearn_tags__().input_tags.pairwise else None


@dataclass(frozen=True)
class _Sweep:
    """Candidates that differ only in real-valued settings, and so share one program."""

    stages: _programs.Stages
    real: _programs.Real
    swept: _programs.Real
    candidates: list[int]
    train_rows: int
    cells: int

    def having(self, **settings: Any) -> "_Sweep":
        """The sweep with these fixed settings in its last stage."""
        module, fixed = self.stages[-1]
        return replace(self, stages=(*self.stages[:-1], (module, (*fixed, *settings.items()))))

    def in_float64(self) -> "_Sweep":
        stages = tuple((module, (*fixed, ("dtype", FLOAT64))) for module, fixed in self.stages)
        return replace(self, stages=stages)


def _sweeps(candidates: list[list[Estimator]], problem: Problem, folds: Folds) -> list[_Sweep]:
    grouped = defaultdict(list)
    for index, steps in enumerate(candidates):
        n_rows, width = folds.most_training_rows, problem.x.shape[1]
        jobs: list[single.Job] = []
        for step in steps:
            job = step._job(n_rows, width, problem.n_classes, 2)
            gappy = any(later._gaps() is None for later in steps[len(jobs) + 1 :])
            jobs.append((gappy and step._rescue(job, Status.NON_FINITE)) or job)
            width = jobs[-1].settings.get("n_components") or width
        fixed, traced = zip(*(calls.split(job.settings) for job in jobs), strict=True)
        stages = tuple(zip((step._core for step in steps), fixed, strict=True))
        layout = tuple(tuple((k, np.shape(v)) for k, v in part.items()) for part in traced)
        rows = min(job.shape[0] for job in jobs)
        grouped[stages, layout, rows, max(job.cells for job in jobs)].append((index, traced))

    sweeps = []
    for (stages, _, rows, cells), members in grouped.items():
        real, swept = [], []
        for parts in zip(*(traced for _, traced in members), strict=True):
            stacks = {name: np.array([part[name] for part in parts]) for name in parts[0]}
            swept.append(
                {name: stack for name, stack in stacks.items() if (stack != stack[0]).any()}
            )
            real.append({name: value for name, value in parts[0].items() if name not in swept[-1]})
        sweeps.append(_Sweep(stages, real, swept, [index for index, _ in members], rows, cells))
    return sweeps


def _padded_rows(parts: list[np.ndarray], size: int) -> tuple[np.ndarray, np.ndarray]:
    """Lists of rows brought to one length by repeating their last, and which entries count."""
    lengths = np.array([len(part) for part in parts])[:, None]
    position = np.arange(size)
    ends = np.cumsum(lengths)[:, None]
    return np.concatenate(parts)[
        ends - lengths + np.minimum(position, lengths - 1)
    ], position < lengths


class HeldOut:
    """The outputs (P, G, held-out rows, K) of G candidates under P orders."""

    def __init__(self, candidates: list[list[Estimator]], problem: Problem, folds: Folds) -> None:
        self._problem, self._folds, self._count = problem, folds, len(candidates)
        self._sweeps, self._reported = _sweeps(candidates, problem, folds), 0
        self._dtype = placement.result_dtype(problem.x)
        longest = int(folds.sizes.max())
        self._test_rows = buckets.round_up(longest, 4 if longest > 64 else 1)
        size = buckets.round_up(max(len(problem), 256))
        with placement.precision(self._dtype):
            x = buckets.padded(problem.x, (size, problem.x.shape[1]))
            self._data = jax.device_put((x, buckets.padded(problem.weights, (size,), self._dtype)))

    def __call__(self, orders: np.ndarray) -> np.ndarray | None:
        """None if some fit failed or stayed imprecise, which real estimators have to settle."""
        outputs = self._empty(len(orders), self._count)
        for sweep in tracked(self._sweeps, len(self._sweeps), "Settings"):
            dtype = self._dtype
            with placement.precision(dtype):
                found, status = self._run(sweep, orders)
            if status & IMPRECISE and dtype == FLOAT32 and hardware.has_float64():
                sweep, dtype = sweep.in_float64(), FLOAT64
                with placement.precision(dtype):
                    found, status = self._run(sweep, orders)
            if status & Status.UNRESOLVED and sweep.stages[-1][0] is lda:
                with placement.precision(dtype):
                    found, status = self._run(sweep.having(solver="svd"), orders)
            if status & (FATAL | Status.COARSE_COLUMN | IMPRECISE):
                return None
            messages.warn_of_refits(status & ~self._reported, "folds")
            self._reported |= status
            outputs[:, sweep.candidates] = found
        return outputs

    def _empty(self, n_orders: int, n_candidates: int) -> np.ndarray:
        each = (len(self._folds.held_out), self._problem.n_classes or 1)
        return np.empty((n_orders, n_candidates, *each), self._dtype)

    def _run(self, sweep: _Sweep, orders: np.ndarray) -> tuple[np.ndarray, int]:
        folds, n_features = self._folds, self._problem.x.shape[1]
        module, fixed = sweep.stages[0][0], dict(sweep.stages[0][1])
        reads_moments = len(sweep.stages) == 1 and _programs.reads_moments(module, fixed)
        tall = len(folds.held_out) - folds.sizes.max() >= n_features
        if reads_moments and tall and folds.trains is None:
            if module is lda and folds.sizes.max() == 1 and self._is_unshrunk(sweep):
                return self._by_formula(sweep, orders)
            if len(folds) * n_features**2 <= _MOST_SCATTER_CELLS:
                return self._by_moments(sweep, orders)
        outputs = self._empty(len(orders), len(sweep.candidates))
        units = np.argwhere(np.ones((len(orders), len(folds)), bool))
        return outputs, self._by_refit(sweep, orders, units, outputs)

    def _is_unshrunk(self, sweep: _Sweep) -> bool:
        weights, n_features = self._problem.weights, self._problem.x.shape[1]
        fixed = dict(sweep.stages[0][1])
        if any(sweep.swept) or fixed.get("always_shrink") or "solver" in fixed:
            return False
        rows_per_column = (weights.sum() - weights.max()) / n_features
        needed = 2 if sweep.real[0].get("shrinkage") == 0 else ROWS_PER_COLUMN
        return not sweep.real[0].get("shrinkage") and rows_per_column >= needed

    def _chunked(self, compute: Callable[[np.ndarray], Any], count: int, cells: int) -> Any:
        return batches.in_chunks(compute, count, cells * self._dtype.itemsize, on_device=False)

    def _by_moments(self, sweep: _Sweep, orders: np.ndarray) -> tuple[np.ndarray, int]:
        folds, n_features = self._folds, self._problem.x.shape[1]
        tests, present = _padded_rows(np.split(folds.held_out, folds.starts[1:]), self._test_rows)
        program, labels = (
            calls.jit(_programs.by_moments, static_argnums=0),
            self._problem.codes[tests],
        )

        def compute(chosen: np.ndarray) -> Any:
            rows = orders[chosen][:, tests]
            return program(sweep.stages, sweep.real, sweep.swept, self._data, rows, labels, present)

        cells = len(folds) * n_features * (self._test_rows + n_features)
        outputs, statuses = self._chunked(compute, len(orders), cells)
        return outputs.swapaxes(1, 2)[:, :, present], int(np.bitwise_or.reduce(statuses, None))

    def _by_formula(self, sweep: _Sweep, orders: np.ndarray) -> tuple[np.ndarray, int]:
        size, program = len(self._data[0]), calls.jit(_programs.by_formula, static_argnums=0)
        labels = buckets.padded(self._problem.codes, (size,), np.dtype(np.int32))
        padding = np.arange(orders.shape[1], size, dtype=orders.dtype)
        whole = np.hstack([orders, np.tile(padding, (len(orders), 1))])

        def compute(chosen: np.ndarray) -> Any:
            return program(sweep.stages, sweep.real, self._data, whole[chosen], labels)

        outputs, inaccurate, statuses = self._chunked(compute, len(orders), self._data[0].size)
        outputs = outputs[:, None, self._folds.held_out]
        units = np.argwhere(inaccurate[:, self._folds.held_out])
        status = int(np.bitwise_or.reduce(statuses))
        return outputs, status if status & FATAL else status | self._by_refit(
            sweep, orders, units, outputs
        )

    def _by_refit(
        self, sweep: _Sweep, orders: np.ndarray, units: np.ndarray, outputs: np.ndarray
    ) -> int:
        """Write the outputs of these (order, fold) pairs, and return their statuses together."""
        folds, program, status = self._folds, calls.jit(_programs.by_refit, static_argnums=0), 0

        def compute(block: np.ndarray, chosen: np.ndarray) -> Any:
            pairs = block[chosen]
            train, present = _padded_rows([*map(folds.train, pairs[:, 1])], sweep.train_rows)
            test = _padded_rows([*map(folds.test, pairs[:, 1])], self._test_rows)[0]
            order = pairs[:, :1]
            rows = (orders[order, train], self._problem.codes[train], present, orders[order, test])
            return program(sweep.stages, sweep.real, sweep.swept, self._data, rows)

        step = buckets.round_up(max(_REFITS_AT_ONCE // sweep.cells, 1))
        starts = range(0, len(units), step)
        for start in tracked(starts, len(starts), "Folds"):
            block = units[start : start + step]
            found, statuses = self._chunked(partial(compute, block), len(block), sweep.cells)
            status |= int(np.bitwise_or.reduce(statuses, None))
            for (order, fold), values in zip(block, found, strict=True):
                target = outputs[order, :, folds.span(fold)]
                target[...] = values[:, : target.shape[1]]
        return status
