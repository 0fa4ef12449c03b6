"""Compiled calls of core functions, for one dataset or a stack of them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np

from jdimred._numerics import hardware

Settings = dict[str, Any]


def _is_traced(value: object) -> bool:
    return isinstance(value, float | np.ndarray | jax.Array)


def _invoke(
    function: Callable[..., Any],
    fixed: tuple[tuple[str, Any], ...],
    stacked: bool,
    data: tuple[Any, ...],
    keyed_data: Settings,
    traced: Settings,
) -> Any:
    def member(data: tuple[Any, ...], keyed_data: Settings) -> Any:
        return function(*data, **keyed_data, **traced, **dict(fixed))

    return (jax.vmap(member) if stacked else member)(data, keyed_data)


@cache
def jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """``jax.jit`` with the compiler options of the platform in use."""
    compiled = {
        name: jax.jit(function, compiler_options=flags, **options)
        for name, flags in hardware.COMPILER_OPTIONS.items()
    }
    return lambda *arguments: compiled[hardware.platform()](*arguments)


def call(
    function: Callable[..., Any],
    *data: Any,
    settings: Settings | None = None,
    stacked: bool = False,
    **keyed_data: Any,
) -> Any:
    """Call ``function``, mapped over the first axis of all data if ``stacked``.

    Settings that are floats or arrays are traced; any other value compiles anew.
    """
    items = (settings or {}).items()
    traced = {name: value for name, value in items if _is_traced(value)}
    fixed = tuple((name, value) for name, value in items if name not in traced)
    inside_trace = isinstance(data[-1], jax.core.Tracer)
    invoke = _invoke if inside_trace else jit(_invoke, static_argnums=(0, 1, 2))
    return invoke(function, fixed, stacked, data, keyed_data, traced)
