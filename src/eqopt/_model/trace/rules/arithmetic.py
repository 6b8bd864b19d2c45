"""The rules for primitives that combine arrays entry by entry, or concatenate them."""

import functools
from collections.abc import Sequence

from ..evidence import Strength
from ..spans import Spans, blank, broadcast, joined, labels, resized
from ..values import How, Kind, Value, View, kind_of_data
from .operation import Operation
from .patterns import is_modulated, is_spread, note_gates, note_rejoined, note_weighting


def add(op: Operation) -> list[Value]:
    return [combine(op, _aligned(op), [How.ADDED] * len(op.inputs))]


def complex_(op: Operation) -> list[Value]:
    """A rotary embedding may pair the halves of an output as real and imaginary parts."""
    note_rejoined(op, along=-1)
    return add(op)


def multiply(op: Operation) -> list[Value]:
    note_weighting(op)
    return [product_of(op, _aligned(op))]


def product_of(op: Operation, operands: Sequence[Value]) -> Value:
    note_gates(operands)
    return combine(op, operands, [How.MULTIPLIED] * len(operands))


def divide(op: Operation) -> list[Value]:
    return [combine(op, _aligned(op), [How.MULTIPLIED, How.OTHERWISE])]


def nonlinear(op: Operation) -> list[Value]:
    value, *others = op.inputs
    if not others and value.kind is not Kind.WEIGHT:
        return [
            Value(value.kind, value.spans, outputs_of=value.outputs_of, features=value.features)
        ]
    return [combine(op, _aligned(op), [How.OTHERWISE] * len(op.inputs))]


def root(op: Operation) -> list[Value]:
    """A square root is taken for the divisor of a norm layer."""
    (result,) = nonlinear(op)
    return [result._replace(is_normalised=result.kind is not Kind.UNIFORM)]


def power(op: Operation) -> list[Value]:
    """The value of a scalar exponent is not known, so the power may be a square root."""
    return root(op) if op.inputs[1].kind is Kind.UNIFORM else nonlinear(op)


def compare(op: Operation) -> list[Value]:
    """A mask that is made from a weight, as in `W * (abs(W) > limit)`, does not show its role."""
    (result,) = nonlinear(op)
    for view in result.views:
        op.note_use(view, How.OTHERWISE, Strength.PENALTY)
    return [result._replace(views=())]


def equal(op: Operation) -> list[Value]:
    """Indices that are compared with a range of numbers become a one-hot encoding."""
    (result,) = compare(op)
    for position, counter in enumerate(op.inputs):
        for axis, spans in enumerate(counter.spans):
            indices = op.shape_of(1 - position)
            is_broadcast = not indices or indices[axis] == 1
            if is_broadcast and counter.counts_along in labels([spans]):
                if op.is_routed:
                    op.note_expansion(spans)
                return [result._replace(one_hot_along=counter.counts_along)]
    return [result]


def select(op: Operation) -> list[Value]:
    """A choice among weights, or between a weight and a number, is still a weight."""
    condition, *cases = _aligned(op)
    kinds = {case.kind for case in cases}
    if Kind.WEIGHT in kinds and kinds <= {Kind.WEIGHT, Kind.UNIFORM}:
        operands = [x for x in (condition, *cases) if x.kind is Kind.WEIGHT]
        hows = [How.OTHERWISE if x is condition else How.JOINED for x in operands]
        return [combine(op, operands, hows)]
    return [combine(op, [condition, *cases], [How.OTHERWISE] + [How.JOINED] * len(cases))]


def concatenate(op: Operation) -> list[Value]:
    note_rejoined(op, along=op.params["dimension"])
    shared = set.intersection(*({view.product for view in x.outputs_of} for x in op.inputs))
    operands = []
    for value, node in zip(op.inputs, op.step.inputs, strict=True):
        value = value._replace(outputs_of=tuple(x for x in value.outputs_of if x.product in shared))
        operands.append(value.moved(functools.partial(resized, old=node.shape, new=op.shape)))
    return [combine(op, operands, [How.JOINED] * len(operands))]


