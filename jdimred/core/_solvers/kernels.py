"""Kernels, their default width, and the scores of new rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jdimred._numerics.products import inner, matmul, namespace, squared_lengths
from jdimred._numerics.scales import eps, reciprocal, root
from jdimred._numerics.status import Status, flag, unless_fatal
from jdimred._numerics.tables.rows import ArrayRows, Rows
from jdimred.core import moments
from jdimred.core._model import model, static
from jdimred.core.moments import Moments, is_coarse

KernelFunction = Callable[[Array, Array], Array]
NAMES = ("rbf", "poly", "linear", "precomputed")
MOST_EXACT_ROWS = 16384
DEFAULT_LANDMARKS = 2048
# From here on a kernel's time is in the product, not in what is done to each value.
MANY_COLUMNS = 256
_MOST_ROUNDING = 1e-3
_SAMPLE_ROWS = 64
_WILD_DISTANCE = 10
_WILD_VARIANCE = 50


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
        lengths = (squared_lengths(a), squared_lengths(b)) if self.form == "rbf" else ()
        return self.of_products(inner(a, b), *lengths)

    def of_products(self, products: Array, *lengths: Array) -> Array:
        """A named kernel, from the products of two tables' rows and their squared lengths."""
        if self.form == "linear":
            return products
        if self.form == "poly":
            return (products + self.coef0) ** self.degree
        xp = namespace(products)
        # A far row is like no other. Its products may even have overflowed.
        left, right = (xp.where(_is_far(own), xp.inf, own) for own in lengths)
        exponent = 2 * xp.minimum(products, 1 / eps(products.dtype) ** 2)
        # In NumPy these steps share one array.
        exponent -= left[:, None]
        exponent -= right
        return xp.exp(xp.where(exponent > 0, 0, exponent))

    def precision_flag(self, lengths: Array) -> Array:
        """The flag that prepared rows of these squared lengths lose digits of their kernel."""
        lossy = lengths * eps(lengths.dtype) > _MOST_ROUNDING
        return flag(lossy & (self.form == "rbf"), Status.UNRESOLVED)


def _is_far(lengths: Array) -> Array:
    """Which rows are too far out to compare. float32 tries longer, as a refit can follow."""
    return lengths * eps(lengths.dtype) > (_MOST_ROUNDING if lengths.dtype.itemsize > 4 else 0.25)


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


def _ordinary(sample: Array, mean: Array, variance: Array) -> tuple[Array, Array]:
    """The mean and total variance, or those of a sample's ordinary rows if wild ones dominate."""

    def squares_from(point: Array) -> Array:
        return squared_lengths(sample - point)

    middle = jnp.argsort(squares_from(mean))[len(sample) // 2]
    squares = lax.stop_gradient(squares_from(sample[middle]))
    ordinary = squares <= _WILD_DISTANCE * jnp.sort(squares)[len(sample) * 9 // 10]
    shares = ordinary.astype(sample.dtype) / jnp.sum(ordinary, dtype=sample.dtype)
    offsets = jnp.where(ordinary[:, None], sample - sample[middle], 0)
    step = matmul(shares, offsets)
    own = matmul(shares, squared_lengths(offsets - step))
    wild = (own > 0) & (variance > _WILD_VARIANCE * own)
    return jnp.where(wild, sample[middle] + step, mean), jnp.where(wild, own, variance)


def configure(
    rows: Rows, form: str | KernelFunction, gamma: ArrayLike | None, degree: int, coef0: ArrayLike
) -> tuple[Moments, Kernel, Array, Array]:
    """The moments of the columns, the kernel, the origin to measure from, and the status."""
    columns = moments.accumulate(rows, diagonal=True)
    sample = rows.glance(_SAMPLE_ROWS)[0] if form == "rbf" else None
    kernel, origin, status = _configure(columns, sample, form, gamma, degree, coef0)
    return columns, kernel, origin, status


@partial(jax.jit, static_argnames=("form", "degree"))
def _configure(
    columns: Moments,
    sample: Array | None,
    form: str | KernelFunction,
    gamma: ArrayLike | None,
    degree: int,
    coef0: ArrayLike,
) -> tuple[Kernel, Array, Array]:
    """``gamma`` defaults to one over the mean squared distance of the rows from the origin.

    That is their mean, unless the kernel is changed by a shift.
    """
    dtype, mean = columns.unit.dtype, columns.means[0]
    spread = columns.spread(columns.counts[0])
    origin = mean if form in ("rbf", "linear") else jnp.zeros_like(mean)
    status = columns.status
    size = jnp.sum(spread**2 + (mean - origin) ** 2)
    if sample is not None:
        origin, size = _ordinary(sample, origin, size)
    if gamma is None:
        gamma = jnp.where(size > 0, reciprocal(size), 1)
        if form in ("rbf", "poly", "linear"):
            lost = (size == jnp.inf) | ((size == 0) & jnp.any(spread > 0))
            status = unless_fatal(status, flag(lost, Status.OUT_OF_RANGE))
    gamma, coef0 = jnp.asarray(gamma, dtype), jnp.asarray(coef0, dtype)
    if gamma.shape not in ((), mean.shape):
        raise ValueError(f"gamma must be a number or have shape {mean.shape}, got {gamma.shape}.")
    valid = jnp.all((gamma >= 0) & (gamma < jnp.inf)) & jnp.any(gamma > 0) & jnp.isfinite(coef0)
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
