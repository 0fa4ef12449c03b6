"""What the device in use can do, and the block sizes that suit it."""

import jax


def platform() -> str:
    """Name the platform on which new arrays are placed: "cpu", "gpu" or "tpu"."""
    device = jax.default_device.value
    if device is None:
        return jax.default_backend()
    return device if isinstance(device, str) else device.platform


def on_cpu() -> bool:
    return platform() == "cpu"


def has_float64() -> bool:
    return platform() != "tpu"


def tile_rows(width: int, itemsize: int) -> int:
    """Rows to work on at a time: a cache's worth on a CPU, enough to fill an accelerator."""
    budget, most = (8 << 20, 8192) if on_cpu() else (128 << 20, 1 << 18)
    rows = min(max(budget // (width * itemsize), 256), most)
    return 1 << (rows.bit_length() - 1)


def spare_memory() -> int:
    """Bytes of the device that may hold a copy of a host table between passes."""
    if on_cpu():
        return 256 << 20
    statistics = jax.local_devices(backend=platform())[0].memory_stats() or {}
    return (statistics.get("bytes_limit", 0) - statistics.get("bytes_in_use", 0)) // 2