def stack(op: Operation) -> list[Value]:
    note_rejoined(op)
    axis = op.params["axis"]

    def with_new_axis(spans: Spans) -> Spans:
        return (*spans[:axis], *blank([op.shape[axis]]), *spans[axis:])

    operands = [value.moved(with_new_axis) for value in op.inputs]
    return [combine(op, operands, [How.JOINED] * len(operands))]


def dynamic_update_slice(op: Operation) -> list[Value]:
    update = op.inputs[1].moved(lambda spans: resized(spans, op.shape_of(1), op.shape))
    return [combine(op, [op.inputs[0], update], [How.JOINED] * 2)]


def _aligned(op: Operation) -> list[Value]:
    """The inputs, broadcast to the shape of the output. Scalar constants stay as they are."""
    aligned = []
    for value, node in zip(op.inputs, op.step.inputs, strict=True):
        if node.shape != op.shape and (node.shape or value.kind is Kind.WEIGHT):
            places = range(len(node.shape))
            move = functools.partial(broadcast, old=node.shape, new=op.shape, places=places)
            value = value.moved(move)
        aligned.append(value)
    return aligned


def combine(op: Operation, operands: Sequence[Value], hows: Sequence[How]) -> Value:
    """Combine operands that have one shape or are scalars. `hows` says what is done with each."""
    spans = _shared_spans(op, operands)
    weights = [x for x in operands if x.kind is Kind.WEIGHT]
    data = [x for x in operands if x.kind is not Kind.WEIGHT and not _is_number(x)]
    if not weights and all(x.kind is Kind.UNIFORM for x in operands):
        return Value(Kind.UNIFORM, spans)
    if weights and (not data or _is_still_a_weight(op, weights, data, hows)):
        return Value(Kind.WEIGHT, spans, _combined_views(operands, hows))

    result = Value(
        kind_of_data(operands),
        spans,
        outputs_of=_common_outputs(op, data),
        features=next((x.features for x in reversed(data) if x.features), ()),
        is_normalised=How.MULTIPLIED in hows and any(x.is_normalised for x in data),
    )
    if len(data) == 1 and not weights:
        return result._replace(rows_of=data[0].rows_of)
    return _after_meeting(op, operands, hows, result)


def _shared_spans(op: Operation, operands: Sequence[Value]) -> Spans:
    """Join the dimensions of the operands, and return the axes of the result."""
    shaped = [operand.spans for operand in operands if operand.spans]
    if not shaped:
        return blank(op.shape)
    spans = shaped[0]
    for other in shaped[1:]:
        spans = tuple(map(joined, spans, other))
    return spans


def _after_meeting(
    op: Operation, operands: Sequence[Value], hows: Sequence[How], result: Value
) -> Value:
    """Record what this step does with each weight, and with the rows of each earlier lookup."""
    strength = _strength(op, operands)
    features, spread = result.features, []
    has_weight = any(x.kind is Kind.WEIGHT for x in operands)
    for operand, how in zip(operands, hows, strict=True):
        for view in operand.views:
            if is_spread(op, result):
                spread.append(op.note_use(view, How.SPREAD, strength, data=result))
                continue
            op.note_use(view, how, strength, data=result)
            if how is How.MULTIPLIED and result.is_normalised and view.rank > 1:
                features = tuple(op.evidence.dims[view.name])
        for lookup in operand.rows_of:
            if lookup.then is None and not (how is How.MULTIPLIED and _is_gated(op, result)):
                # `t * w + b` is a layer with one input, so `w` is not a token.
                is_layer = lookup.how is How.SPREAD and has_weight
                lookup.then = How.OTHERWISE if is_layer else how
                lookup.data = result
    if not spread and features is result.features:
        return result
    return result._replace(features=features, rows_of=tuple(spread))


