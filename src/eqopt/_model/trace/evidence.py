"""What the rules note as they go, and what each of them is given."""

import collections
import dataclasses
import enum
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from .graph import Node, Step
from .outlook import Outlook
from .spans import Axis, Dim, Fact, labels, note
from .values import History, How, Value, View, merged


class Strength(enum.IntEnum):
    """Only the strongest uses of a parameter count."""

    PENALTY = enum.auto()  # it never meets the data
    DOUBTFUL = enum.auto()  # it meets what may be a mere constant, or gets no gradient there
    CERTAIN = enum.auto()


@dataclasses.dataclass(eq=False)
class Use:
    """One place where a parameter meets the data.

    Attributes:
        sides: For each of the parameter's axes, what a product or a lookup makes of it: `in`,
            `out` or `stack`.
        data: What it is added to, or multiplied into.
        product: The bit of the matrix product. See `History`.
        groups: For a convolution, its number of groups.
        then: For a lookup or a `SPREAD`: how its rows are next combined with `data`.
        precedes_layer: For a lookup: whether any matrix is applied to what comes of its rows.
    """

    step: Step
    view: View
    how: How
    strength: Strength
    sides: dict[int, set[str]] = dataclasses.field(default_factory=dict)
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
    """All that has been noted of one graph.

    Attributes:
        shapes: Those of the parameters.
        dims: The dimension of each axis of each parameter.
        values: What is known of each array of the graph.
        uses: By parameter.
        cuts: By parameter and axis: the ranges that were sliced from it, or from its output.
        rejoined: The axes among those whose ranges became one array again, as rotary halves do.
        ranked: The dimensions whose entries were sorted, or chosen among.
        heads: The last products before the function's results. See `History`.
        routers: The last products before a `top_k` or an `argmax`. They may be routers.
        gates: Those, and the last products before a softmax.
        paired: The last products before a product of two activations, as queries and keys are.
        choices: The indices that those return, among the `sources` of a `History`.
        expansions: Each place where such indices are turned back into a dense axis.
    """

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]):
        self.shapes = shapes
        self.dims = {name: [Dim() for _ in shape] for name, shape in shapes.items()}
        self.values: dict[Node, Value] = {}
        self.uses: dict[str, list[Use]] = collections.defaultdict(list)
        self.cuts: dict[tuple[str, int], set[tuple[Fraction, Fraction]]] = {}
        self.rejoined: set[tuple[str, int]] = set()
        self.ranked: list[Dim] = []
        self.expansions: list[Expansion] = []
        self.heads = self.routers = self.gates = self.paired = self.choices = 0
        self._last_bits = {"products": 1, "sources": 1}

    def new_bit(self, among: str) -> int:
        """A new member for the `products` or the `sources` of a `History`."""
        self._last_bits[among] <<= 1
        return self._last_bits[among]


class Operation:
    """One step, as its rule sees it. The rule returns a `Value` for each output.

    Attributes:
        history: That of the outputs. It starts as the union of the inputs'.
    """

    def __init__(
        self,
        step: Step,
        values: Mapping[Node, Value],
        histories: Mapping[Node, History],
        evidence: Evidence,
        outlook: Outlook,
    ):
        self.step, self.params = step, step.params
        self.values, self.histories = values, histories
        self.evidence, self.outlook = evidence, outlook
        self.inputs = [values[node] for node in step.inputs]
        self.history = merged([histories[node] for node in step.inputs])

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the first output."""
        return self.step.outputs[0].shape

    def shape_of(self, position: int) -> tuple[int, ...]:
        return self.step.inputs[position].shape

    @property
    def makes_a_matrix(self) -> bool:
        return self.outlook.acts_as_matrix(self.step.outputs[0])

    @property
    def is_routed(self) -> bool:
        """Whether an input derives from the indices that a router chose."""
        return bool(self.history.sources & self.evidence.choices)

    def use(
        self, view: View, how: How, strength: Strength = Strength.CERTAIN, **details: Any
    ) -> Use:
        """Note that a parameter meets the data here."""
        if self.outlook.has_gradient.isdisjoint(self.step.outputs):
            strength = min(strength, Strength.DOUBTFUL)
        use = Use(self.step, view, view.fate or how, strength, **details)
        self.evidence.uses[view.name].append(use)
        return use

    def note_expansion(self, axis: Axis) -> None:
        """Note that this step turns the indices of a `top_k` or an `argmax` into a dense axis."""
        note([axis], Fact.CHOSEN)
        for dim in labels([axis]):
            self.evidence.expansions.append(Expansion(dim, self.history.last_products))

    def new_product(self) -> int:
        """Note that this step applies a matrix, so those before it are not the last."""
        bit, before = self.evidence.new_bit("products"), self.history.products
        self.history = History(products=before | bit, hidden=before)
        return bit


def sides_of(view: View, words: Sequence[str]) -> dict[int, set[str]]:
    """Turn a word for each axis of an array into the words for each axis of its parameter."""
    sides = collections.defaultdict(set)
    for axis, word in zip(view.spans, words, strict=True):
        for origin in labels([axis]):
            for own_axis in origin.axes:
                sides[own_axis].add(word)
    return dict(sides)
