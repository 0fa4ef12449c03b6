"""Fit each method to a prepared table, and gather what is worth showing."""

from typing import Any

import numpy as np
import pandas as pd

import jdimred
from jdimred.cli.result import Listing, Result, add_predictions, by_axis, labelled_rows, splitter
from jdimred.io import descriptions
from jdimred.io.descriptions import measure_of
from jdimred.io.tables import Prepared

_DEFAULT_AXES = 10
_SHOWN_VARIABLES = 12
_SHOWN_AXES = 5
# Parallel analysis solves 200 eigenproblems of this order.
_MAX_SIMULATED_COLUMNS = 300
_SHOWN_COLUMNS = 20
_DEFAULT_COUNT = 10
_MAX_ADDED = 50


def _labels(data: Prepared) -> Any:
    """The labels with their column's name, which titles a legend."""
    if data.labels is None:
        return None
    return pd.Series(data.labels.tolist(), name=data.preparation.label).convert_dtypes()


def _unequal_scales(data: Prepared) -> list[str]:
    if hasattr(data.features, "sparse"):
        return []
    variances = np.array([column.var() for column in data.features.to_numpy().T])
    top, varying = int(variances.argmax()), variances[variances > 0]
    dominates = variances[top] >= 0.9 * variances.sum()
    if len(varying) < 3 or not (dominates or variances[top] >= 1e4 * np.median(varying)):
        return []
    return [
        f"The columns differ widely in spread, and the widest, such as "
        f"{data.features.columns[top]}, decide the result. If their units differ, pass "
        "--standardize."
    ]


def _scaled(data: Prepared, standardize: bool) -> tuple[Prepared, list[str]]:
    """The data under a scaler that the model will remember, or a caution if it needs one."""
    if not standardize:
        return data, _unequal_scales(data)
    return data.scaled(jdimred.StandardScaler().fit(data.features)), []


def with_axes(title: str, data: Prepared, model: Any, size: dict[str, Any]) -> Result:
    """The result of a method whose axes each explain a share."""
    x, y, shares = data.features, _labels(data), model.explained_variance_ratio_
    result = Result(title, data, model)
    result.scores = lambda: [*by_axis(model, model.transform(x)).items()]
    names = descriptions.axis_names(model, len(shares))
    by_share = size | {"Share": shares, "Cumulative": shares.cumsum()}
    result.listings["axes"] = Listing("Axis", names, by_share)
    result.facts = {"axes": len(shares), "first_share": shares[0], "total_share": shares.sum()}
    if len(shares) > 1:
        result.figures["scree"] = lambda plot: plot.scree(model)
        result.figures["scores"] = lambda plot: plot.scores(model, x, y)
    if len(shares) == 1 or hasattr(model, "classes_"):
        result.figures["histograms"] = lambda plot: plot.histograms(model, x, y)
    if not hasattr(model, "kernel"):
        matrix, measure = descriptions.loading_matrix(model)
        shown = descriptions.strongest(matrix[:, :_SHOWN_AXES], _SHOWN_VARIABLES)
        columns = by_axis(model, matrix)
        result.listings["loadings"] = Listing(measure, list(x.columns), columns, "z.3f", shown)
        result.figures["loadings"] = lambda plot: plot.loadings(model)
        if len(shares) > 1:
            result.figures["biplot"] = lambda plot: plot.biplot(model, x, y)
    return result


def _count(data: Prepared, k: float | None) -> float:
    return min(_DEFAULT_AXES, *data.features.shape) if k is None else k


def _without_rows(result: Result) -> None:
    """A matrix has no scores."""
    result.scores = None
    result.figures = {
        name: own for name, own in result.figures.items() if name in ("loadings", "scree")
    }


def pca(
    data: Prepared, k: float | None, standardize: bool, rotation: Any, is_matrix: bool = False
) -> Result:
    model = jdimred.PCA(_count(data, k), standardize=standardize, rotation=rotation)
    (model.fit_correlation if is_matrix else model.fit)(data.features)
    title = "PCA of a correlation or covariance matrix" if is_matrix else "PCA"
    result = with_axes(title, data, model, {"Variance": model.explained_variance_})
    if is_matrix:
        _without_rows(result)
    elif not standardize:
        result.cautions += _unequal_scales(data)
    return result


def svd(data: Prepared, k: int | None) -> Result:
    model = jdimred.TruncatedSVD(_count(data, k)).fit(data.features)
    return with_axes("SVD", data, model, {"Singular value": model.singular_values_})


