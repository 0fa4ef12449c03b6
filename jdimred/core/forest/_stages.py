"""A forest is batches of trees, grown and measured apart, and then summed up."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jdimred._numerics import hardware
from jdimred._numerics.products import matmul
from jdimred._numerics.scales import reciprocal, root
from jdimred.core.forest import _grow, _out_of_bag
from jdimred.core.forest._bins import Table
from jdimred.core.forest._lists import NOWHERE, indices, mixed

IMPORTANCES = ("permutation", "impurity")


class Tally(NamedTuple):
    """Each row's summed predictions (n, K), and the number (n,) of trees that left it out."""

    votes: Array
    voters: Array


def usual_features(n_features: int, n_classes: int) -> int:
    """Breiman's number of columns to try at a node."""
    return max(math.isqrt(n_features) if n_classes else n_features // 3, 1)


def batching(n_estimators: int, n_rows: int, n_classes: int) -> tuple[int, int]:
    """The number of batches, even so that two cores share it, and the trees in each."""
    draws = min(1 << (18 if hardware.on_cpu() else 23), (1 << 25) // (n_classes or 1))
    count = min(2 * -(-n_estimators * n_rows // (2 * draws)), n_estimators)
    size = -(-n_estimators // count)
    return -(-n_estimators // size), size


@partial(jax.jit, static_argnames=("size", "n_classes", "max_features", "importance", "bootstrap"))
def batch(
    table: Table,
    key: Array,
    number: ArrayLike,
    *,
    size: int,
    n_classes: int,
    max_features: int,
    importance: str,
    bootstrap: bool,
    n_estimators: ArrayLike,
    max_depth: ArrayLike | None,
    min_samples_leaf: ArrayLike | None,
) -> tuple[_grow.Trees, Array, Tally]:
    """The batch of this ``number``: its trees, their importances (size, d), and their votes."""
    words = jax.random.key_data(key)
    tree = jnp.asarray(number, jnp.int32) * size + indices(size)
    seeds, wanted = mixed(mixed(words[0], words[-1]), tree), (tree < n_estimators)[:, None]
    least = 0 if min_samples_leaf is None else jnp.asarray(min_samples_leaf) / table.tick
    limits = _grow.Limits(
        max_depth=jnp.asarray(NOWHERE if max_depth is None else max_depth, jnp.int32),
        least_ticks=jnp.clip(jnp.asarray(least, jnp.float32), 1, 2**29).astype(jnp.int32),
    )
    times = _grow.bag(table, seeds, bootstrap) * wanted
    trees, gains = _grow.grow(table, seeds, times, limits, n_classes, max_features)
    left_out = (times == 0) & wanted & (indices(times.shape[1]) < table.n_present)
    permute = importance == "permutation"
    votes, rises = _out_of_bag.measure(table, trees, seeds, left_out, n_classes, permute)
    shares = gains * reciprocal(jnp.sum(gains, axis=1, keepdims=True))
    return trees, rises if permute else shares, Tally(votes, jnp.sum(left_out, 0, jnp.int32))


def _mean(values: Array, weights: Array) -> Array:
    return matmul(weights, values) / jnp.sum(weights)


def _variance(values: Array, weights: Array) -> Array:
    return _mean((values - _mean(values, weights)) ** 2, weights)


@partial(jax.jit, static_argnames=("n_classes", "importance"))
def summary(
    table: Table, by_tree: Array, tally: Tally, *, n_classes: int, importance: str
) -> tuple[Array, Array, Array]:
    """The importances, their standard errors over the trees, and the out-of-bag score."""
    ticks = table.ticks.astype(jnp.float32)
    judged = ticks * (tally.voters > 0)
    if n_classes:
        score = _mean(jnp.argmax(tally.votes, axis=1) == table.target, judged)
    else:
        errors = tally.votes[:, 0] / jnp.maximum(tally.voters, 1) - table.target
        score = 1 - _mean(errors**2, judged) * reciprocal(_variance(table.target, judged))
    mean = jnp.mean(by_tree, axis=0)
    error = root(jnp.var(by_tree, axis=0) / max(len(by_tree) - 1, 1))
    if importance == "impurity":
        unit = reciprocal(jnp.sum(mean))
    else:
        unit = jnp.ones_like(score) if n_classes else reciprocal(_variance(table.target, ticks))
    found = (mean * unit, error * unit, score)
    return jax.tree.map(lambda part: part.astype(table.tick.dtype), found)
