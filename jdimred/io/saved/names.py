"""The name under which each class is stored. Names are forever; classes may move."""

from functools import cache
from typing import Any

from jdimred import estimators
from jdimred.core import factor, gda, lda, pca, scaler
from jdimred.core._solvers.kernels import Kernel
from jdimred.estimators._support.base import Schema
from jdimred.estimators._support.groups import Group
from jdimred.io import preparation

ESTIMATORS: dict[str, Any] = {
    "Batched": estimators.Batched,
    "FactorAnalysis": estimators.FactorAnalysis,
    "GeneralizedDiscriminantAnalysis": estimators.GeneralizedDiscriminantAnalysis,
    "LinearDiscriminantAnalysis": estimators.LinearDiscriminantAnalysis,
    "PCA": estimators.PCA,
    "StandardScaler": estimators.StandardScaler,
}

#: Dataclasses and named tuples.
RECORDS: dict[str, Any] = {
    "FactorModel": factor.FactorModel,
    "GDAModel": gda.GDAModel,
    "Group": Group,
    "Kernel": Kernel,
    "LDAModel": lda.LDAModel,
    "Levels": preparation.Levels,
    "Numbers": preparation.Numbers,
    "PCAModel": pca.PCAModel,
    "Preparation": preparation.Preparation,
    "ScalerModel": scaler.ScalerModel,
    "Schema": Schema,
}


@cache
def scikit_learn() -> dict[str, Any]:
    """scikit-learn's public estimators and splitters, which a selector may hold."""
    from sklearn import model_selection
    from sklearn.utils import all_estimators

    public = {name: vars(model_selection).get(name) for name in model_selection.__all__}
    splitters = {name: own for name, own in public.items() if hasattr(own, "get_n_splits")}
    return dict(all_estimators()) | splitters


def name_of(cls: type, known: dict[str, Any]) -> str | None:
    return next((name for name, own in known.items() if own is cls), None)
