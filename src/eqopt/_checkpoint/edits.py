"""Tell whether a script was edited between saving a run and loading it."""

from typing import Any

import jax
import numpy as np

from .._engine.init.fingerprint import UNKNOWN, constructor_values, fingerprint_of
from .._math import copied_like, show
from .._protocol.component import AnyComponent, Component, setup_of, with_setup
from .._protocol.nesting import components, map_components
from .entries import settings_in_state

Hashes = dict[str, Any]
"""For each setting, its hash, or for a batch of optimizers nested lists of them."""


def hashes_of(optimizer: Component) -> Hashes:
    """The fingerprint as a file holds it, without the settings whose first values are unknown."""
    fingerprint = setup_of(optimizer).fingerprint
    if fingerprint is None or isinstance(fingerprint, jax.ShapeDtypeStruct):
        return {}
    columns = np.moveaxis(np.asarray(fingerprint), -1, 0)
    pairs = zip(constructor_values(optimizer), columns, strict=True)
    return {key: column.tolist() for key, column in pairs if np.all(column != UNKNOWN)}


def edits(like: Component, loaded: Component, saved: Hashes) -> list[str]:
    """A line for each setting that was constructed differently in `like` and in the saved run."""
    return [*_edited_arguments(like, loaded, saved), *_edited_settings_in_state(like, loaded)]


def unnoticed_by_optax(like: Component, loaded: AnyComponent, saved: Hashes) -> AnyComponent:
    """Make a state of `to_optax` keep its saved hyperparameters, although the script has others.

    Such a state takes over any that differ from those it remembers, so it remembers the script's.
    """
    edited, current = _edited_keys(like, saved), dict(components(like))

    def remember(prefix: str, component: Component) -> Component:
        remembered = dict(setup_of(component).template_values)
        for name, value in setup_of(current[prefix]).template_values.items():
            if prefix + name in edited:
                remembered[name] = jax.tree.map(lambda x: copied_like(x, x), value)
        return with_setup(component, template_values=remembered)

    return map_components(loaded, remember)


def _edited_keys(like: Component, saved: Hashes) -> list[str]:
    return [key for key, own in hashes_of(like).items() if saved.get(key, own) != own]


def _edited_settings_in_state(like: Component, loaded: Component) -> list[str]:
    theirs = settings_in_state(loaded)
    return [
        f"{key}: the file has {show(theirs[key])}, `like` has {show(ours)}"
        for key, ours in settings_in_state(like).items()
        if not isinstance(ours, jax.ShapeDtypeStruct) and not np.array_equal(ours, theirs[key])
    ]


def _edited_arguments(like: Component, loaded: Component, saved: Hashes) -> list[str]:
    edited = _edited_keys(like, saved)
    if not edited:
        return []
    # If the run has itself arrived at the script's new value, there is nothing to choose.
    ours, theirs = constructor_values(like), constructor_values(loaded)
    is_same = dict(zip(ours, fingerprint_of(like) == fingerprint_of(loaded), strict=True))
    return [
        f"{key}: the file has {_shown(theirs[key])}, `like` has {_shown(ours[key])}"
        for key in edited
        if not is_same[key]
    ]


def with_hashes(loaded: AnyComponent, saved: Hashes) -> AnyComponent:
    """`loaded` with the saved fingerprint, and with its own where the file does not say."""
    old = setup_of(loaded).fingerprint
    if old is None:
        return loaded
    hashes = hashes_of(loaded) | saved
    fingerprint = np.full(old.shape, UNKNOWN, np.uint32)
    for index, key in enumerate(constructor_values(loaded)):
        fingerprint[..., index] = hashes.get(key, UNKNOWN)
    return with_setup(loaded, fingerprint=copied_like(fingerprint, old))


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {show(x)}" for key, x in value.items()) + "}"
    return show(value)
