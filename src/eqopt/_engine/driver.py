"""The one step driver: check, widen, run the three phases, and round."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from .. import _fusion
from .._math import Named, Scalar, conjugate, widened
from .._model.mismatch import complain
from .._model.paths import Structure
from .._state.placement import same_shardings
from . import checks, phases, sharding, weights
from .context import Context
from .objective import Objective
from .slots import with_current_copies
from .stack import having
from .tunable import kind_of

if TYPE_CHECKING:
    from .part import AnyPart, Part


def update(
    part: AnyPart,
    grads: Named,
    params: Named | None,
    value: Any,
    weight: Any,
    structure: Structure,
    scaled: bool,
    objective: Objective | None = None,
) -> tuple[Named, AnyPart]:
    """One update. `scaled` says that `grads` carry the factor of a `LossScale`."""
    _check(part, grads, params, value, weight, objective)
    run = functools.partial(run_phases, structure, scaled, objective)
    grads, params = part._layout.pick(grads), None if params is None else part._layout.pick(params)
    if kind_of(part) == "transform" or params is None:
        return same_shardings(run, (grads, part), part, grads, params, value, weight)
    if why_not_fused(part, params) is None:
        return _fusion.fused(in_place(run), (grads, value, weight), (params, part))
    return sharding.keeping_shardings(run, part, grads, params, value, weight)


def run_phases(
    structure: Structure,
    scaled: bool,
    objective: Objective | None,
    part: AnyPart,
    raw: Named,
    stored: Any,
    value: Any,
    weight: Any,
) -> tuple[Named, AnyPart]:
    layout, scale = part._layout, loss_scale(part)
    grads = weights.working_grads(layout, raw, scale if scaled else None)
    params: Any = None
    if stored is not None:
        params = weights.working_params(part, stored)
        checks.check_types(grads, params)
        part = with_current_copies(part, params)
    ctx = Context(
        part,
        part.count,
        structure,
        weight=None if weight is None else widened(weight),
        _value=None if value is None else widened(value),
        _objective=objective and dataclasses.replace(objective, start=stored, scale=scale),
        _true_grads=grads,
    )
    if kind_of(part) == "transform":
        new, part, _ = phases.advance(part, grads, params, ctx)
        # Back to the convention of jax.grad, so that the result can go to any optimizer.
        return {name: conjugate(x).astype(raw[name].dtype) for name, x in new.items()}, part
    grads = phases.settle_gradient(part, grads, params, ctx)
    params, part, applied = phases.advance(part, grads, params, ctx)
    part = phases.record(part, params, applied, ctx)
    return weights.stored_params(part, params, stored or {}, applied)


def in_place(run: Callable[..., tuple]) -> Callable[[tuple, tuple], tuple]:
    """`run` as a function of what it only reads, and of what it replaces."""
    return lambda given, carry: run(carry[1], given[0], carry[0], *given[1:])


def why_not_fused(part: Part, params: Named) -> str | None:
    """What keeps a whole update from the kernel, as far as can be told without tracing it."""
    if not part._plan.storage.fuse:
        return "fuse=False"
    if needs_objective(part):
        return "the update evaluates the loss"
    if not _fusion.is_worth_a_call(math.prod(x.shape) for x in part._layout.trainable.values()):
        return "the model is too small to gain"
    arrays = (x for x in jax.tree.leaves((params, part)) if isinstance(x, jax.Array))
    if any(not jax.typeof(x).sharding.mesh.empty for x in arrays):
        return "the arrays are on a mesh"
    return _fusion.why_missing()


# Inlined while tracing, so that the kernel sees what the caller donates. Newer jax has modes.
_EARLY: Any = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)
compiled_update = jax.jit(update, static_argnums=(5, 6), inline=_EARLY)


@jax.jit(static_argnums=2)
def evaluation(opt: Part, params: Named, structure: Structure) -> Named:
    """The weights to evaluate with."""

    def evaluate(opt: Part, params: Named) -> Named:
        params, ctx = weights.working_params(opt, params), Context(opt, opt.count, structure)
        params = ctx.evaluate(with_current_copies(opt, params), params)
        return weights.nearest_params(opt._layout, ctx.constrain(opt, params))

    checks.check_state(opt)
    return same_shardings(evaluate, params, opt, params)


def loss_scale(part: Part) -> Scalar | None:
    return next((x.loss_scale for x in having(part, "scales_loss")), None)


def needs_objective(part: Part) -> list[Part]:
    return having(part, "loss", "hvp", "residuals")


def _check(
    part: Part, grads: Named, params: Named | None, value: Any, weight: Any, objective: Any
) -> None:
    if objective is None and (needy := needs_objective(part)):
        raise TypeError(
            f"{type(needy[0]).__name__} evaluates the loss itself, so step cannot run it. "
            "Call model, opt, loss = opt.descend(loss_fn, model, *args) instead."
        )
    if value is None and (needy := having(part, "value")):
        raise TypeError(
            f"{type(needy[0]).__name__} needs the value of the loss. Call "
            "opt.step(grads, model, value=loss), or opt.descend(loss_fn, model, *args)."
        )
    if weight is not None and not having(part, "accumulates"):
        raise TypeError("weight= weighs micro-batches, but nothing accumulates. Add MultiSteps.")
    for label, x in (("value", value), ("weight", weight)):
        if x is not None and jnp.shape(x) != ():
            raise TypeError(f"{label} must be a scalar, not an array of shape {jnp.shape(x)}.")
    if params is not None:
        checks.check_params(part, params)
    checks.check_grads(part, grads)
    checks.check_state(part)
    if kind_of(part) != "transform":
        complain(
            "Only the outermost optimizer can step half-precision weights",
            (name for name in weights.compensated(part) if name not in part._remainder),
            "Step the optimizer that init returned, or init this one by itself.",
        )
