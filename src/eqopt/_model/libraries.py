"""Recognise the objects of Flax and paramax by their class names, without importing either."""

import functools
from collections.abc import Collection, Iterable, Mapping

import jax
import jax.tree_util as jtu
from jaxtyping import PyTree


@functools.lru_cache(maxsize=1024)
def class_names(cls: type, package: str) -> frozenset[str]:
    """The names of a class and its bases, leaving out those that `package` does not define."""
    bases = (base for base in cls.__mro__ if f"{base.__module__}.".startswith(f"{package}."))
    return frozenset(base.__name__ for base in bases)


def is_variable(node: object) -> bool:
    """Whether it is one of the boxes that Flax NNX keeps its arrays in."""
    return "Variable" in class_names(type(node), "flax")


def holds_variables(tree: PyTree) -> bool:
    return any(map(is_variable, jax.tree.leaves(tree, is_leaf=is_variable)))


def is_flax_state(box: type | None, ancestors: Iterable[type]) -> bool:
    """Whether a leaf is in a `Variable` other than a `Param`, or is bare in an NNX module."""
    if box is not None:
        return "Param" not in class_names(box, "flax")
    return any("Module" in class_names(cls, "flax.nnx") for cls in ancestors)


def is_non_trainable(cls: type) -> bool:
    return "NonTrainable" in class_names(cls, "paramax")


def only_wraps(cls: type) -> bool:
    """Whether the class only wraps an array, which belongs to the layer around the wrapper."""
    return is_non_trainable(cls) or "AxisMetadata" in class_names(cls, "flax")


def shared_variables(tree: PyTree) -> dict[str, str]:
    """For an NNX `Variable` that is in several places, map each later path to the first one."""
    first_paths, shared = {}, {}
    for keys, node in jtu.tree_leaves_with_path(tree, is_variable):
        path = jtu.keystr(keys)
        if is_variable(node) and first_paths.setdefault(id(node), path) != path:
            shared[path] = first_paths[id(node)]
    return shared


def with_sharing(tree: PyTree, shared: Mapping[str, str]) -> PyTree:
    """Make `shared_variables` shared again, since unflattening makes a copy for each place."""
    pairs, treedef = jax.tree.flatten_with_path(tree, is_variable)
    nodes = {jtu.keystr(keys): node for keys, node in pairs}
    return treedef.unflatten([nodes.get(shared.get(path, path), x) for path, x in nodes.items()])


def linen_statistics(names: Collection[str]) -> set[str]:
    """The names under `batch_stats`, in a dict of Flax linen's that also has `params`."""

    def holder_of(key: str, name: str) -> str | None:
        before, found, _ = f".{name}".partition(f".{key}.")
        return before if found else None

    holders = {holder_of("params", name) for name in names} - {None}
    return {name for name in names if holder_of("batch_stats", name) in holders}
