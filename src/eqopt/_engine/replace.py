"""Change hyperparameters anywhere in a stack, keeping all state."""

import difflib
from typing import Any

import jax
import jax.numpy as jnp

from .arrays import is_array, own_copy, placed_like
from .hyper import AbstractSchedule, Tunable, arguments, domains, label_of
from .part import AnyPart, Part


def replaced(outermost: AnyPart, group: str | None, values: dict[str, Any]) -> AnyPart:
    parts = {
        prefix + key: x for prefix, part in outermost._walk() for key, x in _tunables(part).items()
    }
    if group is not None:
        parts = _within_group(parts, group)
    owners = {name: _owner(parts, name) for name in values}

    def replace(prefix: str, part: Part) -> Part:
        for key, module in _tunables(part).items():
            if mine := [name for name, owner in owners.items() if owner == prefix + key]:
                module = module._with(**{n: _prepared(part, module, n, values[n]) for n in mine})
                module._check_together()
                part = part._with(**{key: module}) if key else module
        return part

    return outermost._map_parts(replace)


def _tunables(part: Part) -> dict[str, Any]:
    """The part itself, and any projection that it holds, by field."""
    held = {field.name: getattr(part, field.name) for field in arguments(part)}
    return {"": part} | {
        name: x
        for name, x in held.items()
        if isinstance(x, Tunable) and not isinstance(x, Part | AbstractSchedule)
    }


def _groups_of(prefix: str) -> list[str]:
    return [
        label.removeprefix("inner.") for label in prefix.split("/") if label.startswith("inner.")
    ]


def _within_group(parts: dict[str, Part], group: str) -> dict[str, Part]:
    paths = {prefix: "/".join(_groups_of(prefix)) for prefix in parts}
    known = sorted(set(paths.values()) - {""})
    matches = [group] if group in known else [path for path in known if path.endswith(f"/{group}")]
    if len(matches) != 1:
        raise TypeError(
            f"group={group!r} does not name one group. There are: {', '.join(known) or 'none'}."
        )
    return {
        prefix: part
        for prefix, part in parts.items()
        if f"{paths[prefix]}/".startswith(f"{matches[0]}/")
    }


def _owner(parts: dict[str, Part], name: str) -> str:
    owners = [prefix for prefix, part in parts.items() if name in domains(part)]
    if len(owners) == 1:
        return owners[0]
    if owners:
        groups = ["/".join(_groups_of(prefix)) for prefix in owners]
        where = [
            type(parts[p]).__name__ + f" in group {g!r}" * bool(g)
            for p, g in zip(owners, groups, strict=True)
        ]
        mend = (
            "Pick one with group=."
            if len(set(groups)) > 1
            else "Replace it on one part, and put that back with eqx.tree_at."
        )
        raise TypeError(f"{name} is ambiguous: it belongs to {' and to '.join(where)}. {mend}")
    for part in parts.values():
        if any(field.name == name for field in arguments(part)):
            raise TypeError(
                f"{label_of(part, name)} is an option, not a hyperparameter. {_REBUILD}"
            )
    known = sorted({name for part in parts.values() for name in domains(part)})
    guess = "".join(f" Did you mean {x}?" for x in difflib.get_close_matches(name, known, n=1))
    raise TypeError(
        f"There is no hyperparameter {name}, only: {', '.join(known) or 'none'}.{guess}"
    )


_REBUILD = "Construct a new optimizer and call init(model, carry=opt)."


def _prepared(part: Part, module: Tunable, name: str, value: Any) -> Any:
    domain, label, old = domains(module)[name], label_of(module, name), getattr(module, name)
    batch_shape = jnp.shape(part.count)  # not () for a batch of optimizers outside vmap
    value = domain.convert(value)
    if domain.optional and (value is None) != (old is None):
        raise TypeError(
            f"{label} cannot be switched to or from None, since that decides the state. {_REBUILD}"
        )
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
