"""Factor analysis as a function of the log uniquenesses alone.

Given the uniquenesses ``Psi``, the best loadings are leading eigenvectors: of
``Psi^-1/2 R Psi^-1/2`` for maximum likelihood, of ``R - Psi`` for minimum residuals.
References: Joreskog, Psychometrika 32 (1967); Jennrich and Robinson, Psychometrika 34 (1969).
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jdimred._numerics import arithmetic, descent, eigen, linalg
from jdimred._numerics.arithmetic import eps, gram, inner, matmul, reciprocal, safe_sqrt
from jdimred._numerics.eigen import Eigenpairs
from jdimred._numerics.indexing import noise
from jdimred._numerics.krylov import krylov_block_size, krylov_eigenpairs
from jdimred._numerics.linalg import conjugate_gradients
from jdimred._numerics.stages import cond_if_any
from jdimred._numerics.tuning import current
from jdimred.core._solvers.within_class import times

MIN_UNIQUENESS = 0.005
MAX_COLUMNS_FOR_NEWTON = 128
_LOWER_BOUND = math.log(MIN_UNIQUENESS)
_LONGEST_STEP = 2.0
_START_RANGE = 4.0


class Solution(NamedTuple):
    uniquenesses: Array
    loadings: Array
    heywood: Array
    n_iter: Array
    converged: Array
    tie_flag: Array


def _scaled_times(correlations: Array, norm: Array, lift: Array, block: Array) -> Array:
    return times(correlations, block * norm) * norm + block * lift


class Profile(NamedTuple):
    """The problem for ``R``, given as a matrix or as wide rows whose cross-product it is.

    Both methods are written for a matrix whose eigenvalues past the factors would be 1 if the
    model held; for minimum residuals that is ``R - Psi + I``.
    """

    correlations: Array
    n_factors: int
    likelihood: bool

    @property
    def size(self) -> int:
        return self.correlations.shape[1]

    @property
    def is_small(self) -> bool:
        return self.size <= MAX_COLUMNS_FOR_NEWTON

    @property
    def _most_for_gram(self) -> int:
        """Up to this many wide rows, their products cost less than a Krylov search."""
        return min(self.size // 4, 384)

    def _scaling(self, psi: Array) -> tuple[Array, Array]:
        return (psi**-0.5, 0 * psi) if self.likelihood else (jnp.ones_like(psi), 1 - psi)

    def differentiable(self, psi: Array, pairs: Eigenpairs) -> Eigenpairs:
        return eigen.differentiable(self._operator(psi), pairs)

    @property
    def _tracks_subspace(self) -> bool:
        """Whether each step first tries one fixed round from the last step's subspace."""
        has_room = min(self.correlations.shape) >= 4 * eigen.block_size(self.n_factors)
        return current().avoids_waits and has_room and not self.is_small

    def _operator(self, psi: Array) -> Partial:
        return Partial(_scaled_times, self.correlations, *self._scaling(psi))

    def first_guess(self) -> tuple[Array, Eigenpairs]:
        """The first position, and what is known of its eigenpairs."""
        position = self.start()
        if not self._tracks_subspace:
            nothing = jnp.zeros((self.n_factors, self.size), position.dtype)
            return position, Eigenpairs(nothing[:, 0], nothing)
        psi, shape = jnp.exp(position), (eigen.block_size(self.n_factors), self.size)
        start = noise(shape, psi.dtype), jnp.asarray(self.size, psi.dtype)
        rough = Eigenpairs(*eigen.rough_subspace(self._operator(psi), *start)[:2])
        # What these loadings leave is as good as a first step, and costs no round.
        left = 1 - jnp.sum(self.loadings(psi, rough) ** 2, axis=1)
        return _within_bounds(jnp.log(jnp.maximum(left, psi / 8))), rough

    def spectrum(self, psi: Array, guess: Array) -> Eigenpairs:
        """All eigenpairs if there are few columns, and otherwise the leading ones."""
        norm, lift = self._scaling(psi)
        if self.is_small:
            return eigen.all_eigenpairs(self.correlations * norm * norm[:, None] + jnp.diag(lift))
        if self.likelihood and self.n_factors < len(self.correlations) <= self._most_for_gram:
            scaled = self.correlations * norm
            values, left = eigen.leading_eigenpairs(gram(scaled), self.n_factors)
            return Eigenpairs(values, matmul(left * reciprocal(safe_sqrt(values))[:, None], scaled))
        guess = jnp.pad(guess, ((0, krylov_block_size(self.n_factors) - self.n_factors), (0, 0)))
        return krylov_eigenpairs(self._operator(psi), guess, self.n_factors, eps(psi.dtype) ** 0.6)[
            0
        ]

    def loadings(self, psi: Array, pairs: Eigenpairs) -> Array:
        values, vectors = pairs.first(self.n_factors)
        scale = jnp.sqrt(psi)[:, None] if self.likelihood else 1
        return vectors.T * safe_sqrt(values - 1) * scale

    def misfit(self, psi: Array, pairs: Eigenpairs) -> tuple[Array, Array, Array]:
        """The objective less a constant, its rounding error, and its gradient."""
        excess = jnp.maximum(pairs.values[: self.n_factors] - 1, 0)
        common = matmul(excess, pairs.vectors[: self.n_factors] ** 2)
        if self.likelihood:
            whole, explained = jnp.sum(1 / psi + jnp.log(psi)), excess - jnp.log1p(excess)
            gradient = 1 - 1 / psi + common
            if len(pairs.values) == self.size:
                # The same from the other eigenpairs, where a small uniqueness cancels no digits.
                used = (jnp.arange(self.size) < self.n_factors) & (pairs.values > 1)
                gradient = matmul(jnp.where(used, 0, 1 - pairs.values), pairs.vectors**2)
        else:
            whole, explained = jnp.sum((1 - psi) ** 2) / 2, excess**2 / 2
            gradient = psi * (psi - 1 + common)
        # A Krylov search rounds its values more than LAPACK does.
        rounding = (16 if self.is_small else 64) * eps(psi.dtype)
        error = rounding * (jnp.abs(whole) + jnp.sum(explained) + self.size)
        return whole - jnp.sum(explained), error, gradient

    def newton_step(self, psi: Array, pairs: Eigenpairs, gradient: Array, free: Array) -> Array:
        """Newton's step where the Hessian is positive definite, and otherwise Fisher scoring's."""
        values, vectors = pairs
        used = (jnp.arange(self.size) < self.n_factors) & (values > 1)
        rest = vectors * ~used[:, None]
        outside = matmul(rest.T, rest)
        top = values[: self.n_factors, None]
        pull = (values - 1) * reciprocal(values - top) * used[: self.n_factors, None]
        pull = pull * (values + top) if self.likelihood else 2 * pull
        pairs_of = (vectors[: self.n_factors, None, :] * rest).reshape(-1, self.size)
        hessian = matmul(pairs_of.T * pull.reshape(-1), pairs_of)
        if self.likelihood:
            fisher, hessian = outside**2, hessian + matmul(rest.T * values, rest) * outside
        else:
            fisher = outside**2 * psi * psi[:, None]
            hessian = fisher + hessian * psi * psi[:, None] + jnp.diag(gradient)

        norm = free * reciprocal(safe_sqrt(jnp.diagonal(fisher)))

        def solved(matrix: Array, damping: float) -> Array:
            matrix = matrix * norm * norm[:, None]
            matrix = arithmetic.with_diagonal(matrix, jnp.diagonal(matrix) + (norm == 0) + damping)
            return linalg.solve(matrix, (gradient * norm)[None])[0] * norm

        # Damping keeps the step finite along directions that the model does not identify.
        newton, scoring = solved(hessian, eps(psi.dtype) ** 0.5), solved(fisher, 1e-3)
        return jnp.where(jnp.isfinite(newton[0]), newton, scoring)

    def scoring_step(
        self, psi: Array, pairs: Eigenpairs, gradient: Array, free: Array, solve: Any
    ) -> Array:
        """Fisher scoring, with the information ``(I - V'V)^2``, elementwise, as an operator."""
        vectors = pairs.vectors * (pairs.values > 1)[:, None]
        leverage = jnp.sum(vectors**2, axis=0)
        norm = free / jnp.maximum(1 - leverage, eps(psi.dtype) ** 0.5)

        def information(block: Array) -> Array:
            row = block[0] * norm
            overlap = jnp.sum(matmul(inner(vectors * row, vectors), vectors) * vectors, axis=0)
            damping = jnp.where(free, 1e-3 * block, block)
            return ((1 - 2 * leverage) * row + overlap) * norm + damping

        chain = norm if self.likelihood else norm / psi
        return solve(information, (gradient * chain)[None])[0] * chain

    def evaluate(self, position: Array, previous: Eigenpairs) -> descent.Point:
        psi, count = jnp.exp(position), self.n_factors

        def exactly(guess: Array) -> descent.Point:
            return self._point(position, self.spectrum(psi, guess), conjugate_gradients)

        if not self._tracks_subspace:
            return exactly(previous.vectors)
        operator = self._operator(psi)
        images = operator(previous.vectors)
        start = eigen.Subspace(jnp.sum(images * previous.vectors, axis=1), previous.vectors, images)
        found = eigen.refined(operator, start, count)
        doubts = [found.falls_short(count, eps(psi.dtype) ** 0.6)]

        def roughly(information: Any, targets: Array) -> Array:
            step, is_short = linalg.rough_solution(information, targets)
            doubts.append(is_short)
            return step

        block = Eigenpairs(*found[:2])
        point = self._point(position, block.first(count), roughly)
        point = cond_if_any(jnp.stack(doubts).any(), lambda: exactly(block.vectors[:count]), point)
        whole = (jnp.concatenate([a, b[count:]]) for a, b in zip(point.extra, block, strict=True))
        return point._replace(extra=Eigenpairs(*whole))

    def _point(self, position: Array, pairs: Eigenpairs, solve: Any) -> descent.Point:
        psi = jnp.exp(position)
        value, rounding, gradient = self.misfit(psi, pairs)
        free = ((position > _LOWER_BOUND) | (gradient < 0)) & ((position < 0) | (gradient > 0))
        rule = self.newton_step if self.is_small else partial(self.scoring_step, solve=solve)
        step = rule(psi, pairs, gradient, free)
        step = step / jnp.maximum(jnp.max(jnp.abs(step)) / _LONGEST_STEP, 1)
        distance = jnp.max(jnp.abs(jnp.exp(_within_bounds(position - step)) - psi))
        # Along directions that the model does not identify, rounding alone makes a long step.
        flat = max(4 * self.n_factors * eps(psi.dtype), 1e-10)
        settled = jnp.all(jnp.abs(gradient * free) * psi <= flat)
        distance = jnp.where(settled, 0, distance)
        leading = pairs.first(self.n_factors)
        return descent.Point(value, gradient * free, step, distance, rounding, leading)

    def start(self) -> Array:
        """R's start, which needs the inverse and so is kept for few columns."""
        dtype = self.correlations.dtype
        if not self.is_small:
            return jnp.full(self.size, math.log(0.5), dtype)
        inverse = linalg.solve_semidefinite(self.correlations, jnp.eye(self.size, dtype=dtype))[0]
        psi = (1 - self.n_factors / (2 * self.size)) / jnp.diagonal(inverse)
        return _within_bounds(jnp.log(jnp.where(psi > 0, psi, 0.5)))


