"""The models of members that have the same columns, held in stacks and applied together."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import jax
import numpy as np
from sklearn.base import clone

from jdimred._runtime import batches
from jdimred._runtime.batches import Batch
from jdimred._runtime.executor import Group
from jdimred._tables import placement
from jdimred.estimators import _alignment as alignment, _messages as messages
from jdimred.estimators._base import Fitted, Schema
from jdimred.estimators._classifier import decode
from jdimred.estimators.batched.groups import STACKED_STEPS
from jdimred.estimators.batched.members import Members

FILLERS = {"f": np.nan, "i": -1, "b": False}


@dataclass(frozen=True)
class Stack:
    """``n_inputs`` and ``n_outputs`` count each member's columns. A failed one is in no group."""

    template: Any
    groups: list[Group]
    schema: Schema
    n_inputs: np.ndarray
    n_outputs: np.ndarray

    @staticmethod
    def of(
        template: Any, groups: list[Group], schema: Schema, n_inputs: Any, n_present: Any
    ) -> "Stack":
        widths = np.zeros(len(n_present), int)
        for models, served, places in groups:
            rows = np.zeros(len(models.status), int)
            rows[places] = n_present[served]
            own = template._widths(models, rows, schema.n_features)
            widths[served] = np.broadcast_to(own, rows.shape)[places]
        models = (template._trimmed(own.models, int(widths[own.members].max())) for own in groups)
        groups = [Group(cut, *own[1:]) for cut, own in zip(models, groups, strict=True)]
        return Stack(template, groups, schema, n_inputs, widths)

    def member(self, index: int, own_classes: bool = True) -> Any:
        models, served, places = next(group for group in self.groups if index in group.members)
        model = batches.take(models, int(places[served == index][0]))
        schema = replace(self.schema, n_features=int(self.n_inputs[index]))
        parts = placement.to_host(model), schema, int(self.n_outputs[index])
        if own_classes and hasattr(self.template, "_with_own_classes"):
            parts = self.template._with_own_classes(*parts)
        return clone(self.template)._adopt(*parts)

    def _joined(self, parts: list[tuple[np.ndarray, Any]]) -> Any:
        """Stack results given for some members each; the others are NaN, or -1 if integers."""
        if len(parts) == 1 and len(parts[0][0]) == len(self.n_outputs):
            return parts[0][1]
        like, shape = parts[0][1], np.max([values.shape for _, values in parts], axis=0)[1:]
        out = np.full((len(self.n_outputs), *shape), FILLERS[like.dtype.kind], like.dtype)
        for served, values in parts:
            corner: Any = (served, *map(slice, values.shape[1:]))
            out[corner] = values
        return out

    def _read(self, read: Any) -> Any:
        parts = []
        for models, served, places in self.groups:
            values = read(models)
            whole = len(places) == len(values)
            parts.append((served, values if whole else np.asarray(values)[places]))
        return self._joined(parts)

    def shared(self, name: str) -> Any:
        """An attribute that has no axis over the members, or None."""
        own = {"classes_": self.schema.classes, "feature_names_in_": self.schema.names}
        return (own | {"n_features_in_": self.schema.n_features}).get(name)

    def attribute(self, name: str) -> Any:
        found, width = getattr(type(self.template), name, None), int(self.n_outputs.max())
        if isinstance(found, Fitted):
            return self._read(lambda models: found.read(models, self.schema.dtype, width, True))
        if name != "n_components_" or found is None:
            raise AttributeError(f"'Batched' object has no attribute {name!r}")
        return self.n_outputs

    def aligned(self, to_previous: bool) -> "Stack":
        """With each member's axes in the order and signs of the first's, or of the one before."""
        method, host = self.template._method, replace(self, groups=placement.to_host(self.groups))
        served = np.sort(np.concatenate([group.members for group in self.groups]))
        if np.ptp(self.n_outputs[served]):
            raise ValueError("align needs all datasets to keep the same number of components.")
        width = int(self.n_outputs.max())

        def read(function: Any) -> np.ndarray:
            return host._read(lambda models: placement.resized(function(models), -1, width))[served]

        own = read(lambda models: alignment.directions(method, dict(vars(models))))
        duals = read(method.dual_axes) if method.dual_axes else own
        before = np.maximum(np.arange(len(served)) - 1, 0) * to_previous
        steps = alignment.matching(own.mT @ duals[before])
        steps[0] = np.eye(width)
        turns = np.zeros((len(self.n_outputs), width, width), steps.dtype)
        turns[served] = list(accumulate(steps, lambda a, b: b @ a)) if to_previous else steps

        def turn(models: Any, members: np.ndarray, places: np.ndarray) -> Group:
            models, fields = batches.take(models, places), {}
            for name, kinds in (dict(method.axes) | dict(method.other_axes)).items():
                if kinds != "." and (values := vars(models).get(name)) is not None:
                    size = values.shape[-2 if kinds == "a." else -1]
                    whole = np.tile(np.eye(size, dtype=values.dtype), (len(members), 1, 1))
                    whole[:, :width, :width] = turns[members, :size, :size]
                    fields[name] = alignment.turned(values, kinds, whole)
            return Group(replace(models, **fields), members, np.arange(len(members)))

        return replace(self, groups=[turn(*group) for group in host.groups])

    def _parts(self, verb: str, members: Members) -> list[tuple[np.ndarray, Any]]:
        """The results of the usable members, in stacks of one shape."""
        inverse, n_rows, parts = verb == "inverse_transform", members.shapes[:, 0], []
        function = getattr(self.template._method.core, verb)
        for models, served, places in self.groups:
            width = self.template._input_width(models, inverse) or self.schema.n_features
            usable = np.isin(served, members.usable) if members.errors else served >= 0
            sizes = n_rows[served]
            if not isinstance(members.xs, jax.Array):
                steps = STACKED_STEPS if members.stacked else 1
                distinct, which = np.unique(np.maximum(sizes, 8), return_inverse=True)
                sizes = np.array([placement.round_up(int(size), steps) for size in distinct])[which]
            for size in np.unique(sizes[usable]).tolist():
                chosen = usable & (sizes == size)
                group = Group(models, served[chosen], places[chosen])
                values = batches.apply(function, group, members.xs, (size, width), inverse)
                if verb == "transform":
                    values = placement.resized(values, 2, int(self.n_outputs.max()))
                if verb == "predict" and self.schema.is_vector:
                    values = batches.take(values, (..., 0))
                if members.stacked:
                    values = placement.resized(values, 1, int(n_rows[0]))
                parts.append((served[chosen], values))
        return parts

    def _explain(self, served: np.ndarray, values: Any, members: Members) -> None:
        """Give the reason for each of these results that is not finite."""
        about = self.schema.names, self.template._missing_advice
        for index, result in zip(served.tolist(), placement.to_numpy(values), strict=True):
            if messages.looks_wrong(result := result[: members.shapes[index, 0]]):
                reason = messages.unusable_rows(Batch(members.xs)[index].x, result, *about)
                members.errors |= {index: str(reason)} if reason else {}

    def _labels(self, codes: Any) -> Any:
        labels, missing = decode(codes, self.schema.classes), placement.to_numpy(codes) < 0  # type: ignore[arg-type]
        return np.ma.MaskedArray(np.asarray(labels), missing) if missing.any() else labels

    def apply(self, verb: str, members: Members) -> Any:
        """The result of each member, as a stack or a list. Reasons go to ``members.errors``."""
        if verb == "inverse_transform":
            members.require(self.n_outputs.max() if members.stacked else self.n_outputs, None)
        else:
            members.require(self.n_inputs, self.schema.names)
        if not (parts := self._parts(verb, members)):
            raise members.nothing_usable("used", int(self.groups[0].members[0]))
        for served, values in parts:
            if messages.looks_wrong(values):
                self._explain(served, values, members)
        decodes = verb == "predict" and self.schema.classes is not None
        if members.stacked:
            return self._labels(self._joined(parts)) if decodes else self._joined(parts)
        like, n_rows = parts[0][1], members.shapes[:, 0]
        results = [
            np.full((n, *like.shape[2:]), FILLERS[like.dtype.kind], like.dtype) for n in n_rows
        ]
        for served, values in parts:
            for index, result in zip(served.tolist(), values, strict=True):
                result, width = result[: n_rows[index]], self.n_outputs[index]
                results[index] = result[:, :width] if verb == "transform" else result
        return [*map(self._labels, results)] if decodes else results
