"""The factors by which wrappers will multiply each parameter's next learning rate."""

from collections.abc import Mapping

import numpy as np

from ..._protocol.component import Component, setup_of
from ..._protocol.hooks import overrides
from ..._protocol.nesting import components
from ..step.context import mixed_dtypes, scheduled_at


def rate_factors_of(outermost: Component) -> dict[str, np.ndarray]:
    """For each trainable parameter, the product of the factors from all `rate_factors` hooks."""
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
