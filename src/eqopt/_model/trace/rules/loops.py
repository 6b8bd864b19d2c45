"""The steps that stand for `scan` and `while_loop`. See `graph.py`."""

from ..evidence import Operation
from ..spans import blank, joined
from ..values import How, Kind, Value, merged
from .moves import without_axes


def loop_slice(op: Operation) -> list[Value]:
    """A parameter's axis that is sliced away is one of its stack axes."""
    _add_source(op)
    return [without_axes(op.inputs[0], (0,))]


def loop_carry(op: Operation) -> list[Value]:
    (start,) = op.inputs
    for view in start.views:
        # A vector is a first state. A matrix may be that too, or a weight that the loop changes.
        op.use(view, How.UNKNOWN if view.rank > 1 else How.OTHERWISE)
    _add_source(op)
    # The carry gets a bit like a product's, to tell later whether the body applies a matrix to it.
    bit = op.evidence.new_bit("products")
    op.history = op.history._replace(products=op.history.products | bit)
    return [Value(Kind.ACTIVATION, start.spans)]


def loop_result(op: Operation) -> list[Value]:
    ends = {}
    for carry in op.params["carries"]:
        if carry in op.values and carry.next_value in op.values:
            ends[carry] = op.histories[carry.next_value]
            for axes in zip(op.values[carry].spans, op.values[carry.next_value].spans, strict=True):
                joined(*axes)

    # A product that feeds another in the next round is not the last.
    hidden_in_body, hidden = merged(ends.values()).hidden, op.history.hidden
    for carry, end in ends.items():
        own_bit = 1 << (op.histories[carry].products.bit_length() - 1)
        if own_bit & hidden_in_body:
            hidden |= end.products
    op.history = op.history._replace(hidden=hidden)

    (result,) = op.inputs
    rounds = blank(op.shape[: len(op.shape) - len(op.shape_of(0))])
    if rounds:
        return [result.moved(lambda spans: rounds + spans)]
    return [result._replace(outputs_of=())]


def _add_source(op: Operation) -> None:
    """It changes from round to round, so as an index it is like no other."""
    op.history = op.history._replace(sources=op.history.sources | op.evidence.new_bit("sources"))


RULES = {"loop_carry": loop_carry, "loop_result": loop_result, "loop_slice": loop_slice}
