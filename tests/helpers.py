import json
import os
import re
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

import jax
import numpy as np
import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]
# Unoptimised programs, and wide buckets in which many tests share them.
QUICK = {"usual_opt_level": 0, "min_rows": 128, "min_columns": 32, "min_members": 8}
_FOLDERS = (ROOT / "tests/data", ROOT / "jdimred/io/datasets")


def data_file(name):
    """A file of the repository, or else of the folder in JDIMRED_DATA."""
    outside = os.environ.get("JDIMRED_DATA")
    folders = (*_FOLDERS, *((Path(outside), Path(outside, "reference")) if outside else ()))
    for folder in folders:
        for path in (folder / name, folder / f"{name}.gz"):
            if path.exists():
                return path
    if outside:
        raise FileNotFoundError(f"{name} is not in JDIMRED_DATA={outside}")
    return pytest.skip(f"{name} may not be redistributed; set JDIMRED_DATA to its folder")


def frame(name):
    return pd.read_csv(data_file(f"{name}.csv"))


def reference(name, block):
    return json.loads(data_file(f"{name}.json").read_text())["blocks"][block]


def values(entry):
    return np.array(entry["values"] if isinstance(entry, dict) else entry)


def rows(entry):
    return np.array(entry["rows"], int) - 1


def close(actual, expected, tolerance=1e-9):
    """Equal to within ``tolerance`` of the largest expected entry."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) or 1
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def close_trees(actual, expected, tolerance=1e-9):
    jax.tree.map(lambda a, b: close(a, b, tolerance), actual, expected)


def signed_like(columns, target):
    return columns * np.sign(np.sum(columns * target, axis=0))


def with_spectrum(rng, n_rows, n_features, variances):
    """A centred table whose covariance has exactly these leading eigenvalues, and its axes."""
    left = rng.standard_normal((n_rows, len(variances)))
    left = np.linalg.qr(left - left.mean(0))[0]
    axes = np.linalg.qr(rng.standard_normal((n_features, len(variances))))[0]
    return left * np.sqrt(np.asarray(variances) * (n_rows - 1)) @ axes.T, axes


def labelled(rng, n_rows=60, n_features=5, n_classes=3):
    y = rng.permutation(n_rows) % n_classes
    mixing = np.eye(n_features) + 0.3 * rng.standard_normal((n_features, n_features))
    shifts = 1.5 * rng.standard_normal((n_classes, n_features))
    return (rng.standard_normal((n_rows, n_features)) + shifts[y]) @ mixing + 3, y


@cache
def examples_of(page):
    """Run the Python blocks of a page as one module, and give the names that they define."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    module = sys.modules[page] = ModuleType(page)
    exec(compile("\n".join(blocks), page, "exec"), vars(module))
    return vars(module)
