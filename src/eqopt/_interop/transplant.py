"""Put another library's moments and counts into an optimizer. Both imports use this."""

import operator
from collections.abc import Collection
from typing import Any

import numpy as np

from .._checkpoint.entries import entries
from .._checkpoint.restore import restored
from .._protocol.component import AnyComponent, Component, setup_of
from .._protocol.fields import tracked_keys
from .._protocol.hyper import domains
from .._protocol.nesting import components
from .._protocol.settings import Kind, held_modules, kind_of

Ages = dict[tuple[str, str], int]
"""By a component's prefix and a parameter's name, the number of updates in its slots."""


def built_in(component: Component, known: Collection[str]) -> str | None:
    """The name of the nearest built-in class, out of `known`, that a component derives from."""
    for cls in type(component).__mro__:
        if cls.__module__.startswith("eqopt.") and cls.__name__ in known:
            return cls.__name__
    return None


def in_running_order(opt: Component) -> list[tuple[str, Any]]:
    """The components of a single optimizer with their prefixes: transforms first, outside in."""
    setup_of(opt)  # raises if it is not initialised
    if np.shape(opt.count):
        raise TypeError("State moves in and out of one optimizer at a time, not a batch of them.")

    def position(item: tuple[str, Component]) -> tuple[bool, int]:
        prefix, component = item
        return kind_of(component) is not Kind.TRANSFORM, prefix.count("/")

    return sorted(components(opt), key=position)


def count_to_resume_at(opt: Component, given: int | None, found: int | None, source: str) -> int:
    """The count that the user gave, or else that of the foreign state, or else that of `opt`."""
    if given is not None:
        if isinstance(given, bool) or not 0 <= operator.index(given) < 2**31:
            raise ValueError(f"count must be a whole number from 0 to 2**31 - 1, not {given!r}.")
        return operator.index(given)
    if found is not None:
        return found
    if not opt.count and any(_has_schedule(component) for _, component in components(opt)):
        raise ValueError(
            f"{source} holds no count, so the schedules of this {type(opt).__name__} would start "
            "again at 0. Pass count=, the number of updates that the run has made."
        )
    return int(opt.count)


def transplanted(
    opt: AnyComponent, arrays: dict[str, Any], ages: Ages, count: int, source: str
) -> AnyComponent:
    """`opt` holding foreign state.

    Args:
        opt: The initialised optimizer.
        arrays: The new values, under keys of its `state_dict`.
        ages: The number of updates in each parameter's slots. Those not listed keep theirs.
        count: The count that schedules are to see.
        source: What to call the foreign state in a message.
    """
    state = entries(opt) | arrays
    for prefix, component in components(opt):
        state = {key: x for key, x in state.items() if not key.startswith(f"{prefix}joined/")}
        state |= _joined_entries(prefix, component, count, ages)
        if "_count" in tracked_keys(component):
            state[f"{prefix}count"] = np.int32(count)
    return restored(opt, state, source)


def _joined_entries(prefix: str, component: Component, count: int, ages: Ages) -> dict[str, Any]:
    """An entry `joined/COHORT/NAME` for each parameter whose age is not `count`."""
    setup = setup_of(component)
    own_ages = setup.ages(component.count)
    cohorts, found = {}, {}
    for name, specs in setup.specs.items():
        age = np.asarray(ages.get((prefix, name), own_ages[name]))
        joined = np.asarray(count - age, np.int32)
        if specs and joined.any():
            cohort = cohorts.setdefault((joined.shape, joined.tobytes()), len(cohorts))
            found[f"{prefix}joined/{cohort}/{name}"] = joined
    return found


def _has_schedule(module: Any) -> bool:
    has_own = any(callable(getattr(module, name)) for name in domains(module))
    return has_own or any(map(_has_schedule, held_modules(module).values()))
