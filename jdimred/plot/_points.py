"""Figures of the rows."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from jdimred.io import descriptions
from jdimred.plot import _classes, _style

_GRID = 400
_SAME_DIRECTION = np.cos(np.radians(5))


def _title_axes(ax: Axes, model: Any, axes: tuple[int, int]) -> None:
    across, up = (descriptions.axis_title(model, axis) for axis in axes)
    ax.set(xlabel=across, ylabel=up)


def scores(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    axes: tuple[int, int] = (0, 1),
    ellipses: float | None = 0.95,
    color: str = "auto",
    ax: Axes | None = None,
) -> Axes:
    """The rows of ``x`` on two axes of a fitted model, coloured by ``y``.

    Parameters
    ----------
    y : (n,), optional
        Classes, or a measurement, which gets a colour scale.
    color : {"auto", "classes", "scale"}
        Which of those ``y`` is. By default a categorical dtype, text, or up to 20 whole numbers are
        classes.
    axes : (int, int)
        Counted from 0.
    ellipses : float or None
        The share of each class that its ellipse would hold if the class were normal.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> ax = plot.scores(jdimred.PCA(2).fit(X), X, y)
    """
    z, ax = descriptions.project(model, x, axes), _style.frame(ax)
    classes = _classes.scatter(ax, z, y, getattr(model, "classes_", None), color)
    if classes is not None and ellipses is not None:
        _classes.draw_ellipses(ax, z, classes, ellipses)
    _title_axes(ax, model, axes)
    return ax


def _name_arrows(ax: Axes, tips: np.ndarray, names: np.ndarray, span: float) -> None:
    spacer = _style.Spacer(span)
    letter = spacer.letter
    for (across, up), name in zip(tips, map(_style.literal, names), strict=True):
        side = 1 if across >= 0 else -1
        left, right = sorted((across, across + side * letter * len(name)))
        height = spacer.place(left, right, up)
        line = _style.LEADER | {"relpos": (side < 0, 0.5)}
        step, leader = (0.5, None) if height == up else (2, line)
        at, edge = (across + side * letter * step, height), "left" if side > 0 else "right"
        ax.annotate(name, (across, up), at, ha=edge, arrowprops=leader, **_style.NAME)
        ax.update_datalim([(left, height), (right, height)])


def _longest(arrows: np.ndarray, most: int) -> list[int]:
    """If there are too many, those that would hide under a longer one give way."""
    lengths, shown = np.hypot(*arrows.T), list[int]()
    for at in np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)].tolist():
        cosines = arrows[shown] @ arrows[at] / lengths[shown] / lengths[at]
        if len(shown) < most and (len(arrows) <= most or (cosines < _SAME_DIRECTION).all()):
            shown.append(at)
    return shown


def biplot(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    axes: tuple[int, int] = (0, 1),
    most: int = 10,
    color: str = "auto",
    ax: Axes | None = None,
) -> Axes:
    """The rows as in `scores`, with arrows for the ``most`` variables that load highest.

    The arrows are the values of `loadings`, all stretched by one factor to fill the figure.
    Where not all variables fit, one within 5 degrees of a longer one is left out.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> ax = plot.biplot(jdimred.PCA(2).fit(X), X, y)
    """
    matrix = descriptions.loading_matrix(model)[0]
    z, ax = descriptions.project(model, x, axes), _style.frame(ax)
    _classes.scatter(ax, z, y, getattr(model, "classes_", None), color)
    lengths = np.hypot(*matrix[:, list(axes)].T)
    shown = _longest(matrix[:, list(axes)], most)
    reach = np.quantile(np.hypot(*z.T), 0.95)
    tips = matrix[shown][:, list(axes)] * reach / (lengths.max() or 1)
    arrow = {"arrowstyle": "-|>", "color": _style.INK, "lw": 1, "shrinkA": 0, "shrinkB": 0}
    for tip in tips:
        ax.annotate("", tuple(tip), (0, 0), arrowprops=arrow)
    span = np.ptp(np.vstack([z, tips, [0, 0]]), axis=0).max()
    _name_arrows(ax, tips, descriptions.variable_names(model)[shown], 1.2 * span)
    ax.update_datalim([(0, 0), *tips])
    # Otherwise the angles between arrows would mean nothing.
    ax.set_aspect("equal", "datalim")
    ax.autoscale_view()
    _title_axes(ax, model, axes)
    return ax


def histograms(
    model: Any, x: Any, y: Any = None, *, axis: int = 0, color: str = "auto", ax: Axes | None = None
) -> Axes:
    """The rows of ``x`` on one axis, as a histogram of unit area for each class of ``y``.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> ax = plot.histograms(jdimred.LDA().fit(X, y), X, y)
    """
    z, ax = descriptions.project(model, x, (axis,))[:, 0], _style.frame(ax, 3.6)
    among = getattr(model, "classes_", None)
    plain = y is None or _classes.is_measurement(y, len(z), among, color)
    y, among = (np.zeros(len(z)), None) if plain else (y, among)
    classes = _classes.classes_of(y, len(z), among)
    # A few outliers would otherwise squeeze all the others into one bin.
    low, high = np.quantile(z, (0.002, 0.998))
    near = np.abs(z - (low + high) / 2) <= 1.5 * (high - low)
    edges = np.histogram_bin_edges(z[near], int(np.clip(len(z) ** 0.5 + 10, 10, 100)))
    if not near.all():
        ax.set_title(f"{np.sum(~near)} far row(s) not shown", loc="right", size="small")
    for code, colour in enumerate(classes.colours):
        if (own := z[classes.codes == code]).size:
            heights = np.histogram(own, edges)[0] / np.diff(edges) / len(own)
            ax.stairs(heights, edges, fill=True, color=colour, alpha=0.35)
            ax.stairs(heights, edges, color=colour)
    if not plain:
        classes.legend(ax, [Patch(color=colour, alpha=0.6) for colour in classes.colours])
    ax.set(xlabel=descriptions.axis_title(model, axis), ylabel="Density")
    return ax


def _on_first_axes(model: Any, points: np.ndarray) -> np.ndarray:
    """The codes that the model's Bayes rule gives when it sees the first two axes alone."""
    core = model.model_
    std = np.asarray(getattr(core, "held_out_std", np.ones(2)))[:2]
    centroids = np.asarray(getattr(core, "held_out_centroids", core.centroids))[:, :2] / std
    with np.errstate(divide="ignore"):
        offsets = np.log(np.asarray(model.priors_)) - (centroids**2).sum(axis=1) / 2
    rows = np.split(points / std, _GRID)
    return np.concatenate([(row @ centroids.T + offsets).argmax(axis=1) for row in rows])


