"""What to ask of a correlation matrix before factoring it."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaincc

from jdimred._numerics import eigen, linalg
from jdimred._numerics.arithmetic import matmul, reciprocal, safe_sqrt, with_diagonal
from jdimred._numerics.stages import cond_if_any, jit
from jdimred._numerics.tuning import current
from jdimred.core import polychoric
from jdimred.core.correlation import Correlation, fit as correlations_of, log_determinant


def chi_square_tail(statistic: Array, dof: Array) -> Array:
    """The upper tail probability, and NaN without degrees of freedom."""
    return gammaincc(jnp.where(dof > 0, dof, jnp.nan) / 2, statistic / 2)


def _inverse(matrix: Array) -> Array:
    return linalg.solve(matrix, jnp.eye(matrix.shape[0], dtype=matrix.dtype))


@jit
def vif(correlation: Correlation) -> Array:
    """Each column's variance inflation factor ``1 / (1 - R^2)`` on all the others, (d,).

    It is infinite for a constant column, and for those that take part in an exact dependence.
    All are NaN for a matrix with a negative eigenvalue.
    """
    matrix, rounding = correlation.matrix, correlation.rounding

    def by_spectrum() -> Array:
        values, vectors = eigen.all_eigenpairs(matrix)
        null = values <= rounding
        regular = matmul(reciprocal(jnp.where(null, 0, values)), vectors**2)
        # Rounding leaks a little of a null vector into each column, in step with its inflation.
        dependent = matmul(null.astype(values.dtype), vectors**2) > rounding * regular
        found = jnp.where(dependent, jnp.inf, regular)
        return jnp.where(values[-1] < -(rounding**0.5), jnp.nan, found)

    direct = jnp.diagonal(_inverse(matrix))
    found = cond_if_any(~(jnp.sum(direct) * rounding < 1), by_spectrum, direct)
    return jnp.where(jnp.isnan(correlation.scale), jnp.nan, found)


@jit
def kmo(correlation: Correlation) -> tuple[Array, Array]:
    """The Kaiser-Meyer-Olkin measure, overall and (d,) by variable; NaN if singular.

    It is the share of the squared correlations in the squared correlations and partial
    correlations together (Kaiser and Rice, 1974).
    """
    inverse = _inverse(correlation.matrix) + 0 * log_determinant(correlation)[0]
    precision = jnp.diagonal(inverse)
    partials = jnp.sum(with_diagonal(inverse**2 / precision / precision[:, None], 0), axis=0)
    plain = jnp.sum(with_diagonal(correlation.matrix**2, 0), axis=0)
    return jnp.sum(plain) / jnp.sum(plain + partials), plain / (plain + partials)


@jit
def bartlett_sphericity(correlation: Correlation) -> tuple[Array, Array, Array]:
    """Chi-square, degrees of freedom and p-value for no correlation at all; NaN if singular.

    A pairwise correlation is first shrunk to the noise that one of all rows would have.
    """
    size, counts = correlation.matrix.shape[0], correlation.pair_counts
    if counts is not None:
        shrunk = correlation.matrix * safe_sqrt((counts - 1) / (correlation.n_samples - 1))
        shrunk = with_diagonal(shrunk, jnp.diagonal(correlation.matrix))
        correlation = replace(correlation, matrix=shrunk)
    statistic = -log_determinant(correlation)[0] * (correlation.n_samples - 1 - (2 * size + 5) / 6)
    dof = jnp.asarray(size * (size - 1) / 2, statistic.dtype)
    return statistic, dof, chi_square_tail(jnp.maximum(statistic, 0), dof)


def _spectrum(matrix: Array, factors: bool) -> Array:
    if factors:
        matrix = with_diagonal(matrix, 1 - 1 / jnp.diagonal(_inverse(matrix)))
    return eigen.all_eigenpairs(matrix).values


@jit
def parallel_analysis(
    correlation: Correlation,
    key: Array,
    *,
    n_samples: int,
    n_replicates: int = 200,
    factors: bool = False,
    observed: Array | None = None,
) -> tuple[Array, Array]:
    """The eigenvalues (m,), and those (n_replicates, m) of independent normal columns.

    ``m = min(d, n_samples - 1)``. With ``factors`` the diagonal holds squared multiple
    correlations. Reference: Horn, Psychometrika 30 (1965).

    For pairwise correlations, ``observed`` (r, d) marks the cells that the rows have, and the noise
    lacks the same cells. If r is below ``n_samples``, each row stands for several. For
    polychoric correlations the noise is also cut at the same thresholds.
    """
    size, dtype = correlation.matrix.shape[0], correlation.matrix.dtype
    rank = min(size, n_samples - 1)
    if correlation.pair_counts is not None and observed is None:
        raise ValueError("Pairwise correlations need `observed`, such as ~isnan(x).")
    if factors and rank < size:
        raise ValueError("Squared multiple correlations need more rows than columns.")

    def replicate(draws: tuple[Array, Array]) -> Array:
        # Bartlett's decomposition draws the scatter itself, at a cost that does not grow with n.
        below = jnp.tril(jax.random.normal(draws[0], (size, rank), dtype), -1)
        triangle = below + jnp.eye(size, rank, dtype=dtype) * jnp.sqrt(draws[1])
        triangle = triangle / jnp.linalg.norm(triangle, axis=1, keepdims=True)
        pair = (triangle, triangle.T) if factors else (triangle.T, triangle)
        return _spectrum(matmul(*pair), factors)

    def incomplete_replicate(key: Array, observed: Array) -> Array:
        noise = jnp.where(observed, jax.random.normal(key, observed.shape, dtype), jnp.nan)
        if (cuts := correlation.thresholds) is None:
            found = correlations_of(noise, pairwise=True)
        else:
            answers = jnp.sum(noise[..., None] > cuts, axis=2, dtype=dtype)
            answers = jnp.where(observed & (cuts[:, 0] < jnp.inf), answers, noise)
            found = polychoric.fit(answers, n_levels=cuts.shape[1] + 1)
        matrix = jnp.nan_to_num(found.matrix) * (len(noise) / n_samples) ** 0.5
        return _spectrum(with_diagonal(matrix, 1), factors)[:rank]

    diagonal_key, key = jax.random.split(key)
    keys = jax.random.split(key, n_replicates)
    if observed is None:
        dofs = n_samples - 1 - jnp.arange(rank, dtype=dtype)
        squares = jax.random.chisquare(diagonal_key, dofs, (n_replicates, rank), dtype)
        at_once = min(max(current().tile_rows(size, dtype.itemsize) // rank, 1), n_replicates)
        simulated = lax.map(replicate, (keys, squares), batch_size=at_once)
    else:
        simulated = lax.map(partial(incomplete_replicate, observed=observed), keys)
    usable = log_determinant(correlation)[0] if factors else correlation.n_samples
    return _spectrum(correlation.matrix, factors)[:rank] + 0 * usable, simulated
