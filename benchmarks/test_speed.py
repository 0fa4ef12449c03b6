"""Time every contender of every case. A test fails on a wrong answer of ours, never on time."""

import pickle
import subprocess
import sys
import time
from functools import lru_cache
from pathlib import Path

import jax
import numpy as np
import pytest

from benchmarks import by_hand
from benchmarks.cases import OURS
from benchmarks.catalogue import CASES
from benchmarks.report import Timing

ON_GPU = jax.default_backend() == "gpu"
_SECONDS_EACH = 3


def pytest_generate_tests(metafunc):
    gpu = by_hand.gpu_libraries() if ON_GPU else []
    metafunc.parametrize(
        ("case", "dtype", "place", "contender"),
        [
            pytest.param(case, dtype, place, one, id=f"{case.name}-{dtype}-{place}-{one.name}")
            for case in CASES
            for dtype in ("float32", "float64")
            for place in (("host", "device") if gpu else ("host",))
            for one in case.contenders(gpu)
            if one.group in (OURS, "GPU") or not gpu
        ],
    )


@lru_cache(maxsize=1)
def _made(make):
    return make()


@lru_cache(maxsize=1)
def _judge(case):
    case = next(one for one in CASES if one.name == case)
    return case.judge(*_made(case.make))


@lru_cache(maxsize=1)
def _tables(make, dtype):
    x, y, x_test, _ = _made(make)
    return x.astype(dtype, copy=False), y, x_test.astype(dtype, copy=False)


def _resident_megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def with_extra_memory(run):
    """The result, and the rise of the process's peak resident memory, where Linux can tell."""
    if sys.platform != "linux":
        return run(), float("nan")
    import ctypes

    # Memory that earlier runs freed but kept would hide what this one needs.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident_megabytes("VmRSS")
    return run(), _resident_megabytes("VmHWM") - before


def _cold(case, contender, x, y, folder):
    path = folder / "table.pickle"
    path.write_bytes(pickle.dumps((x, y)))
    command = [sys.executable, "-m", "benchmarks.cold", case.name, contender.name, path]
    options = {"check": True, "capture_output": True, "cwd": Path(__file__).parents[1]}
    # Ours has just run, and so has its programs in the store.
    done = subprocess.run(command, **options)
    path.unlink()
    return tuple(map(float, done.stdout.split()[-2:]))


@pytest.mark.filterwarnings("ignore")
def test_fit(benchmark, request, tmp_path, timings, case, dtype, place, contender):
    x, y, x_test = _tables(case.make, dtype)
    given = x
    if place == "device":
        with jax.enable_x64():
            given = contender.library.put(x) if contender.library else jax.device_put(x)

    def run():
        return contender.run(given, y)

    if contender.group in (OURS, "GPU"):
        run()
    start = time.perf_counter()
    try:
        result, memory = with_extra_memory(run)
    except ImportError as error:
        pytest.skip(f"{contender.name} does not load beside these versions: {error}")
    once = time.perf_counter() - start
    quality = _judge(case.name)(contender.answer(result, x, x_test))
    del result
    # Idle BLAS threads of the last contender spin for a moment before they sleep.
    time.sleep(0.3)
    budget = 0.5 if ON_GPU else _SECONDS_EACH
    benchmark.pedantic(run, rounds=int(np.clip(budget / once, 1 if once > 10 else 3, 25)))
    warm, cold = benchmark.stats.stats.median, None
    same_work = [one for one in timings if one[:3] == (case, dtype, place)]
    outrun = any(
        one.contender.group == contender.group
        and one.warm < warm
        and case.is_accurate(one.quality, same_work[0].quality)
        for one in same_work
    )
    if request.config.getoption("--cold") and place == "host" and not outrun:
        cold = _cold(case, contender, x, y, tmp_path)
    benchmark.extra_info.update(quality=quality, extra_megabytes=memory, cold_seconds=cold)
    timings.append(Timing(case, dtype, place, contender, warm, cold, quality, memory))
    # Ours is timed first. It must meet the limit, or be as good as each peer that follows.
    ours = same_work[0] if same_work else timings[-1]
    if ours.contender.name == OURS:
        assert case.is_accurate(ours.quality, quality)
