"""An optimizer's arrays under flat keys: the view behind `state_dict` and checkpoints.

A key is the path of a part (`inner/`), then a hyperparameter, a tracked field, or a
slot and a parameter's name. These keys are part of the checkpoint format.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from .._math import copied_like, dtype_of, is_array, own_copy, placed_like, some
from .._math.quantize import Quantized
from .._model.mismatch import complain, differences, same_kind
from .._model.paths import dotted
from .._state.plan import Held, decode, recode
from .context import Context
from .fields import altered, arguments, domains, tracked_keys
from .stack import map_parts, member, nesting_fields, parts

if TYPE_CHECKING:
    from .part import AnyPart, Part


def entries(outermost: Part, *, decoded: bool) -> dict[str, Held]:
    """All arrays; compressed slots stay so unless `decoded`."""
    return {
        prefix + key: x
        for prefix, part in parts(outermost)
        for key, x in _own_entries(part, decoded).items()
    }


def setting_entries(outermost: Part) -> dict[str, Any]:
    """Only the hyperparameters, and the other arrays that a constructor took."""
    return {
        prefix + key: x
        for prefix, part in parts(outermost)
        for key, x in _flat(part, settings(part) | _memory(part)).items()
    }


def restored(like: AnyPart, saved: Mapping[str, Any], source: str) -> AnyPart:
    """`like` holding the arrays of `saved`, and placed as before."""
    like = map_parts(like, lambda prefix, part: _reshaped_for(part, prefix, saved))
    expected, newer = entries(like, decoded=False), {}
    saved = _without_buffers(like, _with_memory_of(like, saved), expected, source)
    for prefix, part in parts(like):
        if member(part, "upgrade"):
            keys = (prefix + key for key in _upgrade(part))
            newer |= {key: expected[key] for key in keys if key not in saved}
    known = {**saved, **newer}
    outlines = [{key: _outline(x) for key, x in side.items()} for side in (expected, known)]
    complain(
        f"{source} does not fit this {type(like).__name__}",
        list(differences(outlines[0], outlines[1], same_kind)) or overflows(outlines[0], known),
        "Construct the optimizer, and init it, as in the run that saved this state. "
        "Only a Storage with compensated rounding has remainders.",
    )

    def fill(prefix: str, part: Part) -> Part:
        part = _filled(part, lambda key: known[prefix + key])
        if newer and member(part, "upgrade"):
            known.update({prefix + k: x for k, x in _upgrade(part).items() if prefix + k in newer})
            part = _filled(part, lambda key: known[prefix + key])
        return part

    return map_parts(like, fill)


def overflows(expected: Mapping[str, Any], saved: Mapping[str, Any]) -> Iterator[str]:
    """One line for each saved value that the expected dtype would turn into another."""
    for key, like in expected.items():
        x, dtype = saved[key], dtype_of(like)
        if not isinstance(x, int | float | np.ndarray | np.generic):
            continue
        if (x := np.asarray(x)).dtype == dtype:
            continue
        if jnp.issubdtype(dtype, jnp.integer):
            is_lost = (x < jnp.iinfo(dtype).min) | (x > jnp.iinfo(dtype).max)
        else:
            with np.errstate(over="ignore"):
                is_lost = np.isfinite(x) & ~np.isfinite(x.astype(dtype))
        if np.any(is_lost):
            yield f"{key}: {x[is_lost][0]} is beyond the range of {dtype}"


def _own_entries(part: Part, decoded: bool) -> dict[str, Held]:
    found = _flat(part, _fixed_fields(part))
    found |= {f"remainder/{name}": x for name, x in part._remainder.items()}
    for name, slots in part._plan.unpacked(part.state).items():
        specs = part._plan.specs[name]
        found |= {f"{s}/{name}": decode(x, specs[s]) if decoded else x for s, x in slots.items()}
    return found | {f"joined/{i}/{name}": part._joined[i] for name, i in part._plan.cohorts.items()}


def _upgrade(part: Part) -> dict[str, Any]:
    """The hook is for single optimizers, so map it over a batch of them."""

    def upgrade(part: Part) -> dict[str, Any]:
        return member(part, "upgrade")(Context(part, part.count))

    for _ in jnp.shape(part.count):
        upgrade = jax.vmap(upgrade)
    is_abstract = isinstance(part.count, jax.ShapeDtypeStruct)
    return jax.eval_shape(upgrade, part) if is_abstract else upgrade(part)


def _without_buffers(like: Part, saved: Mapping[str, Any], expected: dict, source: str) -> dict:
    """Drop the slots of arrays that an earlier release trained, and that now pass through."""
    extras, passive = saved.keys() - expected.keys(), like._layout.passive
    dropped = {key: name for key in extras for name in passive if key.endswith(f"/{name}")}
    if dropped:
        warnings.warn(
            f"{source} holds slots for {some(sorted(set(dropped.values())))}, which are state and "
            "do not train. Those slots are dropped; name them in trainable= to keep them.",
            stacklevel=5,
        )
    return {key: x for key, x in saved.items() if key not in dropped}


def settings(part: Part) -> dict[str, Any]:
    names = {f.name for f in arguments(part) if not f.metadata.get("static")}
    return {name: getattr(part, name) for name in names - nesting_fields(part)}


def _fixed_fields(part: Part) -> dict[str, Any]:
    tracked = {name: getattr(part, name) for name in tracked_keys(part)}
    return settings(part) | _memory(part) | tracked


def _memory(part: Part) -> dict[str, Any]:
    return {"_last_template": part._last_template}


def _with_memory_of(like: Part, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Only states of `to_optax` remember a template, and they trade files with all others."""
    own = {p + key: x for p, part in parts(like) for key, x in _flat(part, _memory(part)).items()}
    starts = tuple(f"{prefix}last_template." for prefix, _ in parts(like))
    return own | {key: x for key, x in saved.items() if key in own or not key.startswith(starts)}


