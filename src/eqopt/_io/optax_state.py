"""Read an optax state by the names of its classes and fields, without importing optax."""

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._engine.fields import tracked_keys
from .._engine.part import AnyPart
from .._engine.tunable import kind_of, scheduled
from .._math import is_half, is_inexact, is_traced, some
from .._model.mismatch import complain
from .._model.paths import Flat
from .transplant import built_in, in_running_order, transplanted

_Fields = dict[str, Any]


class _Offer(NamedTuple):
    """What one of optax's state classes holds for one parameter."""

    kind: str
    own: _Fields
    shared: _Fields  # common to all its parameters


def _as_it_is(state: _Fields, part: Any) -> _Fields:
    return {key: x for key, x in state.items() if key not in _SHARED}


def _descending(state: _Fields, part: Any) -> _Fields:
    """There optax's momentum follows the rate, and its sign."""
    if getattr(part, "bias_correction", False) and "count" not in state:
        raise KeyError("count")
    return {key: -x if key == "trace" else x for key, x in _as_it_is(state, part).items()}


def _adafactor(state: _Fields, part: Any) -> _Fields:
    # optax fills the moments that it does not use with one zero, and adds eps to the others.
    is_factored = state["v"].shape == (1,) and state["v_row"].size * state["v_col"].size > 1
    moments = ("v_row", "v_col") if is_factored else ("v",)
    slots = {key: np.maximum(state[key] - np.asarray(part.eps), 0) for key in moments}
    return slots | {key: state[key] for key in state.keys() & {"ema"}}


def _rprop(state: _Fields, part: Any) -> _Fields:
    scale = state["step_sizes"] / np.asarray(part.learning_rate)
    return {"step_scale": scale, "prev_sign": np.sign(state["prev_updates"])}


def _sm3(state: _Fields, part: Any) -> _Fields:
    covers = {key.replace(".", "_"): x for key, x in state.items() if key.startswith("mu.")}
    return covers | ({} if part.momentum is None else {"nu": state["nu"]})


def _optimistic(state: _Fields, part: Any) -> _Fields:
    return {"mu": state["mu"], "nu": state["nu"], "previous": state["previous_gradient"]}


def _schedule_free(state: _Fields, part: Any) -> _Fields:
    return _as_it_is(state, part) | {key: state[key] for key in ("b1", "max_lr", "weight_sum")}


def _adapting(state: _Fields, part: Any) -> _Fields:
    numerator = _share(state, "numerator_weighted", part)
    return _as_it_is(state, part) | {"numerator": numerator, "estim_lr": state["estim_lr"]}


def _momo(state: _Fields, part: Any) -> _Fields:
    model = {"value": state["barf"], "bound": state["lb"], "age": state["count"]}
    return _as_it_is(state, part) | model | {"gamma": _share(state, "gamma", part)}


def _dog(state: _Fields, part: Any) -> _Fields:
    squares = _share(state, "sum_sq_norm_grads", part)
    sums = {"sq_grads": squares, "sq_distance": 0 * squares, "guess": state["max_dist"]}
    return _as_it_is(state, part) | sums


def _dowg(state: _Fields, part: Any) -> _Fields:
    as_dog = {"sum_sq_norm_grads": state["weighted_sq_norm_grads"]}
    return _dog(state | as_dog | {"max_dist": np.sqrt(state["estim_sq_dist"])}, part)


def _galore(state: _Fields, part: Any) -> _Fields:
    moments, shape = {key: state[key] for key in ("mu", "nu")}, state["shape"]
    if not state["projector"].size:
        return moments
    if len(shape) != 2 or (shape[0] == shape[1] and part.outputs_last):
        raise KeyError("projector")  # it spans another side than ours
    turned = {key: x.T if shape[0] < shape[1] else x for key, x in moments.items()}
    return {key: x[None] for key, x in (turned | {"projector": state["projector"]}).items()}


def _multi_steps(state: _Fields, part: Any) -> _Fields:
    waiting = {"mini_step": state["mini_step"], "weight": state["mini_step"].astype(float)}
    return _as_it_is(state, part) | waiting | {"holds_sum": np.array(not part.use_grad_mean)}


def _guard(state: _Fields, part: Any) -> _Fields:
    return {"skipped": state["total_notfinite"], "skipped_in_a_row": state["notfinite_count"]}


def _plateau(state: _Fields, part: Any) -> _Fields:
    counts = {"stalled": state["plateau_count"], "cooling": state["cooldown_count"]}
    return counts | {"scale": state["scale"], "best": state["best_value"]}


def _share(state: _Fields, key: str, part: Any) -> np.ndarray:
    """optax keeps a sum over all parameters where we keep each one's term."""
    if state["members"] != len(part._layout.trainable):
        raise TypeError(f"optax's {key} is one sum, so it fits only the same groups of parameters.")
    return state[key] / state["members"]


