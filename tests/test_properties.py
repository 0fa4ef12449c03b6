"""What must hold for any table. Shapes share one bucket, so that examples do not compile."""

import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import jax
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.base import clone
from sklearn.preprocessing import FunctionTransformer
from threadpoolctl import threadpool_info, threadpool_limits

import jdimred
from jdimred import GDA, LDA, PCA, FactorAnalysis, KernelPCA, StandardScaler, TruncatedSVD
from jdimred._numerics.tuning import overrides
from jdimred._runtime import programs
from jdimred._tables import threads
from tests.helpers import close, labelled, signed_like, with_spectrum

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")
pytestmark = pytest.mark.filterwarnings("ignore:Heywood")

UNITLESS = {
    "scaler": StandardScaler(),
    "pca-standardised": PCA(2, standardize=True),
    "lda": LDA(),
    "factor": FactorAnalysis(),
}
CENTRED = UNITLESS | {
    "pca": PCA(2),
    "gda": GDA(),
    "kernel-pca": KernelPCA(2, kernel="rbf", gamma="scale"),
}
ALL = CENTRED | {"svd": TruncatedSVD()}
OTHERS = {
    "pca-em": PCA(1, missing="em"),
    "variance": jdimred.VarianceThreshold(),
    "vif": jdimred.VIFSelector(),
    "k-best": jdimred.SelectKBest(k=1),
    "forward": jdimred.SequentialFeatureSelector(n_features_to_select=1, cv=2),
    "rfe": jdimred.RFE(n_features_to_select=1),
}

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)
sizes = st.integers(40, 64)


def powers(low, high):
    return arrays(float, 5, elements=st.floats(low, high)).map(lambda exponents: 10**exponents)


def scores(estimator, x, y):
    return clone(estimator).fit_transform(x, y)


@pytest.mark.parametrize("name", ALL)
@given(generators, sizes)
def test_row_order_does_not_matter(name, rng, n_rows):
    (x, y), order = labelled(rng, n_rows), rng.permutation(n_rows)
    close(scores(ALL[name], x[order], y[order]), scores(ALL[name], x, y)[order], 1e-6)


@pytest.mark.parametrize("name", CENTRED)
@given(generators, sizes, powers(-3, 9))
def test_offsets_do_not_matter(name, rng, n_rows, offsets):
    x, y = labelled(rng, n_rows)
    moved = x + offsets
    close(scores(CENTRED[name], moved, y), scores(CENTRED[name], moved - offsets, y), 1e-5)


@pytest.mark.parametrize("name", UNITLESS)
@given(generators, sizes, powers(-100, 100))
def test_units_do_not_matter(name, rng, n_rows, units):
    x, y = labelled(rng, n_rows)
    found, expected = scores(UNITLESS[name], x * units, y), scores(UNITLESS[name], x, y)
    # The sign of an LDA axis follows its largest coefficient, which has units.
    close(signed_like(found, expected) if name == "lda" else found, expected, 1e-6)


@pytest.mark.parametrize("name", ["lda", "gda"])
@given(generators, st.lists(st.text("abé7 ", min_size=1), min_size=3, max_size=3, unique=True))
def test_label_names_do_not_matter(name, rng, names):
    (x, y), names = labelled(rng), np.array(names)
    renamed, plain = clone(ALL[name]).fit(x, names[y]), clone(ALL[name]).fit(x, y)
    assert np.array_equal(renamed.predict(x), names[plain.predict(x)])
    close(renamed.predict_proba(x), plain.predict_proba(x)[:, np.argsort(names)], 1e-7)


@given(generators, sizes, st.floats(0.1, 4))
def test_solvers_agree_on_orthonormal_axes(rng, n_rows, decay):
    variances = 10 ** (-decay * np.arange(5))
    x, axes = with_spectrum(rng, n_rows, 5, variances)
    for solver in ("covariance_eigh", "gram", "krylov", "full"):
        model = PCA(3, svd_solver=solver).fit(x)
        np.testing.assert_allclose(model.explained_variance_, variances[:3], 1e-6)
        close(model.components_ @ model.components_.T, np.eye(3), 1e-7)
        close(np.abs(model.components_ @ axes[:, :3]), np.eye(3), 1e-5)


@given(generators, sizes, st.floats(0.2, 2), st.floats(0, 3))
def test_float32_follows_float64_on_ill_conditioned_tables(rng, n_rows, decay, offset):
    x = with_spectrum(rng, n_rows, 5, 10 ** (-decay * np.arange(5)))[0]
    y = np.arange(n_rows) % 3
    x = (x + offset).astype(np.float32)
    for estimator, name in (
        (PCA(), "singular_values_"),
        (TruncatedSVD(5), "singular_values_"),
        (LDA(), "fisher_ratios_"),
    ):
        narrow, wide = (getattr(estimator.fit(table, y), name) for table in (x, x.astype(float)))
        np.testing.assert_allclose(narrow, wide, 5e-3)


