"""What a stream remembers of its chunks, for one dataset or a stack of them."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from jdimred._numerics import hardware
from jdimred._numerics.status import Status, flag
from jdimred._numerics.tables.rows import as_rows
from jdimred._runtime import buckets, calls, placement
from jdimred._runtime.memory import Need
from jdimred._runtime.placement import FLOAT32, FLOAT64
from jdimred._runtime.single import Dataset, Job
from jdimred.core import columns, moments, pca
from jdimred.core.columns import Columns
from jdimred.core.moments import Moments
from jdimred.estimators._support import inputs
from jdimred.estimators._support.base import Estimator, Schema

_ONLY_FOR_ROWS = ("n_classes", "pairwise", "missing", "skip_nan", "dtype")
_LARGE_CELLS = 1 << 17
_LOCKS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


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


def lock_of(estimator: Any) -> AbstractContextManager[Any]:
    """The lock of an estimator's stream. It is kept apart, as a lock cannot be pickled."""
    return _LOCKS.setdefault(estimator, threading.RLock())


def from_moments(module: Any, summary: Moments | Columns, settings: calls.Settings) -> Any:
    """``module.fit_moments``, given the settings of ``module.fit``."""
    dropped = (*_ONLY_FOR_ROWS, "solver", "tol") if module is pca else _ONLY_FOR_ROWS
    return module.fit_moments(summary, **{k: v for k, v in settings.items() if k not in dropped})


def _summarise(
    x: Any, y: Any = None, *, n_classes: int = 1, weights: Any = None, dtype: Any = None
) -> Moments:
    found = moments.accumulate(as_rows(x, y, weights, dtype), n_classes)
    return _checked(found) if found.unit.dtype == FLOAT32 and hardware.has_float64() else found


def _without_gaps(x: Any, *, weights: Any = None, dtype: Any = None) -> Columns:
    return columns.of_moments(moments.accumulate(as_rows(x, None, weights, dtype), diagonal=True))


@jax.jit
def _checked(found: Moments) -> Moments:
    unresolved = flag(~moments.is_well_conditioned(found), Status.UNRESOLVED)
    return replace(found, status=found.status | unresolved)


class Summariser(Estimator):
    """Reads a chunk as ``fit`` reads a table, but keeps only its moments.

    A stream cannot go back to its rows when float32 falls short. So float32 is used only for a
    large chunk that it resolves in every direction, which then holds for any sum of such chunks.
    """

    _reads_sparse = True
    _needs_rows = False

    def __init__(self, supervised: bool, by_column: bool, precise: bool):
        self._supervised, self._by_column, self._precise = supervised, by_column, precise

    def _job(self, n_rows: int, n_features: int, n_classes: int, steps: int | None = 1) -> Job:
        large = n_rows * n_features > _LARGE_CELLS
        if steps is not None:
            # Chunks mostly have one size, so they can afford buckets that pad less.
            n_rows = buckets.round_up(n_rows, 8) if large else buckets.for_rows(n_rows, n_features)
        wide = not large or (not self._by_column and (self._precise or n_rows < 2 * n_features))
        settings: calls.Settings = {"dtype": FLOAT64 if wide and hardware.has_float64() else None}
        if self._by_column:
            return Job(_without_gaps, settings, (n_rows, n_features))
        classes = {"n_classes": n_classes or 1} if self._supervised else {}
        # Threads gain nothing on the one factorisation, and would spin through the next chunk.
        return Job(_summarise, settings | classes, (n_rows, n_features), True, min(n_features, 512))

    def _rescue(self, job: Job, status: int) -> Job | None:
        untried = status & Status.NON_FINITE and job.fit is _without_gaps
        return replace(job, fit=columns.fit) if untried else None

    def _need(self, job: Job) -> Need:
        size = 0 if self._by_column else job.shape[1]
        what = f"the {size:,} x {size:,} scatter of a stream"
        return Need(3 * size**2, what, "Call fit on all rows; they may be a memory map.")

    def _gaps(self) -> str | None:
        return None if self._by_column else ""

    def _widths(self, model: Any, n_rows: Any, n_features: int) -> Any:
        return n_features


@contextmanager
def in_float64() -> Iterator[None]:
    """The context of work on a stream's moments: the CPU, if the device has no float64."""
    device = nullcontext() if hardware.has_float64() else jax.default_device(jax.devices("cpu")[0])
    with placement.precision(FLOAT64), device:
        yield


def _widened(summary: Moments, *, places: jax.Array, size: int) -> Moments:
    """The moments with their classes moved to ``places`` among ``size``."""

    def moved(values: jax.Array) -> jax.Array:
        empty = jnp.zeros((size, *values.shape[1:]), values.dtype)
        return empty.at[places].set(values[: len(places)])

    names = ("counts", "means", "mean_residuals")
    return replace(summary, **{name: moved(getattr(summary, name)) for name in names})  # type: ignore[arg-type]


def with_classes(stream: Stream, classes: np.ndarray) -> Stream:
    """The stream with room for ``classes``, which hold its own."""
    own = stream.schema.classes
    assert own is not None
    if len(own) == len(classes):
        return stream
    settings = {"places": np.searchsorted(classes, own), "size": len(classes)}
    with in_float64():
        wider = calls.call(
            _widened, stream.summary, settings=settings, stacked=bool(stream.n_rows.ndim)
        )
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
    with in_float64():
        summary = calls.call(merge, old.summary, new.summary, stacked=bool(new.n_rows.ndim))
    schema = replace(old.schema, dtype=np.promote_types(old.schema.dtype, new.schema.dtype))
    n_rows = np.asarray(old.n_rows + new.n_rows)
    return Stream(placement.to_host(summary), n_rows, schema, old.closed, precise)


def stand_in(summary: Moments | Columns, dtype: np.dtype) -> Dataset:
    """Two rows with the stream's means and spreads, from which messages can name columns."""
    with in_float64(), np.errstate(all="ignore"):
        found = summary if isinstance(summary, Columns) else columns.of_moments(summary)
        counts, spread = np.asarray(found.counts), np.asarray(found.spread(found.counts))
        x = (np.asarray(found.means) + spread * [[-1], [1]]).astype(dtype)
    labels = (
        np.zeros(2, np.int32) if isinstance(summary, Moments) and len(summary.counts) > 1 else None
    )
    return Dataset(x, labels, np.full(2, counts.max() / 2), summary)
