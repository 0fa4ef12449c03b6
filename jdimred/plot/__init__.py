"""The standard figures. Each draws on the matplotlib Axes ``ax``, or a new one, and returns it.

They need the `plot` extra.
"""

from jdimred.plot._points import biplot, embedding, histograms, regions, scores
from jdimred.plot._selection import importances, selection_path
from jdimred.plot._variance import loadings, scree

__all__ = [
    "biplot",
    "embedding",
    "histograms",
    "importances",
    "loadings",
    "regions",
    "scores",
    "scree",
    "selection_path",
]
