import warnings

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from scipy import optimize, stats
from sklearn import decomposition
from sklearn.exceptions import ConvergenceWarning

from benchmarks.data import classes, questionnaires
from jdimred import Batched, FactorAnalysis
from jdimred._numerics.models import Status
from jdimred.core import factor
from tests.helpers import close, frame, reference, values

SIZES = {"harman74": 145, "bfi": 2436, "iris": 150}
FITS = [*(("harman74", k) for k in range(1, 7)), ("bfi", 5), ("bfi", 6), ("iris", 1)]


def correlations(name):
    data = frame(name)
    return data.iloc[:, 1:] if name == "harman74" else data.dropna().corr(numeric_only=True)


def fit(name, *arguments, dtype=np.float64, **settings):
    model = FactorAnalysis(*arguments, **settings)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Heywood")
        if name == "harman74":
            return model.fit_correlation(correlations(name).astype(dtype), 145)
        return model.fit(frame(name).dropna().select_dtypes("number").astype(dtype))


def assert_same_factors(model, loadings, phi, tolerance):
    """Equal up to the order and signs of the factors."""
    loadings = values(loadings)
    costs = np.minimum(
        *(np.abs(loadings[:, :, None] + s * model.loadings_[:, None]).sum(0) for s in (1, -1))
    )
    order = optimize.linear_sum_assignment(costs)[1]
    signs = np.sign(np.sum(model.loadings_[:, order] * loadings, axis=0))
    np.testing.assert_allclose(model.loadings_[:, order] * signs, loadings, atol=tolerance)
    found = model.factor_correlation_[np.ix_(order, order)] * signs * signs[:, None]
    np.testing.assert_allclose(
        found, np.eye(len(order)) if phi is None else values(phi), atol=tolerance
    )


@pytest.fixture
def x():
    return questionnaires(1, 300, 9, 2)[0][0].astype(float)


@pytest.mark.parametrize(("name", "count"), FITS)
@pytest.mark.usually("harman74-4|bfi-5|iris")
def test_maximum_likelihood_and_varimax_equal_factanal(name, count):
    expected, model = reference(name, f"factanal_{count}_tight"), fit(name, count, "ml", "varimax")
    np.testing.assert_allclose(model.uniquenesses_, values(expected["uniquenesses"]), atol=2e-4)
    assert list(model.feature_names_in_[model.heywood_]) == expected["heywood"]
    found = [model.chi_square_, model.dof_, model.p_value_]
    np.testing.assert_allclose(
        found, [expected[key] for key in ("chi_square", "dof", "p_value")], 1e-5
    )
    loadings = expected.get("loadings_varimax", expected["loadings_unrotated"])
    assert_same_factors(model, loadings, None, 2e-3)


@pytest.mark.parametrize(("name", "count"), FITS)
@pytest.mark.usually("harman74-4|iris")
def test_float32_uniquenesses_without_a_refit(name, count):
    matrix = correlations(name).to_numpy(np.float32)
    model = factor.fit_correlation(matrix, SIZES[name], n_components=count)
    expected = values(reference(name, f"factanal_{count}_tight")["uniquenesses"])
    np.testing.assert_allclose(model.uniquenesses, expected, atol=2e-3)
    assert model.status & ~Status.HEYWOOD == 0


@pytest.mark.parametrize(("name", "count"), [("harman74", 4), ("harman74", 6), ("bfi", 5)])
@pytest.mark.usually("harman74-4")
def test_promax_equals_factanal(name, count):
    expected = reference(name, f"factanal_{count}")
    model = fit(name, count, rotation="promax")
    assert_same_factors(model, expected["loadings_promax"], expected["promax_phi"], 2e-2)


def assert_equals_psych(model, expected):
    np.testing.assert_allclose(model.uniquenesses_, values(expected["uniquenesses"]), atol=2e-4)
    np.testing.assert_allclose(model.communalities_, values(expected["communalities"]), atol=2e-4)
    np.testing.assert_allclose(model.chi_square_, expected["chi_square"], rtol=1e-4)
    assert_same_factors(model, expected["loadings_oblimin"], expected["Phi"], 2e-3)


