"""Generalised discriminant analysis: LDA in the feature space of a kernel.

The axes solve ``S_b a = ratio (S_w + penalty I) a`` in that space. The penalty is ``ridge``
times the total variance there, so ``ridge`` does not depend on the kernel's scale.
Reference: Baudat and Anouar, Neural Computation 12 (2000), 2385-2404.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import eigen, models
from jdimred._numerics.arithmetic import eps, reciprocal
from jdimred._numerics.models import Status, flag, location, model, static, unless_fatal
from jdimred._numerics.stages import jit, staged
from jdimred._numerics.table import Table, as_rows, as_table, map_rows
from jdimred.core import _bayes
from jdimred.core._solvers import discriminant, kernel_axes, kernel_matrix, kernels
from jdimred.core._solvers.discriminant import Classes
from jdimred.core._solvers.kernels import Form, Kernel, Plan

# Even an axis that is not expected to generalise should still break ties between classes.
_MIN_CONTRACTION = 0.05


@model
class GDAModel:
    """All ``a = K - 1`` axes, over m basis rows: the training rows or the landmarks.

    The scores are ``(kernel(x, basis) - kernel_means) @ dual_coef``.

    Attributes
    ----------
    counts, priors : (K,)
    kernel : Kernel
    origin : (d,)
    basis : (m, d)
        Prepared for the kernel. It has no columns if the kernel is precomputed.
    kernel_means : (m,)
    dual_coef : (m, a)
        Zero past ``rank``.
    centroids : (K, a)
        The class means on the axes. The largest on each axis is positive.
    held_out_centroids, held_out_std : (K, a), (a,)
        The class means and within-class spread to expect of new rows. Classification uses them.
    fisher_ratios, explained_variance_ratio : (a,)
    rank, status : int
    n_components : int
        How many axes `transform` returns. Classification uses all.
    """

    counts: Array
    priors: Array
    kernel: Kernel
    origin: Array = location()
    basis: Array
    kernel_means: Array
    dual_coef: Array
    centroids: Array
    held_out_centroids: Array
    held_out_std: Array
    fisher_ratios: Array
    explained_variance_ratio: Array
    rank: Array
    status: Array
    n_components: int = static()

    @property
    def gamma(self) -> Array:
        return self.kernel.gamma

    def scores(self, tile: Array, count: int | None = None) -> Array:
        return kernels.scores(self, tile, count)

    def spherical(self) -> tuple[Callable[[Array], Array], Array, tuple[int, int]]:
        std, widths = self.held_out_std, (self.origin.shape[0], len(self.basis))
        return lambda tile: self.scores(tile) / std, self.held_out_centroids / std, widths


decision_function, predict = _bayes.decision_function, _bayes.predict
predict_proba, predict_log_proba = _bayes.predict_proba, _bayes.predict_log_proba


def _on_new_rows(solution: kernel_axes.Solution, classes: Classes) -> tuple[Array, Array]:
    """The factor by which the class means draw together on new rows, and the spread there.

    Training rows sit too close to their class mean, which would make probabilities far too
    sure. Generalised cross-validation (Golub, Heath and Wahba, 1979) undoes that: leaving a
    row out divides its residual by ``1 - leverage``.
    """
    ratios, total = discriminant.ratios(solution.axes, classes), jnp.sum(classes.counts)
    slack = jnp.maximum(1 - (solution.effective_dof + 1) / total, eps(total.dtype) ** 0.5)
    contraction = 1 - (1 - slack) / slack * reciprocal(ratios)
    std = jnp.sqrt(jnp.maximum((1 - solution.penalised_share) / slack**2, 1))
    return jnp.maximum(contraction, _MIN_CONTRACTION), std


@jit
def _finish(
    plan: Plan, solution: kernel_axes.Solution, classes: Classes, ridge: Array, n_components: int
) -> GDAModel:
    basis, kernel_means, axes, centroids = solution[:4]
    centroids = jnp.where(classes.counts[:, None] > 0, centroids, 0)
    # Dual coefficients change when a row is repeated; the centroids do not.
    sign = eigen.signs(centroids.T, plan.columns.data_eps)
    valid = (ridge >= 0) & jnp.isfinite(ridge)
    status = classes.status | flag(~valid, Status.BAD_SETTING)
    status = unless_fatal(status, flag(~jnp.isfinite(kernel_means), Status.OUT_OF_RANGE))
    status = unless_fatal(status, axes.status)
    contraction, std = _on_new_rows(solution, classes)
    fitted = GDAModel(
        **discriminant.fields(axes, classes, n_components),
        kernel=plan.kernel,
        origin=plan.origin,
        basis=basis,
        kernel_means=kernel_means,
        dual_coef=axes.vectors.T * sign,
        centroids=centroids * sign,
        held_out_centroids=centroids * sign * contraction,
        held_out_std=std,
        status=status,
    )
    return models.nan_if_fatal(fitted)


@jit
def _weigh(counted: Any, priors: Any, ridge: Any, status: Array) -> tuple[Classes, Array]:
    counts, _, flags = counted
    classes = discriminant.weigh_classes(counts, priors, status | flags)
    return classes, jnp.asarray(ridge, counts.dtype)


@staged
def fit(
    x: ArrayLike | Table,
    y: ArrayLike | None,
    *,
    n_classes: int,
    n_components: int | None = None,
    weights: ArrayLike | None = None,
    priors: ArrayLike | None = None,
    kernel: Form = "rbf",
    gamma: ArrayLike | None = None,
    degree: int = 3,
    coef0: ArrayLike = 1.0,
    ridge: ArrayLike = 0.1,
    n_landmarks: int | None = None,
    key: Array | None = None,
    dtype: DTypeLike | None = None,
) -> GDAModel:
    """Find the kernel discriminant axes of labelled rows.

    Parameters
    ----------
    x : (n, d), or the (n, n) kernel matrix if ``kernel`` is "precomputed"
    y : (n,) integer codes in ``0 .. n_classes - 1``
    n_components : int, optional
        How many axes `transform` returns; ``n_classes - 1`` by default.
    priors : (n_classes,), optional
    kernel : {"rbf", "poly", "linear", "precomputed"} or callable
        ``exp(-gamma |a - b|^2)``, ``(gamma a'b + coef0)^degree``, ``a'b``, or a JAX function
        from tables (n, d) and (m, d) to their (n, m) kernel.
    gamma : float or (d,), optional
        One over the total variance by default (for "poly", over the mean squared norm). For
        "rbf" it is that within groups, if outliers or far groups raise it over fiftyfold.
        A vector gives each column its own width.
    ridge : float
        The penalty, in units of the total variance in feature space.
    n_landmarks : int, optional
        Look for the axes in the span of this many rows (Nystroem), in one pass and with memory
        that does not grow with n. By default the fit is exact up to 16,384 rows and takes
        2048 landmarks above that.
    key : PRNG key, optional
        Draws the landmarks. There is a fixed default.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> model = core.gda.fit(X, y, n_classes=3)
    >>> core.gda.transform(model, X).shape
    (150, 2)
    """
    table = as_table(x, y, weights, dtype)
    table, n_landmarks = kernels.checked(table, kernel, degree, n_landmarks)
    n_components = discriminant.count_axes(n_components, n_classes, n_landmarks or n_classes)[1]

    counts, first, _ = counted = table.class_counts(n_classes)
    plan = kernels.configure(table, counts, kernel, gamma, degree, coef0)
    (classes, ridge), basis = _weigh(counted, priors, ridge, plan.status), None
    if n_landmarks is None:
        tile, basis = kernel_matrix.own_basis(plan, table)
        solution = kernel_axes.exact(plan, tile, basis is not None, classes, ridge)
    else:
        plan = plan._replace(status=classes.status)
        summary = kernel_matrix.summarise(plan, table, n_landmarks, key, first, counts)
        solution = kernel_axes.nystroem(*summary, classes, ridge)
    fitted = _finish(plan, solution, classes, ridge, n_components)
    return fitted if basis is None else replace(fitted, basis=basis)


@jit
def transform(model: GDAModel, x: ArrayLike) -> Array:
    """The scores (n, n_components) of rows, or of their kernel with the training rows."""
    scores = partial(model.scores, count=model.n_components)
    return map_rows(scores, as_rows(x, model.origin.shape[0]), len(model.basis))
