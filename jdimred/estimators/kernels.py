"""`KernelPCA`, and what it shares with GDA."""

from collections.abc import Callable
from dataclasses import KW_ONLY, replace
from functools import lru_cache, partial
from typing import Any, Self

import jax
import numpy as np
from scipy.spatial.distance import cdist
from sklearn.exceptions import NotFittedError

from jdimred._numerics import linalg
from jdimred._numerics.krylov import most_in_krylov_block
from jdimred._numerics.models import Status
from jdimred._numerics.table import require_square
from jdimred._runtime import executor, programs
from jdimred._runtime.method import (
    Job,
    Method,
    Need,
    Padding,
    Plan,
    Settings,
    in_float64,
    require_memory,
)
from jdimred._tables import placement
from jdimred.core import kernel_pca
from jdimred.core._solvers import kernels
from jdimred.estimators import _inputs as inputs
from jdimred.estimators._base import Fitted, Projection, Schema, estimator

_KERNELS: tuple[str, ...] = ("rbf", "poly", "polynomial", "linear", "precomputed")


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
    _kernels = _KERNELS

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

    def _of_tables(self, kernel: Callable[..., Any], n_features: int) -> Callable[..., Any]:
        _check_traceable(kernel, n_features)
        return kernel

    def _kernel_settings(self, n_features: int) -> dict[str, Any]:
        kernel = self.kernel
        if callable(kernel):
            kernel = self._of_tables(kernel, n_features)
        elif inputs.choice("kernel, if not callable,", kernel, self._kernels) == "polynomial":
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


@lru_cache(maxsize=16)
def _bound(kernel: Callable[..., Any], keywords: tuple[Any, ...]) -> Callable[..., Any]:
    """The same function each time, since a new one would compile anew."""
    return partial(kernel, **dict(keywords)) if keywords else kernel


@lru_cache(maxsize=16)
def _pair_by_pair(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The kernel of tables that calls a function of two NumPy rows.

    Numbers travel as their bytes, because JAX would narrow float64 on the thread that calls back.
    """

    def of_tables(a: jax.Array, b: jax.Array) -> jax.Array:
        def on_host(*tables: Any) -> np.ndarray:
            rows = (np.ascontiguousarray(own).view(a.dtype)[..., 0] for own in tables)
            return cdist(*rows, kernel).astype(a.dtype)[..., None].view(np.uint8)

        like = jax.ShapeDtypeStruct((len(a), len(b), a.dtype.itemsize), np.uint8)
        given = (jax.lax.bitcast_convert_type(own.astype(a.dtype), np.uint8) for own in (a, b))
        found = jax.pure_callback(on_host, like, *given, vmap_method="sequential")
        return jax.lax.bitcast_convert_type(found, a.dtype)

    return of_tables


def _check_traceable(kernel: Callable[..., Any], n_features: int) -> None:
    table = jax.ShapeDtypeStruct((2, n_features), np.float32)
    try:
        if jax.eval_shape(kernel, table, table).ndim != 2:
            raise ValueError("It does not give a matrix.")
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
    densifies=True,
    retry=retry_kernel,
    memory_needed=kernel_need,
    padding=Padding(
        _spare_axes, KERNEL_DIMS | {"eigenvalues": "k", "eigenvectors": ".k"}, if_ignores_zeros
    ),
    axis_prefix="KPC",
)


_UNUSED: Settings = {"eigen_solver": "auto", "n_jobs": None, "tol": 0, "max_iter": None}


@estimator(_KERNEL_PCA, _UNUSED | {"iterated_power": "auto", "copy_X": True})
class KernelPCA(OnKernel):
    """Principal component analysis in the feature space of a kernel.

    Parameters
    ----------
    n_components : int, optional
        By default all that are not zero, which takes a full eigendecomposition.
    kernel : str or callable
        "linear", "rbf", "poly", "cosine", "sigmoid", "laplacian", "chi2", "additive_chi2" or
        "precomputed". A callable maps JAX arrays (n, d) and (m, d) to their (n, m) kernel or, far
        more slowly, two rows to a number. With
        "precomputed", ``X`` is the kernel between its rows and the training rows.
    gamma : float, (d,) or "scale", optional
        ``1 / d`` by default, as in scikit-learn. "scale" is the default of
        `GeneralizedDiscriminantAnalysis`, which suits any units.
    degree, coef0 : int, float
        Of the polynomial kernel ``(gamma a'b + coef0)^degree``.
    n_landmarks : int, optional
        Look for the axes in the span of this many rows (Nystroem), streaming the others. By
        default the fit is exact up to 16,384 rows and takes 2048 landmarks above that.
    random_state : int or RandomState, optional
        Draws the landmarks. None is a fixed draw.
    kernel_params : dict, optional
        Keywords for a callable kernel.
    remove_zero_eig : bool
        Drop the components past the rank, even if ``n_components`` asks for them.
    fit_inverse_transform, alpha : bool, float
        Learn `inverse_transform`, by kernel ridge regression with this penalty.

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
    kernel_params: Any = None
    remove_zero_eig: bool = False
    fit_inverse_transform: bool = False
    alpha: float = 1.0

    _kernels = (*_KERNELS, *kernels.OTHERS)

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
        if self.remove_zero_eig:
            return np.asarray(model.rank)
        return self.n_components or np.maximum(np.asarray(model.rank), 1)

    def _trimmed(self, model: Any, width: int) -> Any:
        return self._cut(model, width, "dual_coef")

    def _of_tables(self, kernel: Callable[..., Any], n_features: int) -> Callable[..., Any]:
        kernel = _bound(kernel, tuple((self.kernel_params or {}).items()))
        try:
            return super()._of_tables(kernel, n_features)
        except TypeError:
            return _pair_by_pair(kernel)

    def _with_scores(self, function: Any, *given: Any) -> np.ndarray:
        dtype = executor.model_dtype(self.model_)
        with placement.precision(dtype):
            arrays = (np.asarray(own, dtype) for own in given)
            return np.array(programs.call(function, self.model_, *arrays), self._dtype)

    def _fit(self, X: Any, y: Any, sample_weight: Any, **extra: Any) -> Self:
        if not self.fit_inverse_transform:
            super()._fit(X, y, sample_weight)
            self.__dict__.pop("dual_coef_", None)
            return self
        if self.kernel == "precomputed" or np.ndim(self.gamma) or sample_weight is not None:
            raise ValueError(
                "Cannot fit_inverse_transform with a precomputed kernel, weights, or a gamma for "
                "each column."
            )
        x, alpha = self._table(X), inputs.real("alpha", self.alpha, 0)
        need = Need(
            3 * len(x) ** 2, "the kernel matrix of fit_inverse_transform", "Use fewer rows."
        )
        require_memory(need, placement.result_dtype(x))
        z = self.X_transformed_fit_ = np.array(super()._fit(X, y, None)._apply("transform", X))
        self.dual_coef_ = self._with_scores(kernel_pca.preimage_coef, z, x, alpha)
        if not np.isfinite(self.dual_coef_).all():
            raise ValueError("The kernel of the scores is not positive definite. Raise alpha.")
        return self

    def inverse_transform(self, X: Any) -> np.ndarray:
        """Rows (n, d) that have about these scores. It needs ``fit_inverse_transform=True``."""
        if not hasattr(self, "dual_coef_"):
            raise NotFittedError("The fit_inverse_transform parameter was not set to True.")
        given = self._checked(X, inverse=True), self.X_transformed_fit_, self.dual_coef_
        return self._with_scores(kernel_pca.preimages, *given)