@pytest.mark.parametrize("method", ["ml", "minres"])
@pytest.mark.parametrize(("name", "count"), [("harman74", 4), ("bfi", 5)])
@pytest.mark.usually("harman74-4|bfi-5-ml")
def test_oblimin_equals_psych(name, count, method):
    model = fit(name, count, method, "oblimin")
    assert_equals_psych(model, reference(name, f"fa_{method}_{count}"))
    close(model.structure_, model.loadings_ @ model.factor_correlation_)
    close(model.factor_variance_.sum(), model.communalities_.sum())


def test_pairwise_correlations_equal_psych():
    data = frame("bfi")
    model = FactorAnalysis(5, "minres", "oblimin", missing="pairwise").fit(data)
    assert_equals_psych(model, reference("bfi", "fa_minres_5_pairwise"))
    seen = data.notna().to_numpy(float)
    assert (model.n_samples_, model.min_pair_count_) == (2800, (seen.T @ seen).min())
    assert model.smoothing_ == 0


def test_fit_indices_follow_from_the_chi_squares():
    model, tight = fit("harman74", 4, "ml", "varimax"), reference("harman74", "factanal_4_tight")
    chi_square, null = tight["chi_square"], reference("harman74", "bartlett")["chi_square"]
    close(model.rmsea_, np.sqrt((chi_square - 186) / (186 * 144)), 1e-6)
    close(model.bic_, chi_square - 186 * np.log(145), 1e-6)
    baseline = null / (144 - 53 / 6) / 276
    close(
        model.tli_,
        (baseline - tight["objective"] / 186) / (baseline - tight["objective"] / chi_square),
        1e-6,
    )


def test_summary():
    text = fit("harman74", 6, rotation="promax").summary(cutoff=0.3, sort=True)
    assert "maximum likelihood, promax rotation, n = 145" in text
    assert "Chi-square(147) = 157.32, p = 0.265" in text
    assert "Correlations" in text
    row = next(line for line in text.splitlines() if line.startswith("PaperFormBoard *"))
    assert len(row.split()) == 5


@pytest.mark.parametrize("optimizer", [optax.adam(0.02), optax.lbfgs()], ids=["adam", "lbfgs"])
@pytest.mark.usually("adam")
def test_any_optax_optimiser(optimizer, x):
    default, model = FactorAnalysis(2).fit(x), FactorAnalysis(2, optimizer=optimizer).fit(x)
    close(model.uniquenesses_, default.uniquenesses_, 1e-5)
    assert model.n_iter_ > default.n_iter_


def test_too_few_iterations_warn(x):
    with pytest.warns(ConvergenceWarning):
        FactorAnalysis(2, max_iter=1).fit(x)


@pytest.mark.parametrize("shape", [(300, 9), (400, 140), (40, 140)])
@pytest.mark.exhaustive
def test_the_likelihood_is_that_of_scikit_learn_run_to_the_end(shape):
    x = questionnaires(1, *shape, 2)[0][0].astype(float)
    peer = decomposition.FactorAnalysis(2, tol=1e-10, max_iter=10_000, svd_method="lapack").fit(x)
    model = FactorAnalysis(2, rotation="oblimin").fit(x)
    close(model.noise_variance_, peer.noise_variance_, 1e-4)
    close(model.score(x), peer.score(x), 1e-9)
    close(
        model.score_samples(x),
        stats.multivariate_normal(x.mean(0), model.get_covariance()).logpdf(x),
    )
    narrow = FactorAnalysis(2).fit(x.astype(np.float32))
    close(narrow.uniquenesses_, model.uniquenesses_, 1e-3)


def test_minimum_residuals_of_many_columns_are_stationary():
    x = questionnaires(1, 40, 140, 2)[0][0].astype(float)
    model = FactorAnalysis(2, "minres").fit(x)
    residuals = np.corrcoef(x.T) - model.loadings_ @ model.loadings_.T
    np.fill_diagonal(residuals, 0)
    assert np.abs(residuals @ model.loadings_).max() < 1e-6
    assert np.isnan(model.chi_square_)


