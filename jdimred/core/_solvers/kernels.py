"""Kernels: their default width, and their values on all pairs of rows or on landmarks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jdimred._numerics.linear import cholesky
from jdimred._numerics.products import inner, matmul
from jdimred._numerics.rows import ArrayRows, Rows, Tile, blank
from jdimred._numerics.scales import eps, reciprocal, root
from jdimred._numerics.status import Status, flag, unless_fatal
from jdimred.core import moments
from jdimred.core._model import model, static
from jdimred.core.moments import Moments, is_coarse

KernelFunction = Callable[[Array, Array], Array]
NAMES = ("rbf", "poly", "linear", "precomputed")
MOST_EXACT_ROWS = 16384
DEFAULT_LANDMARKS = 2048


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


@partial(jax.jit, static_argnames=("form", "degree"))
def configure(
    columns: Moments,
    form: str | KernelFunction,
    gamma: ArrayLike | None,
    degree: int,
    coef0: ArrayLike,
) -> tuple[Kernel, Array, Array]:
    """The kernel for data with these moments, the origin to measure from, and the status.

    ``gamma`` defaults to one over the mean squared distance of the rows from that origin,
    which is their mean unless the kernel is changed by a shift.
    """
    dtype, mean = columns.unit.dtype, columns.means[0]
    spread = columns.spread(columns.counts[0])
    origin = mean if form in ("rbf", "linear") else jnp.zeros_like(mean)
    status = columns.status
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
    coarse = is_coarse(mean, spread, columns.data_eps)
    status = unless_fatal(
        status, flag(~valid, Status.BAD_SETTING) | flag(coarse, Status.COARSE_COLUMN)
    )
    return Kernel(gamma, coef0, form, degree), origin, status


def features(kernel: Kernel, origin: Array, basis: Array, x: Array, weights: Array) -> Array:
    """The kernel between weighted rows and prepared ``basis`` rows."""
    return blank(kernel(kernel.prepare(blank(x, weights), origin), basis), weights)


def scores(fitted: Any, tile: Array, count: int | None = None) -> Array:
    """``(kernel(tile, basis) - kernel_means) @ dual_coef``, on a model's first ``count`` axes."""
    values = tile = tile.astype(jnp.result_type(tile, fitted.dual_coef))
    if fitted.kernel.form != "precomputed":
        prepared = fitted.kernel.prepare(tile, fitted.origin)
        values = fitted.kernel(prepared, fitted.basis.astype(tile.dtype))
    # An infinite cell can give a finite kernel, which must not pass for a result.
    finite = jnp.all(jnp.isfinite(tile), axis=1, keepdims=True)
    z = inner(values - fitted.kernel_means, fitted.dual_coef[:, :count].T)
    return jnp.where(finite, z, jnp.nan)


def panels(kernel: Kernel, origin: Array, tile: Tile) -> tuple[Array, list[Array], Array]:
    """The prepared rows, the lower panels of their kernel matrix, and its status."""
    x, present, columns = tile.x, tile.weights != 0, cholesky.panel_spans(len(tile.x))
    if kernel.form == "precomputed":
        x = jnp.where(present & present[:, None], x, 0)
        asymmetric = jnp.abs(x - x.T) > eps(jnp.float32) ** 0.5 * jnp.max(jnp.abs(x))
        status = flag(asymmetric, Status.NOT_POSITIVE_DEFINITE)
        return x[:, :0], [x[span.start :, span] for span in columns], status
    basis = jnp.where(present[:, None], kernel.prepare(blank(x, tile.weights), origin), 0)
    return basis, [kernel(basis[span.start :], basis[span]) for span in columns], jnp.int32(0)


def panels_times(lower: list[Array], rows: Array) -> Array:
    """``rows @ K`` for the symmetric K whose lower panels these are."""
    product = jnp.zeros_like(rows)
    for span, panel in zip(cholesky.panel_spans(rows.shape[1]), lower, strict=True):
        mirrored = inner(rows[:, span], panel)[:, span.stop - span.start :]
        product = product.at[:, span].add(matmul(rows[:, span.start :], panel))
        product = product.at[:, span.stop :].add(mirrored)
    return product


@jax.jit
def _survey(
    kernel: Kernel, origin: Array, landmarks: Array, labels: Array, pivots: Array
) -> tuple[Array, Array, Array, Array]:
    """The basis, its own kernel, and class centres and units of the features, read from it.

    The landmarks are a fair sample, so the kernel of all rows is evaluated only once.
    """
    basis = kernel.prepare(landmarks, origin)
    own = kernel(basis, basis)
    pivots = kernel(kernel.prepare(pivots, origin), basis)
    centres, unit = moments.locate_by_sample(own, labels, pivots)
    return basis, own, centres, unit


def _feature_term(features: Partial, centres: Array, unit: Array, tile: Tile) -> object:
    return moments.full_term(centres, unit, tile._replace(x=features(tile.x, tile.weights)))


def summarise(
    kernel: Kernel,
    origin: Array,
    rows: Rows,
    landmarks: tuple[Array, Array],
    first: Array,
    counts: Array,
    status: Array,
) -> tuple[Array, Array, Moments]:
    """The prepared landmarks, their own kernel, and the moments of the rows' kernel with them.

    ``first`` and ``counts`` are each class's first row and total weight.
    """
    basis, own, centres, unit = _survey(kernel, origin, *landmarks, rows.take(first))
    values = Partial(features, kernel, origin, basis)
    sums = rows.sum(Partial(_feature_term, values, centres, unit), width=basis.shape[0])
    return basis, own, moments.from_sums(counts, centres, unit, sums, status, rows.data_eps)
