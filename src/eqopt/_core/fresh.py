"""Give a template fresh state."""

import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .annotations import Named
from .arrays import is_complex, own_copy, working_dtype
from .hyper import arguments
from .layout import Layout
from .leaf import Leaf
from .leafwise import bare_copy, describe
from .part import AnyPart, Part
from .plan import SMALLEST_COMPRESSED, Held, Plan, Quantized, Spec, encode
from .selectors import Catalogue
from .sharding import sharded_axes


def fresh(template: AnyPart, params: Named, layout: Layout, catalogue: Catalogue) -> AnyPart:
    template = template._canonical()
    part = template._with(
        _layout=_shared(layout), _joined=(), _remainder={}, **_own_arrays(template)
    )
    part = part._resolved(catalogue)

    def fresh_child(label: str, child: Part) -> Part:
        return fresh(child, params, layout.restricted_to(part._share(label)), catalogue)

    part = part._map_children(fresh_child)
    part = holding(part, _fresh_slots(part, params), layout.read(catalogue.model))
    return part._start(layout.pick(params))


def _own_arrays(template: Part) -> dict[str, Any]:
    """Hyperparameters and scalar state, in buffers that donation cannot take from others."""

    def copy(x: Any) -> Any:
        return x if isinstance(x, Part) else own_copy(x)

    fields = {
        f.name: getattr(template, f.name)
        for f in arguments(template)
        if not f.metadata.get("static")
    }
    fields |= {
        f.name: f.metadata["start"] for f in dataclasses.fields(template) if "start" in f.metadata
    }
    return jax.tree.map(copy, fields, is_leaf=lambda x: isinstance(x, Part))


def _fresh_slots(part: Part, params: Named) -> dict[str, dict[str, Held]]:
    layout = part._layout
    held: dict[str, dict[str, Held]] = {name: {} for name in layout.trainable}
    if type(part)._init_leaf is not Part._init_leaf:
        zero = jnp.zeros((), jnp.int32)
        bare = functools.cache(functools.partial(bare_copy, part._at(zero)))
        for name, param in layout.trainable.items():
            dtype, leaf = working_dtype(param.dtype), describe(part, name, zero)
            try:
                held[name] = _slots(
                    layout.storage.state_dtype, dtype, bare(dtype), params[name], leaf
                )
            except TypeError as error:
                raise TypeError(f"{name}: {error}") from error
    return held


def holding(part: AnyPart, held: dict[str, dict[str, Held]], params: Named) -> AnyPart:
    """`part` with these slots, by name and then by slot, and a plan to match."""
    layout = part._layout
    pack = layout.storage.pack and part._follows_storage

    def kind(name: str) -> Hashable:
        param, sharding = layout.trainable[name], sharded_axes(params[name]) if pack else None
        return working_dtype(param.dtype), param.role, param.axes, part._decays(name), sharding

    plan = Plan(
        specs={
            name: {slot: _spec(x, layout.trainable[name].dtype) for slot, x in slots.items()}
            for name, slots in held.items()
        },
        kinds={name: kind(name) for name in held},
        pack=pack,
    )
    return part._with(_plan=_shared(plan), state=plan.packed(held))


@jax.jit(static_argnums=(0, 1))
def _slots(
    state_dtype: str | None, dtype: Any, part: Part, param: Array, leaf: Leaf
) -> dict[str, Held]:
    slots = part._init_leaf(param.astype(dtype), leaf)
    if not isinstance(slots, dict) or not all(isinstance(slot, str) for slot in slots):
        raise TypeError(
            f"{type(part).__name__}.init_leaf must return a dict from slot names to arrays."
        )

    def held(slot: str, x: Any) -> Held:
        x = own_copy(x)
        if x.dtype in (jnp.float16, jnp.bfloat16):
            raise TypeError(
                f"{type(part).__name__}.init_leaf made {slot} in {x.dtype}. State is at "
                "least float32; Storage(state_dtype=...) makes it smaller."
            )
        is_large = x.shape == param.shape and math.prod(x.shape) >= SMALLEST_COMPRESSED
        if is_large and x.dtype == dtype and not is_complex(dtype) and part._is_compressible(slot):
            # The barrier keeps XLA from folding a large constant, which is very slow.
            return encode(jax.lax.optimization_barrier(x), Spec(x.shape, x.dtype, state_dtype))
        return x

    return {slot: held(slot, x) for slot, x in slots.items()}


def _spec(held: Held, param_dtype: Any) -> Spec:
    if isinstance(held, Quantized) or held.dtype == jnp.bfloat16:
        return Spec(held.shape, working_dtype(param_dtype), held.dtype.name)
    return Spec(held.shape, held.dtype)


@functools.lru_cache(maxsize=128)
def _shared(static: Any) -> Any:
    """One object for equal static data, which jit then compares by identity on each call."""
    return static
