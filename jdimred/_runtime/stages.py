"""Stages driven from the host, so that a long fit shows progress and can be interrupted."""

import inspect
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from jdimred._numerics import hardware
from jdimred._numerics.stages import TRACED, Descent, Stages, steps
from jdimred._runtime import calls, threads
from jdimred._runtime.progress import tracked

FULL_EFFORT = 2
_FEW_ROWS = 512
_SIDE_BY_SIDE_FROM = 8192
_STEPS_AT_ONCE = 10

_call = partial(calls.call, effort=FULL_EFFORT)


def _some(first: Any, *data: Any, stage: Any, length: int, total: int, **settings: Any) -> Any:
    """`Stages.map` of ``length`` indices from ``first``. The last index is repeated to fill up."""

    def shifted(index: Any) -> Any:
        return stage(jax.numpy.minimum(first + index, total - 1), *data, **settings)

    return TRACED.map("", shifted, length)


def each(label: str, compute: Callable[[int], Any], count: int) -> list[Any]:
    """``compute`` of each index below ``count``, side by side on a CPU, under a progress bar."""
    results: list[Any] = [None] * count
    lanes = threads.cores() if hardware.on_cpu() else 1
    caller = threading.get_ident()

    def work(indices: Iterator[int]) -> None:
        if threading.get_ident() == caller:
            indices = tracked(indices, -(-count // lanes), label)
        for index in indices:
            results[index] = compute(index)

    threads.in_lanes(work, count, lanes)
    return results


def _side_by_side(label: str, descent: Descent, count: int, state: Any, terms: Any) -> Any:
    """A descent with a thread for each force. One program would work them out in turn."""
    forces: list[Any] = [None] * len(descent.forces)
    step = np.int32(0)

    def move() -> None:
        nonlocal state, step
        state, step = _call(descent.move, step, state, terms, *forces), step + 1

    all_known = threading.Barrier(len(forces), move)

    def work(indices: Iterator[int]) -> None:
        try:
            for index in indices:
                for _ in range(count) if index else tracked(range(count), count, label):
                    forces[index] = _call(descent.forces[index], step, state, terms)
                    forces[index].block_until_ready()
                    all_known.wait()
        except threading.BrokenBarrierError:
            pass  # The thread that broke it raises the reason.
        except BaseException:
            all_known.abort()
            raise

    threads.in_lanes(work, len(forces), len(forces))
    return state


class HostStages(Stages):
    """Compiles each stage on its own, as carefully as a fit of ``n_rows`` repays."""

    def __init__(self, n_rows: int):
        self.n_rows = n_rows
        self.effort = 0 if n_rows <= _FEW_ROWS else FULL_EFFORT

    def fit(self, fit: Callable[..., Any], /, *data: Any, **settings: Any) -> Any:
        return inspect.unwrap(fit)(*data, stages=self, **settings)

    def call(self, stage: Callable[..., Any], /, *data: Any, **settings: Any) -> Any:
        return calls.call(stage, *data, settings=settings, effort=self.effort)

    def map(
        self, label: str, stage: Callable[..., Any], count: int, /, *data: Any, **settings: Any
    ) -> Any:
        size = min(-(-count // 16), 32)
        # A host array would be copied for every chunk.
        data = jax.device_put(data)
        settings |= {"stage": stage, "length": size, "total": count}

        def chunk(index: int) -> Any:
            found = self.call(_some, np.int32(index * size), *data, **settings)
            return jax.tree.map(np.asarray, found)

        results = each(label, chunk, -(-count // size))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)

    def descend(self, label: str, descent: Descent, count: int, state: Any, terms: Any) -> Any:
        if self.n_rows >= _SIDE_BY_SIDE_FROM and hardware.on_cpu() and threads.cores() > 1:
            return _side_by_side(label, descent, count, state, terms)
        starts = range(0, count, _STEPS_AT_ONCE)
        for start in tracked(starts, len(starts), label):
            bounds = np.int32(start), np.int32(min(start + starts.step, count))
            state = _call(steps, *bounds, state, terms, settings={"descent": descent})
            jax.block_until_ready(state)
        return state
