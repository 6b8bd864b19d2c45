"""Encode the values that safetensors has no dtype for, such as strings and PRNG keys."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._state.codecs import CODECS, Codec
from .migrations import FORMER_ENCODINGS


def encode(values: dict[str, Any]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors, and the encodings of those that are not stored as they are."""
    further = {}
    for key, x in values.items():
        if isinstance(x, Codec):
            further |= {f"{name}:{key}": getattr(x, name) for name in _further_fields(type(x))}
    if reserved := values.keys() & {"__metadata__", *further}:
        raise ValueError(f"The file format reserves the name {min(reserved)}. Rename that leaf.")

    tensors, encodings = {}, {}
    for key, x in (values | further).items():
        tensor, encoding = _encoded(key, x)
        tensors[key] = np.asarray(tensor, order="C")  # safetensors ignores strides
        if encoding is not None:
            encodings[key] = encoding
    return tensors, encodings


def further_keys(key: str, encoding: str | None) -> list[str]:
    """The other tensors that hold a part of this one, such as the scales of int8 codes."""
    names: tuple[str, ...] = ()
    if encoding in FORMER_ENCODINGS:
        names, _ = FORMER_ENCODINGS[encoding]
    elif codec := _codec_of(encoding):
        names = _further_fields(codec)
    return [f"{name}:{key}" for name in names]


def decode(key: str, encoding: str | None, tensor: Callable[[str], np.ndarray]) -> Any:
    """Undo `encode` for one key. `tensor` reads one tensor of the file."""
    x = tensor(key)
    if encoding is None:
        return x
    further = [tensor(other) for other in further_keys(key, encoding)]
    if encoding in FORMER_ENCODINGS:
        _, decode_former = FORMER_ENCODINGS[encoding]
        return decode_former(x, *further)
    if codec := _codec_of(encoding):
        held = codec(codes=x, **dict(zip(_further_fields(codec), further, strict=True)))  # pyright: ignore[reportCallIssue]
        held.check()
        return held

    kind, _, detail = encoding.partition(":")
    match kind:
        case "key":
            return jax.random.wrap_key_data(jnp.asarray(x), impl=detail)
        case "complex128":
            return x.view(np.complex128)[..., 0]
        case "bytes":
            return x.view(jnp.dtype(detail))
        case "integer":
            return int.from_bytes(x.tobytes(), "little", signed=True)
        case "json":
            return json.loads(x.tobytes())
    raise ValueError(f"the encoding {encoding!r} is unknown")


def _encoded(key: str, x: Any) -> tuple[Any, str | None]:
    if isinstance(x, Codec):
        return vars(x)["codes"], x.encoding()
    if isinstance(x, str | list):
        return np.frombuffer(json.dumps(x).encode(), np.uint8), "json"
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(x), f"key:{jax.random.key_impl(x)}"
    if isinstance(x, int) and x.bit_length() > 63:
        digits = x.to_bytes(x.bit_length() // 8 + 1, "little", signed=True)
        return np.frombuffer(digits, np.uint8), "integer"

    x = np.asarray(x)
    if not x.dtype.isnative:
        x = x.astype(x.dtype.newbyteorder())
    if x.dtype == np.complex128:
        return np.stack([x.real, x.imag], axis=-1), "complex128"
    is_time = x.dtype.kind == "m"  # which NumPy counts among the integers
    is_number = jnp.issubdtype(x.dtype, jnp.number) and not is_time and x.itemsize <= 8
    if not (is_number or x.dtype == bool):
        raise TypeError(f"{key} has the dtype {x.dtype}, which a checkpoint cannot hold.")
    if x.itemsize == 1 and x.dtype not in (np.bool_, np.int8, np.uint8):
        return x.view(np.uint8), f"bytes:{x.dtype.name}"
    return x, None


def _codec_of(encoding: str | None) -> type[Codec] | None:
    return next((codec for codec in CODECS.values() if codec.encoding() == encoding), None)


def _further_fields(codec: type[Codec]) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(codec) if field.name != "codes")
