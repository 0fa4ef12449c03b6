"""What the t-SNE and UMAP estimators share."""

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any, Self

import jax
import numpy as np
from scipy import sparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin
from sklearn.utils.validation import check_is_fitted

from jdimred._numerics import hardware
from jdimred._numerics.stages import TRACED
from jdimred._runtime import buckets, calls, memory, placement, single, stages
from jdimred._runtime.placement import AnyArray
from jdimred._runtime.single import Dataset, Job
from jdimred._runtime.stages import HostStages
from jdimred.core import FATAL, Status, neighbours
from jdimred.core._embedding.space import METRICS, without_rounding
from jdimred.core._embedding.start import STARTS
from jdimred.estimators._support import inputs, messages
from jdimred.estimators._support.attributes import Fitted
from jdimred.estimators._support.base import Estimator, Schema
from jdimred.estimators.embedding import _sparse

# New rows go through one program in blocks of one size, so a row's place has the same bits
# whatever it is sent with.
_PLACED_AT_ONCE = 256
# Compiling costs far more than the fit of a table this small, so they share a few shapes.
_SMALL_ROWS, _SMALL_COLUMNS = 256, 16


def _of_present_rows(
    *data: Any, weights: Any, core: ModuleType, n_classes: int = 0, **settings: Any
) -> Any:
    """A core fit with weights for a mask. Repeated rows count once, so only 0 matters."""
    driver = settings.pop("stages", TRACED)
    return driver.fit(core.fit, *data, mask=None if weights is None else weights != 0, **settings)


class _MapJob(Job):
    """One table is fitted stage by stage, and a stack in one program."""

    def run(self, arguments: tuple[Any, ...], weights: Any, stacked: bool = False) -> Any:
        if not stacked:
            driver = HostStages(self.shape[0])
            return self.fit(*arguments, weights=weights, stages=driver, **self.settings)
        options: dict[str, Any] = {"settings": self.settings, "effort": stages.FULL_EFFORT}
        models = calls.call(self.fit, *arguments, weights=weights, stacked=True, **options)
        if weights is None:
            return models
        bad = ~np.all(np.isfinite(weights) & (weights >= 0), axis=1)
        flags = bad * np.int32(Status.BAD_WEIGHTS)
        return dataclasses.replace(models, status=models.status | flags)


def _negative(distances: AnyArray) -> str | None:
    cells = np.argwhere(without_rounding(np.asarray(distances, float)) < 0)  # type: ignore[arg-type]
    if not len(cells):
        return None
    row, column = cells[0]
    return f"Negative values in data cannot be distances; see row {row}, column {column}."


def n_fitted_rows(model: Any) -> int:
    """The rows of a model, or of the longest in a stack, without the padding."""
    return int(np.nonzero(np.asarray(model.twins) >= 0)[-1].max()) + 1


class _PerRow(Fitted):
    def read(self, model: Any, dtype: np.dtype, width: int, stacked: bool = False) -> AnyArray:
        return super().read(model, dtype, n_fitted_rows(model), stacked)


