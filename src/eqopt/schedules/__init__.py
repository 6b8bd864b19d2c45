"""Schedules: hyperparameters as functions of the number of updates so far.

Any hyperparameter takes one. Their values and step counts are array leaves, so they can be
swept with `vmap` or changed without recompiling. Call one with an array of steps to plot it.
"""

from .._protocol.settings import AbstractSchedule
from ._builtin import (
    Constant,
    CosineDecay,
    CosineRestarts,
    ExponentialDecay,
    InverseTimeDecay,
    Join,
    Linear,
    OneCycle,
    PiecewiseConstant,
    PolynomialDecay,
    WarmupCosine,
    WarmupStableDecay,
)

__all__ = [
    "AbstractSchedule",
    "Constant",
    "CosineDecay",
    "CosineRestarts",
    "ExponentialDecay",
    "InverseTimeDecay",
    "Join",
    "Linear",
    "OneCycle",
    "PiecewiseConstant",
    "PolynomialDecay",
    "WarmupCosine",
    "WarmupStableDecay",
]
