"""The datasets of an experiment: which of them can run together, and their results."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jdimred._runtime import batches
from jdimred._runtime.executor import on_device_of
from jdimred._runtime.progress import tracked
from jdimred._tables import placement, shards
from jdimred.estimators import _inputs as inputs, _messages as messages, _scoring as scorers
from jdimred.estimators._problem import Folds, Problem
from jdimred.estimators.batched.estimator import Batched
from jdimred.estimators.batched.index import Index, gathered, per_member
from jdimred.estimators.batched.members import noting
from jdimred.experiments import _corrections

# Members that run together are copied into one table.
_MAX_CELLS = 1 << 25


@dataclass(frozen=True)
class PerDataset(Sequence[Any]):
    """The result of each dataset, or None where ``errors`` gives a reason. Index it as the batch.

    Any attribute of the results can be read here. Real numbers and arrays are stacked in the shape
    of the batch, with NaN for a dataset that failed; the rest come as a list.
    """

    results: list[Any]
    errors: dict[Any, str]
    layout: Index

    @property
    def keys(self) -> list[Any] | None:
        return self.layout.keys

    def __len__(self) -> int:
        return self.layout.shape[0]

    def _at(self, members: np.ndarray) -> Any:
        if not members.ndim:
            return self.results[members]
        layout, own = Index(members.shape), members.ravel().tolist()
        errors = (self.errors.get(self.layout.label(member)) for member in own)
        errors = {at: reason for at, reason in enumerate(errors) if reason}  # type: ignore[assignment]
        return type(self)([self.results[at] for at in own], layout.labelled(errors), layout)  # type: ignore[arg-type]

    def __getitem__(self, label: Any) -> Any:
        return self._at(self.layout.members(label))

    def __iter__(self) -> Iterator[Any]:
        return map(self._at, np.arange(len(self.layout)).reshape(self.layout.shape))

    def _arranged(self, values: list[Any]) -> Any:
        first = next(own for own in [*values, 0] if own is not None)
        if isinstance(first, dict) and isinstance(
            next(iter(first.values()), 0), float | np.ndarray
        ):
            return {key: self._arranged([own and own[key] for own in values]) for key in first}
        return self.layout.arranged(gathered(values))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "results":
            raise AttributeError(name)
        values = [None if own is None else getattr(own, name) for own in self.results]
        return self.layout.arranged(values) if name == "best_params" else self._arranged(values)

    def corrected(self, method: str = "max", adjacency: Any = None, threshold: float = 0.05) -> Any:
        """The p-values of a `permutation_test`, corrected for testing every dataset.

        Parameters
        ----------
        method : {"max", "cluster", "fdr"}
            Against the highest score of each permutation; that of a dataset's cluster against the
            heaviest cluster of each permutation; or Benjamini and Hochberg's false discovery rate.
        adjacency : (m, m) array or sparse matrix, optional
            Which datasets are neighbours, numbered in one run. By default, those next to each other
            along an axis of the batch.
        threshold : float
            The uncorrected p-value up to which a dataset joins a cluster.
        """
        if not hasattr(self, "null_scores"):
            raise TypeError("Only the result of a permutation_test has p-values to correct.")
        score, null, given = self.score, self.null_scores, (method, adjacency, threshold)
        if isinstance(score, dict):
            return {own: _corrections.corrected(score[own], null[own], *given) for own in score}
        return _corrections.corrected(score, null, *given)

    def to_frame(self) -> Any:
        """All results in one tidy DataFrame, with a ``dataset`` column, or one for each axis."""
        import pandas as pd

        n_axes, frames = len(self.layout.shape), []
        heads = [f"dataset_{axis}" for axis in range(n_axes)] if n_axes > 1 else ["dataset"]
        for member, result in enumerate(self.results):
            if result is not None:
                frames.append(frame := result.to_frame())
                label = self.layout.label(member)
                for at, own in enumerate(label if n_axes > 1 else [label]):
                    frame.insert(at, heads[at], [own] * len(frame))
        return pd.concat(frames, ignore_index=True)


def _taken(tables: Any, members: Any) -> Any:
    """One or several of a stack or list of tables."""
    if not isinstance(tables, list):
        return batches.take(tables, members)
    return [tables[at] for at in members] if np.ndim(members) else tables[members]


class Design(NamedTuple):
    """The targets, weights and folds that some members share. The table is one of theirs."""

    problem: Problem
    folds: Folds
    pooled: tuple[bool, ...]

    @staticmethod
    def of(estimator: Any, problem: Problem, folds: Folds, scorings: list[Any]) -> "Design":
        pooled = (scorers.needs_pooling(estimator, own, problem, folds) for own in scorings)
        return Design(problem, folds, tuple(pooled))


@dataclass(frozen=True)
class Study:
    """Members of one shape that run together: a stack or list of ``tables``, and their designs."""

    tables: Any
    designs: list[Design]
    design_of: np.ndarray = field(default_factory=lambda: np.zeros(1, int))

    def __len__(self) -> int:
        return len(self.design_of)

    def design(self, member: int) -> Design:
        return self.designs[self.design_of[member]]

    def problem(self, member: int) -> Problem:
        """With the member's own table."""
        return replace(self.design(member).problem, given=_taken(self.tables, member))

    def of(self, members: np.ndarray) -> "Study":
        if len(members) == len(self):
            return self
        return Study(_taken(self.tables, members), self.designs, self.design_of[members])

    def is_finite(self) -> bool:
        return not messages.looks_wrong(self.table())

    def table(self) -> Any:
        """The rows of all members, end to end."""
        with placement.precision(placement.FLOAT64):
            if not isinstance(self.tables, list):
                return inputs.table(self.tables.reshape(-1, self.tables.shape[-1]))
            parts = [inputs.table(own) for own in self.tables]
            return parts[0] if len(parts) == 1 else parts[0].__array_namespace__().concat(parts)