def add_accuracy(result: Result, x: Any, y: np.ndarray, cv: int | None) -> None:
    add_predictions(result, result.data.features, "training_accuracy")
    if cv:
        found = jdimred.cross_validate(result.model, x, y, splitter(y, cv))
        result.facts["cross_validated_accuracy"] = np.mean(found.predictions == y)


def discriminant(title: str, data: Prepared, model: Any, cv: int | None) -> Result:
    x, y = labelled_rows(data)
    model.fit(x, y)
    result = with_axes(title, data, model, {"Fisher ratio": model.fisher_ratios_})
    add_accuracy(result, x, y, cv)
    if model.n_components_ > 1 or model.n_features_in_ == 2:
        result.figures["regions"] = lambda plot: plot.regions(model, data.features, _labels(data))
    return result


def lda(data: Prepared, k: int | None, cv: int | None) -> Result:
    result = discriminant("LDA", data, jdimred.LDA(k), cv)
    model = result.model
    columns = by_axis(model, model.scalings_[:, : model.n_components_])
    result.listings["coefficients"] = Listing("Variable", list(data.features), columns)
    result.facts["shrinkage"] = model.shrinkage_
    if model.shrinkage_ and not cv:
        text = "With so few rows for each column the training accuracy says little. Pass --cv 5."
        result.cautions.append(text)
    return result


def gda(data: Prepared, k: int | None, kernel: str, standardize: bool, cv: int | None) -> Result:
    data, cautions = _scaled(data, standardize)
    result = discriminant("GDA", data, jdimred.GDA(k, kernel=kernel), cv)
    result.cautions += cautions
    return result


def _simulated(source: dict[str, Any], n_columns: int) -> Any:
    return None if n_columns > _MAX_SIMULATED_COLUMNS else jdimred.parallel_analysis(**source)


def fa(
    data: Prepared,
    k: int | None,
    rotation: Any,
    method: str,
    correlation: str,
    n_init: int,
    n_samples: int | None,
) -> Result:
    x = data.features
    missing = "pairwise" if n_samples is None and x.isna().any(axis=None) else None
    source: Any = (
        {"correlation": x}
        if n_samples
        else {"x": x, "missing": missing, "correlation": correlation}
    )
    source["n_samples"] = n_samples
    noise, cautions = None if k else _simulated(source, x.shape[1]), []
    if k is None:
        if noise is None:
            raise ValueError(f"Above {_MAX_SIMULATED_COLUMNS} columns, pass -k for the factors.")
        k = max(noise.n_components, 1)
        cautions.append(f"Parallel analysis finds {noise.n_components} factor(s); -k overrides it.")
    model = jdimred.FactorAnalysis(
        k, method, rotation, missing=missing, correlation=correlation, n_init=n_init
    )
    if n_samples:
        model.fit_correlation(x, n_samples)
    else:
        model.fit(x)

    result = with_axes("Factor analysis", data, model, {"Variance": model.factor_variance_})
    result.cautions += cautions
    result.listings["loadings"].columns["Uniqueness"] = model.uniquenesses_
    tests = ["chi_square", "dof", "p_value", "rmsea", "tli", "bic"] + [
        "corrected_chi_square"
    ] * bool(missing)
    if correlation == "polychoric":
        tests, data.steps["Polychoric correlations, which have no chi-square test"] = [], [*x]
    result.facts |= {name: getattr(model, f"{name}_") for name in [*tests, "srmr"]}
    counts, alpha, omega = model.reliability_.T
    scales = {
        "Items": counts.astype(int),
        "Alpha": alpha,
        "Omega": omega,
        "Determinacy": model.determinacy_,
    }
    result.listings["reliability"] = Listing(
        "Scale", descriptions.axis_names(model, k), scales, ".3f"
    )
    if not np.array_equal(model.factor_correlation_, np.eye(k)):
        between = by_axis(model, model.factor_correlation_)
        result.listings["factor_correlations"] = Listing("Correlation", [*between], between, "z.3f")
    if n_samples:
        _without_rows(result)
    result.figures.pop("scree", None)
    if x.shape[1] <= _MAX_SIMULATED_COLUMNS:
        result.figures["scree"] = lambda plot: plot.scree(noise or _simulated(source, x.shape[1]))
    return result


