"""Fits to rows and to moments."""

from dataclasses import replace
from functools import partial

import jax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics.products import matmul
from jdimred._numerics.tables.rows import Rows, as_rows
from jdimred.core._solvers import spectrum
from jdimred.core.moments import Moments, accumulate, of_one_class, pool
from jdimred.core.pca._gaps import fit_with_gaps
from jdimred.core.pca._model import PCAModel, finish, measured_noise, scaling


@partial(jax.jit, static_argnames="standardize")
def _frame(moments: Moments, standardize: bool) -> spectrum.Frame:
    return spectrum.Frame.of(moments, scaling(moments, standardize)[0])


@partial(jax.jit, static_argnames=("n_components", "standardize", "whiten"))
def fit_moments(
    moments: Moments,
    *,
    n_components: int | None = None,
    variance_fraction: ArrayLike | None = None,
    standardize: bool = False,
    whiten: bool = False,
    n_rows: ArrayLike | None = None,
) -> PCAModel:
    """`fit`, from the moments of the rows. Classes, if any, are pooled.

    Components that a scatter cannot resolve are zero, and flagged. ``n_rows`` bounds the rank.
    """
    if moments.is_diagonal:
        raise ValueError("PCA needs the full scatter; fit the moments with diagonal=False.")
    moments = pool(moments)
    count = spectrum.count_axes(n_components, moments.unit.shape[0])
    found = spectrum.by_covariance(moments, _frame(moments, standardize).factor, count)
    n_rows = moments.unit.shape[0] + 1 if n_rows is None else n_rows
    return finish(moments, found, n_rows, variance_fraction, standardize, whiten, "moments")[0]


@jax.jit
def to_moments(model: PCAModel) -> Moments:
    """The moments of the training rows, if no variance was left out and they had no gaps."""
    axes = model.components * model.singular_values[:, None]
    return of_one_class(model.n_samples, model.mean, model.scale, matmul(axes.T, axes))


@partial(
    jax.jit, static_argnames=("n_components", "standardize", "whiten", "solver", "missing", "dtype")
)
def fit(
    x: ArrayLike | Rows,
    *,
    n_components: int | None = None,
    variance_fraction: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    standardize: bool = False,
    whiten: bool = False,
    solver: str = "auto",
    missing: str | None = None,
    tol: ArrayLike | None = None,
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
    whiten : bool
        Have `transform` give scores of unit variance.
    solver : {"auto", "covariance", "gram", "krylov", "svd"}
        All but "svd" square the condition number, and set ``Status.UNRESOLVED`` when a
        requested component is too small for that.
    missing : None or "em"
        "em" takes NaN for a gap, and fits probabilistic PCA to the cells there are by maximum
        likelihood. It needs ``n_components``, and has no derivative.
    tol : float, optional
        The relative residual at which "krylov" stops; by default ``4 sqrt(epsilon)``. For "em",
        the relative distance left to go; by default ``sqrt(epsilon)``, and at least 1e-6.
    """
    rows = as_rows(x, None, weights, dtype)
    count = spectrum.count_axes(n_components, min(rows.n_rows, rows.n_features))
    if missing is not None:
        if missing != "em" or n_components is None or variance_fraction is not None:
            raise ValueError("missing must be None, or 'em' with a number for n_components.")
        return fit_with_gaps(rows, count, standardize, whiten, tol)
    solver = spectrum.solver_for(rows, count, solver)
    moments = accumulate(rows, diagonal=solver != "covariance")
    frame = _frame(moments, standardize)
    if solver == "covariance":
        found = spectrum.by_covariance(moments, frame.factor, count)
    else:
        found = spectrum.from_rows(rows, frame, count, solver, tol)
    fitted, cancelled = finish(
        moments, found, rows.n_present, variance_fraction, standardize, whiten, solver
    )
    if count == min(rows.n_rows, rows.n_features) and variance_fraction is None:
        return fitted

    def measure() -> tuple[Array, Array]:
        outside = spectrum.squares_outside(rows, frame, fitted.components)
        return measured_noise(fitted, moments, outside, standardize)

    noise, status = rows.rarely(cancelled, measure, (fitted.noise_variance, fitted.status))
    return replace(fitted, noise_variance=noise, status=status)
