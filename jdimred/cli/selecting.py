"""The ``select`` command's methods."""

from typing import Any

import numpy as np

import jdimred
from jdimred.cli import classes
from jdimred.cli.result import Listing, Result
from jdimred.io.descriptions import measure_of
from jdimred.io.tables import Prepared

_SHOWN_COLUMNS = 20
_DEFAULT_COUNT = 10
_MOST_ADDED = 50


def _fitted(data: Prepared, method: str, k: int | None, seed: int | None) -> Any:
    if method in ("variance", "vif"):
        if k is not None:
            raise ValueError(f"--method {method} decides by a threshold, and takes no -k.")
        judge = jdimred.VIFSelector() if method == "vif" else jdimred.VarianceThreshold()
        return judge.fit(data.features)
    x, y = classes.labelled_rows(data)
    if method == "score":
        return jdimred.SelectKBest(k=k or min(_DEFAULT_COUNT, x.shape[1])).fit(x, y)
    if method == "forest":
        return jdimred.ForestSelector(n_features_to_select=k, random_state=seed).fit(x, y)
    search = {"n_features_to_select": k or "best", "cv": classes.folds(y, 5)}
    if method == "rfe":
        # Single steps from a table wider than it is long would each take a refit.
        step = 1 if 4 * x.shape[1] <= len(x) else max(x.shape[1] // 50, 1)
        return jdimred.RFE(**search, step=step).fit(x, y)
    selector = jdimred.SequentialFeatureSelector(**search, direction=method)
    most = max(min(_MOST_ADDED, len(x) // 4), 1)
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
    return {"Removed at step": steps, "Score after it": scores}, np.concatenate(
        [others, order[::-1]]
    )


def select(data: Prepared, k: int | None, method: str, seed: int | None) -> Result:
    x = data.features
    selector = _fitted(data, method, k, seed)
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
    result.listings["selection"] = Listing(
        "Column", list(x), columns, shown=ranked[:_SHOWN_COLUMNS]
    )
    return result
