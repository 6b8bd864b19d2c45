"""Typed state: read a part's declared slots, and have jaxtyping check them."""

import re
import typing
from collections.abc import Mapping
from typing import Any, NotRequired, Required

from beartype.door import is_bearable
from jaxtyping import Array, Shaped, jaxtyped
from typing_extensions import is_typeddict

from .._math import show


def state_argument(bases: tuple) -> Any:
    """The `TypedDict`, or `dict[str, annotation]`, among the type arguments of `bases`."""
    found = (x for base in bases for x in typing.get_args(base))
    return next((x for x in found if is_typeddict(x) or typing.get_origin(x) is dict), None)


def declared_slots(state_type: Any) -> dict[str, tuple[Any, bool]] | None:
    """Each slot's annotation and whether it is required, if the slots have fixed names."""
    if not is_typeddict(state_type):
        return None
    slots = {}
    for slot, hint in typing.get_type_hints(state_type, include_extras=True).items():
        # With postponed annotations, `__required_keys__` does not see these two.
        if (marker := typing.get_origin(hint)) in (Required, NotRequired):
            slots[slot] = typing.get_args(hint)[0], marker is Required
        else:
            slots[slot] = hint, slot in state_type.__required_keys__
    return slots


def violations(state_type: Any, param: Array, state: Mapping[str, Any]) -> list[str]:
    """A line for each slot that breaks its annotation, with `*shape` that of `param`."""
    if state_type is None:
        return []
    slots = declared_slots(state_type)
    if slots is None:
        slots = dict.fromkeys(state, (typing.get_args(state_type)[1], True))
    lines = [f"{s} is not declared, but is {show(x)}" for s, x in state.items() if s not in slots]
    with jaxtyped("context"):
        isinstance(param, Shaped[Array, "*shape"])  # pyright: ignore[reportArgumentType]
        for slot, (annotation, is_required) in slots.items():
            wanted = f"{slot} is declared as {_spelt(annotation)}"
            if slot not in state:
                lines += [f"{wanted}, but is missing"] * is_required
            elif not is_bearable(x := state[slot], annotation):
                found = f"{x.dtype} of shape {x.shape}" if hasattr(x, "shape") else show(x)
                lines.append(f"{wanted}, but is {found}, for a parameter of shape {param.shape}")
    return lines


def _spelt(annotation: Any) -> str:
    text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    return re.sub(r"[\w.]+\.Array", "Array", text)
