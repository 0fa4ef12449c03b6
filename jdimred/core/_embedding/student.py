"""The forces of t-SNE, whose kernel is ``w = (1 + d^2 / nu)^(-(nu + 1) / 2)``.

Each is the slope of a sum of ``w`` or of ``log w``, with respect to the point that feels it.
"""

import jax.numpy as jnp
from jax import Array, lax

from jdimred._numerics.neighbours import nearest
from jdimred.core._embedding import pairs


def freedom(n_components: int) -> int:
    """``nu``, as in scikit-learn."""
    return max(n_components - 1, 1)


def log_kernel(here: Array, there: Array) -> Array:
    """``log w`` (m, w) between points (m, c) and others (m, w, c)."""
    nu = freedom(here.shape[1])
    return jnp.log1p(pairs.squares(here, there) / nu) * -(nu + 1) / 2


def attraction(here: Array, there: Array, weights: Array) -> Array:
    """The slope (m, c) of ``sum_j weights_j log w_j``."""
    nu = freedom(here.shape[1])
    return pairs.pull(here, there, weights / (nu + pairs.squares(here, there)))[0] * (nu + 1)


def potential(points: Array, sources: Array, present: Array) -> tuple[Array, Array]:
    """The sum of ``w`` (m,) over the present ``sources``, and its slope (m, c), pair by pair."""
    nu, size = freedom(points.shape[1]), min(len(points), nearest.block_rows())
    columns, shares = lax.optimization_barrier((sources.T, present.astype(points.dtype)))

    def block(index: Array) -> tuple[Array, Array]:
        here, there = nearest.block_of(points, index, size), columns.T[None]
        inverse = 1 / (1 + pairs.squares(here, there) / nu)
        kernel = shares * inverse * jnp.sqrt(inverse) ** (nu - 1)
        slope, total = pairs.pull(here, there, kernel * inverse, kernel)
        return total, slope * (nu + 1) / nu

    blocks = jnp.arange(-(-len(points) // size), dtype=jnp.int32)
    return nearest.joined(lax.map(block, blocks), len(points))
