"""Figures of the axes: how much each explains, and which variables it stands for."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from jdimred.estimators.diagnostics import ParallelAnalysis, parallel_analysis
from jdimred.io import descriptions
from jdimred.plot import _style

# Simulating noise takes about a second at this width, and grows with its cube.
_MOST_SIMULATED_COLUMNS = 200
_MOST_WRITTEN_AXES = 10


def _noise(model: Any, parallel: bool | None) -> np.ndarray | None:
    """The shares that independent columns would reach by chance, if they are to be drawn."""
    on_correlations, size = getattr(model, "standardize", False), model.n_features_in_
    if parallel and not on_correlations:
        raise ValueError(
            "Parallel analysis compares correlations: fit PCA(standardize=True), or draw "
            "scree(parallel_analysis(x))."
        )
    if not (on_correlations and size <= _MOST_SIMULATED_COLUMNS if parallel is None else parallel):
        return None
    # Constant columns are not scaled to variance 1, and take no part.
    size = round(float(model.explained_variance_[0] / model.explained_variance_ratio_[0]))
    if size < 2:
        return None
    found = parallel_analysis(correlation=np.eye(size), n_samples=float(model.n_samples_))
    return found.thresholds / size


def scree(
    source: Any, *, parallel: bool | None = None, most: int = 30, ax: Axes | None = None
) -> Axes:
    """Each axis's share of the variance, their running total, and what noise would reach.

    Parameters
    ----------
    source : fitted estimator, or the result of `parallel_analysis`
        The second gives eigenvalues, and suits the choice of a number of factors.
    parallel : bool, optional
        Draw the 95% line of parallel analysis; axes above it stand out from noise. By default it
        is drawn for a standardised PCA of up to 200 columns.
    most : int
        How many axes to show at most.
    """
    is_model = not isinstance(source, ParallelAnalysis)
    if is_model:
        heights = descriptions.attribute(source, "scree", "explained_variance_ratio_")[:most]
        noise = _noise(source, parallel) if heights.any() else None
    else:
        heights, noise = source.eigenvalues[:most], source.thresholds
    ax, places = _style.frame(ax, 4), np.arange(len(heights)) + 1
    ax.bar(places, heights, color=_style.BLUE, label="Each axis")
    if is_model:
        ax.plot(places, heights.cumsum(), "o-", color=_style.INK, ms=4, lw=1, label="Cumulative")
        ax.yaxis.set_major_formatter(PercentFormatter(1))
        ax.set(ylabel=f"Share of {descriptions.share_of(source)}")
    else:
        ax.set(ylabel="Eigenvalue")
    if noise is not None:
        noise = noise[: len(places)]
        label = "Noise (parallel analysis)"
        ax.plot(places[: len(noise)], noise, "x--", color=_style.RED, ms=4, lw=1.2, label=label)
    if is_model and len(places) <= _MOST_WRITTEN_AXES:
        ax.set_xticks(places, descriptions.axis_names(source, len(places)))
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.set(xlabel="Axis")
    ax.set_xlim(0.4, len(places) + 0.6)
    _style.legend_above(ax)
    return ax


def loadings(model: Any, *, most: int = 30, ax: Axes | None = None) -> Axes:
    """A heat map of the ``most`` strongest variables against the first ten axes.

    It shows ``loadings_`` for PCA and factor analysis, ``structure_`` for LDA, and otherwise
    ``components_``.
    """
    matrix, measure = descriptions.loading_matrix(model)
    matrix = matrix[:, :_MOST_WRITTEN_AXES]
    shown = descriptions.strongest(matrix, most)
    values, ax = matrix[shown], _style.frame(ax, _style.height_for(len(shown)))
    is_bounded = measure == "Correlation" or hasattr(model, "uniquenesses_")
    limit = max(np.abs(values).max(), is_bounded) or 1
    image = ax.imshow(values, "RdBu_r", aspect="auto", vmin=-limit, vmax=limit)
    ax.figure.colorbar(image, ax=ax, label=measure)
    form = (
        f"z.{max(1 - int(np.floor(np.log10(limit * 0.999))), 0)}f" if 0.01 < limit < 1e5 else ".0e"
    )
    for (row, column), value in np.ndenumerate(values):
        ink = "white" if abs(value) > 0.6 * limit else _style.INK
        ax.text(column, row, format(value, form), ha="center", va="center", color=ink, size=7.5)
    titles = descriptions.axis_names(model, values.shape[1])
    if hasattr(model, "explained_variance_ratio_"):
        shares = np.asarray(model.explained_variance_ratio_)
        titles = [f"{title}\n{share:.1%}" for title, share in zip(titles, shares, strict=False)]
        ax.set_xlabel(f"Axis, and its share of {descriptions.share_of(model)}")
    ax.set_xticks(range(len(titles)), titles, size="small")
    names = map(_style.literal, descriptions.variable_names(model)[shown])
    ax.set_yticks(range(len(shown)), list(names), size="small")
    if len(shown) < len(matrix):
        ax.set_ylabel(f"The {len(shown)} strongest of {len(matrix)} variables")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return ax
