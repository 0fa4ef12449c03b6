"""The estimators that can be fitted chunk by chunk."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils.metaestimators import available_if

from jdimred._runtime import calls, placement, single
from jdimred._runtime.placement import FLOAT64
from jdimred.core import FATAL, pca
from jdimred.estimators._support import inputs
from jdimred.estimators._support.base import Estimator, Schema, column_names
from jdimred.estimators._support.streams import state
from jdimred.estimators._support.streams.state import Stream, Summariser

# A fit holds a weight and a label for every row. Beyond this many, it streams instead.
_MOST_ROWS_AT_ONCE = 1 << 23
_CHUNK_ROWS = 1 << 20


def _solved(summary: Any, n_rows: Any, *, module: Any, **settings: Any) -> Any:
    rank = {"n_rows": n_rows} if module is pca else {}
    return state.from_moments(module, summary, settings | rank)


class _OnFirstUse:
    """An attribute that a stream lacks until it is solved. ``cached_property`` would race."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, estimator: Any, owner: type | None = None) -> Any:
        if estimator is None:
            return self
        with state.lock_of(estimator):
            if self.name not in vars(estimator):
                if "_stream" not in vars(estimator):
                    kind = type(estimator).__name__
                    raise NotFittedError(f"This {kind} is not fitted yet. Call fit first.")
                estimator._solve(estimator._stream)
            return vars(estimator)[self.name]


class Streaming(Estimator):
    """An estimator that needs only the moments of its rows."""

    _by_column = False
    _stream: Stream

    def _can_stream(self) -> bool:
        return True

    def _summariser(self, precise: bool) -> Summariser:
        return Summariser(self._supervised, self._by_column, precise)

    def _stream_so_far(self) -> Stream | None:
        """The stream to continue, which may be that of the rows of `fit`."""
        if "_stream" in vars(self) or not self.__sklearn_is_fitted__():
            return vars(self).get("_stream")
        summary = placement.to_host(single.derive(self._core.to_moments, self.model_))
        total = summary.counts.max() if self._by_column else summary.counts.sum()
        n_rows = np.asarray(np.ceil(total), np.int64)
        return Stream(placement.cast(summary, FLOAT64), n_rows, self._schema())

    def _chunk(
        self, before: Stream | None, X: Any, y: Any, sample_weight: Any, classes: Any = None
    ) -> Stream:
        """The stream of one chunk, read as precisely as those ``before`` it needed."""
        reader = self._summariser(before is not None and before.precise)
        data, schema = reader._dataset(X, y, sample_weight)
        self._check_table(data.x)
        chunk = Stream(reader._fitted(data, schema), np.asarray(data.n_present), schema)
        if classes is None or schema.classes is None:
            return chunk
        named = state.all_classes(np.unique(classes), schema.classes, closed=True)
        return state.with_classes(chunk, named)

    def _continued(self, X: Any) -> Stream | None:
        if self.__sklearn_is_fitted__():
            self._checked(X, inverse=False)
        return self._stream_so_far()

    def _add(self, X: Any, y: Any, sample_weight: Any, classes: Any = None) -> Self:
        with state.lock_of(self):
            before = self._continued(X)
        # Threads read their chunks side by side, and only merge in turn.
        chunk = self._chunk(before, X, y, sample_weight, classes)
        with state.lock_of(self):
            if vars(self).get("_stream", before) is not before:
                before = self._continued(X)
            stream = state.joined(before, chunk)
            self._stream = stream if classes is None else replace(stream, closed=True)
            for stale in ("model_", "_n_features_out"):
                self.__dict__.pop(stale, None)
            self._describe(stream.schema)
        return self

    @available_if(lambda self: self._can_stream())
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add the rows of ``X`` (n, d) to those seen so far.

        The result is that of one fit to all of them, and is solved for when it is first used.
        A chunk that is refused leaves the estimator as it was.
        """
        return self._add(X, y, sample_weight)

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        on_host = isinstance(X, np.ndarray) or hasattr(X, "iloc")
        if on_host and X.ndim == 2 and len(X) > _MOST_ROWS_AT_ONCE and self._can_stream():
            stream = self._in_chunks(X, y, sample_weight)
            self._solve(stream)._stream = stream
            return self
        super().fit(X, y, sample_weight)
        self.__dict__.pop("_stream", None)
        return self

    fit.__doc__ = Estimator.fit.__doc__

    def _in_chunks(self, X: Any, y: Any, sample_weight: Any) -> Stream:
        x, stream = inputs.table(X), None
        weights = inputs.weights(sample_weight, (len(x),))
        labels = inputs.labels(y, len(x)) if self._supervised else None
        for start in range(0, len(x), _CHUNK_ROWS):
            chunk = [
                v if v is None else v[start : start + _CHUNK_ROWS] for v in (x, labels, weights)
            ]
            try:
                stream = state.joined(stream, self._chunk(stream, *chunk))
            except ValueError as error:
                raise ValueError(f"Counting rows from row {start}: {error}") from None
        assert stream is not None
        return replace(stream, schema=replace(stream.schema, names=column_names(X)))

    def _models_of(self, summary: Any, n_rows: np.ndarray, schema: Schema, **stricter: Any) -> Any:
        """The model of a stream's moments, or those of a stack of them."""
        shape = (max(int(n_rows.max()), 1), schema.n_features)
        settings = self._settings(shape, 0 if schema.classes is None else len(schema.classes))
        with state.in_float64():
            settings |= stricter | {"module": self._core}
            found = calls.call(
                _solved, summary, n_rows, settings=settings, stacked=bool(n_rows.ndim)
            )
        return placement.to_host(found)

    def _solve(self, stream: Stream) -> Self:
        schema = stream.schema
        self._check_size(int(stream.n_rows), schema.n_features)
        model = self._models_of(stream.summary, stream.n_rows, schema)
        if model.status:
            data = state.stand_in(stream.summary, schema.dtype)
            if model.status & FATAL:
                raise ValueError(self._failure(int(model.status), data, schema.names))
            self._warn(model, data, schema.names)
        return self._adopt(
            model, schema, int(self._widths(model, stream.n_rows, schema.n_features))
        )

    model_ = _OnFirstUse()
    _n_features_out = _OnFirstUse()

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self) or "_stream" in vars(self)
