"""Dense rows that form their own products, where that is quicker than a pass over tiles."""

import abc
from collections.abc import Callable
from typing import Any, Protocol

from jax.typing import ArrayLike

from jdimred._numerics.tables.rows import Rows


class Products(Protocol):
    """Products with a matrix ``Z`` of centred, scaled and weighted rows, never written out."""

    def combine(self, rows: Any) -> Any:
        """``rows @ Z``."""

    def scatter_times(self, block: Any) -> Any:
        """``block @ Z.T @ Z``."""

    def squares_along(self, block: Any) -> Any:
        """The diagonal of ``block @ Z.T @ Z @ block.T``."""

    def gram(self) -> Any:
        """``Z @ Z.T``."""


class DirectRows(Rows):
    """XLA has no symmetric product, and copies a table that does not lie as it expects."""

    @abc.abstractmethod
    def census(self, n_classes: int) -> tuple[Any, Any, Any]:
        """`jdimred.core.moments.census` of the weights and labels."""

    @abc.abstractmethod
    def sums_about(self, centres: ArrayLike, unit: ArrayLike, diagonal: bool) -> tuple[Any, Any]:
        """Weighted class sums (K, d) of ``z = (x - centres[label]) / unit``, and its scatter."""

    @abc.abstractmethod
    def centred(self, centres: ArrayLike, residuals: ArrayLike, factor: ArrayLike) -> Products:
        """The weighted rows, less ``centres + residuals`` (1, d), times ``factor``."""

    @abc.abstractmethod
    def mapped_with_gram(self, function: Callable[[Any], Any]) -> tuple[Any, Any]:
        """``Z``, a row-wise ``function`` of the present rows and otherwise 0, and ``Z @ Z.T``."""
