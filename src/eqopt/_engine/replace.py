"""Change hyperparameters anywhere in a stack, keeping all state."""

from __future__ import annotations

import difflib
import fnmatch
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from .._math import is_array, own_copy, placed_like
from .fields import altered, arguments, domains, label_of
from .stack import is_part, map_parts, parts
from .tunable import AbstractSchedule, Tunable, check_together, held

if TYPE_CHECKING:
    from .part import AnyPart, Part

_REBUILD = "Construct a new optimizer and call init(model, carry=opt)."


class _Owner(NamedTuple):
    """A module with hyperparameters: a part, or what a part holds in `fields`."""

    prefix: str
    fields: tuple[str, ...]
    module: Any

    @property
    def group(self) -> str:
        labels = (x for x in self.prefix.split("/") if x.startswith("inner."))
        return "/".join(label.removeprefix("inner.") for label in labels)


def replaced(outermost: AnyPart, group: str | None, values: dict[str, Any]) -> AnyPart:
    owners = [x for prefix, part in parts(outermost) for x in _owners(prefix, (), part)]
    changes: dict[tuple, dict[str, Any]] = {}
    scopes = [owners] if group is None else _scopes(owners, group)
    for name, value in values.items():
        having = [scope for scope in scopes if any(name in domains(x.module) for x in scope)]
        for scope in having or [list(itertools.chain(*scopes))]:
            changes.setdefault(_owner(scope, name)[:2], {})[name] = value

    def changed(part: Part, prefix: str, fields: tuple[str, ...], module: Any) -> Any:
        inner = {n: changed(part, prefix, (*fields, n), x) for n, x in _nested(module).items()}
        own = changes.get((prefix, fields), {})
        for name in own:
            if lost := changes.get((prefix, (*fields, name))):
                raise TypeError(f"{min(lost)} belongs to the {name} that this call replaces.")
        module = altered(module, **inner)
        module = altered(module, **{n: _prepared(part, module, n, x) for n, x in own.items()})
        for name, domain in domains(module).items():
            if (prefix, (*fields, name)) in changes:
                domain.check(label_of(module, name), getattr(module, name), jnp.shape(part.count))
        if own and not jnp.shape(part.count):
            check_together(module)
        return module

    return map_parts(outermost, lambda prefix, part: changed(part, prefix, (), part))


def _nested(module: Any) -> dict[str, Any]:
    values = {name: getattr(module, name) for name in domains(module)}
    return held(module) | {name: x for name, x in values.items() if isinstance(x, Tunable)}


def _owners(prefix: str, fields: tuple[str, ...], module: Any) -> Iterator[_Owner]:
    yield _Owner(prefix, fields, module)
    for name, x in _nested(module).items():
        yield from _owners(prefix, (*fields, name), x)


def _scopes(owners: list[_Owner], group: str) -> list[list[_Owner]]:
    """The owners in the group that `group` names, or in each that it matches as a glob."""

    def within(path: str) -> list[_Owner]:
        return [x for x in owners if f"{x.group}/".startswith(f"{path}/")]

    known = sorted({owner.group for owner in owners} - {""})
    named = [group] if group in known else [x for x in known if x.endswith(f"/{group}")]
    if len(named) == 1:
        return [within(named[0])]
    matches = fnmatch.filter(known, str(group)) or fnmatch.filter(known, f"*/{group}")
    if named or not matches or not isinstance(group, str):
        raise TypeError(
            f"group={group!r} does not name one group. There are: {', '.join(known) or 'none'}."
        )
    paths = sorted({owner.group for path in matches for owner in within(path)})
    return [[x for x in owners if x.group == path] for path in paths]


def _owner(scope: list[_Owner], name: str) -> _Owner:
    def rank(owner: _Owner) -> int:
        """Parts come first, then what they hold, and schedules last."""
        is_schedule = isinstance(owner.module, AbstractSchedule)
        return 2 if is_schedule else int(bool(owner.fields) and is_part(owner.module))

    found = [owner for owner in scope if name in domains(owner.module)]
    found = [owner for owner in found if rank(owner) == min(map(rank, found))]
    if len(found) == 1:
        return found[0]
    if found:
        where = (type(x.module).__name__ + f" in group {x.group!r}" * bool(x.group) for x in found)
        mend = (
            'Pick one with group=, or each with group="*".'
            if len({owner.group for owner in found}) > 1
            else "Replace it on one part, and put that back with eqx.tree_at."
        )
        raise TypeError(f"{name} is ambiguous: it belongs to {' and to '.join(where)}. {mend}")
    for *_, module in scope:
        if any(field.name == name for field in arguments(module)):
            raise TypeError(
                f"{label_of(module, name)} is an option, not a hyperparameter. {_REBUILD}"
            )
    known = sorted({name for owner in scope for name in domains(owner.module)})
    guess = "".join(f" Did you mean {x}?" for x in difflib.get_close_matches(name, known, n=1))
    groups = {owner.group for owner in scope}
    where = f" in group {', '.join(map(repr, sorted(groups)))}" * ("" not in groups)
    raise TypeError(
        f"There is no hyperparameter {name}{where}, only: {', '.join(known) or 'none'}.{guess}"
    )


def _prepared(part: Part, module: Any, name: str, value: Any) -> Any:
    domain, label, old = domains(module)[name], label_of(module, name), getattr(module, name)
    batch_shape = jnp.shape(part.count)  # not () for a batch of optimizers outside vmap
    value = domain.convert(value)
    if domain.optional and (value is None) != (old is None):
        raise TypeError(
            f"{label} cannot be switched to or from None, since that decides the state. {_REBUILD}"
        )
    if callable(value) and isinstance(module, AbstractSchedule):
        raise TypeError(f"{label} must be a number, not a schedule. Join combines schedules.")
    domain.check(label, value, batch_shape)
    if part._layout is None:
        return value
    if domain.initial:
        raise TypeError(f"{label} is read by init alone, so replacing it now would do nothing.")

    def as_leaf(x: Any) -> Any:
        x = own_copy(x)
        x = x.astype(old.dtype) if is_array(old) and not callable(value) else x
        return placed_like(jnp.broadcast_to(x, batch_shape) if batch_shape else x, part.count)

    return jax.tree.map(as_leaf, value)
