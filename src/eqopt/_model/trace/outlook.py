"""Where each array of a graph is headed."""

from collections.abc import Collection, Iterable

from .graph import Graph, Node

PRODUCTS = {"dot_general", "ragged_dot_general", "conv_general_dilated"}
_ACTIVATION_FUNCTIONS = {"erf", "erfc", "exp", "logistic", "max", "tanh"}
_SCALINGS_AND_MOVES = {
    *("broadcast_in_dim", "convert_element_type", "div", "mul"),
    *("reshape", "rev", "squeeze", "transpose"),
}
_MAY_GIVE_DATA = {"gather", "dynamic_slice", "loop_carry", "backward"}


class Outlook:
    """Sets of nodes, by what comes after them.

    A jaxpr does not tell the batch from other constants, so `W * mask` looks like `x * gain`,
    and `experts[choice]` like `table[token]`. What the result is multiplied by tells them apart.

    Attributes:
        is_read: The function's results depend on it.
        has_gradient: They do so by a way without a `stop_gradient`.
        is_only_broadcast: All that is done with it is to give it more axes.
        is_only_squared: All that is done with it is to square it.
        becomes_kernel: It is only scaled or rearranged before it is the kernel of a convolution,
            or is multiplied by a matrix that may be data.
        precedes_product: Some matrix product depends on it.
        precedes_layer: Some matrix product with a weight does.
        meets_weight: Its next matrix product is with what is certainly a weight.
    """

    def __init__(self, graph: Graph, parameters: Iterable[Node]):
        self.is_read = _ancestors(graph.results)
        self.has_gradient = _ancestors(graph.results, stop_at={"stop_gradient"})
        self.is_only_broadcast = _only_read_by(graph, {"broadcast_in_dim"})
        self.is_only_squared = _only_read_by(graph, {"integer_pow", "square"})

        weights = _certain_weights(graph, parameters)
        beside_weight, beside_other, kernels = [], [], []
        for step in graph.steps:
            if step.name in PRODUCTS and step.outputs[0] in self.is_read:
                lhs, rhs = step.inputs[:2]
                (beside_weight if rhs in weights else beside_other).append(lhs)
                (beside_weight if lhs in weights else beside_other).append(rhs)
                if step.name == "conv_general_dilated":
                    kernels.append(rhs)
                elif weights.isdisjoint((lhs, rhs)):
                    kernels += lhs, rhs
        self.becomes_kernel = _ancestors_through(kernels, _SCALINGS_AND_MOVES)
        self.precedes_layer = _ancestors(beside_weight)
        self.precedes_product = self.precedes_layer | _ancestors(beside_other)
        self.meets_weight = _ancestors(beside_weight, stop_at=PRODUCTS)
        self._meets_other = _ancestors(beside_other, stop_at=PRODUCTS | _ACTIVATION_FUNCTIONS)

    def acts_as_matrix(self, node: Node) -> bool:
        """Whether it goes straight into a matrix product, and never opposite a weight."""
        return node in self._meets_other and node not in self.meets_weight


def _ancestors(nodes: Iterable[Node], stop_at: Collection[str] = ()) -> set[Node]:
    """These nodes and all that they are computed from, but not through the primitives named."""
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


def _ancestors_through(nodes: Iterable[Node], primitives: Collection[str]) -> set[Node]:
    """These nodes, and those that they are computed from by the named primitives alone."""
    found, waiting = set(), list(nodes)
    while waiting:
        node = waiting.pop()
        if node not in found and node.made_by is not None and node.made_by.name in primitives:
            waiting.extend(node.made_by.inputs)
        found.add(node)
    return found


def _only_read_by(graph: Graph, primitives: Collection[str]) -> set[Node]:
    """The nodes that go into the named primitives, and nowhere else."""
    found, others = set(), set(graph.results)
    for step in graph.steps:
        if step.name in primitives:
            found.update(step.inputs)
        else:
            others.update(step.inputs)
    return found - others


def _certain_weights(graph: Graph, parameters: Iterable[Node]) -> set[Node]:
    """The parameters, and what is computed from them and from scalars alone."""
    weights = set(parameters)
    for step in graph.steps:
        if step.name in _MAY_GIVE_DATA or weights.isdisjoint(step.inputs):
            continue
        if all(node in weights or not node.shape for node in step.inputs):
            weights.update(step.outputs)
    return weights
