import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from sklearn.datasets import load_digits, make_circles
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import laplacian_kernel, pairwise_kernels, rbf_kernel
from sklearn.model_selection import cross_val_score

from jdimred import GDA, LDA
from jdimred.core import gda
from jdimred.core._solvers import kernels
from tests.helpers import close, labelled, signed_like


@pytest.mark.parametrize(
    ("kernel", "settings", "n_rows"),
    [
        ("rbf", {"gamma": 0.05}, 60),
        ("rbf", {"gamma": 0.05}, 600),
        ("poly", {"gamma": 0.1, "degree": 2, "coef0": 2}, 60),
        ("linear", {}, 60),
    ],
)
def test_equals_penalised_lda_on_explicit_features(kernel, settings, n_rows, rng):
    x, y = labelled(rng, n_rows + 10)
    values, vectors = np.linalg.eigh(pairwise_kernels(x, metric=kernel, **settings))
    features = vectors * np.sqrt(values.clip(0))
    train, labels, priors = features[:n_rows], y[:n_rows], np.array([0.5, 0.3, 0.2])
    means = np.array([train[labels == k].mean(0) for k in range(3)])
    residuals, gaps = train - means[labels], means - priors @ means
    within = residuals.T @ residuals + 0.3 * train.var(0).sum() * np.eye(len(x))
    ratios, axes = scipy.linalg.eigh(n_rows * gaps.T * priors @ gaps, within)
    expected = (features - priors @ means) @ axes[:, :-3:-1] * (n_rows - 3) ** 0.5

    model = GDA(kernel=kernel, ridge=0.3, priors=priors, **settings).fit(x[:n_rows], labels)
    close(model.fisher_ratios_, ratios[:-3:-1], 1e-7)
    close(signed_like(model.transform(x), expected), expected, 1e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_landmarks", [None, 50])
@pytest.mark.usually("None")
def test_one_axis_separates_two_rings(dtype, n_landmarks):
    x, y = make_circles(400, noise=0.05, factor=0.5, random_state=0)
    x = x.astype(dtype)
    z = GDA(n_landmarks=n_landmarks).fit(x[:200], y[:200]).transform(x[200:])[:, 0]
    inner, outer = sorted((z[y[200:] == k] for k in (0, 1)), key=np.mean)
    assert inner.max() < outer.min()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_linear_kernel_gives_lda_as_the_ridge_vanishes(dtype, rng):
    x, y = labelled(rng)
    expected = LDA().fit_transform(x, y)
    found = GDA(kernel="linear", ridge=1e-6).fit_transform(x.astype(dtype), y)
    close(signed_like(found, expected), expected, 1e-5)


def test_a_linear_kernel_has_no_more_axes_than_columns(rng):
    x, y = labelled(rng, 60, 2, 5)
    assert GDA(kernel="linear").fit(x.astype(np.float32), y).rank_ == 2


def test_precomputed_and_callable_kernels_agree(rng):
    x, y = labelled(rng, 70)
    matrix = laplacian_kernel(x, gamma=0.1)

    def laplacian(a, b):
        return jnp.exp(-0.1 * jnp.abs(a[:, None] - b).sum(-1))

    expected = GDA(kernel=laplacian).fit(x[:50], y[:50]).predict_proba(x[50:])
    model = GDA(kernel="precomputed").fit(matrix[:50, :50], y[:50])
    close(model.predict_proba(matrix[50:, :50]), expected)
    scores = cross_val_score(GDA(kernel="precomputed"), rbf_kernel(x, gamma=0.1), y, cv=2)
    close(scores, cross_val_score(GDA(gamma=0.1), x, y, cv=2))


def test_what_is_not_a_kernel_is_refused(rng):
    x, y = labelled(rng)
    for matrix in (-rbf_kernel(x), np.triu(rbf_kernel(x, gamma=0.01))):
        with pytest.raises(ValueError, match="not symmetric and positive"):
            GDA(kernel="precomputed").fit(matrix, y)
    with pytest.raises(ValueError, match="square"):
        GDA(kernel="precomputed").fit(x, y)
    with pytest.raises(TypeError, match="with jax"):
        GDA(kernel=rbf_kernel).fit(x, y)


@pytest.mark.parametrize("kernel", ["rbf", "poly", "linear"])
def test_defaults_follow_the_scale_of_the_data(kernel, rng):
    x, y = labelled(rng)
    expected = GDA(kernel=kernel).fit(x, y).predict_proba(x)
    for factor in (1e-9, 1e9):
        moved = ((x + 1000 * (kernel != "poly")) * factor).astype(np.float32)
        close(GDA(kernel=kernel).fit(moved, y).predict_proba(moved), expected, 2e-3)


def test_a_width_for_each_column(rng):
    x, y = labelled(rng)
    widths = rng.uniform(0.01, 0.1, 5)
    close(GDA(gamma=widths).fit_transform(x, y), GDA(gamma=1).fit_transform(x * widths**0.5, y))


def test_every_row_as_a_landmark_gives_the_exact_fit(rng, x64):
    x, y = labelled(rng)
    exact, full = gda.fit(x, y, n_classes=3), gda.fit(x, y, n_classes=3, n_landmarks=60)
    close(gda.transform(full, x), gda.transform(exact, x), 1e-6)
    close(gda.predict_proba(full, x), gda.predict_proba(exact, x), 1e-6)


@pytest.mark.exhaustive
def test_landmarks_are_chosen_by_themselves_for_many_rows():
    x, y = make_circles(kernels.MAX_EXACT_ROWS + 1, noise=0.05, factor=0.5, random_state=0)
    model = GDA().fit(x.astype(np.float32), y)
    assert model.model_.basis.shape == (kernels.DEFAULT_LANDMARKS, 2)
    assert model.score(x[:500], y[:500]) == 1


def test_random_state_draws_the_landmarks(rng):
    x, y = labelled(rng)
    a, b, c = (GDA(n_landmarks=8, random_state=s).fit_transform(x, y) for s in (1, 1, 2))
    assert np.array_equal(a, b)
    assert not np.allclose(a, c)


@pytest.mark.parametrize("n_landmarks", [None, 300])
@pytest.mark.parametrize("n_rows", [400, 600])
@pytest.mark.exhaustive
def test_probabilities_on_noise_stay_near_the_priors(n_landmarks, n_rows, rng):
    x, y = rng.standard_normal((n_rows + 500, 30)), rng.integers(2, size=n_rows + 500)
    model = GDA(n_landmarks=n_landmarks).fit(x[:n_rows], y[:n_rows])
    assert log_loss(y[n_rows:], model.predict_proba(x[n_rows:])) < np.log(2) + 0.04


def test_is_as_accurate_as_kernel_ridge_on_digits():
    x, y = load_digits(return_X_y=True)
    model = GDA().fit(x[::2].astype(np.float32), y[::2])
    peer = KernelRidge(alpha=0.1, kernel="rbf", gamma=model.gamma_).fit(x[::2], np.eye(10)[y[::2]])
    assert (
        model.score(x[1::2], y[1::2]) >= np.mean(peer.predict(x[1::2]).argmax(1) == y[1::2]) - 0.005
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_landmarks", [None, 50])
@pytest.mark.parametrize("code", [999, 99_999, 9_999_999, 999_999_999])
@pytest.mark.parametrize("n_wild", [1, 20])
@pytest.mark.usually("None-float32")
def test_wild_cells_cost_only_their_own_rows(n_wild, code, n_landmarks, dtype):
    x, y = make_circles(500, noise=0.05, factor=0.5, random_state=0)
    x = x.astype(dtype)
    x[:n_wild, 0] = code
    model = GDA(n_landmarks=n_landmarks).fit(x[:400], y[:400])
    assert model.score(x[400:], y[400:]) > 0.98
    assert 0.7 < model.gamma_ * x[n_wild:].var(axis=0).sum() < 1.4
    assert np.isfinite(model.transform(x)).all()


@pytest.mark.parametrize("n_landmarks", [None, 50])
@pytest.mark.usually("None")
def test_a_kernel_in_tiny_units(n_landmarks, rng):
    x, y = labelled(rng, 128)
    model = GDA(kernel="linear", gamma=1.0, n_landmarks=n_landmarks)
    exact, narrow = model.fit(x, y).fisher_ratios_, x.astype(np.float32)
    expected, tiny = model.fit(narrow, y).predict_proba(narrow), narrow * np.float32(2.0**-40)
    close(model.fit(tiny, y).predict_proba(tiny), expected, 1e-3)
    close(model.fisher_ratios_, exact, 1e-3)
