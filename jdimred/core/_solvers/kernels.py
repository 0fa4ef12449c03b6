"""Kernels, their default width, and the scores of new rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jdimred._numerics.control import in_any_member
from jdimred._numerics.products import inner, namespace, squared_lengths
from jdimred._numerics.scales import eps, reciprocal, root
from jdimred._numerics.status import Status, flag, unless_fatal
from jdimred._numerics.tables.rows import ArrayRows, Rows
from jdimred.core import moments
from jdimred.core._model import model, static
from jdimred.core._solvers.kernel_width import ordinary_variance
from jdimred.core.moments import Moments, is_coarse

KernelFunction = Callable[[Array, Array], Array]
NAMES = ("rbf", "poly", "linear", "precomputed")
MOST_EXACT_ROWS = 16384
DEFAULT_LANDMARKS = 2048
# From here on a kernel's time is in the product, not in what is done to each value.
MANY_COLUMNS = 256
# Products of rows beyond this squared length have lost the distances between near ones.
FAR = 2.0**21


@model
class Kernel:
    """A kernel with its settings. It is evaluated on rows that have been through `prepare`."""

    gamma: Array
    coef0: Array
    form: str | KernelFunction = static()
    degree: int = static()

    @property
    def is_named(self) -> bool:
        return self.form in ("rbf", "poly", "linear")

    def prepare(self, x: Array, origin: Array) -> Array:
        """Move rows to where their products neither cancel nor overflow."""
        if not self.is_named:
            return x
        moved = x - origin
        moved *= root(self.gamma)
        return moved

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
        if self.form != "rbf":
            return self.of_products(inner(a, b))
        lengths = squared_lengths(a), squared_lengths(b)

        def by_products() -> Array:
            return self.of_products(inner(a, b), *lengths)

        def mended(row: tuple[Array, Array, Array]) -> Array:
            own, length, values = row
            return lax.cond(length > FAR, lambda: _rbf_of_differences(own, b), lambda: values)

        if namespace(a, b) is np:
            return by_products()
        far = in_any_member(jnp.any(lengths[0] > FAR) & jnp.any(lengths[1] > FAR / 2))
        return lax.cond(far, lambda: lax.map(mended, (a, lengths[0], by_products())), by_products)

    def of_products(self, products: Array, *lengths: Array) -> Array:
        """A named kernel, from the products of two tables' rows and their squared lengths."""
        if self.form == "linear":
            return products
        if self.form == "poly":
            return (products + self.coef0) ** self.degree
        xp = namespace(products)
        left, right = lengths
        # The products of far rows may have overflowed.
        exponent = 2 * xp.minimum(products, 2 * FAR)
        # In NumPy these steps share one array.
        exponent -= left[:, None]
        exponent -= right
        return xp.exp(xp.where(exponent > 0, 0, exponent))

    def precision_flag(self, lengths: Array) -> Array:
        """The flag that prepared rows of these squared lengths lose digits of their kernel."""
        lossy = (lengths > eps(lengths.dtype) ** -0.5) & (lengths <= FAR)
        return flag(lossy & (self.form == "rbf"), Status.UNRESOLVED)

    def has_far_rows(self, basis: Any) -> bool:
        """Whether products alone cannot give the kernel with these prepared rows."""
        with np.errstate(over="ignore"):
            return self.form == "rbf" and bool(np.any(squared_lengths(basis) > FAR / 2))


def _rbf_of_differences(row: Array, basis: Array) -> Array:
    return jnp.exp(-squared_lengths(basis - row))


def plan(
    rows: Rows, form: str | KernelFunction, degree: int, n_landmarks: int | None
) -> tuple[Rows, int | None]:
    """Check the settings. Gives the rows to fit, and how many landmarks, if any."""
    if not callable(form) and form not in NAMES:
        raise ValueError(f"kernel must be a callable or one of {NAMES}, got {form!r}.")
    if degree < 1:
        raise ValueError(f"degree must be a positive integer, got {degree}.")
    if n_landmarks is not None and n_landmarks < 1:
        raise ValueError(f"n_landmarks must be positive, got {n_landmarks}.")
    if form != "precomputed":
        return rows, n_landmarks or (DEFAULT_LANDMARKS if rows.n_rows > MOST_EXACT_ROWS else None)
    if rows.n_rows != rows.n_features:
        shape = (rows.n_rows, rows.n_features)
        raise ValueError(f"A precomputed kernel must be square, got shape {shape}.")
    if n_landmarks is not None:
        raise ValueError("n_landmarks needs the rows themselves, not a precomputed kernel.")
    return ArrayRows(jnp.where(rows.weights != 0, rows.whole(), 0), rows.weights, rows.labels), None


