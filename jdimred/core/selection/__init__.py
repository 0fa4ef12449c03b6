"""Feature selection. Every ``fit`` gives a model with a ``support``, which `transform` applies.

Filters are `variance`, `univariate` and `collinearity`; wrappers are `sequential` and
`recursive`; `embedded` reads a random forest. ``y`` holds codes in ``0 .. n_classes - 1``, or
numbers if ``n_classes`` is None.
"""

from jdimred.core.selection import (
    collinearity,
    embedded,
    recursive,
    sequential,
    univariate,
    variance,
)
from jdimred.core.selection._support import transform
