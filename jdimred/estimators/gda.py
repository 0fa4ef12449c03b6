"""The `GeneralizedDiscriminantAnalysis` estimator."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jdimred._numerics.linear import cholesky
from jdimred._runtime.single import Job
from jdimred.core import gda
from jdimred.estimators._support import inputs
from jdimred.estimators._support.attributes import Fitted
from jdimred.estimators._support.classifier import Discriminant

_KERNELS = ("rbf", "poly", "polynomial", "linear", "precomputed")


class GeneralizedDiscriminantAnalysis(Discriminant):
    """Kernel discriminant analysis (Baudat and Anouar), as a projection and as a classifier.

    Parameters
    ----------
    n_components : int, optional
        How many axes `transform` returns; ``K - 1`` by default. Prediction uses all.
    kernel : {"rbf", "poly", "linear", "precomputed"} or callable
        A callable maps JAX arrays (n, d) and (m, d) to their (n, m) kernel. With "precomputed",
        ``X`` is the kernel between its rows and the training rows.
    gamma : float or (d,), optional
        For "rbf", one over the total variance by default; for "poly", one over the mean squared
        norm. A vector gives each column its own width.
    degree, coef0 : int, float
        Of the polynomial kernel ``(gamma a'b + coef0)^degree``.
    ridge : float
        The penalty on the axes, in units of the total variance in feature space.
    n_landmarks : int, optional
        Look for the axes in the span of this many rows (Nystroem), streaming the others. By
        default the fit is exact up to 16,384 rows and takes 2048 landmarks above that.
    priors : (K,), optional
        In the order of the sorted classes; the class shares by default.
    random_state : int or RandomState, optional
        Draws the landmarks. None is a fixed draw.

    Attributes
    ----------
    classes_, priors_, counts_ : (K,)
    gamma_ : float or (d,)
    centroids_ : (K, k)
        The class means on the axes.
    fisher_ratios_, explained_variance_ratio_ : (k,)
        Between- over penalised within-class scatter on each axis, and its share of their sum.
    n_components_, rank_ : int
    model_ : `jdimred.core.gda.GDAModel`
    """

    _core = gda

    gamma_ = Fitted()

    def __init__(
        self,
        n_components: int | None = None,
        *,
        kernel: str | Callable[..., Any] = "rbf",
        gamma: Any = None,
        degree: int = 3,
        coef0: float = 1.0,
        ridge: float = 0.1,
        n_landmarks: int | None = None,
        priors: Any = None,
        random_state: Any = None,
    ):
        self.n_components = n_components
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.ridge = ridge
        self.n_landmarks = n_landmarks
        self.priors = priors
        self.random_state = random_state

    def _check_size(self, n_rows: int, n_features: int) -> None:
        if self.kernel == "precomputed" and n_rows != n_features:
            shape = (n_rows, n_features)
            raise ValueError(f"A precomputed kernel must be square, got shape {shape}.")

    def _landmarks(self, n_rows: int) -> int | None:
        """The landmarks to ask the core for. With one for every row, the fit is the exact one."""
        count = inputs.count("n_landmarks", self.n_landmarks)
        if count is None or count < n_rows or self.kernel == "precomputed":
            return count
        return None if n_rows <= gda.MOST_EXACT_ROWS else n_rows

    def _is_pairwise(self, n_rows: int) -> bool:
        exact = n_rows <= gda.MOST_EXACT_ROWS and self._landmarks(n_rows) is None
        return exact or self.kernel == "precomputed"

    def _factored(self, shape: tuple[int, int]) -> int:
        if self._is_pairwise(shape[0]):
            return cholesky.panel_spans(shape[0])[0].stop
        return self.n_landmarks or gda.DEFAULT_LANDMARKS

    def _job(self, n_rows: int, n_features: int, n_classes: int, steps: int | None = 1) -> Job:
        job = super()._job(n_rows, n_features, n_classes, steps)
        shape = (job.shape[0], job.shape[0]) if self.kernel == "precomputed" else job.shape
        job = job.having(n_landmarks=self._landmarks(n_rows))
        width = job.width or job.largest_factorisation
        shiftable = self.kernel in ("rbf", "linear")
        return dataclasses.replace(job, shape=shape, shiftable=shiftable, width=width)

    def _gamma(self, n_features: int) -> float | np.ndarray | None:
        if self.gamma is None or (isinstance(self.gamma, str) and self.gamma == "scale"):
            return None
        values = [inputs.real("gamma", value, 0) for value in np.ravel(self.gamma).tolist()]
        if np.shape(self.gamma) not in ((), (n_features,)) or not any(values):
            raise ValueError(
                f"gamma must be a positive number or {n_features} of them, got {self.gamma!r}."
            )
        return np.array(values) if np.ndim(self.gamma) else values[0]

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        kernel = self.kernel
        if callable(kernel):
            _check_traceable(kernel, shape[1])
        elif inputs.choice("kernel, if not callable,", kernel, _KERNELS) == "polynomial":
            kernel = "poly"
        return super()._settings(shape, n_classes) | {
            "kernel": kernel,
            "gamma": self._gamma(shape[1]),
            "degree": inputs.count("degree", self.degree),
            "coef0": inputs.real("coef0", self.coef0, -np.inf),
            "ridge": inputs.real("ridge", self.ridge, 0),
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
