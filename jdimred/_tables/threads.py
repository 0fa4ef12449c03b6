"""How the host's cores are shared among XLA, LAPACK and our own loops."""

import contextvars
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, TypeVar

import jax
import joblib
from threadpoolctl import ThreadpoolController

from jdimred._numerics.tuning import current, overrides

Result = TypeVar("Result")


_cpu_count = cache(joblib.cpu_count)


def cores() -> int:
    """How many threads to work in. The count respects affinity and a container's quota."""
    return current().workers or _cpu_count()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Starting a thread costs as much as a small job. A forked process needs its own.

    Lanes may wait for each other, so none must ever queue: a thread is added when all are busy.
    """
    return ThreadPoolExecutor(1 << 16, "jdimred")


def started(work: Callable[..., Result], *arguments: Any) -> Future[Result]:
    """``work(*arguments)`` in another thread, with this one's settings."""
    x64, device, changes = jax.enable_x64.value, jax.default_device.value, overrides.value

    def run() -> Result:
        with jax.enable_x64(x64), jax.default_device(device), overrides(changes):
            return work(*arguments)

    return _pool(os.getpid()).submit(contextvars.copy_context().run, run)


def in_workers(work: Callable[[Iterator[int]], Result], count: int, workers: int) -> list[Result]:
    """Deal ``range(count)`` out to threads in turn, and return what ``work`` makes of each hand.

    XLA leaves small operations to one core, so independent programs side by side are faster.
    The deal is fixed, so sums come out the same every time.
    """
    workers = min(workers, count)
    if workers <= 1:
        return [work(iter(range(count)))]
    stop, is_limited = threading.Event(), serial_lapack.is_held_here

    def worker(first: int) -> Result:
        if is_limited and any(library.num_threads != 1 for library in _blas()):
            # Under MKL or OpenMP a limit holds only in the thread that set it.
            _set_blas_threads([1] * len(_blas()))
        return work(index for index in range(first, count, workers) if not stop.is_set())

    others = []
    try:
        for first in range(1, workers):
            others.append(started(worker, first))
        return [work(iter(range(0, count, workers))), *(other.result() for other in others)]
    except BaseException:
        stop.set()
        wait(others)
        raise


def in_order(hands: list[list[Result]]) -> list[Result]:
    """The results of `in_workers` by index, if each thread has listed its own."""
    return [hands[at % len(hands)][at // len(hands)] for at in range(sum(map(len, hands)))]


def each(compute: Callable[[int], Result], count: int, workers: int) -> list[Result]:
    """``compute`` of each index below ``count``, in that many threads."""
    return in_order(in_workers(lambda indices: [*map(compute, indices)], count, workers))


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


class _Limit:
    """Holds BLAS to one thread while any fit asks for that, and then restores it.

    After a threaded call BLAS's workers spin for a tenth of a second on the cores that XLA
    and our own lanes need, which costs far more than threads gain on a small factorisation.
    Both steps can be repeated, so that Ctrl-C in the middle of one is made good.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holders: dict[int, int] = {}
        self._usual: list[int] | None = None

    def __call__(self, wanted: bool) -> AbstractContextManager[None]:
        return _Hold(self) if wanted and current().limit_blas else nullcontext()

    @property
    def is_held(self) -> bool:
        return bool(self._holders)

    @property
    def is_held_here(self) -> bool:
        return threading.get_ident() in tuple(self._holders.values())

    def acquire(self, holder: int) -> None:
        with self._lock:
            self._holders[holder] = threading.get_ident()
            if self._usual is None:
                self._usual = [library.num_threads for library in _blas()]
                _set_blas_threads([1] * len(self._usual))

    def release(self, holder: int) -> None:
        with self._lock:
            self._holders.pop(holder, None)
            if not self._holders and self._usual is not None:
                _set_blas_threads(self._usual)
                self._usual = None


class _Hold:
    def __init__(self, limit: _Limit) -> None:
        self._limit = limit
        # For a Ctrl-C that lands just as `__exit__` is entered.
        self._when_dropped = weakref.finalize(self, limit.release, id(self))

    def __enter__(self) -> None:
        try:
            self._limit.acquire(id(self))
        except BaseException:
            self._when_dropped()
            raise

    def __exit__(self, *error: object) -> None:
        try:
            self._limit.release(id(self))
        except BaseException:
            self._when_dropped()
            raise
        self._when_dropped.detach()


serial_lapack = _Limit()
