"""The name under which each class is stored. Names are forever; classes may move."""

import inspect
from functools import cache
from typing import Any

from jdimred import estimators
from jdimred.core import (
    columns,
    factor,
    gda,
    kernel_pca,
    lda,
    moments,
    pca,
    scaler,
    svd,
    tsne,
    umap,
)
from jdimred.core._embedding.field import Field
from jdimred.core._embedding.space import Space
from jdimred.core._solvers.kernels import Kernel
from jdimred.core.selection import collinearity, embedded, univariate, variance
from jdimred.core.selection._path import SearchModel
from jdimred.estimators._support.base import Schema
from jdimred.estimators._support.streams.state import Stream
from jdimred.estimators.batched.groups import Group
from jdimred.experiments._limits import ControlLimits
from jdimred.io import preparation

ESTIMATORS: dict[str, Any] = {
    "Batched": estimators.Batched,
    "FactorAnalysis": estimators.FactorAnalysis,
    "ForestSelector": estimators.ForestSelector,
    "GeneralizedDiscriminantAnalysis": estimators.GeneralizedDiscriminantAnalysis,
    "KernelPCA": estimators.KernelPCA,
    "LinearDiscriminantAnalysis": estimators.LinearDiscriminantAnalysis,
    "PCA": estimators.PCA,
    "RFE": estimators.RFE,
    "SelectKBest": estimators.SelectKBest,
    "SequentialFeatureSelector": estimators.SequentialFeatureSelector,
    "StandardScaler": estimators.StandardScaler,
    "TruncatedSVD": estimators.TruncatedSVD,
    "TSNE": estimators.TSNE,
    "UMAP": estimators.UMAP,
    "VarianceThreshold": estimators.VarianceThreshold,
    "VIFSelector": estimators.VIFSelector,
}

#: Dataclasses and named tuples.
RECORDS: dict[str, Any] = {
    "CollinearityModel": collinearity.CollinearityModel,
    "Columns": columns.Columns,
    "ControlLimits": ControlLimits,
    "EmbeddedModel": embedded.EmbeddedModel,
    "FactorModel": factor.FactorModel,
    "Field": Field,
    "GDAModel": gda.GDAModel,
    "Group": Group,
    "Kernel": Kernel,
    "KernelPCAModel": kernel_pca.KernelPCAModel,
    "LDAModel": lda.LDAModel,
    "Levels": preparation.Levels,
    "Moments": moments.Moments,
    "Numbers": preparation.Numbers,
    "PCAModel": pca.PCAModel,
    "Preparation": preparation.Preparation,
    "ScalerModel": scaler.ScalerModel,
    "Schema": Schema,
    "ScoredModel": univariate.ScoredModel,
    "SearchModel": SearchModel,
    "Space": Space,
    "Stream": Stream,
    "SVDModel": svd.SVDModel,
    "TSNEModel": tsne.TSNEModel,
    "UMAPModel": umap.UMAPModel,
    "UnivariateModel": univariate.UnivariateModel,
    "VarianceModel": variance.VarianceModel,
}


@cache
def scikit_learn() -> dict[str, Any]:
    """scikit-learn's public estimators and splitters, which a selector may hold."""
    from sklearn import model_selection
    from sklearn.utils import all_estimators

    public = {name: vars(model_selection).get(name) for name in model_selection.__all__}
    splitters = {name: own for name, own in public.items() if hasattr(own, "get_n_splits")}
    return dict(all_estimators()) | splitters


@cache
def score_functions() -> dict[str, Any]:
    from sklearn import feature_selection

    public = {name: getattr(feature_selection, name) for name in feature_selection.__all__}
    return {name: own for name, own in public.items() if inspect.isfunction(own)}


@cache
def tree_class() -> Any:
    """That of a fitted decision tree's ``tree_``, which has no public name."""
    from sklearn.tree import DecisionTreeRegressor

    return type(DecisionTreeRegressor().fit([[0.0]], [0.0]).tree_)


def name_of(item: Any, known: dict[str, Any]) -> str | None:
    return next((name for name, own in known.items() if own is item), None)
