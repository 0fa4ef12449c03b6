"""scikit-learn objects over the core. They check input and report; they do no mathematics."""

from jdimred.estimators.batched import Batched
from jdimred.estimators.gda import GeneralizedDiscriminantAnalysis
from jdimred.estimators.lda import LinearDiscriminantAnalysis
from jdimred.estimators.pca import PCA
from jdimred.estimators.scaler import StandardScaler

LDA = LinearDiscriminantAnalysis
GDA = GeneralizedDiscriminantAnalysis

__all__ = [
    "GDA",
    "LDA",
    "PCA",
    "Batched",
    "GeneralizedDiscriminantAnalysis",
    "LinearDiscriminantAnalysis",
    "StandardScaler",
]
