"""The affinities and the quality of t-SNE and UMAP against those of openTSNE and umap-learn."""

import numpy as np
import pytest
from sklearn.datasets import load_digits

from benchmarks import embedding, fashion
from jdimred import UMAP
from jdimred.core import neighbours
from jdimred.core._embedding import graph as graphs

pytestmark = pytest.mark.filterwarnings("ignore")


def reduced(n_rows):
    if not fashion.is_installed():
        pytest.skip("Fashion-MNIST is not installed")
    return fashion.reduced_fashion_mnist(n_rows)[:2]


def test_affinities_are_opentsnes():
    peer = pytest.importorskip("openTSNE.affinity")
    x = reduced(2000)[0]
    found = neighbours.fit(x, n_neighbors=90)
    p = np.zeros((len(x), len(x)))
    np.put_along_axis(p, np.asarray(found.indices), graphs.gaussian(found.distances, 30), 1)
    expected = peer.PerplexityBasedNN(x, 30, method="exact").P.toarray()
    assert np.abs((p + p.T) / (2 * len(x)) - expected).sum() < 1e-4


@pytest.mark.parametrize("supervised", [False, True])
def test_the_graph_is_umap_learns(supervised):
    peer = pytest.importorskip("umap")
    x, y = reduced(2000)
    ours, theirs = (
        model.fit(x, y if supervised else None)
        for model in (UMAP(), peer.UMAP(transform_mode="graph"))
    )
    assert abs(ours.graph_ - theirs.graph_).sum() < 1e-3 * theirs.graph_.sum()
    assert (ours.a_, ours.b_) == pytest.approx((theirs._a, theirs._b), rel=1e-4)


@pytest.mark.parametrize("contenders", [embedding.tsne, embedding.umap])
@pytest.mark.parametrize("name", ["digits", "fashion"])
def test_as_good_as_the_best_peer(contenders, name):
    x, y = load_digits(return_X_y=True) if name == "digits" else reduced(20_000)
    if len(contenders([])) == 1:
        pytest.skip("no peer is installed")
    recall = embedding.recall(x, y, None, None)
    maps = (contender.run(x, None) for contender in contenders([]))
    ours, *peers = ((recall(z), embedding.label_agreement(z, y)) for z in maps)
    assert (ours >= np.max(peers, axis=0) - 0.01).all()
