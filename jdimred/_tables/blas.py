"""A NumPy table on a CPU, whose heaviest products go to BLAS block by block."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike
from scipy import sparse

from jdimred._numerics.models import Status
from jdimred._numerics.moments import Moments
from jdimred._numerics.table import Centred, Frame
from jdimred._tables import blocks, placement
from jdimred._tables.host import HostTable

_FEW_CLASSES = 12
# Measured, in units of what each of its columns adds to the time of forming a scatter.
_COST_OF_A_VECTOR = 7
# Squares of cells this far from 1 are still well within float32's range.
_MODERATE = 2.0**31


def _is_moderate(scales: np.ndarray) -> bool:
    return bool(np.all((scales == 0) | ((scales > 1 / _MODERATE) & (scales < _MODERATE))))


def _class_sums(z: np.ndarray, codes: np.ndarray, shares: np.ndarray, count: int) -> np.ndarray:
    if count == 1:
        return np.dot(shares, z)[None]
    if count <= _FEW_CLASSES:
        return np.dot((codes == np.arange(count, dtype=codes.dtype)[:, None]) * shares, z)
    return sparse.csc_array((shares, codes, np.arange(len(z) + 1)), (count, len(z))) @ z


def _less_own_centre(rows: np.ndarray, codes: np.ndarray, centres: np.ndarray) -> np.ndarray:
    if len(centres) == 1:
        return blocks.by_row(np.subtract, rows, centres[0])
    if blocks.lies_by_column(rows) and len(centres) <= _FEW_CLASSES:
        # Exact, as all terms but one are zero, and laid out as the rows are.
        member = codes == np.arange(len(centres), dtype=codes.dtype)[:, None]
        own = np.dot(centres.T, member.astype(centres.dtype)).T
    else:
        own = centres.take(codes, axis=0)
    return np.subtract(rows, own, own)


class BlasTable(HostTable):
    """`HostTable` whose scatter and whose products with a few vectors skip the windows."""

    @cached_property
    def is_plain(self) -> bool:
        """Whether every row of the table has weight 1."""
        return bool(np.all(self.host_weights[: len(self.x)] == 1))

    def present(self, rows: np.ndarray, span: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows of a block that have weight, their labels, and the roots of the weights."""
        parts = rows, self.host_labels[span], self.host_weights[span]
        if self.is_plain:
            return parts
        rows, labels, weights = (part[parts[2] != 0] for part in parts)
        return rows, labels, np.sqrt(weights)

    def class_counts(self, n_classes: int) -> tuple[Any, Any, Any]:
        size = len(self.x)
        weights, codes = self.host_weights[:size], self.host_labels[:size]
        valid = self.is_plain or np.all((weights >= 0) & (weights < np.inf))
        first = np.full(n_classes, size - 1, np.int32)
        if n_classes == 1:
            counts = np.array([size if self.is_plain else weights.sum(dtype=float)])
            first[0] = 0 if self.is_plain else np.argmax(weights > 0)
        else:
            counts = np.bincount(codes, None if self.is_plain else weights, n_classes)
            # Nearly always the first few rows hold every class.
            for stop in (64 * n_classes, size):
                rows = np.flatnonzero(weights[:stop] > 0).astype(np.int32)
                np.minimum.at(first, codes[rows], rows)
                if np.all((first < stop - 1) | (counts == 0)):
                    break
        return counts.astype(self.dtype), first, np.int32(0 if valid else Status.BAD_WEIGHTS)

    def sums_about(self, centres: ArrayLike, unit: ArrayLike, diagonal: bool) -> tuple[Any, Any]:
        width = self.x.shape[1]
        middles, inverse = np.asarray(centres)[:, :width].copy(), 1 / np.asarray(unit)[:width]
        # Units are powers of two, so unless squares leave the range they may as well come last.
        scales_last, size = _is_moderate(inverse), len(middles)

        def sums(rows: np.ndarray, span: slice) -> tuple[np.ndarray, np.ndarray]:
            rows, codes, roots = self.present(rows, span)
            z = _less_own_centre(rows, codes, middles)
            if not scales_last:
                z *= inverse
            if not self.is_plain:
                z *= roots[:, None]
            plain = self.is_plain and size == 1
            totals = blocks.column_sums(z)[None] if plain else _class_sums(z, codes, roots, size)
            if diagonal:
                return totals, blocks.column_sums(np.multiply(z, z, z))
            return totals, np.dot(z.T, z)

        totals, squares = blocks.over(self.x, sums, 1 if diagonal else width)
        if scales_last:
            with np.errstate(all="ignore"):
                totals *= inverse
                squares *= inverse
                squares *= inverse if diagonal else inverse[:, None]
        squares = self.widened(squares, squares.ndim)
        return self.widened(totals), squares if diagonal else [[squares]]

    def class_scatters(self, moments: Moments) -> np.ndarray:
        found = placement.to_host(moments)

        def scatter(code: int, rows: np.ndarray) -> np.ndarray:
            def square(at: np.ndarray, _: slice) -> tuple[np.ndarray]:
                z = np.subtract(self.x[at[:, 0]], found.means[code], dtype=self.dtype)
                z -= found.mean_residuals[code]
                z /= found.unit
                if not self.is_plain:
                    z *= np.sqrt(self.host_weights[at])
                return (np.dot(z.T, z),)

            # Blocks are cut as if these were the rows themselves.
            numbers = np.broadcast_to(rows[:, None].astype(np.int32), (len(rows), self.n_features))
            return blocks.over(numbers, lambda at, span: square(at[:, :1], span), self.n_features)[
                0
            ]

        present = np.flatnonzero(self.host_weights[: len(self.x)])
        present = present[np.argsort(self.host_labels[present], kind="stable")]
        ends = np.searchsorted(self.host_labels[present], range(1, len(found.counts)))
        return np.stack([scatter(*own) for own in enumerate(np.split(present, ends))])

    def centred(self, frame: Frame) -> Centred:
        return _Centred(self, frame)

    def with_gram(self, origin: Array, scale: Array, limit: float) -> tuple[Any, Any] | None:
        if self.n_padding:
            return None
        z = np.empty((self.n_rows, self.n_features), self.dtype)
        centre, factor = np.asarray(origin), np.sqrt(np.asarray(scale).clip(0))
        blocks.over(self.x, lambda rows, at: np.copyto(z[at], (rows - centre) * factor, "unsafe"))
        z[self.host_weights == 0] = 0
        products = blocks.gram(z[: len(self.x)])
        if np.any(products.diagonal() > limit):
            return None
        return z, placement.padded(products, (self.n_rows, self.n_rows))


