"""Does a new row belong with the rows that a PCA was fitted to?"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone

from jdimred._runtime.batches import take
from jdimred._runtime.progress import tracked
from jdimred._tables.placement import to_numpy
from jdimred.estimators import _inputs as inputs
from jdimred.estimators._problem import Problem, split
from jdimred.estimators.spectral import PCA

_MIN_ROWS = 10


@dataclass(frozen=True)
class ControlLimits:
    """The values of `PCA.t_squared` and `PCA.residual` that a share ``alpha`` of rows exceeds.

    Attributes
    ----------
    pca : PCA
        Fitted to all rows.
    t_squared, residual, alpha : float
    """

    pca: PCA
    t_squared: float
    residual: float
    alpha: float

    def contains(self, X: Any) -> np.ndarray:
        """Which rows are within both limits. Of ordinary rows, up to ``2 alpha`` are not."""
        within = to_numpy(self.pca.t_squared(X)) <= self.t_squared
        return within & (to_numpy(self.pca.residual(X)) <= self.residual)


def _limit(values: np.ndarray, alpha: float) -> float:
    """The value that another draw exceeds with chance ``alpha``, whatever the distribution.

    It exceeds the j-th largest of n with chance ``j / (n + 1)``. Beyond the largest, the tail
    is taken to be exponential, as that of a sum of squares is.
    """
    expected = alpha * (len(values) + 1)
    if expected >= 1:
        return float(np.quantile(values, 1 - alpha, method="weibull"))
    top = np.sort(values)[-int(len(values) ** 0.5) - 1 :]
    return float(top[-1] - np.mean(top[1:] - top[0]) * np.log(expected))


def control_limits(
    pca: PCA, x: Any, *, alpha: float = 0.01, cv: Any = 10, groups: Any = None
) -> ControlLimits:
    """Fit a PCA, and find the limits of its T-squared and its residual for new rows.

    Training rows lie closer to their own components than new rows do, so the usual F and
    chi-square limits raise too many alarms unless rows far outnumber columns. These limits are
    quantiles over rows that were held out of the fit, and assume no distribution.

    Parameters
    ----------
    pca : PCA
        It is cloned. Its fits to the folds keep as many components as that to all rows.
    x : (n, d)
        Rows that all belong.
    alpha : float
        The false-alarm rate of each limit. Below ``1 / (n + 1)`` it is extrapolated.
    cv, groups
        As in `cross_validate`. Folds are runs of rows, which suits rows in order of time.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> limits = jdimred.control_limits(jdimred.PCA(2), X[:50])
    >>> limits.contains(X[[0, 100]])
    array([ True, False])
    """
    if not isinstance(pca, PCA):
        raise TypeError(f"control_limits needs a jdimred PCA, got {pca!r}.")
    if not 0 < inputs.real("alpha", alpha, 0, 1) < 1:
        raise ValueError(f"alpha must lie between 0 and 1, got {alpha!r}.")
    fitted, table = clone(pca).fit(x), inputs.table(x, may_be_sparse=True)
    if table.shape[0] < _MIN_ROWS:
        raise ValueError(f"Limits need at least {_MIN_ROWS} rows, got {table.shape[0]}.")
    problem = Problem.of(pca, table, None, groups, None)
    table = problem.given
    folds, held_out = split(problem, cv, None), []
    template = clone(pca).set_params(n_components=fitted.n_components_)
    for fold in tracked(range(len(folds)), len(folds), "Folds"):
        weights = np.bincount(folds.train(fold), minlength=len(problem))
        model, rows = template.fit(table, None, weights), take(table, folds.test(fold))
        held_out.append([to_numpy(model.t_squared(rows)), to_numpy(model.residual(rows))])
    within, outside = (_limit(own[~np.isnan(own)], alpha) for own in np.hstack(held_out))
    # With nothing left outside the components, a residual is rounding, which grows with the row.
    variances = np.asarray(fitted.explained_variance_)
    rounding = np.finfo(variances.dtype).eps * variances.sum()
    return ControlLimits(fitted, within, max(outside, float(rounding)), float(alpha))
