"""What the kernel estimators share: the kernel's settings, and exact fits or landmarks."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jdimred._numerics.linear import cholesky
from jdimred._runtime.memory import Need
from jdimred._runtime.single import Job
from jdimred.core._solvers import kernels
from jdimred.estimators._support import inputs
from jdimred.estimators._support.base import Estimator

_KERNELS = ("rbf", "poly", "polynomial", "linear", "precomputed")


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

    def _need(self, job: Job) -> Need:
        size = job.width
        what = f"a {size:,} x {size:,} kernel matrix"
        return Need(
            size**2 * (1 if size == job.shape[0] else 4), what, "Pass a smaller n_landmarks."
        )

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
