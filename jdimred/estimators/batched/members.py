"""The input of a batch, checked member by member so that a bad one spoils only itself."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jdimred._runtime.batches import Batch, PerMember, like_member
from jdimred._tables import placement
from jdimred.estimators import _inputs as inputs
from jdimred.estimators._base import Estimator, Schema
from jdimred.estimators.batched.index import Index, per_member


@contextmanager
def noting(cautions: dict[int, str], *members: int) -> Iterator[None]:
    """The context in which the first warning becomes a caution of these members."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    cautions |= dict.fromkeys(members, str(caught[0].message)) if caught else {}


@dataclass
class Members:
    """Tables, the reason for each one that cannot be used, and what the others should know.

    ``device`` is where results belong, if the user gave JAX arrays.
    """

    index: Index
    xs: PerMember
    shapes: np.ndarray
    names: list[np.ndarray | None] = field(default_factory=list)
    device: Any = None
    given: Any = None
    errors: dict[int, str] = field(default_factory=dict)
    cautions: dict[int, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, index: int) -> Any:
        """A table as the user gave it."""
        return Batch(self.xs)[index].x if self.given is None else self.given[index]

    @property
    def stacked(self) -> bool:
        return isinstance(self.xs, np.ndarray | jax.Array)

    @property
    def usable(self) -> np.ndarray:
        everyone = np.arange(len(self))
        return np.delete(everyone, list(self.errors)) if self.errors else everyone

    def attempt(self, check: Callable[[int], Any], notes_warnings: bool = False) -> list[Any]:
        """``check(index)`` of each usable member, and None for those that are not or fail it."""
        results: list[Any] = [None] * len(self)
        for index in self.usable.tolist():
            try:
                with noting(self.cautions, index) if notes_warnings else nullcontext():
                    results[index] = check(index)
            except (TypeError, ValueError) as error:
                self.errors[index] = str(error)
        return results

    def nothing_usable(self, verb: str, index: int = 0) -> ValueError:
        label, reason = self.index.label(index), self.errors[index]
        return ValueError(f"No dataset could be {verb}. Dataset {label}: {reason}")

    @contextmanager
    def only(self, chosen: np.ndarray) -> Iterator["Members"]:
        """These members alone. If they all fail, that is no error of the batch's."""
        others = dict.fromkeys(np.setdiff1d(np.arange(len(self)), chosen).tolist(), "")
        part = replace(self, errors=others)
        with suppress(ValueError):
            yield part
        self.errors |= {index: reason for index, reason in part.errors.items() if reason}

    def common_columns(self) -> tuple[int, np.ndarray | None]:
        """The number and the names that most usable members have."""
        usable = self.usable
        names = (self.names[index] for index in usable) if self.names else ()
        named = Counter(tuple(own) for own in names if own is not None)
        n_features = int(np.bincount(self.shapes[usable, 1], minlength=1).argmax())
        return n_features, np.array(named.most_common(1)[0][0], object) if named else None

    def require(self, n_features: Any, names: np.ndarray | None) -> None:
        """Fail the members that have other columns than these."""
        for index in np.flatnonzero(self.shapes[:, 1] != n_features).tolist():
            expected = np.broadcast_to(n_features, len(self))[index]
            found = self.shapes[index, 1]
            self.errors.setdefault(index, f"It has {found} columns, where {expected} are expected.")
        for index, own in enumerate(self.names):
            if not (names is None or own is None or np.array_equal(own, names)):
                self.errors.setdefault(index, "Its columns have other names, or another order.")


def read(value: Any) -> Members:
    index, tables = Index.of(value)
    return read_tables(tables, index)


def read_one(table: Any, index: Index) -> Members:
    """One table for every member."""
    x, names = inputs.table(table), inputs.column_names(table)
    with placement.precision(placement.FLOAT64):
        stack = x.__array_namespace__().broadcast_to(x, (len(index), *x.shape))
    return replace(
        read_tables(stack, index), names=[names] * len(index), given=[table] * len(index)
    )


