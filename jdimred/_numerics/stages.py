"""Compiled functions, and the loops that join them into a fit.

A fit is written once, as calls of `jit` functions and the loops below, with no array work in
between. Called directly, it is one program. The runtime can instead install a `Driver` that
compiles each stage alone and loops in Python, for a table that is not on the device, or to show
progress.
"""

import inspect
import types
import typing
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

State = TypeVar("State")
Result = TypeVar("Result")
Function = Callable[..., Result]

_PLAIN_TYPES = {int, float, bool, str, type(None), Callable}


class Stage(NamedTuple):
    """A function with the names of its parameters, and of those that fix shapes or are reused."""

    function: Callable[..., Any]
    jitted: Any
    names: tuple[str, ...]
    static: frozenset[str]
    donated: str | None
    is_sequence: bool


class Descent(NamedTuple):
    """Independent ``force(step, state, terms)``, and ``move(step, state, terms, *forces)``."""

    forces: tuple[Callable[..., Array], ...]
    move: Callable[..., Any]


def _is_static(annotation: Any) -> bool:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    options = set(typing.get_args(annotation) if is_union else [annotation])
    options -= set(typing.get_args(DTypeLike))
    # An optimiser is known by its name, since importing optax takes as long as all of jdimred.
    options = {own for own in options if getattr(own, "__name__", "") != "GradientTransformation"}
    return all((typing.get_origin(option) or option) in _PLAIN_TYPES for option in options)


def _compiled(function: Any, is_sequence: bool, donated: str | None, forwards_to: Any) -> Any:
    parameters = inspect.signature(function).parameters
    static = frozenset(name for name, own in parameters.items() if _is_static(own.annotation))
    names = tuple(parameters)
    if forwards_to:
        names, static = names + forwards_to.stage.names, static | forwards_to.stage.static
    jitted = jax.jit(function, static_argnames=sorted(static))
    stage = Stage(function, jitted, names, static, donated, is_sequence)

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return driver.get().call(stage, arguments, keywords)

    vars(call).update(stage=stage, lower=jitted.lower, trace=jitted.trace)
    return call


def jit(
    function: Function[Result], donated: str | None = None, forwards_to: Any = None
) -> Function[Result]:
    """``jax.jit``. A parameter is static if its type admits no array, as ``int | None`` does not.

    ``forwards_to`` is the function that takes ``**settings``, whose static ones are static here.
    """
    return _compiled(function, False, donated, forwards_to)


def staged(function: Function[Result], forwards_to: Any = None) -> Function[Result]:
    """`jit`, for a function that only calls stages, so that a driver may run them one by one."""
    return _compiled(function, True, None, forwards_to)


@jax.custom_batching.custom_vmap
def in_any_member(condition: Array) -> Array:
    """Whether ``condition`` holds anywhere, in any member of every enclosing ``vmap``."""
    return jnp.any(condition)


@in_any_member.def_vmap
def _across_members(size: int, batched: list[bool], condition: Array) -> tuple[Array, bool]:
    return in_any_member(condition), False


def where_trees(condition: Any, a: State, b: State) -> State:
    return jax.tree.map(partial(jnp.where, condition), a, b)


def descent_steps(start: Any, count: Any, state: State, terms: Any, descent: Descent) -> State:
    def step(done: Array, state: State) -> State:
        forces = (force(start + done, state, terms) for force in descent.forces)
        return descent.move(start + done, state, terms, *forces)

    return lax.fori_loop(np.int32(0), count, step, state)


class Driver:
    """Traces stages and loops into the enclosing program. ``label`` names a loop to the user."""

    def call(self, stage: Stage, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return stage.jitted(*arguments, **keywords)

    def is_speculating(self) -> bool:
        return False

    def rule_out(self, condition: Any) -> None:
        raise NotImplementedError

    def while_loop(self, proceed: Callable[[State], Any], step: Any, state: State) -> State:
        return lax.while_loop(proceed, step, state)

    def cond_if_any(self, condition: Any, rare: Callable[[], State], usual: State) -> State:
        anywhere = in_any_member(condition)
        return lax.cond(anywhere, lambda: where_trees(condition, rare(), usual), lambda: usual)

    def scan(self, label: str, step: Any, carry: State, count: int) -> tuple[State, Any]:
        """``carry, outputs, goes_on = step(carry, index)``. A trace goes on to ``count`` anyway."""
        indices = jnp.arange(count, dtype=jnp.int32)
        return lax.scan(lambda carry, index: step(carry, index)[:2], carry, indices)

    def map(self, label: str, stage: Any, count: int, /, *data: Any, **settings: Any) -> Any:
        """``stage(index, *data, **settings)`` for each index below ``count``, stacked."""
        indices = jnp.arange(count, dtype=jnp.int32)
        return lax.map(lambda index: stage(index, *data, **settings), indices)

    def map_and_sum(self, label: str, stage: Any, count: int, *data: Any, **settings: Any) -> Any:
        """`map` of a stage that returns a pair: the first parts stacked, the second summed."""
        stacked, terms = self.map(label, stage, count, *data, **settings)
        return stacked, jax.tree.map(lambda term: jnp.sum(term, 0, term.dtype), terms)

    def descend(self, label: str, descent: Descent, count: int, state: State, terms: Any) -> State:
        """The state after ``count`` steps."""
        return descent_steps(jnp.int32(0), np.int32(count), state, terms, descent)


class Speculation(Driver):
    """Traces a fit as if no rare case came up. ``failed`` says whether one did after all."""

    def __init__(self) -> None:
        self.failed: Any = False
        self._trace = self._present_trace()

    @staticmethod
    def _present_trace() -> object:
        from jax.extend.core import get_opaque_trace_state

        return get_opaque_trace_state()

    def call(self, stage: Stage, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return stage.function(*arguments, **keywords)

    def is_speculating(self) -> bool:
        # A condition inside a loop or a branch could not be carried out of it.
        return self._present_trace() == self._trace

    def rule_out(self, condition: Any) -> None:
        self.failed |= jnp.any(condition)


TRACED = Driver()
driver = ContextVar("driver", default=TRACED)


def map_stage(label: str, stage: Any, count: int, /, *data: Any, **settings: Any) -> Any:
    """`Driver.map`, by the present driver."""
    return driver.get().map(label, stage, count, *data, **settings)


def rules_out(condition: Any) -> bool:
    """Whether the caller may leave out a rare case. The fit is repeated if ``condition`` holds."""
    if speculating := driver.get().is_speculating():
        driver.get().rule_out(condition)
    return speculating


def while_loop(
    proceed: Callable[[State], Any], step: Any, state: State, usual_trips: int | None = None
) -> State:
    """``lax.while_loop``, for a step that is made of stages.

    A `Speculation` takes the ``usual_trips``, which must do no harm, and rules out any more.
    """
    if usual_trips is None or not driver.get().is_speculating():
        return driver.get().while_loop(proceed, step, state)
    for _ in range(usual_trips):
        state = step(state)
    rules_out(proceed(state))
    return state


def cond_if_any(condition: Any, rare: Callable[[], State], usual: State) -> State:
    """``rare()`` where ``condition`` holds, else ``usual``.

    A plain ``cond`` under ``vmap`` always runs both branches. This runs ``rare`` only when some
    member needs it.
    """
    return driver.get().cond_if_any(condition, rare, usual)
