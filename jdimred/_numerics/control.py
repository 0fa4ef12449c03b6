"""Control flow that stays cheap under ``vmap``."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

State = TypeVar("State")
Loop = Callable[[Callable[[Any], Any], Callable[[Any], Any], Any], Any]


@jax.custom_batching.custom_vmap
def in_any_member(condition: Array) -> Array:
    """Whether ``condition`` holds anywhere, in any member of every enclosing ``vmap``."""
    return jnp.any(condition)


@in_any_member.def_vmap
def _across_members(size: int, batched: list[bool], condition: Array) -> tuple[Array, bool]:
    return in_any_member(condition), False


def rarely(condition: Array, rare: Callable[[], State], usual: State) -> State:
    """``rare()`` where ``condition`` holds, else ``usual``.

    A plain ``cond`` under ``vmap`` always runs both branches. This runs ``rare`` only when
    some member needs it.
    """

    def mixed() -> State:
        return jax.tree.map(lambda a, b: jnp.where(condition, a, b), rare(), usual)

    return lax.cond(in_any_member(condition), mixed, lambda: usual)


def host_loop(
    proceed: Callable[[State], Any], step: Callable[[State], State], state: State
) -> State:
    """``lax.while_loop`` in Python, for steps that read data which is not on the device."""
    while proceed(state):
        state = step(state)
    return state
