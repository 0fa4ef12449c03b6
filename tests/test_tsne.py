"""t-SNE against its definition, worked out in NumPy, and against openTSNE's quality."""

import jax
import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.spatial.distance import cdist
from scipy.special import softmax, xlogy
from sklearn.datasets import load_digits

from jdimred import TSNE, neighbor_recall
from jdimred._numerics.models import Status
from jdimred.core import neighbours, tsne
from jdimred.core._embedding import field
from tests.helpers import close
from tests.test_embeddings import agreement, blobs


def joint_probabilities(x, perplexity):
    squares = cdist(x, x, "sqeuclidean")
    p = np.zeros_like(squares)
    for row, near in enumerate(squares.argsort(axis=1)[:, 1 : int(3 * perplexity) + 1]):

        def excess(rate, squares=squares[row, near]):
            weights = softmax(-rate * squares)
            return -xlogy(weights, weights).sum() - np.log(perplexity)

        p[row, near] = softmax(-brentq(excess, 0, 1e3) * squares[row, near])
    return (p + p.T) / (2 * len(x))


def student(points, sources):
    """The kernel between them, and its gradient in the points."""
    nu = max(points.shape[1] - 1, 1)
    base = 1 + cdist(points, sources, "sqeuclidean") / nu
    kernel = base ** (-(nu + 1) / 2)
    return kernel, (nu + 1) / nu * (kernel / base)[..., None] * (sources - points[:, None])


def divergence(p, z):
    """KL(P || Q) and its gradient."""
    kernel, slopes = student(z, z)
    q = kernel / (kernel.sum() - len(z))
    return xlogy(p, p / q).sum(), -2 * np.einsum("ij,ijc->ic", (p - q) / kernel, slopes)


@pytest.mark.parametrize("n_components", [2, 3])
def test_the_divergence_and_the_first_step_follow_the_definition(rng, n_components):
    x, start = blobs()[0], 3 * rng.standard_normal((160, n_components))
    p = joint_probabilities(x, 30)
    fitted = TSNE(n_components, init=start, max_iter=1, learning_rate=10.0).fit(x)
    assert fitted.kl_divergence_ == pytest.approx(divergence(p, fitted.embedding_)[0], 1e-5)
    # From rest every gain falls to 0.8.
    close(fitted.embedding_ - (start - start.mean(0)), -8 * divergence(p, start)[1], 1e-4)


@pytest.mark.parametrize(("n_components", "spans"), [(1, (1, 300)), (2, (1, 20, 70)), (3, (1, 40))])
@pytest.mark.usually("^2")
def test_interpolated_forces_are_the_exact_ones(rng, n_components, spans):
    @jax.jit
    def interpolated(points, present):
        return field.at(field.of(points, present), points[:300])

    centres = rng.uniform(size=(12, n_components))
    shape = centres[rng.integers(12, size=4000)] + 0.04 * rng.standard_normal((4000, n_components))
    for span in spans:
        points = (span * shape).astype(np.float32)
        values, slopes = interpolated(points, np.arange(4000) < 3500)
        # An FFT that threads share would round differently from call to call.
        repeats = (
            interpolated(points, np.arange(4000) < 3500)[1] for _ in range(20 // n_components**2)
        )
        assert all(np.array_equal(again, slopes) for again in repeats)
        kernel, exact = student(points[:300], points[:3500])
        np.testing.assert_allclose(values, kernel.sum(1), rtol=0.01)
        assert np.linalg.norm(slopes - exact.sum(1)) < 0.03 * np.linalg.norm(exact.sum(1))


@pytest.mark.exhaustive
def test_digits_by_grid_as_well_as_opentsne():
    x, y = load_digits(return_X_y=True)
    x = x.astype(np.float32)
    fitted = TSNE(method="fft").fit(x)
    # openTSNE 1.0.4 reaches 0.583 and 0.749.
    assert neighbor_recall(x, fitted.embedding_) > 0.573
    assert fitted.kl_divergence_ < 0.77
    assert agreement(fitted.embedding_, y) > 0.98
    assert agreement(fitted.embedding_, y, fitted.transform(x[:200] + 0.5), y[:200]) > 0.98


def test_too_high_a_perplexity_is_lowered():
    x = blobs(22)[0].repeat(4, axis=0)
    with pytest.warns(UserWarning, match="too high for 22 distinct row"):
        assert TSNE().fit(x).perplexity_ == 7


@pytest.mark.exhaustive
def test_a_sweep_under_vmap_shares_one_search():
    x, y = blobs(64)
    found = neighbours.fit(x, n_neighbors=30)
    maps = jax.vmap(lambda value: tsne.fit_neighbours(found, perplexity=value))(
        np.array([5, 10, 40, 0.5], np.float32)
    )
    assert maps.status.tolist() == [0, 0, Status.BAD_SETTING, Status.BAD_SETTING]
    assert np.isnan(maps.embedding[2:]).all()
    z = np.asarray(maps.embedding[1], float)
    assert agreement(z, y) == 1
    assert maps.kl_divergence[1] == pytest.approx(
        divergence(joint_probabilities(x, 10), z)[0], 1e-3
    )


@pytest.mark.parametrize(
    "setting",
    [{"n_components": 4}, {"perplexity": 0}, {"init": "svd"}, {"metric": "l1"}, {"max_iter": 0}],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        TSNE(**setting).fit(blobs()[0])
