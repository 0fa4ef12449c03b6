"""Rotations against their criteria, written here in their textbook forms."""

import itertools

import jax
import numpy as np
import pytest
from scipy.linalg import expm

from jdimred._numerics.models import Status
from jdimred.core import rotation
from tests.helpers import close, reference, values

pytestmark = pytest.mark.usefixtures("x64")


def orthomax(weight):
    return lambda p: weight / len(p) * np.sum(np.sum(p**2, axis=0) ** 2) - np.sum(p**4)


FREE = [method for method in rotation.METHODS if method not in rotation.WITH_TARGET]
CRITERIA = {
    "quartimax": orthomax(0),
    "varimax": orthomax(1),
    "equamax": orthomax(4 / 2),
    "oblimin": lambda p: sum(np.sum(a**2 * b**2) for a, b in itertools.combinations(p.T, 2)),
    "geomin": lambda p: np.sum(np.prod(p**2 + 0.01, axis=1) ** (1 / 4)),
}


@pytest.fixture
def loadings():
    return values(reference("harman74", "factanal_4_tight")["loadings_unrotated"])


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("method", CRITERIA)
@pytest.mark.exhaustive
def test_the_result_is_a_minimum_of_its_criterion(method, normalize, loadings, rng):
    found = rotation.rotate(loadings, method=method, normalize=normalize)
    assert found.status == 0
    weighted = loadings / np.linalg.norm(loadings, axis=1, keepdims=True) if normalize else loadings

    def criterion(move):
        oblique = method in ("oblimin", "geomin")
        matrix = found.matrix + move if oblique else found.matrix @ expm(move - move.T)
        return CRITERIA[method](weighted @ np.linalg.inv(matrix / np.linalg.norm(matrix, axis=0)).T)

    for move in 1e-5 * rng.standard_normal((5, 4, 4)):
        assert abs(criterion(move) - criterion(-move)) < 1e-11
        assert criterion(100 * move) > criterion(0 * move)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("method", FREE)
@pytest.mark.usually("float64")
def test_the_model_is_unchanged_and_factors_are_sorted_and_signed(method, dtype, loadings):
    found = rotation.rotate(loadings.astype(dtype), method=method)
    assert (found.status, found.loadings.dtype) == (0, dtype)
    pattern, phi = np.array(found.loadings), np.array(found.factor_correlation)
    close(pattern @ phi @ pattern.T, loadings @ loadings.T, 1e-5)
    close(found.factor_variance, np.diag(phi @ pattern.T @ pattern), 1e-5)
    close(pattern, rotation.rotate(loadings, method=method).loadings, 1e-3)
    assert (np.diff(found.factor_variance) < 0).all()
    assert (pattern.max(0) > -pattern.min(0)).all()


@pytest.mark.parametrize("method", FREE)
def test_a_factor_and_a_variable_without_loadings(method, loadings):
    loadings[:, 3], loadings[5] = 0, 0
    found = rotation.rotate(loadings, method=method)
    close(found.loadings @ found.factor_correlation @ found.loadings.T, loadings @ loadings.T, 1e-6)


@pytest.mark.parametrize("method", ["promax", "geomin"])
@pytest.mark.exhaustive
def test_gradient_equals_finite_differences(method, loadings, rng):
    probe, step = rng.standard_normal((2, 24, 4))

    def loss(given):
        return (rotation.rotate(given, method=method).loadings * probe).sum()

    rise = loss(loadings + 1e-4 * step) - loss(loadings - 1e-4 * step)
    close(np.sum(jax.grad(loss)(loadings) * step), rise / 2e-4, 1e-4)


def test_other_starts_leave_a_stationary_point():
    loadings = np.array([[0.5, 0.5], [0.5, -0.5]] * 3)
    assert np.abs(rotation.rotate(loadings, n_starts=1).loadings).min() == 0.5
    assert np.abs(rotation.rotate(loadings).loadings).min() < 1e-8


def test_nan_is_flagged(loadings):
    assert rotation.rotate(loadings * np.nan).status == Status.NON_FINITE
