"""Read the types that a class declares for its slots, and check them with jaxtyping."""

import re
import typing
from collections.abc import Mapping
from typing import Any, NamedTuple, NotRequired, Required

from beartype.door import is_bearable
from jaxtyping import Array, Shaped, jaxtyped
from typing_extensions import is_typeddict

from .._math import is_array, show


class DeclaredSlot(NamedTuple):
    annotation: Any
    is_required: bool


def state_argument(bases: tuple) -> Any:
    """The `TypedDict`, or `dict[str, annotation]`, among the type arguments of `bases`."""
    for base in bases:
        for argument in typing.get_args(base):
            if is_typeddict(argument) or typing.get_origin(argument) is dict:
                return argument
    return None


def declared_slots(state_type: Any) -> dict[str, DeclaredSlot] | None:
    """The slots of a `TypedDict`, or `None` if the slots have no fixed names."""
    if not is_typeddict(state_type):
        return None
    slots = {}
    for slot, hint in typing.get_type_hints(state_type, include_extras=True).items():
        marker = typing.get_origin(hint)
        # With postponed annotations, `__required_keys__` does not see these two markers.
        if marker in (Required, NotRequired):
            slots[slot] = DeclaredSlot(typing.get_args(hint)[0], marker is Required)
        else:
            slots[slot] = DeclaredSlot(hint, slot in state_type.__required_keys__)
    return slots


def violations(state_type: Any, param: Array, state: Mapping[str, Any]) -> list[str]:
    """A line of text for each slot that breaks its annotation. `*shape` is that of `param`."""
    if state_type is None:
        return []
    declared = declared_slots(state_type)
    if declared is None:
        _, annotation = typing.get_args(state_type)
        declared = dict.fromkeys(state, DeclaredSlot(annotation, True))

    lines = []
    for slot, array in state.items():
        if slot not in declared:
            lines.append(f"{slot} is not declared, but is {show(array)}")
    with jaxtyped("context"):
        # This check binds `*shape` for those that follow.
        isinstance(param, Shaped[Array, "*shape"])  # pyright: ignore[reportArgumentType]
        for slot, (annotation, is_required) in declared.items():
            if slot in state and not is_bearable(state[slot], annotation):
                found = f"{_outline(state[slot])}, for a parameter of shape {param.shape}"
            elif slot not in state and is_required:
                found = "missing"
            else:
                continue
            lines.append(f"{slot} is declared as {_spelt(annotation)}, but is {found}")
    return lines


def _outline(x: object) -> str:
    return f"{x.dtype} of shape {x.shape}" if is_array(x) else show(x)


def _spelt(annotation: Any) -> str:
    text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    return re.sub(r"[\w.]+\.Array", "Array", text)
