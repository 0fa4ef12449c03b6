import jax
import numpy as np
import pytest
import scipy.linalg
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from benchmarks.data import springleaf
from jdimred import LDA
from jdimred.core import lda
from tests.helpers import close, labelled, signed_like

DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def textbook(x, y):
    means = np.array([x[y == k].mean(0) for k in np.unique(y)])
    counts, gaps, residuals = np.bincount(y), means - x.mean(0), x - means[y]
    return means, counts, residuals.T @ residuals, gaps.T * counts @ gaps


@pytest.mark.parametrize(
    ("shape", "shrinkage"),
    [((60, 5, 3), 0), ((60, 5, 3), 0.4), ((20, 50, 4), 0.4), ((60, 2, 7), 0), ((200, 6, 20), 0)],
)
def test_equals_the_textbook(shape, shrinkage, rng):
    x, y = labelled(rng, *shape)
    model = LDA(shrinkage=shrinkage).fit(x, y)
    means, counts, within, between = textbook(x, y)
    close(model.within_scatter_, within)
    close(model.between_scatter_, between)
    shrunk = (1 - shrinkage) * within + shrinkage * np.diag(np.diag(within))
    covariance = shrunk / (len(x) - len(means))
    close(model.covariance_, covariance)

    ratios, axes = scipy.linalg.eigh(between, shrunk)
    count = model.n_components_
    close(model.fisher_ratios_, ratios[::-1][:count])
    axes = axes[:, ::-1][:, :count] * (len(x) - len(means)) ** 0.5
    close(model.scalings_, signed_like(axes, model.scalings_), 1e-8)
    assert (model.scalings_.max(0) >= -model.scalings_.min(0)).all()
    z = model.transform(x)
    close(model.structure_, np.corrcoef(x.T, z.T)[: x.shape[1], x.shape[1] :])

    gaps = means - x.mean(0)
    slopes = np.linalg.solve(covariance, gaps.T)
    bayes = (x - x.mean(0)) @ slopes - np.sum(gaps.T * slopes, 0) / 2 + np.log(counts / len(x))
    close(model.decision_function(x), bayes)
    close(x @ model.coef_.T + model.intercept_, bayes)
    close(model.predict_proba(x), softmax(bayes, axis=1), 1e-8)


def test_two_classes_give_log_odds(rng):
    x, y = labelled(rng, n_classes=2)
    model = LDA().fit(x, y)
    odds = np.diff(model.predict_log_proba(x))
    close(model.decision_function(x), odds[:, 0])
    close(x @ model.coef_.T + model.intercept_, odds)


def test_prediction_uses_all_axes(rng):
    x, y = labelled(rng)
    one = LDA(1).fit(x, y)
    assert one.transform(x).shape == (60, 1)
    close(one.predict_proba(x), LDA().fit(x, y).predict_proba(x))


@pytest.mark.parametrize("n_features", [5, 21, 80])
def test_estimated_shrinkage_is_oas_on_the_correlations(n_features, rng):
    x, y = labelled(rng, 60, n_features)
    within = textbook(x, y)[2]
    squares = np.sum(within**2 / np.outer(np.diag(within), np.diag(within)))
    p = n_features
    oas = min(((1 - 2 / p) * squares + p**2) / ((57 + 1 - 2 / p) * (squares - p)), 1)
    close(LDA(shrinkage="auto").fit(x, y).shrinkage_, oas)
    close(LDA().fit(x, y).shrinkage_, oas if 3 * p > 60 else 0.0)


@DTYPES
@pytest.mark.parametrize("n_noise", [2, 200])
def test_a_column_equal_to_the_label(dtype, n_noise, rng):
    y = np.arange(100) % 2
    x, fresh = (np.column_stack([y, rng.standard_normal((100, n_noise))]) for _ in range(2))
    assert LDA().fit(x.astype(dtype), y).score(fresh.astype(dtype), y) == 1


