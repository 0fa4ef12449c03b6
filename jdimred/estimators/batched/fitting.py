"""Fitting a batch, and reading its fitted attributes."""

import operator
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError
from sklearn.utils.metaestimators import available_if

from jdimred._runtime import batches, placement
from jdimred.estimators._support import messages
from jdimred.estimators._support.attributes import Fitted
from jdimred.estimators._support.base import Estimator, Schema
from jdimred.estimators._support.streams import state as streams
from jdimred.estimators.batched import members as reading
from jdimred.estimators.batched import streams as batch_streams
from jdimred.estimators.batched.groups import Group, fit_groups
from jdimred.estimators.batched.members import Members

FILLERS = {"f": np.nan, "i": -1, "b": False}


def has(method: str) -> Any:
    return available_if(lambda self: hasattr(self.estimator, method))


def report(problems: dict[int, str], total: int, what: str) -> None:
    """One warning for all the members that have a problem."""
    if problems:
        first, indices = min(problems), messages.listed(sorted(problems))
        text = f"{len(problems)} of {total} datasets {what} ({indices}). Dataset {first}: "
        warnings.warn(text + problems[first], UserWarning, stacklevel=4)


class BatchFit(BaseEstimator):
    def __init__(self, estimator: Estimator):
        self.estimator = estimator

    def fit(self, xs: Any, ys: Any = None, sample_weight: Any = None) -> Self:
        """Fit every dataset. Only bad settings, or a batch with no good dataset, raise."""
        if not isinstance(self.estimator, Estimator):
            raise TypeError(f"Batched needs a jdimred estimator, got {self.estimator!r}.")
        return self._fit(clone(self.estimator), reading.read_tables(xs), ys, sample_weight)

    @has("fit_correlation")
    def fit_correlation(self, matrices: Any, n_samples: Any) -> Self:
        """Fit each correlation matrix. ``n_samples`` is one number, or one for each."""
        members = reading.read_tables(matrices)
        sizes = list(np.broadcast_to(np.asarray(n_samples, float), len(members)))
        weights = [
            np.full(rows, size) for rows, size in zip(members.shapes[:, 0], sizes, strict=True)
        ]
        return self._fit(self.estimator._for_matrices(), members, None, weights)

    def _fit(self, template: Estimator, members: Members, ys: Any, sample_weight: Any) -> Self:
        n_features, names = self._common_columns(members)
        batch, classes = reading.read_batch(members, ys, sample_weight, template)
        groups, cautions = fit_groups(template, members, batch, classes, names)
        if not groups:
            raise ValueError(f"No dataset could be fitted. Dataset 0: {members.errors[0]}")
        if members.device is None and isinstance(members.xs, jax.Array):
            groups = placement.to_host(groups)
        self.__dict__.pop("_stream", None)
        self._device, self._n_columns = members.device, members.shapes[:, 1]
        schema = Schema(n_features, names, classes, members.dtype)
        self._adopt(template, groups, schema, reading.count_present(members, batch))
        self._report(members.errors, cautions)
        return self

    @has("partial_fit")
    def partial_fit(self, xs: Any, ys: Any = None, sample_weight: Any = None) -> Self:
        """Add one chunk to each dataset. The models are solved for when they are first used.

        A bad chunk costs a warning, and leaves its dataset as it was.
        """
        with streams.lock_of(self):
            return self._add(clone(self.estimator), reading.read_tables(xs), ys, sample_weight)

    def _add(self, template: Any, members: Members, ys: Any, sample_weight: Any) -> Self:
        stream = vars(self).get("_stream")
        if stream is None and self.__sklearn_is_fitted__():
            fitted: Any = {i: self[i] for i in range(len(self)) if i not in self.errors_}
            stream = batch_streams.of_fitted(fitted, len(self))
        if stream is None:
            n_features, names = self._common_columns(members)
        else:
            n_features, names = stream.schema.n_features, stream.schema.names
            self._require_count(members, len(stream.n_rows))
            members.require(n_features, names)
        chunks = batch_streams.of_chunks(template, members, ys, sample_weight, n_features, names)
        joined = streams.joined(stream, chunks)
        report(members.errors, len(members), "had their chunk refused")
        for stale in ("failed_", "errors_"):
            self.__dict__.pop(stale, None)
        self._stream = joined
        return self

    def _solve(self) -> None:
        template, stream = clone(self.estimator), self._stream
        groups, errors, cautions = batch_streams.solve(template, stream)
        if not groups:
            raise ValueError(f"No dataset could be fitted. Dataset 0: {errors[0]}")
        self._device, self._n_columns = None, np.full(len(stream.n_rows), stream.schema.n_features)
        self._adopt(template, groups, stream.schema, stream.n_rows)
        self._report(errors, cautions)

    def _adopt(
        self, template: Estimator, groups: list[Group], schema: Schema, n_present: np.ndarray
    ) -> None:
        widths = np.zeros(len(n_present), int)
        for models, served, places in groups:
            rows = np.zeros(len(models.status), int)
            rows[places] = n_present[served]
            own = template._widths(models, rows, schema.n_features)
            widths[served] = np.broadcast_to(own, rows.shape)[places]
        self._groups = [
            group._replace(models=template._trimmed(group.models, int(widths[group.members].max())))
            for group in groups
        ]
        self._schema, self._template, self._widths = schema, clone(self.estimator), widths

    def _report(self, errors: dict[int, str], cautions: dict[int, str]) -> None:
        self.errors_ = dict(sorted(errors.items()))
        self.failed_ = np.array(list(self.errors_), int)
        report(self.errors_, len(self), "could not be fitted")
        report(cautions, len(self), "need a look")

    def _common_columns(self, members: Members) -> tuple[int, np.ndarray | None]:
        """The columns that most members have. The others fail."""
        usable = members.usable
        n_features = int(np.bincount(members.shapes[usable, 1], minlength=1).argmax())
        if self.estimator.__sklearn_tags__().input_tags.pairwise:
            return n_features, None
        named = Counter(tuple(names) for names in members.names if names is not None)
        names = np.array(named.most_common(1)[0][0], object) if named else None
        members.require(n_features, names)
        return n_features, names

    def __sklearn_is_fitted__(self) -> bool:
        return "failed_" in vars(self) or "_stream" in vars(self)

    def _require_fit(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("This Batched is not fitted yet. Call fit first.")
        with streams.lock_of(self):
            if "failed_" not in vars(self):
                self._solve()

    def __len__(self) -> int:
        self._require_fit()
        return len(self._widths)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> Estimator:
        """The fitted estimator of one dataset."""
        index = range(len(self))[operator.index(index)]
        if index in self.errors_:
            raise ValueError(f"Dataset {index} could not be fitted: {self.errors_[index]}")
        models, served, places = next(group for group in self._groups if index in group.members)
        model = batches.take(models, int(places[served == index][0]))
        model = self._placed(model) if self._device else placement.to_host(model)
        schema = Schema(int(self._n_columns[index]), *list(vars(self._schema).values())[1:])
        return clone(self._template)._adopt(model, schema, int(self._widths[index]))

    def __iter__(self) -> Iterator[Estimator]:
        return (self[index] for index in range(len(self)))

    def _placed(self, tree: Any, device: Any = None) -> Any:
        with placement.precision(*(leaf.dtype for leaf in jax.tree.leaves(tree))):
            return jax.device_put(
                tree, min((device or self._device).addressable_devices, key=lambda one: one.id)
            )

    def _joined(self, parts: list[tuple[np.ndarray, Any]], device: Any) -> Any:
        """Stack results given for some members each; the others are NaN, or -1 if integers."""
        if len(parts) == 1 and len(parts[0][0]) == len(self):
            out = parts[0][1]
        else:
            like = parts[0][1]
            shape = np.max([values.shape for _, values in parts], axis=0)[1:]
            out = np.full((len(self), *shape), FILLERS[like.dtype.kind], like.dtype)
            for served, values in parts:
                corner: Any = (served, *map(slice, values.shape[1:]))
                out[corner] = values
        if device is None:
            return np.require(out, requirements="W")
        return out if isinstance(out, jax.Array) else self._placed(out, device)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not name.endswith("_"):
            raise AttributeError(f"'Batched' object has no attribute {name!r}")
        self._require_fit()
        if name in vars(self):
            return vars(self)[name]
        schema, attribute = self._schema, getattr(type(self._template), name, None)
        if isinstance(attribute, Fitted):
            width, parts = int(self._widths.max()), []
            for models, served, places in self._groups:
                values = attribute.read(models, schema.dtype, width, stacked=True)
                whole = len(places) == len(values)
                parts.append((served, values if whole else np.asarray(values)[places]))
            return self._joined(parts, self._device)
        shared = {
            "classes_": schema.classes,
            "feature_names_in_": schema.names,
            "n_features_in_": schema.n_features,
            "n_components_": None if attribute is None else self._widths,
        }
        if shared.get(name) is None:
            raise AttributeError(f"'Batched' object has no attribute {name!r}")
        return shared[name]

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "_groups" in state:
            state |= {"_groups": placement.to_host(self._groups), "_device": None}
        return state

    @staticmethod
    def _require_count(members: Members, count: int) -> None:
        if len(members) != count:
            raise ValueError(f"Got {len(members)} datasets, but {count} were fitted.")
