"""The methods of the sweep over real tables, their peers, and what judges their answers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks.cases import HAS_INTELEX, construct

_DECOMPOSITION, _SELECTION = "sklearn.decomposition", "sklearn.feature_selection"
_LDA = "sklearn.discriminant_analysis.LinearDiscriminantAnalysis"


def variance(found, x, y):
    return float(np.var(found, axis=0, dtype=float).sum())


def agreement(found, x, y):
    """Accuracy, or R²."""
    found = np.asarray(found)
    if y.dtype.kind == "f":
        return 1 - float(np.mean((found.reshape(y.shape) - y) ** 2) / y.var())
    return float(np.mean((found.argmax(axis=1) if found.ndim > 1 else found) == y))


def likelihood(found, x, y):
    return float(np.mean(found))


def trust(found, x, y):
    return construct("jdimred.trustworthiness", x, found)


def has_classes(x, y):
    return y.dtype.kind != "f"


@dataclass(frozen=True)
class Method:
    """``ours`` and each of ``peers(x)`` make an estimator. A higher ``quality`` is better."""

    ours: Callable
    peers: Callable
    verb: str = "transform"
    quality: Callable = variance
    suits: Callable = lambda x, y: True
    most_rows: int | None = None
    command: str = ""


def _ours(name, *arguments, **settings):
    return partial(construct, f"jdimred.{name}", *arguments, **settings)


def _theirs(path, *arguments, **settings):
    return lambda x: {path.split(".")[0]: partial(construct, path, *arguments, **settings)}


def _each(path, setting, options, *arguments, **settings):
    make = partial(construct, path, *arguments, **settings)
    return {option: partial(make, **{setting: option}) for option in options}


def _pca(count, x):
    is_tall = len(x) > x.shape[1]
    solvers = ["covariance_eigh"] * is_tall + ["full"] * (x.size < 1e6) + ["arpack"] * (count == 3)
    found = _each(f"{_DECOMPOSITION}.PCA", "svd_solver", solvers, count)
    if HAS_INTELEX and is_tall:
        found |= _theirs("sklearnex.decomposition.PCA", count, svd_solver="covariance_eigh")(x)
    return found


def _lda(x):
    return _each(_LDA, "solver", ("lsqr", "svd") if len(x) > x.shape[1] else ("svd",))


def kernel_ridge(x):
    from sklearn.kernel_ridge import KernelRidge

    class OnIndicators(KernelRidge):
        def fit(self, x, y):
            self.gamma = 1 / x.var(axis=0).sum()
            return super().fit(x, np.eye(y.max() + 1, dtype=x.dtype)[y])

    return {"KernelRidge": partial(OnIndicators, alpha=0.1, kernel="rbf")}


def _kernel_pca(x):
    settings = {"kernel": "rbf", "gamma": 1 / x.var(axis=0).sum()}
    return _each(f"{_DECOMPOSITION}.KernelPCA", "eigen_solver", ("arpack",), 3, **settings)


def _qda(x):
    path = "sklearn.discriminant_analysis.QuadraticDiscriminantAnalysis"
    return _each(path, "solver", ("eigen",), shrinkage=0.1) | _each(
        path, "solver", ("svd",), reg_param=0.01
    )


def _pls(x):
    from ikpls.numpy import PLS

    class OfThree(PLS):
        def fit(self, x, y):
            super().fit(x, np.eye(y.max() + 1)[y] if has_classes(x, y) else y, 3)
            return self

        def predict(self, x):
            return super().predict(x, 3)

    return {f"ikpls {n}": partial(OfThree, n, scale_Y=False, dtype=x.dtype.type) for n in (1, 2)}


def _sparse_logistic(x):
    def make():
        model = construct(
            "sklearn.linear_model.LogisticRegression", l1_ratio=1, solver="saga", C=0.1
        )
        return construct(
            "sklearn.pipeline.make_pipeline",
            construct("sklearn.preprocessing.StandardScaler"),
            model,
        )

    return {"lasso": make}


def _wrapper(name, **settings):
    def theirs():
        return construct(f"{_SELECTION}.{name}", construct(_LDA, solver="lsqr"), **settings)

    def suits(x, y):
        return has_classes(x, y) and 4 <= x.shape[1] <= 64

    return Method(
        _ours(name, **settings), lambda x: {"sklearn": theirs}, suits=suits, quality=_kept
    )


def _kept(found, x, y):
    """The accuracy of the nearest class mean, on the standardised columns that were kept."""
    z = (found - found.mean(axis=0)) / (found.std(axis=0) + 1e-30)
    codes = np.unique(y, return_inverse=True)[1]
    means = np.array([z[codes == code].mean(axis=0) for code in range(codes.max() + 1)])
    return agreement(z @ means.T - np.sum(means**2, axis=1) / 2, x, codes)


def _forests(x):
    def make(package):
        forest = construct(f"{package}.ensemble.RandomForestClassifier", n_jobs=-1)
        return construct(f"{_SELECTION}.SelectFromModel", forest, threshold=-np.inf, max_features=3)

    return {name: partial(make, name) for name in ("sklearn", "sklearnex")[: 1 + HAS_INTELEX]}


def _is_tall(x, y):
    return len(x) > 2 * x.shape[1]


_CLASSIFY = {"verb": "predict", "quality": agreement, "suits": has_classes}
_MAP = {"verb": "fit_transform", "quality": trust, "most_rows": 3000}
_SVD = partial(_each, f"{_DECOMPOSITION}.TruncatedSVD", "algorithm", ("arpack", "randomized"), 3)
_UMAP = _theirs("umap.UMAP", optimizer="adam", compatibility_layout=False)
METHODS = {
    "scaler": Method(_ours("StandardScaler"), _theirs("sklearn.preprocessing.StandardScaler")),
    "PCA(3)": Method(_ours("PCA", 3), partial(_pca, 3), command="pca -k 3"),
    "PCA()": Method(_ours("PCA"), partial(_pca, None)),
    "SVD": Method(_ours("TruncatedSVD", 3), lambda x: _SVD()),
    "KernelPCA": Method(
        _ours("KernelPCA", 3, kernel="rbf", gamma="scale"), _kernel_pca, most_rows=4200
    ),
    "LDA": Method(_ours("LDA"), _lda, **_CLASSIFY, command="lda"),
    "GDA": Method(_ours("GDA"), kernel_ridge, **_CLASSIFY, most_rows=4200),
    "QDA": Method(
        _ours("QDA", shrinkage=0.1),
        _qda,
        **_CLASSIFY | {"suits": lambda x, y: has_classes(x, y) and _is_tall(x, y)},
    ),
    "SparseLDA": Method(_ours("SparseLDA"), _sparse_logistic, **_CLASSIFY, most_rows=500),
    "PLS": Method(
        _ours("PLSRegression", 3), _pls, "predict", agreement, lambda x, y: not has_classes(x, y)
    ),
    "PLSDA": Method(_ours("PLSDA", 3), _pls, **_CLASSIFY),
    "factors": Method(
        _ours("FactorAnalysis", 2),
        _theirs(f"{_DECOMPOSITION}.FactorAnalysis", 2),
        "score_samples",
        likelihood,
        lambda x, y: x.shape[1] > 4 and np.ptp(x[:7500], axis=0).all(),
        7500,
    ),
    "SelectKBest": Method(
        _ours("SelectKBest", k=3),
        _theirs(f"{_SELECTION}.SelectKBest", k=3),
        quality=_kept,
        suits=has_classes,
    ),
    "forward": _wrapper("SequentialFeatureSelector", n_features_to_select=3),
    "RFE": _wrapper("RFE", n_features_to_select=3),
    "forest": Method(
        _ours("ForestSelector", n_features_to_select=3),
        _forests,
        quality=_kept,
        suits=has_classes,
        most_rows=7500,
    ),
    "TSNE": Method(_ours("TSNE"), _theirs(f"sklearn{'ex' * HAS_INTELEX}.manifold.TSNE"), **_MAP),
    "UMAP": Method(_ours("UMAP"), _UMAP, **_MAP),
}
