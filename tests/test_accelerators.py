"""What is done differently for a GPU or a TPU, run on whatever device there is."""

import threading
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.neighbors import kneighbors_graph

import jdimred
from jdimred import GDA, LDA, PCA, RFE, TSNE, UMAP, Batched, FactorAnalysis, ForestSelector, core
from jdimred._numerics import arithmetic, indexing, linalg
from jdimred._runtime import method, programs
from jdimred._tables import host, shards
from jdimred.core._embedding import field, forces
from tests.helpers import close, labelled, with_spectrum


@pytest.fixture(autouse=True)
def _as_on_a_gpu(tuned):
    tuned(platform="gpu")


@contextmanager
def as_on_a_cpu():
    with jax.default_device("cpu"), jdimred.tuning(platform="cpu"):
        yield


@pytest.fixture
def called(monkeypatch):
    """The function, the tuning and the arrays of each call of a program."""
    seen, stored = [], programs._program

    def program(function, fixed, stacked, options, layout):
        def call(*arrays):
            seen.append((function.__name__, options[0], jax.tree.leaves(arrays)))
            return stored(function, fixed, stacked, options, layout)(*arrays)

        return call

    monkeypatch.setattr(programs, "_program", program)
    return seen


def two_far_groups(rng):
    x, y = labelled(rng, 60, 12)
    return x + 1e3 * (np.arange(60) % 2)[:, None], y


def test_a_usual_fit_is_one_program_and_a_rare_one_is_repeated_in_full(called, rng):
    for (x, y), expected in ((labelled(rng, 60, 12), []), (two_far_groups(rng), ["fit"])):
        called.clear()
        found = GDA().fit(x, y)
        assert [name for name, *_ in called] == ["usual_fit", *expected]
        assert not found.model_.status
        with as_on_a_cpu():
            close(found.centroids_, GDA().fit(x, y).centroids_, 1e-8)


@pytest.mark.exhaustive
def test_in_a_batch_only_the_rare_and_the_bad_members_differ(rng):
    xs, ys = map(np.stack, zip(labelled(rng, 60, 12), *[two_far_groups(rng)] * 2, strict=True))
    xs[2, 0, 0] = np.nan
    with pytest.warns(UserWarning, match="Dataset 2: .* NaN"):
        found = Batched(GDA()).fit(xs, ys).gamma_
    with as_on_a_cpu():
        close(found, [*(GDA().fit(x, y).gamma_ for x, y in zip(xs[:2], ys, strict=False)), np.nan])


def test_a_factorisation_that_needs_a_larger_ridge_gets_it(called, rng, monkeypatch, tuned):
    tuned(workers=6)  # Keeps the patched programs apart from the others.
    x, y = labelled(rng, 90, 6)
    x = np.hstack([x, x, x]).astype(np.float32)
    monkeypatch.setattr(linalg, "least_ridge", lambda dtype: 1e-12)
    found = LDA().fit(x, y).predict_proba(x)
    assert [name for name, *_ in called][:2] == ["usual_fit", "fit"]
    with as_on_a_cpu():
        close(found, LDA().fit(x[:, :6], y).predict_proba(x[:, :6]), 1e-3)


@pytest.mark.parametrize("decay", [0.1, 3])
def test_subspace_iteration_of_fixed_degree(decay, rng, tuned):
    tuned(min_subspace_order=0)
    variances = np.arange(1.0, 171) ** -decay
    x, axes = with_spectrum(rng, 200, 170, variances)
    found = PCA(4).fit(x)
    np.testing.assert_allclose(found.explained_variance_, variances[:4], 1e-10)
    close(np.abs(found.components_ @ axes[:, :4]), np.eye(4), 1e-8)


@pytest.mark.parametrize("n_real", [3, 1])
@pytest.mark.exhaustive
def test_factors_from_a_tracked_subspace_are_those_of_krylov(n_real, rng):
    x = rng.standard_normal((200, n_real)) @ rng.standard_normal((n_real, 140))
    x += rng.standard_normal(x.shape)
    found = FactorAnalysis(3).fit(x)
    with as_on_a_cpu():
        close(found.covariance_, FactorAnalysis(3).fit(x).covariance_, 1e-6)


