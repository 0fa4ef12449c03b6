"""Fit a batch as one `Stack` if its members are alike, and otherwise apart or step by step."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from jdimred._runtime import executor
from jdimred._tables import placement
from jdimred.estimators._base import Estimator
from jdimred.estimators.batched import groups as grouped, members as reading
from jdimred.estimators.batched.index import gathered, per_member
from jdimred.estimators.batched.members import Members
from jdimred.estimators.batched.stack import FILLERS, Stack

# Fewer fits take less time one by one, in programs that many widths share, than a new compilation.
_MIN_STACK = 64


@dataclass(frozen=True)
class Apart:
    """An ordinary fitted estimator for each member, or None for one that failed."""

    estimators: list[Any]

    def member(self, index: int) -> Any:
        return self.estimators[index]

    def shared(self, name: str) -> Any:
        return None

    def attribute(self, name: str) -> Any:
        values = [None if own is None else getattr(own, name) for own in self.estimators]
        is_count = all(isinstance(own, int | np.integer | None) for own in values)
        return np.array([own or 0 for own in values]) if is_count else gathered(values)

    def apply(self, verb: str, members: Members) -> Any:
        results = members.attempt(
            lambda at: np.asarray(getattr(self.member(at), verb)(members[at]))
        )
        if not members.usable.size:
            raise members.nothing_usable("used")
        like = results[members.usable[0]]
        for index in members.errors:
            shape = (members.shapes[index, 0], *like.shape[1:])
            is_real = like.dtype.kind == "f"
            results[index] = (
                np.full(shape, FILLERS["f"], like.dtype)
                if is_real
                else np.ma.masked_all(shape, like.dtype)
            )
        if not members.stacked or len({(own.shape, own.dtype.kind) for own in results}) > 1:
            return results
        return (np.ma.stack if any(map(np.ma.isMaskedArray, results)) else np.stack)(results)


@dataclass(frozen=True)
class Chain:
    """The fitted batch of each step of a pipeline, by name."""

    template: Pipeline
    steps: dict[str, Any]

    def member(self, index: int) -> Pipeline:
        fitted = {name: step.member(index) for name, step in self.steps.items()}
        return clone(self.template).set_params(**fitted)

    def shared(self, name: str) -> Any:
        return [*self.steps.values()][0 if name.endswith("_in_") else -1].shared(name)

    def attribute(self, name: str) -> Any:
        return [*self.steps.values()][0 if name.endswith("_in_") else -1].attribute(name)

    def apply(self, verb: str, members: Members) -> Any:
        inverse = verb == "inverse_transform"
        *earlier, last = [*self.steps.values()][:: -1 if inverse else 1]
        for step in earlier:
            members = _passed_on(step, verb if inverse else "transform", members)
        return last.apply(verb, members)


def _passed_on(step: Any, verb: str, members: Members) -> Members:
    """A step's results as the next one's members, with the same record of problems."""
    results = step.apply(verb, members)
    widths = step.n_outputs if isinstance(step, Stack) and verb == "transform" else None
    if widths is not None and members.stacked and len(set(widths[members.usable])) > 1:
        results = [
            x[:, :width] for x, width in zip(placement.to_numpy(results), widths, strict=True)
        ]
    found = reading.read_tables(results, members.index)
    return replace(found, errors=members.errors, cautions=members.cautions)


def _stack(template: Estimator, members: Members, labels: Any, weights: Any, ys: Any) -> Stack:
    batch, schema = reading.encoded(members, labels, weights, template, ys)
    with executor.on_device_of(members.xs):  # type: ignore[arg-type]
        groups = grouped.fit_groups(template, members, batch, schema)
    if members.device is None and isinstance(members.xs, jax.Array):
        groups = placement.to_host(groups)
    present = reading.count_present(members, batch)
    return Stack.of(template, groups, schema, members.shapes[:, 1], present)


def _kinds(template: Estimator, members: Members, labels: Any, ys: Any) -> list[np.ndarray]:
    """The sets of usable members that can share a stack."""
    is_pairwise = template.__sklearn_tags__().input_tags.pairwise
    by_class = labels is not None and not hasattr(template, "_with_own_classes")
    if members.stacked and not by_class and not isinstance(labels, list):
        return [members.usable]
    # Tables without names go with those that have them.
    is_named = len({tuple(names) for names in members.names if names is not None}) > 1
    found = defaultdict(list)
    for index in members.usable.tolist():
        names = members.names[index] if is_named else None
        kind: Any = None if is_pairwise else (members.shapes[index, 1], names is None or (*names,))
        if labels is not None:
            y = labels[index]
            kind = kind, y.shape[1:], {"O": "U", "u": "i"}.get(y.dtype.kind, y.dtype.kind)
            classes = reading.classes_of(template, y, ys) if by_class else None
            kind = kind, classes is None or (*classes.tolist(),)
        found[kind].append(index)
    return [*map(np.array, found.values())]


def _apart(template: Any, members: Members, ys: Any, weights: Any, stacks: list[Stack]) -> Apart:
    """Members that are in none of the ``stacks`` are fitted one by one."""
    known = {at: own for own in stacks for group in own.groups for at in group.members.tolist()}
    ys = None if ys is None else per_member("ys", ys, len(members))

    def fitted(index: int) -> Any:
        if index in known:
            return known[index].member(index)
        keywords = {} if weights is None else {"sample_weight": weights[index]}
        return clone(template).fit(members[index], None if ys is None else ys[index], **keywords)

    estimators = members.attempt(fitted, notes_warnings=True)
    if not members.usable.size:
        raise members.nothing_usable("fitted")
    return Apart(estimators)


def has_axes(estimator: Any) -> bool:
    return isinstance(estimator, Estimator) and bool(estimator._method.axes)


def _chain(template: Pipeline, members: Members, ys: Any, weights: Any, align: Any) -> Chain:
    named = [(name, step) for name, step in template.steps if hasattr(step, "fit")]
    steps = {}
    for name, step in named:
        is_last = name == named[-1][0]
        own = weights if is_last or has_fit_parameter(step, "sample_weight") else None
        steps[name] = fit(step, members, ys, own, align if has_axes(step) else None)
        if not is_last:
            # Rows of weight 0 may hold NaN. Any other fault shows in the next fit.
            failed, members = dict(members.errors), _passed_on(steps[name], "transform", members)
            for index in members.errors.keys() - failed.keys() if weights is not None else ():
                del members.errors[index]
    return Chain(template, steps)


def fit(template: Any, members: Members, ys: Any, sample_weight: Any, align: str | None) -> Any:
    """The `Stack`, `Apart` or `Chain`. What went wrong with members is recorded in ``members``."""
    if isinstance(template, Pipeline):
        return _chain(template, members, ys, sample_weight, align)
    weights = reading.read_weights(members, sample_weight)
    if not isinstance(template, Estimator):
        return _apart(template, members, ys, weights, [])
    template._check_arguments()
    labels = reading.read_labels(members, ys, weights, template._target_kind(ys))
    if len(kinds := _kinds(template, members, labels, ys)) < 2:
        stack = _stack(template, members, labels, weights, ys)
        return stack.aligned(align == "previous") if align else stack
    if align:
        raise ValueError("align needs all datasets to have the same columns and kind of labels.")
    stacks = []
    for alike in kinds:
        if len(alike) >= _MIN_STACK:
            with members.only(alike) as part:
                stacks.append(_stack(template, part, labels, weights, ys))
    return _apart(template, members, ys, weights, stacks)


def on_host(models: Any) -> Any:
    """With NumPy arrays. A pickled JAX array would lose its float64 where x64 is off."""
    if isinstance(models, Chain):
        return replace(models, steps={name: on_host(step) for name, step in models.steps.items()})
    is_stack = isinstance(models, Stack)
    return replace(models, groups=placement.to_host(models.groups)) if is_stack else models
