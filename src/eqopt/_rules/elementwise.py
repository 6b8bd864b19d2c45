"""Elementwise formulas that more than one family of rules needs."""

import jax.numpy as jnp
from jaxtyping import Array

from .._core.annotations import Scalar, Tensor
from .._core.arrays import is_complex
from .._core.numerics import divide, safe_sqrt


def over_root(x: Array, squares: Array, eps: Scalar | float = 0.0) -> Array:
    """`x / sqrt(squares + eps)`, but zero where no gradient has reached `squares` yet."""
    return divide(x, jnp.where(squares == 0, 0, safe_sqrt(squares + eps)))


def sign(x: Tensor) -> Tensor:
    """`x / |x|`, or zero. `jnp.sign` would drop the derivative of a complex number's phase."""
    return divide(x, jnp.abs(x)) if is_complex(x.dtype) else jnp.sign(x)
