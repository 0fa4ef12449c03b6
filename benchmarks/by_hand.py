"""The methods as one would write them for speed in NumPy, PyTorch or CuPy, with no checks."""

import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg


@dataclass(frozen=True)
class Library:
    """An array library, with the few operations that the three spell differently."""

    name: str
    xp: Any
    put: Any
    get: Any
    solve_triangular: Any

    def solve(self, matrix, right):
        if matrix.ndim > 2:
            return self.xp.linalg.solve(matrix, right)
        factor = self.xp.linalg.cholesky(matrix)
        return self.solve_triangular(factor.T, self.solve_triangular(factor, right, True), False)

    def eye(self, size, like):
        return self.xp.diag(self.xp.ones_like(like.reshape(-1)[:size]))

    def one_hot(self, y, n_classes, like):
        matches = self.put(y)[..., None] == self.put(np.arange(n_classes))
        return self.xp.asarray(matches, dtype=like.dtype)


NUMPY = Library(
    "NumPy",
    np,
    np.asarray,
    np.asarray,
    lambda a, b, lower: scipy.linalg.solve_triangular(a, b, lower=lower),
)


def _torch():
    torch = importlib.import_module("torch")
    if not torch.cuda.is_available():
        raise ImportError("PyTorch has no GPU")
    return Library(
        "PyTorch",
        torch,
        lambda a: torch.as_tensor(a, device="cuda"),
        lambda a: a.cpu().numpy(),
        lambda a, b, lower: torch.linalg.solve_triangular(a, b, upper=not lower),
    )


def _cupy():
    cupy, linalg = map(importlib.import_module, ("cupy", "cupyx.scipy.linalg"))
    return Library(
        "CuPy",
        cupy,
        cupy.asarray,
        cupy.asnumpy,
        lambda a, b, lower: linalg.solve_triangular(a, b, lower=lower),
    )


def gpu_libraries():
    found = []
    for load in (_torch, _cupy):
        try:
            found.append(load())
        except ImportError:
            continue
    return found


def _centred(lib, x):
    x = lib.put(x)
    return x - x.mean(-2)[..., None, :]


def pca_by_covariance(lib, x, count):
    """The leading variances of one table or of a stack."""
    z = _centred(lib, x)
    values, _ = lib.xp.linalg.eigh(z.swapaxes(-1, -2) @ z)
    return lib.get(values)[..., ::-1][..., :count] / (x.shape[-2] - 1)


def pca_randomized(lib, x, count, extra, rounds):
    z = _centred(lib, x)
    start = np.random.default_rng(0).standard_normal((x.shape[1], count + extra))
    basis = lib.xp.asarray(lib.put(start), dtype=z.dtype)
    for _ in range(rounds):
        basis = lib.xp.linalg.qr(z.T @ (z @ basis))[0]
    scores = z @ basis
    return lib.get(lib.xp.linalg.eigh(scores.T @ scores)[0])[::-1][:count] / (len(x) - 1)


def lda(lib, x, y, n_classes, ridge=1e-6):
    """Slopes (..., d, K) and intercepts (..., 1, K), solved on the correlation scale."""
    x = lib.put(x)
    members = lib.one_hot(y, n_classes, x)
    counts = members.sum(-2)[..., None, :]
    means = x.swapaxes(-1, -2) @ members / counts
    z = x - members @ means.swapaxes(-1, -2)
    covariance = z.swapaxes(-1, -2) @ z / (x.shape[-2] - n_classes)
    scale = covariance.diagonal(0, -2, -1)[..., None] ** 0.5
    centre = means.mean(-1)[..., None]
    scale = lib.xp.where(scale > 1e-4 * abs(centre), scale, float("inf"))
    correlation = covariance / scale / scale.swapaxes(-1, -2) + ridge * lib.eye(x.shape[-1], x)
    slopes = lib.solve(correlation, (means - centre) / scale) / scale
    intercepts = lib.xp.log(counts) - ((means + centre) * slopes).sum(-2)[..., None, :] / 2
    return lib.get(slopes), lib.get(intercepts)


def rbf(lib, a, b, gamma):
    values = a @ (2 * gamma * b).T
    values -= gamma * (a**2).sum(1)[:, None]
    values -= gamma * (b**2).sum(1)
    return lib.xp.exp(values, out=values)


def kernel_ridge(lib, x, y, n_classes, gamma):
    """The dual coefficients (n, K) of the class indicators."""
    x = lib.put(x)
    system = rbf(lib, x, x, gamma) + 0.1 * lib.eye(len(x), x)
    return lib.get(lib.solve(system, lib.one_hot(y, n_classes, x)))


def nystroem_lda(lib, x, y, n_classes, gamma, n_landmarks):
    """`lda` on the kernel with the first rows."""
    x = lib.put(x)
    return lda(lib, rbf(lib, x, x[:n_landmarks], gamma), y, n_classes, ridge=1e-4)
