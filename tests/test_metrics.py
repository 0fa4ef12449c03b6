"""The core's scores against scikit-learn's, with ties and weights."""

import numpy as np
import pytest
from sklearn import metrics as theirs

from jdimred.core import metrics
from tests.helpers import close

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("n_rows", [50, 600])
def test_areas(n_rows, rng):
    y, weights = rng.integers(0, 3, n_rows), rng.integers(0, 4, n_rows) * 0.5
    chances = rng.multinomial(8, [1 / 3] * 3, n_rows) / 8
    spoiled = np.where(weights[:, None] == 0, np.nan, chances)
    expected = theirs.roc_auc_score(y == 1, chances[:, 0], sample_weight=weights)
    close(metrics.roc_auc(y == 1, spoiled[:, 0], weights=weights), expected)
    settings = {"multi_class": "ovr", "average": "weighted", "sample_weight": weights}
    expected = theirs.roc_auc_score(y, chances, **settings)
    close(metrics.roc_auc(y, spoiled, average="weighted", weights=weights), expected)
    expected = theirs.log_loss(y, chances, sample_weight=weights)
    close(metrics.log_loss(y, spoiled, weights=weights), expected)


@pytest.mark.filterwarnings("ignore:y_pred contains")
@pytest.mark.parametrize(
    ("name", "their_name", "settings"),
    [
        ("accuracy", "accuracy_score", {}),
        ("balanced_accuracy", "balanced_accuracy_score", {}),
        ("f1", "f1_score", {"average": "macro"}),
        ("f1", "f1_score", {"average": "weighted"}),
    ],
)
def test_scores_of_labels(name, their_name, settings, rng):
    y, predicted, weights = rng.integers(0, 3, 50), rng.integers(0, 4, 50), rng.random(50)
    sizes = {} if name == "accuracy" else {"n_classes": 5}
    expected = getattr(theirs, their_name)(y, predicted, sample_weight=weights, **settings)
    close(getattr(metrics, name)(y, predicted, weights=weights, **sizes, **settings), expected)


@pytest.mark.parametrize(
    ("name", "their_name", "settings"),
    [
        ("r2", "r2_score", {}),
        ("mean_squared_error", "mean_squared_error", {}),
        ("mean_squared_error", "root_mean_squared_error", {"root": True}),
        ("mean_absolute_error", "mean_absolute_error", {}),
    ],
)
def test_scores_of_numbers(name, their_name, settings, rng):
    y, predicted, weights = *rng.standard_normal((2, 50, 3)), rng.random(50)
    y[:, 0] = 0
    expected = getattr(theirs, their_name)(y, predicted, sample_weight=weights)
    close(getattr(metrics, name)(y, predicted, weights=weights, **settings), expected)
