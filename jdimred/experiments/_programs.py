"""The compiled programs of cross-validation. Each returns held-out outputs and statuses.

An output is a row's log posterior (K,), or its log likelihood (1,). A stage is a core module
with the settings that fix its shapes. ``real`` holds each stage's other settings that are the
same for all candidates, and ``swept`` those that differ, stacked.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdimred._runtime.calls import Fixed, Settings
from jdimred.core import folds, lda, moments
from jdimred.estimators._support.streams.state import from_moments

Stages = tuple[tuple[Any, Fixed], ...]
Data = tuple[Array, Array]
Real = list[Settings]

# An eigendecomposition costs about this many Cholesky factorisations.
_LEAST_SWEEP = 8


def _output(module: Any, model: Any, x: Array) -> Array:
    if hasattr(module, "predict_log_proba"):
        return module.predict_log_proba(model, x)
    return module.score_samples(model, x)[:, None]


def reads_moments(module: Any, settings: Settings) -> bool:
    return hasattr(module, "fit_moments") and not (
        settings.get("pairwise") or settings.get("missing")
    )


def _candidates(function: Callable[[Real], Any], real: Real, swept: Real) -> Any:
    def one(own: Real) -> Any:
        return function([shared | part for shared, part in zip(real, own, strict=True)])

    if not any(swept):
        return jax.tree.map(lambda leaf: leaf[None], one(swept))
    return lax.map(one, swept)


def by_refit(
    stages: Stages, real: Real, swept: Real, data: Data, units: tuple[Array, ...]
) -> tuple[Array, Array]:
    """Fit the stages in turn to each unit's training rows. Outputs are (units, G, rows, K)."""
    x, weights = data

    def unit(train: Array, labels: Array, present: Array, test: Array) -> tuple[Array, Array]:
        def candidate(settings: Real) -> tuple[Array, Array]:
            rows, held_out, status = x[train], x[test], jnp.int32(0)
            for position, ((module, fixed), own) in enumerate(zip(stages, settings, strict=True)):
                given = (rows, labels) if "n_classes" in dict(fixed) else (rows,)
                model = module.fit(*given, weights=weights[train] * present, **dict(fixed), **own)
                status |= model.status
                if position < len(stages) - 1:
                    rows, held_out = (module.transform(model, part) for part in (rows, held_out))
            return _output(module, model, held_out), status

        return _candidates(candidate, real, swept)

    return jax.vmap(unit)(*units)


def by_moments(
    stages: Stages, real: Real, swept: Real, data: Data, tests: Array, labels: Array, present: Array
) -> tuple[Array, Array]:
    """Fit each fold from the merged moments of the others. Outputs are (P, F, G, rows, K)."""
    (module, fixed), (x, weights) = stages[0], data
    n_classes, dtype = dict(fixed).get("n_classes", 1), dict(fixed).get("dtype")
    only_shrinkage = module is lda and swept[0].keys() == {"shrinkage"}

    def summarise(rows: Array, own_labels: Array, own_weights: Array) -> moments.Moments:
        y = own_labels if n_classes > 1 else None
        return moments.fit(rows, y, n_classes=n_classes, weights=own_weights, dtype=dtype)

    def fold(summary: moments.Moments, rows: Array) -> tuple[Array, Array]:
        def candidate(settings: Real) -> tuple[Array, Array]:
            model = from_moments(module, summary, dict(fixed) | settings[0])
            return _output(module, model, rows), model.status

        def shrunk(amount: Array) -> lda.LDAModel:
            settings = dict(fixed) | real[0] | {"shrinkage": amount, "sweep": True}
            return from_moments(lda, summary, settings)

        if only_shrinkage and len(swept[0]["shrinkage"]) >= _LEAST_SWEEP:
            models = jax.vmap(shrunk)(swept[0]["shrinkage"])
            # The centre does not depend on the shrinkage, so the rows are centred only once.
            centre = models.xbar[0]
            outputs = jax.vmap(lambda model: _output(lda, replace(model, xbar=centre), rows))(
                models
            )
            return outputs, models.status
        return _candidates(candidate, real, swept)

    def ordering(test: Array) -> tuple[Array, Array]:
        parts = jax.vmap(summarise)(x[test], labels, weights[test] * present)
        return jax.vmap(fold)(folds.without_each(parts), x[test])

    return jax.vmap(ordering)(tests)


def by_formula(
    stages: Stages, real: Real, data: Data, orders: Array, labels: Array
) -> tuple[Array, Array, Array]:
    """Leave-one-out LDA in closed form. Outputs are (P, rows, K)."""
    fixed, (x, weights) = dict(stages[0][1]), data

    def ordering(order: Array) -> tuple[Array, Array, Array]:
        return folds.lda_leave_one_out(
            x[order],
            labels,
            n_classes=fixed["n_classes"],
            weights=weights[order],
            priors=real[0].get("priors"),
            dtype=fixed.get("dtype"),
        )

    return jax.vmap(ordering)(orders)
