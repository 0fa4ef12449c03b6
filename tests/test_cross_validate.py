import io
import signal
import sys

import numpy as np
import pytest
from sklearn import model_selection as selection, preprocessing
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline

from benchmarks.data import classes, questionnaires
from jdimred import (
    GDA,
    LDA,
    PCA,
    Batched,
    FactorAnalysis,
    SelectKBest,
    StandardScaler,
    VarianceThreshold,
    cross_validate,
    permutation_test,
)
from jdimred._runtime import progress
from jdimred.core import folds
from jdimred.estimators._problem import Problem, split
from jdimred.experiments import _loop
from tests.helpers import close, frame, reference, rows, values

LOG_LOSS = "neg_log_loss"


@pytest.fixture
def data():
    x, y = classes(90, 6, 3)
    return x.astype(float), y


@pytest.fixture
def compiled(monkeypatch):
    """Fail a test that falls back on the plain loop."""
    monkeypatch.delattr(_loop, "scores")


@pytest.mark.usefixtures("compiled")
@pytest.mark.parametrize(
    ("estimator", "scoring", "cv"),
    [
        (LDA(), None, 5),
        (LDA(shrinkage="auto"), LOG_LOSS, 5),
        (LDA(), "roc_auc_ovr", selection.ShuffleSplit(3, test_size=0.4, random_state=0)),
        (GDA(), LOG_LOSS, 5),
        (GDA(n_landmarks=20), LOG_LOSS, 5),
        (PCA(2, standardize=True), None, 5),
        (make_pipeline(StandardScaler(), PCA(0.8), LDA()), LOG_LOSS, 5),
        (
            make_pipeline(
                preprocessing.StandardScaler(), VarianceThreshold(), SelectKBest(k=3), LDA()
            ),
            "f1_macro",
            5,
        ),
    ],
    ids=lambda value: str(value)[:20],
)
@pytest.mark.usually("^(?!Generalized)")
def test_equals_real_refits(estimator, scoring, cv, data):
    result = cross_validate(estimator, *data, cv=cv, scoring=scoring)
    close(result.scores, selection.cross_val_score(estimator, *data, cv=cv, scoring=scoring))
    if cv == 5 and hasattr(estimator, "predict"):
        assert np.array_equal(result.predictions, selection.cross_val_predict(estimator, *data))


@pytest.mark.usefixtures("compiled")
@pytest.mark.exhaustive
def test_factor_analysis_by_held_out_likelihood():
    x = questionnaires(1, 300, 9, 2)[0][0].astype(float)
    result = cross_validate(FactorAnalysis(), x, grid={"n_components": [1, 2]})
    assert result.best_params == {"n_components": 2}
    close(result.scores, selection.cross_val_score(FactorAnalysis(2), x), 1e-7)


@pytest.mark.usefixtures("compiled")
@pytest.mark.parametrize(
    ("estimator", "grid", "n_features"),
    [
        (LDA(), {"shrinkage": [*np.linspace(0, 1, 9), "auto"]}, 6),
        (LDA(), {"shrinkage": [0.1, 0.5]}, 100),
        (GDA(), {"gamma": [0.1, 1], "ridge": [0.1, 1]}, 6),
        (make_pipeline(PCA(), LDA()), {"pca__n_components": [2, 3, 5]}, 6),
    ],
)
@pytest.mark.usually("estimator[02]")
def test_a_grid_equals_grid_search(estimator, grid, n_features):
    x, y = classes(90, n_features, 3)
    x = x.astype(float)
    result = cross_validate(estimator, x, y, grid=grid, scoring=LOG_LOSS)
    search = selection.GridSearchCV(estimator, grid, scoring=LOG_LOSS).fit(x, y)
    close(result.grid_scores.mean(axis=1), search.cv_results_["mean_test_score"], 1e-8)
    assert result.best_params == search.best_params_
    close(result.best_estimator.predict_proba(x), search.predict_proba(x))
    assert list(result.to_frame()) == [*grid, "fold", "score"]


def test_new_values_in_a_sweep_compile_nothing(data, compilations):
    cross_validate(LDA(), *data, grid={"shrinkage": [0.1, 0.2]})
    compilations.clear()
    cross_validate(LDA(), *data, grid={"shrinkage": [0.3, 0.7]})
    assert not compilations


@pytest.mark.parametrize(("name", "label"), [("iris", "Species"), ("sonar", "Class")])
@pytest.mark.usually("iris")
def test_leave_one_out_equals_mass(name, label, x64):
    table, expected = frame(name), reference(name, "lda")
    y, priors, held_out = table.pop(label), values(expected["prior"]), expected["leave_one_out"]
    result = cross_validate(LDA(priors=priors), table, y, cv="loo")
    assert list(np.flatnonzero(result.predictions != y) + 1) == held_out["misclassified_rows"]
    codes = np.unique(y, return_inverse=True)[1]
    logs = folds.lda_leave_one_out(table.to_numpy(), codes, n_classes=len(priors), priors=priors)[0]
    posterior = held_out["posterior_spread"]
    close(np.exp(logs)[rows(posterior)], values(posterior), 1e-6)


def test_the_closed_form_equals_weighted_refits(data, rng, x64):
    (x, y), weights = data, rng.uniform(1, 3, 90)
    logs, inaccurate, _ = folds.lda_leave_one_out(x, y, n_classes=3, weights=weights)
    assert not inaccurate.any()
    for row in (0, 1, 50):
        refit = LDA().fit(x, y, weights * (np.arange(90) != row))
        close(logs[row], refit.predict_log_proba(x[[row]])[0])


