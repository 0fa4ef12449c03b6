"""The filters, beside SciPy, scikit-learn and plain regressions."""

import numpy as np
import pytest
from scipy import sparse, stats
from sklearn import feature_selection as peers
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import minmax_scale, scale

from jdimred import (
    SelectKBest,
    VarianceThreshold,
    VIFSelector,
)
from jdimred.estimators import _inputs as inputs
from tests.helpers import close, labelled

UNITS = np.logspace(-20, 20, 5)


@pytest.fixture
def data(rng):
    return labelled(rng)


def test_variances(data):
    x = data[0] * [1, 0, 1e-200, 0.1, 1] + [1e8, 0.1, 0, 0, 0]
    assert VarianceThreshold().fit(x).support_.tolist() == [True, False, True, True, True]
    found = VarianceThreshold(0.5).fit(x)
    close(found.variances_, x.var(axis=0))
    assert found.get_support(indices=True).tolist() == [0, 4]
    by_range = VarianceThreshold(0.05, scale="range").fit(data[0] * UNITS)
    close(by_range.variances_, minmax_scale(data[0]).var(axis=0))
    with pytest.warns(UserWarning, match="every variance 1"):
        VarianceThreshold(0.5).fit(scale(data[0]))


def test_gaps_and_sparse_tables(data, monkeypatch):
    monkeypatch.setattr(inputs, "_MAX_CELLS_MADE_DENSE", 0)
    x = np.where(data[0] > 3, data[0], 0)
    for y, peer in ((data[1], peers.f_classif), (data[0].sum(axis=1), peers.f_regression)):
        close(SelectKBest(k=2).fit(sparse.csr_array(x), y).scores_, peer(x, y)[0])
    for setting, scaled in ((None, x), ("range", minmax_scale(x))):
        found = VarianceThreshold(scale=setting).fit(sparse.csr_array(x))
        close(found.variances_, scaled.var(axis=0))
    assert sparse.issparse(found.transform(sparse.csr_array(x)))
    x[::3, 0], x[:, 1] = np.nan, np.nan
    found = VarianceThreshold().fit(x)
    close(found.variances_[0], np.nanvar(x[:, 0]))
    assert np.array_equal(found.transform(x), x[:, [0, 2, 3, 4]], equal_nan=True)


def test_f_statistics_are_scipys(data):
    x, y = data
    found = SelectKBest(peers.f_classif, k=2).fit(x * UNITS, y)
    expected = stats.f_oneway(*(x[y == k] for k in range(3)))
    close(found.scores_, expected.statistic)
    close(np.log(found.pvalues_), np.log(expected.pvalue))
    assert np.array_equal(found.support_, peers.SelectKBest(k=2).fit(x, y).get_support())
    x[:, 1], x[:, 3] = 7, y
    found = SelectKBest(k=1).fit(x, y)
    assert (found.scores_[[1, 3]].tolist(), found.pvalues_[[1, 3]].tolist()) == (
        [0, np.inf],
        [1, 0],
    )


def test_a_negative_correlation_counts(data, rng):
    x, weights = data[0], rng.integers(3, size=60)
    y = rng.standard_normal(60) - 3 * x[:, 2]
    expected = stats.pearsonr(np.repeat(x, weights, 0), np.repeat(y, weights)[:, None])
    found = SelectKBest("r_regression", k=1).fit(x * UNITS, y, weights)
    close(found.scores_, expected.statistic)
    close(np.log(found.pvalues_), np.log(expected.pvalue), 1e-7)
    assert found.support_[2]


@pytest.mark.parametrize("n_classes", [0, 3])
def test_f_of_a_large_float32_table_far_from_the_origin(n_classes, rng):
    x, y = labelled(rng, 20_000, 80)
    x, y = (x + 1e3).astype(np.float32), y if n_classes else 1e9 + x[:, 0] + 9 * y
    peer = peers.f_classif if n_classes else peers.f_regression
    close(SelectKBest().fit(x, y).scores_, peer(x.astype(float) - 1e3, y - y.min())[0], 1e-4)


def test_any_score_function_and_the_kind_of_target(data):
    x, y = np.abs(data[0]), data[1]
    peer = peers.SelectKBest(peers.chi2, k=2).fit(x, y)
    for table in (x, sparse.csr_array(x)):
        found = SelectKBest(peers.chi2, k=2).fit(table, y)
        assert np.array_equal(found.support_, peer.get_support())
        close(found.pvalues_, peer.pvalues_)
    assert hasattr(SelectKBest(k=2).fit(x, y * 1.0), "classes_")
    x, y = load_diabetes(return_X_y=True)
    close(SelectKBest(k=2).fit(x, y).scores_, peers.f_regression(x, y)[0])


def vif_by_regression(x):
    others = (np.delete(x, j, axis=1) for j in range(x.shape[1]))
    fits = zip(others, x.T, strict=True)
    return np.array([1 / (1 - LinearRegression().fit(*fit).score(*fit)) for fit in fits])


def test_pruning_equals_repeated_regressions(rng):
    x = rng.standard_normal((200, 3)) @ rng.standard_normal((3, 12))
    x += rng.standard_normal((200, 12)) * np.linspace(0.1, 1, 12)
    x[:, 2], x[:, 5], x[:, 9], x[:, 11] = (
        4,
        -2 * x[:, 0],
        x[:, 1] + x[:, 3],
        x[:, 4] + 1e-4 * x[:, 11],
    )
    found = VIFSelector(4).fit(x * np.logspace(-9, 9, 12))
    kept, order = [0, 1, 3, 4, 6, 7, 8, 10, 11], [2, 5, 9]
    while (factors := vif_by_regression(x[:, kept])).max() > 4:
        order.append(kept.pop(factors.argmax()))
        close(found.vif_[order[-1]], factors.max(), 1e-2 if len(order) == 4 else 1e-8)
    assert (found.order_.tolist(), found.get_support(True).tolist()) == (order, kept)
    assert len(order) > 5
    close(found.vif_[kept], factors)
    assert np.isinf(found.vif_[[2, 5, 9]]).all()
