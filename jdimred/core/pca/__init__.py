"""Principal component analysis: the leading eigenpairs of ``C = Z' W Z / (n - 1)``.

``Z`` is the centred (and optionally standardised) table, ``W`` the weights and ``n`` their sum.
Reference: Jolliffe, *Principal Component Analysis* (2002).
"""

from jdimred.core.pca._apply import (
    impute,
    inverse_transform,
    loadings,
    projection,
    residual,
    score_samples,
    t_squared,
    transform,
)
from jdimred.core.pca._fit import fit, fit_moments, to_moments
from jdimred.core.pca._model import PCAModel

__all__ = [
    "PCAModel",
    "fit",
    "fit_moments",
    "impute",
    "inverse_transform",
    "loadings",
    "projection",
    "residual",
    "score_samples",
    "t_squared",
    "to_moments",
    "transform",
]
