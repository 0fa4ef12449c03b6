"""Scores equal scikit-learn's on refits, and tests keep their stated rate on noise."""

import numpy as np
import pytest
from sklearn import metrics
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import KFold, LeaveOneOut, cross_val_predict, cross_val_score

import jdimred
from jdimred import LDA, PCA, Batched, FactorAnalysis, cross_validate, permutation_test
from tests.helpers import close


def overlapping(rng, n_rows, n_classes):
    y = rng.permutation(np.arange(n_rows) ** 2 // n_rows * n_classes // n_rows)
    return rng.standard_normal((n_rows, 4)) + 0.5 * y[:, None], y


def with_gaps(rng, x, share):
    return np.where(rng.random(x.shape[-2:]) < share, np.nan, x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.usually("^2")
def test_every_scorer_equals_scikit_learn_on_refits(n_classes, rng):
    x, y = overlapping(rng, 90, n_classes)
    compared = 0
    for name in metrics.get_scorer_names():
        expected = cross_val_score(LDA(), x, y, cv=3, scoring=name)
        if not np.isnan(expected).any():
            found = cross_validate(LDA(), x, y, cv=3, scoring=name).scores
            np.testing.assert_allclose(found, expected, 1e-7, 1e-9, err_msg=name)
            compared += 1
    assert compared > 35


_OF_POOLED = {
    "balanced_accuracy": lambda y, p: metrics.balanced_accuracy_score(y, p.argmax(axis=1)),
    "f1": lambda y, p: metrics.f1_score(y, p.argmax(axis=1)),
    "roc_auc": lambda y, p: metrics.roc_auc_score(y, p[:, 1]),
    "neg_log_loss": lambda y, p: -metrics.log_loss(y, p),
}


@pytest.mark.parametrize("name", _OF_POOLED)
@pytest.mark.parametrize("cv", [LeaveOneOut(), KFold(20)], ids=["loo", "pairs"])
@pytest.mark.usually("^loo-roc")
def test_folds_too_small_for_a_score_are_pooled(name, cv, rng):
    x, y = overlapping(rng, 40, 2)
    expected = _OF_POOLED[name](y, cross_val_predict(LDA(), x, y, cv=cv, method="predict_proba"))
    for scoring in (name, metrics.get_scorer(name)):
        found = cross_validate(LDA(), x, y, cv=cv, scoring=scoring)
        assert found.pooled
        close(found.mean_score, expected, 1e-7)
    close(permutation_test(LDA(), x, y, 1, cv=cv, scoring=name).score, expected, 1e-7)
    search = {"n_features_to_select": 4, "cv": cv, "scoring": name}
    close(jdimred.RFE(**search).fit(x, y).scores_, [expected], 1e-7)
    backward = jdimred.SequentialFeatureSelector(**search, direction="backward")
    close(backward.fit(x, y).scores_, [expected], 1e-7)


def test_leave_one_out_r_squared_is_that_of_all_predictions(rng):
    x = rng.standard_normal((30, 3))
    y = x[:, 0] + rng.standard_normal(30) + 5
    expected = metrics.r2_score(y, cross_val_predict(LinearRegression(), x, y, cv=LeaveOneOut()))
    tuned = cross_validate(LinearRegression(), x, y, "loo", {"fit_intercept": [False, True]})
    assert tuned.best_params == {"fit_intercept": True}
    close(tuned.mean_score, expected)
    for model in (None, LinearRegression(positive=True)):
        search = jdimred.SequentialFeatureSelector(model, n_features_to_select=1, cv="loo")
        alone = cross_val_predict(LinearRegression(), x[:, :1], y, cv=LeaveOneOut())
        close(search.fit(x, y).scores_, [metrics.r2_score(y, alone)], 1e-7)


def test_a_scorer_that_reads_the_model_is_run_fold_by_fold(rng):
    x, y = overlapping(rng, 40, 2)
    found = cross_validate(LDA(), x, y, "loo", scoring=lambda model, x, y: model.counts_.sum())
    assert (found.pooled, found.mean_score) == (False, 39)
    with pytest.raises(ValueError, match="No setting has a score"):
        cross_validate(LDA(), x, y, 2, {"shrinkage": [0.1, 0.2]}, lambda *_: np.nan)


def test_members_share_their_permutations_and_the_seed_moves_nothing_else(rng):
    x, y = overlapping(rng, 40, 2)
    seed = np.random.RandomState(3)
    first, second = permutation_test(Batched(LDA()), [x, 2 * x], y, 31, random_state=seed)
    assert np.array_equal(first.null_scores, second.null_scores)
    other = permutation_test(LDA(), x, y, 31, random_state=4)
    assert other.score == first.score
    assert not np.array_equal(other.null_scores, first.null_scores)


def test_the_noise_of_wide_data_is_spread_over_all_other_directions(rng):
    x = rng.standard_normal((60, 4)) @ rng.standard_normal((4, 200))
    x += 0.1 * rng.standard_normal(x.shape)
    model = PCA(4).fit(x)
    close(model.explained_variance_.sum() + 196 * model.noise_variance_, x.var(0, ddof=1).sum())
    tuned = cross_validate(PCA(), x, cv=3, grid={"n_components": [4, 30, 39]})
    assert tuned.best_params == {"n_components": 4}


@pytest.mark.parametrize("kind", ["components", "factors"])
@pytest.mark.exhaustive
def test_parallel_analysis_keeps_its_rate_with_gaps(kind, rng):
    tables = with_gaps(rng, rng.standard_normal((40, 150, 8)), 0.33)
    found = [jdimred.parallel_analysis(x, kind=kind, missing="pairwise") for x in tables]
    assert sum(one.n_components > 0 for one in found) <= 6
    close(np.mean([one.eigenvalues for one in found], 0), found[0].simulated.mean(0), 0.1)


def test_parallel_analysis_with_gaps_takes_weights_as_repeats(rng):
    x, counts = with_gaps(rng, rng.standard_normal((75, 8)), 0.2), np.tile([1, 2, 3], 25)
    weighted = jdimred.parallel_analysis(x, sample_weight=counts, missing="pairwise")
    repeated = jdimred.parallel_analysis(x.repeat(counts, axis=0), missing="pairwise")
    close(weighted.thresholds, repeated.thresholds)


def test_bartletts_test_keeps_its_rate_with_gaps(rng):
    tables = with_gaps(rng, rng.standard_normal((300, 150, 8)), 0.33)
    found = [jdimred.bartlett_sphericity(x, missing="pairwise").p_value for x in tables]
    assert 0.02 < np.mean(np.less(found, 0.05)) < 0.09


@pytest.mark.filterwarnings("ignore:.*Heywood")
@pytest.mark.exhaustive
def test_the_test_of_a_factor_model_keeps_its_rate_with_gaps(rng):
    loadings = np.kron(np.eye(2), np.full((1, 5), 0.6))
    tables = rng.standard_normal((300, 500, 2)) @ loadings + 0.8 * rng.standard_normal(
        (300, 500, 10)
    )
    fits = Batched(FactorAnalysis(2, missing="pairwise")).fit(with_gaps(rng, tables, 0.25))
    assert 0.02 < np.mean(fits.p_value_ < 0.05) < 0.1
    assert fits.chi_square_.mean() > 2 * fits.corrected_chi_square_.mean() > 1.8 * fits.dof_[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.exhaustive
def test_a_row_gets_no_score_that_its_cells_do_not_determine(dtype, rng):
    loadings = np.kron(np.eye(2), np.full((1, 5), 0.7))
    x = (rng.standard_normal((500, 2)) @ loadings + 0.7 * rng.standard_normal((500, 10))).astype(
        dtype
    )
    rows = x[:4].copy()
    rows[0], rows[1, 1:], rows[2, 2:], rows[3, ::2] = np.nan, np.nan, np.nan, np.nan
    model = FactorAnalysis(2, rotation="varimax", missing="pairwise", scores="bartlett").fit(x)
    found = model.transform(rows)
    assert np.isnan(found[:3]).any(axis=1).all()
    assert np.nanmax(np.abs(found)) < 6
    assert np.isfinite(found[3]).all()

    limits = jdimred.control_limits(PCA(2, missing="em"), np.vstack([rows, x]), cv=2)
    assert np.isfinite([limits.t_squared, limits.residual]).all()
    assert limits.contains(rows[[0, 3]]).tolist() == [False, True]
    for fitted in (model, limits.pca):
        assert np.isnan(fitted.score_samples(rows)).tolist() == [True, False, False, False]
        close(fitted.score(rows), fitted.score(rows[1:]), 1e-5)


@pytest.mark.exhaustive
def test_the_flags_of_an_experiments_fits_reach_the_user(rng):
    x = rng.standard_normal((90, 4))
    with pytest.warns(UserWarning, match="Some folds had .*not identified"):
        cross_validate(FactorAnalysis(2), x, cv=3)