def _strength(op: Operation, operands: Sequence[Value]) -> Strength:
    output = op.step.outputs[0]
    if is_modulated(op) and output in op.lookahead.is_only_squared:
        return Strength.DOUBTFUL  # StyleGAN2 takes the norm of a modulated kernel, to divide by it
    if any(x.kind is Kind.ACTIVATION for x in operands) or output in op.lookahead.meets_weight:
        return Strength.CERTAIN
    # A weight beside a constant may be a penalty such as (W - W0)**2, which leads into no layer.
    return Strength.DOUBTFUL


def _is_gated(op: Operation, result: Value) -> bool:
    """Whether whole rows are scaled by one number each, as a router's gates do to biases."""
    is_by_row = any(node.shape[-1:] in ((), (1,)) for node in op.step.inputs)
    return is_by_row and not result.is_normalised


def _is_number(value: Value) -> bool:
    return not value.spans and value.kind is not Kind.ACTIVATION


def _is_still_a_weight(
    op: Operation, weights: list[Value], data: list[Value], hows: Sequence[How]
) -> bool:
    """Whether a weight is only being scaled, masked, padded or shifted, before its real use."""
    is_matrix = any(view.rank > 1 for weight in weights for view in weight.views)
    if is_matrix and not any(x.spans for x in data):
        return True
    if is_matrix and is_modulated(op) and op.step.outputs[0] in op.lookahead.becomes_kernel:
        return True
    constants = {Kind.UNIFORM} if How.JOINED in hows else {Kind.UNIFORM, Kind.CONSTANT}
    if not all(x.kind in constants for x in data):
        return False
    if is_matrix:
        return op.makes_a_matrix
    # A vector that has yet to be repeated for each example has not met the data.
    is_repeated_later = op.step.outputs[0] in op.lookahead.is_only_broadcast
    is_ensemble = any(view.is_ensemble for weight in weights for view in weight.views)
    rank = len(op.shape) - 1 if is_ensemble else len(op.shape)
    return rank == 1 and (is_repeated_later or How.JOINED in hows)


def _combined_views(operands: Sequence[Value], hows: Sequence[How]) -> tuple[View, ...]:
    """The views of a weight that is made from these operands."""
    most_axes = max((view.rank for x in operands for view in x.views), default=0)
    views = []
    for operand, how in zip(operands, hows, strict=True):
        for view in operand.views:
            if how is How.OTHERWISE:
                view = view.counting_as(how)
            elif view.joined_by is None and view.rank < most_axes:
                view = view._replace(joined_by=how)
            views.append(view)
    # `W * sigmoid(W)` is a nonlinear function of W, though one of its factors is not.
    changed = {view.name for view in views if view.overriding_use is not None}
    kept = [x for x in views if x.overriding_use is not None or x.name not in changed]
    return tuple(dict.fromkeys(kept))


def _common_outputs(op: Operation, data: list[Value]) -> tuple[View, ...]:
    """The matrices whose outputs the result holds.

    A sum of parallel products, as in an LSTM, holds the outputs of each of them. A residual stream
    holds those of none.
    """
    activations = [x for x in data if x.kind is Kind.ACTIVATION and x.spans and not x.rows_of]
    if not all(x.outputs_of for x in activations):
        return ()
    views = dict.fromkeys(view for x in activations for view in x.outputs_of)
    if any(view.product & op.history.hidden for view in views):
        return ()
    return tuple(views)


_NONLINEAR = """
    abs acos acosh and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp cos cosh
    digamma erf erf_inv erfc exp exp2 expm1 floor igamma igammac integer_pow
    lgamma log log1p logistic max min nextafter not or rem round shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh square tan tanh xor
"""

RULES = {
    **dict.fromkeys(_NONLINEAR.split(), nonlinear),
    **dict.fromkeys(("add", "add_any", "sub"), add),
    **dict.fromkeys(("ge", "gt", "is_finite", "le", "lt", "ne"), compare),
    **dict.fromkeys(("rsqrt", "sqrt"), root),
    "complex": complex_,
    "concatenate": concatenate,
    "div": divide,
    "dynamic_update_slice": dynamic_update_slice,
    "eq": equal,
    "mul": multiply,
    "neg": multiply,
    "pow": power,
    "select_n": select,
    "stack": stack,
}
