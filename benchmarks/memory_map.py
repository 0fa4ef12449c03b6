"""Fit a memory map, and report the most memory that the process itself held (Linux only).

python -m benchmarks.memory_map FOLDER [GIGABYTES] [COLUMNS]
"""

import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from benchmarks import data
from jdimred import LDA, PCA, FactorAnalysis, StandardScaler


def own_megabytes():
    """Resident memory without the file's pages, which the kernel takes back when it needs them."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) * 1024 / 1e6


def with_peak(action):
    samples, done = [own_megabytes()], threading.Event()

    def watch():
        while not done.wait(0.01):
            samples.append(own_megabytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        return action(), samples
    finally:
        done.set()
        watcher.join()


def main(folder, gigabytes="10", n_features="250"):
    block, labels = data.classes(100_000, int(n_features), 2)
    copies, variances = int(np.ceil(float(gigabytes) * 1e9 / block.nbytes)), block.var(0, float)
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        for _ in range(copies):
            file.write(block.data)
        file.flush()
        x = np.memmap(file.name, np.float32, "r").reshape(-1, block.shape[1])
        y = np.tile(labels.astype(np.int8), copies)
        print(f"{x.shape[0]:,} x {x.shape[1]}, {x.nbytes / 1e9:.1f} GB")
        for estimator in (StandardScaler(), PCA(10), LDA(), FactorAnalysis(5)):
            start = time.perf_counter()
            fitted, samples = with_peak(lambda estimator=estimator: estimator.fit(x, y))
            print(f"{estimator}: {time.perf_counter() - start:.1f} s, {max(samples):.0f} MB")
            if hasattr(fitted, "var_"):
                np.testing.assert_allclose(fitted.var_, variances, 1e-4)


if __name__ == "__main__":
    main(*sys.argv[1:])
