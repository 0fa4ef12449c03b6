"""The programs that fit the steps of a pipeline to training rows and apply them to held-out rows.

An output is a row's log posterior (K,), its predicted targets (t,) or its log likelihood (1,). A
step is a method with the settings that fix its shapes. ``real`` holds each step's other settings
that are the same for all G candidates, and ``swept`` those that differ, stacked. Of these, `COUNT`
cuts a model of nested components.

``x`` has the rows of all members end to end. With ``offsets``, where each member starts, a model is
applied to the same rows of every member, and those take the place of the candidates.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdimred._numerics.arithmetic import eps, inner, materialize, times_each
from jdimred._numerics.indexing import take
from jdimred._numerics.models import Status, flag
from jdimred._numerics.moments import Moments
from jdimred._numerics.table import as_supervised
from jdimred._runtime.method import Method, Settings
from jdimred._runtime.programs import Fixed
from jdimred.core.folds import without_each

Steps = tuple[tuple[Method, Fixed], ...]
Real = list[Settings]
Outputs = tuple[Array, Array]

COUNT = "count"
# An eigendecomposition costs about this many Cholesky factorisations.
_MIN_SWEEP = 8
_MAX_ROUNDING = 1e-4


class Rows(NamedTuple):
    """Numbers of rows within a member, with the target and the weight of each."""

    numbers: Any
    y: Any
    weights: Any


def verb_of(method: Method) -> str:
    return {"classes": "predict_log_proba", "numbers": "predict"}.get(
        method.target, "score_samples"
    )


def _outputs(
    steps: Steps, real: Real, swept: Real, fit: Callable[..., Any], rows: Any, held_out: Array
) -> Outputs:
    """The outputs (G or 1, rows, K) and statuses. What candidates share is fitted only once."""
    method = steps[0][0]

    def each(compute: Callable[[Real, Real], Outputs]) -> Outputs:
        def one(own: Real) -> Outputs:
            joined = [shared | part for shared, part in zip(real, own, strict=True)]
            return jax.tree.map(lambda leaf: leaf[0], compute(joined, [{}] * len(own)))

        return lax.map(one, swept)

    if swept[0].keys() - {COUNT}:
        return each(partial(_outputs, steps, fit=fit, rows=rows, held_out=held_out))
    settings = {name: own for name, own in (dict(steps[0][1]) | real[0]).items() if name != COUNT}
    whole = fit(method, rows, settings)

    def onward(real: Real, swept: Real) -> Outputs:
        model = method.truncate(whole, real[0][COUNT]) if COUNT in real[0] else whole  # type: ignore[misc]
        if len(steps) == 1:
            found = getattr(method.core, verb_of(method))(model, held_out)
            return found.reshape(1, len(held_out), -1), model.status[None]
        tables = (method.core.transform(model, own) for own in (rows, held_out))
        found, statuses = _outputs(steps[1:], real[1:], swept[1:], fit, *tables)
        return found, statuses | model.status

    return each(onward) if swept[0] else onward(real, swept)


def _held_out(compute: Any, x: Array, start: Array, test: Array, offsets: Any) -> Outputs:
    rows = take(x, start + test if offsets is None else (offsets[:, None] + test).ravel())
    outputs, statuses = compute(rows)
    return outputs.reshape(-1, len(test), outputs.shape[-1]), jnp.bitwise_or.reduce(statuses)


def refit(real: Real, swept: Real, x: Array, offsets: Any, units: Any, *, steps: Steps) -> Outputs:
    """Fit the steps in turn to each unit's training rows. Outputs are (U, G, R, K)."""

    def unit(start: Array, train: Rows, test: Array) -> Outputs:
        def fit(method: Method, rows: Array, settings: Settings) -> Any:
            y = train.y.reshape(-1) if method.target == "either" else train.y
            given = (rows,) if method.target == "none" else (rows, y)
            return method.core.fit(*given, weights=train.weights, **settings)

        compute = partial(_outputs, steps, real, swept, fit, take(x, start + train.numbers))
        return _held_out(compute, x, start, test, offsets)

    return jax.vmap(unit)(*units)


