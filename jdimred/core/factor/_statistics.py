"""How well the model fits."""

import jax
import jax.numpy as jnp
from jax import Array

from jdimred._numerics.linear.cholesky import invert_small
from jdimred._numerics.products import inner, matmul, with_diagonal
from jdimred._numerics.scales import reciprocal, root
from jdimred.core._solvers import uniqueness, within_class
from jdimred.core.correlation import Correlation
from jdimred.core.diagnostics import chi_square_tail
from jdimred.core.factor._model import FactorModel


def degrees_of_freedom(n_features: int, n_components: int) -> float:
    """Correlations less free parameters. The model is not identified if this is negative."""
    return ((n_features - n_components) ** 2 - n_features - n_components) / 2


def _inflation(source: Correlation, residual_metric: Array, dof: float) -> Array:
    """The mean chi-square of a true model over its degrees of freedom, for pairwise correlations.

    To first order the statistic is ``n trace((P D)^2) / 2``, with P the ``residual_metric`` and D
    the errors of the correlations (Satorra and Bentler, 1994). Gaps in a column add noise to all
    its correlations together, and a pair's own count gives what is left for that one alone.
    """
    assert source.pair_counts is not None
    r, p, own = source.matrix, residual_metric, jnp.diagonal(residual_metric)
    excess = source.n_samples * reciprocal(source.pair_counts) - 1
    by_column = jnp.diagonal(excess)

    def forms(left: Array, middle: Array, right: Array) -> Array:
        return jnp.sum(matmul(left, middle) * right, axis=1)

    def moments(v: Array, m: Array) -> Array:
        """``v_i' (m * G_i) v_i``, with ``G_i`` the covariance of the errors in row i (Pearson)."""
        linear, cubic = forms(v * (1 - 2 * r**2), m * r, v), forms(v * r * (2 * r**2 - 1), m, v * r)
        return linear + (cubic + forms(v * r, m * r**2, v * r)) / 2

    ones = jnp.ones_like(r)
    shared = matmul(by_column, own * moments(ones, p) + moments(p, ones))
    alone = (
        (excess - by_column - by_column[:, None]) * (1 - r**2) ** 2 * (own * own[:, None] + p**2)
    )
    return jnp.maximum(1 + (shared + jnp.sum(alone) / 2) / max(dof, 1), 1)


def statistics(
    source: Correlation, log_determinant: Array, solution: uniqueness.Solution
) -> dict[str, Array]:
    psi, loadings = solution.uniquenesses, solution.loadings
    (size, count), n = loadings.shape, source.n_samples
    weighted = loadings.T / psi
    inverse, log_core = invert_small(jnp.eye(count, dtype=psi.dtype) + matmul(weighted, loadings))
    absorbed = jnp.sum(inverse * inner(within_class.times(source.matrix, weighted), weighted))
    discrepancy = jnp.sum(1 / psi + jnp.log(psi) - 1) - absorbed + log_core - log_determinant

    dof = degrees_of_freedom(size, count)
    effective = n - 1 - (2 * size + 5) / 6 - 2 * count / 3
    chi_square = jnp.where((effective > 0) & (dof >= 0), effective, jnp.nan)
    chi_square = chi_square * jnp.maximum(discrepancy, 0)
    statistic, baseline = chi_square, -log_determinant * effective / (size * (size - 1) / 2)
    if source.pair_counts is not None:
        core = matmul(weighted, loadings)
        core = invert_small(core + jnp.diag(jnp.diagonal(core) == 0))[0]
        metric = jnp.diag(1 / psi) - matmul(weighted.T, matmul(core, weighted))
        statistic = chi_square / _inflation(source, metric, dof)
        baseline /= jnp.sum(with_diagonal(n * reciprocal(source.pair_counts), 0)) / (size**2 - size)
    per_freedom = statistic / dof if dof > 0 else statistic * jnp.nan
    return {
        "chi_square": chi_square,
        "dof": jnp.asarray(dof, psi.dtype),
        "rmsea": root((per_freedom - 1) / (n - 1)),
        "tli": (baseline - per_freedom) / (baseline - 1),
        "bic": statistic - dof * jnp.log(n),
    }


@jax.jit
def corrected_chi_square(model: FactorModel) -> Array:
    """``chi_square``, without the noise that gaps add to it. The test and indices rest on this."""
    has_gaps = model.min_pair_count < model.n_samples
    return jnp.where(has_gaps, model.bic + model.dof * jnp.log(model.n_samples), model.chi_square)


@jax.jit
def p_value(model: FactorModel) -> Array:
    """The chance of so large a `corrected_chi_square` if this many factors are enough."""
    return chi_square_tail(jnp.maximum(corrected_chi_square(model), 0), model.dof)
