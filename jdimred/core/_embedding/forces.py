"""The forces between the points of a map, and the rules by which points follow them.

t-SNE's kernel is ``w = (1 + d^2 / nu)^(-(nu + 1) / 2)``, and UMAP's ``w = 1 / (1 + a d^(2b))``.
A force is the slope of a sum over such terms, with respect to the point that feels it.
"""

import math
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jdimred._numerics.arithmetic import materialize, reciprocal
from jdimred._numerics.indexing import scrambled, take
from jdimred._numerics.neighbours import nearest
from jdimred._numerics.tuning import current

_MAX_UNROLLED_AXES = 4
# Lengths are in units of the spread.
_TOUCHING = 1e-12
# The repulsion of two points has no bound as they meet, and one such draw would undo many.
_SOFTENING = 1e-3
_STRONGEST_PUSH = 2.0
_CURVE_POINTS = 300
_NEWTON_STEPS = 16
_LONGEST_STEP = 5.0
_GAIN_RISE, _GAIN_FALL, _MIN_GAIN = 0.2, 0.8, 0.01
_FORCE_MEMORY = 0.6
_SIZE_MEMORY = 0.95
_DECAY = 1.5


def squared_distances(here: Array, there: Array) -> Array:
    """The squared distances (m, w) from points (m, c) to others, (m, w, c) or (1, w, c)."""
    if here.shape[1] > _MAX_UNROLLED_AXES:
        return jnp.sum((there - here[:, None]) ** 2, axis=2)
    return reduce(jnp.add, (gap * gap for gap in _gaps(here, there)))


def _squared_lengths(vectors: Array) -> Array:
    """(n, 1). A reduction over so short an axis would not be vectorised."""
    return squared_distances(vectors, jnp.zeros_like(vectors[None, :1]))


def _gaps(here: Array, there: Array) -> list[Array]:
    return [there[..., axis] - here[:, axis, None] for axis in range(here.shape[1])]


def pull(here: Array, there: Array, strengths: Array, *others: Array) -> list[Array]:
    """``sum_j strengths_j (there_j - here)``, (m, c), then the row sums of any ``others``."""
    if here.shape[1] > _MAX_UNROLLED_AXES:
        terms = [strengths[..., None] * (there - here[:, None]), *others]
        return [jnp.sum(term, axis=1) for term in terms]
    # One reduction for all, so that what the terms share is computed once and never stored.
    terms = [*others, *(strengths * gap for gap in _gaps(here, there))]
    zeros = [jnp.zeros((), here.dtype)] * len(terms)
    sums = lax.reduce(terms, zeros, lambda a, b: [*map(jnp.add, a, b)], (1,))
    return [jnp.stack(sums[len(others) :], axis=1), *sums[: len(others)]]


def student_dof(n_components: int) -> int:
    """``nu``, as in scikit-learn."""
    return max(n_components - 1, 1)


def student_log_kernel(here: Array, there: Array) -> Array:
    """``log w`` (m, w) between points (m, c) and others (m, w, c)."""
    nu = student_dof(here.shape[1])
    return jnp.log1p(squared_distances(here, there) / nu) * -(nu + 1) / 2


def student_attraction(here: Array, there: Array, weights: Array) -> Array:
    """The slope (m, c) of ``sum_j weights_j log w_j``."""
    nu = student_dof(here.shape[1])
    return pull(here, there, weights / (nu + squared_distances(here, there)))[0] * (nu + 1)


def student_potential(points: Array, sources: Array, present: Array) -> tuple[Array, Array]:
    """The sum of ``w`` (m,) over the present ``sources``, and its slope (m, c), pair by pair."""
    nu, size = student_dof(points.shape[1]), min(len(points), current().neighbour_queries)
    columns, shares = lax.optimization_barrier((sources.T, present.astype(points.dtype)))

    def block(index: Array) -> tuple[Array, Array]:
        here, there = nearest.block_of(points, index, size), columns.T[None]
        inverse = 1 / (1 + squared_distances(here, there) / nu)
        kernel = shares * inverse * jnp.sqrt(inverse) ** (nu - 1)
        slope, total = pull(here, there, kernel * inverse, kernel)
        return total, slope * (nu + 1) / nu

    blocks = jnp.arange(-(-len(points) // size), dtype=jnp.int32)
    return nearest.joined(lax.map(block, blocks), len(points))


def _pull(here: Array, there: Array, strengths: Array) -> Array:
    # JAX 0.12 takes three times as long if the powers are fused into the sum.
    return pull(here, there, materialize(strengths))[0]


class Curve(NamedTuple):
    """Each force is a mean over the others (m or 1, w, c) that points (m, c) meet."""

    a: Array
    b: Array
    spread: Array

    def _odds(self, here: Array, there: Array) -> tuple[Array, Array]:
        squares = squared_distances(here, there) + _TOUCHING * self.spread**2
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


def fitted_curve(min_dist: Array, spread: Array) -> Curve:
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


class Motion(NamedTuple):
    """Points (n, c), their velocities, and what the rule remembers of their forces."""

    points: Array
    velocities: Array
    memory: Array


def at_rest(points: Array) -> Motion:
    return Motion(points, jnp.zeros_like(points), jnp.zeros_like(points))


def with_gains(motion: Motion, forces: Array, rate: ArrayLike, momentum: ArrayLike) -> Motion:
    """A step with momentum, for exact forces. A coordinate that keeps its course gains speed.

    Reference: Jacobs (1988), as used by van der Maaten and Hinton (2008).
    """
    points, velocities, gains = motion.points, motion.velocities, motion.memory + 1
    fallen = jnp.maximum(gains * _GAIN_FALL, _MIN_GAIN)
    gains = jnp.where(velocities * forces > 0, gains + _GAIN_RISE, fallen)
    velocities = momentum * velocities + rate * gains * forces
    speeds = jnp.sqrt(_squared_lengths(velocities))
    velocities *= _LONGEST_STEP / jnp.maximum(speeds, _LONGEST_STEP)
    return Motion(points + velocities, velocities, gains - 1)


def with_adam(motion: Motion, forces: Array, step: Array, n_steps: Any, rate: ArrayLike) -> Motion:
    """A step of Adam (Kingma and Ba, 2015), for noisy forces, at a rate that falls to 0.

    A point's axes share one scale, so that the result does not depend on how the map is turned.
    """
    points, means, squares = motion
    done = step.astype(points.dtype)
    means += (1 - _FORCE_MEMORY) * (forces - means)
    squares += (1 - _SIZE_MEMORY) * (_squared_lengths(forces) / forces.shape[1] - squares)
    size = jnp.sqrt(squares / (1 - _SIZE_MEMORY ** (done + 1)))
    left = 1 - done / jnp.asarray(n_steps, done.dtype)
    stride = rate * left**_DECAY / (1 - _FORCE_MEMORY ** (done + 1))
    return Motion(points + stride * means * reciprocal(size), means, squares)
