"""What the interpreter knows about an array, in place of its entries."""

import enum
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any, Literal, NamedTuple, TypeAlias

from .spans import Axis, Dim, Spans

Side: TypeAlias = Literal["in", "out", "stack"]


class Kind(enum.Enum):
    """What an array is computed from."""

    UNIFORM = enum.auto()  # a constant whose entries are all the same, such as a scalar
    CONSTANT = enum.auto()  # the batch, or anything else that depends on no parameter
    WEIGHT = enum.auto()  # it is computed from parameters, and has yet to meet the data
    ACTIVATION = enum.auto()  # it is computed from both parameters and data


class How(enum.Enum):
    """The ways in which a weight can meet the data."""

    CONTRACTED = enum.auto()  # in a matrix product or a convolution
    LOOKED_UP = enum.auto()
    ADDED = enum.auto()
    MULTIPLIED = enum.auto()
    SPREAD = enum.auto()  # multiplied by one number for each row, as a mask token is by its mask
    JOINED = enum.auto()  # concatenated with the data, or put in the place of some of it
    INPUT = enum.auto()  # as a vector that stands in for the data, such as a learnt first state
    OTHERWISE = enum.auto()  # in a way that is understood, but is none of these
    UNKNOWN = enum.auto()  # in a way that is not understood, so the parameter stays undeclared


class Pick(NamedTuple):
    """A choice among `size` entries, by an index that is computed from `sources`. See `History`."""

    size: int
    sources: int


class Piece(NamedTuple):
    """A range along one of a parameter's axes, as fractions of its length.

    Attributes:
        product: The product whose output was sliced, or 0 if the parameter itself was.
    """

    axis: int
    start: Fraction
    stop: Fraction
    product: int


class View(NamedTuple):
    """Where the axes of one parameter lie within an array that is computed from it.

    Attributes:
        name: The parameter's name.
        spans: The array's axes, where each span is labelled with its `Origin` in the parameter.
        overriding_use: What any later use counts as. It is `OTHERWISE` after a nonlinear function,
            and `UNKNOWN` after a primitive that has no rule.
        joined_by: How the parameter was combined with a weight of more axes. The gain of a weight
            norm, for example, is `MULTIPLIED` into its matrix.
        cofactors: The parameters that it was multiplied by to make one weight, as in `B @ A`.
        picks: The indices by which it was chosen from a stack.
        product: If the array is the output of a product with the parameter, the bit that stands
            for that product. See `History`.
        pieces: The ranges that it was sliced down to.
        is_ensemble: Whether the parameter's first axis runs over the members of an ensemble.
    """

    name: str
    spans: Spans
    overriding_use: How | None = None
    joined_by: How | None = None
    cofactors: frozenset[str] = frozenset()
    picks: tuple[Pick, ...] = ()
    product: int = 0
    pieces: tuple[Piece, ...] = ()
    is_ensemble: bool = False

    @property
    def axes(self) -> set[int]:
        """The parameter's axes that the array still has, other than that of an ensemble."""
        axes = set()
        for axis in self.spans:
            for origin, _ in axis:
                if origin:
                    axes.update(origin.axes)
        if self.is_ensemble:
            axes.discard(0)
        return axes

    @property
    def rank(self) -> int:
        return len(self.axes)

    def varies_along(self, axis: Axis) -> bool:
        """Whether one of the array's axes runs over several entries of the parameter."""
        return any(size > 1 and x and not self.axes.isdisjoint(x.axes) for x, size in axis)

    def counting_as(self, how: How) -> "View":
        """A view whose later uses count as `how`. Nothing makes an unknown use known again."""
        if self.overriding_use is How.UNKNOWN:
            return self
        return self._replace(overriding_use=how)


class Value(NamedTuple):
    """What is known about one array.

    Attributes:
        kind: What it is computed from.
        spans: Its axes, where each span is labelled with its `Dim`.
        views: If it is a weight, the parameters that it is made of.
        outputs_of: The matrices whose outputs it holds. To split the array is to split those.
        rows_of: The lookups whose rows it holds. Each is a `Usage`, which records what is done with
            the rows next.
        features: The output dimensions of the last layer that it went through.
        is_normalised: Whether it is a square root, or has been scaled by one, as in a norm layer.
        counts_along: If it is an `iota`, the dimension that it counts along.
        one_hot_along: If it is a one-hot encoding, the dimension of the classes.
    """

    kind: Kind
    spans: Spans
    views: tuple[View, ...] = ()
    outputs_of: tuple[View, ...] = ()
    rows_of: tuple[Any, ...] = ()
    features: tuple[Dim, ...] = ()
    is_normalised: bool = False
    counts_along: Dim | None = None
    one_hot_along: Dim | None = None

    def moved(self, move: Callable[[Spans], Spans]) -> "Value":
        """The same entries, after `move` has rearranged their axes."""
        views, outputs_of = _moved(self.views, move), _moved(self.outputs_of, move)
        return self._replace(spans=move(self.spans), views=views, outputs_of=outputs_of)


def _moved(views: tuple[View, ...], move: Callable[[Spans], Spans]) -> tuple[View, ...]:
    if not views:
        return ()
    return tuple([view._replace(spans=move(view.spans)) for view in views])


class History(NamedTuple):
    """What came before an array.

    Each attribute is a set, held as the bits of an integer, because every step takes their union.

    Attributes:
        products: The matrix products with a parameter that the array depends on.
        hidden: Those of them that a later one of them depends on.
        sources: If the array is an index, the integer arrays that it is computed from.
    """

    products: int = 0
    hidden: int = 0
    sources: int = 0

    @property
    def last_products(self) -> int:
        """The products that no other comes after, on the way to this array."""
        return self.products & ~self.hidden


def merged(histories: Iterable[History]) -> History:
    products = hidden = sources = 0
    for history in histories:
        products |= history.products
        hidden |= history.hidden
        sources |= history.sources
    return History(products, hidden, sources)


def kind_of_data(values: Iterable[Value]) -> Kind:
    """The kind of an array that is computed from these values, given that it is not a weight."""
    for value in values:
        if value.kind is Kind.ACTIVATION or value.kind is Kind.WEIGHT:
            return Kind.ACTIVATION
    return Kind.CONSTANT
