"""Exploratory factor analysis: ``R = L Phi L' + Psi`` on the correlation scale.

Fitted by descent on the log uniquenesses, which are held between 0.005 and 1.
Reference: Lawley and Maxwell, *Factor Analysis as a Statistical Method* (1971).
"""

from jdimred.core.factor._apply import projection, score_samples, transform
from jdimred.core.factor._fit import METHODS, SCORES, fit, fit_correlation, fit_moments, to_moments
from jdimred.core.factor._model import FactorModel, components, covariance, noise_variance
from jdimred.core.factor._statistics import corrected_chi_square, degrees_of_freedom, p_value

__all__ = [
    "METHODS",
    "SCORES",
    "FactorModel",
    "components",
    "corrected_chi_square",
    "covariance",
    "degrees_of_freedom",
    "fit",
    "fit_correlation",
    "fit_moments",
    "noise_variance",
    "p_value",
    "projection",
    "score_samples",
    "to_moments",
    "transform",
]
