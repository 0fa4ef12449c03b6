"""Sparse tables, which are centred and scaled only as they are multiplied."""

import abc
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdimred._numerics.indexing import sum_by
from jdimred._numerics.products import laid_out, matmul
from jdimred._numerics.tables.rows import Rows

_BLOCK = 64


class SparseTile(NamedTuple):
    """Rows in compressed form both ways, since a product is fast only along the compression."""

    x: Any
    transposed: Any
    roots: Array
    labels: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Centred:
    """The matrix ``Z = diag(roots) (X - offsets[labels]) diag(factor)``, never written out."""

    tiles: tuple[SparseTile, ...]
    offsets: Array
    factor: Array

    @property
    def shape(self) -> tuple[int, int]:
        return sum(len(tile.roots) for tile in self.tiles), len(self.factor)

    def _scores(self, block: Array) -> list[Array]:
        columns = laid_out((block * self.factor).T)
        shifts = matmul(self.offsets, columns)
        return [(t.x @ columns - shifts[t.labels]) * t.roots[:, None] for t in self.tiles]

    def _class_sums(self, labels: Array, scores: Array) -> Array:
        if len(self.offsets) > _BLOCK:
            return sum_by(labels, scores, len(self.offsets))
        member = labels == jnp.arange(len(self.offsets))[:, None]
        return matmul(member.astype(scores.dtype), scores)

    def _combined(self, scores: list[Array]) -> Array:
        scores = [part * t.roots[:, None] for t, part in zip(self.tiles, scores, strict=True)]
        pairs = list(zip(self.tiles, scores, strict=True))
        total: Any = sum(t.transposed @ part for t, part in pairs)
        shares: Any = sum(self._class_sums(t.labels, part) for t, part in pairs)
        return (total.T - matmul(shares.T, self.offsets)) * self.factor

    @jax.jit
    def project(self, block: Array) -> Array:
        """``block @ Z.T``."""
        return jnp.concatenate(self._scores(block)).T

    @jax.jit
    def combine(self, rows: Array) -> Array:
        """``rows @ Z``."""
        return self._combined(jnp.split(rows.T, len(self.tiles)))

    @jax.jit
    def scatter_times(self, block: Array) -> Array:
        """``block @ Z.T @ Z``."""
        return self._combined(self._scores(block))

    @jax.jit
    def gram_times(self, rows: Array) -> Array:
        """``rows @ Z @ Z.T``."""
        return self.project(self.combine(rows))

    @jax.jit
    def squares_along(self, block: Array) -> Array:
        """The diagonal of ``block @ Z.T @ Z @ block.T``."""
        return sum(jnp.sum(part**2, axis=0) for part in self._scores(block))  # type: ignore[return-value]

    @jax.jit
    def gram(self) -> Array:
        """``Z @ Z.T``."""
        size = self.shape[0]

        def strip(first: Array) -> Array:
            chosen = first + jnp.arange(_BLOCK)[:, None] == jnp.arange(size)
            return self.gram_times(chosen.astype(self.factor.dtype))

        return lax.map(strip, jnp.arange(0, size, _BLOCK)).reshape(-1, size)[:size]


class SparseRows(Rows):
    """Rows that are mostly zeros. Passes over them see dense tiles; these two are far quicker."""

    @abc.abstractmethod
    def summary(self, n_classes: int, diagonal: bool) -> tuple[Array, ...]:
        """Class means, what rounding cut from them, column units, and the scatter in those."""

    @abc.abstractmethod
    def centred(self, centres: Array, residuals: Array, factor: Array) -> Centred:
        """The weighted rows, less ``centres + residuals`` of their class, times ``factor``."""
