"""scikit-learn objects over the core. They check input and report; they do no mathematics."""

from jdimred.estimators.batched.estimator import Batched
from jdimred.estimators.diagnostics import bartlett_sphericity, kmo, parallel_analysis, vif
from jdimred.estimators.embedding import TSNE, UMAP, neighbor_recall, trustworthiness
from jdimred.estimators.factor import FactorAnalysis
from jdimred.estimators.gda import GeneralizedDiscriminantAnalysis
from jdimred.estimators.kernel_pca import KernelPCA
from jdimred.estimators.lda import LinearDiscriminantAnalysis
from jdimred.estimators.pca import PCA
from jdimred.estimators.scaler import StandardScaler
from jdimred.estimators.selection import (
    RFE,
    ForestSelector,
    SelectKBest,
    SequentialFeatureSelector,
    VarianceThreshold,
    VIFSelector,
)
from jdimred.estimators.svd import TruncatedSVD

LDA = LinearDiscriminantAnalysis
GDA = GeneralizedDiscriminantAnalysis
