import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from jdimred import GDA, LDA, PCA, Batched, FactorAnalysis, KernelPCA, StandardScaler
from jdimred._runtime import method
from jdimred.core import moments
from jdimred.estimators import _streams
from tests.helpers import close, labelled

ESTIMATORS = {"scaler": StandardScaler(), "pca": PCA(), "lda": LDA(), "factor": FactorAnalysis()}
CHUNKS = (slice(41, 60), slice(0, 1), slice(20, 41), slice(1, 20))
pytestmark = pytest.mark.filterwarnings("ignore:.*Heywood")


@pytest.fixture(params=ESTIMATORS)
def estimator(request):
    return clone(ESTIMATORS[request.param])


@pytest.fixture
def data(rng):
    """Far from the origin, and sorted by class so that each chunk lacks some."""
    x, y = labelled(rng)
    order = np.argsort(y)
    return x[order] + 1e6, np.array(["a", "bb", "ccc"])[y[order]]


def test_chunks_equal_one_fit(estimator, data, rng):
    (x, y), weights = data, rng.integers(0, 3, 60)
    weights[0] = 0
    for chunk in CHUNKS:
        estimator = pickle.loads(pickle.dumps(estimator))
        estimator.partial_fit(x[chunk], y[chunk], sample_weight=weights[chunk])
    assert "model_" not in vars(estimator)
    close(estimator.transform(x), clone(estimator).fit(x, y, weights).transform(x), 1e-7)


def test_a_stream_goes_on_after_use_and_after_fit(estimator, data):
    x, y = data
    expected = clone(estimator).fit_transform(x, y)
    for start in (estimator.partial_fit, estimator.fit):
        start(x[::2], y[::2]).transform(x)
        close(estimator.partial_fit(x[1::2], y[1::2]).transform(x), expected, 1e-7)


def test_a_bad_chunk_changes_nothing(estimator, data):
    x, y = pd.DataFrame(data[0], columns=list("abcde")), data[1]
    before = estimator.partial_fit(x, y).transform(x)
    for bad, weights, reason in (
        (x.assign(b=np.inf), None, "column 'b'"),
        (x[list("abced")], None, "same order"),
        (x, -np.ones(60), "not negative"),
    ):
        with pytest.raises(ValueError, match=reason):
            estimator.partial_fit(bad, np.full(60, "new"), sample_weight=weights)
    close(estimator.partial_fit(x, y, sample_weight=0).transform(x), before, 1e-12)


@pytest.mark.usually("pca")
def test_batches_stream(estimator, data, rng):
    xs, y = np.stack([data[0], data[0] + rng.standard_normal((60, 5))]), data[1]
    batch = Batched(estimator)
    for chunk in CHUNKS:
        batch.partial_fit(xs[:, chunk], y[chunk])
    with pytest.warns(UserWarning, match="1 of 2 datasets had their chunk refused"):
        batch.partial_fit([xs[0, :7], xs[1, :3] * np.inf], [y[:7], y[:3]])
    rows = [np.r_[:60, :7], np.r_[:60]]
    expected = [estimator.fit(x[own], y[own]).transform(x) for x, own in zip(xs, rows, strict=True)]
    close(batch.transform(xs), expected, 1e-7)
    close(batch[1].transform(xs[1]), expected[1], 1e-7)


def test_a_batch_goes_on_after_fit_and_a_member_can_fail(data):
    xs, y = np.stack([data[0], data[0][::-1]]), data[1]
    batch = Batched(LDA()).fit(xs[:, ::2], y[::2]).partial_fit(xs[:, 1::2], y[1::2])
    close(batch.scalings_, Batched(LDA()).fit(xs, y).scalings_, 1e-7)
    batch = Batched(LDA()).partial_fit(xs, [y, np.full(60, "a")])
    with pytest.warns(UserWarning, match="only one class"):
        assert batch.failed_.tolist() == [1]


def test_classes(data):
    x, y = data
    stream = LDA().partial_fit(x[:10], y[:10])
    with pytest.raises(ValueError, match="only one class"):
        stream.predict(x)
    with pytest.raises(ValueError, match="different types"):
        stream.partial_fit(x, np.arange(60) % 2)
    named = LDA().partial_fit(x, y, classes=["a", "bb", "ccc", "d"])
    close(named.predict_proba(x), np.c_[LDA().fit(x, y).predict_proba(x), np.zeros(60)], 1e-7)
    with pytest.raises(ValueError, match=r"\['e'\], which are not among"):
        named.partial_fit(x[:1], ["e"])


