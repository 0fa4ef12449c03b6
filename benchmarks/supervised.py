"""PLS beside ikpls, QDA beside scikit-learn, and CCA beside NumPy."""

from functools import partial

import numpy as np

from benchmarks import data
from benchmarks.cases import OURS, Case, Contender, accuracy, construct, fitting, held_out


def regression(n_rows, n_features, n_targets, seed=0):
    x, rng = data.classes(n_rows, n_features, 2, seed)[0], np.random.default_rng(seed)
    y = x @ rng.standard_normal((n_features, n_targets), np.float32)
    return x, y + rng.standard_normal(y.shape, np.float32), x[:100], None


def _many(count, *shape):
    xs, ys, tests, _ = zip(*(regression(*shape, seed) for seed in range(count)), strict=True)
    return np.stack(xs), np.stack(ys), np.stack(tests), None


def _ikpls(algorithm, count, x, y):
    model = construct("ikpls.numpy.PLS", algorithm=algorithm, dtype=x.dtype.type)
    model.fit(x, y, count)
    return model


def _error_against(exact):
    """The judge of the largest difference from a float64 answer, beside that answer's spread."""

    def judge(x, y, x_test, y_test):
        expected = exact(x.astype(float), y.astype(float), x_test)
        return lambda found: float(np.abs(found - expected).max() / expected.std())

    return "error", judge, 1e-3


def _predicted(count, x, y, x_test):
    if x.ndim == 3:
        return np.stack([*map(partial(_predicted, count), x, y, x_test)])
    return _ikpls(2, count, x, y).predict(x_test, count)


def pls(gpu, count=20):
    def answer(model, x, x_test):
        return model.predict(x_test, count)

    ours = fitting("jdimred.PLSRegression", n_components=count)
    return [
        Contender(OURS, OURS, ours, lambda model, x, x_test: model.predict(x_test)),
        *(Contender(f"ikpls {n}", "peers", partial(_ikpls, n, count), answer) for n in (2, 1)),
    ]


def pls_batch(gpu, count=10):
    def ours(xs, ys):
        inner = construct("jdimred.PLSRegression", count)
        return construct("jdimred.Batched", inner).fit(xs, ys)

    def loop(algorithm, xs, ys):
        return [*map(partial(_ikpls, algorithm, count), xs, ys)]

    def answer(models, xs, tests):
        return np.stack([own.predict(x, count) for own, x in zip(models, tests, strict=True)])

    return [
        Contender(OURS, OURS, ours, lambda batch, xs, tests: batch.predict(tests)),
        *(Contender(f"ikpls {n}, loop", "peers", partial(loop, n), answer) for n in (2, 1)),
    ]


def _fast_curve(algorithm, jobs, x, y):
    path = "ikpls.fast_cross_validation.numpy.PLS"
    model = construct(path, algorithm=algorithm, dtype=x.dtype.type)
    settings = {"metric_function": _squared_errors, "n_jobs": jobs, "verbose": 0}
    return np.mean([*model.cross_validate(x, y, 20, np.arange(len(x)), **settings).values()], 0)


def _squared_errors(y, predicted):
    return np.mean((predicted - y) ** 2, axis=(1, 2))


def pls_curve(gpu):
    def ours(x, y):
        from jdimred import PLSRegression, cross_validate

        grid, scoring = {"n_components": range(1, 21)}, "neg_mean_squared_error"
        return -cross_validate(PLSRegression(), x, y, "loo", grid, scoring).grid_scores.mean(1)

    def refits(x, y):
        def errors(row):
            model = _ikpls(1, 20, np.delete(x, row, 0), np.delete(y, row, 0))
            return _squared_errors(y[[row]], model.predict(x[[row]]))

        return np.mean([*map(errors, range(len(x)))], 0)

    return [
        Contender(OURS, OURS, ours),
        Contender("ikpls 1, loop", "peers", refits),
        *(
            Contender(f"ikpls {n}, fast, n_jobs={jobs}", "peers", partial(_fast_curve, n, jobs))
            for n, jobs in ((1, 1), (1, -1), (2, -1))
        ),
    ]


def qda(gpu):
    def run(path, x, y, **settings):
        model = fitting(path, **settings)(x, y)
        model.predict(x)
        return model

    def answer(model, x, x_test):
        return model.predict_proba(x_test)

    theirs = partial(run, "sklearn.discriminant_analysis.QuadraticDiscriminantAnalysis")
    return [
        Contender(OURS, OURS, partial(run, "jdimred.QDA"), answer),
        *(
            Contender(f"scikit-learn {own}", "peers", partial(theirs, solver=own), answer)
            for own in ("eigen", "svd")
        ),
    ]


def _cca_by_hand(x, y, x_test=None):
    z, size = np.hstack([x, y], dtype=x.dtype), x.shape[1]
    z -= z.mean(axis=0)
    scatter = z.T @ z
    left, right = map(np.linalg.cholesky, (scatter[:size, :size], scatter[size:, size:]))
    whitened = np.linalg.solve(right, np.linalg.solve(left, scatter[:size, size:]).T)
    return np.linalg.svd(whitened, full_matrices=False)[1][:10]


def cca(gpu):
    ours = fitting("jdimred.CCA", n_components=10)
    return [
        Contender(OURS, OURS, ours, lambda model, x, x_test: model.correlations_),
        Contender("NumPy on the covariance", "peers", _cca_by_hand),
    ]


def _two_tables():
    z = data.classes(20_000, 800, 2)[0]
    return z[:, :500].copy(), z[:, 500:].copy(), z[:0], None


CASES = [
    Case(
        "pls",
        "PLS 20,000 x 1000, 5 targets, k=20",
        partial(regression, 20_000, 1000, 5),
        pls,
        *_error_against(partial(_predicted, 20)),
        {"peers": 1.3},
    ),
    Case(
        "pls_batch",
        "PLS 500 x (150 x 70), k=10",
        partial(_many, 500, 150, 70, 1),
        pls_batch,
        *_error_against(partial(_predicted, 10)),
        {"peers": 8},
    ),
    Case(
        "pls_curve",
        "PLS leave-one-out to k=20, 200 x 1000",
        partial(regression, 200, 1000, 1),
        pls_curve,
        *_error_against(lambda x, y, _: _fast_curve(1, 1, x, y)),
        {"peers": 5},
    ),
    Case(
        "qda",
        "QDA 40,000 x 128, 10 classes, fit and predict",
        partial(held_out, 5000, data.classes, 40_000, 128, 10),
        qda,
        "test accuracy",
        accuracy,
        0.005,
        {"peers": 2},
    ),
    Case(
        "cca",
        "CCA 20,000 x (500 + 300), k=10",
        _two_tables,
        cca,
        *_error_against(_cca_by_hand),
        {"peers": 2},
    ),
]
