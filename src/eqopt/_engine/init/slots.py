"""Create a component's slots with `init_leaf`, and the plan that says how they are stored."""

import functools
import math
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._devices.placement import spec_of, split_axes
from ..._math import Named, Slots, is_complex, own_copy, raise_if_any, some, working_dtype
from ..._math.jaxprs import outputs_depending_on
from ..._protocol.component import AnyComponent, Component, setup_of, with_setup
from ..._protocol.fields import altered
from ..._protocol.hooks import overrides
from ..._protocol.leaf import Leaf
from ..._protocol.settings import scheduled
from ..._protocol.state_types import declared_slots, violations
from ..._state.codecs import Held
from ..._state.plan import SMALLEST_COMPRESSED, AxisMap, Plan, Spec, encode
from ..leaves import bare_copy, leaf_of, selectors_picking


class FreshSlots(NamedTuple):
    """One parameter's new slots.

    Attributes:
        held: The slots, as they are stored.
        compressed: The names of those that a codec has compressed.
        from_weights: The names of those that depend on the parameter's values. Both sets of names
            are the keys of dicts, because jit cannot return a set.
    """

    held: dict[str, Held]
    compressed: Collection[str] = ()
    from_weights: Collection[str] = ()  # the slots that depend on the parameter's values


class _Precision(NamedTuple):
    dtype: np.dtype  # the working precision of the parameter
    codec: str | None
    exact_slots: tuple[str, ...]


def with_fresh_slots(
    component: AnyComponent, params: Named, placed: Named, exact: Collection[str]
) -> AnyComponent:
    """`component` with the slots that its `init_leaf` makes.

    Args:
        component: It has a `Setup`, with an empty plan.
        params: The weights to make the slots from.
        placed: The caller's own arrays, whose shardings can be read.
        exact: The parameters whose slots must not be compressed.
    """
    setup = setup_of(component)
    fresh = {name: FreshSlots({}) for name in setup.trainable}
    if overrides(component, "init_leaf"):
        zero = jnp.zeros((), jnp.int32)
        bare = functools.cache(functools.partial(bare_copy, scheduled(component, zero)))
        for name, parameter in setup.trainable.items():
            dtype = working_dtype(parameter.dtype)
            codec = None if name in exact else setup.storage.state_dtype
            precision = _Precision(dtype, codec, tuple(component.exact_slots))
            try:
                leaf = leaf_of(component, name, zero)
                fresh[name] = _make_slots(precision, bare(dtype), params[name], leaf)
            except TypeError as error:
                raise TypeError(f"{name}: {error}") from error
        _check_exact_slots(component, _slot_names(fresh))
    return holding(component, fresh, placed)


def holding(component: AnyComponent, fresh: dict[str, FreshSlots], placed: Named) -> AnyComponent:
    """`component` with these slots as its state, and with a plan that describes them."""
    setup = setup_of(component)
    # A whole-tree component reads its exact slots whole, so packing would slow it down.
    has_other_slots = not _slot_names(fresh) <= set(component.exact_slots)
    has_formula = overrides(component, "init_leaf") and has_other_slots
    pack = setup.storage.pack and (component._is_per_parameter or has_formula)

    specs: dict[str, dict[str, Spec]] = {}
    kinds: dict[str, Hashable] = {}
    for name, slots in fresh.items():
        parameter = setup.trainable[name]
        dtype = working_dtype(parameter.dtype)
        specs[name] = {}
        for slot, held in slots.held.items():
            axes = _axes_of_slot(component, name, slot, held.shape)
            spec = Spec(held.shape, held.dtype, None, axes, slot in slots.from_weights)
            if slot in slots.compressed:
                spec = spec._replace(dtype=dtype, codec=setup.storage.state_dtype)
            specs[name][slot] = spec
        sharding = split_axes(spec_of(placed[name])) if pack else None
        selectors = selectors_picking(component, name)
        kinds[name] = dtype, parameter.role, parameter.axes, selectors, sharding

    plan = Plan(specs, kinds, pack)
    state = plan.packed({name: slots.held for name, slots in fresh.items()})
    return with_setup(altered(component, state=state), plan=plan)


