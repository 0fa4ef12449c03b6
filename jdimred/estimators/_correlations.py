"""What the estimators that work on correlations share: their messages, and matrices as input."""

import warnings
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jdimred._numerics.arithmetic import mirrored
from jdimred._numerics.models import Status
from jdimred._numerics.table import require_square
from jdimred._numerics.tuning import current
from jdimred._runtime import executor
from jdimred._runtime.executor import Dataset
from jdimred._runtime.method import Job, Method, Need, Settings, in_float64
from jdimred._tables.placement import FLOAT64, precision, to_host
from jdimred.core import correlation, diagnostics, polychoric
from jdimred.core.correlation import Correlation
from jdimred.estimators import _inputs as inputs, _messages as messages
from jdimred.estimators._base import Estimator, Schema

_MIN_NAMED_WEIGHT = 0.3
_FEW_LEVELS, MAX_LEVELS = 7, 12


def _present(data: Dataset) -> np.ndarray:
    return data.present().astype(np.float64)


def _varies(x: np.ndarray) -> np.ndarray:
    return np.fmax.reduce(x, initial=-np.inf) > np.fmin.reduce(x, initial=np.inf)


def _unpaired(x: np.ndarray) -> list[int]:
    """The first two columns of which one is constant on the rows that have the other."""
    varies = _varies(x)
    for first in np.flatnonzero(varies):
        lost = varies & ~_varies(x[~np.isnan(x[:, first])])
        if lost.any():
            return sorted([int(first), int(lost.argmax())])
    return []


def dependence(source: correlation.Correlation, names: messages.Names) -> str:
    """Why a correlation matrix is not positive definite."""
    if source.n_samples.item() <= len(source.matrix):
        return "There are no more rows than columns"
    dependent = np.flatnonzero(np.isinf(executor.derive(diagnostics.vif, source)))
    values, vectors = np.linalg.eigh(np.asarray(source.matrix))
    if values[0] > -(source.data_eps**0.5) and dependent.size:
        return f"There is an exact linear dependence in {messages.columns(dependent, names)}"
    weights = np.abs(vectors[:, 0])
    most = np.argsort(-weights)[: np.sum(weights > _MIN_NAMED_WEIGHT * weights.max())]
    return (
        f"The matrix is not positive definite: it has the eigenvalue {values[0]:.3g}, "
        f"mostly from {messages.columns(most, names)}"
    )


def ordinal_settings(kind: Any) -> Settings:
    """Most scales have few levels, and the work grows with their square. So more are a retry."""
    is_ordinal = inputs.choice("correlation", kind, ("pearson", "polychoric")) == "polychoric"
    return {"n_levels": _FEW_LEVELS} if is_ordinal else {}


def retry_correlations(job: Job, status: int) -> Settings | None:
    if status & Status.MANY_LEVELS and job.settings["n_levels"] < MAX_LEVELS:
        return {"n_levels": MAX_LEVELS}
    return in_float64(job, status)


def correlation_need(job: Job) -> Need:
    what = f"the {job.shape[1]:,} x {job.shape[1]:,} correlation matrix"
    return Need(
        3 * (job.shape[1] * job.settings.get("n_levels", 1)) ** 2, what, "Use fewer columns."
    )


class OnCorrelations(Estimator):
    """An estimator that reads rows only through their correlations."""

    missing: str | None
    correlation = "pearson"

    def _check_table(self, x: Any) -> None:
        if inputs.is_covariance(x):
            raise ValueError(
                "This is a correlation or covariance matrix, not a table of observations. Use "
                "FactorAnalysis.fit_correlation(matrix, n_samples), or give it as correlation= to "
                "vif, kmo, bartlett_sphericity or parallel_analysis."
            )

    def _is_pairwise_complete(self) -> bool:
        return inputs.choice("missing", self.missing, (None, "pairwise")) is not None

    @property
    def _missing_advice(self) -> str | None:  # type: ignore[override]
        if self.missing or self.correlation == "polychoric":
            return None
        return "With missing='pairwise', every cell there is gets used. "

    def _failure(self, status: int, data: Dataset, names: Any) -> str | ValueError:
        if status & Status.CONSTANT_COLUMN:
            constant = messages.columns(np.flatnonzero(~_varies(_present(data))), names)
            return f"Nothing varies in {constant}, so there are no correlations. Drop it."
        if status & Status.TOO_FEW_PAIRS:
            pair = messages.columns(_unpaired(_present(data)), names)
            return f"Too few rows have both {pair} to give them a correlation. Drop one."
        return super()._failure(status, data, names)

    def _cautions(self, model: Any, data: Dataset, names: Any) -> list[messages.Caution]:
        found = super()._cautions(model, data, names)
        if int(model.status) & Status.SMOOTHED:
            text = (
                "The pairwise correlations had negative eigenvalues and were smoothed, "
                f"which moved none by more than {model.smoothing.item():.3g}."
            )
            found.append((UserWarning, text))
        return found

    def _correlation(self, data: Dataset) -> Correlation:
        """The correlations of ``data`` once more, to explain what is wrong with them."""
        if data.moments is not None:
            return executor.derive(correlation.fit_moments, data.moments)
        with warnings.catch_warnings(action="ignore"):
            reader = (
                Polychorics() if self.correlation == "polychoric" else Correlations(self.missing)
            )
            return to_host(reader.fit(data.x, None, data.weights).model_)


