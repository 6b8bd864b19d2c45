"""How the fields of each of optax's state classes become our slots and tracked fields.

Each function takes the fields for one parameter, and the component with its schedules evaluated. It
returns arrays under their names in `state_dict()`, or raises a `KeyError` if a field is missing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._protocol.component import setup_of

Fields = dict[str, Any]

COUNTS = ("count", "t", "gradient_step")
# The fields that are common to all the parameters of a state.
SHARED = {
    *(*COUNTS, "count_m2", "step_count", "mini_step", "is_init_step", "is_initial_step"),
    *("estim_lr", "numerator_weighted", "barf", "gamma", "lb", "b1", "weight_sum", "max_lr"),
    *("max_dist", "sum_sq_norm_grads", "weighted_sq_norm_grads", "estim_sq_dist", "ns_coeffs"),
    # These two are not optax's: the parameter's axes, and how many parameters share the state.
    *("axes", "members"),
}


def _as_it_is(state: Fields, component: Any) -> Fields:
    return {key: x for key, x in state.items() if key not in SHARED}


def _with_negated_trace(state: Fields, component: Any) -> Fields:
    """For rules whose momentum in optax includes the learning rate, and so its minus sign."""
    if getattr(component, "bias_correction", False) and "count" not in state:
        raise KeyError("count")
    return {key: -x if key == "trace" else x for key, x in _as_it_is(state, component).items()}


def _adafactor(state: Fields, component: Any) -> Fields:
    # optax fills the moments that it does not use with one zero, and adds eps to the others.
    is_factored = state["v"].shape == (1,) and state["v_row"].size * state["v_col"].size > 1
    moments = ("v_row", "v_col") if is_factored else ("v",)
    slots = {key: np.maximum(state[key] - np.asarray(component.eps), 0) for key in moments}
    return slots | {key: state[key] for key in state.keys() & {"ema"}}


def _rprop(state: Fields, component: Any) -> Fields:
    scale = state["step_sizes"] / np.asarray(component.learning_rate)
    return {"step_scale": scale, "prev_sign": np.sign(state["prev_updates"])}


def _sm3(state: Fields, component: Any) -> Fields:
    covers = {key.replace(".", "_"): x for key, x in state.items() if key.startswith("mu.")}
    if component.momentum is None:
        return covers
    return covers | {"nu": state["nu"]}


def _optimistic(state: Fields, component: Any) -> Fields:
    return {"mu": state["mu"], "nu": state["nu"], "previous": state["previous_gradient"]}


def _schedule_free(state: Fields, component: Any) -> Fields:
    return _as_it_is(state, component) | {key: state[key] for key in ("b1", "max_lr", "weight_sum")}


def _adapting(state: Fields, component: Any) -> Fields:
    numerator = _share(state, "numerator_weighted", component)
    return _as_it_is(state, component) | {"numerator": numerator, "estim_lr": state["estim_lr"]}


def _dadapt(state: Fields, component: Any) -> Fields:
    """optax's numerator is a moving average. Ours is the sum, which is a multiple of it."""
    fields = _adapting(state, component)
    return fields | {"numerator": fields["numerator"] / (1 - np.sqrt(np.asarray(component.b2)))}


def _momo(state: Fields, component: Any) -> Fields:
    model = {"value": state["barf"], "bound": state["lb"], "age": state["count"]}
    return _as_it_is(state, component) | model | {"gamma": _share(state, "gamma", component)}


def _dog(state: Fields, component: Any) -> Fields:
    squares = _share(state, "sum_sq_norm_grads", component)
    sums = {"sq_grads": squares, "sq_distance": 0 * squares, "guess": state["max_dist"]}
    return _as_it_is(state, component) | sums


def _dowg(state: Fields, component: Any) -> Fields:
    as_dog = {"sum_sq_norm_grads": state["weighted_sq_norm_grads"]}
    return _dog(state | as_dog | {"max_dist": np.sqrt(state["estim_sq_dist"])}, component)


def _galore(state: Fields, component: Any) -> Fields:
    moments = {key: state[key] for key in ("mu", "nu")}
    if not state["projector"].size:  # a vector, which gets plain Adam
        return moments
    axes = state["axes"]
    shape = axes.shape
    outputs_last = axes.outputs == (1,) if axes.known else component.outputs_last
    if len(shape) != 2 or (shape[0] == shape[1] and outputs_last):
        raise KeyError("projector")  # optax has projected another side than we would
    if shape[0] < shape[1]:
        moments = {key: x.T for key, x in moments.items()}
    slots = moments | {"projector": state["projector"]}
    return {key: x[None] for key, x in slots.items()}  # ours are batches of matrices


