"""Colours, text and frames that all figures share."""

import itertools
from functools import cache
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgba_array
from matplotlib.patheffects import withStroke

# Okabe and Ito, Color Universal Design (2008), without the yellow, which is faint on white.
_FEW = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
# Petroff, Accessible Color Sequences for Data Visualization (2021).
_MANY = ["#3f90da", "#ffa90e", "#bd1f01", "#94a4a2", "#832db6"]
_MANY += ["#a96b59", "#e76300", "#b9ac70", "#717581", "#92dadd"]
BLUE, RED, GREY, INK = _FEW[0], _FEW[5], "#b0b0b0", "#222222"
MARKERS = "os^DvPX"
HALO = [withStroke(linewidth=2.5, foreground="white")]

NAME: Any = {"va": "center", "size": "small", "path_effects": HALO}
LEGEND: Any = {"frameon": False, "fontsize": "small"}
_LONGEST_NAME = 32
MAX_NAMED = 30
LEADER: Any = {"arrowstyle": "-", "color": GREY, "lw": 0.6}


@cache
def _extended() -> list[str]:
    """Petroff's, and then each time the colour furthest from the others and from white."""
    grid = np.array([*itertools.product(np.linspace(0, 1, 7), repeat=3)])
    chosen = list(_MANY)
    while len(chosen) < MAX_NAMED:
        taken = to_rgba_array([*chosen, "white", "lightyellow", "lightcyan", "mistyrose", GREY])[
            :, :3
        ]
        # The eye tells greens apart best, and blues worst.
        distances = (grid[:, None] - taken) ** 2 @ [3, 4, 2]
        chosen.append(to_hex(grid[distances.min(axis=1).argmax()]))
    return chosen


def colours(count: int) -> list[str]:
    palette = _FEW if count <= len(_FEW) else _extended()
    return [palette[at % len(palette)] for at in range(count)]


def literal(name: Any) -> str:
    """A name from the data as one short line, which matplotlib will not read as mathematics."""
    text = "".join(c if c.isprintable() else " " for c in str(name))
    if len(text) > _LONGEST_NAME:
        # Long names often differ only at their end.
        text = f"{text[: _LONGEST_NAME - 11]}\u2026{text[-10:]}"
    return text.replace("$", r"\$")


def frame(ax: Axes | None, height: float = 4.8) -> Axes:
    if ax is None:
        # Only now, so that drawing on given Axes never starts a window system.
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(6.4, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def height_for(n_rows: int) -> float:
    """Of a figure that lists this many names, in inches."""
    return max(1.2 + 0.2 * n_rows, 3)


class Spacer:
    """Moves each text up or down until it is clear of those before it.

    ``span`` is the extent of a figure of equal aspect, from which the size of text is estimated.
    """

    def __init__(self, span: float):
        self.line, self.letter = 0.045 * span, 0.018 * span
        self.taken: list[tuple[float, float, float]] = []

    def place(self, left: float, right: float, up: float) -> float:
        near = [height for start, end, height in self.taken if start < right and left < end]
        moves = (up + self.line * step * way / 2 for step in itertools.count() for way in (1, -1))
        free = next(own for own in moves if all(abs(own - at) >= 0.99 * self.line for at in near))
        self.taken.append((left, right, free))
        return free


def legend_above(ax: Axes) -> None:
    handles = ax.get_legend_handles_labels()[0]
    above: Any = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0.2}
    ax.legend(ncols=len(handles), **above, **LEGEND)
