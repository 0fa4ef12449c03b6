"""The `GeneralizedDiscriminantAnalysis` estimator."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jdimred._runtime.memory import Need
from jdimred._runtime.single import Job
from jdimred._runtime.tables import host_maps
from jdimred.core import _bayes, gda
from jdimred.estimators._support import inputs
from jdimred.estimators._support.attributes import Fitted
from jdimred.estimators._support.families.classifier import Discriminant
from jdimred.estimators._support.families.kernels import OnKernel


class GeneralizedDiscriminantAnalysis(Discriminant, OnKernel):
    """Kernel discriminant analysis (Baudat and Anouar), as a projection and as a classifier.

    Parameters
    ----------
    n_components : int, optional
        How many axes `transform` returns; ``K - 1`` by default. Prediction uses all.
    kernel : {"rbf", "poly", "linear", "precomputed"} or callable
        A callable maps JAX arrays (n, d) and (m, d) to their (n, m) kernel. With "precomputed",
        ``X`` is the kernel between its rows and the training rows.
    gamma : float or (d,), optional
        For "rbf", one over the total variance by default, or over that within groups if
        wild rows or far groups raise it fiftyfold. For "poly", one over the mean squared norm.
        A vector gives each column its own width.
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

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        ridge = {"ridge": inputs.real("ridge", self.ridge, 0)}
        return super()._settings(shape, n_classes) | self._kernel_settings(shape[1]) | ridge

    def _need(self, job: Job) -> Need:
        n_classes, kernel = job.settings["n_classes"], super()._need(job)
        exact = job.width == job.shape[0]
        by_class = 8 * n_classes * (job.width + n_classes * exact)
        if by_class <= kernel.cells:
            return kernel
        what = f"{n_classes:,} classes in a space of {job.width:,} kernel values"
        return Need(kernel.cells + by_class, what, kernel.alternative)

    def _on_host(self, function: Callable[..., Any], model: Any, table: Any) -> np.ndarray | None:
        offsets = _bayes.linear_offsets(model) if function is gda.predict else None
        if function is not gda.transform and offsets is None:
            return None
        scores = super()._on_host(function, model, table)
        if scores is None or offsets is None:
            return scores
        slopes = model.held_out_centroids / model.held_out_std**2
        return host_maps.highest(scores, 0 * slopes[0], slopes, offsets)
