"""Take over an earlier optimizer's state, parameter by parameter."""

from __future__ import annotations

import collections
import dataclasses
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from .._math import is_complex, is_traced, is_whole, own_copy, some
from .._state.plan import Held, decode, encode, recode
from .fields import altered, tracked_keys
from .stack import is_elementwise, is_part, layout_of, map_parts, member, parts, tags
from .tunable import kind_of

if TYPE_CHECKING:
    from .part import AnyPart, Part


@dataclasses.dataclass(frozen=True)
class Carry:
    """How `init(carry=)` continues an earlier optimizer on a model that has changed.

    Attributes:
        opt: The earlier optimizer.
        rename: Old prefixes of names, with the new ones.
        rows: For a parameter that has grown or shrunk, by its new name: the old row that
            each row continues, or -1 for a fresh one.
        restart: Set the count that schedules see to 0. Moments keep their ages.

    Example:
        ```python
        old = eqopt.Adam(1e-3).init({"tokens": jnp.ones((2, 4))})
        carry = eqopt.Carry(old, rows={"tokens": [0, 1, -1]})
        opt = eqopt.Adam(1e-3).init({"tokens": jnp.ones((3, 4))}, carry=carry)
        ```
    """

    opt: Part
    _: dataclasses.KW_ONLY
    rename: Mapping[str, str] | None = None
    rows: Mapping[str, ArrayLike | Sequence[int]] | None = None
    restart: bool = False

    def __post_init__(self) -> None:
        if not is_part(self.opt):
            raise TypeError(f"carry takes an eqopt optimizer, not a {type(self.opt).__name__}.")
        layout_of(self.opt)


class _Source(NamedTuple):
    """One parameter of one earlier part."""

    prefix: str
    name: str


def carried(new: AnyPart, carry: Carry, has_master: bool) -> AnyPart:
    """`new`, with all the earlier state that still fits it."""
    transfer = _Transfer(new, carry)
    new = map_parts(transfer.with_remainder(new, has_master), transfer.take_over)
    transfer.warn_of_losses(new)
    return new


def with_tracked_of(part: AnyPart, old: Part) -> AnyPart:
    def like(own: Array, x: Array) -> Array:
        return own_copy(x).astype(own.dtype) if own.shape == x.shape else own

    fields = {name: (getattr(part, name), getattr(old, name)) for name in tracked_keys(part)}
    fitting = (n for n, pair in fields.items() if len(set(map(jax.tree.structure, pair))) == 1)
    return altered(part, **{name: jax.tree.map(like, *fields[name]) for name in fitting})


