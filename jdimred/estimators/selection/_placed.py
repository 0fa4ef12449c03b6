"""The rows of a linear search on the device, and the core's steps run over them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, TypeVar

import jax
import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from jdimred._numerics import hardware
from jdimred._numerics.tables.rows import ArrayRows, Rows
from jdimred._runtime import buckets, calls, memory, placement, single, threads
from jdimred._runtime.memory import Need
from jdimred._runtime.placement import FLOAT32, FLOAT64
from jdimred._runtime.single import Dataset
from jdimred._runtime.tables import blas_rows
from jdimred._runtime.tables.host_rows import HostRows, is_large
from jdimred.core import FATAL, moments
from jdimred.core.moments import Moments
from jdimred.core.selection import _linear
from jdimred.core.selection._linear import Linear
from jdimred.estimators._support import messages
from jdimred.estimators.selection._base import centred_target
from jdimred.estimators.selection._task import Task

Result = TypeVar("Result")

LARGE_CELLS = 1 << 23
_SMALL_CELLS = 1 << 16


class Placed:
    """Some columns of a task's table, with a numeric target as the last, in a working dtype."""

    def __init__(self, task: Task, columns: np.ndarray, dtype: np.dtype = FLOAT64) -> None:
        problem, x = task.problem, task.problem.x
        x = x if len(columns) == x.shape[1] else x[:, columns]
        self.task, self.dtype = task, dtype if hardware.has_float64() else FLOAT32
        is_small, width = x.size <= _SMALL_CELLS, x.shape[1] + (not problem.n_classes)
        if is_small or not problem.n_classes:
            # Constant columns change nothing, and save compiling for every width.
            width = buckets.round_up(max(width, 16)) if is_small else width
            x = buckets.padded(x, (len(x), width), dtype)
        if not problem.n_classes:
            x[:, -1] = centred_target(Dataset(x, problem.y, problem.weights))
        if single.must_narrow(placement.result_dtype(x)):
            x = single.narrowed(x, single.centre(Dataset(x, None, problem.weights), True))
        self.x = x

    @contextmanager
    def working(self) -> Iterator[None]:
        small = hardware.on_cpu() and 32 < self.x.shape[1] <= 512
        with placement.precision(self.dtype), threads.serial_lapack(small):
            yield

    def run(self, function: Callable[..., Result], *data: Any, **settings: Any) -> Result:
        """Compiled whole, or stage by stage if it reads a table that stays on the host."""
        if any(isinstance(part, HostRows) for part in data):
            return function(*data, **settings)
        effort = calls.effort_for(self.x.size)
        return calls.call(function, *data, settings=settings, effort=effort)

    def each(self, work: Callable[[int], Result], count: int) -> list[Result]:
        """``work`` of each fold, side by side if that pays."""
        pays = hardware.on_cpu() and 2 * _SMALL_CELLS < self.x.size <= LARGE_CELLS

        def lane(folds: Iterator[int]) -> list[tuple[int, Result]]:
            return [(fold, jax.block_until_ready(work(fold))) for fold in folds]

        done = dict(chain(*threads.in_lanes(lane, count, threads.cores() if pays else 1)))
        return [done[fold] for fold in range(count)]

    def _rows(self, x: np.ndarray, chosen: Any, room: int) -> Rows:
        in_windows = self.x.size > LARGE_CELLS and is_large(x)
        steps = 1 if room * x.shape[1] <= 2 * _SMALL_CELLS else 4
        # Leaving one out makes as many copies as there are rows, so those are not padded.
        size = buckets.round_up(max(room, 256), steps) if room > 1 else 1
        size = buckets.power_of_four(room) if in_windows else size
        labels = buckets.padded(self.task.problem.codes[chosen], (size,), np.dtype(np.int32))
        weights = buckets.padded(self.task.problem.weights[chosen], (size,), self.dtype)
        if in_windows:
            return blas_rows.rows_of(x, labels, weights)
        return jax.device_put(ArrayRows(buckets.padded(x, (size, x.shape[1])), weights, labels))  # type: ignore[arg-type]

    def copy_of(self, chosen: np.ndarray, room: int) -> Rows:
        """These rows alone, in a shape that any ``room`` rows share."""
        return self._rows(self.x[chosen], chosen, room)

    @cached_property
    def _whole(self) -> Rows:
        return self._rows(self.x, slice(None), len(self.x))

    def view_of(self, chosen: np.ndarray) -> Rows:
        """The whole table, in which the other rows have no weight."""
        whole, weights = self._whole, np.zeros(self._whole.n_rows, self.dtype)
        np.add.at(weights, chosen, self.task.problem.weights[chosen])
        if isinstance(whole, ArrayRows):
            return replace(whole, weights=jax.device_put(weights))
        return blas_rows.rows_of(self.x, np.asarray(whole.labels), weights)

    def require_room(self, count: int) -> None:
        """Refuse a table for which ``count`` inverses cannot be held."""
        width = self.x.shape[1]
        what = f"the inverse of a {width:,} x {width:,} matrix"
        way = "Search forward, or drop columns with a filter first."
        memory.require(Need((2 * count + 3) * width**2, what, way), self.dtype)

    def moments(self, rows: Rows, diagonal: bool = False) -> Moments:
        n_classes = self.task.problem.n_classes or 1
        return self.run(moments.accumulate, rows, n_classes=n_classes, diagonal=diagonal)

    def pose(self, summary: Moments, train: Rows | None = None) -> Linear | None:
        """The problem with these moments, or None if the model would solve it in its own way."""
        problem, linear = self.task.problem, self.task.linear or {}
        posed = self.run(_linear.pose, summary, train, n_classes=problem.n_classes, **linear)
        if (status := int(posed.status)) & FATAL:
            data = Dataset(problem.x, problem.y, problem.weights if problem.weighted else None)
            reason = messages.failure(status, data, self.task.names)
            raise ValueError(f"The training rows of a fold cannot be fitted. {reason}")
        # scikit-learn's LDA overlooks a column that has no spread within classes.
        separating = (np.asarray(posed.norm) == 0) & (np.asarray(posed.scale) > 0)
        overlooks = isinstance(self.task.estimator, LinearDiscriminantAnalysis)
        return None if overlooks and separating.any() else posed

    def scorer(self, posed: Linear, test: np.ndarray) -> Callable[[Any], np.ndarray]:
        """What turns the core's totals over these rows into the task's scores."""
        weights, scoring = self.task.problem.weights[test], self.task.scoring
        total = weights.sum()
        if not posed.is_numeric:
            return lambda totals: np.asarray(totals, FLOAT64) / total
        y = self.x[test, -1].astype(FLOAT64) - self.x[test[0], -1]
        scale = float(np.asarray(posed.scale)[-1])
        squares = weights @ ((y - weights @ y / total) * scale) ** 2
        if self.task.pool is not None:
            squares = self.task.pooled_squares * scale**2

        def scores(totals: Any) -> np.ndarray:
            errors = np.asarray(totals, FLOAT64)
            if scoring in (None, "r2"):
                return _linear.r_squared(errors, squares)
            root = np.sqrt(errors / total) / scale
            return -root if "root" in scoring else -(root**2)

        return scores
