"""The printed report of a fit."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...._math import counted
from ..stopping import Status

_STRONG_CORRELATION = 0.9  # weaker ones are not reported
_MAX_CORRELATIONS = 8
_MAX_ROWS = 60

_REASONS = {
    Status.GTOL: "Converged: the gradient is zero (GTOL).",
    Status.FTOL: "Converged: chi-square stopped changing (FTOL).",
    Status.XTOL: "Converged: the parameters stopped changing (XTOL).",
    Status.MAX_STEPS: "NOT CONVERGED: it ran out of steps (MAX_STEPS). Try a closer start.",
    Status.STALLED: "NOT CONVERGED: it is stuck away from a minimum (STALLED). Try another start.",
    Status.NONFINITE: "NOT CONVERGED: the model or its derivative became inf or NaN (NONFINITE).",
}


class Row(NamedTuple):
    name: str
    value: float
    error: float
    is_frozen: bool
    is_at_bound: bool


class Summary(NamedTuple):
    status: Status
    points: int
    omitted: int
    chi2: float
    dof: int
    has_sigma: bool
    robust: str | None


def text(summary: Summary, rows: list[Row], names: Sequence[str], correlation: np.ndarray) -> str:
    heading = f"Fit of {counted(len(names), 'parameter')} to {counted(summary.points, 'point')}"
    if summary.omitted:
        heading += f" ({summary.omitted} omitted, where y is NaN)"
    if summary.robust:
        heading += f", with the {summary.robust} loss"
    sections = [
        [heading, _REASONS[summary.status]],
        _table(rows),
        _correlations(names, correlation),
        _goodness_of_fit(summary),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _table(rows: list[Row]) -> list[str]:
    shown = rows[:_MAX_ROWS]
    cells = [_cells(row) for row in shown]
    name_width = max(len(row.name) for row in shown)
    value_width = max(len(value) for value, _ in cells)
    lines = []
    for row, (value, remark) in zip(shown, cells, strict=True):
        lines.append(f"  {row.name:<{name_width}}  {value:>{value_width}} {remark}".rstrip())
    if len(rows) > len(shown):
        lines.append(f"  ... and {len(rows) - len(shown)} more")
    return lines


def _cells(row: Row) -> tuple[str, str]:
    """The value, and what follows it."""
    plain = f"{row.value:.6g}"
    if row.is_frozen:
        return plain, "  frozen"
    if row.is_at_bound:
        return plain, "  at a bound, so its error is undefined"
    if row.error == math.inf:
        return plain, "± inf   not determined by the data"
    if row.error == 0:
        return plain, "± 0"
    if math.isnan(row.error) or not math.isfinite(row.value):
        return plain, ""
    return _rounded(row.value, row.error)


def _rounded(value: float, error: float) -> tuple[str, str]:
    """The error to two digits, and the value to the same place."""
    place = math.floor(math.log10(error)) - 1
    exponent = math.floor(math.log10(max(abs(value), error)))
    place = max(place, exponent - 15)  # float64 has no more digits
    if -4 < exponent < 6 and place <= 0:
        return f"{value:.{-place}f}", f"± {error:.{-place}f}"
    unit, decimals = 10.0**exponent, exponent - place
    suffix = f"e{exponent:+03d}"
    return f"{value / unit:.{decimals}f}{suffix}", f"± {error / unit:.{decimals}f}{suffix}"


def _correlations(names: Sequence[str], correlation: np.ndarray) -> list[str]:
    pairs = itertools.combinations(range(len(names)), 2)
    strong = [pair for pair in pairs if abs(correlation[pair]) >= _STRONG_CORRELATION]
    if not strong:
        return []
    strong.sort(key=lambda pair: -abs(correlation[pair]))
    lines = ["Strong correlations:"]
    for i, j in strong[:_MAX_CORRELATIONS]:
        lines.append(f"  {correlation[i, j]:+.4f}  {names[i]} and {names[j]}")
    if len(strong) > _MAX_CORRELATIONS:
        lines.append(f"  ... and {len(strong) - _MAX_CORRELATIONS} more")
    return lines


def _goodness_of_fit(summary: Summary) -> list[str]:
    name = "robust chi-square" if summary.robust else "chi-square"
    if summary.dof <= 0:
        return [f"{name.capitalize()}: {summary.chi2:.4g}, with no degree of freedom"]
    reduced = summary.chi2 / summary.dof
    lines = [
        f"Reduced {name}: {reduced:.4g} "
        f"({summary.chi2:.4g} over {counted(summary.dof, 'degree')} of freedom)"
    ]
    if summary.robust:
        lines.append(f"It sums the {summary.robust} loss of the residuals, not their squares.")
    if summary.status >= Status.MAX_STEPS:
        return lines
    if summary.has_sigma:
        return [*lines, "Errors are one standard deviation, from the given sigma."]
    return [*lines, "Errors are one standard deviation, from the scatter of the residuals."]
