"""The bootstrap of a model's variances and axes: refits of one table under many weightings."""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn.base import clone

from jdimred._numerics.models import FATAL
from jdimred._numerics.tuning import current
from jdimred._runtime import batches, executor, programs
from jdimred._runtime.executor import Dataset
from jdimred._runtime.method import Job, Method
from jdimred._runtime.progress import blocks, tracked
from jdimred._tables import placement
from jdimred.core import folds
from jdimred.estimators import _alignment as alignment, _inputs as inputs, _messages as messages
from jdimred.estimators._base import Estimator
from jdimred.estimators._problem import Problem
from jdimred.estimators.batched.estimator import Batched
from jdimred.experiments._members import Datasets

Values = dict[str, Any]

# Beyond this a row's outer product costs more to store than to compute again.
_MAX_COLUMNS_FOR_ONE_PRODUCT = 128


class Replicates(NamedTuple):
    values: Values
    status: Any


def _quantities(model: Any, *, record: Method) -> Replicates:
    def read(name: str) -> Any:
        return getattr(model, name) if hasattr(model, name) else getattr(record.core, name)(model)

    return Replicates({name: read(name) for name in record.axes}, model.status)


def _of_weights(data: Any, weights: Any, *, record: Method, **settings: Any) -> Replicates:
    def one(own: Any) -> Replicates:
        return _quantities(record.core.fit(*data, weights=own, **settings), record=record)

    return jax.vmap(one)(weights)


def _of_moments(summary: Any, *, record: Method, **settings: Any) -> Replicates:
    return _quantities(record.solve(summary, **settings), record=record)


def _attempt(job: Job, data: Dataset, weights: np.ndarray, shortcut: bool) -> Replicates:
    """With ``shortcut`` all scatters are one product, and any that is inexact is refitted."""
    record, dtype, (n_rows, n_features), count = job.method, job.dtype, job.shape, len(weights)
    if executor.must_narrow(dtype):
        models = (executor.fit(job, replace(data, weights=own)) for own in weights)
        return batches.stack([placement.to_host(_quantities(m, record=record)) for m in models])
    y, settings = executor.padded_vectors(data, n_rows, dtype)[0], job.settings | {"record": record}
    stack = placement.padded(weights, (placement.round_up(count), n_rows), dtype)
    with placement.precision(dtype):
        x = jax.device_put(executor.extended(data.x, job.shape))
        if not shortcut:
            run = partial(programs.call, _of_weights, job.arguments(x, y), settings=settings)
            return batches.in_chunks(lambda at: run(stack[at]), count, job.cells * dtype.itemsize)
        shared = {"n_classes": job.settings.get("n_classes", 1), "dtype": dtype}
        weighted = programs.call(folds.reweighted, x, y, stack, settings=shared)
        summaries, inexact = placement.to_host(weighted) if current().on_host else weighted
        run = partial(programs.call, _of_moments, settings=settings, stacked=True)
        size = 8 * n_features**2 * dtype.itemsize
        found = batches.in_chunks(lambda at: run(batches.take(summaries, at)), count, size)
    if (again := np.asarray(inexact)[:count].nonzero()[0]).size:
        _write(found, again, _attempt(job, data, weights[again], False), slice(None))
    return found


def _write(found: Replicates, members: np.ndarray, part: Replicates, places: Any) -> None:
    for whole, own in zip(jax.tree.leaves(found), jax.tree.leaves(part), strict=True):
        whole[members] = own[places]


def refits(first: Job, data: Dataset, weights: np.ndarray) -> Replicates:
    """The quantities and the status of a fit with each row of ``weights``."""
    narrow = first.shape[1] <= min(data.x.shape[0], _MAX_COLUMNS_FOR_ONE_PRODUCT)
    shortcut = narrow and first.method.reads_moments(first.settings)
    shortcut &= first.method.target != "numbers"

    def attempt(job: Job, at: np.ndarray) -> Replicates:
        return _attempt(job, data, weights[at], shortcut and job is first)

    groups = executor.settle(first, np.arange(len(weights)), attempt)
    found = batches.take(groups[0].models, np.zeros(len(weights), int))
    for part, members, places in groups:
        _write(found, members, part, places)
    return found


