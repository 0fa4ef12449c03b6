"""Springleaf Marketing Response, from 1934 columns to one axis, by PCA and by LDA.

Give the path of Kaggle's train.csv. Without it, a synthetic file of the same form is used.
"""

import tempfile
from pathlib import Path

from sklearn.metrics import roc_auc_score

from jdimred import LDA, PCA, plot
from jdimred.io import tables
from scripts import classic, write_springleaf


def study(file=None, synthetic_shape=(30_000, 1932)):
    with tempfile.TemporaryDirectory() as folder:
        path = file or write_springleaf.write(Path(folder, "train.csv"), *synthetic_shape)
        data = tables.prepare(tables.read(path), tables.Choices("target"))
    x, y = data.features, data.labels.data
    train, test = slice(len(x) * 4 // 5), slice(len(x) * 4 // 5, None)
    results, axes = {}, classic.panels(2)
    for name, model, ax in zip(
        ("PCA", "LDA"), (PCA(1, standardize=True), LDA()), axes, strict=True
    ):
        area = roc_auc_score(y[test], model.fit(x[train], y[train]).transform(x[test])[:, 0])
        results[f"Test AUC of {name}'s axis"] = max(area, 1 - area)
        title = f"{name}, held-out rows" + " (synthetic)" * (file is None)
        plot.histograms(model, x[test], y[test], ax=ax).set_title(title)
    return results, axes[0].figure


if __name__ == "__main__":
    classic.run(study, __doc__, takes_a_file=True)
