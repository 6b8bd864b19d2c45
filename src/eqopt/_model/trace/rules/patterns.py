"""Idioms that show in how arrays are combined: rotary pairs, gates and masks."""

import collections
from collections.abc import Sequence

from ..evidence import Operation
from ..spans import Fact, labels
from ..values import Kind, Value


def note_rejoined(op: Operation, along: int | None = None) -> None:
    """Note the outputs of a matrix that were cut into pieces, and are all put together here.

    Pieces that are laid side by side, as keys and values in a cache, are still apart. That changes
    if they go `along` the axis that they were cut from, or if each input is a mix of them all.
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
    """Note where a layer's outputs, `(experts, features)`, are scaled by one number an expert."""
    if len(operands) != 2 or any(x.kind is not Kind.ACTIVATION for x in operands):
        return
    for gates, gated in operands, operands[::-1]:
        if len(gated.features) < 2:
            continue
        *_, experts, features = (dim.root for dim in gated.features)
        pairs = zip(gates.spans, gated.spans, strict=False)
        shared = {dim.root for own, other in pairs if any(labels([own])) for dim in labels([other])}
        if experts in shared and features not in shared:
            experts.facts.add(Fact.GATED)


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
            own = [axis for axis, spans in enumerate(view.spans) if view.varies_along(spans)]
            if view.rank > 1 and any(node.is_broadcast_along(axis) for axis in own):
                return True
    return False


def is_spread(op: Operation, result: Value) -> bool:
    """Whether a weight is multiplied by data that has no features, and is no norm's divisor."""
    if op.step.name != "mul" or result.is_normalised or op.shape[-1:] in ((), (1,)):
        return False
    pairs = zip(op.inputs, op.step.inputs, strict=True)
    return any(x.kind is not Kind.WEIGHT and node.shape[-1:] == (1,) for x, node in pairs)
