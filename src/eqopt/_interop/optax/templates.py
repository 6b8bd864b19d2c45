"""Let an optax state follow the template of the transformation that updates it.

In optax the hyperparameters belong to the transformation, and here to the state. So each
component of the state remembers its template's, and takes over those that have since changed.
"""

from collections.abc import Callable
from types import NoneType
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..._math import Tree, is_inexact, own_copy, placed_like
from ..._protocol.component import AnyComponent, Component, setup_of, with_setup
from ..._protocol.fields import altered, arguments, is_selector
from ..._protocol.hyper import FunctionSchedule
from ..._protocol.nesting import components, map_components, settings_of
from ..._protocol.settings import AbstractSetting


def remembering(state: AnyComponent) -> AnyComponent:
    """For a state fresh from `init`, whose hyperparameters are still the template's."""

    def remember(_: str, component: Component) -> Component:
        return with_setup(component, template_values=_copy(settings_of(component), component))

    return map_components(state, remember)


def following(
    state: AnyComponent, template: Component
) -> tuple[AnyComponent, Callable[[AnyComponent], AnyComponent]]:
    """`state` with the hyperparameters that `template` changed, and what to do after the update.

    A factory makes a schedule that is a plain function anew for each update. Such a one is
    only lent, since a state that kept it would have a new structure every time.
    """
    if _fixed_choices(state) != _fixed_choices(template):
        raise TypeError(
            f"This state was made for {state!r}, and cannot be updated by {template!r}, since only "
            "hyperparameters can change. Make a new state with the transformation's init."
        )
    templates = dict(components(template))
    set_aside: dict[str, dict[str, Any]] = {prefix: {} for prefix in templates}

    def follow(prefix: str, component: Component) -> Component:
        fields, remembered = {}, dict(setup_of(component).template_values)
        for name, last in setup_of(component).template_values.items():
            own, new = getattr(component, name), getattr(templates[prefix], name)
            if isinstance(new, AbstractSetting):
                new = new._canonical()
            if _is_alike(own, last) and _is_alike(new, last):
                fields[name], remembered[name] = _latest(own, new, last)
            elif _is_alike(new, last):
                continue  # `replace` has put something of another kind there
            elif not (isinstance(new, FunctionSchedule) and isinstance(last, FunctionSchedule)):
                fields[name] = _copy(new, component)
                remembered[name] = _copy(new, component)
            elif _is_alike(own, last):
                fields[name] = new
                set_aside[prefix][name] = own
        return with_setup(altered(component, **fields), template_values=remembered)

    def put_back(state: AnyComponent) -> AnyComponent:
        return map_components(state, lambda prefix, x: altered(x, **set_aside[prefix]))

    return map_components(state, follow), put_back


@jax.jit(inline=True)
def _latest(own: Tree, new: Tree, last: Tree) -> tuple[Tree, Tree]:
    """The template's values where they have changed, else the state's; and a copy of the former."""

    def latest(own: Array, new: Array, last: Array) -> Array:
        if is_inexact(own):  # adds zero, through which derivatives reach the template too
            own += jnp.where((own == last) & jnp.isfinite(last), new - last, 0)
        return jnp.where(new == last, own, new)

    # A copy, or donating the state would take the template's arrays.
    new = jax.tree.map(lambda x, old: jnp.array(x, old.dtype), new, last)
    return jax.tree.map(latest, own, new, last), new


def _fixed_choices(outermost: Component) -> dict[str, Any]:
    """What no update can change: the classes, the options, and which settings are None."""
    choices: dict[str, Any] = {}
    for prefix, component in components(outermost):
        choices[prefix] = type(component)
        for field in arguments(component):
            value = getattr(component, field.name)
            if is_selector(field):  # the state has only the names that the template's picked
                choices[prefix + field.name] = value is None
            # Hyperparameters are arrays or schedules, and so are not among these.
            elif type(value) in (bool, int, float, str, NoneType):
                choices[prefix + field.name] = value
    return choices


def _is_alike(a: object, b: object) -> bool:
    return jax.tree.structure(a) == jax.tree.structure(b)


def _copy(tree: Tree, component: Component) -> Tree:
    return jax.tree.map(lambda x: placed_like(own_copy(x), component.count), tree)