class FromMatrix(OnCorrelations):
    """Takes the matrix itself as its table, and the number of samples as each row's weight."""

    def _job(self, n_rows: int, schema: Schema, steps: int | None, pairwise: bool = False) -> Job:
        job = super()._job(n_rows, schema, None)
        if "n_levels" in job.settings:
            raise ValueError("Polychoric correlations need the answers themselves: call fit.")
        settings = {name: value for name, value in job.settings.items() if name != "pairwise"}
        return replace(job, settings=settings, shiftable=False, width=n_rows, reads_table=False)

    def _check_size(self, n_rows: int, n_features: int) -> None:
        require_square("A correlation matrix", n_rows, n_features)
        super()._check_size(n_rows, n_features)

    def _correlation(self, data: Dataset) -> Correlation:
        return MatrixCorrelations().fit(np.asarray(data.x), None, data.weights).model_

    def _check_table(self, x: Any) -> None:
        """The matrix is what is wanted here."""

    def _failure(self, status: int, data: Dataset, names: Any) -> str | ValueError:
        with precision(FLOAT64):
            matrix = np.asarray(mirrored(jnp.asarray(data.x, float)))
        if status & Status.NON_FINITE:
            affected = np.flatnonzero(~np.isfinite(matrix).all(axis=0))
            return f"The matrix holds NaN or infinity in {messages.columns(affected, names)}."
        if status & Status.NOT_CORRELATIONS:
            scale = np.sqrt(np.diagonal(matrix).clip(0))
            safe = np.where(scale > 0, scale, np.inf)
            scaled = jnp.asarray(matrix / safe / safe[:, None])
            wrong = np.asarray(correlation.not_correlations(scaled, jnp.asarray(scale > 0)))
            row, column = np.argwhere(wrong)[0]
            return (
                "This is not a correlation or covariance matrix, which is symmetric, has a "
                "positive diagonal and no correlation beyond 1: see "
                f"{messages.columns(sorted({row, column}), names)}, with {matrix[row, column]:g}."
            )
        if status & Status.NOT_POSITIVE_DEFINITE:
            reason = dependence(self._correlation(data), names)
            return f"{reason}. Such a matrix has no likelihood; method='minres' can fit it."
        return "n_samples must be a number above 1."


def matrix_fit(function: Any) -> Any:
    """``function(matrix, n_samples)`` in the form of a fit to weighted rows."""

    def fit(x: Any, weights: Any = None, **settings: Any) -> Any:
        return function(x, weights[0], **settings)

    return fit


class Correlations(OnCorrelations):
    """A correlation matrix, in float64 where the device has it: its uses all invert it."""

    _method = Method("", correlation, memory_needed=correlation_need)

    def __init__(self, missing: str | None = None):
        self.missing = missing

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        dtype = FLOAT64 if current().has_float64 else None
        return {"pairwise": self._is_pairwise_complete(), "dtype": dtype}

    def _widths(self, model: Any, n_rows: Any, n_features: int) -> Any:
        return n_features


class Polychorics(Correlations):
    _method = replace(Correlations._method, core=polychoric, retry=retry_correlations)
    correlation = "polychoric"

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        dtype = super()._settings(shape, n_classes)["dtype"]
        return ordinal_settings(self.correlation) | {"dtype": dtype}


class MatrixCorrelations(FromMatrix, Correlations):
    _method = Correlations._method.with_fit(matrix_fit(correlation.from_matrix))
