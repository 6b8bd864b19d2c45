"""The primitive that keeps a function whole until it is lowered, and is otherwise transparent."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src.checkify import checkify_jaxpr, error_checks
from jax.core import Tracer, eval_jaxpr
from jax.extend.core import Primitive, Var
from jax.interpreters import mlir
from jax.interpreters.partial_eval import DynamicJaxprTracer

from .._math import Tree
from . import library
from .calls import CallPlan


def fused(function: Callable[..., Tree], *arguments: Any) -> Tree:
    """`function(*arguments)`, which must return a new value for its last argument."""
    leaves = jax.tree.leaves(arguments)
    if not _is_staged(leaves):
        return function(*arguments)
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    structure = jax.tree.structure(shapes)
    if closed.effects or any(isinstance(x, Tracer) for x in closed.consts):
        return structure.unflatten(_evaluate(*leaves, jaxpr=closed))
    # What passes through unchanged stays visible, so that jit need not copy it.
    given = dict(zip(closed.jaxpr.invars, leaves, strict=True))
    pairs = zip(closed.jaxpr.outvars, _region.bind(*leaves, jaxpr=closed), strict=True)
    return structure.unflatten([given.get(v, x) if isinstance(v, Var) else x for v, x in pairs])


def fused_results(function: Callable[..., Tree], *arguments: Any) -> Tree:
    """For each array that `fused` would give, whether the kernel helps to compute it."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    flags = CallPlan(closed).fused_outputs()
    return jax.tree.structure(shapes).unflatten([flag and not closed.effects for flag in flags])


def _is_staged(arguments: Sequence[Any]) -> bool:
    """Whether a jaxpr is being built from them, with no other transformation in between."""
    return {type(x) for x in arguments if isinstance(x, Tracer)} == {DynamicJaxprTracer}


def _evaluate(*arguments: Any, jaxpr: Any) -> list:
    return eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *arguments)


class _Region(Primitive):
    multiple_results = True

    def bind(self, *arguments: Any, **params: Any) -> Any:
        # Derivatives, vmap and every other transformation see the plain equations.
        if _is_staged(arguments):
            return super().bind(*arguments, **params)
        return _evaluate(*arguments, **params)


def _checkify(*arguments: Any, jaxpr: Any) -> Any:
    """`checkify` interprets a finished jaxpr, so it has to be shown the plain equations."""
    first = len(arguments) - len(jaxpr.in_avals)
    *context, error, enabled_errors = arguments[:first]  # newer JAX passes a context first
    return checkify_jaxpr(*context, jaxpr, enabled_errors, error, *arguments[first:])


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, jaxpr: Any) -> Sequence[Any]:
    module = ctx.module_context
    can_call = (
        tuple(ctx.platforms or module.platforms) == ("cpu",)
        and getattr(module.axis_context, "num_devices", None) == 1  # or XLA would gather shards
        and not module.lowering_parameters.for_export
    )
    kernel = library.best() if can_call else None
    if isinstance(kernel, library.Kernel) and (plan := CallPlan(jaxpr)):
        kept = _not_donated(operands)
        return mlir.lower_fun(lambda *arguments: plan.run(kernel, arguments, kept))(ctx, *operands)
    return mlir.lower_fun(_evaluate)(ctx, *operands, jaxpr=jaxpr)


def _not_donated(operands: Sequence[Any]) -> list[int]:
    """The positions of the operands that are arguments of the whole program, and not donated."""
    function = mlir.ir.InsertionPoint.current.block.owner  # pyright: ignore[reportAttributeAccessIssue]
    attributes = function.attributes
    if "sym_name" not in attributes or attributes["sym_name"].value != "main":
        return []
    arguments = list(function.regions[0].blocks[0].arguments)
    kept = set(arguments)
    described = attributes["arg_attrs"] if "arg_attrs" in attributes else ()  # noqa: SIM401
    for x, facts in zip(arguments, described, strict=False):
        if "tf.aliasing_output" in facts or "jax.buffer_donor" in facts:
            kept.remove(x)
    return [i for i, x in enumerate(operands) if x in kept]


_region = _Region("eqopt_fused")
_region.def_impl(_evaluate)
_region.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
mlir.register_lowering(_region, _lower, cacheable=False)
error_checks[_region] = _checkify
