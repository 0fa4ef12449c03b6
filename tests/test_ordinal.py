"""Polychoric correlations, rotations and reliability, against R or planted truth."""

import numpy as np
import pytest
from scipy import optimize, stats

from jdimred import PCA, FactorAnalysis, bootstrap, kmo, parallel_analysis, polychoric, reliability
from jdimred.core import rotation
from tests.helpers import close, frame, reference, values


@pytest.fixture(scope="module")
def bfi():
    return frame("bfi").dropna()


def like(found, expected):
    """The order and signs that make these columns most like the expected."""
    order = np.abs(expected.T @ found).argmax(axis=1)
    return np.eye(len(order))[:, order] * np.sign(np.sum(found[:, order] * expected, axis=0))


def close_loadings(found, entry, tolerance):
    close(found @ like(found, values(entry)), values(entry), tolerance)


def answers(rng, n_rows, loadings=(0.8, 0.7, 0.6, 0.7)):
    own = np.array(loadings)
    z = rng.standard_normal((n_rows, 1)) * own
    z += rng.standard_normal(z.shape) * np.sqrt(1 - own**2)
    return z, np.digitize(z, [-0.2, 0.5, 1.3]).astype(float)


def test_polychorics_and_their_factors_equal_r(bfi):
    expected = reference("bfi_ordinal", "polychoric")
    close(polychoric(bfi).correlation, values(expected["correlation"]), 1e-4)
    model = FactorAnalysis(5, "minres", "oblimin", correlation="polychoric").fit(bfi)
    close(model.uniquenesses_, values(expected["uniquenesses"]), 5e-3)
    close_loadings(model.loadings_, expected["loadings_oblimin"], 5e-3)


def test_principal_axes_ten_berge_scores_and_rotated_components_equal_psych(bfi):
    model = FactorAnalysis(5, "pa", "oblimin", scores="tenberge").fit(bfi)
    expected = reference("bfi_ordinal", "principal_axis")
    close(model.communalities_, values(expected["communalities"]), 1e-3)
    close_loadings(model.unrotated_loadings_, expected["loadings"], 1e-3)
    expected = reference("bfi_ordinal", "ten_berge")
    turn = like(model.loadings_, values(expected["loadings"]))
    np.testing.assert_allclose(
        model.transform(bfi[:20]) @ turn, values(expected["scores"]), 0, 5e-3
    )
    close(model.srmr_, expected["rms_residual"], 1e-3)
    rotated = PCA(5, standardize=True, rotation="varimax").fit(bfi).loadings_
    close_loadings(rotated, reference("bfi_ordinal", "rotated_pca")["loadings_varimax"], 1e-3)


def test_reliability_equals_psych(bfi):
    expected, found = reference("bfi_ordinal", "reliability"), reliability(bfi.iloc[:, 15:20])
    close(found[:3], [expected[own] for own in ("alpha", "standardised_alpha", "omega")], 1e-4)
    close(found.alpha_if_dropped, values(expected["alpha_if_dropped"]))


def test_alpha_is_its_formula_and_a_reversed_item_is_named(rng):
    x = answers(rng, 200)[1]
    close(reliability(x).alpha, 4 / 3 * (1 - x.var(0).sum() / x.sum(1).var()))
    with pytest.warns(UserWarning, match="column 0 run against.*reverse-keyed"):
        assert reliability(x * [-1, 1, 1, 1]).reversed.tolist() == [True, False, False, False]


def test_a_pair_has_the_likeliest_correlation_with_weights_gaps_and_unused_levels(rng):
    x, weights = answers(rng, 200, (0.97, 0.97, 0.6, 0.7))[1] ** 2, rng.integers(0, 3, 200)
    x[:30, 0] = np.nan
    found, rows = polychoric(x, sample_weight=weights), x.repeat(weights, axis=0)
    close(stats.norm.cdf(found.thresholds[1]), [np.mean(rows[:, 1] <= own) for own in (0, 1, 4)])
    counts = stats.contingency.crosstab(*rows[~np.isnan(rows[:, 0]), :2].T).count
    assert not counts.all()
    corners = np.stack(
        np.meshgrid(*([-9, *own, 9] for own in found.thresholds[:2]), indexing="ij"), 2
    )

    def loss(r):
        mass = np.diff(
            np.diff(stats.multivariate_normal(cov=[[1, r], [r, 1]]).cdf(corners)), axis=0
        )
        return -np.sum(counts * np.log(mass.clip(1e-99)))

    close(found.correlation[0, 1], optimize.minimize_scalar(loss, bounds=(0.5, 0.99)).x, 1e-4)


def test_binary_many_levelled_and_continuous_columns_recover_their_correlations(rng):
    z, x = answers(rng, 20_000)
    x[:, 0], x[:, 1], x[:, 2] = z[:, 0] > 1, np.digitize(z[:, 1], np.linspace(-1, 2, 10)), z[:, 2]
    found = polychoric(x)
    assert [*map(len, found.thresholds)] == [1, 10, 0, 3]
    close(found.correlation, np.corrcoef(z.T), 0.02)


