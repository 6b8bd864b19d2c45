"""Take over an earlier optimizer's state, parameter by parameter."""

import collections
import dataclasses
import inspect
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from ..._math import Count, is_complex, is_traced, own_copy, some
from ..._protocol.component import AnyComponent, Component, setup_of, with_setup
from ..._protocol.fields import altered, tracked_keys
from ..._protocol.hooks import promises
from ..._protocol.nesting import components, is_component, map_components, tags_of
from ..._protocol.settings import Kind, kind_of
from ..._state.codecs import Held
from ..._state.plan import decode, encode, recode
from ..leaves import axes_behind_slots
from ..step.sparse import has_independent_rows
from .changes import checked_rows, new_names, slots_follow_rows, with_rows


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
    """`new`, with all the earlier state that still fits it."""
    transfer = _Transfer(new, carry)
    new = transfer.with_remainders(new, has_master)
    new = map_components(new, transfer.take_over)
    if not carry.drop and _has_been_stepped(carry.opt):
        transfer.refuse_losses(new)
    return new


class _Source(NamedTuple):
    """One parameter of one earlier component."""

    prefix: str
    old_name: str


class _Loss(NamedTuple):
    """A kind of state that would be dropped, and how the user can keep it."""

    what: str
    fix: str


class _Transfer:
    """Moves state from the components of an old stack to those of a new one."""

    def __init__(self, new: Component, carry: Carry):
        self._carry = carry
        self._old = dict(components(carry.opt))
        self._old_slots = {}
        for prefix, component in self._old.items():
            self._old_slots[prefix] = setup_of(component).plan.unpacked(component.state)

        old_parameters, parameters = setup_of(carry.opt).parameters, setup_of(new).parameters
        self._new_name = new_names(old_parameters, carry.rename or {})
        self._before = {self._new_name[name]: x for name, x in old_parameters.items()}
        self._rows = {
            name: checked_rows(name, rows, self._before.get(name), parameters.get(name))
            for name, rows in (carry.rows or {}).items()
        }
        self._sources = self._paired_with(new)
        self._used: set[_Source] = set()
        self._losses: dict[_Loss, list[str]] = collections.defaultdict(list)

    def with_remainders(self, new: AnyComponent, has_master: bool) -> AnyComponent:
        setup = setup_of(new)
        remainders = dict(setup.remainders)
        for old_name, old in setup_of(self._carry.opt).remainders.items():
            name, kept = self._new_name[old_name], None
            if name in remainders and setup.parameters[name].dtype == self._before[name].dtype:
                if name in self._rows:
                    kept = with_rows(old, remainders[name], self._rows[name], axis=0)
                elif old.shape == remainders[name].shape:
                    kept = own_copy(old)
            if kept is not None:
                remainders[name] = kept
            elif not has_master and name in setup.parameters:
                fix = "Take the new weights from old.master_params(model), and pass master=."
                self._losses[_Loss("the low bits of half-precision weights", fix)].append(name)
        return with_setup(new, remainders=remainders)

    def take_over(self, prefix: str, component: Component) -> Component:
        """One new component, with the slots, tracked fields and ages that it inherits."""
        setup = setup_of(component)
        held = setup.plan.unpacked(component.state)
        inherited, sources = {}, {}
        for name, source in self._sources[prefix].items():
            slots = self._inherited_slots(component, name, source, held[name])
            if slots is not None:
                inherited[name], sources[name] = slots, source

        sources, relative = self._relative_of(component, sources)
        if relative is not None:
            fresh = setup.trainable.keys() - sources.keys()
            component = component.carry_from(relative, fresh, self._changed(component))
        self._used.update(sources.values())

        # A transform counts its own gradients. All others go on from the old optimizer's count.
        is_transform = kind_of(component) is Kind.TRANSFORM
        count = component.count if is_transform else self._carry.opt.count
        if "_count" in tracked_keys(component):
            new_count = jnp.zeros_like(count) if self._carry.restart else own_copy(count)
            component = altered(component, _count=new_count)

        cohorts, joined = self._cohorts(component, sources, count)
        plan = dataclasses.replace(setup.plan, cohorts=cohorts)
        held |= {name: jax.tree.map(own_copy, inherited[name]) for name in sources}
        return with_setup(altered(component, state=plan.packed(held)), plan=plan, joined=joined)

    def refuse_losses(self, new: Component) -> None:
        for prefix, component in self._old.items():
            for old_name, slots in self._old_slots[prefix].items():
                if slots and _Source(prefix, old_name) not in self._used:
                    self._note_unused_slots(component, old_name, new)
        kept_classes = {type(component) for _, component in components(new)}
        for component in self._old.values():
            is_gone = type(component) not in kept_classes
            # The fields of an accumulator describe its pending gradients, which are seen to above.
            if is_gone and _has_shared_state(component) and "accumulates" not in component.traits:
                loss = _Loss("the state of a wrapper or rule", "Keep it in the new optimizer.")
                self._losses[loss].append(type(component).__name__)

        if self._losses:
            lines = [f"  {x.what} ({some(names)}). {x.fix}\n" for x, names in self._losses.items()]
            raise ValueError(
                f"carry would drop:\n{''.join(lines)}"
                "If that is what you want, pass carry=eqopt.Carry(old, drop=True)."
            )

    def _note_unused_slots(self, old: Component, old_name: str, new: Component) -> None:
        tags, owner = tags_of(old), type(old).__name__
        if "averages" in tags or "keeps_weights" in tags:
            fix = "To go on from it, take old.eval_params(model)."
            loss = _Loss(f"{owner}'s average of the weights", fix)
        elif "accumulates" in tags:
            is_pending = old.has_pending_gradients()
            if not is_traced(is_pending) and not np.any(is_pending):
                return
            loss = _Loss(f"{owner}'s gathered gradients", "Carry right after an update.")
        elif self._new_name[old_name] in setup_of(new).layout.untrained:
            return  # freezing a parameter says that its moments are no longer wanted
        elif self._new_name[old_name] in self._rows:
            fix = "Rows can be carried only within one kind of rule, whose state does not mix them."
            loss = _Loss(f"{owner}'s state", fix)
        else:
            fix = (
                "It fits only the same name, shape, axes and kind of rule. See eqopt.Carry's "
                "rename and rows, and eqopt.import_optax_state."
            )
            loss = _Loss(f"{owner}'s state", fix)
        self._losses[loss].append(old_name)

    def _paired_with(self, new: Component) -> dict[str, dict[str, _Source]]:
        """For each new component and parameter, where its state could come from."""
        offers = collections.defaultdict(list)
        for prefix, component in self._old.items():
            family = _family(component)
            for old_name in setup_of(component).trainable:
                offers[family, self._new_name[old_name]].append(_Source(prefix, old_name))
        sources = {}
        for prefix, component in components(new):
            family, sources[prefix] = _family(component), {}
            for name in setup_of(component).trainable:
                # Two components of one family may hold the same parameter. They pair up in order.
                if offers[family, name]:
                    sources[prefix][name] = offers[family, name].pop(0)
        return sources

    def _inherited_slots(
        self, component: Component, name: str, source: _Source, fresh: dict[str, Held]
    ) -> dict[str, Held] | None:
        """The earlier slots as `component` holds them, or None if they do not fit."""
        old, specs = (
            self._old_slots[source.prefix][source.old_name],
            setup_of(component).specs[name],
        )
        before, now = self._before[name], setup_of(component).trainable[name]
        rows = self._rows.get(name)
        first_fixed_axis = 0 if rows is None else 1
        if before.shape[first_fixed_axis:] != now.shape[first_fixed_axis:]:
            return None
        if is_complex(before.dtype) != is_complex(now.dtype) or old.keys() != specs.keys():
            return None
        if rows is not None and not slots_follow_rows(component, name):
            return None
        old_axes = axes_behind_slots(self._old[source.prefix], source.old_name)
        if old_axes != axes_behind_slots(component, name):
            return None

        slots = {}
        for slot, spec in specs.items():
            if rows is not None and 0 in spec.axes:
                pair = decode(old[slot], spec), decode(fresh[slot], spec)
                picked = with_rows(*pair, rows, spec.axes.index(0))
                if picked is None:
                    return None
                slots[slot] = encode(picked, spec)
            elif old[slot].shape == spec.shape:
                slots[slot] = recode(old[slot], spec)
            else:
                return None
        return slots

    def _relative_of(
        self, component: Component, sources: dict[str, _Source]
    ) -> tuple[dict[str, _Source], Component | None]:
        """The sources that stay, and the earlier component whose tracked fields it continues."""
        same_class = [prefix for prefix, x in self._old.items() if type(x) is type(component)]
        giving = {source.prefix for source in sources.values()}
        donors = [prefix for prefix in same_class if prefix in giving]
        # The fields of a whole-tree rule describe its slots, so they come together or not at all.
        is_whole_tree = "whole_tree" in tags_of(component)
        if len(donors) > 1 and _has_shared_state(component):
            what = f"the shared state of the {type(component).__name__} groups that it merges"
            outcome = "It would start afresh." if is_whole_tree else "It would continue the first."
            self._losses[_Loss(what, f"{outcome} Keep the groups apart to keep it.")] += donors
            if is_whole_tree:
                return {}, None
        if donors:
            return sources, self._old[donors[0]]
        if same_class and not is_whole_tree:
            return sources, self._old[same_class[0]]
        return sources, None

    def _cohorts(
        self, component: Component, sources: dict[str, _Source], count: Count
    ) -> tuple[dict[str, int], tuple[Count, ...]]:
        """Keep the age of each carried parameter, and start the others at zero."""
        restart = self._carry.restart
        numbers: dict[Hashable, int] = {}
        cohorts, joined = {}, []
        for name, specs in setup_of(component).specs.items():
            if not specs and not component._is_per_parameter:
                continue  # nothing of it has an age
            key, joined_at = self._joining(component, name, sources.get(name), count)
            if key is None and not restart:
                continue  # it has been there from the start, so its age is the count
            if key not in numbers:
                numbers[key] = len(joined)
                joined.append(own_copy(joined_at - count if restart else joined_at))
            cohorts[name] = numbers[key]
        return cohorts, tuple(joined)

    def _joining(
        self, component: Component, name: str, source: _Source | None, count: Count
    ) -> tuple[Hashable, Count]:
        """The count at which a parameter joined, and a key that is equal where that count is."""
        if source is None:
            return "fresh", count
        donor = setup_of(self._old[source.prefix])
        key, joined_at = None, donor.joined_at(source.old_name)
        if joined_at is None:
            joined_at = jnp.zeros_like(count)
        else:
            key = source.prefix, donor.plan.cohorts[source.old_name]
        if name not in self._rows or not setup_of(component).specs[name]:
            return key, joined_at

        rows, old_shape = self._rows[name], self._before[name].shape
        if promises(component, "elementwise") or has_independent_rows(component, name):
            ones = (1,) * (len(old_shape) - 1)
            by_old_row = jnp.broadcast_to(joined_at, (old_shape[0], *ones))
            return (key, name), jnp.where(rows.reshape(-1, *ones) < 0, count, by_old_row[rows])
        if is_traced(rows) or np.any(rows < 0):
            what = f"a separate step count for fresh rows, in {type(component).__name__}"
            fix = (
                "It is not elementwise, so they would share the count of the old rows. That "
                "matters only if it corrects a bias."
            )
            self._losses[_Loss(what, fix)].append(name)
        return (key, name), jnp.min(joined_at)

    def _changed(self, component: Component) -> set[str]:
        """The parameters that the two models do not have alike."""
        before = {(name, x.shape, x.dtype) for name, x in self._before.items()}
        now = {(name, x.shape, x.dtype) for name, x in setup_of(component).parameters.items()}
        return {name for name, _, _ in before ^ now} | self._rows.keys()


def _family(component: Component) -> Hashable:
    """Components of one family can carry each other's slots."""
    if component.slot_family is not None:
        return component.slot_family
    if kind_of(component) is not Kind.RULE or not component._is_per_parameter:
        return type(component)
    # By name, so that a class which a notebook defines again is still the same rule.
    rules = [cls for cls in type(component).__mro__ if issubclass(cls, Component)]
    ancestor = [cls for cls in rules if not inspect.isabstract(cls)][-1]
    return ancestor.__module__, ancestor.__qualname__


def _has_shared_state(component: Component) -> bool:
    """Whether it has state that belongs to no parameter, besides its count."""
    fields = tracked_keys(component).keys() - {"_count"}
    return kind_of(component) is not Kind.TRANSFORM and bool(fields)


def _has_been_stepped(outermost: Component) -> bool:
    """An optimizer whose counters are all zero has nothing to lose."""
    counters = []
    for _, component in components(outermost):
        fields = [getattr(component, name) for name in tracked_keys(component)]
        arrays = jax.tree.leaves((fields, setup_of(component).joined))
        counters += [x for x in arrays if x.dtype == jnp.int32]
        counters.append(component.has_pending_gradients())
    return is_traced(counters) or any(map(np.any, counters))
