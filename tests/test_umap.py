"""UMAP against its definition, worked out in NumPy, and against umap-learn's quality."""

import jax
import numpy as np
import pytest
from scipy.linalg import eigh, subspace_angles
from scipy.optimize import brentq, curve_fit
from scipy.spatial.distance import cdist, pdist
from scipy.stats import spearmanr
from sklearn.datasets import load_digits, make_swiss_roll

from jdimred import UMAP, Batched, neighbor_recall
from jdimred._runtime import driver
from jdimred._tables import threads
from jdimred.core._embedding.forces import fitted_curve
from tests.helpers import close
from tests.test_embeddings import agreement, blobs


def union(weights):
    return weights + weights.T - weights * weights.T


def fuzzy_graph(x, n_neighbors=15):
    distances = cdist(x, x)
    weights = np.zeros_like(distances)
    for row, near in enumerate(distances.argsort(axis=1)[:, 1:n_neighbors]):
        gaps = distances[row, near] - distances[row, near[0]]
        rate = brentq(lambda r, g: np.exp(-r * g).sum() - np.log2(n_neighbors), 0, 1e4, (gaps,))
        weights[row, near] = np.exp(-rate * gaps)
    return union(weights)


def start_of(x, **settings):
    return UMAP(n_epochs=1, learning_rate=0, **settings).fit_transform(x)


def test_the_graph_follows_the_definition():
    x = blobs()[0]
    close(UMAP().fit(x).graph_.toarray(), fuzzy_graph(x), 1e-4)


def test_labels_weaken_the_edges_between_classes(rng):
    x, y = rng.standard_normal((200, 3)), rng.integers(-1, 2, 200)
    unknown = (y < 0) | (y < 0)[:, None]
    expected = fuzzy_graph(x) * np.exp(-np.where(unknown, 1, 5 * (y != y[:, None])))
    fitted = UMAP().fit(x, y)
    close(fitted.graph_.toarray(), union(expected / expected.max(1, keepdims=True)), 1e-4)
    known = np.array(["a", "b"])[y % 2]
    assert agreement(UMAP().fit_transform(x, known), known) > 0.97
    assert agreement(UMAP().fit_transform(x), known) < 0.7


@pytest.mark.exhaustive
def test_a_batch_takes_labels(rng):
    xs, y = rng.standard_normal((2, 32, 3)), np.arange(32) % 2
    maps = Batched(UMAP(init="random")).fit(xs, y).embedding_
    assert all(agreement(z, y) > 0.95 for z in maps)


@pytest.mark.parametrize(("min_dist", "spread"), [(0, 1), (0.1, 1), (1, 1), (0.5, 4), (0.01, 0.2)])
def test_the_curve_is_the_least_squares_one(min_dist, spread):
    d = np.linspace(0, 3 * spread, 300)[1:]
    target = np.exp(-np.maximum(d - min_dist, 0) / spread)
    expected = curve_fit(lambda d, a, b: 1 / (1 + a * d ** (2 * b)), d, target, (spread**-2, 1))[0]
    found = jax.jit(fitted_curve)(np.float32(min_dist), np.float32(spread))
    np.testing.assert_allclose(found[:2], expected, rtol=1e-3)


def test_min_dist_and_spread_set_the_scale():
    def spacing(**settings):
        z = UMAP(**settings).fit_transform(blobs()[0])
        return np.median(np.sort(cdist(z, z), axis=1)[:, 1])

    assert spacing(min_dist=0.8) > 2 * spacing(min_dist=0)
    assert spacing(min_dist=10, spread=100) == pytest.approx(100 * spacing(), rel=0.2)


def test_the_start_is_spectral(rng):
    x = rng.uniform(size=(150, 2)) * [1.4, 1]
    x = np.column_stack([np.cos(4 * x[:, 0]) / 4, np.sin(4 * x[:, 0]) / 4, x[:, 1]])
    graph = fuzzy_graph(x)
    modes = eigh(graph, np.diag(graph.sum(1)))[1][:, -3:-1]
    assert np.degrees(subspace_angles(start_of(x), modes - modes.mean(0)).max()) < 5


@pytest.mark.exhaustive
def test_the_start_unrolls_a_sheet_of_many_rows():
    x, along = make_swiss_roll(1797, random_state=0)
    x = np.pad(x.astype(np.float32), ((0, 0), (0, 61)))
    assert abs(spearmanr(start_of(x)[:, 0], along).statistic) > 0.99


def test_components_start_as_their_rows_lie(rng):
    centres = rng.uniform(0, 1000, (8, 2))
    z = start_of((centres + rng.standard_normal((25, 8, 2))).reshape(-1, 2)).reshape(25, 8, 2)
    assert np.corrcoef(pdist(z.mean(0)), pdist(centres))[0, 1] > 0.9
    assert pdist(z.reshape(-1, 2)).min() > 0


def test_a_small_island_does_not_shrink_the_rest_to_a_dot():
    x = load_digits().data.astype(np.float32)
    x[:20] += 1000
    z = start_of(x)
    assert (np.ptp(z[20:], axis=0) > 0.4 * np.ptp(z, axis=0)).all()


@pytest.mark.exhaustive
def test_ten_points_in_three_far_groups(rng):
    groups = np.arange(10) % 3
    x = 100 * np.eye(3)[groups] + rng.standard_normal((10, 3))
    z = UMAP(2).fit_transform(x)
    assert np.array_equal(z, UMAP(2).fit_transform(x))
    assert np.array_equal(groups[cdist(z, z).argsort(axis=1)[:, 1]], groups)


@pytest.mark.exhaustive
def test_more_components_than_columns():
    x, y = blobs()
    z = UMAP(n_components=10).fit_transform(x)
    assert z.shape == (160, 10)
    assert agreement(z, y) > 0.98
    assert np.linalg.matrix_rank(z) == 10


def test_digits_as_well_as_umap_learn(monkeypatch):
    x, y = load_digits(return_X_y=True)
    # The way of large fits, with a thread for each force.
    monkeypatch.setattr(driver, "_SIDE_BY_SIDE_FROM", 0)
    monkeypatch.setattr(threads, "cores", lambda: 2)
    x = x.astype(np.float32)
    z = UMAP().fit_transform(x)
    # umap-learn 0.6.1 reaches 0.491 at best.
    assert neighbor_recall(x, z) > 0.481
    assert agreement(z, y) > 0.97
    assert np.array_equal(z, UMAP().fit_transform(x))

    def interrupted(items, total, label):
        for done, item in enumerate(items):
            if label == "UMAP" and done == 5:
                raise KeyboardInterrupt
            yield item

    monkeypatch.setattr(driver, "tracked", interrupted)
    with pytest.raises(KeyboardInterrupt):
        UMAP().fit(x)


@pytest.mark.parametrize(
    "setting", [{"n_neighbors": 1}, {"min_dist": 2}, {"target_weight": 2}, {"n_components": 0}]
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        UMAP(**setting).fit(blobs()[0])
