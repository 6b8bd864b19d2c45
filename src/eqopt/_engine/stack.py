"""How parts nest, and what each tells the others through the protocol."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from .._math import Count
from .._model.layout import Layout
from .fields import altered, arguments
from .tunable import kind_of

if TYPE_CHECKING:
    from .part import AnyPart, Part

_TAGS_OF_HOOKS = {"evaluate": "averages", "constrain": "constrains", "listen": "listens"}


def layout_of(part: Part) -> Layout:
    if part._layout is None:
        raise TypeError(
            f"This {type(part).__name__} has no state yet. init returns a new one and "
            "changes nothing in place: opt = opt.init(model)."
        )
    return part._layout


def member(part: Part, name: str, default: Any = None) -> Any:
    """A hook or a declaration of the protocol, if the part's class has one of its own.

    A per-parameter rule may use these names for something else, so there only a class that
    declares its state is asked, and never for `apply` or `needs`.
    """
    is_plain = not hasattr(part, "_has_default_hooks")
    if name in part.__dataclass_fields__ or (is_plain and name in ("apply", "needs")):
        return default
    for members in map(vars, type(part).__mro__):
        is_asked = not part._is_leafwise or members.get("_declares_state")
        if name in members and is_asked and "_has_default_hooks" not in members:
            found = members[name]
            return found.__get__(part) if hasattr(found, "__get__") else found
    return default


def is_elementwise(part: Part) -> bool:
    """The promise is about a formula, so a subclass with another must make it again."""
    for members in map(vars, type(part).__mro__):
        if members.keys() & {"elementwise", "step_leaf", "update_leaf", "apply"}:
            return members.get("elementwise") is True
    return False


def exact_slots(part: Any) -> tuple[str, ...]:
    return part.exact_slots if kind_of(part) == "rule" else member(part, "exact_slots", ())


def tags(part: Any) -> set[str]:
    """A part's `traits` and `needs`, and what follows from them and from its hooks."""
    found = {*member(part, "traits", ()), *member(part, "needs", ())}
    found |= {tag for hook, tag in _TAGS_OF_HOOKS.items() if member(part, hook)}
    if found & {"loss", "residuals"}:
        found |= {"uses_loss"} if member(part, "gradient") else {"uses_loss", "searches"}
    if "scales_loss" in found:
        found.add("uses_loss")
    if kind_of(part) == "wrapper" and part.moves_weights:
        found.add("moves_weights")
    if kind_of(part) == "rule" and member(part, "apply"):
        found.add("whole_tree")
    if "spans_shards" not in found and ("guards" in found or not is_elementwise(part)):
        found.add("couples")
    if part._has_eval_leaf():
        found |= {"averages", "owns_weights"}
    return found


def having(outermost: Part, *wanted: str) -> list[Any]:
    """The parts of a stack that have any of these tags, outermost first."""
    return [part for _, part in parts(outermost) if not tags(part).isdisjoint(wanted)]


def parts(outermost: Part, prefix: str = "") -> Iterator[tuple[str, Part]]:
    """A part and all within it, outermost first, each with the prefix of its keys."""
    yield prefix, outermost
    for label, child in children(outermost).items():
        yield from parts(child, f"{prefix}{label}/")


def map_parts(part: AnyPart, function: Callable[[str, Any], Any], prefix: str = "") -> AnyPart:
    """Apply `function(prefix, part)` to every part, innermost first."""
    part = map_children(part, lambda label, x: map_parts(x, function, f"{prefix}{label}/"))
    return function(prefix, part)


def children(part: Part) -> dict[str, Part]:
    found = {}
    map_children(part, lambda label, child: found.setdefault(label, child))
    return found


def nesting_fields(part: Part) -> set[str]:
    return {label.split(".")[0] for label in children(part)}


def map_children(part: AnyPart, function: Callable[[str, Any], Any]) -> AnyPart:
    if kind_of(part) != "wrapper":
        return part
    changes = {}
    for field in arguments(part):
        name, value = field.name, getattr(part, field.name)
        if is_part(value):
            changes[name] = function(name, value)
        elif isinstance(value, tuple) and value and all(map(is_part, value)):
            changes[name] = tuple(function(f"{name}.{i}", x) for i, x in enumerate(value))
        elif isinstance(value, dict) and value and all(map(is_part, value.values())):
            changes[name] = {k: function(f"{name}.{k}", value[k]) for k in sorted(value)}
    return altered(part, **changes)


def is_part(x: object) -> bool:
    return kind_of(x) not in (None, "setting")


def ages(part: Part, count: Count) -> dict[str, Count]:
    """How many of `count` updates each parameter has seen."""
    by_cohort = {None: count} | {i: count - at for i, at in enumerate(part._joined)}
    return {name: by_cohort[part._plan.cohorts.get(name)] for name in part._layout.trainable}
