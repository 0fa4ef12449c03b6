"""Launches, waits and temporary memory of the benchmark cases, with their data on the device."""

import jax
import numpy as np
import pytest

from benchmarks.catalogue import CASES
from jdimred import TSNE, UMAP
from jdimred._runtime.driver import _STEPS_AT_ONCE
from scripts.h100.compiler import cost_of, times, total
from scripts.h100.recorder import recording

# Launches, waits and megabytes.
BUDGETS = {
    "lda": (50, 0, 180),
    "lda_batch": (50, 0, 30),
    "gda": (55, 0, 140),
    "gda_landmarks": (80, 0, 480),
    "pca": (85, 4, 350),
    "factors": (350, 12, 180),
}
STEP_BUDGET = (30, 0, 10)

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def hold(record_property):
    def check(title, calls, budget=None, share=1):
        cost = times(share, total(cost_of(call.compiled, call.trips) for call in calls))
        memory = max(call.compiled.memory_analysis().temp_size_in_bytes for call in calls) / 1e6
        count, limits = len({id(call.compiled) for call in calls}), budget or ("", "")
        cells = (
            count,
            round(cost.launches),
            limits[0],
            round(cost.waits),
            limits[1],
            round(memory),
        )
        record_property("row", [title, *map(str, cells)])
        assert cost.launches
        if budget and jax.__version_info__ >= (0, 12):
            assert np.all(np.round([*cost, memory]) <= budget), (cost, memory)

    return check


def _marked(case):
    return pytest.param(
        case, id=case.name, marks=[pytest.mark.exhaustive] * (case.name not in BUDGETS)
    )


@pytest.mark.parametrize("case", [*map(_marked, CASES)])
def test_a_fit(case, hold):
    x, y, *_ = case.make()
    x = jax.device_put(x.astype(np.float32)) if isinstance(x, np.ndarray) else x
    with recording("count") as calls:
        case.contenders([])[0].run(x, y)
    hold(case.title, calls, BUDGETS.get(case.name))


@pytest.mark.parametrize("estimator", [TSNE(), UMAP()], ids=str)
def test_a_step_of_a_map(estimator, hold):
    with recording("dry") as calls:
        estimator.fit(jax.numpy.zeros((20_000, 50)))
    steps = [call for call in calls if call.name == "descent_steps"][:1]
    hold(f"{type(estimator).__name__} 20,000 x 50, a step", steps, STEP_BUDGET, 1 / _STEPS_AT_ONCE)
