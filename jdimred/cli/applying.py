"""Put new rows through a saved model."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import is_regressor
from sklearn.utils import get_tags

from jdimred.cli.result import Listing, Result, add_estimates, add_predictions, by_axis
from jdimred.io import load, tables
from jdimred.io.preparation import Numbers, Preparation


def open_model(path: Path) -> Any:
    model = load(path / "model.npz" if path.is_dir() else path)
    if hasattr(model, "failed_"):
        raise ValueError(f"{path} holds a batch. Save one of its members, batch[i], to apply it.")
    if not hasattr(model, "n_features_in_") or not hasattr(model, "transform"):
        raise ValueError(f"The model in {path} has not been fitted, or cannot project rows.")
    return model


def _preparation(model: Any, table: tables.Sheet, label: str | None) -> Preparation:
    """The one that the model remembers, or for a model fitted in Python its columns as they are."""
    names = list(getattr(model, "feature_names_in_", ()))
    label = label and table.find([label])[0]
    kept = getattr(model, "preparation_", None)
    if kept is not None and kept.final_names == names:
        return dataclasses.replace(kept, label=label or kept.label)
    if not names:
        names = table.matrix_names or [name for name in table.columns if name != label]
        if len(names) != model.n_features_in_:
            raise ValueError(
                f"The model was fitted without column names, so the file must have exactly its "
                f"{model.n_features_in_} columns besides --label, not {len(names)}."
            )
        table.note("Matched by position, as the model has no column names", names)
    return Preparation([Numbers(name, np.nan) for name in names], label)


def apply(model: Any, table: tables.Sheet, label: str | None) -> Result:
    preparation = _preparation(model, table, label)
    has_text_classes = np.asarray(getattr(model, "classes_", [""])).dtype.kind not in "fiu"
    data = tables.prepare_like(
        table,
        preparation,
        has_text_classes,
        get_tags(model).input_tags.sparse and preparation.scaler is None,
    )
    x = data.features if hasattr(model, "feature_names_in_") else data.features.to_numpy()
    projected = [*by_axis(model, model.transform(x)).items()]
    result = Result(type(model).__name__, data, model, scores=lambda: projected, is_new_model=False)
    if hasattr(model, "predict_proba") and hasattr(model, "n_components_"):
        add_predictions(result, x, "accuracy")
    elif is_regressor(model) and hasattr(model, "y_weights_"):
        numbered = [f"y{at}" for at in range(len(model.y_weights_))]
        add_estimates(result, x, preparation.targets or numbered)
    (heading, names), *columns = result.rows()
    shown = {name: own for name, own in columns if name.startswith("predicted")} | dict(projected)
    result.listings = {"rows": Listing(heading, names, shown), **result.listings}
    return result
