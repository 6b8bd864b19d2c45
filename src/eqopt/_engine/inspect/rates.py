"""The factors that a stack puts on each parameter's learning rate, for its next update."""

from collections.abc import Mapping

import numpy as np

from ..._protocol.component import Component, setup_of
from ..._protocol.hooks import overrides
from ..._protocol.nesting import components
from ..step.context import mixed_dtypes, scheduled_at


def rate_factors_of(outermost: Component) -> dict[str, np.ndarray]:
    """For each trainable parameter, the product of all that `rate_factors` hooks give for it."""
    products = {name: np.ones(()) for name in setup_of(outermost).trainable}
    for _, component in components(outermost):
        if not overrides(component, "rate_factors"):
            continue
        trainable = setup_of(component).trainable
        with mixed_dtypes():
            factors = scheduled_at(component, outermost.count).rate_factors(trainable)
        if factors is None:
            continue
        if not isinstance(factors, Mapping):
            factors = dict.fromkeys(trainable, factors)
        for name, factor in factors.items():
            products[name] = products[name] * np.asarray(factor)
    return products
