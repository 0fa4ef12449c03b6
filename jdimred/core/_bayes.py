"""Bayes' rule for spherical classes on discriminant axes, or those with ``log_densities``."""

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jdimred._numerics.arithmetic import eps, inner, squared_lengths
from jdimred._numerics.stages import jit
from jdimred._numerics.table import as_rows, map_rows, working_dtype

_FEW_CLASSES = 16
_FEW_AXES = 8
_MAX_DIFFERENCES = 1 << 22
_TIES_FROM = 1e-2
# The distances between all pairs of classes are kept for at most this many.
_MANY_CLASSES = 4096


class Classifier(Protocol):
    @property
    def priors(self) -> Array: ...

    def spherical(self) -> tuple[Callable[[Array], Array], Array, tuple[int, int]]:
        """A map from rows to where classes have unit variance, and the class means there.

        Last come the columns that the map takes, and the widest array that it makes.
        """


def _half_squares(a: Array, b: Array) -> Array:
    if a.shape[1] > _FEW_AXES:
        at_once = min(max(_MAX_DIFFERENCES // b.size, 1), len(a))
        return lax.map(lambda row: squared_lengths(b - row) / 2, a, batch_size=at_once)
    # XLA's sum over so short an axis is many times slower.
    return reduce(add, ((a[:, axis, None] - b[:, axis]) ** 2 for axis in range(a.shape[1]))) / 2


def _classify(model: Any, x: ArrayLike, rule: Callable[[Array, Array], Array]) -> Array:
    """``rule(z, log prior - |z - centroid|^2 / 2)``, tile by tile.

    Distances, unlike the linear form, lose nothing between near classes when a third is far.
    """
    absent = model.priors == 0
    log_priors = jnp.where(absent, -jnp.inf, jnp.log(jnp.where(absent, 1, model.priors)))
    if hasattr(model, "log_densities"):
        x = as_rows(x, len(model.xbar))
        # There are no axes, and so no scores.
        return map_rows(
            lambda t: rule(t[:, :0], log_priors + model.log_densities(t)), x, len(absent)
        )
    project, centroids, (n_features, width) = model.spherical()
    x = as_rows(x, n_features)
    many = _FEW_CLASSES < len(centroids) < min(len(x) / 2, _MANY_CLASSES)
    apart = _half_squares(centroids, centroids) if many else None

    def of_tile(tile: Array) -> Array:
        z = project(tile)
        if apart is None:
            return rule(z, log_priors - _half_squares(z, centroids))
        # Products are far faster, and as accurate once taken from the nearest centroid.
        nearest = jnp.argmax(inner(z, centroids) - jnp.sum(centroids**2, axis=1) / 2, axis=1)
        offset = z - centroids[nearest]
        own = jnp.sum(offset * (centroids[nearest] + offset / 2), axis=1, keepdims=True)
        return rule(z, log_priors + inner(offset, centroids) - own - apart[nearest])

    return map_rows(of_tile, x, max(width, len(centroids) if many else centroids.size))


@jit
def decision_function(model: Classifier, x: ArrayLike) -> Array:
    """The Bayes discriminants (n, K) or, for two classes, the log odds (n,) of the second.

    For scores z they are ``z' centroid - |centroid|^2 / 2 + log prior``. If a class is so far out
    that these would round to ties, ``|z|^2 / 2`` is taken from all of a row's.
    """

    def discriminants(z: Array, joint: Array) -> Array:
        if joint.shape[1] == 2 or not z.size:
            return joint[:, 1] - joint[:, 0] if joint.shape[1] == 2 else joint
        rounding = eps(working_dtype(jnp.result_type(x))) * squared_lengths(model.spherical()[1])
        shared = jnp.sum(z**2, axis=1, keepdims=True) / 2
        return jnp.where(jnp.max(rounding) > _TIES_FROM, joint, joint + shared)

    return _classify(model, x, discriminants)


@jit
def predict_log_proba(model: Classifier, x: ArrayLike) -> Array:
    """The log posterior probabilities (n, K)."""
    # The compiler may work out a row's maximum twice, and round the two differently.
    return _classify(model, x, lambda z, joint: jnp.minimum(jax.nn.log_softmax(joint, axis=1), 0))


@jit
def predict_proba(model: Classifier, x: ArrayLike) -> Array:
    """The posterior probabilities (n, K)."""
    return jnp.exp(predict_log_proba(model, x))


@jit
def predict(model: Classifier, x: ArrayLike) -> Array:
    """The most probable class codes (n,); -1 for a row or a model that is not finite."""

    def most_probable(z: Array, joint: Array) -> Array:
        best = jnp.argmax(joint, axis=1).astype(jnp.int32)
        return jnp.where(jnp.isfinite(jnp.max(joint, axis=1) + 0 * jnp.sum(z, axis=1)), best, -1)

    return _classify(model, x, most_probable)
