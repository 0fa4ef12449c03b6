"""Fits of nearby sizes share a program: zero columns, absent classes and spare axes fill it up.

A method's `Padding` gives the settings under which those change no result, and the model is then
cut back to size.
"""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jdimred._runtime import programs
from jdimred._runtime.method import Job
from jdimred._tables import placement


def shared(job: Job, n_columns: int, n_classes: int) -> Job | None:
    """The same fit with this many columns and classes, or None if the method has no such fit."""
    if not (padding := job.method.padding) or not (plan := padding.plan(job, n_columns, n_classes)):
        return None
    cut = {"d": job.shape[1]} | plan.sizes
    return replace(job.having(**plan.settings), shape=(job.shape[0], n_columns), cut=cut)


def for_table(job: Job, n_rows: int, is_copied: bool) -> Job:
    """The job that a table of ``n_rows`` shares. Only one that ``is_copied`` gets more columns."""
    n_features, n_classes = job.shape[1], job.settings.get("n_classes", 0)
    if is_copied and n_rows >= n_features and (room := placement.bucket_for_columns(n_features)):
        # On all pairs of rows, the work hardly depends on the columns.
        rows = placement.bucket_for_fit(max(n_rows, room), room, False)
        rows = job.shape[0] if job.width == job.shape[0] else rows
        longer = replace(job, shape=(rows, n_features))
        if found := shared(longer, room, placement.bucket_for_classes(n_classes)):
            return found
    return shared(job, n_features, n_classes) or job


def _corners(fields: list[Any], shapes: tuple[tuple[int, ...], ...]) -> list[Any]:
    return [field[tuple(map(slice, shape))] for field, shape in zip(fields, shapes, strict=True)]


def cut(model: Any, job: Job) -> Any:
    """The model without what `shared` added."""
    if not job.cut or not job.method.padding:
        return model
    fields, shapes = {}, []
    for name, letters in job.method.padding.dims.items():
        field = getattr(model, name)
        shape = tuple(min(job.cut.get(a, n), n) for a, n in zip(letters, field.shape, strict=True))
        if shape != field.shape:
            fields[name] = field
            shapes.append(shape)
    if fields and isinstance(model.status, jax.Array):
        with placement.precision(*(field.dtype for field in fields.values())):
            parts = programs.call(_corners, [*fields.values()], settings={"shapes": tuple(shapes)})
    else:
        parts = [*map(np.ascontiguousarray, _corners([*fields.values()], tuple(shapes)))]
    statics = {name: size for name, size in job.cut.items() if len(name) > 1}
    return replace(model, **dict(zip(fields, parts, strict=True)), **statics)
