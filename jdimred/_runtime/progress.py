"""A progress bar that appears only on a terminal, and only once the work has proved long."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

_QUIET_SECONDS = 1.0


def tracked(items: Iterable[Item], total: int, label: str) -> Iterable[Item]:
    if total < 2 or not (sys.stderr and sys.stderr.isatty()):
        return items
    return tqdm(items, label, total, leave=False, delay=_QUIET_SECONDS)


def blocks(total: int, cells_each: int, label: str) -> Iterable[int]:
    """Sizes that add up to ``total``, each a moment's work and a modest amount of memory."""
    size = max(min((1 << 25) // cells_each, 1024), 1)
    size = 1 << (size.bit_length() - 1)
    sizes = [min(size, total - start) for start in range(0, total, size)]
    return tracked(sizes, len(sizes), label)
