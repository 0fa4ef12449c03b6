"""Random forests and single decision trees, for classes or a numeric target.

Columns are cut into at most 256 bins, and trees grow level by level on Gini impurity or variance.
Reference: Breiman, *Random Forests*, Machine Learning 45 (2001).
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics.arithmetic import matmul, reciprocal, safe_sqrt
from jdimred._numerics.models import Status, flag, is_fatal, model, nan_if_fatal, static
from jdimred._numerics.stages import driver, jit
from jdimred._numerics.table import as_rows, as_supervised, map_rows
from jdimred._numerics.tuning import current
from jdimred.core.forest import _bins, _grow, _out_of_bag
from jdimred.core.forest._bins import Binned
from jdimred.core.forest._grow import Trees
from jdimred.core.forest._lists import NOWHERE, indices, mixed, take

IMPORTANCES = ("permutation", "impurity")
_LIMITS = ("n_estimators", "max_depth", "min_samples_leaf")


@model
class ForestModel:
    """The trees, and what was measured on the rows that each left out.

    Attributes
    ----------
    feature_importances : (d,)
        By permutation, how far a tree's accuracy or R² on the rows that it left out falls when
        the column is taken from other rows. By impurity, the share that the column removed.
    importance_errors : (d,)
        Standard errors over the trees. They say whether more trees would help, not more rows.
    oob_score : float
        The accuracy or R² of predicting each row by the trees that left it out.
    edges : (d, 255)
        Where each bin but the first starts.
    trees : (batches, nodes) arrays
        There is room for two nodes to each row in each tree.
    centre, scale : float
        A numeric target is ``centre + scale * value``.
    status : int
    """

    feature_importances: Array
    importance_errors: Array
    oob_score: Array
    edges: Array
    trees: Trees
    centre: Array
    scale: Array
    status: Array
    n_estimators: int = static()
    batch_size: int = static()
    n_classes: int = static()


@jit
def fit(
    x: ArrayLike,
    y: ArrayLike,
    *,
    key: Array,
    n_classes: int | None = None,
    n_estimators: int = 100,
    max_features: int | None = None,
    max_depth: ArrayLike | None = None,
    min_samples_leaf: ArrayLike | None = None,
    importance: str = "permutation",
    bootstrap: bool = True,
    weights: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> ForestModel:
    """Grow a forest.

    Parameters
    ----------
    x : (n, d)
    y : (n,) integer codes in ``0 .. n_classes - 1``, or numbers if ``n_classes`` is None
    max_features : int, optional
        The columns tried at a node: the root of d for classes, and d / 3 for numbers. If none
        of them can split the node, others are tried.
    max_depth, min_samples_leaf : optional
        The second is a weight, with a row counted as often as it was drawn.
    importance : "permutation" or "impurity"
    bootstrap : bool
        Without it no row is left out. One such tree with ``max_features=d`` is a decision tree.
    weights : (n,), optional
        A row is drawn, or left out, with all its weight.
    """
    rows, n_classes = as_supervised(x, y, weights, dtype, n_classes), n_classes or 0
    _bins.check_size(rows.n_rows, rows.n_features, n_classes)
    max_features = max_features or usual_features(rows.n_features, n_classes)
    if n_estimators < 1 or not 1 <= max_features <= rows.n_features:
        raise ValueError(f"n_estimators must be positive, and max_features 1 to {rows.n_features}.")
    if importance not in IMPORTANCES[not bootstrap :]:
        raise ValueError('importance must be "impurity" or, with the bootstrap, "permutation".')
    size = batching(n_estimators, rows.n_rows, n_classes)[1]
    table = lax.stop_gradient(_bins.prepare(rows.whole(), rows.labels, rows.weights, n_classes))
    settings: Any = {"max_features": max_features, "importance": importance, "bootstrap": bootstrap}
    grow = partial(grow_trees, n_estimators=n_estimators, keeps_trees=True, **settings)
    limits = {"max_depth": max_depth, "min_samples_leaf": min_samples_leaf}
    # Under a plain vmap every step of a loop would copy all its buffers.
    in_turn = jax.custom_batching.sequential_vmap(lambda *data: grow(*data, n_classes=n_classes))
    trees, found = in_turn(table, key, limits)
    status = table.status
    for limit in jax.tree.leaves(limits):
        status |= flag(~(jnp.asarray(limit) > 0), Status.BAD_SETTING)
    importances, errors, oob_score = found
    arrays = (importances, errors, oob_score, table.edges, trees, table.centre, table.scale, status)
    return nan_if_fatal(ForestModel(*arrays, n_estimators, size, n_classes))


def _mean_value(model: ForestModel, x: ArrayLike) -> Array:
    """The mean (n, K) over the trees of the value at each row's leaf; NaN for a row with NaN."""
    size = model.batch_size

    def of_tile(tile: Array) -> Array:
        bins, rows = _bins.binned(model.edges, tile), jnp.tile(indices(len(tile)), size)

        def add(total: Array, batch: tuple[Array, Trees]) -> tuple[Array, None]:
            first, trees = batch
            leaves = _out_of_bag.leaves(trees, bins, rows, indices(size).repeat(len(tile)))
            values = take(trees.value, leaves).reshape(size, len(tile), -1)
            grown = first + indices(size) < model.n_estimators
            return total + jnp.sum(jnp.where(grown[:, None, None], values, 0), axis=0), None

        total = jnp.zeros((len(tile), model.n_classes or 1), jnp.float32)
        total = lax.scan(add, total, (indices(len(model.trees.rule)) * size, model.trees))[0]
        usable = jnp.isfinite(tile).all(axis=1, keepdims=True) & ~is_fatal(model.status)
        return jnp.where(usable, total.astype(tile.dtype) / model.n_estimators, jnp.nan)

    return map_rows(of_tile, as_rows(x, len(model.edges)))


