"""Go through a graph's steps, and apply the rule of each."""

from collections.abc import Collection, Mapping

import numpy as np

from .evidence import Evidence, Operation
from .graph import Graph, Node
from .outlook import Outlook
from .rules import RULES, unknown
from .spans import Origin, Span, blank
from .values import History, Kind, Value, View, merged


def interpret(
    graph: Graph, outlook: Outlook, parameters: Mapping[str, Node], stacked: Collection[str] = ()
) -> Evidence:
    """`stacked` names the parameters whose first axis runs over the members of an ensemble."""
    evidence = Evidence({name: node.shape for name, node in parameters.items()})
    values = evidence.values
    for name, node in parameters.items():
        values[node] = _parameter(name, evidence, is_ensemble=name in stacked)
    histories = dict.fromkeys(values, History())

    def with_source(history: History, node: Node) -> History:
        """An array of integers that derives from no other is a source of indices."""
        if history.sources or not node.shape or not _is_integer(node):
            return history
        return history._replace(sources=evidence.new_bit("sources"))

    for step in graph.steps:
        if outlook.is_read.isdisjoint(step.outputs):
            continue
        for node in step.inputs:
            if node not in values:
                kind = Kind.CONSTANT if node.shape else Kind.UNIFORM
                values[node] = Value(kind, blank(node.shape))
                histories[node] = with_source(History(), node)

        operation = Operation(step, values, histories, evidence, outlook)
        results = RULES.get(step.name, unknown)(operation)
        for node, value in zip(step.outputs, results, strict=True):
            history = operation.history
            if history.sources and not _is_integer(node) and value.one_hot_along is None:
                history = history._replace(sources=0)
            values[node], histories[node] = value, with_source(history, node)

    evidence.heads = merged(histories.get(node, History()) for node in graph.results).last_products
    return evidence


def _parameter(name: str, evidence: Evidence, is_ensemble: bool) -> Value:
    shape, dims = evidence.shapes[name], evidence.dims[name]
    spans = tuple((Span(dim, size),) for dim, size in zip(dims, shape, strict=True))
    origins = tuple((Span(Origin((axis,)), size),) for axis, size in enumerate(shape))
    return Value(Kind.WEIGHT, spans, views=(View(name, origins, is_ensemble=is_ensemble),))


def _is_integer(node: Node) -> bool:
    """Booleans count, since masks lead to indices. The dtype of a key is not NumPy's."""
    return isinstance(node.dtype, np.dtype) and node.dtype.kind in "iub"
