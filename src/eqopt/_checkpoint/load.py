"""Read a file back into a tree."""

import os
import re
from collections.abc import Callable, Container
from typing import Any, Literal, NamedTuple

import jax
from jax.tree_util import keystr

from .._math import Tree, raise_if_any
from .._math.types import checked
from .._model.checks import check_no_hidden_arrays
from .._protocol.component import Component
from . import edits, file, migrations
from .description import Description, describe
from .entries import setting_entries
from .plain import loaded_values
from .restore import restored
from .trees import Place, boxed_like, is_optimizer, places_of, shared_where_equal, unboxed

_Section = Literal["classes", "options", "parameters", "axes"]

_BUILD_ALIKE = "Build `like` as the saved run built its model and optimizer, init included."
_DECLARE_AXES = "Give init the axes that the saved run had, with axes=."
_CHOOSE = (
    'Pass hyperparameters="saved" to go on with those of the file, or hyperparameters="current" '
    "to use those of `like`."
)


@checked
def load(path: str | os.PathLike[str], like: Tree, *, hyperparameters: str | None = None) -> Tree:
    """Read a file that `save` wrote, with the structure and device placement of `like`.

    Args:
        path: The file.
        like: The tree as a new run would build it. It may be abstract, from
            `eqx.filter_eval_shape`. An Ellipsis skips that part of the file, and is returned
            unchanged: `model, _ = load(path, (model, ...))`. A list of plain numbers or strings
            comes back at its saved length.
        hyperparameters: Which hyperparameters to use if `like` and the saved run were constructed
            with different ones. `"saved"` uses those in the file, and `"current"` uses the
            hyperparameters, schedules and options of `like`. By default such a difference is a
            `TypeError`. If there is no difference, the run continues with the values that it had
            when it was saved.

    Raises:
        TypeError: The file holds another optimizer, model, shape or dtype.
        ValueError: The file is damaged, not written by eqopt, or from a newer release, or `path` is
            a URL.
    """
    if hyperparameters not in (None, "saved", "current"):
        raise ValueError(f'hyperparameters must be "saved" or "current", not {hyperparameters!r}.')
    places, treedef = places_of(like)
    others = {name: x for name, (_, x) in places.items() if not is_optimizer(x)}
    check_no_hidden_arrays(others, "loaded")

    is_skipped = _skipping(places)
    saved, header = file.read(file.local_path(path), lambda key: not is_skipped(key))
    described = {name: x for name, x in header.optimizers.items() if not is_skipped(name)}
    places = _named_as_in_file(places, saved.keys() | described.keys())
    optimizers = {name: unboxed(x) for name, (_, x) in places.items() if is_optimizer(x)}

    # The classes come first, since any other difference follows from theirs.
    comparison = _Comparison(path, described, optimizers, header.version)
    comparison.require_same("classes", _BUILD_ALIKE)
    if hyperparameters != "current":
        fix = 'Construct it as before, or pass hyperparameters="current".'
        comparison.require_same("options", fix)

    own_arrays = {name: _take(saved, f"{name}/", but=places) for name in optimizers}
    plain = {name: place for name, place in places.items() if name not in optimizers}
    loaded, problems = loaded_values(plain, saved, migrations.holds_strings(header.version))
    raise_if_any(f"{path} does not fit `like`", problems, _BUILD_ALIKE)

    for name, optimizer in optimizers.items():
        in_file = _SavedOptimizer(path, header.version, described[name], own_arrays[name])
        optimizer = in_file.restored_into(optimizer, hyperparameters)
        loaded[name] = boxed_like(places[name].value, optimizer)
    # This comes last, since a mismatch of the slots gives a better message: it names parameters.
    comparison.require_same("parameters", _BUILD_ALIKE)
    comparison.require_same("axes", _DECLARE_AXES)
    tree = treedef.unflatten([loaded.get(name, place.value) for name, place in places.items()])
    return shared_where_equal(tree, like)


