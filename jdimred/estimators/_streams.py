"""``partial_fit``: chunks are merged as moments, and the model is solved for on first use."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Self
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils.metaestimators import available_if

from jdimred._numerics.models import Status, flag
from jdimred._numerics.moments import is_well_conditioned
from jdimred._numerics.stages import jit
from jdimred._numerics.table import as_supervised, as_table
from jdimred._numerics.tuning import current
from jdimred._runtime import batches, executor, programs
from jdimred._runtime.executor import Dataset, Group
from jdimred._runtime.method import Job, Method, Need, Settings, skipping_nan
from jdimred._tables import placement
from jdimred._tables.placement import FLOAT32, FLOAT64
from jdimred.core import columns, moments
from jdimred.core.columns import Columns
from jdimred.core.moments import Moments
from jdimred.estimators import _inputs as inputs
from jdimred.estimators._base import Estimator, Schema

_LARGE_CELLS = 1 << 17
_LOCKS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
# A fit holds a weight and a label for every row. Beyond this many, it streams instead.
_MAX_ROWS_AT_ONCE = 1 << 23
_CHUNK_ROWS = 1 << 20


@dataclass(frozen=True)
class Stream:
    """Moments in float64, on the host, and the number of present rows behind them.

    ``closed`` says that the user has named all classes, and ``precise`` that chunks need float64.
    """

    summary: Moments | Columns
    n_rows: np.ndarray
    schema: Schema
    closed: bool = False
    precise: bool = False

    @property
    def is_stack(self) -> bool:
        return bool(self.n_rows.ndim)


def lock_of(estimator: Any) -> AbstractContextManager[Any]:
    """The lock of an estimator's stream. It is kept apart, as a lock cannot be pickled."""
    return _LOCKS.setdefault(estimator, threading.RLock())


@jit
def _with_condition(found: Moments) -> Moments:
    unresolved = flag(~is_well_conditioned(found), Status.UNRESOLVED)
    return replace(found, status=found.status | unresolved)


def _class_moments(x: Any, y: Any, *, n_classes: int, joins: bool, **reading: Any) -> Moments:
    return as_table(x, y, **reading).moments_by_class(n_classes)


def _moments(x: Any, y: Any = None, *, n_classes: int, joins: bool, **reading: Any) -> Moments:
    rows = as_supervised(x, y, reading["weights"], reading["dtype"], not joins, columns=True)
    found = (rows.with_target() if joins else rows).moments(n_classes)
    narrow = found.unit.dtype == FLOAT32 and current().has_float64
    return _with_condition(found) if narrow else found


def _columns(x: Any, *, skip_nan: bool = False, weights: Any = None, dtype: Any = None) -> Columns:
    return columns.of_rows(as_table(x, None, weights, dtype), skip_nan)


def _scatter_need(job: Job) -> Need:
    what = f"the {job.shape[1]:,} x {job.shape[1]:,} scatter of a stream"
    count = job.settings["n_classes"] if job.method.core.fit is _class_moments else 1
    return Need(
        3 * count * job.shape[1] ** 2, what, "Call fit on all rows; they may be a memory map."
    )


_READERS = {
    "moments": Method("", SimpleNamespace(fit=_moments), memory_needed=_scatter_need),
    "class moments": Method("", SimpleNamespace(fit=_class_moments), memory_needed=_scatter_need),
    "columns": Method("", SimpleNamespace(fit=_columns), retry=skipping_nan),
}


class Summariser(Estimator):
    """Reads a chunk as a method's ``fit`` reads a table, but keeps only its statistic.

    A stream cannot go back to its rows when float32 falls short. So float32 is used only for a
    large chunk that it resolves in every direction, which then holds for any sum of such chunks.
    """

    def __init__(self, method: Method, precise: bool):
        self._by_column = method.statistic == "columns"
        self._precise = precise or method.statistic == "class moments"
        self._missing_advice = None if self._by_column else ""
        reader = _READERS[str(method.statistic)]
        reads_sparse = method.target != "numbers" and method.statistic != "class moments"
        self._method = replace(reader, target=method.target, reads_sparse=reads_sparse)

    def _job(self, n_rows: int, schema: Schema, steps: int | None, pairwise: bool = False) -> Job:
        n_features, target = schema.n_features, self._method.target
        large = n_rows * n_features > _LARGE_CELLS
        if steps is not None:
            # Chunks mostly have one size, so they can afford buckets that pad less.
            fine = placement.round_up(n_rows, 8)
            n_rows = fine if large else placement.bucket_for_rows(n_rows, n_features)
        wide = not large or (not self._by_column and (self._precise or n_rows < 2 * n_features))
        settings: Settings = {"dtype": FLOAT64 if wide and current().has_float64 else None}
        if not self._by_column:
            settings |= {"n_classes": schema.n_classes or 1, "joins": target == "numbers"}
        job = Job(self._method, settings, (n_rows, n_features), schema.dtype, target != "none")
        # Threads gain nothing on the one factorisation, and would spin through the next chunk.
        return replace(job, largest_factorisation=min(n_features, 512) * (not self._by_column))


