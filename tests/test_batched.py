import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline

from jdimred import GDA, LDA, PCA, Batched, FactorAnalysis, StandardScaler
from tests.helpers import close, labelled

ESTIMATORS = {
    "scaler": (StandardScaler(), "scale_"),
    "pca": (PCA(2, whiten=True), "loadings_"),
    "lda": (LDA(), "coef_"),
    "gda": (GDA(), "centroids_"),
    "factor": (FactorAnalysis(), "components_"),
}


def datasets(rng, sizes, n_features=5):
    return map(list, zip(*(labelled(rng, size, n_features) for size in sizes), strict=True))


@pytest.mark.filterwarnings("ignore:.*Heywood")
@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("form", ["stacked", "ragged", "device"])
@pytest.mark.usually("stacked-(pca|lda)|ragged-(pca|lda)")
def test_equals_a_loop(name, form, rng):
    estimator, attribute = ESTIMATORS[name]
    xs, ys = datasets(
        rng, [240, 256, 300, 235, 250] if form == "ragged" else [250 + 6 * (form == "device")] * 8
    )
    weights = [rng.uniform(1, 2, len(y)) for y in ys]
    given = xs if form == "ragged" else np.stack(xs)
    if form == "device":
        with jax.enable_x64():
            given = jnp.asarray(given)
    batch = Batched(estimator).fit(given, ys, weights)
    assert (len(batch), batch.failed_.size) == (len(xs), 0)
    singles = [clone(estimator).fit(*member) for member in zip(xs, ys, weights, strict=True)]
    close(getattr(batch, attribute), [getattr(single, attribute) for single in singles])
    assert isinstance(getattr(batch, attribute), jax.Array) == (form == "device")
    for method in ("transform", "predict_proba", "decision_function", "predict", "score_samples"):
        assert hasattr(batch, method) == hasattr(estimator, method)
        if hasattr(estimator, method):
            results = getattr(batch, method)(given)
            assert isinstance(results, type(given))
            results = results if form == "ragged" else np.asarray(results)
            for result, single, x in zip(results, singles, xs, strict=True):
                close(result, getattr(single, method)(x))
    restored = pickle.loads(pickle.dumps(batch))
    for member in (batch[-1], restored[len(xs) - 1]):
        assert type(member) is type(estimator)
        close(member.transform(xs[0]), singles[-1].transform(xs[0]))


def test_many_chunks_with_shared_labels(rng):
    y = np.array(["a", "b", "c"])[np.arange(200) % 3]
    xs = rng.standard_normal((300, 200, 20), np.float32) + (y == "a")[:, None]
    batch = Batched(LDA()).fit(xs, y)
    scores, z = batch.score(xs, y), batch.transform(xs)
    for index in (0, 150, 299):
        single = LDA().fit(xs[index], y)
        close(z[index], single.transform(xs[index]), 1e-4)
        close(scores[index], single.score(xs[index], y))


def test_bad_members_cost_one_warning_and_their_own_results(rng):
    xs, ys = datasets(rng, [40] * 8)
    xs[1] = np.where(np.arange(5) == 3, np.nan, xs[1])
    ys[2], xs[3], ys[4] = 0 * ys[2], xs[3][:, 0], ys[4][:-1]
    xs[5], xs[6] = [["text"] * 5] * 40, xs[6][:0]
    with pytest.warns(UserWarning, match="6 of 8 datasets.*Dataset 1.*column 3") as caught:
        batch = Batched(LDA()).fit(iter(xs), ys)
    assert len(caught) == 1
    assert batch.failed_.tolist() == [1, 2, 3, 4, 5, 6]
    assert "one class" in batch.errors_[2]
    assert np.isnan(batch.scalings_[1:7]).all()
    close(batch.scalings_[7], LDA().fit(xs[7], ys[7]).scalings_)
    assert np.isnan(batch.transform(xs)[1]).all()
    assert batch.predict(xs)[2].mask.all()
    assert np.isnan(batch.score(xs, ys)).tolist() == [False] + [True] * 6 + [False]
    with pytest.raises(ValueError, match="Dataset 3 could not be fitted: Expected 2D"):
        batch[3]


def test_a_gap_at_prediction_costs_only_its_row(rng):
    xs, ys = map(np.stack, datasets(rng, [41] * 5))
    batch = Batched(LDA()).fit(xs, ys)
    xs[2, 7, 1] = np.nan
    with pytest.warns(UserWarning, match="Dataset 2.*column 1, first in row 7"):
        labels = batch.predict(xs)
    assert np.argwhere(labels.mask).tolist() == [[2, 7]]


@pytest.mark.parametrize("estimator", [LDA(), GDA()], ids=str)
def test_a_member_may_lack_a_class(estimator, rng):
    xs, ys = datasets(rng, [60, 60])
    xs[1], ys[1] = xs[1][ys[1] != 1], ys[1][ys[1] != 1]
    batch = Batched(estimator).fit(xs, ys)
    probabilities = batch.predict_proba(xs)[1]
    assert batch.rank_.tolist() == [2, 1]
    assert not probabilities[:, 1].any()
    close(probabilities[:, [0, 2]], clone(estimator).fit(xs[1], ys[1]).predict_proba(xs[1]))
    close(batch[1].predict_proba(xs[1]), probabilities[:, [0, 2]])