@pytest.mark.parametrize("size", [2, 3])
def test_jacobi_equals_lapack(size, rng):
    halves = rng.standard_normal((500, size, size)) * 10 ** rng.uniform(-4, 4, (500, size, 1))
    matrices = np.concatenate([halves @ halves.mT, halves + halves.mT]).astype(np.float32)
    matrices[:3] = [np.eye(size), np.zeros((size, size)), np.ones((size, size))]
    values, vectors = map(np.asarray, jax.jit(jax.vmap(linalg.eigh))(matrices))
    norm = np.abs(matrices).max((1, 2))[:, None] + 1e-30
    assert np.abs((values - np.linalg.eigvalsh(matrices.astype(float))) / norm).max() < 2e-6
    assert np.abs((vectors @ matrices - values[..., None] * vectors) / norm[..., None]).max() < 2e-6
    close(vectors @ vectors.mT, np.broadcast_to(np.eye(size), vectors.shape), 2e-6)


def test_each_sum_by_index_keeps_its_digits_beside_a_crowded_and_a_huge_one(rng):
    at = np.concatenate([np.arange(4000) % 100, np.full(1 << 20, 99), [0, 1, 100]])
    values = rng.uniform(1, 2, len(at)).astype(np.float32) * (np.arange(len(at)) < 4000)
    values[-3:] = 1e20, np.nan, np.inf
    expected = np.bincount(at, values)[:100]
    found = jax.jit(indexing.sum_by, static_argnums=2)(at, values, 100)
    np.testing.assert_allclose(found, expected, 2e-7)


def test_the_scatter_from_float16_parts_is_as_good_as_float32s(rng, tuned):
    tuned(half_product_rows=256)
    z = (rng.standard_normal((1000, 130)) * np.geomspace(1e-9, 1e9, 130)).astype(np.float32)
    weights = rng.uniform(0, 2, 1000).astype(np.float32)
    scatter = jax.jit(lambda: arithmetic.assemble(arithmetic.scatter_blocks(z, weights)))
    assert "xf16" in scatter.lower().as_text()
    exact = z.T.astype(float) * weights @ z
    norm = np.diagonal(exact) ** -0.5
    close(scatter() * norm * norm[:, None], exact * norm * norm[:, None], 2e-6)


@pytest.mark.usefixtures("x64")
def test_the_scatter_of_one_copy_has_a_slope_in_a_zero_weight(rng):
    x, weights = rng.standard_normal((20, 3)), np.arange(20.0) % 2
    slope = jax.grad(lambda own: core.moments.fit(x, weights=own).scatter[0, 0])(weights)
    close(slope, (x[:, 0] - np.average(x[:, 0], weights=weights)) ** 2)


@pytest.mark.parametrize("n_components", [1, 2, 3])
def test_the_field_on_one_grid_equals_the_sum_over_pairs(n_components, rng):
    points, present = rng.standard_normal((40, n_components), np.float32) * 3, np.ones(40, bool)
    found = jax.jit(lambda at: field.at(field.of(at, present), at))(points)
    for a, b in zip(found, jax.jit(forces.student_potential)(points, points, present), strict=True):
        close(a, b, 0.02)


def test_an_attribute_can_be_read_inside_jit(rng):
    lda = LDA().fit(*labelled(rng))
    close(jax.jit(lambda v: v @ lda.coef_.T)(np.ones(5, np.float32)), lda.coef_.sum(axis=1), 1e-2)


def test_windows_and_sparse_tables_get_the_compiler_options(called, compilations, rng, tuned):
    tuned(window_bytes=1 << 14)
    x, y = labelled(rng, 900, 7)
    LDA().fit(x, y).predict(x)
    PCA(2).fit(sparse.random_array((600, 500), density=0.05, rng=0))
    assert all(dict(own.compiler_options)["xla_gpu_autotune_level"] == 0 for _, own, _ in called)
    assert {details["fun_name"] for details in compilations} == {"jit(_invoke)"}


