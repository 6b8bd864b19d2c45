"""The rules for matrix products and convolutions."""

import math
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from ..evidence import sides_of
from ..spans import Axis, Dim, Fact, Origin, Span, Spans, blank, joined, labels, note, resized
from ..values import How, Kind, Pick, Side, Value, View, kind_of_data
from .arithmetic import product_of
from .lookups import look_up
from .opaque import unknown
from .operation import Operation
from .reductions import reduced


class _Operand(NamedTuple):
    """One operand of a `dot_general`, and the part that each of its axes plays."""

    value: Value
    shape: tuple[int, ...]
    is_first: bool
    contracted: tuple[int, ...]
    batch: tuple[int, ...]
    free: tuple[int, ...]

    @property
    def sides(self) -> list[Side]:
        """What its axes are, if it is the matrix."""
        sides: list[Side] = ["stack"] * len(self.shape)
        for axis in self.contracted:
            sides[axis] = "in"
        for axis in self.free:
            sides[axis] = "out"
        return sides

    def placed(self, spans: Spans, others: Spans) -> Spans:
        """The product's axes, from this operand's and from the free ones of the other."""
        batch, free = _take(spans, self.batch), _take(spans, self.free)
        if self.is_first:
            return batch + free + others
        return batch + others + free

    def placed_beside(self, other: "_Operand", spans: Spans) -> Spans:
        """As `placed`, with nothing known about the other operand's axes."""
        return self.placed(spans, blank(other.shape[axis] for axis in other.free))


def dot_general(op: Operation) -> list[Value]:
    lhs, rhs = _operands(op, op.params["dimension_numbers"])
    spans = _lined_up(lhs, rhs)
    if not lhs.contracted:  # an outer product multiplies entry by entry
        left = lhs.value.moved(partial(lhs.placed_beside, rhs))
        right = rhs.value.moved(partial(rhs.placed_beside, lhs))
        return [product_of(op, [left, right])]

    if lhs.value.kind is rhs.value.kind is Kind.WEIGHT:
        return [_of_two_weights(op, lhs, rhs, spans)]
    if lhs.value.kind is Kind.WEIGHT:
        return [_with_data(op, lhs, rhs, spans)]
    if rhs.value.kind is Kind.WEIGHT:
        return [_with_data(op, rhs, lhs, spans)]
    for operand in lhs, rhs:
        note(_take(operand.value.spans, operand.batch), Fact.ATTENTION_HEADS)
    if lhs.value.kind is rhs.value.kind is Kind.ACTIVATION:
        for operand, other in (lhs, rhs), (rhs, lhs):
            if other.free and not operand.free:
                note(_take(operand.value.spans, operand.contracted), Fact.WEIGHTING)
        op.evidence.queries_and_keys |= op.history.last_products
    return [Value(kind_of_data(op.inputs), spans)]


def ragged_dot_general(op: Operation) -> list[Value]:
    numbers = op.params["ragged_dot_dimension_numbers"]
    lhs, rhs = _operands(op, numbers.dot_dimension_numbers)
    groups = tuple(numbers.rhs_group_dimensions)
    if not groups or lhs.value.kind is Kind.WEIGHT or rhs.value.kind is not Kind.WEIGHT:
        return unknown(op)
    pick = Pick(rhs.shape[groups[0]], op.history.sources)
    views = tuple(view._replace(picks=(*view.picks, pick)) for view in rhs.value.views)
    free = tuple(axis for axis in rhs.free if axis not in groups)
    rhs = rhs._replace(value=rhs.value._replace(views=views), free=free)
    return [_applied(op, rhs, lhs, _lined_up(lhs, rhs))]


def _operands(op: Operation, numbers: tuple) -> tuple[_Operand, _Operand]:
    all_contracted, all_batch = numbers

    def operand(position: int) -> _Operand:
        contracted, batch = tuple(all_contracted[position]), tuple(all_batch[position])
        shape = op.shape_of(position)
        free = tuple([axis for axis in range(len(shape)) if axis not in contracted + batch])
        return _Operand(op.inputs[position], shape, position == 0, contracted, batch, free)

    return operand(0), operand(1)


def _lined_up(lhs: _Operand, rhs: _Operand) -> Spans:
    """Join the dimensions that the operands share, and return the product's axes."""
    spans = list(lhs.value.spans)
    for ours, theirs in zip(lhs.contracted + lhs.batch, rhs.contracted + rhs.batch, strict=True):
        spans[ours] = joined(spans[ours], rhs.value.spans[theirs])
    return lhs.placed(tuple(spans), _take(rhs.value.spans, rhs.free))


def _with_data(op: Operation, weight: _Operand, data: _Operand, spans: Spans) -> Value:
    """A weight times data. With a one-hot encoding or a router's gates, that is a lookup."""
    may_select = data.value.one_hot_along is not None or len(weight.free) > 1
    if may_select and len(data.contracted) == 1:
        dims = labels(_take(data.value.spans, data.contracted))
        is_one_hot = data.value.one_hot_along in dims
        if is_one_hot or (len(weight.free) > 1 and _blends_matrices(op, dims)):
            _note_batch_axes(weight)
            move = partial(weight.placed_beside, data)
            return look_up(op, weight.value, weight.contracted, move, spans)
    return _applied(op, weight, data, spans)


