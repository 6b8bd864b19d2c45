"""How the fields of each of optax's state classes become our slots and tracked fields.

A recipe takes the fields for one parameter, and the component with its schedules evaluated. It
returns arrays under their names in `state_dict()`, or raises a `KeyError` if a field is missing.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._protocol.component import setup_of

Fields = dict[str, Any]

COUNTS = ("count", "t", "gradient_step")
# The fields that are common to all the parameters of a state.
SHARED = {
    *(*COUNTS, "count_m2", "step_count", "mini_step", "is_init_step", "is_initial_step"),
    *("estim_lr", "numerator_weighted", "barf", "gamma", "lb", "b1", "weight_sum", "max_lr"),
    *("max_dist", "sum_sq_norm_grads", "weighted_sq_norm_grads", "estim_sq_dist", "ns_coeffs"),
    *("axes", "members"),  # added here: the parameter's, and how many share the state
}


def _as_it_is(state: Fields, component: Any) -> Fields:
    return {key: x for key, x in state.items() if key not in SHARED}


def _descending(state: Fields, component: Any) -> Fields:
    """There optax's momentum follows the rate, and its sign."""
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
    return covers | ({} if component.momentum is None else {"nu": state["nu"]})


def _optimistic(state: Fields, component: Any) -> Fields:
    return {"mu": state["mu"], "nu": state["nu"], "previous": state["previous_gradient"]}


def _schedule_free(state: Fields, component: Any) -> Fields:
    return _as_it_is(state, component) | {key: state[key] for key in ("b1", "max_lr", "weight_sum")}


def _adapting(state: Fields, component: Any) -> Fields:
    numerator = _share(state, "numerator_weighted", component)
    return _as_it_is(state, component) | {"numerator": numerator, "estim_lr": state["estim_lr"]}


def _dadapt(state: Fields, component: Any) -> Fields:
    """optax's numerator is a moving average, and ours the sum that it is a multiple of."""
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
    moments, axes = {key: state[key] for key in ("mu", "nu")}, state["axes"]
    shape = axes.shape
    if not state["projector"].size:
        return moments
    outputs_last = axes.outputs == (1,) if axes.known else component.outputs_last
    if len(shape) != 2 or (shape[0] == shape[1] and outputs_last):
        raise KeyError("projector")  # it spans another side than ours
    turned = {key: x.T if shape[0] < shape[1] else x for key, x in moments.items()}
    return {key: x[None] for key, x in (turned | {"projector": state["projector"]}).items()}


def _multi_steps(state: Fields, component: Any) -> Fields:
    waiting = {"mini_step": state["mini_step"], "weight": state["mini_step"].astype(float)}
    return (
        _as_it_is(state, component) | waiting | {"holds_sum": np.array(not component.use_grad_mean)}
    )


def _guard(state: Fields, component: Any) -> Fields:
    return {"skipped": state["total_notfinite"], "skipped_in_a_row": state["notfinite_count"]}


def _plateau(state: Fields, component: Any) -> Fields:
    counts = {"stalled": state["plateau_count"], "cooling": state["cooldown_count"]}
    return counts | {"scale": state["scale"], "best": state["best_value"]}


def _share(state: Fields, key: str, component: Any) -> np.ndarray:
    """optax keeps a sum over all parameters where we keep each one's term."""
    if state["members"] != len(setup_of(component).trainable):
        raise TypeError(f"optax's {key} is one sum, so it fits only the same groups of parameters.")
    return state[key] / state["members"]


_ADAM = ("ScaleByAdam",), _as_it_is
_RMS = ("ScaleByRms", "ScaleByRmsWithCount", "ScaleByRStdDev", "ScaleByRStdDevWithCount")
# For each of our classes: optax's states, less "State", and how their fields become ours.
RECIPES: dict[str, tuple[tuple[str, ...], Callable[[Fields, Any], Fields]]] = {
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
    "DAdaptAdamW": (("DAdaptAdamW",), _dadapt),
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
