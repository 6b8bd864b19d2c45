"""Everything that reading the files of earlier releases needs. Nothing else looks at versions.

| Format | Differs from the next in that |
|---|---|
| 1 | It has no checksums, other int8 codes, and slots for the state that a model holds |
| 2 | It has no strings, lists, fingerprints or selections of `ScaleRates`, and fewer known roles |

State that a single optimizer has gained is filled in by that optimizer's `upgrade` hook.
"""

import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._engine.step.context import StepContext
from .._math import some
from .._protocol.component import Component, setup_of
from .._protocol.hooks import overrides
from .._protocol.nesting import components
from .._state.codecs.int8 import tiled
from .description import Description, describe, options_made_by_roles
from .entries import setting_entries

# The file itself.


def has_checksums(version: str, metadata: Mapping[str, str]) -> bool:
    """Not by the version alone, which one flipped bit could lower."""
    return version != "1" or "checksum" in metadata or "checksums" in metadata


def holds_strings(version: int) -> bool:
    return version >= 3


def _decode_int8_blocks(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Format 1's codes are roots of a share of the block's peak, whose sign says if they are."""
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
        if (
            key.endswith("outputs_last")
            and text == "False"
            and current["options"].get(key) == "None"
        ):
            options[key] = "None"

    # Roles are known for more arrays now, so a `Role` may pick others than it did.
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
    return layout.passive.union(locked, layout.aliases)


def _accept_between(saved: dict[str, str], least: dict[str, str], most: dict[str, str]) -> None:
    """Take a saved set of parameters for `least` if it could be that with some of `most`."""
    for key in saved.keys() & least.keys():
        is_between = _size(least[key]) < _size(saved[key]) < _size(most[key])
        if saved[key] == most[key] or is_between:
            saved[key] = least[key]


def _size(text: str) -> int:
    """How many parameters the checksums in a text stand for."""
    return sum(map(int, re.findall(r"([0-9]{1,9}) parameters", text)))


def reordered_factors(like: Component, saved: Mapping[str, Any], version: int) -> list[str]:
    """The keys of `ScaleRates` factors that the file has in another order than `like`.

    Factors with function selectors go by position, and old files do not say what each picked.
    """
    own = {
        key: x for key, x in setting_entries(like).items() if "factors.#" in key and key in saved
    }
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
    """Drop the slots of arrays that an earlier release trained, and that now pass through."""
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
