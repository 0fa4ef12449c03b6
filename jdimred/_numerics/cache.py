"""The folder in which a user's machine keeps what is costly to work out again."""

import os
import sys
from pathlib import Path

_USUAL = {"darwin": "~/Library/Caches", "win32": "~/AppData/Local"}.get(sys.platform, "~/.cache")


def cache_folder() -> Path | None:
    """``JDIMRED_CACHE`` moves it, or with "off" does without."""
    chosen = os.environ.get("JDIMRED_CACHE")
    usual = Path(os.environ.get("XDG_CACHE_HOME") or _USUAL, "jdimred")
    return None if chosen == "off" else Path(os.path.expanduser(chosen or usual))
