"""Start an update: check its arguments, and choose whether XLA or the kernel will run it."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from ... import _kernel
from ..._devices.placement import same_shardings
from ..._math import Named, raise_if_any
from ..._math.row_gradients import Rows
from ..._model.paths import Structure
from ..._protocol.component import AnyComponent, Component, setup_of
from ..._protocol.nesting import having
from .. import checks, sharding, weights
from . import sparse
from .context import StepContext
from .copies import with_current_copies
from .inputs import Inputs
from .phases import StepOptions, run_phases, run_transform

# The update is inlined into the caller's trace, so that the kernel sees what the caller donates.
# Newer versions of JAX take an enum for this, and older ones take True.
_INLINE: Any = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)


def update(
    optimizer: AnyComponent,
    inputs: Inputs,
    params: Named,
    options: StepOptions,
    rows: dict[str, Rows] | None = None,
) -> tuple[Named, AnyComponent]:
    """Apply one gradient, and return the new trainable parameters and the new optimizer.

    `rows` holds sparse gradients, which take the place of the dense ones of those tables.
    """
    _check_step(optimizer, inputs, params, has_objective=options.objective is not None)
    setup = setup_of(optimizer)
    inputs = inputs._replace(grads=setup.pick(inputs.grads))
    params = setup.pick(params)

    run = functools.partial(run_phases, options)
    sizes = (math.prod(x.shape) for x in setup.trainable.values())
    is_quicker_on_xla = options.is_eager and not _kernel.is_worth_a_call_without_donation(sizes)
    if is_quicker_on_xla or why_not_fused(optimizer, params):
        run = sharding.keeping_shardings(run, params, optimizer)
    else:
        run = _kernel.fusing(run)
    if rows:
        run = sparse.on_rows(run, rows)
    return run(inputs, (params, optimizer))


compiled_update = jax.jit(update, static_argnums=3, inline=_INLINE)
"""`update` under jit, for options without an objective.

An update that calls the loss is traced afresh each time, since the loss may close over new data.
"""


@jax.jit(static_argnums=3, inline=_INLINE)
def transform_gradients(
    transform: AnyComponent, grads: Named, params: Named | None, structure: Structure
) -> tuple[Named, AnyComponent]:
    """Run a transform by itself."""
    setup = setup_of(transform)
    if found := having(transform, "value", "loss", "hvp", "residuals"):
        raise TypeError(f"{type(found[0]).__name__} needs the loss, so put it in a Chain.")
    if params is not None:
        checks.check_params(transform, params)
        params = setup.pick(params)
    checks.check_grads(transform, grads)
    checks.check_state(transform)
    grads = setup.pick(grads)
    run = functools.partial(run_transform, structure)
    return same_shardings(run, (grads, transform), transform, grads, params)


@jax.jit(static_argnums=2)
def evaluation_weights(optimizer: Component, params: Named, structure: Structure) -> Named:
    """The weights to evaluate with, in the model's dtypes."""

    def evaluate(optimizer: Component, stored: Named) -> Named:
        setup = setup_of(optimizer)
        params = weights.working_params(setup, stored)
        ctx = StepContext(optimizer, optimizer.count, structure)
        params = ctx.evaluate(with_current_copies(optimizer, params), params)
        return weights.nearest_params(setup.layout, ctx.constrain(optimizer, params))

    checks.check_state(optimizer)
    return same_shardings(evaluate, params, optimizer, params)


def needing_objective(outermost: Component) -> list[Component]:
    """The components that evaluate the loss themselves."""
    return having(outermost, "loss", "hvp", "residuals")


def why_not_fused(optimizer: Component, params: Named) -> str | None:
    """Why the kernel cannot run this update, or `None` if no reason shows before tracing it."""
    setup = setup_of(optimizer)
    if not setup.storage.fuse:
        return "fuse=False"
    if needing_objective(optimizer):
        return "the update evaluates the loss"
    if not _kernel.is_worth_a_call(math.prod(x.shape) for x in setup.trainable.values()):
        return "the model is too small to gain"
    for x in jax.tree.leaves((params, optimizer)):
        if isinstance(x, jax.Array) and not jax.typeof(x).sharding.mesh.empty:
            return "the arrays are on a mesh"
    return _kernel.why_missing()


def _check_step(optimizer: Component, inputs: Inputs, params: Named, has_objective: bool) -> None:
    if not has_objective and (found := needing_objective(optimizer)):
        raise TypeError(
            f"{type(found[0]).__name__} evaluates the loss itself, so step cannot run it. "
            "Call model, opt, loss = opt.descend(loss_fn, model, *args) instead."
        )
    if inputs.value is None and (found := having(optimizer, "value")):
        raise TypeError(
            f"{type(found[0]).__name__} needs the value of the loss. Call "
            "opt.step(grads, model, value=loss), or opt.descend(loss_fn, model, *args)."
        )
    if inputs.weight is not None and not having(optimizer, "accumulates"):
        raise TypeError(
            "weight= weighs accumulated gradients, but nothing accumulates in this optimizer. "
            "Wrap it in eqopt.MultiSteps."
        )
    for label, x in (("value", inputs.value), ("weight", inputs.weight)):
        if x is not None and jnp.shape(x) != ():
            raise TypeError(f"{label} must be a scalar, not an array of shape {jnp.shape(x)}.")

    checks.check_params(optimizer, params)
    checks.check_grads(optimizer, inputs.grads)
    checks.check_state(optimizer)
    setup = setup_of(optimizer)
    raise_if_any(
        "Only the outermost optimizer can step half-precision weights",
        [name for name in weights.compensated(setup) if name not in setup.remainders],
        "Step the optimizer that init returned, or init this one by itself.",
    )
