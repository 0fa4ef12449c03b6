"""A factor solution as the table that goes in a paper."""

from typing import Any

import numpy as np

from jdimred._tables.placement import to_host

_METHODS = {"ml": "maximum likelihood", "minres": "minimum residuals"}


class _Text(str):
    """Shows as it prints, also as the last line of a notebook cell."""

    def __repr__(self) -> str:
        return str(self)


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(len(rows[0]))]

    def line(row: list[str]) -> str:
        cells = (cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=False))
        return "  ".join([row[0].ljust(widths[0]), *cells]).rstrip()

    return [line(row) if row else "" for row in rows]


def _statistics(model: Any, chi_square: float, p_value: float) -> str:
    if model.dof < 0:
        return "The model is not identified."
    if np.isnan(model.chi_square):
        return "There are no test statistics: the correlation matrix is singular, or n too small."
    if model.dof == 0:
        return "The model has no degrees of freedom to test."
    chance = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"
    return (
        f"Chi-square({model.dof:.0f}) = {chi_square:.2f}, {chance}; "
        f"RMSEA = {model.rmsea:.3f}, TLI = {model.tli:.3f}, BIC = {model.bic:.2f}"
    )


def render_loadings(estimator: Any, cutoff: float, sort: bool, digits: int) -> str:
    p_value, model = float(estimator.p_value_), to_host(estimator.model_)
    size, count = model.loadings.shape
    names = getattr(estimator, "feature_names_in_", [f"x{index}" for index in range(size)])
    factors, strength = [f"F{index + 1}" for index in range(count)], np.abs(model.loadings)

    def cells(values: Any, least: float = 0.0) -> list[str]:
        return [f"{value:z.{digits}f}" if abs(value) >= least else "" for value in values]

    rows = [["", *factors, "h2", "u2"]]
    for at in np.lexsort((-strength.max(1), strength.argmax(1))) if sort else range(size):
        shares = cells([model.communalities[at], model.uniquenesses[at]])
        name = f"{names[at]}{' *' * bool(model.heywood[at])}"
        rows.append([name, *cells(model.loadings[at], cutoff), *shares])
    rows += [[], ["Variance", *cells(model.factor_variance)]]
    ratios = model.explained_variance_ratio
    rows += [["Share", *cells(ratios)], ["Cumulative", *cells(ratios.cumsum())]]
    if not np.array_equal(model.factor_correlation, np.eye(count)):
        rows += [[], ["Correlations", *factors]]
        rows += [[f, *cells(model.factor_correlation[i, : i + 1])] for i, f in enumerate(factors)]

    rotation = f"{estimator.rotation} rotation" if estimator.rotation else "unrotated"
    method = _METHODS[estimator.method]
    title = f"Factor analysis by {method}, {rotation}, n = {model.n_samples:.10g}"
    test = _statistics(model, float(estimator.corrected_chi_square_), p_value)
    notes = [test, "h2: communality; u2: uniqueness."]
    if model.heywood.any():
        notes.append("* Heywood case: the uniqueness is held at 0.005.")
    if model.min_pair_count < model.n_samples:
        notes.append(f"Pairwise correlations, each of at least {model.min_pair_count:.10g} rows.")
        notes.append(f"Uncorrected for missing values, the chi-square is {model.chi_square:.2f}.")
    if model.smoothing > 0:
        notes.append(f"The correlations were smoothed, by at most {model.smoothing:.3g}.")
    return _Text("\n".join([title, "", *_aligned(rows), "", *notes]))
