"""Sums over pairs of points of a map."""

from functools import reduce

import jax.numpy as jnp
from jax import Array, lax

_MOST_UNROLLED_AXES = 4


def squares(here: Array, there: Array) -> Array:
    """The squared distances (m, w) from points (m, c) to others, (m, w, c) or (1, w, c)."""
    if here.shape[1] > _MOST_UNROLLED_AXES:
        return jnp.sum((there - here[:, None]) ** 2, axis=2)
    return reduce(jnp.add, (gap * gap for gap in _gaps(here, there)))


def squared_lengths(vectors: Array) -> Array:
    """(n, 1). A reduction over so short an axis would not be vectorised."""
    return squares(vectors, jnp.zeros_like(vectors[None, :1]))


def _gaps(here: Array, there: Array) -> list[Array]:
    return [there[..., axis] - here[:, axis, None] for axis in range(here.shape[1])]


def pull(here: Array, there: Array, strengths: Array, *others: Array) -> list[Array]:
    """``sum_j strengths_j (there_j - here)``, (m, c), then the row sums of any ``others``."""
    if here.shape[1] > _MOST_UNROLLED_AXES:
        terms = [strengths[..., None] * (there - here[:, None]), *others]
        return [jnp.sum(term, axis=1) for term in terms]
    # One reduction for all, so that what the terms share is computed once and never stored.
    terms = [*others, *(strengths * gap for gap in _gaps(here, there))]
    zeros = [jnp.zeros((), here.dtype)] * len(terms)
    sums = lax.reduce(terms, zeros, lambda a, b: [*map(jnp.add, a, b)], (1,))
    return [jnp.stack(sums[len(others) :], axis=1), *sums[: len(others)]]
