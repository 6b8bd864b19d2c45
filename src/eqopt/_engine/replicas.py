"""Average what replicas hand to a part that has the trait `"distributes"`."""

import dataclasses
from typing import Any

from .._math import Named, collectives, is_inexact
from .objective import Objective
from .part import Part
from .stack import having, member


def averaged(opt: Part, grads: Named, value: Any, weight: Any) -> tuple[Named, Any, Any]:
    if not (axes := _axes(opt)):
        return grads, value, weight
    trains = (name for name in opt._layout.trainable if is_inexact(grads.get(name)))
    return (
        grads | {name: collectives.mean_gradient(grads[name], axes, weight) for name in trains},
        None if value is None else collectives.mean(value, axes, weight),
        None if weight is None else collectives.mean(weight, axes),
    )


def with_mean_loss(opt: Part, objective: Objective) -> Objective:
    if not (axes := _axes(opt)):
        return objective
    varies = any(collectives.is_typed_as_varying(x, axes) for x in objective.start.values())
    if varies and having(opt, "hvp"):
        raise TypeError(f"Curvature needs weights that are replicated over {axes}: use P().")

    def loss(params: Named) -> tuple[Any, Any]:
        value, aux = objective.loss({n: collectives.replicated(x, axes) for n, x in params.items()})
        return collectives.mean(value, axes), aux

    return dataclasses.replace(objective, loss=loss)


def _axes(opt: Part) -> collectives.AxisNames:
    return vars(opt)["replicas"] if "distributes" in member(opt, "traits", ()) else ()
