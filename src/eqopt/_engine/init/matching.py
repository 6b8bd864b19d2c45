"""For `init(carry=)`: decide which old component each new one takes a parameter's state from."""

import collections
import inspect
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from ..._protocol.component import Component, setup_of
from ..._protocol.nesting import components
from ..._protocol.settings import Kind, kind_of


class Source(NamedTuple):
    """One parameter of one old component."""

    prefix: str  # where that component is in its stack
    old_name: str


def sources_of(
    new: Component, old: Component, new_name: Mapping[str, str]
) -> dict[str, dict[str, Source]]:
    """Where state could come from, by the prefix of a new component and then by parameter."""
    available = collections.defaultdict(list)
    for prefix, component in components(old):
        family = _family(component)
        for old_name in setup_of(component).trainable:
            available[family, new_name[old_name]].append(Source(prefix, old_name))

    sources = {}
    for prefix, component in components(new):
        family = _family(component)
        sources[prefix] = {}
        for name in setup_of(component).trainable:
            # Two components of one family may hold the same parameter. They pair up in order.
            if available[family, name]:
                sources[prefix][name] = available[family, name].pop(0)
    return sources


def _family(component: Component) -> Hashable:
    """A key that is equal for components that can use each other's slots."""
    if component.slot_family is not None:
        return component.slot_family
    if kind_of(component) is not Kind.RULE or not component._is_per_parameter:
        return type(component)
    rules = [cls for cls in type(component).__mro__ if issubclass(cls, Component)]
    ancestor = [cls for cls in rules if not inspect.isabstract(cls)][-1]
    # Compare by name, so that a class which a notebook defines again is still the same rule.
    return ancestor.__module__, ancestor.__qualname__
