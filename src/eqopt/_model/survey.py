"""Find a model's parameters, say what each one is, and decide which of them train."""

import dataclasses
from collections.abc import Callable, Set
from typing import Any, NamedTuple

import numpy as np

from .._math import Tree, dtype_of, is_python_float, show
from . import libraries
from .axes import UNKNOWN, Axes, Role, parse_axes
from .catalogue import Catalogue
from .checks import check_nothing_was_meant_to_train
from .layers import Owner
from .layout import Layout
from .parameter import Parameter, Source
from .paths import Flat, Site, Use
from .selectors import Selector, as_pairs
from .trace import Reading, read_trace

# An array of which only the role is declared has this rank, and any further axes are a stack.
# A matrix has no such default, because it may be stored either way round.
_RANKS = {Role.EMBEDDING: 2, Role.BIAS: 1, Role.NORM: 1}


class Declarations(NamedTuple):
    """What the user told `init` about the model."""

    trainable: Selector = None
    frozen: Selector = None
    axes: object = None
    roles: object = None
    trace: object = None


def survey(model: Flat, declared: Declarations) -> tuple[Layout, Catalogue]:
    """The model's layout, and a catalogue of its parameters for selectors to pick from."""
    aliases = _aliases(model)
    sites, leaves = {}, {}
    for site, leaf in model:
        if model.is_floating(leaf) and site.use is not Use.BUFFER and site.name not in aliases:
            sites[site.name], leaves[site.name] = site, leaf
    # Other arrays, such as the hyperparameters of a held optimizer, train only if they are named.
    usual = {name for name, site in sites.items() if site.use is Use.PARAMETER}

    by_layers = _read_from_layers(sites, leaves)
    found = dict(by_layers)
    if declared.trace is not None:
        traced = {name: x for name, x in found.items() if name in usual}
        layout = Layout(traced, traced, frozenset(), frozenset(), aliases)
        for name, reading in read_trace(declared.trace, model, layout).items():
            found[name] = _as_traced(found[name], reading, sites[name].owner)
    found = _as_declared(found, by_layers, Catalogue(model, found, aliases), declared)

    parameters = _with_frozen_marked(model, found, aliases, usual, declared)
    return _layout(model, parameters, sites, aliases), Catalogue(model, parameters, aliases)


def _with_frozen_marked(
    model: Flat,
    found: dict[str, Parameter],
    aliases: dict[str, str],
    usual: Set[str],
    declared: Declarations,
) -> dict[str, Parameter]:
    """The `usual` parameters and any others that `trainable=` names, with `frozen` filled in."""
    trainable = usual - libraries.linen_statistics(usual)
    if declared.trainable is not None:
        catalogue = Catalogue(model, found, aliases)
        trainable = catalogue.select(declared.trainable, "trainable", required=bool(usual))
    parameters = {name: x for name, x in found.items() if name in usual or name in trainable}
    if not parameters:
        check_nothing_was_meant_to_train(model)
    frozen = Catalogue(model, parameters, aliases).select(declared.frozen, "frozen")
    for name, parameter in parameters.items():
        if name in frozen or name not in trainable or parameter.is_locked:
            parameters[name] = parameter._replace(frozen=True)
    return parameters


def _layout(
    model: Flat, parameters: dict[str, Parameter], sites: dict[str, Site], aliases: dict[str, str]
) -> Layout:
    constants, passive = set(), set()
    for site, leaf in model:
        if site.name in parameters:
            continue
        if site.use is Use.PARAMETER and is_python_float(leaf):
            constants.add(site.path)
        if site.use is Use.STATE and site.name in sites:
            passive.add(site.name)
    trainable = {name: x for name, x in parameters.items() if not x.frozen}
    paths = {site.name: site.path for site in model.structure.sites}
    shared_parameters, shared_state = {}, {}
    for alias, name in aliases.items():
        if name in parameters:
            shared_parameters[alias] = name
        else:
            shared_state[paths[alias]] = paths[name]
    return Layout(
        parameters,
        trainable,
        frozenset(constants),
        frozenset(passive),
        shared_parameters,
        shared_state,
    )


def _aliases(model: Flat) -> dict[str, str]:
    """For a Flax `Variable` that is in several places, map each later name to the first one."""
    names = {site.path: site.name for site in model.structure.sites if site.box is not None}
    shared = libraries.shared_variables(model.tree) if names else {}
    return {names[path]: names[first] for path, first in shared.items() if path in names}


