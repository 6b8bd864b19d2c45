"""Run a function on the CPU with the liberties that XLA takes on accelerators."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal


def without_cast_pairs(function):
    """A cast to half precision and back does nothing, as on GPUs."""

    def transformed(*args):
        sources = {}

        def bind(equation, inputs):
            outputs = _bind(equation, inputs)
            if equation.primitive.name == "convert_element_type":
                (x,), (y,) = inputs, outputs
                if y.dtype == jnp.float32 and id(x) in sources:
                    return [sources[id(x)][0]]
                if x.dtype == jnp.float32 and y.dtype in (jnp.bfloat16, jnp.float16):
                    sources[id(y)] = x, y
            return outputs

        return _interpreted(function, bind, args)

    return jax.jit(transformed)


def with_bfloat16_products(function):
    """The inputs of every matrix product are rounded to bfloat16, as on TPUs."""

    def bind(equation, inputs):
        if equation.primitive.name == "dot_general":
            inputs = [lax.reduce_precision(x, 8, 7) for x in inputs]
        elif equation.primitive.name == "scan":
            body = equation.params["jaxpr"]
            traced = jax.make_jaxpr(lambda *xs: _evaluate(body, bind, xs))(*body.in_avals)
            equation = equation.replace(params=equation.params | {"jaxpr": traced})
        return _bind(equation, inputs)

    return jax.jit(lambda *args: _interpreted(function, bind, args))


def _interpreted(function, bind, args):
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    return jax.tree.structure(shapes).unflatten(_evaluate(closed, bind, jax.tree.leaves(args)))


def _evaluate(closed, bind, args):
    """Calls are inlined, and `bind` runs every other equation."""
    jaxpr = closed.jaxpr
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *args), strict=True))

    def read(x):
        return jnp.asarray(x.val, x.aval.dtype) if isinstance(x, Literal) else values[x]

    for equation in jaxpr.eqns:
        inputs, name = list(map(read, equation.invars)), equation.primitive.name
        called = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}.get(name)
        outputs = (
            _evaluate(equation.params[called], bind, inputs) if called else bind(equation, inputs)
        )
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _bind(equation, inputs):
    outputs = equation.primitive.bind(*inputs, **equation.params)
    return outputs if equation.primitive.multiple_results else [outputs]
