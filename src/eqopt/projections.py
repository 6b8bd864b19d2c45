"""Sets for `eqopt.Projected` and `eqopt.ProximalGradient`, and the penalty `L1` for the latter.

Each set takes the nearest point of its set. The balls and the simplex treat the parameters
that they are given as one long vector.
"""

import abc
import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from ._math import (
    Named,
    Scalar,
    divide,
    dtype_of,
    global_norm,
    is_complex,
    is_half,
    is_traced,
    sign,
    times,
    total,
    widest_real_dtype,
)
from ._math.rounding import round_with
from ._math.shapes import broadcasts_to
from ._protocol.fields import altered
from ._protocol.hyper import Hyper, hyper
from ._protocol.settings import AbstractSetting

__all__ = ["L1", "Box", "L1Ball", "L2Ball", "NonNegative", "Simplex"]


class AbstractProjection(AbstractSetting):
    @abc.abstractmethod
    def project(self, params: Named, dtypes: dict[str, Any]) -> Named:
        """The projection. It must stay in the set when rounded to the model's `dtypes`."""


def _as_bound(bound: ArrayLike) -> Any:
    if isinstance(bound, dict | eqx.Module):
        raise TypeError(
            "A bound is a number or an array, not a tree. To give parameters bounds of their own, "
            "nest: Projected(Projected(opt, Box(0, 3), on='a'), Box(0, 1), on='b')."
        )
    return bound if isinstance(bound, jax.Array) else np.array(bound, np.float64)


def _narrowed(bound: Any, dtype: Any, side: int) -> Array:
    """`bound` in `dtype`, but never further out: in float32, 0.1 is above 0.1."""
    xp: Any = jnp if isinstance(bound, jax.Array) else np
    if xp is jnp and is_half(dtype):  # by arithmetic, since XLA may drop a pair of casts
        inward = jnp.floor if side > 0 else jnp.ceil
        return round_with(inward, _narrowed(bound, jnp.float32, side), dtype).astype(dtype)
    held = bound.astype(dtype)
    if bound.dtype.itemsize <= held.dtype.itemsize:
        return held
    fixed = held if xp is np else lax.stop_gradient(held)
    inner = xp.nextafter(fixed, xp.full_like(fixed, -side * math.inf))
    if xp is jnp:  # with the bound's derivative
        inner += jnp.where(jnp.isfinite(fixed), held - fixed, 0)
    return xp.where(side * held.astype(bound.dtype) > side * bound, inner, held)


class Box(AbstractProjection):
    """Each element between `lower` and `upper`.

    Bounds are numbers, possibly infinite, or arrays that broadcast to each parameter. They are
    rounded inward to the parameter's dtype. Real and imaginary parts are bounded separately.
    """

    lower: ArrayLike = eqx.field(converter=_as_bound)
    upper: ArrayLike = eqx.field(converter=_as_bound)

    def _check_together(self) -> None:
        bounds = self.lower, self.upper
        if not is_traced(bounds) and not np.all(np.less_equal(*bounds)):
            raise ValueError(f"Box needs lower <= upper, but got {self.lower} and {self.upper}.")

    def _canonical(self) -> Self:
        return altered(
            self,
            lower=_narrowed(self.lower, dtype_of(self.lower), side=-1),
            upper=_narrowed(self.upper, dtype_of(self.upper), side=1),
        )

    def project(self, params: Named, dtypes: dict[str, Any]) -> Named:
        for name, x in params.items():
            for shape in map(jnp.shape, (self.lower, self.upper)):
                if not broadcasts_to(shape, x.shape):
                    raise TypeError(
                        f"A bound of shape {shape} does not broadcast to {name}, {x.shape}."
                    )
        return {n: _clipped(x, self.lower, self.upper, dtypes[n]) for n, x in params.items()}


class NonNegative(AbstractProjection):
    """Each element at least 0."""

    def project(self, params: Named, dtypes: dict[str, Any]) -> Named:
        return {name: _clipped(x, 0.0, math.inf, dtypes[name]) for name, x in params.items()}


class L2Ball(AbstractProjection):
    """A Euclidean norm of at most `radius`."""

    radius: Hyper = hyper(1.0, at_least=0)

    def project(self, params: Named, dtypes: dict[str, Any]) -> Named:
        return _shrunk_to(self.radius, global_norm(params.values()), params, dtypes)


