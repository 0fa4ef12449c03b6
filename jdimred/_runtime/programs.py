"""The store of compiled programs. It is bounded, and every program of an estimator is in it."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from jdimred._numerics.stages import TRACED, Driver, Stage, driver
from jdimred._numerics.tuning import current, default_device
from jdimred._runtime import store
from jdimred._runtime.method import Settings

Fixed = tuple[tuple[str, Any], ...]

# Each CPU program holds hundreds of memory maps. Linux allows a process 65,530, and the
# compiler crashes beyond that.
_MAX_PROGRAMS = 160
# The compiler's own choices, which only loops of much elementwise work repay.
OWN_OPT_LEVEL = 3
_had_threads = _lost_threads = False


def split(settings: Settings) -> tuple[Fixed, Settings]:
    """The settings that compile anew, and the floats and arrays, which are traced."""
    traced = {k: v for k, v in settings.items() if isinstance(v, float | np.ndarray | jax.Array)}
    return tuple(item for item in settings.items() if item[0] not in traced), traced


def _invoke(
    function: Any, fixed: Fixed, stacked: bool, data: Any, keyed_data: Any, traced: Settings
) -> Any:
    def member(data: tuple[Any, ...], keyed_data: Settings) -> Any:
        return function(*data, **keyed_data, **traced, **dict(fixed))

    with driving(TRACED):
        return (jax.vmap(member) if stacked else member)(data, keyed_data)


@contextmanager
def driving(chosen: Driver) -> Iterator[None]:
    """The context in which this driver runs stages."""
    token = driver.set(chosen)
    try:
        yield
    finally:
        driver.reset(token)


class _Program:
    """A jitted function for one layout of arrays. Its first call looks in the store."""

    def __init__(self, jitted: Any, recipe: Any) -> None:
        self.jitted, self._recipe, self._lock = jitted, recipe, threading.Lock()
        self._ready: Any = None

    def _prepared(self, arrays: Any) -> Any:
        leaves = jax.tree.leaves(arrays)
        held = [leaf.devices() for leaf in leaves if getattr(leaf, "committed", False)]
        devices = set().union(*held) or {default_device()}
        is_plain = _context()[0] and len(devices) == 1
        if not is_plain or not (path := store.path_of(self._recipe)):
            return self.jitted
        if (compiled := store.load(path, *devices)) is None:
            store.save(path, compiled := self.jitted.lower(*arrays).compile())
        return compiled

    def __call__(self, *arrays: Any) -> Any:
        if self._ready is None:
            with self._lock:
                self._ready = self._ready or self._prepared(arrays)
        return self._ready(*arrays)


@lru_cache(maxsize=_MAX_PROGRAMS)
def _program(function: Any, fixed: Fixed, stacked: bool, options: Any, layout: Any) -> Any:
    """The compiled function for one ``layout`` of arrays, which JAX frees once it is evicted."""
    tuned, opt_level, donates = options
    chosen = dict(tuned.compiler_options)
    if tuned.on_host and opt_level != OWN_OPT_LEVEL:
        chosen["xla_backend_optimization_level"] = opt_level
        chosen |= {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    invoke = partial(_invoke, function, fixed, stacked)
    jitted = jax.jit(invoke, compiler_options=chosen, donate_argnums=(1,) * donates)
    return _Program(jitted, (function, fixed, stacked, options, layout))


def _kind(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.shape, leaf.dtype, False, False
    if isinstance(leaf, jax.Array):
        return leaf.shape, leaf.dtype, leaf.weak_type, leaf.committed and leaf.sharding
    return type(leaf)


def _context() -> tuple[Any, ...]:
    """The settings of JAX that a program depends on and that users switch in a running process."""
    states = (jax.enable_x64, jax.default_device, jax.threefry_partitionable)
    is_plain = jax.sharding.get_abstract_mesh().empty and not jax.config.jax_disable_jit
    return is_plain, *(state.value for state in states)


def _run(
    function: Any, fixed: Fixed, arrays: Any, opt_level: Any, stacked: bool, donates: bool = False
) -> Any:
    require_own_threads()
    leaves, structure = jax.tree.flatten(arrays)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        return _invoke(function, fixed, stacked, *arrays)
    layout = _context(), structure, *map(_kind, leaves)
    tuned = current()
    opt_level = tuned.usual_opt_level if opt_level is None else opt_level
    program = _program(function, fixed, stacked, (tuned, opt_level, donates), layout)
    # Inside the user's own `jit`, a program with compiler options cannot be traced, only run.
    with jax.core.eval_context():
        return program(*arrays)


def call(
    function: Callable[..., Any],
    *data: Any,
    settings: Settings | None = None,
    stacked: bool = False,
    opt_level: int | None = None,
    **keyed_data: Any,
) -> Any:
    """Call ``function`` as one program, mapped over the first axis of all data if ``stacked``."""
    fixed, traced = split(settings or {})
    return _run(function, fixed, (data, keyed_data, traced), opt_level, stacked)


def call_stage(stage: Stage, given: Settings, opt_level: int | None) -> Any:
    """`call`, for a function that has declared which of its arguments are static."""
    fixed = tuple((name, given.pop(name)) for name in list(given) if name in stage.static)
    donated = {stage.donated: given.pop(stage.donated)} if stage.donated else {}
    return _run(stage.function, fixed, ((), donated, given), opt_level, False, bool(donated))


def _before() -> None:
    """Notice a use of JAX that was not ours. Asking for the backend itself would start it."""
    from jax.extend.backend import get_backend

    global _had_threads
    _had_threads |= hasattr(get_backend, "cache_info") and get_backend.cache_info().currsize > 0


def _in_child() -> None:
    global _lost_threads
    _lost_threads = _had_threads


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_child=_in_child)


def require_own_threads() -> None:
    """A forked child has none of JAX's threads, so a compiled call there would wait forever."""
    global _had_threads
    _had_threads = True
    if _lost_threads:
        raise RuntimeError(
            "This process was forked from one that had already used JAX, and would hang. Start "
            'it with "spawn", as in multiprocessing.get_context("spawn"), or use joblib.'
        )
