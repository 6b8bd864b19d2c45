"""Record the loss of one micro-batch as a jaxpr.

Everything that the micro-batches share, from the model to whatever the loss closes over, becomes a
constant of that jaxpr. So all of it can be differentiated, and none of it needs to be filtered.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr
from jaxtyping import Array, PyTree

from ..._engine.step.objective import with_aux
from ..._math import Scalar, is_array, is_real, is_traced, show
from ..._math.control import varying_like
from ..._model.variables import (
    StateVariables,
    map_keeping_shared,
    recording_assignments,
    with_new_variables,
)
from .arguments import Arguments, Run, is_state
from .assignments import check_assignments


class LossOutputs(NamedTuple):
    """What the jaxpr of a loss returns for one micro-batch."""

    loss: Scalar
    aux: list[Array]  # its arrays, except those within a state
    states: list[eqx.nn.State]  # one for each among the arguments


class Aux(NamedTuple):
    """How to rebuild `aux`, in which a state counts as one leaf.

    Attributes:
        structure: The tree structure of `aux`.
        leaves: The leaves that are neither arrays nor states, with `None` in place of the others.
        arrays: The position and the name of each array.
        states: For the position of each state, which of the arguments' states it replaces.
    """

    structure: Any
    leaves: list[Any]
    arrays: dict[int, str]
    states: dict[int, int]


class Trace(NamedTuple):
    """The loss of one size of micro-batch.

    Attributes:
        jaxpr: Takes the arrays of a micro-batch and those of the states.
        shared: The jaxpr's constants.
        states: The states for the first micro-batch: each `eqx.nn.State`, then Flax's variables.
        outline: The shapes and dtypes of the outputs.
        aux: How to rebuild `aux`.
        updated: The numbers of the Flax variables that the loss updates.
    """

    jaxpr: Jaxpr
    shared: list[Any]
    states: list[eqx.nn.State]
    outline: LossOutputs
    aux: Aux
    updated: list[int]

    @property
    def loss_dtype(self) -> Any:
        return self.outline.loss.dtype


class Loss(NamedTuple):
    """One call of the user's loss."""

    function: Callable[..., Any]
    has_aux: bool
    model: PyTree
    arguments: Arguments
    variables: StateVariables  # those of `(model, args, kwargs)`

    def on_copies(
        self, variables: list, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, dict[int, Any]]:
        """Call it on copies of Flax's variables. Returns its result, and the updated copies."""

        def call(model: PyTree, args: tuple, kwargs: dict) -> Any:
            return self.function(model, *args, **kwargs)

        arguments = with_new_variables((self.model, args, kwargs))
        return self.variables.call_on_copies(call, arguments, variables)

    def outline(self) -> Any:
        """What it would return for the whole batch, with shapes in place of arrays."""

        def call(*args: Any, **kwargs: Any) -> Any:
            returned, _ = self.on_copies(self.variables.originals, *args, **kwargs)
            return returned

        return self.arguments.outline(call)


def trace(loss: Loss, run: Run) -> Trace:
    """Trace the loss on the first micro-batch of a run."""
    example = [x[0] for x in run.arrays]
    found = _record(loss, example)

    # Within shard_map, each device can accumulate its own gradient only if the model's type says
    # that it varies across devices, as the loss does. That must not change any output's type.
    types = [x.aval for x in found.jaxpr.outvars]
    loss_type = types[0]
    varying = map_keeping_shared(
        lambda x: varying_like(x, loss_type) if is_traced(x) else x, loss.model
    )
    if any(map(operator.is_not, jax.tree.leaves(varying), jax.tree.leaves(loss.model))):
        again = _record(loss._replace(model=varying), example)
        if [x.aval for x in again.jaxpr.outvars] == types:
            return again
    return found


def _record(loss: Loss, example: list[Array]) -> Trace:
    arguments = loss.arguments
    first_states = [*arguments.states, *loss.variables.originals]
    # Tracing finds these three, but only arrays can be returned from it.
    layouts: list[Aux] = []
    updated_numbers: list[int] = []
    assigned_paths: list[str] = []
    recording = loss._replace(function=recording_assignments(loss.function))

    def call(arrays: list[Array], given: list, variables: list) -> tuple[tuple[Any, dict], dict]:
        return arguments.call(functools.partial(recording.on_copies, variables), arrays, given)

    def assignments() -> dict[str, Any]:
        (_, assigned), _ = call(example, arguments.states, loss.variables.originals)
        return assigned

    def on_microbatch(arrays: list[Array], states: list) -> LossOutputs:
        given, variables = states[: len(arguments.states)], states[len(arguments.states) :]
        (returned, assigned), updated = call(arrays, given, variables)
        assigned_paths.extend(assigned)
        value, aux = with_aux(returned, loss.has_aux)
        _check_loss(value)
        layout, aux_arrays, replaced = _taken_apart(aux, arguments.states)
        layouts.append(layout)
        updated_numbers.extend(updated)
        new_states = [replaced.get(number, old) for number, old in enumerate(given)]
        new_states += [updated.get(number, old) for number, old in enumerate(variables)]
        return LossOutputs(jnp.asarray(value), aux_arrays, new_states)

    closed, outline = jax.make_jaxpr(on_microbatch, return_shape=True)(example, first_states)
    if assigned_paths:
        check_assignments(assignments)
    constants = list(closed.consts)
    return Trace(closed.jaxpr, constants, first_states, outline, layouts[0], updated_numbers)


def _taken_apart(aux: PyTree, given: list[eqx.nn.State]) -> tuple[Aux, list, dict[int, Any]]:
    """The layout of `aux`, its arrays, and its states by the number of the one they replace."""
    found, structure = jax.tree.flatten_with_path(aux, is_leaf=is_state)
    layout, arrays, states = Aux(structure, [None] * len(found), {}, {}), [], {}
    for position, (path, leaf) in enumerate(found):
        name = "aux" + jax.tree_util.keystr(path)
        if is_state(leaf):
            number = _state_replaced(name, leaf, given)
            layout.states[position], states[number] = number, leaf
        elif is_array(leaf):
            layout.arrays[position] = name
            arrays.append(leaf)
        else:
            layout.leaves[position] = leaf
    return layout, arrays, states


def _state_replaced(name: str, state: eqx.nn.State, given: list[eqx.nn.State]) -> int:
    structure = jax.tree.structure(state)
    alike = [i for i, old in enumerate(given) if jax.tree.structure(old) == structure]
    if not alike:
        raise TypeError(
            f"{name} is an eqx.nn.State, but no argument after the model is a state like it, so "
            "it cannot be passed on to the next micro-batch. Pass the state as an argument."
        )
    if len(alike) > 1:
        raise TypeError(
            f"{name} is an eqx.nn.State, and {len(alike)} arguments are states like it, so it is "
            "unclear which one it replaces. Make one state for all the models, by calling "
            "eqx.nn.make_with_state on a function that returns them together."
        )
    return alike[0]


def _check_loss(loss: Any) -> None:
    if not is_real(loss) or jnp.shape(loss) != ():
        raise TypeError(
            f"microbatched needs a loss that is a real scalar, not {show(loss)}. Return the mean "
            "over the batch."
        )
