"""The bounded store of compiled programs, in memory and on disk.

JAX's own disk cache would have to be switched on for the whole process, and it still traces.
"""

import copyreg
import hashlib
import io
import os
import pickle
import sys
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial
from importlib.metadata import version
from itertools import repeat
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Layout
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from jdimred._numerics.stages import TRACED, Driver, Stage, driver
from jdimred._numerics.tuning import cache_folder, current, default_device, processor
from jdimred._runtime.method import Settings

Fixed = tuple[tuple[str, Any], ...]

# JAX 0.12 compares this marker by identity, so a copy would give a loaded program's results a
# type of their own, which no branch or loop accepts.
copyreg.pickle(type(Layout.AUTO), lambda _: (getattr, (Layout, "AUTO")))

# Each CPU program holds hundreds of memory maps. Linux allows a process 65,530, and the
# compiler crashes beyond that.
_MAX_PROGRAMS = 160
# The compiler's own choices, which only loops of much elementwise work repay.
OWN_OPT_LEVEL = 3
_MAX_BYTES = 256 << 20
# The key holds their versions. Code from anywhere else could change unnoticed.
_VERSIONED = {"jdimred", "jax", "jaxlib", "numpy", "ml_dtypes", *sys.stdlib_module_names}
# Read on import, since this process goes on running that source whatever happens to the files.
_SOURCE = sorted(
    (status.st_mtime_ns, status.st_size)
    for status in map(os.stat, Path(__file__).parents[1].rglob("*.py"))
)
_TRACED = (float, np.ndarray, jax.Array)
_bytes_in: dict[Path, int] = {}
_had_threads = _lost_threads = False


def split(settings: Settings) -> tuple[Fixed, Settings]:
    """The settings that compile anew, and the floats and arrays, which are traced."""
    traced = {k: v for k, v in settings.items() if isinstance(v, _TRACED)}
    return tuple(item for item in settings.items() if item[0] not in traced), traced


def _invoke(
    function: Any, fixed: Fixed, stacked: bool, data: Any, keyed_data: Any, traced: Settings
) -> Any:
    def member(data: tuple[Any, ...], keyed_data: Settings) -> Any:
        return function(*data, **keyed_data, **traced, **dict(fixed))

    with driving(TRACED):
        return (jax.vmap(member) if stacked else member)(data, keyed_data)


@contextmanager
def driving(chosen: Driver) -> Iterator[None]:
    """The context in which this driver runs stages."""
    token = driver.set(chosen)
    try:
        yield
    finally:
        driver.reset(token)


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


def _path_of(recipe: Any) -> Path | None:
    """The file of the program that ``recipe`` describes, if such a program can be kept."""
    named = sorted(jax.config.values.items())
    settings = [item for item in named if "cache" not in item[0] and "device" not in item[0]]
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    describer = _Describer(text := io.BytesIO())
    describer.fast = True  # Otherwise the bytes depend on which equal parts are one object.
    with suppress(OSError, pickle.PicklingError, TypeError, ValueError, AttributeError):
        # A frozen application has no source to tell its versions apart by.
        if _SOURCE and (folder := _private_folder()):
            describer.dump((recipe, repr(settings), flags, _surroundings()))
            return folder / hashlib.sha256(text.getvalue()).hexdigest()
    return None


@cache
def _link_lapack() -> None:
    """JAX looks up LAPACK only when it lowers a call of it. A loaded program would crash."""
    factor = jax.jit(lambda matrix: jax.lax.linalg.cholesky(matrix, symmetrize_input=False))
    factor.trace(np.eye(1, dtype=np.float32)).lower(lowering_platforms=("cpu",))


def _load(path: Path, device: Any) -> Any:
    """The program in this file, or None if there is none that is whole."""
    # Whatever is wrong with a file, it may cost a compilation and nothing else.
    with suppress(Exception):
        code, inputs, outputs = pickle.loads(zlib.decompress(path.read_bytes()))
        if b"lapack_" in code:
            _link_lapack()
        compiled = deserialize_and_load(code, inputs, outputs, device.client, [device])
        with suppress(OSError):
            os.utime(path)
        return compiled
    return None


def _make_room(folder: Path, added: int) -> None:
    """Remove the files that were used longest ago, until the rest are within the limit."""
    # Listing thousands of files is slow, above all on a network.
    if (total := _bytes_in.get(folder, _MAX_BYTES) + added) > _MAX_BYTES:
        files, total = [(entry.stat(), entry.path) for entry in os.scandir(folder)], 0
        for status, name in sorted(files, key=lambda file: -file[0].st_mtime):
            if total + status.st_size > 0.9 * _MAX_BYTES:
                Path(name).unlink(missing_ok=True)
            else:
                total += status.st_size
    _bytes_in[folder] = total


def _save(path: Path, compiled: Any) -> None:
    """Keep a program if there is a way to. Other processes see all of the file or none."""
    with suppress(Exception), tempfile.TemporaryDirectory(dir=path.parent.parent) as scratch:
        written = Path(scratch, path.name)
        size = written.write_bytes(zlib.compress(pickle.dumps(serialize(compiled)), 1))
        written.replace(path)
        _make_room(path.parent, size)


