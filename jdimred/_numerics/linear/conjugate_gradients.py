"""Conjugate gradients on a block of independent systems. JAX's own cannot be transposed."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jdimred._numerics.scales import eps, reciprocal

_State = tuple[Array, Array, Array, Array]


def _dots(a: Array, b: Array) -> Array:
    return jnp.sum(a * b, axis=1, keepdims=True)


def _iterate(operator: Callable[[Array], Array], targets: Array) -> Array:
    size = jnp.max(jnp.abs(targets), axis=1, keepdims=True)
    targets = targets * reciprocal(size)
    limit = (16 * eps(targets.dtype)) ** 2 * _dots(targets, targets)

    def unfinished(state: _State) -> Array:
        _, residuals, _, steps = state
        return jnp.any(_dots(residuals, residuals) > limit) & (steps < 10 * targets.shape[1])

    def step(state: _State) -> _State:
        solution, residuals, directions, steps = state
        images, before = operator(directions), _dots(residuals, residuals)
        length = (before > limit) * before * reciprocal(_dots(directions, images))
        residuals = residuals - length * images
        onward = (
            residuals
            + (before > limit) * _dots(residuals, residuals) * reciprocal(before) * directions
        )
        return solution + length * directions, residuals, onward, steps + 1

    start = (jnp.zeros_like(targets), targets, targets, jnp.int32(0))
    return lax.while_loop(unfinished, step, start)[0] * size


def conjugate_gradients(operator: Callable[[Array], Array], targets: Array) -> Array:
    """Solve ``operator(x) = targets``, where each row has its own positive definite system."""
    return lax.custom_linear_solve(operator, targets, _iterate, symmetric=True)
