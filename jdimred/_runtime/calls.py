"""Compiled calls of core functions, for one dataset or a stack of them."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_backend

from jdimred._numerics import hardware
from jdimred._runtime import forks

Settings = dict[str, Any]
Fixed = tuple[tuple[str, Any], ...]

# Each CPU program holds hundreds of memory maps. Linux allows a process 65,530, and the
# compiler crashes beyond that.
_MOST_PROGRAMS = 64
_MOST_EXECUTABLES = 320
_unreleasable = 0


def make_room() -> None:
    """Empty JAX's caches if they hold so many programs that the process would soon die of them.

    JAX keeps every program of a module-level ``jit``, such as the stages of a fit in windows.
    """
    global _unreleasable
    forks.require_own_threads()
    backend = get_backend()
    if len(backend.live_executables()) > _MOST_EXECUTABLES + _unreleasable:
        jax.clear_caches()
        _unreleasable = len(backend.live_executables())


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
def _jit(function: Callable[..., Any], platform: str, **options: Any) -> Any:
    return jax.jit(function, compiler_options=_compiler_options(platform, None), **options)


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """``jax.jit`` with the compiler options that suit the platform in use."""
    forks.require_own_threads()
    return _jit(function, hardware.platform(), **options)


@lru_cache(maxsize=_MOST_PROGRAMS)
def _program(
    function: Callable[..., Any],
    fixed: Fixed,
    stacked: bool,
    platform: str,
    effort: int | None,
    layout: object,
) -> Any:
    """A compiled function for one ``layout`` of data, which JAX frees once it is evicted."""
    make_room()
    options = _compiler_options(platform, effort)
    return jax.jit(partial(_invoke, function, fixed, stacked), compiler_options=options)


def call(
    function: Callable[..., Any],
    *data: Any,
    settings: Settings | None = None,
    stacked: bool = False,
    effort: int | None = None,
    **keyed_data: Any,
) -> Any:
    """Call ``function``, mapped over the first axis of all data if ``stacked``."""
    forks.require_own_threads()
    fixed, traced = split(settings or {})
    if isinstance(data[-1], jax.core.Tracer):
        return _invoke(function, fixed, stacked, data, keyed_data, traced)
    layout = tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(data))
    program = _program(function, fixed, stacked, hardware.platform(), effort, layout)
    return program(data, keyed_data, traced)
