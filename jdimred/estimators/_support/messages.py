"""Status flags as messages that name the cause, the column and the remedy."""

from collections.abc import Sequence

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from jdimred._runtime.placement import AnyArray, result_dtype
from jdimred._runtime.single import Dataset
from jdimred.core import Status
from jdimred.core.moments import is_coarse

Names = np.ndarray | None
Caution = tuple[type[Warning], str]

_SCANNED_CELLS = 1 << 22
_LISTED = 5


def listed(items: Sequence[object]) -> str:
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(str(item) for item in items[:_LISTED]) + more


def columns(indices: Sequence[int] | np.ndarray, names: Names) -> str:
    labels = [int(index) if names is None else repr(str(names[index])) for index in indices]
    return ("column " if len(labels) == 1 else "columns ") + listed(labels)


def non_finite(
    x: AnyArray, weights: np.ndarray | None, names: Names, gaps: str | None = ""
) -> str | None:
    """Say where present rows hold NaN or infinity, if they do.

    ``gaps`` names the estimator's own way to handle NaN, or is None if NaN is allowed.
    """
    x, step = np.asarray(x), max(_SCANNED_CELLS // x.shape[1], 1)
    affected, first_row = np.zeros(x.shape[1], bool), None
    for start in range(0, len(x), step):
        part = x[start : start + step]
        bad = np.isinf(part) if gaps is None else ~np.isfinite(part)
        if weights is not None:
            bad[weights[start : start + step] == 0] = False
        if first_row is None and bad.any():
            first_row = start + int(bad.any(axis=1).argmax())
        affected |= bad.any(axis=0)
    if first_row is None:
        return None
    where = f"{columns(np.flatnonzero(affected), names)}, first in row {first_row}"
    if gaps is None:
        return f"X contains infinity in {where}."
    return (
        f"X contains NaN or infinity in {where}. {gaps}Fill the gaps (sklearn.impute.SimpleImputer "
        "does), or leave those rows out of a fit with a sample_weight of 0."
    )


def _too_little_weight(data: Dataset) -> str:
    if data.weights is not None and not data.weights.any():
        return "Every sample_weight is zero, so there are no rows to fit."
    need = "more rows than classes" if data.labels is not None else "more than 1 row"
    if data.weights is None:
        return f"X has {len(data.x)} sample(s), but estimating a variance takes {need}."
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
        return where
    if status & Status.TOO_LITTLE_WEIGHT:
        return _too_little_weight(data)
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


def cautions(status: int, data: Dataset, names: Names, in_float64: bool) -> list[Caution]:
    """What the user should know of a fit that succeeded with this status."""
    found: list[Caution] = []
    if status & Status.COARSE_COLUMN:
        x, dtype = np.asarray(data.x), result_dtype(data.x)
        x = x if data.weights is None else x[data.weights != 0]
        spread = (x - x[0]).std(axis=0, dtype=np.float64)
        coarse = np.flatnonzero(is_coarse(x[0], spread / 2, float(np.finfo(dtype).eps)))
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
    if status & Status.UNRESOLVED and not in_float64:
        found.append(
            (UserWarning, "The weakest axes are lost in float32, and this device has no float64.")
        )
    return found
