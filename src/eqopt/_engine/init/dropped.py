"""For `init(carry=)`: list the state that would be lost, and tell the user how to keep it."""

import collections
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._math import is_traced, some
from ..._protocol.component import Component, setup_of
from ..._protocol.fields import tracked_keys
from ..._protocol.nesting import components, tags_of
from ..._protocol.settings import Kind, kind_of
from .changes import ModelChanges


class _Reason(NamedTuple):
    what: str
    fix: str


class DroppedState:
    """Collects the old state that has no place in the new optimizer."""

    def __init__(self) -> None:
        self._names: dict[_Reason, list[str]] = collections.defaultdict(list)

    def add(self, what: str, *names: str, fix: str) -> None:
        """Note that a kind of state would be lost, for these parameters or components."""
        self._names[_Reason(what, fix)].extend(names)

    def add_slots(self, old: Component, old_name: str, changes: ModelChanges) -> None:
        """Note that no new component took the slots that `old` has for a parameter."""
        tags, owner = tags_of(old), type(old).__name__
        name = changes.new_name[old_name]
        if "averages" in tags or "keeps_weights" in tags:
            fix = "To continue from it, use old.eval_params(model) as the model."
            self.add(f"{owner}'s average of the weights", old_name, fix=fix)
        elif "accumulates" in tags:
            is_pending = old.has_pending_gradients()
            if is_traced(is_pending) or np.any(is_pending):
                fix = "Call init right after an update."
                self.add(f"{owner}'s accumulated gradients", old_name, fix=fix)
        elif name in changes.frozen:
            pass  # freezing a parameter says that its moments are no longer wanted
        elif name in changes.rows:
            fix = "Rows can be carried only within one kind of rule, whose state does not mix them."
            self.add(f"{owner}'s state", old_name, fix=fix)
        else:
            fix = (
                "State is kept only if the name, shape, axes and kind of rule are the same. See "
                "eqopt.Carry's rename and rows, and eqopt.import_optax_state."
            )
            self.add(f"{owner}'s state", old_name, fix=fix)

    def add_removed_components(self, old: Component, new: Component) -> None:
        """Note each class that has tracked fields in the old stack, and is not in the new one."""
        kept_classes = {type(component) for _, component in components(new)}
        for _, component in components(old):
            # An accumulator's fields describe its pending gradients, which `add_slots` covers.
            if type(component) in kept_classes or "accumulates" in component.traits:
                continue
            if has_shared_state(component):
                fix = "Keep it in the new optimizer."
                self.add("the state of a wrapper or rule", type(component).__name__, fix=fix)

    def raise_if_any(self) -> None:
        if not self._names:
            return
        lines = [f"  {x.what} ({some(names)}). {x.fix}\n" for x, names in self._names.items()]
        raise ValueError(
            f"carry would drop:\n{''.join(lines)}"
            "If that is what you want, pass carry=eqopt.Carry(old, drop=True)."
        )


def has_shared_state(component: Component) -> bool:
    """Whether it has state that belongs to no parameter, besides its count."""
    fields = tracked_keys(component).keys() - {"_count"}
    return kind_of(component) is not Kind.TRANSFORM and bool(fields)


def has_been_stepped(outermost: Component) -> bool:
    """An optimizer whose counters are all zero has nothing to lose."""
    counters = []
    for _, component in components(outermost):
        fields = [getattr(component, name) for name in tracked_keys(component)]
        arrays = jax.tree.leaves((fields, setup_of(component).joined))
        counters += [x for x in arrays if x.dtype == jnp.int32]
        counters.append(component.has_pending_gradients())
    return is_traced(counters) or any(map(np.any, counters))
