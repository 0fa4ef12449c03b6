"""The forest, beside scikit-learn's and beside its own definition in NumPy."""

from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from jdimred import ForestSelector
from jdimred._numerics.models import Status
from jdimred._runtime import programs
from jdimred.core import forest, selection
from jdimred.core.forest import _bins, _grow, _lists, _out_of_bag
from tests.helpers import close

KEY = jax.random.key(0)


@pytest.fixture
def x(rng):
    """One shape for most tests, since each costs a compilation."""
    return rng.standard_normal((1000, 8))


@pytest.mark.exhaustive
def test_out_of_bag_accuracy_on_digits():
    x, y = load_digits(return_X_y=True)
    peer = RandomForestClassifier(oob_score=True, random_state=0).fit(x, y)
    ours = ForestSelector(importance="impurity").fit(x, y)
    assert abs(ours.oob_score_ - peer.oob_score_) < 0.01
    close(ours.feature_importances_, peer.feature_importances_, 0.3)
    assert not ours.feature_importances_[x.std(0) == 0].any()
    close(ours.feature_importances_.sum(), 1.0, 1e-5)


@pytest.mark.exhaustive
def test_a_pure_interaction_is_found(x):
    found = ForestSelector().fit(x, (x[:, 2] > 0) ^ (x[:, 5] > 0))
    assert found.get_support(indices=True).tolist() == [2, 5]
    assert found.oob_score_ > 0.9


@pytest.mark.exhaustive
def test_many_valued_noise_scores_near_zero(x, rng):
    y = rng.integers(2, size=1000)
    table = np.c_[np.where(rng.random(1000) < 0.75, y, 1 - y), x[:, 0]]
    signal, noise = ForestSelector().fit(table, y).feature_importances_
    # A tree fitted to the noise is right 0.75^2 + 0.25^2 of the time, and without the signal 0.5.
    assert abs(signal - 0.125) < 0.04
    assert abs(noise) < 0.025


@pytest.mark.exhaustive
def test_a_numeric_target(x, rng):
    y = 2 * np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + 0.3 * rng.standard_normal(1000)
    peer = RandomForestRegressor(max_features=2, oob_score=True, random_state=0).fit(x, y)
    found = ForestSelector(n_features_to_select=3).fit(x, y)
    assert found.get_support(indices=True).tolist() == [0, 1, 2]
    assert abs(found.oob_score_ - peer.oob_score_) < 0.02
    assert not hasattr(found, "classes_")
    moved = ForestSelector().fit(np.exp(x) * np.logspace(-30, 30, 8), y * 2.0**-70)
    close(moved.feature_importances_, found.feature_importances_, 1e-6)
    assert ForestSelector().fit(x.astype("f4"), y + 1e12).oob_score_ > peer.oob_score_ - 0.02


def test_rows_of_no_weight_are_absent_and_weights_count(x, rng):
    y, kept = np.where(x[:, 0] > 0, x[:, 1] > 0, x[:, 2] > 0), rng.random(1000) < 0.7
    weighted = ForestSelector().fit(np.where(kept[:, None], x, np.nan), y, kept)
    deleted = ForestSelector().fit(x[kept], y[kept])
    assert np.array_equal(weighted.feature_importances_, deleted.feature_importances_)
    assert weighted.oob_score_ == deleted.oob_score_
    tilted = ForestSelector().fit(x, y, np.where(x[:, 0] > 0, 1e-3, 1e-6)).feature_importances_
    assert tilted[1] > 0.3 > 0.02 > tilted[2]


def test_the_seed_and_the_limits(x):
    y = x[:, 0] + x[:, 1] > 0
    first, again, other = (ForestSelector(random_state=s).fit(x, y) for s in (None, None, 1))
    assert np.array_equal(first.feature_importances_, again.feature_importances_)
    gaps = (first.feature_importances_ - other.feature_importances_) / first.importance_errors_
    assert 0.3 < np.sqrt(np.mean(gaps**2) / 2) < 2
    assert ForestSelector(max_depth=1).fit(x, y).oob_score_ < first.oob_score_ - 0.05
    assert not ForestSelector(min_samples_leaf=501).fit(x, y).feature_importances_.any()
    assert ForestSelector(threshold="median").fit(x, y).support_.sum() == 4
    assert ForestSelector(threshold=0.1, n_features_to_select=5).fit(x, y).support_.sum() == 2
    with pytest.raises(ValueError, match="No column reaches threshold"):
        ForestSelector(threshold=0.9).fit(x, y)
    gappy = pd.DataFrame(x, columns=list("abcdefgh")).assign(c=np.where(y, np.inf, 0))
    with pytest.raises(ValueError, match="column 'c'"):
        ForestSelector().fit(gappy, y)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("n_classes", [3, None])
