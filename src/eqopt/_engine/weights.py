"""Widen a model's weights and gradients on the way in, and round once on the way out."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp

from .._math import (
    Flag,
    Named,
    Scalar,
    as_weak_as,
    cast,
    conjugate,
    is_half,
    is_traced,
    noise,
    rounding,
    select,
    some,
    times,
    working_dtype,
)
from .._model.layout import Layout
from .._model.mismatch import complain, differences, same_kind
from .fields import altered

if TYPE_CHECKING:
    from .part import AnyPart, Part


def compensated(part: Part) -> list[str]:
    """The parameters that need a remainder beside them."""
    if part._plan.storage.rounding != "compensated":
        return []
    return [name for name, param in part._layout.trainable.items() if is_half(param.dtype)]


def fresh_remainder(part: Part) -> Named:
    return {n: jnp.zeros(part._layout.trainable[n].shape, jnp.int16) for n in compensated(part)}


def with_master(part: AnyPart, params: Named, master: Named) -> AnyPart:
    """`part` with the bits that rounding `master` to `params` left out."""
    if part._plan.storage.rounding != "compensated":
        raise ValueError('master= needs Storage(rounding="compensated"), which keeps its low bits.')
    complain(
        "master is not shaped like the model",
        differences(part._layout.params, master, same_kind),
        "Pass the model as it was before it was cast to half precision.",
    )
    remainder, unlike = {}, []
    for name in part._remainder:
        wide, half = cast(master[name], jnp.float32), params[name]
        rounded, remainder[name] = rounding.split(wide, half.dtype)
        if not is_traced((rounded, half)) and jnp.any(rounded != half):
            unlike.append(name)
    if unlike:
        raise ValueError(f"The model is not master, rounded to the nearest: see {some(unlike)}.")
    return altered(part, _remainder=remainder)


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


def nearest_params(layout: Layout, working: Named) -> Named:
    return {name: cast(x, layout.trainable[name].dtype) for name, x in working.items()}


def visible_params(layout: Layout, working: Named) -> Named:
    """Working parameters with only the bits that the model, and so the loss, can hold."""
    dtypes = {name: param.dtype for name, param in layout.trainable.items()}
    return {
        name: rounding.round_with(jnp.round, x, dtypes[name]) if is_half(dtypes[name]) else x
        for name, x in working.items()
    }


def randomly_rounded(part: Part, working: Named, purpose: str = "") -> Named:
    """In the model's dtypes, and right on average where those are half precision."""
    layout, rounded = part._layout, {}
    for name, x in working.items():
        if is_half(dtype := layout.trainable[name].dtype):
            salt = noise.salt(part._plan.storage.seed, part.count, purpose + name)
            x = rounding.round_stochastically(x, dtype, salt)
        rounded[name] = x
    return rounded


def stored_params(
    part: AnyPart, working: Named, old: Named, applied: Flag
) -> tuple[Named, AnyPart]:
    """The new weights in the model's dtypes, and `part` with what that left over."""
    layout, params, remainder = part._layout, {}, {}
    for name, x in working.items():
        dtype, domain = layout.trainable[name].dtype, layout.trainable[name].domain
        x = x if domain is None else domain.clip(x)
        if name in part._remainder:
            before = old[name], part._remainder[name]
            x, remainder[name] = select(applied, rounding.split(x, dtype), before)
        elif is_half(dtype) and part._plan.storage.rounding == "stochastic":
            x = select(applied, randomly_rounded(part, {name: x})[name], old[name])
        elif is_half(dtype):
            x = select(applied, x.astype(dtype), old[name])
        params[name] = as_weak_as(old[name], x)
    return params, altered(part, _remainder=remainder)
