"""Figures of experiments: scores over time, over a setting and over methods."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.ticker import MaxNLocator

from jdimred.experiments import Comparison, CrossDecoding, CrossValidation, PerDataset
from jdimred.plot import _style


def _require(result: Any, kind: type, source: str) -> None:
    if not isinstance(result, kind):
        raise TypeError(f"This figure needs the result of {source}, got a {type(result).__name__}.")


def _first(scores: Any) -> tuple[np.ndarray, str]:
    """The scores of the first scorer, and its name."""
    name, values = next(iter(scores.items())) if isinstance(scores, dict) else ("Score", scores)
    return np.asarray(values, np.float64), _style.literal(name)


def _times(times: Any, count: int) -> np.ndarray:
    times = np.arange(count) if times is None else np.asarray(times, np.float64)
    if times.shape != (count,):
        raise ValueError(f"times must have shape ({count},), got {times.shape}.")
    return times


def time_course(
    result: PerDataset,
    times: Any = None,
    *,
    correction: str = "cluster",
    alpha: float = 0.05,
    ax: Axes | None = None,
) -> Axes:
    """The score along the last axis of a batch, from `cross_validate` or `permutation_test`.

    Earlier axes, such as subjects, are drawn faintly behind their mean. A test along one axis also
    gets the band that holds 95% of its null scores, and its spans of ``corrected(correction)``
    p-values up to ``alpha``.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> ax = plot.time_course(jdimred.cross_validate(jdimred.Batched(jdimred.LDA()), [X, X], y))
    """
    _require(result, PerDataset, "an experiment on a Batched")
    is_test = hasattr(result, "null_scores")
    scores, name = _first(result.score if is_test else result.mean_score)
    times, ax = _times(times, scores.shape[-1]), _style.frame(ax, 3.6)
    lines = np.ma.masked_invalid(scores.reshape(-1, len(times)))
    if len(lines) > 1:
        ax.plot(times, lines.T, color=_style.BLUE, lw=0.6, alpha=0.3)
    ax.plot(times, lines.mean(axis=0), color=_style.BLUE, label="Observed")
    if is_test and scores.ndim == 1:
        low, high = np.quantile(_first(result.null_scores)[0], (0.025, 0.975), axis=-1)
        ax.fill_between(times, low, high, color=_style.GREY, alpha=0.4, lw=0, label="Chance (95%)")
        significant = _first(result.corrected(correction))[0] <= alpha
        edges = np.interp(np.arange(len(times) + 1) - 0.5, np.arange(len(times)), times)
        spans = edges[np.diff(significant, prepend=False, append=False)].reshape(-1, 2)
        for at, span in enumerate(spans):
            label = None if at else f"p \u2264 {alpha:g} ({correction})"
            ax.axvspan(*span, color=_style.RED, alpha=0.15, lw=0, label=label)
        _style.legend_above(ax)
    ax.set(xlabel="Time", ylabel=name)
    ax.margins(x=0)
    return ax


def decoding(
    result: CrossDecoding, times: Any = None, *, chance: float | None = None, ax: Axes | None = None
) -> Axes:
    """The matrix of `cross_decode`, averaged over any earlier axes. Colours diverge at ``chance``.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> ax = plot.decoding(jdimred.cross_decode(jdimred.LDA(), [X, X[:, ::-1]], y), chance=1 / 3)
    """
    _require(result, CrossDecoding, "cross_decode")
    scores, name = _first(result.mean_score)
    matrix = np.ma.masked_invalid(scores.reshape(-1, *scores.shape[-2:])).mean(axis=0)
    times, ax = _times(times, len(matrix)), _style.frame(ax)
    look: Any = {} if chance is None else {"cmap": "RdBu_r", "norm": CenteredNorm(chance)}
    image = ax.pcolormesh(times, times, matrix, rasterized=True, **look)
    ax.figure.colorbar(image, ax=ax, label=name)
    ax.set(xlabel="Testing time", ylabel="Training time", aspect="equal")
    return ax


def validation_curve(result: CrossValidation, *, ax: Axes | None = None) -> Axes:
    """The score of `cross_validate` over a grid of one setting, with its standard error.

    A scorer whose name begins with "neg_" is drawn as the error that it is.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> grid = {"shrinkage": [0.1, 0.5]}
    >>> ax = plot.validation_curve(jdimred.cross_validate(jdimred.LDA(), X, y, grid=grid))
    """
    _require(result, CrossValidation, "cross_validate")
    if result.best_params is None or len({key for own in result.params for key in own}) != 1:
        raise ValueError("A validation curve needs a grid of one setting.")
    ((setting, best),) = result.best_params.items()
    values, (scores, name) = [own[setting] for own in result.params], _first(result.grid_scores)
    if not all(isinstance(own, int | float | np.number) for own in values):
        values, best = [*map(_style.literal, values)], _style.literal(best)
    name = _style.literal(result.scoring) if name == "Score" else name
    scores, ax = scores * (-1 if name.startswith("neg_") else 1), _style.frame(ax, 4)
    means, errors = scores.mean(axis=1), scores.std(axis=1) / max(scores.shape[1] - 1, 1) ** 0.5
    ax.plot(values, means, "o-", color=_style.BLUE, ms=4, label="Mean over the folds")
    ax.fill_between(values, means - errors, means + errors, color=_style.BLUE, alpha=0.2, lw=0)
    ax.axvline(best, color=_style.RED, linestyle="--", lw=1.2, label=f"Best: {best}")
    if isinstance(best, int | np.integer):
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel=_style.literal(setting), ylabel=name.removeprefix("neg_").replace("_", " "))
    _style.legend_above(ax)
    return ax


def comparison(result: Comparison, *, alpha: float = 0.05, ax: Axes | None = None) -> Axes:
    """Each method's ranks and their mean, from `compare`.

    Methods whose Holm-corrected test against the best is above ``alpha`` share its colour.

    Examples
    --------
    >>> methods = {"lda": jdimred.LDA(), "shrunk": jdimred.LDA(shrinkage=0.5)}
    >>> ax = plot.comparison(jdimred.compare(methods, [load_iris()]))
    """
    _require(result, Comparison, "compare")
    means, tests = result.mean_ranks, result.pairwise
    best, ax = next(iter(means)), _style.frame(ax, _style.height_for(2 * len(means)))
    pairs = zip(tests["first"], tests["second"], tests["p_holm"], strict=True)
    beaten = {own for *pair, p in pairs if best in pair and p <= alpha for own in pair} - {best}
    ranks = result.ranks[~np.isnan(result.scores).all(axis=1)]
    for place, method in enumerate(means):
        own = ranks[:, result.methods.index(method)]
        heights = place + np.linspace(-0.2, 0.2, len(own) + 2)[1:-1]
        ax.plot(own, heights, ".", color=_style.GREY, label=None if place else "A dataset")
    kinds = (
        (False, _style.BLUE, "Mean"),
        (True, _style.RED, f"Behind the best (p \u2264 {alpha:g})"),
    )
    for is_beaten, colour, label in kinds:
        points = [(means[own], at) for at, own in enumerate(means) if (own in beaten) == is_beaten]
        if points:
            ax.plot(*np.transpose(points), "D", color=colour, label=label)
    ax.set_yticks(range(len(means)), [*map(_style.literal, means)])
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel=f"Rank by {_style.literal(result.scoring)}", ylim=(len(means) - 0.5, -0.5))
    _style.legend_above(ax)
    return ax
