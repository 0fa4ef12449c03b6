"""Synthetic data with a slowly falling spectrum, in float32."""

import numpy as np

_BLOCK = 4096


def mixing(rng, n_features, decay=1.0):
    """A matrix that turns white noise into rows whose i-th variance is ``i ** -decay``."""
    rotation = np.linalg.qr(rng.standard_normal((n_features, n_features)))[0]
    return (np.arange(1, n_features + 1)[:, None] ** (-decay / 2) * rotation).astype(np.float32)


def classes(n_rows, n_features, n_classes, seed=0, decay=1.0):
    """Overlapping Gaussian classes with one covariance, away from the origin."""
    rng = np.random.default_rng(seed)
    mix = mixing(rng, n_features, decay)
    shifts = rng.standard_normal((n_classes, n_features), np.float32) * 2 / n_features**0.5
    y = rng.integers(n_classes, size=n_rows)
    x = np.empty((n_rows, n_features), np.float32)
    for start in range(0, n_rows, _BLOCK):
        labels = y[start : start + _BLOCK]
        noise = rng.standard_normal((len(labels), n_features), np.float32)
        x[start : start + _BLOCK] = (noise + shifts[labels]) @ mix + 1
    return x, y


def many(n_datasets, n_rows, n_features, n_classes):
    """A stack of unrelated `classes` datasets."""
    xs, ys = zip(
        *(classes(n_rows, n_features, n_classes, seed) for seed in range(n_datasets)), strict=True
    )
    return np.stack(xs), np.stack(ys)


def curved_classes(n_rows, n_features, n_classes, seed=0):
    """Classes of six clusters each, which no linear rule separates well."""
    rng = np.random.default_rng(seed)
    centres = rng.standard_normal((6 * n_classes, n_features), np.float32) * 0.55
    cluster = rng.integers(len(centres), size=n_rows)
    noise = rng.standard_normal((n_rows, n_features), np.float32)
    return (centres[cluster] + noise) @ mixing(rng, n_features), cluster % n_classes


def questionnaires(n_datasets, n_rows, n_features, n_factors):
    """Tables whose columns each load on one factor, with minor factors that no model captures."""
    rng = np.random.default_rng(0)
    count = 3 * n_factors
    loadings = 0.12 * rng.standard_normal((n_datasets, count, n_features))
    columns = np.arange(n_features)
    loadings[:, columns % n_factors, columns] = rng.uniform(0.5, 1.2, (n_datasets, n_features))
    factors = rng.standard_normal((n_datasets, n_rows, count))
    noise = rng.standard_normal((n_datasets, n_rows, n_features))
    xs = (factors @ loadings + noise + 3).astype(np.float32)
    return xs, np.zeros(xs.shape[:2], int), xs[:, :0], None


def springleaf(n_rows=145_231, n_features=1934, seed=0):
    """A synthetic stand-in for Kaggle's Springleaf Marketing Response, as a numeric table.

    It keeps the published shares of what makes that table hard: 2% constant columns, 3%
    duplicates, 13% with codes near 1e9 among small numbers, more with codes such as 98 and
    -99999, and 23% positives.
    """
    rng = np.random.default_rng(seed)
    n_factors = 100
    weights = rng.standard_normal((n_factors, n_features), np.float32)
    weights *= np.arange(1, n_factors + 1, dtype=np.float32)[:, None] ** -0.5 / 2
    effect = rng.standard_normal(n_factors).astype(np.float32) / n_factors**0.5
    scales = (10 ** rng.uniform(0, 3, n_features)).astype(np.float32)
    ends = (np.cumsum([0.02, 0.03, 0.13, 0.2]) * n_features).astype(int)
    constant, copied, huge, small, plain = np.split(rng.permutation(n_features), ends)
    coded = np.concatenate([huge, small])
    codes = np.concatenate(
        [rng.choice([999999998, 999999999], len(huge)), rng.choice([98, 998, -99999], len(small))]
    ).astype(np.float32)
    thresholds = rng.uniform(-1, 3, len(coded)).astype(np.float32)
    x, y = np.empty((n_rows, n_features), np.float32), np.empty(n_rows, int)
    for start in range(0, n_rows, _BLOCK):
        size = min(_BLOCK, n_rows - start)
        factors = rng.standard_normal((size, n_factors), np.float32)
        latent = factors @ weights + rng.standard_normal((size, n_features), np.float32)
        block = np.round(np.abs(latent + 2) * scales)
        block[:, coded] = np.where(latent[:, coded] > thresholds, codes, block[:, coded])
        block[:, constant] = scales[constant].round()
        block[:, copied] = block[:, plain[: len(copied)]]
        x[start : start + size] = block
        y[start : start + size] = factors @ effect + rng.standard_normal(size) > 1.03
    return x, y


def documents(n_rows, n_features, density, n_topics=200, seed=0):
    """Sparse word counts: each row mixes two topics and common words, all by Zipf's law."""
    from scipy import sparse

    rng = np.random.default_rng(seed)
    lengths = rng.poisson(1.01 * density * n_features * rng.gamma(4, 1 / 4, n_rows))
    rows = np.repeat(np.arange(n_rows, dtype=np.int32), lengths)
    shares = np.arange(1, n_topics + 1) ** -0.7
    own = rng.choice(n_topics, (n_rows, 2), p=shares / shares.sum())
    topics = own[rows, rng.integers(2, size=len(rows))] * (rng.random(len(rows)) > 0.3)
    ranks = (20 * (n_features / 20 + 1) ** rng.random(len(rows)) - 20).astype(int)
    words = rng.permuted(np.tile(np.arange(n_features, dtype=np.int32), (n_topics, 1)), axis=1)
    entries = (np.ones(len(rows), np.float32), (rows, words[topics, ranks]))
    return sparse.csr_array(entries, (n_rows, n_features)), own[:, 0]