def _blends_matrices(op: Operation, contracted: list[Dim]) -> bool:
    """Whether the data are a router's gates, which blend a stack of matrices into one."""
    is_scored = any(dim.root.facts & {Fact.CHOSEN, Fact.SOFTMAX} for dim in contracted)
    comes_from_gates = not op.history.last_products & ~op.evidence.gates
    return is_scored and comes_from_gates and op.makes_a_matrix


def _note_batch_axes(weight: _Operand) -> None:
    """Record the batch axes, except those of a weight that was picked or scaled for each token."""
    for axis in weight.batch:
        if any(labels([view.spans[axis]]) for view in weight.value.views):
            note([weight.value.spans[axis]], Fact.BATCHED)


def _output_view(view: View, spans: Spans, product: int) -> View:
    """The view of a parameter in the output of a product, whose axes are `spans`."""
    if not view.pieces:
        return View(view.name, spans, product=product)
    outputs = {axis for origin in labels(spans) for axis in origin.axes}
    pieces = tuple(piece for piece in view.pieces if piece.axis in outputs)
    return View(view.name, spans, product=product, pieces=pieces)


def _applied(op: Operation, weight: _Operand, data: _Operand, spans: Spans) -> Value:
    """The output of a layer, in which `weight` is the matrix."""
    _note_batch_axes(weight)
    bit, outputs = op.note_product(), []
    for view in weight.value.views:
        op.note_use(view, How.CONTRACTED, sides=sides_of(view, weight.sides), product=bit)
        outputs.append(_output_view(view, weight.placed_beside(data, view.spans), bit))
    features = tuple(labels(_take(weight.value.spans, weight.free)))
    return Value(Kind.ACTIVATION, spans, outputs_of=tuple(outputs), features=features)


def _of_two_weights(op: Operation, lhs: _Operand, rhs: _Operand, spans: Spans) -> Value:
    """Two weights are the factors of one, unless one is a learnt input to the other."""
    if not lhs.free and not rhs.free:
        return reduced(op, spans)
    for operand, other in (lhs, rhs), (rhs, lhs):
        if how := _as_input(operand):
            for view in operand.value.views:
                op.note_use(view, how, data=operand.value)
            return _applied(op, other, operand, spans)
    return Value(Kind.WEIGHT, spans, _as_factor(lhs, rhs) + _as_factor(rhs, lhs))


def _as_input(operand: _Operand) -> How | None:
    """How a weight is an input, if it is one: as a vector, or repeated for each example."""
    if not operand.free:
        return How.INPUT
    for axis in operand.free:
        along = [view.spans[axis] for view in operand.value.views if view.overriding_use is None]
        if along and operand.shape[axis] > 1 and not labels(along):
            return How.JOINED
    return None


def _as_factor(operand: _Operand, other: _Operand) -> tuple[View, ...]:
    """The views of one factor in the product of two weights."""
    cofactors = {view.name for view in other.value.views if view.rank > 1}
    views = []
    for view in operand.value.views:
        inner = [axis for x in labels(_take(view.spans, operand.contracted)) for axis in x.axes]
        label = Origin(tuple(inner), is_slowest=False, is_inner=True) if inner else None
        others = tuple((Span(label, other.shape[axis]),) for axis in other.free)
        spans = operand.placed(view.spans, others)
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
        op.note_use(view, How.JOINED, data=data)
    bit, products = op.note_product(), []
    for view in kernel.views:
        _use_as_kernel(op, view, bit)
        own = placed(blank(lengths)[0], view.spans[numbers.rhs_spec[0]], blank(lengths[2:]))
        products.append(_output_view(view, own, bit))
    features = tuple(labels([outputs]))
    return [Value(Kind.ACTIVATION, spans, outputs_of=tuple(products), features=features)]


def _use_as_kernel(op: Operation, view: View, bit: int) -> None:
    """Record the use of a kernel, without the groups that `vmap` or a batch has added."""
    out_axis, groups = op.params["dimension_numbers"].rhs_spec[0], op.params["feature_group_count"]
    kernel_sides: list[Side] = ["in"] * len(view.spans)
    kernel_sides[out_axis] = "out"
    sides = sides_of(view, kernel_sides)
    (origin, size), *faster = view.spans[out_axis]
    is_first_axis_inside = any(0 in x.axes and x.is_slowest for x in labels([tuple(faster)]))
    if origin and groups > 1 and op.step.is_under_vmap and is_first_axis_inside:
        # With a shared input, `vmap` puts the members of an ensemble inside each group.
        if not view.is_ensemble:
            view = view.counting_as(How.UNKNOWN)
    elif faster and groups % size == 0:
        shape = op.evidence.shapes[view.name]
        if origin is None:  # the kernel is repeated for each example
            groups //= size
        elif size == math.prod(shape[axis] for axis in origin.axes):
            for axis in origin.axes:
                sides[axis] = {"stack"}
            groups //= size
    op.note_use(view, How.CONTRACTED, sides=sides, product=bit, groups=groups)


def _take(spans: Spans | dict[int, Axis], axes: Iterable[int]) -> Spans:
    return tuple([spans[axis] for axis in axes])


RULES = {
    "conv_general_dilated": conv_general_dilated,
    "dot_general": dot_general,
    "ragged_dot_general": ragged_dot_general,
}
