"""Call a formula for one parameter: scale its learning rate, run it, and check its result.

`call_formula` is the plain case. The other `call_` functions wrap it for a batch of parameters and
for compressed slots. Each runs under jit, so parameters that look alike share one trace.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..._math import Slots, cast, dtype_of, raise_if_any, run_if, squarable, times
from ..._math.control import held_if, landmark
from ..._model.mismatch import differences
from ..._protocol.context import Formula
from ..._protocol.fields import altered
from ..._protocol.leaf import Leaf
from ..._protocol.state_types import violations
from ..._state.codecs import Held
from ..._state.plan import Spec, decode, encode

_NAME = "<parameter>"
"""Stands for the parameter's name in errors. A real name would keep traces from being shared."""


class _BrokenFormulaError(TypeError):
    """A formula returned something that it must not. `naming` adds the parameter's name."""


@contextlib.contextmanager
def naming(parameter: str) -> Iterator[None]:
    """Put a parameter's name into any `_BrokenFormulaError` that is raised within."""
    try:
        yield
    except _BrokenFormulaError as error:
        raise TypeError(str(error).replace(_NAME, parameter)) from None


class Call(NamedTuple):
    """The static arguments of a call."""

    specs: tuple[tuple[str, Spec], ...]  # of the slots that the formula gets
    stacked: tuple[bool, ...] | None  # for a batch of parameters: which inputs are stacked
    is_elementwise: bool
    squares: bool  # clip the first input to a size that can be squared
    state_type: Any  # the declared slots, if the new state is to be checked against them


class Arguments(NamedTuple):
    """The array arguments of a call."""

    component: Any  # see `leaves.bare_copy`
    inputs: list[Any]  # for `step_leaf`, the gradient and the parameter
    state: dict[str, Any]
    leaf: Leaf
    rate_factor: Array | None
    salts: dict[str, Array]  # for rounding each compressed slot


class Returned(NamedTuple):
    array: Array
    changed_slots: dict[str, Any]


def call_formula(formula: Formula, call: Call, arguments: Arguments) -> Returned:
    component, inputs, state, leaf, factor, _ = arguments
    if factor is not None:
        if not call.is_elementwise and factor.size > 1:
            return _call_by_layer(formula, call, arguments, factor)
        if not call.is_elementwise:
            factor = factor.reshape(())
        component = altered(component, learning_rate=times(factor, component.learning_rate))
    if call.squares:
        inputs = [squarable(inputs[0]), *inputs[1:]]

    returned = formula(component, *inputs, dict(state), leaf)

    method = f"{type(component).__name__}.{getattr(formula, '__name__', 'formula')}"
    _check(method, call.state_type, inputs[0], state, returned)
    array, new_state = returned
    if factor is not None:
        # A factor of 0 must keep the weights bit for bit, even if the step is NaN.
        array = held_if(factor == 0, inputs[1], array)
    changed = {slot: x for slot, x in new_state.items() if x is not state[slot]}
    # A weak type would make the next step trace again.
    return jax.tree.map(lambda x: cast(x, dtype_of(x)), Returned(array, changed))


def call_batched(formula: Formula, call: Call, arguments: Arguments) -> Returned:
    """Call the formula under `vmap`, for parameters that are stacked along a first axis."""
    in_axes = Arguments(
        component=None,
        inputs=[0 if is_stacked else None for is_stacked in call.stacked or ()],
        state=dict.fromkeys(arguments.state, 0),
        leaf=altered(arguments.leaf, count=None, seed=0),
        rate_factor=0,  # pyright: ignore[reportArgumentType]
        salts={},
    )
    return jax.vmap(functools.partial(call_formula, formula, call), (in_axes,))(arguments)


