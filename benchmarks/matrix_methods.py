"""The rows of the benchmark matrix. Libraries load when a contender is made."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module

from benchmarks.cases import HAS_INTELEX, construct

# Rows, columns and classes.
SHAPES = {
    "tiny": (170, 7, 3),
    "tall": (300_000, 43, 4),
    "medium": (6000, 310, 4),
    "wide": (220, 9000, 3),
    "square": (1100, 1100, 3),
    "classes": (21_000, 90, 150),
}
_UNLABELLED = ("tiny", "tall", "medium", "wide", "square")
_PAIRWISE = ("tiny", "wide", "square")


@dataclass(frozen=True)
class Method:
    """``ours`` and ``peers`` take the table's shape. ``varied`` shapes get all layouts."""

    ours: Callable
    peers: Callable
    core: Callable | None = None
    command: tuple = ()
    verbs: tuple = ("transform",)
    shapes: tuple = _UNLABELLED
    varied: tuple = ("tall",)
    dtypes: tuple = ("float32", "float64")
    batched: bool = True
    peer_compiles: bool = False
    repeatable: bool = True
    labelled: bool = True


def _ours(name, **settings):
    return lambda shape: construct(f"jdimred.{name}", **settings)


def _peers(path, setting=None, options=(None,), **settings):
    def one(option):
        return partial(construct, path, **settings, **({setting: option} if setting else {}))

    return lambda shape: {option or path.split(".")[0]: one(option) for option in options}


def _core(name, supervised=False, **settings):
    def functions(n_classes):
        module = import_module(f"jdimred.core.{name}")
        if supervised:
            return module, partial(module.fit, n_classes=n_classes, **settings)
        return module, lambda x, y: module.fit(x, **settings)

    return functions


def _pca_peers(count, shape):
    solvers = ["covariance_eigh"] * (shape[1] < 2000) + ["full"] * (not count)
    solvers += ["arpack"] * bool(count)
    found = _peers("sklearn.decomposition.PCA", "svd_solver", solvers, n_components=count)(shape)
    if count:
        found["arpack, tol 0.1"] = partial(found["arpack"], tol=0.1)
    if HAS_INTELEX and shape[1] < min(shape[0], 2000):
        settings = {"n_components": count, "svd_solver": "covariance_eigh"}
        found |= _peers("sklearnex.decomposition.PCA", **settings)(shape)
    return found


def _svd_peers(shape):
    found = _peers(f"{_SK}.TruncatedSVD", "algorithm", ("arpack", "randomized"), n_components=5)(
        shape
    )
    return found | {"arpack, tol 0.1": partial(found["arpack"], tol=0.1)}


def _lda_peers(shape):
    solvers = ("svd", "lsqr", "eigen") if shape[0] > shape[1] else ("svd",)
    return _peers(_SK_LDA, "solver", solvers)(shape)


def _kernel_ridge():
    from sklearn.kernel_ridge import KernelRidge
    from sklearn.preprocessing import label_binarize

    class OnIndicators(KernelRidge):
        def fit(self, x, y):
            return super().fit(
                x,
                label_binarize(y, classes=range(y.max() + 1)).astype(
                    x.values.dtype if hasattr(x, "iloc") else x.dtype
                ),
            )

    return OnIndicators(alpha=0.1, kernel="rbf")


def _wrapping_lda(path, **settings):
    def make(*shape):
        own = path.startswith("jdimred")
        inner = construct("jdimred.LDA") if own else construct(_SK_LDA, solver="lsqr")
        return construct(path, inner, **settings)

    return make


def _wrapper(name, shapes, **settings):
    peer = _wrapping_lda(f"{_SELECTION}.{name}", **settings)
    ours = _wrapping_lda(f"jdimred.{name}", **settings)
    return Method(ours, lambda shape: {"sklearn": peer}, shapes=shapes, varied=())


def _forest_peers(shape):
    def make(package):
        forest = construct(f"{package}.ensemble.RandomForestClassifier", 30, n_jobs=-1)
        return construct(f"{_SELECTION}.SelectFromModel", forest)

    return {name: partial(make, name) for name in ("sklearn", "sklearnex")[: 1 + HAS_INTELEX]}


_SELECTION = "sklearn.feature_selection"
_SK_LDA = "sklearn.discriminant_analysis.LinearDiscriminantAnalysis"
_ONCE = {"varied": (), "dtypes": ("float32",), "repeatable": False}
_CLASSIFY = ("transform", "predict")
_RBF = {"n_components": 5, "kernel": "rbf", "gamma": 0.1}
_SK = "sklearn.decomposition"

METHODS = {
    "scaler": Method(
        _ours("StandardScaler"), _peers("sklearn.preprocessing.StandardScaler"), _core("scaler")
    ),
    "PCA(5)": Method(
        _ours("PCA", n_components=5),
        partial(_pca_peers, 5),
        _core("pca", n_components=5),
        ("pca", "-k", "5"),
        varied=("tall", "medium"),
    ),
    "PCA()": Method(_ours("PCA"), partial(_pca_peers, None), varied=()),
    "SVD(5)": Method(
        _ours("TruncatedSVD", n_components=5),
        _svd_peers,
        _core("svd", n_components=5),
        ("svd", "-k", "5"),
    ),
    "KernelPCA(5)": Method(
        _ours("KernelPCA", **_RBF),
        _peers(f"{_SK}.KernelPCA", "eigen_solver", ("arpack", "dense"), **_RBF),
        _core("kernel_pca", **_RBF),
        shapes=_PAIRWISE,
        varied=("square",),
    ),
    "LDA": Method(
        _ours("LDA"),
        _lda_peers,
        _core("lda", supervised=True),
        ("lda",),
        _CLASSIFY,
        tuple(SHAPES),
        ("tall", "medium"),
    ),
    "GDA": Method(
        _ours("GDA"),
        lambda shape: {"KernelRidge": _kernel_ridge},
        _core("gda", supervised=True),
        ("gda",),
        ("predict",),
        _PAIRWISE,
        ("square",),
    ),
    "factors(3)": Method(
        _ours("FactorAnalysis", n_components=3),
        _peers(f"{_SK}.FactorAnalysis", n_components=3),
        _core("factor", n_components=3),
        ("fa", "-k", "3"),
        varied=("medium",),
    ),
    "VarianceThreshold": Method(
        _ours("VarianceThreshold"), _peers(f"{_SELECTION}.VarianceThreshold"), varied=()
    ),
    "SelectKBest(5)": Method(
        _ours("SelectKBest", k=5),
        _peers(f"{_SELECTION}.SelectKBest", k=5),
        shapes=("tiny", "tall", "wide", "classes"),
        varied=(),
    ),
    "forward(3)": _wrapper("SequentialFeatureSelector", ("tiny",), n_features_to_select=3),
    "RFE(3)": _wrapper("RFE", ("tiny", "medium"), n_features_to_select=3, step=0.1),
    "forest(30)": Method(
        _ours("ForestSelector", n_estimators=30),
        _forest_peers,
        verbs=(),
        shapes=("tiny", "medium"),
        **_ONCE,
    ),
    "TSNE": Method(
        _ours("TSNE"),
        _peers(f"sklearn{'ex' * HAS_INTELEX}.manifold.TSNE"),
        verbs=(),
        shapes=("tiny", "square"),
        **_ONCE,
    ),
    "UMAP": Method(
        _ours("UMAP"),
        _peers("umap.UMAP", optimizer="adam", compatibility_layout=False),
        verbs=(),
        shapes=("tiny", "square"),
        peer_compiles=True,
        labelled=False,
        **_ONCE,
    ),
}