def test_sums_begin_while_later_windows_are_on_their_way(rng, tuned, monkeypatch):
    tuned(window_bytes=1 << 14)
    (x, y), summing, sent, step = labelled(rng, 900, 7), threading.Event(), [], host._step

    def slow_transfer(arrays):
        if isinstance(arrays, tuple):
            sent.append(len(sent) < 2 or summing.wait(60))
        return jax.device_put(arrays)

    monkeypatch.setattr(host, "_placed", slow_transfer)
    monkeypatch.setattr(host, "_step", lambda *given: summing.set() or step(*given))
    close(LDA().fit(x, y).means_[0], x[y == 0].mean(axis=0))
    assert sent == [True] * 4


_ON_DEVICE = {
    "umap": lambda x, y: UMAP(n_epochs=10).fit_transform(x).shape,
    "forest": lambda x, y: ForestSelector(2, n_features_to_select=2).fit(x, y).transform(x).shape,
    "rfe": lambda x, y: RFE().fit(x, x[:, 0] + y).scores_,
    "forward": lambda x, y: jdimred.SequentialFeatureSelector().fit(x, y).scores_,
    "cross_validate": lambda x, y: jdimred.cross_validate(LDA(), x, y).scores,
    "bootstrap": lambda x, y: jdimred.bootstrap(LDA(), x, y, 8).replicates["fisher_ratios"],
    "control_limits": lambda x, y: jdimred.control_limits(PCA(2), x).residual,
}


@pytest.mark.parametrize("name", _ON_DEVICE)
@pytest.mark.usually("^(?!umap|bootstrap|forest|rfe|forward)")
def test_a_table_on_the_device_stays_there(name, rng, monkeypatch):
    x, y = labelled(rng, 1024, 32)
    x, fetched = x.astype(np.float32), []

    def noting(convert):
        def converted(value, *rest, **keywords):
            fetched.append(value.size if isinstance(value, jax.Array) else 0)
            return convert(value, *rest, **keywords)

        return converted

    with monkeypatch.context() as patch:
        for convert in (np.asarray, np.array):
            patch.setattr(np, convert.__name__, noting(convert))
        found = _ON_DEVICE[name](jnp.asarray(x), y)
    assert 0 < max(fetched) < x.size / 2
    close(found, _ON_DEVICE[name](x, y), 1e-3)


@pytest.mark.exhaustive
def test_no_float64_reaches_a_tpu(called, rng, tuned):
    tuned(platform="tpu")
    x = labelled(rng)[0] + 1e9
    distances, graph = cdist(x, x), kneighbors_graph(x - 1e9, 20, mode="distance")
    distances[0, 0] = -1e-12
    assert (
        jdimred.trustworthiness(x, x)
        == jdimred.neighbor_recall(distances, x, metric="precomputed")
        == 1
    )
    fitted = TSNE(perplexity=5, max_iter=10, init="random", metric="precomputed").fit(graph)
    assert fitted.embedding_.dtype == fitted.transform(graph).dtype == np.float64
    wide = [
        name for name, _, arrays in called if any(getattr(a, "dtype", 0) == "f8" for a in arrays)
    ]
    assert not wide


@pytest.mark.exhaustive
def test_memory_is_read_from_the_device_of_the_table(rng, monkeypatch):
    asked = []
    monkeypatch.setattr(method, "_capacity", lambda device: asked.append(device) or np.inf)
    x, y = labelled(rng)
    table = jax.device_put(x, jax.devices()[-1])
    Batched(clone(fitted := LDA().fit(table, y))).fit(table[None], y)
    assert fitted.covariance_.shape == (5, 5)
    assert set(asked) == table.devices()


def test_one_device_under_a_named_sharding_is_not_sharded(rng):
    x = labelled(rng)[0].astype(np.float32)
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((1,), ("rows",), (kind,), devices=jax.devices()[:1])
        table = jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows")))
        assert shards.is_sharded(table) == (kind is AxisType.Explicit)
        close(PCA(2).fit_transform(table), PCA(2).fit_transform(x), 1e-4)
