"""What the kernel estimators share: the kernel's settings, and exact fits or landmarks."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jdimred._numerics import hardware
from jdimred._numerics.linear import cholesky
from jdimred._runtime import placement
from jdimred._runtime.memory import Need
from jdimred._runtime.single import Job
from jdimred._runtime.tables import host_maps
from jdimred.core import Status
from jdimred.core._solvers import kernels
from jdimred.estimators._support import inputs
from jdimred.estimators._support.base import Estimator

_KERNELS = ("rbf", "poly", "polynomial", "linear", "precomputed")
_BY_BASIS_ROW = ("basis", "kernel_means", "dual_coef")
_FEW_VALUES = 1 << 16


class OnKernel(Estimator):
    kernel: str | Callable[..., Any]
    gamma: Any
    degree: int
    coef0: float
    n_landmarks: int | None
    random_state: Any

    def _check_size(self, n_rows: int, n_features: int) -> None:
        if self.kernel == "precomputed" and n_rows != n_features:
            shape = (n_rows, n_features)
            raise ValueError(f"A precomputed kernel must be square, got shape {shape}.")

    def _landmarks(self, n_rows: int) -> int | None:
        """The landmarks to ask the core for. With one for every row, the fit is the exact one."""
        count = inputs.count("n_landmarks", self.n_landmarks)
        if count is None or count < n_rows or self.kernel == "precomputed":
            return count
        return None if n_rows <= kernels.MOST_EXACT_ROWS else n_rows

    def _is_pairwise(self, n_rows: int) -> bool:
        exact = n_rows <= kernels.MOST_EXACT_ROWS and self._landmarks(n_rows) is None
        return exact or self.kernel == "precomputed"

    def _factored(self, shape: tuple[int, int]) -> int:
        if self._is_pairwise(shape[0]):
            return cholesky.panel_spans(shape[0])[0].stop
        return self.n_landmarks or kernels.DEFAULT_LANDMARKS

    def _job(self, n_rows: int, n_features: int, n_classes: int, steps: int | None = 1) -> Job:
        job = super()._job(n_rows, n_features, n_classes, steps)
        shape = (job.shape[0], job.shape[0]) if self.kernel == "precomputed" else job.shape
        job = job.having(n_landmarks=self._landmarks(n_rows))
        width = job.width or job.largest_factorisation
        shiftable = self.kernel in ("rbf", "linear")
        return dataclasses.replace(job, shape=shape, shiftable=shiftable, width=width)

    def _rescue(self, job: Job, status: int) -> Job | None:
        # Rounding in float32 can make the kernel of far rows indefinite.
        rounded = status & Status.NOT_POSITIVE_DEFINITE and status & Status.UNRESOLVED
        untried = "dtype" not in job.settings and hardware.has_float64()
        return job.having(dtype=placement.FLOAT64) if rounded and untried else None

    def _need(self, job: Job) -> Need:
        size = job.width
        what = f"a {size:,} x {size:,} kernel matrix"
        return Need(
            size**2 * (1 if size == job.shape[0] else 4), what, "Pass a smaller n_landmarks."
        )

    def _on_host(self, function: Callable[..., Any], model: Any, table: Any) -> np.ndarray | None:
        """The scores on all axes. XLA is quicker where most time goes on each kernel value."""
        (n_rows, n_features), size = table.shape, len(model.basis)
        suits = n_features >= kernels.MANY_COLUMNS or n_rows * size <= _FEW_VALUES
        if not (suits and model.kernel.is_named) or model.kernel.has_far_rows(model.basis):
            return None
        # The rows that only pad the basis have no coefficients.
        size -= int(np.argmax(model.dual_coef.any(axis=1)[::-1]))
        used = {name: getattr(model, name)[:size] for name in _BY_BASIS_ROW}
        scores = partial(kernels.scores, dataclasses.replace(model, **used))
        return host_maps.map_rows(scores, table, model.dual_coef.shape[1], size)

    def _gamma(self, n_features: int) -> float | np.ndarray | None:
        if self.gamma is None or (isinstance(self.gamma, str) and self.gamma == "scale"):
            return None
        values = [inputs.real("gamma", value, 0) for value in np.ravel(self.gamma).tolist()]
        if np.shape(self.gamma) not in ((), (n_features,)) or not any(values):
            raise ValueError(
                f"gamma must be a positive number or {n_features} of them, got {self.gamma!r}."
            )
        return np.array(values) if np.ndim(self.gamma) else values[0]

    def _kernel_settings(self, n_features: int) -> dict[str, Any]:
        kernel = self.kernel
        if callable(kernel):
            _check_traceable(kernel, n_features)
        elif inputs.choice("kernel, if not callable,", kernel, _KERNELS) == "polynomial":
            kernel = "poly"
        return {
            "kernel": kernel,
            "gamma": self._gamma(n_features),
            "degree": inputs.count("degree", self.degree),
            "coef0": inputs.real("coef0", self.coef0, -np.inf),
            "key": None if self.random_state is None else inputs.key(self.random_state),
        }

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags


def _check_traceable(kernel: Callable[..., Any], n_features: int) -> None:
    table = jax.ShapeDtypeStruct((2, n_features), np.float32)
    try:
        jax.eval_shape(kernel, table, table)
    except (TypeError, ValueError) as error:
        raise TypeError(
            "A callable kernel must map tables (n, d) and (m, d) to a matrix (n, m) with "
            "jax.numpy. For any other, compute the matrix and use kernel='precomputed'."
        ) from error
