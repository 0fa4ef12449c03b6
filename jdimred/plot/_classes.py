"""Points coloured by their labels."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon

from jdimred.estimators import _inputs as inputs
from jdimred.plot import _style
from jdimred.plot._style import MAX_NAMED

# Above this, markers are too small to differ in shape, and a vector file grows too large.
_CROWD = 2000
_MAX_NUMBERED_CLASSES = 20


class Classes(NamedTuple):
    """The distinct labels, each row's index among them (-1 if it has none), and their colours."""

    labels: np.ndarray
    codes: np.ndarray
    colours: list[str]
    title: str | None

    def marker(self, code: int) -> str:
        return _style.MARKERS[code % len(_style.MARKERS)]

    def legend(self, ax: Axes, handles: list[Any]) -> None:
        """Beside the Axes, where it hides no point."""
        names = [*map(_style.literal, self.labels), "no label"][: len(handles)]
        if len(self.labels) > MAX_NAMED:
            ax.set_title(f"{len(self.labels)} classes; colours repeat", loc="right", size="small")
            return
        place: Any = {"loc": "upper left", "bbox_to_anchor": (1, 1), "alignment": "left"}
        columns = 1 + (len(handles) > 20)
        ax.legend(handles, names, title=self.title, ncols=columns, **place, **_style.LEGEND)


def _known(y: Any, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The labels as an array, and which rows have one."""
    values = np.asarray(y)
    if values.shape != (n_rows,):
        raise ValueError(f"y must hold one label for each of {n_rows} rows, got {values.shape}.")
    if hasattr(y, "isna"):
        return values, ~np.asarray(y.isna())
    known = ~np.ma.getmaskarray(y) if np.ma.isMaskedArray(y) else np.ones(n_rows, bool)
    return values, known & (values == values) & (values != np.array(None))


def _title(y: Any) -> str | None:
    return None if getattr(y, "name", None) is None else _style.literal(y.name)


def classes_of(y: Any, n_rows: int, among: Any = None) -> Classes:
    """``among`` holds a model's classes, which keep their colours even if ``y`` lacks some."""
    values, known = _known(y, n_rows)
    labels = np.unique(values[known])
    if among is not None and np.isin(labels, among).all():
        labels = np.asarray(among)
    order = np.arange(len(labels))
    if inputs.is_categorical(y):
        places = {label: at for at, label in enumerate(y.dtype.categories)}
        order = np.argsort([places.get(label, len(places)) for label in labels], kind="stable")
    codes = np.full(n_rows, -1)
    codes[known], labels = np.argsort(order)[np.searchsorted(labels, values[known])], labels[order]
    return Classes(labels, codes, _style.colours(len(labels)), _title(y))


def is_measurement(y: Any, n_rows: int, among: Any, color: str) -> bool:
    values, known = _known(y, n_rows)
    if inputs.choice("color", color, ("auto", "classes", "scale")) != "auto":
        if color == "scale" and values.dtype.kind not in "fiub":
            raise ValueError("A colour scale needs y to hold numbers.")
        return color == "scale"
    if among is not None or inputs.is_categorical(y) or values.dtype.kind not in "fiu":
        return False
    return bool((values[known] % 1).any()) or len(np.unique(values[known])) > _MAX_NUMBERED_CLASSES


def scatter(ax: Axes, z: np.ndarray, y: Any, among: Any, color: str) -> Classes | None:
    """Draw points (n, 2), smaller and fainter as they grow many, and give their classes if any."""
    count = len(z)
    look: Any = {"s": float(np.clip(25_000 / count, 0.4, 22)), "linewidths": 0}
    look |= {"alpha": 0.8} if count <= _CROWD else {"alpha": 0.6, "rasterized": True}
    if y is None:
        ax.scatter(*z.T, color=_style.BLUE, **look)
        return None
    # In a fixed random order, so that the last class does not cover the others.
    order = np.random.default_rng(0).permutation(count)
    across, up = z[order].T
    if is_measurement(y, count, among, color):
        values, known = _known(y, count)
        shades = np.where(known, values, np.nan)[order]
        points = ax.scatter(across, up, c=shades, cmap="viridis", plotnonfinite=True, **look)
        points.set_cmap(points.cmap.with_extremes(bad=_style.GREY))
        ax.figure.colorbar(points, ax=ax, label=_title(y) or "")
        return None
    classes = classes_of(y, count, among)
    colours = [*classes.colours, _style.GREY]
    codes = [*range(len(classes.labels)), *[-1] * bool((classes.codes < 0).any())]
    shaped = count <= _CROWD and len(classes.labels) <= MAX_NAMED
    markers = {code: classes.marker(code) if shaped and code >= 0 else "o" for code in codes}
    if shaped:
        for code in codes:
            own = z[classes.codes == code]
            ax.scatter(*own.T, color=colours[code], marker=markers[code], **look)
    else:
        ax.scatter(across, up, c=to_rgba_array(colours)[classes.codes[order]], **look)
    key = partial(Line2D, [], [], linestyle="", markeredgewidth=0)
    keys = [key(color=colours[code], marker=markers[code]) for code in codes[: MAX_NAMED + 1]]
    classes.legend(ax, keys)
    return classes


def draw_ellipses(ax: Axes, z: np.ndarray, classes: Classes, level: float) -> None:
    """For each class, the region that holds ``level`` of a normal with its mean and covariance."""
    if not 0 < level < 1:
        raise ValueError(f"ellipses must be a share in (0, 1), or None, got {level!r}.")
    angles = np.linspace(0, 2 * np.pi, 120, endpoint=False)
    circle = np.sqrt(-2 * np.log1p(-level)) * np.column_stack([np.cos(angles), np.sin(angles)])
    for code, colour in enumerate(classes.colours[:MAX_NAMED]):
        own = z[classes.codes == code]
        if len(own) > 2 and len(classes.labels) <= MAX_NAMED:
            variances, directions = np.linalg.eigh(np.cov(own.T))
            outline = own.mean(axis=0) + circle * np.sqrt(variances.clip(0)) @ directions.T
            edge = _style.HALO if len(z) > _CROWD else None
            ax.add_patch(Polygon(outline, fill=False, color=colour, lw=1.2, path_effects=edge))
    ax.autoscale_view()


def name_in_place(ax: Axes, z: np.ndarray, classes: Classes) -> None:
    """Write each class's name where it is densest, so that colour is not the only clue."""
    spacer = _style.Spacer(np.ptp(z, axis=0).max())
    for code, label in enumerate(classes.labels if len(classes.labels) <= MAX_NAMED else ()):
        own = z[classes.codes == code]
        own = own[:: len(own) // 400 + 1]
        if len(own):
            # A mean or a median may lie between two islands of one class.
            squares = np.sort(((own[:, None] - own) ** 2).sum(axis=2), axis=1)
            across, up = own[squares[:, len(own) // 3].argmin()]
            text = _style.literal(label)
            half = spacer.letter * len(text) / 2
            height = spacer.place(across - half, across + half, up)
            line = None if height == up else _style.LEADER | {"color": _style.INK, "shrinkB": 0}
            ax.annotate(
                text, (across, up), (across, height), ha="center", arrowprops=line, **_style.NAME
            )
