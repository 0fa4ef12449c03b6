"""`TSNE` and `UMAP`, of rows, of all distances, or of a sparse matrix of the nearest."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, replace
from functools import partial
from typing import Any, Self

import jax
import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_is_fitted

from jdimred._numerics.models import Status, flag
from jdimred._numerics.table import require_square
from jdimred._numerics.tuning import current
from jdimred._runtime import executor, programs
from jdimred._runtime.driver import each, in_stages, map_opt_level
from jdimred._runtime.executor import Dataset
from jdimred._runtime.method import Job, Method, Need, Settings
from jdimred._tables import placement
from jdimred._tables.placement import AnyArray
from jdimred.core import neighbours, tsne, umap
from jdimred.core._embedding.space import METRICS, without_rounding
from jdimred.core._embedding.start import STARTS
from jdimred.estimators import _inputs as inputs, _messages as messages
from jdimred.estimators._base import Fitted, Projection, Schema, estimator

# Compiling costs far more than the fit of a table this small, so they share a few shapes.
_SMALL_ROWS, _SMALL_COLUMNS = 256, 16


def _placed_at_once() -> int:
    """New rows go in blocks of one size, so a row's place is the same whatever it is sent with."""
    return max(current().neighbour_queries, 256)


def _without_rounding(distances: np.ndarray) -> np.ndarray:
    """`without_rounding`, on the host."""
    if not (distances < 0).any():
        return distances
    with placement.precision(min(placement.result_dtype(distances), placement.widest_dtype())):
        return np.asarray(programs.call(without_rounding, distances))


def _read_graph(X: Any) -> sparse.csr_array:
    """Checked distances. A stored 0 is a distance, and so is kept."""
    graph = sparse.csr_array(X, copy=True)
    graph.sum_duplicates()
    graph.data = graph.data.astype(min(placement.result_dtype(X), placement.widest_dtype()))
    graph.data = _without_rounding(graph.data)
    bad = ~(np.isfinite(graph.data) & (graph.data >= 0))
    if bad.any():
        row = np.searchsorted(graph.indptr, bad.argmax(), side="right") - 1
        found = f"row {row} has {graph.data[bad][0]}"
        raise ValueError(f"Distances must be finite and not negative; {found}.")
    return graph


