"""Give a template fresh state."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from .._math import Named, Tree, is_array, own_copy, show
from .._model.doubts import warn_of_doubts
from .._model.layout import Layout, survey
from .._model.paths import Flat
from .._model.selectors import Catalogue
from .._state.plan import Plan
from .._state.storage import Storage
from . import checks, sharding, weights
from .carry import Carry, carried
from .context import Context
from .fields import altered, arguments, label_of, tracked_keys
from .slots import holding, with_fresh_slots
from .stack import having, is_part, map_children, member, nesting_fields
from .tunable import Tunable, held, kind_of, scheduled

if TYPE_CHECKING:
    from .part import AnyPart, Part


def initialised(
    template: AnyPart, params: object, carry: Any, storage: Storage, master: object, **choices: Any
) -> AnyPart:
    if not isinstance(storage, Storage):
        raise TypeError(f"storage must be an eqopt.Storage, not {show(storage)}.")
    model = Flat(params)
    layout, catalogue = survey(model, **choices)
    warn_of_doubts(model, layout.params, layout.trainable)
    named = layout.pick(layout.read(model))
    named = {name: x if is_array(x) else jnp.asarray(x) for name, x in named.items()}

    def build(params: Named) -> AnyPart:
        part = _Builder(catalogue, storage, params, named).fresh(template, layout)
        if kind_of(part) == "transform":
            return part
        return altered(part, _remainder=weights.fresh_remainder(part))

    part = sharding.built_in_place(build, named)
    checks.check_keys(part)
    if carry is not None:
        carry = carry if isinstance(carry, Carry) else Carry(carry)
        checks.check_state(carry.opt)
        part = carried(part, carry, has_master=master is not None)
    if master is not None:
        part = weights.with_master(part, named, layout.read(Flat(master)))
    return part if carry is None and master is None else sharding.placed(part, named)


class _Builder:
    """Initialises the parts of one stack."""

    def __init__(self, catalogue: Catalogue, storage: Storage, params: Named, placed: Named):
        self._catalogue, self._params, self._placed = catalogue, params, placed
        self._exact = catalogue.select(storage.exact, "Storage's exact")
        self._storage = dataclasses.replace(storage, exact=None)
        self._seen = collections.Counter()

    def fresh(self, template: AnyPart, layout: Layout, is_exact: bool = False) -> AnyPart:
        self._seen[name := type(template).__name__] += 1
        plan = Plan({}, {}, False, self._storage, stream=f"{name}/{self._seen[name]}")
        fields = (
            _own_arrays(template)
            | self._resolved(template)
            | {"_joined": (), "_remainder": {}, "_last_template": {}}
        )
        part = altered(template, _layout=_shared(layout), _plan=plan, **fields)
        exact = layout.trainable if is_exact else self._exact
        part, done = with_fresh_slots(part, self._params, self._placed, exact), []

        def fresh_child(child: Part, names: Collection[str] = layout.trainable) -> Part:
            # A rule that whitens would make directions of the rounding in a transform before it.
            is_exact = kind_of(child) == "transform" and bool(having(template, "whitens"))
            done.append(self.fresh(child, layout.restricted_to(names), is_exact))
            return done[-1]

        if member(part, "start"):
            part = self._started(part, fresh_child)
        part = map_children(part, lambda _, x: x if any(x is y for y in done) else fresh_child(x))
        checks.check_tracked(part)
        return altered(part, _plan=_shared(part._plan))

    def _started(self, part: AnyPart, fresh_child: Callable) -> AnyPart:
        zero = jnp.zeros((), jnp.int32)
        ctx = Context(part, zero, self._catalogue.model.structure, _number=zero, _init=fresh_child)
        params = weights.working_params(part, self._params)
        new = member(scheduled(part, zero), "start")(params, ctx)
        kept = {*tracked_keys(part), *nesting_fields(part)}
        part = altered(part, **_copied({name: getattr(new, name) for name in kept}))
        if new.state is part.state:
            return part
        if part._has_init_leaf():
            return altered(part, state=_copied(new.state))
        state = _copied(new.state)
        held = {name: {s: xs[name] for s, xs in state.items() if name in xs} for name in params}
        return holding(part, held, self._placed)

    def _resolved(self, template: Part) -> dict[str, Any]:
        """Selectors, as names."""
        found, select = {}, self._catalogue.select
        for field in arguments(template):
            value = getattr(template, field.name)
            if field.metadata.get("labelled"):
                found[field.name] = tuple((k, select(x, k)) for k, x in value)
            elif field.metadata.get("selector") and value is not None:
                found[field.name] = select(value, label_of(template, field.name))
        return found


def _own_arrays(template: Part) -> dict[str, Any]:
    """Hyperparameters and tracked fields, in buffers that donation cannot take from others."""
    names = (f.name for f in arguments(template) if not f.metadata.get("static"))
    fields = {name: getattr(template, name) for name in names}
    for name, x in held(template).items():
        if isinstance(x, Tunable):
            fields[name] = x._canonical()
        elif any(f.metadata.get("selector") and getattr(x, f.name) for f in arguments(x)):
            raise TypeError(
                f"{label_of(template, name)} has a selector, which would have no effect, since "
                f"it is handed the leaf of {type(template).__name__}. Put the selector there."
            )
        elif is_part(x):
            fields[name] = jax.tree.map(own_copy, x)
    starts = (f for f in dataclasses.fields(template) if "start" in f.metadata)
    return _copied(fields | {f.name: f.metadata["start"] for f in starts})


def _copied(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x if is_part(x) else own_copy(x), tree, is_leaf=is_part)


@functools.lru_cache(maxsize=128)
def _shared(static: Tree) -> Tree:
    """One object for equal static data, which jit then compares by identity on each call."""
    return static
