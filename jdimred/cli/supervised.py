"""The commands of partial least squares, canonical correlations and further discriminants."""

from typing import Any

import numpy as np

import jdimred
from jdimred.cli.methods import add_accuracy, discriminant, with_axes
from jdimred.cli.result import Listing, Result, add_estimates, by_axis, labelled_rows, splitter
from jdimred.io.descriptions import axis_names
from jdimred.io.tables import Prepared

_MAX_COMPONENTS, _FOLDS = 20, 10


def _with_targets(data: Prepared) -> tuple[Any, Any]:
    """The rows that have every target."""
    if data.targets is None:
        x, y = labelled_rows(data)
        if y.dtype.kind not in "fiu":
            raise ValueError("The label holds text, but this method needs numbers; see plsda.")
        return x, y.astype(np.float64)
    known = data.targets.notna().all(axis=1)
    if not known.all():
        data.steps["Scored but not fitted, for want of a target"] = [f"{np.sum(~known)} row(s)"]
    return data.features[known], data.targets[known]


def _components(title: str, data: Prepared, model: Any, x: Any, y: Any, scoring: str) -> Result:
    """The result of PLS. Without a count, it has the fewest within a standard error of the best."""
    curve = None
    if model.n_components is None:
        most = max(min(_MAX_COMPONENTS, x.shape[1], len(x) // 2), 1)
        grid, folds = {"n_components": range(1, most + 1)}, splitter(y, min(_FOLDS, len(x)))
        curve = jdimred.cross_validate(model, x, y, folds, grid, scoring)
        error = curve.scores.std() / (len(curve.scores) - 1) ** 0.5
        is_close = curve.grid_scores.mean(axis=1) >= curve.mean_score - error
        model.set_params(n_components=int(is_close.argmax()) + 1)
        data.steps["Without -k, components chosen by cross-validation"] = [str(model.n_components)]
    model.fit(x, y)
    result = with_axes(title, data, model, {"Share of y": model.y_explained_variance_ratio_})
    result.listings["loadings"].columns["VIP"] = model.vip_
    if curve:
        result.figures["validation_curve"] = lambda plot: plot.validation_curve(curve)
    return result


def pls(data: Prepared, k: int | None, target: Any, standardize: bool, cv: int | None) -> Result:
    (x, y), model = _with_targets(data), jdimred.PLSRegression(k, scale=standardize)
    result = _components("PLS", data, model, x, y, "neg_root_mean_squared_error")
    names = data.preparation.targets or []
    slopes = dict(zip(names, np.column_stack([model.coef_, model.intercept_]), strict=True))
    result.listings["coefficients"] = Listing("Variable", [*x, "(intercept)"], slopes)
    add_estimates(result, data.features, names)
    result.facts["training_r2"] = model.score(x, y)
    if cv:
        errors = jdimred.cross_validate(model, x, y, splitter(y, cv)).predictions - np.asarray(y)
        result.facts["cross_validated_rmse"] = np.mean(np.mean(errors**2, axis=0) ** 0.5)
    return result


def plsda(data: Prepared, k: int | None, standardize: bool, cv: int | None) -> Result:
    (x, y), model = labelled_rows(data), jdimred.PLSDA(k, scale=standardize)
    result = _components("PLS-DA", data, model, x, y, "accuracy")
    add_accuracy(result, x, y, cv)
    return result


def cca(data: Prepared, k: int | None, target: Any) -> Result:
    if data.targets is None:
        raise ValueError("Name each column of the second table with --target.")
    model = jdimred.CCA(k).fit(*_with_targets(data))
    result = Result("CCA", data, model, {"first_correlation": model.correlations_[0]})
    result.scores = lambda: [*by_axis(model, model.transform(data.features)).items()]
    tests = {"Correlation": model.correlations_, "Wilks": model.wilks_lambda_, "p": model.p_values_}
    result.listings["axes"] = Listing("Axis", axis_names(model, model.n_components_), tests)
    both = by_axis(model, np.vstack([model.y_structure_, model.x_structure_]))
    names = [*data.targets, *data.features]
    result.listings["loadings"] = Listing("Correlation", names, both, "z.3f")
    result.figures["loadings"] = lambda plot: plot.loadings(model)
    result.facts["shrinkage"] = model.shrinkage_.max()
    return result


def qda(data: Prepared, pooling: float, shrinkage: float, cv: int | None) -> Result:
    x, y = labelled_rows(data)
    model = jdimred.QDA(pooling=pooling, shrinkage=shrinkage).fit(x, y)
    result = Result("QDA", data, model, scores=list)
    add_accuracy(result, x, y, cv)
    return result


def slda(data: Prepared, k: int | None, penalty: float, cv: int | None) -> Result:
    model = jdimred.SparseLDA(penalty=penalty, n_features_to_select=k)
    result = discriminant("Sparse LDA", data, model, cv)
    columns, names = by_axis(model, model.scalings_[model.support_]), data.features.columns
    result.listings["coefficients"] = Listing("Variable", [*names[model.support_]], columns)
    result.facts["kept"] = int(model.support_.sum())
    return result
