"""What `PCA` and `TruncatedSVD` share: a count or share of components, and the solvers."""

import dataclasses
import inspect
import numbers
from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin

from jdimred._runtime import buckets, placement
from jdimred._runtime.memory import Need
from jdimred._runtime.single import Job
from jdimred.core import Status
from jdimred.core._solvers import spectrum
from jdimred.estimators._support import inputs
from jdimred.estimators._support.attributes import Fitted
from jdimred.estimators._support.base import Invertible

_MOST_SPARSE_FOR_SVD = 2048
_SOLVERS = {
    "auto": "auto",
    "covariance_eigh": "covariance",
    "gram": "gram",
    "krylov": "krylov",
    "arpack": "krylov",
    "randomized": "krylov",
    "full": "svd",
}


class Spectral(ClassNamePrefixFeaturesOutMixin, Invertible):
    _reads_sparse = True
    _solver_setting: str
    n_components: int | float | None
    tol: float

    @property
    def n_components_(self) -> int:
        return self._n_features_out

    def _request(self) -> tuple[int | None, float | None]:
        """``n_components`` as a count or as a share."""
        asked = self.n_components
        if asked is None or isinstance(asked, numbers.Integral):
            return inputs.count("n_components", asked), None
        if not isinstance(asked, numbers.Real) or not 0 < float(asked) <= 1:
            raise ValueError(
                "n_components must be a positive integer, a share of the variance in (0, 1], "
                f"or None, got {asked!r}."
            )
        return None, float(asked)

    def _solver(self) -> str:
        name = self._solver_setting
        return _SOLVERS[inputs.choice(name, getattr(self, name), _SOLVERS)]

    def _check_size(self, n_rows: int, n_features: int) -> None:
        count = self._request()[0]
        if count is not None and count > min(n_rows, n_features):
            raise ValueError(
                f"n_components={count} is more than min(n_samples, n_features), with "
                f"n_samples={n_rows} and n_features={n_features}."
            )

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        count, share = self._request()
        return {
            "n_components": count,
            "variance_fraction": share,
            "solver": self._solver(),
            "tol": inputs.real("tol", self.tol, 0) or None,
        }

    def _is_pairwise(self, n_rows: int) -> bool:
        return self._solver() == "gram"

    def _factored(self, shape: tuple[int, int]) -> int:
        count = self._request()[0]
        # Few components are found in a subspace a few times their number.
        iterative = count is not None and self._solver() != "svd"
        return min(*shape, 8 * (count + 8)) if count and iterative else min(shape)

    def _stricter(self, job: Job, status: int, dtype: np.dtype) -> Job | None:
        if status & Status.NOT_CONVERGED:
            return job.having(solver="covariance" if job.shape[0] >= job.shape[1] else "gram")
        wider = super()._stricter(job, status, dtype)
        # The SVD reads dense tiles, and all rows at once if they are fewer than the columns.
        feasible = not job.sparse or job.shape[1] <= min(job.shape[0], _MOST_SPARSE_FOR_SVD)
        if wider is None and status & Status.UNRESOLVED and job.settings["solver"] != "svd":
            return job.having(solver="svd") if feasible else None
        return wider

    def _need(self, job: Job) -> Need:
        (n_rows, n_features), solver = job.shape, job.settings["solver"]
        count = job.settings["n_components"] or min(job.shape)
        if solver == "auto":
            solver = spectrum.choose_solver(n_rows, n_features, count, job.sparse)
        if solver == "krylov":
            return Need(4 * count * n_features, f"{count:,} components", "Ask for fewer.")
        size = {"covariance": n_features, "gram": n_rows}.get(solver, min(job.shape))
        rows = n_rows * n_features * (solver != "covariance" and size == n_rows and not job.sparse)
        return Need(
            3 * size**2 + count * n_features + rows,
            f"a {size:,} x {size:,} matrix and its eigenvectors",
            "With a small count for n_components, the default solver needs no such matrix.",
        )

    def _widths(self, model: Any, n_rows: Any, n_features: int) -> Any:
        count, share = self._request()
        if share is not None:
            return np.maximum(np.asarray(model.rank), 1)
        return count or np.minimum(np.fmax(np.asarray(model.n_samples).round(), n_rows), n_features)

    def _trimmed(self, model: Any, width: int) -> Any:
        size = buckets.round_up(width)
        if size >= model.components.shape[-2]:
            return model
        per_component = {
            name.removesuffix("_"): attribute.axis
            for name, attribute in inspect.getmembers(type(self))
            if isinstance(attribute, Fitted) and attribute.axis and not attribute.compute
        }
        with placement.precision(model.components.dtype):
            cut = {
                name: placement.resized(getattr(model, name), axis, size).copy()
                for name, axis in per_component.items()
            }
        return dataclasses.replace(model, **cut)

    def _input_width(self, model: Any, inverse: bool) -> int:
        return model.components.shape[-2 if inverse else -1]
