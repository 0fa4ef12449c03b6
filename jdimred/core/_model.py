"""How a fitted model is declared."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax

Class = TypeVar("Class")


def static() -> Any:
    """Declare a field that fixes a shape or a code path, and so is not an array."""
    return dataclasses.field(metadata={"static": True})


def location() -> Any:
    """Declare a field that moves with the data when a vector is added to every row."""
    return dataclasses.field(metadata={"location": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static, location))
def model(cls: type[Class]) -> type[Class]:
    """Make ``cls`` a frozen dataclass and a pytree."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))
