"""Losses that give outliers less weight. Each is a function `rho` of a squared residual."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from ...._math.vector import Vector


class RobustLoss(NamedTuple):
    """Both are functions of `z`, the squared residuals.

    Attributes:
        ratio: `rho(z) / z`, written so that its derivatives are finite at 0.
        curvature: `rho'(z) + 2 z rho''(z)`, the weight of a point in the covariance.
    """

    ratio: Callable[[Vector], Vector]
    curvature: Callable[[Vector], Vector]

    def residuals(self, plain: Vector) -> Vector:
        """Residuals whose squares are `rho`."""
        return plain * jnp.sqrt(self.ratio(plain**2))


def _huber_ratio(z: Vector) -> Vector:
    beyond = jnp.where(z > 1, z, 1)
    return (2 * jnp.sqrt(beyond) - 1) / beyond


def _cauchy_ratio(z: Vector) -> Vector:
    is_small = z < jnp.finfo(z.dtype).eps ** (1 / 3)
    large = jnp.where(is_small, 1, z)
    return jnp.where(is_small, 1 - z / 2 + z**2 / 3, jnp.log1p(large) / large)


ROBUST_LOSSES = {
    "huber": RobustLoss(_huber_ratio, lambda z: (z <= 1).astype(z.dtype)),
    "soft_l1": RobustLoss(lambda z: 2 / (1 + jnp.sqrt(1 + z)), lambda z: (1 + z) ** -1.5),
    "cauchy": RobustLoss(_cauchy_ratio, lambda z: jnp.maximum(1 - z, 0) / (1 + z) ** 2),
}
