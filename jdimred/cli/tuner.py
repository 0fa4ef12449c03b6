"""`jdimred tune`: time other tunings on this device, and keep those that are quicker."""

import json
import time
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn.base import clone

from jdimred._numerics.tuning import PROFILES, current, tuning, tuning_file
from jdimred._tables import placement
from jdimred.estimators.batched.estimator import Batched
from jdimred.estimators.discriminant import GDA, LDA
from jdimred.estimators.spectral import PCA
from jdimred.io.atomic import new_file

_REPEATS = 7
# A candidate must gain more than timings vary, and slow no work by more than that.
_NOISE = 1.08
# Two orders of summation that are equally good give errors this far apart.
_ROUNDING = 1.5
_ANSWERS = ("explained_variance_", "components_", "covariance_", "coef_", "centroids_")


class Work(NamedTuple):
    estimator: Any
    shape: tuple[int, ...]
    on_device: bool = True


class Trial(NamedTuple):
    """A field of `Tuning`, other values for it, and the fits whose time it decides."""

    field: str
    candidates: tuple[Any, ...]
    works: tuple[Work, ...]


def trials(platform: str) -> list[Trial]:
    tall, batch = (20_000, 1934), Work(Batched(LDA()), (1000, 200, 20), False)
    components = tuple(Work(PCA(10), (20_000, d), platform != "cpu") for d in (500, 1000, 1934))
    if platform == "cpu":
        tables = tuple(Work(LDA(), shape, False) for shape in ((200_000, 50), (20_000, 500)))
        return [
            Trial("block_bytes", (1 << 18, 1 << 22), tables),
            Trial(
                "tile_bytes", (2 << 20, 32 << 20), tuple(w._replace(on_device=True) for w in tables)
            ),
            Trial("chunk_bytes", (1 << 20, 16 << 20), (batch,)),
            Trial("krylov_blocks", (24, 96), components),
        ]
    found = [
        Trial("max_strips", (1,), (Work(LDA(), tall),)),
        Trial("window_bytes", (128 << 20,), (Work(LDA(), tall, False),)),
        Trial("chunk_bytes", (256 << 20,), (batch,)),
    ]
    if platform == "gpu":
        graphs = ("xla_gpu_enable_command_buffer", "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,WHILE")
        found += [
            Trial("half_product_rows", (4096, 512), (Work(LDA(), tall),)),
            Trial("speculative_cells", (0,), (Work(GDA(), (4000, 50)),)),
            Trial(
                "compiler_options", ((*PROFILES["gpu"].compiler_options, graphs),), components[2:]
            ),
        ]
    # The crossovers come last, since they depend on how quick the scatter is.
    crossovers = (("min_subspace_order", (256, 1024), 2), ("krylov_blocks", (48,), 3))
    return found + [Trial(field, others, components[:n][-2:]) for field, others, n in crossovers]


@lru_cache(maxsize=3)
def _data(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Three classes with a slowly falling spectrum, away from the origin."""
    rng, rank = np.random.default_rng(0), min(shape[-1], 100)
    y = rng.integers(3, size=shape[:-1])
    factors = rng.standard_normal((*y.shape, rank)) + rng.standard_normal((3, rank))[y] / 4
    axes = rng.standard_normal((rank, shape[-1])) / np.arange(1, rank + 1)[:, None] ** 0.5
    return (factors @ axes + rng.standard_normal(shape) + 3).astype(np.float32), y


def _fitter(work: Work, dtype: np.dtype) -> Callable[[], Any]:
    x, y = _data(work.shape)
    with placement.precision(dtype):
        table = jax.device_put(x.astype(dtype)) if work.on_device else x.astype(dtype)
    return lambda: clone(work.estimator).fit(table, y)


def _answers(fitted: Any) -> list[np.ndarray]:
    return [np.asarray(getattr(fitted, name), float) for name in _ANSWERS if hasattr(fitted, name)]


def _in_float64(work: Work) -> list[np.ndarray]:
    with jax.default_device(None if current().has_float64 else "cpu"):
        return _answers(_fitter(work, placement.FLOAT64)())


def _measure(work: Work, options: list[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
    """Under each tuning, the median seconds of a fit and the relative error of each answer."""
    fit, exact, errors = _fitter(work, placement.FLOAT32), _in_float64(work), []
    for changes in options:
        with tuning(**changes):
            pairs = zip(_answers(fit()), exact, strict=True)
            errors.append([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs])
    seconds = np.zeros((_REPEATS, len(options)))
    # In turn, so that a passing load falls on all alike.
    for repeat, index in np.ndindex(seconds.shape):
        with tuning(**options[index]):
            start = time.perf_counter()
            fit()
            seconds[repeat, index] = time.perf_counter() - start
    return np.median(seconds, axis=0), np.array(errors)


def _verdicts(trial: Trial, chosen: dict[str, Any]) -> Iterator[tuple[Any, float, str]]:
    """Each candidate, how many times quicker than ``chosen`` it is, and what speaks against it."""
    options = [chosen, *(chosen | {trial.field: value} for value in trial.candidates)]
    seconds, errors = zip(*(_measure(work, options) for work in trial.works), strict=True)
    gains, error = np.array([own[0] / own[1:] for own in seconds]).T, np.hstack(errors)
    allowed = _ROUNDING * np.maximum(error[0], np.finfo(np.float32).eps)
    for value, each, own in zip(trial.candidates, gains, error[1:], strict=True):
        gain = float(np.exp(np.log(each).mean()))
        objection = "" if each.max() > _NOISE and each.min() > 1 / _NOISE else "not quicker"
        yield value, gain, objection if np.all(own <= allowed) else "less accurate"


def tune(report: Callable[[str], None]) -> None:
    """Try each field in turn, from the defaults, and store the winners."""
    path, default = tuning_file(jax.local_devices()[0]), PROFILES[current().platform]
    if path is None:
        raise ValueError("JDIMRED_CACHE is off, so there is nowhere to keep a tuning.")
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    planned = trials(default.platform)
    chosen = {trial.field: getattr(default, trial.field) for trial in planned}
    for trial in planned:
        best = 1.0
        try:
            with tuning(**chosen):
                verdicts = list(_verdicts(trial, chosen))
        except jax.errors.JaxRuntimeError as error:
            report(f"{trial.field} cannot be tried here: {str(error).splitlines()[0]}")
            continue
        for value, gain, objection in verdicts:
            report(f"{trial.field}={value}: {gain:.2f}x, {objection or 'quicker'}")
            if not objection and gain > best:
                chosen[trial.field], best = value, gain
    changed = {name: value for name, value in chosen.items() if value != getattr(default, name)}
    with new_file(path) as file:
        file.write(json.dumps(changed).encode())
    report(f"Stored in {path}: {', '.join(changed) or 'no change from the defaults'}")
