"""scikit-learn's names of the scores that the core computes, and the program that computes them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from sklearn.base import is_classifier, is_regressor

from jdimred.core import metrics
from jdimred.estimators._problem import Problem

# ``metric(y, outputs, weights)``, where a class's output is its log posterior, up to a constant.
Metric = Callable[[Array, Array, Array], Array]


def _of_labels(metric: Any, y: Array, logs: Array, weights: Array, **settings: Any) -> Array:
    sizes = {"n_classes": logs.shape[1]} if "n_classes" in metric.stage.names else {}
    return metric(y, jnp.argmax(logs, axis=1), weights=weights, **sizes, **settings)


def _f1_of(code: int, y: Array, logs: Array, weights: Array) -> Array:
    return _of_labels(metrics.f1, y, logs, weights, average=None)[code]


def _of_chances(metric: Any, y: Array, logs: Array, weights: Array, **settings: Any) -> Array:
    return metric(y, jnp.exp(jax.nn.log_softmax(logs, axis=1)), weights=weights, **settings)


def _negative(metric: Any, y: Array, outputs: Array, weights: Array, **settings: Any) -> Array:
    return -metric(y, outputs, weights=weights, **settings)


def _mean_likelihood(y: Array, logs: Array, weights: Array) -> Array:
    return jnp.sum(jnp.where(weights != 0, logs[:, 0], 0) * weights) / jnp.sum(weights)


_ACCURACY = partial(_of_labels, metrics.accuracy)
_OF_CLASSES: dict[Any, Any] = {
    **dict.fromkeys((None, "accuracy", "f1_micro"), _ACCURACY),
    "balanced_accuracy": partial(_of_labels, metrics.balanced_accuracy),
    "f1_macro": partial(_of_labels, metrics.f1),
    "f1_weighted": partial(_of_labels, metrics.f1, average="weighted"),
    "roc_auc_ovr": partial(_of_chances, metrics.roc_auc),
    "roc_auc_ovr_weighted": partial(_of_chances, metrics.roc_auc, average="weighted"),
    "neg_log_loss": partial(_negative, partial(_of_chances, metrics.log_loss)),
}
_F1_OF = [partial(_f1_of, code) for code in range(2)]
_OF_TWO_CLASSES: dict[Any, Any] = {
    "roc_auc": lambda y, logs, w: metrics.roc_auc(y, logs[:, 1] - logs[:, 0], weights=w)
}
_OF_NUMBERS: dict[Any, Any] = {
    **dict.fromkeys((None, "r2"), lambda y, outputs, w: metrics.r2(y, outputs, weights=w)),
    "neg_mean_squared_error": partial(_negative, metrics.mean_squared_error),
    "neg_root_mean_squared_error": partial(_negative, metrics.mean_squared_error, root=True),
    "neg_mean_absolute_error": partial(_negative, metrics.mean_absolute_error),
}


def metric_for(scoring: Any, problem: Problem) -> Metric | None:
    """None for a score that only scikit-learn has, or that it would refuse."""
    if not isinstance(scoring, str | None):
        return None
    if problem.classes is None:
        return (_OF_NUMBERS if problem.n_targets else {None: _mean_likelihood}).get(scoring)
    labels = problem.classes.tolist()
    if scoring == "f1":
        return _F1_OF[labels.index(1)] if len(labels) == 2 and 1 in labels else None
    return (_OF_CLASSES | _OF_TWO_CLASSES if len(labels) == 2 else _OF_CLASSES).get(scoring)


def scores(
    outputs: Array, y: Array, weights: Array, *, chosen: tuple[tuple[Metric, bool], ...]
) -> tuple[Array, Array]:
    """The scores (U, G, S, F) of outputs (U, F, G, R, K), and which units have one that is NaN.

    ``y`` and ``weights`` begin with (U, F, R). Each metric comes with whether it is pooled.
    """

    def by_fold(metric: Metric, pooled: bool, outputs: Array, y: Array, weights: Array) -> Array:
        shape = outputs.shape[1], len(weights)
        if pooled:
            outputs = outputs.swapaxes(0, 1).reshape(1, outputs.shape[1], weights.size, -1)
            y, weights = (own.reshape(1, weights.size, *own.shape[2:]) for own in (y, weights))
        found = jax.vmap(jax.vmap(metric, (None, 0, None)))(y, outputs, weights)
        return jnp.broadcast_to(found.T, shape).astype(weights.dtype)

    def of_unit(outputs: Array, y: Array, weights: Array) -> tuple[Array, Array]:
        is_lost = jnp.any(jnp.isnan(outputs[..., 0]) & (weights[:, None] != 0))
        found = [by_fold(*own, outputs, y, weights) for own in chosen]
        nothing = jnp.zeros((outputs.shape[1], 0, len(weights)), weights.dtype)
        return jnp.stack(found, axis=1) if found else nothing, is_lost

    return jax.vmap(of_unit)(outputs, y, jnp.broadcast_to(weights, (len(y), *weights.shape[1:])))


def as_list(scoring: Any) -> tuple[list[Any], list[str] | None]:
    """The scorers, and their names if several were asked for."""
    if not isinstance(scoring, list | tuple | dict):
        return [scoring], None
    if not scoring or not all(isinstance(name, str) for name in scoring):
        raise ValueError("scoring must be one scorer, a list of names, or a dict of named scorers.")
    return list(scoring.values() if isinstance(scoring, dict) else scoring), list(scoring)


def named(names: list[str] | None, values: np.ndarray) -> Any:
    """Values by scorer, along the first axis, as the user asked for them."""
    found = values.tolist() if values.ndim == 1 else values
    return found[0] if names is None else dict(zip(names, found, strict=True))


def by_name(value: Any, default: str = "score") -> dict[str, Any]:
    return value if isinstance(value, dict) else {default: value}


def name_of(scoring: Any, estimator: Any) -> str:
    """What to call a score in a table or a figure."""
    if scoring is None and (is_classifier(estimator) or is_regressor(estimator)):
        return "accuracy" if is_classifier(estimator) else "r2"
    return scoring if isinstance(scoring, str) else "score"