@dataclass(frozen=True)
class Bootstrap:
    """The result of `bootstrap`. The dicts are keyed by attribute name, without the underscore.

    Attributes
    ----------
    estimator
        The fit to all rows.
    estimates : dict of arrays
    replicates : dict of arrays, with a first axis over the resamples that could be fitted
    intervals : dict of (low, high) percentile intervals at ``confidence``
    n_failed : int
    """

    estimator: Any
    estimates: dict[str, np.ndarray]
    replicates: dict[str, np.ndarray]
    intervals: dict[str, np.ndarray]
    confidence: float
    n_failed: int

    def to_frame(self) -> Any:
        """A DataFrame with one row for each number that was bootstrapped."""
        import pandas as pd

        fitted, rows = self.estimator, []
        columns = getattr(fitted, "feature_names_in_", range(fitted.n_features_in_))
        for name, kinds in fitted._method.axes.items():
            labels = fitted.classes_ if name == "centroids" else columns
            errors = self.replicates[name].std(axis=0, ddof=1)
            for at in np.ndindex(errors.shape):
                axes = [index for index, kind in zip(at, kinds, strict=True) if kind != "."]
                axes = [at[0]] if kinds == ".." else axes
                variable = labels[at[kinds.rindex(".")]] if "." in kinds else None
                where = (axes[0] if kinds == "aa" else variable, axes[-1] if axes else None)
                low, high = self.intervals[name]
                rows.append((name, *where, self.estimates[name][at], errors[at], low[at], high[at]))
        heads = ["quantity", "variable", "component", "estimate", "std_error", "low", "high"]
        return pd.DataFrame(rows, columns=heads).astype({"component": "Int64"})


def _tally(draws: np.ndarray, size: int) -> np.ndarray:
    """How often each of ``size`` indices occurs in each row of ``draws``."""
    offsets = np.arange(len(draws))[:, None] * size
    return np.bincount((draws + offsets).ravel(), minlength=len(draws) * size).reshape(-1, size)


def _resample(problem: Problem, rng: np.random.Generator, count: int) -> np.ndarray:
    """Weights (count, n): whole groups are drawn, or else rows within each class."""
    present = np.flatnonzero(problem.weights)
    weights = np.zeros((count, len(problem)), np.float32)
    if problem.groups is not None:
        groups, which = np.unique(problem.groups[present], return_inverse=True)
        counts = _tally(rng.integers(len(groups), size=(count, len(groups))), len(groups))
        weights[:, present] = counts[:, which] * problem.weights[present]
        return weights
    for code in range(problem.n_classes or 1):
        rows = present[problem.codes[present] == code]
        own = problem.weights[rows]
        if problem.weighted:
            weights[:, rows] = rng.multinomial(max(round(own.sum()), 1), own / own.sum(), count)
        else:
            chosen = slice(None) if len(rows) == len(problem) else rows
            weights[:, chosen] = _tally(rng.integers(len(rows), size=(count, len(rows))), len(rows))
    return weights


def _cut(values: Any, kinds: str, width: int) -> np.ndarray:
    for axis, kind in enumerate(kinds, -len(kinds)):
        values = values if kind == "." else placement.resized(np.asarray(values), axis, width)
    return np.asarray(values)


