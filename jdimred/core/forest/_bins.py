"""The training table as bytes: each cell is replaced by the number of its bin."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jdimred._numerics.arithmetic import power_of_two
from jdimred._numerics.indexing import running_sum
from jdimred._numerics.models import Status, flag, unless_fatal
from jdimred._numerics.moments import class_counts
from jdimred._numerics.stages import jit
from jdimred._numerics.table import map_rows
from jdimred.core.forest._lists import DROPPED, NOWHERE, indices, take, where_true

N_BINS = 256
_SORTED_CELLS = 1 << 20
# A row is drawn at most `MAX_DRAWS` times, so no sum of weights overflows an int32.
_TOTAL_WEIGHT = 2.0**26
MAX_DRAWS = 15
_MAX_ROWS, _MAX_COLUMNS, _MAX_CELLS = 1 << 25, 1 << 20, 1 << 31


class Binned(NamedTuple):
    """Binned rows, the present ones first.

    ``int_weights`` count in steps of ``weight_unit``. Their sums are exact, so a tree does not
    depend on the order of additions. A numeric target is ``centre + scale * target``.
    """

    bins: Array
    edges: Array
    n_bins: Array
    target: Array
    centre: Array
    scale: Array
    int_weights: Array
    weight_unit: Array
    n_present: Array
    status: Array


def cells(bins: Array, rows: Array, columns: Array) -> Array:
    return take(bins.ravel(), rows * bins.shape[1] + columns).astype(jnp.int32)


def most_rows(n_features: int, n_classes: int) -> int:
    """Indices are int32: into the cells, and into the class shares of two nodes for each row."""
    return min(_MAX_ROWS, (_MAX_CELLS - 1) // max(n_features, 2 * n_classes))


def check_size(n_rows: int, n_features: int, n_classes: int) -> None:
    most = most_rows(n_features, n_classes)
    if n_rows > most or n_features > _MAX_COLUMNS:
        raise ValueError(
            f"A forest takes at most {_MAX_COLUMNS:,} columns and, with these columns and "
            f"classes, {most:,} rows; got {n_rows:,} x {n_features:,}. Fit it to a sample."
        )


def _sorted(values: Array) -> Array:
    """Sort floats as integers, which a CPU does several times faster."""
    kind = jnp.dtype(f"int{jnp.finfo(values.dtype).bits}")

    def flipped(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ jnp.iinfo(kind).max, bits)

    keys = lax.sort(flipped(lax.bitcast_convert_type(values, kind)), is_stable=False)
    return lax.bitcast_convert_type(flipped(keys), values.dtype)


def _edges(values: Array, count: Array) -> Array:
    """Where each bin but the first starts, from ``count`` sorted values; infinity if unused.

    Up to 256 distinct values get a bin each. Beyond that the bins are even in the mean of two
    ranks, among all values and among distinct ones, so that neither a value that fills most of
    the column nor a long tail of rare ones takes them all. The second rank is stretched at both
    ends, where a rare class often lies.
    """
    lower, upper, place = values[:-1], values[1:], indices(len(values) - 1) + 1
    boundary = (lower < upper) & (place < count)
    distinct = running_sum(boundary)
    ranks = ((place, count - 1), (distinct, distinct[-1]))
    shares = [(rank.astype(jnp.float32) - 0.5) / top for rank, top in ranks]
    blend = shares[0] / 2 + jnp.arccos(1 - 2 * shares[1]) / (2 * jnp.pi)
    level = jnp.where(distinct[-1] < N_BINS, distinct, 1 + (blend * (N_BINS - 1)).astype(jnp.int32))
    reached = lax.cummax(jnp.where(boundary, level, 0))
    starts = reached > jnp.pad(reached[:-1], (1, 0))
    middle = lower / 2 + upper / 2
    at = jnp.where(starts, running_sum(starts) - 1, NOWHERE)
    edges = jnp.full(N_BINS - 1, jnp.inf, values.dtype)
    return edges.at[at].set(jnp.where(middle > lower, middle, upper), **DROPPED)


def binned(edges: Array, x: Array) -> Array:
    """The bins of ``x`` (n, d), by bisection."""
    first = indices(len(edges)) * (N_BINS - 1) - 1

    def of_tile(tile: Array) -> Array:
        def halve(found: Array, step: Array) -> tuple[Array, None]:
            return found + step * (take(edges.ravel(), first + found + step) <= tile), None

        steps = N_BINS >> indices(N_BINS.bit_length())[1:]
        return lax.scan(halve, jnp.zeros(tile.shape, jnp.int32), steps)[0].astype(jnp.uint8)

    return map_rows(of_tile, x)


@jit
def prepare(x: Array, y: Array, weights: Array, n_classes: int) -> Binned:
    """Bin the rows. ``n_classes`` is 0 for a numeric target."""
    n_rows, dtype, present = len(x), weights.dtype, weights > 0
    counts, _, status = class_counts(weights, y, max(n_classes, 1))
    order, n_present = where_true(present, 0)
    in_front = indices(n_rows) < n_present

    def edges_of(column: Array) -> Array:
        return _edges(_sorted(jnp.where(present, column.astype(dtype), jnp.inf)), n_present)

    at_once = min(max(_SORTED_CELLS // n_rows, 1), x.shape[1])
    edges = lax.map(edges_of, x.T, batch_size=at_once)
    target = jnp.where(in_front, take(y, order), y[order[0]]).astype(dtype)
    centre, scale = jnp.zeros((), dtype), jnp.ones((), dtype)
    if not n_classes:
        centre = _sorted(jnp.where(present, y, jnp.inf).astype(dtype))[n_present // 2]
        scale = power_of_two(jnp.max(jnp.abs(target - centre)))
    weight_unit = power_of_two(jnp.sum(counts)) * (2 / _TOTAL_WEIGHT)
    weights = jnp.where(in_front, jnp.maximum(jnp.round(take(weights, order) / weight_unit), 1), 0)

    missing = ~jnp.isfinite(x) & present[:, None]
    status = unless_fatal(status, flag(n_present < 2, Status.TOO_LITTLE_WEIGHT))
    non_finite = jnp.any(missing) | ~jnp.isfinite(target).all()
    status = unless_fatal(status, flag(non_finite, Status.NON_FINITE))
    if n_classes:
        status = unless_fatal(status, flag(jnp.sum(counts > 0) < 2, Status.TOO_FEW_CLASSES))
    return Binned(
        bins=take(binned(edges, x), order),
        edges=edges,
        n_bins=1 + jnp.sum(edges < jnp.inf, axis=1, dtype=jnp.int32),
        target=((target - centre) / scale).astype(jnp.float32),
        centre=centre,
        scale=scale,
        int_weights=weights.astype(jnp.int32),
        weight_unit=weight_unit,
        # Trees of no rows cost nothing.
        n_present=jnp.where(status == 0, n_present, 0),
        status=status,
    )
