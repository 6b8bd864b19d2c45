"""Arithmetic whose values and derivatives stay finite for zeros, and for huge and tiny inputs."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .arrays import is_complex, real_dtype, widest_real_dtype, working_dtype
from .control import landmark
from .types import Count, Scalar, Tensor

LARGEST_SMALL = 16384  # entries. Up to here, copying an array costs less than a kernel for it
_FEWEST_JOINED = 8


def increment(count: Count) -> Count:
    """Add one, but stop at the largest value instead of wrapping."""
    return jnp.minimum(count, jnp.iinfo(count.dtype).max - 1) + 1


def abs2(x: Tensor) -> Float[Array, "*shape"]:
    """The squared absolute value of each entry."""
    return x.real * x.real + x.imag * x.imag if is_complex(x.dtype) else x * x


def real_product(x: Tensor, y: Tensor) -> Float[Array, "*shape"]:
    """The elementwise product, taking a complex number as a pair of real ones."""
    return x.real * y.real + x.imag * y.imag if is_complex(x.dtype) else x * y


@jax.custom_jvp
def safe_sqrt(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The square root, with a derivative of 0 at 0 instead of an infinite one.

    Use it on second moments, so that derivatives through a step stay finite where a
    gradient is exactly zero.
    """
    return jnp.sqrt(x)


@safe_sqrt.defjvp
def _safe_sqrt_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    root = safe_sqrt(*primals)
    return root, tangents[0] * divide(jnp.full_like(root, 0.5), root)


def divide(x: Array | float, y: Array, otherwise: float = 0) -> Array:
    """`x / y`, but `otherwise` where `y` is zero."""
    return jnp.where(y == 0, otherwise, x / jnp.where(y == 0, 1, y))


def over_root(x: Array, squares: Array, eps: Scalar | float = 0.0) -> Array:
    """`x / sqrt(squares + eps)`, but zero where no gradient has reached `squares` yet."""
    return divide(x, jnp.where(squares == 0, 0, safe_sqrt(squares + eps)))


def sign(x: Tensor) -> Tensor:
    """`x / |x|`, or zero. `jnp.sign` would drop the derivative of a complex number's phase."""
    return divide(x, jnp.abs(x)) if is_complex(x.dtype) else jnp.sign(x)