def _links(graph: sparse.csr_array, count: int, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices and distances (n_rows, k) of up to ``count`` nearest other rows of each."""
    entries = graph.tocoo()
    kept = np.flatnonzero(entries.row != entries.col)
    kept = kept[np.lexsort((entries.data[kept], entries.row[kept]))]
    rows = entries.row[kept]
    ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
    kept, rows, ranks = (part[ranks < count] for part in (kept, rows, ranks))
    shape = (n_rows, ranks.max(initial=0) + 1)
    indices, distances = np.full(shape, -1, np.int32), np.full(shape, np.inf, graph.dtype)
    indices[rows, ranks], distances[rows, ranks] = entries.col[kept], entries.data[kept]
    return indices, distances


def _dense(graph: sparse.csr_array, shape: tuple[int, int]) -> np.ndarray:
    """The distances in the corner of a table, which is infinite where none is stored."""
    table, entries = np.full(shape, np.inf, graph.dtype), graph.tocoo()
    table[entries.row, entries.col] = entries.data
    return table


def _require_neighbours(counts: np.ndarray, least: int, reason: str) -> None:
    if counts.min() < least:
        raise ValueError(
            f"Row {counts.argmin()} of the graph has {counts.min()} neighbours, "
            f"but {reason} takes at least {least}."
        )


def _memory_needed(job: Job) -> Need:
    count = min(job.settings["n_neighbors"], job.shape[0])
    what = f"the links to {count} neighbours of each row"
    return Need(10 * job.shape[0] * count, what, "Ask for smaller neighbourhoods.")


def _map_method(name: str, core: Any, prefix: str, target: str = "none") -> Method:
    def fit(*data: Any, weights: Any, **settings: Any) -> Any:
        # Repeated rows count once, so weights only say which rows are present.
        model = core.fit(*data, mask=None if weights is None else weights != 0, **settings)
        if not isinstance(weights, jax.Array):
            return model
        bad = flag(~((weights >= 0) & (weights < np.inf)), Status.BAD_WEIGHTS)
        return replace(model, status=model.status | bad)

    record = Method(
        name, core, target, densifies=True, memory_needed=_memory_needed, axis_prefix=prefix
    )
    return record.with_fit(fit)


def _negative(distances: AnyArray) -> str | None:
    cells = np.argwhere(_without_rounding(np.asarray(distances)) < 0)
    if not len(cells):
        return None
    row, column = cells[0]
    return f"Negative values in data cannot be distances; see row {row}, column {column}."


def _n_fitted_rows(model: Any) -> int:
    """The rows of a model, or of the longest in a stack, without the padding."""
    present = model.duplicate_of >= 0
    return int((present * present.__array_namespace__().arange(1, present.shape[-1] + 1)).max())


class _PerRow(Fitted):
    def read(self, model: Any, dtype: np.dtype, width: int, stacked: bool = False) -> AnyArray:
        return super().read(model, dtype, _n_fitted_rows(model), stacked)


class Embedding(Projection):
    """A map of the training rows, in which new rows can be placed."""

    metric: str
    init: Any
    n_components: int
    random_state: Any

    embedding_ = _PerRow(axis=-2)

    def _neighbours_needed(self) -> tuple[int, int, str]:
        """How many other rows each is joined to, how few will do, and the setting that says so."""
        raise NotImplementedError

    def _check_size(self, n_rows: int, n_features: int) -> None:
        if self.metric == "precomputed":
            require_square("Precomputed distances", n_rows, n_features)
        if n_rows < 2:
            raise ValueError(f"X has {n_rows} sample(s), but a map takes at least 2.")
        if not isinstance(self.init, str):
            start, shape = inputs.table(self.init), (n_rows, self.n_components)
            if start.shape != shape or not np.isfinite(start).all():
                raise ValueError(f"init must be finite and of shape {shape}, got {start.shape}.")
            if not np.ptp(np.asarray(start), axis=0).any():
                raise ValueError("init puts all rows at one point, where no force can part them.")

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        settings = {
            "n_components": inputs.count("n_components", self.n_components or 0),
            "metric": inputs.choice("metric", self.metric, METRICS),
            "key": inputs.key(self.random_state),
        }
        if isinstance(self.init, str):
            return settings | {"init": inputs.choice("init, if not an array,", self.init, STARTS)}
        start = np.asarray(inputs.table(self.init), float)
        return settings | {"start": placement.resized(start, 0, shape[0])}

    def _job(self, n_rows: int, schema: Schema, steps: int | None, pairwise: bool = False) -> Job:
        n_features = schema.n_features
        self._check_size(n_rows, n_features)
        if steps == 1 and n_rows <= _SMALL_ROWS:
            n_rows = placement.power_of_four(max(n_rows, 64))
            # Where float64 is narrowed, the model has to have the table's own columns.
            n_features = max(n_features, _SMALL_COLUMNS * current().has_float64)
        elif steps is not None:
            n_rows = placement.round_up(n_rows, max(steps, 8 if n_rows > 2048 else 2))
        shape = (n_rows, n_rows if self.metric == "precomputed" else n_features)
        job = Job(self._method, self._settings(shape, 0), shape, schema.dtype, width=n_rows)
        job = replace(job, takes_y=schema.n_classes > 0, shiftable=self.metric == "euclidean")
        return replace(job, largest_factorisation=_SMALL_ROWS, reads_table=False, in_stages=True)

    def _failure(self, status: int, data: Dataset, names: Any) -> str | ValueError:
        if status & Status.BAD_SETTING:
            return "The map did not stay finite. Lower the learning rate or rescale init."
        if not status & Status.OUT_OF_RANGE:
            return super()._failure(status, data, names)
        if self.metric == "precomputed":
            return _negative(data.x) or (
                "Most rows are far from themselves, so these are not distances. "
                "For similarities s of at most 1, pass 1 - s."
            )
        x = np.abs(np.asarray(data.x))
        row, column = np.unravel_index(np.nanargmax(x), x.shape)
        return (
            "The distances between rows are lost beside the largest cell, "
            f"{x[row, column]:g} in row {row} of "
            f"{messages.columns([int(column)], names)}. Remove that row, or rescale the column."
        )

    def _is_graph(self, X: Any) -> bool:
        return self.metric == "precomputed" and sparse.issparse(X)

    def _fit_graph(self, X: Any, y: Any) -> Self:
        graph = _read_graph(X)
        n_rows, (count, least, reason) = graph.shape[0], self._neighbours_needed()
        data, schema = self._dataset(np.zeros((n_rows, 1), placement.result_dtype(X)), y, None)
        schema = replace(schema, n_features=graph.shape[1])
        job = self._job(n_rows, schema, 1)
        indices, distances = _links(graph, count, job.shape[0])
        _require_neighbours(np.sum(indices[:n_rows] >= 0, 1), min(least, n_rows - 1), reason)
        settings = {k: v for k, v in job.settings.items() if k not in ("metric", "n_neighbors")}
        codes, weights = executor.padded_vectors(data, len(indices), graph.dtype)
        stages = in_stages(map_opt_level(len(indices)))
        with placement.precision(graph.dtype), executor.sharing_cores(_SMALL_ROWS), stages:
            found = neighbours.from_graph(indices, distances, mask=weights != 0)
            model = self._method.core.fit_neighbours(*job.arguments(found, codes), **settings)
        return self._accept(placement.to_host(model), Dataset(distances), schema, n_rows)

    def fit(self, X: Any, y: Any = None) -> Self:  # type: ignore[override]
        """Map the rows of ``X`` (n, d). A fit that fails leaves the estimator as it was."""
        return self._fit_graph(X, y) if self._is_graph(X) else super().fit(X, y)

    def fit_transform(self, X: Any, y: Any = None) -> AnyArray:
        """Map the rows of ``X``, and return `embedding_`."""
        return self.fit(X, y).embedding_.copy()

    def _in_blocks(self, n_rows: int, block: Callable[[slice], np.ndarray]) -> np.ndarray:
        with placement.precision(executor.model_dtype(self.model_)):
            model = jax.device_put(self.model_) if current().has_float64 else self.model_
        spans = placement.chunks(n_rows, _placed_at_once())
        place = partial(executor.apply, self._method.core.transform, model)
        parts = each("Placing", lambda at: place(block(spans[at])), len(spans))
        return np.concatenate(parts)[:n_rows]

    def _evaluate(self, verb: str, table: AnyArray) -> AnyArray:
        if isinstance(table, jax.Array):
            return super()._evaluate(verb, table)
        if self.metric == "precomputed" and (text := _negative(table)):
            raise ValueError(text)
        shape = (_placed_at_once(), table.shape[1])
        return self._in_blocks(len(table), lambda rows: placement.padded(table[rows], shape))

    def transform(self, X: Any) -> AnyArray:
        """Place the rows of ``X`` (m, d) in the frozen map, each independently of the others.

        A row that the map was fitted to gets its place in `embedding_`. With precomputed
        distances, ``X`` (m, n) holds those from the new rows to the training rows.
        """
        if not self._is_graph(X):
            return super().transform(X)
        check_is_fitted(self)
        graph = _read_graph(X)
        if graph.shape[1] != self.n_features_in_:
            raise self._wrong_width(graph.shape[1], self.n_features_in_)
        _require_neighbours(np.diff(graph.indptr), 1, "placing it")
        shape = (_placed_at_once(), len(self.model_.duplicate_of))
        points = self._in_blocks(graph.shape[0], lambda rows: _dense(graph[rows], shape))
        return placement.cast(points, placement.result_dtype(X))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        given = self.metric == "precomputed"
        tags.input_tags.pairwise = tags.input_tags.positive_only = given
        return tags


_TSNE_UNUSED: Settings = {"n_iter_without_progress": 300, "min_grad_norm": 1e-7, "angle": 0.5}
_TSNE_UNUSED |= {"verbose": 0, "n_jobs": None}


@estimator(_map_method("TSNE", tsne, "tSNE"), _TSNE_UNUSED, {"metric_params": None})
class TSNE(Embedding):
    """t-distributed stochastic neighbour embedding: a picture of which rows are near which.

    The sizes of clusters, the gaps between them and the axes mean nothing. Identical rows count
    once and share a place.

    Parameters
    ----------
    n_components : {1, 2, 3}
    perplexity : float
        The effective number of neighbours of each row. If there are not that many other
        distinct rows it is lowered to a third of them, with a warning.
    early_exaggeration : float
        The factor on the attraction during the first quarter of the steps.
    learning_rate : float or "auto"
        "auto" is ``n / (4 early_exaggeration)`` at first, and then ``n / 2``.
    max_iter : int
        The number of steps. All are taken.
    metric : {"euclidean", "cosine", "precomputed"}
        With "precomputed", ``X`` holds the distances between rows: all of them, or those to each
        row's neighbours in a SciPy sparse matrix.
    init : {"pca", "spectral", "random"} or (n, n_components)
        With precomputed distances "pca" stands for "spectral".
    method : {"auto", "exact", "fft"}
        Whether the repulsion is summed over all pairs or interpolated from a grid. "auto" takes
        the quicker, and so does scikit-learn's "barnes_hut".
    random_state : int or RandomState, optional
        Draws a random start, or the slight jitter of another. None is a fixed draw.

    Attributes
    ----------
    embedding_ : (n, n_components)
    kl_divergence_ : float
    perplexity_ : float
    learning_rate_ : float
        After the early exaggeration.
    n_iter_ : int
    model_ : `jdimred.core.tsne.TSNEModel`

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> jdimred.TSNE().fit_transform(X).shape
    (150, 2)
    """

    n_components: int = 2
    _: KW_ONLY
    perplexity: float = 30.0
    early_exaggeration: float = 12.0
    learning_rate: float | str = "auto"
    max_iter: int = tsne.N_STEPS
    metric: str = "euclidean"
    init: Any = "pca"
    method: str = "auto"
    random_state: Any = None

    kl_divergence_ = Fitted()
    perplexity_ = Fitted()
    learning_rate_ = Fitted()
    n_iter_ = Fitted()

    def _neighbours_needed(self) -> tuple[int, int, str]:
        perplexity = inputs.real("perplexity", self.perplexity, 1)
        return math.ceil(3 * perplexity), int(perplexity) + 1, f"a perplexity of {perplexity:g}"

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        method = inputs.choice("method", self.method, (*tsne.METHODS, "barnes_hut"))
        automatic = isinstance(self.learning_rate, str) and self.learning_rate == "auto"
        settings = super()._settings(shape, n_classes)
        if settings["n_components"] > 3:
            count = self.n_components
            raise ValueError(f"n_components must be 1, 2 or 3, got {count}. UMAP takes any number.")
        rate = None if automatic else inputs.real("learning_rate", self.learning_rate, 0)
        return settings | {
            "n_neighbors": self._neighbours_needed()[0],
            "perplexity": float(self.perplexity),
            "early_exaggeration": inputs.real("early_exaggeration", self.early_exaggeration, 1),
            "learning_rate": rate,
            "max_iter": inputs.count("max_iter", self.max_iter) or tsne.N_STEPS,
            "method": "auto" if method == "barnes_hut" else method,
        }

    def _cautions(self, model: Any, data: Dataset, names: Any) -> list[messages.Caution]:
        reached, n_distinct = float(model.perplexity), int(model.space.present.sum())
        if math.isclose(reached, self.perplexity, rel_tol=1e-6):
            return []
        text = (
            f"A perplexity of {self.perplexity:g} is too high for {n_distinct} distinct row(s), "
            f"so {reached:.3g} was used."
        )
        return [(UserWarning, text)]


# Of umap-learn's search and descent, and of options that are refused in any case.
_UMAP_UNUSED: Settings = {"low_memory": True, "n_jobs": -1, "verbose": False, "tqdm_kwds": None}
_UMAP_UNUSED |= {"angular_rp_forest": False, "force_approximation_algorithm": False}
_UMAP_UNUSED |= {"transform_queue_size": 4.0, "transform_seed": 42, "unique": False}
_UMAP_UNUSED |= {
    "nearest_neighbor_backend": "auto",
    "compatibility_layout": None,
    "optimizer": None,
}
_UMAP_UNUSED |= {"recursive_coarsening_ratio": 4, "recursive_init_kwds": None}
_UMAP_UNUSED |= {"coarse_layout_weights": "transition", "coarsen_on_layout_weights": True}
_UMAP_UNUSED |= {"init_rescale": "balance", "init_scale_factor": 1.0}
_UMAP_UNUSED |= {"negative_sample_scale_adaptation_samples": 128}
_UMAP_UNUSED |= {"dens_lambda": 2.0, "dens_frac": 0.3, "dens_var_shift": 0.1}
_UMAP_UNUSED |= {"umato_n_hubs": None, "umato_global_epochs": None}
_UMAP_REFUSED: Settings = {"metric_kwds": None, "a": None, "b": None}
_UMAP_REFUSED |= {"output_metric": "euclidean", "output_metric_kwds": None}
_UMAP_REFUSED |= {"set_op_mix_ratio": 1.0, "local_connectivity": 1.0, "target_n_neighbors": -1}
_UMAP_REFUSED |= {"target_metric": "categorical", "target_metric_kwds": None}
_UMAP_REFUSED |= {"transform_mode": "embedding", "densmap": False, "output_dens": False}
_UMAP_REFUSED |= {"disconnection_distance": None, "precomputed_knn": (None, None, None)}
_UMAP_REFUSED |= {"negative_selection_range": "auto", "negative_sample_scale": None}
_UMAP_REFUSED |= {"exclude_graph_neighbors": False, "umato": False}


@estimator(_map_method("UMAP", umap, "UMAP", "either"), _UMAP_UNUSED, _UMAP_REFUSED)
class UMAP(Embedding):
    """Uniform manifold approximation and projection: a picture of which rows are near which.

    The sizes of clusters, the gaps between them and the axes mean nothing. Identical rows count
    once and share a place. Given classes as ``y``, `fit` draws them apart; -1 is an unknown class.
    A numeric ``y`` is ignored.

    Parameters
    ----------
    n_neighbors : int
        The size of each row's neighbourhood, itself included.
    n_components : int
    metric : {"euclidean", "cosine", "precomputed"}
        With "precomputed", ``X`` holds the distances between rows: all of them, or those to each
        row's neighbours in a SciPy sparse matrix.
    n_epochs : int, optional
        By default 500 for up to about 10,000 rows, and 100 for more.
    learning_rate : float
        A factor on the length of the steps.
    init : {"spectral", "pca", "random"} or (n, n_components)
    min_dist, spread : float
        Points nearer than ``min_dist`` are fully joined, and ``spread`` is the scale beyond it.
    repulsion_strength, negative_sample_rate : float
        The repulsion is proportional to both. Neither changes the time that a fit takes.
    target_weight : float in [0, 1]
        How much the classes count. At 0, ``y`` is ignored.
    random_state : int or RandomState, optional
        None is a fixed draw.

    Attributes
    ----------
    embedding_ : (n, n_components)
    graph_ : SciPy CSR array (n, n)
        The fuzzy graph. Only the first of identical rows has edges.
    a_, b_ : float
        Points at a distance d are joined with the strength ``1 / (1 + a d^(2b))``.
    model_ : `jdimred.core.umap.UMAPModel`

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> jdimred.UMAP().fit_transform(X).shape
    (150, 2)
    """

    n_neighbors: int = 15
    n_components: int = 2
    metric: str = "euclidean"
    _: KW_ONLY
    n_epochs: int | None = None
    learning_rate: float = 1.0
    init: Any = "spectral"
    min_dist: float = 0.1
    spread: float = 1.0
    repulsion_strength: float = 1.0
    negative_sample_rate: float = 5
    target_weight: float = 0.5
    random_state: Any = None

    a_ = Fitted()
    b_ = Fitted()

    def _neighbours_needed(self) -> tuple[int, int, str]:
        count = inputs.count("n_neighbors", self.n_neighbors) or 0
        if count < 2:
            raise ValueError(f"n_neighbors counts the row itself, so must be 2 or more: {count}.")
        return count - 1, 1, "a map"

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        spread = inputs.real("spread", self.spread, 1e-6, 1e6)
        rates = ("learning_rate", "repulsion_strength", "negative_sample_rate")
        return super()._settings(shape, n_classes) | {
            "n_neighbors": self._neighbours_needed()[0] + 1,
            "n_epochs": inputs.count("n_epochs", self.n_epochs),
            "spread": spread,
            "min_dist": inputs.real("min_dist, at most the spread,", self.min_dist, 0, spread),
            "target_weight": inputs.real("target_weight", self.target_weight, 0, 1),
            **{name: inputs.real(name, getattr(self, name), 0) for name in rates},
        }

    def _target_kind(self, y: Any) -> str:
        return "none" if y is None or self.target_weight == 0 else "either"

    def _dataset(self, X: Any, y: Any, sample_weight: Any) -> tuple[Dataset, Schema]:
        is_vector = y is not None and placement.to_numpy(inputs.as_array(y)).shape[1:] in ((), (1,))
        return super()._dataset(X, y if is_vector else None, sample_weight)

    def _encode(self, y: np.ndarray, weights: Any, categorical: bool) -> tuple[Any, Any]:
        if not (categorical or inputs.are_classes(y if weights is None else y[weights != 0])):
            return None, np.zeros(y.shape, np.int32)
        classes, codes = inputs.encode(y, weights)
        return classes, np.where((classes == -1)[codes], np.int32(-1), codes)

    @property
    def graph_(self) -> sparse.csr_array:
        check_is_fitted(self)
        indices, weights = np.asarray(self.model_.indices), np.asarray(self.model_.memberships)
        rows, columns = np.nonzero(indices >= 0)
        entries = weights[rows, columns], (rows, indices[rows, columns])
        listed = sparse.csr_array(entries, shape=(_n_fitted_rows(self.model_),) * 2)
        return listed.maximum(listed.T)
