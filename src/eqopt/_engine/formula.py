"""One call of a formula: decompress its slots, scale its rate, run it and check the result."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._math import Slots, cast, dtype_of, run_if, squarable, times
from .._math.control import held_if, landmark
from .._model.mismatch import complain, differences
from .._state.plan import Spec, decode, encode
from .batches import mapped
from .declared import violations
from .fields import altered
from .leaf import Leaf

Formula: TypeAlias = Callable[..., tuple[Array, Any]]

NAME = "<parameter>"  # names stay out of the trace, or it could not be shared


class BrokenFormulaError(TypeError):
    pass


class Call(NamedTuple):
    """The static facts of a call."""

    specs: tuple[tuple[str, Spec], ...]
    mapped: tuple[bool, ...] | None  # for several parameters at once: which inputs are stacked
    is_elementwise: bool
    squares: bool
    has_all_slots: bool
    any_shape: bool


def run(
    formula: Formula,
    call: Call,
    part: Any,
    inputs: list,
    held: dict[str, Any],
    leaf: Leaf,
    rate: Array | None,
    salts: dict[str, Array],
) -> tuple[Array, dict[str, Any]]:
    """The result, and the slots that changed."""
    one = functools.partial(_at_rate, formula, call, part)
    if call.mapped:
        leaf_axes = None if leaf.seed is None else altered(leaf, count=None, seed=0)
        in_axes = [0 if x else None for x in call.mapped], 0, leaf_axes, 0
        return mapped(one, in_axes, inputs, held, leaf, rate)
    if not salts:
        return one(inputs, held, leaf, rate)

    # The result takes over the buffer of the last input like it, which is the parameter.
    into = max(i for i, x in enumerate(inputs) if x is not None and jnp.shape(x) == inputs[0].shape)
    specs = dict(call.specs)

    def body(carry: tuple) -> tuple:
        array, held = carry
        state = {slot: decode(x, specs[slot]) for slot, x in held.items()}
        result, state = one([*inputs[:into], array, *inputs[into + 1 :]], state, leaf, rate)
        return result, held | {s: encode(x, specs[s], salts.get(s)) for s, x in state.items()}

    carry = inputs[into], held
    if call.any_shape and any(differences({"": carry[0]}, {"": jax.eval_shape(body, carry)[0]})):
        return body(carry)

    @landmark
    def in_turn(always: Array, carry: tuple) -> tuple:
        # Left alone, XLA decompresses every parameter's state before it compresses any. It
        # cannot see that this condition always holds, and runs such loops one by one.
        return run_if(always, body, carry)

    return in_turn(jnp.all(leaf.count >= 0), carry)


def _at_rate(
    formula: Formula, call: Call, part: Any, inputs: list, state: Slots, leaf: Leaf, rate: Any
) -> tuple[Array, Slots]:
    if rate is not None and not call.is_elementwise:
        if rate.size > 1:
            return _layer_by_layer(formula, call, part, inputs, state, leaf, rate)
        rate = rate.reshape(())
    if rate is not None:
        part = altered(part, learning_rate=times(rate, part.learning_rate))
    if call.squares:
        inputs = [squarable(inputs[0]), *inputs[1:]]
    returned = formula(part, *inputs, dict(state), leaf)
    method = f"{type(part).__name__}.{getattr(formula, '__name__', 'formula')}"
    _check(method, call, part._state_type, inputs[0], state, returned)
    result = returned[0] if rate is None else held_if(rate == 0, inputs[1], returned[0])
    changed = {slot: x for slot, x in returned[1].items() if x is not state[slot]}
    # A weak type would make the next step trace again.
    return jax.tree.map(lambda x: cast(x, dtype_of(x)), (result, changed))


def _layer_by_layer(
    formula: Formula, call: Call, part: Any, inputs: list, state: Slots, leaf: Leaf, rate: Array
) -> tuple[Array, Slots]:
    """Give a rule that is not elementwise one layer at a time, and so a scalar rate."""
    axis = next(axis for axis, size in enumerate(rate.shape) if size > 1)
    layers, shape = rate.shape[axis], leaf.axes.shape
    where = {slot: spec.axes.index(axis) for slot, spec in call.specs if axis in spec.axes}
    if axis not in leaf.axes.stack or len(where) < len(state):
        raise BrokenFormulaError(
            f"{type(part).__name__} is not elementwise, so the rate of {NAME} may vary only along "
            "stack axes, which each slot must have too. Declare them with init(model, axes=...)."
        )

    def split(x: Array, at: int = axis) -> Array:
        return jnp.moveaxis(x.reshape(*x.shape[:at], layers, -1, *x.shape[at + 1 :]), at, 0)

    def one(inputs: list, state: Slots, rate: Array, layer: Array) -> tuple[Array, Slots]:
        axes = dataclasses.replace(leaf.axes, shape=(*shape[:axis], 1, *shape[axis + 1 :]))
        single = altered(leaf, axes=axes, seed=None if leaf.seed is None else leaf.seed + layer)
        return _at_rate(formula, call, part, inputs, state, single, rate)

    apart = {slot: split(x, where[slot]) for slot, x in state.items()}
    indices = jnp.arange(layers, dtype=jnp.uint32)
    result, new = jax.vmap(one)(list(map(split, inputs)), apart, split(rate), indices)
    new = {s: jnp.moveaxis(x, 0, where[s]).reshape(state[s].shape) for s, x in new.items()}
    return jnp.moveaxis(result, 0, axis).reshape(shape), new


def _check(
    method: str, call: Call, state_type: Any, array: Array, state: Slots, returned: Any
) -> None:
    if not (isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], dict)):
        raise BrokenFormulaError(f"{method} must return a pair: an array and a dict of slots.")

    def labelled(array: Any, state: dict) -> dict[str, Any]:
        slots = {f"{slot}/{NAME}": x for slot, x in state.items()}
        return slots if call.any_shape else {NAME: array} | slots

    declared = state_type if call.has_all_slots else None
    broken = [f"{NAME}: {line}" for line in violations(declared, array, returned[1])]
    complain(
        f"{method} returned something unlike what it took",
        [*broken, *differences(labelled(array, state), labelled(*returned))],
        "Return the slots that init_leaf made, and keep every shape and dtype.",
        error=BrokenFormulaError,
    )