def _in_one_product(rows: Array, models: tuple[Array, Array, Array]) -> Outputs:
    """The outputs (U, G, R, K) of U linear models for rows (G, R, d), and their flags.

    All share a centre. A model that this, or a far class, costs digits is ``UNRESOLVED``.
    """
    centres, slopes, offsets = models
    middle = jnp.nan_to_num(jnp.nanmedian(centres, axis=0))
    moves = times_each(slopes, middle - centres)
    sizes = times_each(jnp.abs(slopes), jnp.abs(middle - centres))
    sizes += jnp.abs(jnp.where(jnp.isinf(offsets), 0, offsets))
    centred = materialize((rows - middle).reshape(-1, rows.shape[-1]).astype(slopes.dtype))
    products = inner(slopes.reshape(offsets.size, -1), centred).reshape(*offsets.shape, -1)
    outputs = (products + (offsets + moves)[..., None]).mT
    flags = jax.vmap(flag, (0, None))(sizes * eps(sizes.dtype) > _MAX_ROUNDING, Status.UNRESOLVED)
    return outputs.reshape(len(centres), *rows.shape[:2], -1), flags


def merge_folds(
    real: Real, swept: Real, x: Array, offsets: Any, units: Any, *, steps: Steps
) -> Outputs:
    """Fit each fold from the merged moments of the others. Outputs are (U, F, G, R, K)."""
    method, fixed = steps[0][0], dict(steps[0][1])

    def summarise(start: Array, rows: Rows) -> Moments:
        joins, n_classes = method.target == "numbers", fixed.get("n_classes", 1)
        given = take(x, start + rows.numbers), rows.y, rows.weights, fixed.get("dtype")
        table = as_supervised(*given, not joins, columns=True)
        return (table.with_target() if joins else table).moments(n_classes)

    def solve(method: Method, summary: Moments, settings: Settings) -> Any:
        return method.solve(summary, **settings)

    def compute(summary: Moments, rows: Array) -> Outputs:
        for name, values in swept[0].items():
            if name in method.sweeps and len(swept[0]) == 1 and len(values) >= _MIN_SWEEP:
                given = partial(method.solve, summary, **fixed, **real[0])
                return method.sweeps[name](given, values, rows)
        return _outputs(steps, real, swept, solve, summary, rows)

    def fold(start: Array, summary: Moments, test: Array) -> Any:
        if is_linear:
            model = method.solve(summary, **fixed, **real[0])
            return method.linear_outputs(model), model.status  # type: ignore[misc]
        return _held_out(partial(compute, summary), x, start, test, offsets)

    def unit(start: Array, tests: Rows) -> Any:
        parts = jax.vmap(partial(summarise, start))(tests)
        found, statuses = jax.vmap(partial(fold, start))(without_each(parts), tests.numbers)
        return found, jnp.bitwise_or.reduce(statuses)

    is_linear = offsets is not None and method.linear_outputs is not None
    found, statuses = jax.vmap(unit)(*units)
    if not is_linear:
        return found, statuses
    rows = take(x, offsets[:, None] + units[1].numbers[0][:, None])
    outputs, flags = jax.vmap(_in_one_product, (0, 1), 1)(rows, found)
    return outputs, statuses | jnp.bitwise_or.reduce(flags, axis=1)


def _bound(formula: Any, steps: Steps, real: Real) -> Any:
    settings = dict(steps[0][1]) | real[0]
    return partial(formula, **{k: v for k, v in settings.items() if k in formula.stage.names})


def relabel(real: Real, x: Array, rows: Rows, *, steps: Steps, formula: Any) -> Any:
    """Outputs (P, F, 1, R, K) under P labellings of one member, and which are inexact."""
    found = _bound(formula, steps, real)(take(x, rows.numbers), rows.y, weights=rows.weights)
    return found[0][:, :, None], found[1]


def leave_one_out(
    real: Real, swept: Real, x: Array, units: Any, *, steps: Steps, formula: Any
) -> Any:
    """For each unit: outputs (rows, G, K), which of them are inexact, and a status."""

    def unit(start: Array, rows: Rows) -> Any:
        table = take(x, start + rows.numbers)
        outputs, *others = _bound(formula, steps, real)(table, rows.y, weights=rows.weights)
        if outputs.ndim == 2:
            return outputs[:, None], *others
        counts = (real[0] | swept[0]).get(COUNT, outputs.shape[1])
        return outputs[:, jnp.atleast_1d(counts) - 1], *others

    return jax.vmap(unit)(*units)
