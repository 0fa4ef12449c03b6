import numpy as np
import pytest
from sklearn import decomposition

from jdimred import Batched, TruncatedSVD
from tests.helpers import close, labelled, signed_like


@pytest.mark.parametrize("algorithm", ["auto", "gram", "krylov", "full"])
def test_equals_numpys_svd(algorithm, rng):
    x = labelled(rng, 60, 40)[0]
    u, s, vt = np.linalg.svd(x, full_matrices=False)
    model = TruncatedSVD(3, algorithm=algorithm).fit(x)
    close(model.singular_values_, s[:3])
    close(model.components_.T, signed_like(vt[:3].T, model.components_.T), 1e-6)
    close(model.left_vectors(x), signed_like(u[:, :3], model.left_vectors(x)), 1e-6)
    close(model.inverse_transform(model.transform(x)), u[:, :3] * s[:3] @ vt[:3], 1e-6)
    peer = decomposition.TruncatedSVD(3, algorithm="arpack").fit(x)
    close(model.explained_variance_ratio_, peer.explained_variance_ratio_, 1e-6)


@pytest.mark.parametrize("mean", [50, 5000])
def test_a_large_mean_leads_and_a_fraction_counts_variance(mean, rng):
    x = (rng.standard_normal((60, 5)) * [1, 6, 4, 0.5, 0.2] + [mean, 0, 0, 0, 0]).astype("f4")
    _, s, vt = np.linalg.svd(x.astype(float))
    model = TruncatedSVD(0.9).fit(x)
    assert model.n_components_ == 3
    np.testing.assert_allclose(model.singular_values_, s[:3], 1e-3)
    np.testing.assert_allclose(model.explained_variance_, (x @ vt[:3].T).var(axis=0), 1e-3)


def test_axes_past_the_rank_are_zero(rng):
    xs = np.stack([np.full((60, 5), 2.0), np.zeros((60, 5)), labelled(rng)[0]])
    batch = Batched(TruncatedSVD(2)).fit(xs)
    assert batch.rank_.tolist() == [1, 0, 2]
    close(batch.singular_values_[:2], [[2 * 300**0.5, 0], [0, 0]])
    assert not batch.components_[0, 1].any()
