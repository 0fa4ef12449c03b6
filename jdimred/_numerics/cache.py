"""The folder in which a user's machine keeps what is costly to work out again."""

import os
import platform
import sys
from functools import cache
from pathlib import Path

import numpy as np

_USUAL = {"darwin": "~/Library/Caches", "win32": "~/AppData/Local"}.get(sys.platform, "~/.cache")


def cache_folder() -> Path | None:
    """``JDIMRED_CACHE`` moves it, or with "off" does without."""
    chosen = os.environ.get("JDIMRED_CACHE")
    usual = Path(os.environ.get("XDG_CACHE_HOME") or _USUAL, "jdimred")
    return None if chosen == "off" else Path(os.path.expanduser(chosen or usual))


@cache
def processor() -> list[object]:
    """What tells this processor from another, since clusters share their home folders."""
    listing = Path("/proc/cpuinfo")
    first = listing.read_text().partition("\n\n")[0] if listing.exists() else ""
    features = ("model name", "flags", "Features", "CPU part")
    lines = [line for line in first.splitlines() if line.startswith(features)]
    return [platform.machine(), os.cpu_count(), np.show_config("dicts")["SIMD Extensions"], lines]
