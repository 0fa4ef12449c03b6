"""How time and memory grow with each size, and with the number of shapes that a process has seen.

python -m benchmarks.growth [SHAPES]      (Linux only)
"""

import sys
from pathlib import Path

import numpy as np
from scipy import sparse

from benchmarks import data
from benchmarks.memory_map import own_megabytes
from benchmarks.real import seconds
from benchmarks.test_speed import with_extra_memory
from jdimred import (
    CCA,
    GDA,
    LDA,
    PCA,
    QDA,
    TSNE,
    UMAP,
    Batched,
    FactorAnalysis,
    ForestSelector,
    KernelPCA,
    PLSRegression,
    SelectKBest,
    SequentialFeatureSelector,
    SparseLDA,
    StandardScaler,
    TruncatedSVD,
)


def _stack(count):
    x, y = data.classes(200, 20, 3)
    return np.stack([x] * count), y


def _numbers(n_rows, n_columns):
    rng = np.random.default_rng(0)
    y = rng.standard_normal((n_rows, 3), np.float32)
    noise = rng.standard_normal((n_rows, n_columns), np.float32)
    return y @ rng.random((3, n_columns), np.float32) + noise, y


def _signs(n_rows, n_columns):
    x, y = _numbers(n_rows, n_columns)
    return x, y[:, 0] > 0


def _sparse(n_rows):
    rng = np.random.default_rng(0)
    x = sparse.random_array((n_rows, 2000), density=0.01, dtype=np.float32, rng=rng)
    return (x * np.arange(1, 2001, dtype=np.float32) ** -0.5).tocsr(), None


# The estimator, the data at a scale of 1 or 10, and the growth in time that the method implies.
GROWTH = {
    "PCA(5), rows from 40,000 (x 100)": (PCA(5), lambda s: data.classes(40_000 * s, 100, 2), 10),
    "PCA(5), columns from 2000 (200 rows)": (
        PCA(5),
        lambda s: (np.tile(data.classes(200, 1000, 2)[0], 2 * s), None),
        10,
    ),
    "LDA, rows from 40,000 (x 100)": (LDA(), lambda s: data.classes(40_000 * s, 100, 4), 10),
    "LDA, columns from 100 (20,000 rows)": (LDA(), lambda s: data.classes(20_000, 100 * s, 4), 100),
    "LDA, classes from 30 (40,000 x 100)": (LDA(), lambda s: data.classes(40_000, 100, 30 * s), 10),
    "Factors, columns from 150 (5000 rows)": (
        FactorAnalysis(3),
        lambda s: data.classes(5000, 150 * s, 2),
        100,
    ),
    "GDA, 200 landmarks, rows from 30,000": (
        GDA(n_landmarks=200),
        lambda s: data.curved_classes(30_000 * s, 20, 3),
        10,
    ),
    "Batched LDA, datasets from 1000": (Batched(LDA()), lambda s: _stack(1000 * s), 10),
    "Sparse SVD(10), rows from 20,000 (x 2000)": (
        TruncatedSVD(10),
        lambda s: _sparse(20_000 * s),
        10,
    ),
    "Kernel PCA(5), rows from 600 (x 20)": (
        KernelPCA(5, kernel="rbf"),
        lambda s: data.curved_classes(600 * s, 20, 3),
        100,
    ),
    "SelectKBest, classes from 30 (40,000 x 100)": (
        SelectKBest(k=5),
        lambda s: data.classes(40_000, 100, 30 * s),
        1,
    ),
    "PLS(5), rows from 40,000 (x 100)": (PLSRegression(5), lambda s: _numbers(40_000 * s, 100), 10),
    "PLS(5), columns from 2000 (200 rows)": (
        PLSRegression(5),
        lambda s: _numbers(200, 2000 * s),
        10,
    ),
    "CCA(2), rows from 40,000 (x 100)": (CCA(2), lambda s: _numbers(40_000 * s, 100), 10),
    "QDA, rows from 40,000 (x 100)": (QDA(), lambda s: data.classes(40_000 * s, 100, 4), 10),
    "SparseLDA of 20, columns from 2000 (200 rows)": (
        SparseLDA(n_features_to_select=20),
        lambda s: _signs(200, 2000 * s),
        10,
    ),
    "Ordinal factors, items from 10 (2000 rows)": (
        FactorAnalysis(2, correlation="polychoric"),
        lambda s: (np.rint(_numbers(2000, 10 * s)[0]).clip(-2, 2), None),
        100,
    ),
    "Forward search of 5, columns from 40 (5000 rows)": (
        SequentialFeatureSelector(n_features_to_select=5),
        lambda s: data.classes(5000, 40 * s, 3),
        10,
    ),
    "Forest of 20 trees, rows from 5000 (x 30)": (
        ForestSelector(20),
        lambda s: data.classes(5000 * s, 30, 3),
        13,
    ),
    "t-SNE, rows from 4000 (x 20)": (TSNE(), lambda s: data.curved_classes(4000 * s, 20, 3), 13),
    "UMAP, rows from 12,000 (x 20)": (
        UMAP(),
        lambda s: (data.curved_classes(12_000 * s, 20, 3)[0], None),
        13,
    ),
}


def tenfold():
    for title, (estimator, make, bound) in GROWTH.items():
        found = []
        for x, y in map(make, (1, 10)):

            def fit(x=x, y=y, estimator=estimator):
                estimator.fit(x, y)

            fit()
            found.append((seconds(fit), with_extra_memory(fit)[1]))
        (before, small), (after, large) = found
        print(f"| {title} | {after / before:.0f}x | {bound}x | {small:.0f} to {large:.0f} |")


def many_shapes(count):
    """Every table has its own row count. One in ten has a new width, and so compiles."""
    rng = np.random.default_rng(0)
    for index in range(1, count + 1):
        width = 2 + index // 10
        in_windows = width % 4 == 0
        x = rng.random((index + 9000 if in_windows else 300 + index % 200, width), np.float32)
        (StandardScaler() if width % 3 else PCA(2)).fit(x)
        if index % (count // 10) == 0:
            maps = len(Path("/proc/self/maps").read_text().splitlines())
            print(f"{index} shapes: {own_megabytes():.0f} MB, {maps} memory maps", flush=True)


if __name__ == "__main__":
    many_shapes(int(sys.argv[1])) if sys.argv[1:] else tenfold()
