"""How the members of a batch are laid out: along any number of axes, and under any names."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jdimred._tables import placement
from jdimred.estimators import _inputs as inputs, _messages as messages

_NOT_A_BATCH = (
    "A batch is an array (..., rows, columns) of three axes or more, or a sequence or dict of "
    "tables. For one table use the estimator itself."
)


def per_member(name: str, value: Any, count: int) -> Any:
    """One entry a member: a single vector or number is shared by all."""
    value = inputs.as_array(value)
    is_array = hasattr(value, "shape") or np.isscalar(value)
    value = placement.to_numpy(value) if is_array else list(value)
    if getattr(value, "ndim", 1) == 0:
        return np.broadcast_to(value, (count,))
    if len(value) and np.ndim(value[0]) == 0:
        return np.broadcast_to(np.asarray(value), (count, len(value)))
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} entries, but there are {count} datasets.")
    return value


@dataclass(frozen=True)
class Index:
    """``keys`` name the places of the first axis. Elsewhere, members are numbered in one run."""

    shape: tuple[int, ...]
    keys: list[Any] | None = None

    @staticmethod
    def of(xs: Any) -> tuple["Index", Any]:
        """The index of a batch, and its tables as one stack or list."""
        if isinstance(xs, Mapping):
            index, tables = Index.of(list(xs.values()))
            return Index(index.shape, list(xs)), tables
        shape = tuple(getattr(xs, "shape", ()))
        if isinstance(xs, str) or len(shape) == 2:
            raise ValueError(_NOT_A_BATCH)
        if len(shape) > 3:
            with placement.precision(placement.FLOAT64):
                xs = xs if hasattr(xs, "reshape") else np.asarray(xs)
                xs = xs.reshape(math.prod(shape[:-2]), *shape[-2:])
        tables = xs if len(shape) > 2 else list(xs)
        if not len(tables):
            raise ValueError("The batch is empty.")
        if len(shape) > 2 or not all(getattr(own, "ndim", 0) > 2 for own in tables):
            return Index(shape[:-2] or (len(tables),)), tables
        indices, parts = zip(*map(Index.of, tables), strict=True)
        if len({own.shape for own in indices}) > 1:
            raise ValueError("The arrays of a batch may differ only in their rows and columns.")
        with placement.precision(placement.FLOAT64):
            return Index((len(parts), *indices[0].shape)), [x for part in parts for x in part]

    def __len__(self) -> int:
        return math.prod(self.shape)

    def flat(self, name: str, value: Any) -> Any:
        """Values by row, in the form that `per_member` takes. Later axes may share theirs."""
        if isinstance(value, Mapping):
            if self.keys is None or any(key not in value for key in self.keys):
                raise ValueError(f"If {name} is a dict, it must have the keys of the datasets.")
            value = [value[key] for key in self.keys]
        if value is None or len(self.shape) == 1:
            return value
        inner = Index(self.shape[1:])
        outer = per_member(name, value, self.shape[0])
        parts = [per_member(name, inner.flat(name, own), len(inner)) for own in outer]
        if isinstance(outer, np.ndarray) and outer.ndim > 1:
            return np.concatenate(parts)
        return [own for part in parts for own in part]

    def label(self, member: int) -> Any:
        """What the user calls this member."""
        place: list[Any] = [int(at) for at in np.unravel_index(member, self.shape)]
        place[0] = self.keys[place[0]] if self.keys else place[0]
        return tuple(place) if len(place) > 1 else place[0]

    def labelled(self, by_member: dict[int, str]) -> dict[Any, str]:
        return {self.label(member): by_member[member] for member in sorted(by_member)}

    def report(self, problems: dict[int, str], what: str) -> None:
        messages.report(self.labelled(problems), len(self), what)

    def members(self, label: Any) -> np.ndarray:
        """The numbers of the members at a label, or at any index of the axes."""
        keys = self.keys or []
        first, *rest = label if isinstance(label, tuple) and label not in keys else (label,)
        by_place = not any(isinstance(key, numbers.Integral) for key in keys)
        if not isinstance(first, slice) and first in keys:
            first = keys.index(first)
        elif keys and not (isinstance(first, slice | numbers.Integral) and by_place):
            raise KeyError(first)
        return np.asarray(np.arange(len(self)).reshape(self.shape)[first, *rest])

    def arranged(self, values: Any, by_key: bool = False) -> Any:
        """A stack or list of one value for each member, laid out as the members are."""
        if len(self.shape) > 1 and isinstance(values, list):
            values = np.fromiter(values, object, len(values)).reshape(self.shape).tolist()
        elif len(self.shape) > 1:
            with placement.precision(placement.FLOAT64):
                values = values.reshape(*self.shape, *values.shape[1:])
        return dict(zip(self.keys, values, strict=True)) if by_key and self.keys else values


def gathered(values: list[Any]) -> Any:
    """Numbers, or real arrays of one shape, as a stack with NaN for None; else the list."""
    present = [own for own in values if own is not None]
    is_plain = all(
        isinstance(own, float | np.floating) or (type(own) is np.ndarray and own.dtype.kind == "f")
        for own in present
    )
    if not present or not is_plain or len(set(map(np.shape, present))) > 1:
        return values
    absent = np.full_like(present[0], np.nan)
    return np.array([absent if own is None else own for own in values])
