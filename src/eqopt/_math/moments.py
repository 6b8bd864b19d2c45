"""Formulas that several rules and transforms share."""

import jax.numpy as jnp
from jaxtyping import Array

from .numerics import abs2, safe_sqrt
from .types import Count, Moments, Scalar, Tensor


def average(old: Array, new: Array, decay: Scalar) -> Array:
    """One step of an exponential moving average."""
    return decay * old + (1 - decay) * new


def debias(decay: Scalar, count: Count, ahead: int = 0) -> Scalar:
    """The bias correction for a moving average that began at zero, as a factor.

    It is not a divisor, because multiplying a whole array is faster than dividing it.
    """
    return 1 / (1 - decay ** (count.astype(decay.dtype) + ahead))


def momentum_estimate(mu: Tensor, grad: Tensor, b1: Scalar, count: Count, nesterov: bool) -> Tensor:
    """The bias-corrected first moment, a step ahead with `nesterov` (Dozat, 2016)."""
    if nesterov:
        return b1 * debias(b1, count, ahead=1) * mu + (1 - b1) * debias(b1, count) * grad
    return debias(b1, count) * mu


def adam_divisor(
    nu: Array, b2: Scalar, count: Count, eps: Scalar, eps_root: Scalar | float = 0.0
) -> Array:
    """The square root of the bias-corrected second moment, plus `eps`."""
    return safe_sqrt(debias(b2, count) * nu + eps_root) + eps


def adam_direction(
    grad: Tensor,
    state: Moments,
    count: Count,
    b1: Scalar,
    b2: Scalar,
    eps: Scalar,
    eps_root: Scalar | float = 0.0,
    nesterov: bool = False,
) -> tuple[Tensor, Moments]:
    """Adam's step before the learning rate, and its new `mu` and `nu`."""
    mu = average(state["mu"], grad, b1)
    nu = average(state["nu"], abs2(grad), b2)
    divisor = adam_divisor(nu, b2, count, eps, eps_root)
    return momentum_estimate(mu, grad, b1, count, nesterov) / divisor, {"mu": mu, "nu": nu}


def heavy_ball(
    trace: Tensor, update: Tensor, decay: Scalar, nesterov: bool
) -> tuple[Tensor, Tensor]:
    """The update with classical or Nesterov momentum, and the new trace."""
    trace = update + decay * trace
    if nesterov:
        return update + decay * trace, trace
    return trace, trace


def with_decay(direction: Tensor, param: Tensor, weight_decay: Scalar, decays: bool) -> Tensor:
    """Add decoupled weight decay to a step's direction, if the parameter `decays`."""
    return direction + weight_decay * param if decays else direction


def zero_moments(param: Tensor) -> Moments:
    return {"mu": jnp.zeros_like(param), "nu": jnp.zeros_like(param.real)}
