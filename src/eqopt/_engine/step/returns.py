"""Check what a hook returns, and keep only the changes that it is allowed to make."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from ..._math import Flag, Named, cast, dtype_of, raise_if_any
from ..._model.mismatch import differences, same_kind
from ..._model.paths import dotted
from ..._protocol.component import AnyComponent, Component
from ..._protocol.fields import altered, tracked_keys
from ..._protocol.nesting import children, map_children


class StateChange(NamedTuple):
    """A component, or its slots, before and after a call of `ctx.run` or `ctx.map`."""

    before: Any
    after: Any
    applied: Flag


class ApplyResult(NamedTuple):
    """What `apply` returned, checked."""

    arrays: Named
    component: Any
    applied: Flag | None  # None if it did not say whether it made an update


def checked_apply(
    component: Component, returned: Any, like: Named, state_changes: list[StateChange]
) -> ApplyResult:
    """Check the two or three values of `apply`. Its arrays must be shaped `like` those it took."""
    if not (isinstance(returned, tuple) and len(returned) in (2, 3)):
        raise TypeError(
            f"{_method(component, 'apply')} must return a pair: a dict of arrays and the optimizer."
        )
    arrays = checked_arrays(component, "apply", returned[0], like)
    new = checked_state(component, "apply", returned[1], state_changes)
    return ApplyResult(arrays, new, returned[2] if len(returned) == 3 else None)


def checked_arrays(component: Component, hook: str, returned: object, like: Named) -> Named:
    """The arrays that a hook returned, checked, and in the dtypes of those that it received."""
    method = _method(component, hook)
    if not isinstance(returned, dict):
        raise TypeError(f"{method} must return a dict of arrays, not a {type(returned).__name__}.")
    has_names = returned.keys() == like.keys()
    if not has_names or not all(_is_alike(x, returned[name]) for name, x in like.items()):
        raise_if_any(
            f"{method} returned arrays that do not match those it was given",
            differences(like, returned, same_kind),
            "Return an array of the same shape for each name.",
        )
    return {name: cast(returned[name], x.dtype) for name, x in like.items()}


def checked_state(
    component: AnyComponent, hook: str, returned: Any, state_changes: Iterable[StateChange] = ()
) -> AnyComponent:
    """`component` with the state of the copy that a hook returned.

    The hyperparameters of that copy are ignored, because its schedules have been evaluated.
    """
    method = _method(component, hook)
    if type(returned) is not type(component):
        raise TypeError(f"{method} must return its own optimizer, not a {type(returned).__name__}.")
    inner = children(returned)
    if inner.keys() != children(component).keys():
        raise TypeError(f"{method} must keep the optimizers within it, as ctx.run returns them.")
    kept = returned.state, *inner.values()
    if any(change.before is x for change in state_changes for x in kept):
        raise TypeError(
            f"{method} dropped the state that ctx.run or ctx.map returned. Keep it, as in "
            "params, opt = ctx.map(self, ...) and opt.evolve(inner=inner)."
        )

    fields = "state", *tracked_keys(component)
    before = {name: getattr(component, name) for name in fields}
    after = {name: getattr(returned, name) for name in fields}
    old_leaves, structure = jax.tree.flatten(before)
    new_leaves, new_structure = jax.tree.flatten(after)
    if structure != new_structure or not all(map(_is_alike, old_leaves, new_leaves)):
        expected, found = _by_path(before), _by_path(after)
        raise_if_any(
            f"{method} returned other state than it took",
            differences(expected, found, _can_hold),
            "State keeps the structure, shapes and dtypes that init gave it.",
        )
        after = structure.unflatten([cast(found[key], x.dtype) for key, x in expected.items()])
    return map_children(altered(component, **after), lambda label, _: inner[label])


def _method(component: Component, hook: str) -> str:
    return f"{type(component).__name__}.{hook}"


def _by_path(tree: Any) -> dict[str, Any]:
    return {dotted(path): x for path, x in jax.tree.leaves_with_path(tree)}


def _is_alike(old: Array, new: Any) -> bool:
    """A quick test, which spares the usual case the cost of building messages."""
    if new is old:
        return True
    is_strong = getattr(new, "weak_type", None) is False
    return is_strong and new.shape == old.shape and new.dtype == old.dtype


def _can_hold(expected: Array, found: Any) -> bool:
    """Whether a cast is harmless. It may change a float's width, but not make it an integer."""
    if dtype_of(found) == expected.dtype or type(found) is int:
        return True
    return _kind(expected.dtype) == _kind(dtype_of(found))


def _kind(dtype: Any) -> str:
    return np.dtype(dtype).kind.replace("V", "f")  # NumPy takes bfloat16 for raw bytes
