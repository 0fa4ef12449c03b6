"""Arithmetic that stays finite, in value and derivative, at zero and at extreme scales."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jdimred._numerics.products import namespace


def eps(dtype: DTypeLike) -> float:
    return float(jnp.finfo(dtype).eps)


def resolution(dtype: DTypeLike, data_eps: float = 0.0) -> float:
    """The smallest share of a matrix's norm that is still known to 40% of the data's digits."""
    return eps(dtype) / max(data_eps, eps(dtype)) ** 0.4


def reciprocal(x: Array) -> Array:
    """``1 / x``, and 0 at 0."""
    zero = x == 0
    return jnp.where(zero, 0, 1 / jnp.where(zero, 1, x))


def root(x: Array) -> Array:
    """The square root, and 0 at or below 0. NaN stays NaN."""
    empty, xp = x <= 0, namespace(x)
    return xp.where(empty, 0, xp.sqrt(xp.where(empty, 1, x)))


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
