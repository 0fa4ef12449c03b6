"""Figures of the axes and the columns: what each explains, stands for or adds to a score."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter
from sklearn.base import is_regressor

from jdimred.estimators.diagnostics import ParallelAnalysis, parallel_analysis
from jdimred.io import descriptions
from jdimred.plot import _style

# Simulating noise takes about a second at this width, and grows with its cube.
_MAX_SIMULATED_COLUMNS = 200
_MAX_WRITTEN_AXES = 10
_MAX_NAMED_STEPS = 25
_MAX_LINES = 5


def _noise(model: Any, parallel: bool | None) -> np.ndarray | None:
    """The shares that independent columns would reach by chance, if they are to be drawn."""
    on_correlations, size = getattr(model, "standardize", False), model.n_features_in_
    if parallel and not on_correlations:
        raise ValueError(
            "Parallel analysis compares correlations: fit PCA(standardize=True), or draw "
            "scree(parallel_analysis(x))."
        )
    if not (on_correlations and size <= _MAX_SIMULATED_COLUMNS if parallel is None else parallel):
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

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> ax = plot.scree(jdimred.PCA(2).fit(X))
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
    if is_model and len(places) <= _MAX_WRITTEN_AXES:
        ax.set_xticks(places, descriptions.axis_names(source, len(places)))
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.set(xlabel="Axis")
    ax.set_xlim(0.4, len(places) + 0.6)
    _style.legend_above(ax)
    return ax


def loadings(model: Any, *, most: int = 30, ax: Axes | None = None) -> Axes:
    """A heat map of the ``most`` strongest variables against the first ten axes.

    Columns that are named by numbers in order, such as wavelengths, give a line for each of the
    first five axes instead.

    It shows ``loadings_`` for PCA and factor analysis, ``structure_`` for LDA, and otherwise
    ``components_``.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> ax = plot.loadings(jdimred.PCA(2).fit(X))
    """
    matrix, measure = descriptions.loading_matrix(model)
    if (places := descriptions.positions(model)) is not None:
        ax, count = _style.frame(ax, 4), min(matrix.shape[1], _MAX_LINES)
        ax.axhline(0, color=_style.GREY, lw=0.6)
        for axis, colour in enumerate(_style.colours(count)):
            ax.plot(
                places,
                matrix[:, axis],
                color=colour,
                lw=1.2,
                label=descriptions.axis_names(model, count)[axis],
            )
        ax.set(xlabel="Column", ylabel=measure)
        _style.legend_above(ax)
        return ax
    matrix = matrix[:, :_MAX_WRITTEN_AXES]
    shown = descriptions.strongest(matrix, most)
    values, ax = matrix[shown], _style.frame(ax, _style.height_for(len(shown)))
    is_bounded = measure == "Correlation" or hasattr(model, "uniquenesses_")
    limit = max(np.abs(values).max(), is_bounded) or 1
    image = ax.imshow(values, "RdBu_r", aspect="auto", vmin=-limit, vmax=limit)
    ax.figure.colorbar(image, ax=ax, label=measure)
    decimals = max(1 - int(np.floor(np.log10(limit * 0.999))), 0)
    form = f"z.{decimals}f" if 0.01 < limit < 1e5 else ".0e"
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


def _score_name(selector: Any) -> str:
    if selector.scoring is not None:
        return selector.scoring if isinstance(selector.scoring, str) else "Score"
    if hasattr(selector, "classes_"):
        return "Accuracy"
    return "R\u00b2" if selector.estimator is None or is_regressor(selector.estimator) else "Score"


def selection_path(selector: Any, *, ax: Axes | None = None) -> Axes:
    """The score at each step of a `SequentialFeatureSelector` or `RFE`.

    The band is one standard deviation over the folds. Short paths name the column of each step.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> ax = plot.selection_path(jdimred.RFE(n_features_to_select=2).fit(X, y))
    """
    sizes = descriptions.attribute(selector, "selection_path", "sizes_")
    values, stds = np.asarray(selector.scores_), np.asarray(selector.score_stds_)
    ax = _style.frame(ax)
    few = len(sizes) <= _MAX_NAMED_STEPS
    ax.plot(sizes, values, "o-" if few else "-", color=_style.BLUE, ms=4, label="Score")
    if np.nansum(stds):
        low, high = values - stds, values + stds
        ax.fill_between(sizes, low, high, color=_style.BLUE, alpha=0.2, lw=0, label="Over folds")
    kept = int(np.sum(selector.support_))
    ax.axvline(kept, color=_style.RED, linestyle="--", lw=1.2, label=f"Kept: {kept}")
    names = map(_style.literal, descriptions.variable_names(selector)[np.asarray(selector.order_)])
    is_backward = len(sizes) > 1 and sizes[0] > sizes[-1]
    steps = ["all", *(f"\u2212 {n}" for n in names)] if is_backward else [f"+ {n}" for n in names]
    if few and len(steps) == len(sizes):
        ticks = [f"{step}  ({size})" for step, size in zip(steps, sizes, strict=True)]
        ax.set_xticks(sizes, ticks, rotation=50, ha="right", rotation_mode="anchor", size="small")
        ax.set_xlabel("Step (columns after it)")
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.set_xlabel("Columns")
    ax.xaxis.set_inverted(bool(is_backward))
    ax.set_ylabel(_score_name(selector))
    _style.legend_above(ax)
    return ax


def importances(selector: Any, *, most: int = 30, ax: Axes | None = None) -> Axes:
    """The ``most`` highest importances of a `ForestSelector`, or scores of a filter.

    Whiskers are one standard error. An infinite value is drawn to the edge and marked.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> ax = plot.importances(jdimred.SelectKBest(k=2).fit(X, y))
    """
    values, measure = descriptions.measure_of(selector)
    shown = np.argsort(-np.abs(values) if measure == "Score" else -values, kind="stable")[:most]
    kept, own = np.asarray(selector.support_)[shown], values[shown]
    edge = 1.1 * (np.abs(own[np.isfinite(own)]).max(initial=0) or 1)
    lengths, places = np.nan_to_num(own, posinf=edge, neginf=-edge), np.arange(len(shown))
    ax = _style.frame(ax, _style.height_for(len(shown)))
    for part, colour, label in ((kept, _style.BLUE, "Kept"), (~kept, _style.GREY, "Dropped")):
        if part.any():
            ax.barh(places[part], lengths[part], color=colour, label=label)
    for place in places[np.isinf(own)]:
        ax.text(lengths[place], place, " \u221e", va="center")
    if hasattr(selector, "importance_errors_"):
        errors = np.asarray(selector.importance_errors_)[shown]
        ax.errorbar(lengths, places, xerr=errors, fmt="none", color=_style.INK, lw=1)
    names = map(_style.literal, descriptions.variable_names(selector)[shown])
    ax.set_yticks(places, list(names), size="small")
    ax.set(xlabel=measure, ylim=(len(shown) - 0.4, -0.6))
    if len(shown) < len(values):
        ax.set_ylabel(f"The {len(shown)} highest of {len(values)} columns")
    _style.legend_above(ax)
    return ax
