"""A far class, a wild cell or a dominant column costs the others nothing."""

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis as PeerLDA

import jdimred
from jdimred import GDA, LDA, PCA, Batched, KernelPCA, TruncatedSVD, cross_validate
from tests.helpers import close

DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def with_far_class(rng, code, n_each=80, n_features=5):
    """Classes 0 and 1 lie 3 deviations apart in the column where class 2 holds ``code``."""
    y = np.repeat([0, 1, 2], n_each)
    x = rng.standard_normal((len(y), n_features))
    x[y == 1, 0] += 3
    x[y == 2, 0] = code
    return x, y


def rings(rng, n_rows, n_features=4):
    x = rng.standard_normal((n_rows, n_features))
    return x, (np.sum(x[:, :2] ** 2, axis=1) > 1.4) * 1


@DTYPES
@pytest.mark.parametrize("code", [999_999, -999_999_999, 1e30])
@pytest.mark.usually("float32")
def test_lda_is_the_same_however_far_the_third_class_is(code, dtype, rng):
    x, y = with_far_class(rng, 60)
    peer, near = PeerLDA().fit(x, y), y < 2
    x[y == 2, 0] = code
    x = x.astype(dtype)
    stream = LDA().partial_fit(x[::2], y[::2]).partial_fit(x[1::2], y[1::2])
    for model in (LDA().fit(x, y), stream, Batched(LDA()).fit([x, x], y)[1]):
        close(model.predict_proba(x)[near], peer.predict_proba(x[near]), 1e-2)
        assert (model.predict(x)[~near] == 2).all()
        assert np.array_equal(model.decision_function(x).argmax(axis=1), model.predict(x))


@pytest.mark.parametrize("cv", [4, "loo"])
@pytest.mark.exhaustive
def test_cross_validation_beside_a_far_class(cv, rng):
    x, y = with_far_class(rng, 60, 20)
    expected = cross_validate(PeerLDA(), x, y, cv=cv).predictions
    x[y == 2, 0] = 999_999_999
    assert np.array_equal(cross_validate(LDA(), x, y, cv=cv).predictions, expected)


def test_two_classes_may_share_a_far_code(rng):
    x, y = with_far_class(rng, 999_999_999)
    y[-40:], x[-40:, 1] = 3, x[-40:, 1] + 8
    assert (LDA().fit(x, y).predict(x) == y)[y > 1].all()
    x[y > 1, 0] = 1e30
    with pytest.warns(UserWarning, match="lost in rounding"):
        LDA().fit(x, y)


def test_a_column_without_spread_keeps_its_small_gaps(rng):
    x, y = with_far_class(rng, 0)
    x[:, 0] = np.array([0, 1, 999_999])[y]
    assert LDA().fit(x, y).score(x, y) == 1


def test_float32_discriminants_of_a_sparse_table_do_not_tie_beside_a_far_class(rng):
    x, y = with_far_class(rng, 999_999, 2000, 50)
    x[:, 2:] *= rng.random((len(x), 48)) < 0.05
    fitted, table = LDA().fit(x, y), sparse.csr_array(x.astype(np.float32))
    assert np.mean(fitted.decision_function(table).argmax(axis=1) == fitted.predict(x)) > 0.99


def test_a_sparse_table_with_a_far_class_or_an_offset(rng):
    x, y = with_far_class(rng, 999_999_999, 2000, 50)
    x[:, 2:] *= rng.random((len(x), 48)) < 0.05
    x[:, 1] = 1e6 + rng.integers(0, 10, len(x)) + y
    close(
        LDA().fit(sparse.csr_array(x), y).predict_proba(x), LDA().fit(x, y).predict_proba(x), 1e-4
    )

    x, y = x[y < 2].astype(np.float32), y[y < 2]
    x = np.tile(x, (2, 1))
    for model in (LDA().fit(x, np.tile(y, 2)), PCA(3).fit(x)):
        close(model.transform(sparse.csr_array(x)), model.transform(x), 1e-5)


