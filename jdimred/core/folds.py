"""Fits that leave rows out or reweight them, for little more than the cost of one."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import eigen, linalg, moments
from jdimred._numerics.arithmetic import (
    eps,
    inner,
    materialize,
    matmul,
    reciprocal,
    resolution,
    safe_sqrt,
    squared_lengths,
)
from jdimred._numerics.linalg import invert_small
from jdimred._numerics.models import Status, flag, unless_fatal
from jdimred._numerics.moments import Tile, blank, class_counts, deviations, from_sums
from jdimred._numerics.stages import jit
from jdimred._numerics.table import Frame, as_supervised, as_table, working_dtype
from jdimred.core import lda
from jdimred.core._solvers.two_tables import leading_direction
from jdimred.core._solvers.within_class import DEPENDENT
from jdimred.core.moments import Moments

_FITS_AT_ONCE = 256


@jit
def without_each(parts: Moments) -> Moments:
    """For each of a stack of moments, the moments of all the others.

    Those before it are merged with those after. Subtracting it from the total would be
    cheaper, but one outlier would then cancel every digit.
    """
    nothing = jax.tree.map(lambda leaf: jnp.zeros_like(leaf[0]), parts)

    def running(reverse: bool) -> Moments:
        def step(so_far: Moments, part: Moments) -> tuple[Moments, Moments]:
            return moments.merge(so_far, part), so_far

        return lax.scan(step, nothing, parts, reverse=reverse)[1]

    return jax.vmap(moments.merge)(running(False), running(True))


@jit
def reweighted(
    x: ArrayLike,
    y: ArrayLike | None,
    weights: ArrayLike,
    *,
    n_classes: int = 1,
    dtype: DTypeLike | None = None,
) -> tuple[Moments, Array]:
    """Stacked moments of one table under each row of ``weights`` (B, n), as in a bootstrap.

    All scatters are one product of the weights with the rows' outer products, taken about the
    average weighting's means. The second result marks those too far from it to be accurate.
    """
    stack = jnp.asarray(weights)
    table = as_table(x, y, jnp.mean(stack, axis=0), dtype)
    stack, size = stack.astype(table.dtype), table.n_features
    average = table.moments(n_classes, diagonal=True)
    first, second = np.triu_indices(size)
    position = np.zeros((size, size), np.int32)
    position[first, second] = position[second, first] = np.arange(len(first))

    def term(tile: Tile) -> tuple[Array, Array]:
        # The tile's labels are row numbers here, which find its weights as well.
        own = stack[:, tile.labels] * (tile.weights != 0)
        labels = table.labels[tile.labels]
        z = deviations(average.means, average.unit, tile._replace(labels=labels))
        z = jnp.where(tile.weights[:, None] != 0, z, 0)
        by_class = (labels[:, None] == jnp.arange(n_classes))[:, :, None] * z[:, None]
        columns = materialize(z.T)
        products = materialize(columns[first] * columns[second])
        return matmul(own, by_class.reshape(len(z), -1)), inner(own, products)

    numbered = replace(table, labels=jnp.arange(table.n_rows))  # type: ignore[type-var]
    totals, products = numbered.sum(Partial(term), width=max(len(first), n_classes * size))

    def finish(own: Array, totals: Array, products: Array) -> tuple[Moments, Array]:
        counts, _, status = class_counts(own, table.labels, n_classes)
        sums = (totals.reshape(n_classes, size), [[products[position]]])
        found = from_sums(counts, average.means, average.unit, sums, status, table.data_eps)
        return found, moments.cancellation_level(found, average.means) > 0

    return jax.vmap(finish)(stack, totals, products)


@jit
def lda_leave_one_out(
    x: ArrayLike,
    y: ArrayLike,
    *,
    n_classes: int,
    weights: ArrayLike | None = None,
    priors: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> tuple[Array, Array, Array]:
    """Each row's log posterior (n, K) under the unshrunk LDA of all other rows.

    Leaving a row out changes the scatter by rank one (Lachenbruch and Mickey, 1968). That is a
    subtraction, so the second result marks the rows for which it is not accurate, and which
    need a real refit. The third is the status of the fit to all rows.
    """
    table = as_table(x, y, weights, dtype)
    summary = table.moments(n_classes)
    model = lda.fit_moments(summary, priors=priors, shrinkage=0.0)
    own, weight = table.labels[:, None] == jnp.arange(n_classes), table.weights[:, None]
    divisor = jnp.sum(model.counts - (model.counts > 0))

    scale = reciprocal(model.within_std * jnp.sqrt(divisor))
    offsets = moments.centred_means(summary, model.priors)[2] * scale
    residuals = table.whole() - summary.means[table.labels] - summary.mean_residuals[table.labels]
    residuals = blank(residuals, table.weights) * scale
    solved = linalg.solve_semidefinite(model.within, jnp.concatenate([offsets, residuals]))[0]
    between, across = inner(solved[:n_classes], offsets), inner(solved[n_classes:], offsets)
    leverage = jnp.sum(solved[n_classes:] * residuals, axis=1, keepdims=True)

    # From a row to each class mean is its residual, plus the gap from its own class to that one.
    toward = jnp.sum(across * own, axis=1, keepdims=True) - across
    lengths = jnp.diagonal(between)
    apart = (lengths + lengths[:, None] - 2 * between)[table.labels]
    counts = model.counts - own * weight
    left = jnp.sum(counts * own, axis=1, keepdims=True)
    stretch = model.counts[table.labels][:, None] * reciprocal(left)
    slack = 1 - weight * stretch * leverage
    squares = leverage + 2 * toward + apart + weight * stretch * (leverage + toward) ** 2 / slack
    squares = jnp.where(own, stretch**2, 1) * squares * (divisor - weight)
    shares = counts if priors is None else model.priors
    log_posterior = jax.nn.log_softmax(jnp.log(shares) - squares / 2, axis=1)

    # A column with no spread inside classes is weighed by a rule that is not rank one.
    reach = jnp.max(
        jnp.abs(model.means - model.xbar), 0, initial=0, where=model.counts[:, None] > 0
    )
    separating = jnp.any(model.within_std < 1e-3 * reach)
    accurate = (slack[:, 0] > eps(table.dtype) ** 0.2) & (stretch[:, 0] > 0) & ~separating
    status = unless_fatal(model.status, flag(divisor <= table.n_features, Status.UNRESOLVED))
    return log_posterior, ~accurate & (table.weights > 0), status


def _whitened(x: Array, weights: Array) -> tuple[Array, Array]:
    """The rows with a total scatter of 1 in each direction, and whether one is nearly dependent."""
    table = as_table(x, None, weights, float)
    summary = table.moments()
    norm = reciprocal(safe_sqrt(summary.scaled_squares))
    values, vectors = eigen.all_eigenpairs(summary.scaled_scatter * norm * norm[:, None])
    is_real = values > max(DEPENDENT / 1000, 64 * eps(table.dtype))
    is_weak = jnp.any(is_real & (values < max(100 * DEPENDENT, resolution(table.dtype))))
    axes = vectors * reciprocal(safe_sqrt(is_real * values))[:, None]
    z = Frame.of(summary, norm).apply(table.as_tile())
    return inner(z, axes).astype(x.dtype), is_weak | (summary.status != 0)


@jit
def lda_relabelled(
    x: ArrayLike,
    y: ArrayLike,
    *,
    n_classes: int,
    weights: ArrayLike,
    priors: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """The held-out discriminants (P, F, R, K) of unshrunk LDA, under P labellings ``y`` (P, F, R).

    ``x`` (F, R, d) and ``weights`` (F, R) hold the rows fold by fold. The total scatter of the
    other folds does not depend on the labels. Where it is the identity, that within classes is
    ``I - B' B`` for the K weighted class means B, and so a labelling costs two products. That is a
    subtraction, so the second result marks the labellings for which it is not accurate.
    """
    weights, y = jnp.asarray(weights, working_dtype(jnp.result_type(weights))), jnp.asarray(y)
    x = jnp.where(weights[..., None] != 0, x, 0).astype(weights.dtype)
    (n_folds, _, n_features), n_orders = x.shape, len(y)
    is_in = y.reshape(n_orders, -1) == jnp.arange(n_classes)[:, None, None]
    members = materialize(is_in.astype(x.dtype).reshape(n_classes * n_orders, -1))

    def classify(sums: Array, counts: Array) -> tuple[Array, Array, Array]:
        norm = reciprocal(safe_sqrt(counts))[:, None]
        factor = sums * norm
        inverse, log_slack = invert_small(jnp.eye(n_classes, dtype=x.dtype) - inner(factor, factor))
        slopes = matmul(inverse, factor) * norm * jnp.sum(counts - (counts > 0))
        shares = (
            counts if priors is None else jnp.where(counts > 0, jnp.asarray(priors, x.dtype), 0)
        )
        offsets = jnp.log(shares) - jnp.sum(slopes * factor * norm, axis=1) / 2
        return slopes, offsets, ~(log_slack > 0.2 * math.log(eps(x.dtype)))

    def fold(index: Array) -> tuple[Array, Array]:
        own = (weights * (jnp.arange(n_folds) != index)[:, None]).ravel()
        z, is_weak = _whitened(x.reshape(-1, n_features), own)
        weighted = materialize(jnp.column_stack([z * own[:, None], own]))
        sums = matmul(members, weighted).reshape(n_classes, n_orders, -1)
        slopes, offsets, inexact = jax.vmap(classify, 1)(sums[..., :-1], sums[..., -1])
        products = inner(slopes.reshape(-1, n_features), z.reshape(x.shape)[index])
        return products.reshape(n_orders, n_classes, -1) + offsets[..., None], inexact | is_weak

    found, inexact = lax.map(fold, jnp.arange(n_folds))
    return found.transpose(1, 0, 3, 2), jnp.any(inexact, axis=0)


def lda_discriminants(model: lda.LDAModel) -> tuple[Array, Array, Array]:
    """The centre (d,), slopes (K, d) and offsets (K,) of the Bayes discriminants."""
    offsets = jnp.log(model.priors) - squared_lengths(model.centroids) / 2
    return model.xbar, inner(model.centroids, model.scalings), offsets


@jit
def pls_leave_one_out(
    x: ArrayLike,
    y: ArrayLike,
    *,
    n_components: int,
    scale: bool | str = True,
    weights: ArrayLike | None = None,
) -> tuple[Array, Array, Array]:
    """Each row's prediction (n, k, t) by the PLS of all other rows, for 1 to k components.

    It is PLS in terms of the scores alone (Rännar and others, 1994), in which all fits share their
    products with the table. The other results are as for `lda_leave_one_out`.
    """
    table = as_supervised(x, y, weights, None, columns=True).with_target()
    summary, size, weights = table.moments(diagonal=True), jnp.shape(x)[1], table.weights
    std = summary.std(1.0)
    z = Frame.of(summary, reciprocal(safe_sqrt(summary.scaled_squares))).apply(table.as_tile())
    z, total = jnp.where(weights[:, None] != 0, z, 0), summary.counts[0]
    rows, sizes = z[:, :size], [own * reciprocal(jnp.max(own)) for own in (std[:size], std[size:])]
    if not scale:
        # Only the rows' inner products matter, and fewer columns have the same.
        rows = linalg.triangle((rows * sizes[0]).T).T

    def without(row: Array) -> tuple[Array, Array]:
        own = weights * (jnp.arange(len(z)) != row)
        shares = own / jnp.sum(own)
        left = 1 - weights[row] * total / jnp.sum(own) * z[row] ** 2
        factors = reciprocal(left[:size]) if scale else jnp.ones_like(rows[0])
        units = reciprocal(safe_sqrt(left[size:])) if scale is True else sizes[1]

        def centred(columns: Array) -> Array:
            return columns - matmul(columns, shares)[..., None]

        def component(state: tuple[Array, Array], at: Array) -> Any:
            residuals, scores = state
            images = matmul(centred(residuals) * own, rows)
            mixing = leading_direction(images * safe_sqrt(factors))
            axis = matmul(mixing, images)
            raw = centred(inner((axis * factors)[None], rows)[0])
            score = raw - matmul(matmul(scores, raw * own), scores)
            lengths = [safe_sqrt(matmul(part**2, own)) for part in (raw, score)]
            score *= reciprocal(lengths[1])
            fitted = matmul(residuals, score * own)[:, None] * score
            least = jnp.minimum(lengths[1] * reciprocal(lengths[0]), jnp.linalg.norm(axis))
            return (residuals - fitted, scores.at[at].set(score)), (fitted[:, row], least)

        start = centred(z[:, size:].T) * units[:, None], jnp.zeros((n_components, len(z)), z.dtype)
        steps, least = lax.scan(component, start, jnp.arange(n_components))[1]
        found = jnp.cumsum(steps, axis=0) * reciprocal(units) + matmul(shares, z[:, size:])
        return found, ~((least.min() > resolution(z.dtype)) & (left.min() > eps(z.dtype) ** 0.2))

    found, inexact = lax.map(without, jnp.arange(len(z)), batch_size=_FITS_AT_ONCE)
    return found * std[size:] + summary.means[0, size:], inexact & (weights > 0), summary.status
