"""Tables of nearby sizes share programs, and give what the core gives at their exact size."""

import jax
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

from jdimred import GDA, LDA, PCA, KernelPCA, StandardScaler, TruncatedSVD, core, cross_validate
from jdimred._numerics.tuning import Tuning
from tests.helpers import close, close_trees, labelled, with_spectrum


@pytest.fixture(autouse=True)
def _default_buckets(tuned):
    tuned(min_rows=Tuning().min_rows, min_columns=Tuning().min_columns)


_PRIORS = np.array([0.5, 0.25, 0.25])
_EXACT = {
    "scaler": (StandardScaler(), lambda x, y: core.scaler.fit(x)),
    "pca": (PCA(3, whiten=True), lambda x, y: core.pca.fit(x, n_components=3, whiten=True)),
    "svd": (TruncatedSVD(3), lambda x, y: core.svd.fit(x, n_components=3)),
    "lda": (
        LDA(1, priors=_PRIORS),
        lambda x, y: core.lda.fit(x, y, n_classes=3, n_components=1, priors=_PRIORS),
    ),
    "gda": (GDA(), lambda x, y: core.gda.fit(x, y, n_classes=3)),
    "kernel-pca": (
        KernelPCA(3, kernel="rbf", gamma="scale"),
        lambda x, y: core.kernel_pca.fit(x, n_components=3),
    ),
}


@pytest.mark.parametrize("name", _EXACT)
@pytest.mark.parametrize("place", ["host", "in place", "device"])
@pytest.mark.usually("^host-(pca|lda)")
def test_every_field_is_that_of_the_exact_shape(name, place, rng, tuned, x64):
    (estimator, exact), (x, y) = _EXACT[name], labelled(rng, 64, 5)
    expected = exact(x, y)
    if place == "in place":
        tuned(min_blas_cells=0)
    fitted = clone(estimator).fit(jax.device_put(x) if place == "device" else x, y)
    close_trees(fitted.model_, expected, 1e-8)


@pytest.mark.parametrize("estimator", [PCA(2), LDA(), GDA()], ids=str)
def test_columns_classes_and_device_tables_share_a_fit(estimator, used, rng):
    for n_rows, n_features, n_classes in [(60, 5, 3), (50, 2, 4), (64, 8, 2)]:
        x, y = labelled(rng, n_rows, n_features, n_classes)
        with jax.enable_x64():
            tables = x, jax.device_put(x)
        close(*(estimator.fit(table, y).rank_ for table in tables))
    assert list(used).count("fit") == 1


def test_forty_counts_of_components_take_three_programs(used, rng):
    variances = 1 / np.arange(1.0, 201)
    x, axes = with_spectrum(rng, 400, 350, variances)
    for count in (*range(1, 41, 3), 11, 12, 21):
        fitted = PCA(count).fit(x)
        close(fitted.explained_variance_, variances[:count])
        close(np.abs(fitted.components_ @ axes[:, :count]), np.eye(count), 1e-7)
        close(fitted.noise_variance_, variances[count:].sum() / (350 - count))

    assert list(used) == ["fit"] * 3


def test_the_spare_axes_of_krylov_need_not_converge(rng, x64):
    variances = np.array([9, 5, *np.linspace(1, 0.999, 40)])
    x, probe = with_spectrum(rng, 60, 45, variances)[0], rng.standard_normal((2, 45))

    def loss(x, **sizes):
        return (core.pca.fit(x, solver="krylov", tol=1e-12, **sizes).components[:2] * probe).sum()

    slopes = jax.jit(jax.grad(lambda x: loss(x, n_components=4, max_rank=2)))(x)
    step = 1e-6 * rng.standard_normal(x.shape)
    rise = loss(x + step, n_components=2) - loss(x - step, n_components=2)
    close(np.sum(slopes * step), rise / 2, 1e-5)


def test_folds_of_many_shapes_share_a_program(used, rng):
    for shape in [(100, 4, 2), (311, 16, 10), (170, 9, 5)]:
        x, y = labelled(rng, *shape)
        x += 3 * rng.standard_normal(x.shape)
        expected = cross_val_score(LinearDiscriminantAnalysis(), x, y)
        close(cross_validate(LDA(), x, y).scores, expected)
    assert list(used) == ["merge_folds", "scores"]


@pytest.mark.exhaustive
def test_a_grid_of_components_in_a_pipeline_is_one_program(used, rng):
    x, y = labelled(rng, 150, 12)
    pipeline, grid = make_pipeline(PCA(whiten=True), GDA()), {"pca__n_components": range(1, 13)}
    scores = cross_validate(pipeline, x, y, grid=grid).grid_scores
    assert list(used).count("refit") == 1
    for count in (1, 5):
        close(
            scores[count - 1], cross_val_score(pipeline.set_params(pca__n_components=count), x, y)
        )
