"""The neighbour search, the graph that is built on it, and the measures of a map's quality."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import manifold

from jdimred import neighbor_recall, trustworthiness
from jdimred._numerics import indexing
from jdimred._numerics.models import Status
from jdimred._runtime import programs
from jdimred._runtime.driver import in_stages, map_opt_level
from jdimred.core import neighbours
from jdimred.core._embedding import graph as graphs
from tests.helpers import close

K = 10


def search(x, metric="euclidean", mask=None):
    mask = np.ones(len(x), bool) if mask is None else mask
    settings = {"n_neighbors": K, "metric": metric, "mask": mask}
    with in_stages(map_opt_level(len(x))):
        found = neighbours.fit(x.astype(np.float32), **settings)
    return jax.tree.map(np.asarray, found)


def true_distances(x, rows=None, metric="euclidean"):
    x = x.astype(np.float32).astype(float)
    return np.sort(cdist(x if rows is None else x[rows], x, metric), axis=1)[:, 1 : K + 1]


@pytest.fixture
def x(rng):
    return rng.standard_normal((200, 12))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_few_rows_are_searched_exactly(x, metric):
    found = search(x, metric)
    close(found.distances, true_distances(x, metric=metric), 1e-5)
    close(found.distances, np.take_along_axis(cdist(x, x, metric), found.indices, 1), 1e-5)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_units_do_not_matter(x, scale):
    close(search(x * scale).distances, true_distances(x * scale), 1e-5)


def test_tight_groups_far_apart_and_a_wild_cell(x):
    x[:100] += 1e4
    x[7, 3] = 999999999
    np.testing.assert_allclose(search(x).distances, true_distances(x), rtol=1e-4)


def test_a_cell_that_drowns_all_distances_is_flagged(x):
    x[7, 3] = -3e38
    assert search(x).status == Status.OUT_OF_RANGE


def test_a_zero_row_is_at_a_right_angle_to_all(x):
    x[5] = 0
    close(search(x, "cosine").distances[5], np.ones(K), 1e-6)


def test_repeated_and_masked_rows_are_no_neighbours(x):
    x[0, 0] = 0.0
    x[150:], x[0], x[60, 0] = x[50:100], np.nan, -0.0
    x[160, 0] = 0.0
    found = search(x, mask=np.arange(200) > 0)
    assert found.status == 0
    assert found.duplicate_of.tolist() == [-1, *range(1, 150), *range(50, 100)]
    assert (found.indices[150:] == -1).all()
    close(found.distances[1:150], true_distances(x[1:150]), 1e-5)
    assert search(x).status == Status.NON_FINITE


def test_fewer_rows_than_neighbours(x):
    found = search(x, mask=np.arange(200) < 4)
    assert ((found.indices[:4] >= 0) == (np.arange(K) < 3)).all()
    assert np.isinf(found.distances[:4, 3:]).all()


def _sheet(rng):
    return np.sin(rng.uniform(size=(9000, 3)) @ rng.standard_normal((3, 20)) * 3)


def _far_clusters(rng):
    return 300 * rng.standard_normal((150, 20))[rng.integers(150, size=9000)] + _noise(rng)


def _noise(rng):
    return rng.standard_normal((9000, 20))


def _with_wild_rows(rng):
    return _sheet(rng) * np.where(rng.uniform(size=(9000, 1)) < 0.01, 1e6, 1)


@pytest.mark.parametrize("make", [_sheet, _far_clusters, _noise, _with_wild_rows])
@pytest.mark.usually("noise")
def test_recall_of_many_rows(rng, make):
    x, rows = make(rng), np.arange(0, 9000, 9)
    found = search(x)
    hits = found.distances[rows] <= true_distances(x, rows)[:, -1:] * (1 + 1e-5)
    assert hits.mean() >= 0.95
    assert all(len({row, *found.indices[row]}) == K + 1 for row in rows)
    gaps = x[found.indices[rows]].astype(np.float32) - x[rows, None].astype(np.float32)
    np.testing.assert_allclose(found.distances[rows], np.linalg.norm(gaps, axis=2), rtol=1e-5)


def as_matrix(graph):
    rows = np.broadcast_to(graph.heads[:, None], graph.tails.shape)
    entries = graph.weights.ravel(), (rows.ravel(), graph.tails.ravel())
    return sparse.coo_array(entries, shape=graph.degrees.shape * 2).toarray()


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_the_graph_is_the_sum_of_both_directions_despite_a_hub(rng, tuned, platform):
    tuned(platform=platform)
    n_rows = 900
    indices = np.stack([(row + 1 + rng.permutation(30)[:6]) % n_rows for row in range(n_rows)])
    indices[::2] = (2 * np.arange(0, n_rows, 2)[:, None] - indices[::2]) % n_rows
    indices[40:-40, 0], indices[::7, 5] = 0, -1
    weights = np.where(indices < 0, 0, rng.uniform(0.1, 1, indices.shape)).astype(np.float32)

    def build(indices, weights):
        returned = graphs.returned(indices, weights)
        graph = graphs.join(indices, weights + jnp.maximum(returned, 0), returned >= 0)
        return graph, graphs.draws(graph, 64, jnp.uint32(1))

    graph, draws = jax.tree.map(np.asarray, programs.call(build, indices, weights))
    directed = np.zeros((n_rows, n_rows + 1))
    np.put_along_axis(directed, indices, weights, 1)
    expected = directed[:, :-1] + directed[:, :-1].T
    close(as_matrix(graph), expected, 1e-6)
    close(graph.degrees, expected.sum(1), 1e-5)
    counts = np.stack([np.bincount(column, minlength=n_rows) for column in draws.T])
    assert np.abs(counts - 64 * expected / expected.sum(1, keepdims=True)).max() < 1.01
    assert not counts[expected == 0].any()


def test_sums_in_integers_match_those_in_floats(rng, tuned):
    tuned(platform="gpu")
    indices, values = rng.integers(6, size=50_000), rng.normal(3, 1, 50_000).astype(np.float32)
    found = jax.jit(indexing.sum_by, static_argnums=2)(indices, values, 5)
    close(found, np.bincount(indices, values)[:5], 1e-6)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "precomputed"])
def test_trustworthiness_is_scikit_learns(x, metric):
    data, z = cdist(x, x) if metric == "precomputed" else x, x[:, :2]
    expected = manifold.trustworthiness(data, z, n_neighbors=K, metric=metric)
    assert trustworthiness(data, z, n_neighbors=K, metric=metric) == pytest.approx(expected, 1e-12)


def test_recall_counts_shared_neighbours(x):
    near, mapped = (cdist(t, t).argsort(axis=1)[:, 1 : K + 1] for t in (x, x[:, :2]))
    shared = np.array([len({*a} & {*b}) for a, b in zip(near, mapped, strict=True)]) / K
    assert neighbor_recall(x, x[:, :2]) == pytest.approx(shared.mean())
    assert neighbor_recall(x, x[:, :2], max_rows=100) == pytest.approx(shared.mean(), abs=0.02)


def test_measures_refuse_bad_input(x):
    with pytest.raises(ValueError, match="200 rows, but the map has 199"):
        neighbor_recall(x, x[1:, :2])
    with pytest.raises(ValueError, match="below half"):
        trustworthiness(x, x[:, :2], n_neighbors=100)
    z = x[:, :2].copy()
    x[3, 4] = np.nan
    with pytest.raises(ValueError, match="column 4, first in row 3"):
        neighbor_recall(x, z)
