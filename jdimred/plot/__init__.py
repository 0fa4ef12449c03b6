"""The standard figures. Each draws on the matplotlib Axes ``ax``, or a new one, and returns it.

They need the `plot` extra.
"""

from jdimred.plot._columns import importances, loadings, scree, selection_path
from jdimred.plot._experiments import comparison, decoding, time_course, validation_curve
from jdimred.plot._monitoring import contributions, control_chart
from jdimred.plot._points import biplot, embedding, histograms, regions, scores