@jit
def predict_proba(model: ForestModel, x: ArrayLike) -> Array:
    """The class shares (n, K) at each row's leaves, averaged over the trees."""
    if not model.n_classes:
        raise ValueError("A forest of a numeric target has no probabilities.")
    return _mean_value(model, x)


@jit
def predict(model: ForestModel, x: ArrayLike) -> Array:
    """Numbers (n,), or class codes with -1 for a row or a model that is not finite."""
    mean = _mean_value(model, x)
    if not model.n_classes:
        return model.centre + model.scale * mean[:, 0]
    return jnp.where(jnp.isnan(mean[:, 0]), -1, lax.argmax(mean, 1, jnp.int32))


class Tally(NamedTuple):
    """Each row's summed predictions (n, K), and the number (n,) of trees that left it out."""

    votes: Array
    voters: Array


def usual_features(n_features: int, n_classes: int) -> int:
    """Breiman's number of columns to try at a node."""
    return max(math.isqrt(n_features) if n_classes else n_features // 3, 1)


def batching(n_estimators: int, n_rows: int, n_classes: int) -> tuple[int, int]:
    """The number of batches, even so that two cores share it, and the trees in each."""
    draws = min(current().forest_draws, (1 << 25) // (n_classes or 1))
    count = min(2 * -(-n_estimators * n_rows // (2 * draws)), n_estimators)
    size = -(-n_estimators // count)
    return -(-n_estimators // size), size


def _batch(
    number: ArrayLike,
    table: Binned,
    key: Array,
    limits: dict[str, Any],
    *,
    size: int,
    n_classes: int,
    max_features: int,
    importance: str,
    bootstrap: bool,
    keeps_trees: bool,
) -> tuple[tuple[_grow.Trees | None, Array], Tally]:
    """The batch of this ``number``: its trees, their importances (size, d), and their votes."""
    n_estimators, max_depth, min_samples_leaf = (limits[name] for name in _LIMITS)
    words = jax.random.key_data(key)
    tree = jnp.asarray(number, jnp.int32) * size + indices(size)
    seeds, wanted = mixed(mixed(words[0], words[-1]), tree), (tree < n_estimators)[:, None]
    least = 0 if min_samples_leaf is None else jnp.asarray(min_samples_leaf) / table.weight_unit
    depth = jnp.asarray(NOWHERE if max_depth is None else max_depth, jnp.int32)
    bounds = _grow.Limits(depth, jnp.clip(jnp.float32(least), 1, 2**29).astype(jnp.int32))
    times = _grow.bag(table, seeds, bootstrap) * wanted
    trees, gains = _grow.grow(table, seeds, times, bounds, n_classes, max_features)
    left_out = (times == 0) & wanted & (indices(times.shape[1]) < table.n_present)
    permute = importance == "permutation"
    votes, rises = _out_of_bag.measure(table, trees, seeds, left_out, n_classes, permute)
    shares = gains * reciprocal(jnp.sum(gains, axis=1, keepdims=True))
    tally = Tally(votes, jnp.sum(left_out, 0, jnp.int32))
    return (trees if keeps_trees else None, rises if permute else shares), tally


def _mean(values: Array, weights: Array) -> Array:
    return matmul(weights, values) / jnp.sum(weights)


def _variance(values: Array, weights: Array) -> Array:
    return _mean((values - _mean(values, weights)) ** 2, weights)


@jit
def _summary(
    table: Binned, by_batch: Array, tally: Tally, n_estimators: int, n_classes: int, importance: str
) -> tuple[Array, Array, Array]:
    """The importances, their standard errors over the trees, and the out-of-bag score."""
    weights = table.int_weights.astype(jnp.float32)
    judged = weights * (tally.voters > 0)
    if n_classes:
        score = _mean(jnp.argmax(tally.votes, axis=1) == table.target, judged)
    else:
        errors = tally.votes[:, 0] / jnp.maximum(tally.voters, 1) - table.target
        score = 1 - _mean(errors**2, judged) * reciprocal(_variance(table.target, judged))
    by_tree = by_batch.reshape(-1, by_batch.shape[-1])[:n_estimators]
    mean = jnp.mean(by_tree, axis=0)
    error = safe_sqrt(jnp.var(by_tree, axis=0) / max(len(by_tree) - 1, 1))
    if importance == "impurity":
        unit = reciprocal(jnp.sum(mean))
    else:
        unit = reciprocal(jnp.ones_like(score) if n_classes else _variance(table.target, weights))
    found = (mean * unit, error * unit, score)
    return jax.tree.map(lambda part: part.astype(table.weight_unit.dtype), found)


def grow_trees(table: Binned, key: Array, limits: Any, n_estimators: int, **settings: Any) -> Any:
    """The trees, and their `_summary`. ``limits`` holds ``max_depth`` and ``min_samples_leaf``."""
    count, size = batching(n_estimators, len(table.bins), settings["n_classes"])
    data = table, key, limits | {"n_estimators": np.int32(n_estimators)}
    run = partial(driver.get().map_and_sum, "Trees", _batch, count)
    (trees, by_batch), tally = run(*data, size=size, **settings)
    kinds = settings["n_classes"], settings["importance"]
    return trees, _summary(table, by_batch, tally, n_estimators, *kinds)
