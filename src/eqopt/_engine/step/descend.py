"""Take the gradient of a loss, and apply it."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import PyTree

from ..._model.paths import Flat
from ..._protocol.component import AnyComponent, setup_of
from ..._protocol.nesting import having
from .. import sharding
from ..checks import read_model
from . import driver, replicas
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
    objective = Objective.of(call, model, layout, start, loss_scale(optimizer))
    objective = replicas.with_mean_loss(optimizer, objective)

    if known is not None:
        value, aux = with_aux(known[0], call.has_aux)
        grads, value, _ = replicas.averaged(optimizer, Inputs(layout.read(Flat(known[1])), value))
    elif having(optimizer, "no_gradient"):
        value, aux = objective.loss(start)
        grads = {name: jnp.zeros_like(x) for name, x in start.items()}
    else:
        (value, aux), grads = objective.raw_value_and_grad(start)

    optimizer = sharding.following(optimizer, named)
    options = StepOptions(model.structure, is_scaled=known is None)
    if driver.needing_objective(optimizer):
        options = options._replace(objective=objective)
        new, optimizer = driver.update(optimizer, Inputs(grads, value), named, options)
    else:
        inputs = Inputs(grads, value if having(optimizer, "value") else None)
        new, optimizer = driver.compiled_update(optimizer, inputs, named, options)
    return layout.write(model, new), optimizer, (value, aux)
