"""Figures of new rows against the limits of a PCA."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jdimred.experiments import ControlLimits
from jdimred.io import descriptions
from jdimred.plot import _style

_STATISTICS = {"t_squared": ("T\u00b2", _style.BLUE), "residual": ("Residual", _style.RED)}


def _require(limits: Any) -> None:
    if not isinstance(limits, ControlLimits):
        raise TypeError(f"This figure needs the result of control_limits, got {limits!r:.60}.")


def control_chart(limits: ControlLimits, x: Any, *, ax: Axes | None = None) -> Axes:
    """Each row's T-squared and residual as multiples of their limits, with the alarms marked.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> ax = plot.control_chart(jdimred.control_limits(jdimred.PCA(2), X[:50]), X)
    """
    _require(limits)
    ax = _style.frame(ax, 3.6)
    for name, (title, colour) in _STATISTICS.items():
        limit = getattr(limits, name)
        ratios = np.asarray(getattr(limits.pca, name)(x)) / limit
        look: Any = {"marker": "o", "ms": 3, "markevery": ratios > 1, "lw": 0.8}
        ax.plot(ratios, color=colour, label=f"{title} (limit {limit:.3g})", **look)
    ax.axhline(
        1, color=_style.INK, linestyle="--", lw=1, label=f"{100 * limits.alpha:g}% false alarms"
    )
    ax.set(xlabel="Row", ylabel="Multiple of the limit", yscale="log")
    ax.set_ylim(bottom=max(ax.get_ylim()[0], 1e-3))
    _style.legend_above(ax)
    return ax


def contributions(
    limits: ControlLimits, x: Any, row: int = 0, *, most: int = 20, ax: Axes | None = None
) -> Axes:
    """The ``most`` variables that add most to one row's two statistics, in shares of their limits.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> ax = plot.contributions(jdimred.control_limits(jdimred.PCA(2), X[:50]), X, 100)
    """
    _require(limits)
    own = x.iloc[[row]] if hasattr(x, "iloc") else np.asarray(x)[[row]]
    shares = [
        np.asarray(getattr(limits.pca, f"{name}_contributions")(own))[0] / getattr(limits, name)
        for name in _STATISTICS
    ]
    shown = np.argsort(-np.max(shares, axis=0), kind="stable")[:most]
    ax, places = _style.frame(ax, _style.height_for(len(shown))), np.arange(len(shown))
    for at, (title, colour) in enumerate(_STATISTICS.values()):
        ax.barh(places + 0.4 * at - 0.2, shares[at][shown], 0.4, color=colour, label=title)
    names = map(_style.literal, descriptions.variable_names(limits.pca)[shown])
    ax.set_yticks(places, list(names), size="small")
    ax.set(
        xlabel=f"Contribution in row {row}, as a multiple of the limit",
        ylim=(len(shown) - 0.4, -0.6),
    )
    _style.legend_above(ax)
    return ax
