import jax
import numpy as np
import pytest
from sklearn import decomposition

from jdimred import PCA
from jdimred._numerics import krylov
from jdimred._runtime import executor
from jdimred.core import pca
from tests.helpers import close, labelled, signed_like, with_spectrum

SOLVERS = ["covariance_eigh", "gram", "krylov", "full"]


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("shape", [(120, 50), (50, 120)])
def test_every_solver_finds_a_chosen_spectrum(solver, shape, rng):
    variances = 1 / np.arange(1, 41)
    x, axes = with_spectrum(rng, *shape, variances)
    model = PCA(3, svd_solver=solver).fit(x + 5)
    close(model.explained_variance_, variances[:3])
    close(model.explained_variance_ratio_, variances[:3] / variances.sum())
    largest = axes[np.abs(axes).argmax(0), np.arange(40)]
    close(model.components_, (axes * np.sign(largest)).T[:3], 1e-7)


@pytest.mark.parametrize(
    "variances",
    [
        np.ones(60),
        1 - np.arange(60) / 1e4,
        10.0 ** -np.arange(9),
        [5, 5, 5, 5, 1],
        [2, 1],
        [3, 2, 1],
    ],
    ids=["flat", "nearly-flat", "steep", "tied", "low-rank", "exact-rank"],
)
@pytest.mark.parametrize("solver", ["covariance_eigh", "krylov"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.usually("float32")
def test_iterative_solvers_on_hard_spectra(variances, solver, dtype, rng):
    x, _ = with_spectrum(rng, 120, 64, variances)
    model = PCA(3, svd_solver=solver).fit(x.astype(dtype))
    expected = np.pad(variances, (0, 3))[:3]
    np.testing.assert_allclose(model.explained_variance_, expected, rtol=1e-4)
    close(model.components_ @ model.components_.T, np.diag(expected > 0) * 1.0, 1e-5)


def test_krylov_finds_an_axis_that_its_sample_does_not_show(rng):
    x = np.zeros((9000, 41), np.float32)
    x[2:, :40] = rng.standard_normal((8998, 40)) / np.arange(1, 41)
    x[:2, 40] = [100, -100]
    x[2:, :40] -= x[2:, :40].mean(0)
    close(PCA(1, svd_solver="krylov").fit(x).explained_variance_, [20000 / 8999], 1e-4)


def test_krylov_that_does_not_converge_gives_way_to_a_direct_solver(monkeypatch, rng, tuned):
    tuned(workers=5)  # Keeps the patched program apart from the others.
    monkeypatch.setattr(krylov, "_MAX_ROUNDS", 1)
    variances = 1 / np.arange(1, 31)
    x, _ = with_spectrum(rng, 100, 37, variances)
    close(PCA(2, svd_solver="krylov").fit(x).explained_variance_, variances[:2])


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("n_components", [2, 0.9, None])
def test_equals_scikit_learn(n_components, whiten, rng):
    x, _ = labelled(rng)
    ours, theirs = PCA(n_components, whiten=whiten), decomposition.PCA(n_components, whiten=whiten)
    z = ours.fit_transform(x)
    close(z, theirs.fit_transform(x))
    close(ours.inverse_transform(z), theirs.inverse_transform(z))
    close(ours.score_samples(x), decomposition.PCA(n_components).fit(x).score_samples(x))
    for name in ("singular_values_", "mean_", "noise_variance_", "n_components_", "n_samples_"):
        close(getattr(ours, name), getattr(theirs, name))


def test_standardized_pca_ignores_units_and_its_loadings_are_correlations(rng):
    x, _ = labelled(rng)
    units = np.array([1e-25, 1e-3, 1, 1e4, 1e25])
    model = PCA(standardize=True).fit((x * units).astype(np.float32))
    z = model.transform((x * units).astype(np.float32))
    close(z, PCA(standardize=True).fit_transform(x), 1e-4)
    close(model.loadings_, np.corrcoef(x.T, z.T)[:5, 5:], 1e-4)
    close(model.inverse_transform(z) / units, x, 1e-4)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e4), (np.float64, 1e8)])
@pytest.mark.usually("float32")
def test_a_far_origin(solver, dtype, offset, rng):
    x = rng.standard_normal((500, 3)) * [3, 2, 1]
    model = PCA(svd_solver=solver).fit((x + offset).astype(dtype))
    close(model.explained_variance_, np.linalg.eigvalsh(np.cov(x.T))[::-1], 1e-4)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.usually("^(?!gram|krylov)")
def test_signs_do_not_depend_on_row_order_or_solver(solver, rng):
    for _ in range(10):
        x = rng.standard_normal((50, 2)) @ [[1, 0.7], [0, 1]]
        for table in (x, x[::-1], x.astype(np.float32)):
            model = PCA(standardize=True, svd_solver=solver).fit(table)
            close(model.components_, np.array([[1, 1], [1, -1]]) / 2**0.5, 1e-4)


