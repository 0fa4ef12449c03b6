"""Seconds after import: the first call ever, the first in a later process, and a warm one.

    python -m benchmarks.first_fit [PATTERN]

Each case runs in two fresh processes, which share a cache folder that starts empty.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from functools import partial

import numpy as np


def table(n_rows, n_features, n_classes=3, seed=0, dtype=np.float64):
    rng = np.random.default_rng(seed)
    y, rank = rng.permutation(n_rows) % n_classes, min(n_features, 12)
    scores = rng.standard_normal((n_rows, rank), dtype) + rng.standard_normal((n_classes, rank))[y]
    x = scores.astype(dtype) @ rng.standard_normal((rank, n_features), dtype)
    return x + 2 * rng.standard_normal(x.shape, dtype), y


def fitting(name, shape, *arguments, dtype=np.float64, **settings):
    import jdimred

    (x, y), kind = table(*shape, dtype=dtype), getattr(jdimred, name)
    if name in ("TSNE", "UMAP"):
        return lambda: kind().fit_transform(x)
    return lambda: kind(*arguments, **settings).fit(x, y).transform(x)


def experiment(name, *arguments):
    import jdimred

    return partial(getattr(jdimred, name), jdimred.LDA(), *table(600, 20), *arguments)


def batch():
    from jdimred import PCA, Batched

    xs = table(300_000, 40, dtype=np.float32)[0].reshape(1000, 300, 40)
    return lambda: Batched(PCA(5)).fit_transform(xs)


def study(peer=False):
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.model_selection import cross_val_score

    from jdimred import LDA, cross_validate

    sizes = np.random.default_rng(0).integers((100, 4, 2), (3001, 101, 11), (200, 3))
    tables = [table(*size, seed) for seed, size in enumerate(sizes.tolist())]
    if peer:
        return lambda: [cross_val_score(LinearDiscriminantAnalysis("lsqr"), *own) for own in tables]
    return lambda: [cross_validate(LDA(), *own) for own in tables]


def grid(shape):
    from jdimred import PCA

    x = table(*shape)[0]
    return lambda: [PCA(count).fit_transform(x) for count in range(1, 41)]


def command(*arguments):
    from typer.testing import CliRunner

    from jdimred.cli import commands, runs  # noqa: F401

    return lambda: CliRunner().invoke(commands.app, arguments, catch_exceptions=False)


_LARGE, _MAP = (20_000, 1934), (20_000, 50, 10)
CASES = {
    "PCA 569 x 30": partial(fitting, "PCA", (569, 30), 2),
    "PCA 20,000 x 1934": partial(fitting, "PCA", _LARGE, 10, dtype=np.float32),
    "LDA 569 x 30": partial(fitting, "LDA", (569, 30)),
    "LDA 10,000 x 200": partial(fitting, "LDA", (10_000, 200)),
    "LDA 20,000 x 1934": partial(fitting, "LDA", _LARGE, dtype=np.float32),
    "GDA 3000 x 30": partial(fitting, "GDA", (3000, 30)),
    "Factors 2436 x 25": partial(fitting, "FactorAnalysis", (2436, 25), 5),
    "SelectKBest 2000 x 50": partial(fitting, "SelectKBest", (2000, 50)),
    "Forward selection 2000 x 50": partial(fitting, "SequentialFeatureSelector", (2000, 50)),
    "Forest selection 2000 x 50": partial(fitting, "ForestSelector", (2000, 50)),
    "99 permutations 600 x 20": partial(experiment, "permutation_test", 99),
    "Bootstrap 600 x 20": partial(experiment, "bootstrap"),
    "1000 PCAs of 300 x 40": batch,
    "t-SNE 20,000 x 50": partial(fitting, "TSNE", _MAP, dtype=np.float32),
    "UMAP 20,000 x 50": partial(fitting, "UMAP", _MAP, dtype=np.float32),
    "jdimred lda iris": partial(command, "lda", "iris"),
    "5-fold LDA of 200 tables": study,
    "The same in scikit-learn": partial(study, peer=True),
    "PCA(1) to PCA(40) of 1797 x 64": partial(grid, (1797, 64)),
    "PCA(1) to PCA(40) of 5000 x 350": partial(grid, (5000, 350)),
    "PCA(1) to PCA(40) of 5000 x 1000": partial(grid, (5000, 1000)),
}


def measure(title, repeats):
    """Print the seconds of each call, and how many programs all of them compiled."""
    import jax

    events, work, seconds = [], CASES[title](), []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    for _ in range(int(repeats)):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    print(json.dumps([*seconds, sum(name.endswith("compile_duration") for name in events)]))


def main(pattern=""):
    print("| Work | Programs | First ever | Later process | Warm |\n" + "| --- " * 5 + "|")
    for title in filter(partial(re.search, pattern), CASES):
        with tempfile.TemporaryDirectory() as folder:
            line = [sys.executable, "-m", "benchmarks.first_fit", title]
            run = partial(subprocess.check_output, env=os.environ | {"JDIMRED_CACHE": folder})
            first, programs = json.loads(run([*line, "1"]))
            later, warm, again = json.loads(run([*line, "2"]))
        count = f"{programs}, and {again} again" if again else programs
        print(f"| {title} | {count} | {first:.2f} | {later:.2f} | {warm:.3f} |", flush=True)


if __name__ == "__main__":
    (measure if len(sys.argv) == 3 else main)(*sys.argv[1:])
