"""Stages driven from the host: for a table that stays there, or to show progress and stop early."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdimred._numerics.stages import TRACED, Descent, Driver, Stage, State, descent_steps
from jdimred._numerics.tuning import current
from jdimred._runtime import programs
from jdimred._runtime.progress import tracked
from jdimred._tables import threads

FULL_OPT_LEVEL = 2
_FEW_ROWS = 512
_SIDE_BY_SIDE_FROM = 8192
_STEPS_AT_ONCE = 10

_call = partial(programs.call, opt_level=FULL_OPT_LEVEL)


def _some(first: Any, *data: Any, stage: Any, length: int, total: int, **settings: Any) -> Any:
    """`Driver.map` of ``length`` indices from ``first``. The last index is repeated to fill up."""

    def shifted(index: Any) -> Any:
        return stage(jnp.minimum(first + index, total - 1), *data, **settings)

    return TRACED.map("", shifted, length)


def _fetching(run: Callable[..., Any]) -> Callable[..., Any]:
    """On a CPU, each worker waits for its own results. On a device they stay where they are."""
    return (lambda *data: jax.tree.map(np.asarray, run(*data))) if current().on_host else run


def _collected(join: Callable[..., Any], parts: list[Any], **settings: Any) -> Any:
    """``join`` of the parts, which on the host compiles nothing."""
    if current().on_host:
        return join(parts, np, **settings)
    return programs.call(join, parts, settings=settings | {"xp": jnp})


def _concatenated(parts: list[Any], xp: Any, count: int) -> Any:
    return jax.tree.map(lambda *leaves: xp.concatenate(leaves)[:count], *parts)


def _stacked(parts: list[Any], xp: Any) -> Any:
    return jax.tree.map(lambda *leaves: xp.stack(leaves), *parts)


def _summed(parts: list[Any], xp: Any) -> Any:
    return jax.tree.map(xp.add, *parts)


def each(label: str, compute: Callable[[int], Any], count: int, workers: int = 0) -> list[Any]:
    """``compute`` of each index below ``count``, side by side on a CPU, under a progress bar."""
    return threads.in_order(_dealt(label, lambda indices: [*map(compute, indices)], count, workers))


def _dealt(label: str, work: Callable[..., Any], count: int, workers: int = 0) -> list[Any]:
    workers = workers or (threads.cores() if current().on_host else 1)
    caller = threading.get_ident()

    def worker(indices: Iterable[int]) -> Any:
        shows = threading.get_ident() == caller
        return work(tracked(indices, -(-count // workers), label) if shows else indices)

    return threads.in_workers(worker, count, workers)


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

    threads.in_workers(work, len(forces), len(forces))
    return state


@dataclass(frozen=True)
class HostDriver(Driver):
    """Compiles each stage alone, at this level of optimisation, and loops in Python."""

    opt_level: int | None = None

    def call(self, stage: Stage, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if stage.is_sequence:
            return stage.function(*arguments, **keywords)
        given = dict(zip(stage.names, arguments, strict=False)) | keywords
        return programs.call_stage(stage, given, self.opt_level)

    def while_loop(self, proceed: Callable[[State], Any], step: Any, state: State) -> State:
        while proceed(state):
            state = step(state)
        return state

    def cond_if_any(self, condition: Any, rare: Callable[[], State], usual: State) -> State:
        return rare() if condition else usual

    def scan(self, label: str, step: Any, carry: State, count: int) -> tuple[State, Any]:
        outputs = []
        for index in tracked(range(count), count, label):
            carry, output, goes_on = step(carry, index)
            outputs.append(output)
            if not goes_on:
                break
        return carry, [np.array(parts) for parts in zip(*outputs, strict=True)]

    def map(self, label: str, stage: Any, count: int, /, *data: Any, **settings: Any) -> Any:
        size = min(-(-count // 16), 32)
        # A host array would be copied for every chunk.
        data = jax.device_put(data)
        settings |= {"stage": stage, "length": size, "total": count}

        run = partial(programs.call, _some, settings=settings, opt_level=self.opt_level)

        def chunk(index: int) -> Any:
            return run(np.int32(index * size), *data)

        return _collected(
            _concatenated, each(label, _fetching(chunk), -(-count // size)), count=count
        )

    def map_and_sum(self, label: str, stage: Any, count: int, *data: Any, **settings: Any) -> Any:
        stacked: list[Any] = [None] * count
        run = partial(programs.call, stage, settings=settings, opt_level=self.opt_level)

        def term(index: int) -> Any:
            stacked[index], own = _fetching(run)(np.int32(index), *data)
            return own

        def add(a: Any, b: Any) -> Any:
            return _collected(_summed, [a, b])

        total = reduce(add, _dealt(label, lambda indices: reduce(add, map(term, indices)), count))
        return _collected(_stacked, stacked), total

    def descend(self, label: str, descent: Descent, count: int, state: Any, terms: Any) -> Any:
        if len(state[0]) >= _SIDE_BY_SIDE_FROM and current().on_host and threads.cores() > 1:
            return _side_by_side(label, descent, count, state, terms)
        starts = range(0, count, _STEPS_AT_ONCE)
        for start in tracked(starts, len(starts), label):
            given = {"state": state, "terms": terms}
            steps = np.int32(min(count - start, starts.step))
            # A loop of known length needs no waits, and one of any length no second program.
            settings: dict[str, Any] = {"descent": descent}
            (settings if current().avoids_waits else given)["count"] = steps
            earlier = state
            state = _call(descent_steps, np.int32(start), settings=settings, **given)
            # The device has its next steps in hand while the bar and Ctrl-C keep pace with it.
            jax.block_until_ready(earlier)
        return state


def in_stages(opt_level: int | None = None) -> AbstractContextManager[None]:
    """The context in which a `staged` function runs stage by stage."""
    return programs.driving(HostDriver(opt_level))


def map_opt_level(n_rows: int) -> int:
    """The optimisation that a map of this many rows repays."""
    return 0 if n_rows <= _FEW_ROWS else FULL_OPT_LEVEL
