"""Keep parameters within bounds. A complex entry's two parts are bounded separately."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from .arrays import is_complex
from .types import Named
from .vector import Vector, as_vector

Bounds: TypeAlias = Mapping[str, tuple[Array, Array]]


class Limits(NamedTuple):
    """The bounds of all parameters, as two vectors."""

    lower: Vector
    upper: Vector


def clipped(params: Named, bounds: Bounds) -> Named:
    """The parameters, moved to the nearest point within their bounds."""
    result = dict(params)
    for name, x in params.items():
        if name in bounds:
            result[name] = _by_parts(jnp.clip, x, *bounds[name])
    return result


def blocked(move: Array, x: Array, lower: Array, upper: Array) -> Bool[Array, "*shape"]:
    """Where `x` is at a bound, and `move` does not lead away from it."""
    return ((x <= lower) & (move <= 0)) | ((x >= upper) & (move >= 0))


def where_free(arrays: Named, move: Named, params: Named, bounds: Bounds) -> Named:
    """`arrays`, which may have further leading axes, with zeros where a bound blocks `move`."""

    def masked(x: Array, *place: Array) -> Array:
        return jnp.where(jnp.broadcast_to(blocked(*place), x.shape), 0, x)

    result = dict(arrays)
    for name, x in arrays.items():
        if name in bounds:
            result[name] = _by_parts(masked, x, move[name], params[name], *bounds[name])
    return result


def free_gradient(grads: Named, params: Named, bounds: Bounds) -> Named:
    """The gradient, with zeros for the entries where descent would cross a bound."""
    return where_free(grads, {name: -x for name, x in grads.items()}, params, bounds)


def filled(like: Array, value: Array | float) -> Array:
    """An array like this one, with a real value in each entry, or in both of its parts."""
    return _by_parts(lambda part: jnp.full_like(part, value), like)


def widest(params: Named) -> tuple[Named, Named]:
    """Infinite lower and upper bounds, shaped like the parameters."""

    def full(end: float) -> Named:
        return {name: filled(x, end) for name, x in params.items()}

    return full(-jnp.inf), full(jnp.inf)


def as_vectors(bounds: Bounds, params: Named) -> Limits:
    """The bounds in the order of `as_vector(params)`. Where there is none, it is infinite."""
    lower, upper = (as_vector(clipped(end, bounds)) for end in widest(params))
    return Limits(lower, upper)


def _by_parts(function: Callable[..., Array], *arrays: Array) -> Array:
    if not is_complex(arrays[0].dtype):
        return function(*arrays)
    real = function(*map(jnp.real, arrays))
    imaginary = function(*map(jnp.imag, arrays))
    return lax.complex(real, imaginary)