def regions(model: Any, x: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """Where LDA or GDA predicts each class, under the rows of ``x``.

    A model of two columns is drawn in their plane. Any other is drawn on its first two axes; with
    more than three classes, the regions are then those of the rule that sees only these two.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> ax = plot.regions(jdimred.LDA().fit(X, y), X, y)
    """
    labels = descriptions.attribute(model, "regions", "classes_")
    in_data = model.n_features_in_ == 2
    if not (in_data or hasattr(model, "fisher_ratios_")):
        raise ValueError(f"The regions of {type(model).__name__} are drawn only for two columns.")
    z = np.asarray(x, np.float64) if in_data else descriptions.project(model, x, (0, 1))
    ax = _style.frame(ax)
    classes = _classes.scatter(ax, z, y, labels, "classes")
    assert classes is not None
    if not np.array_equal(np.sort(classes.labels), labels):
        raise ValueError(f"y has labels that the model lacks; its classes are {labels.tolist()}.")
    limits = (*ax.get_xlim(), *ax.get_ylim())
    across, up = np.linspace(*limits[:2], _GRID), np.linspace(*limits[2:], _GRID)
    points = np.stack(np.meshgrid(across, up), axis=2).reshape(-1, 2)
    if in_data:
        names = descriptions.variable_names(model)
        named = hasattr(model, "feature_names_in_") and hasattr(x, "columns")
        table = type(x)(dict(zip(names, points.T, strict=True))) if named else points
        codes = np.searchsorted(labels, np.asarray(model.predict(table)))
        shown = list(x.columns) if hasattr(x, "columns") else names
        ax.set(xlabel=_style.literal(shown[0]), ylabel=_style.literal(shown[1]))
    else:
        codes = _on_first_axes(model, points)
        _title_axes(ax, model, (0, 1))
    codes = codes.reshape(_GRID, _GRID)
    # Borders go over the points, which may hide a small region altogether.
    for code in np.unique(codes)[1:]:
        ax.contour(across, up, codes == code, [0.5], colors=_style.INK, linewidths=0.7, zorder=3)
    look: Any = {"aspect": "auto", "interpolation": "nearest", "origin": "lower", "alpha": 0.2}
    shades, last = (
        ListedColormap(np.array(classes.colours)[np.argsort(classes.labels)]),
        len(labels) - 1,
    )
    ax.imshow(codes, shades, vmin=-0.5, vmax=last + 0.5, extent=limits, **look)
    return ax


def embedding(source: Any, y: Any = None, *, color: str = "auto", ax: Axes | None = None) -> Axes:
    """A fitted `TSNE` or `UMAP`, or any coordinates (n, k), on the first two dimensions.

    Points shrink as they grow many, and classes are named where they lie. There are no ticks,
    because the axes of such a map mean nothing.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> ax = plot.embedding(jdimred.UMAP().fit(X), y)
    """
    is_model = hasattr(source, "fit")
    z = descriptions.attribute(source, "embedding", "embedding_") if is_model else source
    z = np.asarray(z)
    if z.ndim != 2 or z.shape[1] < 2 or not len(z):
        raise ValueError(f"A map needs coordinates of shape (n, 2) or wider, got {z.shape}.")
    if not np.isfinite(z).all():
        raise ValueError("The coordinates hold NaN or infinity.")
    z, ax = z[:, :2].astype(np.float64), _style.frame(ax, 5.2)
    if (classes := _classes.scatter(ax, z, y, None, color)) is not None:
        _classes.name_in_place(ax, z, classes)
    across, up = descriptions.axis_names(source, 2)
    ax.set(xticks=[], yticks=[], xlabel=across, ylabel=up)
    ax.set_aspect("equal", "datalim")
    return ax
