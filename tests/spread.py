"""Checks of arrays that lie across devices, run in processes of their own by test_devices.py.

With no arguments there are 4 devices. With an address and a rank, this is one of 2 processes.
"""

import re
import sys
import warnings

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jdimred import GDA, LDA, PCA, Batched, FactorAnalysis, StandardScaler, tuning
from jdimred._runtime import programs
from jdimred.core._solvers import kernel_width
from tests.helpers import QUICK, close, labelled

N_ROWS = 4 * 37


def placed(x, mesh, *spec):
    with jax.enable_x64():
        layout = NamedSharding(mesh, PartitionSpec(*spec))
        return jax.make_array_from_callback(x.shape, layout, lambda index: x[index])


def same_where_held(found, expected):
    assert len(found.sharding.device_set) == 4
    for shard in found.addressable_shards:
        assert len(shard.data) < len(expected)
        close(shard.data, expected[shard.index], 1e-7)


def crossings(action):
    """The shapes that the collectives of the programs behind ``action`` move."""
    texts, original = [], programs._program

    def recording(*key):
        def run(*arguments):
            compiled = original(*key).jitted.lower(*arguments).compile()
            texts.append(compiled.as_text())
            return compiled(*arguments)

        return run

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(programs, "_program", recording)
        action()
    moves = re.findall(r"= (.*?) (all-\w+|collective-\w+|reduce-scatter)[\w-]*\(", "".join(texts))
    return {kind for _, kind in moves}, {
        int(size) for shapes, _ in moves for size in re.findall(r"[\[,](\d+)(?=[,\]])", shapes)
    }


def check_rows(mesh, estimators):
    rng = np.random.default_rng(0)
    x, y = labelled(rng, N_ROWS)
    x, y = x[np.argsort(y)] + 1e6, np.sort(y)
    weights = rng.integers(0, 3, N_ROWS)
    spread, labels = placed(x, mesh, "rows"), placed(y, mesh, "rows")
    for estimator in estimators:
        expected = estimator.fit(x, y, weights).transform(x)
        kinds, sizes = crossings(lambda e=estimator: e.fit(spread, labels, weights))
        assert kinds == {"all-reduce"}
        # A kernel also fetches a sample of the rows, as leaders of groups.
        sampled = {kernel_width._LEADERS} if isinstance(estimator, GDA) else set()
        assert max(sizes - sampled) <= 10
        same_where_held(estimator.transform(spread), expected)
        if hasattr(estimator, "predict"):
            assert estimator.score(spread, labels) == estimator.score(x, y)
    x[100, 2] = np.nan
    with pytest.raises(ValueError, match="column 2, first in row 100"):
        PCA(2).fit(placed(x, mesh, "rows"))
    close(StandardScaler().partial_fit(placed(x, mesh, "rows")).scale_, np.nanstd(x, axis=0))


def check_batches(mesh):
    rng = np.random.default_rng(0)
    xs, ys = map(np.stack, zip(*(labelled(rng) for _ in range(8)), strict=True))
    expected, spread, batch = Batched(LDA()).fit(xs, ys), placed(xs, mesh, "rows"), Batched(LDA())
    assert not crossings(lambda: batch.fit(spread, ys))[0] - {"all-gather"}
    close(batch.scalings_, expected.scalings_)
    same_where_held(batch.transform(spread), expected.transform(xs))
    close(batch.score(spread, ys), expected.score(xs, ys))
    xs[5, 0, 1] = np.nan
    with pytest.warns(UserWarning, match="Dataset 5: .* column 1"):
        batch.fit(placed(xs, mesh, "rows"), ys)
    close(np.asarray(batch.transform(spread))[6], expected.transform(np.nan_to_num(xs))[6])


def check_one_process():
    # An exact fit does gather the rows, and this is how that would show.
    mesh = jax.make_mesh((4,), ("rows",))
    x, y = labelled(np.random.default_rng(0), N_ROWS)
    assert N_ROWS in crossings(lambda: GDA().fit(placed(x, mesh, "rows"), y))[1]

    grid = jax.make_mesh((2, 2), ("rows", "columns"), (AxisType.Auto,) * 2)
    for spec in (("rows", "columns"), ()):
        close(PCA(2).fit_transform(placed(x[:, :4], grid, *spec)), PCA(2).fit_transform(x[:, :4]))

    used, original = set(), programs.call

    def noting(*arguments, **keywords):
        result = original(*arguments, **keywords)
        used.update(result.status.devices())
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(programs, "call", noting)
        means = Batched(StandardScaler()).fit(np.tile(x, (2000, 1, 1))).mean_
    assert len(used) == 4
    close(means[-1], x.mean(axis=0))


def main(address=None, rank=None):
    warnings.filterwarnings("ignore", "Heywood")
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_num_cpu_devices", 2 if address else 4)
    if address:
        jax.distributed.initialize(
            address,
            2,
            int(rank),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    mesh = jax.make_mesh((4,), ("rows",))
    check_rows(mesh, [PCA(2), LDA(), GDA(n_landmarks=10), FactorAnalysis()])
    check_batches(mesh)
    if not address:
        check_one_process()


if __name__ == "__main__":
    with tuning(**QUICK):
        main(*sys.argv[1:])