class L1Ball(AbstractProjection):
    """A sum of magnitudes of at most `radius`, which gives exact zeros.

    Duchi et al., Efficient projections onto the l1-ball for learning in high dimensions, 2008.
    """

    radius: Hyper = hyper(1.0, at_least=0)

    def project(self, params: Named, dtypes: dict[str, Any]) -> Named:
        sizes = {name: jnp.abs(x) for name, x in params.items()}
        is_inside = _sum(sizes) <= self.radius.astype(_sum(sizes).dtype)
        reduced = _onto_simplex(sizes, self.radius)
        params = {
            name: jnp.where(is_inside, x, x * divide(reduced[name], sizes[name]))
            for name, x in params.items()
        }
        return _shrunk_to(
            self.radius, _sum({n: jnp.abs(x) for n, x in params.items()}), params, dtypes
        )


class Simplex(AbstractProjection):
    """Non-negative elements that add up to `total`, as nearly as their dtype allows."""

    total: Hyper = hyper(1.0, above=0)

    def project(self, params: Named, dtypes: dict[str, Any]) -> Named:
        for name, x in params.items():
            if is_complex(x.dtype):
                raise TypeError(f"Simplex takes real parameters, but {name} is {x.dtype}.")
        return _onto_simplex(params, self.total)


class L1(AbstractSetting):
    """The penalty `strength * sum(abs(x))` of the lasso, for `eqopt.ProximalGradient`."""

    strength: Hyper = hyper(at_least=0)

    def value(self, params: Named) -> Scalar:
        """The penalty."""
        return times(self.strength, _sum({name: abs(x) for name, x in params.items()}))

    def proximal(self, params: Named, steps: Named) -> Named:
        """Each entry, moved towards 0 by `strength * steps` but no further."""
        moved = {}
        for name, x in params.items():
            threshold = times(self.strength, steps[name])
            is_zero = abs(x) <= threshold
            moved[name] = jnp.where(is_zero, 0, x - threshold * sign(x))
        return moved


def _clipped(x: Array, lower: ArrayLike, upper: ArrayLike, dtype: Any) -> Array:
    if is_complex(x.dtype):
        return lax.complex(*(_clipped(part, lower, upper, part.dtype) for part in (x.real, x.imag)))

    def inward(bound: ArrayLike, side: int) -> Array:
        held = _narrowed(jnp.asarray(bound), x.dtype, side)
        if is_half(dtype):
            held = round_with(jnp.floor if side > 0 else jnp.ceil, held, dtype)
        return jnp.broadcast_to(held, x.shape)

    return jnp.clip(x, inward(lower, side=-1), inward(upper, side=1))


def _shrunk_to(radius: Scalar, size: Scalar, params: Named, dtypes: dict[str, Any]) -> Named:
    """Scale down to `radius`, less a margin for all the rounding that is still to come."""
    storage = max((float(jnp.finfo(d).eps) for d in dtypes.values() if is_half(d)), default=0.0)
    arithmetic = 2 * max(float(jnp.finfo(x.dtype).eps) for x in params.values())
    limit = radius.astype(size.dtype) * (1 - storage)
    factor = jnp.where(size <= limit, 1, divide(limit * (1 - arithmetic), size))
    return {name: times(factor, x) for name, x in params.items()}


def _sum(params: Named) -> Scalar:
    return total(map(jnp.sum, params.values()))


def _onto_simplex(params: Named, mass: Scalar) -> Named:
    """Subtract the one threshold after which the positive parts add up to `mass`."""
    dtype = widest_real_dtype(x.dtype for x in params.values())
    flat: Float[Array, " n"] = jnp.concatenate([x.ravel().astype(dtype) for x in params.values()])
    if flat.size == 0:
        return params
    top = jnp.max(flat)  # measured from here, large entries do not swamp the mass
    sums = jnp.cumsum(jnp.sort(flat - top, descending=True))
    threshold = jnp.max((sums - mass.astype(dtype)) / jnp.arange(1, flat.size + 1, dtype=dtype))
    return {
        name: jnp.maximum(x.astype(dtype) - top - threshold, 0).astype(x.dtype)
        for name, x in params.items()
    }