@pytest.mark.parametrize(
    "selector",
    [
        jdimred.SelectKBest(k=2),
        jdimred.SequentialFeatureSelector(n_features_to_select=2),
        jdimred.RFE(n_features_to_select=2),
    ],
    ids=lambda selector: type(selector).__name__,
)
@pytest.mark.parametrize("code", [999_999, 1e12])
def test_selectors_keep_the_column_that_parts_the_near_classes(selector, code, rng):
    x, y = with_far_class(rng, code, 300)
    x[y == 1] += [-3, 0, 0, 4, 0]
    assert selector.fit(x, y).get_support(indices=True).tolist() == [0, 3]


@DTYPES
@pytest.mark.parametrize("decimals", [4, 6, 9])
def test_columns_that_are_dependent_up_to_rounding(decimals, dtype, rng):
    y = np.arange(240) % 3
    exact = rng.standard_normal((240, 5)) + y[:, None] * [1, 0, 0, 0, 0]
    exact -= exact.mean(axis=1, keepdims=True)
    x, fresh = exact.round(decimals).astype(dtype), rng.standard_normal((240, 5)).round(1)
    expected = PeerLDA().fit(exact, y).predict_proba(fresh)
    for model in (LDA().fit(x, y), LDA().partial_fit(x, y)):
        close(model.predict_proba(fresh), expected, 0.05)


