"""t-SNE and UMAP on Fashion-MNIST beside their peers, and alone on many rows.

``python -m benchmarks.embedding TSNE 500000`` prints the time and peak memory of one large fit.
A further word ``gaussian`` takes a mixture of Gaussians in 50 dimensions in place of the images,
and after that ``warm`` times a second fit.
"""

import importlib.util
import resource
import sys
import time
from functools import partial

import numpy as np

from benchmarks import data, fashion
from benchmarks.cases import HAS_INTELEX, OURS, Case, Contender, construct

N_NEIGHBORS = 10
_GPU_SECONDS = {"UMAP": 5, "TSNE": 8}
HAS_OPENTSNE, HAS_UMAP = (bool(importlib.util.find_spec(name)) for name in ("openTSNE", "umap"))


def nearest(rows):
    from sklearn.neighbors import NearestNeighbors

    return NearestNeighbors(n_neighbors=N_NEIGHBORS).fit(rows).kneighbors(return_distance=False)


def recall(x, y, x_test, y_test):
    truth = nearest(x)
    return lambda z: float((nearest(z)[:, :, None] == truth[:, None]).any(axis=2).mean())


def label_agreement(z, y):
    """The share of each point's neighbours in the map that have its label."""
    return float(np.mean(y[nearest(z)] == y[:, None]))


def _mapping(path, **settings):
    return lambda x, y: construct(path, **settings).fit_transform(x)


def _opentsne(x, y):
    return np.asarray(construct("openTSNE.TSNE", n_jobs=-1, random_state=0).fit(x))


def tsne(gpu):
    intelex = Contender("intelex", "intelex", _mapping("sklearnex.manifold.TSNE", random_state=0))
    return [
        Contender(OURS, OURS, _mapping("jdimred.TSNE")),
        *[intelex] * HAS_INTELEX,
        *[Contender("openTSNE", "openTSNE", _opentsne)] * HAS_OPENTSNE,
    ]


def umap(gpu):
    # A seed would hold umap-learn to one thread.
    adam = _mapping("umap.UMAP", optimizer="adam", compatibility_layout=False)
    peers = [
        Contender("umap-learn Adam", "Adam", adam),
        Contender("umap-learn", "default", _mapping("umap.UMAP", compatibility_layout=True)),
    ]
    return [Contender(OURS, OURS, _mapping("jdimred.UMAP")), *peers * HAS_UMAP]


CASES = [
    Case(
        f"{contenders.__name__}_{n_rows}",
        f"{title}, Fashion-MNIST {n_rows:,} x 50",
        partial(fashion.reduced_fashion_mnist, n_rows),
        contenders,
        "recall",
        recall,
        0.01,
        targets,
    )
    for contenders, title, targets in (
        (tsne, "t-SNE", {"intelex": 2, "openTSNE": 9}),
        (umap, "UMAP", {"Adam": 2}),
    )
    for n_rows in (20_000, 60_000)
    if fashion.is_installed()
]


def main(name, n_rows, source="fashion", state="cold"):
    make = {
        "fashion": fashion.shifted_fashion_mnist,
        "gaussian": partial(data.curved_classes, n_classes=10),
    }
    x, y = make[source](int(n_rows), 50)
    if state == "warm":
        construct(f"jdimred.{name}").fit(x)
    start = time.perf_counter()
    z = construct(f"jdimred.{name}").fit_transform(x)
    seconds = time.perf_counter() - start
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    kept = construct("jdimred.neighbor_recall", x, z, max_rows=1000)
    print(f"{seconds:.3g} s, {gigabytes:.1f} GB, recall {kept:.3f}", end=", ")
    print(f"label agreement {label_agreement(z, y):.3f}")
    if state == "warm":
        print(f"The target on a GPU for a million rows is {_GPU_SECONDS[name]} s.")


if __name__ == "__main__":
    main(*sys.argv[1:])
