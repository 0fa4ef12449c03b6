"""Checks to make before a factor analysis, of a table or of its correlation matrix.

Each takes a table ``x`` (n, d), with ``sample_weight`` and ``missing`` as in `FactorAnalysis`,
or else ``correlation``, a correlation or covariance matrix (d, d). With a table, ``correlation``
may be "polychoric".
"""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jdimred._runtime import executor
from jdimred._tables import placement
from jdimred._tables.placement import AnyArray
from jdimred.core import diagnostics
from jdimred.estimators import _inputs as inputs, _messages as messages
from jdimred.estimators._correlations import (
    Correlations,
    MatrixCorrelations,
    Polychorics,
    dependence,
    ordinal_settings,
)

# Stands in for the number of rows behind a matrix, where the answer does not depend on it.
_MANY = 1e9
_MAX_REPEATS = 1 << 15


class KMO(NamedTuple):
    overall: float
    per_variable: AnyArray


class Sphericity(NamedTuple):
    chi_square: float
    dof: int
    p_value: float


class ParallelAnalysis(NamedTuple):
    """``n_components`` counts the leading ``eigenvalues`` that exceed their ``thresholds``."""

    n_components: int
    eigenvalues: np.ndarray
    thresholds: np.ndarray
    simulated: np.ndarray


class Polychoric(NamedTuple):
    """``levels`` and ``thresholds`` have an array for each column, empty for a continuous one.

    ``smoothing`` is the most that a correlation was moved to make the matrix positive definite.
    """

    correlation: np.ndarray
    thresholds: list[np.ndarray]
    levels: list[np.ndarray]
    smoothing: float


class Reliability(NamedTuple):
    """``reversed`` (d,) marks the items that load against the others."""

    alpha: float
    standardized_alpha: float
    omega: float
    alpha_if_dropped: np.ndarray
    reversed: np.ndarray


def _fitted(x: Any, correlation: Any, n_samples: Any, weights: Any, missing: Any) -> Correlations:
    if isinstance(correlation, str):
        if ordinal_settings(correlation) and x is not None:
            return Polychorics().fit(x, sample_weight=weights)
        correlation = None
    if (x is None) == (correlation is None):
        raise ValueError("Give either a table x or a correlation matrix.")
    if x is not None:
        return Correlations(missing).fit(x, sample_weight=weights)
    return MatrixCorrelations().fit(correlation, None, inputs.real("n_samples", n_samples, 2))


def _require(fitted: Correlations, result: Any, what: str) -> None:
    """Refuse a result that constant or dependent columns left undefined."""
    names = getattr(fitted, "feature_names_in_", None)
    constant = np.flatnonzero(np.asarray(fitted.model_.scale) == 0)
    if constant.size:
        raise ValueError(f"Nothing varies in {messages.columns(constant, names)}. Drop it.")
    if fitted.n_features_in_ < 2:
        raise ValueError(f"{what} needs at least 2 columns.")
    if np.isnan(np.asarray(result)).any():
        raise ValueError(f"{dependence(fitted.model_, names)}, so {what} is not defined.")


def vif(
    x: Any = None, *, correlation: Any = None, sample_weight: Any = None, missing: str | None = None
) -> AnyArray:
    """Each column's variance inflation factor ``1 / (1 - R^2)`` on all the others, (d,).

    It is infinite for a constant column, and for those that take part in an exact dependence.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> jdimred.vif(X).round(1)
    array([ 7.1,  2.1, 31.3, 16.1])
    """
    fitted = _fitted(x, correlation, _MANY, sample_weight, missing)
    found = executor.derive(diagnostics.vif, fitted.model_)
    if np.isnan(np.asarray(found)).any():
        _require(fitted, found, "the variance inflation")
    return placement.cast(found, fitted._dtype)


def kmo(
    x: Any = None, *, correlation: Any = None, sample_weight: Any = None, missing: str | None = None
) -> KMO:
    """The Kaiser-Meyer-Olkin measure of sampling adequacy, from 0 to 1.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> round(jdimred.kmo(X).overall, 2)
    0.54
    """
    fitted = _fitted(x, correlation, _MANY, sample_weight, missing)
    overall, each = executor.derive(diagnostics.kmo, fitted.model_)
    _require(fitted, overall, "the KMO measure")
    return KMO(overall.item(), placement.cast(each, fitted._dtype))


def bartlett_sphericity(
    x: Any = None,
    *,
    correlation: Any = None,
    n_samples: float | None = None,
    sample_weight: Any = None,
    missing: str | None = None,
) -> Sphericity:
    """Bartlett's test of the hypothesis that no columns are correlated.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> round(jdimred.bartlett_sphericity(X).chi_square)
    707
    """
    fitted = _fitted(x, correlation, n_samples, sample_weight, missing)
    if isinstance(fitted, Polychorics):
        raise ValueError("Bartlett's test is not valid for polychoric correlations.")
    statistic, dof, p_value = executor.derive(diagnostics.bartlett_sphericity, fitted.model_)
    _require(fitted, statistic, "Bartlett's test")
    return Sphericity(statistic.item(), int(dof.item()), p_value.item())


