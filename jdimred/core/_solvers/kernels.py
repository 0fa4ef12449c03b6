"""Kernels and their default width."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jdimred._numerics.products import inner
from jdimred._numerics.rows import blank
from jdimred._numerics.scales import reciprocal, root
from jdimred._numerics.status import Status, flag, unless_fatal
from jdimred.core._model import model, static
from jdimred.core.moments import Moments, is_coarse

KernelFunction = Callable[[Array, Array], Array]
NAMES = ("rbf", "poly", "linear", "precomputed")


@model
class Kernel:
    """A kernel with its settings. It is evaluated on rows that have been through `prepare`."""

    gamma: Array
    coef0: Array
    form: str | KernelFunction = static()
    degree: int = static()

    def prepare(self, x: Array, origin: Array) -> Array:
        """Move rows to where their products neither cancel nor overflow."""
        if self.form in ("rbf", "poly", "linear"):
            return (x - origin) * root(self.gamma)
        return x

    def __call__(self, a: Array, b: Array) -> Array:
        """The (n, m) kernel between the rows of ``a`` and of ``b``."""
        if callable(self.form):
            values = jnp.asarray(self.form(a, b))
            if values.shape != (a.shape[0], b.shape[0]):
                raise ValueError(
                    "A callable kernel must map tables (n, d) and (m, d) to a matrix (n, m); "
                    f"for {a.shape} and {b.shape} it gave {values.shape}."
                )
            return values.astype(a.dtype)
        products = inner(a, b)
        if self.form == "linear":
            return products
        if self.form == "poly":
            return (products + self.coef0) ** self.degree
        exponent = 2 * products - jnp.sum(a**2, axis=1)[:, None] - jnp.sum(b**2, axis=1)
        return jnp.exp(jnp.where(exponent > 0, 0, exponent))


def check_form(form: str | KernelFunction, degree: int) -> None:
    if not callable(form) and form not in NAMES:
        raise ValueError(f"kernel must be a callable or one of {NAMES}, got {form!r}.")
    if degree < 1:
        raise ValueError(f"degree must be a positive integer, got {degree}.")


@partial(jax.jit, static_argnames=("form", "degree"))
def configure(
    moments: Moments,
    form: str | KernelFunction,
    gamma: ArrayLike | None,
    degree: int,
    coef0: ArrayLike,
) -> tuple[Kernel, Array, Array]:
    """The kernel for data with these moments, the origin to measure from, and the status.

    ``gamma`` defaults to one over the mean squared distance of the rows from that origin,
    which is their mean unless the kernel is changed by a shift.
    """
    dtype, mean = moments.unit.dtype, moments.means[0]
    spread = moments.spread(moments.counts[0])
    origin = mean if form in ("rbf", "linear") else jnp.zeros_like(mean)
    status = moments.status
    if gamma is None:
        size = jnp.sum(spread**2 + (mean - origin) ** 2)
        gamma = jnp.where(size > 0, reciprocal(size), 1)
        if form in ("rbf", "poly", "linear"):
            lost = (size == jnp.inf) | ((size == 0) & jnp.any(spread > 0))
            status = unless_fatal(status, flag(lost, Status.OUT_OF_RANGE))
    gamma, coef0 = jnp.asarray(gamma, dtype), jnp.asarray(coef0, dtype)
    if gamma.shape not in ((), mean.shape):
        raise ValueError(f"gamma must be a number or have shape {mean.shape}, got {gamma.shape}.")
    valid = jnp.all((gamma >= 0) & (gamma < jnp.inf)) & jnp.any(gamma > 0) & jnp.isfinite(coef0)
    coarse = is_coarse(mean, spread, moments.data_eps)
    status = unless_fatal(
        status, flag(~valid, Status.BAD_SETTING) | flag(coarse, Status.COARSE_COLUMN)
    )
    return Kernel(gamma, coef0, form, degree), origin, status


def features(kernel: Kernel, origin: Array, basis: Array, x: Array, weights: Array) -> Array:
    """The kernel between weighted rows and prepared ``basis`` rows."""
    return blank(kernel(kernel.prepare(blank(x, weights), origin), basis), weights)
