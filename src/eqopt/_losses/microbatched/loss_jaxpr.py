"""What the loop needs to know about the jaxpr of a loss."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from ..._math.jaxprs import equations_within

_DEBUGGING = {"debug_callback", "debug_print"}
_LOCAL = {"pvary", "axis_index"}  # these name an axis, but move no data along it


class LossJaxpr(NamedTuple):
    """The static part of a `Trace`."""

    jaxpr: Jaxpr
    constants: list[int]  # their positions among those of all jaxprs
    structure: Any  # of its outputs

    def uses_float16(self) -> bool:
        results = (x for equation in equations_within(self.jaxpr) for x in equation.outvars)
        return any(getattr(x.aval, "dtype", None) == jnp.float16 for x in results)

    def has_collectives(self) -> bool:
        """Whether it joins values along a named axis, such as one of `shard_map`."""
        return any(map(_is_collective, equations_within(self.jaxpr)))

    def silenced(self) -> Self:
        """A copy without `jax.debug`'s callbacks, which keep XLA from removing unused work."""
        callbacks = filter(_is_debugging, equations_within(self.jaxpr))
        effects = {effect for equation in callbacks for effect in equation.effects}
        return self._replace(jaxpr=_silenced(self.jaxpr, effects)) if effects else self


def _is_collective(equation: JaxprEqn) -> bool:
    axes = equation.params.get("axis_name", equation.params.get("axes")) or ()
    axes = axes if isinstance(axes, tuple) else (axes,)
    return equation.primitive.name not in _LOCAL and any(isinstance(x, str) for x in axes)


def _is_debugging(equation: JaxprEqn) -> bool:
    return equation.primitive.name in _DEBUGGING


def _silenced(found: Any, effects: set) -> Any:
    """A jaxpr, or any parameter of an equation, without the callbacks that have these effects."""
    if type(found) is tuple:
        return tuple(_silenced(x, effects) for x in found)
    if isinstance(found, Jaxpr):
        equations = []
        for equation in found.eqns:
            if not _is_debugging(equation):
                params = {key: _silenced(x, effects) for key, x in equation.params.items()}
                equations.append(
                    equation.replace(params=params, effects=equation.effects - effects)
                )
        return found.replace(eqns=equations, effects=found.effects - effects)
    if isinstance(found, ClosedJaxpr):
        return found.replace(jaxpr=_silenced(found.jaxpr, effects))
    return found
