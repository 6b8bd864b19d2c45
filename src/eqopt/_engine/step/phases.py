"""One update, from the raw gradient to the rounded weights.

It has three phases: determine the gradient, apply it, and record the final weights. Each runs
through the whole stack before the next. So `SkipNonFinite` sees the final gradient, and
`AverageWeights` the final weights, however they are nested.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp

from ..._math import Flag, Named, Scalar, conjugate, widened
from ..._model.paths import Structure
from ..._protocol.component import AnyComponent, Component, setup_of
from ..._protocol.hooks import overrides
from ..._protocol.nesting import children, having, map_children
from ..._protocol.settings import Kind, kind_of
from .. import checks, weights
from .context import StepContext, mixed_dtypes, scheduled_at
from .copies import with_current_copies
from .inputs import Inputs
from .objective import Objective
from .returns import checked_arrays, checked_state


class StepOptions(NamedTuple):
    """The static arguments of an update."""

    structure: Structure  # of the model
    is_scaled: bool  # the gradients carry the factor of `loss_factor`, if there is one
    objective: Objective | None = None
    is_eager: bool = False  # the caller is not under jit, and so donates nothing


def run_phases(
    options: StepOptions, inputs: Inputs, carry: tuple[Named, AnyComponent]
) -> tuple[Named, AnyComponent]:
    """Return the new `(params, optimizer)`, with the parameters in the model's dtypes."""
    stored, optimizer = carry
    setup, scale = setup_of(optimizer), loss_scale(optimizer)
    grads = weights.working_grads(setup.layout, inputs.grads, scale if options.is_scaled else None)
    params = weights.working_params(setup, stored)
    checks.check_types(grads, params)
    optimizer = with_current_copies(optimizer, params)

    objective = options.objective
    if objective is not None:
        # In a sparse update, `stored` has only some rows of a table. The loss needs all of them.
        whole_tables = {name: objective.start[name] for name in setup.rows}
        objective = dataclasses.replace(objective, start=stored | whole_tables, scale=scale)
    ctx = StepContext(
        optimizer,
        optimizer.count,
        options.structure,
        weight=None if inputs.weight is None else widened(inputs.weight),
        loss_value=None if inputs.value is None else widened(inputs.value),
        loss_grads=grads,
        objective=objective,
    )

    grads = _determine_gradient(optimizer, grads, params, ctx)
    params, optimizer, applied = optimizer._advance(ctx.for_update(optimizer, grads, params))
    optimizer = _record(optimizer, params, applied, ctx)
    return weights.stored_params(optimizer, params, stored, applied)


def run_transform(
    structure: Structure, transform: AnyComponent, raw_grads: Named, stored: Named | None
) -> tuple[Named, AnyComponent]:
    """Run a transform outside any optimizer, and return its new gradients and its new state."""
    setup, params = setup_of(transform), None
    grads = weights.working_grads(setup.layout, raw_grads)
    if stored is not None:
        params = weights.working_params(setup, stored)
        checks.check_types(grads, params)
        transform = with_current_copies(transform, params)
    ctx = StepContext(transform, transform.count, structure)
    if params is not None:
        grads = _determine_gradient(transform, grads, params, ctx)
    grads, transform, _ = transform._advance(ctx.for_update(transform, grads, params))
    if params is not None:
        transform = _record(transform, params, True, ctx)
    # Back to the convention of jax.grad, so that the result can go to any optimizer.
    grads = {name: conjugate(x).astype(raw_grads[name].dtype) for name, x in grads.items()}
    return grads, transform


def loss_scale(outermost: Component) -> Scalar | None:
    """The factor on the loss, if some component of the stack has one."""
    for component in having(outermost, "scales_loss"):
        return component.loss_factor()
    return None


def _determine_gradient(
    component: Component, grads: Named, params: Named, ctx: StepContext
) -> Named:
    """The first phase: run the `gradient` hooks, outermost first."""
    if overrides(component, "gradient"):
        setup = setup_of(component)
        ctx = ctx.for_hook(component, grads=setup.pick(grads), params=setup.pick(params))
        now = ctx.scheduled(component)
        with mixed_dtypes():
            returned = now.gradient(ctx.grads, ctx.params, ctx)
        grads = grads | checked_arrays(component, "gradient", returned, ctx.grads)
    for child in children(component).values():
        grads = _determine_gradient(child, grads, params, ctx)
    return grads


def _record(
    component: AnyComponent, params: Named, applied: Flag, ctx: StepContext
) -> AnyComponent:
    """The third phase: run the `record` hooks, innermost first."""
    component = map_children(component, lambda _, child: _record(child, params, applied, ctx))
    if not overrides(component, "record"):
        return component
    ctx = ctx.for_hook(component)
    if kind_of(component) is Kind.TRANSFORM:
        now = ctx.scheduled(component)
    else:
        # The update has been counted, but its hyperparameters are still those in force.
        now = scheduled_at(component, jnp.maximum(component.count - 1, 0))
    with mixed_dtypes():
        returned = now.record(setup_of(component).pick(params), applied, ctx)
    return checked_state(component, "record", returned, ctx.state_changes)
