"""Save one model of each kind, with its answers, for every later version to open.

    python3 run.py script write_fixtures

It adds what tests/data/saved/ lacks for the current format version. A released file never changes;
to rewrite one that has not been released, delete it first.
"""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import jdimred as jd
from jdimred.io import saved, tables

FOLDER = Path(__file__).parents[1] / "tests/data/saved"
METHODS = ("transform", "predict", "predict_proba", "get_feature_names_out")

IRIS = pd.read_csv(Path(jd.__file__).with_name("io") / "datasets/iris.csv")
X, Y = IRIS.iloc[::5, :4], IRIS["Species"].to_numpy()[::5]
NEW = IRIS.iloc[2::5, :4]
NOISE = pd.DataFrame(np.random.RandomState(0).randn(30, 4), columns=X.columns)


def batch():
    """Members of unequal length, of which one fails."""
    with warnings.catch_warnings(action="ignore"):
        return jd.Batched(jd.LDA()).fit([X, X * np.nan, X[2:]], [Y, Y, Y[2:]])


def from_the_command_line():
    data = tables.prepare(tables.read("iris"), tables.Choices(drop=["Petal.Width"]))
    model = jd.PCA(2).fit(data.features)
    model.preparation_ = data.preparation
    return model


CASES = {
    "StandardScaler": lambda: jd.StandardScaler().fit(X),
    "PCA": lambda: jd.PCA(2, standardize=True).fit(X),
    "LinearDiscriminantAnalysis": lambda: jd.LDA(priors=(0.5, 0.25, 0.25)).fit(X, Y),
    "GeneralizedDiscriminantAnalysis": lambda: jd.GDA().fit(X, Y),
    "FactorAnalysis": lambda: jd.FactorAnalysis(1, "minres").fit(X.iloc[:, :1].to_numpy() + NOISE),
    "Batched": batch,
    "Preparation": from_the_command_line,
}


def answers(model):
    """What a user can get from a model: its attributes, and its results on new rows."""
    if isinstance(model, jd.Batched):
        return {"failed_": model.failed_, "errors_": str(model.errors_)} | answers(model[2])
    rows = NEW.reindex(columns=model.feature_names_in_, fill_value=0.5)
    found = {name: getattr(model, name, None) for name in dir(model) if name[-1] == "_" != name[0]}
    for name in filter(lambda name: hasattr(model, name), METHODS):
        found[name] = getattr(model, name)(*[rows] * (name != "get_feature_names_out"))
    plain = {name: np.array(own.tolist()) for name, own in found.items() if hasattr(own, "tolist")}
    return plain | {name: own for name, own in found.items() if isinstance(own, int | float)}


def main():
    folder = FOLDER / f"version-{len(saved.UPGRADES) + 1}"
    folder.mkdir(parents=True, exist_ok=True)
    for name, fit in CASES.items():
        if not (folder / f"{name}.npz").exists():
            model = fit()
            np.savez_compressed(folder / f"{name}.answers.npz", **answers(model))
            jd.io.save(model, folder / f"{name}.npz")
            print(f"Wrote {folder / name}.npz")


if __name__ == "__main__":
    main()
