"""The rules for steps that the interpreter does not look into."""

from ..spans import Fact, blank, note
from ..values import How, Kind, Value, View, kind_of_data
from .operation import Operation


def backward(op: Operation) -> list[Value]:
    """A backward pass uses the transpose of each weight, so only the forward pass is read."""
    return [Value(Kind.CONSTANT, blank(node.shape)) for node in op.step.outputs]


def unknown(op: Operation) -> list[Value]:
    """A primitive that has no rule of its own makes its weights undeclared."""
    views = [view for value in op.inputs for view in value.views]
    shapes = [node.shape for node in op.step.outputs]
    for value in op.inputs:
        note(value.spans, Fact.LOST)

    kinds = {value.kind for value in op.inputs}
    if Kind.WEIGHT in kinds and kinds <= {Kind.WEIGHT, Kind.UNIFORM}:
        # It may be part of a penalty, so it counts only if its result meets the data.
        names = dict.fromkeys(view.name for view in views)
        return [_made_from(list(names), shape) for shape in shapes]

    for view in views:
        op.note_use(view, How.UNKNOWN)
    if any(view.rank > 1 for view in views):
        op.note_product()  # it may be the head, so no matrix before it may be taken for that
    return [Value(kind_of_data(op.inputs), blank(shape)) for shape in shapes]


def _made_from(names: list[str], shape: tuple[int, ...]) -> Value:
    views = tuple(View(name, blank(shape), overriding_use=How.UNKNOWN) for name in names)
    return Value(Kind.WEIGHT, blank(shape), views)
