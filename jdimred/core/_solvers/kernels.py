"""Kernels, their default width, and the scores of new rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jdimred._numerics.arithmetic import eps, inner, reciprocal, safe_sqrt, squared_lengths
from jdimred._numerics.models import Status, flag, model, static, unless_fatal
from jdimred._numerics.moments import is_coarse
from jdimred._numerics.stages import in_any_member, jit, rules_out
from jdimred._numerics.table import ArrayTable, Table, require_square
from jdimred.core._solvers.kernel_width import ordinary_variance
from jdimred.core.moments import Moments

Form = str | Callable[[Array, Array], Array]


def _unit_rows(x: Array) -> Array:
    return x * reciprocal(safe_sqrt(squared_lengths(x)))[:, None]


def _summed(term: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """The sum of a term over the columns, for each pair of rows."""
    return lax.map(lambda row: jnp.sum(term(row, b), axis=1), a)


def _chi_square(a: Array, b: Array) -> Array:
    # Negative cells have no such distance.
    return jnp.where((a < 0) | (b < 0), jnp.nan, (a - b) ** 2 * reciprocal(a + b))


# Kernels of the rows as they are, as functions of two tables and the `Kernel`.
OTHERS: dict[str, Callable[[Array, Array, Any], Array]] = {
    "cosine": lambda a, b, _: inner(_unit_rows(a), _unit_rows(b)),
    "sigmoid": lambda a, b, own: jnp.tanh(inner(a * own.gamma, b) + own.coef0),
    "laplacian": lambda a, b, own: jnp.exp(-_summed(lambda a, b: own.gamma * abs(a - b), a, b)),
    "chi2": lambda a, b, own: jnp.exp(-_summed(lambda a, b: own.gamma * _chi_square(a, b), a, b)),
    "additive_chi2": lambda a, b, _: -_summed(_chi_square, a, b),
}
NAMES = ("rbf", "poly", "linear", "precomputed", *OTHERS)
MAX_EXACT_ROWS = 16384
DEFAULT_LANDMARKS = 2048
# Products of rows beyond this squared length have lost the distances between near ones.
FAR = 2.0**21


@model
class Kernel:
    """A kernel with its settings. It is evaluated on rows that have been through `prepare`."""

    gamma: Array
    coef0: Array
    form: Form = static()
    degree: int = static()

    @property
    def is_named(self) -> bool:
        return self.form in ("rbf", "poly", "linear")

    def prepare(self, x: Array, origin: Array) -> Array:
        """Move rows to where their products neither cancel nor overflow."""
        return (x - origin) * safe_sqrt(self.gamma) if self.is_named else x

    def __call__(self, a: Array, b: Array) -> Array:
        """The (n, m) kernel between the rows of ``a`` and of ``b``."""
        if isinstance(self.form, str) and self.form in OTHERS:
            return OTHERS[self.form](a, b, self)
        if callable(self.form):
            values = jnp.asarray(self.form(a, b))
            if values.shape != (a.shape[0], b.shape[0]):
                raise ValueError(
                    "A callable kernel must map tables (n, d) and (m, d) to a matrix (n, m); "
                    f"for {a.shape} and {b.shape} it gave {values.shape}."
                )
            return values.astype(a.dtype)
        return self.blocks(a, b, [(slice(None), slice(None))])[0]

    def blocks(self, a: Array, b: Array, places: list[tuple[slice, slice]]) -> list[Array]:
        """Some blocks of the kernel, each at its rows of ``a`` and of ``b``."""
        if not self.is_named:
            return [self(a[i], b[j]) for i, j in places]
        lengths = squared_lengths(a), squared_lengths(b)

        def by_products(i: slice = slice(None), j: slice = slice(None)) -> Array:
            return self.of_products(inner(a[i], b[j]), lengths[0][i], lengths[1][j])

        def usual() -> list[Array]:
            return [by_products(*place) for place in places]

        def mended(row: tuple[Array, Array, Array]) -> Array:
            own, length, values = row
            return lax.cond(length > FAR, lambda: _rbf_of_differences(own, b), lambda: values)

        def with_far_rows() -> list[Array]:
            whole = lax.map(mended, (a, lengths[0], by_products()))
            return [whole[place] for place in places]

        far = jnp.any(lengths[0] > FAR) & jnp.any(lengths[1] > FAR / 2)
        if self.form != "rbf" or rules_out(far):
            return usual()
        return lax.cond(in_any_member(far), with_far_rows, usual)

    def of_products(self, products: Array, *lengths: Array) -> Array:
        """A named kernel, from the products of two tables' rows and their squared lengths."""
        if self.form == "linear":
            return products
        if self.form == "poly":
            return (products + self.coef0) ** self.degree
        # The products of far rows may have overflowed.
        exponent = 2 * jnp.minimum(products, 2 * FAR) - lengths[0][:, None] - lengths[1]
        return jnp.exp(jnp.where(exponent > 0, 0, exponent))

    def precision_flag(self, lengths: Array) -> Array:
        """The flag that prepared rows of these squared lengths lose digits of their kernel."""
        lossy = (lengths > eps(lengths.dtype) ** -0.5) & (lengths <= FAR)
        return flag(lossy & (self.form == "rbf"), Status.UNRESOLVED)


