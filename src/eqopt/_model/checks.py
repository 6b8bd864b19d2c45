"""Refuse a model that would not train, or not be saved, as its author expects."""

import collections
import inspect
from collections.abc import Callable, Mapping

import equinox as eqx
import jax
import numpy as np

from .._math import is_array, is_inexact_array, is_numeric, is_traced, is_whole, some
from .layout import Layout
from .paths import Flat, Use

_DEEPEST = 6  # how many objects deep to look for hidden arrays


def check_model(model: Flat, layout: Layout) -> None:
    """Raise an error if some weights would silently not train, or tied ones would drift apart."""
    leaves = {site.name: leaf for site, leaf in model if site.use is Use.PARAMETER}
    check_no_hidden_arrays(leaves, "trained", is_inexact_array)
    has_integers = any(is_whole(leaf) or type(leaf) is int for leaf in leaves.values())
    if has_integers and not layout.parameters:
        raise TypeError(
            "There is nothing to train, because the tree holds only integers. Cast them to "
            "floating point, as in 1.0 or x.astype(float)."
        )
    _check_no_ties({name: leaf for name, leaf in leaves.items() if name in layout.trainable})


def check_no_hidden_arrays(
    leaves: Mapping[str, object], verb: str, is_wanted: Callable[[object], bool] = is_array
) -> None:
    """JAX treats an object that is not a PyTree as a single leaf, whatever arrays it holds."""
    for name, leaf in leaves.items():
        if _hides_arrays(leaf, is_wanted):
            raise TypeError(
                f"{name}, a {type(leaf).__name__}, holds arrays but is not a PyTree, so they "
                f"cannot be {verb}. Make it an eqx.Module or a plain dict, or register it with "
                "jax.tree_util. If they are constants, hold it in a static field, "
                "eqx.field(static=True), or leave it out of the tree."
            )


def check_nothing_was_meant_to_train(model: Flat) -> None:
    """Raise an error if a tree without parameters holds arrays that were meant to train."""
    if any(site.holder == 0 for site, _ in model):
        raise TypeError(
            "init was given an optimizer in place of a model, and an optimizer has no parameters "
            "of its own. To train its hyperparameters, name them, as in "
            "init(opt, trainable='learning_rate')."
        )
    check_no_hidden_arrays({site.name: leaf for site, leaf in model}, "trained", is_inexact_array)
    if state := [x.name for x, leaf in model if x.use is Use.STATE and is_inexact_array(leaf)]:
        raise TypeError(
            "There is nothing to train, because only an nnx.Param trains by default, and the model "
            f"holds only {some(state)}. Name what should train, as in "
            f"init(model, trainable={state[0]!r})."
        )


def _check_no_ties(leaves: Mapping[str, object]) -> None:
    """A PyTree has no shared leaves, so one matrix in two places would become two matrices."""
    names_by_identity = collections.defaultdict(list)
    for name, leaf in leaves.items():
        has_values = not (is_traced(leaf) or isinstance(leaf, jax.ShapeDtypeStruct))
        if is_array(leaf) and leaf.ndim > 1 and has_values:
            names_by_identity[id(leaf)].append(name)
    for names in names_by_identity.values():
        # A constant matrix, such as one jnp.zeros used twice, is just an initial value.
        if len(names) > 1 and not _is_constant(leaves[names[0]]):
            raise ValueError(
                f"{some(names)} are one array, but would be trained separately and drift apart. "
                "Tie them with eqx.nn.Shared. If they are only meant to start with the same "
                "values, give each its own copy with jnp.copy(x)."
            )


def _is_constant(array: object) -> bool:
    values = np.asarray(array).ravel()
    return bool(np.all(values == values[:1]))


def _hides_arrays(leaf: object, is_wanted: Callable[[object], bool]) -> bool:
    if is_numeric(leaf):
        return False
    seen = {}  # the objects themselves are kept, so that their ids stay unique
    level = [leaf]
    for _ in range(_DEEPEST):
        if any(map(is_wanted, level)):
            return True
        holders = {id(x): x for x in level if id(x) not in seen and not is_numeric(x)}
        seen |= holders
        level = [x for holder in holders.values() for x in _contents(holder)]
    return False


def _contents(holder: object) -> list[object]:
    if inspect.isroutine(holder) or inspect.isclass(holder) or inspect.ismodule(holder):
        return []
    if isinstance(holder, eqx.Module):
        return jax.tree.leaves(holder)
    if isinstance(holder, Mapping):
        return list(holder.values())
    if isinstance(holder, list | tuple | set | frozenset | collections.deque):
        return list(holder)
    slots = [getattr(holder, name, None) for name in getattr(type(holder), "__slots__", ())]
    return [*getattr(holder, "__dict__", {}).values(), *slots]
