"""Matrix products at full precision. No other module multiplies matrices."""

from itertools import pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jdimred._numerics import hardware

# For a tile this narrow and tall, a transposed copy costs more than it saves in the product.
_NARROW, _TALL = 128, 4096


def namespace(*arrays: object) -> Any:
    """NumPy if all the arrays are its own, and otherwise JAX.

    What is written with this also serves a model on the host, with nothing to compile.
    """
    return np if all(isinstance(array, np.ndarray | np.generic) for array in arrays) else jnp


def matmul(a: ArrayLike, b: ArrayLike) -> Array:
    """``a @ b`` without the TF32 or bfloat16 rounding that accelerators default to."""
    if namespace(a, b) is np:
        return a @ b  # type: ignore[operator, return-value]
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def inner(a: Array, b: Array) -> Array:
    """``a @ b.T`` for ``a`` (n, d) and ``b`` (m, d), without a transposed copy."""
    if namespace(a, b) is np:
        return a @ b.T
    return jnp.tensordot(a, b, (1, 1), precision=lax.Precision.HIGHEST)


def times_each(matrices: Array, vectors: Array) -> Array:
    """``matrices[i] @ vectors[i]`` (n, k), for matrices (n or 1, k, k).

    A sum over the product of two broadcast factors must never be written. JAX 0.10.2 on a CPU
    fuses it with a following product, and then gets rows from 1024 on wrong.
    """
    if len(matrices) == 1:
        return inner(vectors, matrices[0])
    return jnp.einsum("nij,nj->ni", matrices, vectors, precision=lax.Precision.HIGHEST)


def squared_lengths(rows: Array) -> Array:
    if namespace(rows) is np:
        return np.vecdot(rows, rows)
    return jnp.sum(rows**2, axis=1)


def laid_out(a: Array) -> Array:
    """``a``, written to memory once on a CPU before products read it.

    Left to itself the compiler repeats elementwise work inside each product, slowly, and
    transposes a left operand on the fly.
    """
    return lax.optimization_barrier(a) if hardware.on_cpu() else a


def spans(size: int, count: int) -> list[slice]:
    """Cut ``range(size)`` into at most ``count`` spans that start on multiples of 16."""
    step = -(-size // (16 * count)) * 16
    return [slice(a, b) for a, b in pairwise([*range(0, size, step), size])]


def _strips(size: int) -> list[slice]:
    narrowest, most = (144, 8) if hardware.on_cpu() else (960, 2)
    return spans(size, min(max(size // narrowest, 1), most))


def scatter_blocks(z: Array, weights: Array) -> list[list[Array]]:
    """The blocks of ``z.T @ diag(weights) @ z`` on and below the diagonal.

    XLA has no symmetric product, so this is how about half of the work is saved.
    Blocks from several tiles add up; `assemble` makes the matrix.
    """
    strips = [laid_out(z[:, span]) for span in _strips(z.shape[1])]
    if hardware.on_cpu() and z.shape[1] <= _NARROW and z.shape[0] >= _TALL:
        left = laid_out(strips[0] * weights[:, None])
        return [[jnp.tensordot(left, strips[0], (0, 0), precision=lax.Precision.HIGHEST)]]
    weighted = [laid_out((strip * weights[:, None]).T) for strip in strips]
    return [[matmul(left, right) for right in strips[: i + 1]] for i, left in enumerate(weighted)]


def assemble(blocks: list[list[Array]]) -> Array:
    """The symmetric matrix that has these blocks on and below its diagonal."""
    count = len(blocks)
    return jnp.block(
        [[blocks[i][j] if j <= i else blocks[j][i].T for j in range(count)] for i in range(count)]
    )


def gram(z: Array) -> Array:
    """``z @ z.T``, using its symmetry."""
    strips = [z[span] for span in _strips(z.shape[0])]
    return assemble([[inner(a, b) for b in strips[: i + 1]] for i, a in enumerate(strips)])


def with_diagonal(matrix: Array, diagonal: ArrayLike) -> Array:
    """``matrix`` with its diagonal replaced."""
    index = jnp.arange(matrix.shape[0])
    return jnp.where(index == index[:, None], diagonal, matrix)


def mirrored(matrix: Array, counted: ArrayLike = True) -> Array:
    """The symmetric matrix of a triangle, if the other's ``counted`` cells are all 0 or NaN."""
    index = jnp.arange(matrix.shape[0])
    below, filled = index < index[:, None], counted & (jnp.abs(matrix) > 0)
    has_lower, has_upper = jnp.any(filled & below), jnp.any(filled & below.T)
    blank = (below & has_upper & ~has_lower) | (below.T & has_lower & ~has_upper)
    return jnp.where(blank, matrix.T, matrix)
