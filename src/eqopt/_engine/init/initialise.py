"""Give fresh state to a *template*, which is an optimizer as its constructor returned it."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ... import _kernel
from ..._math import Named, Tree, is_array, own_copy, show
from ..._model.catalogue import Catalogue
from ..._model.checks import check_model
from ..._model.layout import Layout
from ..._model.paths import Flat
from ..._model.survey import Declarations, survey
from ..._protocol.component import AnyComponent, Component, setup_of, with_setup
from ..._protocol.fields import (
    altered,
    arguments,
    is_labelled,
    is_selector,
    is_static,
    label_of,
    tracked_keys,
    tracked_starts,
)
from ..._protocol.hooks import overrides
from ..._protocol.nesting import having, is_component, map_children, nesting_fields
from ..._protocol.settings import AbstractSetting, Kind, held_modules, kind_of, scheduled
from ..._protocol.setup import Setup
from ..._state.plan import Plan
from ..._state.storage import Storage
from .. import checks, sharding, weights
from ..step.context import StepContext
from ..step.loss_context import Example
from .carry import Carry, carried
from .fingerprint import fingerprint_of
from .slots import FreshSlots, holding, with_fresh_slots


class InitOptions(NamedTuple):
    """The arguments of `init`, besides the model."""

    declared: Declarations
    storage: Storage
    carry: Component | Carry | None
    master: object
    args: tuple[Any, ...] = ()


def initialised(template: AnyComponent, params: object, options: InitOptions) -> AnyComponent:
    """A copy of `template` with state for the model `params`. This implements `init`."""
    storage = options.storage
    if not isinstance(storage, Storage):
        raise TypeError(f"storage must be an eqopt.Storage, not {show(storage)}.")
    if storage.fuse:
        # This registers the kernel, which a step that was compiled in another process needs.
        _kernel.why_missing()
    model = Flat(params)
    layout, catalogue = survey(model, options.declared)
    check_model(model, layout)
    named = layout.pick(layout.read(model))
    named = {name: x if is_array(x) else jnp.asarray(x) for name, x in named.items()}
    fingerprint = fingerprint_of(template)

    def build(params: Named) -> AnyComponent:
        builder = _Builder(catalogue, options, params, named)
        optimizer = builder.fresh(template, layout)
        optimizer = with_setup(optimizer, fingerprint=own_copy(fingerprint))
        if kind_of(optimizer) is Kind.TRANSFORM:
            return optimizer
        return with_setup(optimizer, remainders=weights.fresh_remainders(setup_of(optimizer)))

    optimizer = sharding.built_in_place(build, named)
    _check_slot_names(optimizer)
    if options.carry is None and options.master is None:
        return optimizer

    if options.carry is not None:
        carry = options.carry if isinstance(options.carry, Carry) else Carry(options.carry)
        checks.check_state(carry.opt)
        optimizer = carried(optimizer, carry, has_master=options.master is not None)
    if options.master is not None:
        optimizer = weights.with_master(optimizer, named, layout.read(Flat(options.master)))
    return sharding.placed(optimizer, named)


class _Builder:
    """Initialises the components of one stack, from the outside in.

    Args:
        catalogue: Resolves the components' selectors.
        options: The arguments of `init`.
        params: The weights to make state from, which may be tracers.
        placed: The caller's own arrays, whose shardings can be read.
    """

    def __init__(self, catalogue: Catalogue, options: InitOptions, params: Named, placed: Named):
        storage = options.storage
        self._catalogue = catalogue
        self._args = options.args
        self._exact = catalogue.select(storage.exact, "Storage's exact")
        self._storage = dataclasses.replace(storage, exact=None)
        self._params = params
        self._placed = placed
        self._instances = collections.Counter()  # how many of each class there are so far

    def fresh(self, template: AnyComponent, layout: Layout, is_exact: bool = False) -> AnyComponent:
        """One component and all inside it, initialised. `is_exact` turns compression off."""
        name = type(template).__name__
        self._instances[name] += 1
        setup = Setup(_interned(layout), Plan(), self._storage, f"{name}/{self._instances[name]}")
        component = altered(template, _setup=setup, **_own_arrays(template))
        component = altered(component, **self._selections(template))
        exact = layout.trainable if is_exact else self._exact
        component = with_fresh_slots(component, self._params, self._placed, exact)

        done = []

        def fresh_child(child: Component, names: Collection[str] = layout.trainable) -> Component:
            # A rule that whitens would magnify the rounding errors of a transform before it.
            is_exact = kind_of(child) is Kind.TRANSFORM and bool(having(template, "whitens"))
            done.append(self.fresh(child, layout.restricted_to(names), is_exact))
            return done[-1]

        def fresh_unless_done(_: str, child: Component) -> Component:
            return child if any(child is x for x in done) else fresh_child(child)

        if overrides(component, "start"):
            component = self._started(component, fresh_child)
        component = map_children(component, fresh_unless_done)
        _check_tracked(component)
        return with_setup(component, plan=_interned(setup_of(component).plan))

    def _started(self, component: AnyComponent, fresh_child: Callable) -> AnyComponent:
        """`component` after its `start` hook, which may set tracked fields, children and slots."""
        zero = jnp.zeros((), jnp.int32)
        structure = self._catalogue.model.structure
        example = Example(self._catalogue.model, self._args)
        ctx = StepContext(
            component, zero, structure, update_number=zero, initialise=fresh_child, example=example
        )
        params = weights.working_params(setup_of(component), self._params)
        started = scheduled(component, zero).start(params, ctx)

        fields = {*tracked_keys(component), *nesting_fields(component)}
        component = altered(component, **_copied({name: getattr(started, name) for name in fields}))
        if started.state is component.state:
            return component
        state = _copied(started.state)
        if overrides(component, "init_leaf"):
            return altered(component, state=state)

        # The hook made the slots itself, so there is no plan for them yet.
        fresh = {name: FreshSlots({}) for name in params}
        for slot, arrays in state.items():
            for name, array in arrays.items():
                fresh[name].held[slot] = array
        return holding(component, fresh, self._placed)

    def _selections(self, template: Component) -> dict[str, Any]:
        """Its selector fields, with each selector resolved to the names that it picks."""
        found = {}
        for field in filter(is_selector, arguments(template)):
            value = getattr(template, field.name)
            if is_labelled(field):
                pairs = [(label, self._catalogue.select(x, label)) for label, x in value]
                found[field.name] = tuple(pairs)
            elif value is not None:
                found[field.name] = self._catalogue.select(value, label_of(template, field.name))
        return found


def _own_arrays(template: Component) -> dict[str, Any]:
    """Copies of the hyperparameters and tracked fields, so that donation spares the template."""
    names = [field.name for field in arguments(template) if not is_static(field)]
    fields = {name: getattr(template, name) for name in names}
    for name, module in held_modules(template).items():
        if isinstance(module, AbstractSetting):
            fields[name] = module._canonical()
        elif any(is_selector(field) and getattr(module, field.name) for field in arguments(module)):
            raise TypeError(
                f"{label_of(template, name)} has a selector, which would have no effect, since "
                f"it is handed the leaf of {type(template).__name__}. Put the selector there."
            )
        elif is_component(module):
            fields[name] = jax.tree.map(own_copy, module)
    return _copied(fields | tracked_starts(template))


def _copied(tree: Tree) -> Tree:
    """A copy of each array, except those of inner components, which are initialised later."""
    return jax.tree.map(lambda x: x if is_component(x) else own_copy(x), tree, is_leaf=is_component)


@functools.lru_cache(maxsize=128)
def _interned(static: Tree) -> Tree:
    """The same object for equal static data, which jit can then compare quickly, by identity."""
    return static


def _check_tracked(component: Component) -> None:
    for name in tracked_keys(component):
        value = vars(component)[name]
        is_scalar = is_array(value) and value.shape == ()
        if not name.startswith("_") and not is_scalar:
            raise TypeError(
                f"{label_of(component, name)} is a metric, so it must be a scalar once start has "
                f"run, not {show(value)}. For other state, begin its name with an underscore."
            )


def _check_slot_names(outermost: Component) -> None:
    """Reject a slot whose key in checkpoints would collide with that of a remainder."""
    setup = setup_of(outermost)
    if any("remainder" in setup.specs[name] for name in setup.remainders):
        raise TypeError(
            f"{type(outermost).__name__} has a slot named remainder, which is also the name of the "
            "low bits of half-precision weights. Rename the slot."
        )
