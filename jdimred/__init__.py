"""Dimensionality reduction in JAX.

The estimators load on first use, so that importing `jdimred.core` does not load scikit-learn
and the command line can answer ``--help`` without loading JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jdimred.estimators import (
        GDA,
        LDA,
        PCA,
        RFE,
        TSNE,
        UMAP,
        Batched,
        FactorAnalysis,
        ForestSelector,
        GeneralizedDiscriminantAnalysis,
        KernelPCA,
        LinearDiscriminantAnalysis,
        SelectKBest,
        SequentialFeatureSelector,
        StandardScaler,
        TruncatedSVD,
        VarianceThreshold,
        VIFSelector,
        bartlett_sphericity,
        kmo,
        neighbor_recall,
        parallel_analysis,
        trustworthiness,
        vif,
    )
    from jdimred.experiments import bootstrap, control_limits, cross_validate, permutation_test
    from jdimred.io import load, save

__version__ = "0.1.0"
__all__ = [
    "GDA",
    "LDA",
    "PCA",
    "RFE",
    "TSNE",
    "UMAP",
    "Batched",
    "FactorAnalysis",
    "ForestSelector",
    "GeneralizedDiscriminantAnalysis",
    "KernelPCA",
    "LinearDiscriminantAnalysis",
    "SelectKBest",
    "SequentialFeatureSelector",
    "StandardScaler",
    "TruncatedSVD",
    "VIFSelector",
    "VarianceThreshold",
    "bartlett_sphericity",
    "bootstrap",
    "control_limits",
    "cross_validate",
    "kmo",
    "load",
    "neighbor_recall",
    "parallel_analysis",
    "permutation_test",
    "save",
    "trustworthiness",
    "vif",
]
_PACKAGES = ("core", "io", "plot")


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"jdimred.{name}")
    if name in ("load", "save"):
        return getattr(import_module("jdimred.io"), name)
    if name in ("bootstrap", "control_limits", "cross_validate", "permutation_test"):
        return getattr(import_module("jdimred.experiments"), name)
    if name in __all__:
        return getattr(import_module("jdimred.estimators"), name)
    raise AttributeError(f"module 'jdimred' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_PACKAGES})
