"""Draw docs/overview.png, the README's picture: python3 run.py script draw_overview"""

from pathlib import Path

from sklearn.datasets import load_digits

from jdimred import LDA, PCA, TSNE, plot
from jdimred.io import tables
from scripts import classic


def main():
    left, middle, right = classic.panels(3, width=4.6)
    arrests = tables.prepare(tables.read("usarrests")).features
    pca = PCA(2, standardize=True).fit(arrests)
    plot.biplot(pca, arrests, ax=left).set_title("PCA of US arrests")

    iris = tables.prepare(tables.read("iris"), tables.Choices("Species"))
    x, y = iris.features, iris.labels.data
    plot.regions(LDA().fit(x, y), x, y, ax=middle).set_title("LDA of iris")

    x, y = load_digits(return_X_y=True)
    plot.embedding(TSNE().fit(x), y, ax=right).set_title("t-SNE of handwritten digits")
    left.figure.savefig(Path(__file__).parents[1] / "docs/overview.png", dpi=110)


if __name__ == "__main__":
    main()
