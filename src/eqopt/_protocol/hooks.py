"""Keep track of the hooks, and find out which of them a class overrides.

A hook is a method of `Component` that the engine calls at a fixed moment, and whose default does
nothing. A declaration is a class attribute that the engine reads, such as `elementwise`.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Method = TypeVar("Method", bound=Callable[..., Any])

HOOKS: dict[str, Callable[..., Any]] = {}
"""The first definition of each hook, by name. An override must accept the same arguments."""

_DEFAULTS: set[Callable[..., Any]] = set()
_DECLARATIONS = (
    "needs",
    "traits",
    "exact_slots",
    "elementwise",
    "slot_family",
    "batch_limit",
    "accelerator_batch_limit",
)
UPDATE_METHODS = {"step_leaf", "step_matrices", "update_leaf", "apply"}


def hook(method: Method) -> Method:
    """Mark a method as the default implementation of a hook."""
    HOOKS.setdefault(method.__name__, method)
    _DEFAULTS.add(method)
    return method


def overridable_names() -> list[str]:
    """The names of all declarations and hooks."""
    return [*_DECLARATIONS, *HOOKS]


def overrides(component: object, name: str) -> bool:
    """Whether the component's class replaces the default implementation of a hook."""
    return getattr(type(component), name) not in _DEFAULTS


def promises(component: object, name: str) -> bool:
    """Whether a promise, such as `elementwise`, was made for the update method that will run.

    A subclass that overrides `step_leaf`, or another update method, does not inherit the promise.
    """
    for cls in type(component).__mro__:
        if name in vars(cls):
            return bool(vars(cls)[name]) and vars(cls)[name] not in _DEFAULTS
        if not UPDATE_METHODS.isdisjoint(vars(cls)):
            return False
    return False


def check_member_names(cls: type) -> None:
    """Reject a field or method that shares a hook's name by accident, since it would be called."""
    reserved = overridable_names()
    for name, annotation in inspect.get_annotations(cls).items():
        if name in reserved and "ClassVar" not in str(annotation):
            raise TypeError(
                f"{cls.__name__} has a field called {name}, but eqopt uses that name. Rename the "
                "field, or drop its annotation if you meant to set the class attribute."
            )
    for name, member in vars(cls).items():
        is_hook = name in HOOKS and name != "init_leaf"
        if is_hook and not _takes_the_arguments_of(member, HOOKS[name]):
            arguments = ", ".join(inspect.signature(HOOKS[name]).parameters)
            raise TypeError(
                f"{cls.__name__}.{name} has the name of a hook, which eqopt calls as "
                f"{name}({arguments}). Give it those arguments, or another name."
            )


def _takes_the_arguments_of(member: Any, default: Callable[..., Any]) -> bool:
    arguments = list(inspect.signature(default).parameters)
    if isinstance(member, staticmethod):
        arguments = arguments[1:]  # it takes no `self`
    if isinstance(member, staticmethod | classmethod):
        member = member.__func__
    try:
        inspect.signature(member).bind(*arguments)
    except TypeError:
        return False
    return True
