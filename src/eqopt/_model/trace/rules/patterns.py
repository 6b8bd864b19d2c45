"""Recognise common patterns of arithmetic: rotary pairs, gates, modulation and masks."""

import collections
from collections.abc import Sequence

from ..spans import Fact, labels, note
from ..values import Kind, Value
from .operation import Operation


def note_rejoined(op: Operation, along: int | None = None) -> None:
    """Record the matrices whose outputs were cut into pieces that this step puts together again.

    Such a matrix is one matrix, and gets no split. The pieces count as rejoined if they are
    concatenated `along` the axis that they were cut from, or if each input is a mix of them all.
    Pieces that are only stacked side by side, as keys and values are in a cache, stay separate.
    """
    held = collections.defaultdict(lambda: [set() for _ in op.inputs])
    in_line = set()
    for position, value in enumerate(op.inputs):
        for view in value.outputs_of:
            for piece in view.pieces:
                key = view.name, piece.axis, piece.product
                held[key][position].add(piece)
                if along is not None:
                    origins = labels([view.spans[along]])
                    in_line.update(key for origin in origins if piece.axis in origin.axes)

    for key, by_input in held.items():
        name, axis, product = key
        if not product and any(len(pieces) > 1 for pieces in by_input):
            continue  # these may be separate calls of a layer that mixes its gates, such as a GRU
        pieces = set.union(*by_input) if key in in_line else set.intersection(*by_input)
        if all(by_input) and len(pieces) == len(op.evidence.cuts[name, axis]):
            op.evidence.rejoined.add((name, axis))


def note_gates(operands: Sequence[Value]) -> None:
    """Record where outputs of shape `(experts, features)` get one factor for each expert."""
    if len(operands) != 2 or any(x.kind is not Kind.ACTIVATION for x in operands):
        return
    for gates, gated in operands, operands[::-1]:
        if len(gated.features) < 2:
            continue
        *_, experts, features = (dim.root for dim in gated.features)
        pairs = zip(gates.spans, gated.spans, strict=False)
        shared = {dim.root for own, other in pairs if labels([own]) for dim in labels([other])}
        if experts in shared and features not in shared:
            experts.facts.add(Fact.GATED)


def note_weighting(op: Operation) -> None:
    """Record where one activation is a factor on the whole last axis of another, as gates are."""
    if len(op.inputs) != 2 or any(x.kind is not Kind.ACTIVATION for x in op.inputs):
        return
    last = len(op.shape) - 1
    for value, node in zip(op.inputs, op.step.inputs, strict=True):
        if node.shape and op.shape[last] > 1 and node.is_broadcast_along(last):
            note(value.spans, Fact.WEIGHTING)


def is_modulated(op: Operation) -> bool:
    """Whether a matrix is scaled by data that is constant along one of the matrix's axes.

    StyleGAN2 scales each input channel of a kernel in this way. A norm's gain is different, because
    the data that it multiplies varies along all of its axes.
    """
    if op.step.name != "mul":
        return False
    for weight, position in (op.inputs[0], 1), (op.inputs[1], 0):
        data, node = op.inputs[position], op.step.inputs[position]
        if data.kind is not Kind.ACTIVATION or data.is_normalised:
            continue
        for view in weight.views:
            if view.rank < 2:
                continue
            own = [axis for axis, spans in enumerate(view.spans) if view.varies_along(spans)]
            if any(node.is_broadcast_along(axis) for axis in own):
                return True
    return False


def is_spread(op: Operation, result: Value) -> bool:
    """Whether a weight is multiplied by one number for each row, other than a norm's divisor."""
    if op.step.name != "mul" or result.is_normalised or op.shape[-1:] in ((), (1,)):
        return False
    pairs = zip(op.inputs, op.step.inputs, strict=True)
    return any(x.kind is not Kind.WEIGHT and node.shape[-1:] == (1,) for x, node in pairs)
