"""The rules for primitives that read or write entries by an index."""

import math
from collections.abc import Callable, Collection

from ..evidence import sides_of
from ..spans import Dim, Fact, Span, Spans, blank, joined, labels, note, resized
from ..values import How, Kind, Pick, Side, Value, kind_of_data
from .opaque import unknown
from .operation import Operation

_FIXED_INDEX = 1  # the bit among a history's `sources` for an index that is a constant


def gather(op: Operation) -> list[Value]:
    operand, indices = op.inputs
    numbers, sizes = op.params["dimension_numbers"], op.params["slice_sizes"]
    batch = list(indices.spans[:-1])
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    places = dict(pairs)  # where each batch axis of the operand lies among those of the indices
    for axis, place in places.items():
        batch[place] = joined(operand.spans[axis], batch[place])
    picked = [axis for axis in numbers.start_index_map if sizes[axis] == 1]

    def arranged(spans: Spans, batch: Spans) -> Spans:
        dropped = (*numbers.collapsed_slice_dims, *places)
        spans = _windows(spans, op.shape_of(0), sizes, picked)
        kept = [x for axis, x in enumerate(spans) if axis not in dropped]
        result = list(batch)
        for place, axis in zip(numbers.offset_dims, kept, strict=True):
            result.insert(place, axis)
        return tuple(result)

    def move(spans: Spans) -> Spans:
        own_batch = list(blank(op.shape_of(1)[:-1]))
        for axis, place in places.items():
            own_batch[place] = spans[axis]
        return arranged(spans, tuple(own_batch))

    if operand.kind is Kind.WEIGHT:
        note([operand.spans[axis] for axis in places], Fact.BATCHED)
    return [look_up(op, operand, picked, move, arranged(operand.spans, tuple(batch)))]


def dynamic_slice(op: Operation) -> list[Value]:
    picked = [axis for axis, size in enumerate(op.shape) if size == 1]

    def move(spans: Spans) -> Spans:
        return _windows(spans, op.shape_of(0), op.shape, picked)

    return [look_up(op, op.inputs[0], picked, move, move(op.inputs[0].spans))]


def _windows(spans: Spans, old: tuple[int, ...], new: tuple[int, ...], picked: list[int]) -> Spans:
    """The axes of one slice. Those that an index picks along have lost their meaning."""
    windows = list(resized(spans, old, new))
    for axis in picked:
        if old[axis] > 1:
            windows[axis] = (Span(None, 1),)
    return tuple(windows)


def look_up(
    op: Operation,
    table: Value,
    picked: Collection[int],
    move: Callable[[Spans], Spans],
    spans: Spans,
) -> Value:
    """The entries of `table` at some indices along the `picked` axes.

    `spans` are the axes of the result, and `move` arranges those of a view in the same order.
    """
    sizes = {axis: math.prod(span.size for span in table.spans[axis]) for axis in picked}
    picked = [axis for axis in picked if sizes[axis] > 1]
    if table.kind is not Kind.WEIGHT:
        if op.is_routed:
            note([table.spans[axis] for axis in picked], Fact.CHOSEN)
        return Value(kind_of_data(op.inputs), spans, features=table.features)
    if not picked:
        return table.moved(move)._replace(spans=spans)

    pick = Pick(math.prod(sizes.values()), op.history.sources or _FIXED_INDEX)
    views = [view._replace(picks=(*view.picks, pick)) for view in table.views]
    chosen = table._replace(views=tuple(views)).moved(move)
    if op.makes_a_matrix and any(view.rank > 1 for view in chosen.views):
        # This picks a matrix from a stack, so the index comes from a router, even with no `top_k`.
        if op.history.sources:
            op.evidence.routers |= op.history.last_products
        return chosen._replace(spans=spans)

    sides: list[Side] = ["in" if axis in picked else "out" for axis in range(len(table.spans))]
    precedes_layer = op.step.outputs[0] in op.lookahead.precedes_layer
    uses = tuple(
        op.note_use(view, How.LOOKED_UP, sides=sides_of(view, sides), precedes_layer=precedes_layer)
        for view in views
    )
    features = labels(x for axis, x in enumerate(table.spans) if axis not in picked)
    return Value(Kind.ACTIVATION, spans, rows_of=uses, features=tuple(features))


def scatter(op: Operation) -> list[Value]:
    operand, _, updates = op.inputs
    if Kind.WEIGHT in (operand.kind, updates.kind):
        return unknown(op)
    numbers, spans = op.params["dimension_numbers"], list(operand.spans)
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = [axis for axis in range(len(spans)) if axis not in dropped]
    for axis, place in zip(windows, numbers.update_window_dims, strict=True):
        if op.shape[axis] == op.shape_of(2)[place]:
            spans[axis] = joined(spans[axis], updates.spans[place])
    if op.is_routed:
        for axis in numbers.scatter_dims_to_operand_dims:
            spans[axis] = joined(spans[axis], (Span(Dim(), op.shape[axis]),))
            op.note_expansion(spans[axis])
    return [Value(kind_of_data(op.inputs), tuple(spans))]


_SCATTERS = "scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max scatter_add"

RULES = {
    **dict.fromkeys(_SCATTERS.split(), scatter),
    "dynamic_slice": dynamic_slice,
    "gather": gather,
}
