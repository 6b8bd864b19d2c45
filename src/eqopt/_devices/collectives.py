"""Means, norms and decisions across the named axes of `pmap` and `shard_map`."""

import functools
from collections.abc import Hashable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._math import Named, Scalar, divide, global_norm, safe_sqrt, widened, widest_real_dtype

AxisNames: TypeAlias = tuple[Hashable, ...]


def mean_gradient(grad: Array, axes: AxisNames, value: Any, weight: Scalar | None) -> Array:
    """The mean of the replicas' gradients. `value` is the loss that `grad` belongs to, or None."""
    grad = widened(grad)
    for axis in axes:
        if not _is_invariant(grad, axis):
            grad = mean(grad, (axis,), weight)
        elif weight is not None and not _is_invariant(weight, axis):
            raise TypeError(
                f"JAX has already summed the gradients over {axis!r}, so weight= cannot differ "
                "along it. Weigh the loss itself, or pass check_vma=False."
            )
        elif _is_sum_over_replicas(value, axis):
            grad = grad / lax.axis_size(axis)
        if weight is not None:
            weight = mean(weight, (axis,))
    return grad


def _is_sum_over_replicas(value: Any, axis: Hashable) -> bool:
    """Whether a gradient that is the same on all replicas still has to be divided by their number.

    Under `check_vma`, JAX sums the gradient of replicated weights over the replicas. That is
    already the mean if the loss was averaged first, which only the type of the loss shows.
    """
    if value is None and lax.axis_size(axis) > 1:
        raise TypeError(
            f"The gradient is the same on every device along {axis!r}. It is a sum if it is that "
            "of each device's own loss, and a mean if the loss was averaged by pmean. Pass the "
            "loss that you differentiated, opt.step(grads, model, value=loss), or use descend."
        )
    return value is not None and not _is_invariant(value, axis)


def mean(x: Any, axes: AxisNames, weight: Scalar | None = None) -> Array:
    """The mean over the named axes. A replica of `weight` 0 adds nothing, even a NaN."""
    x = widened(x)
    if weight is not None:
        share = divide(widened(weight), mean(weight, axes)).astype(x.dtype)
        x = share * jnp.where(share == 0, 0, x)
    return lax.pmean(x, axes)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def replicated(x: Array, axes: AxisNames) -> Array:
    """`x` itself, marked as a value that all replicas hold.

    The gradient of a `mean` with respect to it is then the mean of the replicas' gradients.
    """
    return x


@replicated.defjvp
def _share_tangent(axes: AxisNames, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    for axis in axes:
        if not _tracks_varying_axes(axis):
            tangent = lax.pmean(tangent, axis)
        elif not _is_invariant(x, axis):
            tangent = lax.pcast(lax.psum(tangent, axis), axis, to="varying")
    return replicated(x, axes), tangent


def is_typed_as_varying(x: Array, axes: AxisNames) -> bool:
    return any(axis in jax.typeof(x).manual_axis_type.varying for axis in axes)


def everywhere(flag: Array, axes: AxisNames) -> Array:
    """Whether `flag` is true on every device along the named axes."""
    return lax.psum((~flag).astype(jnp.int32), axes) == 0 if axes else flag


def norm_across(arrays: Named, params: Named, axes: AxisNames) -> Scalar:
    """The joint norm over all shards, in which an array that they share counts once."""
    if not axes or not arrays:
        return global_norm(arrays.values())
    dtype = widest_real_dtype(x.dtype for x in arrays.values())
    norms = jnp.stack([global_norm([x]).astype(dtype) for x in arrays.values()])
    for axis in axes:
        if _tracks_varying_axes(axis):
            is_shared = jnp.array([_is_invariant(x, axis) for x in arrays.values()])
        else:
            # The types do not say which arrays are replicated, so compare the shards' values.
            own = []
            for name, x in arrays.items():
                own.append([_checksum(x, dtype), _checksum(params.get(name, x), dtype)])
            checksums = lax.all_gather(jnp.array(own), axis)
            is_shared = jnp.all(checksums == checksums[:1], (0, 2))
        peak = lax.pmax(lax.stop_gradient(norms), axis)
        unit = jnp.where((peak > 0) & (peak < jnp.inf), peak, 1)
        squares = lax.psum((norms / unit) ** 2, axis)
        copies = jnp.where(is_shared, lax.axis_size(axis), 1).astype(dtype)
        norms = unit * safe_sqrt(squares / copies)
    return global_norm([norms])


def _checksum(x: Array, dtype: Any) -> Scalar:
    flat = lax.stop_gradient(x).real.ravel().astype(dtype)
    return flat @ jnp.linspace(1, 2, flat.size, dtype=dtype)


def _tracks_varying_axes(axis: Hashable) -> bool:
    """Whether types say which arrays vary along this axis, as under `shard_map`'s `check_vma`."""
    return is_typed_as_varying(lax.axis_index(axis), (axis,))


def _is_invariant(x: Array, axis: Hashable) -> bool:
    """Whether the type of `x` says that it is the same on all devices along this axis."""
    return _tracks_varying_axes(axis) and not is_typed_as_varying(x, (axis,))
