"""Checks of a schedule's arguments."""

import itertools
from collections.abc import Iterable
from typing import Any

from .._math import is_traced, show
from .._protocol.fields import label_of
from .._protocol.hyper import Domain


def warmup_levels(warmup_steps: Any) -> tuple[float, ...]:
    """The value that a warm-up starts from, if it is known that there is a warm-up."""
    if is_traced(warmup_steps) or warmup_steps == 0:
        return ()
    return (0.0,)


def sequence(label: str, items: Any, domain: Domain) -> tuple[Any, ...]:
    if not isinstance(items, Iterable) or getattr(items, "ndim", 1) != 1:
        raise TypeError(f"{label} must be a sequence, not {show(items)}.")
    converted = tuple(map(domain.convert, items))
    for index, item in enumerate(converted):
        domain.check(f"{label}[{index}]", item)
    return converted


def numbers(label: str, items: Any, domain: Domain) -> tuple[Any, ...]:
    converted = sequence(label, items, domain)
    for index, number in enumerate(converted):
        refuse_schedule(f"{label}[{index}]", number)
    return converted


def refuse_schedule(label: str, value: Any) -> None:
    if callable(value):
        raise TypeError(f"{label} must be a number, not a schedule. Join combines schedules.")


def check_within_total(schedule: Any, *phases: str) -> None:
    """Check that the lengths in these fields add up to no more than `total_steps`."""
    lengths, total = [getattr(schedule, phase) for phase in phases], schedule.total_steps
    if is_traced((lengths, total)) or any(map(callable, (*lengths, total))):
        return
    if sum(map(int, lengths)) > int(total):
        raise ValueError(
            f"{label_of(schedule, ' + '.join(phases))} must be at most total_steps, which "
            f"includes them, but {' + '.join(map(str, lengths))} > {total}."
        )


def check_boundaries(schedule: Any, field: str) -> None:
    boundaries, phases = schedule.boundaries, getattr(schedule, field)
    if len(phases) != len(boundaries) + 1:
        raise ValueError(
            f"{label_of(schedule, field)} must be one more than its boundaries, but there "
            f"are {len(phases)} {field} and {len(boundaries)} boundaries."
        )
    known = [int(x) for x in boundaries if not is_traced(x)]
    if any(a > b for a, b in itertools.pairwise(known)):
        raise ValueError(f"{label_of(schedule, 'boundaries')} must not decrease, but are {known}.")
