"""What a command found in one file, in a form that can be printed or written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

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
            own = [
                ("row" if rules.row_names == "(column 1)" else str(rules.row_names), data.row_names)
            ]
        if data.labels is not None:
            own.append((str(rules.label), data.labels))
        return own + (self.scores() if self.scores else [])


def by_axis(model: Any, matrix: Any) -> dict[str, np.ndarray]:
    """The columns of a matrix under the names of the model's axes, or of its chosen columns."""
    matrix = np.asarray(matrix)
    is_selector = hasattr(model, "get_support") or not hasattr(model, "n_components")
    names = model.get_feature_names_out() if is_selector else axis_names(model, matrix.shape[1])
    return dict(zip(names, matrix.T, strict=True))
