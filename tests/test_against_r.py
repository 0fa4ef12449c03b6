"""R's prcomp and MASS::lda, to 1e-6."""

import numpy as np
import pytest

from jdimred import LDA, PCA
from tests.helpers import close, frame, reference, rows, signed_like, values


def table(name, block=""):
    data = frame(name)
    if name == "tictactoe":
        cells = data.iloc[:, :9].to_numpy()
        if block.endswith("dummy"):
            return np.hstack([cells == "o", cells == "x"]), data["class"]
        return (cells == "x") * 1 - (cells == "o"), data["class"]
    columns, label = {
        "iris": (slice(4), "Species"),
        "usarrests": (slice(1, 5), "State"),
        "smarket": (slice(1, 3 if block.startswith("lda") else 7), "Direction"),
        "sonar": (slice(60), "Class"),
        "khan": (slice(2308), "tumor"),
        "coffee_ftir": (slice(1841), "origin"),
    }[name]
    return data.iloc[:, columns].to_numpy(), data[label]


def training_rows(name):
    data = frame(name)
    if name == "smarket":
        return (data["Year"] < 2005).to_numpy()
    return (data["split"] == "train").to_numpy() if name == "khan" else np.ones(len(data), bool)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "iris",
        "usarrests",
        "smarket",
        "sonar",
        "tictactoe",
        "tictactoe:_dummy",
        "khan",
        "coffee_ftir",
    ],
)
def test_pca(name, scaled):
    name, _, coding = name.partition(":")
    block = ("prcomp_scaled" if scaled else "prcomp_unscaled") + coding
    expected, (x, _) = reference(name, block), table(name, block)
    model = PCA(standardize=scaled).fit(x)
    sdev = values(expected["sdev"])
    np.testing.assert_allclose(model.explained_variance_**0.5, sdev, 1e-6, 1e-12 * sdev[0])
    close(model.explained_variance_ratio_, values(expected["proportion_of_variance"]), 1e-6)

    # Only a subspace is defined where singular values tie.
    gaps = np.abs(sdev[:, None] - sdev) + np.eye(len(sdev))
    distinct = gaps.min(1) > 1e-8 * sdev[0]
    scores = values(expected["scores"])
    found = model.transform(x)[rows(expected["scores"]), : scores.shape[1]]
    keep = distinct[: scores.shape[1]]
    close(signed_like(found, scores)[:, keep], scores[:, keep], 1e-6)
    if "rotation" in expected:
        rotation = values(expected["rotation"])
        close(signed_like(model.components_.T, rotation)[:, distinct], rotation[:, distinct], 1e-6)
        close(model.loadings_ @ model.loadings_.T, rotation * sdev**2 @ rotation.T, 1e-6)


@pytest.mark.parametrize(
    ("name", "block", "settings"),
    [
        ("iris", "lda", {}),
        ("iris", "lda_prior", {"priors": [0.1, 0.2, 0.7]}),
        ("smarket", "lda_islr", {}),
        ("sonar", "lda", {}),
        ("tictactoe", "lda", {}),
        ("tictactoe", "lda_dummy", {}),
        ("khan", "lda", {"shrinkage": 0}),
    ],
)
def test_lda(name, block, settings):
    expected, (x, y), train = reference(name, block), table(name, block), training_rows(name)
    model = LDA(**settings).fit(x[train], y[train])
    assert model.shrinkage_ == 0
    n_classes = len(model.classes_)
    f_statistics = model.fisher_ratios_ * (train.sum() - n_classes) / (n_classes - 1)
    close(f_statistics**0.5, values(expected["svd"]), 1e-6)
    close(model.explained_variance_ratio_, values(expected["proportion_of_trace"]), 1e-6)
    close(model.priors_, values(expected["prior"]), 1e-6)
    if "scaling" in expected:
        scaling = values(expected["scaling"])
        close(signed_like(model.scalings_, scaling), scaling, 1e-6)
        close(model.means_, values(expected["means"]), 1e-6)
    for part, chosen in (("train", train), ("test", ~train)):
        if chosen.any():
            posterior, scores = expected[part]["posterior_spread"], expected[part]["scores"]
            assert (model.predict(x[chosen]) != y[chosen]).sum() == expected[part]["n_errors"]
            close(model.predict_proba(x[rows(posterior)]), values(posterior), 1e-6)
            found = model.transform(x[rows(scores)])
            close(signed_like(found, values(scores)), values(scores), 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_default_lda_on_khan(dtype):
    (x, y), train = table("khan"), training_rows("khan")
    model = LDA().fit(x[train].astype(dtype), y[train])
    assert 0 < model.shrinkage_ < 1
    assert (model.predict(x[~train].astype(dtype)) != y[~train]).sum() <= 1
