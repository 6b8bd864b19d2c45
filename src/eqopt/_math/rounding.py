"""Round float32 weights to half precision without losing small steps.

The half-precision values are found by arithmetic on float32. Casting down and up again would not
do, since XLA may remove such a pair of casts.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int16

from . import noise
from .control import landmark

_PARTS = 2**16  # the unit of a remainder is the gap between two values, divided by this


def spacing(x: Float32[Array, "*shape"], dtype: Any) -> Float32[Array, "*shape"]:
    """The gap between the two values of `dtype` that surround `x`."""
    exponent_bits = lax.bitcast_convert_type(lax.stop_gradient(x), jnp.int32) & 0x7F800000
    power_of_two = lax.bitcast_convert_type(exponent_bits, jnp.float32)
    info = jnp.finfo(dtype)
    smallest = max(float(info.tiny) * float(info.eps), 2.0**-126)
    return jnp.clip(power_of_two * float(info.eps), smallest, 2.0**120)


def round_with(
    to_integer: Callable[[Array], Array], x: Float[Array, "*shape"], dtype: Any
) -> Float32[Array, "*shape"]:
    """Round `x` to a value that `dtype` can hold, but keep the derivative of `x` itself.

    `to_integer` decides the direction, as `jnp.round` or `jnp.floor` would.
    """
    x = x.astype(jnp.float32)
    gap = spacing(x, dtype)
    shift = lax.stop_gradient(to_integer(x * _inverse(gap)) * gap - x)
    return jnp.where(jnp.isfinite(x) & (shift != 0), x + shift, x)  # -0 stays -0


@jax.jit(static_argnums=1)
def round_stochastically(x: Float[Array, "*shape"], dtype: Any, salt: Array) -> Array:
    """Round up or down at random, with probabilities that make the result unbiased."""

    def to_integer(y: Array) -> Array:
        return jnp.floor(y) + (noise.uniform(salt, x.shape) < y - jnp.floor(y)).astype(y.dtype)

    if dtype == jnp.bfloat16:
        return _with_derivative(x.astype(jnp.float32), salt)
    return round_with(to_integer, x, dtype).astype(dtype)


@landmark
def _dithered(x: Float32[Array, "*shape"], salt: Array) -> Array:
    """A bfloat16 is the upper half of a float32, so add noise to the lower half and drop it."""
    bits, chance = lax.bitcast_convert_type(x, jnp.uint32), noise.bits(salt, x.shape) >> 16
    upper = (bits + jnp.where(jnp.signbit(x), chance, 0xFFFF - chance)) >> 16
    rounded = lax.bitcast_convert_type(upper.astype(jnp.uint16), jnp.bfloat16)
    return jnp.where(jnp.isnan(x), x.astype(jnp.bfloat16), rounded)


_with_derivative = jax.custom_jvp(_dithered)
_with_derivative.defjvps(lambda tangent, *_: tangent.astype(jnp.bfloat16), None)


@jax.jit(static_argnums=1)
def split(x: Float32[Array, "*shape"], dtype: Any) -> tuple[Array, Int16[Array, "*shape"]]:
    """The nearest value of `dtype`, and the 16 bits that it leaves out."""
    position = lax.stop_gradient(x) * _inverse(spacing(x, dtype))
    fraction = jnp.where(jnp.isfinite(x), position - jnp.round(position), 0)
    remainder = jnp.minimum(jnp.round(fraction * _PARTS), _PARTS // 2 - 1)
    return round_with(jnp.round, x, dtype).astype(dtype), remainder.astype(jnp.int16)


@jax.jit
def join(rounded: Array, remainder: Int16[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """Undo `split`."""
    x, fraction = rounded.astype(jnp.float32), remainder.astype(jnp.float32) / _PARTS
    # The grid is twice as fine just below a power of two as just above it.
    inward = jnp.sign(x) * fraction < 0
    gap = spacing(jnp.where(inward, x * (1 - 2.0**-12), x), rounded.dtype)
    return jnp.where(fraction == 0, x, x + fraction * gap)  # -0 stays -0


def _inverse(power_of_two: Array) -> Array:
    """`1 / power_of_two`, by negating the exponent. XLA would not fuse a division into two uses."""
    bits = lax.bitcast_convert_type(power_of_two, jnp.int32)
    return lax.bitcast_convert_type(0x7F000000 - bits, jnp.float32)