class _Centred(Centred):
    """Rows and columns that only pad the table count as zeros."""

    def __init__(self, rows: BlasTable, frame: Frame):
        super().__init__(rows, frame, narrow=True)
        (centre,), unit, (drift,), factor = (np.asarray(a)[..., : rows.x.shape[1]] for a in frame)
        with np.errstate(all="ignore"):
            drift, factor = drift * unit, factor / unit
        self._rows, self._centre, self._drift, self._factor = rows, centre, drift, factor
        # The factor goes on the few vectors, unless the rows need it to stay in range.
        self._first = None if _is_moderate(factor) else factor
        self._last = factor if self._first is None else np.ones_like(factor)
        self._is_moved = bool(centre.any()) or rows.x.dtype != rows.dtype
        self._vectors_seen = 0

    def _moved(self, rows: np.ndarray, span: slice) -> tuple[np.ndarray, np.ndarray]:
        """A block's present rows, still without drift and last factor, and their weights' roots."""
        z, _, roots = self._rows.present(rows, span)
        z = blocks.by_row(np.subtract, z, self._centre) if self._is_moved else z
        return z if self._first is None else z * self._first, roots

    @np.errstate(all="ignore")
    def _over_scores(self, block: np.ndarray, work: Callable[..., Any]) -> Any:
        """Add up ``work(scores, moved rows, weights)``."""
        block = block[:, : len(self._last)]
        columns = (block * self._last).T
        shift = np.einsum("kd,d->k", block, self._drift * self._factor)

        def of_block(rows: np.ndarray, span: slice) -> Any:
            z, roots = self._moved(rows, span)
            return work(blocks.product(z, columns) - shift, z, roots * roots)

        return blocks.over(self._rows.x, of_block, len(block))

    @cached_property
    def _scatter(self) -> np.ndarray:
        def square(rows: np.ndarray, span: slice) -> tuple[np.ndarray]:
            z, roots = self._moved(rows, span)
            z = (z * self._last - self._drift * self._factor) * roots[:, None]
            return (np.dot(z.T, z),)

        return blocks.over(self._rows.x, square, len(self._last))[0]

    @np.errstate(all="ignore")
    def scatter_times(self, block: Any) -> np.ndarray:
        def images(scores: np.ndarray, z: np.ndarray, weights: np.ndarray) -> Any:
            weighted = scores if self._rows.is_plain else scores * weights[:, None]
            return blocks.product(weighted.T, z), np.dot(weights, scores)

        block, (n_rows, n_features) = np.asarray(block), self._rows.x.shape
        self._vectors_seen += len(block)
        # A flat spectrum takes many passes. Once they have cost what the scatter does, form it.
        if n_rows > 2 * n_features and self._vectors_seen * _COST_OF_A_VECTOR > n_features:
            scatter, width = self._scatter, len(block)
            block = block[:, :n_features]
            found = blocks.over(scatter, lambda s, at: (blocks.product(block[:, at], s),), width)
            return self._rows.widened(found[0])
        total, shares = self._over_scores(block, images)
        shift = shares[:, None] * (self._drift * self._factor)
        return self._rows.widened(total * self._last - shift)

    def squares_along(self, block: Any) -> np.ndarray:
        return self._over_scores(np.asarray(block), lambda s, _, w: (np.dot(w, s * s),))[0]

    def _columns(self, columns: np.ndarray, span: slice) -> np.ndarray:
        """Some columns of ``Z``, from those of the table."""
        z = np.subtract(columns, self._centre[span], dtype=self._centre.dtype)
        z -= self._drift[span]
        z *= self._factor[span]
        if not self._rows.is_plain:
            weights = self._rows.host_weights[: len(z)]
            z[weights == 0] = 0
            z *= np.sqrt(weights)[:, None]
        return z

    def gram(self) -> np.ndarray:
        size = self._rows.n_rows
        return placement.padded(blocks.gram(self._rows.x, self._columns), (size, size))

    def combine(self, rows: Any) -> np.ndarray:
        x = self._rows.x
        left = np.ascontiguousarray(np.asarray(rows)[:, : len(x)])
        out = placement.aligned_empty((len(left), x.shape[1]), left.dtype)

        def work(part: np.ndarray, span: slice) -> None:
            np.matmul(left, self._columns(part.T, span), out[:, span])

        blocks.over(x.T, work, len(left))
        return self._rows.widened(out)
