"""What is timed: each piece of work, who does it, and how the answer is judged.

Contenders import their libraries when they run, so that a cold run pays only for its own.
"""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from benchmarks import by_hand, data

OURS = "jdimred"
HAS_INTELEX = importlib.util.find_spec("sklearnex") is not None


@dataclass(frozen=True)
class Contender:
    """``run(x, y)`` is timed. ``answer(result, x, x_test)`` gives what the case judges."""

    name: str
    group: str
    run: Callable[..., Any]
    answer: Callable[..., Any] = lambda result, x, x_test: result
    library: by_hand.Library | None = None


@dataclass(frozen=True)
class Case:
    """``make()`` gives x, y, x_test, y_test. ``judge`` of them gives a function of an answer.

    An error must be at most ``tolerance``; a score must be within it of ours.
    """

    name: str
    title: str
    make: Callable[[], tuple]
    contenders: Callable[[list[by_hand.Library]], list[Contender]]
    measure: str
    judge: Callable[..., Callable[[Any], float]]
    tolerance: float
    targets: dict[str, float] = field(default_factory=dict)

    def is_accurate(self, quality, ours):
        if self.measure.endswith("error"):
            return quality <= self.tolerance
        return quality >= ours - self.tolerance


def held_out(n_test, make, n_rows, *arguments):
    x, y = make(n_rows + n_test, *arguments)
    return x[:n_rows], y[:n_rows], x[n_rows:], y[n_rows:]


def held_out_of_each(n_test, n_datasets, n_rows, *arguments):
    xs, ys = data.many(n_datasets, n_rows + n_test, *arguments)
    parts = (xs[:, :n_rows], ys[:, :n_rows], xs[:, n_rows:], ys[:, n_rows:])
    return tuple(np.ascontiguousarray(part) for part in parts)


def variance_error(x, y, x_test, y_test):
    mean = x.mean(-2, dtype=np.float64, keepdims=True)
    blocks = (x[..., at : at + 8192, :] - mean for at in range(0, x.shape[-2], 8192))
    exact = np.linalg.eigvalsh(sum(z.mT @ z for z in blocks))[..., ::-1] / (x.shape[-2] - 1)
    return lambda found: float(np.max(np.abs(found / exact[..., : np.shape(found)[-1]] - 1)))


def accuracy(x, y, x_test, y_test):
    return lambda scores: float(np.mean(_as_columns(scores, y_test).argmax(-1) == y_test))


def auc(x, y, x_test, y_test):
    from sklearn.metrics import roc_auc_score

    def judged(scores):
        odds = np.diff(_as_columns(scores, y_test))[:, 0]
        return float(roc_auc_score(y_test, odds)) if np.isfinite(odds).all() else 0.0

    return judged


def _as_columns(scores, y):
    scores = np.asarray(scores)
    return scores if scores.ndim > y.ndim else np.stack([0 * scores, scores], axis=-1)


def construct(path, *arguments, **settings):
    module, name = path.rsplit(".", 1)
    return getattr(importlib.import_module(module), name)(*arguments, **settings)


def fitting(path, **settings):
    return lambda x, y: construct(path, **settings).fit(x, y)


def _fit_each(path, **settings):
    return lambda xs, ys: [fitting(path, **settings)(x, y) for x, y in zip(xs, ys, strict=True)]


def _fit_batch(path, **settings):
    return lambda xs, ys: construct("jdimred.Batched", construct(path, **settings)).fit(xs, ys)


def _pipeline(*steps):
    return construct("sklearn.pipeline.make_pipeline", *steps)


def _variances(model, x, x_test):
    models = model if isinstance(model, list) else [model]
    return np.squeeze([np.asarray(one.explained_variance_) for one in models])


def _decisions(model, x, x_test):
    if isinstance(model, list):
        return [one.decision_function(rows) for one, rows in zip(model, x_test, strict=True)]
    return model.decision_function(x_test)


def _linear(result, x, x_test):
    return x_test.astype(np.float64) @ result[0] + result[1]


def _handwritten(libraries, label, method, answer=Contender.answer, **settings):
    def contender(lib):
        group = "NumPy" if lib is by_hand.NUMPY else "GPU"
        run = partial(method, lib, **settings)
        return Contender(f"{lib.name} {label}", group, run, answer, lib)

    return [contender(lib) for lib in libraries]


def _pca_by_covariance(lib, x, y, count):
    return by_hand.pca_by_covariance(lib, x, count)


def _pca_randomized(lib, x, y, **settings):
    return by_hand.pca_randomized(lib, x, **settings)


