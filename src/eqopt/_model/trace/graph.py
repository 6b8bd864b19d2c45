"""A jaxpr as one flat list of steps, with its calls, loops and branches inlined."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Literal

# The primitives that only call a jaxpr, each with the name of the argument that holds it.
_CALLS = {
    "jit": "jaxpr",
    "pjit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One array of the computation.

    Attributes:
        made_by: The step that computes it, or `None` for an input or a constant.
        next_value: For the carry of a loop, the array that takes its place in the next iteration.
    """

    shape: tuple[int, ...]
    dtype: Any
    made_by: "Step | None" = None
    next_value: "Node | None" = None

    def is_broadcast_along(self, axis: int) -> bool:
        """Whether it is the same all along this axis, as an operand of an elementwise step."""
        if not self.shape or self.shape[axis] == 1:
            return True
        step = self.made_by
        if step is None or step.name != "broadcast_in_dim":
            return False
        places = step.params["broadcast_dimensions"]
        return axis not in places or step.inputs[0].is_broadcast_along(places.index(axis))


class Step(NamedTuple):
    """One primitive of JAX, or one of our own that stands for control flow.

    A loop becomes its body, between `loop_carry` or `loop_slice` steps and `loop_result` steps. A
    `cond` becomes its branches and a `select_n`. A `resize` changes only the lengths of axes. Each
    step of a backward pass becomes a `backward`.
    """

    name: str
    params: Mapping[str, Any]
    inputs: Sequence[Node]
    outputs: Sequence[Node]
    is_under_vmap: bool


class Graph:
    """The steps of a jaxpr, in order. The body of a loop appears once."""

    def __init__(self, jaxpr: Any):
        self.steps: list[Step] = []
        self.inputs = [_node(var) for var in _open(jaxpr).invars]
        self._differentiated: list[Node] = []
        self._is_under_vmap = False
        self.results = self._inline(jaxpr, self.inputs)
        if self._differentiated:
            # `jax.grad` discards its function's value, so the last layer would seem to be unused.
            used = {node for step in self.steps for node in step.inputs}
            self.results += [node for node in self._differentiated if node not in used]

    def _inline(self, jaxpr: Any, inputs: Sequence[Node]) -> list[Node]:
        jaxpr = _open(jaxpr)
        nodes = {var: _node(var) for var in jaxpr.constvars}
        nodes.update(zip(jaxpr.invars, inputs, strict=True))

        def node_of(atom: Any) -> Node:
            return _node(atom) if isinstance(atom, Literal) else nodes[atom]

        is_call_under_vmap = self._is_under_vmap
        for equation in jaxpr.eqns:
            operands = [node_of(atom) for atom in equation.invars]
            transformations = str(equation.source_info.name_stack)  # as in "transpose(jvp(f))"
            self._is_under_vmap = is_call_under_vmap or "vmap(" in transformations
            if "transpose(" in transformations:
                outputs = self._add("backward", {}, operands, equation.outvars)
            else:
                outputs = self._equation(equation, operands)
                if "jvp(" in transformations:
                    self._differentiated += outputs
            nodes.update(zip(equation.outvars, outputs, strict=True))
        self._is_under_vmap = is_call_under_vmap
        return [node_of(atom) for atom in jaxpr.outvars]

    def _equation(self, equation: JaxprEqn, inputs: list[Node]) -> list[Node]:
        name, params = equation.primitive.name, equation.params
        if params.get("name") == "_resize":
            # `jax.image.resize` multiplies by constant matrices, which must not pass for data.
            return self._add("resize", params, inputs, equation.outvars)
        if _CALLS.get(name) in params:
            return self._inline(params[_CALLS[name]], inputs)
        if name in _CONTROL_FLOW:
            return _CONTROL_FLOW[name](self, equation, inputs)
        return self._add(name, params, inputs, equation.outvars)

    def _add(
        self, name: str, params: Mapping[str, Any], inputs: list[Node], outvars: Sequence[Any]
    ) -> list[Node]:
        outputs = [_node(var) for var in outvars]
        step = Step(name, params, inputs, outputs, self._is_under_vmap)
        for node in outputs:
            node.made_by = step
        self.steps.append(step)
        return outputs

    def _cond(self, equation: JaxprEqn, inputs: list[Node]) -> list[Node]:
        index, *operands = inputs
        branches = [self._inline(branch, operands) for branch in equation.params["branches"]]
        outputs = []
        for var, *cases in zip(equation.outvars, *branches, strict=True):
            outputs += self._add("select_n", {}, [index, *cases], [var])
        return outputs

    def _shard_map(self, equation: JaxprEqn, inputs: list[Node]) -> list[Node]:
        """A shard has the axes of the whole array, with other lengths."""
        body = equation.params["jaxpr"]
        shards = self._resized(inputs, _open(body).invars)
        return self._resized(self._inline(body, shards), equation.outvars)

    def _resized(self, nodes: list[Node], outvars: Sequence[Any]) -> list[Node]:
        pairs = zip(nodes, outvars, strict=True)
        return [self._add("resize", {}, [node], [var])[0] for node, var in pairs]

    def _while(self, equation: JaxprEqn, inputs: list[Node]) -> list[Node]:
        body = equation.params["body_jaxpr"]
        for_the_condition = len(inputs) - len(_open(body).invars)
        return self._loop(body, inputs[for_the_condition:], equation.outvars)

    def _scan(self, equation: JaxprEqn, inputs: list[Node]) -> list[Node]:
        return self._loop(equation.params["jaxpr"], inputs, equation.outvars)

    def _loop(self, body: Any, inputs: list[Node], outvars: Sequence[Any]) -> list[Node]:
        """Inline a loop. Its inputs are constants, then carries, then the arrays that it slices.

        A sliced array has one axis more outside the body than inside, and so has a stacked output.
        """
        invars, returned = _open(body).invars, _open(body).outvars
        inputs, unsliced = list(inputs), len(inputs)
        for position, var in enumerate(invars):
            if len(_shape(var)) < len(inputs[position].shape):
                (inputs[position],) = self._add("loop_slice", {}, [inputs[position]], [var])
                unsliced -= 1

        carry_count = sum(_shape(a) == _shape(b) for a, b in zip(returned, outvars, strict=True))
        carries = {}  # by their position among the outputs
        for index, position in enumerate(range(unsliced - carry_count, unsliced)):
            var = invars[position]
            if returned[index] is not var:
                (inputs[position],) = self._add("loop_carry", {}, [inputs[position]], [var])
                carries[index] = inputs[position]

        results = self._inline(body, inputs)
        for index, carry in carries.items():
            carry.next_value = results[index]
        params = {"carries": list(carries.values())}
        outputs = []
        for result, var in zip(results, outvars, strict=True):
            outputs += self._add("loop_result", params, [result], [var])
        return outputs


_CONTROL_FLOW: dict[str, Callable[[Graph, JaxprEqn, list[Node]], list[Node]]] = {
    "cond": Graph._cond,
    "scan": Graph._scan,
    "shard_map": Graph._shard_map,
    "while": Graph._while,
}


def _open(jaxpr: Any) -> Any:
    """Only the structure matters, so the values that a closed jaxpr holds are left behind."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def _node(atom: Any) -> Node:
    return Node(_shape(atom), getattr(atom.aval, "dtype", None))


def _shape(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())  # a token has none
