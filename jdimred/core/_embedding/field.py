"""The potential of all points of a t-SNE map, on a grid.

``phi(y) = sum_j (1 + |y - y_j|^2 / nu)^(-(nu + 1) / 2)`` gives the normalisation, and its slope
the repulsion. Points are spread on the grid by cubic B-splines and convolved with the kernel by
FFT, as in smooth particle-mesh Ewald (Essmann et al., 1995). Differentiating the splines takes
two transforms a step, where FIt-SNE (Linderman et al., 2019) has one pair for each moment.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdimred._numerics.arithmetic import inner, term_by_term
from jdimred._numerics.indexing import sum_by, take
from jdimred._numerics.neighbours.nearest import joined
from jdimred._numerics.tuning import current
from jdimred.core._embedding.forces import student_dof

# Grid sizes whose doubles have small prime factors, and the widest spacing that is accurate.
_SIZES = {
    1: (256, 1024, 4096, 16384),
    2: (128, 256, 320, 400, 512, 640, 800, 1024, 1536, 2048),
    3: (24, 48, 64, 96, 128, 160),
}
_WIDEST = {1: 0.25, 2: 0.6, 3: 1.0}
# On a finer grid the slope of a small map would be lost in the rounding of the potential.
_FINEST = 0.2
_LINES = 16
# The kernel is a mixture of Gaussians exp(-rate r^2), here by the trapezoid rule in log(rate).
_LOG_RATES = np.arange(-17, 3, 0.8)


class Field(NamedTuple):
    """Spline coefficients (g, ..., g), and where the grid lies: ``corner`` is at index 1."""

    coefficients: Array
    corner: Array
    spacing: Array


def _sizes(n_rows: int, n_components: int) -> tuple[int, ...]:
    """The grids to choose from, up to one that holds the widest map expected of so many rows."""
    span = {1: 60, 2: 20, 3: 10}[n_components] * n_rows**0.25
    sizes = _SIZES[n_components]
    sizes = sizes[: np.searchsorted(sizes, span / _WIDEST[n_components]) + 1]
    # Choosing among them would cost a wait each step, and a GPU is quick to transform the largest.
    return sizes[-1:] if current().avoids_waits else sizes


def _splines(field: Field, points: Array) -> tuple[Array, list[Array], list[Array]]:
    """The flat indices (4^c, n) of the points' nodes, and by axis weights and slopes (4, n)."""
    size = len(field.coefficients)
    at = jnp.clip((points - field.corner) / field.spacing, 0, size - 3.5).T
    cell = jnp.floor(at)
    weights, slopes = [], []
    for t in at - cell:
        s = 1 - t
        near = [4 - 3 * t * t * (1 + s), 4 - 3 * s * s * (1 + t)]
        weights.append(jnp.stack([s**3, *near, t**3]) / 6)
        slopes.append(jnp.stack([-s * s, t * (3 * t - 4), s * (4 - 3 * s), t * t]) / 2)
    shape = field.coefficients.shape
    first = jnp.ravel_multi_index(tuple(cell.astype(jnp.int32)), shape, mode="clip")
    offsets = np.ravel_multi_index(np.indices((4,) * len(shape)), shape).astype(np.int32)
    return first + offsets.reshape(-1, 1), weights, slopes


def _outer(factors: list[Array]) -> Array:
    """All products of one row of each factor, the last varying fastest."""
    return reduce(lambda a, b: (a[:, None] * b).reshape(-1, a.shape[1]), factors)


def _spectrum(spacing: Array, size: int) -> Array:
    """The transform of the kernel on a grid of ``2 size``, divided by that of the splines twice.

    Gaussians factor by axis, so this is a small product rather than a third large transform.
    """
    dtype, nu = spacing.dtype, student_dof(len(spacing))
    power, rates = (nu + 1) / 2, np.exp(_LOG_RATES)
    shares = 0.8 * rates**power * np.exp(-rates) / math.gamma(power)
    steps = np.fft.fftfreq(2 * size, 1 / (2 * size))
    exponents = jnp.asarray(np.outer(rates / nu, steps**2), dtype) * spacing[:, None, None] ** 2
    splines = jnp.asarray(((2 + np.cos(np.pi * steps / size)) / 3) ** 2, dtype)
    *factors, last = (_by_lines(jnp.fft.fft, jnp.exp(-exponents)).real / splines).mT
    # The half axis of the real transform has been moved to the last place but one.
    factors = [*factors[1:], last[: size + 1], *factors[:1]]
    left = _outer([jnp.asarray(shares[None], dtype), *factors[:-1]])
    product = (
        term_by_term(left, factors[-1].T) if current().avoids_waits else inner(left, factors[-1])
    )
    return product.reshape([len(factor) for factor in factors])


