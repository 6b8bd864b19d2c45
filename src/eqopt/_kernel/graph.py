"""Flatten a jaxpr as far as the kernel can see into it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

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
    """One use of an equation. If it has no expression, it is XLA's to run."""

    number: int
    equation: JaxprEqn
    name: str
    expression: Expression | None
    inputs: tuple[Node, ...]
    outputs: Sequence[Node] = ()


class Graph:
    """A closed jaxpr whose calls are inlined where the kernel can run all their array work.

    The others stay calls, so that parameters that look alike still share their lowering.
    """

    def __init__(self, closed: Any):
        self.steps: list[Step] = []
        self._facts: dict[int, tuple] = {}  # by equation
        self._shared: dict[Any, Any] = {}  # constants, and what every parameter computes alike
        self.inputs = [Node(x.aval, is_scalar(x.aval)) for x in closed.jaxpr.invars]
        self.outputs = self._inline(closed, self.inputs, False)

    def _inline(self, closed: Any, inputs: Sequence[Node], runs_once: bool) -> list[Node]:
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
        return self._shared.get(key) or self._shared.setdefault(
            key, Node(aval, is_scalar(aval), constant=x)
        )

    def _add(self, equation: JaxprEqn, inputs: tuple[Node, ...], runs_once: bool) -> Sequence[Node]:
        name, found, body, scalars, _ = self._about(equation, runs_once)
        if known := all(scalars) and self._shared.get((id(equation), inputs)):
            return known
        if body is not None:
            skipped = 1 if name == "cond" else equation.params.get("cond_nconsts", 0)
            outputs = self._inline(body, inputs[skipped:], _passes_on(name, runs_once))
        else:
            self.steps.append(step := Step(len(self.steps), equation, name, found, inputs))
            pairs = zip(equation.outvars, scalars, strict=True)
            outputs = step.outputs = [Node(x.aval, scalar, step) for x, scalar in pairs]
        if all(scalars):
            self._shared[id(equation), inputs] = outputs
        return outputs

    def _about(self, equation: JaxprEqn, runs_once: bool) -> tuple:
        """Its name, expression, body to inline, which outputs are scalars, and if it can fuse."""
        if known := self._facts.get(id(equation)):
            return known
        name, found, params = name_of(equation), expression(equation), equation.params
        scalars = [is_scalar(x.aval) for x in equation.outvars]
        body = {
            "jit": params.get("jaxpr"),
            "custom_jvp_call": params.get("call_jaxpr"),
            "cond": cpu_form(equation),
            LANDMARK + "skippable": params.get("jaxpr"),
            LANDMARK + "in_turn": params.get("jaxpr"),
            "while": params.get("body_jaxpr") if runs_once else None,
        }.get(name)
        if body is None:
            is_trivial = all(scalars) and all(is_scalar(x.aval) for x in equation.invars)
            can_fuse = is_trivial or found is not None or block_size(equation) is not None
        else:
            within = _passes_on(name, runs_once)
            can_fuse = all(self._about(x, within)[-1] for x in body.jaxpr.eqns)
            body = body if can_fuse or name in _TRANSPARENT else None
        return self._facts.setdefault(id(equation), (name, found, body, scalars, can_fuse))


def _passes_on(name: str, runs_once: bool) -> bool:
    """Whether the next loop within is that of `in_turn`, which the kernel has no need of."""
    return name == LANDMARK + "in_turn" or (runs_once and name in _TRANSPARENT)
