"""How a file of each format becomes one of the next. These functions never change."""

from collections.abc import Callable
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]

_STATE_2 = {
    "_n_features_out": "n_outputs",
    "_widths": "n_outputs",
    "_n_columns": "n_inputs",
    "_sklearn_output_config": "output",
    **{f"_{name}": name for name in ("dtype", "stream", "groups", "schema", "template")},
}
_FIELDS_2 = {"twins": "duplicate_of", "freedoms": "dofs", "allows_gaps": "allows_missing"}


def _score_weights(fields: dict[str, Any], arrays: Arrays) -> np.ndarray:
    """Those of a factor model, or of a stack, in which a member that failed is NaN."""
    names = ("unrotated_loadings", "uniquenesses", "rotation_matrix")
    loadings, uniquenesses, rotation = (arrays[fields[name]["array"]] for name in names)
    ridge = 1e-6 if loadings.itemsize == 4 else 1e-12
    prior = (1 if fields["scores"] == "regression" else ridge) * np.eye(rotation.shape[-1])
    weighted = (loadings / uniquenesses[..., None]).mT
    found = rotation.mT @ np.linalg.solve(np.nan_to_num(weighted @ loadings) + prior, weighted)
    return found.astype(loadings.dtype)


def _to_2(node: Any, arrays: Arrays) -> None:
    """Format 1 stored an estimator's private attributes under their own names."""
    for part in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        _to_2(part, arrays)
    match node:
        case {"estimator": str(), "settings": dict(), "state": dict(state)}:
            node["attributes"] = {key: state[key] for key in state if key[0] != "_"}
            node["state"] = {_STATE_2[key]: state[key] for key in state if key in _STATE_2}
        case {"record": str(name), "fields": dict(fields)}:
            if name == "FactorModel":
                key = fields["mean"]["array"].removesuffix("mean") + "score_weights"
                arrays[key] = _score_weights(fields, arrays)
                fields["score_weights"] = {"array": key}
            node["fields"] = {_FIELDS_2.get(key, key): value for key, value in fields.items()}


def _batch_to_3(node: dict[str, Any], arrays: Arrays) -> None:
    """A batch held the parts of its one stack itself, and its errors as an attribute."""
    state, attributes = node["state"], node["attributes"]
    node["settings"]["align"] = None
    attributes.pop("failed_", None)
    sizes = state.get("n_outputs") or state.get("stream", {}).get("fields", {}).get("n_rows")
    if sizes:
        shape = {"tuple": [len(arrays[sizes["array"]])]}
        state["index"] = {"record": "Index", "fields": {"shape": shape, "keys": None}}
    names = ("template", "groups", "schema", "n_inputs", "n_outputs")
    fields = {name: state.pop(name) for name in names if name in state}
    # A stream that has gone on since it was last solved has no errors, and its models are stale.
    if "errors_" in attributes:
        state["models"] = {"record": "Stack", "fields": fields}
        state["errors"] = attributes.pop("errors_")


def _to_3(node: Any, arrays: Arrays) -> None:
    for part in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        _to_3(part, arrays)
    match node:
        case {"estimator": "Batched", "settings": dict(), "state": dict()}:
            _batch_to_3(node, arrays)


#: Entry i rewrites a manifest of version i + 1 as one of version i + 2, and may add arrays.
#: Any change to what is stored, such as a renamed or added field, needs one.
UPGRADES: list[Callable[[dict[str, Any], Arrays], None]] = [_to_2, _to_3]
