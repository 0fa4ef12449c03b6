"""Products at full precision, and scalar operations that stay finite at zero and extremes.

No other module multiplies matrices.
"""

from functools import reduce
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics.tuning import current

# For a tile this narrow, a transposed copy costs more than it saves in the product.
_NARROW = 128


def eps(dtype: DTypeLike) -> float:
    return float(jnp.finfo(dtype).eps)


def resolution(dtype: DTypeLike, data_eps: float = 0.0) -> float:
    """The smallest share of a matrix's norm that is still known to 40% of the data's digits."""
    return eps(dtype) / max(data_eps, eps(dtype)) ** 0.4


def reciprocal(x: Array) -> Array:
    """``1 / x``, and 0 at 0."""
    zero = x == 0
    return jnp.where(zero, 0, 1 / jnp.where(zero, 1, x))


def safe_sqrt(x: Array) -> Array:
    """The square root, and 0 at or below 0. NaN stays NaN."""
    empty = x <= 0
    return jnp.where(empty, 0, jnp.sqrt(jnp.where(empty, 1, x)))


def power_of_two(x: Array) -> Array:
    """The power of two at or below ``x``, and 1 at 0. Dividing by it rounds nothing."""
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), jnp.dtype(f"int{info.bits}"))
    power = lax.bitcast_convert_type(bits >> info.nmant << info.nmant, x.dtype)
    return jnp.where(power > 0, power, 1)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """``a + b`` as rounded, and what the rounding cut off (Knuth)."""
    # The barrier keeps the compiler from cancelling (a + b) - a.
    total = lax.optimization_barrier(a + b)
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _is_short(a: Any, b: Any) -> bool:
    return (
        0 < jnp.shape(a)[-1] <= current().max_unrolled_terms and max(jnp.ndim(a), jnp.ndim(b)) < 3
    )


def term_by_term(a: Array, b: Array) -> Array:
    """``a @ b``, written out so that it fuses with the work around it."""
    return reduce(jnp.add, (jnp.multiply.outer(*pair) for pair in zip(a.T, b, strict=True)))


def matmul(a: ArrayLike, b: ArrayLike) -> Array:
    """``a @ b`` without the TF32 or bfloat16 rounding that accelerators default to.

    ``b`` must not be a matrix of one constant. JAX 0.10.2 on a CPU fuses that product with a
    following sum, and then reads memory that was never written.
    """
    if _is_short(a, b):
        return term_by_term(jnp.asarray(a), jnp.asarray(b))
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def inner(a: Array, b: Array) -> Array:
    """``a @ b.T`` for ``a`` (n, d) and ``b`` (m, d), without a transposed copy."""
    if _is_short(a, b):
        return matmul(a, b.T)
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
    return jnp.sum(rows**2, axis=1)


def materialize(a: Any) -> Any:
    """``a``, written to memory once on a CPU before products read it.

    Left to itself the compiler repeats elementwise work inside each product, slowly, and
    transposes a left operand on the fly.
    """
    return lax.optimization_barrier(a) if current().materializes else a


def spans(size: int, count: int) -> list[slice]:
    """Cut ``range(size)`` into at most ``count`` spans that start on multiples of 16."""
    step = -(-size // (16 * count)) * 16
    return [slice(a, b) for a, b in pairwise([*range(0, size, step), size])]


def _strips(size: int) -> list[slice]:
    return spans(size, min(max(size // current().min_strip, 1), current().max_strips))


def scatter_blocks(z: Array, weights: Array) -> list[list[Array]]:
    """The blocks of ``z.T @ diag(weights) @ z`` on and below the diagonal.

    XLA has no symmetric product, so this is how about half of the work is saved.
    Blocks from several tiles add up; `assemble` makes the matrix.
    """
    if not current().materializes:
        return _scatter_of_one_copy(z, weights)
    return _weighted_blocks(z, weights)


def _weighted_blocks(z: Array, weights: Array) -> list[list[Array]]:
    strips = [materialize(z[:, span]) for span in _strips(z.shape[1])]
    if current().materializes and z.shape[1] <= _NARROW:
        left = materialize(strips[0] * weights[:, None])
        return [[jnp.tensordot(left, strips[0], (0, 0), precision=lax.Precision.HIGHEST)]]
    weighted = [materialize((strip * weights[:, None]).T) for strip in strips]
    return [[matmul(left, right) for right in strips[: i + 1]] for i, left in enumerate(weighted)]


def _outer_sum(a: Array, b: Array) -> Array:
    """``a.T @ b``, in at least float32."""
    dtype = jnp.promote_types(a.dtype, jnp.float32)
    return jnp.tensordot(
        a, b, (0, 0), precision=lax.Precision.HIGHEST, preferred_element_type=dtype
    )


def _scatter_in_halves(z: Array, size: int) -> Array:
    """``z.T @ z`` on tensor cores, as ``H'H + (H'L + L'H) / 2048`` with ``z = H + L / 2048``.

    Tensor cores may truncate their running sum, so they get only ``size`` rows at a time.
    """
    unit = power_of_two(jnp.max(jnp.abs(z), axis=0))
    z = jnp.pad(z / unit * 2.0**13, ((0, -len(z) % size), (0, -z.shape[1] % 8)))
    high = lax.reduce_precision(z, exponent_bits=5, mantissa_bits=10)
    parts = (part.astype(jnp.float16) for part in (high, (z - high) * 2048))

    def add(sums: tuple[Array, Array], block: tuple[Array, ...]) -> tuple[Any, None]:
        return (sums[0] + _outer_sum(block[0], block[0]), sums[1] + _outer_sum(*block)), None

    empty = jnp.zeros((z.shape[1],) * 2, z.dtype)
    blocks = tuple(part.reshape(-1, size, z.shape[1]) for part in parts)
    square, cross = lax.scan(add, (empty, empty), blocks)[0]
    total = (square + (cross + cross.T) / 2048)[: len(unit), : len(unit)]
    return total / 2.0**26 * unit * unit[:, None]


@jax.custom_jvp
def _scatter_of_one_copy(z: Array, weights: Array) -> list[list[Array]]:
    """`scatter_blocks`, with the roots of the weights on both sides. Those have no slope at 0."""
    z, size = z * safe_sqrt(weights)[:, None], current().half_product_rows
    spans = _strips(z.shape[1])
    if size and z.dtype == jnp.float32 and len(z) >= size and z.shape[1] > _NARROW:
        whole = _scatter_in_halves(z, size)
        return [[whole[a, b] for b in spans[: i + 1]] for i, a in enumerate(spans)]
    return [[_outer_sum(z[:, a], z[:, b]) for b in spans[: i + 1]] for i, a in enumerate(spans)]


_scatter_of_one_copy.defjvp(lambda primals, tangents: jax.jvp(_weighted_blocks, primals, tangents))


def assemble(blocks: list[list[Array]]) -> Array:
    """The symmetric matrix that has these blocks on and below its diagonal."""
    return jnp.block(
        [blocks[i] + [row[i].T for row in blocks[i + 1 :]] for i in range(len(blocks))]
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
