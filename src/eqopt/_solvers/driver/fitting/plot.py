"""The figure of a fit."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...._math import is_array
from .data import Data

_CURVE_POINTS = 1000


class _Series(NamedTuple):
    positions: np.ndarray
    values: np.ndarray
    errors: np.ndarray


def figure(data: Data, curve: Callable[[Any], Any], band: Callable[[Any], Any]) -> Any:
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("Fit.plot needs matplotlib: pip install matplotlib.") from error

    y = np.asarray(data.y).ravel()
    sigma = None if data.sigma is None else np.broadcast_to(data.sigma, data.y.shape).ravel()
    has_axis = _has_one_real_input_per_point(data)
    positions = np.asarray(data.x) if has_axis else np.arange(y.size)
    fitted = np.ravel(curve(data.x))
    if has_axis and _is_pointwise(curve, positions, fitted):
        grid = _grid(positions)
        line = _Series(grid, np.asarray(curve(grid)), np.asarray(band(grid)))
    else:
        order = np.argsort(positions)
        line = _Series(positions[order], fitted[order], np.ravel(band(data.x))[order])

    fig, (top, bottom) = plt.subplots(
        2, sharex=True, height_ratios=[3, 1], figsize=(7, 5), layout="constrained"
    )
    residuals = (y - fitted) / (1 if sigma is None else sigma)
    parts = {"": np.real}
    if np.iscomplexobj(y):
        parts = {", real part": np.real, ", imaginary part": np.imag}
    for index, (label, part) in enumerate(parts.items()):
        dots = {"color": f"C{2 * index}", "marker": "o", "markersize": 2.5, "linestyle": ""}
        color = f"C{2 * index + 1}"
        middle, error = part(line.values), part(line.errors)
        top.errorbar(
            positions, part(y), sigma, elinewidth=0.5, alpha=0.6, label=f"data{label}", **dots
        )
        top.plot(line.positions, middle, color=color, linewidth=1.2, zorder=4, label=f"fit{label}")
        shade = {"color": color, "alpha": 0.35, "linewidth": 0, "zorder": 3}
        top.fill_between(
            line.positions, middle - error, middle + error, label="± 1 standard error", **shade
        )
        bottom.plot(positions, part(residuals), alpha=0.6, **dots)
    bottom.axhline(0, color="black", linewidth=0.8)
    top.set(ylabel="y")
    top.legend(frameon=False)
    bottom.set(xlabel="x" if has_axis else "point")
    bottom.set(ylabel="residual" if sigma is None else "residual / sigma")
    return fig


def _has_one_real_input_per_point(data: Data) -> bool:
    if not is_array(data.x) or np.iscomplexobj(data.x):
        return False
    return data.x.ndim == 1 and data.x.shape == data.y.shape


def _grid(positions: np.ndarray) -> np.ndarray:
    """Where to draw the curve. The grid is denser where the data are, which suits a log axis."""
    known = np.unique(positions[np.isfinite(positions)])
    places = np.linspace(0, len(known) - 1, max(_CURVE_POINTS, 2 * len(known)))
    return np.interp(places, np.arange(len(known)), known).astype(positions.dtype)


def _is_pointwise(curve: Callable[[Any], Any], positions: np.ndarray, fitted: np.ndarray) -> bool:
    """Whether the model can be evaluated between the points, unlike a convolution over them."""
    if positions.dtype.kind != "f":
        return False
    try:
        halved = np.asarray(curve(positions[::2]))
    except (TypeError, ValueError):  # the model closes over an array with a row for each point
        return False
    if halved.shape != fitted[::2].shape:
        return False
    tolerance = 1e-4 * np.nanmax(abs(fitted))
    return np.allclose(halved, fitted[::2], rtol=0, atol=tolerance, equal_nan=True)
