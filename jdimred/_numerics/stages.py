"""A long fit as a sequence of stages, which one program or the host may drive."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

Result = TypeVar("Result")


class Descent(NamedTuple):
    """Independent ``force(step, state, terms)``, and ``move(step, state, terms, *forces)``."""

    forces: tuple[Callable[..., Array], ...]
    move: Callable[..., Any]


class Stages:
    """Runs stages inside the enclosing trace.

    A stage is a module-level function of arrays. Its keywords are settings, of which integers
    and text fix shapes. A subclass may compile each on its own and loop in Python, so code
    that takes a `Stages` does no array work between them. ``label`` names a loop to the user.
    """

    def fit(self, fit: Callable[..., Result], /, *data: Any, **settings: Any) -> Result:
        """Run a jitted function that is made of stages, and takes them as a keyword."""
        return fit(*data, **settings)

    def call(self, stage: Callable[..., Result], /, *data: Any, **settings: Any) -> Result:
        return stage(*data, **settings)

    def map(
        self, label: str, stage: Callable[..., Result], count: int, /, *data: Any, **settings: Any
    ) -> Result:
        """``stage(index, *data)`` for each index below ``count``, stacked."""
        indices = jnp.arange(count, dtype=jnp.int32)
        return lax.map(lambda index: stage(index, *data, **settings), indices)

    def descend(
        self, label: str, descent: Descent, count: int, state: Result, terms: Any
    ) -> Result:
        """The state after ``count`` steps."""
        return steps(jnp.int32(0), jnp.int32(count), state, terms, descent=descent)


def steps(start: Any, stop: Any, state: Result, terms: Any, descent: Descent) -> Result:
    """A stretch of `Stages.descend`."""

    def step(at: Array, state: Result) -> Result:
        return descent.move(
            at, state, terms, *(force(at, state, terms) for force in descent.forces)
        )

    return lax.fori_loop(start, stop, step, state)


TRACED = Stages()
