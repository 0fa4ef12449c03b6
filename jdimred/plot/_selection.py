"""Figures of feature selection."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from sklearn.base import is_regressor

from jdimred.io import descriptions
from jdimred.plot import _style

_MOST_NAMED_STEPS = 25


def _score_name(selector: Any) -> str:
    if selector.scoring is not None:
        return selector.scoring if isinstance(selector.scoring, str) else "Score"
    if hasattr(selector, "classes_"):
        return "Accuracy"
    return "R\u00b2" if selector.estimator is None or is_regressor(selector.estimator) else "Score"


def selection_path(selector: Any, *, ax: Axes | None = None) -> Axes:
    """The score at each step of a `SequentialFeatureSelector` or `RFE`.

    The band is one standard deviation over the folds. Short paths name the column of each step.
    """
    sizes = descriptions.attribute(selector, "selection_path", "sizes_")
    values, spreads = np.asarray(selector.scores_), np.asarray(selector.score_stds_)
    ax = _style.frame(ax)
    few = len(sizes) <= _MOST_NAMED_STEPS
    ax.plot(sizes, values, "o-" if few else "-", color=_style.BLUE, ms=4, label="Score")
    if np.nansum(spreads):
        low, high = values - spreads, values + spreads
        ax.fill_between(sizes, low, high, color=_style.BLUE, alpha=0.2, lw=0, label="Over folds")
    kept = int(np.sum(selector.support_))
    ax.axvline(kept, color=_style.RED, linestyle="--", lw=1.2, label=f"Kept: {kept}")
    names = list(
        map(_style.literal, descriptions.variable_names(selector)[np.asarray(selector.order_)])
    )
    is_backward = len(sizes) > 1 and sizes[0] > sizes[-1]
    steps = (
        ["all", *(f"\u2212 {name}" for name in names)] if is_backward else [f"+ {n}" for n in names]
    )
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