@pytest.mark.usually("None")
def test_one_tree_is_scikit_learns(n_classes, rng):
    """With at most 32 values to a column every cut is tried, so the trees agree."""
    x, weights = rng.integers(30, size=(600, 4)) * 1.0, rng.uniform(1, 3, 600)
    y = x[:, 0] * x[:, 1] / 300 + rng.standard_normal(600)
    y = np.digitize(y, [0, 1]) if n_classes else y
    settings = {"n_estimators": 1, "max_features": 4, "bootstrap": False, "importance": "impurity"}

    def fit(y, max_depth):
        given = {"key": KEY, "weights": weights, "max_depth": max_depth}
        return programs.call(
            forest.fit, x, y, settings=settings | {"n_classes": n_classes}, opt_level=0, **given
        )

    peer = (DecisionTreeClassifier if n_classes else DecisionTreeRegressor)(max_depth=3)
    peer.fit(x, y, weights)
    tree, verb = fit(y, max_depth=3), "predict_proba" if n_classes else "predict"
    close(getattr(forest, verb)(tree, x), getattr(peer, verb)(x), 1e-4)
    close(tree.feature_importances, peer.feature_importances_, 1e-4)
    if not n_classes:
        y[0] = 999999999
    whole = forest.predict(fit(y, max_depth=999), x)
    np.testing.assert_allclose(whole, y, rtol=1e-6, atol=1e-6)
    assert fit(y, max_depth=0).status == Status.BAD_SETTING


def test_detours_give_the_importances_of_whole_descents(x):
    y = (x[:, 0] * x[:, 1] + x[:, 2] > 0).astype(np.int32)

    def grown(x, y, seeds):
        table = _bins.prepare(x, y, 1 + 0 * x[:, 0], 2)
        times = _grow.bag(table, seeds, True)
        trees = _grow.grow(table, seeds, times, _grow.Limits(999, 1), 2, 2)[0]
        trials = _out_of_bag.pair(table, seeds, times == 0, 0)
        return table, trees, trials, _out_of_bag.measure(table, trees, seeds, times == 0, 2, True)

    found = jax.tree.map(np.asarray, programs.call(grown, x, y, np.uint32([5, 6, 7]), opt_level=0))
    table, trees, (trials, count), (votes, rises) = found
    tree, row, donor, weight = (part[:count] for part in trials)
    assert abs(count / 3000 - np.exp(-1)) < 0.02
    assert set(zip(tree, donor, strict=True)) <= set(zip(tree, row, strict=True))

    def shares(bins):
        node = tree
        for _ in range(100):
            rule = trees.rule[node]
            node = trees.left[node] + (bins[np.arange(count), rule >> 8] > (rule & 255))
        return trees.value[node]

    plain = shares(table.bins[row])
    close(votes[:, 1], np.bincount(row, plain[:, 1], 1000), 1e-6)
    for column in range(8):
        swapped = np.where(np.arange(8) == column, table.bins[donor], table.bins[row])
        rise = (plain - shares(swapped))[np.arange(count), y[row]]
        np.testing.assert_allclose(rises[:, column], np.bincount(tree, weight * rise), atol=1e-5)


def test_bins_keep_rare_and_common_values_apart(rng):
    rare, counts = np.ones(20_000), np.floor(rng.pareto(0.4, 20_000))
    rare[[1, 2]] = 0, 2
    x = np.c_[rare, counts, rng.standard_normal(20_000)].astype(np.float32)
    bins = np.asarray(_bins.prepare(x, x[:, 2], np.ones(20_000, np.float32), 0).bins)
    assert np.array_equal(bins[:, 0], rare)
    assert np.array_equal(bins[counts < 5, 1], counts[counts < 5])
    shares = np.bincount(bins[:, 2]) / 20_000
    assert shares.max() < 3 / 256
    assert max(shares[:4].sum(), shares[-4:].sum()) < 1 / 256
    assert (np.diff(bins[np.argsort(x[:, 2]), 2].astype(int)) >= 0).all()


def test_running_count(rng):
    flags = rng.random(512) < 0.4
    assert np.array_equal(jax.jit(_lists.running_count)(flags), np.cumsum(flags))


@pytest.mark.exhaustive
def test_the_core_under_vmap_agrees_with_the_selector(x):
    x = x.astype(np.float32)
    y, key = (x[:, 3] > x[:, 4]).astype(np.int32), np.random.RandomState(0).randint(1 << 32, size=2)
    fit = partial(selection.embedded.fit, key=key.astype(np.uint32), n_classes=2)
    models = programs.call(
        fit, np.stack([x * np.nan, x]), np.stack([y, y]), stacked=True, opt_level=0
    )
    assert models.status.tolist() == [Status.NON_FINITE, 0]
    assert np.argwhere(models.support).tolist() == [[1, 3], [1, 4]]
    # Two programs may round a tie between splits differently, which changes a tree or two.
    same, other = (
        np.abs(
            ForestSelector(random_state=seed).fit(x, y).feature_importances_
            - models.feature_importances[1]
        ).max()
        for seed in (0, 1)
    )
    assert same < other / 4
