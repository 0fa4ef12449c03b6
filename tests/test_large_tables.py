"""Tables that are large enough to go to BLAS, with optimised programs."""

import tracemalloc

import numpy as np
import pytest
from sklearn.feature_selection import f_classif

from jdimred import (
    GDA,
    LDA,
    PCA,
    FactorAnalysis,
    SelectKBest,
    StandardScaler,
)
from tests.helpers import close, labelled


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


def test_a_memory_map_is_not_copied(rng, tmp_path):
    np.save(tmp_path / "x.npy", rng.standard_normal((400_000, 100), np.float32))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    tracemalloc.start()
    model = PCA(2).fit(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4
    close(model.mean_, x.mean(0, dtype=float), 1e-3)


@pytest.mark.usefixtures("x64")
@pytest.mark.filterwarnings("ignore:Heywood")
@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.exhaustive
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
