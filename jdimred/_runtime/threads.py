"""How the host's cores are shared among XLA, LAPACK and our own loops."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, TypeVar

import jax
from threadpoolctl import ThreadpoolController

Result = TypeVar("Result")

# Beyond this many, threads only queue for the interpreter or for memory.
_MOST_LANES = 16


def cores() -> int:
    """How many threads to work in."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(count or 1, _MOST_LANES)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Starting a thread costs as much as a small job. A forked process needs its own.

    Lanes may wait for each other, so none must ever queue: a thread is added when all are busy.
    """
    return ThreadPoolExecutor(1 << 16, "jdimred")


def in_lanes(work: Callable[[Iterator[int]], Result], count: int, lanes: int) -> list[Result]:
    """Deal ``range(count)`` out to threads in turn, and return what ``work`` makes of each hand.

    XLA leaves small operations to one core, so independent programs side by side are faster.
    The deal is fixed, so sums come out the same every time.
    """
    lanes = min(lanes, count)
    if lanes <= 1:
        return [work(iter(range(count)))]
    x64, device, stop = jax.enable_x64.value, jax.default_device.value, threading.Event()

    def lane(first: int) -> Result:
        # JAX's settings belong to a thread.
        with jax.enable_x64(x64), jax.default_device(device):
            return work(index for index in range(first, count, lanes) if not stop.is_set())

    others = []
    try:
        for first in range(1, lanes):
            others.append(_pool(os.getpid()).submit(lane, first))
        return [work(iter(range(0, count, lanes))), *(other.result() for other in others)]
    except BaseException:
        stop.set()
        wait(others)
        raise


@cache
def _blas() -> list[Any]:
    import scipy.linalg  # noqa: F401  JAX's LAPACK is SciPy's.

    return ThreadpoolController().select(user_api="blas").lib_controllers


def _set_blas_threads(counts: list[int]) -> None:
    for library, count in zip(_blas(), counts, strict=True):
        library.set_num_threads(count)
        # From threadpoolctl 3.8, other threads could otherwise neither set nor restore it.
        if hasattr(library, "clear_controlling_thread"):
            library.clear_controlling_thread()


class _SerialLapack:
    """Holds BLAS to one thread while any fit asks for that, and then restores it.

    After a threaded call BLAS's workers spin for a tenth of a second on the cores that XLA
    and our own lanes need, which costs far more than threads gain on a small factorisation.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._usual: list[int] = []

    def __call__(self, wanted: bool) -> AbstractContextManager[None]:
        return self if wanted else nullcontext()

    @property
    def is_held(self) -> bool:
        return self._users > 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._usual = [library.num_threads for library in _blas()]
                _set_blas_threads([1] * len(self._usual))
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                _set_blas_threads(self._usual)


serial_lapack = _SerialLapack()