def test_each_member_keeps_its_own_share_of_the_variance(rng):
    xs = rng.standard_normal((2, 50, 6)) * np.array([[9, 1, 1, 1, 1, 1], [1] * 6])[:, None]
    batch = Batched(PCA(0.9)).fit(xs)
    singles = [PCA(0.9).fit(x) for x in xs]
    assert batch.n_components_.tolist() == [one.n_components_ for one in singles] == [1, 5]
    assert not batch.components_[0, 1:].any()
    for given in (xs, list(xs)):
        restored = batch.inverse_transform(batch.transform(given))
        close(restored[0], singles[0].inverse_transform(singles[0].transform(xs[0])))


def test_only_the_members_that_need_it_are_refitted(rng):
    xs = rng.standard_normal((3, 50, 3)).astype(np.float32)
    xs[1] = xs[1] * [1, 1, 1e-4] @ np.linalg.qr(rng.standard_normal((3, 3)))[0]
    batch = Batched(PCA()).fit(xs)
    exact = np.linalg.svd(xs - xs.mean(1, keepdims=True, dtype=float), compute_uv=False)
    np.testing.assert_allclose(batch.singular_values_, exact, rtol=1e-4)
    assert batch.singular_values_.dtype == batch.transform(xs).dtype == np.float32


@pytest.mark.exhaustive
def test_wide_and_tall_members_together(rng):
    xs, ys = datasets(rng, [12, 100], 40)
    batch = Batched(LDA()).fit(xs, ys)
    close(batch.covariance_, [LDA().fit(x, y).covariance_ for x, y in zip(xs, ys, strict=True)])


def test_members_large_enough_to_be_read_in_windows(rng, tuned):
    tuned(window_bytes=1)
    xs, ys = datasets(rng, [700, 600], 9)
    z = Batched(LDA()).fit_transform(xs, ys)
    close(z[1], LDA().fit_transform(xs[1], ys[1]))


def test_ragged_precomputed_kernels(rng):
    xs, ys = datasets(rng, [40, 50])
    kernels = [rbf_kernel(x, gamma=0.1) for x in xs]
    batch = Batched(GDA(kernel="precomputed")).fit(kernels, ys)
    expected = GDA(gamma=0.1).fit_transform(xs[1], ys[1])
    close(batch.transform(kernels)[1], expected)
    close(batch[1].transform(kernels[1]), expected)


def test_tables_of_any_width_names_and_labels_keep_their_keys(rng):
    (a, a_y), (b, b_y) = labelled(rng), labelled(rng, 50, 3, 2)
    xs = {"a": pd.DataFrame(a, columns=list("abcde")), "b": pd.DataFrame(b, columns=list("zyx"))}
    ys = {"b": np.array(["no", "yes"])[b_y], "a": a_y}
    batch = Batched(LDA()).fit(xs, ys)
    for key, found in batch.predict_proba(xs).items():
        own = LDA().fit(xs[key], ys[key])
        close(found, own.predict_proba(xs[key]))
        assert batch[key].classes_.tolist() == own.classes_.tolist()
        assert list(batch[key].feature_names_in_) == list(xs[key])


def test_a_pipeline_along_two_axes_applied_to_one_table(rng):
    xs, ys = map(np.stack, datasets(rng, [250] * 8))
    pipeline = make_pipeline(PCA(2, whiten=True), LDA())
    batch = Batched(pipeline).fit(xs.reshape(2, 4, 250, 5), ys.reshape(2, 4, 250))
    expected = clone(pipeline).fit(xs[6], ys[6]).predict_proba(xs[0])
    close(batch.predict_proba(xs[0])[1, 2], expected)
    close(batch[1, 2].predict_proba(xs[0]), expected)


@pytest.mark.parametrize("align", ["first", "previous"])
def test_aligned_axes_never_flip(align, rng):
    series = rng.standard_normal((400, 3)) * [3, 2, 1] @ [[1, 1, 0], [1, -1, 0], [0, 0, 1]]
    windows = np.lib.stride_tricks.sliding_window_view(series, 100, axis=0).mT
    plain, aligned = (Batched(PCA(2), own).fit(windows) for own in (None, align))
    steps = [np.vecdot(own.components_[1:], own.components_[:-1]) for own in (plain, aligned)]
    assert steps[0].min() < -0.9 < 0.9 < steps[1].min()
    close(*(own.inverse_transform(own.transform(windows)) for own in (plain, aligned)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda xs: Batched(PCA(2)).fit(xs[0]), "For one table"),
        (lambda xs: Batched(PCA(2)).fit([]), "empty"),
        (lambda xs: Batched(PCA(2)).fit(xs * np.nan), "No dataset could be fitted"),
        (lambda xs: Batched(PCA(-1)).fit(list(xs)), "n_components"),
        (lambda xs: Batched(PCA(2)).fit(xs).transform(xs[:2]), "Got 2 datasets"),
        (lambda xs: Batched(LDA()).fit(xs), "requires ys"),
        (lambda xs: Batched(LDA()).fit(xs, np.zeros((2, 41))), "2 entries"),
    ],
)
def test_a_bad_call_raises(call, message, rng):
    with pytest.raises(ValueError, match=message):
        call(rng.standard_normal((5, 41, 5)))
