"""Check what a hook returns, and take from it only what it may change."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from .._math import Flag, Named, cast, dtype_of
from .._model.mismatch import complain, differences, same_kind
from .._model.paths import dotted
from .fields import altered, tracked_keys
from .stack import children, map_children

if TYPE_CHECKING:
    from .part import AnyPart


class Run(NamedTuple):
    """A part, or a part's slots, before and after the context advanced it."""

    before: Any
    after: Any
    applied: Flag


def arrays_like(old: Named, new: object, method: str) -> Named:
    if not isinstance(new, dict):
        raise TypeError(f"{method} must return a dict of arrays, not a {type(new).__name__}.")
    if new.keys() != old.keys() or not all(_is_same(x, new[name]) for name, x in old.items()):
        complain(
            f"{method} returned something unlike what it took",
            differences(old, new, same_kind),
            "Return an array of the same shape for each name.",
        )
    return {name: cast(new[name], x.dtype) for name, x in old.items()}


def adopted(part: AnyPart, new: Any, method: str, runs: Iterable[Run] = ()) -> AnyPart:
    """`part` with the state of `new`, but its own hyperparameters."""
    if type(new) is not type(part):
        raise TypeError(f"{method} must return its own part, not a {type(new).__name__}.")
    nested = children(new)
    if nested.keys() != children(part).keys():
        raise TypeError(f"{method} must keep the parts within it, as ctx.run returns them.")
    if any(run.before is x for run in runs for x in (new.state, *nested.values())):
        raise TypeError(
            f"{method} dropped the state that ctx.run or ctx.map returned. Keep it, as in "
            "params, opt = ctx.map(self, ...) and opt.evolve(inner=inner)."
        )
    before, after = (
        {n: getattr(x, n) for n in ("state", *tracked_keys(part))} for x in (part, new)
    )
    old, structure = jax.tree.flatten(before)
    found, found_structure = jax.tree.flatten(after)
    if structure != found_structure or not all(map(_is_same, old, found)):
        expected, values = (
            {dotted(path): x for path, x in jax.tree.leaves_with_path(side)}
            for side in (before, after)
        )
        complain(
            f"{method} returned other state than it took",
            differences(expected, values, _can_hold),
            "State keeps the structure, shapes and dtypes that init gave it.",
        )
        after = structure.unflatten([cast(values[key], x.dtype) for key, x in expected.items()])
    return map_children(altered(part, **after), lambda label, _: nested[label])


def _is_same(old: Array, new: object) -> bool:
    outline = (getattr(new, fact, None) for fact in ("shape", "dtype", "weak_type"))
    return new is old or tuple(outline) == (old.shape, old.dtype, False)


def _can_hold(expected: Array, found: Any) -> bool:
    """A number may change its width, but a fraction must not be cut to a count."""
    if dtype_of(found) == expected.dtype or type(found) is int:
        return True
    wanted, given = (np.dtype(x).kind.replace("V", "f") for x in (expected.dtype, dtype_of(found)))
    return wanted == given
