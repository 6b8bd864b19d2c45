"""Keep the state of Flax NNX modules: batch statistics, and the counters of random keys.

NNX holds such state in `Variable` objects, which a loss updates in place. Flattening a PyTree
copies these objects, once for each place that holds one. Without the code here, the loss's updates
would be lost, and two layers that share a key would draw the same random numbers.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from .._math import Tree, is_array
from .libraries import holds_variables, is_flax_state, is_variable, shared_variables, with_sharing
from .paths import Flat, Structure, Use, dotted

Variable: TypeAlias = Any
"""A `flax.nnx.Variable`. eqopt does not import Flax."""


class StateVariables:
    """The Flax variables in a tree that are not `Param`s, numbered in order.

    The methods also take other trees that hold variables in the same places, such as the same
    model with new weights.

    Attributes:
        originals: Each variable once, even if the tree holds it in several places.
    """

    def __init__(self, tree: PyTree):
        in_each_place = _state_variables_in(tree)
        by_identity = {id(variable): variable for variable in in_each_place}
        numbers = {identity: number for number, identity in enumerate(by_identity)}
        self.originals: list[Variable] = list(by_identity.values())
        self._number_in_each_place = [numbers[id(variable)] for variable in in_each_place]

    def read(self, tree: PyTree) -> list[Variable]:
        """The variable that `tree` holds for each number."""
        found = zip(self._number_in_each_place, _state_variables_in(tree), strict=True)
        return list(dict(found).values())

    def write(self, tree: Tree, variables: Sequence[Variable]) -> Tree:
        """A copy of `tree` that holds these variables, each in all of its places."""
        if not variables:
            return tree
        nodes, structure = jax.tree.flatten(tree, is_leaf=is_variable)
        places = [position for position, node in enumerate(nodes) if is_state_variable(node)]
        for position, number in zip(places, self._number_in_each_place, strict=True):
            nodes[position] = variables[number]
        return structure.unflatten(nodes)

    def call_on_copies(
        self, function: Callable[..., Any], arguments: tuple, variables: Sequence[Variable]
    ) -> tuple[Any, dict[int, Variable]]:
        """Call `function(*arguments)`, with copies of `variables` written into the arguments.

        Returns its result, and the copies that it updated, by number.
        """
        copies = jax.tree.map(lambda x: x, list(variables))
        arguments = self.write(arguments, copies)
        nodes = jax.tree.leaves_with_path(arguments, is_variable)
        result = function(*arguments)
        _check_no_variable_was_replaced(nodes, jax.tree.leaves_with_path(arguments, is_variable))
        updated = {}
        for number, copy in enumerate(copies):
            before, after = jax.tree.leaves(variables[number]), jax.tree.leaves(copy)
            if any(map(operator.is_not, before, after)):
                updated[number] = copy
        return result, updated

    def update_in_place(self, tree: PyTree, updated: Mapping[int, Variable]) -> None:
        """Give new values to those of the original variables that `tree` holds."""
        held = set(map(id, _state_variables_in(tree)))
        for number, new in updated.items():
            if id(self.originals[number]) in held:
                self.originals[number][...] = new[...]


def is_state_variable(node: object) -> bool:
    """Whether it is a Flax variable other than a `Param`."""
    return is_variable(node) and is_flax_state(type(node), ancestors=())


@functools.lru_cache(maxsize=256)
def is_flax_model(model: Structure) -> bool:
    """Whether the model holds any Flax variable."""
    return any(site.box is not None for site in model.sites)


def with_state_shared_like(model: Flat, new: Tree) -> Tree:
    """`new`, a rebuilt `model`, with the state variables that `model` shares shared again."""
    # A shared variable gives the same array in each of its places, which is quick to rule out.
    state_arrays = [model.leaves[position] for position in _state_positions(model.structure)]
    if len(set(map(id, state_arrays))) == len(state_arrays):
        return new
    variables = StateVariables(model.tree)
    return variables.write(new, variables.read(new))


@functools.lru_cache(maxsize=256)
def _state_positions(model: Structure) -> list[int]:
    """The positions of the leaves that are held in state variables."""
    sites = enumerate(model.sites)
    return [position for position, site in sites if site.box is not None and site.use is Use.STATE]


def map_keeping_shared(function: Callable[[Any], Any], tree: Tree) -> Tree:
    """As `jax.tree.map`, but a variable that is in several places stays one variable."""
    mapped, shared = jax.tree.map(function, tree), shared_variables(tree)
    return with_sharing(mapped, shared) if shared else mapped


def with_new_variables(tree: Tree) -> Tree:
    """A copy that the current trace may write to, as Flax's transforms do even to a `Param`."""
    if not holds_variables(tree):
        return tree
    return map_keeping_shared(lambda x: x, tree)


def recording_assignments(loss_fn: Callable[..., Any]) -> Callable[..., tuple[Any, dict]]:
    """A loss that also returns, by path, the arrays that it assigned in the model."""

    def recording(model: PyTree, /, *args: Any, **kwargs: Any) -> tuple[Any, dict]:
        before = Flat(model)
        returned = loss_fn(model, *args, **kwargs)
        return returned, _assigned_arrays(before, Flat(model))

    return recording


def _assigned_arrays(before: Flat, after: Flat) -> dict[str, Any]:
    """The new values, by path, of the arrays that NNX modules hold outside any variable."""
    assigned = {}
    for site, leaf in after:
        position = before.structure.positions.get(site.path)
        is_bare = site.use is Use.STATE and site.box is None and is_array(leaf)
        if is_bare and position is not None and leaf is not before.leaves[position]:
            assigned[site.path] = leaf
    return assigned


def _check_no_variable_was_replaced(
    before: list[tuple[KeyPath, Any]], after: list[tuple[KeyPath, Any]]
) -> None:
    """Refuse `self.count = nnx.Variable(...)` in a loss. Each list has the nodes of a tree."""
    now = dict(after)
    for path, node in before:
        if is_state_variable(node) and now.get(path, node) is not node:
            field = dotted(path[-1:])
            raise TypeError(
                f"The loss replaces the variable {field} of an NNX module, and the new one would "
                f"be lost. Update it in place, with self.{field}[...] = value."
            )


def _state_variables_in(tree: PyTree) -> list[Variable]:
    return list(filter(is_state_variable, jax.tree.leaves(tree, is_leaf=is_variable)))
