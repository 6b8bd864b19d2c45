"""Put arrays under flat keys back into an optimizer."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._engine.init.fingerprint import UNKNOWN
from .._math import copied_like, dtype_of, is_array, own_copy, placed_like, raise_if_any
from .._model.mismatch import differences, same_kind
from .._protocol.component import AnyComponent, Component, setup_of, with_setup
from .._protocol.fields import altered
from .._protocol.hyper import domains
from .._protocol.nesting import components, map_components
from .._state.codecs import Codec
from .._state.plan import recode
from . import migrations
from .entries import TEMPLATE, entries, fixed_fields, key_of, template_entries


def restored(like: AnyComponent, saved: Mapping[str, Any], source: str) -> AnyComponent:
    """`like` holding the arrays of `saved`, and placed as before. `source` names them in errors."""
    like = map_components(like, lambda prefix, component: _reshaped(component, prefix, saved))
    expected = entries(like)
    arrays = _with_template_values_of(like, saved)
    arrays = migrations.without_slots_of_buffers(like, arrays, expected, source)
    for key, x in expected.items():
        if key not in arrays and not math.prod(x.shape):  # a state dict leaves empty arrays out
            arrays[key] = np.zeros(x.shape, x.dtype)
    added = migrations.keys_added_since(like, arrays)
    arrays |= {key: expected[key] for key in added}  # until the `upgrade` hooks have run

    wanted, found = _outlines(expected), _outlines(arrays)
    fix = "Construct the optimizer, and init it, as in the run that saved this state."
    if any(key.startswith("remainder/") for key in wanted.keys() ^ found.keys()):
        fix += " Only a Storage with compensated rounding has remainders."
    raise_if_any(
        f"{source} does not fit this {type(like).__name__}",
        differences(wanted, found, same_kind) or overflows(wanted, arrays),
        fix,
    )

    def fill(prefix: str, component: Component) -> Component:
        own_added = [key for key in migrations.upgrade_keys(component) if prefix + key in added]
        if not own_added:
            return _filled(component, prefix, arrays)
        # The hook works out the new state from the old, so that has to be in place first.
        upgrades = migrations.upgrades(_filled(component, prefix, _concrete(arrays, added)))
        arrays.update({prefix + key: upgrades[key] for key in own_added})
        return _filled(component, prefix, arrays)

    return map_components(like, fill)


def overflows(expected: Mapping[str, Any], saved: Mapping[str, Any]) -> list[str]:
    """One line for each saved value that the expected dtype would turn into another."""
    lines = []
    for key, like in expected.items():
        if not isinstance(saved[key], int | float | np.ndarray | np.generic):
            continue
        x, dtype = np.asarray(saved[key]), dtype_of(like)
        if x.dtype == dtype:
            continue
        if jnp.issubdtype(dtype, jnp.integer):
            is_lost = (x < jnp.iinfo(dtype).min) | (x > jnp.iinfo(dtype).max)
        else:
            with np.errstate(over="ignore"):
                is_lost = np.isfinite(x) & ~np.isfinite(x.astype(dtype))
        if np.any(is_lost):
            lines.append(f"{key}: {x[is_lost][0]} is beyond the range of {dtype}")
    return lines


def _concrete(arrays: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    """`arrays`, with zeros in place of any abstract array under these keys."""
    abstract = [key for key in keys if isinstance(arrays[key], jax.ShapeDtypeStruct)]
    return arrays | {key: np.zeros(arrays[key].shape, arrays[key].dtype) for key in abstract}


def _with_template_values_of(like: Component, saved: Mapping[str, Any]) -> dict[str, Any]:
    """`saved`, with exactly the keys under `TEMPLATE` that `like` has.

    Only a state of `to_optax` has such keys, yet it can trade files with any other optimizer.
    """
    arrays, starts = {}, []
    for prefix, component in components(like):
        arrays |= {prefix + key: x for key, x in template_entries(component).items()}
        starts.append(f"{prefix}{TEMPLATE}.")
    for key, x in saved.items():
        if key in arrays or not key.startswith(tuple(starts)):
            arrays[key] = x
    return arrays


def _outlines(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The shapes and dtypes to compare. A compressed slot fits any slot of real numbers."""
    found = dict(arrays)
    for key, x in arrays.items():
        if isinstance(x, Codec):
            found[key] = jax.ShapeDtypeStruct(x.shape, np.float32)
        elif is_array(x):
            found[key] = jax.ShapeDtypeStruct(x.shape, dtype_of(x))
    return found


