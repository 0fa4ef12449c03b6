"""A kernel on the training rows: on all pairs of them, or between them and landmarks."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jdimred._numerics.linear import cholesky
from jdimred._numerics.products import inner, matmul, squared_lengths
from jdimred._numerics.sampling import capped
from jdimred._numerics.scales import eps
from jdimred._numerics.status import Status, flag
from jdimred._numerics.tables.direct import DirectRows
from jdimred._numerics.tables.rows import Rows, Tile, blank
from jdimred.core import moments
from jdimred.core._solvers.kernels import MANY_COLUMNS, Kernel
from jdimred.core.moments import Moments


def own_basis(kernel: Kernel, origin: Array, rows: Rows) -> tuple[Tile, Array | None]:
    """The tile for `panels`, and the prepared rows if they need not go through it.

    If `Rows` form the products of the prepared rows quicker, the tile holds those instead.
    """
    if not (isinstance(rows, DirectRows) and kernel.is_named and rows.n_features >= MANY_COLUMNS):
        return rows.as_tile(), None
    kernel, origin = jax.device_get((kernel, origin))
    basis, products = rows.mapped_with_gram(partial(kernel.prepare, origin=origin))
    if kernel.has_far_rows(basis):
        return rows.as_tile(), None
    return Tile(products, rows.weights, rows.labels), basis


def panels(
    kernel: Kernel, origin: Array, tile: Tile, of_products: bool
) -> tuple[Array, list[Array], Array]:
    """The prepared rows, the lower panels of their kernel matrix, and its status."""
    x, present, columns = tile.x, tile.weights != 0, cholesky.panel_spans(len(tile.x))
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
    lower = [kernel(basis[span.start :], basis[span]) for span in columns]
    return basis, *_exact_diagonal(kernel, squared_lengths(basis), lower)


def _exact_diagonal(
    kernel: Kernel, lengths: Array, lower: list[Array]
) -> tuple[list[Array], Array]:
    """The panels without rounding on their diagonal, and the flag of much rounding elsewhere."""
    if kernel.form == "rbf":
        lower = [jnp.where(jnp.eye(len(p), p.shape[1], dtype=bool), 1, p) for p in lower]
    return lower, kernel.precision_flag(lengths)


def from_panels(lower: list[Array]) -> Array:
    """The symmetric matrix whose lower panels these are."""
    if len(lower) == 1:
        return lower[0]
    size = len(lower[0])
    matrix = jnp.concatenate(
        [jnp.pad(panel, ((size - len(panel), 0), (0, 0))) for panel in lower], 1
    )
    return jnp.where(jnp.tri(size, dtype=bool), matrix, matrix.T)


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
) -> tuple[Array, Array, Array, Array, Array]:
    """The basis, its own kernel, and class centres and units of the features, read from it.

    The landmarks are a fair sample, so the kernel of all rows is evaluated only once.
    """
    basis = kernel.prepare(landmarks, origin)
    own = kernel(basis, basis)
    pivots = kernel(kernel.prepare(pivots, origin), basis)
    centres, unit = moments.locate_by_sample(own, labels, pivots)
    far = kernel.precision_flag(squared_lengths(basis))
    return basis, own, centres, unit, far


def _features(kernel: Kernel, origin: Array, basis: Array, x: Array, weights: Array) -> Array:
    """The kernel between weighted rows and prepared ``basis`` rows."""
    return blank(kernel(kernel.prepare(blank(x, weights), origin), basis), weights)


def _feature_term(features: Partial, centres: Array, unit: Array, tile: Tile) -> object:
    return moments.full_term(centres, unit, tile._replace(x=features(tile.x, tile.weights)))


def draw_landmarks(rows: Rows, count: int, key: Array | None) -> tuple[Array, Array]:
    """Rows and their labels, drawn by weight. A heavy row is drawn once, like any other."""
    return rows.sample(count, key, capped(rows.weights, count))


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
    basis, own, centres, unit, far = _survey(kernel, origin, *landmarks, rows.take(first))
    values = Partial(_features, kernel, origin, basis)
    sums = rows.sum(Partial(_feature_term, values, centres, unit), width=basis.shape[0])
    return basis, own, moments.from_sums(counts, centres, unit, sums, status | far, rows.data_eps)
