"""What a command found in one file, with its labels and predictions, ready to print or write."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import KFold, StratifiedKFold

from jdimred.io.descriptions import axis_names
from jdimred.io.tables import Prepared


class Listing(NamedTuple):
    """A small table. ``shown`` picks the rows for a terminal, if not the first."""

    heading: str
    names: Sequence[Any]
    columns: dict[str, np.ndarray]
    form: str = "#.4g"
    shown: np.ndarray | None = None


@dataclass
class Result:
    """``facts`` are the single figures by which files are compared.

    ``listings`` go by the name of their CSV file. ``scores`` and ``figures`` cost time, so they
    are only called when they are wanted; a figure is given the `jdimred.plot` module.
    """

    title: str
    data: Prepared
    model: Any
    facts: dict[str, Any] = field(default_factory=dict)
    listings: dict[str, Listing] = field(default_factory=dict)
    scores: Callable[[], list[tuple[str, Any]]] | None = None
    figures: dict[str, Callable[[Any], Any]] = field(default_factory=dict)
    cautions: list[str] = field(default_factory=list)
    is_new_model: bool = True

    def rows(self) -> list[tuple[str, Any]]:
        """The columns of scores.csv: each row's name, its label, and its scores."""
        data, rules = self.data, self.data.preparation
        own: list[tuple[str, Any]] = [("row", np.arange(len(data.features)) + 1)]
        if data.row_names is not None:
            title = "row" if rules.row_names == "(column 1)" else str(rules.row_names)
            own = [(title, data.row_names)]
        if data.labels is not None:
            own.append((str(rules.label), data.labels))
        return own + (self.scores() if self.scores else [])


def by_axis(model: Any, matrix: Any) -> dict[str, np.ndarray]:
    """The columns of a matrix under the names of the model's axes, or of its chosen columns."""
    matrix = np.asarray(matrix)
    is_selector = not hasattr(model, "n_components_") and not hasattr(model, "embedding_")
    names = model.get_feature_names_out() if is_selector else axis_names(model, matrix.shape[1])
    return dict(zip(names, matrix.T, strict=True))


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


def splitter(y: np.ndarray, count: int) -> Any:
    """Shuffled, as files are often sorted, and stratified if every label can be in every fold."""
    is_even = np.asarray(y).dtype.kind != "f" and np.unique(y, return_counts=True)[1].min() >= count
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
    chances = [(f"P({name})", own) for name, own in zip(names, probabilities.T, strict=True)]
    result.scores = lambda: [*projected(), ("predicted", names[codes]), *chances]
    counts = {"Predicted": np.bincount(codes, minlength=len(names))}
    if labels is not None and labels.count():
        known = ~np.ma.getmaskarray(labels)
        given, own = _comparable(labels.data[known], names), _comparable(names, labels.data)
        right = own[codes[known]] == given
        hits = np.bincount(codes[known][right], minlength=len(names))
        counts = {"Rows": np.sum(given == own[:, None], axis=1), "Right": hits} | counts
        result.facts[accuracy] = right.mean()
        if unknown := np.setdiff1d(given, own).astype(str).tolist():
            result.data.steps["Labels that the model lacks, counted as wrong"] = unknown
    result.listings["classes"] = Listing("Class", names.tolist(), counts, "d")


def add_estimates(result: Result, x: Any, names: list[Any]) -> None:
    """Add a regression's prediction of each target."""
    values, projected = np.reshape(result.model.predict(x), (len(x), -1)), result.scores
    assert projected is not None
    columns = [(f"predicted {name}", own) for name, own in zip(names, values.T, strict=True)]
    result.scores = lambda: [*projected(), *columns]
