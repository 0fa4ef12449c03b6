"""`PLSRegression`, `PLSDA`, `CCA` and `cka`."""

from dataclasses import KW_ONLY, replace
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin

from jdimred._runtime import batches, executor, programs
from jdimred._runtime.method import ClosedForms, Job, Method, Need, Settings
from jdimred._tables import placement
from jdimred._tables.linear import LinearMap
from jdimred._tables.placement import AnyArray
from jdimred.core import cca, folds, pls, plsda
from jdimred.estimators import _inputs as inputs, _messages as messages
from jdimred.estimators._base import Fitted, Invertible, Projection, Schema, estimator
from jdimred.estimators._classifier import StreamingClassifier
from jdimred.estimators._streams import Streaming


def _memory_needed(job: Job) -> Need:
    width = job.shape[1] + job.settings.get("n_targets", 0)
    size = min(job.shape[0], width)
    return Need(3 * size * width, f"a {size:,} x {width:,} matrix", "Use fewer columns.")


def _pls_map(model: Any, verb: str, x: Any) -> LinearMap | None:
    scores = LinearMap(*pls.projection(model), model.score_std)
    if verb == "transform":
        return scores
    if verb != "predict" or isinstance(model, plsda.PLSDAModel):
        return None
    return scores._replace(then=lambda z: z @ model.y_loadings.T * model.y_scale + model.y_mean)


def _closed_forms(settings: Settings, rows_per_column: float) -> ClosedForms | None:
    # Its work grows with the square of the rows, and that of merged moments with the columns'.
    return ClosedForms(folds.pls_leave_one_out) if rows_per_column < 4 else None


_PLS = Method(
    "PLSRegression",
    pls,
    "numbers",
    "moments",
    memory_needed=_memory_needed,
    linear_map=_pls_map,
    axis_prefix="LV",
    axes={"x_weights": ".a", "x_loadings": ".a", "vip": ".", "coef": ".."}
    | dict.fromkeys(("explained_variance_ratio", "y_explained_variance_ratio"), "s"),
    other_axes={"x_rotations": ".a", "y_loadings": ".a", "centroids": ".a", "score_std": "s"},
    truncate=pls.truncate,
    closed_forms=_closed_forms,
)
_PLSDA = replace(
    _PLS,
    name="PLSDA",
    core=plsda,
    target="classes",
    axes={name: kinds for name, kinds in _PLS.axes.items() if name != "coef"},
    closed_forms=lambda *_: None,
)
_CCA = Method(
    "CCA",
    cca,
    "numbers",
    "moments",
    memory_needed=_memory_needed,
    axis_prefix="CV",
    axes={"x_weights": ".a", "x_structure": ".a", "correlations": "s"},
    other_axes=dict.fromkeys(("y_weights", "y_structure", "y_loadings"), ".a") | {"log_wilks": "s"},
    dual_axes=lambda model: model.x_structure * model.x_std[..., None],
    ignores_units=True,
)


class OfScores(Projection, Invertible):
    """A model with ``x_weights`` (d, k), whose scores can be mapped back."""

    def _input_width(self, model: Any, inverse: bool) -> int:
        return model.x_weights.shape[-1 if inverse else -2]


class PartialLeastSquares(OfScores):
    """What regression and discrimination share."""

    n_components: int
    scale: bool | str

    x_weights_ = Fitted()
    x_loadings_ = Fitted()
    x_rotations_ = Fitted()
    y_loadings_ = Fitted()
    explained_variance_ratio_ = Fitted()
    y_explained_variance_ratio_ = Fitted()
    vip_ = Fitted(pls.vip)
    rank_ = Fitted()

    def _components(self) -> dict[str, Any]:
        is_text = isinstance(self.scale, str)
        scale = (
            inputs.choice("scale, if text,", self.scale, ("x",)) if is_text else bool(self.scale)
        )
        return {
            "n_components": inputs.count("n_components", self.n_components or 0),
            "scale": scale,
        }

    def _check_size(self, n_rows: int, n_features: int) -> None:
        inputs.require_components(self._components()["n_components"], n_rows, n_features)


