"""Run work on the CPU as it would run on a GPU, and compile each of its programs for an H100."""

import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
import numpy as np
from jax import lax

import jdimred
from jdimred._runtime import programs
from scripts.h100.compiler import compile_for_h100

_PACKAGE = Path(jdimred.__file__).parent
# Keeps apart the traces that count trips, which the H100 must not see.
_counting = jax.make_user_context(False)
_entries, _trips = [], []
_compiled = {}


class Call(NamedTuple):
    """One call of a program, and the mean trips of each of its loops and branches."""

    name: str
    compiled: Any
    trips: dict[str, float]


def _site():
    """A name for the line of the library that asks for a loop or a branch."""
    frame = sys._getframe(2)
    while frame.f_code.co_filename.endswith("stages.py"):
        frame = frame.f_back
    return f"site_{Path(frame.f_code.co_filename).stem}_{frame.f_lineno}"


def _while_loop(real, proceed, step, state):
    site = _site()

    def counted(state):
        jax.debug.callback(lambda: _trips.append(site))
        return step(state)

    with jax.named_scope(site):
        if not _counting.value:
            return real(proceed, step, state)
        jax.debug.callback(lambda: _entries.append(site))
        return real(proceed, counted, state)


def _cond(real, condition, *rest):
    with jax.named_scope(site := _site()):
        if _counting.value:
            jax.debug.callback(lambda: _entries.append(site))
            jax.debug.callback(lambda holds: _trips.extend([site] * bool(holds)), condition)
        return real(condition, *rest)


def _stand_in(like):
    return jax.device_put(np.full(like.shape, like.dtype == bool, like.dtype))


@contextmanager
def recording(mode):
    """The context in which a list grows by a `Call` for each program that the library calls.

    To "run" them also compiles for the CPU, and to "count" notes their trips. A "dry" program gives
    zeros and True, which do for a fit that decides little on the host.
    """
    calls, stored = [], programs._program

    def program(function, fixed, stacked, options, layout):
        jitted = stored(function, fixed, stacked, options, layout).jitted

        def call(*arrays):
            key = (function, fixed, stacked, options, layout)
            if key not in _compiled:
                _compiled[key] = compile_for_h100(jitted, *arrays)
            _entries.clear(), _trips.clear()
            if mode == "dry":
                result = jax.tree.map(_stand_in, _compiled[key].out_info)
            else:
                with _counting(mode == "count"):
                    result = jax.block_until_ready(jitted(*arrays))
            jax.effects_barrier()
            trips = {site: _trips.count(site) / _entries.count(site) for site in set(_entries)}
            calls.append(Call(getattr(function, "__name__", ""), _compiled[key], trips))
            return result

        return call

    with ExitStack() as stack:
        stack.enter_context(jdimred.tuning(platform="gpu"))
        stack.enter_context(patch.object(programs, "_program", program))
        stack.enter_context(patch.object(lax, "while_loop", partial(_while_loop, lax.while_loop)))
        stack.enter_context(patch.object(lax, "cond", partial(_cond, lax.cond)))
        yield calls
