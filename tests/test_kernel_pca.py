import numpy as np
import pytest
from sklearn import decomposition
from sklearn.metrics.pairwise import rbf_kernel

from jdimred import PCA, KernelPCA
from tests.helpers import close, labelled, signed_like


@pytest.mark.parametrize(
    ("n_rows", "kernel", "dtype"),
    [(60, "rbf", "f8"), (60, "poly", "f8"), (600, "rbf", "f8"), (600, "rbf", "f4")],
)
def test_equals_scikit_learn(n_rows, kernel, dtype, rng):
    x, new = np.split(labelled(rng, n_rows + 20)[0].astype(dtype), [n_rows])
    ours = KernelPCA(4, kernel=kernel).fit(x)
    peer = decomposition.KernelPCA(4, kernel=kernel, eigen_solver="dense").fit(x.astype(float))
    tolerance = 1e-7 if dtype == "f8" else 1e-3
    close(ours.eigenvalues_, peer.eigenvalues_, tolerance / 100)
    close(ours.eigenvectors_, peer.eigenvectors_, tolerance)
    close(ours.transform(new), peer.transform(new), tolerance)


def test_the_linear_kernel_is_pca_far_from_the_origin(rng):
    x = labelled(rng)[0] + 1e7
    scores, expected = KernelPCA().fit_transform(x), PCA().fit_transform(x)
    close(scores, signed_like(expected, scores), 1e-7)


def test_a_precomputed_kernel(rng):
    x = labelled(rng)[0]
    model = KernelPCA(4, kernel="precomputed").fit(rbf_kernel(x))
    close(model.transform(rbf_kernel(x[:9], x)), KernelPCA(4, kernel="rbf").fit_transform(x)[:9])


def test_a_wide_kernel_in_float32_is_not_rounding(rng):
    x = labelled(rng)[0].astype("f4")
    peer = decomposition.KernelPCA(4, kernel="rbf", gamma=1e-7).fit(x.astype(float))
    close(KernelPCA(4, kernel="rbf", gamma=1e-7).fit(x).eigenvalues_, peer.eigenvalues_, 1e-4)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_landmarks_are_pca_of_the_nystroem_features(dtype, rng):
    x = labelled(rng, 9000)[0].astype(dtype)
    model = KernelPCA(3, kernel="rbf", gamma=0.02, n_landmarks=40).fit(x)
    landmarks = model.model_.basis.astype(float) / 0.02**0.5 + model.model_.origin
    values, vectors = np.linalg.eigh(rbf_kernel(landmarks, gamma=0.02))
    features = rbf_kernel(x.astype(float), landmarks, gamma=0.02) @ vectors / values**0.5
    scores = model.transform(x)
    expected = decomposition.PCA(3).fit_transform(features)
    close(scores, signed_like(expected, scores), 1e-7 if dtype == "f8" else 3e-3)


def test_too_many_components(rng):
    with pytest.raises(ValueError, match="more than n_landmarks=5"):
        KernelPCA(6, n_landmarks=5).fit(labelled(rng)[0])


def test_groups_that_are_thousands_of_widths_apart_in_float32(rng):
    x = np.float32(labelled(rng)[0] + 3000 * (np.arange(60) % 2)[:, None])
    peer = decomposition.KernelPCA(4, kernel="rbf").fit(x.astype(float))
    close(KernelPCA(4, kernel="rbf").fit(x).eigenvalues_, peer.eigenvalues_, 1e-5)


@pytest.mark.parametrize(("n_rows", "n_landmarks"), [(128, None), (400, None), (400, 100)])
def test_tiny_units(n_rows, n_landmarks, rng):
    x = rng.standard_normal((n_rows, 30)) / np.arange(1, 31) ** 0.2
    expected = np.linalg.svd(x - x.mean(axis=0), compute_uv=False)[:3] ** 2
    for unit in (1e-9, 1e-12):
        fitted = KernelPCA(3, n_landmarks=n_landmarks).fit((x * unit).astype(np.float32))
        close(fitted.eigenvalues_ / unit**2, expected, 1e-3)
