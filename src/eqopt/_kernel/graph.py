"""Flatten a jaxpr as far as the kernel can see into it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from .._math.control import LANDMARK
from .._math.platforms import cpu_form
from .operations import Expression, block_size, expression, is_scalar, name_of

# Calls that are always inlined. A cond is one only if it chooses the platform.
_TRANSPARENT = {"custom_jvp_call", "cond", LANDMARK + "skippable"}


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """An array. Without a step it is an input of the graph, or a constant."""

    aval: Any
    is_scalar: bool
    step: Step | None = None
    constant: Any = None


@dataclasses.dataclass(eq=False, slots=True)
class Step:
    """One use of an equation. If it has no expression, the kernel cannot run it, so XLA does."""

    number: int
    equation: JaxprEqn
    name: str
    expression: Expression | None
    inputs: tuple[Node, ...]
    outputs: Sequence[Node] = ()


class _Facts(NamedTuple):
    """What holds for every use of an equation."""

    name: str
    expression: Expression | None
    body: Any  # the closed jaxpr to inline in its place, or None
    scalar_outputs: list[bool]
    can_fuse: bool


class Graph:
    """A closed jaxpr whose calls are inlined where the kernel can run all their array work.

    The others stay calls, so that parameters that look alike still share their lowering.
    """

    def __init__(self, closed: Any):
        self.steps: list[Step] = []
        self._facts: dict[int, _Facts] = {}  # by the equation's id
        # Constants, and the scalars that every parameter would otherwise compute for itself.
        self._shared: dict[Any, Any] = {}
        self.inputs = [Node(x.aval, is_scalar(x.aval)) for x in closed.jaxpr.invars]
        self.outputs = self._inline(closed, self.inputs, runs_once=False)

    def _inline(self, closed: Any, inputs: Sequence[Node], runs_once: bool) -> list[Node]:
        """Add a jaxpr's steps. `runs_once` says that a loop in it can be replaced by its body."""
        jaxpr = closed.jaxpr
        nodes = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, x in zip(jaxpr.constvars, closed.consts, strict=True):
            nodes[var] = self._constant(var.aval, x)

        def read(x: Any) -> Node:
            return self._constant(x.aval, x.val) if type(x) is Literal else nodes[x]

        for equation in jaxpr.eqns:
            outputs = self._add(equation, tuple(map(read, equation.invars)), runs_once)
            nodes.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _constant(self, aval: Any, x: Any) -> Node:
        is_number = aval.shape == () and isinstance(aval.dtype, np.dtype)
        key = aval, np.asarray(x, aval.dtype).tobytes() if is_number else id(x)
        if key not in self._shared:
            self._shared[key] = Node(aval, is_scalar(aval), constant=x)
        return self._shared[key]

    def _add(self, equation: JaxprEqn, inputs: tuple[Node, ...], runs_once: bool) -> Sequence[Node]:
        facts = self._facts_of(equation, runs_once)
        is_shared = all(facts.scalar_outputs)
        if is_shared and (known := self._shared.get((id(equation), inputs))):
            return known
        if facts.body is not None:
            # The body takes neither a cond's index, nor the constants of a loop's condition.
            first = 1 if facts.name == "cond" else equation.params.get("cond_nconsts", 0)
            outputs = self._inline(facts.body, inputs[first:], _runs_once(facts.name, runs_once))
        else:
            step = Step(len(self.steps), equation, facts.name, facts.expression, inputs)
            pairs = zip(equation.outvars, facts.scalar_outputs, strict=True)
            outputs = step.outputs = [Node(x.aval, scalar, step) for x, scalar in pairs]
            self.steps.append(step)
        if is_shared:
            self._shared[id(equation), inputs] = outputs
        return outputs

    def _facts_of(self, equation: JaxprEqn, runs_once: bool) -> _Facts:
        if known := self._facts.get(id(equation)):
            return known
        name = name_of(equation)
        found = expression(equation)
        scalar_outputs = [is_scalar(x.aval) for x in equation.outvars]
        body = _body_of(equation, name, runs_once)
        if body is None:
            is_on_scalars = all(scalar_outputs) and all(is_scalar(x.aval) for x in equation.invars)
            can_fuse = is_on_scalars or found is not None or block_size(equation) is not None
        else:
            within = _runs_once(name, runs_once)
            can_fuse = all(self._facts_of(x, within).can_fuse for x in body.jaxpr.eqns)
            if not can_fuse and name not in _TRANSPARENT:
                body = None
        facts = self._facts[id(equation)] = _Facts(name, found, body, scalar_outputs, can_fuse)
        return facts


def _body_of(equation: JaxprEqn, name: str, runs_once: bool) -> Any:
    """The closed jaxpr that could take the place of an equation, or `None`."""
    if name in ("jit", LANDMARK + "skippable", LANDMARK + "in_turn"):
        return equation.params.get("jaxpr")
    if name == "custom_jvp_call":
        return equation.params.get("call_jaxpr")
    if name == "cond":
        return cpu_form(equation)
    if name == "while" and runs_once:
        return equation.params.get("body_jaxpr")
    return None


def _runs_once(name: str, runs_once_outside: bool) -> bool:
    """Whether the next loop inside this call is that of `in_turn`, which the kernel can drop."""
    return name == LANDMARK + "in_turn" or (runs_once_outside and name in _TRANSPARENT)
