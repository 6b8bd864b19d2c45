"""Gather the metrics of a stack."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jaxtyping import Array

from .._math import Count
from .fields import domains, tracked_keys
from .stack import children, member
from .tunable import kind_of, scheduled

if TYPE_CHECKING:
    from .part import Part


def metrics_of(part: Part, step: Count) -> dict[str, Array]:
    found = {name: getattr(part, name) for name in tracked_keys(part) if not name.startswith("_")}
    has_rate = kind_of(part) == "rule" and "learning_rate" in domains(part)
    now = scheduled(part, step) if has_rate or member(part, "report") else part
    if has_rate and (rate := vars(now)["learning_rate"]) is not None:
        found["learning_rate"] = rate
    for label, child in reversed(children(part).items()):
        is_group = label.startswith("inner.")
        for key, value in metrics_of(child, step).items():
            prefix = label.removeprefix("inner.") + "/" if is_group or key in found else ""
            found[prefix + key] = value
    return member(now, "report", dict)(found)
