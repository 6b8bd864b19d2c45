"""Average the loss and its gradient over the axes that the hook `replica_axes` names."""

import dataclasses
from typing import Any

from ..._devices import collectives
from ..._math import Named, is_inexact
from ..._protocol.component import Component, setup_of
from ..._protocol.nesting import having
from .inputs import Inputs
from .objective import Objective


def averaged(optimizer: Component, inputs: Inputs) -> Inputs:
    """The gradient, loss and weight that `step` was given, averaged over the replicas."""
    axes = optimizer.replica_axes()
    if not axes:
        return inputs
    grads, value, weight = dict(inputs.grads), inputs.value, inputs.weight
    for name in setup_of(optimizer).trainable:
        if is_inexact(grads.get(name)):  # otherwise the checks of the step will complain
            grads[name] = collectives.mean_gradient(grads[name], axes, value, weight)
    if value is not None:
        value = collectives.mean(value, axes, weight)
    if weight is not None:
        weight = collectives.mean(weight, axes)
    return Inputs(grads, value, weight)


def with_mean_loss(optimizer: Component, objective: Objective) -> Objective:
    """The objective whose loss is the mean over the replicas, as its gradient then is too."""
    axes = optimizer.replica_axes()
    if not axes:
        return objective
    varies = any(collectives.is_typed_as_varying(x, axes) for x in objective.start.values())
    if varies and having(optimizer, "hvp"):
        raise TypeError(
            f"Hessian-vector products need weights that are replicated over {axes}. Give the model "
            "the spec P() in shard_map's in_specs."
        )

    def mean_loss(params: Named) -> tuple[Any, Any]:
        replicated = {name: collectives.replicated(x, axes) for name, x in params.items()}
        value, aux = objective.loss(replicated)
        return collectives.mean(value, axes), aux

    return dataclasses.replace(objective, loss=mean_loss)
