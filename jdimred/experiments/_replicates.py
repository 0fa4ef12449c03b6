"""Refits of one table under many weightings."""

from typing import Any

import jax
import numpy as np

from jdimred._runtime import batches, buckets, calls, placement, single
from jdimred._runtime.single import Dataset, Job
from jdimred.core import FATAL, folds
from jdimred.estimators._support.base import Estimator
from jdimred.estimators._support.problem import Problem
from jdimred.experiments import _programs
from jdimred.experiments._alignment import Values, quantities

# Beyond this a row's outer product costs more to store than to compute again.
_MOST_COLUMNS_FOR_ONE_PRODUCT = 128


def _of_weights(module: Any, fixed: calls.Fixed, real: Any, data: Any, weights: Any) -> Any:
    models = jax.vmap(lambda own: module.fit(*data, weights=own, **dict(fixed), **real))(weights)
    return jax.vmap(lambda model: quantities(module, model))(models), models.status


def _of_moments(module: Any, fixed: calls.Fixed, real: Any, summaries: Any) -> Any:
    models = jax.vmap(lambda one: _programs.from_moments(module, one, dict(fixed) | real))(
        summaries
    )
    return jax.vmap(lambda model: quantities(module, model))(models), models.status


def _one_by_one(module: Any, job: Job, problem: Problem, weights: np.ndarray) -> Any:
    models = [single.fit(job, Dataset(problem.x, problem.codes, own)) for own in weights]
    return batches.stack([(quantities(module, model), model.status) for model in models])


def _compiled(module: Any, job: Job, problem: Problem, weights: np.ndarray, shortcut: bool) -> Any:
    """Quantities, statuses, and which of them the shortcut through moments left inaccurate."""
    dtype, (n_rows, n_features), count = job.dtype(problem.x), job.shape, len(weights)
    labels = buckets.padded(problem.codes, (n_rows,), np.dtype(np.int32))
    x, settings = jax.device_put(buckets.padded(problem.x, job.shape)), calls.split(job.settings)
    stack = buckets.padded(weights, (buckets.round_up(count), n_rows), dtype)
    if not shortcut:
        program, data = calls.jit(_of_weights, static_argnums=(0, 1)), job.arguments(x, labels)
        found = batches.in_chunks(
            lambda at: program(module, *settings, data, stack[at]),
            count,
            job.cells * dtype.itemsize,
            False,
        )
        return *found, np.zeros(count, bool)
    shared = {"n_classes": problem.n_classes or 1, "dtype": dtype}
    summaries, inaccurate = placement.to_host(
        calls.call(folds.reweighted, x, labels, stack, settings=shared)
    )
    program = calls.jit(_of_moments, static_argnums=(0, 1))
    found = batches.in_chunks(
        lambda at: program(module, *settings, batches.take(summaries, at)),
        count,
        8 * n_features**2 * dtype.itemsize,
        False,
    )
    return *found, inaccurate[:count]


def refits(
    estimator: Estimator, job: Job, problem: Problem, weights: np.ndarray, first: bool = True
) -> tuple[Values, np.ndarray]:
    """The quantities and the status of a fit with each row of ``weights``."""
    dtype, module = job.dtype(problem.x), estimator._core
    if single.must_narrow(dtype):
        return _one_by_one(module, job, problem, weights)
    narrow = job.shape[1] <= min(len(problem), _MOST_COLUMNS_FOR_ONE_PRODUCT)
    shortcut = first and narrow and _programs.reads_moments(module, job.settings)
    with placement.precision(dtype):
        values, statuses, inaccurate = _compiled(module, job, problem, weights, shortcut)
    retries: list[tuple[Job | None, np.ndarray]] = [(job, inaccurate)]
    for status in np.unique(statuses[(statuses != 0) & (statuses & FATAL == 0)]).tolist():
        retries.append(
            (estimator._stricter(job, status, dtype), (statuses == status) & ~inaccurate)
        )
    for stricter, again in retries:
        if stricter is not None and again.any():
            better, statuses[again] = refits(estimator, stricter, problem, weights[again], False)
            for name in values:
                values[name][again] = better[name]
    return values, statuses