def _solved(summary: Any, n_rows: Any, *, record: Method, **settings: Any) -> Any:
    return record.solve(summary, n_rows=n_rows, **settings)


def solve(template: Estimator, stream: Stream, members: np.ndarray | None = None) -> list[Group]:
    """The model of a stream, or those of some ``members`` of a stack of streams."""
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(stream.summary)) // stream.n_rows.size

    def models(job: Job, at: np.ndarray | None) -> Any:
        data, settings = (stream.summary, stream.n_rows), job.settings | {"record": job.method}
        data = data if at is None else batches.take(data, at)
        with _in_float64():
            found = programs.call(_solved, *data, settings=settings, stacked=at is not None)
        return placement.to_host(found)

    def attempt(job: Job, served: np.ndarray) -> Any:
        if members is None:
            return models(job, None)
        return batches.in_chunks(lambda at: models(job, served[at]), len(served), 4 * size)

    job = template._job(int(stream.n_rows.max()), replace(stream.schema, dtype=FLOAT64), None)
    return executor.settle(job, np.zeros(1, int) if members is None else members, attempt)


@contextmanager
def _in_float64() -> Iterator[None]:
    """The context of work on a stream's moments: the CPU, if the device has no float64."""
    device = nullcontext() if current().has_float64 else jax.default_device(jax.devices("cpu")[0])
    with placement.precision(FLOAT64), device:
        yield


def _widened(summary: Moments, *, places: jax.Array, size: int) -> Moments:
    """The moments with their classes moved to ``places`` among ``size``."""

    def moved(values: jax.Array) -> jax.Array:
        empty = jnp.zeros((size, *values.shape[1:]), values.dtype)
        return empty.at[places].set(values[: len(places)])

    names = ["counts", "means", "mean_residuals"] + ["scaled_scatter"] * summary.is_by_class
    return replace(summary, **{name: moved(getattr(summary, name)) for name in names})  # type: ignore[arg-type]


def with_classes(stream: Stream, classes: np.ndarray) -> Stream:
    """The stream with room for ``classes``, which hold its own."""
    own = stream.schema.classes
    assert own is not None
    if len(own) == len(classes):
        return stream
    settings = {"places": np.searchsorted(classes, own), "size": len(classes)}
    with _in_float64():
        wider = programs.call(_widened, stream.summary, settings=settings, stacked=stream.is_stack)
    schema = replace(stream.schema, classes=classes)
    return replace(stream, summary=placement.to_host(wider), schema=schema)


def all_classes(known: np.ndarray, found: np.ndarray, closed: bool) -> np.ndarray:
    both = [part for part in (known, found) if len(part)] or [known]
    if len({part.dtype.kind in "US" for part in both}) > 1:
        both = [part.astype(object) for part in both]
    classes = inputs.encode(np.concatenate(both), None)[0]
    if closed and len(classes) > len(known):
        extra = [label for label in classes.tolist() if label not in known.tolist()]
        raise ValueError(f"y has the labels {extra}, which are not among the given classes.")
    return classes


def joined(old: Stream | None, new: Stream) -> Stream:
    """The stream of the rows of both."""
    precise = new.summary.unit.dtype == FLOAT64
    new = replace(new, summary=placement.cast(placement.to_host(new.summary), FLOAT64))
    if old is None:
        return replace(new, precise=precise)
    if old.schema.classes is not None and new.schema.classes is not None:
        classes = all_classes(old.schema.classes, new.schema.classes, old.closed)
        old, new = with_classes(old, classes), with_classes(new, classes)
    merge = columns.merge if isinstance(new.summary, Columns) else moments.merge
    with _in_float64():
        summary = programs.call(merge, old.summary, new.summary, stacked=new.is_stack)
    schema = replace(old.schema, dtype=np.promote_types(old.schema.dtype, new.schema.dtype))
    n_rows = np.asarray(old.n_rows + new.n_rows)
    return Stream(placement.to_host(summary), n_rows, schema, old.closed, precise)


def stand_in(summary: Moments | Columns, dtype: np.dtype) -> Dataset:
    """Two rows with the stream's means and spreads, from which messages can name columns."""
    found = summary
    if isinstance(summary, Moments):
        with _in_float64():
            found = programs.call(columns.of_moments, summary, opt_level=0)
    found = placement.to_host(found)
    with np.errstate(all="ignore"):
        counts, std = found.counts, found.unit * np.sqrt(found.scaled_squares / found.counts)
        x = (np.where(counts > 0, found.means, np.nan) + std * [[-1], [1]]).astype(dtype)
    labels = np.zeros(2, int) if isinstance(summary, Moments) and len(summary.counts) > 1 else None
    return Dataset(x, labels, np.full(2, counts.max() / 2), summary)


