"""p-values of permutation tests, corrected for the number of tests.

References: Nichols and Holmes, Human Brain Mapping 15 (2002); Maris and Oostenveld, Journal of
Neuroscience Methods 164 (2007).
"""

from typing import Any

import numpy as np
from scipy import sparse

from jdimred._tables import placement
from jdimred.estimators import _inputs as inputs

_NODES_AT_ONCE = 1 << 22


def _slack(scores: Any) -> Any:
    # Equal counts of hits, summed in another order, may differ by rounding.
    rounding = 1e-12 if placement.widest_dtype().itemsize > 4 else 1e-6
    return rounding * abs(scores)


def tail(scores: Any, among: np.ndarray) -> Any:
    """The share of the scores ``among`` (P,) that are at least as high as each of these."""
    return 1 - np.searchsorted(np.sort(among), scores - _slack(scores)) / len(among)


def p_value(scores: np.ndarray) -> float:
    """Of the first of the scores under all orders."""
    return int(np.count_nonzero(scores >= scores[0] - _slack(scores[0]))) / len(scores)


def _neighbours(shape: tuple[int, ...], adjacency: Any) -> tuple[np.ndarray, np.ndarray]:
    members = np.arange(np.prod(shape)).reshape(shape)
    if adjacency is None:
        turned = (members.swapaxes(0, axis) for axis in range(len(shape)))
        pairs = [(own[:-1].ravel(), own[1:].ravel()) for own in turned]
        return tuple(np.hstack(pairs))
    if np.shape(adjacency) != (members.size,) * 2:
        wanted = f"({members.size}, {members.size})"
        raise ValueError(f"adjacency must have shape {wanted}, got {np.shape(adjacency)}.")
    return sparse.coo_array(adjacency).nonzero()


def _cluster_masses(excess: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each order and member (P, m), the sum of ``excess`` over its cluster of positive ones."""
    from scipy.sparse.csgraph import connected_components

    orders, links = np.nonzero((excess[:, first] > 0) & (excess[:, second] > 0))
    ends = tuple(orders * excess.shape[1] + own[links] for own in (first, second))
    graph = sparse.coo_array((np.ones(len(links), bool), ends), (excess.size,) * 2)
    clusters = connected_components(graph, directed=False)[1]
    return np.bincount(clusters, excess.ravel())[clusters].reshape(excess.shape)


def corrected(score: Any, null: Any, method: str, adjacency: Any, threshold: float) -> np.ndarray:
    """In the shape of ``score``, which is NaN for a member that takes no part."""
    inputs.choice("method", method, ("max", "cluster", "fdr"))
    scores = np.column_stack([score.ravel(), null.reshape(score.size, -1)]).T
    usable, found = ~np.isnan(scores[0]), np.full(score.size, np.nan)
    if method == "max":
        found[usable] = tail(scores[0, usable], np.nanmax(scores, axis=1))
    elif method == "fdr":
        from scipy.stats import false_discovery_control

        found[usable] = false_discovery_control([*map(p_value, scores.T[usable])])
    else:
        level = inputs.real("threshold", threshold, 0, 1)
        links = _neighbours(score.shape, adjacency)
        # The true order is treated as any other, which makes the test exact.
        stands_out = np.column_stack([tail(own, own) <= level + 1e-12 for own in scores.T]) & usable
        excess = np.where(stands_out, scores - scores.mean(axis=0), 0).clip(0)
        spans = placement.chunks(len(excess), _NODES_AT_ONCE // (score.size + len(links[0])))
        masses = np.vstack([_cluster_masses(excess[span], *links) for span in spans])
        found[usable] = tail(masses[0, usable], masses.max(axis=1))
    return found.reshape(score.shape)
