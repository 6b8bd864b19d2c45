"""For `init(carry=)`: how the model has changed, by renamed parameters and by other rows."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from ..._math import is_traced, is_whole, some
from ..._model.parameter import Parameter
from ..._protocol.component import Component, setup_of
from ..leaves import leaf_of

RowSources = Int[Array, " rows"]
"""For each new row, the old row that it continues, or -1 for a fresh one."""


class ModelChanges:
    """The differences between the models of an old optimizer and a new one.

    Attributes:
        new_name: The new name of each old parameter.
        before: The old model's parameters, by their new names.
        rows: The rows of each parameter that has grown or shrunk.
        frozen: The parameters of the new model that do not train.
        changed: The parameters that only one model has, or whose shape, dtype or rows differ.
    """

    def __init__(
        self, old: Component, new: Component, rename: Mapping[str, str], rows: Mapping[str, Any]
    ):
        old_parameters, now = setup_of(old).parameters, setup_of(new).parameters
        self.new_name = _new_names(old_parameters, rename)
        self.before = {self.new_name[name]: x for name, x in old_parameters.items()}
        self.rows: dict[str, RowSources] = {}
        for name, given in rows.items():
            self.rows[name] = _checked_rows(name, given, self.before.get(name), now.get(name))
        self.frozen = setup_of(new).layout.untrained.keys()

        differing = _outlines(self.before) ^ _outlines(now)
        self.changed = {name for name, _, _ in differing} | self.rows.keys()


def _outlines(parameters: Mapping[str, Parameter]) -> set[tuple]:
    return {(name, x.shape, x.dtype) for name, x in parameters.items()}


def _new_names(old_names: Iterable[str], rename: Mapping[str, str]) -> dict[str, str]:
    """The new name of each old parameter. The longest prefix that fits is replaced."""
    found, used = {}, set()
    for name in old_names:
        prefixes = [prefix for prefix in rename if _has_prefix(name, prefix)]
        used.update(prefixes)
        found[name] = name
        if prefixes:
            longest = max(prefixes, key=len)
            found[name] = rename[longest] + name.removeprefix(longest)
    if unknown := [prefix for prefix in rename if prefix not in used]:
        raise ValueError(
            f"Carry's rename: no old name begins with {unknown[0]!r}, as a whole word or number. "
            f"The old names are {some(found)}."
        )
    for name, uses in collections.Counter(found.values()).items():
        if uses > 1:
            raise ValueError(f"Carry's rename gives two parameters the name {name}.")
    return found


def _has_prefix(name: str, prefix: str) -> bool:
    """`layers.1` is a prefix of `layers.1.weight`, but not of `layers.10.weight`."""
    if not name.startswith(prefix):
        return False
    following = name[len(prefix) : len(prefix) + 1]
    cuts_a_word = prefix[-1:].isalnum() and (following.isalnum() or following == "_")
    return not cuts_a_word


def _checked_rows(
    name: str, rows: Any, before: Parameter | None, now: Parameter | None
) -> RowSources:
    if before is None or now is None or not (before.shape and now.shape):
        raise ValueError(
            f"Carry's rows: {name!r} must be an array with rows in both the old model and the new "
            "one. If it was renamed, use its new name."
        )
    rows, limit = jnp.asarray(rows), before.shape[0]
    has_form = is_whole(rows) and rows.dtype != bool and rows.shape == now.shape[:1]
    if not has_form or not (is_traced(rows) or np.all((rows >= -1) & (rows < limit))):
        raise ValueError(
            f"Carry's rows: {name} needs {now.shape[0]} integers, each from -1 to {limit - 1}."
        )
    return rows


def with_rows(old: Array, fresh: Array, rows: RowSources, axis: int) -> Array | None:
    """Pick `rows` of `old` along `axis`, and of `fresh` for -1. `None` if the shapes disagree."""
    if old.ndim != fresh.ndim:
        return None
    taken = jnp.take(old, rows, axis, mode="clip")
    if taken.shape != fresh.shape:
        return None
    is_fresh = jnp.expand_dims(rows < 0, [other for other in range(old.ndim) if other != axis])
    return jnp.where(is_fresh, fresh, taken)


def slots_follow_rows(component: Component, name: str) -> bool:
    """Whether `Carry(rows=)` can pick rows out of every slot of a parameter."""
    setup, leaf = setup_of(component), leaf_of(component, name)
    if not component.can_carry_rows(leaf):
        return False
    shape = setup.trainable[name].shape
    for slot, spec in setup.specs[name].items():
        if component.slot_axes(slot, leaf) is not None:
            # An axis that merges rows with something else, such as splits, cannot be indexed.
            is_clear = 0 not in spec.axes or spec.shape[spec.axes.index(0)] == shape[0]
        else:
            is_clear = _is_clear_by_size(spec.shape, shape)
        if not is_clear:
            return False
    return True


def _is_clear_by_size(slot_shape: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether sizes alone tell which axis of a slot, if any, runs over the parameter's rows."""
    sizes = zip(slot_shape, shape, strict=False)
    if len(slot_shape) == len(shape) and all(size in (1, own) for size, own in sizes):
        return True
    rows = shape[0]
    return rows not in slot_shape or slot_shape.count(rows) == shape.count(rows) == 1
