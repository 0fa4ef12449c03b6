"""The forces of UMAP, whose kernel is ``w = 1 / (1 + a d^(2b))``."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jdimred._numerics.indexing import scrambled, take
from jdimred._numerics.products import laid_out
from jdimred.core._embedding import pairs

# Lengths are in units of the spread.
_TOUCHING = 1e-12
# The repulsion of two points has no bound as they meet, and one such draw would undo many.
_SOFTENING = 1e-3
_STRONGEST_PUSH = 2.0
_CURVE_POINTS = 300
_NEWTON_STEPS = 16


def _pull(here: Array, there: Array, strengths: Array) -> Array:
    # JAX 0.12 takes three times as long if the powers are fused into the sum.
    return pairs.pull(here, there, laid_out(strengths))[0]


class Curve(NamedTuple):
    """Each force is a mean over the others (m or 1, w, c) that points (m, c) meet."""

    a: Array
    b: Array
    spread: Array

    def _odds(self, here: Array, there: Array) -> tuple[Array, Array]:
        squares = pairs.squares(here, there) + _TOUCHING * self.spread**2
        # A float64 power costs several times as much, for digits far below the noise of the draws.
        power = jnp.exp(self.b.astype(jnp.float32) * jnp.log(squares.astype(jnp.float32)))
        return squares, self.a * power

    def attraction(self, here: Array, there: Array, weights: ArrayLike = 1.0) -> Array:
        """The slope of ``log w``."""
        squares, odds = self._odds(here, there)
        strengths = weights * odds / ((1 + odds) * squares)
        return _pull(here, there, strengths) * (2 * self.b / there.shape[1])

    def repulsion(self, here: Array, there: Array) -> Array:
        """The slope of ``log(1 - w)``, capped."""
        squares, odds = self._odds(here, there)
        strengths = 2 * self.b / ((1 + odds) * (squares + _SOFTENING * self.spread**2))
        strengths = jnp.minimum(strengths, _STRONGEST_PUSH / self.spread * lax.rsqrt(squares))
        return _pull(here, there, strengths) / -there.shape[1]


class Crowd(NamedTuple):
    """The present rows, which are the first ``size`` of ``members``, to draw strangers from."""

    members: Array
    size: Array
    seed: Array

    @classmethod
    def of(cls, present: Array, seed: Array) -> "Crowd":
        members = jnp.nonzero(present, size=len(present))[0].astype(jnp.int32)
        return cls(members, jnp.maximum(jnp.sum(present, dtype=jnp.uint32), 1), seed)

    def draw(self, step: Array, shape: tuple[int, ...]) -> Array:
        numbers = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
        return take(self.members, scrambled(numbers, scrambled(step + 1, self.seed)) % self.size)


def fitted(min_dist: Array, spread: Array) -> Curve:
    """The least-squares fit to 1 up to ``min_dist``, and ``exp(-(d - min_dist) / spread)`` beyond.

    In units of the spread, ``w`` is a logistic function of ``log d``, which Gauss-Newton fits.
    ``a`` is NaN unless ``0 <= min_dist <= spread``.
    """
    distances = jnp.linspace(0, 3, _CURVE_POINTS, dtype=spread.dtype)[1:]
    target = jnp.exp(-jnp.maximum(distances - min_dist / spread, 0))
    logs = 2 * jnp.log(distances)

    def improve(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        log_a, b = state
        w = 1 / (1 + jnp.exp(log_a + b * logs))
        slope = w * (1 - w)
        s0, s1, s2 = (jnp.sum(slope**2 * logs**power) for power in range(3))
        r0, r1 = (jnp.sum(slope * (w - target) * logs**power) for power in range(2))
        determinant = s0 * s2 - s1 * s1
        return log_a + (s2 * r0 - s1 * r1) / determinant, b + (s0 * r1 - s1 * r0) / determinant

    log_a, b = lax.fori_loop(0, _NEWTON_STEPS, improve, (0 * spread, 0 * spread + 1))
    valid = (min_dist >= 0) & (min_dist <= spread)
    return Curve(jnp.where(valid, jnp.exp(log_a) / spread ** (2 * b), jnp.nan), b, spread)