def test_wide_data_builds_no_square_matrix():
    program = str(jax.make_jaxpr(lambda x: factor.fit(x, n_components=2))(np.ones((10, 777))))
    assert "[10,777]" in program
    assert "777,777" not in program


def test_the_likelihood_of_many_float32_rows():
    x = questionnaires(1, 3000, 80, 7)[0][0]
    model = FactorAnalysis(7).fit(x)
    normal = stats.multivariate_normal(model.mean_, model.get_covariance().astype(float))
    close(model.score_samples(x), normal.logpdf(x), 1e-5)


def test_scores(x):
    z, model = (x - x.mean(0)) / x.std(0), FactorAnalysis(2, rotation="oblimin").fit(x)
    close(model.transform(x), z @ np.linalg.solve(np.corrcoef(x.T), model.structure_), 1e-7)
    root = model.uniquenesses_[:, None] ** -0.5
    unbiased = np.linalg.lstsq(model.loadings_ * root, z.T * root)[0].T
    close(model.set_params(scores="bartlett").fit_transform(x), unbiased, 1e-7)


def test_a_row_with_gaps_is_scored_from_the_cells_it_has(x):
    model = FactorAnalysis(2, missing="pairwise").fit(x)
    row, seen = x[:1].copy(), np.arange(9) % 3 > 0
    row[:, ~seen] = np.nan
    covariance, centred = model.get_covariance()[np.ix_(seen, seen)], (row - model.mean_)[:, seen]
    close(model.transform(row), centred @ np.linalg.solve(covariance, model.components_.T[seen]))
    close(model.score_samples(row)[0], stats.multivariate_normal(cov=covariance).logpdf(centred))


@pytest.mark.parametrize("missing", [None, "pairwise"])
@pytest.mark.usually("None")
def test_a_table_read_in_windows(missing, tuned, x):
    x[::7, 2] = np.nan if missing else 0
    expected = FactorAnalysis(2, missing=missing).fit(x).loadings_
    tuned(window_bytes=1)
    close(FactorAnalysis(2, missing=missing).fit(x).loadings_, expected, 1e-7)


@pytest.mark.parametrize("method", ["ml", "minres"])
def test_a_heywood_case_is_held_at_the_bound_and_named(method):
    matrix = pd.DataFrame([[1, 0.8, 0.7], [0.8, 1, 0.4], [0.7, 0.4, 1]], columns=list("abc"))
    with pytest.warns(UserWarning, match="Heywood case: the uniqueness of column 'a'"):
        model = FactorAnalysis(1, method).fit_correlation(matrix, 100)
    assert model.uniquenesses_[0] == 0.005
    assert model.heywood_.tolist() == [True, False, False]


def test_units_do_not_matter(x):
    units = np.geomspace(1e-2, 1e3, 9)
    plain, scaled = FactorAnalysis(2).fit(x), FactorAnalysis(2).fit(x * units)
    close(scaled.loadings_, plain.loadings_, 1e-8)
    close(scaled.components_, plain.components_ * units, 1e-8)
    from_covariance = FactorAnalysis(2).fit_correlation(np.cov((x * units).T, bias=True), 300)
    close(from_covariance.components_, scaled.components_, 1e-8)


def test_a_model_that_is_not_identified_says_so(x):
    with pytest.warns(UserWarning, match="not identified: 4 variables can determine at most 1"):
        model = FactorAnalysis(3).fit(x[:, :4])
    assert np.isnan(model.p_value_)
    assert "not identified" in model.summary()


@pytest.mark.filterwarnings("ignore:Heywood")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_dependent_columns_get_a_fit_and_are_named(dtype, x):
    x[:, 8] = x[:, 0] + x[:, 3]
    with pytest.warns(UserWarning, match="exact linear dependence in columns 0, 3, 8"):
        model = FactorAnalysis(2).fit(x.astype(dtype))
    assert np.isfinite(model.loadings_).all()
    assert np.isnan(model.chi_square_)


