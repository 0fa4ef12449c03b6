"""Compiled programs on disk, so that a later process neither traces nor compiles them.

JAX's own cache would have to be switched on for the whole process, and still traces.
"""

import hashlib
import io
import os
import pickle
import sys
import tempfile
import zlib
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import jax
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from jdimred._numerics.cache import cache_folder, processor

MAX_BYTES = 256 << 20
# The key holds their versions. Code from anywhere else could change unnoticed.
_VERSIONED = {"jdimred", "jax", "jaxlib", "numpy", "ml_dtypes", "builtins", "functools", "types"}
# Read on import, since this process goes on running that source whatever happens to the files.
_SOURCE = sorted(
    (status.st_mtime_ns, status.st_size)
    for status in map(os.stat, Path(__file__).parents[1].rglob("*.py"))
)


class _Describer(pickle.Pickler):
    """Writes equal values alike, and refuses code that the key does not cover."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType | FunctionType | type):
            home = value.__name__ if isinstance(value, ModuleType) else value.__module__
            if home.partition(".")[0] not in _VERSIONED:
                raise pickle.PicklingError(home)
        if isinstance(value, ModuleType):
            return str, (home,)
        if isinstance(value, FunctionType) and hasattr(value, "stage"):
            return tuple, ([value.stage.function],)
        if isinstance(value, FunctionType):
            held = [cell.cell_contents for cell in value.__closure__ or ()]
            line = value.__code__.co_firstlineno
            return tuple, ([value.__code__.co_filename, line, value.__defaults__, held],)
        if isinstance(value, jax.Device):
            return tuple, ([value.id, value.device_kind, value.client.platform_version],)
        return NotImplemented


@cache
def _surroundings() -> tuple[Any, ...]:
    versions = sys.version, np.__version__, *map(version, ("jax", "jaxlib", "optax"))
    return _SOURCE, versions, processor(), jax.local_devices()


def _private_folder() -> Path | None:
    """Programs run as they are found, so a folder that others may write to is not used."""
    if (parent := cache_folder()) is None:
        return None
    (folder := parent / "programs").mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    is_own = os.name == "nt" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)
    return folder if is_own else None


def path_of(recipe: Any) -> Path | None:
    """The file of the program that ``recipe`` describes, if such a program can be kept."""
    settings = [item for item in sorted(jax.config.values.items()) if "cache" not in item[0]]
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    describer = _Describer(text := io.BytesIO())
    describer.fast = True  # Otherwise the bytes depend on which equal parts are one object.
    with suppress(OSError, pickle.PicklingError, TypeError, ValueError, AttributeError):
        if folder := _private_folder():
            describer.dump((recipe, repr(settings), flags, _surroundings()))
            return folder / hashlib.sha256(text.getvalue()).hexdigest()
    return None


@cache
def _link_lapack() -> None:
    """JAX looks up LAPACK only when it lowers a call of it. A loaded program would crash."""
    factor = jax.jit(lambda matrix: jax.lax.linalg.cholesky(matrix, symmetrize_input=False))
    factor.trace(np.eye(1, dtype=np.float32)).lower(lowering_platforms=("cpu",))


def load(path: Path, device: Any) -> Any:
    """The program in this file, or None if there is none that is whole."""
    # Whatever is wrong with a file, it may cost a compilation and nothing else.
    with suppress(Exception):
        parts = pickle.loads(zlib.decompress(path.read_bytes()))
        if b"lapack_" in parts[0]:
            _link_lapack()
        compiled = deserialize_and_load(*parts, device.client, [device])
        with suppress(OSError):
            os.utime(path)
        return compiled
    return None


def _make_room(folder: Path) -> None:
    """Remove the files that were used longest ago, until the rest are within the limit."""
    files = [(entry.stat(), entry.path) for entry in os.scandir(folder)]
    total = 0
    for status, name in sorted(files, key=lambda file: -file[0].st_mtime):
        if (total := total + status.st_size) > MAX_BYTES:
            Path(name).unlink(missing_ok=True)


def save(path: Path, compiled: Any) -> None:
    """Keep a program if there is a way to. Other processes see all of the file or none."""
    with suppress(Exception), tempfile.TemporaryDirectory(dir=path.parent.parent) as scratch:
        (written := Path(scratch, path.name)).write_bytes(
            zlib.compress(pickle.dumps(serialize(compiled)), 1)
        )
        written.replace(path)
        _make_room(path.parent)
