"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; Zalando SE, MIT licence).

The files are those of Debian's ``dataset-fashion-mnist``, or of the folder in ``FASHION_MNIST``.
"""

import gzip
import os
from itertools import product
from pathlib import Path

import numpy as np

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def is_installed():
    return (FOLDER / "train-images-idx3-ubyte.gz").exists()


def _read(name, header_bytes):
    with gzip.open(FOLDER / name) as file:
        return np.frombuffer(file.read(), np.uint8, offset=header_bytes)


def fashion_mnist(n_rows=60_000):
    """x, y, x_test, y_test: the first ``n_rows`` training images and the 10,000 test images.

    Each image is 784 float32 pixels in [0, 1].
    """
    parts = []
    for split, count in (("train", n_rows), ("t10k", None)):
        images = _read(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 784)[:count]
        labels = _read(f"{split}-labels-idx1-ubyte.gz", 8)[:count]
        parts += [images / np.float32(255), labels.astype(int)]
    return tuple(parts)


def _projection(x, n_components):
    """The function that gives scores on the leading principal axes of ``x``."""
    mean = x.mean(axis=0, dtype=np.float64).astype(np.float32)
    centred = x - mean
    axes = np.linalg.eigh((centred.T @ centred).astype(np.float64))[1][:, ::-1][:, :n_components]
    return lambda rows: (rows - mean) @ axes.astype(np.float32)


def reduced_fashion_mnist(n_rows=60_000, n_components=50):
    """`fashion_mnist` on the leading principal axes of its training rows."""
    x, y, x_test, y_test = fashion_mnist(n_rows)
    project = _projection(x, n_components)
    return project(x), y, project(x_test), y_test


def shifted_fashion_mnist(n_rows, n_components=50):
    """x, y: up to 1,500,000 reduced images, each moved by at most two pixels each way."""
    x, y, _, _ = fashion_mnist()
    project, images = _projection(x, n_components), x.reshape(-1, 28, 28)
    moves = sorted(product((0, 1, -1, 2, -2), repeat=2), key=lambda move: np.abs(move).max())
    moves = moves[: -(-n_rows // len(x))]
    parts = [project(np.roll(images, move, axis=(1, 2)).reshape(x.shape)) for move in moves]
    return np.concatenate(parts)[:n_rows], np.tile(y, len(parts))[:n_rows]