def _by_lines(transform: Callable[[Array], Array], grid: Array) -> Array:
    """Transform along the last axis, on a CPU too few lines at a time for threads to share.

    How many threads do varies from call to call, and the rounding of some lines with it.
    """
    if not current().on_host:
        return transform(grid)
    lines = grid.reshape(-1, grid.shape[-1])
    groups = jnp.pad(lines, ((0, -len(lines) % _LINES), (0, 0))).reshape(-1, _LINES, lines.shape[1])
    return joined(lax.map(transform, groups), len(lines)).reshape(*grid.shape[:-1], -1)


def _convolved(charges: Array, spacing: Array, size: int) -> Array:
    """Axis by axis, each in turn the last, so that no line of padding alone is transformed."""
    if current().avoids_waits:
        padded = jnp.fft.rfftn(charges, (2 * size,) * charges.ndim)
        spectrum = _spectrum(spacing, size)
        for _ in range(charges.ndim - 1):
            spectrum = jnp.moveaxis(spectrum, 0, -1)
        return jnp.fft.irfftn(padded * spectrum)[(slice(size),) * charges.ndim]
    grid = _by_lines(partial(jnp.fft.rfft, n=2 * size), charges[(slice(size),) * charges.ndim])
    for _ in range(charges.ndim - 1):
        grid = _by_lines(partial(jnp.fft.fft, n=2 * size), jnp.moveaxis(grid, -1, 0))
    grid *= _spectrum(spacing, size)
    for _ in range(charges.ndim - 1):
        grid = jnp.moveaxis(_by_lines(lambda lines: jnp.fft.ifft(lines)[..., :size], grid), 0, -1)
    grid = _by_lines(lambda lines: jnp.fft.irfft(lines)[..., :size], grid)
    return jnp.pad(grid, (0, len(charges) - size))


def of(points: Array, present: Array) -> Field:
    """The field of the present points (n, c), on the smallest grid that resolves the kernel."""
    n_rows, n_components = points.shape
    sizes = _sizes(n_rows, n_components)
    corner = jnp.min(points, axis=0)
    spans = jnp.max(points, axis=0) - corner
    cells = jnp.asarray(sizes, points.dtype) - 4
    choice = jnp.sum(jnp.max(spans) > _WIDEST[n_components] * cells[:-1], dtype=jnp.int32)
    spacing = jnp.maximum(spans / cells[choice], _FINEST)
    empty = Field(jnp.zeros(sizes[-1:] * n_components, points.dtype), corner, spacing)
    nodes, weights, _ = _splines(empty, points)
    charges = sum_by(nodes, _outer(weights) * present, empty.coefficients.size, are_shares=True)

    # Under vmap a plain switch would transform every size of grid for every member.
    @jax.custom_batching.sequential_vmap
    def convolve(choice: Array, charges: Array, spacing: Array) -> Array:
        branches = [partial(_convolved, size=size) for size in sizes]
        return lax.switch(choice, branches, charges, spacing)

    coefficients = convolve(choice, charges.reshape(empty.coefficients.shape), spacing)
    return empty._replace(coefficients=coefficients)


def at(field: Field, points: Array) -> tuple[Array, Array]:
    """The potential (m,) and its gradient (m, c) at points within the map."""
    nodes, weights, slopes = _splines(field, points)
    values = take(field.coefficients.reshape(-1), nodes)

    def contracted(factors: list[Array]) -> Array:
        return reduce(jnp.add, values * _outer(factors))

    axes = range(len(weights))
    gradient = [contracted([*weights[:a], slopes[a], *weights[a + 1 :]]) for a in axes]
    return contracted(weights), jnp.stack(gradient, axis=1) / field.spacing
