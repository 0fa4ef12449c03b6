"""The name under which each class is stored. Names are forever; classes may move."""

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
from jdimred.estimators._support.base import Schema
from jdimred.estimators._support.groups import Group
from jdimred.estimators._support.streams.state import Stream
from jdimred.experiments._limits import ControlLimits
from jdimred.io import preparation

ESTIMATORS: dict[str, Any] = {
    "Batched": estimators.Batched,
    "FactorAnalysis": estimators.FactorAnalysis,
    "GeneralizedDiscriminantAnalysis": estimators.GeneralizedDiscriminantAnalysis,
    "KernelPCA": estimators.KernelPCA,
    "LinearDiscriminantAnalysis": estimators.LinearDiscriminantAnalysis,
    "PCA": estimators.PCA,
    "StandardScaler": estimators.StandardScaler,
    "TSNE": estimators.TSNE,
    "TruncatedSVD": estimators.TruncatedSVD,
    "UMAP": estimators.UMAP,
}

#: Dataclasses and named tuples.
RECORDS: dict[str, Any] = {
    "Columns": columns.Columns,
    "ControlLimits": ControlLimits,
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
    "Space": Space,
    "Stream": Stream,
    "SVDModel": svd.SVDModel,
    "TSNEModel": tsne.TSNEModel,
    "UMAPModel": umap.UMAPModel,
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
