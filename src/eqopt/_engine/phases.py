"""Take a part through the phases of an update.

There are three: settle the gradient, apply it, and record the final weights. Each runs
through the whole stack before the next, so a guard sees the final gradient and an average
the final weights, in any nesting.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._math import (
    Count,
    Flag,
    Named,
    Slots,
    all_finite,
    increment,
    is_traced,
    run_if,
    select,
    times,
    widest_real_dtype,
)
from .fields import altered, domains
from .leaf import Leaf
from .matrices import step_on_mesh
from .returns import adopted, arrays_like
from .stack import children, having, map_children, member, tags
from .tunable import kind_of, scheduled
from .walk import Walk

if TYPE_CHECKING:
    from .context import Context
    from .part import AnyPart, Part


def settle_gradient(part: Part, grads: Named, params: Named, ctx: Context) -> Named:
    """Phase 1, outermost first."""
    if member(part, "gradient"):
        own = part._layout.pick(grads), part._layout.pick(params)
        ctx = _for(part, ctx, _inputs=own)
        new = _call(as_it_runs(part, ctx), "gradient", *own, ctx)
        grads = grads | arrays_like(own[0], new, _method(part, "gradient"))
    for child in children(part).values():
        grads = settle_gradient(child, grads, params, ctx)
    return grads


def advance_if(
    flag: Flag, part: AnyPart, grads: Named, params: Named, ctx: Context
) -> tuple[Named, AnyPart, Flag]:
    """`advance` if `flag` is set; otherwise nothing runs. Every skipped step is skipped here."""
    if flag is True:
        return advance(part, grads, params, ctx)
    is_transform = kind_of(part) == "transform"

    def body(carry: tuple) -> tuple:
        inputs = (carry[0], params) if is_transform else (grads, carry[0])
        result, new, applied = advance(carry[1], *inputs, ctx)
        return result, new, jnp.asarray(applied, bool)

    unchanged = part._layout.pick(grads if is_transform else params)
    return run_if(flag, body, (unchanged, part, jnp.array(False)))


def advance(part: AnyPart, grads: Named, params: Any, ctx: Context) -> tuple[Named, AnyPart, Flag]:
    """Phase 2: the new weights (a transform's gradients), the part, and whether it updated."""
    kind, own_tags, number = kind_of(part), tags(part), increment(part.count)
    grads, params = part._layout.pick(grads), params and part._layout.pick(params)
    ctx = _for(part, ctx, _inputs=(grads, params), _number=number)
    now = as_it_runs(part, ctx)
    if part._is_leafwise and not member(part, "apply"):
        formula = getattr(type(part), "step_leaf" if kind == "rule" else "update_leaf")
        rates = ctx.rates if kind == "rule" else {}
        walk = Walk(now, formula, number, rates, squares="squares" in own_tags)
        result, state = step_on_mesh(now, number, rates, grads, params) or walk.over(grads, params)
        return result, altered(part, state=state, _count=number), True

    if ctx._objective and {"searches", "loss"} <= own_tags and is_traced((ctx._value, params, now)):
        ctx = dataclasses.replace(ctx, _objective=ctx._objective.traced_once())
    method, returned = _method(part, "apply"), _call(now, "apply", grads, params, ctx)
    if not (isinstance(returned, tuple) and len(returned) in (2, 3)):
        raise TypeError(f"{method} must return a pair: a dict of arrays and the part.")
    result = arrays_like(grads if kind == "transform" else params, returned[0], method)
    new = adopted(part, returned[1], method, ctx._runs)

    if kind == "wrapper":
        applied = returned[2] if returned[2:] else _has_updated(part, new, ctx)
        if "moves_weights" in own_tags and having(part, "constrains"):
            result = select(applied, through("constrain", part, result, ctx), result)
        return result, new, applied
    if kind == "rule" and ctx._rate is not None and "learning_rate" not in domains(part):
        result = {name: x + times(ctx._rate, result[name] - x) for name, x in params.items()}
    applied = returned[2] if returned[2:] else True
    if applied is not True:
        # An attempt that failed on sound input counts too, so that schedules move on.
        is_sound = all_finite(jax.tree.leaves((grads, ctx._value)))
        number = jnp.where(applied | is_sound, number, part.count)
    return result, altered(new, _count=number), applied


def record(part: AnyPart, params: Named, applied: Flag, ctx: Context) -> AnyPart:
    """Phase 3, innermost first."""
    part = map_children(part, lambda _, child: record(child, params, applied, ctx))
    if not member(part, "record"):
        return part
    ctx, now = _for(part, ctx), _at(part, jnp.maximum(part.count - 1, 0))
    new = _call(now, "record", part._layout.pick(params), applied, ctx)
    return adopted(part, new, _method(part, "record"), ctx._runs)


def through(hook: str, part: Part, params: Named, ctx: Context) -> Named:
    """Pass the weights through each part's `evaluate` or `constrain`, innermost first."""
    for child in children(part).values():
        params = through(hook, child, params, ctx)
    own = part._layout.pick(params)
    if member(part, hook):
        new = _call(_at(part, part.count), hook, own, _for(part, ctx))
        return params | arrays_like(own, new, _method(part, hook))
    if hook == "evaluate" and part._has_eval_leaf():
        return params | Walk(_at(part, part.count), _eval_leaf, part.count).over(own)[0]
    return params


def as_it_runs(part: AnyPart, ctx: Context) -> AnyPart:
    """A copy with the hyperparameters of the coming update."""
    now = _at(part, ctx._step if kind_of(part) == "transform" else part.count)
    rate = vars(now).get("learning_rate")
    if kind_of(part) != "rule" or ctx._rate is None or rate is None:
        return now
    return altered(now, learning_rate=times(ctx._rate, rate))


def _at(part: AnyPart, step: Count) -> AnyPart:
    dtypes = {param.dtype for param in part._layout.trainable.values()}
    return scheduled(part, step, widest_real_dtype(dtypes))


def _for(part: Part, ctx: Context, **changes: Any) -> Context:
    """The context of `part`, within that of the part around it."""
    step = ctx._step if kind_of(part) == "transform" else part.count
    changes = {"_number": None, "_runs": []} | changes
    return dataclasses.replace(ctx, _part=part, _step=step, **changes)


def _call(part: Part, hook: str, *args: Any) -> Any:
    # A hook sees parameters of all dtypes at once. Its results are cast back.
    with jax.numpy_dtype_promotion("standard"):
        return member(part, hook)(*args)


def _method(part: Part, hook: str) -> str:
    return f"{type(part).__name__}.{hook}"


def _has_updated(wrapper: Part, new: Part, ctx: Context) -> Flag:
    """What the part within said, if the wrapper kept it as it came."""
    runs = (run for run in ctx._runs if kind_of(run.after) in ("rule", "wrapper"))
    kept = [run.applied for run in runs if run.after.count is new.count]
    return kept[0] if kept else new.count != wrapper.count


def _eval_leaf(rule: Any, param: Array, state: Slots, leaf: Leaf) -> tuple[Array, Slots]:
    return rule.eval_leaf(param, state, leaf), state
