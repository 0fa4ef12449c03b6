"""Every method, verb, shape, dtype, layout and interface, beside its fastest peer.

python -m benchmarks.matrix [PATTERN] [--save FILE]

PATTERN is a regular expression for "method shape dtype layout interface". With --save, cells are
appended to FILE as they finish, and the table covers all cells in it.
"""

import argparse
import copy
import json
import re
import subprocess
import sys
import tempfile
import time
import warnings
from functools import cache, lru_cache, partial
from itertools import groupby, product
from pathlib import Path

import jax
import numpy as np
import pandas as pd

from benchmarks import data
from benchmarks.matrix_methods import METHODS, SHAPES
from jdimred import Batched

_SECONDS_EACH = 0.15
# Idle BLAS threads spin for this long before they sleep.
_SPIN_SECONDS = 0.15
_MEMBERS = 64
_TOLERANCE = 1e-4
_BY_SCRIPT = """
import sys, pandas as pd
from benchmarks.matrix_methods import METHODS
x = pd.read_csv(sys.argv[1])
y = x.pop("label")
METHODS[sys.argv[2]].peers(x.shape)[sys.argv[3]]().fit(x, y)
"""


def variants():
    """Each factor is varied against float32, C order and the objects."""
    for method, shape in product(METHODS, SHAPES):
        own = METHODS[method]
        if shape not in own.shapes:
            continue
        yield from ((method, shape, dtype, "C", "object") for dtype in own.dtypes)
        if shape in own.varied:
            yield from ((method, shape, "float32", way, "object") for way in ("Fortran", "frame"))
            if own.core:
                yield method, shape, "float32", "C", "core"
        if shape == "tiny" and own.batched:
            yield method, shape, "float32", "C", "Batched"
        if own.command and shape in ("tiny", *own.varied[:1]):
            yield method, shape, "float64", "C", "command"


def seconds(run):
    """The median of as many runs as fit in a moment, and of one if it is slow."""
    times = []
    while sum(times) < _SECONDS_EACH or (len(times) < 3 and sum(times) < 1):
        start = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def once(run):
    start = time.perf_counter()
    return jax.block_until_ready(run()), time.perf_counter() - start


@lru_cache(maxsize=1)
def table(shape):
    return data.classes(*SHAPES[shape], seed=7)


def _calls(make, verbs, x, y):
    """Each verb as a call, the time of the first fit, and its model."""
    model, first = once(lambda: make().fit(x, y))
    # scikit-learn's least-squares LDA only classifies.
    verbs = ("predict",) if getattr(model, "solver", None) == "lsqr" else verbs
    # A copy, since scikit-learn halves the work of a kernel if it is handed its training array.
    new = copy.deepcopy(x)
    rest = {verb: partial(getattr(model, verb), new) for verb in verbs}
    return {"fit": lambda: make().fit(x, y)} | rest, first, model


def _core_calls(method, x, y):
    module, fit = method.core(int(y.max()) + 1)
    x, y = jax.device_put((x, y))
    model, first = once(lambda: fit(x, y))
    rest = {verb: partial(getattr(module, verb), model, x) for verb in method.verbs}
    return {"fit": lambda: fit(x, y)} | rest, first, model


def _commands(name, method, x, y):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        pd.DataFrame(x).add_prefix("x").assign(label=y).to_csv(
            path, index=False, float_format="%.6g"
        )

        def timed(*arguments):
            run = partial(subprocess.run, check=True, capture_output=True)
            return once(lambda: run([sys.executable, *arguments]).returncode)[1]

        ours = ("-m", "jdimred", *method.command, path, "--label", "label")
        first, warm = timed(*ours), timed(*ours)
        peers = {peer: timed("-c", _BY_SCRIPT, path, name, peer) for peer in method.peers(x.shape)}
    yield "fit", warm, first, *min(peers.items(), key=lambda item: item[1])


_first_scores = {}