def _fingerprint(value: Any) -> Any:
    if value is None:
        return None
    value = np.asarray(inputs.as_array(value))
    content = repr(value.tolist()) if value.dtype.hasobject else value.tobytes()
    return value.shape, value.dtype, content


def _kind(table: Any) -> tuple[Any, ...]:
    dtype = table.dtypes.iloc[0] if hasattr(table, "iloc") else table.dtype
    return type(table), table.shape[-2:], str(dtype)


class Datasets:
    """The tables of a `Batched` experiment, their values by row, and what became of each."""

    def __init__(self, xs: Any, **by_row: Any) -> None:
        self.index, tables = Index.of(xs)
        tables, count = inputs.as_array(tables), len(self.index)
        stays = isinstance(tables, list | jax.Array) and not shards.is_sharded(tables)
        self.tables = tables if stays else placement.to_numpy(tables)
        flat = {name: self.index.flat(name, own) for name, own in by_row.items()}
        self._by_row = [
            [None] * count if own is None else per_member(name, own, count)
            for name, own in flat.items()
        ]
        self.results: list[Any] = [None] * count
        self.errors: dict[int, str] = {}
        self._cautions: dict[int, str] = {}

    def table(self, member: int) -> Any:
        return _taken(self.tables, member)

    def by_row(self, member: int) -> list[Any]:
        return [own[member] for own in self._by_row]

    def attempt(self, members: list[int], work: Callable[[], list[Any]]) -> None:
        """Record the result of each of these members, or the ValueError that stands for it."""
        try:
            with noting(self._cautions, *members):
                found = work()
        except ValueError as error:
            found = [error] * len(members)
        for member, own in zip(members, found, strict=True):
            if isinstance(own, ValueError):
                self.errors[member] = str(own)
            else:
                self.results[member] = own

    def studies(
        self, design: Callable[..., Design], mixes_designs: bool, runs_of: int = 0
    ) -> Iterator[tuple[list[int], Study]]:
        """The members that can run together. ``design(x, y, groups, sample_weight)`` makes one.

        With ``runs_of``, only those within a run of this length are joined, however large they are.
        """
        known: dict[Any, Design] = {}
        found, is_list = defaultdict(list), isinstance(self.tables, list)
        for member in range(len(self.index)):
            table = self.tables[member] if is_list else self.tables
            is_plain = isinstance(table, np.ndarray | jax.Array) or inputs.is_plain_frame(table)
            kind = _kind(table) if is_plain else member
            key = kind, *map(_fingerprint, self.by_row(member))
            try:
                if key not in known:
                    with noting(self._cautions, member):
                        known[key] = design(self.table(member), *self.by_row(member))
            except ValueError as error:
                self.errors[member] = str(error)
                continue
            problem, folds, pooled = own = known[key]
            sizes = problem.n_classes, problem.n_targets, len(folds), folds.trains is None, pooled
            labels = None if problem.classes is None else _fingerprint(problem.classes)
            table = table if is_plain else problem.given
            shared = (kind, sizes, labels) if mixes_designs else key
            found[shared, runs_of and member // runs_of].append((member, own, table))
        for alike in found.values():
            cells = math.prod(alike[0][1].problem.given.shape)
            for span in placement.chunks(len(alike), runs_of or _MAX_CELLS // max(cells, 1)):
                members, designs, tables = cast(Any, map(list, zip(*alike[span], strict=True)))
                if not is_list:
                    is_whole = len(members) == len(self.tables)
                    tables = (
                        self.tables if is_whole else batches.take(self.tables, np.array(members))
                    )
                distinct = list({id(own): own for own in designs}.values())
                numbers = {id(own): at for at, own in enumerate(distinct)}
                design_of = np.array([numbers[id(own)] for own in designs])
                yield members, Study(tables, distinct, design_of)

    def gathered(self) -> PerDataset:
        if len(self.errors) == len(self.results):
            label = self.index.label(0)
            raise ValueError(f"No dataset could be used. Dataset {label}: {self.errors[0]}")
        cautions = {at: text for at, text in self._cautions.items() if at not in self.errors}
        self.index.report(self.errors, "could not be used")
        self.index.report(cautions, "need a look")
        return PerDataset(self.results, self.index.labelled(self.errors), self.index)


def run(
    experiment: Callable[[Any, Study], list[Any]],
    design: Callable[..., Design],
    estimator: Any,
    x: Any,
    mixes_designs: bool,
    **by_row: Any,
) -> Any:
    """``experiment(estimator, study)`` of one table, or of all datasets if it is `Batched`.

    It gives each member's result, or the ValueError that took its place.
    """
    if not isinstance(estimator, Batched):
        with on_device_of(x):
            own = design(estimator, x, *by_row.values())
            (result,) = experiment(estimator, Study([own.problem.given], [own]))
        if isinstance(result, ValueError):
            raise result
        return result
    inner, datasets = estimator.estimator, Datasets(x, **by_row)
    studies = list(datasets.studies(lambda *given: design(inner, *given), mixes_designs))
    for members, study in tracked(studies, len(studies), "Datasets"):
        with on_device_of(study.designs[0].problem.given):
            datasets.attempt(members, lambda study=study: experiment(inner, study))  # type: ignore[misc]
    return datasets.gathered()
