"""Every choice that depends on the device: block sizes, crossovers, workers, compiler options."""

import hashlib
import json
import os
import sys
import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from platform import machine
from typing import Any

import jax
import numpy as np

_UNBOUNDED = 1 << 62
_USUAL = {"darwin": "~/Library/Caches", "win32": "~/AppData/Local"}.get(sys.platform, "~/.cache")


@dataclass(frozen=True)
class Tuning:
    """The profile of a device. These defaults are those of a CPU. None changes a result's meaning.

    Attributes
    ----------
    platform : {"cpu", "gpu", "tpu"}
    workers : int or None
        Threads to work in; by default one for each core that the process may use.
    limit_blas : bool
        Hold BLAS to one thread, process-wide, while those threads or many small factorisations run.
    """

    platform: str = "cpu"
    workers: int | None = None
    limit_blas: bool = True
    has_float64: bool = True
    compiler_options: tuple[tuple[str, Any], ...] = ()
    # On a CPU, level 1 compiles in under half the time of XLA's own 3, and products run as fast.
    usual_opt_level: int = 1
    max_unoptimised_cells: int = 1 << 12
    # The smallest buckets. Larger ones mean fewer programs, and more work on padding.
    min_rows: int = 32
    min_columns: int = 4
    min_members: int = 1
    # Whether elementwise work is written out before products read it.
    materializes: bool = True
    # Whether a scatter-add is quick and repeatable, and a loop quicker than a sort.
    is_sequential: bool = True

    # Whether the host has to wait for the device at each branch and each test of a loop.
    avoids_waits: bool = False
    # Fits of up to this many cells first run without their rare branches, and again if one is due.
    speculative_cells: int = 0
    # A tile is the rows of one step of a pass. A window carries one from the host.
    tile_bytes: int = 8 << 20
    max_tile_rows: int = 8192
    window_bytes: int = 32 << 20
    windows_in_flight: int = 2
    # A chunk is the members of a batch that one call fits.
    chunk_bytes: int = 4 << 20
    device_chunk_bytes: int = 4 << 20
    # A block is the rows of a NumPy table that one call of BLAS reads.
    use_blas: bool = True
    block_bytes: int = 1 << 20
    min_blas_cells: int = 1 << 17
    # From here on a kernel's time is in the product, not in what is done to each value.
    min_gram_columns: int = 256
    bytes_per_worker: int = 3 << 19
    products_per_worker: int = 1 << 23
    max_accumulator_cells: int = 1 << 27
    # Up to this order, BLAS's threads cost a factorisation more than they gain.
    max_serial_factorisation: int = 512

    # Symmetric products and Cholesky factorisations are cut into strips of columns.
    min_strip: int = 144
    max_strips: int = 8
    max_panels: int = 8
    # If not 0, a float32 scatter is formed from float16 parts, this many rows at a time.
    half_product_rows: int = 0
    # Sums by class are fused sums up to the first count, and scatter-adds above the second.
    fused_classes: int = 0
    indicator_classes: int = 64
    # Krylov passes beat forming a matrix from this many blocks of vectors on.
    krylov_blocks: int = 48
    min_subspace_order: int = 0
    # Up to this order, eigenpairs come from plain arithmetic and not from a library.
    max_jacobi_order: int = 0
    # Products over this few terms are written out, and so fuse with the work around them.
    max_unrolled_terms: int = 0

    neighbour_queries: int = 128
    gathered_cells: int = 1 << 20
    edges_at_once: int = 1 << 13
    forest_draws: int = 1 << 18
    histogram_cells: int = 120_000
    forest_visits: int = 16_384
    out_of_bag_rows: int = 1024

    @property
    def on_host(self) -> bool:
        """Whether the device shares NumPy's memory and cores."""
        return self.platform == "cpu"

    def tile_rows(self, width: int, itemsize: int) -> int:
        rows = min(max(self.tile_bytes // (width * itemsize), 256), self.max_tile_rows)
        return 1 << (rows.bit_length() - 1)

    def opt_level(self, cells: int) -> int:
        """How hard to optimise a program of this size."""
        return self.usual_opt_level * (cells > self.max_unoptimised_cells)


_TPU = Tuning(
    platform="tpu",
    has_float64=False,
    min_rows=128,
    min_columns=8,
    min_members=8,
    materializes=False,
    is_sequential=False,
    tile_bytes=256 << 20,
    max_tile_rows=1 << 18,
    windows_in_flight=4,
    chunk_bytes=32 << 20,
    device_chunk_bytes=512 << 20,
    use_blas=False,
    max_serial_factorisation=0,
    min_strip=960,
    max_strips=2,
    max_panels=1,
    fused_classes=8,
    indicator_classes=_UNBOUNDED,
    krylov_blocks=320,
    min_subspace_order=768,
    max_jacobi_order=3,
    neighbour_queries=2048,
    gathered_cells=_UNBOUNDED,
    edges_at_once=1 << 24,
    forest_draws=1 << 23,
    histogram_cells=1 << 24,
    forest_visits=1 << 20,
    out_of_bag_rows=1 << 16,
)
# Trying out kernels takes seconds for each product, and makes rounding vary by process.
_NO_AUTOTUNING = (("xla_gpu_enable_triton_gemm", False), ("xla_gpu_autotune_level", 0))
_GPU = replace(
    _TPU,
    platform="gpu",
    has_float64=True,
    # Merging the products of a scatter's strips would copy the table once more.
    compiler_options=(*_NO_AUTOTUNING, ("xla_gpu_dot_merger_threshold_mb", 0)),
    avoids_waits=True,
    speculative_cells=1 << 26,
    max_unrolled_terms=5,
    edges_at_once=_UNBOUNDED,
)
PROFILES = {profile.platform: profile for profile in (Tuning(), _GPU, _TPU)}

# Part of the key of every `jax.jit`, so that a change traces anew.
overrides = jax.make_user_context(())


def cache_folder() -> Path | None:
    """Where tunings and programs are kept. ``JDIMRED_CACHE`` moves it, or is "off"."""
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
    return [machine(), os.cpu_count(), np.show_config("dicts")["SIMD Extensions"], lines]


def tuning_file(device: Any) -> Path | None:
    """Where ``jdimred tune`` keeps its result for this kind of device and this version of JAX."""
    kind = [device.device_kind, jax.__version__]
    if device.platform == "cpu":
        kind += processor()
    name = f"tuning-{device.platform}-{hashlib.sha256(repr(kind).encode()).hexdigest()[:12]}.json"
    return (folder := cache_folder()) and folder / name


@cache
def stored(device: Any) -> dict[str, Any]:
    """The fields that ``jdimred tune`` has changed for this device."""
    path = tuning_file(device)
    try:
        changes = json.loads(path.read_bytes()) if path and os.path.exists(path) else {}
        if "compiler_options" in changes:
            changes["compiler_options"] = tuple(map(tuple, changes["compiler_options"]))
        if all(type(value) is type(vars(Tuning())[name]) for name, value in changes.items()):
            return changes
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        pass
    warnings.warn(f"{path} is damaged and is ignored. Run `jdimred tune` again.", stacklevel=2)
    return {}


def default_device() -> Any:
    """The device that work now goes to."""
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


@cache
def _profile(device: Any, changes: tuple[tuple[str, Any], ...]) -> Tuning:
    platform = dict(changes).get("platform", device.platform)
    tuned = stored(device) if platform == device.platform else {}
    return replace(PROFILES[platform], **tuned | dict(changes))


def current() -> Tuning:
    """The profile of the device that work now goes to, as tuned, and with any overrides."""
    return _profile(default_device(), overrides.value)


def tuning(**changes: Any) -> AbstractContextManager[Any]:
    """A context in which this thread's work is tuned differently.

    Parameters
    ----------
    platform : {"cpu", "gpu", "tpu"}
        Build that platform's programs, whatever device runs them.
    workers : int
        Threads to work in; by default one for each core that the process may use.
    limit_blas : bool
        With False, jdimred never changes how many threads BLAS has.
    **changes
        Any other field of ``jdimred._numerics.tuning.Tuning``. Those may change between versions.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> with jdimred.tuning(workers=1, limit_blas=False):
    ...     jdimred.PCA(2).fit_transform(X).shape
    (150, 2)
    """
    if changes.get("platform", "cpu") not in PROFILES:
        raise ValueError(f"platform must be one of {list(PROFILES)}, got {changes['platform']!r}.")
    defaults = vars(Tuning())
    for name, value in changes.items():
        if name not in defaults:
            raise TypeError(f"There is no tuning setting {name!r}.")
        if name == "workers" and value is not None and not (isinstance(value, int) and value > 0):
            raise ValueError(f"workers must be a positive integer, got {value!r}.")
    return overrides(tuple(sorted((dict(overrides.value) | changes).items())))
