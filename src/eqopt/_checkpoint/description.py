"""What a checkpoint says about an optimizer besides its arrays."""

import zlib
from collections.abc import Iterator, Set
from typing import Any, NotRequired, TypedDict

from .._engine.leaves import axes_behind_slots
from .._model.selectors import Selection
from .._protocol.component import Component, setup_of
from .._protocol.fields import arguments, is_labelled, is_static
from .._protocol.nesting import components
from .._protocol.settings import Kind, held_modules, kind_of
from .entries import setting_entries


class Description(TypedDict):
    """The keys of each dict are the prefixes of components, or the keys of their fields."""

    classes: dict[str, str]
    options: dict[str, str]  # static fields, and the classes of schedules and projections
    parameters: dict[str, str]  # a checksum of the names that each component trains
    hyperparameters: list[str]  # which keys are settings, and not state
    axes: NotRequired[dict[str, str]]  # for each parameter whose slots depend on its axes
    constructed: NotRequired[dict[str, Any]]  # the fingerprint, by setting


def describe(outermost: Component, also: Set[str] = frozenset()) -> Description:
    """Describe an optimizer. The names in `also` are added to every set of parameters."""
    classes, options, parameters, axes = {}, {}, {}, {}
    for prefix, component in components(outermost):
        classes[prefix] = type(component).__name__
        parameters[prefix] = _checksum(setup_of(component).trainable.keys() | also)
        options |= {key: _text(value, also) for key, value in _options(component, prefix)}
        for name in setup_of(component).trainable:
            if text := axes_behind_slots(component, name):
                axes[prefix + name] = text
    return {
        "axes": axes,
        "classes": classes,
        "options": options,
        "parameters": parameters,
        "hyperparameters": list(setting_entries(outermost)),
    }


def options_made_by_roles(outermost: Component) -> list[str]:
    """The keys of the options that hold what a `Role` picked."""
    keys = []
    for prefix, component in components(outermost):
        for key, value in _options(component, prefix):
            if isinstance(value, Selection) and value.by_role:
                keys.append(key)
    return keys


def is_description(found: Any) -> bool:
    """Whether JSON from a file has the form of a `Description`. Other JSON may also raise."""
    texts = list(found["hyperparameters"])
    for section in ("classes", "options", "parameters"):
        texts += found[section].values()
    texts += found.get("axes", {}).values()
    has_containers = isinstance(found["hyperparameters"], list) and isinstance(
        found.get("constructed", {}), dict
    )
    return has_containers and all(isinstance(text, str) for text in texts)


def _options(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """A module's static fields, and the classes and static fields of the modules that it holds."""
    for field in arguments(module):
        key, value = prefix + field.name, getattr(module, field.name)
        if is_labelled(field):
            # Groups pair up by name, whatever their order, and have `parameters` of their own.
            if not isinstance(getattr(module, "inner", None), dict):
                for index, (_, selection) in enumerate(value):
                    yield f"{prefix}{field.name.lstrip('_')}.{index}", selection
        elif field.name.startswith("_"):
            continue
        elif is_static(field):
            yield key, value
        elif isinstance(value, tuple):
            for index, item in enumerate(value):
                if kind_of(item) is Kind.SETTING:
                    yield from _options_of_held(item, f"{key}.{index}")
        elif kind_of(value) is Kind.SETTING or field.name in held_modules(module):
            yield from _options_of_held(value, key)


def _options_of_held(module: Any, key: str) -> Iterator[tuple[str, Any]]:
    yield key, _ClassName(type(module).__name__)
    yield from _options(module, f"{key}.")


class _ClassName(str):
    """A string that is written without quotes."""

    def __repr__(self) -> str:
        return str(self)


def _text(value: Any, also: Set[str]) -> str:
    """A text that is the same in every process and release. All functions have the same one."""
    if isinstance(value, Selection):
        return _checksum(value.names | also)
    if isinstance(value, tuple):
        return f"({', '.join(_text(x, also) for x in value)})"
    if isinstance(value, str | int | float | None):
        return repr(value)
    return "a function" if callable(value) else "an object"


def _checksum(names: Set[str]) -> str:
    checksum = zlib.crc32("\n".join(sorted(names)).encode())
    return f"{len(names)} parameters (checksum {checksum:08x})"
