"""List and replace the components of a stack, and find those that have a tag."""

from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

from .component import AnyComponent, Component
from .fields import altered, arguments, is_static
from .hooks import overrides, promises
from .settings import Kind, kind_of
from .tags import Tag

_TAGS_OF_HOOKS: dict[str, Tag] = {
    "constrain": "constrains",
    "evaluate": "averages",
    "listen": "listens",
    "loss_factor": "scales_loss",
    "proximal": "penalises",
    "replica_axes": "distributes",
}
_GROUP = "inner."  # a wrapper whose `inner` is a dict has a group for each key


def tags_of(component: Component) -> set[Tag]:
    """A component's `traits` and `needs`, and the tags that follow from its class and hooks."""
    tags: set[Tag] = {*component.traits, *component.needs, *component._implied_tags()}
    for name, tag in _TAGS_OF_HOOKS.items():
        if overrides(component, name):
            tags.add(tag)
    if "loss" in tags or "residuals" in tags:
        tags.add("uses_loss")
        # One with a `gradient` hook, such as SAM, uses the loss for a gradient, not for a search.
        if not overrides(component, "gradient"):
            tags.add("searches")
    if "scales_loss" in tags:
        tags.add("uses_loss")
    combines_entries = "guards" in tags or not promises(component, "elementwise")
    if combines_entries and "spans_shards" not in tags:
        tags.add("couples")
    return tags


def having(outermost: Component, *tags: Tag) -> list[Any]:
    """The components of a stack that have any of these tags, outermost first."""
    return [x for _, x in components(outermost) if not tags_of(x).isdisjoint(tags)]


def components(outermost: Component, prefix: str = "") -> Iterator[tuple[str, Component]]:
    """A component and all inside it, outermost first, each with a prefix such as `"inner/"`."""
    yield prefix, outermost
    for label, child in children(outermost).items():
        yield from components(child, f"{prefix}{label}/")


def map_components(
    outermost: AnyComponent, function: Callable[[str, Any], Any], prefix: str = ""
) -> AnyComponent:
    """Replace every component by `function(prefix, component)`, innermost first."""

    def map_child(label: str, child: Component) -> Component:
        return map_components(child, function, f"{prefix}{label}/")

    return function(prefix, map_children(outermost, map_child))


def children(component: Component) -> dict[str, Component]:
    """The components directly inside, by label: `inner`, `inner.head` or `transforms.0`."""
    found = {}
    map_children(component, lambda label, child: found.setdefault(label, child))
    return found


def map_children(component: AnyComponent, function: Callable[[str, Any], Any]) -> AnyComponent:
    """Replace each component directly inside by `function(label, child)`."""
    if kind_of(component) is not Kind.WRAPPER:
        return component
    changes = {}
    for field in arguments(component):
        name, value = field.name, getattr(component, field.name)
        if is_component(value):
            changes[name] = function(name, value)
        elif isinstance(value, tuple) and value and all(map(is_component, value)):
            changes[name] = tuple(function(f"{name}.{i}", x) for i, x in enumerate(value))
        elif isinstance(value, dict) and value and all(map(is_component, value.values())):
            changes[name] = {key: function(f"{name}.{key}", value[key]) for key in sorted(value)}
    return altered(component, **changes)


def nesting_fields(component: Component) -> set[str]:
    """The names of the fields that hold the components directly inside it."""
    return {label.partition(".")[0] for label in children(component)}


def settings_of(component: Component) -> dict[str, Any]:
    """A component's hyperparameters, and any other arrays that its constructor took, by name."""
    nesting = nesting_fields(component)
    names = [field.name for field in arguments(component) if not is_static(field)]
    return {name: getattr(component, name) for name in names if name not in nesting}


def group_of(prefix: str) -> str:
    """The group of the component at this prefix, such as `"head"` or `"a/b"`, or else `""`."""
    labels = [label for label in prefix.split("/") if label.startswith(_GROUP)]
    return "/".join(label.removeprefix(_GROUP) for label in labels)


def is_component(x: object) -> TypeGuard[Component]:
    return kind_of(x) not in (None, Kind.SETTING)
