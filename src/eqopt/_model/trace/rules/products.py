"""Matrix products and convolutions."""

import math
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from ..evidence import Operation, sides_of
from ..spans import Axis, Fact, Origin, Span, Spans, blank, joined, labels, note, resized
from ..values import How, Kind, Pick, Value, View, kind_of_data
from .arithmetic import product_of
from .lookups import look_up
from .opaque import unknown
from .reductions import reduced


class _Side(NamedTuple):
    """One operand of a `dot_general`, and the part that each of its axes plays."""

    value: Value
    shape: tuple[int, ...]
    is_first: bool
    contracted: tuple[int, ...]
    batch: tuple[int, ...]
    free: tuple[int, ...]

    @property
    def words(self) -> list[str]:
        """What its axes are, if it is the matrix."""
        words = dict.fromkeys(self.contracted, "in") | dict.fromkeys(self.free, "out")
        return [words.get(axis, "stack") for axis in range(len(self.shape))]

    def placed(self, spans: Spans, others: Spans) -> Spans:
        """The product's axes, from this operand's and from the free ones of the other."""
        batch, free = _take(spans, self.batch), _take(spans, self.free)
        return batch + (free + others if self.is_first else others + free)

    def placed_beside(self, other: "_Side", spans: Spans) -> Spans:
        return self.placed(spans, blank(other.shape[axis] for axis in other.free))


def dot_general(op: Operation) -> list[Value]:
    lhs, rhs = _sides(op, op.params["dimension_numbers"])
    spans = _lined_up(lhs, rhs)
    if not lhs.contracted:
        operands = [a.value.moved(partial(a.placed_beside, b)) for a, b in [(lhs, rhs), (rhs, lhs)]]
        return [product_of(op, operands)]

    if lhs.value.kind is rhs.value.kind is Kind.WEIGHT:
        return [_of_two_weights(op, lhs, rhs, spans)]
    if lhs.value.kind is Kind.WEIGHT:
        return [_with_data(op, lhs, rhs, spans)]
    if rhs.value.kind is Kind.WEIGHT:
        return [_with_data(op, rhs, lhs, spans)]
    note(_take(lhs.value.spans, lhs.batch) + _take(rhs.value.spans, rhs.batch), Fact.HEADS)
    if lhs.value.kind is rhs.value.kind is Kind.ACTIVATION:
        op.evidence.paired |= op.history.last_products
    return [Value(kind_of_data(op.inputs), spans)]


def ragged_dot_general(op: Operation) -> list[Value]:
    numbers = op.params["ragged_dot_dimension_numbers"]
    lhs, rhs = _sides(op, numbers.dot_dimension_numbers)
    groups = tuple(numbers.rhs_group_dimensions)
    if not groups or lhs.value.kind is Kind.WEIGHT or rhs.value.kind is not Kind.WEIGHT:
        return unknown(op)
    pick = Pick(rhs.shape[groups[0]], op.history.sources)
    views = tuple(view._replace(picks=(*view.picks, pick)) for view in rhs.value.views)
    free = tuple(axis for axis in rhs.free if axis not in groups)
    rhs = rhs._replace(value=rhs.value._replace(views=views), free=free)
    return [_applied(op, rhs, lhs, _lined_up(lhs, rhs))]


def _sides(op: Operation, numbers: tuple) -> tuple[_Side, _Side]:
    def side(position: int) -> _Side:
        contracted, batch = (tuple(pair[position]) for pair in numbers)
        shape = op.shape_of(position)
        free = tuple(axis for axis in range(len(shape)) if axis not in contracted + batch)
        return _Side(op.inputs[position], shape, position == 0, contracted, batch, free)

    return side(0), side(1)


def _lined_up(lhs: _Side, rhs: _Side) -> Spans:
    """Join the dimensions that the operands share, and return the product's axes."""
    spans = list(lhs.value.spans)
    for ours, theirs in zip(lhs.contracted + lhs.batch, rhs.contracted + rhs.batch, strict=True):
        spans[ours] = joined(spans[ours], rhs.value.spans[theirs])
    return lhs.placed(tuple(spans), _take(rhs.value.spans, rhs.free))


def _with_data(op: Operation, weight: _Side, data: _Side, spans: Spans) -> Value:
    """A one-hot encoding looks up rows, and a router's gates blend matrices."""
    may_select = data.value.one_hot_along is not None or len(weight.free) > 1
    if may_select and len(data.contracted) == 1:
        dims = list(labels(_take(data.value.spans, data.contracted)))
        is_one_hot = data.value.one_hot_along in dims
        is_gates = any(dim.root.facts & {Fact.CHOSEN, Fact.SOFTMAX} for dim in dims)
        is_gates = is_gates and not op.history.last_products & ~op.evidence.gates
        if is_one_hot or (is_gates and len(weight.free) > 1 and op.makes_a_matrix):
            _note_batch_axes(weight)
            move = partial(weight.placed_beside, data)
            return look_up(op, weight.value, weight.contracted, move, spans)
    return _applied(op, weight, data, spans)


def _note_batch_axes(weight: _Side) -> None:
    """A weight that was chosen or scaled for each token has a batch axis, which is no stack."""
    for axis in weight.batch:
        if any(any(labels([view.spans[axis]])) for view in weight.value.views):
            note([weight.value.spans[axis]], Fact.BATCHED)


def _output_view(view: View, spans: Spans, product: int) -> View:
    """The view of a parameter in the output of a product, whose axes are `spans`."""
    outputs = {axis for origin in labels(spans) for axis in origin.axes} if view.pieces else ()
    pieces = tuple(piece for piece in view.pieces if piece.axis in outputs)
    return View(view.name, spans, product=product, pieces=pieces)


