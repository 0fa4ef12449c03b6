"""Held-out outputs and scores of jdimred estimators, by the cheapest program that equals refits.

An order says which row of a table stands in each place, or -1 for none, while targets and folds
stay put. The identity is plain cross-validation; any other is a permutation test. A unit is one
member under one order.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jdimred._numerics.models import FATAL, Status
from jdimred._numerics.tuning import current
from jdimred._runtime import batches, executor, programs
from jdimred._runtime.driver import each
from jdimred._runtime.progress import tracked
from jdimred._tables import placement, threads
from jdimred.estimators import _messages as messages
from jdimred.estimators._base import Estimator, Schema
from jdimred.experiments import _metrics, _passes
from jdimred.experiments._members import Study
from jdimred.experiments._passes import Rows
from jdimred.experiments._plans import Sizes, Sweep, plan

IMPRECISE = int(Status.UNRESOLVED | Status.NOT_CONVERGED)
_MAX_SCATTER_CELLS = 1 << 26
# Up to this many columns, even a table with fewer rows is fitted from its moments.
_MAX_MERGED_WIDE = 128
_MIN_RELABELLINGS, _RELABELLINGS_AT_ONCE, _FEW_FOLDS = 16, 1024, 10


class Found(NamedTuple):
    """For each unit or member: ``scores`` (G, S, F), ``outputs`` (F, G, R, K) or None, a status."""

    scores: np.ndarray
    outputs: Any
    status: np.ndarray


def _padded_rows(parts: list[np.ndarray], size: int) -> np.ndarray:
    """Lists of places, brought to one length with -1."""
    lengths = np.array([len(part) for part in parts])[:, None]
    out = np.full((len(parts), size), -1, np.int32)
    out[np.arange(size) < lengths] = np.concatenate(parts)
    return out


def _found(scores: np.ndarray, is_lost: np.ndarray, outputs: Any, status: np.ndarray) -> Found:
    return Found(scores, outputs, status | is_lost * np.int32(Status.NON_FINITE))


class HeldOut:
    """Scores G candidates on the members of a study. ``across`` tests each on every member.

    ``route`` names the way that was last taken.
    """

    def __init__(
        self,
        candidates: list[list[Estimator]],
        study: Study,
        metrics: tuple[tuple[_metrics.Metric, bool], ...],
        runs_once: bool,
        across: bool,
    ) -> None:
        problem, designs, x = study.designs[0].problem, study.designs, study.table()
        self._study, self._metrics, self._reported, self.route = study, metrics, 0, ""
        self._dtype, self._n_features = placement.result_dtype(x), x.shape[1]
        self._count = len(study) if across else len(candidates)
        most = [(own.folds.most_training_rows, int(own.folds.sizes.max())) for own in designs]
        self._sizes = Sizes(len(x), len(designs[0].folds), *map(max, zip(*most, strict=True)))
        schema = Schema(x.shape[1], None, problem.classes, self._dtype, problem.n_targets)
        self._sweeps, bucket = plan(candidates, schema, self._sizes, runs_once and len(study) == 1)
        self._width = problem.n_classes or problem.n_targets or 1
        self._room = bucket.n_classes or self._width
        is_padded = bucket.n_columns > x.shape[1] and bucket.n_columns <= _MAX_MERGED_WIDE
        self._merges = is_padded or self._sizes.train_rows >= x.shape[1]

        tests = (np.split(own.folds.held_out, own.folds.starts[1:]) for own in designs)
        self.tests = np.stack([_padded_rows(own, bucket.test_rows) for own in tests])
        self._targets = np.stack([own.problem.numbers for own in designs])
        # The last is the weight of an empty place.
        self._weights = np.stack([np.append(own.problem.weights, 0) for own in designs])
        self._starts = np.arange(len(study), dtype=np.int32) * len(problem)
        self._offsets = self._starts if across else None
        with placement.precision(self._dtype):
            self._x = jax.device_put(executor.extended(x, (bucket.n_rows, bucket.n_columns)))

    def __call__(
        self, members: np.ndarray, orders: np.ndarray, keeps_outputs: bool, relabels: bool
    ) -> Found:
        """By member and order. A status says that real estimators have to settle that member.

        ``relabels`` says that every order keeps each row in its fold.
        """
        shape, (_, n_folds, n_rows) = (len(members), len(orders)), self.tests.shape
        scores = np.empty((*shape, self._count, len(self._metrics), n_folds))
        sizes = (n_folds, self._count, n_rows, self._width)
        outputs = np.empty((*shape, *sizes), self._dtype) if keeps_outputs else None
        statuses, self._keeps = np.zeros(len(members), np.int32), keeps_outputs
        # Place -1 holds no row.
        self._orders = np.hstack([orders, np.full((len(orders), 1), -1, np.int32)])
        for sweep in tracked(self._sweeps, len(self._sweeps), "Settings"):
            chosen: Any = sweep.candidates if self._offsets is None else slice(None)
            run = partial(self._run, members=members, relabels=relabels and not keeps_outputs)
            for found, served, places in executor.settle(sweep, np.arange(len(members)), run):
                statuses[served] |= found.status[places]
                candidates, every = np.arange(self._count)[chosen], np.arange(len(orders))
                scores[np.ix_(served, every, candidates)] = found.scores[places]
                if outputs is not None:
                    at = np.ix_(served, every, np.arange(n_folds), candidates)
                    outputs[at] = found.outputs[places, ..., : self._width]
        unsettled = statuses & (FATAL | int(Status.COARSE_COLUMN) | IMPRECISE)
        flags = int(np.bitwise_or.reduce(statuses[unsettled == 0]))
        messages.warn_of_refits(flags & ~self._reported, "folds")
        self._reported |= flags
        return Found(scores, outputs, unsettled)

    def _run(self, sweep: Sweep, at: np.ndarray, members: np.ndarray, relabels: bool) -> Found:
        members, n_orders, job = members[at], len(self._orders), sweep.jobs[0]
        units = np.column_stack([members.repeat(n_orders), np.tile(range(n_orders), len(members))])
        is_plain = len(sweep.jobs) == 1 and job.method.reads_moments(job.settings)
        is_plain &= (
            job.method.statistic == "moments" and self._study.designs[0].folds.trains is None
        )
        is_single, forms, merges = self._sizes.test_rows == 1, None, is_plain and self._merges
        only_counts = sweep.swept[0].keys() <= {_passes.COUNT} and self._offsets is None
        if is_plain and (is_single or relabels) and only_counts:
            held_out = np.take_along_axis(self._weights[:, None], self.tests, 2).sum(axis=2)
            least = np.min(self._weights.sum(axis=1) - held_out.max(axis=1))
            forms = job.method.closed_forms(job.settings, least / self._n_features)
        with placement.precision(*(job.dtype for job in sweep.jobs)):
            if forms and is_single:
                found = self._leaving_one_out(sweep, units, forms.leave_one_out)
            elif forms and forms.relabelled and n_orders >= _MIN_RELABELLINGS:
                found = self._relabelling(sweep, units, forms.relabelled)
            elif merges and self._sizes.n_folds * self._n_features**2 <= _MAX_SCATTER_CELLS:
                found = self._by_moments(sweep, units)
            else:
                found = self._by_refits(sweep, units)
        found = jax.tree.map(lambda own: own.reshape(len(members), n_orders, *own.shape[1:]), found)
        return found._replace(status=np.bitwise_or.reduce(found.status, axis=1))

    def _rows(self, units: np.ndarray, places: Any = None) -> Rows:
        """What stands in these ``places`` (U, ...) of each unit; by default the held-out ones."""
        designs = self._study.design_of[units[:, 0]]
        places = self.tests[designs] if places is None else places
        designs, orders = (
            own.reshape(-1, *[1] * (places.ndim - 1)) for own in (designs, units[:, 1])
        )
        numbers = self._orders[orders, places]
        return Rows(
            numbers.clip(0), self._targets[designs, places], self._weights[designs, numbers]
        )

    def _given(self, units: np.ndarray, rows: Rows) -> tuple[np.ndarray, Rows]:
        return self._starts[units[:, 0]], placement.cast(rows, self._dtype)

    def _scored(self, outputs: Any, y: Any, weights: Any) -> Any:
        with placement.precision(dtype := placement.widest_dtype()):
            given = placement.cast((y, weights), dtype)
            return programs.call(
                _metrics.scores, outputs, *given, settings={"chosen": self._metrics}
            )

    def _of_outputs(self, outputs: np.ndarray, units: np.ndarray, status: np.ndarray) -> Found:
        """Score outputs that are on the host. Empty folds are added, for fewer programs."""
        n_folds, rows = self._sizes.n_folds, self._rows(units)
        size = placement.round_up(n_folds) if n_folds > _FEW_FOLDS else n_folds

        def compute(at: np.ndarray) -> Any:
            return self._scored(*(placement.resized(a[at], 1, size) for a in (outputs, *rows[1:])))

        scores, is_lost = batches.in_chunks(compute, len(units), 4 * outputs[0].nbytes)
        return _found(scores[..., :n_folds], is_lost, outputs if self._keeps else None, status)

    def _by_moments(self, sweep: Sweep, units: np.ndarray) -> Found:
        def compute(at: np.ndarray) -> Any:
            rows = self._rows(units[at])
            given = sweep.swept, self._x, self._offsets, self._given(units[at], rows)
            outputs, status = sweep.call(_passes.merge_folds, *given)
            return *self._scored(outputs, *rows[1:]), outputs if self._keeps else None, status

        (_, n_folds, n_rows), n_columns, self.route = self.tests.shape, self._x.shape[1], "moments"
        size = n_columns * (n_rows + n_columns) + self._count * n_rows * self._room
        return _found(
            *batches.in_chunks(compute, len(units), n_folds * size * self._dtype.itemsize)
        )

    def _refitted(self, sweep: Sweep, units: np.ndarray, folds: np.ndarray) -> tuple[Any, Any]:
        """The outputs (G, R, K) and the status of one of the ``folds`` of each unit."""
        size, study = min(job.shape[0] for job in sweep.jobs), self._study

        def compute(at: np.ndarray) -> Any:
            pairs = list(
                zip(study.design_of[units[at, 0]].tolist(), folds[at].tolist(), strict=True)
            )
            known = {own: study.designs[own[0]].folds.train(own[1]) for own in set(pairs)}
            train = self._rows(units[at], _padded_rows([known[own] for own in pairs], size))
            test = self._rows(units[at], self.tests[*np.transpose(pairs)]).numbers
            given = (*self._given(units[at], train), test)
            return sweep.call(_passes.refit, sweep.swept, self._x, self._offsets, given)

        held_out = (
            self._x.shape[1] * self.tests.shape[2] * (1 if self._offsets is None else len(study))
        )
        return batches.in_chunks(
            compute, len(units), (sweep.cells + held_out) * self._dtype.itemsize
        )

    def _by_refits(self, sweep: Sweep, units: np.ndarray) -> Found:
        n_folds, self.route = self._sizes.n_folds, "refits"
        folds = np.tile(np.arange(n_folds), len(units))
        found = self._refitted(sweep, units.repeat(n_folds, axis=0), folds)
        outputs, statuses = (own.reshape(len(units), n_folds, *own.shape[1:]) for own in found)
        return self._of_outputs(outputs, units, np.bitwise_or.reduce(statuses, axis=1))

    def _leaving_one_out(self, sweep: Sweep, units: np.ndarray, formula: Any) -> Found:
        n_folds, self.route = self._sizes.n_folds, "closed form"
        size = placement.round_up(max(n_folds, 64), 4)
        places = _padded_rows(list(self.tests[:, :, 0]), size)

        def compute(at: np.ndarray) -> Any:
            rows = self._rows(units[at], places[self._study.design_of[units[at, 0]]])
            given = sweep.swept, self._x, self._given(units[at], rows)
            return sweep.call(_passes.leave_one_out, *given, formula=formula)

        unit_bytes = size * self._x.shape[1] * self._dtype.itemsize
        found, inexact, statuses = batches.in_chunks(compute, len(units), unit_bytes)
        outputs = np.array(placement.resized(found[:, :n_folds, :, None], 3, self.tests.shape[2]))
        again, folds = np.nonzero(inexact[:, :n_folds] & (statuses & FATAL == 0)[:, None])
        if len(again):
            outputs[again, folds], flags = self._refitted(sweep, units[again], folds)
            np.bitwise_or.at(statuses, again, flags)
        return self._of_outputs(outputs, units, statuses)

    def _relabelling(self, sweep: Sweep, units: np.ndarray, formula: Any) -> Found:
        """Rows that stay in their folds are as good as fixed rows under other labels."""
        n_orders, tests = len(self._orders), self.tests[0]
        size = min(placement.round_up(n_orders), _RELABELLINGS_AT_ONCE)
        places = np.argsort(self._orders[:, :-1], axis=1)
        labels = placement.resized(
            self._targets[0][places[:, tests]], 0, -(-n_orders // size) * size
        )
        labels, members = labels.reshape(-1, size, *tests.shape), units[::n_orders, 0]
        weights = self._weights[0][tests]

        def compute(at: int) -> Any:
            member, run = divmod(at, len(labels))
            rows = Rows(self._starts[members[member]] + tests.clip(0), labels[run], weights)
            with placement.precision(placement.widest_dtype()):
                given = self._x, placement.cast(rows, self._dtype)
                outputs, inexact = sweep.call(_passes.relabel, *given, formula=formula)
            scores, is_lost = self._scored(outputs, labels[run], weights[None])
            return np.asarray(scores), np.asarray(is_lost) | np.asarray(inexact)

        with threads.serial_lapack(current().on_host):
            found = batches.stack(each("Permutations", compute, len(members) * len(labels)))
        found = [own.reshape(len(members), -1, *own.shape[2:])[:, :n_orders] for own in found]
        scores, inexact = (own.reshape(len(units), *own.shape[2:]) for own in found)
        whole = Found(scores, None, np.zeros(len(units), np.int32))
        # The first order is the true one, whose fit may have to be refused, or repeated.
        again = np.flatnonzero(inexact | (units[:, 1] == 0))
        whole.scores[again], _, whole.status[again] = self._by_moments(sweep, units[again])
        self.route = "closed form"
        return whole
