"""Save one model of each kind, with its answers, for every later version to open.

    python3 run.py script write_fixtures

It adds what tests/data/saved/ lacks for the current format version. A released file never changes;
to rewrite one that has not been released, delete it first.
"""

import copy
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.feature_selection import chi2
from sklearn.pipeline import make_pipeline

import jdimred as jd
from jdimred.io import saved, tables
from jdimred.io.preparation import Ranks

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
    ranks = Ranks("Sepal.Length", 2.0, {"never": 1.0, "often": 2.0})
    model.preparation_ = replace(data.preparation, rules=[ranks, *data.preparation.rules[1:]])
    return model


CASES = {
    "StandardScaler": lambda: jd.StandardScaler().fit(X),
    "PCA": lambda: jd.PCA(2, standardize=True).fit(X),
    "LinearDiscriminantAnalysis": lambda: jd.LDA(priors=(0.5, 0.25, 0.25)).fit(X, Y),
    "GeneralizedDiscriminantAnalysis": lambda: jd.GDA().fit(X, Y),
    "FactorAnalysis": lambda: jd.FactorAnalysis(1, "minres").fit(X.iloc[:, :1].to_numpy() + NOISE),
    "PLSRegression": lambda: jd.PLSRegression().fit(X, NOISE.iloc[:, 0]),
    "PCA-rotated": lambda: jd.PCA(2, rotation="varimax", column_weight=[1, 1, 2, 0]).fit(X),
    "PLSDA": lambda: jd.PLSDA().fit(X, Y),
    "CCA": lambda: jd.CCA().fit(X, NOISE),
    "QuadraticDiscriminantAnalysis": lambda: jd.QDA(pooling=0.5).fit(X, Y),
    "SparseLDA": lambda: jd.SparseLDA().fit(X, Y),
    "TruncatedSVD": lambda: jd.TruncatedSVD(2).fit(X),
    "KernelPCA": lambda: jd.KernelPCA(2, kernel="rbf").fit(X),
    "TSNE": lambda: jd.TSNE(perplexity=5, method="fft").fit(X),
    "UMAP": lambda: jd.UMAP(5, init="random").fit(X),
    "VarianceThreshold": lambda: jd.VarianceThreshold(0.3).fit(X),
    "VIFSelector": lambda: jd.VIFSelector().fit(X),
    "SelectKBest": lambda: jd.SelectKBest(k=2).fit(X, Y),
    "SelectKBest-of-function": lambda: jd.SelectKBest(chi2, k=2).fit(X, Y),
    "SequentialFeatureSelector": lambda: jd.SequentialFeatureSelector(cv=3).fit(X, Y),
    "RFE": lambda: jd.RFE(jd.LDA()).fit(X, Y),
    "ForestSelector": lambda: jd.ForestSelector(5, n_features_to_select=2).fit(X, Y),
    "ControlLimits": lambda: jd.control_limits(jd.PCA(2, standardize=True), X, cv=3),
    "Batched": batch,
    "Batched-apart": lambda: jd.Batched(jd.PCA(2)).fit([X.iloc[:, :3], X[2:], X]),
    "Batched-pipeline": lambda: jd.Batched(make_pipeline(jd.PCA(2), jd.LDA())).fit([X] * 3, Y),
    "stream-of-columns": lambda: jd.StandardScaler().partial_fit(X),
    "stream-of-classes": lambda: jd.LDA().partial_fit(X[:20], Y[:20]),
    "stream-of-batches": lambda: jd.Batched(jd.PCA(2)).partial_fit([X, X, X[2:]]),
    "Preparation": from_the_command_line,
}


def answers(model):
    """What a user can get from a model: its attributes, and its results on new rows.

    A stream is first given one more chunk.
    """
    if hasattr(model, "contains"):
        return answers(model.pca) | {"alpha": model.alpha, "contains": model.contains(NEW)}
    is_batch = isinstance(model, jd.Batched)
    if "_stream" in vars(model):
        model = copy.deepcopy(model).partial_fit([NEW] * 3 if is_batch else NEW, Y)
    if is_batch:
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
            jd.save(model, folder / f"{name}.npz")
            print(f"Wrote {folder / name}.npz")


if __name__ == "__main__":
    main()
