"""Status flags as messages that name the cause, the column and the remedy."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from scipy.sparse import issparse
from sklearn.exceptions import ConvergenceWarning

from jdimred._runtime.placement import AnyArray, precision, result_dtype, to_numpy
from jdimred._runtime.single import Dataset
from jdimred.core import Status
from jdimred.core.moments import is_coarse

Names = np.ndarray | None
Caution = tuple[type[Warning], str]

_SCANNED_CELLS = 1 << 22
_LISTED = 5


class NonFiniteError(ValueError):
    """A table holds NaN or infinity. ``gaps`` is as for `non_finite`."""

    gaps: str | None = ""


def listed(items: Sequence[object]) -> str:
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(str(item) for item in items[:_LISTED]) + more


def columns(indices: Sequence[int] | np.ndarray, names: Names) -> str:
    labels = [int(index) if names is None else repr(str(names[index])) for index in indices]
    return ("column " if len(labels) == 1 else "columns ") + listed(labels)


def _bad_cells(
    x: Any, weights: np.ndarray | None, is_bad: Callable[[Any], Any]
) -> tuple[np.ndarray, np.ndarray]:
    """Which rows and which columns have a bad cell, among the present rows."""
    present = np.ones(x.shape[0], bool) if weights is None else weights != 0
    if isinstance(x, jax.Array):
        with precision(x.dtype):
            bad = is_bad(x) & present[:, None]
            return to_numpy(bad.any(axis=1)), to_numpy(bad.any(axis=0))
    rows, affected = np.zeros(x.shape[0], bool), np.zeros(x.shape[1], bool)
    if issparse(x):
        entries = x.tocoo()
        found = is_bad(entries.data) & present[entries.row]
        rows[entries.row[found]] = affected[entries.col[found]] = True
        return rows, affected
    step = max(_SCANNED_CELLS // x.shape[1], 1)
    for span in (slice(start, start + step) for start in range(0, len(x), step)):
        bad = is_bad(x[span]) & present[span, None]
        rows[span] = bad.any(axis=1)
        affected |= bad.any(axis=0)
    return rows, affected


def rows_with_gaps(x: AnyArray) -> np.ndarray:
    return _bad_cells(x, None, lambda cells: cells != cells)[0]


def non_finite(
    x: AnyArray, weights: np.ndarray | None, names: Names, gaps: str | None = ""
) -> NonFiniteError | None:
    """The error that says where present rows hold NaN or infinity, if they do.

    ``gaps`` names the estimator's own way to handle NaN, or is None if NaN is allowed.
    """

    def is_bad(cells: Any) -> Any:
        return abs(cells) == np.inf if gaps is None else ~(abs(cells) < np.inf)

    rows, affected = _bad_cells(x, weights, is_bad)
    if not rows.any():
        return None
    where = f"{columns(np.flatnonzero(affected), names)}, first in row {rows.argmax()}"
    error = NonFiniteError(
        f"X contains infinity in {where}."
        if gaps is None
        else f"X contains NaN or infinity in {where}. {gaps}Fill the gaps "
        "(sklearn.impute.SimpleImputer does), or leave those rows out."
    )
    error.gaps = gaps
    return error


def _too_little_weight(data: Dataset, names: Names) -> str:
    if data.weights is not None and not data.weights.any():
        return "Every sample_weight is zero, so there are no rows to fit."
    need = "more rows than classes" if data.labels is not None else "more than 1 row"
    if (empty := np.flatnonzero(np.isnan(data.present()).all(axis=0))).size:
        return f"There are only gaps in {columns(empty, names)}. Drop it."
    if data.moments is not None:
        seen = f"{data.moments.counts.sum():g} row(s), counted by weight"
        return f"The chunks so far hold {seen}, but estimating a variance takes {need}."
    if data.weights is None:
        return f"X has {data.x.shape[0]} sample(s), but estimating a variance takes {need}."
    return (
        f"sample_weight sums to {data.weights.sum():g}. Weights are repeat counts, and estimating "
        f"a variance takes {need}: rescale them, for example to sum to the number of rows."
    )


def failure(status: int, data: Dataset, names: Names, gaps: str | None = "") -> str:
    """The reason for a fatal status."""
    if status & Status.BAD_WEIGHTS:
        assert data.weights is not None
        row = int(np.argmax(~((data.weights >= 0) & (data.weights < np.finfo(np.float32).max))))
        return f"sample_weight must be finite and not negative; row {row} has {data.weights[row]}."
    if status & Status.NON_FINITE and (where := non_finite(data.x, data.weights, names, gaps)):
        return str(where)
    if status & Status.TOO_LITTLE_WEIGHT:
        return _too_little_weight(data, names)
    if status & Status.TOO_FEW_CLASSES:
        return "At least 2 classes must have rows and a positive prior, but only one class does."
    if status & Status.BAD_SETTING:
        return f"A setting is out of the range of {result_dtype(data.x)}."
    if status & Status.NOT_POSITIVE_DEFINITE:
        return (
            "The kernel is not symmetric and positive semi-definite on these rows. "
            "Use a valid kernel, or a larger ridge if it is only slightly indefinite."
        )
    return (
        f"The values are too large or too small to square in {result_dtype(data.x)}. "
        "Rescale the columns, for example with StandardScaler."
    )


def cautions(status: int, data: Dataset, names: Names, unresolved: str) -> list[Caution]:
    """What the user should know of a fit that succeeded with this status."""
    found: list[Caution] = []
    if status & Status.COARSE_COLUMN:
        x, dtype = data.present(), result_dtype(data.x)
        least = np.fmin.reduce(x)
        spread = np.nanstd(x - least, axis=0, dtype=np.float64)
        coarse = np.flatnonzero(is_coarse(least, spread / 2, float(np.finfo(dtype).eps)))
        found.append(
            (
                UserWarning,
                f"The spread of {columns(coarse, names)} is only a few rounding steps of {dtype} "
                "at that offset, so it is largely rounding. Subtract the offset before converting "
                f"to {dtype}.",
            )
        )
    if status & Status.NOT_CONVERGED:
        found.append((ConvergenceWarning, "The solver stopped short of its tolerance."))
    # A singular matrix has a warning of its own.
    if status & Status.UNRESOLVED and not status & Status.SINGULAR:
        found.append((UserWarning, unresolved))
    return found


_OF_REFITS = {
    Status.COARSE_COLUMN: "a column that varies by only a few rounding steps",
    Status.UNRESOLVED: "weak axes that are lost in rounding",
    Status.NOT_CONVERGED: "a solver that stopped short of its tolerance",
    Status.HEYWOOD: "a Heywood case",
    Status.NOT_IDENTIFIED: "a model that is not identified",
    Status.SINGULAR: "a singular correlation matrix",
    Status.SMOOTHED: "pairwise correlations that had to be smoothed",
}


def warn_of_refits(statuses: Any, what: str) -> None:
    """One warning for the flags that the fits of an experiment were left with."""
    flags = int(np.bitwise_or.reduce(statuses, None))
    if found := [text for bit, text in _OF_REFITS.items() if flags & bit]:
        warnings.warn(f"Some {what} had {', or '.join(found)}.", UserWarning, stacklevel=5)
