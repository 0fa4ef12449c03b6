"""Random forests and single decision trees, for classes or a numeric target.

Columns are cut into at most 256 bins, and trees grow level by level on Gini impurity or variance.
Reference: Breiman, *Random Forests*, Machine Learning 45 (2001).
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics.status import Status, flag, is_fatal, spoil
from jdimred._numerics.tables.rows import as_table, map_rows
from jdimred.core._model import model, static
from jdimred.core._targets import rows_with_target
from jdimred.core.forest import _bins, _out_of_bag, _stages
from jdimred.core.forest._grow import Trees
from jdimred.core.forest._lists import indices, take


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


@partial(
    jax.jit,
    static_argnames=(
        "n_classes",
        "n_estimators",
        "max_features",
        "importance",
        "bootstrap",
        "dtype",
    ),
)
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
    rows, n_classes = rows_with_target(x, y, weights, dtype, n_classes), n_classes or 0
    _bins.check_size(rows.n_rows, rows.n_features, n_classes)
    max_features = max_features or _stages.usual_features(rows.n_features, n_classes)
    if n_estimators < 1 or not 1 <= max_features <= rows.n_features:
        raise ValueError(f"n_estimators must be positive, and max_features 1 to {rows.n_features}.")
    if importance not in _stages.IMPORTANCES[not bootstrap :]:
        raise ValueError('importance must be "impurity" or, with the bootstrap, "permutation".')
    count, size = _stages.batching(n_estimators, rows.n_rows, n_classes)
    table = lax.stop_gradient(_bins.prepare(rows.whole(), rows.labels, rows.weights, n_classes))

    # Under a plain vmap every step of a loop would copy all its buffers.
    @jax.custom_batching.sequential_vmap
    def grow(table: _bins.Table, key: Array, limits: dict) -> tuple[Trees, Array, _stages.Tally]:
        one = partial(
            _stages.batch,
            size=size,
            n_classes=n_classes,
            max_features=max_features,
            importance=importance,
            bootstrap=bootstrap,
            n_estimators=n_estimators,
        )
        return lax.map(lambda number: one(table, key, number, **limits), indices(count))

    limits = {"max_depth": max_depth, "min_samples_leaf": min_samples_leaf}
    trees, by_tree, tallies = grow(table, key, limits)
    by_tree = by_tree.reshape(-1, rows.n_features)[:n_estimators]
    tally = jax.tree.map(lambda part: jnp.sum(part, 0, part.dtype), tallies)
    found: tuple[Array, Array, Array] = _stages.summary(
        table, by_tree, tally, n_classes=n_classes, importance=importance
    )
    status = table.status
    for limit in jax.tree.leaves(limits):
        status |= flag(~(jnp.asarray(limit) > 0), Status.BAD_SETTING)
    arrays = (*found, table.edges, trees, table.centre, table.scale, status)
    return spoil(ForestModel(*arrays, n_estimators, size, n_classes), status)


def _mean_value(model: ForestModel, x: ArrayLike) -> Array:
    """The mean (n, K) over the trees of the value at each row's leaf; NaN for a row with gaps."""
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

    return map_rows(of_tile, as_table(x, len(model.edges)))


@jax.jit
def predict_proba(model: ForestModel, x: ArrayLike) -> Array:
    """The class shares (n, K) at each row's leaves, averaged over the trees."""
    if not model.n_classes:
        raise ValueError("A forest of a numeric target has no probabilities.")
    return _mean_value(model, x)


@jax.jit
def predict(model: ForestModel, x: ArrayLike) -> Array:
    """Numbers (n,), or class codes with -1 for a row or a model that is not finite."""
    mean = _mean_value(model, x)
    if not model.n_classes:
        return model.centre + model.scale * mean[:, 0]
    return jnp.where(jnp.isnan(mean[:, 0]), -1, lax.argmax(mean, 1, jnp.int32))
