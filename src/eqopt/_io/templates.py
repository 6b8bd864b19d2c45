"""Let an optax state follow the template of the transformation that updates it.

In optax the hyperparameters belong to the transformation, and here to the state. So each
part of the state remembers its template's, and takes over those that have since changed.
"""

import warnings
from collections.abc import Callable
from types import NoneType
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._engine.entries import settings
from .._engine.fields import altered, arguments
from .._engine.hyper import FunctionSchedule
from .._engine.part import AnyPart, Part
from .._engine.stack import map_parts, parts
from .._engine.tunable import Tunable
from .._math import Tree, is_inexact, own_copy, placed_like


def remembering(state: AnyPart) -> AnyPart:
    """For a state fresh from `init`, whose hyperparameters are still the template's."""
    return map_parts(state, lambda _, x: altered(x, _last_template=_copy(settings(x), x)))


def following(state: AnyPart, template: Part) -> tuple[AnyPart, Callable[[AnyPart], AnyPart]]:
    """`state` with the hyperparameters that `template` changed, and what to do after the update.

    A factory makes a schedule that is a plain function anew for each update. Such a one is
    only lent, since a state that kept it would have a new structure every time.
    """
    if _build(state) != _build(template):
        warnings.warn(
            f"The state was made for {state!r}, which runs in place of {template!r}, since only "
            "hyperparameters can change. Make a new state with the transformation's init.",
            stacklevel=3,
        )
        return state, lambda state: state
    templates, set_aside = dict(parts(template)), {}

    def follow(prefix: str, part: Part) -> Part:
        fields, memory = {}, dict(part._last_template)
        for name, last in part._last_template.items():
            own, new = getattr(part, name), getattr(templates[prefix], name)
            new = new._canonical() if isinstance(new, Tunable) else new
            if _is_alike(own, last) and _is_alike(new, last):
                fields[name], memory[name] = _latest(own, new, last)
            elif _is_alike(new, last):
                continue  # `replace` has put something of another kind there
            elif not all(isinstance(x, FunctionSchedule) for x in (new, last)):
                fields[name], memory[name] = _copy(new, part), _copy(new, part)
            elif _is_alike(own, last):
                fields[name], set_aside.setdefault(prefix, {})[name] = new, own
        return altered(part, **fields, _last_template=memory)

    def put_back(state: AnyPart) -> AnyPart:
        return map_parts(state, lambda prefix, part: altered(part, **set_aside.get(prefix, {})))

    return map_parts(state, follow), put_back


@jax.jit(inline=True)
def _latest(own: Tree, new: Tree, last: Tree) -> tuple[Tree, Tree]:
    def latest(own: Array, new: Array, last: Array) -> Array:
        if is_inexact(own):  # adds zero, through which derivatives reach the template too
            own += jnp.where((own == last) & jnp.isfinite(last), new - last, 0)
        return jnp.where(new == last, own, new)

    # A copy, or donating the state would take the template's arrays.
    new = jax.tree.map(lambda x, old: jnp.array(x, old.dtype), new, last)
    return jax.tree.map(latest, own, new, last), new


def _build(outermost: Part) -> dict[str, Any]:
    """What no update can change: the classes, the options, and which settings are None."""

    def choices(part: Part) -> dict[str, Any]:
        names = (field.name for field in arguments(part) if not field.metadata.get("selector"))
        values = {name: getattr(part, name) for name in names}  # hyperparameters are arrays
        return {name: x for name, x in values.items() if type(x) in (bool, int, str, NoneType)}

    return {prefix: (type(part), choices(part)) for prefix, part in parts(outermost)}


def _is_alike(a: object, b: object) -> bool:
    return jax.tree.structure(a) == jax.tree.structure(b)


def _copy(tree: Tree, part: Part) -> Tree:
    return jax.tree.map(lambda x: placed_like(own_copy(x), part.count), tree)
