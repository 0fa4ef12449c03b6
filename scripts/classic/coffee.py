"""Five coffees, from an electronic nose's 60 readings to 3 axes, by PCA and by LDA.

Without a file the data is synthetic: the strength of each sniff moves all sensors together and
far more than the coffee does. A real file needs a column named "coffee".
"""

import numpy as np

from jdimred import LDA, PCA, plot
from jdimred.io import tables
from scripts import classic

COFFEES = ("Sulawesi", "Kenya", "Arabian", "Sumatra", "Colombia")


def synthetic(sniffs=90, sensors=60):
    rng = np.random.default_rng(0)
    codes = np.repeat(np.arange(len(COFFEES)), sniffs)
    aromas = rng.standard_normal((len(COFFEES), 3)) @ rng.standard_normal((3, sensors)) * 0.6
    conditions = rng.standard_normal((len(codes), 4)) * (4, 3, 2, 1.5)
    drift = conditions @ rng.standard_normal((4, sensors))
    return aromas[codes] + drift + rng.standard_normal(drift.shape), np.array(COFFEES)[codes]


def study(file=None):
    if file is None:
        x, y = synthetic()
    else:
        data = tables.prepare(tables.read(file), tables.Choices("coffee"))
        x, y = data.features.to_numpy()[~data.labels.mask], data.labels.compressed()
    train, test = slice(0, None, 2), slice(1, None, 2)
    results, axes = {}, classic.panels(2)
    for name, model, ax in zip(("PCA", "LDA"), (PCA(3), LDA(3)), axes, strict=True):
        z = model.fit(x[train], y[train]).transform(x)
        score = LDA().fit(z[train], y[train]).score(z[test], y[test])
        results[f"Test accuracy on {name}'s three axes"] = score
        title = f"{name}, held-out sniffs" + " (synthetic)" * (file is None)
        plot.scores(model, x[test], y[test], ax=ax).set_title(title)
    return results, axes[0].figure


if __name__ == "__main__":
    classic.run(study, __doc__, takes_a_file=True)
