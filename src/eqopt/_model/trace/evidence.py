"""The record that the rules keep as they go through a graph."""

import collections
import dataclasses
import enum
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from .graph import Node, Step
from .spans import Dim, labels
from .values import History, How, Side, Value, View


class Strength(enum.IntEnum):
    """How much a use shows. Only the strongest uses of a parameter count."""

    PENALTY = enum.auto()  # the parameter never meets the data
    DOUBTFUL = enum.auto()  # it meets what may be a mere constant, or gets no gradient there
    CERTAIN = enum.auto()


@dataclasses.dataclass(eq=False, slots=True)
class Usage:
    """One step at which a parameter meets the data.

    Attributes:
        sides: For a product or a lookup, whether each axis of the parameter is `in`, `out` or
            `stack`. A reshape may have put one axis on several sides.
        data: The result of adding the parameter to the data, or of multiplying it in.
        product: For a matrix product, the bit that stands for it. See `History`.
        groups: For a convolution, its number of groups.
        then: For a lookup or a `SPREAD`, how its rows are next combined with `data`.
        precedes_layer: For a lookup, whether some later matrix is applied to its rows.
    """

    step: Step
    view: View
    how: How
    strength: Strength
    sides: dict[int, set[Side]] = dataclasses.field(default_factory=dict)
    data: Value | None = None
    product: int = 0
    groups: int | None = None
    then: How | None = None
    precedes_layer: bool = True


class Expansion(NamedTuple):
    """A dense axis that a scatter or a one-hot encoding makes from the indices of a `top_k`.

    Attributes:
        dim: The dimension of that axis.
        products: The last matrix products before it. See `History`.
    """

    dim: Dim
    products: int


class Evidence:
    """Everything that the rules have recorded about one graph.

    The attributes from `heads` on are sets of bits, as in a `History`.

    Attributes:
        shapes: The shape of each parameter.
        dims: The dimension of each axis of each parameter.
        values: What is known about each array of the graph.
        histories: What came before each array.
        uses: The uses of each parameter.
        cuts: For a parameter and an axis, the ranges that were sliced from it or from its output.
        rejoined: The keys of `cuts` whose ranges became one array again, as rotary halves do.
        ranked: The dimensions whose entries were sorted, or chosen among.
        expansions: The places where the indices of a `top_k` or an `argmax` are made dense.
        heads: The last products before the function's results.
        routers: The last products before a `top_k` or an `argmax` whose choice a later product
            depends on. They may be routers.
        gates: The last products before any `top_k`, `argmax` or softmax.
        queries_and_keys: The last products before a product of two activations.
        choices: The indices that a `top_k` or an `argmax` returns.
    """

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]):
        self.shapes = shapes
        self.dims = {name: [Dim() for _ in shape] for name, shape in shapes.items()}
        self.values: dict[Node, Value] = {}
        self.histories: dict[Node, History] = {}
        self.uses: dict[str, list[Usage]] = collections.defaultdict(list)
        self.cuts: dict[tuple[str, int], set[tuple[Fraction, Fraction]]] = {}
        self.rejoined: set[tuple[str, int]] = set()
        self.ranked: list[Dim] = []
        self.expansions: list[Expansion] = []
        self.heads = self.routers = self.gates = self.queries_and_keys = self.choices = 0
        self._last_product = self._last_source = 1

    def new_product(self) -> int:
        """A new bit for the `products` of a `History`."""
        self._last_product <<= 1
        return self._last_product

    def new_source(self) -> int:
        """A new bit for the `sources` of a `History`."""
        self._last_source <<= 1
        return self._last_source


def sides_of(view: View, sides: Sequence[Side]) -> dict[int, set[Side]]:
    """Turn a side for each axis of an array into the sides of each axis of its parameter."""
    found: dict[int, set[Side]] = {}
    for axis, side in zip(view.spans, sides, strict=True):
        for origin in labels([axis]):
            for own_axis in origin.axes:
                found.setdefault(own_axis, set()).add(side)
    return found
