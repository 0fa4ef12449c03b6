"""Labels going into a fit, and predictions coming out."""

from typing import Any

import numpy as np
from sklearn.model_selection import KFold, StratifiedKFold

from jdimred.cli.result import Listing, Result
from jdimred.io.tables import Prepared


def labelled_rows(data: Prepared) -> tuple[Any, np.ndarray]:
    """The rows that have a label. The others take no part in the fit, but are scored."""
    if data.labels is None:
        raise ValueError("This method needs labels: name their column with --label.")
    known = ~np.ma.getmaskarray(data.labels)
    if not known.any():
        raise ValueError(f"The label column {data.preparation.label!r} is empty.")
    if known.all():
        return data.features, data.labels.data
    data.steps["Scored but not fitted, for want of a label"] = [f"{np.sum(~known)} row(s)"]
    return data.features[known], data.labels.data[known]


def folds(y: np.ndarray, count: int) -> Any:
    """Shuffled, as files are often sorted, and stratified if every label can be in every fold."""
    is_even = y.dtype.kind != "f" and np.unique(y, return_counts=True)[1].min() >= count
    return (StratifiedKFold if is_even else KFold)(count, shuffle=True, random_state=0)


def _comparable(labels: np.ndarray, other: np.ndarray) -> np.ndarray:
    if labels.dtype.kind in "fiu" and other.dtype.kind in "fiu":
        return labels
    # A file's true and false are read as lower-case text.
    return np.char.lower(labels.astype(str)) if labels.dtype == bool else labels.astype(str)


def add_predictions(result: Result, x: Any, accuracy: str) -> None:
    """Add each row's class and probabilities and, where labels are known, how many are right."""
    model, labels, projected = result.model, result.data.labels, result.scores
    assert projected is not None
    names, probabilities = model.classes_, np.asarray(model.predict_proba(x))
    codes = probabilities.argmax(axis=1)
    result.scores = lambda: [
        *projected(),
        ("predicted", names[codes]),
        *zip((f"P({name})" for name in names), probabilities.T, strict=True),
    ]
    counts = {"Predicted": np.bincount(codes, minlength=len(names))}
    if labels is not None and labels.count():
        known = ~np.ma.getmaskarray(labels)
        given, own = _comparable(labels.data[known], names), _comparable(names, labels.data)
        right = own[codes[known]] == given
        counts = {
            "Rows": np.array([np.sum(given == name) for name in own]),
            "Right": np.bincount(codes[known][right], minlength=len(names)),
        } | counts
        result.facts[accuracy] = right.mean()
        if unknown := np.setdiff1d(given, own).tolist():
            result.data.steps["Labels that the model lacks, counted as wrong"] = [
                *map(str, unknown)
            ]
    result.listings["classes"] = Listing("Class", names.tolist(), counts, "d")