class Embedding(ClassNamePrefixFeaturesOutMixin, Estimator):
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
        if self.metric == "precomputed" and n_rows != n_features:
            shape = (n_rows, n_features)
            raise ValueError(f"Precomputed distances must be square, got shape {shape}.")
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

    def _job(self, n_rows: int, n_features: int, n_classes: int, steps: int | None = 1) -> Job:
        self._check_size(n_rows, n_features)
        if steps == 1 and n_rows <= _SMALL_ROWS:
            n_rows = buckets.power_of_four(max(n_rows, 64))
            # Where float64 is narrowed, the model has to have the table's own columns.
            n_features = max(n_features, _SMALL_COLUMNS * hardware.has_float64())
        elif steps is not None:
            n_rows = buckets.round_up(n_rows, max(steps, 8 if n_rows > 2048 else 2))
        shape = (n_rows, n_rows if self.metric == "precomputed" else n_features)
        settings = self._settings(shape, n_classes) | {"core": self._core}
        if n_classes:
            settings["n_classes"] = n_classes
        return _MapJob(
            _of_present_rows,
            settings,
            shape,
            shiftable=self.metric == "euclidean",
            largest_factorisation=_SMALL_ROWS,
            width=n_rows,
            windowed=False,
        )

    def _need(self, job: Job) -> memory.Need:
        n_rows = job.shape[0]
        count = min(self._neighbours_needed()[0], n_rows)
        what = f"the links to {count} neighbours of each row"
        return memory.Need(10 * n_rows * count, what, "Ask for smaller neighbourhoods.")

    def _failure(self, status: int, data: Dataset, names: Any) -> str:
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

    def _labels(self, y: Any, n_rows: int) -> tuple[Any, np.ndarray | None]:
        """The classes and codes by which the fit is supervised, if it is."""
        return None, None

    def _fit_graph(self, X: Any, y: Any) -> Self:
        graph = _sparse.read(X)
        n_rows, (classes, codes) = graph.shape[0], self._labels(y, graph.shape[0])
        job = self._job(n_rows, graph.shape[1], 0)
        count, least, reason = self._neighbours_needed()
        indices, distances = _sparse.links(graph, count, job.shape[0])
        counts = np.sum(indices[:n_rows] >= 0, axis=1)
        _sparse.require_neighbours(counts, min(least, n_rows - 1), reason)
        own = ("core", "metric", "n_neighbors")
        settings = {name: value for name, value in job.settings.items() if name not in own}
        labels = () if codes is None else (placement.resized(codes, 0, len(indices)),)
        driver, mask = HostStages(len(indices)), np.arange(len(indices)) < n_rows
        with placement.precision(graph.dtype), job.sharing_cores():
            found = driver.call(neighbours.from_graph, indices, distances, mask=mask)
            model = placement.to_host(
                driver.fit(self._core.fit_neighbours, found, *labels, **settings)
            )
        data = Dataset(distances)
        if model.status & FATAL:
            raise ValueError(self._failure(int(model.status), data, None))
        self._warn(model, data, None)
        return self._adopt(model, Schema(n_rows, None, classes, graph.dtype), self.n_components)

    def _dataset(self, X: Any, y: Any, sample_weight: Any) -> tuple[Dataset, Schema]:
        data, schema = super()._dataset(X, None, sample_weight)
        classes, codes = self._labels(y, len(data.x))
        return dataclasses.replace(data, labels=codes), dataclasses.replace(schema, classes=classes)

    def fit(self, X: Any, y: Any = None) -> Self:  # type: ignore[override]
        """Map the rows of ``X`` (n, d). A fit that fails leaves the estimator as it was."""
        return self._fit_graph(X, y) if self._is_graph(X) else super().fit(X, y)

    def fit_transform(self, X: Any, y: Any = None) -> AnyArray:
        """Map the rows of ``X``, and return `embedding_`."""
        return self.fit(X, y).embedding_.copy()

    def _in_blocks(self, n_rows: int, block: Callable[[slice], np.ndarray]) -> np.ndarray:
        with placement.precision(single.model_dtype(self.model_)):
            model = jax.device_put(self.model_) if hardware.has_float64() else self.model_

        def placed(index: int) -> AnyArray:
            rows = slice(index * _PLACED_AT_ONCE, (index + 1) * _PLACED_AT_ONCE)
            return single.apply(self._core.transform, model, block(rows))

        return np.concatenate(stages.each("Placing", placed, -(-n_rows // _PLACED_AT_ONCE)))[
            :n_rows
        ]

    def _evaluate(self, function: Callable[..., Any], table: AnyArray, inverse: bool) -> AnyArray:
        if isinstance(table, jax.Array):
            return super()._evaluate(function, table, inverse)
        if self.metric == "precomputed" and (table < 0).any() and (text := _negative(table)):
            raise ValueError(text)
        shape = (_PLACED_AT_ONCE, table.shape[1])
        return self._in_blocks(len(table), lambda rows: buckets.padded(table[rows], shape))

    def transform(self, X: Any) -> AnyArray:
        """Place the rows of ``X`` (m, d) in the frozen map, each independently of the others.

        A row that the map was fitted to gets its place in `embedding_`. With precomputed
        distances, ``X`` (m, n) holds those from the new rows to the training rows.
        """
        if not self._is_graph(X):
            return super().transform(X)
        check_is_fitted(self)
        graph = _sparse.read(X)
        if graph.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {graph.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        _sparse.require_neighbours(np.diff(graph.indptr), 1, "placing it")
        shape = (_PLACED_AT_ONCE, len(self.model_.twins))
        return self._in_blocks(graph.shape[0], lambda rows: _sparse.dense(graph[rows], shape))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        given = self.metric == "precomputed"
        tags.input_tags.pairwise = tags.input_tags.sparse = tags.input_tags.positive_only = given
        return tags
