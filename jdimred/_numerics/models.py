"""What every fitted model shares: it is a frozen pytree, and reports bad values in bit flags."""

import dataclasses
import enum
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jdimred._numerics.stages import driver

Tree = TypeVar("Tree")
Class = TypeVar("Class")

MODELS: dict[str, Any] = {}


class Status(enum.IntFlag):
    """The bits of ``model.status``; 0 is fine. Those in ``FATAL`` make the model NaN."""

    NON_FINITE = 1
    """A row of non-zero weight holds NaN or infinity."""
    BAD_WEIGHTS = 2
    """A weight is negative or not finite."""
    TOO_LITTLE_WEIGHT = 4
    """The weights, which are repeat counts, leave no degrees of freedom. Rescale them."""
    BAD_LABELS = 8
    """A label lies outside ``0 .. n_classes - 1``."""
    TOO_FEW_CLASSES = 16
    """Fewer than two classes have rows and a positive prior."""
    BAD_SETTING = 32
    """A real-valued setting lies outside its range."""
    OUT_OF_RANGE = 64
    """A result overflows or underflows the dtype. Rescale the data or use float64."""
    NOT_POSITIVE_DEFINITE = 128
    """A matrix that has to be symmetric and positive semi-definite is not."""
    CONSTANT_COLUMN = 256
    """A column is constant, so it has no correlations."""
    TOO_FEW_PAIRS = 512
    """Two columns share too few rows to have a correlation."""
    NOT_CORRELATIONS = 1024
    """A given matrix is not symmetric, or has an impossible variance or correlation."""
    COARSE_COLUMN = 1 << 16
    """A column varies by only a few rounding steps at its offset. Centre it in float64."""
    UNRESOLVED = 1 << 17
    """Part of the result lies below what this solver resolves in this dtype."""
    NOT_CONVERGED = 1 << 18
    """An iterative solver stopped short of its tolerance."""
    HEYWOOD = 1 << 19
    """A uniqueness is held at its lower bound."""
    NOT_IDENTIFIED = 1 << 20
    """The factor model has more parameters than there are correlations."""
    SINGULAR = 1 << 21
    """The correlation matrix is not positive definite, so there are no test statistics."""
    SMOOTHED = 1 << 22
    """Pairwise correlations were changed to make their matrix positive definite."""
    TIED = 1 << 23
    """Two axes have one eigenvalue. Any rotation of them is as good, so they have no derivative."""
    MANY_LEVELS = 1 << 24
    """A column has more than ``n_levels`` values, and was taken as continuous."""


FATAL = (1 << 16) - 1


def flag(condition: ArrayLike, bit: Status) -> Array:
    """``bit`` if any element of ``condition`` holds, else 0."""
    return jnp.any(condition).astype(jnp.int32) * int(bit)


def is_fatal(status: Array) -> Array:
    return (status & FATAL) != 0


def unless_fatal(status: Array, later: Array) -> Array:
    """Add the flags of a later stage, unless they only follow from an earlier fatal one."""
    return jnp.where(is_fatal(status), status, status | later)


def nan_if_fatal(model: Tree) -> Tree:
    """Make every real field of ``model`` NaN if its ``status`` is fatal."""
    if driver.get().is_speculating():
        # The executor hands out no such model, and each field would cost a launch.
        return model
    fatal = is_fatal(model.status)  # type: ignore[attr-defined]

    def blanked(leaf: Array) -> Array:
        return jnp.where(fatal, jnp.nan, leaf) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(blanked, model)


def static() -> Any:
    """Declare a field that fixes a shape or a code path, and so is not an array."""
    return dataclasses.field(metadata={"static": True})


def location() -> Any:
    """Declare a field that moves with the data when a vector is added to every row."""
    return dataclasses.field(metadata={"location": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static, location))
def model(cls: type[Class]) -> type[Class]:
    """Make ``cls`` a frozen dataclass and a pytree, which is saved under its name."""
    MODELS[cls.__name__] = cls
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))
