"""Refuse work that cannot fit in the device's memory, before any of it is done."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import psutil

from jdimred._numerics import hardware

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Need(NamedTuple):
    """The fewest numbers that a fit holds at once, what they are, and the way around them."""

    cells: int = 0
    what: str = ""
    alternative: str = ""


@cache
def _capacity(platform: str) -> float:
    if platform != "cpu" and (statistics := jax.local_devices()[0].memory_stats()):
        return statistics.get("bytes_limit", np.inf)
    granted = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return min(psutil.virtual_memory().total, np.inf if granted == "max" else int(granted))


def capacity() -> float:
    return _capacity(hardware.platform())


def fits(need: Need, dtype: np.dtype) -> bool:
    return need.cells * dtype.itemsize <= capacity()


def require(need: Need, dtype: np.dtype) -> None:
    if not fits(need, dtype):
        raise MemoryError(
            f"This needs at least {need.cells * dtype.itemsize / 1e9:,.1f} GB for {need.what} "
            f"in {dtype}, but the device has {capacity() / 1e9:,.1f} GB. {need.alternative}"
        )
