"""Scores of predictions, equal to scikit-learn's with ties and weights.

``y`` holds class codes (n,), or numbers (n,) or (n, t). A row of weight 0 is absent, even if it
holds NaN. A score is NaN where it is not defined.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jdimred._numerics.arithmetic import eps, materialize, reciprocal
from jdimred._numerics.stages import jit
from jdimred._numerics.table import working_dtype

# Up to this many rows, comparing all pairs takes less time than sorting.
_MAX_PAIRED_ROWS = 512


def _weights(y: ArrayLike, weights: ArrayLike | None) -> Array:
    weights = jnp.ones(jnp.shape(y)[0], jnp.float32) if weights is None else jnp.asarray(weights)
    return weights.astype(working_dtype(weights.dtype))


def _mean(values: Array, weights: Array) -> Array:
    """Over the last axis."""
    return jnp.sum(jnp.where(weights != 0, values, 0) * weights, axis=-1) / jnp.sum(weights)


def _by_class(codes: ArrayLike, weights: Array, n_classes: int) -> Array:
    return jnp.sum(jnp.where(jnp.arange(n_classes)[:, None] == codes, weights, 0), axis=1)


def _over_classes(scores: Array, counts: Array, counted: Array, average: str | None) -> Array:
    if average not in (None, "macro", "weighted"):
        raise ValueError(f"average must be None, 'macro' or 'weighted', got {average!r}.")
    shares = counts if average == "weighted" else counted.astype(counts.dtype)
    return scores if average is None else _mean(scores, shares)


@jit
def accuracy(y: ArrayLike, predicted: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """The share of rows whose class is predicted."""
    return _mean(jnp.equal(y, predicted), _weights(y, weights))


@jit
def balanced_accuracy(
    y: ArrayLike, predicted: ArrayLike, *, n_classes: int, weights: ArrayLike | None = None
) -> Array:
    """The mean recall of the classes that have rows."""
    weights = _weights(y, weights)
    counts = _by_class(y, weights, n_classes)
    hits = _by_class(y, weights * jnp.equal(y, predicted), n_classes)
    return _over_classes(hits / counts, counts, counts > 0, "macro")


@jit
def f1(
    y: ArrayLike,
    predicted: ArrayLike,
    *,
    n_classes: int,
    average: str | None = "macro",
    weights: ArrayLike | None = None,
) -> Array:
    """The harmonic mean of precision and recall: for each class, or their ``average``."""
    weights = _weights(y, weights)
    counts = _by_class(y, weights, n_classes)
    both = counts + _by_class(predicted, weights, n_classes)
    hits = _by_class(y, weights * jnp.equal(y, predicted), n_classes)
    return _over_classes(2 * hits * reciprocal(both), counts, both > 0, average)


def _weight_below(scores: Array, weights: Array) -> Array:
    """For each score, the weight of the lower ones and half of that of the equal ones."""
    if len(scores) > _MAX_PAIRED_ROWS:
        ordered, own = lax.sort((scores, weights), num_keys=1)
        totals = jnp.append(0, jnp.cumsum(own))
        below, up_to = (totals[jnp.searchsorted(ordered, scores, own)] for own in ("left", "right"))
        return (below + up_to) / 2

    def add(row: Array, below: Array) -> Array:
        own, weight = scores[row], weights[row]
        return below + jnp.where(scores > own, weight, jnp.where(scores == own, weight / 2, 0))

    # On a CPU this is five times faster than a sum over the matrix of all pairs.
    return lax.fori_loop(0, len(scores), add, jnp.zeros_like(weights), unroll=8)


def _area(is_positive: Array, scores: Array, weights: Array) -> Array:
    negatives = jnp.where(is_positive, 0, weights)
    # Mixed dtypes would keep the comparisons from being vectorised.
    scores = jnp.where(weights != 0, scores, 0).astype(jnp.result_type(scores, weights))
    below = _weight_below(materialize(scores), negatives)
    return _mean(below, weights - negatives) / jnp.sum(negatives)


@jit
def roc_auc(
    y: ArrayLike,
    scores: ArrayLike,
    *,
    average: str | None = "macro",
    weights: ArrayLike | None = None,
) -> Array:
    """The chance that a row of a class scores above a row of another. A tie counts as half.

    ``scores`` (n,) are those of class 1. With (n, K), each class that has rows is set against the
    rest, and the ``average`` is taken.
    """
    y, scores, weights = jnp.asarray(y), jnp.asarray(scores), _weights(y, weights)
    if scores.ndim == 1:
        return _area(y == 1, scores, weights)
    classes, counts = jnp.arange(scores.shape[1]), _by_class(y, weights, scores.shape[1])
    areas = jax.vmap(_area, (0, 0, None))(classes[:, None] == y, scores.T, weights)
    return _over_classes(areas, counts, counts > 0, average)


@jit
def log_loss(y: ArrayLike, probabilities: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """The mean negative logarithm of the true class's probability, clipped at epsilon."""
    p, weights = jnp.asarray(probabilities), _weights(y, weights)
    own = jnp.sum(jnp.where(jnp.arange(p.shape[1]) == jnp.asarray(y)[:, None], p, 0), axis=1)
    own = jnp.clip(own, eps(p.dtype), 1 - eps(p.dtype))
    return -_mean(jnp.log(own.astype(jnp.promote_types(p.dtype, weights.dtype))), weights)


def _columns(values: ArrayLike) -> Array:
    return jnp.reshape(values, (jnp.shape(values)[0], -1)).T


@jit
def mean_squared_error(
    y: ArrayLike, predicted: ArrayLike, *, root: bool = False, weights: ArrayLike | None = None
) -> Array:
    """Averaged over the targets, after taking each one's ``root`` if asked."""
    errors = _mean((_columns(y) - _columns(predicted)) ** 2, _weights(y, weights))
    return jnp.mean(jnp.sqrt(errors) if root else errors)


@jit
def mean_absolute_error(
    y: ArrayLike, predicted: ArrayLike, *, weights: ArrayLike | None = None
) -> Array:
    """Averaged over the targets."""
    return jnp.mean(_mean(jnp.abs(_columns(y) - _columns(predicted)), _weights(y, weights)))


@jit
def r2(y: ArrayLike, predicted: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """One less the squared error over the variance, averaged over the targets.

    A constant target has 1 if it is predicted exactly, and otherwise 0.
    """
    weights, y = _weights(y, weights), _columns(y)
    errors = _mean((y - _columns(predicted)) ** 2, weights)
    y = y - y[:, jnp.argmax(weights), None]
    variances = _mean((y - _mean(y, weights)[:, None]) ** 2, weights)
    return jnp.mean(jnp.where(variances > 0, 1 - errors * reciprocal(variances), errors == 0))
