"""A factor solution as the table that goes in a paper."""

from typing import Any

import numpy as np

from jdimred._tables.placement import to_host

_METHODS = {"ml": "maximum likelihood", "minres": "minimum residuals", "pa": "principal axes"}


class Summary(str):
    """Text that shows as it prints, also as the last line of a notebook cell."""

    _table: tuple[dict[str, np.ndarray], list[str]]

    def __repr__(self) -> str:
        return str(self)

    def to_frame(self) -> Any:
        """A row for each variable, with nothing rounded or left blank."""
        import pandas as pd

        return pd.DataFrame(*self._table)


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(len(rows[0]))]

    def line(row: list[str]) -> str:
        cells = (cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=False))
        return "  ".join([row[0].ljust(widths[0]), *cells]).rstrip()

    return [line(row) if row else "" for row in rows]


def _statistics(estimator: Any, model: Any) -> str:
    if estimator.correlation == "polychoric" and model.dof >= 0:
        return "Polychoric correlations, for which the chi-square and its indices are not valid."
    if model.dof < 0:
        return "The model is not identified."
    if np.isnan(model.chi_square):
        return "There are no test statistics: the correlation matrix is singular, or n too small."
    if model.dof == 0:
        return "The model has no degrees of freedom to test."
    chi_square, p_value = float(estimator.corrected_chi_square_), float(estimator.p_value_)
    low, high = estimator.rmsea_interval_
    chance = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"
    return (
        f"Chi-square({model.dof:.0f}) = {chi_square:.2f}, {chance}; "
        f"RMSEA = {model.rmsea:.3f} (90%: {low:.3f} to {high:.3f}), "
        f"TLI = {model.tli:.3f}, BIC = {model.bic:.2f}"
    )


def render_loadings(
    estimator: Any, cutoff: float, sort: bool, digits: int, resampled: Any
) -> Summary:
    model = to_host(estimator.model_)
    size, count = model.loadings.shape
    names = getattr(estimator, "feature_names_in_", [f"x{index}" for index in range(size)])
    factors, strength = [f"F{index + 1}" for index in range(count)], np.abs(model.loadings)

    def cells(values: Any, least: float = 0.0) -> list[str]:
        return [f"{value:z.{digits}f}" if abs(value) >= least else "" for value in values]

    ends = () if resampled is None else resampled.intervals["loadings"]
    if len(ends) and not np.allclose(resampled.estimates["loadings"], model.loadings, atol=1e-3):
        raise ValueError("intervals must be the bootstrap of this estimator, on the same rows.")
    order = np.lexsort((-strength.max(1), strength.argmax(1))) if sort else np.arange(size)
    rows = [["", *factors, "h2", "u2"]]
    for at in order:
        shares = cells([model.communalities[at], model.uniquenesses[at]])
        name = f"{names[at]}{' *' * bool(model.heywood[at])}"
        shown = cells(model.loadings[at], cutoff)
        if len(ends):
            parts = zip(shown, *map(cells, ends[:, at]), strict=True)  # type: ignore[call-overload]
            shown = [own and f"{own} [{low}, {high}]" for own, low, high in parts]
        rows.append([name, *shown, *shares])
    rows += [[], ["Variance", *cells(model.factor_variance)]]
    ratios = model.explained_variance_ratio
    rows += [["Share", *cells(ratios)], ["Cumulative", *cells(ratios.cumsum())]]
    rows += [["Determinacy", *cells(np.asarray(estimator.determinacy_))]]
    if not np.array_equal(model.factor_correlation, np.eye(count)):
        rows += [[], ["Correlations", *factors]]
        rows += [[f, *cells(model.factor_correlation[i, : i + 1])] for i, f in enumerate(factors)]

    rotation = f"{estimator.rotation} rotation" if estimator.rotation else "unrotated"
    method = _METHODS[estimator.method]
    title = f"Factor analysis by {method}, {rotation}, n = {model.n_samples:.10g}"
    notes = [_statistics(estimator, model), f"SRMR = {float(estimator.srmr_):.3f}"]
    notes.append("h2: communality; u2: uniqueness.")
    if len(ends):
        notes.append(f"In brackets, {resampled.confidence:.0%} bootstrap intervals.")
    if model.heywood.any():
        notes.append("* Heywood case: the uniqueness is held at 0.005.")
    if model.min_pair_count < model.n_samples:
        notes.append(f"Pairwise correlations, each of at least {model.min_pair_count:.10g} rows.")
        if not np.isnan(model.chi_square):
            notes.append(
                f"Uncorrected for missing values, the chi-square is {model.chi_square:.2f}."
            )
    if model.smoothing > 0:
        notes.append(f"The correlations were smoothed, by at most {model.smoothing:.3g}.")
    columns = dict(zip(factors, model.loadings.T, strict=True))
    columns |= {"h2": model.communalities, "u2": model.uniquenesses}
    for end, values in zip(("low", "high"), ends, strict=False):
        columns |= {f"{own} {end}": column for own, column in zip(factors, values.T, strict=True)}
    found = Summary("\n".join([title, "", *_aligned(rows), "", *notes]))
    found._table = (
        {title: own[order] for title, own in columns.items()},
        [names[at] for at in order],
    )
    return found
