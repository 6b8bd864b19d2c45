"""Find the parameters whose first axis runs over the members of an ensemble.

`vmap` leaves no mark on the axis that it maps over. An ensemble's scalars therefore look like
vectors, and its vectors like matrices, until this axis has been found and the graph is read again.
"""

import collections
from collections.abc import Iterable, Mapping

from ..axes import Role
from .evidence import Evidence, Usage
from .graph import Graph, Node
from .lookahead import PRODUCTS, Lookahead
from .readings import Reading
from .spans import Dim, Fact, Span, labels
from .values import Kind

_NOT_OF_AN_ENSEMBLE = {Fact.CHOSEN, Fact.CONVOLVED, Fact.LOST, Fact.SOFTMAX}
_ELEMENTWISE = {"add", "concatenate", "div", "mul", "select_n", "sub"}


def stacked_parameters(
    graph: Graph, lookahead: Lookahead, evidence: Evidence, readings: Mapping[str, Reading]
) -> set[str]:
    """The parameters of which each member has its own. The members share all the others."""
    names_by_dim: dict[Dim, list[str]] = collections.defaultdict(list)
    for name in evidence.uses:
        if evidence.dims[name]:
            names_by_dim[evidence.dims[name][0].root].append(name)

    candidates = set()
    for dim, names in names_by_dim.items():
        own = {name: readings[name] for name in names if name in readings}
        if len(names) == len(evidence.uses) and _is_plainly_stacked(own.values()):
            return set(names)
        if dim.facts.isdisjoint(_NOT_OF_AN_ENSEMBLE) and _could_be_stacked(own, evidence):
            candidates.add(dim)
    if not candidates:
        return set()

    # With shared parameters there is less to go by, so the members must also be independent.
    candidates -= {dim.root for dims in evidence.dims.values() for dim in dims[1:]}
    candidates -= _mixed_dimensions(graph, lookahead, evidence)
    return {name for dim in candidates for name in names_by_dim[dim]}


def _is_plainly_stacked(readings: Iterable[Reading]) -> bool:
    """Whether the first axis has been read as a stack axis of every matrix, or of some table."""
    found = False
    for reading in readings:
        if 0 in reading.axes.stack:
            found = found or bool(reading.axes.inputs)
        elif reading.role in (Role.MATRIX, Role.HEAD):
            return False
    return found


def _could_be_stacked(readings: Mapping[str, Reading], evidence: Evidence) -> bool:
    """Whether every matrix can spare its first axis, and `vmap` may have mapped over that axis."""
    found = False
    for name, reading in readings.items():
        axes = reading.axes
        is_spare = 0 in axes.stack or (0 in axes.outputs and len(axes.outputs) > 1)
        if reading.role in (Role.MATRIX, Role.HEAD) and not is_spare:
            return False
        if (name, 0) in evidence.cuts or axes.shape[0] == 1:
            return False
        # Nothing tells the only bias of an ensemble from a table of queries, so it is a table.
        if reading.role is Role.EMBEDDING and len(axes.shape) == 2 and len(readings) == 1:
            return False
        for use in evidence.uses[name]:
            if not use.step.is_under_vmap or 0 not in use.view.axes:
                continue
            if use.sides:
                found = found or (is_spare and bool(axes.inputs))
            else:
                found = found or _is_mapped_against_shared_data(use, evidence)
    return found


def _is_mapped_against_shared_data(use: Usage, evidence: Evidence) -> bool:
    """In an elementwise step `vmap` puts its axis first, and broadcasts unmapped data along it."""
    if use.step.name not in _ELEMENTWISE or use.step.params.get("dimension") == 0:
        return False
    if not any(0 in origin.axes for origin in labels(use.view.spans[:1])):
        return False
    data = [node for node in use.step.inputs if evidence.values[node].kind is not Kind.WEIGHT]
    return bool(data) and all(node.is_broadcast_along(0) for node in data)


def _mixed_dimensions(graph: Graph, lookahead: Lookahead, evidence: Evidence) -> set[Dim]:
    """The dimensions whose entries affect each other, up to and including the last layer."""

    def spans_of(node: Node) -> list[Span]:
        axes = evidence.values[node].spans
        return [Span(dim.root, size) for axis in axes for dim, size in axis if dim]

    mixed: set[Span] = set()
    for step in graph.steps:
        is_early = step.name in PRODUCTS or not lookahead.precedes_product.isdisjoint(step.outputs)
        if not is_early or lookahead.is_read.isdisjoint(step.outputs):
            continue
        kept = set()
        for spans in map(spans_of, step.outputs):
            kept.update(spans)
            # Attention's scores have the dimension of the tokens twice.
            mixed.update(span for span in spans if spans.count(span) > 1)
        for node in step.inputs:
            mixed.update(span for span in spans_of(node) if span not in kept)
    return {span.label for span in mixed}