def _within_bounds(position: Array) -> Array:
    return jnp.clip(position, _LOWER_BOUND, 0)


def _other_starts(first: Array, count: int) -> Array:
    """The first start, and others that shrink its uniquenesses unevenly.

    Local optima differ in which variables come to define a factor by themselves.
    """
    shares = (noise((count, len(first)), first.dtype) + 1) / 2
    return _within_bounds(first - _START_RANGE * shares**8).at[0].set(first)


def solve(
    profile: Profile, optimizer: Any, tol: Any, max_iter: int | None, n_init: int
) -> Solution:
    """Descend until the next step would move no uniqueness by more than ``tol``."""
    dtype = profile.correlations.dtype
    # Few optimisers but Newton's can close in on a minimum to the last digits.
    default = max(eps(dtype) ** 0.6, 0 if optimizer is None else 1e-6)
    tolerance = lax.stop_gradient(jnp.asarray(default if tol is None else tol, dtype))
    fixed = profile._replace(correlations=lax.stop_gradient(profile.correlations))

    max_iter = max_iter or (300 if optimizer is None else 10_000)
    rule = descent.guarded_steps() if optimizer is None else optimizer
    first, guess = fixed.first_guess()

    def descend(start: Array) -> tuple[Array, descent.Point, Array]:
        return descent.descend(
            fixed.evaluate, _within_bounds, start, guess, rule, tolerance, max_iter
        )

    if n_init == 1:
        position, point, n_iter = descend(first)
    else:
        found = jax.vmap(descend)(_other_starts(first, n_init))
        values = jnp.nan_to_num(found[1].value, nan=jnp.inf)
        best = jnp.argmax(values <= jnp.min(values) + found[1].noise)
        position, point, n_iter = jax.tree.map(lambda leaf: leaf[best], found)
    heywood, pairs = position <= _LOWER_BOUND, point.extra.first(profile.n_factors)

    def gradient(correlations: Array, pairs: Eigenpairs, found: Array, trial: Array) -> Array:
        """Zero at the solution. A uniqueness at a bound is held there."""
        moved = profile._replace(correlations=correlations)
        free = (found > _LOWER_BOUND) & (found < 0)
        psi = jnp.exp(jnp.where(free, trial, found))
        slope = moved.misfit(psi, moved.differentiable(psi, pairs))[2]
        return jnp.where(free, slope, trial - found)

    stationarity = Partial(gradient, profile.correlations, pairs, position)
    position = descent.differentiable(stationarity, position)
    psi = jnp.where(heywood, MIN_UNIQUENESS, jnp.exp(position))
    loadings = profile.loadings(psi, profile.differentiable(psi, pairs))
    if not profile.likelihood:
        # Least squares would give a variable at the bound more than all of its variance.
        communalities = jnp.where(heywood, jnp.sum(loadings**2, axis=1), 1 - MIN_UNIQUENESS)
        loadings *= jnp.sqrt((1 - MIN_UNIQUENESS) / communalities)[:, None]
    tied = eigen.tie_flag(jnp.where(pairs.values > 1, pairs.values, 0))
    return Solution(psi, loadings, heywood, n_iter, point.distance <= tolerance, tied)
