import numpy as np
import pandas as pd
import pytest
from scipy import optimize
from sklearn import preprocessing
from sklearn.datasets import load_digits
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline

from jdimred import PCA, Batched, StandardScaler, cross_validate
from tests.helpers import close, labelled


def with_gaps(rng, x, share=0.2):
    return np.where(rng.random(x.shape) < share, np.nan, x)


@pytest.mark.parametrize("n_rows", [60, 9000])
def test_the_scaler_skips_nan(n_rows, rng):
    x = with_gaps(rng, labelled(rng, n_rows)[0] + 1e6)
    weights = rng.integers(1, 4, n_rows)
    ours, peer = (
        kind().fit(x, sample_weight=weights)
        for kind in (StandardScaler, preprocessing.StandardScaler)
    )
    close(ours.transform(x), peer.transform(x), 1e-8)
    close(ours.n_samples_seen_, peer.n_samples_seen_)
    close(ours.inverse_transform(ours.transform(x)), x)


@pytest.mark.parametrize("estimator", [StandardScaler(), PCA(2, missing="em")], ids=str)
def test_an_empty_column_and_infinity_are_named(estimator, rng):
    frame = pd.DataFrame(with_gaps(rng, labelled(rng)[0]), columns=list("abcde"))
    with pytest.raises(ValueError, match="only missing values in column 'c'"):
        estimator.fit(frame.assign(c=np.nan))
    estimator.fit(frame)
    frame.iloc[4, 1] = np.inf
    for method in (estimator.transform, estimator.fit):
        with pytest.raises(ValueError, match="infinity in column 'b', first in row 4"):
            method(frame)


def test_pca_names_the_option(rng):
    with pytest.raises(ValueError, match="missing='em'"):
        PCA(2).fit(with_gaps(rng, labelled(rng)[0]))
    with pytest.raises(ValueError, match="needs n_components"):
        PCA(missing="em").fit(labelled(rng)[0])


@pytest.mark.parametrize("standardize", [False, True])
def test_em_without_gaps_is_pca(standardize, rng):
    x = labelled(rng)[0] * [1, 2, 3, 4, 5] + 1e6
    ours, plain = (PCA(2, standardize=standardize, missing=m).fit(x) for m in ("em", None))
    for name in ("components_", "explained_variance_ratio_", "noise_variance_"):
        close(getattr(ours, name), getattr(plain, name), 1e-5)
    close(ours.score_samples(x), plain.score_samples(x), 1e-5)


def test_em_reaches_the_maximum_likelihood(rng):
    x = with_gaps(rng, labelled(rng)[0])
    patterns = {}
    for row in x:
        patterns.setdefault(tuple(np.flatnonzero(~np.isnan(row))), []).append(row)

    def unpack(vector):
        loadings = vector[5:15].reshape(5, 2)
        return vector[:5], loadings @ loadings.T + np.exp(vector[15]) * np.eye(5)

    def misfit(mean, covariance):
        def one(seen, rows):
            part, z = covariance[np.ix_(seen, seen)], (np.array(rows) - mean)[:, seen]
            return len(z) * np.linalg.slogdet(2 * np.pi * part)[1] + np.sum(
                z.T * np.linalg.solve(part, z.T)
            )

        return sum(one(list(seen), rows) for seen, rows in patterns.items()) / 2

    start = np.concatenate([np.nanmean(x, axis=0), rng.standard_normal(11)])
    mean, covariance = unpack(optimize.minimize(lambda v: misfit(*unpack(v)), start).x)
    model = PCA(2, missing="em").fit(x)
    covariance *= 60 / 59
    close(model.mean_, mean, 1e-4)
    close(model.explained_variance_, np.linalg.eigvalsh(covariance)[:-3:-1], 1e-4)
    close(model.score_samples(x).sum(), -misfit(mean, covariance), 1e-5)
    seen = ~np.isnan(x[np.isnan(x).any(axis=1)][0])
    row = x[np.isnan(x).any(axis=1)][:1]
    expected = mean + covariance[:, seen] @ np.linalg.solve(
        covariance[np.ix_(seen, seen)], (row[0] - mean)[seen]
    )
    close(model.impute(row)[0], expected, 1e-4)
    close(model.transform(row), (expected - mean)[None] @ model.components_.T, 1e-4)


@pytest.mark.parametrize("copies", [1, 5])
@pytest.mark.usually("^1")
def test_em_beats_mean_filling_on_held_out_cells(copies, rng):
    x = np.tile(load_digits().data.astype("f4"), (copies, 1))
    gappy = with_gaps(rng, x, 0.3)
    gappy[0] = np.nan
    gaps, model = np.isnan(gappy), PCA(10, missing="em").fit(gappy)
    filled = np.where(gaps, np.nanmean(gappy, axis=0), gappy)
    plain = PCA(10).fit(filled)
    guesses = (model.impute(gappy), plain.inverse_transform(plain.transform(filled)), filled)
    ours, through_pca, by_mean = (np.mean((guess - x)[gaps] ** 2) for guess in guesses)
    assert ours < 0.9 * through_pca < by_mean
    assert np.array_equal(guesses[0][~gaps], x[~gaps])
    assert np.isnan(model.transform(gappy[:1])).all()


def test_em_recovers_a_table_of_exact_rank(rng):
    x = rng.standard_normal((60, 2)) @ rng.standard_normal((2, 5)) + 7
    gappy = np.where(np.arange(60)[:, None] % 6 == np.arange(5), np.nan, x)
    close(PCA(2, missing="em").fit(gappy).impute(gappy), x, 1e-5)


@pytest.mark.exhaustive
def test_em_in_batches_with_weights_and_in_folds(rng):
    xs = with_gaps(rng, np.stack([labelled(rng)[0] for _ in range(2)]))
    counts, em = rng.integers(0, 3, 60), PCA(2, missing="em")
    batch = Batched(em).fit(xs, sample_weight=counts)
    close(batch.impute(xs)[1], em.fit(xs[1].repeat(counts, axis=0)).impute(xs[1]), 1e-5)
    pipeline = make_pipeline(StandardScaler(), em)
    expected = cross_val_score(pipeline, xs[0], cv=KFold(3))
    close(cross_validate(pipeline, xs[0], cv=3).scores.ravel(), expected, 1e-5)
