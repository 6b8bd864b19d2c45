"""What the imports of another library's state share: put moments and counts into a stack."""

import warnings
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from .._engine.entries import entries, restored
from .._engine.fields import domains
from .._engine.part import AnyPart, Part
from .._engine.stack import layout_of, parts
from .._engine.tunable import kind_of


def built_in(part: Part, known: Collection[str]) -> str | None:
    """The nearest of these classes of ours that a part derives from."""
    ours = (cls for cls in type(part).__mro__ if cls.__module__.startswith("eqopt."))
    return next((cls.__name__ for cls in ours if cls.__name__ in known), None)


def in_running_order(opt: Part) -> list[tuple[str, Any]]:
    """The parts of a single optimizer, as a gradient meets them."""
    layout_of(opt)
    if np.shape(opt.count):
        raise TypeError("State moves in and out of one optimizer at a time, not a batch of them.")
    return sorted(parts(opt), key=lambda x: (kind_of(x[1]) != "transform", x[0].count("/")))


def transplanted(
    opt: AnyPart,
    arrays: dict[str, Any],
    ages: dict[tuple[str, str], int],
    count: int | None,
    source: str,
) -> AnyPart:
    """`opt` holding foreign state.

    Args:
        opt: The initialised optimizer.
        arrays: The new values, under keys of its `state_dict`.
        ages: By a part's prefix and a name, the number of updates in that parameter's slots.
            Slots that are not listed go on as they are: fresh ones stay fresh.
        count: The count, if the source keeps one.
        source: What to call the source in a message.
    """
    before = int(opt.count)
    if count is None and not before and any(map(_has_schedule, dict(parts(opt)).values())):
        warnings.warn(
            f"{source} holds no count, so schedules start at 0. Set it before the import: "
            'opt.load_state_dict(opt.state_dict() | {"count": n}), or "inner/count" in a wrapper.',
            stacklevel=3,
        )
    state, count = entries(opt, decoded=False) | arrays, before if count is None else count
    for prefix, part in parts(opt):
        state = {key: x for key, x in state.items() if not key.startswith(f"{prefix}joined/")}
        state |= {f"{prefix}count": np.int32(count)} if "_count" in vars(part) else {}
        state |= dict(_cohorts(prefix, part, count, ages))
    return restored(opt, state, source)


def _cohorts(
    prefix: str, part: Part, count: int, ages: dict[tuple[str, str], int]
) -> Iterator[tuple[str, Any]]:
    seen: dict[bytes, int] = {}
    for name in (name for name, specs in part._plan.specs.items() if specs):
        cohort = part._plan.cohorts.get(name)
        own_age = np.asarray(part.count) - (
            0 if cohort is None else np.asarray(part._joined[cohort])
        )
        at = np.asarray(count - ages.get((prefix, name), own_age), np.int32)
        if at.any():
            index = seen.setdefault(repr(at.shape).encode() + at.tobytes(), len(seen))
            yield f"{prefix}joined/{index}/{name}", at


def _has_schedule(part: Part) -> bool:
    return any(callable(getattr(part, name)) for name in domains(part))
