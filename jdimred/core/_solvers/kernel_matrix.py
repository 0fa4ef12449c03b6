"""A kernel on the training rows: on all pairs of them, or between them and landmarks."""

import math
from dataclasses import replace

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jdimred._numerics import linalg
from jdimred._numerics.arithmetic import (
    eps,
    inner,
    matmul,
    power_of_two,
    safe_sqrt,
    squared_lengths,
)
from jdimred._numerics.models import Status, flag
from jdimred._numerics.moments import Tile, blank, class_centres, from_sums, full_term
from jdimred._numerics.stages import jit
from jdimred._numerics.table import Table
from jdimred._numerics.tuning import current
from jdimred.core._solvers.kernels import FAR, Kernel, Plan
from jdimred.core.moments import Moments

Panels = list[Array]


def own_basis(plan: Plan, table: Table) -> tuple[Tile, Array | None]:
    """The tile for `panels`, and the prepared rows if they need not go through it.

    If `Table` form the products of the prepared rows quicker, the tile holds those instead.
    """
    limit = FAR / 2 if plan.kernel.form == "rbf" else math.inf
    suits = plan.kernel.is_named and table.n_features >= current().min_gram_columns
    found = table.with_gram(plan.origin, plan.kernel.gamma, limit) if suits else None
    if found is None:
        return table.as_tile(), None
    return Tile(found[1], table.weights, table.labels), found[0]


def panels(plan: Plan, tile: Tile, of_products: bool) -> tuple[Array, list[Array], Array]:
    """The prepared rows, the lower panels of their kernel matrix, and its status."""
    kernel, origin = plan[:2]
    x, present, columns = tile.x, tile.weights != 0, linalg.panel_spans(len(tile.x))
    if of_products:
        own = jnp.diagonal(x)
        lower = [kernel.of_products(x[s.start :, s], own[s.start :], own[s]) for s in columns]
        return x[:, :0], *_exact_diagonal(kernel, own, lower)
    if kernel.form == "precomputed":
        x = jnp.where(present & present[:, None], x, 0)
        asymmetric = jnp.abs(x - x.T) > eps(jnp.float32) ** 0.5 * jnp.max(jnp.abs(x))
        status = flag(asymmetric, Status.NOT_POSITIVE_DEFINITE)
        return x[:, :0], [x[span.start :, span] for span in columns], status
    basis = jnp.where(present[:, None], kernel.prepare(blank(x, tile.weights), origin), 0)
    lower = kernel.blocks(basis, basis, [(slice(span.start, None), span) for span in columns])
    return basis, *_exact_diagonal(kernel, squared_lengths(basis), lower)


def _exact_diagonal(kernel: Kernel, lengths: Array, lower: Panels) -> tuple[Panels, Array]:
    """The panels without rounding on their diagonal, and the flag of much rounding elsewhere."""
    if kernel.form == "rbf":
        lower = [jnp.where(jnp.eye(len(p), p.shape[1], dtype=bool), 1, p) for p in lower]
    return lower, kernel.precision_flag(lengths)


def from_panels(lower: list[Array]) -> Array:
    """The symmetric matrix whose lower panels these are."""
    if len(lower) == 1:
        return lower[0]
    size = len(lower[0])
    matrix = jnp.hstack([jnp.pad(panel, ((size - len(panel), 0), (0, 0))) for panel in lower])
    return jnp.where(jnp.tri(size, dtype=bool), matrix, matrix.T)


def panels_times(lower: list[Array], rows: Array) -> Array:
    """``rows @ K`` for the symmetric K whose lower panels these are."""
    product = jnp.zeros_like(rows)
    for span, panel in zip(linalg.panel_spans(rows.shape[1]), lower, strict=True):
        mirrored = inner(rows[:, span], panel)[:, span.stop - span.start :]
        product = product.at[:, span].add(matmul(rows[:, span.start :], panel))
        product = product.at[:, span.stop :].add(mirrored)
    return product


@jit
def _survey(plan: Plan, landmarks: Array, labels: Array, pivots: Array) -> tuple[Array, ...]:
    """The basis, its own kernel, and class centres and units of the features, read from it.

    The landmarks are a fair sample, so the kernel of all rows is evaluated only once.
    """
    kernel, origin = plan[:2]
    basis = kernel.prepare(landmarks, origin)
    own = kernel(basis, basis)
    pivots = kernel(kernel.prepare(pivots, origin), basis)
    centres, unit = class_centres(own, labels, pivots)
    return basis, own, centres, unit, plan.status | kernel.precision_flag(squared_lengths(basis))


def _features(kernel: Kernel, origin: Array, basis: Array, x: Array, weights: Array) -> Array:
    """The kernel between weighted rows and prepared ``basis`` rows."""
    return blank(kernel(kernel.prepare(blank(x, weights), origin), basis), weights)


def _feature_term(features: Partial, centres: Array, unit: Array, tile: Tile) -> object:
    return full_term(centres, unit, tile._replace(x=features(tile.x, tile.weights)))


def summarise(
    plan: Plan, table: Table, n_landmarks: int, key: Array | None, first: Array, counts: Array
) -> tuple[Array, Array, Moments]:
    """The prepared landmarks, their own kernel, and the moments of the rows' kernel with them.

    Landmarks are drawn by weight, but a heavy row only once. ``first`` and ``counts`` are each
    class's first row and total weight.
    """
    landmarks = table.sample(n_landmarks, key, once=True)
    basis, own, centres, unit, status = _survey(plan, *landmarks, table.take(first))
    values = Partial(_features, plan.kernel, plan.origin, basis)
    sums = table.sum(Partial(_feature_term, values, centres, unit), width=basis.shape[0])
    return basis, own, from_sums(counts, centres, unit, sums, status, table.data_eps)


def in_own_units(own: Array, features: Moments) -> tuple[Array, Moments, Array]:
    """The results of `summarise` over ``root**2``, and that power of two ``root``.

    The scatter holds squares of the kernel's values, which in the data's units may underflow.
    """
    root = power_of_two(safe_sqrt(jnp.max(jnp.diagonal(own))))
    names, unit = ("means", "mean_residuals", "unit"), root * root
    scaled = replace(features, **{name: getattr(features, name) / unit for name in names})
    return own / unit, scaled, root