_SK_PCA = "sklearn.decomposition.PCA"
_SK_LDA = "sklearn.discriminant_analysis.LinearDiscriminantAnalysis"
_PCA_SETTINGS = {
    "arpack": {"svd_solver": "arpack"},
    "arpack, tol 0.1": {"svd_solver": "arpack", "tol": 0.1},
    "randomized": {"svd_solver": "randomized"},
    "randomized, 4 rounds": {"svd_solver": "randomized", "iterated_power": 4, "n_oversamples": 22},
    "covariance_eigh": {"svd_solver": "covariance_eigh"},
}


def pca(gpu, count=10):
    found = [Contender(OURS, OURS, fitting("jdimred.PCA", n_components=count), _variances)]
    found += _handwritten(gpu, "covariance", _pca_by_covariance, count=count)
    for rounds in (4, 6):
        settings = {"count": count, "extra": 22, "rounds": rounds}
        found += _handwritten(gpu, f"randomized, {rounds} rounds", _pca_randomized, **settings)
    for label, settings in _PCA_SETTINGS.items():
        run = fitting(_SK_PCA, n_components=count, random_state=0, **settings)
        found.append(Contender(f"scikit-learn {label}", "peers", run, _variances))
    if HAS_INTELEX:
        run = fitting(
            "sklearnex.decomposition.PCA", n_components=count, svd_solver="covariance_eigh"
        )
        found.append(Contender("intelex", "peers", run, _variances))
    return found


def lda(gpu, n_classes, scaled=False):
    def peer(solver):
        steps = (
            [construct("sklearn.preprocessing.StandardScaler")]
            if scaled and solver != "svd"
            else []
        )
        return _pipeline(*steps, construct(_SK_LDA, solver=solver))

    return [
        Contender(OURS, OURS, fitting("jdimred.LDA"), _decisions),
        *_handwritten(gpu, "Cholesky", by_hand.lda, _linear, n_classes=n_classes),
        *(
            Contender(f"scikit-learn {s}", "peers", lambda x, y, s=s: peer(s).fit(x, y), _decisions)
            # "eigen" cannot factor the singular covariance that needs scaling.
            for s in ("lsqr", "svd", "eigen")[: 2 if scaled else 3]
        ),
    ]


def pca_batch(gpu, count=3):
    loops = {
        s: _fit_each(_SK_PCA, n_components=count, svd_solver=s)
        for s in ("auto", "arpack", "covariance_eigh")
    }
    return [
        Contender(OURS, OURS, _fit_batch("jdimred.PCA", n_components=count), _variances),
        *_handwritten([by_hand.NUMPY, *gpu], "batched", _pca_by_covariance, count=count),
        *(
            Contender(f"scikit-learn loop, {s}", "loop", run, _variances)
            for s, run in loops.items()
        ),
    ]


def lda_batch(gpu, n_classes=3):
    loops = {solver: _fit_each(_SK_LDA, solver=solver) for solver in ("svd", "lsqr", "eigen")}
    return [
        Contender(OURS, OURS, _fit_batch("jdimred.LDA"), _decisions),
        *_handwritten([by_hand.NUMPY, *gpu], "batched", by_hand.lda, _linear, n_classes=n_classes),
        *(
            Contender(f"scikit-learn loop, {s}", "loop", run, _decisions)
            for s, run in loops.items()
        ),
    ]


# The total variance of `data.curved_classes` in 50 columns is close to 5.8.
_GAMMA = 1 / 5.8


def _kernel_scores(x, x_test):
    return by_hand.rbf(by_hand.NUMPY, x_test.astype(float), x.astype(float), _GAMMA)


def gda(gpu, n_classes=5):
    def kernel_ridge(x, y):
        model = construct("sklearn.kernel_ridge.KernelRidge", alpha=0.1, kernel="rbf", gamma=_GAMMA)
        return model.fit(x, np.eye(n_classes, dtype=x.dtype)[y])

    def scores(dual, x, x_test):
        return _kernel_scores(x, x_test) @ dual

    settings = {"n_classes": n_classes, "gamma": _GAMMA}
    return [
        Contender(OURS, OURS, fitting("jdimred.GDA"), _decisions),
        *_handwritten(gpu, "kernel ridge", by_hand.kernel_ridge, scores, **settings),
        Contender("scikit-learn KernelRidge", "peers", kernel_ridge, lambda m, _, x: m.predict(x)),
    ]


