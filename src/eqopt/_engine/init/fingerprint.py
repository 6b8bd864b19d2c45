"""Remember the hyperparameters that an optimizer was constructed with, as an array of hashes.

`load` compares the fingerprint in a file with that of `like`. That distinguishes a script that was
edited from a run that changed its own hyperparameters with `replace`. It is an array, so that a new
learning rate needs no new trace, and so that each member of a sweep has its own.
"""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from ..._math import is_traced, noise
from ..._model.paths import dotted
from ..._protocol.component import Component
from ..._protocol.nesting import components, settings_of
from ..._protocol.settings import kind_of

UNKNOWN = 0
"""Stands for a hyperparameter whose hash a file did not record. No real hash is 0."""


def constructor_values(outermost: Component) -> dict[str, Any]:
    """The settings of a stack, in the order of the entries of its fingerprint."""
    values = {}
    for prefix, component in components(outermost):
        values |= {prefix + name: value for name, value in settings_of(component).items()}
    return values


def fingerprint_of(outermost: Component) -> UInt32[Array | np.ndarray, " settings"]:
    values = constructor_values(outermost)
    xp = jnp if is_traced(values) else np  # NumPy needs no compilation
    hashes = [_hash(value, xp) for value in values.values()]
    return xp.concatenate([np.zeros(0, np.uint32), *hashes])


def _hash(value: Any, xp: Any) -> UInt32[Array | np.ndarray, " 1"]:
    """The hash of a number, of a schedule with its class, or of any other tree of arrays."""
    leaves = jax.tree.leaves_with_path(value)
    form = [dotted(path) for path, _ in leaves]
    if kind_of(value) is not None:
        form.append(type(value).__name__)
    words = [np.array([zlib.crc32(" ".join(form).encode())], np.uint32)]
    words += [_as_words(x, xp) for _, x in leaves]
    joined = xp.concatenate(words)
    positions = np.arange(len(joined), dtype=np.uint32)
    mixed = noise.mix(noise.mix(joined) + positions)
    return xp.sum(mixed, dtype=np.uint32, keepdims=True) | np.uint32(1)


def _as_words(x: Any, xp: Any) -> UInt32[Array | np.ndarray, " size"]:
    """The bits of `x` as 32-bit numbers, so that the hash is the same with `jax_enable_x64`."""
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    if xp is jnp:
        x = jax.lax.stop_gradient(x)
    flat = xp.ravel(xp.asarray(x))
    dtype = np.float32 if jnp.issubdtype(flat.dtype, jnp.inexact) else np.int32
    with np.errstate(over="ignore"):
        return flat.real.astype(dtype).view(np.uint32)