def _check_agreement(key, scores):
    """Every dtype, layout and interface must give the scores of the first."""
    scores = np.asarray(scores)
    scores = scores[0] if scores.ndim == 3 else scores
    scores = scores[:: len(scores) // 500 + 1, :3]
    expected = _first_scores.setdefault(key, scores)
    np.testing.assert_allclose(
        scores, expected, atol=0.01 * np.abs(expected).max(), err_msg=str(key)
    )


def _given(name, shape, dtype, layout):
    x, y = table(shape)
    x = x.astype(dtype, order="C" if layout == "C" else "F")
    x = pd.DataFrame(x, copy=False).add_prefix("x") if layout == "frame" else x
    return x, y if METHODS[name].labelled else None


@cache
def _exact_singular_values(shape, centred):
    x = table(shape)[0].astype(np.float64)
    return np.linalg.svd(x - centred * x.mean(axis=0), compute_uv=False)[: len(x) - centred]


def _error(name, shape, model):
    """The worst relative error of a squared singular value, for the methods that have them."""
    if not name.startswith(("PCA", "SVD")):
        return 0.0
    exact = _exact_singular_values(shape, name.startswith("PCA"))
    found = np.atleast_2d(
        model.singular_values if hasattr(model, "status") else model.singular_values_
    )[0, : len(exact)]
    return float(np.max(np.abs((found / exact[: len(found)]) ** 2 - 1)))


@cache
def _fastest_peers(name, *variant):
    """Among those that are accurate enough or, if none is, the most accurate."""
    method, (x, y), best = METHODS[name], _given(name, *variant), {}
    fits = {peer: _calls(make, method.verbs, x, y) for peer, make in method.peers(x.shape).items()}
    errors = {peer: _error(name, variant[0], fit[2]) for peer, fit in fits.items()}
    for peer, (calls, first, _) in fits.items():
        if errors[peer] > max(_TOLERANCE, min(errors.values())):
            continue
        time.sleep(_SPIN_SECONDS)
        for verb, call in calls.items():
            slow = verb == "fit" and first > 1 and not method.peer_compiles
            best[verb] = min(best.get(verb, (np.inf,)), (first if slow else seconds(call), peer))
    time.sleep(_SPIN_SECONDS)
    return best


def measure(name, shape, dtype, layout, interface):
    """For each verb: our warm time and our first, and the fastest peer with its warm time."""
    method, (x, y) = METHODS[name], _given(name, shape, dtype, layout)
    if interface == "command":
        yield from _commands(name, method, x, y)
        return
    ours = partial(method.ours, x.shape)
    if interface == "core":
        calls, first, model = _core_calls(method, x, y)
    elif interface == "Batched":
        calls, first, model = _calls(
            lambda: Batched(ours()), method.verbs, np.stack([x] * _MEMBERS), y
        )
    else:
        calls, first, model = _calls(ours, method.verbs, x, y)
    firsts = {verb: first if verb == "fit" else once(call)[1] for verb, call in calls.items()}
    warm = {verb: seconds(call) for verb, call in calls.items()}
    if "transform" in calls and method.repeatable:
        _check_agreement((name, shape), calls["transform"]())
    assert (error := _error(name, shape, model)) <= _TOLERANCE, (name, shape, dtype, error)
    times = _MEMBERS if interface == "Batched" else 1
    for verb, (taken, peer) in _fastest_peers(name, shape, dtype, layout).items():
        yield verb, warm[verb], firsts[verb], peer, taken * times


def report(cells):
    """Markdown: the ratios of the verbs, and those of each variant of a shape side by side."""
    ratios = {key: peer / warm for key, (warm, _, _, peer) in cells.items()}

    def shown(ratio):
        text = f"{ratio:.1f}" if ratio < 9.95 else f"{ratio:.0f}"
        return text if ratio >= 1 else f"**{text}**"

    columns = list(dict.fromkeys(key[2:5] for key in variants_in_order(cells)))
    titles = [
        " ".join(p for p in c if p not in ("C", "object")).replace("float32 ", "") for c in columns
    ]
    lines = [["Method", "Shape", *titles], ["---"] * (len(columns) + 2)]
    for row, keys in groupby(variants_in_order(cells), lambda key: key[:2]):
        keys = list(keys)
        parts = (" / ".join(shown(ratios[k]) for k in keys if k[2:5] == c) for c in columns)
        lines.append([*row, *parts])
    values = np.array(list(ratios.values()))
    summary = (
        f"{len(values)} cells, geometric mean {np.exp(np.log(values).mean()):.2f}x, "
        f"{np.sum(values < 1)} slower than the peer."
    )
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", summary])


def variants_in_order(cells):
    return [key for variant in variants() for key in cells if key[:5] == variant]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--save", type=Path)
    options, records = parser.parse_args(), []
    warnings.simplefilter("ignore")
    for variant in sorted(variants(), key=lambda variant: list(SHAPES).index(variant[1])):
        if not re.search(options.pattern, " ".join(variant)):
            continue
        for verb, warm, first, peer, theirs in measure(*variant):
            records.append([[*variant, verb], [warm, first, peer, theirs]])
            times = f"{warm * 1e3:.3g} / {theirs * 1e3:.3g} ms ({peer}), first {first:.1f} s"
            print(f"{theirs / warm:6.1f}x", *variant, verb, times, flush=True)
            if options.save:
                with options.save.open("a") as file:
                    print(json.dumps(records[-1]), file=file)
        jax.clear_caches()  # Each program of the core takes a hundred of Linux's memory maps.
    if options.save:
        records = [json.loads(line) for line in options.save.read_text().splitlines()]
    print(report({tuple(key): value for key, value in records}))


if __name__ == "__main__":
    main()