def gda_landmarks(gpu, n_classes=5, n_landmarks=1000):
    def peer(solver):
        path = "sklearn.kernel_approximation.Nystroem"
        features = construct(path, gamma=_GAMMA, n_components=n_landmarks, random_state=0)
        return _pipeline(features, construct(_SK_LDA, solver=solver))

    def scores(result, x, x_test):
        return _linear(result, x, _kernel_scores(x[:n_landmarks], x_test))

    settings = {"n_classes": n_classes, "gamma": _GAMMA, "n_landmarks": n_landmarks}
    return [
        Contender(OURS, OURS, fitting("jdimred.GDA", n_landmarks=n_landmarks), _decisions),
        *_handwritten(gpu, "Nystroem + LDA", by_hand.nystroem_lda, scores, **settings),
        *(
            Contender(
                f"Nystroem + LDA {s}", "peers", lambda x, y, s=s: peer(s).fit(x, y), _decisions
            )
            for s in ("lsqr", "eigen")
        ),
    ]


def _likelihood_of(model, x, x_test):
    """The mean log likelihood of a row, by one float64 formula for all contenders."""

    def one(fitted, rows):
        loadings = np.asarray(fitted.components_, float)
        covariance = loadings.T @ loadings + np.diag(np.asarray(fitted.noise_variance_))
        misfit = np.trace(np.linalg.solve(covariance, np.cov(rows.T, bias=True)))
        return -(np.linalg.slogdet(2 * np.pi * covariance)[1] + misfit) / 2

    return one(model, x) if x.ndim == 2 else np.mean([*map(one, model, x)])


def factors(gpu, count, batch=False):
    ours = (_fit_batch if batch else fitting)("jdimred.FactorAnalysis", n_components=count)
    found = [Contender(OURS, OURS, ours, _likelihood_of)]
    peer = partial(_fit_each if batch else fitting, "sklearn.decomposition.FactorAnalysis")
    # "lapack" takes a full SVD of the table at every step, so only small tables try it.
    for solver in ("lapack", "randomized") if batch else ("randomized",):
        name = f"scikit-learn{' loop' * batch}, {solver}"
        run = peer(n_components=count, svd_method=solver)
        found.append(Contender(name, "peers", run, _likelihood_of))
    return found


_LIKELIHOOD = ("log likelihood", lambda *tables: float, 0.01)
_VARIANCES = ("variance error", variance_error, 1e-4)
_ACCURACY = ("test accuracy", accuracy, 0.005)
_TALL = partial(held_out, 5000, data.classes, 20_000, 1934, 2)
_SPRINGLEAF = partial(held_out, 20_000, data.springleaf, 145_231)

CASES = [
    Case("pca", "PCA 20,000 x 1934, k=10", _TALL, pca, *_VARIANCES, {"peers": 2.5, "GPU": 2}),
    Case(
        "lda",
        "LDA 20,000 x 1934",
        _TALL,
        partial(lda, n_classes=2),
        *_ACCURACY,
        {"peers": 5, "GPU": 2},
    ),
    Case(
        "pca_batch",
        "PCA 1000 x (500 x 60), k=3",
        partial(held_out_of_each, 0, 1000, 500, 60, 3),
        pca_batch,
        *_VARIANCES,
        {"loop": 10, "NumPy": 2, "GPU": 1},
    ),
    Case(
        "lda_batch",
        "LDA 1000 x (200 x 20)",
        partial(held_out_of_each, 50, 1000, 200, 20, 3),
        lda_batch,
        *_ACCURACY,
        {"loop": 30, "GPU": 1},
    ),
    Case(
        "gda",
        "GDA 4000 x 50, exact",
        partial(held_out, 10_000, data.curved_classes, 4000, 50, 5),
        gda,
        *_ACCURACY,
        {"peers": 2, "GPU": 1},
    ),
    Case(
        "gda_landmarks",
        "GDA 55,000 x 50, 1000 landmarks",
        partial(held_out, 10_000, data.curved_classes, 55_000, 50, 5),
        gda_landmarks,
        *_ACCURACY,
        {"peers": 4, "GPU": 1},
    ),
    Case(
        "factors",
        "Factors 20,000 x 1934, k=10",
        _TALL,
        partial(factors, count=10),
        *_LIKELIHOOD,
        {"peers": 8},
    ),
    Case(
        "factors_batch",
        "Factors 200 x (500 x 25), k=5",
        partial(data.questionnaires, 200, 500, 25, 5),
        partial(factors, count=5, batch=True),
        *_LIKELIHOOD,
        {"peers": 30},
    ),
    Case(
        "springleaf_pca",
        "PCA, synthetic Springleaf 145,231 x 1934, k=10",
        _SPRINGLEAF,
        pca,
        *_VARIANCES,
        {"peers": 2.5, "GPU": 2},
    ),
    Case(
        "springleaf_lda",
        "LDA, synthetic Springleaf 145,231 x 1934",
        _SPRINGLEAF,
        partial(lda, n_classes=2, scaled=True),
        "test AUC",
        auc,
        0.001,
        {"peers": 5, "GPU": 2},
    ),
]