def _multi_steps(state: Fields, component: Any) -> Fields:
    return _as_it_is(state, component) | {
        "mini_step": state["mini_step"],
        "weight": state["mini_step"].astype(float),
        "holds_sum": np.array(not component.use_grad_mean),
    }


def _guard(state: Fields, component: Any) -> Fields:
    return {"skipped": state["total_notfinite"], "skipped_in_a_row": state["notfinite_count"]}


def _plateau(state: Fields, component: Any) -> Fields:
    counts = {"stalled": state["plateau_count"], "cooling": state["cooldown_count"]}
    return counts | {"scale": state["scale"], "best": state["best_value"]}


def _share(state: Fields, key: str, component: Any) -> np.ndarray:
    """An equal share of a sum that optax keeps for all parameters. We keep a term for each."""
    if state["members"] != len(setup_of(component).trainable):
        raise TypeError(
            f"optax's {key} is one sum over all the parameters of its rule, so it cannot be split. "
            "Use the same groups of parameters as optax did."
        )
    return state[key] / state["members"]


class Recipe(NamedTuple):
    """How to import the state of one of our classes.

    Attributes:
        kinds: optax's state classes that hold it, by their names without "State".
        convert: Turns their fields into ours.
    """

    kinds: tuple[str, ...]
    convert: Callable[[Fields, Any], Fields] = _as_it_is


_ADAM = Recipe(("ScaleByAdam",))
_RMS = ("ScaleByRms", "ScaleByRmsWithCount", "ScaleByRStdDev", "ScaleByRStdDevWithCount")
RECIPES: dict[str, Recipe] = {
    **dict.fromkeys(("Adam", "AdamW", "NAdam", "LazyAdam", "RAdam", "ScaleByAdam"), _ADAM),
    **dict.fromkeys(("Adamax", "ADOPT", "LAMB", "Yogi"), _ADAM),
    **dict.fromkeys(("Adagrad", "ProximalAdagrad"), Recipe(("ScaleByRss",))),
    **dict.fromkeys(("SGD", "Trace"), Recipe(("Trace",))),
    "AdaBelief": Recipe(("ScaleByBelief",)),
    "Adadelta": Recipe(("ScaleByAdaDelta",)),
    "Adafactor": Recipe(("Factored", "Ema"), _adafactor),
    "Adan": Recipe(("ScaleByAdan",)),
    "AdEMAMix": Recipe(("ScaleByAdemamix",)),
    "AMSGrad": Recipe(("ScaleByAmsgrad",)),
    "DAdaptAdamW": Recipe(("DAdaptAdamW",), _dadapt),
    "DoG": Recipe(("DoG",), _dog),
    "DoWG": Recipe(("DoWG",), _dowg),
    "Ema": Recipe(("Ema",)),
    "GaLore": Recipe(("GaLore", "ScaleByAdam"), _galore),
    "LARS": Recipe(("Trace",), _with_negated_trace),
    "Lion": Recipe(("ScaleByLion",)),
    "MADGRAD": Recipe(("Madgrad",)),
    "MoMo": Recipe(("Momo",), _momo),
    "MoMoAdam": Recipe(("MomoAdam",), _momo),
    "MultiSteps": Recipe(("MultiSteps",), _multi_steps),
    "Muon": Recipe(("Muon",)),
    "NovoGrad": Recipe(("ScaleByNovograd",)),
    "OptimisticAdam": Recipe(("ScaleByAdam", "ScaleByOptimisticGradient"), _optimistic),
    "Prodigy": Recipe(("Prodigy",), _adapting),
    "ReduceOnPlateau": Recipe(("ReduceLROnPlateau",), _plateau),
    "RMSProp": Recipe((*_RMS, "Trace"), _with_negated_trace),
    "Rprop": Recipe(("ScaleByRprop",), _rprop),
    "ScheduleFreeAdamW": Recipe(("ScheduleFree", *_RMS), _schedule_free),
    "ScheduleFreeSGD": Recipe(("ScheduleFree",), _schedule_free),
    "SkipNonFinite": Recipe(("ApplyIfFinite",), _guard),
    "SM3": Recipe(("ScaleBySM3",), _sm3),
    "Sophia": Recipe(("Sophia",)),
}
