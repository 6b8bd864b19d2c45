"""Store an array in one byte per entry.

An entry is first rounded to bfloat16. Read as an integer, the bits of its absolute value are nearly
a logarithm, which this file calls its *height*. Each block of about 128 entries stores the greatest
and least heights of its nonzero entries. The *levels* that a byte can name lie between those two,
most densely at both ends. So every entry keeps its relative precision, even beside one that is far
larger or far smaller.
"""

import math
from typing import Any, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32, Integer

from ..._math import noise
from ..._math.control import landmark
from .codec import Codec, Held, Salt

_BLOCK_SIZE = 128
_NARROWEST = 16  # narrower rows share a block, or their scales would outweigh the saving
_LEAST_NORMAL, _INFINITE = 0x0080, 0x7F80  # as heights


class Int8(Codec):
    """An array in int8.

    Attributes:
        codes: The level of each entry, from 1, or 0 for a zero. In a block with negative entries,
            the code has the entry's sign. In any other block, 128 is subtracted from the level,
            which leaves room for twice as many levels.
        scales: 32 bits for each block, stored as a float. The first bit says whether the block has
            negative entries. The next 15 are its greatest height, and the last 16 its least.
    """

    codes: Integer[Array, "*shape"]
    scales: Float[Array, "*blocks"]

    name = "int8"

    @classmethod
    def encode(cls, value: Float[Array, "*shape"], salt: Salt | None) -> Held:
        return _quantized(value, salt)

    def decode(self) -> Float[Array, "*shape"]:
        return _dequantized(self)

    def check(self) -> None:
        has_dtypes = self.codes.dtype == np.int8 and self.scales.dtype.kind == "f"
        if not has_dtypes or self.scales.shape != _block_counts(self.shape):
            raise ValueError("its scales do not fit its codes")

    @classmethod
    def encoding(cls) -> str:
        return "int8-levels"


@landmark
def _quantized(x: Float[Array, "*shape"], salt: Salt | None) -> Int8:
    return _quantize(x, salt)


@jax.custom_jvp
def _quantize(x: Float[Array, "*shape"], salt: Salt | None) -> Int8:
    blocks = _block_counts(x.shape)
    tiles, within = tiled(x, blocks), tuple(range(1, 2 * x.ndim, 2))
    first = second = jnp.float32(0.5)
    if salt is not None:  # each rounding has half of the random bits
        first = tiled(noise.uniform(salt, x.shape), blocks)
        second = first * 4096 - jnp.floor(first * 4096)

    height = _height(tiles, first)
    greatest = jnp.max(height, within, keepdims=True)
    least = jnp.min(jnp.where(height > 0, height, greatest), within, keepdims=True)
    signed = jnp.any((tiles < 0) & (height > 0), within, keepdims=True)

    grid = _Grid.between(least, greatest, signed)
    level = grid.level_below(height)
    low, high = _size(grid.height(level)), _size(grid.height(level + 1))
    is_up = (_size(height) - low > second * (high - low)) | (_size(height) == high)
    level = jnp.where(height > 0, level + is_up.astype(jnp.int32) + 1, 0)

    codes = jnp.where(signed, jnp.where(tiles < 0, -level, level), level - 128)
    bits = signed.astype(jnp.int32) << 31 | greatest << 16 | least
    scales = lax.bitcast_convert_type(bits, jnp.float32).astype(x.dtype)
    return Int8(codes.astype(jnp.int8).reshape(x.shape), scales.reshape(blocks))


@_quantize.defjvp
def _refuse_derivative(primals: tuple, tangents: tuple) -> NoReturn:
    raise TypeError(
        "A derivative cannot pass through int8 state, whose codes are integers. To differentiate "
        "a step, use Storage(state_dtype='bfloat16'), or leave the state in float32."
    )


@landmark
def _dequantized(held: Int8) -> Float[Array, "*shape"]:
    blocks = held.scales.shape
    bits = lax.bitcast_convert_type(tiled(held.scales, blocks).astype(jnp.float32), jnp.int32)
    codes, signed = tiled(held.codes, blocks).astype(jnp.int32), bits < 0
    grid = _Grid.between(bits & 0xFFFF, bits >> 16 & 0x7FFF, signed)
    level = jnp.where(signed, jnp.abs(codes), codes + 128)
    size = jnp.where(level > 0, _size(grid.height(level - 1)), 0)
    x = jnp.where(signed & (codes < 0), -size, size)
    return x.astype(held.scales.dtype).reshape(held.shape)


def _block_counts(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The number of blocks along each axis.

    Each block is contiguous in memory. The blocks tile the array, so that their scales can be
    sharded like it.
    """
    counts, size = [], 1
    for length in reversed(shape):
        wanted = 1 if size >= _NARROWEST else math.ceil(_BLOCK_SIZE / size)
        extent = next((n for n in range(wanted, length) if length % n == 0), length)
        counts.append(length // extent)
        size *= extent
    return tuple(reversed(counts))


class _Grid(eqx.Module):
    """Levels 0 to `top`. The k-th from either end is `k + bend * k**2` heights from it."""

    least: Int32[Array, "..."]
    greatest: Int32[Array, "..."]
    top: Int32[Array, "..."]
    bend: Float32[Array, "..."]

    @staticmethod
    def between(least: Array, greatest: Array, signed: Bool[Array, "..."]) -> "_Grid":
        top = jnp.where(signed, 126, 254).astype(jnp.int32)
        excess = jnp.maximum(greatest - least - top, 0)
        bend = excess.astype(jnp.float32) * jnp.where(signed, 2 / 126**2, 2 / 254**2)
        return _Grid(least, least + top + excess, top, bend)

    def height(self, level: Array) -> Array:
        k = jnp.minimum(level, self.top - level)
        distance = k + (self.bend * (k * k).astype(jnp.float32)).astype(jnp.int32)
        return jnp.where(k == level, self.least + distance, self.greatest - distance)

    def level_below(self, height: Array) -> Array:
        """The lower of two neighbouring levels that enclose `height`."""
        above, below = height - self.least, self.greatest - height
        distance = jnp.maximum(jnp.minimum(above, below), 0).astype(jnp.float32)
        k = (2 * distance / (1 + jnp.sqrt(1 + 4 * self.bend * distance))).astype(jnp.int32)
        return jnp.where(above <= below, k, self.top - 1 - k)


def _height(x: Array, chance: Array) -> Int32[Array, "..."]:
    """The height of each entry, rounded up or down by `chance`, which is between 0 and 1.

    It is 0 for an entry that is too small for bfloat16, and that of infinity for an inf or a NaN.
    """
    bits = lax.bitcast_convert_type(jnp.abs(x).astype(jnp.float32), jnp.int32)
    height = jnp.minimum((bits + (chance * 65536).astype(jnp.int32)) >> 16, _INFINITE - 1)
    return jnp.where(jnp.isfinite(x), jnp.where(bits >> 16 < _LEAST_NORMAL, 0, height), _INFINITE)


def _size(height: Array) -> Float32[Array, "..."]:
    return lax.bitcast_convert_type(height << 16, jnp.float32)


def tiled(x: Any, blocks: tuple[int, ...]) -> Any:
    """`x` with each axis split in two: which block, and where in that block."""
    return x.reshape([n for i, count in enumerate(blocks) for n in (count, x.shape[i] // count)])
