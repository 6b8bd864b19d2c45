"""What the model's matrices, taken together, show about each of its dimensions."""

from collections.abc import Iterable, Mapping

from .evidence import Evidence, Usage
from .spans import Dim, Fact
from .values import How, Pick, Side


class UsedArray:
    """A parameter's axes, as one of its uses sees them.

    Attributes:
        dims: The dimension of each axis.
        long: The axes with more than one entry. A computation shows little about the others.
        gone: The long axes that the use no longer sees, because they were scanned over or
            indexed, or because they run over an ensemble.
        inputs: The long axes that a product contracts, or that a lookup picks rows along.
        outputs: The long axes that a product or a lookup leaves free.
        batch: The long axes that are batch axes of a product.
    """

    __slots__ = ("batch", "dims", "gone", "inputs", "long", "name", "outputs", "shape")

    def __init__(self, use: Usage, evidence: Evidence):
        self.name = use.view.name
        self.shape = evidence.shapes[self.name]
        self.dims = [dim.root for dim in evidence.dims[self.name]]
        self.long = [axis for axis, size in enumerate(self.shape) if size > 1]
        present = use.view.axes
        self.gone = [axis for axis in self.long if axis not in present]

        by_side: dict[Side, list[int]] = {"in": [], "out": [], "stack": []}
        for axis in self.long:
            sides = use.sides.get(axis, ())
            if len(sides) == 1:
                by_side[min(sides)].append(axis)
        self.inputs, self.outputs, self.batch = by_side["in"], by_side["out"], by_side["stack"]

    def has(self, axis: int, fact: Fact) -> bool:
        return self.shape[axis] > 1 and fact in self.dims[axis].facts


