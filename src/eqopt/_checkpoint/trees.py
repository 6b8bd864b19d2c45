"""See a user's tree as the named values that a file holds."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
from jax.tree_util import KeyPath, keystr

from .._model.libraries import holds_variables, is_variable, shared_variables, with_sharing
from .._model.paths import unique_names
from .._protocol.component import AnyComponent, Component, is_initialised


class Place(NamedTuple):
    path: KeyPath
    value: Any


def places_of(tree: Any) -> tuple[dict[str, Place], Any]:
    """The values by name, and the treedef that takes them in that order.

    An optimizer is one value. So is a list of plain numbers and strings, whose length may change
    during a run.
    """

    def is_value(x: Any) -> bool:
        return is_optimizer(x) or is_plain_list(x)

    found, treedef = jax.tree.flatten_with_path(tree, is_leaf=is_value)
    names = unique_names([path for path, _ in found], root="root")
    return {name: Place(*place) for name, place in zip(names, found, strict=True)}, treedef


def unboxed(optimizer: AnyComponent) -> AnyComponent:
    """An optimizer without the `Variable` that `nnx.Optimizer` puts around each of its arrays."""

    def content(node: Any) -> Any:
        return jax.tree.leaves(node)[0] if is_variable(node) else node

    return jax.tree.map(content, optimizer, is_leaf=is_variable)


def boxed_like(like: AnyComponent, optimizer: AnyComponent) -> AnyComponent:
    """Undo `unboxed`, with the boxes of `like`."""
    if not holds_variables(like):
        return optimizer

    def boxed(box: Any, array: Any) -> Any:
        return jax.tree.structure(box).unflatten([array])

    return jax.tree.map(boxed, like, optimizer, is_leaf=is_variable)


def is_optimizer(x: object) -> bool:
    return isinstance(x, Component) and is_initialised(x)


def is_text(x: object) -> bool:
    """A member of an enum of strings would not come back as one, so it is left to `like`."""
    return type(x) is str


def is_plain_list(x: object) -> bool:
    return type(x) is list and all(type(item) in (bool, int, float, str) for item in x)


def shared_where_equal(loaded: Any, like: Any) -> Any:
    """Share the Flax variables that `like` shares, unless the file gave them different values.

    `like` may hold one model twice, as a placeholder for both the weights and their average.
    """
    first_paths = shared_variables(like)
    if not first_paths:
        return loaded
    found = jax.tree.leaves_with_path(loaded, is_variable)
    variables = {keystr(path): node for path, node in found}
    distinct = {first: [first] for first in first_paths.values()}
    shared = {}
    for path, first in first_paths.items():
        equal = [x for x in distinct[first] if eqx.tree_equal(variables[x], variables[path])]
        if equal:
            shared[path] = equal[0]
        else:
            distinct[first].append(path)
    return with_sharing(loaded, shared)
