"""What every estimator promises."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import jdimred
from jdimred import GDA, LDA, PCA, FactorAnalysis, KernelPCA, StandardScaler, TruncatedSVD
from jdimred._numerics.tuning import Tuning, current
from jdimred._runtime import programs
from tests.helpers import close, labelled

ESTIMATORS = {
    "scaler": StandardScaler(),
    "pca": PCA(),
    "svd": TruncatedSVD(),
    "kernel-pca": KernelPCA(2, kernel="rbf", gamma="scale"),
    "lda": LDA(),
    "gda": GDA(),
    "factor": FactorAnalysis(),
}
pytestmark = pytest.mark.filterwarnings("ignore:Heywood")


@pytest.fixture(params=ESTIMATORS)
def estimator(request):
    return clone(ESTIMATORS[request.param])


@pytest.fixture
def data(rng):
    return labelled(rng)


def named(x):
    return pd.DataFrame(x, columns=list("abcde"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usually("^(pca|lda)$")
def test_scikit_learn_checks(estimator):
    check_estimator(estimator)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["PLSRegression", "PLSDA", "CCA", "QDA", "SparseLDA"])
def test_scikit_learn_checks_of_the_supervised_family(name):
    check_estimator(getattr(jdimred, name)(*[1] * (name == "CCA")))


@pytest.mark.parametrize(
    ("given", "returned"),
    [("f8", "f8"), ("f4", "f4"), ("f2", "f4"), ("i4", "f8"), ("u1", "f8"), (">f4", "f4")],
)
def test_dtypes(estimator, data, given, returned):
    x, y = np.abs(data[0] * 8).round(), data[1]
    z = estimator.fit_transform(x.astype(given), y)
    assert (type(z), z.dtype, z.flags.writeable) == (np.ndarray, returned, True)
    close(z, clone(estimator).fit_transform(x, y), 1e-3 if returned == "f4" else 1e-12)
    assert estimator.transform(x).dtype == np.float64
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_jax_in_gives_jax_out_and_pickles(estimator, data, dtype):
    x, y = data
    with jax.enable_x64():
        on_device = jnp.asarray(x, dtype)
    z = estimator.fit_transform(on_device, jnp.asarray(y))
    assert isinstance(z, jax.Array)
    assert (z.dtype, z.devices()) == (dtype, on_device.devices())
    tolerance = 1e-3 if dtype == np.float32 else 1e-9
    close(z, clone(estimator).fit_transform(x, y), tolerance)
    close(pickle.loads(pickle.dumps(estimator)).transform(x), z, tolerance)
    if hasattr(estimator, "predict"):
        assert isinstance(estimator.predict(on_device), jax.Array)
        assert isinstance(estimator.fisher_ratios_, jax.Array)


def test_a_gpu_tensor_enters_by_dlpack(data):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available() or current().on_host:
        pytest.skip("needs a GPU")
    x, y = (torch.as_tensor(part, device="cuda") for part in data)
    z = LDA().fit(x, y).transform(x)
    assert isinstance(z, np.ndarray)
    close(z, LDA().fit_transform(*data))


def test_a_fitted_estimator_works_under_jit(data):
    model = PCA(2).fit(data[0].astype(np.float32))
    close(jax.jit(model.transform)(data[0]), model.transform(data[0]), 1e-5)


def test_the_model_does_not_share_the_callers_memory(estimator, data):
    x, y = data
    table = x.copy()
    before = estimator.fit(table, y).transform(x)
    table[:] = 0
    assert np.array_equal(estimator.transform(x), before)


def test_column_names(estimator, data):
    x, y = named(data[0]), data[1]
    z = estimator.set_output(transform="pandas").fit_transform(x, y)
    assert list(estimator.feature_names_in_) == list("abcde")
    assert list(z.columns) == list(estimator.get_feature_names_out())
    with pytest.raises(ValueError, match="same order"):
        estimator.transform(x[list("edcba")])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_gap_is_named_and_a_failed_fit_changes_nothing(estimator, data, bad):
    x, y = named(data[0].copy()), data[1]
    bad = -np.inf if isinstance(estimator, StandardScaler) and np.isnan(bad) else bad
    before = estimator.fit(x, y).transform(x)
    gappy = x.copy()
    gappy.loc[7, "c"] = bad
    for call in (lambda: estimator.fit(gappy, y), lambda: estimator.transform(gappy)):
        with pytest.raises(ValueError, match="column 'c', first in row 7"):
            call()
    assert np.array_equal(estimator.transform(x), before)
    kept = np.arange(60) != 7
    weighted = estimator.fit(gappy, y, sample_weight=kept).transform(x)
    close(weighted, estimator.fit(x[kept], y[kept]).transform(x))


def test_a_column_that_its_dtype_cannot_resolve_is_named(estimator, data):
    x = named((data[0] + [0, 0, 0, 3e7, 0]).astype(np.float32))
    with pytest.warns(UserWarning, match="column 'd' is only a few rounding steps"):
        estimator.fit(x, data[1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: PCA().fit(x, sample_weight=np.full(60, 1 / 60)), "sums to 1.*rescale"),
        (lambda x, y: PCA().fit(x, sample_weight=y - 1), "not negative"),
        (lambda x, y: PCA().fit(x[:1]), "1 sample"),
        (lambda x, y: PCA(6).fit(x), "n_features=5"),
        (lambda x, y: PCA(1.5).fit(x), "share of the variance"),
        (lambda x, y: PCA(svd_solver="qr").fit(x), "svd_solver must be one of"),
        (lambda x, y: PCA().fit((x * 1e25).astype("f4")), "too large or too small"),
        (lambda x, y: PCA().fit(named(x).assign(c="text")), r"\['c'\] do not hold numbers"),
        (lambda x, y: PCA().fit(np.ma.masked_greater(x, 7)), "NaN"),
        (lambda x, y: LDA().fit(x, 0 * y), "at least 2 classes"),
        (lambda x, y: LDA().fit(x[:3], [0, 1, 2]), "more rows than classes"),
        (lambda x, y: LDA().fit(x, x[:, 0]), "continuous"),
        (lambda x, y: LDA().fit(x, [None] + ["a", "b"] * 29 + ["a"]), "missing label.*row 0"),
        (lambda x, y: LDA().fit(x, pd.array([pd.NA, *map(str, y[1:])])), "missing label"),
        (lambda x, y: LDA().fit(x, y).predict(x * np.nan), "NaN"),
        (lambda x, y: LDA(3).fit(x, y), "n_components must be from 1"),
        (lambda x, y: LDA(shrinkage=2).fit(x, y), "shrinkage"),
        (lambda x, y: LDA(priors=[1, 1]).fit(x, y), "priors must be 3"),
        (lambda x, y: LDA(priors=[1, 0, 0]).fit(x, y), "positive prior"),
        (lambda x, y: GDA(gamma=0).fit(x, y), "gamma"),
        (lambda x, y: GDA(kernel="sigmoid").fit(x, y), "kernel"),
    ],
)
def test_bad_input_gets_a_clear_error(call, message, data):
    with pytest.raises(ValueError, match=message):
        call(*data)


def test_attributes_need_a_fit():
    assert not hasattr(PCA(), "components_")
    with pytest.raises(NotFittedError):
        LDA().predict(np.ones((2, 2)))


def test_a_constant_table_gives_the_priors(data):
    for model in (LDA(), GDA()):
        model.fit(np.ones((60, 5)), data[1] == 0)
        close(model.predict_proba(data[0][:1]), [[2 / 3, 1 / 3]])


def test_pipeline_and_grid_search(data):
    x, y = data[0], np.array(["a", "b", "c"])[data[1]]
    pipeline = make_pipeline(StandardScaler(), PCA(4), LDA())
    grid = {"lineardiscriminantanalysis__shrinkage": [0.1, 0.9]}
    assert GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(x, y).best_score_ > 0.9


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        (PCA(2), np.geomspace(60, 100_000, 200)),
        (LDA(), np.geomspace(60, 100_000, 200)),
        (GDA(), np.linspace(20, 1000, 200)),
    ],
    ids=["pca", "lda", "gda"],
)
@pytest.mark.usually("pca")
def test_200_row_counts_compile_at_most_25_programs(model, sizes, rng, used, tuned):
    tuned(min_rows=Tuning().min_rows)
    x, y = labelled(rng, 100_000, 23)
    assert len(set(sizes.astype(int))) == 200
    for size in sizes.astype(int):
        model.fit(x[:size], y[:size]).transform(x[:size])
    assert 0 < len(used) <= 25


def test_old_programs_are_freed(monkeypatch, rng, collect):
    monkeypatch.setattr(programs, "_program", lru_cache(2)(programs._program.__wrapped__))
    live = []
    for n_features in range(31, 37):
        StandardScaler().fit(rng.standard_normal((9, n_features)))
        collect()
        live.append(len(jax.devices()[0].client.live_executables()))
    assert live[-1] <= live[1]


def test_threads_in_mixed_precisions(data, tuned):
    tuned(min_columns=Tuning().min_columns)  # As in the other threads.
    tables = [data[0].astype(dtype) for dtype in ("f4", "f8")] * 8
    expected = [LDA().fit_transform(x, data[1]) for x in tables]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: LDA().fit_transform(x, data[1]), tables))
    assert all(np.array_equal(a, b) for a, b in zip(found, expected, strict=True))


def test_a_device_without_float64_centres_on_the_host(estimator, data, tuned):
    offset = 0 if isinstance(estimator, TruncatedSVD) else 1e9
    x, y = data[0] + offset, data[1]
    expected = estimator.fit_transform(x, y)
    is_invertible = hasattr(estimator, "inverse_transform") and not isinstance(estimator, KernelPCA)
    restored = estimator.inverse_transform(expected) if is_invertible else None
    tuned(has_float64=False)
    z = estimator.fit_transform(x, y)
    assert z.dtype == np.float64
    assert not np.allclose(z, expected, rtol=0, atol=1e-12)
    close(z, expected, 1e-3)
    if is_invertible:
        close(estimator.inverse_transform(z) - offset, restored - offset, 1e-4)
