"""Principal component analysis: the leading eigenpairs of ``C = Z' W Z / (n - 1)``.

``Z`` is the centred (and optionally standardised) table, ``W`` the weights and ``n`` their sum.
Reference: Jolliffe, *Principal Component Analysis* (2002).
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import arithmetic, eigen, linalg, models
from jdimred._numerics.arithmetic import eps, inner, matmul, power_of_two, reciprocal, safe_sqrt
from jdimred._numerics.models import Status, flag, is_fatal, location, model, static, unless_fatal
from jdimred._numerics.moments import of_one_class, residual_dof
from jdimred._numerics.stages import cond_if_any, jit, staged
from jdimred._numerics.table import Frame, Table, as_rows, as_table, map_rows
from jdimred.core import columns, correlation
from jdimred.core._solvers import latent, spectrum
from jdimred.core.columns import Columns
from jdimred.core.moments import Moments, pool

# A result less than this many times its rounding has under three digits.
_FEW_DIGITS = 1024


@model
class PCAModel:
    """Principal axes. Those past ``rank`` are zero.

    Attributes
    ----------
    mean, scale : (d,)
        ``scale`` is the standard deviation under ``standardize``, and otherwise 1, over the root of
        any column weight.
    components : (k, d)
        Orthonormal rows, each with its largest entry positive.
    explained_variance, explained_variance_ratio, singular_values : (k,)
    noise_variance : float
        The variance that the components leave, over the d - rank other directions.
    n_samples : float
        The total weight.
    rank, status : int
    whitening : (d, d), optional
        Under ``whiten="zca"``, the inverse square root of the covariance within the components.
    left_out : (d,) bool, optional
        The columns of weight 0.
    score_weights, factor_correlation, principal_axes, principal_variance : optional
        After `rotate`: the rows (k, d) that give the scores; the scores' correlations; and the
        components and variances as they were. The other fields are then those of the rotated axes.
    """

    mean: Array = location()
    scale: Array
    components: Array
    explained_variance: Array
    explained_variance_ratio: Array
    singular_values: Array
    noise_variance: Array
    n_samples: Array
    rank: Array
    status: Array
    whiten: bool = static()
    allows_missing: bool = static()
    whitening: Any = None
    left_out: Any = None
    score_weights: Any = None
    factor_correlation: Any = None
    principal_axes: Any = None
    principal_variance: Any = None


@model
class _Options:
    standardize: bool = static()
    whiten: bool | str = static()
    solver: str = static()
    fraction: Any = None
    max_rank: Any = None
    n_padding: Any = None
    column_weight: Any = None
    by_evidence: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def roots(self) -> Any:
        return 1 if self.column_weight is None else safe_sqrt(self.column_weight)


def _scaling(moments: Moments, options: _Options) -> tuple[Array, Array]:
    """The factor for columns that are in the moments' units, and the unit they then share."""
    unit = moments.unit * options.roots
    if options.standardize:
        variances = moments.scaled_squares / (moments.counts[0] - 1)
        return options.roots * reciprocal(safe_sqrt(variances)), jnp.ones_like(unit[0])
    common = power_of_two(jnp.max(jnp.where(moments.scaled_squares > 0, unit, 0)))
    # A constant column's unit is arbitrary. The cap keeps its factor from overflowing.
    return jnp.minimum(unit / common, 1 / eps(common.dtype)), common


def _column_squares(moments: Moments, factor: Array) -> tuple[Array, Array]:
    """Each column's sum of squares, and that of the rounding in its cells."""
    squares = moments.scaled_squares * factor**2
    offsets = jnp.where(squares > 0, moments.means[0] / moments.unit * factor, 0)
    return squares, (squares + (moments.counts[0] - 1) * offsets**2) * (moments.data_eps / 2) ** 2


