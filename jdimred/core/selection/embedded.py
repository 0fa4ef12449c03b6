"""Keep the columns that a random forest relies on."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jdimred._numerics.models import is_fatal, model, nan_if_fatal, static
from jdimred.core import forest
from jdimred.core.selection._support import check_count, ranks, transform as transform

AVERAGES: dict[str, Any] = {"mean": jnp.mean, "median": jnp.median}


@model
class EmbeddedModel:
    """The columns of greatest importance. The trees are not kept.

    Attributes
    ----------
    feature_importances, importance_errors, oob_score
        As in `jdimred.core.forest.ForestModel`.
    threshold : float
        The importance that a column needed.
    ranking : (d,)
        1 for the most important.
    support : (d,) bool
    status : int
    """

    feature_importances: Array
    importance_errors: Array
    oob_score: Array
    threshold: Array
    ranking: Array
    support: Array
    status: Array
    width: int = static()


def choose(
    importances: Array,
    errors: Array,
    oob_score: Array,
    status: Array,
    *,
    n_features_to_select: int | None = None,
    threshold: ArrayLike | str | None = None,
) -> EmbeddedModel:
    """`fit`, from what a forest measured."""
    size, ranking = len(importances), ranks(importances)
    count = size if n_features_to_select is None else n_features_to_select
    check_count("n_features_to_select", count, size)
    if threshold is None:
        threshold = "mean" if n_features_to_select is None else -jnp.inf
    if isinstance(threshold, str):
        if threshold not in AVERAGES:
            raise ValueError(f"threshold must be a number or in {[*AVERAGES]}, got {threshold!r}.")
        # Rounding can put the mean of equal values above them all.
        threshold = jnp.minimum(AVERAGES[threshold](importances), jnp.max(importances))
    threshold = jnp.asarray(threshold, importances.dtype)
    support = (ranking <= count) & (importances >= threshold) & ~is_fatal(status)
    measured = (importances, errors, oob_score)
    found = EmbeddedModel(*measured, threshold, ranking, support, status, count)
    return nan_if_fatal(found)


def fit(
    x: ArrayLike,
    y: ArrayLike,
    *,
    n_features_to_select: int | None = None,
    threshold: ArrayLike | str | None = None,
    **settings: Any,
) -> EmbeddedModel:
    """Keep at most ``n_features_to_select`` columns, whose importance is ``threshold`` or more.

    That may be "median" or "mean", as it is if neither is given. ``settings`` go to
    `jdimred.core.forest.fit`, which needs a ``key``.
    """
    grown = forest.fit(x, y, **settings)
    measured = grown.feature_importances, grown.importance_errors, grown.oob_score, grown.status
    return choose(*measured, n_features_to_select=n_features_to_select, threshold=threshold)
