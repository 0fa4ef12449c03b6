"""What the library has to know of a method, and of one call of its fit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil

from jdimred._numerics.models import FATAL, Status
from jdimred._numerics.tuning import current
from jdimred._tables import placement
from jdimred._tables.linear import LinearMap
from jdimred._tables.placement import FLOAT32, FLOAT64

Settings = dict[str, Any]
# A bit of a status that the retry always clears.
_GLANCE = 256
RARE_CASE = 1 << 30


class Need(NamedTuple):
    """The fewest numbers that a fit holds at once, what they are, and the way around them."""

    cells: int = 0
    what: str = ""
    alternative: str = ""


class Plan(NamedTuple):
    """The ``settings`` of a padded fit, and the true size of each letter and static field."""

    settings: Settings
    sizes: dict[str, int]


class Padding(NamedTuple):
    """How fits of nearby sizes share a program: by zero columns, absent classes and spare axes.

    ``plan(job, n_columns, n_classes)`` gives None if these settings allow no such padding.
    ``dims`` has a letter for each dimension of a model's fields. "d" runs over the columns.
    ``for_verbs(model)`` gives what its verbs read of it, if zero columns do not change them.
    """

    plan: Callable[["Job", int, int], Plan | None]
    dims: Mapping[str, str]
    for_verbs: Callable[[Any], Any] = lambda model: None


class ClosedForms(NamedTuple):
    """Functions like `jdimred.core.folds.lda_leave_one_out` and `lda_relabelled`.

    If models are nested, the first gives the outputs of every count of components.
    """

    leave_one_out: Any
    relabelled: Any = None


_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@cache
def _capacity(device: Any) -> float:
    if statistics := placement.device_memory():
        return statistics.get("bytes_limit", np.inf)
    granted = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return min(psutil.virtual_memory().total, np.inf if granted == "max" else int(granted))


def capacity() -> float:
    return _capacity(jax.default_device.value)


def fits_in_memory(need: Need, dtype: np.dtype) -> bool:
    return need.cells * dtype.itemsize <= capacity()


def require_memory(need: Need, dtype: np.dtype) -> None:
    if not fits_in_memory(need, dtype):
        raise MemoryError(
            f"This needs at least {need.cells * dtype.itemsize / 1e9:,.1f} GB for {need.what} "
            f"in {dtype}, but the device has {capacity() / 1e9:,.1f} GB. {need.alternative}"
        )


def in_float64(job: "Job", status: int) -> Settings | None:
    """The usual retry: float64 for what float32 left inexact."""
    inexact = status & (Status.UNRESOLVED | Status.NOT_CONVERGED) and not status & FATAL
    widens = job.dtype == FLOAT32 and current().has_float64
    return {"dtype": FLOAT64} if inexact and widens else None


def skipping_nan(job: "Job", status: int) -> Settings | None:
    """The retry of a fit that can skip NaN. Looking for it takes a pass more than the first try."""
    return {"skip_nan": True} if status & Status.NON_FINITE else in_float64(job, status)


@dataclass(frozen=True, eq=False)
class Method:
    """All that estimators, batches, streams, experiments, saving and plots read of a method.

    Attributes
    ----------
    name : str
        The name under which it is saved.
    core : module
        Its ``fit`` and ``transform``, and any further verbs, such as ``predict``. With a
        ``fit_moments`` it can be streamed, and its folds and resamples share their passes.
    target : {"none", "classes", "numbers", "either"}
        "numbers" is a table of them, whose columns follow the others in the moments.
        "either" is classes or one column of numbers.
    statistic : None, "moments", "class moments" or "columns"
        What ``fit_moments`` reads: the scatter, each class's own, or each column's moments.
    needs_rows : callable
        ``needs_rows(settings)`` says that the statistic is not enough, as with missing values.
    reads_sparse, densifies : bool
        Whether it takes a sparse table as it is, or else a dense copy of one.
    sparse_settings : callable
        ``sparse_settings(job)`` gives those that differ for a sparse table.
    retry : callable
        ``retry(job, status)`` gives the settings of a more careful fit, or None.
    foresees_rounding : callable
        ``foresees_rounding(job, rows)`` says, from a few rows of a large float32 table, that the
        fit would be left ``UNRESOLVED``. Its retry is then the first try.
    memory_needed : callable
        ``memory_needed(job)`` gives a `Need`.
    linear_map : callable, optional
        ``linear_map(model, verb, x)`` gives the `LinearMap` that is this verb of ``x``, or None.
        NumPy and sparse tables then need no program. The default is ``core.projection``.
    padding : Padding, optional
        Without one, each number of columns, classes or axes compiles anew.
    axis_prefix : str
        The name of an axis in figures and tables.
    axes : dict
        The attributes to bootstrap, the first of which lines up the axes. Each has a letter for
        every dimension: "a" turns with the axes, "s" is only reordered, and "." is neither.
    other_axes : dict
        The same for the other fields of a model that go with its axes.
    dual_axes : callable, optional
        ``dual_axes(model)`` gives what other models' axes are multiplied by to compare them with
        this one's, if its own axes would not do.
    ignores_units : bool
        Whether its predictions are the same after any scaling of the columns.
    truncate : callable, optional
        ``truncate(model, count)`` gives the model of fewer components, if the models are nested.
    linear_outputs : callable, optional
        ``linear_outputs(model)`` gives a centre (d,), slopes (K, d) and offsets (K,) that make its
        log posteriors, up to a constant. Many models are then applied in one product.
    sweeps : dict
        For a setting, a function that scores held-out rows at many of its values at once.
    closed_forms : callable
        ``closed_forms(settings, rows_per_column)`` gives the `ClosedForms` that hold, or None.
    """

    name: str
    core: Any
    target: str = "none"
    statistic: str | None = None
    reads_sparse: bool = False
    densifies: bool = False
    needs_rows: Callable[[Settings], Any] = lambda own: own.get("pairwise") or own.get("missing")
    sparse_settings: Callable[["Job"], Settings] = lambda job: {}
    retry: Callable[["Job", int], Settings | None] = in_float64
    foresees_rounding: Callable[["Job", np.ndarray], Any] = lambda job, rows: False
    memory_needed: Callable[["Job"], Need] = lambda job: Need()
    linear_map: Callable[[Any, str, Any], LinearMap | None] | None = None
    padding: Padding | None = None
    axis_prefix: str = "Axis "
    axes: Mapping[str, str] = field(default_factory=dict)
    other_axes: Mapping[str, str] = field(default_factory=dict)
    dual_axes: Callable[[Any], np.ndarray] | None = None
    ignores_units: bool = False
    truncate: Callable[[Any, Any], Any] | None = None
    linear_outputs: Callable[[Any], tuple[Any, Any, Any]] | None = None
    sweeps: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    closed_forms: Callable[[Settings, float], ClosedForms | None] = lambda *_: None

    def with_fit(self, fit: Callable[..., Any]) -> "Method":
        """The same method, fitted to another kind of input."""
        return replace(self, core=SimpleNamespace(**vars(self.core) | {"fit": fit}))

    def solve(self, summary: Any, **settings: Any) -> Any:
        """``core.fit_moments``, given the settings of ``core.fit``."""
        names = self.core.fit_moments.stage.names
        return self.core.fit_moments(summary, **{k: v for k, v in settings.items() if k in names})

    def reads_moments(self, settings: Settings) -> bool:
        return bool(self.statistic) and not self.needs_rows(settings)

    def as_linear(self, model: Any, verb: str, x: Any) -> LinearMap | None:
        if getattr(model, "allows_missing", False):
            return None
        if self.linear_map:
            return self.linear_map(model, verb, x)
        projects = verb == "transform" and hasattr(self.core, "projection")
        return LinearMap(*self.core.projection(model)) if projects else None


@dataclass(frozen=True)
class Job:
    """A call of a method's ``fit``, on tables of one dtype that are padded to ``shape``.

    ``shiftable`` says that moving all rows by a vector only moves the model's locations.
    ``largest_factorisation`` is the order of the largest matrix that LAPACK is expected to see,
    and ``width`` the number of kernel values a row. ``reads_table`` says that the fit can be given
    a `Table`, and ``in_stages`` that even an array is fitted stage by stage. If it ``speculates``,
    a device may leave out the rare cases, and flag `RARE_CASE` if one came up. ``cut`` has the
    true sizes of what a `Padding` has filled up.
    """

    method: Method
    settings: Settings
    shape: tuple[int, int]
    data_dtype: np.dtype
    takes_y: bool = False
    sparse: bool = False
    shiftable: bool = True
    largest_factorisation: int = 0
    width: int = 0
    reads_table: bool = True
    in_stages: bool = False
    speculates: bool = True

    cut: Mapping[str, int] = field(default_factory=dict)

    @property
    def cells(self) -> int:
        return self.shape[0] * max(self.shape[1], self.width)

    @property
    def dtype(self) -> np.dtype:
        """The dtype to work in."""
        return self.settings.get("dtype") or self.data_dtype

    def arguments(self, x: Any, y: Any) -> tuple[Any, ...]:
        return (x, y) if self.takes_y else (x,)

    def having(self, **settings: Any) -> "Job":
        return replace(self, settings=self.settings | settings)

    def for_sparse(self) -> "Job":
        """The job for a sparse table, which its method may solve in another way."""
        job = replace(self, sparse=True)
        return job.having(**self.method.sparse_settings(job))

    def shared(self, n_columns: int, n_classes: int, n_rows: int = 0) -> "Job | None":
        """The same fit with this many columns and classes, if the method has such a fit."""
        plan = self.method.padding and self.method.padding.plan(self, n_columns, n_classes)
        if not plan:
            return None
        settings, cut = self.settings | plan.settings, {"d": self.shape[1]} | plan.sizes
        return replace(self, settings=settings, shape=(n_rows or self.shape[0], n_columns), cut=cut)

    def in_buckets(self, n_rows: int, is_copied: bool) -> "Job":
        """The job that a table shares with nearby sizes. Only one that is copied gains columns."""
        n_features, n_classes = self.shape[1], self.settings.get("n_classes", 0)
        pairwise = self.width == self.shape[0]
        room = placement.bucket_for_columns(n_features, pairwise or self.shape[0] <= 256)
        if is_copied and room and n_rows >= n_features:
            rows = (
                self.width if pairwise else placement.bucket_for_fit(max(n_rows, room), room, False)
            )
            if found := self.shared(room, placement.bucket_for_classes(n_classes), rows):
                return found
        return self.shared(n_features, n_classes) or self

    def require_memory(self) -> None:
        require_memory(self.method.memory_needed(self), self.dtype)

    def for_table(self, x: Any) -> "Job":
        """The job to start with, so that a long pass is not made in vain."""
        is_long = isinstance(x, np.ndarray) and self.dtype == FLOAT32 and len(x) > 8 * _GLANCE
        if is_long and self.method.foresees_rounding(self, x[:: len(x) // _GLANCE]):
            return self.retry_more_precisely(Status.UNRESOLVED) or self
        return self

    def retry_more_precisely(self, status: int) -> "Job | None":
        """The job to run next, if this status calls for a new one and it fits in memory."""
        if status & RARE_CASE:
            return replace(self, speculates=False)
        changes = self.method.retry(self, status) or {}
        job = self.having(**changes)
        old = self.settings
        is_new = any(old.get(name) is None or old[name] != new for name, new in changes.items())
        return job if is_new and fits_in_memory(job.method.memory_needed(job), job.dtype) else None