@pytest.mark.parametrize(("dtype", "least"), [(np.float32, 1e-9), (np.float64, 1e-20)])
def test_components_too_small_for_a_covariance_are_right(dtype, least, rng):
    x = with_spectrum(rng, 200, 4, np.geomspace(1, least, 4))[0].astype(dtype)
    exact = np.linalg.svd(x - x.mean(0, dtype=float), compute_uv=False)
    model = PCA().fit(x)
    assert model.singular_values_.dtype == dtype
    np.testing.assert_allclose(model.singular_values_, exact, rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_is_never_whitened_into_a_component(dtype, rng):
    x = rng.standard_normal((100, 2)) + 50
    x = np.column_stack([x, x.sum(1), np.ones(100)]).astype(dtype)
    model = PCA(whiten=True).fit(x)
    assert model.rank_ == 2
    close(model.transform(x).var(0, ddof=1), [1, 1, 0, 0], 1e-4)


def test_a_wide_table_has_one_component_a_row(rng):
    x = rng.standard_normal((11, 300))
    model = PCA().fit(x)
    assert (model.components_.shape, model.rank_) == ((11, 300), 10)
    z = model.transform(x)
    close(model.inverse_transform(z), x)
    expected = decomposition.PCA(10).fit_transform(x)
    close(signed_like(z[:, :10], expected), expected)


@pytest.mark.parametrize("n_components", [2, 0.9])
def test_a_constant_table_gives_zeros_and_says_so(n_components):
    with pytest.warns(UserWarning, match="Every column is constant"):
        model = PCA(n_components, standardize=True, whiten=True).fit(np.full((20, 3), 0.1))
    assert not model.explained_variance_ratio_.any()
    assert not model.transform(np.ones((2, 3))).any()


def test_a_component_can_be_flipped_by_hand(rng):
    x, _ = labelled(rng)
    model = PCA(2).fit(x)
    before = model.transform(x)
    model.components_ = -model.components_
    close(model.transform(x), -before)


@pytest.mark.parametrize("n_rows", [60, 30_000])
def test_column_weights_scale_variances_and_zero_leaves_a_column_out(n_rows, rng):
    x, weight = labelled(rng, n_rows)[0], np.array([4, 0, 1, 0.25, 2])
    x[:, 1], kept = np.nan, weight > 0
    found, plain = PCA(2, column_weight=weight).fit(x), x[:, kept] * weight[kept] ** 0.5
    expected = PCA(2).fit(plain)
    close(found.transform(x), expected.transform(plain))
    close(found.noise_variance_, expected.noise_variance_)
    close(found.residual_contributions(x[:9])[:, kept], expected.residual_contributions(plain[:9]))


def test_contributions_add_up_and_name_the_culprit(rng):
    x = rng.standard_normal((60, 1)) + 0.1 * rng.standard_normal((60, 5))
    model, new = PCA(1).fit(x), x[:9] + 3 * np.eye(5)[2]
    close(model.t_squared_contributions(new).sum(axis=1), model.t_squared(new))
    close(model.residual_contributions(new).sum(axis=1), model.residual(new))
    assert (model.residual_contributions(new).argmax(axis=1) == 2).all()


@pytest.mark.parametrize("count", [4, 3])
def test_zca_is_the_inverse_root_with_a_derivative_at_ties(count, rng, x64):
    x = with_spectrum(rng, 60, 4, [2, 2, 2, 1])[0]

    def by_hand(x):
        variances, axes = (own[..., -count:] for own in np.linalg.eigh(np.cov(x.T)))
        return (x - x.mean(0)) @ axes * variances**-0.5 @ axes.T

    model, step = PCA(count, whiten="zca").fit(x), 1e-6 * rng.standard_normal(x.shape)
    close(model.transform(x), by_hand(x))
    close(model.transform(model.inverse_transform(by_hand(x))), by_hand(x))

    def whitened(x):
        return pca.transform(pca.fit(x, n_components=count, whiten="zca"), x)

    close(jax.jvp(whitened, (x,), (step,))[1], (by_hand(x + step) - by_hand(x - step)) / 2, 1e-6)


def test_a_faint_column_is_seen_before_the_first_pass(rng, monkeypatch):
    x, dtypes, fit = np.float32(rng.standard_normal((3000, 3)) * [1, 0.1, 1e-4]), [], executor.fit
    monkeypatch.setattr(
        executor, "fit", lambda job, data: dtypes.append(job.dtype) or fit(job, data)
    )
    found = PCA().fit(x).explained_variance_
    PCA(1).fit(x)
    assert (dtypes, found.dtype) == ([np.float64, np.float32], np.float32)
    close(found / np.linalg.eigvalsh(np.cov(x.T))[::-1], np.ones(3), 1e-6)