def _map(title: str, data: Prepared, model: Any, standardize: bool) -> Result:
    data, cautions = _scaled(data, standardize)
    # The labels only colour the map: given to UMAP, they would shape it.
    z, y = model.fit_transform(data.features), _labels(data)
    result = Result(title, data, model, cautions=cautions)
    result.scores = lambda: [*by_axis(model, z).items()]
    near = min(10, (len(z) - 1) // 2)
    for measure in (jdimred.trustworthiness, jdimred.neighbor_recall) if near else ():
        result.facts[measure.__name__] = measure(data.features, z, n_neighbors=near, max_rows=2000)
    if z.shape[1] > 1:
        result.figures["embedding"] = lambda plot: plot.embedding(model, y)
    else:
        result.figures["histograms"] = lambda plot: plot.histograms(model, data.features, y)
    return result


def tsne(data: Prepared, k: int, perplexity: float, standardize: bool, seed: int | None) -> Result:
    model = jdimred.TSNE(k, perplexity=perplexity, random_state=seed)
    result = _map("t-SNE", data, model, standardize)
    result.facts["kl_divergence"] = model.kl_divergence_
    return result


def umap(
    data: Prepared, k: int, neighbors: int, min_dist: float, standardize: bool, seed: int | None
) -> Result:
    model = jdimred.UMAP(neighbors, k, min_dist=min_dist, random_state=seed)
    return _map("UMAP", data, model, standardize)


def _selector(data: Prepared, method: str, k: int | None, seed: int | None) -> Any:
    if method in ("variance", "vif"):
        if k is not None:
            raise ValueError(f"--method {method} decides by a threshold, and takes no -k.")
        judge = jdimred.VIFSelector() if method == "vif" else jdimred.VarianceThreshold()
        return judge.fit(data.features)
    x, y = labelled_rows(data)
    if method == "score":
        return jdimred.SelectKBest(k=k or min(_DEFAULT_COUNT, x.shape[1])).fit(x, y)
    if method == "forest":
        return jdimred.ForestSelector(n_features_to_select=k, random_state=seed).fit(x, y)
    search = {"n_features_to_select": k or "best", "cv": splitter(y, 5)}
    if method == "rfe":
        # Single steps from a table wider than it is long would each take a refit.
        step = 1 if 4 * x.shape[1] <= len(x) else max(x.shape[1] // 50, 1)
        return jdimred.RFE(**search, step=step).fit(x, y)
    selector = jdimred.SequentialFeatureSelector(**search, direction=method)
    most = max(min(_MAX_ADDED, len(x) // 4), 1)
    if k is None and method == "forward" and most < x.shape[1]:
        scores = selector.set_params(n_features_to_select=most).fit(x, y).scores_
        selector.set_params(n_features_to_select=int(scores.argmax()) + 1)
        data.steps["Without -k, the most columns tried"] = [str(most)]
    return selector.fit(x, y)


def _steps(selector: Any) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each column's step and the score after it, and the columns from best to worst."""
    order, size = np.asarray(selector.order_), selector.n_features_in_
    steps, scores = np.full(size, None), np.full(size, np.nan)
    steps[order] = range(1, len(order) + 1)
    is_forward = getattr(selector, "direction", None) == "forward"
    # A step of RFE may remove several columns, and only the last of them has a score.
    moves = selector.sizes_ if is_forward else size - selector.sizes_
    scores[order[moves[moves > 0] - 1]] = selector.scores_[moves > 0]
    others = np.setdiff1d(np.arange(size), order)
    if is_forward:
        return {"Added at step": steps, "Score after it": scores}, order
    ranked = np.concatenate([others, order[::-1]])
    return {"Removed at step": steps, "Score after it": scores}, ranked


def select(data: Prepared, k: int | None, method: str, seed: int | None) -> Result:
    x = data.features
    selector = _selector(data, method, k, seed)
    measure = "accuracy" if hasattr(selector, "classes_") else "r2"
    kept = np.asarray(selector.support_)
    result = Result(f"Selection ({method})", data, selector, {"kept": int(kept.sum())})
    result.scores = lambda: [(name, x[name].to_numpy()) for name in x.columns[kept]]
    if hasattr(selector, "sizes_"):
        columns, ranked = _steps(selector)
        result.facts[f"search_{measure}"] = selector.scores_[selector.sizes_ == kept.sum()][0]
        result.figures["selection_path"] = lambda plot: plot.selection_path(selector)
    else:
        values, title = measure_of(selector)
        columns, ranked = {title: values}, np.argsort(-values, kind="stable")
        result.figures["importances"] = lambda plot: plot.importances(selector)
    if hasattr(selector, "oob_score_"):
        result.facts[f"out_of_bag_{measure}"] = selector.oob_score_
    columns = {"Kept": np.where(kept, "yes", "no")} | columns
    result.listings["selection"] = Listing("Column", [*x], columns, shown=ranked[:_SHOWN_COLUMNS])
    return result
