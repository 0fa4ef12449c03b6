from . import core as core, io as io, plot as plot
from ._numerics.tuning import tuning as tuning
from .estimators.batched.estimator import Batched as Batched
from .estimators.cross_decomposition import (
    CCA as CCA,
    PLSDA as PLSDA,
    PLSRegression as PLSRegression,
    cka as cka,
)
from .estimators.diagnostics import (
    bartlett_sphericity as bartlett_sphericity,
    kmo as kmo,
    parallel_analysis as parallel_analysis,
    polychoric as polychoric,
    reliability as reliability,
    vif as vif,
)
from .estimators.discriminant import (
    GDA as GDA,
    LDA as LDA,
    GeneralizedDiscriminantAnalysis as GeneralizedDiscriminantAnalysis,
    LinearDiscriminantAnalysis as LinearDiscriminantAnalysis,
    SparseLDA as SparseLDA,
)
from .estimators.factor import FactorAnalysis as FactorAnalysis
from .estimators.kernels import KernelPCA as KernelPCA
from .estimators.maps import TSNE as TSNE, UMAP as UMAP
from .estimators.quadratic import (
    QDA as QDA,
    QuadraticDiscriminantAnalysis as QuadraticDiscriminantAnalysis,
)
from .estimators.quality import (
    neighbor_recall as neighbor_recall,
    trustworthiness as trustworthiness,
)
from .estimators.scaler import StandardScaler as StandardScaler
from .estimators.selection.filters import (
    SelectKBest as SelectKBest,
    VarianceThreshold as VarianceThreshold,
    VIFSelector as VIFSelector,
)
from .estimators.selection.forest import ForestSelector as ForestSelector
from .estimators.selection.recursive import RFE as RFE
from .estimators.selection.sequential import SequentialFeatureSelector as SequentialFeatureSelector
from .estimators.spectral import PCA as PCA, TruncatedSVD as TruncatedSVD
from .experiments import (
    bootstrap as bootstrap,
    compare as compare,
    control_limits as control_limits,
    cross_decode as cross_decode,
    cross_validate as cross_validate,
    permutation_test as permutation_test,
)
from .io import load as load, save as save

__version__: str
