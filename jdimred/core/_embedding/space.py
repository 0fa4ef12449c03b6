"""The space of the training rows, in which every metric is a Euclidean distance."""

import jax.numpy as jnp
from jax import Array

from jdimred._numerics import arithmetic
from jdimred._numerics.arithmetic import eps, matmul, reciprocal, safe_sqrt, squared_lengths
from jdimred._numerics.models import model, static
from jdimred._numerics.neighbours import nearest
from jdimred._numerics.neighbours.nearest import Nearest
from jdimred._numerics.table import working_dtype

METRICS = ("euclidean", "cosine", "precomputed")
_ROUNDING = 1e-5
# Two distances are often equal by chance in data of few digits.
_MIN_TIED = 3


def check_metric(metric: str) -> None:
    if metric not in METRICS:
        raise ValueError(f"metric must be one of {METRICS}, got {metric!r}.")


def as_real(x: Array) -> Array:
    return x.astype(working_dtype(x.dtype))


def _unit(x: Array, axis: int | None = None) -> Array:
    """A power of two near the largest cell. Its reciprocal is a normal number too."""
    largest = jnp.max(jnp.abs(x), axis=axis, keepdims=axis is not None)
    return arithmetic.power_of_two(jnp.minimum(largest, 1 / jnp.finfo(x.dtype).tiny))


def _directions(x: Array) -> Array:
    """Unit rows. A zero row points along an extra axis, at a right angle to all the others."""
    x = x / _unit(x, axis=1)
    lengths = jnp.linalg.norm(x, axis=1, keepdims=True)
    return jnp.concatenate([x * reciprocal(lengths), (lengths == 0).astype(x.dtype)], axis=1)


def scaled(x: Array, metric: str) -> tuple[Array, Array]:
    """Rows whose squares neither overflow nor underflow, and the length of their unit."""
    x = as_real(x)
    if metric == "cosine":
        return _directions(x), jnp.ones((), x.dtype)
    unit = _unit(x)
    return x / unit, unit


def without_rounding(distances: Array) -> Array:
    """Given distances (m, n), with 0 for those that are negative only by float32's rounding."""
    largest = jnp.max(jnp.where(distances < jnp.inf, distances, 0), axis=-1, keepdims=True)
    return jnp.where((distances < 0) & (distances >= -_ROUNDING * largest), 0, distances)


def least(distances: Array, count: int) -> Nearest:
    """The ``count`` smallest of each row of given distances."""
    unit = _unit(jnp.where(distances < jnp.inf, distances, 0), axis=1)
    indices = nearest.smallest(distances / unit, count)[1]
    kept = jnp.take_along_axis(distances, indices, axis=1)
    return Nearest(jnp.where(kept < jnp.inf, indices, -1), kept)


def typical_of_given(distances: Array) -> Array:
    """The mean of each row's finite distances."""
    given = distances < jnp.inf
    shares = given * reciprocal(jnp.sum(given, axis=1, keepdims=True, dtype=distances.dtype))
    return jnp.sum(jnp.where(given, distances, 0) * shares, axis=1)


def related(found: Nearest, typical: Array) -> Nearest:
    """Without the links that tie for last place, no nearer than the row's ``typical`` distance.

    Only their place in the table picked those from the other rows, as when texts share no word.
    """
    last = jnp.max(jnp.where(found.indices >= 0, found.distances, 0), axis=1, keepdims=True)
    tied = (found.indices >= 0) & (found.distances >= last * (1 - _ROUNDING))
    remote = (last >= typical[:, None] * (1 - _ROUNDING)) & (last > 0)
    void = tied & remote & (jnp.sum(tied, axis=1, keepdims=True) >= _MIN_TIED)
    return Nearest(jnp.where(void, -1, found.indices), jnp.where(void, jnp.inf, found.distances))


@model
class Space:
    """`scaled` rows (n, d), or (n, 0) if the distances were given, and which of them count."""

    rows: Array
    unit: Array
    present: Array
    metric: str = static()

    @property
    def n_features(self) -> int:
        """The columns of a table of new rows."""
        if self.metric == "precomputed":
            return self.rows.shape[-2]
        return self.rows.shape[-1] - (self.metric == "cosine")

    def distances(self, lengths: Array) -> Array:
        """The metric's distances for those between `rows`."""
        return lengths**2 / 2 if self.metric == "cosine" else lengths * self.unit

    def allows(self, x: Array) -> Array:
        """Which cells of new rows can be used. An infinite distance is a missing link."""
        if self.metric == "precomputed":
            return (without_rounding(x) >= 0) | ~self.present
        return jnp.isfinite(x)

    def typical_lengths(self, queries: Array, own: int) -> Array:
        """The root mean square distance from each query to the rows, of which ``own`` is itself."""
        count = jnp.sum(self.present, dtype=self.rows.dtype)
        shares = self.present / jnp.maximum(count, 1)
        mean = matmul(shares, self.rows)
        variance = matmul(shares, squared_lengths(self.rows - mean))
        squares = squared_lengths(queries - mean) + variance
        return safe_sqrt(squares * count * reciprocal(count - own))

    def nearest_to(self, x: Array, count: int) -> Nearest:
        """The exact neighbours of a block of new rows, as far as they are `related`."""
        x = x.astype(self.rows.dtype)
        if self.metric == "precomputed":
            x = without_rounding(jnp.where(self.present, x, jnp.inf))
            # A graph gives only the nearest, which say nothing of the typical distance.
            complete = jnp.all((x < jnp.inf) == self.present, axis=1)
            return related(least(x, count), jnp.where(complete, typical_of_given(x), jnp.inf))
        queries = _directions(x) if self.metric == "cosine" else x / self.unit
        own, centre = jnp.full(len(x), -1), nearest.middle(self.rows, self.present)
        found = nearest.exact(queries, own, self.rows, self.present, centre, count)
        indices, lengths = related(found, self.typical_lengths(queries, own=0))
        if self.metric == "cosine":
            # Normalising the same row twice need not round alike.
            lengths = jnp.where(lengths < 4 * eps(x.dtype), 0, lengths)
        return Nearest(indices, self.distances(lengths))
