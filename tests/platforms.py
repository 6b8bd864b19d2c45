"""Lower a function for an accelerator, or run the form that it takes there on the CPU."""

import collections
import re
from typing import NamedTuple

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from eqopt._math.platforms import cpu_form

TF32, BFLOAT16 = 10, 7  # the bits of their mantissas


def lowered_text(function, *args, platform):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def control_flow(text):
    """How many loops and branches a program has. A function counts once for each call.

    A `case` with a constant index is a choice of platform, which XLA never sees at run time.
    """
    bodies = dict(re.findall(r"func\.func \w+ @(\S+?)\((.*?)(?=func\.func|\Z)", text, re.DOTALL))

    def count(body):
        found = collections.Counter(loops=body.count("stablehlo.while"))
        constants = set()
        for line in body.splitlines():
            if match := re.match(r"\s*(%\w+) = stablehlo.constant", line):
                constants.add(match[1])
            elif match := re.match(r'\s*(?:(%\w+)\S* = )?"stablehlo.(?:case|if)"\((%\w+)', line):
                if match[2] in constants:
                    constants.add(match[1])
                else:
                    constants.discard(match[1])
                    found["branches"] += 1
            elif match := re.match(r"\s*(%\w+)\S* = ", line):
                constants.discard(match[1])  # each region reuses the names of the one before
        for callee in re.findall(r"\bcall @(\S+?)\(", body):
            found += count(bodies[callee])
        return found

    return count(bodies["main"])


class _Machine(NamedTuple):
    is_accelerator: bool
    product_bits: int | None


def as_on_accelerator(function, product_bits=None):
    """`function` in the accelerator's form, with products as in `with_rounded_products`.

    Keep its matrices tiny, since a CPU can hang in batched factorisations of larger ones.
    """
    return _simulated(function, _Machine(True, product_bits))


def with_rounded_products(function, bits):
    """Each product that does not ask for precision gets operands with a mantissa of `bits`."""
    return _simulated(function, _Machine(False, bits))


def _simulated(function, machine):
    def transformed(*args):
        with jax.default_matmul_precision(None):
            closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
            results = _evaluate(closed, machine, jax.tree.leaves(args))
        return jax.tree.structure(shapes).unflatten(results)

    return jax.jit(transformed)


def _evaluate(closed, machine, args):
    jaxpr = closed.jaxpr
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *args), strict=True))

    def read(x):
        return x.val if isinstance(x, Literal) else values[x]

    for equation in jaxpr.eqns:
        outputs = _apply(equation, machine, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(equation, machine, inputs):
    primitive, params = equation.primitive, equation.params
    if cpu_form(equation):
        return _evaluate(params["branches"][machine.is_accelerator], machine, inputs[1:])
    if primitive.name == "custom_jvp_call":
        return _evaluate(params["call_jaxpr"], machine, inputs)
    bits = machine.product_bits
    if primitive.name == "dot_general" and bits and not _asks_for_highest(equation):
        inputs = [lax.reduce_precision(x, 8, bits) for x in inputs]
    params = {key: _rewritten(x, machine) for key, x in params.items()}
    outputs = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return outputs if primitive.multiple_results else [outputs]


def _asks_for_highest(equation):
    return equation.params["precision"] == (lax.Precision.HIGHEST,) * 2


def _rewritten(param, machine):
    if isinstance(param, ClosedJaxpr):
        return jax.make_jaxpr(lambda *args: _evaluate(param, machine, args))(*param.in_avals)
    if isinstance(param, tuple) and any(isinstance(x, ClosedJaxpr | Jaxpr) for x in param):
        rewritten = [_rewritten(x, machine) for x in param]
        return type(param)(*rewritten) if hasattr(param, "_fields") else tuple(rewritten)
    return param