class Dimensions:
    """The model's dimensions, sorted by what they run over. Each set holds their roots.

    Attributes:
        features: The inputs and outputs of matrices, without the inputs of convolutions.
        widths: The dimensions that are a matrix's only input.
        experts: The dimensions that run over the experts of a mixture.
        batch_sizes: The lengths of the batch axes of matrices.
    """

    def __init__(self, evidence: Evidence, arrays: Mapping[Usage, UsedArray]):
        self._evidence = evidence
        self.features: set[Dim] = set()
        self.widths: set[Dim] = set()
        self.experts: set[Dim] = set()
        self.batch_sizes: set[int] = set()
        self._contracted: set[Dim] = set()  # the inputs of every matrix
        self._dense_inputs: set[Dim] = set()  # the same, without those of convolutions
        self._gates: set[Dim] = set()  # a matrix's only output, where it weights other outputs
        self._members: set[Dim] = set()  # the dimensions that run over an ensemble
        self._stack_indices: dict[int, int] = {}  # by a stack's size, the indices that pick from it

        for use, array in arrays.items():
            if use.how is How.CONTRACTED:
                self._learn_features(use, array)
        for use, array in arrays.items():
            if len(array.shape) > 2:
                self._learn_experts(use, array)
                self._learn_members(use, array)

        self._ranked = with_wholes(evidence.ranked)
        # The top k entries, made dense again, are either a router's gates or a sparse code.
        expanded = {expansion.dim.root for expansion in evidence.expansions}
        self._routed = {dim for dim in expanded if Fact.WEIGHTING in dim.facts}
        self._codes = (expanded & with_wholes(self._contracted)) - self._routed - self.experts
        self._encoders = self._find_encoders()

    def is_stack(self, array: UsedArray, axis: int) -> bool:
        """Whether an axis runs over separate layers, experts or members of an ensemble."""
        dim = array.dims[axis]
        if dim in self.experts or dim in self._members:
            return True
        # A layer with weights for each channel has the width for a batch axis, but is no stack.
        return array.has(axis, Fact.BATCHED) and dim not in self.widths

    def picks_from_a_stack(self, pick: Pick) -> bool:
        """Whether the same index also chooses among that many matrices."""
        return bool(pick.sources & self._stack_indices.get(pick.size, 0))

    def holds_gates(self, array: UsedArray, axis: int) -> bool:
        """Whether the data along this axis are a router's gates, one for each expert."""
        return array.dims[axis] in self.experts or array.dims[axis] in self._routed

    def is_router(self, use: Usage, array: UsedArray, outputs: list[int]) -> bool:
        """Whether a matrix's outputs are scores to choose by, and not features for a later one."""
        if not use.product & self._evidence.routers:
            return False
        if any(self.holds_gates(array, axis) for axis in outputs):
            return True
        if any(array.dims[axis] in self._contracted for axis in outputs):
            return False
        if use.product & self._encoders:
            return False

        def holds_scores(axis: int) -> bool:
            # Where experts choose their tokens, it is the tokens that are ranked.
            is_by_expert = array.has(axis, Fact.SOFTMAX) or array.has(axis, Fact.BATCHED)
            return array.dims[axis] in self._ranked or is_by_expert or array.has(axis, Fact.LOST)

        return not outputs or any(map(holds_scores, outputs))

    def _learn_features(self, use: Usage, array: UsedArray) -> None:
        inputs = [array.dims[axis] for axis in array.inputs]
        self._contracted.update(inputs)
        if use.groups is None:
            self._dense_inputs.update(inputs)
            self.features.update(inputs)
        self.features.update(array.dims[axis] for axis in array.outputs)
        if len(inputs) == 1 and array.outputs:
            self.widths.update(inputs)
        self.batch_sizes.update(array.shape[axis] for axis in array.batch)

        own = [axis for axis in array.outputs if not array.has(axis, Fact.BATCHED)]
        if len(own) == 1:
            (axis,) = own
            # Attention's heads may have gates too, but they are not experts.
            is_gated = array.has(axis, Fact.GATED) and not array.has(axis, Fact.ATTENTION_HEADS)
            if is_gated or array.has(axis, Fact.SOFTMAX):
                self._gates.add(array.dims[axis])

    def _learn_experts(self, use: Usage, array: UsedArray) -> None:
        """Experts lie along an axis that a matrix can do without, and that a router picks from."""
        if use.how is not How.CONTRACTED:
            return
        for pick in use.view.picks:
            self._add_stack_index(pick)
        if use.groups is not None or use.product & self._evidence.routers:
            return
        spare = array.batch + array.gone
        for side in array.inputs, array.outputs:
            if len(side) > 1:
                spare += side
        for axis in spare:
            if array.has(axis, Fact.CHOSEN) or array.dims[axis] in self._gates:
                self.experts.add(array.dims[axis])
                self._add_stack_index(Pick(array.shape[axis], self._evidence.choices))

    def _add_stack_index(self, pick: Pick) -> None:
        self._stack_indices[pick.size] = self._stack_indices.get(pick.size, 0) | pick.sources

    def _learn_members(self, use: Usage, array: UsedArray) -> None:
        """Tell an ensemble's `(members, in, out)`, on one input, from `(heads, in, out)`."""
        inputs, outputs = array.inputs, array.outputs
        if not inputs or not outputs or not outputs[0] < inputs[0] < outputs[-1]:
            return
        axis, dim = outputs[0], array.dims[outputs[0]]
        is_sliced = (array.name, axis) in self._evidence.cuts
        may_be_heads = array.has(axis, Fact.ATTENTION_HEADS) or array.has(axis, Fact.LOST)
        if use.how is How.LOOKED_UP or not (is_sliced or may_be_heads or dim in self._dense_inputs):
            self._members.add(dim)

    def _find_encoders(self) -> int:
        """The products whose top k outputs go into a matrix, as in a sparse autoencoder."""
        encoders = 0
        for expansion in self._evidence.expansions:
            if expansion.dim.root in self._codes:
                encoders |= expansion.products
        return encoders


def with_wholes(dims: Iterable[Dim]) -> set[Dim]:
    """The roots of these dimensions, and of all those that a reshape cut them from."""
    seen, waiting = set(), list(dims)
    while waiting:
        root = waiting.pop().root
        if root not in seen:
            seen.add(root)
            waiting.extend(root.wholes)
    return seen
