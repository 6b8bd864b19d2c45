"""The file itself: named arrays and a JSON header, written atomically."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from .._math.quantize import Quantized

FORMAT_VERSION = 1
_SCALES = "scales:"


def write(path: Path, arrays: dict[str, Any], header: dict[str, Any]) -> None:
    tensors, encodings = {}, {}
    for key, x in arrays.items():
        if isinstance(x, Quantized):
            tensors[_SCALES + key] = np.asarray(x.scales, order="C")
        tensor, encoding = _encode(x)
        tensors[key] = np.asarray(tensor, order="C")  # safetensors ignores strides
        encodings |= {key: encoding} if encoding else {}
    metadata = {"format": "eqopt", "version": str(FORMAT_VERSION)}
    metadata |= {
        key: json.dumps(value) for key, value in (header | {"encodings": encodings}).items()
    }

    path = path.resolve()  # write through a link rather than over it
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        draft, usual = Path(folder, "draft"), Path(folder, "usual")
        try:
            safetensors.numpy.save_file(tensors, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"Could not write {path}, which is unchanged: {error}") from error
        usual.touch()
        shutil.copymode(usual, draft)  # safetensors makes files that only their owner can read
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)


def read(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arrays, in host memory, and the header."""
    with path.open("rb") as raw:
        start = raw.read(9)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = _header(path, file.metadata() or {})
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        # A safetensors file starts with the length of its JSON header.
        if start[8:] in (b"", b"{"):
            raise ValueError(f"{path} is truncated or damaged: {error}") from error
        raise ValueError(f"{path} is not an eqopt checkpoint, nor any safetensors file.") from error

    for key, encoding in header.pop("encodings").items():
        tensors[key] = _decode(key, encoding, tensors)
    return tensors, header


def _header(path: Path, metadata: dict[str, str]) -> dict[str, Any]:
    version = metadata.pop("version", "")
    if metadata.pop("format", None) != "eqopt" or not version.isdigit():
        raise ValueError(f"{path} is a safetensors file, but not an eqopt checkpoint.")
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than the version "
            f"{FORMAT_VERSION} that this release reads. Upgrade eqopt."
        )
    return {key: json.loads(metadata[key]) for key in ("encodings", "optimizers")}


def _encode(x: Any) -> tuple[Any, str | None]:
    if isinstance(x, Quantized):
        return x.codes, "int8-blocks"
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(x), f"key:{jax.random.key_impl(x)}"
    x = np.asarray(x)
    if x.dtype == np.complex128:
        return np.stack([x.real, x.imag], axis=-1), "complex128"
    if x.dtype.itemsize == 1 and x.dtype not in (np.bool_, np.int8, np.uint8):
        return x.view(np.uint8), f"bytes:{x.dtype.name}"
    return x, None


def _decode(key: str, encoding: str, tensors: dict[str, Any]) -> Any:
    x = tensors[key]
    match encoding.partition(":"):
        case "int8-blocks", _, _:
            return Quantized(x, tensors.pop(_SCALES + key))
        case "key", _, impl:
            return jax.random.wrap_key_data(x, impl=impl)
        case "complex128", _, _:
            return x.view(np.complex128)[..., 0]
        case "bytes", _, dtype:
            return x.view(jnp.dtype(dtype))
    raise ValueError(f"The checkpoint is damaged: {key} has the unknown encoding {encoding!r}.")
