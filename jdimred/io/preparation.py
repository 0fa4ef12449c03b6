"""What a model remembers of how a table became numbers. `jdimred.io.tables` learns it."""

from dataclasses import dataclass
from typing import Any

MISSING, POOL = "(missing)", "(other)"


@dataclass(frozen=True)
class Numbers:
    """A column of numbers. A missing one becomes ``fill``, which is NaN if the model takes it."""

    column: str
    fill: float

    @property
    def names(self) -> list[str]:
        return [self.column]


@dataclass(frozen=True)
class Ranks(Numbers):
    """A column of answers in words. ``values`` has the number of each, in lower case."""

    values: dict[str, float]


@dataclass(frozen=True)
class Levels:
    """A column of text, as one indicator for each of ``levels``.

    Any other text counts as `POOL` if that is a level, and otherwise as the training ``shares``
    of the levels. ``baseline`` is a level that has no indicator.
    """

    column: str
    levels: list[str]
    shares: list[float]
    baseline: str | None = None

    @property
    def names(self) -> list[str]:
        return [f"{self.column}={level}" for level in self.levels if level != self.baseline]


@dataclass(frozen=True)
class Preparation:
    """The rules that make a model's columns, then an optional fitted `StandardScaler`.

    ``label`` and ``row_names`` name the columns that are carried over to the results, and
    ``targets`` those that a regression predicts. ``na`` has the codes of missing values.
    """

    rules: list[Numbers | Levels]
    label: str | None = None
    row_names: str | None = None
    scaler: Any = None
    targets: list[str] | None = None
    na: list[str] | None = None

    @property
    def names(self) -> list[str]:
        return [name for rule in self.rules for name in rule.names]

    @property
    def final_names(self) -> list[str]:
        """Those after the scaler. They differ, so that the model refuses unscaled columns."""
        return [name + " (standardised)" * (self.scaler is not None) for name in self.names]