class OfTwoTables(MultiOutputMixin, RegressorMixin, OfScores, Streaming):
    """A regression through scores. As in scikit-learn, `transform` also takes the second table."""

    @property
    def n_iter_(self) -> list[int]:
        """One for each component, since each has a closed form."""
        return [1] * self.n_components_

    def _y_axes(self) -> np.ndarray:
        """Those (k, t) that give the scores of centred targets."""
        raise NotImplementedError

    def _of_targets(self, y: Any, axes: np.ndarray, weights: Any = None) -> np.ndarray:
        y = inputs.numbers_of(y, len(y) if hasattr(y, "__len__") else len(np.asarray(y)), weights)
        if y.shape[1] != self._n_targets:
            raise ValueError(f"y has {y.shape[1]} columns, but {self._n_targets} were fitted.")
        centre = placement.to_numpy(self.model_.y_mean)
        return placement.cast(LinearMap(centre, axes, 0.0)(y, len(axes)), self._dtype)

    def predict(self, X: Any, copy: bool = True) -> AnyArray:
        """The targets of the rows of ``X``: (n, t), or (n,) if a vector was fitted."""
        found = self._apply("predict", X)
        return batches.take(found, (..., 0)) if self._is_vector else found

    def transform(self, X: Any, y: Any = None, copy: bool = True) -> Any:
        """The scores (n, k) of ``X``; with ``y``, the pair of both tables' scores."""
        z = self._apply("transform", X)
        return z if y is None else (z, self._of_targets(y, self._y_axes()))

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """`fit`, and then the pair of both tables' scores."""
        return self.fit(X, y, sample_weight).transform(X, y)


_NIPALS: Settings = {"max_iter": 500, "tol": 1e-6, "copy": True}


@estimator(_PLS, _NIPALS)
class PLSRegression(PartialLeastSquares, OfTwoTables):
    """Partial least squares regression, of one target or many.

    Parameters
    ----------
    n_components : int
    scale : bool or "x"
        Give the columns of both tables unit variance; with "x", only those of ``X``, as in R.

    Attributes
    ----------
    x_weights_, x_loadings_, x_rotations_ : (d, k)
    y_weights_, y_loadings_, y_rotations_ : (t, k)
        Of the scaled tables, as in scikit-learn. Components past ``rank_`` are zero.
    x_scores_, y_scores_ : (n, k)
        Of the rows of `fit`. A stream or a batch has none.
    coef_, intercept_ : (t, d), (t,)
        `predict` is ``X @ coef_.T + intercept_``.
    vip_ : (d,)
        Each variable's importance in the projection. The squares average 1.
    explained_variance_ratio_, y_explained_variance_ratio_ : (k,)
        The share of each scaled table's variance that a component explains.
    model_ : `jdimred.core.pls.PLSModel`

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> jdimred.PLSRegression(2).fit(X[:, :3], X[:, 3]).vip_.round(2)
    array([1.07, 0.52, 1.26])
    """

    n_components: int = 2
    _: KW_ONLY
    scale: bool | str = True

    y_weights_ = Fitted(of="y_loadings")
    y_rotations_ = Fitted(pls.y_rotations)
    coef_ = Fitted(pls.coef)
    intercept_ = Fitted(pls.intercept)

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        return self._components()

    def _y_axes(self) -> np.ndarray:
        return placement.to_numpy(self.y_rotations_).T / placement.to_numpy(self.model_.y_scale)

    def _describe(self, schema: Schema) -> None:
        super()._describe(schema)
        for stale in ("x_scores_", "y_scores_"):
            self.__dict__.pop(stale, None)

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit to ``X`` (n, d) and ``y`` (n,) or (n, t). ``sample_weight`` holds repeat counts."""
        super().fit(X, y, sample_weight)
        z = self.x_scores_ = placement.to_numpy(self._evaluate("transform", inputs.table(X)))
        slopes, scale = map(placement.to_numpy, (self.model_.y_loadings, self.model_.y_scale))
        axes = slopes.T / np.fmax(np.sum(slopes**2, axis=0), np.finfo(slopes.dtype).tiny)[:, None]
        # Each is of what the earlier components have left of the targets.
        whole = self._of_targets(y, axes / scale, inputs.weights(sample_weight, (len(z),)))
        self.y_scores_ = placement.cast(whole - z @ np.tril(axes @ slopes, -1).T, self._dtype)
        return self

    def inverse_transform(self, X: Any, y: Any = None) -> Any:
        """The rows that these scores stand for; with ``y``, the pair of both tables' rows."""
        rows, model = self._apply("inverse_transform", X), placement.to_host(self.model_)
        if y is None:
            return rows
        return rows, inputs.table(y) @ model.y_loadings.T * model.y_scale + model.y_mean


@estimator(_PLSDA)
class PLSDA(StreamingClassifier, PartialLeastSquares):
    """Partial least squares on the class indicators, with LDA of its scores as the classifier.

    Parameters
    ----------
    n_components : int
    scale : bool
        Give the columns unit variance.
    priors : (K,) or "uniform", optional

    Attributes
    ----------
    classes_, priors_, counts_ : (K,)
    centroids_ : (K, k)
        The class means of the scores.
    x_weights_, x_loadings_, x_rotations_, y_loadings_, vip_
        As in `PLSRegression`, like the two shares of explained variance.
    model_ : `jdimred.core.plsda.PLSDAModel`

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> jdimred.PLSDA(3).fit(X, y).predict(X[::50])
    array([0, 1, 2])
    """

    n_components: int = 2
    _: KW_ONLY
    scale: bool = True
    priors: Any = None

    centroids_ = Fitted()

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        return (
            super()._settings(shape, n_classes) | self._components() | {"scale": bool(self.scale)}
        )


