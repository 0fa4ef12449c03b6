"""A progress bar that appears only on a terminal, and only once the work has proved long."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")

_QUIET_SECONDS = 1.0
_WIDTH = 30
_shown: ContextVar[bool] = ContextVar("shown", default=False)


def tracked(items: Iterable[Item], total: int, label: str) -> Iterator[Item]:
    """Yield ``items``. Of nested loops only the outermost draws."""
    if total < 2 or _shown.get() or not (sys.stderr and sys.stderr.isatty()):
        yield from items
        return
    start, drawn = time.monotonic(), False
    _shown.set(True)
    try:
        for done, item in enumerate(items):
            if time.monotonic() - start >= _QUIET_SECONDS:
                bar = ("#" * (_WIDTH * done // total)).ljust(_WIDTH)
                print(f"\r{label} [{bar}] {done / total:4.0%}", end="", file=sys.stderr, flush=True)
                drawn = True
            yield item
    finally:
        _shown.set(False)
        if drawn:
            print("\r" + " " * (len(label) + _WIDTH + 8) + "\r", end="", file=sys.stderr)


def blocks(total: int, cells_each: int, label: str) -> Iterator[int]:
    """Sizes that add up to ``total``, each a moment's work and a modest amount of memory."""
    size = max(min((1 << 25) // cells_each, 1024), 1)
    size = 1 << (size.bit_length() - 1)
    sizes = [min(size, total - start) for start in range(0, total, size)]
    return tracked(sizes, len(sizes), label)
