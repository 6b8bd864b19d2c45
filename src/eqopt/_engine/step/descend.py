"""Take the gradient of a loss, and apply it."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import PyTree

from ..._math import is_compiling, is_traced
from ..._math.row_gradients import with_row_gradients
from ..._model.paths import Flat
from ..._protocol.component import AnyComponent, setup_of
from ..._protocol.nesting import having
from .. import sharding
from ..checks import read_model
from . import driver, replicas, sparse, variables
from .objective import LossCall, Objective, with_aux
from .phases import StepOptions, loss_scale
from .replicas import Inputs


def descend(
    optimizer: AnyComponent, call: LossCall, params: PyTree, known: tuple[Any, Any] | None
) -> tuple[PyTree, AnyComponent, tuple[Any, Any]]:
    """The new model, the new optimizer, and `(loss, aux)` from before the step.

    `known` is what `eqx.filter_value_and_grad` would give, if the caller has that already.
    """
    layout = setup_of(optimizer).layout
    model, named = read_model(optimizer, params)
    start = {name: jnp.asarray(named[name]) for name in layout.trainable}
    named |= start
    mutable = variables.mutable_paths(model, layout)
    own_call = variables.recording(call, mutable) if mutable else call
    objective = Objective.of(own_call, model, layout, start, loss_scale(optimizer))
    objective = replicas.with_mean_loss(optimizer, objective)

    rows = {}
    if known is not None:
        value, aux = with_aux(known[0], call.has_aux)
        given = Inputs(layout.read_gradients(Flat(known[1])), value)
        grads, value, _ = replicas.averaged(optimizer, given)
    elif having(optimizer, "no_gradient"):
        value, aux = objective.loss(start)
        grads = {name: jnp.zeros_like(x) for name, x in start.items()}
    elif (tables := sparse.possible_tables(optimizer, start)) and is_compiling():
        # Outside jit the loss may branch on values, so it cannot be traced there.
        (value, aux), grads, rows = with_row_gradients(objective.raw_value_and_grad, start, tables)
    else:
        (value, aux), grads = objective.raw_value_and_grad(start)
    if mutable and known is None:
        aux, changes = aux
        model = Flat(model.rebuild(changes))

    optimizer = sharding.following(optimizer, named)
    options = StepOptions(model.structure, is_scaled=known is None, is_eager=not is_traced(start))
    if driver.needing_objective(optimizer):
        options = options._replace(objective=objective)
        new, optimizer = driver.update(optimizer, Inputs(grads, value), named, options, rows)
    else:
        inputs = Inputs(grads, value if having(optimizer, "value") else None)
        new, optimizer = driver.compiled_update(optimizer, inputs, named, options, rows)
    return layout.write(model, new), optimizer, (value, aux)
