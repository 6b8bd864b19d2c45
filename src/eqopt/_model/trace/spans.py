"""Follow the axes of an array through broadcasts and reshapes.

A reshape may merge several axes into one, so each axis is held as a sequence of *spans*. After
`(heads, size)` is flattened, for example, the one axis has a span for the heads and one for the
size. The span whose index changes slowest comes first.

Each span has a label. In a `Value` that is a `Dim`, which says what the span runs over. In a `View`
it is an `Origin`, which says which axes of the parameter it came from.
"""

import collections
import enum
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias


class Fact(enum.Enum):
    """Something that the computation does with a dimension."""

    BATCHED = enum.auto()  # it is a batch axis of a product with a parameter
    CHOSEN = enum.auto()  # a `top_k` or an `argmax` chooses among its entries
    SOFTMAX = enum.auto()  # a softmax is taken over it
    GATED = enum.auto()  # each of its entries has a block of features, which one number scales
    ATTENTION_HEADS = enum.auto()  # like those, it is reshaped, or is a batch axis between data
    WEIGHTING = enum.auto()  # each of its entries may be a factor on a vector of activations
    CONVOLVED = enum.auto()  # a convolution slides along it
    LOST = enum.auto()  # it went into a primitive that has no rule


class Dim:
    """A dimension of the model, such as its width or its vocabulary.

    Two axes have the same dimension if the computation lines them up, as a sum does. This is a
    union-find structure: `join` merges two dimensions, and their `root` holds the attributes.

    Attributes:
        facts: What the computation does with it.
        wholes: The dimensions that a reshape cut this one from, as heads are cut from the width.
    """

    __slots__ = ("_parent", "facts", "wholes")

    def __init__(self, wholes: Iterable["Dim"] = ()):
        self._parent = self
        self.facts: set[Fact] = set()
        self.wholes = set(wholes)

    @property
    def root(self) -> "Dim":
        dim = self
        while dim._parent is not dim:
            dim._parent = dim._parent._parent
            dim = dim._parent
        return dim

    def join(self, other: "Dim") -> None:
        root, joining = self.root, other.root
        if len(joining.wholes) > len(root.wholes):
            root, joining = joining, root  # so that the smaller set is the one that is copied
        if joining is root:
            return
        joining._parent = root
        root.facts |= joining.facts
        root.wholes |= joining.wholes

    def part(self, is_slowest: bool) -> "Dim":
        """The label of one of the two spans that a reshape cuts this one into."""
        return Dim([self])


class Origin(NamedTuple):
    """The axes of a parameter that a span stands for.

    Attributes:
        is_slowest: Whether a range of the span is one contiguous range of the parameter's axis.
        is_inner: Whether these axes were contracted in a product of two weights. They then stand
            in for the free axes of the other factor. In `B @ A`, the outputs of `A` stand in for
            those of the product.
    """

    axes: tuple[int, ...]
    is_slowest: bool = True
    is_inner: bool = False

    def part(self, is_slowest: bool) -> "Origin":
        return self._replace(is_slowest=self.is_slowest and is_slowest)


class Span(NamedTuple):
    label: Any  # None if nothing is known, as along a broadcast
    size: int


Axis: TypeAlias = tuple[Span, ...]
Spans: TypeAlias = tuple[Axis, ...]
"""The axes of one array."""


def blank(shape: Iterable[int]) -> Spans:
    """Axes about which nothing is known."""
    return tuple(map(_blank_axis, shape))


@functools.lru_cache(maxsize=1024)
def _blank_axis(size: int) -> Axis:
    return (Span(None, size),)


def labels(axes: Iterable[Axis]) -> list[Any]:
    return [span.label for axis in axes for span in axis if span.label is not None]


def note(axes: Iterable[Axis], fact: Fact) -> None:
    """Record a fact about every dimension of these axes."""
    for dim in labels(axes):
        dim.root.facts.add(fact)


def broadcast(spans: Spans, old: Sequence[int], new: Sequence[int], places: Iterable[int]) -> Spans:
    """The axes after a broadcast, which puts the old ones at `places`."""
    result = list(blank(new))
    for axis, size, place in zip(spans, old, places, strict=True):
        if size == new[place]:
            result[place] = axis
    return tuple(result)


def resized(spans: Spans, old: Sequence[int], new: Sequence[int]) -> Spans:
    """The axes after some have changed their lengths, as in a slice, but not their meanings."""
    result = list(spans)
    for index, (before, after) in enumerate(zip(old, new, strict=True)):
        if before != after:
            label = spans[index][0].label if len(spans[index]) == 1 else None
            if isinstance(label, Origin):
                label = label.part(is_slowest=False)
            result[index] = (Span(label, after),)
    return tuple(result)


def reshaped(spans: Spans, shape: Sequence[int]) -> Spans:
    """The axes after a reshape. They are blank if its axes do not line up with the spans."""
    waiting = collections.deque(span for axis in spans for span in axis)
    result = []
    for size in shape:
        if size == 1 and waiting and waiting[0].size == 1:
            result.append((waiting.popleft(),))
        elif size == 1:
            result.append(_blank_axis(1))
        elif axis := _take(waiting, size):
            result.append(axis)
        else:
            return blank(shape)
    return tuple(result)


def _take(waiting: collections.deque[Span], size: int) -> Axis | None:
    """Remove the spans that make up the next axis. The last of them may have to be cut in two."""
    taken = []
    while size > 1:
        span = waiting.popleft()
        if span.size > size and span.size % size == 0:
            waiting.appendleft(_part(span, span.size // size, is_slowest=False))
            span = _part(span, size, is_slowest=True)
        if span.size == 0 or size % span.size:
            return None
        if span.size > 1:
            taken.append(span)
            size //= span.size
    return tuple(taken)


def _part(span: Span, size: int, is_slowest: bool) -> Span:
    if span.label is None:
        return Span(None, size)
    return Span(span.label.part(is_slowest), size)


def joined(first: Axis, second: Axis) -> Axis:
    """One axis for two that the computation lines up. Their dimensions become the same."""
    if first is second:
        return first
    if len(first) == len(second) == 1:
        ours, theirs = first[0].label, second[0].label
        if ours and theirs:
            ours.join(theirs)
        return first if ours else second
    if [span.size for span in first] != [span.size for span in second]:
        return first if labels([first]) else second
    return tuple(joined((a,), (b,))[0] for a, b in zip(first, second, strict=True))