@pytest.mark.exhaustive
def test_an_ordinal_model_has_no_test_but_intervals_and_checks(rng):
    x = answers(rng, 200)[1]
    x[0, 0] = np.nan
    model, matrix = FactorAnalysis(correlation="polychoric").fit(x), polychoric(x).correlation
    close(model.loadings_, FactorAnalysis().fit_correlation(matrix, 200).loadings_, 1e-7)
    assert np.corrcoef(model.transform(x)[:, 0], np.nanmean(x, axis=1))[0, 1] > 0.95
    resampled = bootstrap(model, x, n_resamples=8)
    text = model.summary(intervals=resampled)
    assert ("not valid" in text, "RMSEA" in text, "[" in text) == (True, False, True)
    close(text.to_frame()["F1 low"], resampled.intervals["loadings"][0, :, 0])
    close(kmo(x, correlation="polychoric").overall, kmo(correlation=matrix).overall)
    ordinal = parallel_analysis(x, correlation="polychoric")
    assert ordinal.n_components == 1
    assert ordinal.thresholds[0] > 1.02 * parallel_analysis(x[1:]).thresholds[0]


PLANTED = np.kron(np.eye(3), [[0.6], [0.5], [0.4], [0.55]])


@pytest.mark.parametrize("method", ["bifactor", "target", "procrustes"])
def test_a_planted_pattern_is_recovered(method, rng, x64):
    pattern, target = PLANTED * [1.1, 1, 0.9], np.where(PLANTED, np.nan, 0)
    correlation = np.eye(3) + 0.3 * (1 - np.eye(3)) * (method == "target")
    if method == "bifactor":
        pattern = np.column_stack([np.linspace(0.2, 0.35, 12), pattern])
        correlation, target = np.eye(4), None
    turn = np.linalg.qr(rng.standard_normal(correlation.shape))[0]
    given = pattern @ np.linalg.cholesky(correlation) @ turn
    found = rotation.rotate(given, method=method, target=target)
    close(found.loadings, pattern, 1e-6)
    close(found.factor_correlation, correlation, 1e-6)


def test_rotated_components_keep_their_subspace_and_come_from_a_matrix_too(rng):
    x = rng.standard_normal((200, 3)) @ PLANTED.T + 0.4 * rng.standard_normal((200, 12))
    plain, model = (PCA(3, standardize=True, rotation=own).fit(x) for own in (None, "promax"))
    z = model.transform(x)
    close(np.cov(z.T), model.factor_correlation_)
    close(model.inverse_transform(z), plain.inverse_transform(plain.transform(x)))
    close(model.score_samples(x), plain.score_samples(x))
    close(model.loadings_ @ model.factor_correlation_, np.corrcoef(x.T, z.T)[:12, 12:])
    close(PCA(3).fit_correlation(np.corrcoef(x.T)).loadings_, plain.loadings_)


def test_more_starts_find_a_better_optimum():
    loadings = np.kron(np.eye(3), np.full((4, 1), 0.7))
    x = np.random.default_rng(17).multivariate_normal(
        np.zeros(12), loadings @ loadings.T + 0.5 * np.eye(12), 200, method="cholesky"
    )
    one, many = (FactorAnalysis(1, n_init=own).fit(x).chi_square_ for own in (1, 10))
    assert many < one - 5


def test_a_heywood_case_of_least_squares_adds_up_to_one():
    matrix = [[1, 0.8, 0.8], [0.8, 1, 0.55], [0.8, 0.55, 1]]
    with pytest.warns(UserWarning, match="Heywood"):
        model = FactorAnalysis(1, "minres").fit_correlation(matrix, 100)
    close(model.communalities_ + model.uniquenesses_, np.ones(3), 1e-7)


def test_determinacy_reliability_and_the_interval_of_the_rmsea():
    matrix = frame("harman74").iloc[:, -24:].to_numpy()
    model = FactorAnalysis(4, rotation="oblimin").fit_correlation(matrix, 145)
    close(
        model.determinacy_**2,
        np.diag(model.structure_.T @ np.linalg.solve(matrix, model.structure_)),
        1e-6,
    )
    shifts = model.rmsea_interval_**2 * model.dof_ * 144
    close(stats.ncx2.cdf(model.chi_square_, model.dof_, shifts), [0.95, 0.05], 1e-6)
    items = (abs(model.loadings_).argmax(1) == 0) & (abs(model.loadings_[:, 0]) >= 0.3)
    count, mean = items.sum(), matrix[items][:, items][np.triu_indices(items.sum(), 1)].mean()
    close(model.reliability_[0, :2], [count, count * mean / (1 + (count - 1) * mean)])
