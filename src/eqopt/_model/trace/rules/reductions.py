"""The rules for primitives that mix the entries along an axis, such as sums and `top_k`."""

import functools

import jax.numpy as jnp

from ..evidence import Strength
from ..spans import Fact, Spans, labels, note, resized
from ..values import History, How, Kind, Value, kind_of_data
from .operation import Operation


def reduce(op: Operation) -> list[Value]:
    kept = (x for axis, x in enumerate(op.inputs[0].spans) if axis not in op.params["axes"])
    return [reduced(op, tuple(kept))]


def reduce_sum(op: Operation) -> list[Value]:
    """A sum of exponentials is the denominator of a softmax."""
    before = op.step.inputs[0].made_by
    if before is not None and before.name == "exp":
        note([op.inputs[0].spans[axis] for axis in op.params["axes"]], Fact.SOFTMAX)
        op.evidence.gates |= op.history.last_products
    return reduce(op)


def reduced(op: Operation, spans: Spans) -> Value:
    """The sum of a weight is a penalty or a norm, which shows little about its role."""
    if any(value.kind is not Kind.WEIGHT for value in op.inputs):
        return Value(kind_of_data(op.inputs), spans)
    for value in op.inputs:
        for view in value.views:
            op.note_use(view, How.OTHERWISE, Strength.PENALTY)
    return Value(Kind.WEIGHT, spans)


def mix(op: Operation) -> list[Value]:
    """Each output has the axes of the matching input, though their lengths may differ."""
    results = []
    for position, node in enumerate(op.step.outputs):
        value = op.inputs[min(position, len(op.inputs) - 1)]
        value = value.moved(functools.partial(resized, old=op.shape_of(0), new=node.shape))
        views = tuple(view.counting_as(How.OTHERWISE) for view in value.views)
        results.append(Value(value.kind, value.spans, views, features=value.features))
    return results


def sort(op: Operation) -> list[Value]:
    """An `argsort` of scores is a `top_k` that keeps them all. One of integers only reorders."""
    keys, *carried = (node.dtype for node in op.step.outputs)
    sorts_scores = jnp.issubdtype(keys, jnp.floating)
    carries_indices = any(jnp.issubdtype(dtype, jnp.integer) for dtype in carried)
    if sorts_scores and carries_indices:
        return _choose(op, op.params["dimension"])
    op.evidence.ranked += labels([op.inputs[0].spans[op.params["dimension"]]])
    return mix(op)


def top_k(op: Operation) -> list[Value]:
    return _choose(op, op.params.get("axis", op.params.get("reduction_dimension", -1)))


def _choose(op: Operation, axis: int) -> list[Value]:
    _note_choice(op, axis)
    # The k that were chosen are no longer the dimension that they were chosen from.
    return [x._replace(spans=_blank_along(x.spans, axis)) for x in mix(op)]


def argmax(op: Operation) -> list[Value]:
    _note_choice(op, op.params["axes"][0])
    return reduce(op)


def argmin(op: Operation) -> list[Value]:
    op.evidence.ranked += labels([op.inputs[0].spans[op.params["axes"][0]]])
    return reduce(op)


def _note_choice(op: Operation, axis: int) -> None:
    """Record a `top_k` or an `argmax`, whose indices become a new source."""
    evidence = op.evidence
    choice = evidence.new_source()
    note([op.inputs[0].spans[axis]], Fact.CHOSEN)
    evidence.ranked += labels([op.inputs[0].spans[axis]])
    # A choice that is only reported routes nothing, and nor does one among attention's scores.
    if not op.lookahead.precedes_product.isdisjoint(op.step.outputs):
        evidence.routers |= op.history.last_products & ~evidence.queries_and_keys
    evidence.gates |= op.history.last_products
    evidence.choices |= choice
    op.history = History(op.history.products, op.history.hidden, choice)


def _blank_along(spans: Spans, axis: int) -> Spans:
    result = list(spans)
    result[axis] = tuple(span._replace(label=None) for span in spans[axis])
    return tuple(result)


_REDUCTIONS = "reduce_and reduce_max reduce_min reduce_or reduce_prod"
_MIXES = """
    cumlogsumexp cummax cummin cumprod cumsum fft reduce_window reduce_window_max reduce_window_min
    reduce_window_sum
"""

RULES = {
    **dict.fromkeys(_REDUCTIONS.split(), reduce),
    **dict.fromkeys(_MIXES.split(), mix),
    **dict.fromkeys(("approx_top_k", "top_k"), top_k),
    "argmax": argmax,
    "argmin": argmin,
    "reduce_sum": reduce_sum,
    "sort": sort,
}
