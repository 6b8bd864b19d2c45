"""Refuse a loss that changes an array which an NNX module holds outside any `Variable`.

Variables are passed on from one micro-batch to the next. Plain attributes cannot be, because most
of them are constants, such as masks, whose values the loss may need while it is traced.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from ..._math import raise_if_any
from ..._math.jaxprs import jaxprs_in

_MOVES = {"broadcast_in_dim", "transpose"}  # what vmap and scan do to the arrays that they pass on


def check_assignments(run_loss: Callable[[], dict[str, Any]]) -> None:
    """`run_loss` returns the assigned arrays. Flax's transforms assign even unchanged ones."""
    closed, assigned = jax.make_jaxpr(run_loss, return_shape=True)()
    outputs = zip(sorted(assigned), closed.jaxpr.outvars, strict=True)
    equations_by_output = functools.cache(_equations_by_output)
    origin = functools.partial(_origin, equations_by_output, closed.jaxpr)
    raise_if_any(
        "The loss changes these plain attributes of an NNX module, and microbatched cannot pass "
        "them on to the next micro-batch",
        [path.lstrip(".") for path, output in outputs if origin(output) is None],
        "Hold each in an nnx.Variable, and update it with self.name[...] = value.",
    )


def _equations_by_output(jaxpr: Jaxpr) -> dict[Var, JaxprEqn]:
    return {output: equation for equation in jaxpr.eqns for output in equation.outvars}


def _origin(
    equations_by_output: Callable[[Jaxpr], dict[Var, JaxprEqn]], jaxpr: Jaxpr, array: Any
) -> Any:
    """The input or constant that an array is a mere copy of, or `None` if it is computed."""
    made_by = equations_by_output(jaxpr)
    while isinstance(array, Var) and array in made_by:
        equation = made_by[array]
        if equation.primitive.name in _MOVES:
            array = equation.invars[0]
            continue
        bodies = list(jaxprs_in(equation.params.values()))
        if not bodies or len(bodies[0].outvars) != len(equation.outvars):
            return None
        position = equation.outvars.index(array)
        for body in bodies:
            inner = _origin(equations_by_output, body, body.outvars[position])
            if not any(inner is x for x in body.invars):
                return None
            # The body of a jit, checkpoint, loop or branch takes its equation's last inputs.
            array = equation.invars[body.invars.index(inner) - len(body.invars)]
    return array
