"""Find a model's parameters, say what each one is, and decide which of them train."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._math import Tree, dtype_of, is_python_float, show
from .axes import UNKNOWN, Role, parse_axes
from .hazards import explain_absence
from .layers import Owner
from .layout import Layout
from .parameter import Parameter, Source
from .paths import Flat, Site, Use
from .selectors import Catalogue, Selector, as_pairs

# A declared role brings the axes of the Equinox layer that has it. A matrix has no such default.
_RANKS = {Role.EMBEDDING: 2, Role.BIAS: 1, Role.NORM: 1}


class Declarations(NamedTuple):
    """What the user told `init` about the model."""

    trainable: Selector = None
    frozen: Selector = None
    axes: object = None
    roles: object = None


def survey(model: Flat, declared: Declarations) -> tuple[Layout, Catalogue]:
    """The model's layout, and a catalogue of its parameters for selectors to pick from."""
    sites, shapes, found = {}, {}, {}
    for site, leaf in model:
        if model.is_floating(leaf) and site.use is not Use.BUFFER:
            sites[site.name] = site
            shapes[site.name] = tuple(np.shape(leaf))
    for site, leaf in model:
        if site.name in sites:
            found[site.name] = _as_its_layer_says(site, dtype_of(leaf), sites, shapes)
    found = _as_declared(found, Catalogue(model, found), declared)

    # Other arrays, such as the hyperparameters of a held optimizer, train only if asked for.
    usual = {name for name, site in sites.items() if site.use is Use.PARAMETER}
    chosen = usual
    if declared.trainable is not None:
        selection = Catalogue(model, found).select(declared.trainable, "trainable", bool(usual))
        chosen = selection.names
    found = {name: x for name, x in found.items() if name in usual or name in chosen}
    if not found:
        explain_absence(model)
    catalogue = Catalogue(model, found)
    chosen = chosen - catalogue.select(declared.frozen, "frozen").names

    parameters = {name: x._replace(frozen=name not in chosen) for name, x in found.items()}
    constants, passive = set(), set()
    for site, leaf in model:
        if site.name in parameters:
            continue
        if site.use is Use.PARAMETER and is_python_float(leaf):
            constants.add(site.path)
        if site.use is Use.STATE and site.name in sites:
            passive.add(site.name)
    layout = Layout(parameters, parameters, frozenset(constants), frozenset(passive))
    return layout.restricted_to(chosen), catalogue


def _as_its_layer_says(
    site: Site, dtype: Any, sites: dict[str, Site], shapes: dict[str, tuple[int, ...]]
) -> Parameter:
    owner, shape = site.owner, shapes[site.name]
    if owner.follows_neighbours:
        owner = owner._replace(rank=len(shape) - _stack_depth_nearby(site, sites, shapes))
    source = None if owner.layer is None else Source.LAYER
    axes = owner.axes(shape)
    return Parameter(
        site.path, np.dtype(dtype), owner.role, axes, source, owner.layer, domain=site.domain
    )


def _stack_depth_nearby(
    site: Site, sites: dict[str, Site], shapes: dict[str, tuple[int, ...]]
) -> int:
    """The number of stack axes of an array whose layer has no fixed rank, such as `PReLU`."""
    shape = shapes[site.name]
    ranked = [other for other in sites.values() if other.owner.rank is not None]
    if not ranked:
        return len(shape)
    nearest = max(ranked, key=lambda other: _shared_depth(other, site))
    depth = len(nearest.owner.axes(shapes[nearest.name]).stack)
    is_stacked_alike = shape[:depth] == shapes[nearest.name][:depth]
    return depth if is_stacked_alike else 0


def _shared_depth(a: Site, b: Site) -> int:
    return sum(a.keys[:depth] == b.keys[:depth] for depth in range(1, len(a.keys)))


def _as_declared(
    found: dict[str, Parameter], catalogue: Catalogue, declared: Declarations
) -> dict[str, Parameter]:
    """The parameters after `axes=` and `roles=`, which override what their layers say."""

    def read_axes(text: Any, name: str) -> Any:
        return None if text == UNKNOWN else parse_axes(text, name, found[name].shape)

    new_axes = _by_name(declared.axes, "axes", read_axes, catalogue)
    new_roles = _by_name(declared.roles, "roles", _checked_role, catalogue)

    parameters = dict(found)
    for name, axes in new_axes.items():
        if axes is None:
            continue
        parameters[name] = parameters[name]._replace(axes=axes)
        if axes.inputs:
            new_roles.setdefault(name, Role.MATRIX)
    for name, role in new_roles.items():
        parameter = parameters[name]
        if role in _RANKS and parameter.role is Role.OTHER and new_axes.get(name) is None:
            parameter = parameter._replace(axes=Owner(role, _RANKS[role]).axes(parameter.shape))
        parameters[name] = parameter._replace(role=role, source=Source.DECLARATION)
    return parameters


def _by_name(
    pairs: object, label: str, read: Callable[[Any, str], Tree], catalogue: Catalogue
) -> dict[str, Tree]:
    """Turn `{selector: value}` into `{name: read(value, name)}`, and refuse contradictions."""
    given, found = {}, {}
    for selector, value in as_pairs(pairs, label):
        for name in catalogue.select(selector, label, required=True):
            meaning = read(value, name)
            if found.setdefault(name, meaning) != meaning:
                raise ValueError(f"{label}: {name} is both {given[name]!r} and {value!r}.")
            given[name] = value
    return found


def _checked_role(role: object, name: str) -> Role:
    if not isinstance(role, Role):
        raise TypeError(f"roles: {name} needs an eqopt.Role, not {show(role)}.")
    return role
