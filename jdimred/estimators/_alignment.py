"""Give the axes of many models one order and one sign. Axes are described as in `Method.axes`."""

from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from jdimred._runtime.method import Method


def directions(method: Method, values: dict[str, Any]) -> np.ndarray:
    """The axes (..., d, k) by which models are lined up."""
    name, kinds = next(iter(method.axes.items()))
    return values[name].mT if kinds == "a." else values[name]


def matching(likeness: np.ndarray) -> np.ndarray:
    """The signed permutations (B, k, k) that take each model's axes to those they most resemble."""
    strength = np.linalg.norm(likeness, axis=2, keepdims=True)
    cosines = np.abs(likeness) / np.where(strength, strength, 1)
    order = cosines == cosines.max(axis=2, keepdims=True)
    for at in np.flatnonzero(((order.sum(axis=1) != 1) | (order.sum(axis=2) != 1)).any(axis=1)):
        order[at] = False
        order[at][linear_sum_assignment(-cosines[at])] = True
    return np.where(likeness < 0, -1, 1).astype(likeness.dtype) * order


def turned(values: np.ndarray, kinds: str, turns: np.ndarray) -> np.ndarray:
    """A stack of one quantity, after each model's axes are multiplied by its turn."""
    if kinds == "s":
        return (values[:, None] @ turns**2)[:, 0]
    values = turns.mT @ values if kinds[0] == "a" else values
    return values @ turns if kinds[1:] == "a" else values