class _Transfer:
    def __init__(self, new: Part, carry: Carry):
        self._carry, self._old = carry, dict(parts(carry.opt))
        self._slots = {key: x._plan.unpacked(x.state) for key, x in self._old.items()}
        self._names = _new_names(carry)
        self._before = {self._names[n]: x for n, x in carry.opt._layout.params.items()}
        self._rows = {n: self._checked_rows(new, n, x) for n, x in (carry.rows or {}).items()}
        self._lost = collections.defaultdict(list)  # names, by what they lose and its mend
        self._unused = {_Source(k, n) for k, x in self._slots.items() for n in x if x[n]}

        offers = collections.defaultdict(list)
        for prefix, part in self._old.items():
            for name in part._plan.specs:
                offers[_lineage(part), self._names[name]].append(_Source(prefix, name))
        # Two parts of one class may hold the same parameter; they pair up in order.
        self._sources = {
            prefix: {n: x.pop(0) for n in part._plan.specs if (x := offers[_lineage(part), n])}
            for prefix, part in parts(new)
        }

    def with_remainder(self, new: AnyPart, has_master: bool) -> AnyPart:
        remainder = dict(new._remainder)
        for old_name, x in self._carry.opt._remainder.items():
            name = self._names[old_name]
            fits = name in remainder and new._layout.params[name].dtype == self._before[name].dtype
            x = self._by_rows(name, x, remainder[name], 0) if fits else None
            if x is not None:
                remainder[name] = own_copy(x)
            elif not has_master and name in new._layout.params:
                mend = "Take the new weights from old.master_params(model)."
                self._lost["the low bits of the half-precision weights", mend].append(name)
        return altered(new, _remainder=remainder)

    def take_over(self, prefix: str, part: Part) -> Part:
        held, sources = part._plan.unpacked(part.state), self._sources[prefix]
        taken = {n: self._slots_for(part, n, x, held[n]) for n, x in sources.items()}
        sources = {name: x for name, x in sources.items() if taken[name] is not None}
        kin = [k for k, x in self._old.items() if type(x) is type(part)]
        donors = [k for k in kin if any(x.prefix == k for x in sources.values())]
        is_tree_rule = "whole_tree" in tags(part)
        if len(donors) > 1 and _has_own_state(part):
            outcome = "It starts afresh." if is_tree_rule else "It continues the first."
            what = f"the shared state of the {type(part).__name__} parts that it merges"
            self._lost[what, f"{outcome} Keep the groups apart to keep it."] += donors
            sources, donors = ({}, []) if is_tree_rule else (sources, donors)

        if relatives := donors or ([] if is_tree_rule else kin):
            fresh = part._layout.trainable.keys() - sources.keys()
            hook = member(part, "carry_from", lambda old, *_: with_tracked_of(part, old))
            part = hook(self._old[relatives[0]], fresh, self._changed(part))
        count = self._carry.opt.count if kind_of(part) != "transform" else part.count
        if "_count" in vars(part):
            part = altered(part, _count=own_copy(count * int(not self._carry.restart)))

        self._unused -= set(sources.values())
        cohorts, joined = self._cohorts(part, sources, count)
        plan = dataclasses.replace(part._plan, cohorts=cohorts)
        held |= {name: jax.tree.map(own_copy, taken[name]) for name in sources}
        return altered(part, _plan=plan, _joined=joined, state=plan.packed(held))

    def warn_of_losses(self, new: Part) -> None:
        for prefix, old_name in sorted(self._unused):
            part, name = self._old[prefix], self._names[old_name]
            if tags(part) & {"averages", "keeps_weights"}:
                what, mend = "average of the weights", "To go on from it, take old.eval_params."
            elif "accumulates" in tags(part):
                what, mend = "gathered gradients", "Carry when mini_step is 0."
                slots: Any = self._slots[prefix][old_name]
                if not is_traced(slots) and not any(map(np.any, slots.values())):
                    continue
            elif name in new._layout.frozen:
                continue  # freezing says that its moments are no longer wanted
            else:
                what = "state"
                mend = (
                    "It fits only the same name, shape and kind of rule. See eqopt.Carry's rename "
                    "and rows, and eqopt.import_optax_state."
                )
            self._lost[f"{type(part).__name__}'s {what}", mend].append(old_name)
        kept = {type(part) for _, part in parts(new)}
        for part in self._old.values():
            if _has_own_state(part) and type(part) not in kept and "accumulates" not in tags(part):
                self._lost["the state", "Keep that part to keep it."].append(type(part).__name__)
        # With all its counts at zero, it has never been stepped and has nothing to lose.
        fields = (
            [x._joined, *(getattr(x, n) for n in tracked_keys(x))] for x in self._old.values()
        )
        counts = [x for x in jax.tree.leaves(list(fields)) if x.dtype == jnp.int32]
        if self._lost and (is_traced(counts) or any(map(np.any, counts))):
            lines = (
                f"{what} ({some(names)}). {mend}" for (what, mend), names in self._lost.items()
            )
            warnings.warn("carry drops " + "\nIt also drops ".join(lines), stacklevel=5)

    def _slots_for(
        self, part: Part, name: str, source: _Source, fresh: dict[str, Held]
    ) -> dict[str, Held] | None:
        """The earlier slots as `part` holds them, or None if they do not fit."""
        old, specs = self._slots[source.prefix][source.name], part._plan.specs[name]
        before, now = self._before[name], part._layout.params[name]
        skip = int(name in self._rows)
        is_alike = before.shape[skip:] == now.shape[skip:]
        if not is_alike or is_complex(before.dtype) != is_complex(now.dtype):
            return None
        if old.keys() != specs.keys():
            return None
        found = {}
        for slot, spec in specs.items():
            if skip and 0 in spec.axes:
                pair = decode(old[slot], spec), decode(fresh[slot], spec)
                x = self._by_rows(name, *pair, spec.axes.index(0))
                found[slot] = None if x is None else encode(x, spec)
            else:
                found[slot] = recode(old[slot], spec) if old[slot].shape == spec.shape else None
        return None if any(x is None for x in found.values()) else found

    def _by_rows(self, name: str, old: Array, fresh: Array, axis: int) -> Array | None:
        if (rows := self._rows.get(name)) is not None and old.ndim == fresh.ndim:
            is_fresh = jnp.expand_dims(rows < 0, [a for a in range(old.ndim) if a != axis])
            old = jnp.take(old, rows, axis, mode="clip")
            old = jnp.where(is_fresh, fresh, old) if old.shape == fresh.shape else old
        return old if old.shape == fresh.shape else None

    def _cohorts(self, part: Part, sources: dict[str, _Source], count: Array) -> tuple:
        """Keep each carried parameter's age, and start the others at zero."""
        cohorts, joined, restart = {}, {}, self._carry.restart
        for name, specs in part._plan.specs.items():
            key: Hashable = "fresh"
            at = count
            if name in sources:
                donor = self._old[sources[name].prefix]
                cohort = donor._plan.cohorts.get(sources[name].name)
                key = None if cohort is None else (sources[name].prefix, cohort)
                at = jnp.zeros_like(count) if cohort is None else donor._joined[cohort]
                if name in self._rows and specs:
                    key, at = (key, name), self._joined_by_row(part, name, at, count)
            if (key is not None or restart) and (specs or part._is_leafwise):
                joined.setdefault(key, own_copy(at - count * int(restart)))
                cohorts[name] = list(joined).index(key)
        return cohorts, tuple(joined.values())

    def _joined_by_row(self, part: Part, name: str, at: Array, count: Array) -> Array:
        rows, ones = self._rows[name], (1,) * (len(self._before[name].shape) - 1)
        if is_elementwise(part):
            old = jnp.broadcast_to(at, (self._before[name].shape[0], *ones))
            return jnp.where(rows.reshape(-1, *ones) < 0, count, old[rows])
        if is_traced(rows) or np.any(rows < 0):
            what = f"the ages of fresh rows, since {type(part).__name__} is not elementwise"
            self._lost[what, "Their bias correction is that of the old rows."].append(name)
        return jnp.min(at)

    def _changed(self, part: Part) -> set[str]:
        before, now = (
            {(name, x.shape, x.dtype) for name, x in params.items()}
            for params in (self._before, part._layout.params)
        )
        return {name for name, *_ in before ^ now} | self._rows.keys()

    def _checked_rows(self, new: Part, name: str, rows: Any) -> Array:
        before, now = self._before.get(name), new._layout.params.get(name)
        if before is None or now is None or not (before.shape and now.shape):
            raise ValueError(f"Carry's rows: {name!r} is not an array's new name in both models.")
        rows, limit = jnp.asarray(rows), before.shape[0]
        is_sound = is_whole(rows) and rows.dtype != bool and rows.shape == now.shape[:1]
        if not is_sound or not (is_traced(rows) or np.all((rows >= -1) & (rows < limit))):
            raise ValueError(
                f"Carry's rows: {name} needs {now.shape[0]} integers, each from -1 to {limit - 1}."
            )
        return rows


def _new_names(carry: Carry) -> dict[str, str]:
    names, rename = carry.opt._layout.params, carry.rename or {}
    if unknown := [x for x in rename if not any(name.startswith(x) for name in names)]:
        raise ValueError(f"Carry's rename: no old name begins with {unknown[0]!r}: {some(names)}.")

    def renamed(name: str) -> str:
        prefix = max(filter(name.startswith, rename), key=len, default=None)
        return name if prefix is None else rename[prefix] + name.removeprefix(prefix)

    new = {name: renamed(name) for name in names}
    if twice := [name for name, n in collections.Counter(new.values()).items() if n > 1]:
        raise ValueError(f"Carry's rename gives two parameters the name {twice[0]}.")
    return new


def _lineage(part: Part) -> Hashable:
    """Parts of one lineage can carry each other's slots."""
    is_usual = kind_of(part) == "rule" and part._is_leafwise and "own_slots" not in tags(part)
    return "rule" if is_usual else type(part)


def _has_own_state(part: Part) -> bool:
    return kind_of(part) != "transform" and bool(tracked_keys(part).keys() - {"_count"})
