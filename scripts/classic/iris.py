"""PCA against LDA on iris, from 4 columns to 2. PCA keeps variance; LDA keeps the classes apart."""

from jdimred import LDA, PCA, plot
from jdimred.io import tables
from scripts import classic


def study():
    data = tables.prepare(tables.read("iris"), tables.Choices("Species"))
    x, y = data.features, data.labels.data
    results, axes = {}, classic.panels(2)
    for name, model, ax in zip(("PCA", "LDA"), (PCA(2), LDA(2)), axes, strict=True):
        z = model.fit_transform(x, y)
        results[f"Training accuracy on {name}'s two axes"] = LDA().fit(z, y).score(z, y)
        plot.scores(model, x, y, ax=ax).set_title(name)
    return results, axes[0].figure


if __name__ == "__main__":
    classic.run(study, __doc__)