def _key(part: Part, path: Any) -> str:
    field: str = path[0].key
    return tracked_keys(part).get(field, field.lstrip("_")) + dotted(path).removeprefix(field)


def _flat(part: Part, fields: dict[str, Any]) -> dict[str, Any]:
    return {_key(part, path): x for path, x in jax.tree.leaves_with_path(fields)}


def _outline(x: Any) -> Any:
    if isinstance(x, Quantized):
        return jax.ShapeDtypeStruct(x.shape, x.scales.dtype)
    return jax.ShapeDtypeStruct(x.shape, dtype_of(x)) if is_array(x) else x


def _reshaped_for(part: Part, prefix: str, saved: Mapping[str, Any]) -> Part:
    """Follow the changes of structure that a run can make: `replace` and `carry`."""

    def blank(shape: tuple[int, ...], dtype: Any) -> Any:
        return placed_like(own_copy(np.zeros(shape, dtype)), part.count)

    batch = np.shape(part.count)
    for name, domain in domains(part).items():
        if callable(getattr(part, name)) and prefix + name in saved:
            part = altered(part, **{name: blank(batch, np.int32 if domain.integer else float)})

    if isinstance(part.count, jax.ShapeDtypeStruct):  # it has no template's values to fall back on
        memory = _flat(part, _memory(part))
        part = (
            part
            if all(prefix + key in saved for key in memory)
            else altered(part, _last_template={})
        )

    cohorts, shapes = {}, {}
    for key, x in saved.items():
        index, _, name = key.removeprefix(f"{prefix}joined/").partition("/")
        if key.startswith(f"{prefix}joined/") and index.isdecimal() and name in part._plan.specs:
            shape = part._layout.params[name].shape
            by_row = batch + shape[:1] + (1,) * (len(shape) - 1)
            cohorts[name], shapes[int(index)] = (
                int(index),
                by_row if np.shape(x) == by_row else batch,
            )
    if shapes.keys() != set(range(len(shapes))):
        return part  # the keys will not fit
    plan = dataclasses.replace(part._plan, cohorts=cohorts)
    if plan.buffers != part._plan.buffers:
        part = altered(part, state=plan.packed(part._plan.unpacked(part.state)))
    joined = tuple(blank(shapes[i], np.int32) for i in sorted(shapes))
    return altered(part, _plan=part._plan if plan == part._plan else plan, _joined=joined)


def _filled(part: Part, read: Callable[[str], Any]) -> Part:
    def filled(key: str, old: Any) -> Any:
        return copied_like(read(key), old)

    plan, fields = part._plan, _fixed_fields(part)
    held = {
        name: {slot: recode(read(f"{slot}/{name}"), spec) for slot, spec in specs.items()}
        for name, specs in plan.specs.items()
    }
    joined = {i: f"joined/{i}/{name}" for name, i in plan.cohorts.items()}
    return altered(
        part,
        **jax.tree.map_with_path(lambda path, old: filled(_key(part, path), old), fields),
        state=jax.tree.map(copied_like, plan.packed(held), part.state),
        _joined=tuple(filled(joined[i], old) for i, old in enumerate(part._joined)),
        _remainder={n: filled(f"remainder/{n}", old) for n, old in part._remainder.items()},
    )
