"""Hold what safetensors has no dtype for in tensors that it has one for."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._math.quantize import Quantized, block_counts, from_format_1

SCALES = "scales:"


def encode(arrays: dict[str, Any]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors, and the encodings of those that are not stored as they are."""
    tensors, encodings = {}, {}
    scales = {SCALES + key: x.scales for key, x in arrays.items() if isinstance(x, Quantized)}
    if reserved := arrays.keys() & {"__metadata__", *scales}:
        raise ValueError(f"The file format reserves the name {min(reserved)}. Rename that leaf.")
    for key, x in (arrays | scales).items():
        tensor, encoding = _encoded(key, x)
        tensors[key] = np.asarray(tensor, order="C")  # safetensors ignores strides
        encodings |= {key: encoding} if encoding else {}
    return tensors, encodings


def decode(key: str, encoding: str | None, tensor: Callable[[str], np.ndarray]) -> Any:
    x = tensor(key)
    match (encoding or "").partition(":"):
        case "", _, _:
            return x
        case "int8-levels", _, _:
            return Quantized(*_checked(x, tensor(SCALES + key), block_counts(x.shape)))
        case "int8-blocks", _, _:
            return from_format_1(*_checked(x, scales := tensor(SCALES + key), scales.shape))
        case "key", _, impl:
            return jax.random.wrap_key_data(jnp.asarray(x), impl=impl)
        case "complex128", _, _:
            return x.view(np.complex128)[..., 0]
        case "bytes", _, dtype:
            return x.view(jnp.dtype(dtype))
        case "integer", _, _:
            return int.from_bytes(x.tobytes(), "little", signed=True)
    raise ValueError(f"the encoding {encoding!r} is unknown")


def _encoded(key: str, x: Any) -> tuple[Any, str | None]:
    if isinstance(x, Quantized):
        return x.codes, "int8-levels"
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(x), f"key:{jax.random.key_impl(x)}"
    if isinstance(x, int) and x.bit_length() > 63:
        digits = x.to_bytes(x.bit_length() // 8 + 1, "little", signed=True)
        return np.frombuffer(digits, np.uint8), "integer"
    x = np.asarray(x)
    x = x if x.dtype.isnative else x.astype(x.dtype.newbyteorder())
    if x.dtype == np.complex128:
        return np.stack([x.real, x.imag], axis=-1), "complex128"
    is_number = jnp.issubdtype(x.dtype, jnp.number) and x.dtype.kind != "m" and x.itemsize <= 8
    if not (is_number or x.dtype == bool):
        raise TypeError(f"{key} has the dtype {x.dtype}, which a checkpoint cannot hold.")
    if x.itemsize == 1 and x.dtype not in (np.bool_, np.int8, np.uint8):
        return x.view(np.uint8), f"bytes:{x.dtype.name}"
    return x, None


def _checked(codes: Any, scales: Any, blocks: tuple[int, ...]) -> tuple[Any, Any]:
    tiles = all(count and n % count == 0 for n, count in zip(codes.shape, blocks, strict=True))
    if not tiles or (codes.dtype, scales.dtype.kind, scales.shape) != (np.int8, "f", blocks):
        raise ValueError("its scales do not fit its codes")
    return codes, scales
