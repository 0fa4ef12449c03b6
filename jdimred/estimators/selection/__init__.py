"""Feature selectors: filters, wrappers around a model, and the forest."""

from jdimred.estimators.selection.filters import SelectKBest, VarianceThreshold, VIFSelector
from jdimred.estimators.selection.forest import ForestSelector
from jdimred.estimators.selection.recursive import RFE
from jdimred.estimators.selection.sequential import SequentialFeatureSelector

__all__ = [
    "RFE",
    "ForestSelector",
    "SelectKBest",
    "SequentialFeatureSelector",
    "VIFSelector",
    "VarianceThreshold",
]
