"""Take over an earlier optimizer's state, parameter by parameter."""

import collections
import dataclasses
from typing import Any

import jax

from .arrays import is_complex, own_copy
from .part import AnyPart, Part
from .plan import recode


def carried(new: AnyPart, old: Part) -> AnyPart:
    """`new`, with all of the state of `old` that still fits it."""
    offers: dict[tuple, list[Part]] = collections.defaultdict(list)
    for _, part in old._walk():
        for name in part._plan.specs:
            offers[part._lineage(), name].append(part)

    # Two parts of one class may hold the same parameter; they pair up in order.
    donors: dict[str, dict[str, Part]] = {}
    for prefix, part in new._walk():
        queues = ((name, offers[part._lineage(), name]) for name in part._plan.specs)
        paired = {name: queue.pop(0) for name, queue in queues if queue}
        donors[prefix] = {name: d for name, d in paired.items() if _fits(part, d, name)}

    def outline(part: Part, name: str) -> tuple:
        return part._layout.trainable[name].shape, part._layout.trainable[name].dtype

    remainder = {
        name: own_copy(x)
        for name, x in old._remainder.items()
        if name in new._remainder and outline(new, name) == outline(old, name)
    }
    new = new._with(_remainder=new._remainder | remainder)
    return new._map_parts(lambda prefix, part: _take_over(part, donors[prefix], old))


def _fits(part: Part, donor: Part, name: str) -> bool:
    def outline(part: Part) -> tuple:
        param = part._layout.trainable[name]
        slots = {slot: spec.shape for slot, spec in part._plan.specs[name].items()}
        return param.shape, is_complex(param.dtype), slots

    return outline(part) == outline(donor)


def _take_over(part: Part, donors: dict[str, Part], old: Part) -> Part:
    relatives = [
        p for p in (*donors.values(), *(p for _, p in old._walk())) if type(p) is type(part)
    ]
    if relatives:
        part = part._carried(relatives[0], donors)
        part = part._with(**{f: _copy(getattr(part, f)) for f in part._scalars()})
    part = part._counting_on_from(old)

    held = part._plan.unpacked(part.state)
    sources = {
        id(d): d._plan.unpacked(d.state) for d in {id(d): d for d in donors.values()}.values()
    }
    for name, donor in donors.items():
        specs = part._plan.specs[name]
        held[name] = {s: _copy(recode(x, specs[s])) for s, x in sources[id(donor)][name].items()}

    cohorts, joined = _cohorts(part, donors)
    plan = dataclasses.replace(part._plan, cohorts=cohorts)
    return part._with(_plan=plan, _joined=joined, state=plan.packed(held))


def _cohorts(part: Part, donors: dict[str, Part]) -> tuple[dict[str, int], tuple]:
    """Keep each carried parameter's age, and start the others at zero."""
    cohorts: dict[str, int] = {}
    joined: dict[Any, Any] = {}
    for name, specs in part._plan.specs.items():
        donor = donors.get(name)
        if donor is None and (specs or part._follows_storage):
            key, at = None, part.count
        elif donor is not None and name in donor._plan.cohorts:
            key, at = (
                (id(donor), donor._plan.cohorts[name]),
                donor._joined[donor._plan.cohorts[name]],
            )
        else:
            continue
        if key not in joined:
            joined[key] = own_copy(at)
        cohorts[name] = list(joined).index(key)
    return cohorts, tuple(joined.values())


def _copy(tree: Any) -> Any:
    return jax.tree.map(own_copy, tree)