def _applied(op: Operation, weight: _Side, data: _Side, spans: Spans) -> Value:
    _note_batch_axes(weight)
    bit, outputs = op.new_product(), []
    for view in weight.value.views:
        op.use(view, How.CONTRACTED, sides=sides_of(view, weight.words), product=bit)
        outputs.append(_output_view(view, weight.placed_beside(data, view.spans), bit))
    features = tuple(labels(_take(weight.value.spans, weight.free)))
    return Value(Kind.ACTIVATION, spans, outputs_of=tuple(outputs), features=features)


def _of_two_weights(op: Operation, lhs: _Side, rhs: _Side, spans: Spans) -> Value:
    """They are the factors of one weight, unless one is a learnt input to the other."""
    if not lhs.free and not rhs.free:
        return reduced(op, spans)
    for side, other in (lhs, rhs), (rhs, lhs):
        if how := _as_input(side):
            for view in side.value.views:
                op.use(view, how, data=side.value)
            return _applied(op, other, side, spans)
    return Value(Kind.WEIGHT, spans, _as_factor(lhs, rhs) + _as_factor(rhs, lhs))


def _as_input(side: _Side) -> How | None:
    """A vector is no factor, and nor is an array that was repeated for each example."""
    if not side.free:
        return How.INPUT
    for axis in side.free:
        along = [view.spans[axis] for view in side.value.views if view.fate is None]
        if along and side.shape[axis] > 1 and not any(labels(along)):
            return How.JOINED
    return None


def _as_factor(side: _Side, other: _Side) -> tuple[View, ...]:
    cofactors = {view.name for view in other.value.views if view.rank > 1}
    views = []
    for view in side.value.views:
        inner = [axis for x in labels(_take(view.spans, side.contracted)) for axis in x.axes]
        label = Origin(tuple(inner), is_slowest=False, is_inner=True) if inner else None
        others = tuple((Span(label, other.shape[axis]),) for axis in other.free)
        spans = side.placed(view.spans, others)
        views.append(view._replace(spans=spans, cofactors=view.cofactors | cofactors))
    return tuple(views)


def conv_general_dilated(op: Operation) -> list[Value]:
    data, kernel = op.inputs
    numbers, groups = op.params["dimension_numbers"], op.params["feature_group_count"]
    if op.params["batch_group_count"] > 1 or (data.views and not kernel.views):
        return unknown(op)
    batch, channels, *positions = _take(data.spans, numbers.lhs_spec)
    outputs, inputs = _take(kernel.spans, numbers.rhs_spec[:2])
    note(positions, Fact.CONVOLVED)
    if groups == 1:
        joined(channels, inputs)
    elif len(outputs) > 1 and outputs[0].size == channels[0].size and groups % outputs[0].size == 0:
        # This is how vmap runs one convolution for each member of an ensemble.
        note([joined(outputs[:1], channels[:1])], Fact.BATCHED)
        joined(channels[1:], inputs)

    def placed(batch: Axis, outputs: Axis, positions: Spans) -> Spans:
        by_place = dict(zip(numbers.out_spec, (batch, outputs, *positions), strict=True))
        return _take(by_place, range(len(op.shape)))

    lengths = [op.shape[axis] for axis in numbers.out_spec]
    old_lengths = [op.shape_of(0)[axis] for axis in numbers.lhs_spec]
    spans = placed(batch, outputs, resized(tuple(positions), old_lengths[2:], lengths[2:]))
    if kernel.kind is not Kind.WEIGHT:
        return [Value(kind_of_data(op.inputs), spans)]

    for view in data.views:
        op.use(view, How.JOINED, data=data)
    bit, products = op.new_product(), []
    for view in kernel.views:
        _use_as_kernel(op, view, bit)
        own = placed(blank(lengths)[0], view.spans[numbers.rhs_spec[0]], blank(lengths[2:]))
        products.append(_output_view(view, own, bit))
    features = tuple(labels([outputs]))
    return [Value(Kind.ACTIVATION, spans, outputs_of=tuple(products), features=features)]


def _use_as_kernel(op: Operation, view: View, bit: int) -> None:
    """Note the use of a kernel. `vmap` and per-example kernels add groups that are not its own."""
    out_axis, groups = op.params["dimension_numbers"].rhs_spec[0], op.params["feature_group_count"]
    sides = sides_of(view, ["out" if axis == out_axis else "in" for axis in range(len(view.spans))])
    (origin, size), *faster = view.spans[out_axis]
    is_first_axis_inside = any(0 in x.axes and x.is_slowest for x in labels([tuple(faster)]))
    if origin and groups > 1 and op.step.is_under_vmap and is_first_axis_inside:
        # With a shared input, `vmap` puts the members of an ensemble inside each group.
        if not view.is_ensemble:
            view = view.with_fate(How.UNKNOWN)
    elif faster and groups % size == 0:
        shape = op.evidence.shapes[view.name]
        if origin is None:  # the kernel is repeated for each example
            groups //= size
        elif size == math.prod(shape[axis] for axis in origin.axes):
            sides |= {axis: {"stack"} for axis in origin.axes}
            groups //= size
    op.use(view, How.CONTRACTED, sides=sides, product=bit, groups=groups)


def _take(spans: Spans | dict[int, Axis], axes: Iterable[int]) -> Spans:
    return tuple([spans[axis] for axis in axes])


RULES = {
    "conv_general_dilated": conv_general_dilated,
    "dot_general": dot_general,
    "ragged_dot_general": ragged_dot_general,
}
