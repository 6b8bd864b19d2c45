"""Turn one use of a parameter into a role and axes, once the whole graph has been seen."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..axes import Role
from .dimensions import Dimensions, UsedArray, with_wholes
from .evidence import Evidence, Usage
from .spans import Dim, Fact, labels
from .values import How, Side


class Meaning(NamedTuple):
    """A role, and `in`, `out` or `stack` for each axis. `Axes` describes the other fields."""

    role: Role
    sides: tuple[Side, ...]
    groups: int = 1
    is_dense: bool = False


class Meanings:
    """Explains each of `uses` in the light of all the others."""

    def __init__(self, evidence: Evidence, uses: Iterable[Usage]):
        self._evidence = evidence
        self._arrays = {use: UsedArray(use, evidence) for use in uses}
        self._dims = Dimensions(evidence, self._arrays)

    def of(self, use: Usage) -> Meaning | None:
        """The meaning of a use, or `None` if it cannot be explained."""
        array = self._arrays[use]
        is_ambiguous = any(len(use.sides.get(axis, ())) > 1 for axis in array.long)
        if use.how is How.UNKNOWN or (is_ambiguous and use.how is not How.OTHERWISE):
            return None
        if use.how is How.CONTRACTED:
            return self._matrix(use, array)
        if use.how is How.LOOKED_UP:
            return self._table(use, array)
        if use.how is How.INPUT:
            return self._learnt_input(array)
        if use.how is How.OTHERWISE:
            return self._without_inputs(Role.OTHER, array)
        if not all(map(self._dims.picks_from_a_stack, use.view.picks)):
            return None  # it was picked as if it were an expert's matrix, but is not used as one
        if any(origin.is_inner for origin in labels(use.view.spans)):
            return None  # it is a product of two parameters, either of which could be the matrix
        if use.how is How.SPREAD:
            return self._spread(use, array)
        return self._beside_data(use, array, use.view.joined_by or use.how)

    def is_head(self, use: Usage, meaning: Meaning) -> bool:
        """Whether a use of a matrix is the model's last layer, or a router."""
        if use.product & self._evidence.heads:
            return True
        array = self._arrays[use]
        outputs = [axis for axis in array.long if meaning.sides[axis] == "out"]
        return self._dims.is_router(use, array, outputs)

    def _sides(self, use: Usage, array: UsedArray) -> dict[int, Side] | None:
        """The sides of a product or a lookup, corrected for the axes that turn out to be stacks."""
        sides: dict[int, Side] = {axis: min(found) for axis, found in use.sides.items()}
        sides |= _each(array.gone, "stack")
        for side in ("in", "out"):
            axes = [axis for axis, own in sides.items() if own == side]
            if len(axes) > 1:
                stack = self._stack_among(axes, side, use, array)
                if len(stack) == len(axes):
                    return None
                sides |= _each(stack, "stack")

        # A dimension that could not be followed may be that of an ensemble.
        outputs = [axis for axis in array.long if sides.get(axis) == "out"]
        for axis in outputs[:-1]:
            if array.has(axis, Fact.LOST) and array.shape[axis] in self._dims.batch_sizes:
                return None
        return sides

    def _stack_among(self, axes: list[int], side: Side, use: Usage, array: UsedArray) -> list[int]:
        """The stack axes among a matrix's inputs, or among its outputs."""
        experts = [axis for axis in axes if array.dims[axis] in self._dims.experts]
        if side == "out":
            stack = [axis for axis in axes if self._dims.is_stack(array, axis)]
        elif use.product & self._evidence.routers:
            stack = []
        else:
            stack = experts
        if len(stack) == len(axes):
            # In an ensemble, the experts' axis is the output of each member's router.
            return [axis for axis in stack if axis not in experts]
        return stack

    def _matrix(self, use: Usage, array: UsedArray) -> Meaning | None:
        """A parameter in a matrix product or a convolution."""
        sides = self._sides(use, array)
        if sides is None:
            return None
        inputs = [axis for axis, side in sides.items() if side == "in"]
        if len(inputs) == 1 and self._dims.holds_gates(array, inputs[0]):
            return self._without_inputs(Role.BIAS, array, also_stack=inputs)  # gates @ biases

        missing: list[Side] = [side for side in ("in", "out") if side not in sides.values()]
        if missing and use.view.joined_by is How.ADDED:
            return self._without_inputs(Role.BIAS, array)
        if missing and use.view.joined_by is How.MULTIPLIED:
            return self._without_inputs(Role.NORM, array)
        # An axis of length 1 may have been squeezed away before the product.
        for axis in reversed(range(len(array.shape))):
            if missing and axis not in sides:
                sides[axis] = missing.pop()
        if not missing:
            every_side = _every_side(array, sides, otherwise="stack")
            is_dense = use.groups is None and every_side.count("in") > 1
            return Meaning(Role.MATRIX, every_side, use.groups or 1, is_dense)

        if any(array.dims[axis] in self._dims.widths for axis in array.batch):
            return self._without_inputs(Role.OTHER, array)  # it has a few weights for each channel
        own = [axis for axis in array.long if sides[axis] != "stack"]
        if len(own) > 1:
            return None
        # It is a vector that the data is projected on, which may be a head with one output.
        return Meaning(Role.MATRIX, _every_side(array, _each(own, "out"), otherwise="stack"))

    def _table(self, use: Usage, array: UsedArray) -> Meaning | None:
        """A parameter whose entries are looked up by an index."""
        sides = self._sides(use, array)
        if sides is None:
            return None
        rows = [axis for axis, side in sides.items() if side == "in"]
        pick = use.view.picks[-1]
        if self._dims.picks_from_a_stack(pick):  # it holds a vector for each expert or layer
            return self._without_inputs(_role_of_rows(use, array, sides), array, also_stack=rows)
        if not rows or "out" not in sides.values():  # these are the entries of one vector
            return self._without_inputs(_role_of_rows(use, array, sides), array)

        is_routed = pick.sources & self._evidence.choices
        if is_routed and list(sides.values()).count("out") > 1:
            return None  # it may be an expert's matrix that is applied without a product
        # In `(A @ B)[ids]`, the table is A, and B is a matrix that is applied to its rows.
        inner = {axis for x in labels(use.view.spans) if x.is_inner for axis in x.axes}
        role = Role.MATRIX if inner.issuperset(rows) else Role.EMBEDDING
        return Meaning(role, _every_side(array, sides, otherwise="in"))

    def _learnt_input(self, array: UsedArray) -> Meaning:
        """A vector that a matrix is applied to. It may be one fixed row of a table."""
        rows = [axis for axis in array.gone if self._rows_taken(array, axis) == 1]
        if not rows:
            return self._without_inputs(Role.OTHER, array)
        sides = _each(self._stack(array), "stack") | _each(rows, "in")
        return Meaning(Role.EMBEDDING, _every_side(array, sides, otherwise="out"))

    def _spread(self, use: Usage, array: UsedArray) -> Meaning | None:
        """A vector that is multiplied by a mask. It is a token if it is then added to the data."""
        if use.then is How.MULTIPLIED:
            return self._beside_data(use, array, use.view.joined_by or How.MULTIPLIED)
        if use.then is How.ADDED and len(self._own_axes(array)) == 1:
            return self._beside_data(use, array, How.JOINED)
        return self._without_inputs(Role.OTHER, array)

    def _beside_data(self, use: Usage, array: UsedArray, how: How) -> Meaning | None:
        """A parameter that is added to the data, multiplied into it or concatenated with it."""
        assert use.data is not None
        own = features = self._own_axes(array)
        if len(own) > 1:
            last_outputs = {dim.root for dim in use.data.features}
            features = [axis for axis in own if _lies_in(array.dims[axis], last_outputs)]

        if how is How.MULTIPLIED:
            is_gain = own == features or use.data.is_normalised
            is_scalar = len(array.gone) == len(array.shape)
            role = Role.NORM if is_gain and not is_scalar else Role.OTHER
            return self._without_inputs(role, array)
        rows = []
        if how is How.ADDED and own == features:
            # Every row of a stack of biases is used. A table may have just one of its rows used.
            rows = [x for x in array.gone if 0 < self._rows_taken(array, x) < array.shape[x]]
            if not rows or not own:
                return self._without_inputs(Role.BIAS, array)
            if any(self._rows_taken(array, axis) > 1 for axis in rows):
                return None

        features = features or self._features_of_table(use, array, how)
        if not features or (len(own) > 1 and own == features):
            return None
        stack = [axis for axis in self._stack(array) if axis not in rows]
        sides = _each(stack, "stack") | _each(features, "out")
        return Meaning(Role.EMBEDDING, _every_side(array, sides, otherwise="in"))

    def _features_of_table(self, use: Usage, array: UsedArray, how: How) -> list[int]:
        """A table's feature axes, where the layer before it does not show them."""
        own = self._own_axes(array)
        if not own:
            return list(range(len(array.shape)))[-1:]
        features = [axis for axis in own if _lies_in(array.dims[axis], self._dims.features)]
        if features or how is not How.JOINED:
            return features
        # Its rows lie along the axis of the concatenation, the only one that it does not fill.
        filled = [x.axes[0] for x in labels(use.view.spans) if x.is_slowest]
        return [axis for axis in own if axis in filled]

    def _rows_taken(self, array: UsedArray, axis: int) -> int:
        """How many entries along an axis were taken by fixed indices."""
        return len(self._evidence.cuts.get((array.name, axis), ()))

    def _stack(self, array: UsedArray) -> list[int]:
        """The stack axes of an array that no product or lookup explains."""
        present = [axis for axis in array.long if axis not in array.gone]
        stack = [axis for axis in present if self._dims.is_stack(array, axis)]
        if len(stack) == len(array.shape):
            return []  # an array keeps at least one axis of its own
        return array.gone + stack

    def _own_axes(self, array: UsedArray) -> list[int]:
        stack = self._stack(array)
        return [axis for axis in array.long if axis not in stack]

    def _without_inputs(
        self, role: Role, array: UsedArray, also_stack: Iterable[int] = ()
    ) -> Meaning:
        """The meaning of an array such as a bias, which has only outputs and stack axes."""
        stack = _each([*self._stack(array), *also_stack], "stack")
        return Meaning(role, _every_side(array, stack, otherwise="out"))


def _role_of_rows(use: Usage, array: UsedArray, sides: Mapping[int, Side]) -> Role:
    """The role of vectors that were looked up, by what is done with them next."""
    if use.then is How.ADDED:
        return Role.BIAS
    if use.then is How.MULTIPLIED and use.data is not None:
        is_vector = sum(sides[axis] == "out" for axis in array.long) < 2
        if is_vector or use.data.is_normalised:
            return Role.NORM
    return Role.OTHER


def _each(axes: Iterable[int], side: Side) -> dict[int, Side]:
    return dict.fromkeys(axes, side)


def _every_side(array: UsedArray, sides: Mapping[int, Side], otherwise: Side) -> tuple[Side, ...]:
    return tuple([sides.get(axis, otherwise) for axis in range(len(array.shape))])


def _lies_in(dim: Dim, roots: set[Dim]) -> bool:
    """Whether a dimension is one of these, or was cut from one by a reshape."""
    return not with_wholes([dim]).isdisjoint(roots)
