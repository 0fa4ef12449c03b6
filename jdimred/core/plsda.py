"""PLS discriminant analysis: partial least squares on class indicators, then LDA of the scores.

Reference: Barker and Rayens, Journal of Chemometrics 17 (2003).
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import linalg
from jdimred._numerics.arithmetic import inner, matmul, reciprocal, resolution, safe_sqrt
from jdimred._numerics.models import Status, flag, model, nan_if_fatal, unless_fatal
from jdimred._numerics.moments import Moments, centred_means, pool
from jdimred._numerics.stages import jit, staged
from jdimred._numerics.table import Residuals, Table, as_table
from jdimred.core import _bayes, pls
from jdimred.core._solvers import discriminant, two_tables, within_class


@model
class PLSDAModel(pls.PLSModel):
    """A `PLSModel` of class indicators, with ``counts``, ``priors`` and ``centroids`` (K, k)."""

    counts: Array
    priors: Array
    centroids: Array

    def within_factor(self) -> Array:
        """The Cholesky factor of the scatter within classes, of scores whose total scatter is 1."""
        shares = self.counts / (jnp.sum(self.counts) - 1)
        between = self.centroids * reciprocal(self.score_std) * safe_sqrt(shares)[:, None]
        total = jnp.eye(self.n_components, dtype=shares.dtype)
        return linalg.cholesky(
            total * (1 + resolution(shares.dtype) / 16) - matmul(between.T, between)
        )

    def spherical(self) -> tuple[Callable[[Array], Array], Array, tuple[int, int]]:
        ratio = jnp.sum(self.counts - (self.counts > 0)) / (jnp.sum(self.counts) - 1)
        scales = jnp.diag(reciprocal(self.score_std)) * safe_sqrt(ratio)
        whitening, (centre, axes) = linalg.forward(self.within_factor(), scales), projection(self)
        axes, centroids = matmul(whitening.T, axes), matmul(self.centroids, whitening)
        return lambda tile: inner(tile - centre, axes), centroids, (len(centre), 0)


decision_function, predict = _bayes.decision_function, _bayes.predict
predict_proba, predict_log_proba = _bayes.predict_proba, _bayes.predict_log_proba
projection, transform, inverse_transform = pls.projection, pls.transform, pls.inverse_transform
truncate, vip = pls.truncate, pls.vip


@jit
def fit_moments(
    moments: Moments,
    *,
    n_components: int = 2,
    scale: bool = True,
    priors: ArrayLike | None = None,
    residuals: Residuals | None = None,
) -> PLSDAModel:
    """`fit`, from the class moments of the rows."""
    classes, total = (
        discriminant.weigh_classes(moments.counts, priors, moments.status),
        pool(moments),
    )
    divisor, shares = total.counts[0] - 1, moments.counts / total.counts[0]
    offsets, std = centred_means(moments, shares)[2], total.std(divisor)
    y_std, x_scale = safe_sqrt(moments.counts * (1 - shares) / divisor), pls.scaling(std, scale)
    cross = offsets * reciprocal(std) * (moments.counts / divisor * reciprocal(y_std))[:, None]
    correlation = within_class.correlation(total, residuals)
    found = pls.components(correlation, cross, std / x_scale, y_std, n_components, total.data_eps)
    centroids = matmul(offsets / x_scale, found["x_rotations"])
    by_class: Any = {"counts": classes.counts, "priors": classes.priors, "centroids": centroids}
    fitted = PLSDAModel(total.means[0], x_scale, shares, 1 + 0 * shares, **found, **by_class)
    # The scatter within classes is a difference.
    cancels = ~(jnp.diagonal(fitted.within_factor()) ** 2 > 1e-3) & (std.dtype == jnp.float32)
    flags = flag(cancels, Status.UNRESOLVED) | two_tables.coarse_flags(total, len(std))
    return nan_if_fatal(replace(fitted, status=unless_fatal(classes.status, fitted.status | flags)))


@staged
def fit(
    x: ArrayLike | Table,
    y: ArrayLike | None,
    *,
    n_classes: int,
    n_components: int = 2,
    scale: bool = True,
    priors: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> PLSDAModel:
    """Find the components of ``x`` (n, d) that covary most with the class codes ``y`` (n,)."""
    moments, residuals = within_class.summarise(as_table(x, y, weights, dtype), n_classes)
    return fit_moments(
        moments, n_components=n_components, scale=scale, priors=priors, residuals=residuals
    )
