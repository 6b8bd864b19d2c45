"""Change hyperparameters anywhere in a stack, keeping all state."""

import collections
import difflib
import fnmatch
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp

from ..._math import is_array, own_copy, placed_like
from ..._protocol import habits
from ..._protocol.component import AnyComponent, Component, is_initialised
from ..._protocol.fields import altered, arguments, label_of
from ..._protocol.hyper import domains
from ..._protocol.nesting import components, group_of, is_component, map_components
from ..._protocol.settings import AbstractSchedule, AbstractSetting, check_together, held_modules

_REBUILD = "Construct a new optimizer and call init(model, carry=opt)."


class _Address(NamedTuple):
    """Where a module is: the prefix of a component, and the fields that lead from there to it."""

    prefix: str
    fields: tuple[str, ...] = ()

    def inside(self, field: str) -> "_Address":
        return _Address(self.prefix, (*self.fields, field))


class _Owner(NamedTuple):
    """A module with hyperparameters: a component, or a schedule, projection or rule in one."""

    address: _Address
    module: Any

    @property
    def group(self) -> str:
        return group_of(self.address.prefix)

    @property
    def priority(self) -> int:
        """If several owners have a hyperparameter, the one with the lowest number is meant."""
        if isinstance(self.module, AbstractSchedule):
            return 2
        is_held_rule = bool(self.address.fields) and is_component(self.module)
        return 1 if is_held_rule else 0


_Changes = dict[_Address, dict[str, Any]]


def replaced(outermost: AnyComponent, group: str | None, values: dict[str, Any]) -> AnyComponent:
    """A copy of a stack with new values for hyperparameters. This implements `replace`."""
    owners = []
    for prefix, component in components(outermost):
        owners += _owners(_Address(prefix), component)
    scopes = [owners] if group is None else _scopes(owners, group)

    changes: _Changes = collections.defaultdict(dict)
    for name, value in values.items():
        found = [owner for scope in scopes if (owner := _owner_of(name, scope))]
        if not found:
            _explain_unknown(name, list(itertools.chain(*scopes)))
        for owner in found:
            changes[owner.address][name] = value

    def change(prefix: str, component: Component) -> Component:
        return _changed(component, _Address(prefix), component, dict(changes))

    return map_components(outermost, change)


def _changed(component: Component, address: _Address, module: Any, changes: _Changes) -> Any:
    """`module` with the changes applied, also to what it holds. It is part of `component`."""
    inner = {}
    for field, nested in _nested(module).items():
        inner[field] = _changed(component, address.inside(field), nested, changes)
    module = altered(module, **inner)

    own = changes.get(address, {})
    for name, value in own.items():
        if overwritten := changes.get(address.inside(name)):
            raise TypeError(f"{min(overwritten)} belongs to the {name} that this call replaces.")
        module = altered(module, **{name: _prepared(component, module, name, value)})

    batch_shape = jnp.shape(component.count)  # not () for a batch of optimizers outside vmap
    for name, domain in domains(module).items():
        if address.inside(name) in changes:  # its schedule may have left the range
            domain.check(label_of(module, name), getattr(module, name), batch_shape)
    if own and not batch_shape:
        check_together(module)
    return module


def _nested(module: Any) -> dict[str, Any]:
    """The modules with hyperparameters that `module` holds, schedules included."""
    found = held_modules(module)
    for name in domains(module):
        if isinstance(getattr(module, name), AbstractSetting):
            found[name] = getattr(module, name)
    return found


def _owners(address: _Address, module: Any) -> Iterator[_Owner]:
    yield _Owner(address, module)
    for field, nested in _nested(module).items():
        yield from _owners(address.inside(field), nested)


def _scopes(owners: list[_Owner], group: str) -> list[list[_Owner]]:
    """The owners in the group that `group` names, or in each that it matches as a glob."""

    def within(path: str) -> list[_Owner]:
        return [owner for owner in owners if f"{owner.group}/".startswith(f"{path}/")]

    known = sorted({owner.group for owner in owners} - {""})
    named = [group] if group in known else [path for path in known if path.endswith(f"/{group}")]
    if len(named) == 1:
        return [within(named[0])]
    matches = fnmatch.filter(known, str(group)) or fnmatch.filter(known, f"*/{group}")
    if named or not matches or not isinstance(group, str):
        raise TypeError(
            f"group={group!r} does not name one group. There are: {', '.join(known) or 'none'}."
        )
    paths = sorted({owner.group for path in matches for owner in within(path)})
    return [[owner for owner in owners if owner.group == path] for path in paths]


def _owner_of(name: str, scope: list[_Owner]) -> _Owner | None:
    having_it = [owner for owner in scope if name in domains(owner.module)]
    if not having_it:
        return None
    best = min(owner.priority for owner in having_it)
    candidates = [owner for owner in having_it if owner.priority == best]
    if len(candidates) == 1:
        return candidates[0]

    places = []
    for owner in candidates:
        in_group = f" in group {owner.group!r}" if owner.group else ""
        places.append(type(owner.module).__name__ + in_group)
    if len({owner.group for owner in candidates}) > 1:
        fix = 'Pick one with group=, or each with group="*".'
    else:
        fix = "Replace it on one of them, and put that back with eqx.tree_at."
    raise TypeError(f"{name} is ambiguous: it belongs to {' and to '.join(places)}. {fix}")


def _explain_unknown(name: str, scope: list[_Owner]) -> NoReturn:
    for owner in scope:
        if any(field.name == name for field in arguments(owner.module)):
            label = label_of(owner.module, name)
            raise TypeError(f"{label} is an option, not a hyperparameter. {_REBUILD}")
    known = sorted({known_name for owner in scope for known_name in domains(owner.module)})
    guesses = difflib.get_close_matches(name, known, n=1)
    hint = f" Did you mean {guesses[0]}?" if guesses else ""
    if name in habits.KEYWORDS:
        hint = f" {habits.KEYWORDS[name]}"
    groups = sorted({owner.group for owner in scope})
    where = "" if "" in groups else f" in group {', '.join(map(repr, groups))}"
    raise TypeError(
        f"There is no hyperparameter {name}{where}, only: {', '.join(known) or 'none'}.{hint}"
    )


def _prepared(component: Component, module: Any, name: str, value: Any) -> Any:
    """A new value, checked, with the old one's dtype and device so that nothing recompiles."""
    domain, label, old = domains(module)[name], label_of(module, name), getattr(module, name)
    batch_shape = jnp.shape(component.count)
    value = domain.convert(value)
    if domain.optional and (value is None) != (old is None):
        raise TypeError(
            f"{label} cannot be switched to or from None, since that decides the state. {_REBUILD}"
        )
    if callable(value) and isinstance(module, AbstractSchedule):
        raise TypeError(f"{label} must be a number, not a schedule. Join combines schedules.")
    domain.check(label, value, batch_shape)
    if not is_initialised(component):
        return value
    if domain.initial:
        raise TypeError(f"{label} is used only by init, so replacing it now would do nothing.")

    def as_leaf(x: Any) -> Any:
        x = own_copy(x)
        if is_array(old) and not callable(value):
            x = x.astype(old.dtype)
        if batch_shape:
            x = jnp.broadcast_to(x, batch_shape)
        return placed_like(x, component.count)

    return jax.tree.map(as_leaf, value)
