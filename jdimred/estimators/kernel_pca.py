"""The `KernelPCA` estimator."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin

from jdimred._runtime import placement
from jdimred._runtime.single import Job
from jdimred.core import kernel_pca
from jdimred.core._solvers import kernels
from jdimred.estimators._support import inputs
from jdimred.estimators._support.attributes import Fitted
from jdimred.estimators._support.families.kernels import OnKernel


class _ByBasisRow(Fitted):
    """Without the rows that only pad the basis."""

    def read(self, model: Any, dtype: np.dtype, width: int, stacked: bool = False) -> Any:
        values = super().read(model, dtype, width, stacked)
        with placement.precision(dtype):
            return placement.resized(values, -2, int(np.max(model.n_basis)))


class KernelPCA(ClassNamePrefixFeaturesOutMixin, OnKernel):
    """Principal component analysis in the feature space of a kernel.

    Parameters
    ----------
    n_components : int, optional
        By default all that are not zero, which takes a full eigendecomposition.
    kernel : {"linear", "rbf", "poly", "precomputed"} or callable
        A callable maps JAX arrays (n, d) and (m, d) to their (n, m) kernel. With "precomputed",
        ``X`` is the kernel between its rows and the training rows.
    gamma : float, (d,) or "scale", optional
        Of "rbf" and "poly"; ``1 / d`` by default, as in scikit-learn. "scale" is the default of
        `GeneralizedDiscriminantAnalysis`, which suits any units.
    degree, coef0 : int, float
        Of the polynomial kernel ``(gamma a'b + coef0)^degree``.
    n_landmarks : int, optional
        Look for the axes in the span of this many rows (Nystroem), streaming the others. By
        default the fit is exact up to 16,384 rows and takes 2048 landmarks above that.
    random_state : int or RandomState, optional
        Draws the landmarks. None is a fixed draw.
    eigen_solver, n_jobs
        Accepted as in scikit-learn. The solver is chosen by shape.

    Attributes
    ----------
    eigenvalues_ : (k,)
        Of the centred kernel matrix: the sums of the squared training scores.
    eigenvectors_ : (m, k)
        The scores of the training rows, or of the landmarks, over the roots of those.
    gamma_ : float or (d,)
    n_components_, rank_ : int
    model_ : `jdimred.core.kernel_pca.KernelPCAModel`
    """

    _core = kernel_pca

    eigenvalues_ = Fitted(axis=-1)
    eigenvectors_ = _ByBasisRow(axis=-1)
    gamma_ = Fitted()
    rank_ = Fitted()

    def __init__(
        self,
        n_components: int | None = None,
        *,
        kernel: str | Callable[..., Any] = "linear",
        gamma: Any = None,
        degree: int = 3,
        coef0: float = 1.0,
        n_landmarks: int | None = None,
        random_state: Any = None,
        eigen_solver: str = "auto",
        n_jobs: int | None = None,
    ):
        self.n_components = n_components
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.n_landmarks = n_landmarks
        self.random_state = random_state
        self.eigen_solver = eigen_solver
        self.n_jobs = n_jobs

    @property
    def n_components_(self) -> int:
        return self._n_features_out

    def _check_size(self, n_rows: int, n_features: int) -> None:
        super()._check_size(n_rows, n_features)
        count = inputs.count("n_components", self.n_components) or 1
        exact = self._is_pairwise(n_rows)
        most = n_rows if exact else self._landmarks(n_rows) or kernels.DEFAULT_LANDMARKS
        if count > most:
            limit = f"n_samples={most}" if exact else f"n_landmarks={most}"
            raise ValueError(f"n_components={count} is more than {limit}.")

    def _gamma(self, n_features: int) -> float | np.ndarray | None:
        if self.kernel == "linear":
            return 1.0
        return 1 / n_features if self.gamma is None else super()._gamma(n_features)

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        count = inputs.count("n_components", self.n_components)
        return self._kernel_settings(shape[1]) | {"n_components": count}

    def _job(self, n_rows: int, n_features: int, n_classes: int, steps: int | None = 1) -> Job:
        job = super()._job(n_rows, n_features, n_classes, steps)
        count = job.settings["n_components"]
        # Few components are found in a subspace a few times their number.
        largest = (
            min(job.width, 8 * (count + 8)) if count and job.width == job.shape[0] else job.width
        )
        return dataclasses.replace(job, largest_factorisation=largest)

    def _widths(self, model: Any, n_rows: Any, n_features: int) -> Any:
        return self.n_components or np.maximum(np.asarray(model.rank), 1)

    def _trimmed(self, model: Any, width: int) -> Any:
        with placement.precision(model.eigenvalues.dtype):
            cut = {
                name: placement.resized(getattr(model, name), -1, width).copy()
                for name in ("dual_coef", "eigenvalues", "eigenvectors")
            }
        return dataclasses.replace(model, **cut)