def configure(
    rows: Rows,
    counts: Array,
    form: str | KernelFunction,
    gamma: ArrayLike | None,
    degree: int,
    coef0: ArrayLike,
) -> tuple[Moments, Kernel, Array, Array]:
    """The moments of the columns, the kernel, the origin to measure from, and the status.

    ``counts`` is the weight of each class. ``gamma`` defaults to one over the mean squared
    distance of the rows from their mean, or from zero if a shift changes the kernel.
    """
    columns = moments.accumulate(rows, diagonal=True)
    size = _mean_square(columns, about_mean=form in ("rbf", "linear"))
    if form == "rbf" and gamma is None:
        size = ordinary_variance(rows, counts, size)
    kernel, origin, status = _configure(columns, size, form, gamma, degree, coef0)
    return columns, kernel, origin, status


@partial(jax.jit, static_argnames="about_mean")
def _mean_square(columns: Moments, about_mean: bool) -> Array:
    variances = columns.spread(columns.counts[0]) ** 2
    return jnp.sum(variances if about_mean else variances + columns.means[0] ** 2)


@partial(jax.jit, static_argnames=("form", "degree"))
def _configure(
    columns: Moments,
    size: Array,
    form: str | KernelFunction,
    gamma: ArrayLike | None,
    degree: int,
    coef0: ArrayLike,
) -> tuple[Kernel, Array, Array]:
    dtype, mean = columns.unit.dtype, columns.means[0]
    spread, status = columns.spread(columns.counts[0]), columns.status
    if gamma is None:
        gamma = jnp.where(size > 0, reciprocal(size), 1)
        if form in ("rbf", "poly", "linear"):
            lost = (size == jnp.inf) | ((size == 0) & jnp.any(spread > 0))
            status = unless_fatal(status, flag(lost, Status.OUT_OF_RANGE))
    gamma, coef0 = jnp.asarray(gamma, dtype), jnp.asarray(coef0, dtype)
    if gamma.shape not in ((), mean.shape):
        raise ValueError(f"gamma must be a number or have shape {mean.shape}, got {gamma.shape}.")
    valid = jnp.all((gamma >= 0) & (gamma < jnp.inf)) & jnp.any(gamma > 0) & jnp.isfinite(coef0)
    origin = mean if form in ("rbf", "linear") else jnp.zeros_like(mean)
    if form == "rbf":
        # The mean of a column many widths across may lie far from all rows, and cost them digits.
        origin = jnp.where((root(gamma) * spread > 10) & (jnp.abs(mean) < 8 * spread), 0, mean)
    coarse = is_coarse(mean, spread, columns.data_eps)
    status = unless_fatal(
        status, flag(~valid, Status.BAD_SETTING) | flag(coarse, Status.COARSE_COLUMN)
    )
    return Kernel(gamma, coef0, form, degree), origin, status


def scores(fitted: Any, tile: Array, count: int | None = None) -> Array:
    """``(kernel(tile, basis) - kernel_means) @ dual_coef``, on a model's first ``count`` axes."""
    xp = namespace(tile, fitted.dual_coef)
    values = tile = xp.asarray(tile, xp.result_type(tile, fitted.dual_coef))
    if fitted.kernel.form != "precomputed":
        prepared = fitted.kernel.prepare(tile, fitted.origin)
        values = fitted.kernel(prepared, xp.asarray(fitted.basis, tile.dtype))
    # An infinite cell can give a finite kernel, which must not pass for a result.
    finite = xp.all(xp.isfinite(tile), axis=1, keepdims=True)
    z = inner(values - fitted.kernel_means, fitted.dual_coef[:, :count].T)
    return xp.where(finite, z, xp.nan)