def _rbf_of_differences(row: Array, basis: Array) -> Array:
    return jnp.exp(-squared_lengths(basis - row))


class Plan(NamedTuple):
    """A kernel, the origin that it measures from, the moments of the columns, and the status."""

    kernel: Kernel
    origin: Array
    columns: Moments
    status: Array


def checked(table: Table, form: Form, degree: int, n_landmarks: Any) -> tuple[Table, int | None]:
    """Check the settings. Gives the rows to fit, and how many landmarks, if any."""
    if not callable(form) and form not in NAMES:
        raise ValueError(f"kernel must be a callable or one of {NAMES}, got {form!r}.")
    if degree < 1:
        raise ValueError(f"degree must be a positive integer, got {degree}.")
    if n_landmarks is not None and n_landmarks < 1:
        raise ValueError(f"n_landmarks must be positive, got {n_landmarks}.")
    if form != "precomputed":
        return table, n_landmarks or (DEFAULT_LANDMARKS if table.n_rows > MAX_EXACT_ROWS else None)
    require_square("A precomputed kernel", table.n_rows, table.n_features)
    if n_landmarks is not None:
        raise ValueError("n_landmarks needs the rows themselves, not a precomputed kernel.")
    matrix = jnp.where(table.weights != 0, table.whole(), 0)
    return ArrayTable(matrix, table.weights, table.labels), None


def configure(table: Table, counts: Array, form: Form, gamma: Any, degree: int, coef0: Any) -> Plan:
    """The kernel with its settings filled in.

    ``counts`` is the weight of each class. ``gamma`` defaults to one over the mean squared
    distance of the rows from their mean, or from zero if a shift changes the kernel.
    """
    columns = table.moments(diagonal=True)
    by_groups = form == "rbf" and gamma is None
    ordinary = ordinary_variance(table, counts, columns) if by_groups else None
    return _plan(columns, ordinary, form, gamma, degree, coef0)


@jit
def _plan(columns: Moments, within: Any, form: Form, gamma: Any, degree: int, coef0: Any) -> Plan:
    dtype, mean = columns.unit.dtype, columns.means[0]
    std, status = columns.std(columns.counts[0]), columns.status
    if gamma is None:
        size = jnp.sum(std**2 if form in ("rbf", "linear") else std**2 + mean**2)
        size = size if within is None else jnp.minimum(within, size)
        gamma = jnp.where(size > 0, reciprocal(size), 1)
        if form in ("rbf", "poly", "linear"):
            lost = (size == jnp.inf) | ((size == 0) & jnp.any(std > 0))
            status = unless_fatal(status, flag(lost, Status.OUT_OF_RANGE))
    gamma, coef0 = jnp.asarray(gamma, dtype), jnp.asarray(coef0, dtype)
    if gamma.shape not in ((), mean.shape):
        raise ValueError(f"gamma must be a number or have shape {mean.shape}, got {gamma.shape}.")
    valid = jnp.all((gamma >= 0) & (gamma < jnp.inf)) & jnp.any(gamma > 0) & jnp.isfinite(coef0)
    origin = mean if form in ("rbf", "linear") else jnp.zeros_like(mean)
    if form == "rbf":
        # The mean of a column many widths across may lie far from all rows, and cost them digits.
        origin = jnp.where((safe_sqrt(gamma) * std > 10) & (jnp.abs(mean) < 8 * std), 0, mean)
    coarse = flag(is_coarse(mean, std, columns.data_eps), Status.COARSE_COLUMN)
    status = unless_fatal(status, flag(~valid, Status.BAD_SETTING) | coarse)
    return Plan(Kernel(gamma, coef0, form, degree), origin, columns, status)


def scores(fitted: Any, tile: Array, count: int | None = None) -> Array:
    """``(kernel(tile, basis) - kernel_means) @ dual_coef``, on a model's first ``count`` axes."""
    values = tile = jnp.asarray(tile, jnp.result_type(tile, fitted.dual_coef))
    if fitted.kernel.form != "precomputed":
        prepared = fitted.kernel.prepare(tile, fitted.origin)
        values = fitted.kernel(prepared, jnp.asarray(fitted.basis, tile.dtype))
    # An infinite cell can give a finite kernel, which must not pass for a result.
    finite = jnp.all(jnp.isfinite(tile), axis=1, keepdims=True)
    z = inner(values - fitted.kernel_means, fitted.dual_coef[:, :count].T)
    return jnp.where(finite, z, jnp.nan)
