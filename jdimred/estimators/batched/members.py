"""The input of a batch, checked member by member so that a bad one spoils only itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jdimred._runtime.batches import Batch, PerMember, like_member
from jdimred._tables import placement
from jdimred.estimators import _inputs as inputs
from jdimred.estimators._base import Estimator, Schema

NOT_A_BATCH = (
    "A batch is a (datasets, rows, columns) array or a sequence of tables. "
    "For one table use the estimator itself; for a dict pass its values."
)


@dataclass
class Members:
    """Tables, and the reason for each one that cannot be used.

    ``device`` is where results belong, if the user gave JAX arrays.
    """

    xs: PerMember
    shapes: np.ndarray
    names: list[np.ndarray | None]
    errors: dict[int, str]
    device: Any

    def __len__(self) -> int:
        return len(self.shapes)

    @property
    def stacked(self) -> bool:
        return isinstance(self.xs, np.ndarray | jax.Array)

    @property
    def usable(self) -> np.ndarray:
        everyone = np.arange(len(self))
        return np.delete(everyone, list(self.errors)) if self.errors else everyone

    def attempt(self, check: Callable[[int], Any]) -> list[Any]:
        """``check(index)`` of each usable member, and None for those that are not or fail it."""
        results: list[Any] = [None] * len(self)
        for index in self.usable.tolist():
            try:
                results[index] = check(index)
            except (TypeError, ValueError) as error:
                self.errors[index] = str(error)
        return results

    def require(self, n_features: Any, names: np.ndarray | None) -> None:
        """Fail the members that have other columns than these."""
        for index in np.flatnonzero(self.shapes[:, 1] != n_features).tolist():
            expected = np.broadcast_to(n_features, len(self))[index]
            found = self.shapes[index, 1]
            self.errors.setdefault(index, f"It has {found} columns, where {expected} are expected.")
        for index, own in enumerate(self.names):
            if not (names is None or own is None or np.array_equal(own, names)):
                self.errors.setdefault(index, "Its columns have other names, or another order.")


def read_tables(value: Any) -> Members:
    """A (b, n, d) stack as it is, or any other iterable of tables as a list of host arrays."""
    array = inputs.as_array(value)
    if isinstance(array, Mapping | str) or len(getattr(array, "shape", ())) == 2:
        raise ValueError(NOT_A_BATCH)
    if getattr(array, "ndim", 0) == 3 and not isinstance(array, jax.Array):
        array = np.asarray(array)
    if getattr(array, "ndim", 0) == 3 and array.size and inputs.is_real(array):
        device = value.sharding if isinstance(value, jax.Array) else None
        return Members(array, np.tile(array.shape[1:], (len(array), 1)), [], {}, device)
    given = list(array)
    if not given:
        raise ValueError("The batch is empty.")
    device = given[0].sharding if isinstance(given[0], jax.Array) else None
    names = [inputs.column_names(table) for table in given]
    members = Members([], np.zeros((len(given), 2), int), names, {}, device)
    tables = members.attempt(lambda index: inputs.table(given[index]))
    dtypes = {placement.result_dtype(tables[index]) for index in members.usable}
    dtype = max(dtypes, key=lambda dtype: dtype.itemsize, default=placement.FLOAT64)
    members.xs = [np.asarray(np.empty((0, 0)) if x is None else x, dtype) for x in tables]
    members.shapes = np.array([x.shape for x in members.xs])
    return members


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


def read_weights(members: Members, value: Any) -> Any:
    if value is None:
        return None
    given = per_member("sample_weight", value, len(members))
    if members.stacked and getattr(given, "shape", None) == members.xs.shape[:2]:  # type: ignore[union-attr]
        return given.astype(np.float64, copy=False)
    return members.attempt(lambda i: inputs.weights(given[i], (int(members.shapes[i, 0]),)))


def read_labels(members: Members, value: Any, weights: Any, kind: str = "classes") -> Any:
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


def read_batch(
    members: Members, ys: Any, sample_weight: Any, template: Estimator, columns: Any
) -> tuple[Batch, Schema]:
    """The batch with its weights and targets. Its classes are those of all members together."""
    weights, kind = read_weights(members, sample_weight), template._target_kind(ys)
    labels = None if kind == "none" else read_labels(members, ys, weights, kind)
    usable, classes, n_targets = members.usable, None, 0
    if isinstance(labels, np.ndarray):
        classes, labels = template._encode(labels, weights, inputs.is_categorical(ys))
    elif labels is not None and usable.size:
        parts = [labels[index] for index in usable]
        if len({part.dtype.kind in "US" for part in parts}) > 1:
            parts = [part.astype(object) for part in parts]
        if len({part.shape[1:] for part in parts}) > 1:
            raise ValueError("Every dataset's y must have the same number of columns.")
        joined = None if weights is None else np.concatenate([weights[index] for index in usable])
        classes, codes = template._encode(np.concatenate(parts), joined, inputs.is_categorical(ys))
        n_targets, ends = sum(parts[0].shape[1:]), np.cumsum(members.shapes[usable, 0])
        for index, part in zip(usable, np.split(codes, ends[:-1]), strict=True):
            labels[index] = part
    dtype = placement.result_dtype(like_member(members.xs, usable[0] if usable.size else 0))
    return Batch(members.xs, labels, weights), Schema(
        columns[0], columns[1], classes, dtype, n_targets
    )


def count_present(members: Members, batch: Batch) -> np.ndarray:
    """The rows of each member that have weight, and 0 for one that is not usable."""
    counts, usable = np.zeros(len(members), np.int64), members.usable
    weights = batch.weights
    sizes = members.shapes[usable, 0]
    counts[usable] = sizes if weights is None else [np.count_nonzero(weights[i]) for i in usable]
    return counts
