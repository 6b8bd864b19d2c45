"""Losses that give outliers less weight. Each is a function `rho` of a squared residual."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from ...._math.vector import Vector


class RobustLoss(NamedTuple):
    """A robust loss, given by two functions of the squared residuals `z`.

    Attributes:
        ratio: `rho(z) / z`, written so that its derivatives are finite at 0.
        curvature: `rho'(z) + 2 z rho''(z)`, the weight of a point in the covariance.
        is_convex: Whether `rho` is convex in the residual. If not, it creates local minima.
    """

    ratio: Callable[[Vector], Vector]
    curvature: Callable[[Vector], Vector]
    is_convex: bool = True

    def residuals(self, plain: Vector) -> Vector:
        """Residuals whose squares are `rho`."""
        return plain * jnp.sqrt(self.ratio(plain**2))


def _huber_ratio(z: Vector) -> Vector:
    at_least_one = jnp.where(z > 1, z, 1)
    return (2 * jnp.sqrt(at_least_one) - 1) / at_least_one


def _cauchy_ratio(z: Vector) -> Vector:
    is_small = z < jnp.finfo(z.dtype).eps ** (1 / 3)
    large = jnp.where(is_small, 1, z)
    return jnp.where(is_small, 1 - z / 2 + z**2 / 3, jnp.log1p(large) / large)


def _cauchy_curvature(z: Vector) -> Vector:
    return jnp.maximum(1 - z, 0) / (1 + z) ** 2  # SciPy also drops a negative weight


ROBUST_LOSSES = {
    "huber": RobustLoss(_huber_ratio, lambda z: (z <= 1).astype(z.dtype)),
    "soft_l1": RobustLoss(lambda z: 2 / (1 + jnp.sqrt(1 + z)), lambda z: (1 + z) ** -1.5),
    "cauchy": RobustLoss(_cauchy_ratio, _cauchy_curvature, is_convex=False),
}