def test_bad_tables_are_refused_by_column(x):
    constant, gappy = x.copy(), x.copy()
    constant[:, 4], gappy[:150, 1], gappy[149:, 5] = 0.1, np.nan, np.nan
    for missing in (None, "pairwise"):
        with pytest.raises(ValueError, match="Nothing varies in column 4"):
            FactorAnalysis(2, missing=missing).fit(constant)
    with pytest.raises(ValueError, match=r"columns 1, 5.*missing='pairwise'"):
        FactorAnalysis(2).fit(gappy)
    with pytest.raises(ValueError, match="Too few rows have both columns 1, 5"):
        FactorAnalysis(2, missing="pairwise").fit(gappy)


@pytest.mark.filterwarnings("ignore:Heywood")
def test_contradictory_pairs_are_smoothed_and_reported(rng):
    base, gap = rng.standard_normal(30), np.full(30, np.nan)
    x = np.block([[base, base, gap], [base, gap, base], [gap, base, -base]]).T
    with pytest.warns(UserWarning, match="smoothed"):
        model = FactorAnalysis(missing="pairwise").fit(x)
    close(model.smoothing_, 0.5, 1e-3)


@pytest.mark.parametrize(
    ("cells", "value", "message"),
    [
        (([1], [2]), 0.9, "not a correlation.*columns 1, 2"),
        (([1, 2], [2, 1]), 1.2, "not a correlation.*columns 1, 2, with 1.2"),
        (([3], [3]), 0, "not a correlation.*column 3"),
        (([1, 2], [2, 1]), np.nan, "NaN or infinity in columns 1, 2"),
        (([1, 2], [2, 1]), -0.9, "not positive definite.*columns [12], [12].*minres"),
    ],
)
def test_bad_matrices_are_refused_by_column(cells, value, message):
    matrix = 0.5 + 0.5 * np.eye(5)
    matrix[cells] = value
    with pytest.raises(ValueError, match=message):
        FactorAnalysis().fit_correlation(matrix, 100)


@pytest.mark.filterwarnings("ignore:Heywood")
def test_minimum_residuals_fit_an_indefinite_matrix():
    matrix = 0.5 + 0.5 * np.eye(5)
    matrix[[1, 2], [2, 1]] = -0.9
    with pytest.warns(UserWarning, match="not positive definite.*no test statistics"):
        assert np.isfinite(FactorAnalysis(1, "minres").fit_correlation(matrix, 100).loadings_).all()


@pytest.mark.exhaustive
def test_a_batch_of_tables_or_matrices():
    xs = questionnaires(4, 300, 9, 2)[0].astype(float)
    xs[2, :, 0] = 1
    estimator = FactorAnalysis(2, rotation="varimax")
    with pytest.warns(UserWarning, match="Dataset 2: Nothing varies in column 0"):
        batch = Batched(estimator).fit(xs)
    single = estimator.fit(xs[3])
    assert batch[3].summary() == single.summary()
    close(batch.score(xs)[3], single.score(xs[3]))
    matrices = [np.corrcoef(xs[i].T) for i in (0, 3)]
    for given in (matrices, np.stack(matrices)):
        from_matrices = Batched(estimator).fit_correlation(given, [50, 300])
        close(from_matrices.p_value_[1], single.p_value_, 1e-6)
        assert type(from_matrices[0]) is FactorAnalysis


@pytest.mark.filterwarnings("ignore:Heywood")
def test_float32_settles_on_a_flat_way_to_the_bound():
    x = classes(170, 7, 3, seed=7)[0]
    narrow, wide = (FactorAnalysis(3).fit(table) for table in (x, x.astype(float)))
    assert narrow.heywood_.any()
    assert narrow.n_iter_ <= wide.n_iter_ + 3
    close(narrow.uniquenesses_, wide.uniquenesses_, 1e-3)
