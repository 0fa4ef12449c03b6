"""Cross-validation, the bootstrap and permutations, beside scikit-learn's tools."""

from functools import partial

import numpy as np

from benchmarks import data
from benchmarks.cases import OURS, Case, Contender, held_out

_SHRINKAGES = {"shrinkage": np.linspace(0, 0.95, 20)}


def _peers(run, solvers):
    return [
        Contender(f"scikit-learn {solver}, n_jobs={jobs}", "peers", partial(run, solver, jobs))
        for solver in solvers
        for jobs in (1, -1)
    ]


def _lda(solver):
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    return LinearDiscriminantAnalysis(solver=solver)


def sweep(gpu):
    def ours(x, y):
        from jdimred import LDA, cross_validate

        return cross_validate(LDA(), x, y, cv=10, grid=_SHRINKAGES).mean_score

    def peer(solver, jobs, x, y):
        from sklearn.model_selection import GridSearchCV

        return GridSearchCV(_lda(solver), _SHRINKAGES, cv=10, n_jobs=jobs).fit(x, y).best_score_

    return [Contender(OURS, OURS, ours), *_peers(peer, ["lsqr"])]


def leave_one_out(gpu):
    def ours(x, y):
        from jdimred import LDA, cross_validate

        return cross_validate(LDA(), x, y, cv="loo").mean_score

    def peer(solver, jobs, x, y):
        from sklearn.model_selection import LeaveOneOut, cross_val_score

        return cross_val_score(_lda(solver), x, y, cv=LeaveOneOut(), n_jobs=jobs).mean()

    return [Contender(OURS, OURS, ours), *_peers(peer, ["lsqr"])]


def permutations(gpu):
    def ours(x, y):
        from jdimred import LDA, permutation_test

        return permutation_test(LDA(), x, y, 1000).score

    def peer(solver, jobs, x, y):
        from sklearn.model_selection import permutation_test_score

        return permutation_test_score(_lda(solver), x, y, n_permutations=1000, n_jobs=jobs)[0]

    return [Contender(OURS, OURS, ours), *_peers(peer, ["lsqr", "svd"])]


def _resampled_variances(solver, x, seeds):
    from sklearn.decomposition import PCA

    draws = (np.random.default_rng(seed).integers(len(x), size=len(x)) for seed in seeds)
    return [PCA(3, svd_solver=solver).fit(x[rows]).explained_variance_ for rows in draws]


def resamples(gpu):
    def ours(x, y):
        from jdimred import PCA, bootstrap

        return bootstrap(PCA(3), x).replicates["explained_variance"]

    def peer(solver, jobs, x, y):
        from joblib import Parallel, delayed

        work = (
            delayed(_resampled_variances)(solver, x, part) for part in np.split(np.arange(1000), 20)
        )
        return np.concatenate(Parallel(jobs)(work))

    return [Contender(OURS, OURS, ours), *_peers(peer, ["covariance_eigh"])]


def _standard_error_error(x, y, x_test, y_test):
    """Against the delta method's standard error of the largest variance."""
    z = x - x.mean(0, dtype=float)
    expected = np.std((z @ np.linalg.eigh(z.T @ z)[1][:, -1]) ** 2) / len(x) ** 0.5
    return lambda replicates: float(abs(replicates[:, 0].std() / expected - 1))


def _table(n_rows, n_features):
    return partial(held_out, 0, data.classes, n_rows, n_features, 3)


_SCORE = ("cross-validated accuracy", lambda *tables: float, 0.005)
_SPREAD = ("standard error's error", _standard_error_error, 0.1)

CASES = [
    Case(
        "sweep",
        "LDA, 10 folds x 20 shrinkages, 5000 x 300",
        _table(5000, 300),
        sweep,
        *_SCORE,
        {"peers": 30},
    ),
    Case(
        "leave_one_out",
        "LDA leave-one-out, 2000 x 50",
        _table(2000, 50),
        leave_one_out,
        *_SCORE,
        {"peers": 200},
    ),
    Case(
        "resamples",
        "1000 PCA bootstraps, 2000 x 50, k=3",
        _table(2000, 50),
        resamples,
        *_SPREAD,
        {"peers": 8},
    ),
    Case(
        "permutations",
        "1000 permutations of 5-fold LDA, 500 x 50",
        _table(500, 50),
        permutations,
        *_SCORE,
        {"peers": 30},
    ),
]
