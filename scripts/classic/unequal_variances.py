"""Two synthetic classes with one mean, which differ only in variance: LDA fails, GDA does not."""

import numpy as np

from jdimred import GDA, LDA, plot
from scripts import classic


def study():
    y = np.tile(["narrow", "wide"], 400)
    x = np.random.default_rng(0).standard_normal((800, 2)) * np.where(y == "wide", 4, 1)[:, None]
    train, test = slice(400), slice(400, None)
    results, axes = {}, classic.panels(2)
    for name, model, ax in zip(("LDA", "GDA"), (LDA(), GDA()), axes, strict=True):
        score = model.fit(x[train], y[train]).score(x[test], y[test])
        results[f"Test accuracy of {name}"] = score
        plot.regions(model, x[test], y[test], ax=ax).set_title(f"{name}: {score:.0%} right")
    return results, axes[0].figure


if __name__ == "__main__":
    classic.run(study, __doc__)
