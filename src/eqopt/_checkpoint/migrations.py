"""Everything that reading the files of earlier releases needs. Nothing else looks at versions.

| Format | Differs from the next in that |
|---|---|
| 1 | It has no checksums, other int8 codes, and slots for the state that a model holds |
| 2 | It has no strings, lists, fingerprints, axes or selections of `ScaleRates`, and fewer roles |

State that a single optimizer has gained is filled in by that optimizer's `upgrade` hook.
"""

import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._engine.leaves import axes_behind_slots, leaf_of
from .._engine.step.context import StepContext
from .._math import some
from .._model.axes import Axes, Role
from .._model.libraries import linen_statistics
from .._model.parameter import Parameter, Source
from .._protocol.component import Component, setup_of
from .._protocol.hooks import overrides
from .._protocol.nesting import components
from .._state.codecs.int8 import tiled
from .description import Description, describe, options_made_by_roles
from .entries import setting_entries

# The file itself.


def has_checksums(version: str, metadata: Mapping[str, str]) -> bool:
    """Whether a file must have checksums. One flipped bit could turn its version into 1."""
    return version != "1" or "checksum" in metadata or "checksums" in metadata


def holds_strings(version: int) -> bool:
    return version >= 3


def _decode_int8_blocks(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Decode format 1's int8 state. A code is a root of an entry's share of its block's peak.

    A negative scale marks a block of signed values.
    """
    blocks = zip(codes.shape, scales.shape, strict=True)
    tiles_evenly = all(count and size % count == 0 for size, count in blocks)
    if not tiles_evenly or codes.dtype != np.int8 or scales.dtype.kind != "f":
        raise ValueError("its scales do not fit its codes")
    tiles, peaks = tiled(codes, scales.shape).astype(scales.dtype), tiled(scales, scales.shape)
    shares = np.where(peaks < 0, tiles * abs(tiles) / 127**2, ((tiles + 128) / 255) ** 4)
    with np.errstate(invalid="ignore"):  # a block that held a NaN has an infinite peak
        return (shares * abs(peaks)).reshape(codes.shape)


FORMER_ENCODINGS: dict[str, tuple[tuple[str, ...], Callable[..., np.ndarray]]] = {
    "int8-blocks": (("scales",), _decode_int8_blocks)
}
"""For each encoding that is no longer written: its further tensors, and how to decode them."""


# What a file says about an optimizer.


def updated_description(saved: Description, like: Component, version: int) -> Description:
    """The description that this release would have written of the saved optimizer."""
    if version >= 3:
        return saved
    options, parameters = dict(saved["options"]), dict(saved["parameters"])
    current = describe(like)

    # `outputs_last=False` was the default, which is now None.
    for key, text in options.items():
        had_old_default = key.endswith("outputs_last") and text == "False"
        if had_old_default and current["options"].get(key) == "None":
            options[key] = "None"

    # Roles are known for more arrays now, so a `Role` may pick other parameters than it did.
    for key in options_made_by_roles(like):
        options.pop(key, None)

    if retired := _no_longer_trained(like):
        widest = describe(like, also=retired)
        _accept_between(options, current["options"], widest["options"])
        _accept_between(parameters, current["parameters"], widest["parameters"])
    return {**saved, "options": options, "parameters": parameters}


def _no_longer_trained(like: Component) -> frozenset[str]:
    """The arrays that an earlier release may have taken for trainable parameters."""
    layout = setup_of(like).layout
    locked = {name for name, parameter in layout.parameters.items() if parameter.is_locked}
    statistics = linen_statistics(layout.parameters) & layout.untrained.keys()
    return layout.passive.union(locked, layout.aliases, statistics)


def _accept_between(saved: dict[str, str], least: dict[str, str], most: dict[str, str]) -> None:
    """Replace a saved set of parameters by `least`, if it could lie between `least` and `most`.

    The file holds only each set's size and checksum.
    """
    for key in saved.keys() & least.keys():
        is_between = _size(least[key]) < _size(saved[key]) < _size(most[key])
        if saved[key] == most[key] or is_between:
            saved[key] = least[key]


def _size(text: str) -> int:
    """How many parameters the checksums in a text stand for."""
    return sum(map(int, re.findall(r"([0-9]{1,9}) parameters", text)))


def transposed_slots(like: Component, saved: Description, version: int) -> list[str]:
    """A line for each parameter whose saved slots were probably made for other axes.

    Old files record no axes, but an old release read every undeclared array in a fixed way. A
    trace or a Flax layer may now read it in another. If the matrices are square, a preconditioner
    still has the right shape, and would silently be applied to the wrong side.
    """
    if version >= 3:
        return []
    lines = []
    for prefix, component in components(like):
        outputs_last = saved["options"].get(f"{prefix}outputs_last")
        if outputs_last is None:
            continue  # only the matrix rules have this option
        for name, parameter in setup_of(component).trainable.items():
            then = _axes_once_assumed(parameter, outputs_last == "True")
            if then is None or axes_behind_slots(component, name) is None:
                continue
            now = component.axes_of(leaf_of(component, name))
            if now is not None and _differ_unnoticed(then, now):
                lines.append(f"{name}: the saved run assumed '{then}', `like` has '{now}'")
    return lines


def _axes_once_assumed(parameter: Parameter, outputs_last: bool) -> Axes | None:
    """How a matrix rule of an old release read a parameter, or `None` if it assumed nothing."""
    layer = parameter.layer
    is_in_equinox_layer = layer is not None and not layer.startswith(("nnx.", "linen"))
    declared_role = parameter.role if parameter.source is Source.DECLARATION else Role.OTHER
    has_declared_axes = bool(parameter.axes.splits) or declared_role is Role.EMBEDDING
    if is_in_equinox_layer or has_declared_axes or len(parameter.shape) < 2:
        return None
    *leading, second_last, last = range(len(parameter.shape))
    if outputs_last and declared_role is Role.OTHER:
        return Axes(parameter.shape, outputs=(last,), inputs=(*leading, second_last))
    return Axes(parameter.shape, outputs=(second_last,), inputs=(last,), stack=tuple(leading))


def _differ_unnoticed(a: Axes, b: Axes) -> bool:
    """Whether two readings of an array give other matrices, but of the same shape."""

    def sides(axes: Axes) -> list[list[int]]:
        return [[i for i in side if axes.shape[i] > 1] for side in (axes.outputs, axes.inputs)]

    return a.matrix_shape == b.matrix_shape and sides(a) != sides(b)


def reordered_factors(like: Component, saved: Mapping[str, Any], version: int) -> list[str]:
    """The keys of `ScaleRates` factors that the file has in another order than `like`.

    Factors with function selectors go by position, and old files do not say what each picked.
    """
    settings = setting_entries(like)
    own = {key: settings[key] for key in settings if "factors.#" in key and key in saved}
    if version >= 3 or any(isinstance(x, jax.ShapeDtypeStruct) for x in own.values()):
        return []
    ours = [np.asarray(x, np.float32).tobytes() for x in own.values()]
    theirs = [np.asarray(saved[key], np.float32).tobytes() for key in own]
    if sorted(ours) != sorted(theirs):
        return []  # the run has changed them
    return [key for key, a, b in zip(own, ours, theirs, strict=True) if a != b]


# An optimizer's arrays, in a file or in a state dict.


def without_slots_of_buffers(
    like: Component, saved: dict[str, Any], expected: Mapping[str, Any], source: str
) -> dict[str, Any]:
    """Drop the slots of arrays that an earlier release trained, and that no longer train."""
    dropped, retired = {}, _no_longer_trained(like)
    for key in saved.keys() - expected.keys():
        for name in retired:
            if key.endswith(f"/{name}"):
                dropped[key] = name
    if dropped:
        warnings.warn(
            f"{source} holds slots for {some(sorted(set(dropped.values())))}, which do not "
            "train. Those slots are dropped. To go on training a model's state, name it in "
            "trainable=.",
            stacklevel=5,
        )
    return {key: x for key, x in saved.items() if key not in dropped}


def keys_added_since(like: Component, saved: Mapping[str, Any]) -> set[str]:
    """The keys that `saved` lacks, and that `upgrade` hooks can fill."""
    keys = {prefix + key for prefix, x in components(like) for key in upgrade_keys(x)}
    return keys - saved.keys()


def upgrade_keys(component: Component) -> list[str]:
    return list(jax.eval_shape(upgrades, component)) if overrides(component, "upgrade") else []


def upgrades(component: Component) -> dict[str, Any]:
    """What a component's `upgrade` hook gives. For a batch of optimizers, it runs for each."""

    def upgrade(component: Component) -> dict[str, Any]:
        return component.upgrade(StepContext(component, component.count))

    for _ in jnp.shape(component.count):
        upgrade = jax.vmap(upgrade)
    return upgrade(component)
