import numpy as np
import pandas as pd
import pytest

from benchmarks.data import questionnaires
from jdimred import GDA, LDA, PCA, Batched, FactorAnalysis, bootstrap
from jdimred.experiments._bootstrap import refits
from tests.helpers import close, labelled

pytestmark = pytest.mark.filterwarnings("ignore:.*Heywood")


def coverage(results, name, truth):
    covered = []
    for result in results:
        low, high = result.intervals[name]
        target = (
            truth * np.sign(np.sum(truth * result.estimates[name], axis=0))
            if truth.ndim > 1
            else truth
        )
        covered.append((low <= target) & (target <= high))
    return np.mean(covered)


@pytest.mark.exhaustive
def test_pca_intervals_cover_at_their_rate(rng):
    axes, variances = np.linalg.qr(rng.standard_normal((4, 4)))[0], np.array([9, 4, 1, 0.5])
    xs = rng.standard_normal((400, 256, 4)) * variances**0.5 @ axes.T
    results = bootstrap(Batched(PCA(2)), xs, n_resamples=256, confidence=0.9)
    assert 0.84 < coverage(results, "explained_variance", variances[:2]) < 0.95
    assert 0.84 < coverage(results, "loadings", (axes * variances**0.5)[:, :2]) < 0.95


@pytest.mark.exhaustive
def test_lda_intervals_cover_at_their_rate(rng):
    y, shift = np.arange(256) % 2, np.array([1.0, -1, 0.5, 0])
    xs = rng.standard_normal((120, 256, 4)) + y[:, None] * shift
    results = bootstrap(Batched(LDA()), xs, y, 256, confidence=0.9)
    assert 0.84 < coverage(results, "scalings", shift[:, None] / 1.5) < 0.95


@pytest.mark.exhaustive
def test_factor_intervals_cover_at_their_rate(rng):
    loadings = np.array([[0.8], [0.7], [0.6], [0.5], [0.6]])
    noise = rng.standard_normal((60, 256, 5)) * np.sqrt(1 - loadings.T**2)
    xs = rng.standard_normal((60, 256, 1)) @ loadings.T + noise
    results = bootstrap(Batched(FactorAnalysis()), xs, n_resamples=256, confidence=0.9)
    assert 0.83 < coverage(results, "loadings", loadings) < 0.96


@pytest.mark.parametrize("estimator", [PCA(2, standardize=True), LDA()], ids=str)
def test_replicates_equal_fits_to_the_resampled_rows(estimator, rng):
    x, y = labelled(rng, 64, 4)
    x[0, 0] = 1e12
    counts = rng.integers(0, 3, (8, 64))
    assert 0 < np.count_nonzero(counts[:, 0]) < 8
    data, schema = estimator._dataset(x, y, None)
    values, _ = refits(estimator._job(64, schema, 1), data, counts)
    for own, shares in zip(counts, values["explained_variance_ratio"], strict=True):
        close(shares, estimator.fit(x.repeat(own, 0), y.repeat(own)).explained_variance_ratio_)


def test_whole_groups_are_resampled(rng):
    x, groups = rng.standard_normal((64, 4)), np.repeat(np.arange(64), 4)

    def error(table, **settings):
        return (
            bootstrap(PCA(2), table * [3, 2, 1, 1], n_resamples=512, **settings)
            .replicates["explained_variance"]
            .std(0)
        )

    close(error(x[groups], groups=groups), error(x), 0.15)
    close(error(x[groups]), error(x) / 2, 0.15)
    close(error(x, sample_weight=np.full(64, 4)), error(x) / 2, 0.15)


@pytest.mark.parametrize("rotation", [None, "oblimin"])
@pytest.mark.usually("None")
def test_factors_of_equal_strength_are_aligned(rotation):
    x = pd.DataFrame(questionnaires(1, 600, 9, 3)[0][0], columns=list("abcdefghi"))
    result = bootstrap(FactorAnalysis(3, rotation=rotation), x, n_resamples=64)
    assert result.replicates["loadings"].std(axis=0).max() < 0.15
    close(result.replicates["loadings"].mean(axis=0), result.estimator.loadings_, 0.07)
    close(
        result.replicates["factor_correlation"].mean(0), result.estimator.factor_correlation_, 0.07
    )
    table = result.to_frame().set_index(["quantity", "variable", "component"])
    assert table.loc[("loadings", "b", 2), "estimate"] == result.estimator.loadings_[1, 2]


def test_tied_components_are_stable_only_as_a_subspace(rng):
    x = rng.standard_normal((256, 4)) * [3, 3, 1, 1]
    matched, rotated = (
        bootstrap(PCA(2), x, n_resamples=256, align=align).replicates["components"].std(0).max()
        for align in ("match", "procrustes")
    )
    assert rotated < 0.05 < matched


def test_gda_and_the_seed(rng):
    x, y = labelled(rng)
    a, b, c = (
        bootstrap(GDA(), x, y, 16, random_state=s).replicates["centroids"] for s in (1, 1, 2)
    )
    assert np.array_equal(a, b)
    assert not np.allclose(a, c)
    assert (np.sum(a * GDA().fit(x, y).centroids_, axis=1) > 0).all()


def test_resamples_that_cannot_be_fitted_are_counted():
    x = questionnaires(1, 256, 5, 1)[0][0].astype(float)
    x[:, 0] = np.arange(256) == 0
    with pytest.warns(UserWarning, match="resamples could not be fitted"):
        result = bootstrap(FactorAnalysis(), x, n_resamples=256)
    assert 60 < result.n_failed < 130
    assert len(result.replicates["loadings"]) == 256 - result.n_failed
