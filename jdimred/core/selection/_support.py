"""What all selections share: a mask of the kept columns."""

from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jdimred._numerics.status import is_fatal
from jdimred._numerics.tables.rows import as_table


class Selection(Protocol):
    """``width`` is the number of columns that `transform` returns, at least the number kept."""

    @property
    def support(self) -> Array: ...

    @property
    def status(self) -> Array: ...

    @property
    def width(self) -> int: ...


def ranks(merits: Array) -> Array:
    """1 for the greatest. Ties go to the lowest index, and NaN comes last."""
    order = jnp.argsort(-merits, stable=True)
    return jnp.zeros(len(order), jnp.int32).at[order].set(jnp.arange(1, len(order) + 1, dtype="i4"))


def check_count(name: str, count: int, n_features: int) -> int:
    if not 1 <= count <= n_features:
        raise ValueError(f"{name} must be from 1 to n_features={n_features}, got {count}.")
    return count


@jax.jit
def transform(model: Selection, x: ArrayLike) -> Array:
    """The kept columns of ``x`` (n, d) in their order, then zeros up to ``model.width``."""
    x = as_table(x, len(model.support))
    kept = jnp.nonzero(model.support, size=model.width, fill_value=x.shape[1])[0]
    columns = x.at[:, kept].get(mode="fill", fill_value=0)
    return jnp.where(is_fatal(model.status), jnp.nan, columns)
