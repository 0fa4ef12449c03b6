"""A table read in windows or blocks gives the answer of one read whole."""

import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.base import clone

from jdimred import (
    GDA,
    LDA,
    PCA,
    KernelPCA,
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
@pytest.mark.usually("Linear|Scaler|blas-PCA")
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
@pytest.mark.usually("^PCA")
def test_blocks_of_a_wide_table_equal_the_whole(estimator, rng, tuned):
    x, y = labelled(rng, 50, 300)
    weights = rng.integers(0, 3, 50)
    gappy = np.where(weights[:, None] == 0, np.nan, x)
    expected = clone(estimator).fit(gappy, y, weights).transform(x)
    read_in_parts(tuned, by_blas=True)
    for table in (gappy, np.asfortranarray(gappy)):
        close(clone(estimator).fit(table, y, weights).transform(x), expected, 1e-8)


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


def test_tiles_of_a_device_array_equal_the_whole(rng, tuned):
    x, y = labelled(rng, 1001, 7)
    expected = LDA().fit(x, y).predict_proba(x)
    tuned(max_tile_rows=256)
    on_device = jnp.asarray(x)
    close(LDA().fit(on_device, y).predict_proba(on_device), expected, 1e-4)
