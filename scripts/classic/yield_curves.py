"""The level, slope and curvature of yield curves, as the principal components of daily changes.

Without a file the curves are synthetic, from the model of Nelson and Siegel. A real file has one
row for each day, in order, and one column for each maturity, from short to long.
"""

import numpy as np
import pandas as pd

from jdimred import PCA, plot
from jdimred.io import tables
from scripts import classic

YEARS = np.array([0.25, 0.5, 1, 2, 3, 5, 7, 10, 20, 30])


def synthetic(days=1000):
    rng = np.random.default_rng(0)
    decay = np.exp(-0.7 * YEARS)
    slope = (1 - decay) / (0.7 * YEARS)
    shapes = np.array([np.ones_like(YEARS), slope, slope - decay])
    factors = np.array([4, -1, 0]) + np.cumsum(
        rng.standard_normal((days, 3)) * (0.05, 0.05, 0.08), axis=0
    )
    curves = factors @ shapes + 0.003 * rng.standard_normal((days, len(YEARS)))
    return pd.DataFrame(curves, columns=[f"{years:g}y" for years in YEARS])


def study(file=None):
    if file is None:
        curves = synthetic()
    else:
        # A gap filled with the mean would look like two large changes.
        choices = tables.Choices(for_correlations=True)
        curves = tables.prepare(tables.read(file), choices).features
    model = PCA(3).fit(curves.diff().dropna())
    left, right = classic.panels(2)
    plot.scree(model, ax=left)
    results = {}
    names, shares = ("Level", "Slope", "Curvature"), model.explained_variance_ratio_
    looks = zip(("#0072B2", "#E69F00", "#009E73"), "os^", strict=True)
    for name, share, axis, (colour, marker) in zip(
        names, shares, model.components_, looks, strict=True
    ):
        results[f"{name}: share of variance"] = share
        results[f"{name}: changes of sign"] = np.count_nonzero(np.diff(np.sign(axis)))
        right.plot(curves.columns, axis, color=colour, marker=marker, label=name)
    right.axhline(0, color="grey", lw=0.8)
    right.set(
        xlabel="Maturity", ylabel="Weight", title="Components" + " (synthetic)" * (file is None)
    )
    right.spines[["top", "right"]].set_visible(False)
    right.legend(frameon=False)
    return results, left.figure


if __name__ == "__main__":
    classic.run(study, __doc__, takes_a_file=True)