@DTYPES
@pytest.mark.parametrize("blur", [0, 1e-12, 1e-4])
def test_a_column_that_gives_one_class_away_does_not_drown_the_rest(dtype, blur, rng):
    x, y = labelled(rng, 300)
    x = np.column_stack([x, (y == 0) + blur * rng.standard_normal(300)]).astype(dtype)
    assert LDA().fit(x, y).score(x, y) > 0.97


@DTYPES
def test_a_signal_in_the_small_difference_of_two_columns(dtype, rng):
    y, common = np.arange(400) % 2, rng.standard_normal(400)
    x = np.column_stack([common, common + 1e-4 * (4 * y + rng.standard_normal(400))])
    model = LDA().fit(x.astype(dtype), y)
    close(model.fisher_ratios_, LDA().fit(x @ [[1, -1], [0, 1]], y).fisher_ratios_, 1e-2)


@pytest.mark.parametrize("n_rows", [60, 104, 130])
def test_accuracy_does_not_dip_where_rows_are_few(n_rows, rng):
    y = np.arange(n_rows + 2000) % 2
    x = rng.standard_normal((len(y), 100))
    x[:, :10] += 1.5 * y[:, None]
    assert LDA().fit(x[:n_rows], y[:n_rows]).score(x[n_rows:], y[n_rows:]) > 0.96


@DTYPES
def test_constant_duplicate_and_dependent_columns_change_no_prediction(dtype, rng):
    x, y = labelled(rng, 200)
    more = np.column_stack([x, np.full(200, 0.1), x[:, 0], 3 * x[:, 1] - x[:, 2]]).astype(dtype)
    found = LDA(shrinkage=0).fit(more, y).predict_proba(more)
    close(found, LDA().fit(x, y).predict_proba(x), 1e-3 if dtype == np.float32 else 1e-8)


def test_units_and_offsets_do_not_matter(rng):
    x, y = labelled(rng)
    moved = ((x + 1000) * [1e-25, 1e-3, 1, 1e4, 1e25]).astype(np.float32)
    found = LDA(shrinkage="auto").fit(moved, y).predict_proba(moved)
    close(found, LDA(shrinkage="auto").fit(x, y).predict_proba(x), 2e-3)


def test_priors_move_only_the_intercept(rng):
    x, y = labelled(rng, 100, n_classes=10)
    default, even = LDA().fit(x, y == 0), LDA(priors=[0.5, 0.5]).fit(x, y == 0)
    close(even.scalings_, default.scalings_)
    close(even.decision_function(x), default.decision_function(x) + np.log(9))


def test_unshrunk_and_underdetermined_is_the_same_padded_or_not(rng, x64):
    x, y = labelled(rng, 12, 20)
    padded = lda.fit(
        np.pad(x, ((0, 20), (0, 0))),
        np.pad(y, (0, 20)),
        n_classes=3,
        shrinkage=0.0,
        weights=np.arange(32) < 12,
    )
    close(padded.scalings, lda.fit(x, y, n_classes=3, shrinkage=0.0).scalings, 1e-7)


@pytest.mark.parametrize("shrinkage", [None, 0.0])
def test_wide_data_builds_no_square_matrix(shrinkage):
    x, y = np.zeros((10, 777), np.float32), np.zeros(10, int)
    program = str(jax.make_jaxpr(lambda: lda.fit(x, y, n_classes=2, shrinkage=shrinkage))())
    assert "[10,777]" in program
    assert "777,777" not in program


@pytest.mark.exhaustive
def test_float32_matches_float64_on_synthetic_springleaf():
    x, y = springleaf(16_000)
    areas = []
    for table in (x, x.astype(np.float64)):
        model = LDA().fit(table[:10_000], y[:10_000])
        areas.append(roc_auc_score(y[10_000:], model.decision_function(table[10_000:])))
    assert areas[1] > 0.7
    assert abs(areas[0] - areas[1]) < 0.001
