"""Widen a model's weights and gradients on the way in, and round once on the way out."""

import jax.numpy as jnp
from jaxtyping import Array

from . import noise, rounding
from .annotations import Flag, Named, Scalar
from .arrays import as_weak_as, cast, is_complex, is_half, working_dtype
from .control import select
from .layout import Layout
from .numerics import times
from .part import AnyPart, Part


def fresh_remainder(layout: Layout) -> Named:
    return {name: jnp.zeros(layout.trainable[name].shape, jnp.int16) for name in layout.compensated}


def working_params(part: Part, params: Named) -> Named:
    """The trainable parameters, strongly typed, with all the bits that are known."""
    return {
        name: rounding.join(params[name], part._remainder[name])
        if name in part._remainder
        else cast(params[name], working_dtype(param.dtype))
        for name, param in part._layout.trainable.items()
    }


def working_grads(layout: Layout, grads: Named, loss_scale: Scalar | None = None) -> Named:
    """Directions of steepest ascent: `jax.grad` gives their complex conjugates."""
    found = {}
    for name, param in layout.trainable.items():
        grad = conjugate(cast(grads[name], working_dtype(param.dtype)))
        found[name] = grad if loss_scale is None else times(1 / loss_scale, grad)
    return found


def conjugate(x: Array) -> Array:
    return jnp.conj(x) if is_complex(x.dtype) else x


def nearest_params(layout: Layout, working: Named) -> Named:
    return {name: cast(x, layout.trainable[name].dtype) for name, x in working.items()}


def randomly_rounded(part: Part, working: Named, purpose: str = "") -> Named:
    """In the model's dtypes, and right on average where those are half precision."""
    layout, rounded = part._layout, {}
    for name, x in working.items():
        if is_half(dtype := layout.trainable[name].dtype):
            salt = noise.salt(layout.storage.seed, part.count, purpose + name)
            x = rounding.round_stochastically(x, dtype, salt)
        rounded[name] = x
    return rounded


def stored_params(
    part: AnyPart, working: Named, old: Named, applied: Flag
) -> tuple[Named, AnyPart]:
    """The new weights in the model's dtypes, and `part` with what that left over."""
    layout, params, remainder = part._layout, {}, {}
    for name, x in working.items():
        dtype = layout.trainable[name].dtype
        if name in part._remainder:
            before = old[name], part._remainder[name]
            x, remainder[name] = select(applied, rounding.split(x, dtype), before)
        elif is_half(dtype) and layout.storage.rounding == "stochastic":
            x = select(applied, randomly_rounded(part, {name: x})[name], old[name])
        elif is_half(dtype):
            x = select(applied, x.astype(dtype), old[name])
        params[name] = as_weak_as(old[name], x)
    return params, part._with(_remainder=remainder)
