"""Which quantities of a model are bootstrapped, and how a replicate's axes are lined up."""

from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from jdimred.core import factor, gda, lda, pca

Values = dict[str, Any]

# "a" is an axis that turns with the components; "s" one that is only reordered; "." neither.
KINDS = {
    pca: {
        "components": "a.",
        "loadings": ".a",
        "explained_variance": "s",
        "explained_variance_ratio": "s",
    },
    lda: {
        "scalings": ".a",
        "structure": ".a",
        "fisher_ratios": "s",
        "explained_variance_ratio": "s",
    },
    gda: {"centroids": ".a", "fisher_ratios": "s", "explained_variance_ratio": "s"},
    factor: {
        "loadings": ".a",
        "uniquenesses": ".",
        "communalities": ".",
        "factor_variance": "s",
        "factor_correlation": "aa",
    },
}


def quantities(module: Any, model: Any) -> Values:
    return {
        name: getattr(model, name) if hasattr(model, name) else getattr(module, name)(model)
        for name in KINDS[module]
    }


def _likeness(module: Any, replicates: Values, full: Values, std: Any) -> np.ndarray:
    """(B, k, k): how much each axis of a replicate resembles each axis of the full fit."""
    if module is lda:
        # The covariance of the replicate's scores with the full fit's, whatever the units.
        return (replicates["scalings"] * std[:, None]).mT @ full["structure"]
    if module is pca:
        return replicates["components"] @ full["components"].T
    name = next(iter(KINDS[module]))
    return replicates[name].mT @ full[name]


def aligned(module: Any, replicates: Values, full: Values, std: Any, rotate: bool) -> Values:
    """Match axes to the full fit's in order and sign or, with ``rotate``, by Procrustes."""
    likeness = _likeness(module, replicates, full, std)
    strength = np.linalg.norm(likeness, axis=2, keepdims=True)
    order = np.zeros_like(likeness)
    for matrix, costs in zip(
        order, -np.abs(likeness) / np.where(strength, strength, 1), strict=True
    ):
        matrix[linear_sum_assignment(costs)] = 1
    turn = np.where(likeness < 0, -order, order)
    if rotate:
        left, _, right = np.linalg.svd(likeness)
        turn = left @ right
    found = {}
    for name, kinds in KINDS[module].items():
        values = replicates[name]
        if kinds == "s":
            values = (values[:, None] @ turn**2)[:, 0]
        if kinds in ("a.", "aa"):
            values = turn.mT @ values
        found[name] = values @ turn if kinds in (".a", "aa") else values
    return found