def polychoric(x: Any, *, sample_weight: Any = None) -> Polychoric:
    """The correlations (d, d) of the normal variables behind ordered answers, and their thresholds.

    A column's levels are its distinct values, and NaN is a missing answer. Two levels give
    tetrachoric correlations. A column of more than 12 is continuous, and gives polyserial ones.

    Examples
    --------
    >>> answers = [[1, 1], [1, 2], [2, 1], [2, 2]]
    >>> jdimred.polychoric(answers, sample_weight=[20, 10, 10, 20]).correlation.round(3)
    array([[1. , 0.5],
           [0.5, 1. ]])
    """
    fitted = Polychorics().fit(x, sample_weight=sample_weight)
    _require(fitted, 0, "A correlation")
    model = placement.cast(placement.to_host(fitted.model_), fitted._dtype)
    cuts, levels = ([row[row < np.inf] for row in own] for own in (model.thresholds, model.levels))
    return Polychoric(np.array(model.matrix), cuts, levels, float(model.smoothing))


def reliability(
    x: Any = None, *, correlation: Any = None, sample_weight: Any = None, missing: str | None = None
) -> Reliability:
    """Cronbach's alpha and McDonald's omega of the sum of the columns, and alpha without each.

    Omega is that of the standardised items, from one factor by maximum likelihood. Items that load
    against the others get a warning, and are not reversed.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> round(jdimred.reliability(X[:50]).alpha, 2)
    0.66
    """
    # It loads optax, which the other checks do without.
    from jdimred.core.reliability import of_items

    fitted = _fitted(x, correlation, _MANY, sample_weight, missing)
    _require(fitted, 0, "Reliability")
    *whole, without, loadings = placement.to_host(executor.derive(of_items, fitted.model_))
    if (against := np.flatnonzero(loadings < 0)).size:
        items = messages.columns(against, getattr(fitted, "feature_names_in_", None))
        text = f"The answers in {items} run against the others, and look reverse-keyed."
        warnings.warn(f"{text} Reverse them, or the reliability is too low.", stacklevel=2)
    alpha, standardized, omega = map(float, whole)
    return Reliability(
        alpha, standardized, omega, placement.cast(without, fitted._dtype), loadings < 0
    )


def _observed(x: Any, sample_weight: Any) -> np.ndarray:
    """Which cells the rows have, with rows repeated by weight, or in proportion if that is huge."""
    cells = ~np.isnan(placement.to_numpy(inputs.table(x)))
    weights = inputs.weights(sample_weight, cells.shape[:1])
    if weights is None:
        return cells
    weights = weights * min(1, max(len(cells), _MAX_REPEATS) / weights.sum())
    return cells.repeat(np.diff(np.cumsum(weights).round(), prepend=0).astype(int), axis=0)


def parallel_analysis(
    x: Any = None,
    *,
    kind: str = "components",
    n_replicates: int = 200,
    quantile: float = 0.95,
    random_state: Any = None,
    correlation: Any = None,
    n_samples: float | None = None,
    sample_weight: Any = None,
    missing: str | None = None,
) -> ParallelAnalysis:
    """Horn's parallel analysis: keep what stands above the eigenvalues of pure noise.

    With missing values, the noise lacks the same cells. With ``correlation="polychoric"`` it has
    the same share of each answer.

    Parameters
    ----------
    kind : {"components", "factors"}
        For "factors" the diagonal holds squared multiple correlations.
    quantile : float
        Of the simulated eigenvalues, which an eigenvalue must exceed.
    random_state : int or RandomState, optional
        None is a fixed draw.

    Examples
    --------
    >>> X, y = load_wine(return_X_y=True)
    >>> jdimred.parallel_analysis(X).n_components
    3
    """
    fitted = _fitted(x, correlation, n_samples, sample_weight, missing)
    settings = {
        "key": inputs.key(random_state),
        "n_samples": max(round(fitted.model_.n_samples.item()), 2),
        "n_replicates": inputs.count("n_replicates", n_replicates),
        "factors": inputs.choice("kind", kind, ("components", "factors")) == "factors",
    }
    level = inputs.real("quantile", quantile, 0, 1)
    model = fitted.model_
    if model.min_pair_count.item() < model.n_samples.item() or model.thresholds is not None:
        settings["observed"] = _observed(x, sample_weight)
    else:
        model = replace(model, pair_counts=None)
    found = executor.derive(diagnostics.parallel_analysis, model, settings=settings)
    observed, simulated = placement.cast(placement.to_host(found), fitted._dtype)
    _require(fitted, observed, "parallel analysis")
    thresholds = np.quantile(simulated, level, axis=0)
    count = int(np.cumprod(observed > thresholds).sum())
    return ParallelAnalysis(count, observed, thresholds, simulated)
