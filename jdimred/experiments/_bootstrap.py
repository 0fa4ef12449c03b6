"""The bootstrap of a model's variances and axes."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone

from jdimred._runtime import placement
from jdimred._runtime.progress import blocks
from jdimred.core import FATAL, factor, lda
from jdimred.estimators._support import inputs, messages
from jdimred.estimators._support.problem import Problem
from jdimred.experiments import _alignment
from jdimred.experiments._members import for_each
from jdimred.experiments._replicates import refits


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
        for name, kinds in _alignment.KINDS[fitted._core].items():
            labels = fitted.classes_ if name == "centroids" else columns
            errors = self.replicates[name].std(axis=0, ddof=1)
            for at in np.ndindex(errors.shape):
                axes = [index for index, kind in zip(at, kinds, strict=True) if kind != "."]
                variable = labels[at[kinds.index(".")]] if "." in kinds else None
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


def _cut(values: np.ndarray, kinds: str, width: int) -> np.ndarray:
    for axis, kind in enumerate(kinds, -len(kinds)):
        values = values if kind == "." else np.asarray(placement.resized(values, axis, width))
    return values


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
    estimator : PCA, LDA, GDA, FactorAnalysis, or `Batched` of one
    y : (n,), optional
        For a classifier. Rows are then resampled within each class.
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
    """
    count, seed = inputs.count("n_resamples", n_resamples) or 0, inputs.key(random_state)
    level = inputs.real("confidence", confidence, 0, 1)
    inputs.choice("align", align, ("auto", "match", "procrustes"))

    def one(estimator: Any, x: Any, y: Any, groups: Any, sample_weight: Any) -> Bootstrap:
        module = getattr(estimator, "_core", None)
        if module not in _alignment.KINDS:
            raise TypeError(f"bootstrap needs PCA, LDA, GDA or FactorAnalysis, got {estimator!r}.")
        fitted = clone(estimator).fit(x, y, sample_weight)
        problem = Problem.of(estimator, x, y, groups, sample_weight)
        kinds, width = _alignment.KINDS[module], fitted.n_components_
        estimates = {
            name: _cut(np.asarray(getattr(fitted, f"{name}_")), kinds[name], width)
            for name in kinds
        }
        template = clone(estimator)
        if isinstance(template.n_components, float):
            template.n_components = width
        job = template._job(*problem.x.shape, problem.n_classes, 8)

        parts: dict[str, list[np.ndarray]] = {name: [] for name in kinds}
        rng, flags = np.random.default_rng(seed), []
        for size in blocks(count, max(job.cells // 4, len(problem)), "Resamples"):
            values, statuses = refits(template, job, problem, _resample(problem, rng, size))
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
        unrotated = module is factor and estimator.rotation is None
        rotate = align == "procrustes" or (align == "auto" and unrotated)
        std = problem.x[problem.weights > 0].std(axis=0, dtype=float) if module is lda else None
        replicates = _alignment.aligned(module, replicates, estimates, std, rotate)
        replicates = placement.cast(replicates, fitted._dtype)
        ends = [(1 - level) / 2, (1 + level) / 2]
        intervals = {name: np.quantile(values, ends, axis=0) for name, values in replicates.items()}
        return Bootstrap(fitted, estimates, replicates, intervals, level, n_failed)

    return for_each(one, estimator, x, y=y, groups=groups, sample_weight=sample_weight)
