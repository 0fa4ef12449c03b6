"""Real tables. Those of the folder in JDIMRED_DATA and Fashion-MNIST are left out where absent."""

import os
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets

from benchmarks import fashion

FOLDER = Path(os.environ.get("JDIMRED_DATA", "."))


def _bundled(name):
    return getattr(datasets, f"load_{name}")(return_X_y=True)


def _file(name, label, *dropped):
    table = pd.read_csv(FOLDER / name).dropna()
    y = table.pop(label).to_numpy()
    return pd.get_dummies(table.drop(columns=[*dropped]), drop_first=True).to_numpy(float), y


def _fashion(part):
    return fashion.fashion_mnist()[part : part + 2]


# The code may be tuned on the first half. The second gives the published figures.
TUNED = {
    "wine": partial(_bundled, "wine"),
    "digits": partial(_bundled, "digits"),
    "smarket": partial(_file, "smarket.csv", "Direction", "Today", "Year"),
    "sonar": partial(_file, "sonar.csv", "Class"),
    "khan": partial(_file, "khan.csv.gz", "tumor", "split"),
    "gasoline": partial(_file, "gasoline.csv.gz", "octane"),
    "fashion-train": partial(_fashion, 0),
}
UNSEEN = {
    "iris": partial(_bundled, "iris"),
    "cancer": partial(_bundled, "breast_cancer"),
    "diabetes": partial(_bundled, "diabetes"),
    "tictactoe": partial(_file, "tictactoe.csv", "class"),
    "bfi": partial(_file, "bfi.csv", "A1"),
    "coffee": partial(_file, "coffee_ftir.csv.gz", "origin"),
    "fashion-test": partial(_fashion, 2),
}


@cache
def split(name):
    """x, y, x_test, y_test, with a quarter of the rows held out. Classes are integer codes."""
    x, y = (TUNED | UNSEEN)[name]()
    classes, codes = np.unique(y, return_inverse=True)
    y = codes if len(classes) <= 10 else y
    train, test = np.split(np.random.default_rng(0).permutation(len(x)), [3 * len(x) // 4])
    return x[train], y[train], x[test], y[test]