@pytest.mark.usefixtures("compiled")
@pytest.mark.parametrize(("cv", "shrinkage"), [(5, None), ("loo", None), ("loo", 0.3)])
@pytest.mark.usually("loo-None")
def test_one_huge_cell_and_a_class_of_one_row(cv, shrinkage, data):
    x, y = data[0].astype(np.float32), data[1].copy()
    x[7, 0], y[8] = 999999999, 3 if cv == "loo" else 0
    splitter = selection.LeaveOneOut() if cv == "loo" else cv
    expected = selection.cross_val_predict(LDA(shrinkage=shrinkage), x, y, cv=splitter)
    found = cross_validate(LDA(shrinkage=shrinkage), x, y, cv=cv).predictions
    assert np.array_equal(np.delete(found, 7), np.delete(expected, 7))


@pytest.mark.parametrize("estimator", [LDA(), LogisticRegression()], ids=["compiled", "loop"])
def test_groups_and_weights(estimator, data, rng):
    (x, y), groups, weights = data, np.arange(90) % 6, rng.integers(0, 3, 90)
    gappy = np.where(weights[:, None] == 0, np.nan, x)
    result = cross_validate(
        estimator, gappy, y, cv="loo", scoring=LOG_LOSS, groups=groups, sample_weight=weights
    )
    x, y, groups = (np.repeat(part, weights, axis=0) for part in (x, y, groups))
    settings = {"cv": selection.LeaveOneGroupOut(), "groups": groups, "scoring": LOG_LOSS}
    close(result.scores, selection.cross_val_score(estimator, x, y, **settings), 1e-6)
    assert np.array_equal(result.predictions.mask, weights == 0)


def test_a_precomputed_kernel(data):
    found = cross_validate(GDA(kernel="precomputed"), rbf_kernel(data[0], gamma=0.2), data[1])
    close(found.scores, cross_validate(GDA(gamma=0.2), *data).scores)


def test_a_gap_is_named(data):
    data[0][3, 2] = np.nan
    with pytest.raises(ValueError, match="column 2"):
        cross_validate(LDA(), *data)


def test_the_null_scores_are_those_of_the_plain_loop(data):
    found = permutation_test(LDA(), *data, 19, random_state=1)
    looped = permutation_test(
        LDA(), *data, 19, scoring=lambda m, x, y: m.score(x, y), random_state=1
    )
    close(found.null_scores, looped.null_scores)
    close(found.score, cross_validate(LDA(), *data).mean_score)
    assert (found.p_value, len(found.to_frame())) == (1 / 20, 19)


@pytest.mark.exhaustive
def test_p_values_of_noise_are_uniform(rng):
    sizes = rng.integers(36, 41, 200)
    xs, ys = [rng.standard_normal((n, 3)) for n in sizes], [np.arange(n) % 2 for n in sizes]
    xs[5] = xs[5] * np.nan
    with pytest.warns(UserWarning, match="1 of 200 datasets"):
        result = permutation_test(Batched(LDA()), xs, ys, 63)
    assert result[5] is None
    assert np.flatnonzero(np.isnan(result.p_value)).tolist() == [5]
    assert 0.01 <= np.mean(result.p_value <= 0.1) <= 0.16
    assert 0.45 < np.nanmean(result.p_value) < 0.6
    assert result.to_frame()["dataset"].nunique() == 199


def test_rows_are_permuted_within_groups(rng):
    groups = np.arange(120) // 20
    y = (groups % 2) ^ (rng.random(120) < 0.15)
    x = (groups % 2)[:, None] + 0.01 * rng.standard_normal((120, 2))
    assert permutation_test(LDA(), x, y, 63, cv=3).p_value == 1 / 64
    assert permutation_test(LDA(), x, y, 63, cv=3, groups=groups).p_value > 0.5


def test_groups_of_one_class_are_permuted_whole(rng):
    groups = np.repeat(np.arange(12), rng.integers(6, 10, 12))
    xs = rng.standard_normal((60, 12, 3))[:, groups] + 0.05 * rng.standard_normal((len(groups), 3))
    xs[0] += 9 * (groups % 2)[:, None]
    found = permutation_test(Batched(LDA()), xs, groups % 2, 63, cv=3, groups=groups)
    assert found.p_value[0] <= 3 / 64
    # Shuffled rows would take the likeness of replicates for an effect.
    assert np.mean(found.p_value[1:] <= 0.1) < 0.2


def test_unshuffled_folds_are_those_of_scikit_learn(rng):
    for count in range(2, 8):
        y = rng.choice(4, 97, p=[0.4, 0.2, 0.2, 0.2])
        found = split(Problem.of(LDA(), y[:, None], y, None, None), count, None)
        for fold, (_, test) in enumerate(selection.StratifiedKFold(count).split(y, y)):
            assert np.array_equal(found.test(fold), test)


def test_several_scorers_and_held_out_probabilities(data):
    scoring = ["balanced_accuracy", LOG_LOSS, "matthews_corrcoef"]
    model = LDA(priors="uniform")
    found = cross_validate(model, *data, scoring=scoring)
    expected = selection.cross_validate(LDA(priors=[1, 1, 1]), *data, scoring=scoring)
    assert found.route == "moments"
    for name in scoring:
        close(found.scores[name], expected[f"test_{name}"])
    close(found.probabilities, selection.cross_val_predict(model, *data, method="predict_proba"))


def test_a_bar_is_drawn_on_a_terminal_and_ctrl_c_stops_the_work(data, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            super().write(text)
            if self.getvalue().count("[") == 2 and "[" in text:
                signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        permutation_test(LDA(), *data, 100_000)
    assert "Permutations:" in sys.stderr.getvalue()
