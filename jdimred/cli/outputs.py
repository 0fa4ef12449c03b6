"""Results as files."""

import json
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import jdimred
from jdimred.cli.result import Listing, Result
from jdimred.io import atomic, save
from jdimred.io.tables import write_csv

COMPARISON = "comparison.csv"
_TABLES = ("loadings", "coefficients", "selection")
_FIGURES = ["scree", "scores", "biplot", "loadings", "histograms", "regions"]
_FIGURES += ["embedding", "selection_path", "importances", "validation_curve"]
#: Every name that a run may write. Together they are one result, and are replaced together.
NAMES = ("scores.csv", "summary.json", "model.npz", *(f"{name}.csv" for name in _TABLES))
NAMES += tuple(f"{name}.png" for name in _FIGURES)


def require_free(folder: Path, names: tuple[str, ...], overwrite: bool) -> None:
    if blocker := next((own for own in (folder, *folder.parents) if own.is_file()), None):
        raise ValueError(f"{blocker} is a file, but --out needs a folder.")
    if not overwrite and (taken := [name for name in names if (folder / name).exists()]):
        held = ", ".join(taken)
        raise ValueError(f"{folder} already holds {held}. Pass --overwrite, or another --out.")


def _plain(value: Any) -> Any:
    """The value as strict JSON has it, in which a number that is not finite is null."""
    if isinstance(value, dict):
        return {name: _plain(own) for name, own in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, list):
        return [_plain(own) for own in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _records(listing: Listing) -> list[dict[str, Any]]:
    columns: dict[str, Any] = {"name": listing.names}
    columns |= {title.lower().replace(" ", "_"): own for title, own in listing.columns.items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def draw(figures: dict[str, Callable[[Any], Any]], folder: Path) -> list[str]:
    """Save the figures, and give any caution about them."""
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot

    from jdimred import plot

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        for name, make in figures.items():
            figure = make(plot).figure
            figure.savefig(folder / f"{name}.png", dpi=150)
            pyplot.close(figure)
    text = "The figures' font lacks some letters of the names. Set font.family in matplotlibrc."
    return [text] * any("missing from font" in str(warning.message) for warning in caught)


def write(result: Result, folder: Path, run: dict[str, Any], with_figures: bool) -> None:
    """``run`` names the file, the command and its settings."""
    # Applying a model leaves it, and whatever else describes its fit, in place.
    with atomic.new_files(folder, NAMES if result.is_new_model else ()) as staged:
        if result.scores is not None:
            write_csv(staged / "scores.csv", result.rows())
        for name in result.listings.keys() & _TABLES:
            listing = result.listings[name]
            columns = [("variable", listing.names), *listing.columns.items()]
            write_csv(staged / f"{name}.csv", columns)
        if result.is_new_model:
            result.model.preparation_ = result.data.preparation
            save(result.model, staged / "model.npz")
        if with_figures and result.figures:
            result.cautions += draw(result.figures, staged)
        listings = result.listings.items()
        summary = run | {
            "jdimred": jdimred.__version__,
            **dict(zip(("rows", "columns"), result.data.features.shape, strict=True)),
            "steps": result.data.steps,
            "cautions": result.cautions,
            "results": result.facts,
            **{name: _records(own) for name, own in listings if name not in (*_TABLES, "rows")},
        }
        text = json.dumps(_plain(summary), indent=2, allow_nan=False)
        (staged / "summary.json").write_text(text + "\n", "utf-8")


def write_comparison(rows: list[dict[str, Any]], folder: Path) -> None:
    titles = sorted(dict.fromkeys(name for row in rows for name in row), key="error".__eq__)
    with atomic.new_files(folder) as staged:
        columns = [(title, [_plain(row.get(title)) for row in rows]) for title in titles]
        write_csv(staged / COMPARISON, columns)
