"""Input is taken for what it is, or refused with the way to give it."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import feature_selection
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jdimred
from jdimred import LDA, PCA, RFE, UMAP, Batched, FactorAnalysis, SelectKBest, cross_validate
from tests.helpers import close, labelled

_LOADINGS = np.array([0.8, 0.7, 0.6, 0.5, 0.6])
_MATRIX = np.where(np.eye(5), 1, np.outer(_LOADINGS, _LOADINGS))
_FORMS = {
    "whole": _MATRIX,
    "lower": np.where(np.tri(5), _MATRIX, np.nan),
    "upper": np.triu(_MATRIX),
    "covariance": _MATRIX * np.outer(np.arange(1, 6), np.arange(1, 6)),
}


@pytest.mark.parametrize("form", _FORMS)
def test_a_matrix_is_not_taken_for_observations(form):
    matrix = _FORMS[form]
    for call in (FactorAnalysis().fit, FactorAnalysis().partial_fit, jdimred.parallel_analysis):
        with pytest.raises(ValueError, match="fit_correlation"):
            call(matrix)
    with pytest.raises(ValueError, match="fit_correlation"):
        Batched(FactorAnalysis()).fit([matrix])
    close(FactorAnalysis().fit_correlation(matrix, 100).loadings_[:, 0], _LOADINGS, 1e-6)


def test_pca_says_that_it_took_a_matrix_for_rows():
    with pytest.warns(UserWarning, match="looks like a correlation matrix"):
        PCA(2).fit(_MATRIX)


def topics(rng):
    """Three topics of 16 texts, and 16 texts that share no word with any other."""
    y, x = np.repeat(np.arange(4), 16), np.zeros((64, 76))
    for topic in range(3):
        x[y == topic, 20 * topic : 20 * topic + 20] = rng.random((16, 20)) < 0.5
    x[48:, 60:] = np.eye(16)
    return x


def test_distances_with_rounding_or_in_one_triangle(rng):
    x = rng.standard_normal((64, 5))
    whole, umap = cdist(x, x, "cosine"), UMAP(metric="precomputed", n_epochs=20)
    expected = umap.fit(whole).graph_.toarray()
    rounded = whole - 4e-16 * np.eye(64) - np.diag(np.diag(whole))
    for given in (rounded, np.triu(whole), np.where(np.tri(64), whole, np.nan)):
        close(umap.fit(given).graph_.toarray(), expected)
    close(umap.transform(rounded[:3]), umap.embedding_[:3])
    with pytest.raises(ValueError, match="pass 1 - s"):
        umap.fit(1 - whole / 2)


@pytest.mark.parametrize("metric", ["cosine", "precomputed"])
@pytest.mark.exhaustive
def test_rows_that_are_related_to_none_are_set_apart(metric, rng):
    x = topics(rng)
    given = x if metric == "cosine" else cdist(x, x, "cosine")
    umap = UMAP(metric=metric).fit(given)
    z, new = umap.embedding_, np.eye(76)[:1] * 0 if metric == "cosine" else np.ones((1, 64))
    spacing = np.median(np.sort(cdist(z[:48], z[:48]), axis=1)[:, 1])
    assert cdist(z[48:], z[:48]).min() > 5 * spacing
    assert np.ptp(z, axis=0).max() < 1.3 * np.ptp(z[:48], axis=0).max()
    assert cdist(umap.transform(new), z[:48]).min() > 5 * spacing


def test_umap_ignores_a_target_of_no_weight_or_of_numbers(rng):
    x, y = labelled(rng)
    expected = UMAP().fit_transform(x)
    assert np.array_equal(UMAP(target_weight=0).fit_transform(x, y), expected)
    for numbers in (x[:, 0], x[:, :2]):
        assert np.array_equal(
            make_pipeline(UMAP(), Ridge()).fit(x, numbers)[0].embedding_, expected
        )


@pytest.mark.parametrize("kind", ["from 0", "from 1", "one lost", "category"])
def test_many_classes_of_few_rows_are_classes(kind, rng):
    codes = np.repeat(np.arange(40), 4)
    x = rng.standard_normal((160, 20))
    x[:, :5] += 2 * rng.standard_normal((40, 5))[codes]
    y = {
        "from 0": codes,
        "from 1": codes + 1.0,
        "one lost": np.where(codes == 7, 40, codes),
        "category": pd.Series(codes * 7.5, dtype="category"),
    }[kind]
    assert SelectKBest(k=5).fit(x, y).support_[:5].all()
    assert Batched(SelectKBest(k=5)).fit([x], [y]).support_[0, :5].all()
    assert not hasattr(SelectKBest().fit(x, codes * 7), "classes_")


def test_a_categorical_target_stays_so_in_a_fold(rng):
    y = pd.Series(np.repeat(np.arange(30), 4) * 7, dtype="category")
    pipeline = make_pipeline(SelectKBest(k=2), LDA())

    def read_as_classes(model, x, y):
        return float(hasattr(model[0], "classes_"))

    assert cross_validate(pipeline, rng.random((120, 5)), y, 2, None, read_as_classes).scores.all()


@pytest.mark.parametrize("last", [LogisticRegression(), Ridge()])
def test_a_pipeline_as_the_model_of_a_search(last, rng):
    x, model = rng.standard_normal((60, 3)), make_pipeline(StandardScaler(), last)
    y = 3 * x[:, 2] if isinstance(last, Ridge) else x[:, 2] > 0
    for search in (RFE, jdimred.SequentialFeatureSelector):
        assert search(model, n_features_to_select=1).fit(x, y).support_[2]


def test_a_model_of_counts_is_given_the_counts(rng):
    y = np.arange(60) % 2
    x = rng.poisson(rng.uniform(0.2, 9, (2, 8))[y])
    settings = {"n_features_to_select": 3, "importance_getter": "feature_log_prob_"}
    expected = feature_selection.RFE(MultinomialNB(), **settings).fit(x, y).ranking_
    assert np.array_equal(RFE(MultinomialNB(), **settings).fit(x, y).ranking_, expected)


class Tensor:
    """Another framework's tensor, which offers only DLPack, and may claim to lie on a GPU."""

    def __init__(self, array, device=1):
        self.array, self.device = array, device

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        # JAX asks too, and has to be told where the memory really is.
        device, self.device = self.device, 1
        return device, 0

    def contiguous(self):
        return Tensor(np.ascontiguousarray(self.array))


