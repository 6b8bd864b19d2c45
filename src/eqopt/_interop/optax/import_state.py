"""Read an optax state by the names of its classes and fields, without importing optax."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._math import is_half, is_inexact, is_traced, raise_if_any, some
from ..._model.paths import Flat
from ..._protocol.component import AnyComponent, Component, setup_of
from ..._protocol.fields import tracked_keys
from ..._protocol.settings import Kind, kind_of, scheduled
from ..transplant import Ages, built_in, count_to_resume_at, in_running_order, transplanted
from .recipes import COUNTS, RECIPES, SHARED, Fields, Recipe

_SOURCE = "The optax state"

# optax's state classes, by their names without "State".
_KNOWN = {kind for recipe in RECIPES.values() for kind in recipe.kinds}
_WITHOUT_PARAMETERS = {"ApplyIfFinite", "ReduceLROnPlateau"}
_OF_SCHEDULES = {"ScaleBySchedule", "WeightDecaySchedule"}
_WITHOUT_MOMENTS = {
    *_OF_SCHEDULES,
    *("AddNoise", "ZeroNans", "Lookahead", "Masked", "Partition"),
    *("InjectHyperparams", "InjectStatefulHyperparams", "MultiTransform"),
}

# The fields that hold other states, and those that hold nothing of use.
_NESTED = {"inner_state", "inner_states", "inner_opt_state", "base_optimizer_state", "fast_state"}
_UNUSED = {"hyperparams", "hyperparams_states", "skip_state", "hessian_fn_state", "rng_key"}


class _Piece(NamedTuple):
    """What one of optax's state classes holds for one parameter."""

    kind: str
    own: Fields
    shared: Fields  # common to all its parameters


_Pieces = dict[str | None, list[_Piece]]
"""By parameter, or under None for a state that has nothing for single parameters."""


def import_optax_state(
    opt: AnyComponent, opt_state: object, *, count: int | None = None
) -> AnyComponent:
    """Return a copy of `opt` that holds the moments and counts of an optax state.

    `opt` keeps its hyperparameters. Both optimizers may contain chains, masks, partitions and
    wrappers. A state does not say which rule made it, so `opt` must have the rules that optax ran.

    Args:
        opt: An optimizer fresh from `init`, for the same model.
        opt_state: The state, as optax's `init` and `update` give it.
        count: The number of updates so far, for schedules. It is required if `opt` has a schedule
            and the state has no count, as with `optax.sgd` at a constant learning rate.

    Raises:
        TypeError: Some of the state has no place in `opt`, or some state that its rule needs is
            missing.

    Example:
        ```python
        import optax

        opt_state = optax.adamw(1e-3).init(eqx.filter(model, eqx.is_inexact_array))
        opt = eqopt.import_optax_state(eqopt.AdamW(1e-3).init(model), opt_state)
        ```
    """
    stack = in_running_order(opt)
    if is_traced((opt, opt_state)):
        raise TypeError("Call import_optax_state outside jit.")
    states = list(_states(opt_state))
    count = count_to_resume_at(opt, count, _count(states), _SOURCE)
    pieces = _pieces(states)
    arrays: dict[str, Any] = {}
    ages: Ages = {}
    for prefix, component in stack:
        own_arrays, own_ages = _state_for(component, pieces, count)
        arrays |= {prefix + key: x for key, x in own_arrays.items()}
        ages |= {(prefix, name): age for name, age in own_ages.items()}
    # optax accumulates gradients for frozen parameters too, only to discard them.
    for name in setup_of(opt).layout.untrained:
        _taken(pieces[name], ("MultiSteps",))
    raise_if_any(
        f"This {type(opt).__name__} has no place for the optax state's",
        _leftovers(pieces),
        "Use the same rules and wrappers, and freeze only what optax did not train.",
    )
    return transplanted(opt, arrays, ages, count, _SOURCE)


def _state_for(
    component: Component, pieces: _Pieces, count: int
) -> tuple[dict[str, Any], dict[str, int]]:
    """Take one component's state out of `pieces`: its arrays by key, and its parameters' ages."""
    setup = setup_of(component)
    class_name = built_in(component, RECIPES)
    recipe = Recipe(kinds=()) if class_name is None else RECIPES[class_name]
    now = scheduled(component, jnp.int32(count))
    tracked = set(tracked_keys(component).values())
    arrays, ages = {}, {}
    if shared := _taken(pieces[None], recipe.kinds):
        arrays |= recipe.convert(shared, now)

    for name, specs in setup.specs.items():
        fields = _taken(pieces[name], recipe.kinds) if specs else {}
        needs_state = specs and kind_of(component) is Kind.RULE
        if not fields and not needs_state:
            continue  # a wrapper or a transform that optax lacked starts afresh
        try:
            values = recipe.convert(fields | {"axes": setup.parameters[name].axes}, now)
        except KeyError:
            values = {}
        slots = values.keys() - tracked
        if slots != specs.keys():
            raise TypeError(
                f"{type(component).__name__} takes {sorted(specs)} for {name}, but the optax state "
                f"has {sorted(slots) or 'nothing that fits'}. Use the rule "
                "and options that optax ran, on a model with the same names."
            )
        for key, x in values.items():
            arrays[key if key in tracked else f"{key}/{name}"] = x

        # At age 0, a slot that holds the first weights would take the current ones.
        least_age = 1 if setup.plan.slots_from_weights else 0
        own_counts = [int(fields[key]) for key in COUNTS if key in fields]
        ages[name] = own_counts[0] if own_counts else max(count, least_age)
    return arrays, ages


