"""Status flags as messages that name the cause, the column and the remedy."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from scipy.sparse import issparse
from sklearn.exceptions import ConvergenceWarning

from jdimred._numerics.models import Status
from jdimred._numerics.moments import is_coarse
from jdimred._numerics.tuning import current
from jdimred._runtime.executor import Dataset
from jdimred._tables import blocks, placement
from jdimred._tables.placement import AnyArray, precision, result_dtype, to_numpy

Names = np.ndarray | None
Advice = str | None
Caution = tuple[type[Warning], str]

_SCANNED_CELLS = 1 << 22
_LISTED = 5


class NonFiniteError(ValueError):
    """A table holds NaN or infinity. ``advice`` is as for `non_finite`."""

    advice: Advice = ""


def listed(items: Sequence[object]) -> str:
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(str(item) for item in items[:_LISTED]) + more


def columns(indices: Sequence[int] | np.ndarray, names: Names) -> str:
    labels = [int(index) if names is None else repr(str(names[index])) for index in indices]
    return ("column " if len(labels) == 1 else "columns ") + listed(labels)


def _bad_cells(x: Any, weights: Any, is_bad: Callable[[Any], Any]) -> tuple[np.ndarray, np.ndarray]:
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
    for span in placement.chunks(len(x), _SCANNED_CELLS // x.shape[1]):
        bad = is_bad(x[span]) & present[span, None]
        rows[span] = bad.any(axis=1)
        affected |= bad.any(axis=0)
    return rows, affected


def incomplete_rows(x: AnyArray) -> np.ndarray:
    return _bad_cells(x, None, lambda cells: cells != cells)[0]


def non_finite(x: Any, weights: Any, names: Names, advice: Advice = "") -> NonFiniteError | None:
    """The error that says where present rows hold NaN or infinity, if they do.

    ``advice`` names the estimator's own way to handle NaN, or is None if NaN is allowed.
    """

    def is_bad(cells: Any) -> Any:
        return abs(cells) == np.inf if advice is None else ~(abs(cells) < np.inf)

    rows, affected = _bad_cells(x, weights, is_bad)
    if not rows.any():
        return None
    where = f"{columns(np.flatnonzero(affected), names)}, first in row {rows.argmax()}"
    remedy = f" {advice}Impute them (sklearn.impute.SimpleImputer does), or leave those rows out."
    what, remedy = ("infinity", "") if advice is None else ("NaN or infinity", remedy)
    error = NonFiniteError(f"X contains {what} in {where}.{remedy}")
    error.advice = advice
    return error


def _too_little_weight(data: Dataset, names: Names) -> str:
    if data.weights is not None and not data.weights.any():
        return "Every sample_weight is zero, so there are no rows to fit."
    need = "more rows than classes" if data.labels is not None else "more than 1 row"
    if (empty := np.flatnonzero(np.isnan(data.present()).all(axis=0))).size:
        return f"There are only missing values in {columns(empty, names)}. Drop it."
    if data.moments is not None:
        seen = f"{data.moments.counts.sum():g} row(s), counted by weight"
        return f"The chunks so far hold {seen}, but estimating a variance takes {need}."
    if data.weights is None:
        return f"X has {data.x.shape[0]} sample(s), but estimating a variance takes {need}."
    return (
        f"sample_weight sums to {data.weights.sum():g}. Weights are repeat counts, and estimating "
        f"a variance takes {need}: rescale them, for example to sum to the number of rows."
    )


def failure(status: int, data: Dataset, names: Names, advice: Advice = "") -> str | ValueError:
    """The reason for a fatal status."""
    if status & Status.BAD_WEIGHTS:
        assert data.weights is not None
        row = int(np.argmax(~((data.weights >= 0) & (data.weights < np.finfo(np.float32).max))))
        return f"sample_weight must be finite and not negative; row {row} has {data.weights[row]}."
    if status & Status.NON_FINITE and (where := non_finite(data.x, data.weights, names, advice)):
        return where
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


def cautions(status: int, data: Dataset, names: Names) -> list[Caution]:
    """What the user should know of a fit that succeeded with this status."""
    found: list[Caution] = []
    if status & Status.COARSE_COLUMN:
        x, dtype = data.present(), result_dtype(data.x)
        least = np.fmin.reduce(x)
        std = np.nanstd(x - least, axis=0, dtype=np.float64)
        coarse = np.flatnonzero(is_coarse(least, std / 2, float(np.finfo(dtype).eps)))
        text = (
            f"The standard deviation of {columns(coarse, names)} is only a few rounding steps of "
            f"{dtype} at that offset, so it is largely rounding. Subtract the offset before "
            f"converting to {dtype}."
        )
        found.append((UserWarning, text))
    if status & Status.NOT_CONVERGED:
        found.append((ConvergenceWarning, "The solver stopped short of its tolerance."))
    # A singular matrix has a warning of its own.
    if status & Status.UNRESOLVED and not status & Status.SINGULAR:
        text = (
            "The weakest axes are inexact or zero: beside the strongest they are lost in rounding, "
            "and a more careful fit would not help or does not fit in memory. Look for outliers "
            "or columns of very different scale, or ask for fewer axes."
        )
        narrow = "The weakest axes are lost in float32, and this device has no float64."
        found.append((UserWarning, text if current().has_float64 else narrow))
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


def looks_wrong(result: AnyArray) -> bool:
    """Whether a result may come from input that is not finite; cheaper than scanning that."""
    is_real = result.dtype.kind == "f"
    if isinstance(result, np.ndarray):
        return not blocks.all_finite(result) if is_real else bool(result.min() < 0)
    with placement.precision(result.dtype), np.errstate(all="ignore"):
        return not np.isfinite(result.sum()) if is_real else bool(result.min() < 0)


def unusable_rows(x: AnyArray, result: AnyArray, names: Any, advice: Advice) -> Exception | None:
    """Why a result that `looks_wrong` is wrong, if it is. A log probability may be -inf."""
    result = placement.to_numpy(result)
    lost: Any = np.isnan(result) if result.dtype.kind == "f" else result < 0
    lost = lost.reshape(len(lost), -1).any(axis=1)
    overflowed = (lost & ~incomplete_rows(x) if advice is None else lost).any()
    too_large = ValueError(f"X has values too large for {placement.result_dtype(x)}.")
    return non_finite(x, None, names, advice) or (too_large if overflowed else None)


def require_finite(x: Any, weights: np.ndarray | None, names: Names, advice: Advice = "") -> None:
    if looks_wrong(x) and (reason := non_finite(x, weights, names, advice)):
        raise reason


def report(problems: dict[Any, str], total: int, what: str, kind: str = "dataset") -> None:
    """One warning for all the datasets of a batch that have a problem."""
    if problems:
        first, indices = next(iter(problems)), listed(list(problems))
        text = f"{len(problems)} of {total} {kind}s {what} ({indices}). {kind.title()} {first}: "
        warnings.warn(text + problems[first], UserWarning, stacklevel=5)
