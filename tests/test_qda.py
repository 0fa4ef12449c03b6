"""Quadratic and sparse discriminants."""

import numpy as np
import pytest
from sklearn.linear_model import MultiTaskElasticNet

from jdimred import LDA, QDA, SparseLDA, cross_validate
from tests.helpers import close, labelled, reference, rows, values
from tests.test_against_r import table, training_rows


@pytest.mark.parametrize(
    ("name", "block"), [("iris", "qda_prior"), ("smarket", "qda_islr"), ("sonar", "qda")]
)
def test_qda_equals_mass(name, block):
    expected, (x, y), train = reference(name, block), table(name, "lda"), training_rows(name)
    model = QDA(priors=values(expected["prior"])).fit(x[train], y[train])
    close(model.log_determinants_, values(expected["log_det"]), 1e-6)
    posterior = expected["train"]["posterior_spread"]
    np.testing.assert_allclose(
        model.predict_proba(x[rows(posterior)]), values(posterior), 1e-6, 1e-99
    )
    if name == "iris":
        wrong = np.flatnonzero(cross_validate(model, x, y, "loo").predictions != y)
        assert list(wrong + 1) == expected["leave_one_out"]["misclassified_rows"]


@pytest.mark.parametrize("shrinkage", [0.0, 0.3])
def test_full_pooling_is_lda(shrinkage, rng):
    x, y = labelled(rng)
    expected = LDA(shrinkage=shrinkage).fit(x, y).predict_log_proba(x)
    close(QDA(pooling=1, shrinkage=shrinkage).fit(x, y).predict_log_proba(x), expected)


def test_a_large_table_and_a_stream_give_each_class_its_covariance(rng):
    (x, y), weights = labelled(rng, 30_000), rng.integers(0, 3, 30_000)
    expected = [np.cov(x[y == code].T, fweights=weights[y == code]) for code in range(3)]
    close(QDA().fit(x + 1e5, y, weights).covariance_, expected)
    stream = QDA()
    for part in np.split(np.argsort(y)[::-1], 2):
        stream.partial_fit(x[part], y[part], sample_weight=weights[part])
    close(stream.covariance_, expected)


def test_dependent_columns_change_nothing_and_a_small_class_is_reported(rng):
    x, y = labelled(rng)
    plain, more = x[:, :3], np.column_stack([x[:, :3], x[:, 0] - x[:, 1], np.ones(60)])
    close(QDA().fit(more, y).predict_proba(more), QDA().fit(plain, y).predict_proba(plain))
    x[:3] += 4
    y[:3] = 3
    with pytest.warns(UserWarning, match="1 class.*regularised"):
        model = QDA().fit(x, y)
    assert model.deficient_.tolist() == [False, False, False, True]
    pooled = LDA().fit(x, y).covariance_
    close(model.covariance_[3], (2 * np.cov(x[:3].T) + 5 * pooled) / 7)


def test_sparse_lda_is_lda_of_the_columns_of_the_group_lasso(rng):
    x, y = labelled(rng, 30, 70)
    z, targets = (x - x.mean(0)) / x.std(0), np.eye(3)[y] * 3**0.5
    penalty = 0.5 * np.linalg.norm(z.T @ targets / 30, axis=1).max() / 0.95
    alpha = penalty + 0.05 / 0.95
    lasso = MultiTaskElasticNet(alpha, l1_ratio=penalty / alpha, tol=1e-10, max_iter=10**5)
    support = lasso.fit(z, targets).coef_.any(axis=0)
    model = SparseLDA(penalty=0.5).fit(x, y)
    assert np.array_equal(model.get_support(), support)
    close(model.predict_log_proba(x), LDA().fit(x[:, support], y).predict_log_proba(x[:, support]))
    for count in (1, 7, 40):
        assert SparseLDA(n_features_to_select=count).fit(x, y).support_.sum() == count


@pytest.mark.parametrize("count", [None, 50])
def test_few_genes_classify_khan(count):
    (x, y), train = table("khan"), training_rows("khan")
    model = SparseLDA(n_features_to_select=count).fit(x[train], y[train])
    assert model.scalings_.any(axis=1).sum() <= 50
    assert (model.predict(x[~train]) != y[~train]).sum() <= 1


def test_cross_validated_shrinkage_suits_smooth_spectra(rng):
    waves, y = np.linspace(0, 1, 70), np.arange(400) % 2
    x = rng.standard_normal((400, 6)) @ np.cos(np.outer(range(6), np.pi * waves))
    x += 0.01 * rng.standard_normal(x.shape) + 0.05 * y[:, None] * np.sin(40 * waves)
    scores = [LDA(shrinkage=s).fit(x[:40], y[:40]).score(x[40:], y[40:]) for s in ("auto", "cv")]
    assert scores[0] < 0.95 < 0.99 < scores[1]