def test_the_scaler_streams_gaps(data):
    x = data[0].copy()
    x[:30, 1] = x[5, 2] = np.nan
    scaler = StandardScaler().partial_fit(x[:30])
    with pytest.raises(ValueError, match="only missing values in column 1"):
        scaler.transform(x)
    close(scaler.partial_fit(x[30:]).scale_, np.nanstd(x, axis=0), 1e-9)


@pytest.mark.parametrize(("n_rows", "least"), [(30, 1e-4), (30_000, 1e-4), (30_000, 1)])
def test_float32_chunks_resolve_what_a_fit_does(n_rows, least, rng):
    scales, rotation = [1, 1, 1, least**0.5, least], np.linalg.qr(rng.random((5, 5)))[0]
    x = (rng.standard_normal((2 * n_rows, 5)) * scales @ rotation).astype("f4")
    stream = PCA().partial_fit(x[:n_rows]).partial_fit(x[n_rows:])
    assert stream.transform(x).dtype == stream.components_.dtype == np.float32
    exact = np.linalg.eigvalsh(np.cov(x.T, dtype=float))[::-1]
    np.testing.assert_allclose(stream.explained_variance_, exact, 1e-5)


def test_what_a_stream_cannot_resolve_is_zero_and_said(rng):
    x = rng.standard_normal((60, 5)) * [1, 1, 1, 1, 1e-7]
    with pytest.warns(UserWarning, match="after the first 4 are zero"):
        assert not PCA().partial_fit(x).components_[4].any()
    wide = PCA(2).partial_fit(x[:4])
    close(wide.noise_variance_, PCA(2).fit(x[:4]).noise_variance_)


def test_a_truncated_fit_cannot_go_on(data):
    with pytest.raises(ValueError, match="cannot continue"):
        PCA(2).fit(data[0]).partial_fit(data[0])
    assert not hasattr(PCA(2, missing="em"), "partial_fit")


def test_very_many_rows_stream_by_themselves(estimator, data, monkeypatch, tmp_path):
    x, y = data
    expected = clone(estimator).fit_transform(x, y)
    monkeypatch.setattr(_streams, "_MAX_ROWS_AT_ONCE", 50)
    monkeypatch.setattr(_streams, "_CHUNK_ROWS", 16)
    np.save(tmp_path / "x.npy", x)
    close(estimator.fit_transform(np.load(tmp_path / "x.npy", mmap_mode="r"), y), expected, 1e-7)
    x[35, 0] = np.inf
    with pytest.raises(ValueError, match=r"from row 32: .* first in row 3\b"):
        estimator.fit(x, y)


@pytest.mark.parametrize(
    ("estimator", "shape", "advice"),
    [
        (PCA(), (10**6, 10**6), "small count"),
        (LDA(), (10**6, 10**6), "Reduce the columns"),
        (FactorAnalysis(), (10**6, 10**6), "fewer columns"),
        (GDA(n_landmarks=900_000), (10**6, 2), "smaller n_landmarks"),
        (KernelPCA(2, n_landmarks=900_000), (10**6, 2), "smaller n_landmarks"),
    ],
    ids=str,
)
def test_what_cannot_fit_is_refused_with_its_size(estimator, shape, advice):
    x = np.broadcast_to(np.float32(1), shape)
    with pytest.raises(MemoryError, match=rf"at least 1\d,\d\d\d\.\d GB .* {advice}"):
        estimator.fit(x, np.arange(len(x)) % 2)


def test_batches_and_streams_are_refused_too(monkeypatch, data):
    monkeypatch.setattr(method, "capacity", lambda: 100)
    for attempt in (PCA().partial_fit, lambda x: Batched(PCA()).fit([x, x])):
        with pytest.raises(MemoryError, match="5 x 5"):
            attempt(data[0])


def test_a_refit_that_does_not_fit_in_memory_is_said(monkeypatch, rng):
    x = (rng.standard_normal((60, 5)) * [1, 1, 1, 1, 1e-4]).astype("f4")
    monkeypatch.setattr(method, "capacity", lambda: 600)
    with pytest.warns(UserWarning, match="does not fit in memory"):
        PCA().fit(x)


def test_moments_in_a_training_loop_fade_and_skip_a_bad_batch(rng):
    xs = rng.standard_normal((5, 12, 3)).astype(np.float32) + 100
    xs[2, 0, 0] = np.inf

    def step(carried, x):
        return moments.update(carried, x, decay=0.5, skip_non_finite=True), None

    found = jax.lax.scan(step, moments.empty(3), xs)[0]
    x, weights = np.vstack(xs[[0, 1, 3, 4]]), np.repeat([0.125, 0.25, 0.5, 1], 12)
    assert found.status == 0
    close(found.scatter / found.counts, np.cov(x.T, aweights=weights, ddof=0), 1e-5)