@pytest.mark.parametrize("seed", range(4))
def test_elimination_is_not_led_by_a_dependence_up_to_rounding(seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((300, 8)) * [0.5, 1, 1, 1, 1, 1, 1, 1]
    x = (x - x.mean(axis=1, keepdims=True)).round(5)
    target = 5 * x[:, 0] + rng.standard_normal(300)
    for y, scoring in ((target, None), (target, "neg_mean_absolute_error"), (target > 0, None)):
        assert jdimred.RFE(n_features_to_select=1, scoring=scoring).fit(x, y).support_[0]


def test_one_column_can_be_shrunk():
    x, y = np.float32([[-2], [-1], [-1], [1], [1], [2]]), [0, 0, 0, 1, 1, 1]
    close(LDA(shrinkage="auto").fit(x, y).fisher_ratios_, LDA().fit(x, y).fisher_ratios_, 1e-6)


@pytest.mark.parametrize("share", [0.02, 0.05, 0.33, 0.6])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.exhaustive
def test_the_default_width_ignores_wild_rows_in_any_order(share, seed):
    rng = np.random.default_rng(seed)
    (x, y), fresh = rings(rng, 500), rings(rng, 500)
    clean = GDA().fit(x, y)
    x[rng.random(500) < share, 3] = 999_999_999
    models = [GDA().fit(x[order], y[order]) for order in map(rng.permutation, [500] * 3)]
    assert min(model.score(*fresh) for model in models) > clean.score(*fresh) - 0.05
    close([model.gamma_ for model in models], np.full(3, models[0].gamma_), 1e-9)


def test_a_tight_class_does_not_set_the_width_for_diffuse_ones(rng):
    x, y = rings(rng, 500)
    x[:400], y[:400] = 3 + 1e-4 * x[:400], 2
    close(GDA().fit(x, y).gamma_, 1 / x.var(axis=0).sum())


@pytest.mark.parametrize("kind", ["fading", "one heavy row"])
@pytest.mark.exhaustive
def test_landmarks_are_distinct_under_very_uneven_weights(kind, rng):
    x, y = rings(rng, 20_000, 2)
    weights = np.exp(-np.arange(20_000) / 200) if kind == "fading" else np.r_[1e5, np.ones(19_999)]
    model = GDA(n_landmarks=64).fit(x.astype(np.float32), y, weights)
    assert len(np.unique(model.model_.basis, axis=0)) > 55


@pytest.mark.parametrize("n_features", [2, 300])
@pytest.mark.usually("^300")
def test_rbf_kernel_pca_of_far_groups(n_features, rng):
    x = rng.standard_normal((500, n_features)) * 0.9 ** np.arange(n_features)
    x[250:, 0] += 1e9
    kernel = np.exp(-cdist(x, x, "sqeuclidean") / 2)
    kernel -= kernel.mean(axis=0)
    expected = np.linalg.eigvalsh(kernel - kernel.mean(axis=1, keepdims=True))[::-1][:3]
    model = KernelPCA(3, kernel="rbf", gamma=0.5).fit(x)
    close(model.eigenvalues_, expected, 1e-6)
    close(np.sum(model.transform(x) ** 2, axis=0), expected, 1e-6)


@pytest.mark.parametrize(("dtype", "spread"), [("f4", 3e3), ("f4", 1e9), ("f8", 1e9)])
@pytest.mark.parametrize("shape", [(240, 5), (30, 80), (30_000, 5)])
@pytest.mark.usually("shape1")
def test_the_noise_beside_a_dominant_column(shape, dtype, spread, rng):
    x = (rng.standard_normal(shape) * np.r_[spread, np.ones(shape[1] - 1)]).astype(dtype)
    z = x - x.mean(axis=0, dtype=float)
    rest = z[:, 1:] - np.outer(z[:, 0], z[:, 0] @ z[:, 1:]) / (z[:, 0] @ z[:, 0])
    model = PCA(1).fit(x)
    close(model.noise_variance_, np.sum(rest**2) / (shape[0] - 1) / (shape[1] - 1), 1e-4)
    with pytest.raises(ValueError, match="cannot continue"):
        model.partial_fit(x)


@pytest.mark.parametrize("solver", ["krylov", "covariance_eigh"])
@pytest.mark.usually("covariance")
def test_close_axes_beside_a_dominant_one(solver, rng):
    x = (rng.standard_normal((2000, 200)) + 6).astype(np.float32)
    axes = np.linalg.svd(x.astype(float), full_matrices=False)[2][:5]
    found = TruncatedSVD(5, algorithm=solver).fit(x).components_
    assert np.abs(np.sum(found * axes, axis=1)).min() > 0.9995


def test_what_no_refit_can_resolve_is_said(rng):
    x = rng.standard_normal((240, 5)) * [1e20, 1, 1, 1, 1]
    for estimator in (PCA(2), TruncatedSVD(2), KernelPCA(2)):
        with pytest.warns(UserWarning, match="lost in rounding"):
            estimator.fit(x)
    with pytest.warns(UserWarning, match="1 of 2 datasets need a look.*lost in rounding"):
        Batched(PCA(2)).fit([x, x / x.std(axis=0)])
    # Dependent columns are no loss.
    assert PCA().fit(x[:, [1, 1, 2, 3, 4]]).rank_ == 4


@pytest.mark.parametrize("n_rows", [8192, 8190])
@pytest.mark.exhaustive
def test_the_forest_bins_every_row_in_any_order(n_rows, rng):
    period, rare = np.arange(n_rows) % 4, rng.choice(n_rows, 6, replace=False)
    x = np.column_stack([period, rng.standard_normal(n_rows), 2 * rng.integers(2, size=n_rows)])
    x[rare, 2] = 1
    y = np.isin(period, (1, 2)) * 1
    for order in (np.arange(n_rows), rng.permutation(n_rows)):
        forest = jdimred.ForestSelector(10).fit(x[order], y[order])
        assert forest.oob_score_ > 0.995
        assert forest.support_.tolist() == [True, False, False]
    edges = jdimred.core.forest._bins.prepare(x, y, np.ones(n_rows, "f4"), 2).edges
    assert edges[2, :3].tolist() == [0.5, 1.5, np.inf]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.exhaustive
def test_neither_the_order_of_the_rows_nor_a_few_less_changes_the_answer(seed):
    rng = np.random.default_rng(seed)
    x, y = with_far_class(rng, 999_999)
    x[:, 1] = np.arange(len(x)) % 4
    x[:, 2] += 3 * (y == 1)
    fresh = x + rng.standard_normal(x.shape) * [0.3, 0, 0.3, 0.3, 0.3]
    subsets = [rng.permutation(len(x))[: len(x) - lost] for lost in (0, 1, 3)]
    for model in (LDA(), GDA(), GDA(n_landmarks=64)):
        expected = model.fit(x, y).score(fresh, y)
        assert expected > 0.95
        assert all(abs(model.fit(x[s], y[s]).score(fresh, y) - expected) < 0.02 for s in subsets)
    for selector in (jdimred.SelectKBest(k=2), jdimred.RFE(n_features_to_select=2)):
        for subset in subsets:
            assert selector.fit(x[subset], y[subset]).get_support(indices=True).tolist() == [0, 2]