class _SavedOptimizer(NamedTuple):
    """What a file holds of one optimizer."""

    path: object
    version: int
    description: Description
    arrays: dict[str, Any]

    def restored_into(self, like: Component, hyperparameters: str | None) -> Component:
        source = f"The optimizer in {self.path}"
        raise_if_any(
            f"{self.path} is from an earlier release, and its state may be for other axes",
            migrations.transposed_slots(like, self.description, self.version),
            _DECLARE_AXES,
        )
        if hyperparameters == "current":
            return restored(like, self._with_settings_of(like), source)

        raise_if_any(
            f"{self.path} has these factors in another order than `like`",
            migrations.reordered_factors(like, self.arrays, self.version),
            'List the pairs as the saved run did, or pass hyperparameters="current".',
        )
        hashes = self.description.get("constructed", {})
        loaded = edits.with_hashes(restored(like, self.arrays, source), hashes)
        if hyperparameters is None:
            raise_if_any(
                f"`like` was constructed with other hyperparameters than the run in {self.path}",
                edits.edits(like, loaded, hashes),
                _CHOOSE,
            )
        return edits.unnoticed_by_optax(like, loaded, hashes)

    def _with_settings_of(self, like: Component) -> dict[str, Any]:
        """The saved state, together with the hyperparameters of `like`."""
        settings = setting_entries(like)
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in settings.values()):
            raise TypeError(
                'hyperparameters="current" needs their values, so `like` cannot be abstract.'
            )
        saved_settings = self.description["hyperparameters"]
        return {key: x for key, x in self.arrays.items() if key not in saved_settings} | settings


class _Comparison:
    """Compares the optimizers that a file describes with those of `like`."""

    def __init__(
        self,
        path: object,
        saved: dict[str, Description],
        optimizers: dict[str, Component],
        version: int,
    ):
        self._path = path
        self._current = {name: describe(optimizer) for name, optimizer in optimizers.items()}
        self._saved = dict(saved)
        for name in saved.keys() & optimizers.keys():
            self._saved[name] = migrations.updated_description(
                saved[name], optimizers[name], version
            )

    def require_same(self, section: _Section, fix: str) -> None:
        def texts(descriptions: dict[str, Description]) -> dict[str, str]:
            found = {}
            for name, description in descriptions.items():
                for key, text in description.get(section, {}).items():
                    found[f"{name}/{key}".rstrip("/")] = text
            return found

        theirs, ours = texts(self._saved), texts(self._current)
        # Only what the file has is compared. An option that it lacks is newer than the file, or
        # belongs to a schedule that the run replaced. Old files have no axes at all.
        keys = theirs if section in ("options", "axes") else theirs | ours
        lines = [
            f"{key}: the file has {theirs.get(key, 'none')}, `like` has {ours.get(key, 'none')}"
            for key in keys
            if theirs.get(key) != ours.get(key)
        ]
        raise_if_any(f"{self._path} holds another optimizer", lines, fix)


def _skipping(places: dict[str, Place]) -> Callable[[str], bool]:
    """A function that tells whether a key of the file belongs where `like` has an Ellipsis."""
    skips = {"": False}
    for name, place in places.items():
        skips[name] = place.value is ...
    for place in places.values():
        skips[keystr(place.path)] = place.value is ...
    longest = max(map(len, skips))

    def is_skipped(key: str) -> bool:
        key = key[: longest + 1]
        # Cut the key at each separator. The longest prefix that is a place of `like` decides.
        holders = [key[: cut.start()] for cut in re.finditer(r"^|[./\[]|$", key)]
        return next(skips[name] for name in reversed(holders) if name in skips)

    return is_skipped


def _named_as_in_file(places: dict[str, Place], keys: Container[str]) -> dict[str, Place]:
    """`places` under the names that the file has for them.

    Where two leaves had the same dotted name, the file has their full paths. `like` may skip one
    of the two, and then gives the other its dotted name.
    """
    renamed = {}
    for name, place in places.items():
        spelt_out = keystr(place.path)
        renamed[spelt_out if spelt_out in keys else name] = place
    return renamed


def _take(saved: dict[str, Any], prefix: str, but: Container[str]) -> dict[str, Any]:
    """Remove the entries under a prefix from `saved`, and return them without it."""
    keys = [key for key in saved if key.startswith(prefix) and key not in but]
    return {key.removeprefix(prefix): saved.pop(key) for key in keys}
