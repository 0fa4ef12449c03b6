import tracemalloc

import jax
import numpy as np
import pytest
from jax.experimental import sparse as jax_sparse
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import cross_val_score

from jdimred import GDA, LDA, PCA, StandardScaler, TruncatedSVD, cross_validate
from tests.helpers import close

TALL, WIDE = (1500, 300), (300, 1500)


def table(rng, shape, dtype="f8", offset=1e4):
    """Sparse but for one column far from zero; another is constant, and one is empty."""
    y = np.arange(shape[0]) % 3
    chance = 0.02 + 0.2 * (np.arange(shape[1]) % 30 == y[:, None])
    x = (rng.random(shape) < chance) * rng.uniform(1, 2, shape) * np.arange(1, shape[1] + 1) ** -0.3
    x[:, 3], x[:, 4], x[:, 5] = offset + 0.3 * rng.standard_normal(len(x)), 0.1, 0
    return sparse.csr_array(x.astype(dtype)), y


@pytest.mark.parametrize(
    ("estimator", "shape", "dtype"),
    [
        (PCA(3), TALL, "f8"),
        (PCA(3, standardize=True, whiten=True), TALL, "f4"),
        (PCA(3), WIDE, "f8"),
        (PCA(0.5), TALL, "f8"),
        (PCA(0.5), WIDE, "f8"),
        (PCA(3, svd_solver="full"), TALL, "f8"),
        (TruncatedSVD(3), TALL, "f8"),
        (LDA(), TALL, "f8"),
        (LDA(), WIDE, "f8"),
        (LDA(shrinkage=0.3), WIDE, "f4"),
    ],
    ids=str,
)
@pytest.mark.usually("^(PCA.n_components=3.-|Truncated|LinearDiscriminantAnalysis..-)")
def test_equals_the_dense_fit(estimator, shape, dtype, rng):
    x, y = table(rng, shape, dtype, 10 if isinstance(estimator, TruncatedSVD) else 100)
    weights, dense = rng.integers(0, 3, len(y)), x.toarray().astype(float)
    spoiled = x.copy()
    spoiled.data[spoiled.indptr[np.argmin(weights)]] = np.nan
    ours, plain = estimator.fit(spoiled, y, weights), clone(estimator).fit(dense, y, weights)
    for method in {"transform", "predict_proba", "score_samples", "left_vectors"} & {*dir(ours)}:
        found = getattr(ours, method)(x)
        assert found.dtype == dtype
        close(found, getattr(plain, method)(dense), 1e-6 if dtype == "f8" else 3e-3)


@pytest.mark.parametrize(("dtype", "offset"), [("f4", 1e4), ("f8", 1e9)])
def test_a_column_far_from_zero_costs_no_digits(dtype, offset, rng):
    x = table(rng, TALL, dtype, offset)[0]
    exact = np.linalg.eigvalsh(np.cov(x.toarray().astype(float).T))[:-4:-1]
    np.testing.assert_allclose(PCA(3).fit(x).explained_variance_, exact, 1e-5)


@pytest.mark.exhaustive
def test_an_eigenvalue_repeated_forty_times_is_found_every_time(rng):
    weights = np.concatenate([np.full(40, 2.0), rng.uniform(0, 1, 360)])
    x = sparse.csr_array(np.tile(np.diag(weights), (2, 1)))
    close(TruncatedSVD(44).fit(x).singular_values_, np.sort(weights)[:-45:-1] * 2**0.5)


def test_lda_uses_a_column_that_equals_the_label(rng):
    x, y = table(rng, TALL, "f4")
    x = sparse.hstack([x[:, 40:], sparse.csr_array(0.1 * y[:, None], dtype="f4")])
    assert LDA().fit(x, y).score(x, y) == 1


def test_every_format_gives_the_same(rng):
    x = table(rng, TALL)[0]
    expected, entries = PCA(3).fit_transform(x), x.tocoo()
    twice = (np.tile(entries.data / 2, 2), np.tile(entries.coords, 2))
    for given in (x.tocsc(), sparse.csr_matrix(x), sparse.coo_array(twice, x.shape)):
        close(PCA(3).fit_transform(given), expected)
    with jax.enable_x64():
        padded = jax_sparse.BCOO.fromdense(x.toarray(), nse=x.nnz + 5)
        on_device = (padded, jax_sparse.BCSR.from_scipy_sparse(x))
    for given in on_device:
        scores = PCA(3).fit_transform(given)
        assert isinstance(scores, jax.Array)
        close(scores, expected)


@pytest.mark.exhaustive
def test_a_table_of_eighty_dense_gigabytes(rng):
    n_rows, n_features = 100_000, 200_000
    y = np.arange(n_rows) % 2
    columns = np.column_stack(
        [rng.integers(20, n_features, (n_rows, 3)), y * 2 + rng.integers(3, size=n_rows)]
    )
    x = sparse.csr_array(
        (np.ones(columns.size, "f4"), (np.arange(n_rows).repeat(4), columns.ravel()))
    )
    tracemalloc.start()
    scores = PCA(2).fit_transform(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e8
    top = np.linalg.eigvalsh(np.cov(x[:, :5].toarray().T))[:-3:-1]
    np.testing.assert_allclose(scores.var(axis=0, dtype=float), top, 1e-3)


def test_scaling_keeps_it_sparse(rng):
    x = table(rng, TALL)[0]
    scaler = StandardScaler(with_mean=False).fit(x)
    z = scaler.transform(x)
    close(z.toarray(), StandardScaler(with_mean=False).fit_transform(x.toarray()))
    close(scaler.inverse_transform(z).toarray(), x.toarray())
    with pytest.raises(ValueError, match="with_mean=False"):
        StandardScaler().fit_transform(x)


def test_streams_and_folds(rng):
    x, y = table(rng, (2000, 300))
    stream = LDA().partial_fit(x[:1000], y[:1000]).partial_fit(x[1000:], y[1000:])
    close(stream.scalings_, LDA().fit(x, y).scalings_, 1e-7)
    close(cross_validate(LDA(), x, y, cv=2).scores.ravel(), cross_val_score(LDA(), x, y, cv=2))


def test_refusals(rng):
    x, y = table(rng, WIDE)
    with pytest.raises(TypeError, match="TruncatedSVD"):
        GDA().fit(x, y)
    with pytest.raises(ValueError, match="needs shrinkage"):
        LDA(shrinkage=0).fit(x, y)
    with pytest.raises(ValueError, match="keeps no"):
        _ = LDA().fit(x, y).covariance_
    model, x[7, 3] = PCA(3).fit(x), np.inf
    for method in (model.transform, model.fit):
        with pytest.raises(ValueError, match="column 3, first in row 7"):
            method(x)
