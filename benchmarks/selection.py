"""Feature selection, beside scikit-learn's selectors and forests."""

from functools import partial

import numpy as np

from benchmarks import data, fashion
from benchmarks.cases import HAS_INTELEX, OURS, Case, Contender, construct, fitting, held_out

_SK_LDA = "sklearn.discriminant_analysis.LinearDiscriminantAnalysis"


def _support(selector, x, x_test):
    return selector.get_support()


def _wrapper(package, name, model, solver=None, **settings):
    def run(x, y):
        estimator = construct(model, **({"solver": solver} if solver else {}))
        return construct(f"{package}.{name}", estimator, **settings).fit(x, y)

    return run


def _peer(name, solver, **settings):
    run = _wrapper("sklearn.feature_selection", name, _SK_LDA, solver, **settings)
    label = ", ".join([f"scikit-learn {solver}", *["n_jobs=-1"] * ("n_jobs" in settings)])
    return Contender(label, "peers", run, _support)


def _ours(name, count):
    run = _wrapper("jdimred", name, "jdimred.LDA", n_features_to_select=count)
    return Contender(OURS, OURS, run, _support)


def forward(gpu):
    name = "SequentialFeatureSelector"
    return [
        _ours(name, 10),
        *(
            _peer(name, solver, n_features_to_select=10, **jobs)
            for solver in ("lsqr", "svd")
            for jobs in ({}, {"n_jobs": -1})
        ),
    ]


def elimination(gpu):
    return [
        _ours("RFE", 20),
        *(_peer("RFE", s, n_features_to_select=20) for s in ("lsqr", "eigen")),
    ]


def large_forward(gpu):
    def everything(model, x, x_test):
        return np.ones(x.shape[1], bool)

    one_fit = Contender("one fit of jdimred's LDA", "one fit", fitting("jdimred.LDA"), everything)
    return [_ours("SequentialFeatureSelector", 50), one_fit]


def _out_of_bag(model, x, x_test):
    return model.oob_score_


def forests(gpu):
    def peer(label, group, package):
        path, settings = (
            f"{package}.ensemble.RandomForestClassifier",
            {"n_jobs": -1, "random_state": 0},
        )

        def run(x, y):
            fitting(path, **settings)(x, y)
            return y

        # The fit that is timed is bare, so another gives the score.
        return Contender(
            label,
            group,
            run,
            lambda y, x, _: fitting(path, oob_score=True, **settings)(x, y).oob_score_,
        )

    return [
        Contender(OURS, OURS, fitting("jdimred.ForestSelector"), _out_of_bag),
        peer("scikit-learn, bare fit", "peers", "sklearn"),
        *([peer("intelex, bare fit", "intelex", "sklearnex")] if HAS_INTELEX else []),
    ]


def _accuracy_of_kept(x, y, x_test, y_test):
    def judged(kept):
        return float(construct("jdimred.LDA").fit(x[:, kept], y).score(x_test[:, kept], y_test))

    return judged


def _standardised(*arguments):
    """scikit-learn's RFE depends on the units, so it is given the columns that ours works on."""
    x, y, x_test, y_test = held_out(*arguments)
    mean, std = (part(x, 0, float).astype(x.dtype) for part in (np.mean, np.std))
    return (x - mean) / std, y, (x_test - mean) / std, y_test


_KEPT = ("test accuracy of the kept", _accuracy_of_kept)
_OUT_OF_BAG = ("out-of-bag accuracy", lambda *tables: float, 0.01)

CASES = [
    Case(
        "select_forward",
        "Forward search with LDA, 2000 x 50, 10 columns, 5 folds",
        partial(held_out, 20_000, data.classes, 2000, 50, 3),
        forward,
        *_KEPT,
        0.005,
        {"peers": 50},
    ),
    Case(
        "select_rfe",
        "RFE with LDA, 5000 x 500 down to 20",
        partial(_standardised, 20_000, data.classes, 5000, 500, 3),
        elimination,
        *_KEPT,
        0.005,
        {"peers": 30},
    ),
    Case(
        "select_springleaf",
        "Forward search of 50, synthetic Springleaf 145,231 x 1934",
        partial(held_out, 20_000, data.springleaf, 145_231),
        large_forward,
        *_KEPT,
        0.05,
        {"one fit": 0.1},
    ),
    Case(
        "select_forest",
        "Forest with importances, 100 trees, 20,000 x 50",
        partial(held_out, 0, data.classes, 20_000, 50, 3),
        forests,
        *_OUT_OF_BAG,
        {"peers": 2},
    ),
]
if fashion.is_installed():
    title = "Forest with importances, 100 trees, Fashion-MNIST 60,000 x 784"
    CASES.append(Case("select_fashion", title, fashion.fashion_mnist, forests, *_OUT_OF_BAG))