_ADAM = ("ScaleByAdam",), _as_it_is
_RMS = ("ScaleByRms", "ScaleByRmsWithCount", "ScaleByRStdDev", "ScaleByRStdDevWithCount")
# For each of our classes: optax's states, less "State", and how their fields become ours.
_RECIPES: dict[str, tuple[tuple[str, ...], Callable[[_Fields, Any], _Fields]]] = {
    **dict.fromkeys(("Adam", "AdamW", "NAdam", "LazyAdam", "RAdam", "ScaleByAdam"), _ADAM),
    **dict.fromkeys(("Adamax", "ADOPT", "LAMB", "Yogi"), _ADAM),
    **dict.fromkeys(("Adagrad", "ProximalAdagrad"), (("ScaleByRss",), _as_it_is)),
    **dict.fromkeys(("SGD", "Trace"), (("Trace",), _as_it_is)),
    "AdaBelief": (("ScaleByBelief",), _as_it_is),
    "Adadelta": (("ScaleByAdaDelta",), _as_it_is),
    "Adafactor": (("Factored", "Ema"), _adafactor),
    "Adan": (("ScaleByAdan",), _as_it_is),
    "AdEMAMix": (("ScaleByAdemamix",), _as_it_is),
    "AMSGrad": (("ScaleByAmsgrad",), _as_it_is),
    "DAdaptAdamW": (("DAdaptAdamW",), _adapting),
    "DoG": (("DoG",), _dog),
    "DoWG": (("DoWG",), _dowg),
    "Ema": (("Ema",), _as_it_is),
    "GaLore": (("GaLore", "ScaleByAdam"), _galore),
    "LARS": (("Trace",), _descending),
    "Lion": (("ScaleByLion",), _as_it_is),
    "MADGRAD": (("Madgrad",), _as_it_is),
    "MoMo": (("Momo",), _momo),
    "MoMoAdam": (("MomoAdam",), _momo),
    "MultiSteps": (("MultiSteps",), _multi_steps),
    "Muon": (("Muon",), _as_it_is),
    "NovoGrad": (("ScaleByNovograd",), _as_it_is),
    "OptimisticAdam": (("ScaleByAdam", "ScaleByOptimisticGradient"), _optimistic),
    "Prodigy": (("Prodigy",), _adapting),
    "ReduceOnPlateau": (("ReduceLROnPlateau",), _plateau),
    "RMSProp": ((*_RMS, "Trace"), _descending),
    "Rprop": (("ScaleByRprop",), _rprop),
    "ScheduleFreeAdamW": (("ScheduleFree", *_RMS), _schedule_free),
    "ScheduleFreeSGD": (("ScheduleFree",), _schedule_free),
    "SkipNonFinite": (("ApplyIfFinite",), _guard),
    "SM3": (("ScaleBySM3",), _sm3),
    "Sophia": (("Sophia",), _as_it_is),
}
_KNOWN = {kind for kinds, _ in _RECIPES.values() for kind in kinds}
_WITHOUT_PARAMETERS = {"ApplyIfFinite", "ReduceLROnPlateau"}
_WITHOUT_MOMENTS = {
    *("AddNoise", "ZeroNans", "ScaleBySchedule", "Lookahead", "Masked", "Partition"),
    *("InjectHyperparams", "InjectStatefulHyperparams", "MultiTransform"),
}
_NESTED = {"inner_state", "inner_states", "inner_opt_state", "base_optimizer_state", "fast_state"}
_UNUSED = {"hyperparams", "hyperparams_states", "skip_state", "hessian_fn_state", "rng_key"}
_COUNTS = ("count", "t", "gradient_step")
_SHARED = {
    *(*_COUNTS, "count_m2", "step_count", "mini_step", "is_init_step", "is_initial_step"),
    *("estim_lr", "numerator_weighted", "barf", "gamma", "lb", "b1", "weight_sum", "max_lr"),
    *("max_dist", "sum_sq_norm_grads", "weighted_sq_norm_grads", "estim_sq_dist", "ns_coeffs"),
    *("shape", "members"),  # added here: the parameter's, and how many share the state
}


