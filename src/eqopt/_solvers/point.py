"""A point at which the loss has been evaluated."""

from typing import NamedTuple

import jax
from jaxtyping import Array, Bool

from .._math import Named, Scalar, all_finite


class Point(NamedTuple):
    """The parameters by name, with the loss and its gradient there."""

    params: Named
    value: Scalar
    grads: Named

    def is_finite(self) -> Bool[Array, ""]:
        return all_finite(jax.tree.leaves(self))
