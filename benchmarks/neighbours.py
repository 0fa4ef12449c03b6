"""How the search for 15 neighbours grows, on up to a million moved Fashion-MNIST images."""

from functools import partial

import numpy as np
from sklearn.neighbors import NearestNeighbors

from benchmarks import fashion
from benchmarks.real import once
from jdimred._runtime.driver import FULL_OPT_LEVEL, in_stages
from jdimred.core import neighbours

_COUNT, _JUDGED = 15, 200


def main():
    images = np.random.default_rng(0).permutation(fashion.shifted_fashion_mnist(1_000_000)[0])
    for n_rows in (15_625, 62_500, 250_000, 1_000_000):
        x = images[:n_rows]
        search = partial(neighbours.fit, x, n_neighbors=_COUNT)
        with in_stages(FULL_OPT_LEVEL):
            search()
            found, duration = once(search)
        truth = NearestNeighbors(n_neighbors=_COUNT + 1).fit(x).kneighbors(x[:_JUDGED])[1][:, 1:]
        hits = np.asarray(found.indices)[:_JUDGED, None] == truth[..., None]
        print(f"| {n_rows:,} | {duration:.2f} | {hits.any(axis=2).mean():.3f} |", flush=True)


if __name__ == "__main__":
    main()
