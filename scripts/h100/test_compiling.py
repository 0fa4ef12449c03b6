"""Every program that the estimators, `Batched` and the experiments call compiles, and repeats."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone

import jdimred
from benchmarks import data
from jdimred import GDA, LDA, PCA, TSNE, UMAP, Batched, FactorAnalysis, ForestSelector
from jdimred._tables.placement import round_up
from jdimred.cli.tuner import trials
from jdimred.estimators._base import ESTIMATORS
from scripts.h100.recorder import recording

pytestmark = pytest.mark.filterwarnings("ignore")
exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)

X, Y = data.classes(300, 12, 3)
_SETTINGS = {
    "TSNE": {"max_iter": 10},
    "CCA": {"n_components": 1},
    "UMAP": {"n_epochs": 10},
    "KernelPCA": {"n_components": 2, "kernel": "rbf"},
    "FactorAnalysis": {"n_components": 2, "rotation": "oblimin"},
    "ForestSelector": {"n_estimators": 4, "threshold": 0.0},
    "SequentialFeatureSelector": {"n_features_to_select": 2},
}
EVERY = [
    cls(**_SETTINGS.get(cls.__name__, {}))
    for cls in dict.fromkeys(getattr(jdimred, name) for name in jdimred.__all__)
    if cls in ESTIMATORS.values()
]
# Their fits are driven by what their programs return.
_SEARCHES = ("RFE", "SequentialFeatureSelector")


def float_scatter_adds(compiled):
    """They add in no fixed order, and so would not repeat."""
    text = compiled.as_text()
    reducers = re.findall(r"= f\d+\[.* scatter\(.*to_apply=(%[\w.\-]+)", text)
    bodies = (
        re.search(rf"^{re.escape(name)} \(.*?^\}}", text, re.M | re.S)[0] for name in reducers
    )
    return [body for body in bodies if " add(" in body]


def compiles(action, mode="dry", repeats=True):
    with recording(mode) as calls:
        action()
    assert calls
    assert not [call.name for call in calls if repeats and float_scatter_adds(call.compiled)]


def test_a_float_scatter_add_is_found():
    with pytest.raises(AssertionError):
        compiles(lambda: jdimred._runtime.programs.call(lambda x: x.at[Y].add(x), X))


@pytest.mark.parametrize("estimator", EVERY, ids=lambda one: type(one).__name__)
def test_an_estimator(estimator):
    def use():
        fitted = estimator.fit(X, Y)
        for verb in {"transform", "predict", "predict_proba", "score_samples"} & {*dir(fitted)}:
            getattr(fitted, verb)(X)

    # With no speculation, the program has all its branches.
    with jdimred.tuning(speculative_cells=0):
        compiles(use, "run" if type(estimator).__name__ in _SEARCHES else "dry")


@pytest.mark.parametrize(
    "estimator", [one for one in EVERY if not one._fits_alone], ids=lambda one: type(one).__name__
)
def test_a_batch(estimator):
    compiles(lambda: Batched(estimator).fit(X.reshape(3, 100, 12), Y.reshape(3, 100)))


_TALL = data.classes(70_000, 130, 3)
_SPARSE = data.documents(3000, 5000, 0.01, 3)
_GAPPY = np.where(X > 1.8, np.nan, X)
_OTHERS = {
    "cross_validate": lambda: jdimred.cross_validate(LDA(), X, Y, grid={"shrinkage": [0.1, 0.2]}),
    "leave_one_out": lambda: jdimred.cross_validate(LDA(), X, Y, "loo"),
    "permutation_test": lambda: jdimred.permutation_test(GDA(), X, Y, 3),
    "bootstrap": lambda: jdimred.bootstrap(PCA(2), X, n_resamples=8),
    "stream": lambda: PCA(2).partial_fit(X).partial_fit(X).components_,
    "quality": lambda: jdimred.trustworthiness(X, X[:, :2]),
    "windows": lambda: LDA().fit(*_TALL).predict(_TALL[0]),
    "float64": lambda: PCA(2).fit(X.astype(float)),
}
_REALLY_RUN = {
    "sparse": lambda: PCA(2).fit(sparse.csr_array(_SPARSE[0])),
    "parallel_analysis": lambda: jdimred.parallel_analysis(X),
}
_RARER = {
    "sparse_lda": lambda: LDA().fit(*_SPARSE),
    "em": lambda: PCA(2, missing="em").fit(_GAPPY),
    "pairwise": lambda: FactorAnalysis(missing="pairwise").fit(_GAPPY),
    "wide": lambda: [one.fit(_TALL[0][:60], Y[:60]) for one in (PCA(2), LDA(), FactorAnalysis())],
    "landmarks": lambda: GDA(n_landmarks=100).fit(*_TALL),
    "control_limits": lambda: jdimred.control_limits(PCA(2), X),
}


@pytest.mark.parametrize("name", [*_OTHERS, *_REALLY_RUN, *map(exhaustive, _RARER)])
def test_other_work(name):
    # JAX's sparse products are such scatter-adds.
    mode, repeats = "dry" if name in _OTHERS else "run", "sparse" not in name
    compiles((_OTHERS | _REALLY_RUN | _RARER)[name], mode, repeats)


# `test_an_estimator` and the budgets have a bucket below and one above these.
_BUCKETS = sorted({round_up(int(size), 2) for size in np.geomspace(700, 70_000, 20)})
_BY_BUCKET = [one for one in EVERY if isinstance(one, TSNE | UMAP | ForestSelector)]


@pytest.mark.parametrize(
    ("estimator", "n_rows"),
    [
        (pytest.param if n_rows == 2048 and not isinstance(one, TSNE) else exhaustive)(one, n_rows)
        for one in _BY_BUCKET
        for n_rows in _BUCKETS
    ],
    ids=lambda value: str(value).partition("(")[0],
)
def test_a_row_bucket(estimator, n_rows):
    compiles(lambda: clone(estimator).fit(_TALL[0][:n_rows, :12], _TALL[1][:n_rows]))


def test_the_tuners_candidates():
    candidates = {trial.field: trial.candidates[-1] for trial in trials("gpu")}
    with jdimred.tuning(**candidates):
        compiles(lambda: LDA().fit(jax.device_put(_TALL[0]), _TALL[1]))
