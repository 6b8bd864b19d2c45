"""Where each array of a graph is headed."""

from collections.abc import Collection, Iterable

from .graph import Graph, Node

_PRODUCTS = {"dot_general", "ragged_dot_general", "conv_general_dilated"}
_ACTIVATION_FUNCTIONS = {"erf", "erfc", "exp", "logistic", "max", "tanh"}
_MAY_GIVE_DATA = {"gather", "dynamic_slice", "loop_carry", "backward"}


class Outlook:
    """Sets of nodes, by what comes after them.

    A jaxpr does not tell the batch from other constants, so `W * mask` looks like `x * gain`,
    and `experts[choice]` like `table[token]`. What the result is multiplied by tells them apart.

    Attributes:
        is_read: The function's results depend on it.
        has_gradient: They do so by a way without a `stop_gradient`.
        is_only_broadcast: All that is done with it is to give it more axes.
        precedes_product: Some matrix product depends on it.
        precedes_layer: Some matrix product with a weight does.
        meets_weight: Its next matrix product is with what is certainly a weight.
    """

    def __init__(self, graph: Graph, parameters: Iterable[Node]):
        self.is_read = _ancestors(graph.results)
        self.has_gradient = _ancestors(graph.results, stop_at={"stop_gradient"})
        self.is_only_broadcast = _only_broadcast(graph)

        weights = _certain_weights(graph, parameters)
        beside_weight, beside_other = [], []
        for step in graph.steps:
            if step.name in _PRODUCTS and step.outputs[0] in self.is_read:
                lhs, rhs = step.inputs[:2]
                (beside_weight if rhs in weights else beside_other).append(lhs)
                (beside_weight if lhs in weights else beside_other).append(rhs)
        self.precedes_layer = _ancestors(beside_weight)
        self.precedes_product = self.precedes_layer | _ancestors(beside_other)
        self.meets_weight = _ancestors(beside_weight, stop_at=_PRODUCTS)
        self._meets_other = _ancestors(beside_other, stop_at=_PRODUCTS | _ACTIVATION_FUNCTIONS)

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


def _only_broadcast(graph: Graph) -> set[Node]:
    broadcast, otherwise = set(), set(graph.results)
    for step in graph.steps:
        (broadcast if step.name == "broadcast_in_dim" else otherwise).update(step.inputs)
    return broadcast - otherwise


def _certain_weights(graph: Graph, parameters: Iterable[Node]) -> set[Node]:
    """The parameters, and what is computed from them and from scalars alone."""
    weights = set(parameters)
    for step in graph.steps:
        if step.name in _MAY_GIVE_DATA or weights.isdisjoint(step.inputs):
            continue
        if all(node in weights or not node.shape for node in step.inputs):
            weights.update(step.outputs)
    return weights
