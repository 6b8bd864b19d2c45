"""Go through the steps of a graph, and apply the rule of each."""

from collections.abc import Collection, Mapping

import numpy as np

from .evidence import Evidence
from .graph import Graph, Node
from .lookahead import Lookahead
from .rules import RULES, Operation, unknown
from .spans import Origin, Span, blank
from .values import History, Kind, Value, View, merged


def interpret(
    graph: Graph,
    lookahead: Lookahead,
    parameters: Mapping[str, Node],
    stacked: Collection[str] = (),
) -> Evidence:
    """`stacked` names the parameters whose first axis runs over the members of an ensemble."""
    evidence = Evidence({name: node.shape for name, node in parameters.items()})
    values, histories = evidence.values, evidence.histories
    for name, node in parameters.items():
        values[node] = _parameter(name, evidence, is_ensemble=name in stacked)
        histories[node] = History()

    def record(node: Node, value: Value, history: History) -> None:
        is_index = _is_integer(node)
        if is_index and node.shape and not history.sources:
            history = history._replace(sources=evidence.new_source())
        elif not is_index and history.sources and value.one_hot_along is None:
            history = history._replace(sources=0)
        values[node], histories[node] = value, history

    for step in graph.steps:
        if lookahead.is_read.isdisjoint(step.outputs):
            continue
        for node in step.inputs:
            if node not in values:
                kind = Kind.CONSTANT if node.shape else Kind.UNIFORM
                record(node, Value(kind, blank(node.shape)), History())

        operation = Operation(step, evidence, lookahead)
        results = RULES.get(step.name, unknown)(operation)
        for node, value in zip(step.outputs, results, strict=True):
            record(node, value, operation.history)

    evidence.heads = merged(histories.get(node, History()) for node in graph.results).last_products
    return evidence


def _parameter(name: str, evidence: Evidence, is_ensemble: bool) -> Value:
    spans, origins = [], []
    for axis, size in enumerate(evidence.shapes[name]):
        spans.append((Span(evidence.dims[name][axis], size),))
        origins.append((Span(Origin((axis,)), size),))
    view = View(name, tuple(origins), is_ensemble=is_ensemble)
    return Value(Kind.WEIGHT, tuple(spans), (view,))


def _is_integer(node: Node) -> bool:
    """Booleans count, because masks lead to indices. A random key has no NumPy dtype."""
    return isinstance(node.dtype, np.dtype) and node.dtype.kind in "iub"
