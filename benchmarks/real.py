"""Every method on real tables, beside its fastest peer that is as accurate.

    python -m benchmarks.real [PATTERN] [--cold]

PATTERN is a regular expression for "half table method interface", where the half is "tuned" or
"unseen". A cell is a fit, and its use on the held-out rows. --cold adds two fresh processes a cell.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jdimred
from benchmarks.real_methods import METHODS
from benchmarks.real_tables import TUNED, UNSEEN, split

_SECONDS_EACH = 0.15
# Idle BLAS threads spin for this long before they sleep.
_SPIN_SECONDS = 0.15
_MEMBERS, _MAX_MEMBER_CELLS = 64, 20_000
_BY_SCRIPT = """
import sys, pandas as pd
from benchmarks.real_methods import METHODS
x = pd.read_csv(sys.argv[1])
y = x.pop("label")
METHODS[sys.argv[2]].peers(x)[sys.argv[3]]().fit(x, y)
"""


def once(run):
    start = time.perf_counter()
    return jax.block_until_ready(run()), time.perf_counter() - start


def seconds(run):
    """The median of as many runs as fit in a moment, and of one if it is slow."""
    times = []
    while sum(times) < _SECONDS_EACH or (len(times) < 3 and sum(times) < 0.5):
        times.append(once(run)[1])
    return statistics.median(times)


def _use(make, verb, x, y, x_test):
    if verb == "fit_transform":
        return make().fit_transform(x)
    return getattr(make().fit(x, y), verb)(x_test)


def _through_core(method, x, y, x_test):
    estimator = method.ours()
    job = estimator._job(len(x), estimator._dataset(x, y, None)[1], None)
    x, y, x_test = jax.device_put((x, y, x_test))
    core = job.method.core
    return lambda: getattr(core, method.verb)(
        core.fit(*job.arguments(x, y), **job.settings), x_test
    )


def _as_batch(method, x, y, x_test):
    xs, tests = (np.stack([own] * _MEMBERS) for own in (x, x_test))
    return lambda: _use(lambda: jdimred.Batched(method.ours()), method.verb, xs, y, tests)[0]


def _process(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True, **options)


def _commands(name, peer, x, y):
    """The seconds of our command, once its programs are on disk, and of a bare script."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        pd.DataFrame(x).add_prefix("x").assign(label=y).to_csv(path, index=False)
        ours = ("-m", "jdimred", *METHODS[name].command.split(), path, "--label", "label")
        lines = ours, ours, ("-c", _BY_SCRIPT, path, name, peer)
        return [once(lambda line=line: _process(*line).returncode)[1] for line in lines][1:]


def _data(table, method):
    x, y, x_test, y_test = split(table)
    count = method.most_rows
    return x[:count], y[:count], x_test[:count], y_test[:count]


def first_call(table, name):
    """Print the seconds of this process's first call, after its imports."""
    method = METHODS[name]
    given = _data(table, method)[:3]
    method.ours()
    print(once(partial(_use, method.ours, method.verb, *given))[1])


def _cold(table, name):
    script = f"from benchmarks.real import first_call; first_call({table!r}, {name!r})"
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"JDIMRED_CACHE": folder}
        return [float(_process("-c", script, env=environment).stdout) for _ in range(2)]


def cells(table, name, interfaces):
    """For each interface: our seconds and quality, and the best peer's, with its name."""
    method, peers = METHODS[name], []
    x, y, x_test, y_test = _data(table, method)
    if not method.suits(x, y):
        return
    judged = (x, y) if method.verb == "fit_transform" else (x_test, y_test)

    def measured(run):
        quality = method.quality(np.asarray(run()), *judged)
        time.sleep(_SPIN_SECONDS)
        return seconds(run), quality

    ours = measured(partial(_use, method.ours, method.verb, x, y, x_test))
    for title, make in method.peers(x).items():
        # A peer may refuse a table.
        with suppress(ValueError, np.linalg.LinAlgError):
            peers.append((*measured(partial(_use, make, method.verb, x, y, x_test)), title))
    peer = min([own for own in peers if own[1] >= ours[1] - 0.01 * abs(ours[1])] or peers)
    is_pure = not method.ours()._fits_alone and name not in (
        "TSNE",
        "UMAP",
        "forest",
        "SelectKBest",
    )
    if "objects" in interfaces:
        yield "objects", ours, peer
    if "core" in interfaces and is_pure and name != "PLS":
        with jax.enable_x64(x.dtype == np.float64):
            yield "core", measured(_through_core(method, x, y, x_test)), peer
    if "Batched" in interfaces and is_pure and x.size <= _MAX_MEMBER_CELLS:
        duration, quality = measured(_as_batch(method, x, y, x_test))
        yield "Batched", (duration / _MEMBERS, quality), peer
    if "command" in interfaces and method.command:
        mine, theirs = _commands(name, peer[2], x, y)
        yield "command", (mine, ours[1]), (theirs, *peer[1:])


def main(pattern, cold):
    warnings.simplefilter("ignore")
    ratios = defaultdict(list)
    heads = (
        "Table|Method|Interface|Ours (s)|Peer (s)|Ratio|Quality|Peer's|Peer|First ever, later (s)"
    )
    print(f"|{heads}|\n" + "|---" * (heads.count("|") + 1) + "|")
    for table, name in product(TUNED | UNSEEN, METHODS):
        half, every = (
            "tuned" if table in TUNED else "unseen",
            ("objects", "core", "Batched", "command"),
        )
        wanted = [own for own in every if re.search(pattern, f"{half} {table} {name} {own}")]
        with suppress(FileNotFoundError):
            for interface, ours, peer in cells(table, name, wanted) if wanted else ():
                ratios[half, interface].append(ratio := peer[0] / ours[0])
                first = _cold(table, name) if cold and interface == "objects" else ()
                times = f"{ours[0]:.2g}|{peer[0]:.2g}|{ratio:.2f}"
                rest = f"{ours[1]:.4g}|{peer[1]:.4g}|{peer[2]}"
                starts = ", ".join(f"{own:.2f}" for own in first)
                print(f"|{table}|{name}|{interface}|{times}|{rest}|{starts}|", flush=True)
    for (half, interface), own in ratios.items():
        mean, losses = statistics.geometric_mean(own), sum(ratio < 1 for ratio in own)
        print(f"{half}, {interface}: geometric mean {mean:.1f}x; {losses} of {len(own)} lose")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--cold", action="store_true")
    main(**vars(parser.parse_args()))