@pytest.mark.parametrize("name", ALL | OTHERS)
@given(
    st.integers(0, 8).flatmap(
        lambda n: st.tuples(
            arrays(float, (n, 5), elements=st.sampled_from([0, 1, 1 + 1e-15, -3, 1e30, 1e-30])),
            arrays(int, n, elements=st.integers(0, 1)),
        )
    )
)
@pytest.mark.usually("^(scaler|pca|lda|factor)$")
def test_a_degenerate_table_gives_a_finite_result_or_an_error(name, data):
    outcome((ALL | OTHERS)[name], *data)


@pytest.mark.parametrize("name", ALL | OTHERS)
@pytest.mark.usually("^(?!pca-em|vif|forward|rfe)")
def test_one_column_and_none(name, rng):
    x, y = labelled(rng, 60, 1, 2)
    estimator = (ALL | OTHERS)[name]
    one = {"n_components": 1} if estimator.get_params().get("n_components") else {}
    found = outcome(clone(estimator).set_params(**one), x, y)
    if name not in ("factor", "forward", "gda", "kernel-pca"):
        close(abs(np.corrcoef(found[:, 0], x[:, 0])[0, 1]), 1.0)
    assert outcome(estimator, x[:, :0], y) is None


def excuses(x, y):
    """The messages that are true of this table."""
    (n_rows, n_features), counts = x.shape, np.unique(y, return_counts=True)[1]
    constant = np.ptp(x, axis=0) == 0 if n_rows else np.ones(n_features, bool)
    square = n_rows == n_features and np.array_equal(x, x.T)
    gaps = np.abs(np.diff(np.sort(x, axis=0), axis=0))
    true = {
        r"Found array with 0 (sample|feature)\(s\)": not x.size,
        r"X has 1 sample|n_samples=1\b": n_rows == 1,
        "at least 2 classes|At least 2 classes": counts.size
        and (len(counts) < 2 or counts.min() < 2),
        "more rows than classes": n_rows <= 2 * len(counts) + 1,
        "cannot be greater than the number of members": counts.max(initial=0) < 2,
        r"n_features=1\b": n_features == 1,
        "Nothing varies in column": constant.any(),
        "Every column of X is constant|No feature in X meets": constant.all(),
        "correlation or covariance matrix": square,
        "too large or too small to square": ((gaps > 1e150) | ((gaps > 0) & (gaps < 1e-150))).any(),
    }
    return [pattern for pattern, holds in true.items() if holds]


def outcome(estimator, x, y):
    """The finite scores, or None after an error that names a real fault of the table."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        try:
            found = scores(estimator, x, y)
        except ValueError as error:
            reason = str(error)
        else:
            assert len(found) == len(x)
            assert np.isfinite(found).all()
            return found
    assert any(re.search(pattern, reason) for pattern in excuses(x, y)), reason
    return None


@pytest.mark.parametrize("message", ["X has 1 sample(s).", "Nothing varies in column 0.", "rows"])
def test_an_error_that_is_not_true_of_the_table_is_caught(message, rng):
    def refuse(x):
        raise ValueError(message)

    with pytest.raises(AssertionError):
        outcome(FunctionTransformer(refuse), *labelled(rng))


@pytest.mark.parametrize(("n_rows", "names"), [(60, ALL), (12_000, ("pca", "lda"))])
@pytest.mark.usually("^60")
def test_threads_in_mixed_precisions_get_their_own_results(n_rows, names, rng):
    x, y = labelled(rng, n_rows, 5 if n_rows == 60 else 40)
    work = [(ALL[name], x.astype(dtype)) for name in names for dtype in ("f4", "f8")]
    expected, blas_threads = [scores(*pair, y) for pair in work], threadpool_info()
    changes = overrides.value

    def in_thread(pair):
        with overrides(changes):
            return scores(*pair, y)

    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(in_thread, work * 5))
    for a, b in zip(found, expected * 5, strict=True):
        assert a.dtype == b.dtype
        close(a, b, 100 * np.finfo(a.dtype).eps)
    assert threadpool_info() == blas_threads


def test_one_thread_may_end_the_blas_limit_that_another_began():
    def counts():
        return [one["num_threads"] for one in threadpool_info() if one["user_api"] == "blas"]

    with threadpool_limits(2), ThreadPoolExecutor(1) as other:
        usual = counts()
        hold = threads.serial_lapack(True)
        hold.__enter__()
        assert set(counts()) <= {1}
        other.submit(hold.__exit__).result()
        assert counts() == usual


def test_programs_of_fits_in_stages_are_released_and_the_users_are_kept(
    rng, monkeypatch, compilations, collect
):
    monkeypatch.setattr(programs, "_program", lru_cache(4)(programs._program.__wrapped__))
    users, counts = jax.jit(lambda x: x + 1), []
    users(1.0)
    for width in (2, 3, 4):
        StandardScaler().fit(rng.random((300_000, width)))
        collect()
        counts.append(len(jax.devices()[0].client.live_executables()))
    assert counts[2] <= counts[0]
    compilations.clear()
    users(2.0)
    assert not compilations
