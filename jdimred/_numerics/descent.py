"""The descent loop: any optax optimiser, run on a constrained problem until it is stationary."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jdimred._numerics.arithmetic import eps, reciprocal
from jdimred._numerics.linalg import conjugate_gradients
from jdimred._numerics.stages import where_trees


class Point(NamedTuple):
    """What a problem says of one position.

    ``step`` is its best guess of the way back to the minimum, such as Newton's, and
    ``distance`` how far from stationary it is. ``noise`` is the rounding error of ``value``.
    ``extra`` is handed to the next evaluation.
    """

    value: Array
    gradient: Array
    step: Array
    distance: Array
    noise: Array
    extra: Any = None


class _Best(NamedTuple):
    position: Array
    value: Array
    step: Array
    length: Array


def guarded_steps(secant: bool = False) -> optax.GradientTransformationExtraArgs:
    """Take the problem's own step, and go back to try a shorter one if the value rose.

    Unlike a line search this costs one evaluation an iteration, also under ``vmap``. With
    ``secant``, for steps that are plain gradients, their length is Barzilai and Borwein's.
    """

    def init(position: Array) -> _Best:
        one = jnp.ones((), position.dtype)
        return _Best(position, one * jnp.inf, jnp.zeros_like(position), one)

    def update(
        gradient: Array, best: _Best, position: Array, *, point: Point, **unused: Any
    ) -> tuple[Array, _Best]:
        length = jnp.minimum(2 * best.length, 1)
        if secant:
            moved, turned = position - best.position, point.step - best.step
            curvature = jnp.sum(moved * turned)
            length = jnp.where(curvature > 0, curvature / jnp.sum(turned**2), 2 * best.length)
            length = jnp.minimum(length, 0.5 * reciprocal(jnp.linalg.norm(point.step)))
        fell = point.value <= best.value + point.noise
        here = _Best(position, point.value, point.step, length)
        best = where_trees(fell, here, best._replace(length=best.length / 4))
        return best.position - best.length * best.step - position, best

    return optax.GradientTransformationExtraArgs(init, update)


def descend(
    evaluate: Callable[[Array, Any], Point],
    project: Callable[[Array], Array],
    start: Array,
    extra: Any,
    optimizer: optax.GradientTransformation,
    tolerance: ArrayLike,
    max_iter: int,
) -> tuple[Array, Point, Array]:
    """The last position, its `Point`, and the number of evaluations.

    It stops when ``distance`` is within ``tolerance`` or NaN. ``project`` maps any position to
    an allowed one.
    """
    optimizer = optax.with_extra_args_support(optimizer)

    def iterate(state: tuple[Any, ...]) -> tuple[Any, ...]:
        position, _, previous, optimizer_state, count = state
        point = evaluate(position, previous.extra)

        # For optimisers that search along a line.
        @jax.custom_jvp
        def value_at(trial: Array) -> Array:
            return evaluate(project(trial), point.extra).value

        @value_at.defjvp
        def slope_at(trials: tuple[Array], moves: tuple[Array]) -> tuple[Array, Array]:
            there = evaluate(project(trials[0]), point.extra)
            return there.value, jnp.sum(there.gradient * moves[0])

        known = {"value": point.value, "grad": point.gradient, "point": point}
        known["value_fn"] = lambda trial, point=None: value_at(trial)
        updates, new_state = optimizer.update(point.gradient, optimizer_state, position, **known)
        new_state = optax.tree.cast_like(new_state, optimizer_state)
        onward = project(optax.apply_updates(position, updates))
        return onward, position, point, new_state, count + 1

    def unfinished(state: tuple[Any, ...]) -> Array:
        return (state[2].distance > tolerance) & (state[4] < max_iter)

    far = jnp.full((), jnp.inf, start.dtype)
    unknown = Point(far, start, start, far, far, extra)
    state = (start, start, unknown, optimizer.init(start), jnp.int32(0))
    _, position, point, _, count = lax.while_loop(unfinished, iterate, state)
    return position, point, count


@jax.custom_jvp
def differentiable(gradient: Partial, position: Array) -> Array:
    """Return ``position``, with the derivative it has as a minimum where ``gradient`` is zero.

    It is implicit, ``dx = -inv(Hessian) d gradient``, so the descent itself is never
    differentiated. Directions in which the objective is flat do not move.
    """
    return position


@differentiable.defjvp
def _implicit_derivative(primals: tuple[Partial, Array], tangents: Any) -> tuple[Array, Array]:
    gradient, position = primals[0], differentiable(*primals)
    push = jax.jvp(lambda function: function(position), (gradient,), (tangents[0],))[1]

    def hessian(row: Array) -> Array:
        curvature = jax.jvp(gradient, (position,), (row.reshape(position.shape),))[1]
        return curvature.reshape(row.shape) + eps(row.dtype) ** 0.75 * row

    return position, -conjugate_gradients(hessian, push.reshape(1, -1)).reshape(position.shape)
