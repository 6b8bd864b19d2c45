"""An optimizer's arrays under flat keys: the view behind `state_dict` and checkpoints.

A key is the path of a part (`inner/`), then a hyperparameter, a scalar of state, or a
slot and a parameter's name. These keys are part of the checkpoint format.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from .arrays import copied_like, dtype_of, is_array, own_copy, placed_like
from .hyper import arguments, domains
from .mismatch import complain, differences, same_kind
from .part import AnyPart, Part
from .paths import dotted
from .plan import Held, Quantized, decode, recode


def entries(outermost: Part, *, decoded: bool) -> dict[str, Held]:
    """All arrays; compressed slots stay so unless `decoded`."""
    found = {}
    for prefix, part in outermost._walk():
        own = _fixed_entries(part) | _slot_entries(part, decoded)
        own |= {f"joined/{i}/{name}": part._joined[i] for name, i in part._plan.cohorts.items()}
        found |= {prefix + key: x for key, x in own.items()}
    return found


def setting_entries(outermost: Part) -> dict[str, Any]:
    """Only the hyperparameters, and the other arrays that a constructor took."""
    return {
        prefix + key: x
        for prefix, part in outermost._walk()
        for key, x in _flat(_settings(part)).items()
    }


def restored(like: AnyPart, saved: Mapping[str, Any], source: str) -> AnyPart:
    """`like` holding the arrays of `saved`, and placed as before."""
    like = like._map_parts(lambda prefix, part: _reshaped_for(part, prefix, saved))
    complain(
        f"{source} does not fit this {type(like).__name__}",
        differences(
            {key: _outline(x) for key, x in entries(like, decoded=False).items()},
            {key: _outline(x) for key, x in saved.items()},
            same_kind,
        ),
        "Construct the optimizer, and init it, as in the run that saved this state. "
        "Only a Storage with compensated rounding has remainders.",
    )
    return like._map_parts(lambda prefix, part: _filled(part, lambda key: saved[prefix + key]))


def _settings(part: Part) -> dict[str, Any]:
    fields = (f.name for f in arguments(part) if not f.metadata.get("static"))
    children = {label.split(".")[0] for label in part._children()}
    return {name: getattr(part, name) for name in fields if name not in children}


def _fixed_fields(part: Part) -> dict[str, Any]:
    return _settings(part) | {name: getattr(part, name) for name in part._scalars()}


def _key(path: Any) -> str:
    return dotted(path).lstrip("_")


def _flat(fields: dict[str, Any]) -> dict[str, Any]:
    return {_key(path): x for path, x in jax.tree.leaves_with_path(fields)}


def _fixed_entries(part: Part) -> dict[str, Any]:
    return _flat(_fixed_fields(part)) | {
        f"remainder/{name}": x for name, x in part._remainder.items()
    }


def _slot_entries(part: Part, decoded: bool) -> dict[str, Held]:
    return {
        f"{slot}/{name}": decode(x, part._plan.specs[name][slot]) if decoded else x
        for name, slots in part._plan.unpacked(part.state).items()
        for slot, x in slots.items()
    }


def _outline(x: Any) -> Any:
    if isinstance(x, Quantized):
        return jax.ShapeDtypeStruct(x.shape, x.scales.dtype)
    return jax.ShapeDtypeStruct(x.shape, dtype_of(x)) if is_array(x) else x


def _reshaped_for(part: Part, prefix: str, saved: Mapping[str, Any]) -> Part:
    """Follow the changes of structure that a run can make: `replace` and `carry`."""
    for name, domain in domains(part).items():
        if callable(getattr(part, name)) and prefix + name in saved:
            number = np.zeros(np.shape(part.count), np.int32 if domain.integer else float)
            part = part._with(**{name: placed_like(own_copy(number), part.count)})

    cohorts = {}
    for key in saved:
        index, _, name = key.removeprefix(f"{prefix}joined/").partition("/")
        if key.startswith(f"{prefix}joined/") and index.isdigit() and name in part._plan.specs:
            cohorts[name] = int(index)
    if cohorts == part._plan.cohorts:
        return part
    plan = dataclasses.replace(part._plan, cohorts=cohorts)
    state = (
        part.state
        if plan.buffers == part._plan.buffers
        else plan.packed(part._plan.unpacked(part.state))
    )
    return part._with(_plan=plan, state=state, _joined=(part.count,) * len(set(cohorts.values())))


def _filled(part: Part, read: Callable[[str], Any]) -> Part:
    fields = jax.tree.map_with_path(
        lambda path, old: copied_like(read(_key(path)), old), _fixed_fields(part)
    )
    plan = part._plan
    state = plan.packed(
        {
            name: {slot: recode(read(f"{slot}/{name}"), spec) for slot, spec in specs.items()}
            for name, specs in plan.specs.items()
        }
    )
    joined = {i: read(f"joined/{i}/{name}") for name, i in plan.cohorts.items()}
    return part._with(
        **fields,
        state=jax.tree.map(copied_like, state, part.state),
        _joined=tuple(copied_like(joined[i], old) for i, old in enumerate(part._joined)),
        _remainder={
            name: copied_like(read(f"remainder/{name}"), old)
            for name, old in part._remainder.items()
        },
    )
