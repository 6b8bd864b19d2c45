"""What a rule is given: one step, its inputs, and the means to record what it finds."""

from typing import Any

from ..evidence import Evidence, Expansion, Strength, Usage
from ..graph import Step
from ..lookahead import Lookahead
from ..spans import Axis, Fact, labels, note
from ..values import History, How, View, merged


class Operation:
    """One step, as its rule sees it. The rule returns a `Value` for each output.

    Attributes:
        inputs: What is known about each input.
        shape: The shape of the first output.
        history: The history of the outputs. It starts as the union of those of the inputs.
    """

    def __init__(self, step: Step, evidence: Evidence, lookahead: Lookahead):
        self.step, self.params = step, step.params
        self.evidence, self.lookahead = evidence, lookahead
        self.inputs = [evidence.values[node] for node in step.inputs]
        self.shape = step.outputs[0].shape
        self.history = merged([evidence.histories[node] for node in step.inputs])

    def shape_of(self, position: int) -> tuple[int, ...]:
        """The shape of an input."""
        return self.step.inputs[position].shape

    @property
    def makes_a_matrix(self) -> bool:
        """Whether the output goes on to be the matrix of a product, and not its data."""
        return self.lookahead.acts_as_matrix(self.step.outputs[0])

    @property
    def is_routed(self) -> bool:
        """Whether an input is computed from the indices that a `top_k` or an `argmax` chose."""
        return bool(self.history.sources & self.evidence.choices)

    def note_use(
        self, view: View, how: How, strength: Strength = Strength.CERTAIN, **details: Any
    ) -> Usage:
        """Record that a parameter meets the data here. `details` are fields of the `Usage`."""
        if self.lookahead.has_gradient.isdisjoint(self.step.outputs):
            strength = min(strength, Strength.DOUBTFUL)
        use = Usage(self.step, view, view.overriding_use or how, strength, **details)
        self.evidence.uses[view.name].append(use)
        return use

    def note_expansion(self, axis: Axis) -> None:
        """Record that this step turns the indices of a `top_k` or an `argmax` into a dense axis."""
        note([axis], Fact.CHOSEN)
        for dim in labels([axis]):
            self.evidence.expansions.append(Expansion(dim, self.history.last_products))

    def note_product(self) -> int:
        """Record that this step applies a matrix, so that the ones before it are hidden layers."""
        bit, before = self.evidence.new_product(), self.history.products
        self.history = History(products=before | bit, hidden=before)
        return bit
