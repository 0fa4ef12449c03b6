"""Sparse tables, streams and kernel PCA."""

from functools import partial

import numpy as np

from benchmarks import data
from benchmarks.cases import OURS, Case, Contender, construct, fitting, held_out, variance_error

_CHUNK_ROWS = 2500
_GAMMA = 1 / 5.8
_ARPACK = {"arpack": {}, "arpack, tol 0.1": {"tol": 0.1}}


def _attribute(name, power=1):
    return lambda model, x, x_test: np.asarray(getattr(model, name), float) ** power


def _error_of_squares(x, y, x_test, y_test, path, **settings):
    """Against ARPACK in float64, run to rounding."""
    exact = (
        construct(path, 50, random_state=0, **settings).fit(x.astype(float)).singular_values_ ** 2
    )
    return lambda found: float(np.max(np.abs(found / exact - 1)))


def sparse(gpu, name, solver_setting, others):
    answer = _attribute("singular_values_", 2)
    settings = {label: {solver_setting: "arpack"} | own for label, own in _ARPACK.items()} | others
    peer = partial(fitting, f"sklearn.decomposition.{name}", n_components=50, random_state=0)
    return [
        Contender(OURS, OURS, fitting(f"jdimred.{name}", n_components=50), answer),
        *(Contender(f"scikit-learn {k}", "peers", peer(**v), answer) for k, v in settings.items()),
    ]


def _streamed(path, **settings):
    def run(x, y):
        model = construct(path, **settings)
        for start in range(0, len(x), _CHUNK_ROWS):
            model.partial_fit(x[start : start + _CHUNK_ROWS])
        return model.explained_variance_

    return run


def stream(gpu):
    path = "sklearn.decomposition.IncrementalPCA"
    return [
        Contender(OURS, OURS, _streamed("jdimred.PCA", n_components=10)),
        *(
            # It drops variance at every chunk, so it gains accuracy by keeping more components.
            Contender(f"IncrementalPCA({k})", "peers", _streamed(path, n_components=k), _first_ten)
            for k in (10, 30)
        ),
    ]


def _first_ten(variances, x, x_test):
    return variances[:10]


def _error_of_kernel_values(x, y, x_test, y_test):
    settings = {"kernel": "rbf", "gamma": _GAMMA, "eigen_solver": "arpack", "random_state": 0}
    exact = construct("sklearn.decomposition.KernelPCA", 10, **settings).fit(x.astype(float))
    return lambda found: float(np.max(np.abs(found / exact.eigenvalues_ - 1)))


def kernel_pca(gpu):
    shared, answer = (
        {"n_components": 10, "kernel": "rbf", "gamma": _GAMMA},
        _attribute("eigenvalues_"),
    )
    peer = partial(fitting, "sklearn.decomposition.KernelPCA", random_state=0, **shared)
    settings = {label: {"eigen_solver": "arpack"} | own for label, own in _ARPACK.items()}
    settings["randomized"] = {"eigen_solver": "randomized"}
    return [
        Contender(OURS, OURS, fitting("jdimred.KernelPCA", **shared), answer),
        *(Contender(f"scikit-learn {k}", "peers", peer(**v), answer) for k, v in settings.items()),
    ]


_DOCUMENTS = partial(held_out, 0, data.documents, 200_000, 20_000, 0.002)
_RANDOMIZED = {"randomized": {}, "randomized, 10 rounds": {"n_iter": 10}}

CASES = [
    Case(
        "sparse_svd",
        "Truncated SVD, sparse 200,000 x 20,000 at 0.2%, k=50",
        _DOCUMENTS,
        partial(sparse, name="TruncatedSVD", solver_setting="algorithm", others=_RANDOMIZED),
        "eigenvalue error",
        partial(_error_of_squares, path="sklearn.decomposition.TruncatedSVD", algorithm="arpack"),
        1e-4,
        {"peers": 2},
    ),
    Case(
        "sparse_pca",
        "PCA, sparse 200,000 x 20,000 at 0.2%, k=50",
        _DOCUMENTS,
        partial(sparse, name="PCA", solver_setting="svd_solver", others={}),
        "variance error",
        partial(_error_of_squares, path="sklearn.decomposition.PCA", svd_solver="arpack"),
        1e-4,
        {"peers": 2},
    ),
    Case(
        "stream",
        "Streaming PCA 200,000 x 500, k=10, chunks of 2500",
        partial(held_out, 0, data.classes, 200_000, 500, 2),
        stream,
        "variance error",
        variance_error,
        1e-3,
        {"peers": 10},
    ),
    Case(
        "kernel_pca",
        "Kernel PCA 5000 x 50, k=10",
        partial(held_out, 0, data.curved_classes, 5000, 50, 5),
        kernel_pca,
        "eigenvalue error",
        _error_of_kernel_values,
        1e-4,
        {"peers": 2},
    ),
]
