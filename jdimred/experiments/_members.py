"""An experiment on each dataset of a batch."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jdimred._runtime.executor import on_device_of
from jdimred._runtime.progress import tracked
from jdimred._tables import placement, shards
from jdimred.estimators import _inputs as inputs, _messages as messages
from jdimred.estimators.batched import members as reading
from jdimred.estimators.batched.estimator import Batched


@dataclass(frozen=True)
class PerDataset(Sequence[Any]):
    """The result of each dataset, or None where ``errors`` gives a reason.

    Any attribute of the results can be read here, as a list; numbers come as an array, with NaN
    for a dataset that failed.
    """

    results: list[Any]
    errors: dict[int, str]

    def __len__(self) -> int:
        return len(self.results)

    def __getitem__(self, index: Any) -> Any:
        return self.results[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "results":
            raise AttributeError(name)
        values = [None if result is None else getattr(result, name) for result in self.results]
        numbers = any(isinstance(value, float) for value in values)
        return np.array(values, float) if numbers else values

    def to_frame(self) -> Any:
        """All results in one tidy DataFrame, with a ``dataset`` column."""
        import pandas as pd

        frames = {i: own.to_frame() for i, own in enumerate(self.results) if own is not None}
        return pd.concat(frames, names=["dataset", None]).reset_index(0).reset_index(drop=True)


def for_each(experiment: Callable[..., Any], estimator: Any, x: Any, **per_row: Any) -> Any:
    """``experiment(estimator, x, **per_row)``, once for each dataset if it is `Batched`.

    Datasets are padded to a few sizes further down, so they share their compiled programs.
    """
    if not isinstance(estimator, Batched):
        with on_device_of(x):
            return experiment(estimator, x, **per_row)
    x = inputs.as_array(x)
    if len(getattr(x, "shape", ())) == 2:
        raise ValueError(reading.NOT_A_BATCH)
    stays = isinstance(x, jax.Array) and not shards.is_sharded(x)
    with placement.precision(placement.FLOAT64):
        tables = list(np.asarray(x) if getattr(x, "ndim", 0) == 3 and not stays else x)
    if not tables:
        raise ValueError("The batch is empty.")
    given = {name: value for name, value in per_row.items() if value is not None}
    shared = {name: reading.per_member(name, value, len(tables)) for name, value in given.items()}
    results: list[Any] = [None] * len(tables)
    errors, cautions = {}, {}
    for index in tracked(range(len(tables)), len(tables), "Datasets"):
        own = {name: shared[name][index] if name in shared else None for name in per_row}
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                results[index] = for_each(experiment, estimator.estimator, tables[index], **own)
            except ValueError as error:
                errors[index] = str(error)
        if caught and index not in errors:
            cautions[index] = str(caught[0].message)
    if len(errors) == len(tables):
        raise ValueError(f"No dataset could be used. Dataset 0: {errors[0]}")
    messages.report(errors, len(tables), "could not be used")
    messages.report(cautions, len(tables), "need a look")
    return PerDataset(results, errors)
