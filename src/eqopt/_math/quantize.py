"""Hold an array in one byte per element.

Each block of about 128 elements keeps its largest magnitude as a scale. Codes are
companded, so that small entries keep relative precision: a block with negative entries
holds signed square roots in 127 levels, and any other block, such as a second moment's,
holds fourth roots in 255.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int8

from . import noise
from .numerics import divide

_BLOCK_SIZE = 128


class Quantized(eqx.Module):
    codes: Int8[Array, "*shape"]
    scales: Float[Array, "*blocks"]  # negative for a block with negative entries

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def dtype(self) -> jnp.dtype:
        return self.codes.dtype


@jax.jit
def quantize(x: Float[Array, "*shape"], salt: Array | None) -> Quantized:
    """Round stochastically, or without a salt to the nearest code.

    Only stochastic rounding lets a slow moving average move at all.
    """
    blocks = block_counts(x.shape)
    # XLA's max may pass over a NaN, which must not come back as a number.
    tiles = _tiled(lax.stop_gradient(jnp.where(jnp.isnan(x), jnp.inf, x)), blocks)
    within = tuple(range(1, tiles.ndim, 2))
    lowest = jnp.min(tiles, within, keepdims=True)
    peak, signed = jnp.maximum(jnp.max(tiles, within, keepdims=True), -lowest), lowest < 0
    top = _top_level(signed, x.dtype)

    ratio = divide(jnp.abs(tiles), peak)
    root = jnp.sqrt(ratio)
    level = jnp.minimum(jnp.floor(jnp.where(signed, root, jnp.sqrt(root)) * top), top - 1)
    low, high = _expand(level, signed), _expand(level + 1, signed)
    chance = 0.5 if salt is None else _tiled(noise.uniform(salt, x.shape), blocks).astype(x.dtype)
    level += ((ratio - low > chance * (high - low)) | (ratio > 1 - 1e-6)).astype(x.dtype)
    # A second moment rounded to zero would make the next step divide by eps alone.
    # A signed block must keep a negative entry, or it would not be signed once decoded.
    must_stay = ~signed | (tiles <= lowest * (1 - 1e-6))
    level = jnp.where(tiles == 0, 0, jnp.where(must_stay, jnp.maximum(level, 1), level))

    codes = jnp.where(signed, jnp.sign(tiles) * level, level - 128).astype(jnp.int8)
    return Quantized(codes.reshape(x.shape), jnp.where(signed, -peak, peak).reshape(blocks))


@jax.jit
def dequantize(held: Quantized) -> Float[Array, "*shape"]:
    blocks = held.scales.shape
    scales = _tiled(held.scales, blocks)
    codes = _tiled(held.codes, blocks).astype(scales.dtype)
    signed = scales < 0
    ratio = _expand(jnp.where(signed, jnp.abs(codes), codes + 128), signed)
    sign = jnp.where(signed, jnp.sign(codes), 1)
    return (sign * ratio * jnp.abs(scales)).reshape(held.shape)


def block_counts(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Blocks per axis. They tile the array, so that scales can be sharded like it."""
    counts, size = [], 1
    for length in reversed(shape):
        wanted = -(-_BLOCK_SIZE // size)
        extent = next((n for n in range(wanted, length) if length % n == 0), length)
        counts.append(length // extent)
        size *= extent
    return tuple(reversed(counts))


def _tiled(x: Array, blocks: tuple[int, ...]) -> Array:
    return x.reshape([n for i, count in enumerate(blocks) for n in (count, x.shape[i] // count)])


def _top_level(signed: Array, dtype: jnp.dtype) -> Array:
    return jnp.where(signed, 127, 255).astype(dtype)


def _expand(level: Array, signed: Array) -> Array:
    """The share of its block's scale that a level stands for; exactly 1 at the top."""
    top = _top_level(signed, level.dtype)
    square = jnp.square(jnp.where(level == top, 1, level / top))
    return jnp.where(signed, square, jnp.square(square))
