"""Pair parameters with PyTorch's, and convert the arrays that it stores in another layout."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._math import raise_if_any, some
from ..._model.axes import Role
from ..._model.parameter import Parameter, Source
from ..._protocol.component import Component, setup_of
from ..._protocol.settings import Kind, kind_of
from ..transplant import in_running_order


def checked_names(names: Sequence[str], opt: Component) -> list[str]:
    if isinstance(names, str | set | frozenset):
        raise TypeError("names must be a list, in the order of PyTorch's parameters.")
    names, setup = list(names), setup_of(opt)
    problems = [f"{name}: is no parameter" for name in names if name not in setup.parameters]
    problems += [f"{name}: is missing" for name in setup.trainable.keys() - set(names)]
    problems += [f"{name}: comes twice" for name, n in collections.Counter(names).items() if n > 1]
    raise_if_any("names does not fit the model", problems, "opt.summary() lists the names.")
    return names


def rules_by_name(opt: Component) -> dict[str, tuple[str, Any]]:
    """The rule that trains each parameter, with its prefix."""
    found = {}
    for prefix, component in in_running_order(opt):
        if kind_of(component) is Kind.RULE:
            found |= dict.fromkeys(setup_of(component).trainable, (prefix, component))
    return found


def check_layouts_can_be_told(rules: dict[str, tuple[str, Any]]) -> None:
    """Refuse a model whose state would fit PyTorch's in shape even if it were transposed.

    Most of PyTorch's layers store a weight as `(out, in)`, but some as `(in, out)`. If a model
    has its inputs first, only a weight that is not square shows whether the two models agree.
    """
    square = {}
    for name, (_, rule) in rules.items():
        setup = setup_of(rule)
        parameter = setup.parameters[name]
        if not setup.specs[name] or not _has_inputs_first(parameter):
            continue
        sizes = [size for size in parameter.shape if size > 1]
        if len(set(sizes)) > 1:
            return
        if len(sizes) > 1 and parameter.source is not Source.DECLARATION:
            square[name] = str(parameter.axes)
    if square:
        first = next(iter(square))
        raise TypeError(
            f"The model stores {some(square)} as (in, out), and PyTorch's layers usually store "
            "(out, in). The weights are square, so their state could be transposed unnoticed. "
            "Transpose PyTorch's state yourself if it needs that, and confirm the layout with "
            f"init(model, axes={{{first!r}: {square[first]!r}, ...}})."
        )


def _has_inputs_first(parameter: Parameter) -> bool:
    axes = parameter.axes
    is_matrix = parameter.role in (Role.MATRIX, Role.HEAD) and bool(axes.inputs)
    return is_matrix and axes.inputs[0] < axes.outputs[0]


def from_torch_layout(x: np.ndarray, shape: tuple[int, ...], parameter: Parameter) -> np.ndarray:
    """Convert one of PyTorch's slots to our `shape`. One that does not fit is left unchanged."""
    if _is_transposed_convolution(parameter):
        groups = parameter.axes.groups
        return _swapped(x, groups) if x.ndim == len(shape) and len(x) % groups == 0 else x
    # The bias of an Equinox convolution has further axes of length one.
    is_alike = [n for n in x.shape if n != 1] == [n for n in shape if n != 1]
    return x.reshape(shape) if is_alike else x


def to_torch_layout(x: np.ndarray, parameter: Parameter) -> np.ndarray:
    """A slot that is shaped like its parameter, as PyTorch holds that parameter."""
    if _is_transposed_convolution(parameter):
        return _swapped(x, parameter.axes.groups)
    is_convolution = parameter.layer in ("Conv", "ConvTranspose")
    if is_convolution and parameter.role is Role.BIAS and not parameter.axes.stack:
        return x.ravel()
    return x


def check_convertible(name: str, parameter: Parameter, slot_shapes: list[tuple[int, ...]]) -> None:
    is_plain = not parameter.axes.stack and all(shape == parameter.shape for shape in slot_shapes)
    if _is_transposed_convolution(parameter) and not is_plain:
        raise TypeError(
            f"PyTorch stores the transposed convolution {name} swapped and flipped. Its state can "
            "be converted only for a single layer, whose slots are shaped like its weight."
        )


def _is_transposed_convolution(parameter: Parameter) -> bool:
    return parameter.layer == "ConvTranspose" and bool(parameter.axes.inputs)


def _swapped(x: np.ndarray, groups: int) -> np.ndarray:
    """Equinox has `(out, in / groups, *kernel)`, and PyTorch `(in, out / groups, *flipped)`."""
    first, second, *kernel = x.shape
    by_group = x.reshape(groups, first // groups, second, *kernel).swapaxes(1, 2)
    swapped = by_group.reshape(groups * second, first // groups, *kernel)
    return np.flip(swapped, tuple(range(2, x.ndim))).copy()
