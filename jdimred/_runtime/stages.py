"""Stages driven from the host, so that a long fit shows progress and can be interrupted."""

import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jdimred._numerics import hardware
from jdimred._numerics.stages import TRACED, Stages, steps
from jdimred._runtime import calls, threads
from jdimred._runtime.progress import tracked

FULL_EFFORT = 2
_FEW_ROWS = 512
_MOST_LANES = 8
_STEPS_AT_ONCE = 10


def _some(first: Any, *data: Any, stage: Any, length: int, total: int, **settings: Any) -> Any:
    """`Stages.map` of ``length`` indices from ``first``. The last index is repeated to fill up."""

    def shifted(index: Any) -> Any:
        return stage(jax.numpy.minimum(first + index, total - 1), *data, **settings)

    return TRACED.map("", shifted, length)


def each(label: str, compute: Callable[[int], Any], count: int) -> list[Any]:
    """``compute`` of each index below ``count``, side by side on a CPU, under a progress bar."""
    results: list[Any] = [None] * count
    lanes = min(threads.cores(), _MOST_LANES) if hardware.on_cpu() else 1
    caller = threading.get_ident()

    def work(indices: Iterator[int]) -> None:
        if threading.get_ident() == caller:
            indices = tracked(indices, -(-count // lanes), label)
        for index in indices:
            results[index] = compute(index)

    threads.in_lanes(work, count, lanes)
    return results


class HostStages(Stages):
    """Compiles each stage on its own, as carefully as a fit of ``n_rows`` repays."""

    def __init__(self, n_rows: int):
        self.effort = 0 if n_rows <= _FEW_ROWS else FULL_EFFORT

    def fit(self, fit: Callable[..., Any], /, *data: Any, **settings: Any) -> Any:
        return inspect.unwrap(fit)(*data, stages=self, **settings)

    def call(self, stage: Callable[..., Any], /, *data: Any, **settings: Any) -> Any:
        return calls.call(stage, *data, settings=settings, effort=self.effort)

    def map(
        self, label: str, stage: Callable[..., Any], count: int, /, *data: Any, **settings: Any
    ) -> Any:
        size = min(-(-count // 16), 32)
        settings |= {"stage": stage, "length": size, "total": count}

        def chunk(index: int) -> Any:
            found = self.call(_some, np.int32(index * size), *data, **settings)
            return jax.tree.map(np.asarray, found)

        results = each(label, chunk, -(-count // size))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)

    def repeat(
        self,
        label: str,
        stage: Callable[..., Any],
        count: int,
        state: Any,
        /,
        *data: Any,
        **settings: Any,
    ) -> Any:
        starts, settings = range(0, count, _STEPS_AT_ONCE), settings | {"stage": stage}
        for start in tracked(starts, len(starts), label):
            bounds = np.int32(start), np.int32(min(start + starts.step, count))
            state = calls.call(steps, *bounds, state, *data, settings=settings, effort=FULL_EFFORT)
            jax.block_until_ready(state)
        return state