def bootstrap(
    estimator: Any,
    x: Any,
    y: Any = None,
    n_resamples: int = 1000,
    *,
    confidence: float = 0.95,
    align: str = "auto",
    groups: Any = None,
    sample_weight: Any = None,
    random_state: Any = None,
) -> Any:
    """Replicates and percentile intervals of a model's variances, loadings and axes.

    Parameters
    ----------
    estimator : an estimator of axes, such as PCA, or `Batched` of one
    y : (n,), optional
        For a classifier, rows are resampled within each class.
    align : {"auto", "match", "procrustes"}
        "match" gives each replicate's axes the order and signs of the full fit's. "procrustes"
        also rotates them, so that intervals describe the subspace and not the single axes.
        "auto" rotates only unrotated factors, whose orientation means nothing.
    groups : (n,), optional
        Resample whole groups.
    sample_weight : (n,), optional
        Repeat counts, each of which can be drawn.
    random_state : int, optional
        None is a fixed draw.

    Returns
    -------
    Bootstrap

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> found = jdimred.bootstrap(jdimred.PCA(2), X)
    >>> found.intervals["explained_variance_ratio"][:, 0].round(1)
    array([0.9, 0.9])
    """
    count, seed = inputs.count("n_resamples", n_resamples) or 0, inputs.key(random_state)
    level = inputs.real("confidence", confidence, 0, 1)
    inputs.choice("align", align, ("auto", "match", "procrustes"))

    def one(estimator: Any, x: Any, y: Any, groups: Any, sample_weight: Any) -> Bootstrap:
        if not (isinstance(estimator, Estimator) and estimator._method.axes):
            raise TypeError(f"bootstrap needs an estimator of axes, like PCA, not {estimator!r}.")
        fitted, template = clone(estimator).fit(x, y, sample_weight), clone(estimator)
        problem = Problem.of(estimator, x, y, groups, sample_weight)
        kinds, width = estimator._method.axes, fitted._n_features_out
        estimates = {own: _cut(getattr(fitted, f"{own}_"), kinds[own], width) for own in kinds}
        if isinstance(template.n_components, float | str):
            template.n_components = width
        data, schema = template._dataset(problem.x, y, sample_weight)
        job = template._job(len(problem), schema, 8)

        parts: dict[str, list[np.ndarray]] = {name: [] for name in kinds}
        rng, flags = np.random.default_rng(seed), []
        for size in blocks(count, max(job.cells // 4, len(problem)), "Resamples"):
            values, statuses = refits(job, data, _resample(problem, rng, size))
            flags.append(statuses[statuses & FATAL == 0])
            for name in kinds:
                parts[name].append(_cut(values[name][statuses & FATAL == 0], kinds[name], width))
        replicates = {name: np.concatenate(part) for name, part in parts.items()}
        n_failed = count - len(replicates[next(iter(kinds))])
        if n_failed > count - 2:
            raise ValueError(f"Only {count - n_failed} of {count} resamples could be fitted.")
        if n_failed:
            text = f"{n_failed} of {count} resamples could not be fitted, and are left out."
            warnings.warn(text, UserWarning, stacklevel=4)

        new = np.concatenate(flags) & ~int(fitted.model_.status)
        messages.warn_of_refits(new, "resamples")
        rotate = align != "match" and (align != "auto" or not job.settings.get("rotation", True))
        replicates = _aligned(job.method, replicates, estimates, fitted.model_, rotate)
        replicates = placement.cast(replicates, fitted._dtype)
        ends = [(1 - level) / 2, (1 + level) / 2]
        intervals = {name: np.quantile(values, ends, axis=0) for name, values in replicates.items()}
        return Bootstrap(fitted, estimates, replicates, intervals, level, n_failed)

    if not isinstance(estimator, Batched):
        with executor.on_device_of(x):
            return one(estimator, x, y, groups, sample_weight)
    datasets = Datasets(x, y=y, groups=groups, sample_weight=sample_weight)
    for at in tracked(range(len(datasets.index)), len(datasets.index), "Datasets"):
        given = estimator.estimator, datasets.table(at), *datasets.by_row(at)
        with executor.on_device_of(given[1]):
            datasets.attempt([at], lambda given=given: [one(*given)])  # type: ignore[misc]
    return datasets.gathered()


def _aligned(method: Method, replicates: Values, full: Values, model: Any, rotate: bool) -> Values:
    """Match axes to the full fit's in order and sign or, with ``rotate``, by Procrustes."""
    duals = alignment.directions(method, full)
    if method.dual_axes:
        duals = method.dual_axes(placement.to_host(model))[:, : duals.shape[1]]
    likeness = alignment.directions(method, replicates).mT @ duals
    if rotate:
        left, _, right = np.linalg.svd(likeness)
    turns = left @ right if rotate else alignment.matching(likeness)
    return {
        name: alignment.turned(replicates[name], own, turns) for name, own in method.axes.items()
    }
