"""Experiments over a batch: time courses, their corrections, and comparisons of methods."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.dummy import DummyClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_score

from benchmarks.decoding import epochs
from jdimred import LDA, Batched, compare, cross_decode, cross_validate, permutation_test, plot
from jdimred.experiments._corrections import corrected
from tests.helpers import close, labelled

XS, Y = epochs(12, 100, 3)[:2]
XS = XS.astype(float)
XS[4:8, :, 0] += 1.5 * Y
THEIRS = LinearDiscriminantAnalysis()


def test_leading_axes_and_a_bad_member():
    xs = XS.reshape(2, 6, 100, 3).copy()
    xs[1, 2, 5, 0] = np.nan
    with pytest.warns(UserWarning, match=r"Dataset \(1, 2\).*row 5"):
        found = cross_validate(Batched(LDA()), xs, Y, scoring="roc_auc")
    expected = np.array([cross_val_score(THEIRS, x, Y, scoring="roc_auc").mean() for x in XS])
    expected[8] = np.nan
    close(found.mean_score, expected.reshape(2, 6))
    line = plot.time_course(found, ax=Figure().subplots()).lines[-1]
    close(line.get_ydata(), np.nanmean(found.mean_score, axis=0))


@pytest.mark.parametrize("estimator", [LDA(), THEIRS], ids=["compiled", "loop"])
def test_every_pair_of_times(estimator):
    xs, expected = XS[3:6] + np.array([0, 1e6, 0])[:, None, None], np.zeros((3, 3, 5))
    for fold, (train, test) in enumerate(StratifiedKFold().split(Y, Y)):
        for i, j in np.ndindex(3, 3):
            odds = THEIRS.fit(xs[i, train], Y[train]).decision_function(xs[j, test])
            expected[i, j, fold] = roc_auc_score(Y[test], odds)
    found = cross_decode(estimator, xs, Y, scoring="roc_auc")
    assert (found.route == "loop") == (estimator is THEIRS)
    close(found.scores, expected)
    close(plot.decoding(found, ax=Figure().subplots()).collections[0].get_array(), expected.mean(2))


def test_an_effect_is_found_where_it_is():
    found = permutation_test(Batched(LDA()), XS, Y, 63, scoring="roc_auc")
    assert found.route[0] == "closed form"
    looped = permutation_test(THEIRS, XS[4], Y, 63, scoring="roc_auc")
    close(found.null_scores[4], looped.null_scores)
    for method in ("max", "cluster", "fdr"):
        assert np.flatnonzero(found.corrected(method)[:8] <= 0.05).tolist() == [4, 5, 6, 7]
    close(found.corrected("cluster", np.eye(12, k=1)), found.corrected("cluster"))
    close(found.corrected("fdr"), stats.false_discovery_control(found.p_value))
    (span,) = plot.time_course(found, correction="max", ax=Figure().subplots()).patches
    assert (span.get_x(), span.get_width()) == (3.5, np.sum(found.corrected("max") <= 0.05))


@pytest.mark.exhaustive
def test_the_family_wise_rate_on_smooth_noise(rng):
    noise = rng.standard_normal((100, 12, 100, 3))
    xs = sum(np.roll(noise, shift, axis=1) for shift in range(4))
    found = permutation_test(Batched(LDA()), xs, Y, 63, scoring="roc_auc")
    studies = list(zip(found.score, found.null_scores, strict=True))
    assert np.mean(found.p_value.min(axis=1) <= 0.1) > 0.4
    for method in ("max", "cluster"):
        alarms = [corrected(*own, method, None, 0.05).min() <= 0.1 for own in studies]
        assert 0.02 < np.mean(alarms) < 0.18


def test_methods_are_compared_on_the_same_folds(rng):
    datasets = {f"set {at}": labelled(rng, 90 + at, 6) for at in range(8)}
    datasets["gappy"] = (np.nan * datasets["set 0"][0], datasets["set 0"][1])
    methods = {"dummy": DummyClassifier(), "ours": LDA(), "same": LDA(shrinkage=0)}
    with pytest.warns(UserWarning, match="2 of 27 cells failed"):
        found = compare(methods, datasets)
    assert list(found.errors) == [("gappy", "ours"), ("gappy", "same")]
    close(found.scores[1, 1], cross_val_score(LDA(), *datasets["set 1"]).mean())
    assert found.mean_ranks == pytest.approx({"ours": 14.5 / 9, "same": 14.5 / 9, "dummy": 25 / 9})
    # Eight wins of eight have the chance 2 / 2^8, and Holm's first step triples it.
    close(found.pairwise["p_holm"], [3 / 128, 3 / 128, 1])
    assert found.to_frame()["seconds"].count() == 25
    *_, best, behind = plot.comparison(found, ax=Figure().subplots()).lines
    assert (list(best.get_ydata()), list(behind.get_ydata())) == ([0, 1], [2])