def _read_from_layers(sites: dict[str, Site], leaves: dict[str, Any]) -> dict[str, Parameter]:
    """Each array with the role and axes that the class of its layer gives it."""
    parameters = {}
    owners = {name: site.owner.for_shape(np.shape(leaves[name])) for name, site in sites.items()}
    for name, site in sites.items():
        owner = owners[name]
        parameters[name] = Parameter(
            site.path,
            np.dtype(dtype_of(leaves[name])),
            owner.role,
            owner.axes(tuple(np.shape(leaves[name]))),
            source=None if owner.layer is None else Source.LAYER,
            layer=owner.layer,
            domain=site.domain,
            is_locked=any(map(libraries.is_non_trainable, site.ancestors)),
        )

    followers = [name for name, owner in owners.items() if owner.follows_neighbours]
    if not followers:
        return parameters
    # For each subtree, by its keys, the axes of its first array whose layer has a fixed rank.
    examples: dict[tuple[str, ...], Axes] = {}
    for name, site in sites.items():
        if owners[name].rank is not None:
            for depth in range(len(site.keys)):
                examples.setdefault(site.keys[:depth], parameters[name].axes)
    for name in followers:
        shape = parameters[name].shape
        rank = len(shape) - _stack_depth_nearby(sites[name], shape, examples)
        axes = owners[name]._replace(rank=rank).axes(shape)
        parameters[name] = parameters[name]._replace(axes=axes)
    return parameters


def _stack_depth_nearby(
    site: Site, shape: tuple[int, ...], examples: dict[tuple[str, ...], Axes]
) -> int:
    """The number of stack axes of an array whose layer has no fixed rank, such as `PReLU`."""
    for depth in reversed(range(len(site.keys))):
        nearest = examples.get(site.keys[:depth])
        if nearest is not None:
            count = len(nearest.stack)
            return count if shape[:count] == nearest.shape[:count] else 0
    return len(shape)


def _as_traced(parameter: Parameter, reading: Reading, owner: Owner) -> Parameter:
    """Apply the trace. To an array of a known layer it adds only `HEAD`, stack axes and splits."""
    role, source = parameter.role, parameter.source
    if source is None or (owner.is_by_name and _contradicts(reading, parameter)):
        role, axes, source = reading.role, reading.axes, Source.TRACE
    else:
        axes = _refined(parameter.axes, reading.axes)

    is_head = reading.role is Role.HEAD or reading.is_tied
    if role is Role.MATRIX and is_head:
        role, source = Role.HEAD, Source.TRACE
    is_tied = role is Role.EMBEDDING and is_head
    return parameter._replace(
        role=role, axes=axes, source=source, is_tied=is_tied, may_decay=reading.has_gradient
    )


def _contradicts(reading: Reading, parameter: Parameter) -> bool:
    """Whether the trace shows that an array is not what its key, such as `scale`, suggests."""
    if not reading.has_gradient:
        return False
    if parameter.role is Role.NORM:
        return reading.role not in (Role.NORM, Role.BIAS)  # a norm's shift is added too
    if parameter.role is Role.MATRIX and reading.role in (Role.MATRIX, Role.HEAD):
        return reading.axes.inputs != parameter.axes.inputs
    return reading.role is not parameter.role and reading.role is not Role.HEAD


def _refined(axes: Axes, traced: Axes) -> Axes:
    """A layer's axes, with the stack axes and splits that the trace has found among them."""
    long_outputs = [axis for axis in axes.outputs if axes.shape[axis] > 1]
    stack = tuple(axis for axis in long_outputs[:-1] if axis in traced.stack)
    outputs = tuple(axis for axis in axes.outputs if axis not in stack)
    axes = dataclasses.replace(axes, outputs=outputs, stack=tuple(sorted(axes.stack + stack)))
    is_split_alike = all(axis in outputs for axis, parts in enumerate(traced.splits) if parts > 1)
    if traced.splits and is_split_alike and axes.inputs and axes.groups == 1:
        return dataclasses.replace(axes, splits=traced.splits)
    return axes


def _as_declared(
    found: dict[str, Parameter],
    by_layers: dict[str, Parameter],
    catalogue: Catalogue,
    declared: Declarations,
) -> dict[str, Parameter]:
    """The parameters after `axes=` and `roles=`, which override their layers and the trace."""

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
        if new_axes.get(name) is None:
            parameter = parameter._replace(axes=_axes_for(role, parameter, by_layers[name]))
        is_tied = parameter.is_tied and role is Role.EMBEDDING
        parameters[name] = parameter._replace(
            role=role, source=Source.DECLARATION, is_tied=is_tied, may_decay=True
        )
    return parameters


def _axes_for(role: Role, found: Parameter, by_layer: Parameter) -> Axes:
    """The axes of an array of which only the role was declared."""
    is_matrix = role in (Role.MATRIX, Role.HEAD)
    if role is found.role or role is Role.OTHER or (is_matrix and found.axes.inputs):
        return found.axes
    if role in _RANKS and by_layer.role is Role.OTHER:
        return Owner(role, _RANKS[role]).axes(found.shape)
    return by_layer.axes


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
