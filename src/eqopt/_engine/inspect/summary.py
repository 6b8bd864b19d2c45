"""A table of what an optimizer does to each parameter."""

import collections
import functools
import math
from typing import Any

import jax
import numpy as np

from ... import _kernel
from ..._math import is_compiling, is_traced, working_dtype
from ..._model.parameter import Parameter
from ..._model.paths import Flat
from ..._protocol.component import Component, setup_of
from ..._protocol.hyper import domains
from ..._protocol.nesting import components, group_of
from ..._protocol.settings import AbstractSchedule, Kind, kind_of
from ..leaves import selectors_picking
from ..step import driver
from ..step.context import scheduled_at
from ..step.phases import StepOptions, run_phases
from ..step.replicas import Inputs
from .folding import folded
from .rates import rate_factors_of

Column = dict[str, str]
"""The text for each parameter that has any."""


_SCREEN = 40  # rows

# These are short to keep their column narrow. On a line of its own, each is written out.
_FORMULA = "no, its formula"
_SIZE_OR_FORMULA = "no, its size or formula"
_WRITTEN_OUT = {
    _FORMULA: "no, the kernel does not suit the rule's formula",
    _SIZE_OR_FORMULA: "no, the kernel does not suit the arrays' size or the rule's formula",
}


def table(outermost: Component, fold: bool) -> str:
    layout = setup_of(outermost).layout
    parameters, sizes = layout.parameters, _state_bytes(outermost)
    columns: dict[str, Column] = {
        "shape": {name: str(x.shape) for name, x in parameters.items()},
        "role": {name: x.role.name for name, x in parameters.items()},
        "axes": {name: str(x.axes) for name, x in parameters.items()},
        "source": {name: x.source.value for name, x in parameters.items() if x.source},
    }
    if groups := _groups(outermost):
        columns["group"] = groups
    decays = _weight_decays(outermost)
    columns["rule"] = _rules(outermost)
    columns["learning rate"] = _learning_rates(outermost)
    columns["weight decay"] = decays
    columns["status"] = dict.fromkeys(layout.untrained, "frozen") | dict.fromkeys(decays, "decayed")
    if origins := _origins(outermost):
        columns["state"] = dict.fromkeys(layout.trainable, "carried") | origins
    fused = _fusion(outermost)
    verdicts = set(fused.values())
    if len(verdicts) > 1:
        columns["fused"] = fused

    cells = {name: tuple(x.get(name, "-") for x in columns.values()) for name in parameters}
    labels = folded(cells) if fold and len(cells) > _SCREEN else {name: [name] for name in cells}
    rows = [("name", *columns, "state bytes")]
    for label, names in labels.items():
        rows.append((label, *cells[names[0]], f"{sum(sizes[name] for name in names):,}"))

    lines = _aligned(rows) if parameters else []
    lines.append(
        f"total: {_values(layout.trainable):,} trainable and {_values(layout.untrained):,} frozen "
        f"values, {sizes.total():,} bytes of state"
    )
    if len(verdicts) == 1:
        verdict = verdicts.pop()
        lines.append(f"fused: {_WRITTEN_OUT.get(verdict, verdict)}")
    return "\n".join(lines)


def _aligned(rows: list[tuple[str, ...]]) -> list[str]:
    """Pad the columns. The last holds numbers, so it is aligned to the right."""
    *widths, last_width = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = []
    for *texts, number in rows:
        lines.append("  ".join([*map(str.ljust, texts, widths), number.rjust(last_width)]))
    return lines


def _groups(outermost: Component) -> Column:
    column = {}
    for prefix, component in components(outermost):
        if group := group_of(prefix):
            column |= dict.fromkeys(setup_of(component).trainable, group)
    return column


def _rules(outermost: Component) -> Column:
    column = {}
    for _, component in components(outermost):
        if kind_of(component) is Kind.RULE:
            column |= dict.fromkeys(setup_of(component).trainable, type(component).__name__)
    return column


def _learning_rates(outermost: Component) -> Column:
    """The learning rates of the next update, times any factors from wrappers."""
    if not _has_values(outermost):
        return dict.fromkeys(setup_of(outermost).trainable, "?")
    column, factors = {}, rate_factors_of(outermost)
    for _, component in components(outermost):
        if kind_of(component) is Kind.RULE and "learning_rate" in domains(component):
            rate = np.asarray(vars(scheduled_at(component, component.count))["learning_rate"])
            schedule, peak = vars(component)["learning_rate"], 0
            if rate == 0 and isinstance(schedule, AbstractSchedule):  # as at the start of a warm-up
                peak = np.max(schedule._levels(), initial=0)
            for name in setup_of(component).trainable:
                column[name] = _span(rate * factors[name])
                if peak:
                    column[name] += f" (peak {_span(peak * factors[name])})"
    return column


def _weight_decays(outermost: Component) -> Column:
    column, has_values = {}, _has_values(outermost)
    for _, component in components(outermost):
        if not _has_decay(component):
            continue
        text = "?"
        if has_values:
            text = _span(scheduled_at(component, outermost.count).weight_decay_in_force())
        for name in setup_of(component).trainable:
            if "no_decay" not in selectors_picking(component, name):
                column[name] = f"{column[name]}, {text}" if name in column else text
    return column


def _has_decay(component: Component) -> bool:
    decay = component.weight_decay_in_force()
    if isinstance(decay, jax.Array) and not is_traced(decay):
        return bool(np.any(np.asarray(decay)))
    return decay is not None  # a schedule, or a value that is not known


def _has_values(outermost: Component) -> bool:
    """Whether each hyperparameter is one known number: not traced, abstract or in a sweep."""
    count = outermost.count
    return isinstance(count, jax.Array) and not (
        count.ndim or is_traced(outermost) or is_compiling()
    )


def _span(values: Any) -> str:
    least, most = f"{np.min(values):.3g}", f"{np.max(values):.3g}"
    return least if least == most else f"{least} to {most}"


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
        return _FORMULA
    return _SIZE_OR_FORMULA


def _values(parameters: dict[str, Parameter]) -> int:
    return sum(math.prod(parameter.shape) for parameter in parameters.values())


def _bytes(tree: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))
