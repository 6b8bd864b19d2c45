"""Cast weights and gradients to at least float32 for an update, and round the weights after it.

The *working* precision is float32, or the parameter's own if that is wider. A *remainder* is the 16
bits of a weight that rounding it to half precision left out.
"""

import jax.numpy as jnp
from jaxtyping import Array

from .._math import (
    Flag,
    Named,
    Scalar,
    as_weak_as,
    cast,
    conjugate,
    is_half,
    is_traced,
    raise_if_any,
    rounding,
    select,
    some,
    times,
    working_dtype,
)
from .._model.layout import Layout
from .._model.mismatch import differences, same_kind
from .._protocol.component import AnyComponent, Component, setup_of, with_setup
from .._protocol.setup import Setup


def compensated(setup: Setup) -> list[str]:
    """The names of the half-precision parameters whose remainders the optimizer stores."""
    if setup.storage.rounding != "compensated":
        return []
    return [name for name, parameter in setup.trainable.items() if is_half(parameter.dtype)]


def fresh_remainders(setup: Setup) -> Named:
    return {name: jnp.zeros(setup.trainable[name].shape, jnp.int16) for name in compensated(setup)}


def with_master(component: AnyComponent, params: Named, master: Named) -> AnyComponent:
    """`component` with the bits that rounding `master` to `params` left out."""
    setup = setup_of(component)
    if setup.storage.rounding != "compensated":
        raise ValueError('master= needs Storage(rounding="compensated"), which keeps its low bits.')
    raise_if_any(
        "master is not shaped like the model",
        differences(setup.parameters, master, same_kind),
        "Pass the model as it was before it was cast to half precision.",
    )
    remainders, unlike = {}, []
    for name in setup.remainders:
        half = params[name]
        rounded, remainders[name] = rounding.split(cast(master[name], jnp.float32), half.dtype)
        if not is_traced((rounded, half)) and jnp.any(rounded != half):
            unlike.append(name)
    if unlike:
        raise ValueError(
            f"The model must be master cast to half precision, but it differs in {some(unlike)}."
        )
    return with_setup(component, remainders=remainders)


def working_params(setup: Setup, params: Named) -> Named:
    """The trainable parameters in working precision, with their remainders added back."""
    working = {}
    for name, parameter in setup.trainable.items():
        if name in setup.remainders:
            working[name] = rounding.join(params[name], setup.remainders[name])
        else:
            working[name] = cast(params[name], working_dtype(parameter.dtype))
    return working


def working_grads(layout: Layout, grads: Named, loss_scale: Scalar | None = None) -> Named:
    """The gradients in working precision, unscaled, and conjugated if they are complex.

    `jax.grad` returns the complex conjugate of the direction of steepest ascent.
    """
    working = {}
    for name, parameter in layout.trainable.items():
        grad = conjugate(cast(grads[name], working_dtype(parameter.dtype)))
        working[name] = grad if loss_scale is None else times(1 / loss_scale, grad)
    return working


def nearest_params(layout: Layout, working: Named) -> Named:
    """Working parameters in the model's dtypes."""
    return {name: cast(x, layout.trainable[name].dtype) for name, x in working.items()}


def visible_params(layout: Layout, working: Named) -> Named:
    """Working parameters, rounded to the values that the model holds and the loss sees."""
    visible = dict(working)
    for name, x in working.items():
        dtype = layout.trainable[name].dtype
        if is_half(dtype):
            visible[name] = rounding.round_with(jnp.round, x, dtype)
    return visible


def randomly_rounded(component: Component, name: str, x: Array, purpose: str = "") -> Array:
    """One parameter in the model's dtype, rounded stochastically if that is half precision."""
    setup = setup_of(component)
    dtype = setup.trainable[name].dtype
    if not is_half(dtype):
        return x
    salt = setup.salt(component.count, purpose + name)
    return rounding.round_stochastically(x, dtype, salt)


def stored_params(
    component: AnyComponent, working: Named, old: Named, applied: Flag
) -> tuple[Named, AnyComponent]:
    """The new weights in the model's dtypes, and `component` with their new remainders.

    If no update was `applied`, half-precision weights stay the same, bit for bit.
    """
    setup = setup_of(component)
    params, remainders = {}, {}
    for name, x in working.items():
        parameter = setup.trainable[name]
        if parameter.domain is not None:
            x = parameter.domain.clip(x)
        if name in setup.remainders:
            before = old[name], setup.remainders[name]
            x, remainders[name] = select(applied, rounding.split(x, parameter.dtype), before)
        elif is_half(parameter.dtype) and setup.storage.rounding == "stochastic":
            x = select(applied, randomly_rounded(component, name, x), old[name])
        elif is_half(parameter.dtype):
            x = select(applied, x.astype(parameter.dtype), old[name])
        params[name] = as_weak_as(old[name], x)
    return params, with_setup(component, remainders=remainders)
