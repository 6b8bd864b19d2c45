"""What the interpreter knows of an array, in place of its entries."""

import enum
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any, NamedTuple

from .spans import Axis, Dim, Spans


class Kind(enum.Enum):
    UNIFORM = enum.auto()  # a constant whose entries are all the same, such as a scalar
    CONSTANT = enum.auto()  # the batch, or anything else that depends on no parameter
    WEIGHT = enum.auto()  # computed from parameters, and yet to meet the data
    ACTIVATION = enum.auto()  # computed from both


class How(enum.Enum):
    """The ways in which a weight can meet the data."""

    CONTRACTED = enum.auto()
    LOOKED_UP = enum.auto()
    ADDED = enum.auto()
    MULTIPLIED = enum.auto()
    SPREAD = enum.auto()  # multiplied by one number for each row, as a mask token is by its mask
    JOINED = enum.auto()
    INPUT = enum.auto()  # a vector that stands in for the data, such as a learnt first state
    OTHERWISE = enum.auto()
    UNKNOWN = enum.auto()


class Pick(NamedTuple):
    """A choice among `size` entries, by an index that derives from `sources`. See `History`."""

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
    """Where the axes of one parameter lie within an array.

    Attributes:
        spans: The array's axes, labelled with the `Origin` of each span.
        fate: `OTHERWISE` after a nonlinear function, and `UNKNOWN` after a primitive that has no
            rule. It stands for any later use.
        joined_by: How it was combined with a weight of more axes, as the gain of a weight norm is.
        cofactors: The parameters that it was multiplied by, to make one weight.
        picks: The indices by which it was chosen from a stack.
        product: In a view of a product's output: the bit of that product. See `History`.
        pieces: The ranges that it was sliced down to.
        is_ensemble: The parameter's first axis runs over the members of an ensemble.
    """

    name: str
    spans: Spans
    fate: How | None = None
    joined_by: How | None = None
    cofactors: frozenset[str] = frozenset()
    picks: tuple[Pick, ...] = ()
    product: int = 0
    pieces: tuple[Piece, ...] = ()
    is_ensemble: bool = False

    @property
    def axes(self) -> set[int]:
        """The axes of one member's parameter that the array still has."""
        axes = {i for axis in self.spans for origin, _ in axis if origin for i in origin.axes}
        return axes - {0} if self.is_ensemble else axes

    @property
    def rank(self) -> int:
        return len(self.axes)

    def varies_along(self, axis: Axis) -> bool:
        """Whether one of its `spans` holds several entries of one member's parameter."""
        return any(size > 1 and x and not self.axes.isdisjoint(x.axes) for x, size in axis)

    def with_fate(self, fate: How) -> "View":
        return self if self.fate is How.UNKNOWN else self._replace(fate=fate)


class Value(NamedTuple):
    """An array.

    Attributes:
        spans: Its axes, labelled with the `Dim` of each span.
        views: For a weight: the parameters that it is made of.
        outputs_of: The matrices whose outputs it holds. A split of it is a split of those.
        rows_of: The lookups whose rows it holds, as `Use`s that have yet to learn what comes next.
        features: The output dimensions of the last layer that it passed.
        is_normalised: It has been divided by a square root, or is that root.
        counts_along: For an `iota`, its dimension.
        one_hot_along: For a one-hot encoding, its dimension.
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
        """The same entries, with their axes arranged anew."""

        views = tuple([view._replace(spans=move(view.spans)) for view in self.views])
        outputs_of = tuple([view._replace(spans=move(view.spans)) for view in self.outputs_of])
        return self._replace(spans=move(self.spans), views=views, outputs_of=outputs_of)


class History(NamedTuple):
    """What an array is computed from. Each attribute is a set, held as the bits of an integer.

    Attributes:
        products: The matrix products with a parameter that came before it.
        hidden: Those of them that came before another. The rest are the last ones.
        sources: For an index, the integer arrays that it derives from.
    """

    products: int = 0
    hidden: int = 0
    sources: int = 0

    @property
    def last_products(self) -> int:
        return self.products & ~self.hidden


def merged(histories: Iterable[History]) -> History:
    products = hidden = sources = 0
    for history in histories:
        products |= history.products
        hidden |= history.hidden
        sources |= history.sources
    return History(products, hidden, sources)


def kind_of_data(values: Iterable[Value]) -> Kind:
    """The kind of what is computed from these values, if it is no weight."""
    is_constant = all(x.kind in (Kind.UNIFORM, Kind.CONSTANT) for x in values)
    return Kind.CONSTANT if is_constant else Kind.ACTIVATION