def call_compressed(formula: Formula, call: Call, arguments: Arguments) -> Returned:
    """Decompress the slots, call the formula, and compress those that changed."""
    specs, inputs = dict(call.specs), arguments.inputs
    # The result takes over the buffer of the last input of its shape, which is the parameter.
    shape = inputs[0].shape
    last = max(i for i, x in enumerate(inputs) if x is not None and jnp.shape(x) == shape)

    def update(before: Returned) -> Returned:
        state = {slot: decode(x, specs[slot]) for slot, x in before.changed_slots.items()}
        own_inputs = [*inputs[:last], before.array, *inputs[last + 1 :]]
        after = call_formula(formula, call, arguments._replace(inputs=own_inputs, state=state))
        held: dict[str, Held] = dict(before.changed_slots)
        for slot, x in after.changed_slots.items():
            held[slot] = encode(x, specs[slot], arguments.salts.get(slot))
        return Returned(after.array, held)

    @landmark
    def in_turn(always: Array, before: Returned) -> Returned:
        # On a CPU, XLA would decompress every parameter's state before it compressed any, which
        # takes much memory. It runs loops one by one, so put each parameter in a loop that runs
        # once. XLA cannot see that the condition always holds.
        return run_if(always, update, before, is_usual=True)

    return in_turn(jnp.all(arguments.leaf.count >= 0), Returned(inputs[last], arguments.state))


def _call_by_layer(formula: Formula, call: Call, arguments: Arguments, factor: Array) -> Returned:
    """Call the formula under `vmap` over stacked layers, so each sees a scalar learning rate."""
    leaf, state = arguments.leaf, arguments.state
    axis = next(axis for axis, size in enumerate(factor.shape) if size > 1)
    layers, shape = factor.shape[axis], leaf.axes.shape
    slot_axis = {slot: spec.axes.index(axis) for slot, spec in call.specs if axis in spec.axes}
    if axis not in leaf.axes.stack or len(slot_axis) < len(state):
        raise _BrokenFormulaError(
            f"{type(arguments.component).__name__} is not elementwise, so the learning rate of "
            f"{_NAME} may vary only along stack axes, which each slot must have too. Declare them "
            "with init(model, axes=...)."
        )

    def split(x: Array, at: int = axis) -> Array:
        """`x` with a first axis over the layers. The old axis stays, with one layer's length."""
        return jnp.moveaxis(x.reshape(*x.shape[:at], layers, -1, *x.shape[at + 1 :]), at, 0)

    def call_one(inputs: list, state: Slots, factor: Array, layer: Array) -> Returned:
        axes = dataclasses.replace(leaf.axes, shape=(*shape[:axis], 1, *shape[axis + 1 :]))
        seed = jax.tree.map(lambda word: word + layer, leaf.seed)
        one = altered(leaf, axes=axes, seed=seed)
        own = arguments._replace(inputs=inputs, state=state, leaf=one, rate_factor=factor)
        return call_formula(formula, call, own)

    array, changed = jax.vmap(call_one)(
        [split(x) for x in arguments.inputs],
        {slot: split(x, slot_axis[slot]) for slot, x in state.items()},
        split(factor),
        jnp.arange(layers, dtype=jnp.uint32),
    )
    for slot, x in changed.items():
        changed[slot] = jnp.moveaxis(x, 0, slot_axis[slot]).reshape(state[slot].shape)
    return Returned(jnp.moveaxis(array, 0, axis).reshape(shape), changed)


def _check(method: str, state_type: Any, array: Array, state: Slots, returned: Any) -> None:
    is_pair = isinstance(returned, tuple) and len(returned) == 2
    if not is_pair or not isinstance(returned[1], dict):
        raise _BrokenFormulaError(f"{method} must return a pair: an array and a dict of slots.")
    new_array, new_state = returned

    def labelled(array: Any, state: dict) -> dict[str, Any]:
        return {_NAME: array} | {f"{slot}/{_NAME}": x for slot, x in state.items()}

    problems = [f"{_NAME}: {line}" for line in violations(state_type, array, new_state)]
    problems += differences(labelled(array, state), labelled(new_array, new_state))
    raise_if_any(
        f"{method} returned arrays that do not match those it was given",
        problems,
        "Return the slots that init_leaf made, and keep every shape and dtype.",
        error=_BrokenFormulaError,
    )
