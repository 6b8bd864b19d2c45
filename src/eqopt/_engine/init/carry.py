"""Continue an earlier optimizer's state in a new one. This implements `init(carry=)`."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike

from ..._math import is_complex, own_copy
from ..._protocol.component import AnyComponent, Component, setup_of, with_setup
from ..._protocol.fields import altered, tracked_keys
from ..._protocol.nesting import components, is_component, map_components, tags_of
from ..._protocol.settings import Kind, kind_of
from ..._state.codecs import Held
from ..._state.plan import decode, encode, recode
from ..leaves import axes_behind_slots
from .ages import Ages
from .changes import ModelChanges, slots_follow_rows, with_rows
from .dropped import DroppedState, has_been_stepped, has_shared_state
from .matching import Source, sources_of


@dataclasses.dataclass(frozen=True)
class Carry:
    """How `init(carry=)` continues an earlier optimizer on a model that has changed.

    Attributes:
        opt: The earlier optimizer.
        rename: Maps old prefixes of parameter names to new ones. A prefix ends where a word or a
            number does, so `"layers.1"` does not rename `layers.10`.
        rows: Maps the new name of a parameter that has grown or shrunk to a list. For each new row,
            the list gives the old row whose state it takes, or -1 for fresh state.
        restart: Set the count that schedules see to 0. The counts used for bias correction are
            kept.
        drop: Allow state that has no place in the new optimizer to be dropped. Otherwise that
            is a `ValueError`, which lists what would be lost.

    Example:
        ```python
        old = eqopt.Adam(1e-3).init({"tokens": jnp.ones((2, 4))})
        carry = eqopt.Carry(old, rows={"tokens": [0, 1, -1]})
        opt = eqopt.Adam(1e-3).init({"tokens": jnp.ones((3, 4))}, carry=carry)
        ```
    """

    opt: Component
    _: dataclasses.KW_ONLY
    rename: Mapping[str, str] | None = None
    rows: Mapping[str, ArrayLike | Sequence[int]] | None = None
    restart: bool = False
    drop: bool = False

    def __post_init__(self) -> None:
        if not is_component(self.opt):
            raise TypeError(f"carry takes an eqopt optimizer, not a {type(self.opt).__name__}.")
        setup_of(self.opt)


def carried(new: AnyComponent, carry: Carry, has_master: bool) -> AnyComponent:
    """`new`, with all the old state that still fits it."""
    transfer = _Transfer(new, carry)
    new = transfer.with_remainders(new, has_master)
    new = map_components(new, transfer.take_over)
    if not carry.drop and has_been_stepped(carry.opt):
        transfer.check_nothing_is_dropped(new)
    return new


class _Transfer:
    """Moves state from the components of an old stack to those of a new one."""

    def __init__(self, new: Component, carry: Carry):
        self._carry = carry
        self._old = dict(components(carry.opt))
        self._old_slots = {}
        for prefix, component in self._old.items():
            self._old_slots[prefix] = setup_of(component).plan.unpacked(component.state)

        self._changes = ModelChanges(carry.opt, new, carry.rename or {}, carry.rows or {})
        self._sources = sources_of(new, carry.opt, self._changes.new_name)
        self._used: set[Source] = set()
        self._dropped = DroppedState()
        self._ages = Ages(self._old, self._changes, self._dropped)

    def with_remainders(self, new: AnyComponent, has_master: bool) -> AnyComponent:
        """`new`, with the low bits that the old optimizer kept for half-precision weights."""
        setup, changes = setup_of(new), self._changes
        remainders = dict(setup.remainders)
        for old_name, old in setup_of(self._carry.opt).remainders.items():
            name, kept = changes.new_name[old_name], None
            if name in remainders and setup.parameters[name].dtype == changes.before[name].dtype:
                if name in changes.rows:
                    kept = with_rows(old, remainders[name], changes.rows[name], axis=0)
                elif old.shape == remainders[name].shape:
                    kept = own_copy(old)
            if kept is not None:
                remainders[name] = kept
            elif not has_master and name in setup.parameters:
                fix = "Take the new weights from old.master_params(model), and pass master=."
                self._dropped.add("the low bits of half-precision weights", name, fix=fix)
        return with_setup(new, remainders=remainders)

    def take_over(self, prefix: str, component: Component) -> Component:
        """One new component, with the slots, tracked fields and counts that it inherits."""
        setup = setup_of(component)
        held = setup.plan.unpacked(component.state)
        inherited, sources = {}, {}
        for name, source in self._sources[prefix].items():
            slots = self._inherited_slots(component, name, source, held[name])
            if slots is not None:
                inherited[name], sources[name] = slots, source

        sources, predecessor = self._predecessor_of(component, sources)
        if predecessor is not None:
            fresh = setup.trainable.keys() - sources.keys()
            component = component.carry_from(predecessor, fresh, self._changes.changed)
        self._used.update(sources.values())

        # A transform counts its own gradients. All others continue the old optimizer's count.
        is_transform = kind_of(component) is Kind.TRANSFORM
        count = component.count if is_transform else self._carry.opt.count
        if "_count" in tracked_keys(component):
            new_count = jnp.zeros_like(count) if self._carry.restart else own_copy(count)
            component = altered(component, _count=new_count)

        cohorts = self._ages.cohorts(component, sources, count, self._carry.restart)
        plan = dataclasses.replace(setup.plan, cohorts=cohorts.numbers)
        held |= {name: jax.tree.map(own_copy, inherited[name]) for name in sources}
        component = altered(component, state=plan.packed(held))
        return with_setup(component, plan=plan, joined=cohorts.joined_at)

    def check_nothing_is_dropped(self, new: Component) -> None:
        """Raise a `ValueError` that lists the old state that `new` did not take over."""
        for prefix, component in self._old.items():
            for old_name, slots in self._old_slots[prefix].items():
                if slots and Source(prefix, old_name) not in self._used:
                    self._dropped.add_slots(component, old_name, self._changes)
        self._dropped.add_removed_components(self._carry.opt, new)
        self._dropped.raise_if_any()

    def _inherited_slots(
        self, component: Component, name: str, source: Source, fresh: dict[str, Held]
    ) -> dict[str, Held] | None:
        """The old slots, stored as `component` stores them, or `None` if they do not fit."""
        old = self._old_slots[source.prefix][source.old_name]
        specs = setup_of(component).specs[name]
        if old.keys() != specs.keys() or not self._parameter_fits(component, name, source):
            return None

        rows, slots = self._changes.rows.get(name), {}
        for slot, spec in specs.items():
            if rows is not None and 0 in spec.axes:
                old_values, fresh_values = decode(old[slot], spec), decode(fresh[slot], spec)
                picked = with_rows(old_values, fresh_values, rows, axis=spec.axes.index(0))
                if picked is None:
                    return None
                slots[slot] = encode(picked, spec)
            elif old[slot].shape == spec.shape:
                slots[slot] = recode(old[slot], spec)
            else:
                return None
        return slots

    def _parameter_fits(self, component: Component, name: str, source: Source) -> bool:
        """Whether a parameter is still enough like the old one for its slots to mean the same."""
        before, now = self._changes.before[name], setup_of(component).trainable[name]
        if is_complex(before.dtype) != is_complex(now.dtype):
            return False
        if name in self._changes.rows:
            if before.shape[1:] != now.shape[1:] or not slots_follow_rows(component, name):
                return False
        elif before.shape != now.shape:
            return False
        old_axes = axes_behind_slots(self._old[source.prefix], source.old_name)
        return old_axes == axes_behind_slots(component, name)

    def _predecessor_of(
        self, component: Component, sources: dict[str, Source]
    ) -> tuple[dict[str, Source], Component | None]:
        """The sources that can be used, and the old component whose tracked fields to continue."""
        same_class = [prefix for prefix, x in self._old.items() if type(x) is type(component)]
        giving_slots = {source.prefix for source in sources.values()}
        donors = [prefix for prefix in same_class if prefix in giving_slots]
        # The fields of a whole-tree rule describe its slots, so they come together or not at all.
        is_whole_tree = "whole_tree" in tags_of(component)
        if len(donors) > 1 and has_shared_state(component):
            what = f"the shared state of the {type(component).__name__} groups that it merges"
            outcome = "It would start afresh." if is_whole_tree else "It would continue the first."
            self._dropped.add(what, *donors, fix=f"{outcome} Keep the groups apart to keep it.")
            if is_whole_tree:
                return {}, None
        if donors:
            return sources, self._old[donors[0]]
        if same_class and not is_whole_tree:
            return sources, self._old[same_class[0]]
        return sources, None
