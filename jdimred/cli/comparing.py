"""`jdimred compare`: classifiers on the same folds of many files."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.pipeline import make_pipeline

import jdimred
from jdimred.cli import outputs, summary
from jdimred.cli.result import Listing, labelled_rows
from jdimred.experiments import Comparison
from jdimred.io import atomic, tables

NAMES = (outputs.COMPARISON, "pairwise.csv", "comparison.png")
METHODS: dict[str, Callable[[], Any]] = {
    "lda": lambda: jdimred.LDA(),
    "shrunk-lda": lambda: jdimred.LDA(shrinkage="auto"),
    "pca+lda": lambda: make_pipeline(jdimred.PCA(0.9, standardize=True), jdimred.LDA()),
    "qda": lambda: jdimred.QDA(pooling=0.1, shrinkage=0.1),
    "gda": lambda: make_pipeline(jdimred.StandardScaler(), jdimred.GDA()),
}


def compare(
    sources: list[str], prepared: Callable[[str], Any], methods: list[str], cv: int, scoring: str
) -> Comparison:
    """Folds are shuffled, as files are often sorted."""

    def load(source: str) -> tuple[Any, np.ndarray]:
        data = prepared(source)
        rows = labelled_rows(data)
        summary.show_lines(*(f"{source}: {line}" for line in tables.described(data.steps)))
        return rows

    if unknown := [name for name in methods if name not in METHODS]:
        raise ValueError(f"There is no method {unknown[0]!r}. They are: {', '.join(METHODS)}.")
    datasets = {source: partial(load, source) for source in sources}
    chosen = {name: METHODS[name]() for name in methods or METHODS}
    return jdimred.compare(chosen, datasets, cv, scoring, random_state=0)


def show(found: Comparison) -> None:
    scores = dict(zip(found.methods, found.scores.T, strict=True))
    summary.show_whole(Listing(found.scoring, found.datasets, scores, ".3f"))
    ranks = {"Mean rank": np.array([*found.mean_ranks.values()])}
    summary.show_whole(Listing("Method", [*found.mean_ranks], ranks, ".2f"))
    if len(tests := found.pairwise):
        names = {"Wins": "wins", "Losses": "losses", "p (Holm)": "p_holm"}
        columns = {title: tests[name].to_numpy() for title, name in names.items()}
        pairs = [*tests["first"] + " against " + tests["second"]]
        summary.show_whole(Listing("Pair", pairs, columns, ".3g"))


def write(found: Comparison, folder: Path, with_figure: bool) -> None:
    with atomic.new_files(folder, NAMES) as staged:
        for name, table in zip(NAMES, (found.to_frame(), found.pairwise), strict=False):
            tables.write_csv(staged / name, [(own, table[own].tolist()) for own in table])
        if with_figure:
            outputs.draw({"comparison": lambda plot: plot.comparison(found)}, staged)
