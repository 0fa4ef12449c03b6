"""Compiled calls of core functions, for one dataset or a stack of them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np

from jdimred._numerics import hardware

Settings = dict[str, Any]
Fixed = tuple[tuple[str, Any], ...]


def split(settings: Settings) -> tuple[Fixed, Settings]:
    """The settings that compile anew, and the floats and arrays, which are traced."""
    traced = {k: v for k, v in settings.items() if isinstance(v, float | np.ndarray | jax.Array)}
    return tuple(item for item in settings.items() if item[0] not in traced), traced


def _invoke(
    function: Callable[..., Any],
    fixed: Fixed,
    stacked: bool,
    data: tuple[Any, ...],
    keyed_data: Settings,
    traced: Settings,
) -> Any:
    def member(data: tuple[Any, ...], keyed_data: Settings) -> Any:
        return function(*data, **keyed_data, **traced, **dict(fixed))

    return (jax.vmap(member) if stacked else member)(data, keyed_data)


def _compiler_options(platform: str, effort: int | None) -> dict[str, Any]:
    if platform == "gpu":
        # Trying out kernels takes seconds for each product, and makes rounding vary by process.
        return {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
    if platform != "cpu" or effort is None:
        return {}
    older = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    return {"xla_backend_optimization_level": effort} | older


def effort_for(cells: int) -> int | None:
    """How hard to optimise a program this small, whose compilation is nearly all its cost."""
    return 0 if cells <= 1 << 12 else 1 if cells <= 1 << 16 else None


@cache
def _jit(function: Callable[..., Any], platform: str, effort: int | None, **options: Any) -> Any:
    return jax.jit(function, compiler_options=_compiler_options(platform, effort), **options)


def jit(function: Callable[..., Any], effort: int | None = None, **options: Any) -> Any:
    """``jax.jit`` with the compiler options that suit the platform in use."""
    return _jit(function, hardware.platform(), effort, **options)


def call(
    function: Callable[..., Any],
    *data: Any,
    settings: Settings | None = None,
    stacked: bool = False,
    effort: int | None = None,
    **keyed_data: Any,
) -> Any:
    """Call ``function``, mapped over the first axis of all data if ``stacked``."""
    fixed, traced = split(settings or {})
    inside_trace = isinstance(data[-1], jax.core.Tracer)
    invoke = _invoke if inside_trace else jit(_invoke, effort, static_argnums=(0, 1, 2))
    return invoke(function, fixed, stacked, data, keyed_data, traced)
