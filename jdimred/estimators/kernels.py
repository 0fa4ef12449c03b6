"""`KernelPCA`, and what it shares with GDA."""

from collections.abc import Callable
from dataclasses import KW_ONLY, replace
from typing import Any

import jax
import numpy as np

from jdimred._numerics import linalg
from jdimred._numerics.krylov import most_in_krylov_block
from jdimred._numerics.models import Status
from jdimred._numerics.table import require_square
from jdimred._runtime.method import Job, Method, Need, Padding, Plan, Settings, in_float64
from jdimred._tables import placement
from jdimred.core import kernel_pca
from jdimred.core._solvers import kernels
from jdimred.estimators import _inputs as inputs
from jdimred.estimators._base import Fitted, Projection, Schema, estimator

_KERNELS = ("rbf", "poly", "polynomial", "linear", "precomputed")


def retry_kernel(job: Job, status: int) -> Settings | None:
    # Rounding in float32 can make the kernel of far rows indefinite.
    return in_float64(job, status & ~Status.NOT_POSITIVE_DEFINITE)


def kernel_need(job: Job) -> Need:
    size, exact, n_classes = job.width, job.width == job.shape[0], job.settings.get("n_classes", 0)
    cells, by_class = size**2 * (1 if exact else 4), 8 * n_classes * (size + n_classes * exact)
    what = f"a {size:,} x {size:,} kernel matrix"
    if by_class > cells:
        cells += by_class
        what = f"{n_classes:,} classes in a space of {size:,} kernel values"
    return Need(cells, what, "Pass a smaller n_landmarks.")


def _takes_zero_columns(kernel: Any, gamma: Any) -> bool:
    """Whether columns of zeros leave this kernel as it is, and need no width of their own."""
    return kernel in ("rbf", "poly", "linear") and not getattr(gamma, "ndim", 0)


def pads_columns(job: Job, n_columns: int) -> bool:
    same = n_columns == job.shape[1]
    return same or _takes_zero_columns(job.settings["kernel"], job.settings["gamma"])


def if_ignores_zeros(model: Any) -> Any:
    return model if _takes_zero_columns(model.kernel.form, model.gamma) else None


KERNEL_DIMS = {"origin": "d", "basis": ".d", "dual_coef": ".k"}


class OnKernel(Projection):
    """A kernel's settings, and the choice between an exact fit and landmarks."""

    kernel: str | Callable[..., Any]
    gamma: Any
    degree: int
    coef0: float
    n_landmarks: int | None
    random_state: Any

    def _check_size(self, n_rows: int, n_features: int) -> None:
        if self.kernel == "precomputed":
            require_square("A precomputed kernel", n_rows, n_features)

    def _landmarks(self, n_rows: int) -> int | None:
        """The landmarks to ask the core for. With one for every row, the fit is the exact one."""
        count = inputs.count("n_landmarks", self.n_landmarks)
        if count is None or count < n_rows or self.kernel == "precomputed":
            return count
        return None if n_rows <= kernels.MAX_EXACT_ROWS else n_rows

    def _is_exact(self, n_rows: int) -> bool:
        exact = n_rows <= kernels.MAX_EXACT_ROWS and self._landmarks(n_rows) is None
        return exact or self.kernel == "precomputed"

    def _job(self, n_rows: int, schema: Schema, steps: int | None, pairwise: bool = False) -> Job:
        exact, given = self._is_exact(n_rows), self.kernel == "precomputed"
        job = super()._job(n_rows, schema, steps, exact).having(n_landmarks=self._landmarks(n_rows))
        job = job.having(key=None) if exact else job
        width = job.width or self.n_landmarks or kernels.DEFAULT_LANDMARKS
        return replace(
            job,
            shape=(width, width) if given else job.shape,
            shiftable=self.kernel in ("rbf", "linear"),
            largest_factorisation=linalg.panel_spans(width)[0].stop if exact else width,
            width=width,
            reads_table=not given,
        )

    def _gamma(self, n_features: int) -> float | np.ndarray | None:
        if self.gamma is None or (isinstance(self.gamma, str) and self.gamma == "scale"):
            return None
        values = [inputs.real("gamma", value, 0) for value in np.ravel(self.gamma).tolist()]
        if np.shape(self.gamma) not in ((), (n_features,)) or not any(values):
            wanted = f"a positive number or {n_features} of them"
            raise ValueError(f"gamma must be {wanted}, got {self.gamma!r}.")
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


class _ByBasisRow(Fitted):
    """Without the rows that only pad the basis."""

    def read(self, model: Any, dtype: np.dtype, width: int, stacked: bool = False) -> Any:
        values = super().read(model, dtype, width, stacked)
        with placement.precision(dtype):
            return placement.resized(values, -2, int(np.max(model.n_basis)))


def _spare_axes(job: Job, n_columns: int, n_classes: int) -> Plan | None:
    if not pads_columns(job, n_columns):
        return None
    if (count := job.settings["n_components"]) is None:
        return Plan({}, {})
    spare = {"n_components": most_in_krylov_block(count), "max_rank": np.asarray(count, np.int32)}
    return Plan(spare, {"k": count})


_KERNEL_PCA = Method(
    "KernelPCA",
    kernel_pca,
    retry=retry_kernel,
    memory_needed=kernel_need,
    padding=Padding(
        _spare_axes, KERNEL_DIMS | {"eigenvalues": "k", "eigenvectors": ".k"}, if_ignores_zeros
    ),
    axis_prefix="KPC",
)


@estimator(_KERNEL_PCA)
class KernelPCA(OnKernel):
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

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> jdimred.KernelPCA(2, kernel="rbf").fit(X).eigenvalues_.round(1)
    array([48.1, 19.1])
    """

    n_components: int | None = None
    _: KW_ONLY
    kernel: str | Callable[..., Any] = "linear"
    gamma: Any = None
    degree: int = 3
    coef0: float = 1.0
    n_landmarks: int | None = None
    random_state: Any = None
    eigen_solver: str = "auto"
    n_jobs: int | None = None

    eigenvalues_ = Fitted(axis=-1)
    eigenvectors_ = _ByBasisRow(axis=-1)
    gamma_ = Fitted()
    rank_ = Fitted()

    def _check_size(self, n_rows: int, n_features: int) -> None:
        super()._check_size(n_rows, n_features)
        count = inputs.count("n_components", self.n_components) or 1
        exact = self._is_exact(n_rows)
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

    def _job(self, n_rows: int, schema: Schema, steps: int | None, pairwise: bool = False) -> Job:
        job = super()._job(n_rows, schema, steps)
        count = job.settings["n_components"] if job.width == job.shape[0] else None
        # Few components are found in a subspace a few times their number.
        return replace(job, largest_factorisation=min(job.width, 8 * ((count or job.width) + 8)))

    def _widths(self, model: Any, n_rows: Any, n_features: int) -> Any:
        return self.n_components or np.maximum(np.asarray(model.rank), 1)

    def _trimmed(self, model: Any, width: int) -> Any:
        return self._cut(model, width, "dual_coef")