def _slot_names(fresh: dict[str, FreshSlots]) -> set[str]:
    return {slot for slots in fresh.values() for slot in slots.held}


def _axes_of_slot(component: Component, name: str, slot: str, shape: tuple[int, ...]) -> AxisMap:
    if overrides(component, "slot_axes"):
        declared = component.slot_axes(slot, leaf_of(component, name))
        if declared is not None:
            return tuple(declared)
    return _axes_by_size(shape, setup_of(component).trainable[name].shape)


def _axes_by_size(shape: tuple[int, ...], param_shape: tuple[int, ...]) -> AxisMap:
    """Pair the axes of a slot with those of its parameter that have the same size, in order."""
    if len(shape) == len(param_shape):
        return tuple(axis if n == param_shape[axis] else None for axis, n in enumerate(shape))
    axes: list[int | None] = []
    unpaired = list(range(len(param_shape)))
    for size in reversed(shape):
        matches = [axis for axis in unpaired if param_shape[axis] == size]
        axes.insert(0, matches[-1] if matches else None)
        if matches:
            unpaired = unpaired[: matches[-1]]
    return tuple(axes)


@jax.jit(static_argnums=0)
def _make_slots(precision: _Precision, component: Any, param: Array, leaf: Leaf) -> FreshSlots:
    method = f"{type(component).__name__}.init_leaf"
    param = param.astype(precision.dtype)

    @jax.jit(inline=True)
    def init_leaf(param: Array) -> Slots:
        slots = component.init_leaf(param, leaf)
        if not isinstance(slots, dict) or not all(isinstance(slot, str) for slot in slots):
            raise TypeError(f"{method} must return a dict from slot names to arrays.")
        slots = {slot: own_copy(x) for slot, x in slots.items()}
        raise_if_any(
            f"{method} made other slots than its class declares",
            violations(component._state_type, param, slots),
            "Fix the annotation, or the array that init_leaf returns.",
        )
        return slots

    slots = init_leaf(param)
    jaxpr = init_leaf.trace(param).jaxpr.jaxpr
    param_variable = jaxpr.invars[-1]
    flags = outputs_depending_on(jaxpr, [param_variable])
    reads_weights = dict(zip(sorted(slots), flags, strict=True))  # JAX sorts the keys of a dict

    held, compressed, from_weights = dict[str, Held](slots), {}, {}
    for slot, x in slots.items():
        if x.dtype in (jnp.float16, jnp.bfloat16):
            raise TypeError(
                f"{method} made {slot} in {x.dtype}. State must be at "
                "least float32. To store it in fewer bits, use Storage(state_dtype=...)."
            )
        if reads_weights[slot]:
            from_weights[slot] = None
        if precision.codec and slot not in precision.exact_slots and _is_compressible(x, param):
            # The barrier keeps XLA from folding a large constant, which is very slow.
            hidden = jax.lax.optimization_barrier(x)
            held[slot] = encode(hidden, Spec(x.shape, x.dtype, precision.codec))
            compressed[slot] = None
    return FreshSlots(held, compressed, from_weights)


def _is_compressible(slot: Array, param: Array) -> bool:
    is_like_param = slot.shape == param.shape and slot.dtype == param.dtype
    is_large = math.prod(slot.shape) >= SMALLEST_COMPRESSED
    return is_like_param and is_large and not is_complex(slot.dtype)


def _check_exact_slots(component: Component, made: set[str]) -> None:
    """Reject a misspelt name in `exact_slots`, which would leave its slot to be compressed."""
    declared = declared_slots(component._state_type)
    known = made if declared is None else declared.keys()
    unknown = [slot for slot in component.exact_slots if slot not in known]
    # Without a declaration, the name may be that of a slot which an option has turned off.
    is_harmless = declared is None and not (made and setup_of(component).storage.state_dtype)
    if unknown and not is_harmless:
        raise TypeError(
            f"{type(component).__name__}'s exact_slots names {some(unknown)}, but its slots are "
            f"{sorted(known)}. Fix the name. If an option decides whether that slot exists, "
            "declare the state, as in AbstractRule[Slots], and mark the slot NotRequired."
        )
