"""Search a graph backwards, to find what later happens to each array."""

from collections.abc import Collection, Iterable
from functools import cached_property

from .graph import Graph, Node

PRODUCTS = {"dot_general", "ragged_dot_general", "conv_general_dilated"}
_ACTIVATION_FUNCTIONS = {"erf", "erfc", "exp", "logistic", "max", "tanh"}
_SCALINGS = {"convert_element_type", "div", "mul"}
_MOVES = {"broadcast_in_dim", "reshape", "rev", "squeeze", "transpose"}
_MAY_GIVE_DATA = {"gather", "dynamic_slice", "loop_carry", "backward"}


class Lookahead:
    """Sets of a graph's arrays, by what happens to them later.

    A jaxpr does not tell the batch from other constants, so `W * mask` looks like `x * gain`, and
    `experts[choice]` looks like `table[token]`. They differ in what the result is multiplied by.
    Most models need only a few of these sets, so each is computed when it is first used.
    """

    def __init__(self, graph: Graph, parameters: Iterable[Node]):
        self._graph = graph
        self._weights = _certain_weights(graph, parameters)

    @cached_property
    def is_read(self) -> set[Node]:
        """The arrays that the function's results depend on."""
        return _ancestors(self._graph.results)

    @cached_property
    def has_gradient(self) -> set[Node]:
        """The arrays that reach the results without passing through a `stop_gradient`."""
        return _ancestors(self._graph.results, stop_at={"stop_gradient"})

    @cached_property
    def is_only_broadcast(self) -> set[Node]:
        return self._only_read_by({"broadcast_in_dim"})

    @cached_property
    def is_only_squared(self) -> set[Node]:
        return self._only_read_by({"integer_pow", "square"})

    @cached_property
    def precedes_product(self) -> set[Node]:
        """The arrays that some matrix product depends on."""
        return _ancestors(self._opposites)

    @cached_property
    def precedes_layer(self) -> set[Node]:
        """The arrays that some weight matrix is applied to, sooner or later."""
        return _ancestors(self._operands(opposite_a_weight=True))

    @cached_property
    def meets_weight(self) -> set[Node]:
        """The arrays whose next matrix product is with something that is certainly a weight."""
        return _ancestors(self._operands(opposite_a_weight=True), stop_at=PRODUCTS)

    @cached_property
    def becomes_kernel(self) -> set[Node]:
        """The arrays that could be a layer's matrix once they have been scaled and rearranged."""
        kernels = []
        for step in self._graph.steps:
            if step.name == "conv_general_dilated":
                kernels.append(step.inputs[1])
            elif step.name in PRODUCTS and self._weights.isdisjoint(step.inputs):
                kernels += step.inputs[:2]
        others = {step.name for step in self._graph.steps} - _SCALINGS - _MOVES
        return _ancestors(self.is_read.intersection(kernels), stop_at=others)

    def acts_as_matrix(self, node: Node) -> bool:
        """Whether an array goes straight into a matrix product, and never opposite a weight."""
        return node not in self.meets_weight and node in self._meets_data

    @cached_property
    def _meets_data(self) -> set[Node]:
        operands = self._operands(opposite_a_weight=False)
        return _ancestors(operands, stop_at=PRODUCTS | _ACTIVATION_FUNCTIONS)

    @cached_property
    def _opposites(self) -> dict[Node, set[Node]]:
        """For each operand of a matrix product, the arrays that it is multiplied by."""
        opposites: dict[Node, set[Node]] = {}
        for step in self._graph.steps:
            if step.name in PRODUCTS and step.outputs[0] in self.is_read:
                lhs, rhs = step.inputs[:2]
                opposites.setdefault(lhs, set()).add(rhs)
                opposites.setdefault(rhs, set()).add(lhs)
        return opposites

    def _operands(self, opposite_a_weight: bool) -> Iterable[Node]:
        for operand, others in self._opposites.items():
            if any((other in self._weights) == opposite_a_weight for other in others):
                yield operand

    def _only_read_by(self, primitives: Collection[str]) -> set[Node]:
        """The arrays that go into the named primitives, and nowhere else."""
        found, others = set(), set(self._graph.results)
        for step in self._graph.steps:
            if step.name in primitives:
                found.update(step.inputs)
            else:
                others.update(step.inputs)
        return found - others


def _ancestors(nodes: Iterable[Node], stop_at: Collection[str] = ()) -> set[Node]:
    """These arrays and all that they are computed from, but not through the primitives named."""
    found, waiting = set(), list(nodes)
    while waiting:
        node = waiting.pop()
        if node in found:
            continue
        found.add(node)
        if node.made_by is not None and node.made_by.name not in stop_at:
            waiting.extend(node.made_by.inputs)
        if node.next_value is not None:
            waiting.append(node.next_value)
    return found


def _certain_weights(graph: Graph, parameters: Iterable[Node]) -> set[Node]:
    """The parameters, and the arrays that are computed from parameters and scalars alone."""
    weights = set(parameters)
    for step in graph.steps:
        if step.name in _MAY_GIVE_DATA or weights.isdisjoint(step.inputs):
            continue
        if all(node in weights or not node.shape for node in step.inputs):
            weights.update(step.outputs)
    return weights