def _likeliest_rank(variances: Array, n: Array, size: Array) -> Array:
    """Minka's choice (NIPS 13, 2000), from all the variances of ``size`` columns."""
    index = jnp.arange(len(variances))
    is_column = index < size

    def evidence(k: Array) -> Array:
        kept, count, d = index < k, k.astype(n.dtype), size.astype(n.dtype)
        noise = jnp.sum(variances * (~kept & is_column)) / (d - count)
        noise = jnp.maximum(noise, eps(n.dtype) * variances[0])
        fitted, halves = jnp.where(kept, variances, noise), (d - index.astype(n.dtype)) / 2
        prior = jax.scipy.special.gammaln(halves) - halves * math.log(math.pi) - math.log(2)
        found = jnp.sum(jnp.where(kept, prior, 0) - is_column * n / 2 * jnp.log(fitted))
        found += (d * count - count * (count - 1) / 2) / 2 * math.log(2 * math.pi)
        curvature = (variances[:, None] - variances) * (1 / fitted - 1 / fitted[:, None]) * n
        pairs = kept[:, None] & (index[:, None] < index) & is_column
        found -= (jnp.sum(jnp.log(jnp.where(pairs, curvature, 1))) + count * jnp.log(n)) / 2
        return jnp.where((k > 0) & (k < size) & jnp.isfinite(found), found, -jnp.inf)

    return jnp.maximum(jnp.argmax(lax.map(evidence, index)), 1)


def _per_direction(squares: Array, moments: Moments, rank: Array, options: _Options) -> Array:
    """The noise variance that this sum of squares outside the components makes."""
    n_padding = 0 if options.n_padding is None else options.n_padding
    n_outside = (len(moments.unit) - n_padding - jnp.sum(options.roots == 0) - rank).astype(
        squares.dtype
    )
    common = _scaling(moments, options)[1]
    return squares * reciprocal(n_outside) / (moments.counts[0] - 1) * common * common


@jax.custom_jvp
def _inverse_root(covariance: Array, kept: Array, root: Array) -> Array:
    """``root``, with the derivative that it has as a function of the ``kept`` eigenvalues."""
    return root


