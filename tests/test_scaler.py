import numpy as np
import pytest
from sklearn import preprocessing

from jdimred import StandardScaler
from tests.helpers import close, labelled


@pytest.mark.parametrize("settings", [{}, {"with_mean": False}, {"with_std": False}])
def test_equals_scikit_learn(settings, rng):
    x, weights = labelled(rng)[0], rng.uniform(0, 0.01, 60)
    ours = StandardScaler(**settings).fit(x, sample_weight=weights)
    theirs = preprocessing.StandardScaler(**settings).fit(x, sample_weight=weights)
    close(ours.transform(x), theirs.transform(x))
    close(ours.inverse_transform(ours.transform(x)), x)


@pytest.mark.parametrize(("dtype", "extreme"), [(np.float32, 1e30), (np.float64, 1e250)])
def test_constant_tiny_and_huge_columns(dtype, extreme, rng):
    noise = rng.standard_normal(999)
    x = np.column_stack([np.full(999, 0.1), noise / extreme, noise * extreme]).astype(dtype)
    model = StandardScaler().fit(x, sample_weight=np.full(999, 0.3))
    z = model.transform(x)
    assert model.scale_[0] == 1
    assert not z[:, 0].any()
    for column in (1, 2):
        close(z[:, column], (noise - noise.mean()) / noise.std(), 1e-5)


def test_an_outlier_in_the_first_row_does_not_spoil_the_mean(rng):
    x = rng.standard_normal((5000, 1)).astype(np.float32)
    x[0] = 999999999
    close(StandardScaler().fit(x).mean_, x.mean(0, dtype=float), 1e-4)
