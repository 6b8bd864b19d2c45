"""A table of what an optimizer does to each parameter."""

import collections
import functools
import math
from typing import Any

import jax
import numpy as np

from ... import _kernel
from ..._math import is_traced, working_dtype
from ..._model.parameter import Parameter
from ..._model.paths import Flat
from ..._protocol.component import Component, setup_of
from ..._protocol.nesting import components
from ..._protocol.settings import Kind, kind_of
from ..leaves import selectors_picking
from ..step import driver
from ..step.phases import StepOptions, run_phases
from ..step.replicas import Inputs

Column = dict[str, str]
"""The text for each parameter that has any."""


def table(outermost: Component) -> str:
    layout = setup_of(outermost).layout
    parameters, sizes = layout.parameters, _state_bytes(outermost)
    columns: dict[str, Column] = {
        "name": {name: name for name in parameters},
        "shape": {name: str(x.shape) for name, x in parameters.items()},
        "role": {name: x.role.name for name, x in parameters.items()},
        "axes": {name: str(x.axes) for name, x in parameters.items()},
        "source": {name: x.source.value for name, x in parameters.items() if x.source},
        "rule": _rules(outermost),
        "status": _statuses(outermost),
    }
    if origins := _origins(outermost):
        columns["state"] = dict.fromkeys(layout.trainable, "carried") | origins
    fused = _fusion(outermost)
    verdicts = set(fused.values())
    if len(verdicts) > 1:
        columns["fused"] = fused
    columns["state bytes"] = {name: f"{sizes[name]:,}" for name in parameters}

    lines = _aligned(columns, list(parameters)) if parameters else []
    lines.append(
        f"total: {_values(layout.trainable):,} trainable and {_values(layout.untrained):,} frozen "
        f"values, {sizes.total():,} bytes of state"
    )
    if len(verdicts) == 1:
        lines.append(f"fused: {verdicts.pop()}")
    return "\n".join(lines)


def _aligned(columns: dict[str, Column], names: list[str]) -> list[str]:
    """A line of headings and one for each name. The last column is of numbers."""
    padded = []
    for heading, column in columns.items():
        cells = [heading, *(column.get(name, "-") for name in names)]
        pad = str.rjust if len(padded) == len(columns) - 1 else str.ljust
        width = max(map(len, cells))
        padded.append([pad(cell, width) for cell in cells])
    return ["  ".join(row) for row in zip(*padded, strict=True)]


def _rules(outermost: Component) -> Column:
    column = {}
    for _, component in components(outermost):
        if kind_of(component) is Kind.RULE:
            column |= dict.fromkeys(setup_of(component).trainable, type(component).__name__)
    return column


def _statuses(outermost: Component) -> Column:
    column = dict.fromkeys(setup_of(outermost).layout.untrained, "frozen")
    for _, component in components(outermost):
        if _has_decay(component):
            for name in setup_of(component).trainable:
                if "no_decay" not in selectors_picking(component, name):
                    column[name] = "decayed"
    return column


def _has_decay(component: Component) -> bool:
    decay = component.weight_decay_in_force()
    if isinstance(decay, jax.Array) and not is_traced(decay):
        return bool(decay.any())
    return decay is not None  # a schedule, or a value that is not known


def _origins(outermost: Component) -> Column:
    """Where the state of each parameter that joined through `carry` comes from."""
    column = {}
    for _, component in components(outermost):
        setup = setup_of(component)
        if kind_of(component) is Kind.RULE:
            column |= {name: _origin(setup.joined_at(name)) for name in setup.plan.cohorts}
    return column


def _origin(joined: Any) -> str:
    if is_traced(joined) or isinstance(joined, jax.ShapeDtypeStruct):
        return "?"
    first, last = np.min(joined), np.max(joined)
    if first != last:
        return f"carried, {np.sum(joined == last)} rows fresh"
    return "carried" if last < 0 else f"fresh at {last}"


def _state_bytes(outermost: Component) -> collections.Counter[str]:
    sizes = collections.Counter()
    for name, remainder in setup_of(outermost).remainders.items():
        sizes[name] += _bytes(remainder)
    for _, component in components(outermost):
        for key, names in setup_of(component).plan.buffers.items():
            size = _bytes([buffers.get(key) for buffers in component.state.values()])
            sizes.update(dict.fromkeys(names, size // len(names)))
    return sizes


def _fusion(outermost: Component) -> Column:
    """Whether the kernel would help with each parameter's update, or why not."""
    trainable = setup_of(outermost).trainable
    params: Any = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in trainable.items()}
    if outermost.count.shape:
        return dict.fromkeys(trainable, "no, this is a batch")
    if reason := driver.why_not_fused(outermost, params):
        return dict.fromkeys(trainable, f"no, {reason}")

    run = functools.partial(run_phases, StepOptions(Flat({}).structure, is_scaled=True))
    try:
        is_fused, _ = _kernel.fused_results(run, Inputs(params, value=0.0), (params, outermost))
    except Exception:  # a hook wants the real model, or the axes of a shard_map
        return dict.fromkeys(trainable, "not known without the model")
    return {name: "yes" if is_fused[name] else _why_not(x) for name, x in trainable.items()}


def _why_not(parameter: Parameter) -> str:
    if working_dtype(parameter.dtype) != np.float32:
        return f"no, {parameter.dtype}"
    if _kernel.is_worth_a_call([math.prod(parameter.shape)]):
        return "no, its formula"
    return "no, its size or formula"


def _values(parameters: dict[str, Parameter]) -> int:
    return sum(math.prod(parameter.shape) for parameter in parameters.values())


def _bytes(tree: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))
