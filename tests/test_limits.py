import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

from jdimred import PCA, control_limits
from tests.helpers import close, labelled


def test_the_two_distances(rng):
    x, new = np.split(labelled(rng, 120)[0], 2)
    z, inverse = new - x.mean(axis=0), np.linalg.inv(np.cov(x.T))
    close(PCA().fit(x).t_squared(new), np.sum(z @ inverse * z, axis=1))
    rest = np.linalg.eigh(np.cov(x.T))[1][:, :3]
    close(PCA(2).fit(x).residual(new), np.sum((z @ rest) ** 2, axis=1))


@pytest.mark.parametrize(
    ("n_rows", "n_features", "alpha", "draw"),
    [
        (200, 10, 0.05, stats.norm()),
        (200, 10, 0.05, stats.t(4)),
        (200, 10, 0.002, stats.norm()),
        (60, 100, 0.05, stats.norm()),
    ],
)
@pytest.mark.usually("^200")
def test_false_alarm_rate(n_rows, n_features, alpha, draw, rng):
    scales, rates = np.arange(1, n_features + 1) ** -0.7, []
    for _ in range(40):
        x, new = np.split(draw.rvs((n_rows + 1000, n_features), rng) * scales, [n_rows])
        limits = control_limits(PCA(3), x, alpha=alpha)
        beyond = (
            limits.pca.t_squared(new) > limits.t_squared,
            limits.pca.residual(new) > limits.residual,
        )
        rates.append(np.mean(beyond, axis=1))
    error = np.std(rates, axis=0) / 40**0.5
    assert np.all(np.abs(np.mean(rates, axis=0) - alpha) < 3 * error + 0.1 * alpha)


def test_each_limit_catches_its_kind_of_outlier(rng):
    x = rng.standard_normal((200, 10)) * np.r_[5, 4, 3, np.full(7, 0.1)]
    rows = np.eye(10)[[0, 0, 9]] * [[1], [30], [1]]
    assert control_limits(PCA(0.99), x).contains(rows).tolist() == [True, False, False]
    with pytest.raises(ValueError, match="alpha"):
        control_limits(PCA(3), x, alpha=1)


def test_principal_component_regression(rng):
    x = labelled(rng)[0]
    y = x @ rng.standard_normal(5) + rng.standard_normal(60)
    u = np.linalg.svd(x - x.mean(axis=0))[0][:, :2]
    fitted = make_pipeline(PCA(2), LinearRegression()).fit(x, y)
    close(fitted.predict(x), y.mean() + u @ u.T @ y)
