"""Random numbers for stochastic rounding.

They are a hash of the seed, the step, the array's name and the element's index. That
needs no key in the state, fuses into the update, and is the same under any sharding.
"""

import functools
import math
import zlib

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, UInt32

from .control import landmark
from .types import Count


def salt(seed: int, step: Count, name: str) -> UInt32[Array, ""]:
    """A seed for `uniform` and `bits` that differs for each step and each array's name."""
    label = np.uint32(zlib.crc32(f"{seed}/{name}".encode()))
    return mix(mix(step.astype(jnp.uint32)) ^ label)


@functools.partial(landmark, static_argnums=1)
def uniform(salt: UInt32[Array, ""], shape: tuple[int, ...]) -> Float[Array, "*shape"]:
    """Float32 samples from [0, 1)."""
    return (bits(salt, shape) >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def bits(salt: UInt32[Array, ""], shape: tuple[int, ...]) -> UInt32[Array, "*shape"]:
    """32 random bits for each entry."""
    index = jnp.zeros(shape, jnp.uint32)
    for axis in range(len(shape)):
        stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        index += lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
    return mix(index * np.uint32(0x9E3779B9) + salt)


def mix(x: Array) -> Array:
    """Scramble 32-bit integers, as the finaliser of MurmurHash3 does."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