@cache
def _hits_in_jax_cache() -> list[str]:
    """A list that grows with each. What JAX loads there it writes out again without its kernels."""
    hits: list[str] = []

    def listener(event: str, **details: Any) -> None:
        if event.endswith("/cache_hits"):
            hits.append(event)

    jax.monitoring.register_event_listener(listener)
    return hits


class _Program:
    """A jitted function for one layout of arrays. Its first call looks in the store."""

    def __init__(self, jitted: Any, recipe: Any) -> None:
        self.jitted, self._recipe, self._lock = jitted, recipe, threading.Lock()
        self._ready: Any = None

    def _prepared(self, arrays: Any) -> Any:
        leaves = jax.tree.leaves(arrays)
        held = [leaf.devices() for leaf in leaves if getattr(leaf, "committed", False)]
        devices = set().union(*held) or {default_device()}
        has_mesh = any(
            isinstance(getattr(leaf, "sharding", 0), jax.NamedSharding) for leaf in leaves
        )
        is_plain = _context()[0] and len(devices) == 1 and not has_mesh
        if not is_plain or not (path := _path_of(self._recipe)):
            return self.jitted
        if (compiled := _load(path, *devices)) is None:
            hits = _hits_in_jax_cache()
            before, compiled = len(hits), self.jitted.lower(*arrays).compile()
            if len(hits) == before:
                _save(path, compiled)
        return compiled

    def __call__(self, *arrays: Any) -> Any:
        if self._ready is None:
            with self._lock:
                self._ready = self._ready or self._prepared(arrays)
        return self._ready(*arrays)


@lru_cache(maxsize=_MAX_PROGRAMS)
def _program(function: Any, fixed: Fixed, stacked: bool, options: Any, layout: Any) -> Any:
    """The compiled function for one ``layout`` of arrays, which JAX frees once it is evicted."""
    tuned, opt_level, donates = options
    chosen = dict(tuned.compiler_options)
    if tuned.on_host and opt_level != OWN_OPT_LEVEL:
        chosen["xla_backend_optimization_level"] = opt_level
        chosen |= {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    invoke = partial(_invoke, function, fixed, stacked)
    jitted = jax.jit(invoke, compiler_options=chosen, donate_argnums=(1,) * donates)
    return _Program(jitted, (function, fixed, stacked, options, layout))


def _kind(leaf: Any, has_choice: bool) -> Any:
    """What a program is compiled for. A place matters only if there is a choice, or a mesh."""
    if not hasattr(leaf, "sharding"):
        return (leaf.shape, leaf.dtype, False, False) if hasattr(leaf, "shape") else type(leaf)
    place = (has_choice or type(leaf.sharding) is jax.NamedSharding) and leaf.committed
    return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False), place and leaf.sharding


def _context() -> tuple[Any, ...]:
    """The settings of JAX that a program depends on and that users switch in a running process."""
    is_plain = jax.sharding.get_abstract_mesh().empty and not jax.config.jax_disable_jit  # type: ignore[attr-defined]
    return is_plain, default_device(), jax.enable_x64.value, jax.threefry_partitionable.value


def _run(
    function: Any, fixed: Fixed, arrays: Any, opt_level: Any, stacked: bool, donates: bool = False
) -> Any:
    require_own_threads()
    leaves, structure = jax.tree.flatten(arrays)
    if any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, leaves))):
        return _invoke(function, fixed, stacked, *arrays)
    layout = _context(), structure, *map(_kind, leaves, repeat(jax.device_count() > 1))
    tuned = current()
    opt_level = tuned.usual_opt_level if opt_level is None else opt_level
    program = _program(function, fixed, stacked, (tuned, opt_level, donates), layout)
    # Inside the user's own `jit`, a program with compiler options cannot be traced, only run.
    with jax.core.eval_context():
        return program(*arrays)


def call(
    function: Callable[..., Any],
    *data: Any,
    settings: Settings | None = None,
    stacked: bool = False,
    opt_level: int | None = None,
    **keyed_data: Any,
) -> Any:
    """Call ``function`` as one program, mapped over the first axis of all data if ``stacked``."""
    fixed, traced = split(settings or {})
    return _run(function, fixed, (data, keyed_data, traced), opt_level, stacked)


def call_stage(stage: Stage, given: Settings, opt_level: int | None) -> Any:
    """`call`, for a function that has declared which of its arguments are static."""
    fixed = tuple((name, given.pop(name)) for name in list(given) if name in stage.static)
    donated = {stage.donated: given.pop(stage.donated)} if stage.donated else {}
    return _run(stage.function, fixed, ((), donated, given), opt_level, False, bool(donated))


def _before() -> None:
    """Notice a use of JAX that was not ours. Asking for the backend itself would start it."""
    from jax.extend.backend import get_backend

    global _had_threads
    _had_threads |= hasattr(get_backend, "cache_info") and get_backend.cache_info().currsize > 0


def _in_child() -> None:
    global _lost_threads
    _lost_threads = _had_threads


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_child=_in_child)


def require_own_threads() -> None:
    """A forked child has none of JAX's threads, so a compiled call there would wait forever."""
    global _had_threads
    _had_threads = True
    if _lost_threads:
        raise RuntimeError(
            "This process was forked from one that had already used JAX, and would hang. Start "
            'it with "spawn", as in multiprocessing.get_context("spawn"), or use joblib.'
        )