@_inverse_root.defjvp
def _divided_differences(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Daleckii and Krein's formula. Between kept eigenvalues it divides by no gap."""
    covariance, kept, _ = primals
    values, vectors = eigen.all_eigenpairs(covariance)
    roots = kept * safe_sqrt(values)
    inverse = reciprocal(roots)
    within = -inverse * inverse[:, None] * reciprocal(roots + roots[:, None])
    across = (inverse - inverse[:, None]) * reciprocal(values - values[:, None])
    slopes = jnp.where(kept * kept[:, None] > 0, within, across)
    turned = slopes * inner(matmul(vectors, tangents[0]), vectors)
    return _inverse_root(*primals), matmul(matmul(vectors.T, turned), vectors)


def _whitening(fitted: PCAModel, moments: Moments, factor: Array, divisor: Array) -> Array:
    halves = fitted.components * reciprocal(safe_sqrt(fitted.explained_variance))[:, None]
    root = matmul(halves.T, fitted.components)
    if moments.is_diagonal:
        return root
    covariance = moments.scaled_scatter / divisor * factor * factor[:, None]
    kept = (jnp.arange(len(root)) < fitted.rank).astype(root.dtype)
    return _inverse_root(covariance, kept, lax.stop_gradient(root))


@jit
def _finish(
    moments: Moments, found: eigen.Spectrum, n_present: Any, options: _Options
) -> tuple[PCAModel, Array]:
    """Decide which eigenpairs count, and express them in the data's units.

    The noise variance is a difference. The second result says that it has lost most digits.
    """
    (values, axes), dtype = found.pairs, moments.unit.dtype
    standardize, solver = options.standardize, options.solver
    divisor, status = residual_dof(moments.counts, moments.status, 1)
    mean, std = moments.means[0], moments.std(divisor)
    factor, common = _scaling(moments, options)
    squares, cell_noise = _column_squares(moments, factor)
    total = jnp.sum(squares)

    # Centring costs a dimension, and so does each constant column.
    full_rank = jnp.minimum(n_present - 1, jnp.sum(std * options.roots > 0))
    wanted = spectrum.within_rank(values, full_rank, options.max_rank)
    if options.fraction is not None:
        within, flags = spectrum.within_fraction(values, total, options.fraction)
        wanted, status = wanted & within, status | flags
    # An axis is noise below the solver's rounding, or below that of the cells it combines.
    real, unresolved = spectrum.judge(found, squares, solver == "svd", moments.data_eps)
    kept = wanted & real & (values > matmul(axes**2, cell_noise))
    if solver == "moments":
        # They leave no rows to refit from.
        kept &= values >= arithmetic.resolution(dtype, moments.data_eps) * values[0]
    if options.by_evidence:
        variances = lax.stop_gradient(jnp.where(kept, values, 0) / total)
        kept &= jnp.cumsum(kept) <= _likeliest_rank(variances, moments.counts[0], full_rank)
    rank = jnp.sum(kept, dtype=jnp.int32)
    # A coarse column can make one axis noise although a later one is not.
    source = jnp.searchsorted(jnp.cumsum(kept), jnp.arange(1, kept.size + 1), method="compare_all")
    values = values.at[source].get(mode="fill", fill_value=0)
    axes = axes.at[source].get(mode="fill", fill_value=0)

    variance = values / divisor * common * common
    representable = (values == 0) | ((variance >= jnp.finfo(dtype).tiny) & (variance < jnp.inf))
    rest, leaves_some = total - jnp.sum(values), rank < full_rank
    rest = jnp.where(leaves_some & (rest > 16 * eps(dtype) * total), rest, 0)
    lost = leaves_some & (rest < _FEW_DIGITS * eps(dtype) * total) & (solver == "moments")
    flags = spectrum.flags(found, moments, kept, (wanted & unresolved) | lost, ~representable)
    status, left_out = unless_fatal(status, flags), None
    scale = jnp.where((std > 0) & standardize, std, 1)
    if (given := options.column_weight) is not None:
        status |= flag(~((given >= 0) & (given < jnp.inf)), Status.BAD_SETTING)
        left_out = given == 0
        scale, mean = jnp.where(left_out, 1, scale * reciprocal(options.roots)), mean * ~left_out
    fitted = PCAModel(
        mean=mean,
        scale=scale,
        components=axes * eigen.signs(axes, moments.data_eps)[:, None],
        explained_variance=variance,
        explained_variance_ratio=values * reciprocal(total),
        singular_values=safe_sqrt(values) * common,
        noise_variance=_per_direction(rest, moments, rank, options),
        n_samples=moments.counts[0],
        rank=rank,
        status=status,
        whiten=bool(options.whiten),
        allows_missing=False,
        left_out=left_out,
    )
    if options.whiten == "zca":
        fitted = replace(fitted, whitening=_whitening(fitted, moments, factor * common, divisor))
    cancelled = leaves_some & (rest < 4 * eps(dtype) ** 0.5 * total) & ~is_fatal(status)
    # If every axis was asked for, what is left is noise already.
    cancelled &= (jnp.sum(wanted) < full_rank) | (
        options.fraction is not None or options.by_evidence
    )
    return models.nan_if_fatal(fitted), cancelled


@jit
def _measured_noise(
    fitted: PCAModel, moments: Moments, outside: Array, options: _Options
) -> tuple[Array, Array]:
    """The noise variance and the status, given the rows' squares ``outside`` the components."""
    factor = _scaling(moments, options)[0]
    squares, cell_noise = _column_squares(moments, factor)
    rounding = eps(outside.dtype) ** 2 * jnp.sum(squares)
    in_cells = matmul(1 - jnp.sum(fitted.components**2, axis=0), cell_noise)
    real = outside > 16 * (16 * rounding + in_cells)
    limit = _FEW_DIGITS**2 * rounding
    lost = (outside < limit) & ~spectrum.is_only_dependence(outside.dtype, squares, limit)
    noise = _per_direction(jnp.where(real, outside, 0), moments, fitted.rank, options)
    return noise, fitted.status | flag(lost, Status.UNRESOLVED)


@jit
def _frame(moments: Moments, options: _Options) -> Frame:
    return Frame.of(moments, _scaling(moments, options)[0])


@jit
def _of_scatter(
    moments: Moments, count: int, n_present: Any, options: _Options
) -> tuple[PCAModel, Array]:
    factor = _scaling(moments, options)[0]
    found = spectrum.by_covariance(moments, factor, count, options.max_rank)
    return _finish(moments, found, n_present, options)


def _finished(fitted: PCAModel, rotation: str | None) -> PCAModel:
    return fitted if rotation is None else rotate(fitted, rotation)


def _weighted(options: _Options, weight: Any, shape: tuple[int, ...], dtype: Any) -> _Options:
    if weight is not None and jnp.shape(weight) != shape:
        raise ValueError(f"column_weight must have shape {shape}, got {jnp.shape(weight)}.")
    return options if weight is None else replace(options, column_weight=jnp.asarray(weight, dtype))


@jit
def fit_moments(
    moments: Moments,
    *,
    n_components: int | None = None,
    variance_fraction: ArrayLike | None = None,
    standardize: bool = False,
    whiten: bool | str = False,
    column_weight: ArrayLike | None = None,
    rotation: str | None = None,
    by_evidence: bool = False,
    n_rows: ArrayLike | None = None,
    max_rank: ArrayLike | None = None,
    n_padding: ArrayLike | None = None,
) -> PCAModel:
    """`fit`, from the moments of the rows. Classes, if any, are pooled.

    Components that a scatter cannot resolve are zero, and flagged. ``n_rows`` bounds the rank.
    """
    if moments.is_diagonal:
        raise ValueError("PCA needs the full scatter; fit the moments with diagonal=False.")
    moments = pool(moments)
    count = spectrum.count_axes(n_components, moments.unit.shape[0], max_rank)

    n_rows = moments.unit.shape[0] + 1 if n_rows is None else n_rows
    options = _Options(standardize, whiten, "moments", variance_fraction, max_rank, n_padding)
    options = _weighted(
        replace(options, by_evidence=by_evidence),
        column_weight,
        moments.unit.shape,
        moments.unit.dtype,
    )
    return _finished(_of_scatter(moments, count, n_rows, options)[0], rotation)


@jit
def rotate(model: PCAModel, method: str = "varimax") -> PCAModel:
    """The model whose loadings are rotated by `jdimred.core.rotation.rotate`.

    Its scores have unit variance.
    """
    # It loads optax, which takes as long as all of jdimred.
    from jdimred.core import rotation

    unit = power_of_two(safe_sqrt(model.explained_variance[0]))
    found = rotation.rotate(loadings(model) / unit, method=method)
    std, variance = safe_sqrt(model.explained_variance), found.factor_variance * unit * unit
    shares = variance * reciprocal(model.explained_variance[0]) * model.explained_variance_ratio[0]
    return replace(
        model,
        components=found.loadings.T * reciprocal(safe_sqrt(found.factor_variance))[:, None],
        explained_variance=variance,
        explained_variance_ratio=shares,
        singular_values=safe_sqrt(variance * (model.n_samples - 1)),
        status=unless_fatal(model.status, found.status),
        whiten=True,
        score_weights=matmul(found.matrix.T * reciprocal(std), model.components),
        factor_correlation=found.factor_correlation,
        principal_axes=model.components,
        principal_variance=model.explained_variance,
    )


def _principal(model: PCAModel) -> PCAModel:
    """With the components and variances that it had before any rotation."""
    if model.principal_axes is None:
        return model
    return replace(
        model, components=model.principal_axes, explained_variance=model.principal_variance
    )


@partial(jit, forwards_to=fit_moments)
def fit_correlation(
    matrix: ArrayLike, n_samples: ArrayLike, *, dtype: DTypeLike | None = None, **settings: Any
) -> PCAModel:
    """`fit_moments`, from the correlation or covariance ``matrix`` (d, d) of ``n_samples`` rows."""
    given = correlation.from_matrix(matrix, n_samples, dtype=dtype)
    scatter = given.matrix * (given.n_samples - 1)
    moments = of_one_class(given.n_samples, given.mean, given.scale, scatter)
    return fit_moments(replace(moments, status=given.status), **settings)


def _n_columns(model: PCAModel) -> Any:
    return len(model.mean) if model.left_out is None else jnp.sum(~model.left_out)


@jit
def truncate(model: PCAModel, count: ArrayLike) -> PCAModel:
    """The model of the first ``count`` components. The others become zero, and count as noise."""
    kept, size = jnp.arange(len(model.components)) < count, _n_columns(model)
    rank, dtype = jnp.minimum(model.rank, count).astype(jnp.int32), model.mean.dtype
    rest = model.noise_variance * (size - model.rank) + jnp.sum(~kept * model.explained_variance)
    noise = rest * reciprocal((size - rank).astype(dtype))
    return replace(spectrum.first_axes(model, kept), noise_variance=noise, rank=rank)


@jit
def to_moments(model: PCAModel) -> Moments:
    """The moments of the training rows, if they were complete and no variance was left out."""
    axes = loadings(_principal(model)).T * safe_sqrt(model.n_samples - 1)
    return of_one_class(model.n_samples, model.mean, model.scale, matmul(axes.T, axes))


@staged
def fit(
    x: ArrayLike | Table,
    *,
    n_components: int | None = None,
    variance_fraction: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    standardize: bool = False,
    whiten: bool | str = False,
    column_weight: ArrayLike | None = None,
    rotation: str | None = None,
    by_evidence: bool = False,
    solver: str = "auto",
    missing: str | None = None,
    tol: ArrayLike | None = None,
    max_rank: ArrayLike | None = None,
    n_padding: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> PCAModel:
    """Find the principal axes of a table.

    Parameters
    ----------
    x : (n, d)
    n_components : int, optional
        ``min(n, d)`` by default.
    variance_fraction : float, optional
        Keep the fewest axes that explain this share of the variance, and zero the others.
    standardize : bool
        Analyse the correlation matrix, so that the columns' units do not matter.
    whiten : bool or "zca"
        Have `transform` give scores of unit variance. "zca" turns them back onto the columns, and
        of tall data has a derivative even where components tie.
    column_weight : (d,), optional
        Multiplies each column's variance. A column of weight 0 is absent, even if it holds NaN.
    by_evidence : bool
        Keep as many axes as Minka's approximation of the evidence favours. It needs them all.
    rotation : str, optional
        The ``method`` of `rotate`.
    solver : {"auto", "covariance", "gram", "krylov", "svd"}
        All but "svd" square the condition number, and set ``Status.UNRESOLVED`` when a
        requested component is too small for that.
    missing : None or "em"
        "em" takes NaN for a missing value, and fits probabilistic PCA to the cells there are by
        maximum likelihood. It needs ``n_components``, and has no derivative.
    tol : float, optional
        The relative residual at which "krylov" stops; by default ``4 sqrt(epsilon)``. For "em",
        the relative distance left to go; by default ``sqrt(epsilon)``, and at least 1e-6.
    max_rank, n_padding : int, optional
        Zero the axes past ``max_rank``, and take ``n_padding`` columns of zeros to be absent. Both
        are traced, so that one program serves many sizes. Not for "em".

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> model = core.pca.fit(X, n_components=2)
    >>> core.pca.transform(model, X).shape
    (150, 2)
    """
    table = as_table(x, None, weights, dtype)
    count = spectrum.count_axes(n_components, min(table.n_rows, table.n_features), max_rank)
    options = _Options(standardize, whiten, "em", variance_fraction, max_rank, n_padding)
    options = _weighted(
        replace(options, by_evidence=by_evidence), column_weight, (table.n_features,), table.dtype
    )
    if column_weight is not None:
        table = table.without_columns(options.column_weight == 0)
    if missing is not None:
        if max_rank is not None or n_padding is not None or whiten == "zca":
            raise ValueError("missing='em' takes no max_rank, n_padding or whiten='zca'.")
        if missing != "em" or n_components is None or variance_fraction is not None:
            raise ValueError("missing must be None, or 'em' with a number for n_components.")
        return _finished(_fit_incomplete(table, count, options, tol), rotation)
    is_tall_zca = whiten == "zca" and solver == "auto" and table.n_rows >= table.n_features
    solver = "covariance" if is_tall_zca else spectrum.solver_for(table, count, solver)
    moments = table.moments(diagonal=solver != "covariance")
    options = replace(options, solver=solver)
    if solver == "covariance":
        fitted, cancelled = _of_scatter(moments, count, table.n_present, options)
    else:
        found = spectrum.from_rows(table, _frame(moments, options), count, max_rank, solver, tol)
        fitted, cancelled = _finish(moments, found, table.n_present, options)
    if (
        count == min(table.n_rows, table.n_features)
        and variance_fraction is max_rank is None
        and not by_evidence
    ):
        return _finished(fitted, rotation)

    def measure() -> tuple[Array, Array]:
        outside = table.squares_outside(_frame(moments, options), fitted.components)
        return _measured_noise(fitted, moments, outside, options)

    noise, status = cond_if_any(cancelled, measure, (fitted.noise_variance, fitted.status))
    return _finished(replace(fitted, noise_variance=noise, status=status), rotation)


@jit
def _completed(found: Columns, weights: Array, options: _Options) -> tuple[Moments, Frame, Array]:
    """Moments that give each column its observed spread, their frame, and its observed squares."""
    total = jnp.sum(weights)
    squares = found.scaled_squares * reciprocal(found.counts) * total
    status = unless_fatal(found.status, flag(found.counts == 0, Status.TOO_LITTLE_WEIGHT))
    parts = (found.means[None], found.mean_residuals[None], found.unit, squares)
    moments = Moments(total[None], *parts, status, found.data_eps)
    factor = _scaling(moments, options)[0] * (squares > 0)
    return moments, Frame.of(moments, factor), jnp.sum(found.scaled_squares * factor**2)


@jit
def _finish_em(
    moments: Moments, frame: Frame, solved: Any, n_present: Any, options: _Options
) -> PCAModel:
    found, unfinished = solved
    lengths, axes = linalg.right_singular(found.loadings.T)
    total, noise = moments.counts[0], found.noise**2
    pairs = eigen.Eigenpairs((lengths**2 + noise) * total, axes)
    leading = eigen.Spectrum(pairs, 0 * noise, unfinished)
    fitted = _finish(moments, leading, n_present, options)[0]
    # The variance is that of the model, not of the cells that happen to be there.
    noise *= total / (total - 1) * _scaling(moments, options)[1] ** 2
    variance = fitted.explained_variance
    outside = jnp.sum(frame.factor > 0, dtype=noise.dtype) - fitted.rank
    limit = arithmetic.resolution(noise.dtype) * variance[0]
    variances = (moments.std(total) / fitted.scale) ** 2
    lost = (noise < limit) & ~spectrum.is_only_dependence(noise.dtype, variances, limit)
    return replace(
        fitted,
        mean=fitted.mean + found.mean * reciprocal(frame.factor) * frame.unit,
        explained_variance_ratio=variance * reciprocal(jnp.sum(variance) + outside * noise),
        noise_variance=jnp.where(is_fatal(fitted.status), jnp.nan, noise),
        status=unless_fatal(fitted.status, flag(lost, Status.UNRESOLVED)),
        allows_missing=True,
    )


def _fit_incomplete(table: Table, count: int, options: _Options, tol: Any) -> PCAModel:
    found = columns.of_rows(table, skip_nan=True)
    moments, frame, total = _completed(found, table.weights, options)
    tol = max(eps(table.dtype) ** 0.5, 1e-6) if tol is None else tol
    solved = latent.fit_by_em(table, frame, total, count, tol)
    return _finish_em(moments, frame, solved, table.n_present, options)


def _map(model: PCAModel, function: Callable[[Array], Array], x: ArrayLike) -> Array:
    x = as_rows(x, len(model.mean))
    if model.left_out is not None:
        x = jnp.where(model.left_out, jnp.nan if model.allows_missing else 0, x)
    if not model.allows_missing:
        return map_rows(function, x)
    width = len(model.components) ** 2
    return map_rows(lambda tile: latent.unless_empty(function(tile), tile), x, width)


def _as_latent(model: PCAModel, tile: Array) -> tuple[Array, Array, Array, Array]:
    """The arguments of `latent.posterior`."""
    seen, noise, model = ~jnp.isnan(tile), model.noise_variance, _principal(model)
    loadings = model.components.T * safe_sqrt(model.explained_variance - noise)
    z = jnp.where(seen, (tile - model.mean) / model.scale, 0)
    return z, seen, loadings, jnp.full_like(model.mean, noise)


def _filled(model: PCAModel, tile: Array) -> Array:
    if not model.allows_missing:
        return tile
    _, seen, loadings, _ = given = _as_latent(model, tile)
    expected = inner(latent.posterior(*given).scores, loadings) * model.scale + model.mean
    return jnp.where(seen, tile, expected)


def projection(model: PCAModel) -> tuple[Array, Array]:
    """The ``centre`` (d,) and ``axes`` (k, d) with which `transform` is ``(x - centre) axes'``."""
    if (own := model.score_weights if model.whitening is None else model.whitening) is not None:
        return model.mean, own / model.scale
    axes = model.components / model.scale
    if model.whiten:
        variance = model.explained_variance
        axes = axes / (variance + (variance == 0))[:, None] ** 0.5
    return model.mean, axes


@jit
def transform(model: PCAModel, x: ArrayLike) -> Array:
    """The scores (n, k) of ``x`` (n, d)."""
    centre, axes = projection(model)
    return _map(model, lambda tile: inner(_filled(model, tile) - centre, axes), x)


@jit
def impute(model: PCAModel, x: ArrayLike) -> Array:
    """``x`` (n, d) with each NaN at its expected value, for a model fitted with ``missing``."""
    width = len(model.components) ** 2
    return map_rows(partial(_filled, model), as_rows(x, len(model.mean)), width)


@jit
def inverse_transform(model: PCAModel, z: ArrayLike) -> Array:
    """The rows (n, d) in the span of the components that have scores ``z`` (n, k)."""
    axes = loadings(model).T if model.whiten else model.components
    axes = axes if model.whitening is None else matmul(model.components.T, axes)
    return matmul(as_rows(z, axes.shape[0]), axes * model.scale) + model.mean


@jit
def loadings(model: PCAModel) -> Array:
    """Components times their standard deviations, (d, k).

    Under ``standardize`` these are the correlations of the variables with the scores.
    """
    return model.components.T * safe_sqrt(model.explained_variance)


def _with_noise(model: PCAModel, of_variance: Callable[[Array], Array]) -> Array:
    """A function of the covariance under probabilistic PCA, of the scaled columns."""
    model, outside = _principal(model), of_variance(model.noise_variance)
    excess = of_variance(model.explained_variance) - outside
    within = matmul(model.components.T * excess, model.components)
    return within + jnp.diag(jnp.full_like(model.mean, outside))


@jit
def covariance(model: PCAModel) -> Array:
    """That (d, d) under probabilistic PCA, in the data's units."""
    return _with_noise(model, jnp.positive) * model.scale * model.scale[:, None]


@jit
def precision(model: PCAModel) -> Array:
    """The inverse of `covariance`; if that is singular, within the components."""
    return _with_noise(model, reciprocal) / model.scale / model.scale[:, None]


def _split(model: PCAModel, tile: Array) -> tuple[Array, Array]:
    """The standardised scores, and what the components leave of each cell."""
    z, model = (_filled(model, tile) - model.mean) / model.scale, _principal(model)
    scores = inner(z, model.components)
    std = safe_sqrt(model.explained_variance)
    return scores * reciprocal(std), z - matmul(scores, model.components)


def _distances(model: PCAModel, tile: Array) -> list[Array]:
    return [matmul(part**2, jnp.ones_like(part[0])) for part in _split(model, tile)]


@jit
def t_squared_contributions(model: PCAModel, x: ArrayLike) -> Array:
    """Each variable's part (n, d) of `t_squared`: the complete decomposition, never negative."""
    axes = _principal(model).components
    return _map(model, lambda tile: matmul(_split(model, tile)[0], axes) ** 2, x)


@jit
def residual_contributions(model: PCAModel, x: ArrayLike) -> Array:
    """Each variable's part (n, d) of `residual`."""
    return _map(model, lambda tile: _split(model, tile)[1] ** 2, x)


@jit
def t_squared(model: PCAModel, x: ArrayLike) -> Array:
    """Hotelling's T-squared (n,): the squared scores over their variances, summed."""
    return _map(model, lambda tile: _distances(model, tile)[0], x)


@jit
def residual(model: PCAModel, x: ArrayLike) -> Array:
    """The squared distance (n,) of each row from the span of the components: Q, or SPE."""
    return _map(model, lambda tile: _distances(model, tile)[1], x)


@jit
def score_samples(model: PCAModel, x: ArrayLike) -> Array:
    """The log likelihood (n,) of each row under probabilistic PCA (Tipping and Bishop, 1999).

    Outside the components the variance is ``noise_variance``. If that is zero, it is the
    likelihood within their span, and -inf for a row outside it. With missing values it is that of
    the cells there are.
    """
    variances, noise = _principal(model).explained_variance, model.noise_variance
    n_outside = jnp.where(noise > 0, _n_columns(model) - model.rank, 0).astype(noise.dtype)
    constant = jnp.sum(jnp.log(jnp.where(variances == 0, 1, variances)))
    constant += n_outside * jnp.log(jnp.where(noise > 0, noise, 1))
    constant += 2 * jnp.sum(jnp.log(model.scale)) + (model.rank + n_outside) * math.log(2 * math.pi)

    # The rows may have been stored in float32, whatever they are now.
    rounding = 1024 * eps(jnp.float32) * jnp.sum(variances)
    cell_rounding = 256 * eps(jnp.float32) ** 2 * jnp.sum((model.mean / model.scale) ** 2)

    def log_likelihood(tile: Array) -> Array:
        if model.allows_missing:
            given = _as_latent(model, tile)
            return latent.log_likelihood(*given, model.scale, latent.posterior(*given))
        within, outside = _distances(model, tile)
        impossible = (noise == 0) & (outside > rounding * (1 + within) + cell_rounding)
        logs = -(within + outside * reciprocal(noise) + constant) / 2
        return jnp.where(impossible, -jnp.inf, logs)

    return _map(model, log_likelihood, x)