@landmark
def squarable(x: Tensor) -> Tensor:
    """Clip the finite entries, so that their squares can be summed and bias-corrected safely."""
    limit = 2.0 ** (jnp.finfo(x.dtype).maxexp // 2 - 8)
    return jnp.where(jnp.isfinite(x), clip(x, limit), x)


def norm(x: Tensor, axes: Sequence[int] | None = None) -> Float[Array, "..."]:
    """The L2 norm over `axes`, which are kept with size 1."""
    peak = jnp.max(jnp.abs(lax.stop_gradient(x)), axes, keepdims=True, initial=0)
    limit = 2.0 ** (jnp.finfo(peak.dtype).maxexp - 4)  # whose inverse is not subnormal
    unit = jnp.clip(peak, 1 / limit, limit)
    return unit * safe_sqrt(jnp.sum(abs2(x / unit), axes, keepdims=True))


def total(terms: Iterable[Scalar]) -> Scalar:
    """The sum of real scalars, at the widest of their precisions."""
    terms = list(terms)
    dtype = widest_real_dtype(term.dtype for term in terms)
    zero = jnp.zeros((), dtype)
    return functools.reduce(operator.add, (term.astype(dtype) for term in terms), zero)


def dot(xs: dict[str, Array], ys: dict[str, Array]) -> Scalar:
    """The real inner product of two sets of named arrays."""
    return total(jnp.sum(real_product(xs[name], ys[name])) for name in xs)


def times(scalar: Scalar, x: Tensor) -> Tensor:
    """`scalar * x` in the dtype of `x`."""
    return scalar.astype(real_dtype(x.dtype)) * x


def squared_global_norm(arrays: Iterable[Array]) -> tuple[Scalar, Scalar]:
    """`(s, scale)`: the squared norm is `s / scale**2`, and both are finite for finite input."""
    arrays = _with_small_ones_joined(x.astype(working_dtype(x.dtype)) for x in arrays)
    dtype = widest_real_dtype(x.dtype for x in arrays)
    info = jnp.finfo(dtype)
    lift = 2.0 ** (info.maxexp * 5 // 8)  # brings squares that left the range back into it

    def in_common_dtype(x: Array) -> Array:
        complex_dtype = jnp.complex128 if dtype.itemsize > 4 else jnp.complex64
        return x.astype(complex_dtype if is_complex(x.dtype) else dtype)

    squares = total(jnp.sum(abs2(in_common_dtype(x))) for x in arrays)
    in_range = (squares > float(info.tiny / info.eps**2)) & (squares < jnp.inf)
    scale = jnp.where(in_range, 1, jnp.where(squares > 1, 1 / lift, lift)).astype(dtype)

    def rescaled() -> Scalar:
        # Given a constant x, XLA would regroup the square around an infinite scale**2.
        opaque_arrays, opaque_scale = lax.optimization_barrier((arrays, scale))
        return total(jnp.sum(abs2(in_common_dtype(x) * opaque_scale)) for x in opaque_arrays)

    # Only gradients that overflowed or underflowed pay for a second pass.
    squares = lax.cond(in_range, lambda: squares, rescaled)
    return squares, scale


def scaled_global_norm(arrays: Iterable[Array]) -> tuple[Scalar, Scalar]:
    """`(n, scale)`: the joint L2 norm is `n / scale`, and both are finite for finite input."""
    squares, scale = squared_global_norm(arrays)
    return safe_sqrt(squares), scale


def global_norm(arrays: Iterable[Array]) -> Scalar:
    scaled, scale = scaled_global_norm(arrays)
    return scaled / scale


def with_global_norm_at_most(
    arrays: dict[str, Array], limit: Scalar
) -> tuple[dict[str, Array], Scalar]:
    """Clip the arrays by their joint norm, and return them with the norm that they had before."""
    scaled, scale = scaled_global_norm(arrays.values())
    limit = limit.astype(scaled.dtype)
    fits = scaled / scale <= limit
    # Two factors, since their product can be subnormal.
    first = jnp.where(fits, 1, scale)
    second = jnp.where(fits, 1, limit) / jnp.where(fits, 1, scaled)
    shrunk = {name: times(second, times(first, x)) for name, x in arrays.items()}
    return shrunk, scaled / scale


def all_finite(arrays: Iterable[Array]) -> Array:
    flags = (jnp.all(jnp.isfinite(x)) for x in _with_small_ones_joined(arrays))
    return functools.reduce(operator.and_, flags, jnp.array(True))


def any_nonzero(arrays: dict[str, Array]) -> Array:
    flags = (jnp.any(x != 0) for x in arrays.values())
    return functools.reduce(operator.or_, flags, jnp.array(False))


def difference(xs: dict[str, Array], ys: dict[str, Array]) -> dict[str, Array]:
    return {name: x - ys[name] for name, x in xs.items()}


@jax.jit
def differ(xs: dict[str, Array], ys: dict[str, Array]) -> Array:
    """Whether any entry of `xs` differs from that of `ys`."""
    return any_nonzero(difference(xs, ys))


def clip(x: Tensor, limit: Array | float) -> Tensor:
    """`x` within `[-limit, limit]`, taking a complex number as a pair of real ones."""
    if is_complex(x.dtype):
        return lax.complex(clip(x.real, limit), clip(x.imag, limit))
    return jnp.clip(x, -limit, limit)


def _with_small_ones_joined(arrays: Iterable[Array]) -> list[Array]:
    """The same entries in fewer arrays, since XLA compiles a kernel to reduce each array."""
    small: dict[Any, list[Array]] = {}
    others = []
    for x in arrays:
        # Joining sharded arrays would move them between devices.
        if x.size <= LARGEST_SMALL and jax.typeof(x).sharding.mesh.empty:
            small.setdefault(x.dtype, []).append(x)
        else:
            others.append(x)
    for group in small.values():
        if len(group) >= _FEWEST_JOINED:
            others.append(lax.optimization_barrier(jnp.concatenate(group, axis=None)))
        else:
            others += group
    return others
