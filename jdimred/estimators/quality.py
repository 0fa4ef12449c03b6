"""Trustworthiness and neighbour recall of any map."""

from typing import Any

import jax
import numpy as np

from jdimred._runtime import executor
from jdimred._runtime.driver import in_stages, map_opt_level
from jdimred._tables import placement
from jdimred.core import quality
from jdimred.estimators import _inputs as inputs, _messages as messages


def _as_stored(table: Any, shiftable: bool) -> Any:
    if executor.must_narrow(placement.result_dtype(table)):
        return executor.narrowed(table, executor.centre(executor.Dataset(table), shiftable))
    return (
        table
        if isinstance(table, jax.Array)
        else table.astype(placement.storage_dtype(table), copy=False)
    )


def _score(
    measure: Any, X: Any, X_embedded: Any, n_neighbors: Any, metric: str, most: Any
) -> float:
    x, z = inputs.table(X), inputs.table(X_embedded)
    settings = {"n_neighbors": inputs.count("n_neighbors", n_neighbors), "metric": metric}
    settings["max_rows"] = inputs.count("max_rows", most)
    tables = [_as_stored(x, shiftable=metric == "euclidean"), _as_stored(z, shiftable=True)]
    precision = placement.precision(*map(placement.result_dtype, tables))
    with precision, executor.on_device_of(x), in_stages(map_opt_level(len(x))):
        score = float(measure(*tables, **settings))
    if np.isnan(score):
        in_data = messages.non_finite(x, None, inputs.column_names(X))
        raise in_data or ValueError("X_embedded contains NaN or infinity.")
    return score


def trustworthiness(
    X: Any,
    X_embedded: Any,
    *,
    n_neighbors: int = 5,
    metric: str = "euclidean",
    max_rows: int | None = None,
) -> float:
    """How far the neighbours in a map are true ones: 1 at best, and about 0.5 by chance.

    Each false neighbour costs its rank in the data, less ``n_neighbors``.

    Parameters
    ----------
    X : (n, d)
        Or the (n, n) distances, if ``metric`` is "precomputed".
    X_embedded : (n, c)
    n_neighbors : int
        Below ``n / 2``.
    metric : {"euclidean", "cosine", "precomputed"}
        Of ``X``. Distances in the map are Euclidean.
    max_rows : int, optional
        Score an even sample of this many rows, each against all rows. Time grows as
        ``n * max_rows``, and so by default as the square of n; memory is linear.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> round(jdimred.trustworthiness(X, jdimred.PCA(2).fit_transform(X)), 2)
    0.98
    """
    return _score(quality.trustworthiness, X, X_embedded, n_neighbors, metric, max_rows)


def neighbor_recall(
    X: Any,
    X_embedded: Any,
    *,
    n_neighbors: int = 10,
    metric: str = "euclidean",
    max_rows: int | None = None,
) -> float:
    """The share of each point's nearest neighbours in a map that are also its nearest in ``X``.

    The parameters are those of `trustworthiness`.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> round(jdimred.neighbor_recall(X, jdimred.PCA(2).fit_transform(X)), 1)
    0.7
    """
    return _score(quality.neighbor_recall, X, X_embedded, n_neighbors, metric, max_rows)
