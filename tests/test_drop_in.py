"""Scripts written for scikit-learn."""

import inspect

import numpy as np
import pytest
from scipy import sparse
from sklearn import covariance, decomposition, discriminant_analysis, feature_selection
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.metrics import pairwise_kernels
from sklearn.utils import all_estimators

import jdimred
from tests.helpers import close, labelled, signed_like

THEIRS = {name: own for name, own in all_estimators() if name in jdimred.__all__}


@pytest.mark.parametrize("name", THEIRS)
def test_every_argument_is_accepted(name):
    given = dict.fromkeys(inspect.signature(THEIRS[name]).parameters, "given")
    assert clone(getattr(jdimred, name)(**given)).get_params().items() >= given.items()


def test_an_argument_that_would_change_the_result_is_refused_by_name(rng):
    x = labelled(rng)[0]
    for model in (
        jdimred.UMAP(densmap=True, n_jobs=2),
        jdimred.Batched(jdimred.UMAP(densmap=True)),
    ):
        with pytest.raises(ValueError, match="no densmap=True"):
            model.fit(x if hasattr(model, "n_jobs") else [x])


@pytest.mark.parametrize("count", ["mle", 0])
def test_probabilistic_pca(count, rng):
    x = rng.standard_normal((60, 2)) @ rng.standard_normal((2, 5)) + 0.1 * rng.standard_normal(
        (60, 5)
    )
    ours, theirs = jdimred.PCA(count).fit(x), decomposition.PCA(count, svd_solver="full").fit(x)
    assert ours.n_components_ == theirs.n_components_ == (count and 2)
    close(ours.get_covariance(), theirs.get_covariance())
    close(ours.get_precision(), theirs.get_precision())
    close(ours.score(x), theirs.score(x))


@pytest.mark.filterwarnings("ignore:Heywood")
@pytest.mark.parametrize("count", [0, 1])
def test_the_likelihood_of_factors(count, rng):
    model = jdimred.FactorAnalysis(count).fit(x := labelled(rng)[0])
    close(model.loglike_[-1], model.score_samples(x).sum())
    close(model.get_precision() @ model.get_covariance(), np.eye(5))
    assert model.transform(x).shape == (60, count)


def overlap(a, b, power):
    return np.minimum(a, b).sum() ** power


@pytest.mark.parametrize("kernel", ["rbf", "cosine", "sigmoid", "laplacian", "chi2", overlap])
def test_kernels(kernel, rng):
    x = rng.random((40, 5))
    settings = {"kernel": kernel, "fit_inverse_transform": kernel == "rbf"}
    settings |= {"kernel_params": {"power": 2}} if callable(kernel) else {}
    # scikit-learn's KernelPCA takes these two only as matrices.
    is_lacking = kernel in ("laplacian", "chi2")
    given = pairwise_kernels(x, metric=kernel, gamma=1 / 5) if is_lacking else x
    theirs = decomposition.KernelPCA(
        2, **({"kernel": "precomputed"} if is_lacking else settings)
    ).fit(given)
    ours = jdimred.KernelPCA(2, **settings).fit(sparse.csr_array(x))
    z, expected = ours.transform(x), theirs.transform(given)
    close(signed_like(z, expected), expected, 1e-7)
    if kernel == "rbf":
        close(ours.inverse_transform(z), theirs.inverse_transform(expected))


def test_a_covariance_estimator(rng):
    (x, y), settings = labelled(rng), {"solver": "lsqr", "covariance_estimator": covariance.OAS()}
    expected = discriminant_analysis.LinearDiscriminantAnalysis(**settings).fit(x, y)
    close(jdimred.LDA(**settings).fit(x, y).predict_proba(x), expected.predict_proba(x))


def test_elimination_of_a_sparse_table_for_several_targets(rng):
    x = rng.standard_normal((60, 5))
    y = x[:, [1, 3]] + 0.1 * x[:, [0, 2]]
    ours = jdimred.RFE(Ridge(), verbose=1).fit(sparse.csr_array(x), y)
    close(ours.predict(sparse.csr_array(x)), feature_selection.RFE(Ridge()).fit(x, y).predict(x))