def read_tables(value: Any, index: Index) -> Members:
    """A (b, n, d) stack as it is, or a list of tables as one of host arrays."""
    array = inputs.as_array(value)
    if getattr(array, "ndim", 0) == 3 and not isinstance(array, jax.Array):
        array = np.asarray(array)
    if getattr(array, "ndim", 0) == 3 and array.size and inputs.is_real(array):
        device = value.sharding if isinstance(value, jax.Array) else None
        return Members(index, array, np.tile(array.shape[1:], (len(array), 1)), device=device)
    given = list(array)

    device = given[0].sharding if isinstance(given[0], jax.Array) else None
    names = [inputs.column_names(table) for table in given]
    members = Members(index, [], np.zeros((len(given), 2), int), names, device, given)
    tables = members.attempt(lambda index: inputs.table(given[index]))
    dtypes = {placement.result_dtype(tables[index]) for index in members.usable}
    dtype = max(dtypes, key=lambda dtype: dtype.itemsize, default=placement.FLOAT64)
    members.xs = [np.asarray(np.empty((0, 0)) if x is None else x, dtype) for x in tables]
    members.shapes = np.array([x.shape for x in members.xs])
    return members


def read_weights(members: Members, value: Any) -> Any:
    if value is None:
        return None
    given = per_member("sample_weight", value, len(members))
    if members.stacked and getattr(given, "shape", None) == members.xs.shape[:2]:  # type: ignore[union-attr]
        return given.astype(np.float64, copy=False)
    return members.attempt(lambda i: inputs.weights(given[i], (int(members.shapes[i, 0]),)))


def read_labels(members: Members, value: Any, weights: Any, kind: str) -> Any:
    if kind == "none":
        return None
    if value is None:
        raise ValueError("This estimator requires ys to be passed, but it is None.")
    given = per_member("ys", value, len(members))
    whole = members.stacked and getattr(given, "shape", None) == members.xs.shape[:2]  # type: ignore[union-attr]
    is_plain = whole and given.dtype.kind not in "fO" and not isinstance(weights, list)
    if is_plain and kind != "numbers":
        return given

    def checked(index: int) -> np.ndarray:
        own = None if weights is None else weights[index]
        return inputs.target_vector(kind, given[index], members.shapes[index, 0], own)

    return members.attempt(checked)


def count_present(members: Members, batch: Batch) -> np.ndarray:
    """The rows of each member that have weight, and 0 for one that is not usable."""
    counts, usable = np.zeros(len(members), np.int64), members.usable
    weights = batch.weights
    sizes = members.shapes[usable, 0]
    counts[usable] = sizes if weights is None else [np.count_nonzero(weights[i]) for i in usable]
    return counts


def classes_of(template: Estimator, y: np.ndarray, ys: Any) -> np.ndarray | None:
    """Those of one member. A label that is missing can only be that of an absent row."""
    with suppress(ValueError):
        return template._encode(y, None, inputs.is_categorical(ys))[0]
    return None


def encoded(
    members: Members, labels: Any, weights: Any, template: Estimator, ys: Any
) -> tuple[Batch, Schema]:
    """The batch with its weights and targets. Its classes are those of all members together."""
    usable, classes, n_targets, is_categorical = members.usable, None, 0, inputs.is_categorical(ys)
    if isinstance(labels, np.ndarray):
        classes, labels = template._encode(labels, weights, is_categorical)
    elif labels is not None and usable.size:
        parts, labels = [labels[index] for index in usable], list(labels)
        if len({part.dtype.kind in "US" for part in parts}) > 1:
            parts = [part.astype(object) for part in parts]
        if len({part.shape[1:] for part in parts}) > 1:
            raise ValueError("Every dataset's y must have the same number of columns.")
        joined = None if weights is None else np.concatenate([weights[index] for index in usable])
        classes, codes = template._encode(np.concatenate(parts), joined, is_categorical)
        n_targets, ends = sum(parts[0].shape[1:]), np.cumsum(members.shapes[usable, 0])
        for index, part in zip(usable, np.split(codes, ends[:-1]), strict=True):
            labels[index] = part
    dtype = placement.result_dtype(like_member(members.xs, usable[0] if usable.size else 0))
    is_vector = n_targets == 1 and np.ndim(per_member("ys", ys, len(members))[usable[0]]) == 1
    schema = Schema(*members.common_columns(), classes, dtype, n_targets, is_vector)
    return Batch(members.xs, labels, weights), schema
