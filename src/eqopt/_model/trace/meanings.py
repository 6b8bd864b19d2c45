"""What a single use says of a parameter, once the whole graph has been seen."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..axes import Role
from .evidence import Evidence, Use
from .spans import Dim, Fact, labels
from .values import How, Pick


class Meaning(NamedTuple):
    """A role, and `in`, `out` or `stack` for each axis."""

    role: Role
    words: tuple[str, ...]
    groups: int = 1
    is_dense: bool = False


class _Array:
    """The parameter of one use.

    Attributes:
        long: Its axes of more than one entry. No computation tells much of the others.
        gone: Those of them that were scanned over or indexed before the use, or hold an ensemble.
    """

    __slots__ = ("_sides", "dims", "gone", "long", "name", "shape")

    def __init__(self, use: Use, evidence: Evidence):
        self.name = use.view.name
        self.shape = evidence.shapes[self.name]
        self.dims = [dim.root for dim in evidence.dims[self.name]]
        self.long = [axis for axis, size in enumerate(self.shape) if size > 1]
        self._sides = use.sides
        present = use.view.axes
        self.gone = [axis for axis in self.long if axis not in present]

    def has(self, axis: int, fact: Fact) -> bool:
        return self.shape[axis] > 1 and fact in self.dims[axis].facts

    def on_side(self, side: str) -> list[int]:
        return [axis for axis in self.long if self._sides.get(axis) == {side}]

    def meaning(self, role: Role, words: Mapping[int, str], otherwise: str) -> Meaning:
        return Meaning(role, tuple(words.get(axis, otherwise) for axis in range(len(self.shape))))


class Meanings:
    """Explains uses. It first gathers what all the matrices say of the model's dimensions."""

    def __init__(self, evidence: Evidence, uses: Mapping[str, list[Use]]):
        self._evidence = evidence
        self._inputs: set[Dim] = set()  # of any matrix, less the positions of a kernel
        self._contracted: set[Dim] = set()  # the same, for convolutions too
        self._outputs: set[Dim] = set()
        self._widths: set[Dim] = set()  # those that are a matrix's only input
        self._gates: set[Dim] = set()  # those that are its only output, and weigh others
        self._experts: set[Dim] = set()
        self._members: set[Dim] = set()  # of an ensemble
        self._picks: dict[int, int] = {}  # by the size of a stack: what chooses its matrices
        self._batch_sizes: set[int] = set()
        self._stack_sizes: set[int] = set()  # of the stacks whose matrices are taken one by one

        self._arrays = {use: _Array(use, evidence) for own in uses.values() for use in own}
        sided = [(use, array) for use, array in self._arrays.items() if use.sides]
        for use, array in sided:
            self._learn_features(use, array)
        could_be_stacks = [(use, array) for use, array in sided if len(array.shape) > 2]
        for use, array in could_be_stacks:
            self._learn_experts(use, array)
            self._learn_members(use, array)
        self._features = self._inputs | self._outputs
        self._ranked = _with_wholes(evidence.ranked)
        self._expanded = {expansion.dim.root for expansion in evidence.expansions}
        self._encoders = self._find_encoders()

    def _learn_features(self, use: Use, array: _Array) -> None:
        if use.how is not How.CONTRACTED:
            return
        inputs, outputs = array.on_side("in"), array.on_side("out")
        self._contracted.update(array.dims[axis] for axis in inputs)
        if use.groups is None:
            self._inputs.update(array.dims[axis] for axis in inputs)
        self._outputs.update(array.dims[axis] for axis in outputs)
        if len(inputs) == 1 and outputs:
            self._widths.add(array.dims[inputs[0]])
        self._batch_sizes.update(array.shape[axis] for axis in array.on_side("stack"))
        self._stack_sizes.update(array.shape[axis] for axis in array.gone)
        own = [axis for axis in outputs if not array.has(axis, Fact.BATCHED)]
        if len(own) == 1:
            # Attention's heads may have gates too.
            is_gated = array.has(own[0], Fact.GATED) and not array.has(own[0], Fact.HEADS)
            if is_gated or array.has(own[0], Fact.SOFTMAX):
                self._gates.add(array.dims[own[0]])

    def _learn_experts(self, use: Use, array: _Array) -> None:
        """They lie along an axis that a matrix could do without, and that a router selects from."""
        if use.how is not How.CONTRACTED:
            return
        for pick in use.view.picks:
            self._picks[pick.size] = self._picks.get(pick.size, 0) | pick.sources
        if use.groups is not None or use.product & self._evidence.routers:
            return
        spare = array.on_side("stack") + array.gone
        for side in array.on_side("in"), array.on_side("out"):
            spare += side if len(side) > 1 else []
        for axis in spare:
            dim, size = array.dims[axis], array.shape[axis]
            if array.has(axis, Fact.CHOSEN) or dim in self._gates:
                self._experts.add(dim)
                self._picks[size] = self._picks.get(size, 0) | self._evidence.choices

    def _learn_members(self, use: Use, array: _Array) -> None:
        """`(members, in, out)` with one shared input looks like attention's `(heads, in, out)`."""
        inputs, outputs = array.on_side("in"), array.on_side("out")
        if not inputs or not outputs or not outputs[0] < inputs[0] < outputs[-1]:
            return
        axis, dim = outputs[0], array.dims[outputs[0]]
        is_cut = (array.name, axis) in self._evidence.cuts
        is_heads = array.has(axis, Fact.HEADS) or array.has(axis, Fact.LOST) or dim in self._inputs
        if use.how is How.LOOKED_UP or not (is_heads or is_cut):
            self._members.add(dim)

    def _find_encoders(self) -> int:
        """The products whose top k outputs go into a matrix, as in a sparse autoencoder."""
        decoded = _with_wholes(self._contracted) - self._experts
        encoders = 0
        for expansion in self._evidence.expansions:
            if expansion.dim.root in decoded:
                encoders |= expansion.products
        return encoders

    def is_router(self, use: Use, meaning: Meaning) -> bool:
        """Whether a matrix's outputs are scores to choose by, and not features for a later one."""
        if not use.product & self._evidence.routers:
            return False
        array = self._arrays[use]
        outputs = [axis for axis in array.long if meaning.words[axis] == "out"]
        if any(array.dims[axis] in self._experts for axis in outputs):
            return True
        if any(array.dims[axis] in self._contracted for axis in outputs):
            return False
        # The gates of experts may go into a product too, with the experts' biases.
        could_pick_experts = any(array.shape[axis] in self._stack_sizes for axis in outputs)
        if use.product & self._encoders and not could_pick_experts:
            return False

        def holds_scores(axis: int) -> bool:
            # Where experts choose their tokens, it is the tokens that are ranked.
            is_by_expert = array.has(axis, Fact.SOFTMAX) or array.has(axis, Fact.BATCHED)
            return array.dims[axis] in self._ranked or is_by_expert or array.has(axis, Fact.LOST)

        return not outputs or any(map(holds_scores, outputs))

    def of(self, use: Use) -> Meaning | None:
        """`None` if the use cannot be explained."""
        array = self._arrays[use]
        is_ambiguous = any(len(use.sides.get(axis, ())) > 1 for axis in array.long)
        if use.how is How.UNKNOWN or (is_ambiguous and use.how is not How.OTHERWISE):
            return None
        if use.how is How.CONTRACTED:
            return self._matrix(use, array)
        if use.how is How.LOOKED_UP:
            return self._table(use, array)
        if use.how is How.INPUT:
            rows = [axis for axis in array.gone if self._rows_taken(array, axis) == 1]
            if rows:  # one fixed row of a table
                words = dict.fromkeys(self._stack(array), "stack") | dict.fromkeys(rows, "in")
                return array.meaning(Role.EMBEDDING, words, "out")
        if use.how in (How.INPUT, How.OTHERWISE):
            return self._vector(Role.OTHER, array)
        if not all(map(self._is_from_a_stack, use.view.picks)):
            return None  # it was looked up like a matrix, but is not used as one
        if any(origin.is_inner for origin in labels(use.view.spans)):
            return None  # a product of two parameters, of which either could be the matrix
        if use.how is How.SPREAD:
            return self._spread(use, array)
        return self._beside_data(use, array, use.view.joined_by or use.how)

    def _words(self, use: Use, array: _Array) -> dict[int, str] | None:
        """The sides of a product or a lookup, corrected for the axes that turn out to be stacks."""
        words = {axis: min(sides) for axis, sides in use.sides.items()}
        words |= dict.fromkeys(array.gone, "stack")
        is_router = use.product & self._evidence.routers
        for side in ("in", "out"):
            axes = [axis for axis, word in words.items() if word == side]
            stack = [axis for axis in axes if array.dims[axis] in self._experts and not is_router]
            if side == "out":
                stack += [x for x in axes if x not in stack and self._is_stack(array, x)]
            if len(stack) == len(axes):  # as for the gates of each member of an ensemble
                stack = [axis for axis in stack if array.dims[axis] not in self._experts]
            if len(stack) < len(axes):
                words |= dict.fromkeys(stack, "stack")
            elif len(axes) > 1:
                return None

        # Where a dimension could not be followed, it may be that of an ensemble.
        outputs = [axis for axis in array.long if words.get(axis) == "out"]
        for axis in outputs[:-1]:
            if array.has(axis, Fact.LOST) and array.shape[axis] in self._batch_sizes:
                return None
        return words

    def _is_stack(self, array: _Array, axis: int) -> bool:
        """A layer with a weight for each channel makes a batch axis of the width, but no stack."""
        dim = array.dims[axis]
        if dim in self._experts or dim in self._members:
            return True
        return array.has(axis, Fact.BATCHED) and dim not in self._widths

    def _holds_gates(self, array: _Array, axis: int) -> bool:
        """Whether the data along this axis are a router's gates, one for each expert."""
        dim = array.dims[axis]
        if dim in self._experts:
            return True
        return dim in self._expanded and array.shape[axis] in self._stack_sizes

    def _matrix(self, use: Use, array: _Array) -> Meaning | None:
        words = self._words(use, array)
        if words is None:
            return None
        inputs = [axis for axis, word in words.items() if word == "in"]
        if len(inputs) == 1 and self._holds_gates(array, inputs[0]):
            return self._vector(Role.BIAS, array, also_stack=inputs)  # gates @ biases

        missing = [side for side in ("in", "out") if side not in words.values()]
        if missing and use.view.joined_by in (How.ADDED, How.MULTIPLIED):
            role = Role.BIAS if use.view.joined_by is How.ADDED else Role.NORM
            return self._vector(role, array)
        for axis in reversed(range(len(array.shape))):
            if missing and axis not in words:
                words[axis] = missing.pop()
        if not missing:
            meaning = array.meaning(Role.MATRIX, words, "stack")
            is_dense = use.groups is None and meaning.words.count("in") > 1
            return meaning._replace(groups=use.groups or 1, is_dense=is_dense)
        if any(array.dims[axis] in self._widths for axis in array.on_side("stack")):
            return self._vector(Role.OTHER, array)  # a few weights for each channel
        own = [axis for axis in array.long if words[axis] != "stack"]
        if len(own) > 1:
            return None
        return array.meaning(Role.MATRIX, dict.fromkeys(own, "out"), "stack")

    def _table(self, use: Use, array: _Array) -> Meaning | None:
        words = self._words(use, array)
        if words is None:
            return None
        rows = [axis for axis, word in words.items() if word == "in"]
        pick = use.view.picks[-1]
        is_from_a_stack = self._is_from_a_stack(pick)
        if is_from_a_stack or not rows or "out" not in words.values():
            # These are the vectors of the chosen expert or layer, or a vector's own entries.
            role = Role.BIAS if use.then is How.ADDED else Role.OTHER
            if use.then is How.MULTIPLIED and use.data is not None:
                is_vector = sum(words[axis] == "out" for axis in array.long) < 2
                role = Role.NORM if is_vector or use.data.is_normalised else Role.OTHER
            return self._vector(role, array, also_stack=rows if is_from_a_stack else ())

        is_routed = pick.sources & self._evidence.choices
        if is_routed and list(words.values()).count("out") > 1:
            return None  # it may be an expert's matrix that is applied without a product
        inner = {axis for x in labels(use.view.spans) if x.is_inner for axis in x.axes}
        role = Role.MATRIX if inner.issuperset(rows) else Role.EMBEDDING
        return array.meaning(role, words, "in")

    def _is_from_a_stack(self, pick: Pick) -> bool:
        """Whether the same index also chooses among as many matrices."""
        return bool(pick.sources & self._picks.get(pick.size, 0))

    def _spread(self, use: Use, array: _Array) -> Meaning | None:
        """A vector times a mask is a token if it is then added to the data."""
        if use.then is How.MULTIPLIED:
            return self._beside_data(use, array, use.view.joined_by or How.MULTIPLIED)
        stack = self._stack(array)
        if use.then is How.ADDED and sum(axis not in stack for axis in array.long) == 1:
            return self._beside_data(use, array, How.JOINED)
        return self._vector(Role.OTHER, array)

    def _beside_data(self, use: Use, array: _Array, how: How) -> Meaning | None:
        """A parameter that is added to the data, multiplied into it or joined with it."""
        assert use.data is not None
        rows_taken = {x: self._rows_taken(array, x) for x in array.gone}
        stack = self._stack(array)
        own = [axis for axis in array.long if axis not in stack]
        last_outputs = {dim.root for dim in use.data.features}
        features = [x for x in own if len(own) == 1 or _lies_in(array.dims[x], last_outputs)]

        if how is How.MULTIPLIED:
            is_gain = own == features or use.data.is_normalised
            is_scalar = len(array.gone) == len(array.shape)
            return self._vector(Role.NORM if is_gain and not is_scalar else Role.OTHER, array)
        if how is How.ADDED and own == features:
            # A stack of biases has all its rows taken. A table may have just one.
            rows = [x for x, count in rows_taken.items() if 0 < count < array.shape[x]]
            if not rows or not own:
                return self._vector(Role.BIAS, array)
            if any(rows_taken[axis] > 1 for axis in rows):
                return None
            stack = [axis for axis in stack if axis not in rows]

        if not own:
            features = list(range(len(array.shape)))[-1:]
        elif not features:
            features = [axis for axis in own if _lies_in(array.dims[axis], self._features)]
        if not features and how is How.JOINED:
            # The axis along which it was joined is no longer whole.
            whole = [x.axes[0] for x in labels(use.view.spans) if x.is_slowest]
            features = [axis for axis in own if axis in whole]
        if not features or (len(own) > 1 and own == features):
            return None
        words = dict.fromkeys(stack, "stack") | dict.fromkeys(features, "out")
        return array.meaning(Role.EMBEDDING, words, "in")

    def _rows_taken(self, array: _Array, axis: int) -> int:
        """How many entries along an axis were taken by fixed indices."""
        return len(self._evidence.cuts.get((array.name, axis), ()))

    def _stack(self, array: _Array) -> list[int]:
        """The stack axes of an array that no product or lookup explains."""
        present = [axis for axis in array.long if axis not in array.gone]
        stack = [axis for axis in present if self._is_stack(array, axis)]
        # An array keeps at least one axis of its own.
        return array.gone + (stack if len(stack) < len(array.shape) else [])

    def _vector(self, role: Role, array: _Array, also_stack: Iterable[int] = ()) -> Meaning:
        stack = [*self._stack(array), *also_stack]
        return array.meaning(role, dict.fromkeys(stack, "stack"), "out")


def _lies_in(dim: Dim, roots: set[Dim]) -> bool:
    """Whether it is one of these dimensions, or was cut from one."""
    return not _with_wholes([dim]).isdisjoint(roots)


def _with_wholes(dims: Iterable[Dim]) -> set[Dim]:
    """The roots of these dimensions, and of all that they were cut from."""
    seen, waiting = set(), list(dims)
    while waiting:
        root = waiting.pop().root
        if root not in seen:
            seen.add(root)
            waiting.extend(root.wholes)
    return seen