def import_optax_state(opt: AnyPart, opt_state: object) -> AnyPart:
    """`opt` with the moments and counts of an optax state. It keeps its hyperparameters.

    Chains, masks, partitions and wrappers on either side are seen through. A state does not
    say which rule made it, so `opt` must have the rules that optax ran.

    Args:
        opt: An optimizer fresh from `init`, for the same model.
        opt_state: The state, as optax's `init` and `update` give it.

    Raises:
        TypeError: Some of the state has no place in `opt`, or a slot of its rule gets nothing.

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
    count, offers, arrays, ages = _count(states), _offers(states), {}, {}
    for prefix, part in stack:
        kinds, recipe = _RECIPES.get(built_in(part, _RECIPES) or "", ((), _as_it_is))
        now, tracked = scheduled(part, jnp.int32(count or 0)), set(tracked_keys(part).values())
        for name, specs in [(None, {}), *part._plan.specs.items()]:
            found = _taken(offers[name], kinds) if specs or name is None else {}
            if not found and not (specs and kind_of(part) == "rule"):
                continue  # a wrapper or a transform that optax lacked starts afresh
            try:
                values = recipe(found | {"shape": name and part._layout.params[name].shape}, now)
            except KeyError:
                values = {}
            if values.keys() - tracked != specs.keys():
                raise TypeError(
                    f"{type(part).__name__} takes {sorted(specs)} for {name}, but the optax state "
                    f"has {sorted(values.keys() - tracked) or 'nothing that fits'}. Use the rule "
                    "and options that optax ran, on a model with the same names."
                )
            arrays |= {
                prefix + (k if k in tracked else f"{k}/{name}"): x for k, x in values.items()
            }
            # At age 0, a slot that holds the first weights would take the current ones.
            age = max(count or int(opt.count), len(part._plan.from_weights) > 0)
            ages[prefix, name] = next((int(found[key]) for key in _COUNTS if key in found), age)
    # optax gathers gradients for frozen parameters too, only to discard them.
    for name in opt._layout.params.keys() - opt._layout.trainable.keys():
        _taken(offers[name], ("MultiSteps",))
    complain(
        f"This {type(opt).__name__} has no place for the optax state's",
        _leftovers(offers),
        "Use the same rules and wrappers, and freeze only what optax did not train.",
    )
    return transplanted(opt, arrays, ages, count, "The optax state")


def _states(node: Any) -> Iterator[tuple[str, _Fields]]:
    """The kind and fields of each state within, in the order in which they run."""
    if hasattr(node, "_fields") and jax.tree.leaves(node):
        kind, fields = type(node).__name__.removesuffix("State"), node._asdict()
        if kind not in _KNOWN | _WITHOUT_MOMENTS:
            raise TypeError(f"eqopt has no place for a {type(node).__name__}. See FromOptax.")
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


def _count(states: list[tuple[str, _Fields]]) -> int | None:
    """What optax's schedules see, or failing that its rules, or failing that its wrappers."""
    for kinds in ({"ScaleBySchedule"}, _KNOWN - _WITHOUT_PARAMETERS, _WITHOUT_MOMENTS):
        counts = [x[key] for kind, x in states if kind in kinds for key in _COUNTS if key in x]
        counts = counts or [_array(x["step_count"]) - 1 for _, x in states if "step_count" in x]
        if counts:
            return max(int(_array(x)) for x in counts)
    return None


def _offers(states: list[tuple[str, _Fields]]) -> dict[str | None, list[_Offer]]:
    """By parameter, or under None for a state that has nothing for single parameters."""
    offers = collections.defaultdict(list)
    for kind, fields in states:
        if kind in _WITHOUT_PARAMETERS:
            offers[None].append(_Offer(kind, {}, {k: _array(x) for k, x in fields.items()}))
        elif kind in _KNOWN:
            shared = {key: _array(x) for key, x in fields.items() if key in _SHARED}
            by_name = collections.defaultdict(dict)
            for key in fields.keys() - _SHARED:
                for site, x in Flat(fields[key]):
                    name, slot = site.name, key
                    if (kind, key) == ("ScaleBySM3", "mu"):  # a list, with a vector for each axis
                        name, _, axis = name.rpartition(".")
                        name, slot = name or "params", f"mu.{axis}"
                    by_name[name][slot] = _array(x)
            for name, own in by_name.items():
                offers[name].append(_Offer(kind, own, shared | {"members": len(by_name)}))
    return offers


def _taken(offers: list[_Offer], kinds: tuple[str, ...]) -> _Fields:
    """Remove the first offer of each kind, and merge their fields."""
    found = {}
    for kind in kinds:
        if (index := next((i for i, x in enumerate(offers) if x.kind == kind), None)) is not None:
            _, own, shared = offers.pop(index)
            found |= own | shared
    return found


def _leftovers(offers: dict[str | None, list[_Offer]]) -> Iterator[str]:
    """Zeros are no loss, and nor is a plateau that has not yet cut the rate."""
    names = collections.defaultdict(list)
    for name, left in offers.items():
        for kind, own, shared in left:
            if any(map(np.any, own.values())) or shared.get("scale", 1) != 1:
                names[kind].append(name or "all parameters")
    return (f"{kind}State of {some(xs)}" for kind, xs in names.items())


def _array(x: Any) -> np.ndarray:
    """On the host, out of any Flax variable, and in a dtype that NumPy can compute in."""
    x = np.asarray(jax.tree.leaves(x)[0])
    return x.astype(np.float32) if is_inexact(x) and is_half(x.dtype) else x
