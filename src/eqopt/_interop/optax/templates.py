"""Let an optax state follow the template of the transformation that updates it.

The template is the optimizer that was passed to `to_optax`. In optax the hyperparameters belong to
the transformation, but here they belong to the state. So the state remembers the template's
hyperparameters, and takes over any that have changed since the last update.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..._math import Tree, is_inexact, own_copy, placed_like
from ..._model.catalogue import Catalogue, IfAny, Where
from ..._model.paths import Flat
from ..._protocol.component import AnyComponent, Component, setup_of, with_setup
from ..._protocol.fields import altered, arguments, is_labelled, is_selector, is_static, label_of
from ..._protocol.hyper import FunctionSchedule
from ..._protocol.nesting import components, map_components, settings_of
from ..._protocol.settings import AbstractSetting


def remembering(state: AnyComponent) -> AnyComponent:
    """A state fresh from `init`, with a record of the template's hyperparameters."""

    def remember(_: str, component: Component) -> Component:
        return with_setup(component, template_values=_copy(settings_of(component), component))

    return map_components(state, remember)


def following(
    state: AnyComponent, template: Component
) -> tuple[AnyComponent, Callable[[AnyComponent], AnyComponent]]:
    """`state` with the hyperparameters that `template` changed, and a function to apply afterwards.

    Under `inject_hyperparams`, a schedule or an option that is a plain function may be a new object
    for each update. A state that kept it would have a new structure every time. So the update uses
    it, and the returned function then puts the state's own back.
    """
    if _fixed_choices(state) != _fixed_choices(template):
        raise _other_template(state, template)
    templates = dict(components(template))
    set_aside: dict[str, dict[str, Any]] = {prefix: {} for prefix in templates}

    def follow(prefix: str, component: Component) -> Component:
        fields, remembered = {}, dict(setup_of(component).template_values)
        for name, last in setup_of(component).template_values.items():
            own, new = getattr(component, name), getattr(templates[prefix], name)
            if isinstance(new, AbstractSetting):
                new = new._canonical()
            are_functions = isinstance(new, FunctionSchedule) and isinstance(last, FunctionSchedule)
            if _is_alike(own, last) and _is_alike(new, last):
                fields[name], remembered[name] = _latest(own, new, last)
            elif _is_alike(new, last):
                continue  # `replace` has put something of another kind there, which stays
            elif not are_functions:  # the template has changed kind, as from a number to a schedule
                fields[name] = _copy(new, component)
                remembered[name] = _copy(new, component)
            elif _is_alike(own, last):
                fields[name] = new
                set_aside[prefix][name] = own
        for name, new in _function_options(templates[prefix]).items():
            fields[name] = new
            set_aside[prefix][name] = getattr(component, name)
        return with_setup(altered(component, **fields), template_values=remembered)

    def put_back(state: AnyComponent) -> AnyComponent:
        return map_components(state, lambda prefix, x: altered(x, **set_aside[prefix]))

    return map_components(state, follow), put_back


def check_selectors(state: Component, template: Component, params: Flat) -> None:
    """Refuse a template whose selectors pick other parameters than those of the state did."""
    parameters = setup_of(state).parameters
    pairs = list(zip(_selectors(template), _selectors(state), strict=False))
    if not pairs:
        return
    paths = {site.path for site, _ in params}
    if any(parameter.path not in paths for parameter in parameters.values()):
        return  # this is another model, which the step will report
    catalogue = Catalogue(params, parameters, setup_of(state).layout.aliases)
    for (label, selector), (_, picked) in pairs:
        if _goes_by_name(selector) and set(catalogue.select(selector, label)) != set(picked):
            raise _other_template(state, template)


def _selectors(outermost: Component) -> Iterator[tuple[str, Any]]:
    """Each selector of a stack with its label. In a state, it is the names that were picked."""
    for _, component in components(outermost):
        for field in filter(is_selector, arguments(component)):
            value = getattr(component, field.name)
            if is_labelled(field):
                yield from sorted(value, key=lambda pair: pair[0])
            elif value is not None:
                yield label_of(component, field.name), value


def _goes_by_name(selector: Any) -> bool:
    """Whether a selector is sure to pick in an update what it picked in `init`.

    A function could look at the weights, and Flax NNX strips the classes off before an update.
    """
    if isinstance(selector, tuple):
        return all(map(_goes_by_name, selector))
    if isinstance(selector, IfAny):
        return _goes_by_name(selector.selector)
    return not callable(selector) and not isinstance(selector, Where)


def _other_template(state: Component, template: Component) -> TypeError:
    return TypeError(
        f"This state was made for {state!r}, and cannot be updated by {template!r}, since only "
        "hyperparameters can change. Make a new state with the transformation's init."
    )


@jax.jit(inline=True)
def _latest(own: Tree, new: Tree, last: Tree) -> tuple[Tree, Tree]:
    """The values to use, and a copy of `new`. They are `new` where it has changed, else `own`."""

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
            if is_labelled(field):
                choices[prefix + field.name] = sorted(label for label, _ in value)
            elif is_selector(field):  # `check_selectors` compares what it picks
                choices[prefix + field.name] = value is None
            elif value is None or (is_static(field) and _is_plain(value)):
                choices[prefix + field.name] = value
    return choices


def _function_options(component: Component) -> dict[str, Any]:
    """The options that `_fixed_choices` cannot compare, by field."""
    names = [x.name for x in arguments(component) if is_static(x) and not is_selector(x)]
    options = {name: getattr(component, name) for name in names}
    return {name: option for name, option in options.items() if not _is_plain(option)}


def _is_plain(option: object) -> bool:
    """Whether an option can be compared. A function may be made anew for each update."""
    if isinstance(option, tuple):
        return all(map(_is_plain, option))
    return isinstance(option, bool | int | float | str | None)


def _is_alike(a: object, b: object) -> bool:
    return jax.tree.structure(a) == jax.tree.structure(b)


def _copy(tree: Tree, component: Component) -> Tree:
    return jax.tree.map(lambda x: placed_like(own_copy(x), component.count), tree)