def _states(node: Any) -> Iterator[tuple[str, Fields]]:
    """The kind and fields of each state within, in the order in which they run."""
    if hasattr(node, "_fields") and jax.tree.leaves(node):
        kind, fields = type(node).__name__.removesuffix("State"), node._asdict()
        if kind not in _KNOWN | _WITHOUT_MOMENTS:
            raise TypeError(
                f"eqopt has no place for a {type(node).__name__}. To use that transformation "
                "with fresh state, wrap it in FromOptax."
            )
        if any(map(np.any, jax.tree.leaves(fields.get("steps_since_sync")))):
            raise TypeError("Lookahead's slow weights are not in its state. Import after a sync.")
        yield kind, {key: x for key, x in fields.items() if key not in _NESTED | _UNUSED}
        yield from _states([x for key, x in fields.items() if key in _NESTED])
    elif isinstance(node, tuple | list | Mapping):
        for child in node.values() if isinstance(node, Mapping) else node:
            yield from _states(child)
    elif jax.tree.leaves(node):
        raise TypeError(
            f"opt_state holds a {type(node).__name__} outside any of optax's state classes. If it "
            "is from a file, restore it into the structure that optax's init gives."
        )


def _count(states: list[tuple[str, Fields]]) -> int | None:
    """The count that optax's schedules see, or else that of its rules, or of its wrappers."""

    def counts_of(kinds: set[str]) -> list[int]:
        chosen = [fields for kind, fields in states if kind in kinds]
        return [int(_array(fields[key])) for fields in chosen for key in COUNTS if key in fields]

    # A schedule-free state counts from 1.
    schedule_free = [int(_array(x["step_count"])) - 1 for _, x in states if "step_count" in x]
    of_rules = schedule_free or counts_of(_KNOWN - _WITHOUT_PARAMETERS)
    return max(counts_of(_OF_SCHEDULES) or of_rules or counts_of(_WITHOUT_MOMENTS), default=None)


def _pieces(states: list[tuple[str, Fields]]) -> _Pieces:
    pieces = collections.defaultdict(list)
    for kind, fields in states:
        if kind in _WITHOUT_PARAMETERS:
            pieces[None].append(_Piece(kind, {}, {k: _array(x) for k, x in fields.items()}))
        elif kind in _KNOWN:
            shared = {key: _array(x) for key, x in fields.items() if key in SHARED}
            by_name = collections.defaultdict(dict)
            for key in fields.keys() - SHARED:
                for site, x in Flat(fields[key]):
                    name, slot = site.name, key
                    if (kind, key) == ("ScaleBySM3", "mu"):  # a list, with a vector for each axis
                        name, _, axis = name.rpartition(".")
                        name, slot = name or "params", f"mu.{axis}"
                    by_name[name][slot] = _array(x)
            for name, own in by_name.items():
                pieces[name].append(_Piece(kind, own, shared | {"members": len(by_name)}))
    return pieces


def _taken(pieces: list[_Piece], kinds: tuple[str, ...]) -> Fields:
    """Remove the first piece of each kind, and merge their fields."""
    found = {}
    for kind in kinds:
        available = [piece.kind for piece in pieces]
        if kind in available:
            piece = pieces.pop(available.index(kind))
            found |= piece.own | piece.shared
    return found


def _leftovers(pieces: _Pieces) -> Iterator[str]:
    """The state that would be lost, apart from zeros and a plateau's scale that is still 1."""
    names = collections.defaultdict(list)
    for name, left in pieces.items():
        for kind, own, shared in left:
            if any(map(np.any, own.values())) or shared.get("scale", 1) != 1:
                names[kind].append(name or "all parameters")
    return (f"{kind}State of {some(xs)}" for kind, xs in names.items())


def _array(x: Any) -> np.ndarray:
    """`x` as a NumPy array, unwrapped if it is a Flax variable, and in at least float32."""
    x = np.asarray(jax.tree.leaves(x)[0])
    return x.astype(np.float32) if is_inexact(x) and is_half(x.dtype) else x
