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
from .arguments import Arguments, Pieces, is_state
from .variables import Variables


class Returned(NamedTuple):
    """The outputs of a trace."""

    loss: Scalar
    aux: list[Array]  # its arrays, except those within a state
    states: list[eqx.nn.State]  # one for each among the arguments


class Aux(NamedTuple):
    """How to rebuild `aux`, in which a state counts as one leaf.

    Attributes:
        structure: That of `aux`.
        leaves: Those that are neither arrays nor states, with `None` in place of the others.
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
        shared: Its constants.
        states: The states for the first micro-batch.
        outline: The shapes and dtypes of its outputs.
        aux: How to rebuild `aux`.
        updated: Which of the model's variables the loss updates. They follow the other states.
    """

    jaxpr: Jaxpr
    shared: list[Any]
    states: list[eqx.nn.State]
    outline: Returned
    aux: Aux
    updated: list[int]

    @property
    def loss_dtype(self) -> Any:
        return self.outline.loss.dtype


def trace(
    loss_fn: Callable[..., Any], model: PyTree, arguments: Arguments, run: Pieces, has_aux: bool
) -> Trace:
    record = functools.partial(_record, loss_fn, arguments, [x[0] for x in run.arrays], has_aux)
    found = record(model)

    # Within shard_map, each device can gather a gradient of its own only if the model's type
    # says that it varies across devices, as the loss does. That must not change any output's type.
    loss, *_ = types = [x.aval for x in found.jaxpr.outvars]
    varying = jax.tree.map(lambda x: varying_like(x, loss) if is_traced(x) else x, model)
    if any(map(operator.is_not, jax.tree.leaves(varying), jax.tree.leaves(model))):
        again = record(varying)
        if [x.aval for x in again.jaxpr.outvars] == types:
            return again
    return found


def _record(
    loss_fn: Callable[..., Any],
    arguments: Arguments,
    example: list[Array],
    has_aux: bool,
    model: PyTree,
) -> Trace:
    layouts: list[Aux] = []
    variables, updated = Variables(model), []
    first_states = [*arguments.states, *variables.mutable]

    def on_piece(piece: list[Array], states: list) -> Returned:
        given, copies = states[: len(arguments.states)], states[len(arguments.states) :]
        before = [jax.tree.leaves(variable) for variable in copies]
        on_model = functools.partial(loss_fn, variables.model_with(copies))
        returned = arguments.call(on_model, piece, given)
        for i, leaves in enumerate(before):
            if any(map(operator.is_not, leaves, jax.tree.leaves(copies[i]))):
                updated.append(i)
        loss, aux = with_aux(returned, has_aux)
        _check_loss(loss)
        layout, arrays, new_states = _taken_apart(aux, arguments.states)
        layouts.append(layout)
        new_states = [new_states.get(i, old) for i, old in enumerate(states)]
        return Returned(jnp.asarray(loss), arrays, new_states)

    closed, outline = jax.make_jaxpr(on_piece, return_shape=True)(example, first_states)
    return Trace(closed.jaxpr, list(closed.consts), first_states, outline, layouts[0], updated)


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