def _reshaped(component: Component, prefix: str, saved: Mapping[str, Any]) -> Component:
    """Follow the changes of structure that a run can make, by `replace` and by `carry`."""
    batch_shape = np.shape(component.count)
    for name, domain in domains(component).items():
        if callable(getattr(component, name)) and prefix + name in saved:
            # The run put a number in place of this schedule.
            dtype = np.int32 if domain.integer else float
            component = altered(component, **{name: _blank(component, batch_shape, dtype)})

    # An abstract optimizer has no values of its own to fall back on.
    is_abstract = isinstance(component.count, jax.ShapeDtypeStruct)
    if is_abstract and not all(prefix + key in saved for key in template_entries(component)):
        component = with_setup(component, template_values={})
    return _with_cohorts(component, prefix, saved)


def _with_cohorts(component: Component, prefix: str, saved: Mapping[str, Any]) -> Component:
    """`component` with the cohorts that the keys `joined/COHORT/NAME` describe.

    A cohort is a set of parameters that joined the run at the same step.
    """
    setup, batch_shape = setup_of(component), np.shape(component.count)
    cohorts, shapes = {}, {}
    for key, x in saved.items():
        number, _, name = key.removeprefix(f"{prefix}joined/").partition("/")
        if key.startswith(f"{prefix}joined/") and number.isdecimal() and name in setup.trainable:
            shape = setup.trainable[name].shape
            by_row = batch_shape + shape[:1] + (1,) * (len(shape) - 1)
            cohorts[name] = int(number)
            shapes[int(number)] = by_row if np.shape(x) == by_row else batch_shape
    if shapes.keys() != set(range(len(shapes))):
        return component  # the comparison of keys will say that they do not fit

    joined = tuple(_blank(component, shapes[number], np.int32) for number in sorted(shapes))
    if cohorts == setup.plan.cohorts:
        return with_setup(component, joined=joined)
    plan = dataclasses.replace(setup.plan, cohorts=cohorts)
    if plan.buffers != setup.plan.buffers:  # a pack holds only one cohort
        component = altered(component, state=plan.packed(setup.plan.unpacked(component.state)))
    return with_setup(component, plan=plan, joined=joined)


def _blank(component: Component, shape: tuple[int, ...], dtype: Any) -> Any:
    return placed_like(own_copy(np.zeros(shape, dtype)), component.count)


def _filled(component: Component, prefix: str, arrays: Mapping[str, Any]) -> Component:
    """One component with the values of `arrays`, each typed and placed like the one it replaces."""
    setup = setup_of(component)

    def read(key: str, old: Any) -> Any:
        return copied_like(arrays[prefix + key], old)

    fields = jax.tree.map_with_path(
        lambda path, old: read(key_of(component, path), old), fixed_fields(component)
    )
    held = {}
    for name, specs in setup.specs.items():
        held[name] = {
            slot: recode(arrays[f"{prefix}{slot}/{name}"], x) for slot, x in specs.items()
        }
    state = jax.tree.map(copied_like, setup.plan.packed(held), component.state)
    joined_keys = {number: f"joined/{number}/{name}" for name, number in setup.plan.cohorts.items()}
    new_setup = setup.replace(
        joined=tuple(read(joined_keys[number], old) for number, old in enumerate(setup.joined)),
        remainders={name: read(f"remainder/{name}", x) for name, x in setup.remainders.items()},
        template_values=fields.pop(TEMPLATE),
        fingerprint=jax.tree.map(_own_fingerprint, setup.fingerprint),
    )
    return altered(component, **fields, state=state, _setup=new_setup)


def _own_fingerprint(old: Any) -> Any:
    """A copy that can be donated. An abstract optimizer's hyperparameters are unknown."""
    is_abstract = isinstance(old, jax.ShapeDtypeStruct)
    return copied_like(np.full(old.shape, UNKNOWN) if is_abstract else old, old)
