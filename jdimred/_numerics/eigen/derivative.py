"""The derivative of leading eigenpairs, whichever solver found them."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jdimred._numerics.eigen.pairs import Eigenpairs
from jdimred._numerics.linear.conjugate_gradients import conjugate_gradients
from jdimred._numerics.products import inner, matmul
from jdimred._numerics.scales import eps, reciprocal
from jdimred._numerics.status import Status, flag

_ROUNDING = 16


@jax.custom_jvp
def differentiable(operator: Partial, pairs: Eigenpairs) -> Eigenpairs:
    """Return ``pairs``, with the derivative they have as eigenpairs of ``operator``.

    It is implicit: ``dv = (value - A)^+ dA v``. Only gaps that involve a returned pair enter,
    so ties among the others do no harm; for a tie between returned pairs, see `tie_flag`.
    """
    return pairs


@differentiable.defjvp
def _implicit_derivative(
    primals: tuple[Partial, Eigenpairs], tangents: tuple[Partial, Eigenpairs]
) -> tuple[Eigenpairs, Eigenpairs]:
    operator = primals[0]
    pairs = values, vectors = differentiable(*primals)
    pushed = jax.jvp(lambda apply: apply(vectors), (operator,), (tangents[0],))[1]
    coupling = inner(pushed, vectors)
    rounding = _ROUNDING * eps(values.dtype)
    gaps = values[:, None] - values
    gaps = jnp.where(jnp.abs(gaps) > rounding * jnp.abs(values[0]), gaps, 0)
    turn = matmul(coupling * reciprocal(gaps), vectors)

    def outside(block: Array) -> Array:
        return block - matmul(inner(block, vectors), vectors)

    if vectors.shape[0] < vectors.shape[1]:
        inverse = reciprocal(jnp.where(values > rounding * values[0], values, 0))[:, None]

        def shifted(block: Array) -> Array:
            return (1 + rounding) * block - inverse * outside(operator(outside(block)))

        turn = turn + outside(conjugate_gradients(shifted, outside(pushed) * inverse))
    return pairs, Eigenpairs(jnp.diagonal(coupling), turn)


def tie_flag(values: Array) -> Array:
    """``Status.TIED`` if two descending, positive values are too close for `differentiable`."""
    tied = values[:-1] - values[1:] <= _ROUNDING * eps(values.dtype) * values[0]
    return flag(tied & (values[1:] > 0), Status.TIED)
