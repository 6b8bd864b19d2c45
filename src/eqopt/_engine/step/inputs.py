"""The arrays that one update is given, besides the weights and the optimizer."""

from typing import Any, NamedTuple

from ..._math import Named


class Inputs(NamedTuple):
    """The arguments `grads`, `value` and `weight` of `step`."""

    grads: Named
    value: Any = None  # the loss
    weight: Any = None  # the weight of this micro-batch
