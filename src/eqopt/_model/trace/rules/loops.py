"""The rules for the steps that stand for `scan` and `while_loop`. See `graph.py`."""

from ..spans import Fact, blank, joined, note
from ..values import How, Kind, Value, merged
from .moves import without_axes
from .operation import Operation


def loop_slice(op: Operation) -> list[Value]:
    """A parameter's axis that is sliced away is one of its stack axes."""
    _add_source(op)
    if op.inputs[0].kind is Kind.ACTIVATION:
        note(op.inputs[0].spans[:1], Fact.WEIGHTING)  # these may be gates, in a loop over experts
    return [without_axes(op.inputs[0], (0,))]


def loop_carry(op: Operation) -> list[Value]:
    """The carry of a loop counts as data, whatever it starts from."""
    (start,) = op.inputs
    for view in start.views:
        # A vector is an initial state. A matrix may be that too, or a weight that the loop changes.
        op.note_use(view, How.UNKNOWN if view.rank > 1 else How.OTHERWISE)
    _add_source(op)
    # The carry gets a bit like a product's, to tell later whether the body applies a matrix to it.
    bit = op.evidence.new_product()
    op.history = op.history._replace(products=op.history.products | bit)
    return [Value(Kind.ACTIVATION, start.spans)]


def loop_result(op: Operation) -> list[Value]:
    """An output of a loop. The body was read only once, so this adds what repeating it implies."""
    values, histories = op.evidence.values, op.evidence.histories
    ends = {}  # the history of each carry at the end of the body
    for carry in op.params["carries"]:
        if carry in values and carry.next_value in values:
            ends[carry] = histories[carry.next_value]
            for axes in zip(values[carry].spans, values[carry.next_value].spans, strict=True):
                joined(*axes)

    # A product that feeds another in the next iteration is not the last.
    hidden_in_body, hidden = merged(ends.values()).hidden, op.history.hidden
    for carry, end in ends.items():
        own_bit = 1 << (histories[carry].products.bit_length() - 1)  # the newest, from loop_carry
        if own_bit & hidden_in_body:
            hidden |= end.products
    op.history = op.history._replace(hidden=hidden)

    (result,) = op.inputs
    if len(op.shape) > len(op.shape_of(0)):  # `scan` stacks the results of its iterations
        return [result.moved(lambda spans: blank(op.shape[:1]) + spans)]
    return [result._replace(outputs_of=())]


def _add_source(op: Operation) -> None:
    """The array changes in each iteration, so as an index it is a new source."""
    op.history = op.history._replace(sources=op.history.sources | op.evidence.new_source())


RULES = {"loop_carry": loop_carry, "loop_result": loop_result, "loop_slice": loop_slice}
