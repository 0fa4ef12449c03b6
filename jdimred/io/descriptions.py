"""What figures and summaries read from a fitted estimator, whichever method it is."""

from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from jdimred._runtime.method import Method

_MEASURES = {
    "feature_importances_": "Importance",
    "variances_": "Variance",
    "vif_": "Variance inflation factor",
    "scores_": "Score",
}


def attribute(model: Any, figure: str, *names: str) -> np.ndarray:
    """The first of these attributes that a single fitted estimator has."""
    check_is_fitted(model)
    if hasattr(model, "failed_"):
        raise TypeError(f"{figure} draws one model: pass batch[i].")
    for name in names:
        if hasattr(model, name):
            return np.asarray(getattr(model, name))
    wanted = " or ".join(names)
    raise TypeError(f"{figure} needs a model with {wanted}, not {type(model).__name__}.")


def axis_names(model: Any, count: int) -> list[str]:
    prefix = getattr(model, "_method", Method).axis_prefix
    return [f"{prefix}{at + 1}" for at in range(count)]


def share_of(model: Any) -> str:
    """What ``explained_variance_ratio_`` is a share of."""
    return "separation" if hasattr(model, "fisher_ratios_") else "variance"


def axis_title(model: Any, axis: int) -> str:
    name = axis_names(model, axis + 1)[axis]
    is_only_axis = len(getattr(model, "classes_", ())) == 2 and hasattr(model, "fisher_ratios_")
    if is_only_axis or not hasattr(model, "explained_variance_ratio_"):
        return name
    return f"{name} ({float(model.explained_variance_ratio_[axis]):.1%} of {share_of(model)})"


def variable_names(model: Any) -> np.ndarray:
    numbered = [f"x{at}" for at in range(model.n_features_in_)]
    if hasattr(model, "feature_positions_"):
        numbered = [f"{own:g}" for own in model.feature_positions_]
    return np.asarray(getattr(model, "feature_names_in_", numbered), object)


def positions(model: Any) -> np.ndarray | None:
    """The columns' names as numbers, if five or more are in order, as wavelengths are."""
    try:
        found = variable_names(model).astype(np.float64)
    except ValueError:
        return None
    return (
        found if len(found) >= 5 and abs(np.sign(np.diff(found)).sum()) == len(found) - 1 else None
    )


def loading_matrix(model: Any) -> tuple[np.ndarray, str]:
    """How each variable relates to each axis (d, k), and the name of that measure."""
    if hasattr(model, "x_structure_"):
        return attribute(model, "A loading plot", "x_structure_"), "Correlation"
    if hasattr(model, "x_loadings_"):
        return attribute(model, "A loading plot", "x_loadings_"), "Loading"
    if hasattr(model, "loadings_"):
        is_correlation = getattr(model, "standardize", False)
        matrix = attribute(model, "A loading plot", "loadings_")
        return matrix, "Correlation" if is_correlation else "Loading"
    matrix = attribute(model, "A loading plot", "structure_", "components_")
    return (matrix, "Correlation") if hasattr(model, "structure_") else (matrix.T, "Weight")


def measure_of(selector: Any) -> tuple[np.ndarray, str]:
    """What a filter or a forest judged each column by, and its name."""
    if hasattr(selector, "sizes_"):
        raise TypeError("A search scores steps, not columns: draw its selection_path.")
    values = attribute(selector, "importances", *_MEASURES)
    return values, next(title for name, title in _MEASURES.items() if hasattr(selector, name))


def strongest(matrix: np.ndarray, most: int) -> np.ndarray:
    """All rows in their order if they are few, and otherwise the best of each axis in turn.

    Taking turns keeps a first axis of large values from claiming every place.
    """
    if len(matrix) <= most:
        return np.arange(len(matrix))
    strength = np.abs(matrix)
    by_turns = np.argsort(-strength[:, strength.any(axis=0) | ~strength.any()], 0, kind="stable")
    rows, first = np.unique(by_turns[:most], return_index=True)
    order = np.argsort(first)[:most]
    axis = first[order] % by_turns.shape[1]
    return rows[order[np.argsort(axis, kind="stable")]]


def project(model: Any, x: Any, axes: tuple[int, ...]) -> np.ndarray:
    """The scores (n, len(axes)) of ``x`` on these axes."""
    if hasattr(model, "failed_"):
        raise TypeError("A figure draws one model: pass batch[i].")
    z = np.asarray(model.transform(x), np.float64)
    if not all(0 <= axis < z.shape[1] for axis in axes):
        raise ValueError(
            f"The model has {z.shape[1]} axis or axes, counted from 0, but the figure needs "
            f"{list(axes)}. plot.histograms shows a single axis."
        )
    return z[:, list(axes)]