@pytest.mark.parametrize("kind", ["float32", "float16", "bfloat16", "slice on a GPU"])
def test_tensors_of_other_frameworks_give_float32(kind, rng):
    x = labelled(rng)[0].astype(np.float32)
    if kind == "slice on a GPU":
        given = Tensor(np.pad(x, ((0, 0), (0, 1)))[:, :-1], device=2)
    else:
        on_cpu = jax.device_put(x, jax.devices("cpu")[0])
        given = Tensor(on_cpu.astype(jnp.bfloat16) if kind == "bfloat16" else x.astype(kind))
    variances = PCA(2).fit(given).explained_variance_
    assert variances.dtype == np.float32
    close(variances, PCA(2).fit(x).explained_variance_, 1e-2)


def test_a_frame_of_sparse_columns_is_a_sparse_table(rng):
    x = sparse.random_array((60, 5), density=0.3, rng=rng).toarray()
    frame = pd.DataFrame(x, columns=[*"abcde"]).astype(pd.SparseDtype(float, 0))
    model = PCA(2).fit(frame)
    assert list(model.feature_names_in_) == [*"abcde"]
    close(model.transform(frame), PCA(2).fit_transform(x))
    assert sparse.issparse(jdimred.StandardScaler(with_mean=False).fit_transform(frame))
    with_gaps = pd.DataFrame(np.where(x, x, np.nan)).astype(pd.SparseDtype(float))
    close(jdimred.StandardScaler().fit(with_gaps).mean_, x.sum(0) / np.count_nonzero(x, 0))


def test_an_object_that_is_no_table_is_refused_unread():
    class Annotated:
        X, shape = None, (1000, 1000)

        def __len__(self):
            return 1000

        def __getitem__(self, index):
            pytest.fail("It was read.")

    for call in (PCA().fit, lambda x: cross_validate(PCA(), x)):
        with pytest.raises(TypeError, match=r"not a table.*\.X"):
            call(Annotated())
    with pytest.raises(ValueError, match="A batch is"):
        Batched(PCA()).fit(Annotated())


@pytest.mark.parametrize("row", [5, 70])
@pytest.mark.exhaustive
def test_an_experiment_names_the_users_row(row, rng):
    x, y = labelled(rng, 100)
    x[row, 1] = np.nan
    for experiment in (cross_validate, jdimred.permutation_test):
        with pytest.raises(ValueError, match=f"column 1, first in row {row}\\."):
            experiment(LDA(), x, y)