class _OnFirstUse:
    """An attribute that a stream lacks until it is solved. ``cached_property`` would race."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, estimator: Any, owner: type | None = None) -> Any:
        if estimator is None:
            return self
        with lock_of(estimator):
            if self.name not in vars(estimator):
                if "_stream" not in vars(estimator):
                    kind = type(estimator).__name__
                    raise NotFittedError(f"This {kind} is not fitted yet. Call fit first.")
                estimator._solve(estimator._stream)
            return vars(estimator)[self.name]


class Streaming(Estimator):
    """An estimator that needs only the moments of its rows."""

    _stream: Stream

    def _can_stream(self) -> bool:
        is_final = "model_" in vars(self) and "_stream" not in vars(self)
        if is_final and not hasattr(self._method.core, "to_moments"):
            raise AttributeError(self._cannot_continue())
        return self._method.reads_moments(self.__dict__)

    def _cannot_continue(self) -> str:
        return (
            "partial_fit cannot continue from fit, which kept too little of its rows. "
            f"Give every chunk to partial_fit, on a new {type(self).__name__}."
        )

    def _keeps_moments(self) -> bool:
        return hasattr(self._method.core, "to_moments")

    def _stream_so_far(self) -> Stream | None:
        """The stream to continue, which may be that of the rows of `fit`."""
        if "_stream" in vars(self) or not self.__sklearn_is_fitted__():
            return vars(self).get("_stream")
        if not self._keeps_moments():
            raise ValueError(self._cannot_continue())
        summary = placement.to_host(executor.derive(self._method.core.to_moments, self.model_))
        total = summary.counts.max() if isinstance(summary, Columns) else summary.counts.sum()
        n_rows = np.asarray(np.ceil(total), np.int64)
        return Stream(placement.cast(summary, FLOAT64), n_rows, self._schema())

    def _chunk(
        self, before: Any, X: Any, y: Any, sample_weight: Any, classes: Any = None
    ) -> Stream:
        """The stream of one chunk, read as precisely as those ``before`` it needed."""
        self._check_arguments()
        reader = Summariser(self._method, before is not None and before.precise)
        data, schema = reader._dataset(X, y, sample_weight)
        self._check_table(data.x)
        summary = reader._fitted(data, schema)
        reader._require_usable(int(summary.status), data, schema.names)
        chunk = Stream(summary, np.asarray(data.n_present), schema)
        if classes is None or schema.classes is None:
            return chunk
        named = all_classes(np.unique(classes), schema.classes, closed=True)
        return with_classes(chunk, named)

    def _continued(self, X: Any) -> Stream | None:
        if self.__sklearn_is_fitted__():
            self._checked(X, inverse=False)
        return self._stream_so_far()

    def _add(self, X: Any, y: Any, sample_weight: Any, classes: Any = None) -> Self:
        with lock_of(self):
            before = self._continued(X)
        # Threads read their chunks side by side, and only merge in turn.
        chunk = self._chunk(before, X, y, sample_weight, classes)
        with lock_of(self):
            if vars(self).get("_stream", before) is not before:
                before = self._continued(X)
            stream = joined(before, chunk)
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

    def _fit(self, X: Any, y: Any, sample_weight: Any, **extra: Any) -> Self:
        on_host = isinstance(X, np.ndarray) or hasattr(X, "iloc")
        is_long = on_host and X.ndim == 2 and len(X) > _MAX_ROWS_AT_ONCE
        if not (is_long and self._method.reads_moments(self.__dict__)):
            return super()._fit(X, y, sample_weight)
        x, kind, stream = inputs.table(X), self._target_kind(y), None
        weights = inputs.weights(sample_weight, (len(x),))
        y = None if kind == "none" else inputs.target_vector(kind, y, len(x), weights)
        for span in placement.chunks(len(x), _CHUNK_ROWS):
            chunk = [part if part is None else part[span] for part in (x, y, weights)]
            try:
                stream = joined(stream, self._chunk(stream, *chunk))
            except ValueError as error:
                raise ValueError(f"Counting rows from row {span.start}: {error}") from None
        assert stream is not None
        stream = replace(stream, schema=replace(stream.schema, names=inputs.column_names(X)))
        self._solve(stream)._stream = stream
        return self

    def _solve(self, stream: Stream) -> Self:
        model, schema = solve(self, stream)[0].models, stream.schema
        data = stand_in(stream.summary, schema.dtype) if model.status else Dataset(np.zeros((1, 2)))
        return self._accept(model, data, schema, stream.n_rows)

    model_ = _OnFirstUse()
    _n_features_out = _OnFirstUse()

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self) or "_stream" in vars(self)
