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


def _selector(method: str, k: int | None, n_columns: int, seed: int | None) -> Any:
    if method in ("variance", "vif") and k is not None:
        raise ValueError(f"--method {method} decides by a threshold, and takes no -k.")
    match method:
        case "variance":
            return jdimred.VarianceThreshold()
        case "vif":
            return jdimred.VIFSelector()
        case "score":
            return jdimred.SelectKBest(k=k or min(_DEFAULT_COUNT, n_columns))
        case "forest":
            return jdimred.ForestSelector(n_features_to_select=k, random_state=seed)
        case "rfe":
            return jdimred.RFE(n_features_to_select=k or "best", cv=5)
    return jdimred.SequentialFeatureSelector(n_features_to_select=k or "best", direction=method)


def _steps(selector: Any) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each column's step and the score after it, and the columns from best to worst."""
    order, size = np.asarray(selector.order_), selector.n_features_in_
    steps, scores = np.full(size, None), np.full(size, np.nan)
    steps[order] = range(1, len(order) + 1)
    scores[order] = selector.scores_[len(selector.scores_) - len(order) :]
    others = np.setdiff1d(np.arange(size), order)
    if len(selector.scores_) == len(order):
        return {"Added at step": steps, "Score after it": scores}, np.concatenate([order, others])
    return {"Removed at step": steps, "Score after it": scores}, np.concatenate(
        [others, order[::-1]]
    )


def select(data: Prepared, k: int | None, method: str, seed: int | None) -> Result:
    x = data.features
    selector = _selector(method, k, x.shape[1], seed)
    selector.fit(*((x,) if method in ("variance", "vif") else classes.labelled_rows(data)))
    kept = np.asarray(selector.support_)
    result = Result(f"Selection ({method})", data, selector, {"kept": int(kept.sum())})
    result.scores = lambda: [(name, x[name].to_numpy()) for name in x.columns[kept]]
    if hasattr(selector, "sizes_"):
        columns, ranked = _steps(selector)
        result.facts["cross_validated_score"] = selector.scores_[selector.sizes_ == kept.sum()][0]
        result.figures["selection_path"] = lambda plot: plot.selection_path(selector)
    else:
        values, measure = measure_of(selector)
        columns, ranked = {measure: values}, np.argsort(-values, kind="stable")
        result.figures["importances"] = lambda plot: plot.importances(selector)
    if hasattr(selector, "oob_score_"):
        result.facts["out_of_bag_score"] = selector.oob_score_
    columns = {"Kept": np.where(kept, "yes", "no")} | columns
    result.listings["selection"] = Listing(
        "Column", list(x), columns, shown=ranked[:_SHOWN_COLUMNS]
    )
    return result
