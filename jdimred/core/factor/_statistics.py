"""How well the model fits."""

import jax
import jax.numpy as jnp
from jax import Array

from jdimred._numerics.linear.cholesky import invert_small
from jdimred._numerics.products import inner, matmul
from jdimred._numerics.scales import root
from jdimred.core._solvers import uniqueness, within_class
from jdimred.core.correlation import Correlation
from jdimred.core.diagnostics import chi_square_tail
from jdimred.core.factor._model import FactorModel


def degrees_of_freedom(n_features: int, n_components: int) -> float:
    """Correlations less free parameters. The model is not identified if this is negative."""
    return ((n_features - n_components) ** 2 - n_features - n_components) / 2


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
    per_freedom = chi_square / dof if dof > 0 else chi_square * jnp.nan
    baseline = -log_determinant * effective / (size * (size - 1) / 2)
    return {
        "chi_square": chi_square,
        "dof": jnp.asarray(dof, psi.dtype),
        "rmsea": root((per_freedom - 1) / (n - 1)),
        "tli": (baseline - per_freedom) / (baseline - 1),
        "bic": chi_square - dof * jnp.log(n),
    }


@jax.jit
def p_value(model: FactorModel) -> Array:
    """The chance of so large a ``chi_square`` if this many factors are enough."""
    return chi_square_tail(model.chi_square, model.dof)