@estimator(_CCA, _NIPALS | {"scale": True})
class CCA(OfTwoTables):
    """Canonical correlation analysis: the combinations of two tables that correlate most.

    Parameters
    ----------
    n_components : int or None
        None is ``min(d, t)``.
    shrinkage : None, "auto", float in [0, 1], or a pair of floats
        Of each table's correlations toward zero. None is classical CCA, unless there are fewer than
        three rows for each column of both tables; then it is estimated, as "auto" always does.


    Attributes
    ----------
    correlations_ : (k,)
        Of the pairs of training scores. Under shrinkage they need not fall.
    x_weights_, y_weights_ : (d, k), (t, k)
        The axes that give centred rows their scores, of unit variance.
    x_structure_, y_structure_ : (d, k), (t, k)
        The correlation of each variable with the scores of its own table. scikit-learn's names
        ``x_loadings_`` and ``x_rotations_`` give the structure and the weights.
    coef_, intercept_ : (t, d), (t,)
    wilks_lambda_, chi_square_, dof_, p_values_ : (k,)
        Wilks' test, in Bartlett's form, that this and all later correlations are zero. It is NaN
        under shrinkage; use `permutation_test` there.
    shrinkage_ : (2,)
    model_ : `jdimred.core.cca.CCAModel`

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> jdimred.CCA().fit(X[:, :2], X[:, 2:]).correlations_.round(3)
    array([0.941, 0.124])
    """

    n_components: int | None = 2
    _: KW_ONLY
    shrinkage: Any = None

    correlations_ = Fitted()
    x_weights_ = Fitted()
    y_weights_ = Fitted()
    x_structure_ = Fitted()
    y_structure_ = Fitted()
    x_loadings_ = Fitted(of="x_structure")
    y_loadings_ = Fitted(of="y_structure")
    x_rotations_ = Fitted(of="x_weights")
    y_rotations_ = Fitted(of="y_weights")
    coef_ = Fitted(cca.coef)
    intercept_ = Fitted(cca.intercept)
    wilks_lambda_ = Fitted(cca.wilks_lambda)
    chi_square_ = Fitted(cca.chi_square)
    dof_ = Fitted(cca.dof)
    p_values_ = Fitted(cca.p_values)
    shrinkage_ = Fitted()
    rank_ = Fitted()

    def _check_size(self, n_rows: int, n_features: int) -> None:
        count = inputs.count("n_components", self.n_components)
        inputs.require_components(count, n_rows, n_features)

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        count = {"n_components": inputs.count("n_components", self.n_components)}
        if np.shape(self.shrinkage) != (2,):
            return count | inputs.shrinkage(self.shrinkage)
        pair = [inputs.real("shrinkage", own, 0, 1) for own in self.shrinkage]
        return count | {"shrinkage": np.array(pair)}

    def _y_axes(self) -> np.ndarray:
        return placement.to_numpy(self.y_weights_).T


def _stack(value: Any) -> tuple[Any, bool]:
    """One table or several as a stack, filled up with columns of zeros; and whether it was one."""
    value = inputs.array_like(value)
    is_one = np.ndim(value[0] if isinstance(value, list | tuple) else 0) < 2 and np.ndim(value) < 3
    tables = [inputs.table(own) for own in ([value] if is_one else value)]
    for table in tables:
        messages.require_finite(table, None, None)
    if len({len(table) for table in tables}) != 1:
        raise ValueError("The tables must have the same rows.")
    shape = len(tables[0]), max(table.shape[1] for table in tables)
    dtype = np.result_type(*map(placement.result_dtype, tables))
    with placement.precision(dtype):
        tables = [executor.extended(table, shape, dtype) for table in tables]
        return tables[0].__array_namespace__().stack(tables), is_one


def cka(x: Any, y: Any = None) -> Any:
    """Linear centred kernel alignment: how alike two representations of the same rows are, 0 to 1.

    Rotating or rescaling a whole table changes nothing. Unrelated tables score well above 0 if they
    have more columns than rows, and a constant one gives NaN.

    Parameters
    ----------
    x, y : (n, d) and (n, t), or stacks or lists of tables
        Each batch adds an axis to the result. Without ``y``, every pair of ``x`` is compared.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> round(jdimred.cka(X[:, :2], X[:, 2:]), 2)
    0.77
    """
    (xs, is_one), (ys, is_other_one) = (first := _stack(x)), first if y is None else _stack(y)
    if xs.shape[1] != ys.shape[1]:
        raise ValueError(f"x has {xs.shape[1]} rows, but y has {ys.shape[1]}.")
    with placement.precision(xs.dtype, ys.dtype), executor.on_device_of(xs):
        found = np.array(programs.call(cca.cka, xs, ys))
    found = found[0 if is_one else slice(None), 0 if is_other_one else slice(None)]
    return found if found.ndim else float(found)
