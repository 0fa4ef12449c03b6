"""The scores of candidates on each fold: from compiled programs, or else from a plain loop."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse
from scipy.special import log_softmax

from jdimred._runtime import executor
from jdimred._tables import placement
from jdimred.estimators import _scoring as scorers
from jdimred.estimators._problem import Problem
from jdimred.experiments import _loop
from jdimred.experiments._held_out import HeldOut
from jdimred.experiments._members import Study
from jdimred.experiments._metrics import metric_for
from jdimred.experiments._plans import NotCompiledError, steps_of

# Compiled programs return an output for each row, class and candidate.
_MAX_OUTPUTS = 1 << 27


class Scores(NamedTuple):
    """One member's scores (P, G, S, F), and how they were found.

    ``outputs(candidate)`` gives the held-out rows' under the first order, if they were asked for.
    """

    values: np.ndarray
    outputs: Callable[[int], scorers.Outputs]
    route: str
    pooled: bool


def _as_outputs(values: np.ndarray, problem: Problem) -> scorers.Outputs:
    """What an estimator's methods would give, from the outputs (n, K) of a program."""
    if problem.kind == "none":
        return {"score_samples": values[:, 0]}
    if problem.classes is None:
        found = (values + problem.centre).astype(values.dtype)
        return {"predict": found.reshape(len(values), *np.asarray(problem.y).shape[1:])}
    logs, labels = log_softmax(values, axis=1), problem.classes[values.argmax(axis=1)]
    # The discriminants of more than two classes also have a term that a row's classes share.
    odds = logs[:, 1] - logs[:, 0] if problem.n_classes == 2 else None
    return {
        "predict": labels,
        "predict_proba": np.exp(logs),
        "decision_function": odds,
        "logs": logs,
    }


def _of_candidate(outputs: Any, tests: Any, problem: Problem, at: int) -> scorers.Outputs:
    return _as_outputs(outputs[:, at][tests >= 0], problem)


class Scorer:
    """Scores G candidates by S scorers. ``across``, the members take the place of candidates."""

    def __init__(
        self,
        candidates: list[Any],
        study: Study,
        scorings: list[Any],
        runs_once: bool = False,
        across: bool = False,
    ) -> None:
        self._candidates, self._study, self._scorings = candidates, study, scorings
        problem, folds, pooled = study.designs[0]
        self._across, self._compiled = across, None
        metrics = [metric_for(own, problem) for own in scorings]
        self._in_core = [at for at, own in enumerate(metrics) if own]
        self._replayed = [at for at, own in enumerate(metrics) if not own]
        count = len(study) if across else len(candidates)
        self._n_outputs = (
            len(folds.held_out) * (problem.n_classes or problem.n_targets or 1) * count
        )
        replays = all(
            isinstance(scorings[at], str) and problem.kind != "none" for at in self._replayed
        )
        if replays and not issparse(problem.given) and self._n_outputs <= _MAX_OUTPUTS:
            with suppress(NotCompiledError):
                steps = [steps_of(own, problem) for own in candidates]
                if not executor.must_narrow(placement.result_dtype(problem.x)):
                    chosen = tuple((metrics[at], pooled[at]) for at in self._in_core)
                    self._compiled = HeldOut(steps, study, chosen, runs_once, across)  # type: ignore[arg-type]

    def __call__(
        self, orders: np.ndarray, keeps_outputs: bool = False, relabels: bool = False
    ) -> list[Any]:
        """The `Scores` of each member, or the ValueError that its estimator raised."""
        found: list[Any] = [None] * len(self._study)
        keeps = keeps_outputs or bool(self._replayed)
        spans = placement.chunks(len(found), _MAX_OUTPUTS // (4 * self._n_outputs * len(orders)))
        for members in (np.arange(len(found))[span] for span in spans if self._compiled):
            scores, outputs, unsettled = self._compiled(members, orders, keeps, relabels)  # type: ignore[misc]
            with suppress(scorers.NotRecordedError):
                for at in np.flatnonzero(unsettled == 0).tolist():
                    own = outputs[at] if keeps else [None]
                    found[members[at]] = self._completed(members[at], orders, scores[at], own)
        for member in (at for at, own in enumerate(found) if own is None):
            tested = range(len(found)) if self._across else [member]
            given = self._candidates, self._study, member, tested, self._scorings
            try:
                values, outputs, pooled = _loop.scores(*given, orders, keeps_outputs)
                found[member] = Scores(values, outputs.__getitem__, "loop", pooled)
            except ValueError as error:
                found[member] = error
        return found

    def _completed(self, member: int, orders: Any, in_core: np.ndarray, outputs: Any) -> Scores:
        """With the scores that only scikit-learn has."""
        assert self._compiled is not None
        problem, folds, pooled = self._study.design(member)
        tests, values = self._compiled.tests[self._study.design_of[member]], in_core
        if self._replayed:
            values = np.empty((*in_core.shape[:2], len(self._scorings), len(folds)))
            values[:, :, self._in_core] = in_core
        for scorer in self._replayed:
            spans = [slice(None)] if pooled[scorer] else placement.chunks(len(folds), 1)
            for order, candidate, part in np.ndindex(*values.shape[:2], len(spans)):
                places = tests[span := spans[part]]
                present = (places >= 0) & (orders[order][places] >= 0)
                own, places = outputs[order][span, candidate][present], places[present]
                weights = problem.weights[orders[order][places]] if problem.weighted else None
                given = _as_outputs(own, problem), own, problem.y[places], weights, problem.classes  # type: ignore[index]
                values[order, candidate, scorer, span] = scorers.score(
                    self._scorings[scorer], *given
                )
        first = partial(_of_candidate, outputs[0], tests, problem)
        return Scores(values, first, self._compiled.route, any(pooled))
