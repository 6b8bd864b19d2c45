"""Gather the metrics of a stack."""

from jaxtyping import Array

from ..._math import Count
from ..._protocol.component import Component
from ..._protocol.fields import tracked_keys
from ..._protocol.hooks import overrides
from ..._protocol.hyper import domains
from ..._protocol.nesting import children, group_of
from ..._protocol.settings import Kind, kind_of, scheduled


def metrics_of(component: Component, step: Count) -> dict[str, Array]:
    """A component's public tracked fields, its learning rate, and the metrics of all inside it."""
    names = [name for name in tracked_keys(component) if not name.startswith("_")]
    found = {name: getattr(component, name) for name in names}
    has_rate = kind_of(component) is Kind.RULE and "learning_rate" in domains(component)
    now = component
    if has_rate or overrides(component, "report"):
        now = scheduled(component, step)
    if has_rate and vars(now)["learning_rate"] is not None:
        found["learning_rate"] = vars(now)["learning_rate"]

    for label, child in reversed(children(component).items()):
        group = group_of(label)
        for key, value in metrics_of(child, step).items():
            if group:
                found[f"{group}/{key}"] = value
            elif key in found:
                found[f"{label}/{key}"] = value
            else:
                found[key] = value
    return now.report(found)
