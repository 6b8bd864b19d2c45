"""Constraint sets for `eqopt.Projected` and `eqopt.ProximalGradient`, and the `L1` penalty.

Projecting onto a set moves the parameters to its nearest point. The balls and the simplex treat
all the parameters that they apply to as one long vector.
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
    """The base class of the sets in `eqopt.projections`."""

    @abc.abstractmethod
    def project(self, params: Named, dtypes: dict[str, Any]) -> Named:
        """The nearest point of the set, which stays in it when rounded to `dtypes`."""


def _as_bound(bound: ArrayLike) -> Any:
    if isinstance(bound, dict | eqx.Module):
        raise TypeError(
            "A bound is a number or an array, not a tree. To give parameters different "
            "bounds, nest the wrappers: "
            "Projected(Projected(opt, Box(0, 3), on='a'), Box(0, 1), on='b')."
        )
    return bound if isinstance(bound, jax.Array) else np.array(bound, np.float64)


def _rounded_inward(bound: Any, dtype: Any, side: int) -> Array:
    """`bound` in `dtype`, rounded down if `side` is 1 (an upper bound) and up if it is -1.

    Rounding to the nearest could leave the set: in float32, 0.1 is slightly above 0.1.
    """
    xp: Any = jnp if isinstance(bound, jax.Array) else np
    if xp is jnp and is_half(dtype):
        return _half_inward(_rounded_inward(bound, jnp.float32, side), dtype, side).astype(dtype)
    nearest = bound.astype(dtype)
    if bound.dtype.itemsize <= nearest.dtype.itemsize:
        return nearest
    constant = lax.stop_gradient(nearest) if xp is jnp else nearest
    inner = xp.nextafter(constant, xp.full_like(constant, -side * math.inf))
    if xp is jnp:  # `nextafter` has no derivative, so add a zero that has the bound's
        inner += jnp.where(jnp.isfinite(constant), nearest - constant, 0)
    is_outside = side * nearest.astype(bound.dtype) > side * bound
    return xp.where(is_outside, inner, nearest)


def _half_inward(bound: Array, dtype: Any, side: int) -> Array:
    """Round to a half-precision `dtype` by arithmetic, since XLA may drop a pair of casts."""
    return round_with(jnp.floor if side > 0 else jnp.ceil, bound, dtype)


class Box(AbstractProjection):
    """Keeps each element between `lower` and `upper`.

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
            lower=_rounded_inward(self.lower, dtype_of(self.lower), side=-1),
            upper=_rounded_inward(self.upper, dtype_of(self.upper), side=1),
        )

    def project(self, params: Named, dtypes: dict[str, Any]) -> Named:
        for name, x in params.items():
            for shape in map(jnp.shape, (self.lower, self.upper)):
                if not broadcasts_to(shape, x.shape):
                    raise TypeError(
                        f"A bound of shape {shape} does not broadcast to {name}, whose shape is "
                        f"{x.shape}."
                    )
        return {n: _clipped(x, self.lower, self.upper, dtypes[n]) for n, x in params.items()}


class NonNegative(AbstractProjection):
    """Keeps each element at 0 or above."""

    def project(self, params: Named, dtypes: dict[str, Any]) -> Named:
        return {name: _clipped(x, 0.0, math.inf, dtypes[name]) for name, x in params.items()}


class L2Ball(AbstractProjection):
    """Keeps the Euclidean norm at `radius` or below."""

    radius: Hyper = hyper(1.0, at_least=0)

    def project(self, params: Named, dtypes: dict[str, Any]) -> Named:
        return _shrunk_to(self.radius, global_norm(params.values()), params, dtypes)


class L1Ball(AbstractProjection):
    """Keeps the sum of the absolute values at `radius` or below, which gives exact zeros.

    Duchi et al., Efficient projections onto the l1-ball for learning in high dimensions, 2008.
    """

    radius: Hyper = hyper(1.0, at_least=0)

    def project(self, params: Named, dtypes: dict[str, Any]) -> Named:
        sizes = {name: jnp.abs(x) for name, x in params.items()}
        norm = _l1_norm(params)
        is_inside = norm <= self.radius.astype(norm.dtype)
        reduced = _onto_simplex(sizes, self.radius)
        params = {
            name: jnp.where(is_inside, x, x * divide(reduced[name], sizes[name]))
            for name, x in params.items()
        }
        return _shrunk_to(self.radius, _l1_norm(params), params, dtypes)


class Simplex(AbstractProjection):
    """Keeps the elements non-negative, with a sum as close to `total` as their dtype allows."""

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
        """The penalty of these parameters, which are arrays by name."""
        return times(self.strength, _l1_norm(params))

    def proximal(self, params: Named, steps: Named) -> Named:
        """Soft thresholding: each entry moves towards 0 by `strength * steps`, and stops at 0."""
        moved = {}
        for name, x in params.items():
            threshold = times(self.strength, steps[name])
            is_zero = abs(x) <= threshold
            moved[name] = jnp.where(is_zero, 0, x - threshold * sign(x))
        return moved


def _clipped(x: Array, lower: ArrayLike, upper: ArrayLike, dtype: Any) -> Array:
    if is_complex(x.dtype):
        real = _clipped(x.real, lower, upper, x.real.dtype)
        imag = _clipped(x.imag, lower, upper, x.imag.dtype)
        return lax.complex(real, imag)

    def inward(bound: ArrayLike, side: int) -> Array:
        rounded = _rounded_inward(jnp.asarray(bound), x.dtype, side)
        if is_half(dtype):
            rounded = _half_inward(rounded, dtype, side)
        return jnp.broadcast_to(rounded, x.shape)

    return jnp.clip(x, inward(lower, side=-1), inward(upper, side=1))


def _shrunk_to(radius: Scalar, size: Scalar, params: Named, dtypes: dict[str, Any]) -> Named:
    """Scale parameters of norm `size` down to `radius`, minus a margin for later rounding."""
    storage = max((float(jnp.finfo(d).eps) for d in dtypes.values() if is_half(d)), default=0.0)
    arithmetic = 2 * max(float(jnp.finfo(x.dtype).eps) for x in params.values())
    limit = radius.astype(size.dtype) * (1 - storage)
    factor = jnp.where(size <= limit, 1, divide(limit * (1 - arithmetic), size))
    return {name: times(factor, x) for name, x in params.items()}


def _l1_norm(params: Named) -> Scalar:
    return total(jnp.sum(abs(x)) for x in params.values())


def _onto_simplex(params: Named, mass: Scalar) -> Named:
    """Subtract the one threshold after which the positive parts add up to `mass`."""
    dtype = widest_real_dtype(x.dtype for x in params.values())
    flat: Float[Array, " n"] = jnp.concatenate([x.ravel().astype(dtype) for x in params.values()])
    if flat.size == 0:
        return params
    top = jnp.max(flat)  # subtracting it keeps large entries from rounding `mass` away
    sums = jnp.cumsum(jnp.sort(flat - top, descending=True))
    threshold = jnp.max((sums - mass.astype(dtype)) / jnp.arange(1, flat.size + 1, dtype=dtype))
    return {
        name: jnp.maximum(x.astype(dtype) - top - threshold, 0).astype(x.dtype)
        for name, x in params.items()
    }
