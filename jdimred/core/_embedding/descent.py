"""The two rules by which points follow their forces."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jdimred._numerics.scales import reciprocal
from jdimred.core._embedding.pairs import squared_lengths

_LONGEST_STEP = 5.0
_GAIN_RISE, _GAIN_FALL, _LEAST_GAIN = 0.2, 0.8, 0.01
_FORCE_MEMORY = 0.6
_SIZE_MEMORY = 0.95
_DECAY = 1.5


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
    gains = jnp.where(
        velocities * forces > 0, gains + _GAIN_RISE, jnp.maximum(gains * _GAIN_FALL, _LEAST_GAIN)
    )
    velocities = momentum * velocities + rate * gains * forces
    speeds = jnp.sqrt(squared_lengths(velocities))
    velocities *= _LONGEST_STEP / jnp.maximum(speeds, _LONGEST_STEP)
    return Motion(points + velocities, velocities, gains - 1)


def with_adam(
    motion: Motion, forces: Array, step: Array, n_steps: ArrayLike, rate: ArrayLike
) -> Motion:
    """A step of Adam (Kingma and Ba, 2015), for noisy forces, at a rate that falls to 0.

    A point's axes share one scale, so that the result does not depend on how the map is turned.
    """
    points, means, squares = motion
    done = step.astype(points.dtype)
    means += (1 - _FORCE_MEMORY) * (forces - means)
    squares += (1 - _SIZE_MEMORY) * (squared_lengths(forces) / forces.shape[1] - squares)
    size = jnp.sqrt(squares / (1 - _SIZE_MEMORY ** (done + 1)))
    stride = (
        rate
        * (1 - done / jnp.asarray(n_steps, done.dtype)) ** _DECAY
        / (1 - _FORCE_MEMORY ** (done + 1))
    )
    return Motion(points + stride * means * reciprocal(size), means, squares)
