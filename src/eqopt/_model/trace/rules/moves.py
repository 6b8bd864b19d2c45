"""The rules for primitives that rearrange or slice an array, without changing its entries."""

import itertools
import math
from fractions import Fraction
from functools import partial

import jax.numpy as jnp

from ..spans import Dim, Fact, Span, Spans, blank, broadcast, note, reshaped, resized
from ..values import How, Kind, Piece, Value, View
from .opaque import unknown
from .operation import Operation


def identity(op: Operation) -> list[Value]:
    if any(a.shape != b.shape for a, b in zip(op.step.inputs, op.step.outputs, strict=False)):
        return unknown(op)  # under vmap, a collective may be a sum over an axis
    return op.inputs[: len(op.step.outputs)]


def cast(op: Operation) -> list[Value]:
    """A cast to integers is a nonlinear function. Any other cast changes nothing."""
    (value,) = op.inputs
    if value.views and not jnp.issubdtype(op.params["new_dtype"], jnp.inexact):
        return [value._replace(views=tuple(x.counting_as(How.OTHERWISE) for x in value.views))]
    return [value]


def stop_gradient(op: Operation) -> list[Value]:
    """What follows does not show how a parameter learns, as in `W + stop_gradient(q - W)`."""
    return [op.inputs[0]._replace(views=())]


def iota(op: Operation) -> list[Value]:
    spans, axis, dim = list(blank(op.shape)), op.params["dimension"], Dim()
    spans[axis] = (Span(dim, op.shape[axis]),)
    return [Value(Kind.CONSTANT, tuple(spans), counts_along=dim)]


def transpose(op: Operation) -> list[Value]:
    return [_permuted(op.inputs[0], op.params["permutation"])]


def _permuted(value: Value, order: tuple[int, ...]) -> Value:
    return value.moved(lambda spans: tuple(spans[axis] for axis in order))


def reshape(op: Operation) -> list[Value]:
    value = op.inputs[0]
    if op.params.get("dimensions") is not None:
        value = _permuted(value, op.params["dimensions"])
    value = value.moved(lambda spans: reshaped(spans, op.shape))
    note(set(op.inputs[0].spans) - set(value.spans), Fact.ATTENTION_HEADS)
    views = list(value.views)
    for index, before in enumerate(op.inputs[0].views):
        if before.axes and not views[index].axes and math.prod(op.shape) > 1:
            views[index] = views[index].counting_as(How.UNKNOWN)  # its axes were lost
    return [value._replace(views=tuple(views))]


def squeeze(op: Operation) -> list[Value]:
    return [without_axes(op.inputs[0], op.params["dimensions"])]


def without_axes(value: Value, axes: tuple[int, ...]) -> Value:
    return value.moved(lambda spans: tuple(x for i, x in enumerate(spans) if i not in axes))


def broadcast_in_dim(op: Operation) -> list[Value]:
    places = op.params["broadcast_dimensions"]
    return [op.inputs[0].moved(lambda x: broadcast(x, op.shape_of(0), op.shape, places))]


def tile(op: Operation) -> list[Value]:
    def tiled(spans: Spans) -> Spans:
        pairs = zip(spans, op.params["reps"], strict=True)
        return tuple(axis if count == 1 else (Span(None, count), *axis) for axis, count in pairs)

    return [op.inputs[0].moved(tiled)]


def same_axes(op: Operation) -> list[Value]:
    """Each axis keeps its meaning, but not its length or its order."""
    value = op.inputs[0]._replace(outputs_of=())
    return [value.moved(lambda spans: resized(spans, op.shape_of(0), op.shape))]


def slice_(op: Operation) -> list[Value]:
    if any(stride != 1 for stride in op.params["strides"] or ()):
        return same_axes(op)
    starts, stops = op.params["start_indices"], op.params["limit_indices"]
    value = op.inputs[0]
    for axis, (start, stop) in enumerate(zip(starts, stops, strict=True)):
        value = _cut(op, value, axis, start, stop)
    return [value.moved(lambda spans: resized(spans, op.shape_of(0), op.shape))]


def split(op: Operation) -> list[Value]:
    edges = itertools.accumulate(map(int, op.params["sizes"]), initial=0)
    results = []
    for (start, stop), node in zip(itertools.pairwise(edges), op.step.outputs, strict=True):
        value = _cut(op, op.inputs[0], op.params["axis"], start, stop)
        results.append(value.moved(partial(resized, old=op.shape_of(0), new=node.shape)))
    return results


def unstack(op: Operation) -> list[Value]:
    axis, count = op.params["axis"], len(op.step.outputs)
    return [without_axes(_cut(op, op.inputs[0], axis, i, i + 1), (axis,)) for i in range(count)]


def _cut(op: Operation, value: Value, axis: int, start: int, stop: int) -> Value:
    """Record which piece of a parameter's axis this range of the input's axis stands for."""
    size = op.shape_of(0)[axis]
    if stop - start == size:
        return value
    if start == size - 1 and value.kind is Kind.ACTIVATION:
        note([value.spans[axis]], Fact.WEIGHTING)  # a loop over experts ends with the last gate

    def noted(view: View) -> View:
        (origin, _), *faster = view.spans[axis]
        if origin is None or not origin.is_slowest or faster:
            return view
        piece = Piece(origin.axes[0], Fraction(start, size), Fraction(stop, size), view.product)
        op.evidence.cuts.setdefault((view.name, piece.axis), set()).add((piece.start, piece.stop))
        return view._replace(pieces=(*view.pieces, piece))

    views, outputs_of = tuple(map(noted, value.views)), tuple(map(noted, value.outputs_of))
    return value._replace(views=views, outputs_of=outputs_of)


_IDENTITIES = """
    conj copy device_put layout_constraint mesh_cast name optimization_barrier pvary real imag
    pcast psum psum_invariant reduce_precision reshard sharding_constraint
"""

RULES = {
    **dict.fromkeys(_IDENTITIES.split(), identity),
    **dict.fromkeys(("pad", "resize", "rev"), same_axes),
    "broadcast_in_dim": broadcast_in_dim,
    "convert_element_type": cast,
    "iota": iota,
    "reshape": reshape,
    "slice": slice_,
    "split": split,
    "squeeze": squeeze,
    "stop_gradient": stop_gradient,
    "tile": tile,
    "transpose": transpose,
    "unstack": unstack,
}
