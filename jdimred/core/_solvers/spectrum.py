"""Four ways to the leading eigenpairs of the scatter of centred, scaled rows."""

from dataclasses import replace
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import eigen, linalg
from jdimred._numerics.arithmetic import eps, resolution
from jdimred._numerics.eigen import Eigenpairs, Spectrum
from jdimred._numerics.krylov import krylov_block_size
from jdimred._numerics.models import Status, flag
from jdimred._numerics.moments import Tile, is_coarse
from jdimred._numerics.stages import jit
from jdimred._numerics.table import Frame, Table
from jdimred._numerics.tuning import current
from jdimred.core.moments import Moments

SOLVERS = ("covariance", "gram", "krylov", "svd")


def count_axes(n_components: int | None, most: int, max_rank: Any = None) -> int:
    if n_components is None or (max_rank is not None and n_components > most):
        return most
    if not isinstance(n_components, int) or not 1 <= n_components <= most:
        raise ValueError(
            f"n_components must be an integer from 1 to {most}, got {n_components!r}. "
            "A share of the variance goes in `variance_fraction`."
        )
    return n_components


def within_rank(values: Array, *bounds: Any) -> Array:
    """Which values come within each of the bounds on the rank that is not None."""
    return jnp.arange(len(values)) < reduce(jnp.minimum, [b for b in bounds if b is not None])


def first_axes(model: Any, kept: Array) -> Any:
    """A model of PCA or the SVD, with zero for the axes that are not ``kept``."""
    names = ("explained_variance", "explained_variance_ratio", "singular_values")
    values = {name: getattr(model, name) * kept for name in names}
    return replace(model, components=model.components * kept[:, None], **values)


def within_fraction(values: Array, total: Array, fraction: ArrayLike) -> tuple[Array, Array]:
    """Which values it takes to reach this fraction of the total, and the flag of a bad one."""
    fraction = jnp.asarray(fraction, values.dtype)
    bad = flag(~((fraction > 0) & (fraction <= 1)), Status.BAD_SETTING)
    return jnp.cumsum(values) - values < fraction * total, bad


def is_only_dependence(dtype: DTypeLike, squares: Array, limit: Array) -> Array:
    """Whether what lies below ``limit`` is only a dependence among the columns.

    So it is if no dtype is wider, and no column is itself that small.
    """
    smallest = jnp.min(jnp.where(squares > 0, squares, jnp.inf))
    return (smallest >= limit) & (dtype == jnp.float64)


def judge(found: Spectrum, squares: Array, by_svd: bool, data_eps: float) -> tuple[Array, Array]:
    """Which eigenpairs are above the solver's noise, and which have too few digits."""
    values, power = found.pairs.values, 2 if by_svd else 1
    real = values > (16 * eps(values.dtype)) ** power * values[0]
    limit = resolution(values.dtype, data_eps) ** power * values[0]
    if by_svd:
        return real, (values < limit) & ~is_only_dependence(values.dtype, squares, limit)
    return real, (values < limit) | found.is_blurred()


def flags(found: Spectrum, moments: Moments, kept: Array, weak: Array, overflows: Array) -> Array:
    """What to report of a spectrum, of which the ``kept`` pairs are returned."""
    coarse = is_coarse(moments.means[0], moments.std(moments.counts[0]), moments.data_eps)
    status = flag(overflows, Status.OUT_OF_RANGE) | flag(coarse, Status.COARSE_COLUMN)
    status |= flag(weak, Status.UNRESOLVED) | flag(found.unfinished, Status.NOT_CONVERGED)
    return status | eigen.tie_flag(jnp.where(jnp.append(True, kept), found.values_and_next, 0))


def choose_solver(n_rows: int, n_features: int, count: int, sparse: bool = False) -> str:
    """The solver that needs the least time for ``count`` eigenpairs at this shape."""
    # A Krylov fit takes about eight passes. An accelerator forms a product so much faster
    # than it runs the small steps between passes that they pay only much later.
    block = krylov_block_size(count)
    crossover = max(6 * block, 256) if sparse else current().krylov_blocks * block
    if min(n_rows, n_features) >= crossover:
        return "krylov"
    return "covariance" if n_rows >= n_features else "gram"


def solver_for(table: Table, count: int, solver: str) -> str:
    if solver == "auto":
        return choose_solver(table.n_rows, table.n_features, count)
    if solver not in SOLVERS:
        raise ValueError(f"solver must be 'auto' or one of {SOLVERS}, got {solver!r}.")
    return solver


@jit
def by_covariance(moments: Moments, factor: Array, count: int, wanted: Any) -> Spectrum:
    return eigen.leading_spectrum(moments.scaled_scatter * factor * factor[:, None], count, wanted)


@jit
def _left_spectrum(square: Array, count: int, wanted: Any) -> Spectrum:
    found = eigen.leading_spectrum(square, min(count, len(square)), wanted)
    padded = (jnp.zeros((count, *v.shape[1:]), v.dtype).at[: len(v)].set(v) for v in found.pairs)
    return found._replace(pairs=Eigenpairs(*padded))


def _absorb(frame: Frame, triangle: Array, tile: Tile) -> Array:
    return linalg.triangle(jnp.concatenate([triangle, frame.weighted(tile)]))


@jit
def _singular_pairs(matrix: Array, count: int) -> Spectrum:
    values, axes = linalg.right_singular(matrix)
    return Spectrum.of(Eigenpairs(values**2, axes), count)


def _by_svd(table: Table, frame: Frame, count: int) -> Spectrum:
    if table.n_rows < table.n_features:
        matrix = frame.weighted(table.as_tile())
    else:
        empty: Any = np.zeros((table.n_features, table.n_features), table.dtype)
        matrix = table.fold(Partial(_absorb, frame), empty)
    return _singular_pairs(matrix, count)


def from_rows(
    table: Table, frame: Frame, count: int, wanted: Any, solver: str, tol: Any
) -> Spectrum:
    """The leading eigenpairs of ``Z' Z``, by a solver that reads the rows."""
    fixed = table.without_gradient(), lax.stop_gradient(frame)
    z = fixed[0].centred(fixed[1])
    if solver == "gram":
        left = _left_spectrum(z.gram(), count, wanted)
        found = eigen.with_axes(left, z.combine(left.pairs.vectors))
    elif solver == "svd":
        found = _by_svd(*fixed, count)
    else:
        tol = 4 * eps(table.dtype) ** 0.5 if tol is None else lax.stop_gradient(tol)
        found = z.krylov(count, tol, wanted)
    return found._replace(pairs=table.differentiable(frame, found.pairs))
