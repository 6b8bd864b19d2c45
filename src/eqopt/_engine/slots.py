"""Make a part's per-parameter state, and start its copies of the weights at the right time."""

from __future__ import annotations

import dataclasses
import functools
import math
import warnings
from collections.abc import Collection, Hashable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var
from jaxtyping import Array

from .._math import Named, Slots, is_complex, own_copy, some, working_dtype
from .._math.quantize import Quantized
from .._model.mismatch import complain
from .._state.placement import axes_by_size, spec_of, split_axes
from .._state.plan import SMALLEST_COMPRESSED, Held, Spec, encode
from .declared import declared_slots, violations
from .fields import altered
from .leaf import Leaf, NoSeedError, bare_copy, describe, picking, seed_of
from .stack import exact_slots, map_parts, member
from .tunable import scheduled
from .walk import Walk

if TYPE_CHECKING:
    from .part import AnyPart, Part


def with_fresh_slots(
    part: AnyPart, params: Named, placed: Named, exact: Collection[str]
) -> AnyPart:
    """`placed` are the caller's own arrays, and `exact` names those not to compress."""
    held: dict[str, dict[str, Held]] = {name: {} for name in part._layout.trainable}
    copies: set[str] = set()
    if part._has_init_leaf():
        zero, exempt = jnp.zeros((), jnp.int32), tuple(exact_slots(part))
        bare = functools.cache(functools.partial(bare_copy, scheduled(part, zero)))
        for name, param in part._layout.trainable.items():
            dtype = working_dtype(param.dtype)
            state_dtype = None if name in exact else part._plan.storage.state_dtype
            make = functools.partial(_slots, state_dtype, exempt, dtype, bare(dtype), params[name])
            try:
                try:
                    held[name], found = make(describe(part, name, zero))
                except NoSeedError:
                    held[name], found = make(describe(part, name, zero, seed_of(part, name)))
            except TypeError as error:
                raise TypeError(f"{name}: {error}") from error
            copies.update(found)
        _check_exact_slots(part, {slot for slots in held.values() for slot in slots})
    return holding(part, held, placed, copies)


def holding(
    part: AnyPart, held: dict[str, dict[str, Held]], params: Named, copies: Collection[str] = ()
) -> AnyPart:
    """`part` with these slots, by name and then by slot, and a plan to match."""
    slot_axes, names = member(part, "slot_axes"), {s for slots in held.values() for s in slots}
    # A whole-tree part with exact slots reads them whole, so packing would only cost.
    has_loose_slots = part._has_init_leaf() and not names <= set(exact_slots(part))
    pack = part._plan.storage.pack and (part._is_leafwise or has_loose_slots)

    def spec(name: str, slot: str, x: Held) -> Spec:
        param = part._layout.trainable[name]
        axes = slot_axes(slot, describe(part, name, None)) if slot_axes else None
        axes = axes_by_size(x.shape, param.shape) if axes is None else tuple(axes)
        if isinstance(x, Quantized) or (x.dtype == jnp.bfloat16 and part._has_init_leaf()):
            return Spec(x.shape, working_dtype(param.dtype), x.dtype.name, axes, slot in copies)
        return Spec(x.shape, x.dtype, None, axes, slot in copies)

    def kind(name: str) -> Hashable:
        param = part._layout.trainable[name]
        sharding = split_axes(spec_of(params[name])) if pack else None
        return working_dtype(param.dtype), param.role, param.axes, picking(part, name), sharding

    specs = {name: {s: spec(name, s, x) for s, x in slots.items()} for name, slots in held.items()}
    kinds = {name: kind(name) for name in held}
    plan = dataclasses.replace(part._plan, specs=specs, kinds=kinds, pack=pack)
    return altered(part, _plan=plan, state=plan.packed(held))


def with_current_copies(outermost: AnyPart, params: Named) -> AnyPart:
    """Slots that start from the weights take those of the first update, not of `init`."""

    def refresh(_: str, part: Part) -> Part:
        if not part._plan.from_weights:
            return part
        now = scheduled(part, jnp.zeros((), jnp.int32))
        walk = Walk(now, _restart, part.count, slots=part._plan.from_weights)
        return altered(part, state=walk.over(params)[1])

    return map_parts(outermost, refresh)


def _restart(part: Any, param: Array, state: Slots, leaf: Leaf) -> tuple[Array, Slots]:
    fresh = part.init_leaf(param, altered(leaf, count=jnp.zeros((), jnp.int32)))

    def choose(new: Array, old: Array) -> Array:
        is_new = leaf.count == 0  # an array, if `carry` added rows
        is_new = is_new if old.shape == param.shape else jnp.all(is_new)
        return jnp.where(is_new, jnp.asarray(new, old.dtype), old)

    return param, {slot: choose(fresh[slot], old) for slot, old in state.items()}


@jax.jit(static_argnums=(0, 1, 2))
def _slots(
    state_dtype: str | None, exempt: tuple, dtype: Any, part: Any, param: Array, leaf: Leaf
) -> tuple[dict[str, Held], dict[str, None]]:
    """The slots, and as keys those of them that depend on the parameter's values."""
    method, param = f"{type(part).__name__}.init_leaf", param.astype(dtype)

    @jax.jit(inline=True)
    def init_leaf(param: Array) -> Slots:
        slots = part.init_leaf(param, leaf)
        if not isinstance(slots, dict) or not all(isinstance(slot, str) for slot in slots):
            raise TypeError(f"{method} must return a dict from slot names to arrays.")
        slots = {slot: own_copy(x) for slot, x in slots.items()}
        lines = violations(part._state_type, param, slots)
        complain(f"{method} made other slots than its class declares", lines, "Mend either.")
        return slots

    def held(slot: str, x: Array) -> Held:
        if x.dtype in (jnp.float16, jnp.bfloat16):
            raise TypeError(
                f"{method} made {slot} in {x.dtype}. State is at "
                "least float32; Storage(state_dtype=...) makes it smaller."
            )
        is_large = x.shape == param.shape and math.prod(x.shape) >= SMALLEST_COMPRESSED
        if is_large and x.dtype == dtype and not is_complex(dtype) and slot not in exempt:
            # The barrier keeps XLA from folding a large constant, which is very slow.
            return encode(jax.lax.optimization_barrier(x), Spec(x.shape, x.dtype, state_dtype))
        return x

    slots, jaxpr = init_leaf(param), init_leaf.trace(param).jaxpr.jaxpr
    reached = {jaxpr.invars[-1]}
    for equation in jaxpr.eqns:
        if any(isinstance(x, Var) and x in reached for x in equation.invars):
            reached.update(equation.outvars)
    outputs = zip(sorted(slots), jaxpr.outvars, strict=True)
    copies = dict.fromkeys(slot for slot, x in outputs if isinstance(x, Var) and x in reached)
    return {slot: held(slot, x) for slot, x in slots.items()}, copies


def _check_exact_slots(part: Part, made: set[str]) -> None:
    declared, name = declared_slots(part._state_type), type(part).__name__
    known = made if declared is None else declared.keys()
    if unknown := [slot for slot in exact_slots(part) if slot not in known]:
        message = f"{name}'s exact_slots names {some(unknown)}, but its slots are {sorted(known)}."
        if declared is not None:
            raise TypeError(message)
        if part._plan.storage.state_dtype and made:
            warnings.warn(
                f"{message} Mend the name, or declare the state, as in AbstractRule[Slots], "
                "with NotRequired for a slot that an option decides.",
                stacklevel=2,
            )
