"""A table read in windows or blocks gives the answer of one read whole."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.feature_selection import f_classif

from jdimred import (
    GDA,
    LDA,
    PCA,
    FactorAnalysis,
    KernelPCA,
    SelectKBest,
    StandardScaler,
    TruncatedSVD,
)
from jdimred._tables import host, placement
from tests.helpers import close, labelled


def read_in_parts(tuned, by_blas):
    tuned(
        window_bytes=1, block_bytes=4096, bytes_per_worker=4096, min_blas_cells=0, use_blas=by_blas
    )


@pytest.fixture(params=["blas", "windows"])
def by_blas(request):
    """A CPU hands blocks to BLAS, and any other device is sent windows."""
    return request.param == "blas"


@pytest.fixture
def small_windows(tuned, by_blas):
    read_in_parts(tuned, by_blas)


@pytest.mark.parametrize(
    "estimator",
    [
        StandardScaler(),
        PCA(3),
        PCA(3, svd_solver="krylov", tol=1e-12),
        PCA(3, svd_solver="full"),
        LDA(),
        GDA(n_landmarks=20),
        GDA(),
    ],
    ids=str,
)
def test_windows_equal_the_whole(estimator, rng, tuned, by_blas):
    x, y = labelled(rng, 700, 9)
    weights = rng.integers(0, 3, 700)
    gappy = np.where(weights[:, None] == 0, np.nan, x)
    expected = clone(estimator).fit(gappy, y, weights).transform(x)
    read_in_parts(tuned, by_blas)
    assert placement.is_large(x)
    close(clone(estimator).fit(gappy, y, weights).transform(x), expected, 1e-8)


@pytest.mark.parametrize(
    "estimator",
    [PCA(3, standardize=True), TruncatedSVD(3), GDA(), KernelPCA(3, kernel="poly"), LDA()],
    ids=str,
)
def test_blocks_of_a_wide_table_equal_the_whole(estimator, rng, tuned):
    x, y = labelled(rng, 50, 300)
    weights = rng.integers(0, 3, 50)
    gappy = np.where(weights[:, None] == 0, np.nan, x)
    expected = clone(estimator).fit(gappy, y, weights).transform(x)
    read_in_parts(tuned, by_blas=True)
    for table in (gappy, np.asfortranarray(gappy)):
        close(clone(estimator).fit(table, y, weights).transform(x), expected, 1e-8)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("n_classes", [3, 40])
def test_class_moments_of_sorted_labels(n_classes, order, rng):
    y = np.sort(rng.integers(n_classes, size=30_000))
    x = np.asarray(rng.standard_normal((30_000, 6)) + y[:, None] % 3 + 1e3, np.float32, order)
    np.testing.assert_allclose(
        SelectKBest(k=1).fit(x, y).scores_, f_classif(x - np.float64(1e3), y)[0], 1e-4
    )


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_a_flat_spectrum_in_any_units(scale, rng):
    """The passes give way to the scatter, and the columns may be too large or small to square."""
    x = rng.standard_normal((2500, 100))
    expected = np.linalg.eigvalsh(np.corrcoef(x.T))[:-4:-1]
    model = PCA(3, standardize=True, svd_solver="krylov").fit(np.float32((x + 5) * scale))
    np.testing.assert_allclose(model.explained_variance_, expected, 1e-4)


def test_a_bad_weight_or_cell_in_a_late_block(rng):
    x, weights = rng.random((100_000, 6)), np.ones(100_000)
    weights[90_000] = -1
    with pytest.raises(ValueError, match="row 90000"):
        PCA(2).fit(x, sample_weight=weights)
    selector = SelectKBest(k=2).fit(x, x[:, 1] + x[:, 4])
    assert np.array_equal(selector.transform(x), x[:, [1, 4]])
    x[90_000, 3] = np.nan
    for use in (PCA(2).fit, selector.transform):
        with pytest.raises(ValueError, match="column 3, first in row 90000"):
            use(x)


def _offset_by(cells):
    def layout(x):
        memory = np.empty(x.size + cells, x.dtype)
        memory[cells:] = x.ravel()
        return memory[cells:].reshape(x.shape)

    return layout


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("keep", [0, 1 << 30])
@pytest.mark.parametrize(
    "layout",
    [
        *map(_offset_by, (0, 1, 7)),
        np.asfortranarray,
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.astype(np.int16),
        lambda x: x.astype(np.float16),
    ],
)
def test_any_layout_in_memory(layout, keep, rng, monkeypatch):
    monkeypatch.setattr(host, "_spare_memory", lambda: keep)
    x = rng.integers(100, size=(1000, 9)).astype(np.float32)
    close(StandardScaler().fit_transform(layout(x)), (x - x.mean(0)) / x.std(0), 1e-5)


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("rare", [1e-25, 1.0, 1e30])
@pytest.mark.parametrize("row", [0, 1, 777])
def test_what_a_sample_of_the_rows_does_not_show(rare, row):
    x = np.zeros((5000, 2), np.float32)
    x[row, 0], x[:, 1] = rare, 0.1
    model = StandardScaler().fit(x)
    np.testing.assert_allclose(model.scale_, [x[:, 0].std(dtype=float), 1], rtol=1e-5)
    np.testing.assert_allclose(model.mean_, x.mean(0, dtype=float), rtol=1e-3)


def test_a_memory_map_is_not_copied(rng, tmp_path):
    np.save(tmp_path / "x.npy", rng.standard_normal((400_000, 100), np.float32))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    tracemalloc.start()
    model = PCA(2).fit(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4
    close(model.mean_, x.mean(0, dtype=float), 1e-3)


def test_tiles_of_a_device_array_equal_the_whole(rng, tuned):
    x, y = labelled(rng, 1001, 7)
    expected = LDA().fit(x, y).predict_proba(x)
    tuned(max_tile_rows=256)
    on_device = jnp.asarray(x)
    close(LDA().fit(on_device, y).predict_proba(on_device), expected, 1e-4)


@pytest.mark.usefixtures("x64")
@pytest.mark.filterwarnings("ignore:Heywood")
@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize("order", ["C", "F"])
def test_results_on_the_host_are_those_of_the_core(order, offset, rng):
    x, y = labelled(rng, 20_000, 50)
    x = np.asarray(x + offset, np.float32, order)
    for estimator in (
        StandardScaler(),
        PCA(3, whiten=True),
        FactorAnalysis(2, rotation="promax"),
        LDA(1),
    ):
        model, core = estimator.fit(x, y).model_, estimator._method.core
        close(estimator.transform(x), core.transform(model, x), 1e-5)
    assert np.array_equal(estimator.predict(x), core.predict(model, x))
    x[19_000, 7] = np.inf
    with pytest.raises(ValueError, match="column 7, first in row 19000"):
        estimator.predict(x)


@pytest.mark.usefixtures("x64")
def test_kernels_on_the_host_are_those_of_the_core(rng):
    x, y = labelled(rng, 600, 300)
    estimator = GDA().fit(x[:100], y[:100])
    close(estimator.transform(x), estimator._method.core.transform(estimator.model_, x), 1e-9)
    assert np.array_equal(estimator.predict(x), estimator._method.core.predict(estimator.model_, x))
