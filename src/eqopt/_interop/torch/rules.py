"""Which of PyTorch's rules are ours, and how their state and settings translate."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..._protocol.component import Component, setup_of
from ..transplant import built_in
from .layouts import check_convertible, from_torch_layout, to_torch_layout

Arrays = dict[str, np.ndarray]


class Peer(NamedTuple):
    """PyTorch's counterpart of a rule.

    Attributes:
        keys: Its name for each of our slots.
        settings: Makes the settings of its parameter group from our rule.
        fixed: Options of ours that it lacks, with the values under which the two agree.
        difference: How its formula differs from ours whatever the options, if it does.
        eps_matters: Whether the rule's `eps` is large enough to show that the two add it in
            different places.
        has_coupled_decay: Whether its `weight_decay` is added to the gradient.
        step_ratio: The size of our step divided by that of its step, at the same learning rate.
    """

    keys: dict[str, str]
    settings: Callable[[Any], dict[str, Any]]
    fixed: Mapping[str, Any] = {}
    difference: str | None = None
    has_coupled_decay: bool = True
    eps_matters: Callable[[Any], bool] = lambda rule: False
    step_ratio: Callable[[Any], float] = lambda rule: 1.0


def _adam(rule: Any) -> dict[str, Any]:
    is_decoupled = rule.decoupled_decay
    return {"betas": (rule.b1, rule.b2), "eps": rule.eps, "decoupled_weight_decay": is_decoupled}


def _sgd(rule: Any) -> dict[str, Any]:
    return {"momentum": rule.momentum or 0, "dampening": 0, "nesterov": rule.nesterov}


def _rmsprop(rule: Any) -> dict[str, Any]:
    momentum = rule.momentum or 0
    return {"alpha": rule.decay, "eps": rule.eps, "momentum": momentum, "centered": rule.centered}


def _adagrad(rule: Any) -> dict[str, Any]:
    start = rule.initial_accumulator_value
    return {"eps": rule.eps, "lr_decay": 0, "initial_accumulator_value": start}


def _adadelta(rule: Any) -> dict[str, Any]:
    return {"rho": rule.rho, "eps": rule.eps}


def _rprop(rule: Any) -> dict[str, Any]:
    sizes = rule.min_step_size, rule.max_step_size
    return {"etas": (rule.eta_minus, rule.eta_plus), "step_sizes": sizes}


def _adafactor(rule: Any) -> dict[str, Any]:
    return {
        "beta2_decay": -rule.decay_rate,
        "eps": (None, 1e-3),
        "d": rule.clipping_threshold or math.inf,
    }


def _muon(rule: Any) -> dict[str, Any]:
    return {
        "momentum": rule.beta,
        "nesterov": rule.nesterov,
        "eps": rule.eps,
        "ns_steps": rule.ns_steps,
        "ns_coefficients": (3.4445, -4.775, 2.0315),
        "adjust_lr_fn": None if rule.consistent_rms is None else "match_rms_adamw",
    }


def _muon_step_ratio(rule: Any) -> float:
    """PyTorch's "match_rms_adamw" always aims at a root mean square of 0.2."""
    return 1.0 if rule.consistent_rms is None else float(rule.consistent_rms / 0.2)


_MOMENTS = {"mu": "exp_avg", "nu": "exp_avg_sq"}
_PLAIN_ADAM = {"eps_root": 0, "nesterov": False}
_PEERS = {
    "SGD": Peer({"trace": "momentum_buffer"}, _sgd),
    "Adam": Peer(_MOMENTS, _adam, _PLAIN_ADAM),
    "AdamW": Peer(_MOMENTS, _adam, _PLAIN_ADAM, has_coupled_decay=False),
    "LazyAdam": Peer(_MOMENTS, _adam, _PLAIN_ADAM, has_coupled_decay=False),
    "RAdam": Peer(
        _MOMENTS, _adam, _PLAIN_ADAM | {"threshold": 5}, eps_matters=lambda rule: rule.eps > 1e-7
    ),
    "NAdam": Peer(
        _MOMENTS,
        lambda rule: _adam(rule) | {"momentum_decay": 4e-3},
        _PLAIN_ADAM,
        difference="it raises b1 gradually",
    ),
    "Adamax": Peer({"mu": "exp_avg", "nu": "exp_inf"}, _adam),
    "AMSGrad": Peer(
        _MOMENTS | {"nu_max": "max_exp_avg_sq"},
        lambda rule: _adam(rule) | {"amsgrad": True},
        _PLAIN_ADAM | {"bias_correction_mu": True, "bias_correction_nu": True},
        difference="it takes the maximum before the bias correction",
    ),
    "RMSProp": Peer(
        {"nu": "square_avg", "mu": "grad_avg", "trace": "momentum_buffer"},
        _rmsprop,
        {"eps_in_sqrt": False, "nesterov": False, "bias_correction": False},
    ),
    "Adagrad": Peer(
        {"sum_of_squares": "sum"},
        _adagrad,
        eps_matters=lambda rule: rule.eps > 1e-5 * rule.initial_accumulator_value,
    ),
    "Adadelta": Peer({"e_g": "square_avg", "e_x": "acc_delta"}, _adadelta),
    "Rprop": Peer(
        {"prev_sign": "prev", "step_scale": "step_size"}, _rprop, has_coupled_decay=False
    ),
    "Adafactor": Peer(
        {"v": "variance", "v_row": "row_var", "v_col": "col_var"},
        _adafactor,
        {"weight_decay_rate": 0, "decay_offset": 0, "multiply_by_parameter_scale": True},
        difference="it limits the learning rate to the inverse root of the step",
        has_coupled_decay=False,
    ),
    "Muon": Peer(
        {"mu": "momentum_buffer"},
        _muon,
        {"ns_coeffs": "standard"},
        difference="it has no bias correction, works in bfloat16, and reads a matrix as (out, in)",
        has_coupled_decay=False,
        step_ratio=_muon_step_ratio,
    ),
}
_WITHOUT_STEP = ("SGD", "Muon")
_WITH_INITIAL_VALUE = ("Adagrad", "RMSProp")  # their fresh state need not be zero

# Settings of PyTorch that change what its state means, with the only values that can be imported.
_NEUTRAL_SETTINGS = {"dampening": 0, "lr_decay": 0, "maximize": False}


def peer_of(rule: Component) -> Peer:
    return _PEERS[_class_name(rule)]


def from_torch(name: str, rule: Any, theirs: Arrays, group: Mapping, step: int | None) -> Arrays:
    """One parameter's slots, from its state in PyTorch."""
    keys, setup = _keys(rule, name), setup_of(rule)
    theirs = {key: x for key, x in theirs.items() if key != "mu_product"}  # NAdam's, not needed
    # SGD's sum and Muon's mean have the same key, so only their groups tell them apart.
    setting_of_the_other = {"SGD": "ns_steps", "Muon": "dampening"}.get(_class_name(rule))
    if theirs.keys() != set(keys.values()) or setting_of_the_other in group:
        raise TypeError(
            f"PyTorch's state for {name}, {sorted(theirs)}, is not that of this "
            f"{type(rule).__name__}, which takes {sorted(keys.values())}. Use the same rule, "
            "with the same options."
        )
    slots = {}
    for slot, key in keys.items():
        x = theirs[key] * _unit(rule, slot, group, step)
        slots[slot] = from_torch_layout(x, setup.specs[name][slot].shape, setup.parameters[name])
    if "prev_sign" in slots:
        slots["prev_sign"] = np.sign(slots["prev_sign"])
    return slots


def check_group(group: Mapping[str, Any]) -> None:
    """Refuse a parameter group whose run no rule of ours could continue."""
    for setting, neutral in _NEUTRAL_SETTINGS.items():
        is_unused = setting == "dampening" and not group.get("momentum", True)
        if group.get(setting, neutral) != neutral and not is_unused:
            raise ValueError(
                f"PyTorch ran with {setting}={group[setting]}, which eqopt's rules do not have, so "
                "the next steps would differ. Start with fresh state, or convert the state to "
                f"that of {setting}={neutral} and say so in its param_groups."
            )


def to_torch(name: str, rule: Any, slots: Arrays, group: Mapping, age: np.ndarray) -> Arrays:
    """One parameter's state in PyTorch, from its slots."""
    keys, setup = _keys(rule, name), setup_of(rule)
    parameter = setup.parameters[name]
    if age.min() != age.max():
        raise TypeError(f"{name} has a step count for each row, and PyTorch keeps only one.")
    if parameter.dtype.kind == "c" and any(x.dtype.kind != "c" for x in slots.values()):
        raise TypeError(f"{name} is complex, and PyTorch keeps moments for each of its two parts.")
    step = int(age.max())
    has_step = _class_name(rule) not in _WITHOUT_STEP
    is_fresh = has_step and step == 0 and _class_name(rule) not in _WITH_INITIAL_VALUE
    if not slots or is_fresh:
        return {}  # PyTorch makes the same fresh state itself

    theirs = {}
    for slot, key in keys.items():
        unit = _unit(rule, slot, group, step)
        if not unit:
            raise ValueError(f"{name}'s {slot} cannot be converted at a learning rate of 0.")
        x = np.asarray(slots[slot] / unit, slots[slot].dtype)
        if key.endswith("_var"):  # PyTorch keeps the axis that a factor averages over
            missing = set(range(len(parameter.shape))) - set(setup.specs[name][slot].axes)
            theirs[key] = np.expand_dims(x, tuple(missing))
        else:
            theirs[key] = to_torch_layout(x, parameter)
    if _class_name(rule) == "NAdam":
        fades = 1 - 0.5 * 0.96 ** (group["momentum_decay"] * np.arange(1, step + 1))
        theirs["mu_product"] = np.asarray(np.prod(group["betas"][0] * fades))
    if has_step:
        theirs["step"] = np.asarray(step, np.float32 if step <= 2**24 else np.float64)
    return theirs


def _unit(rule: Any, slot: str, group: Mapping, step: Any) -> float:
    """Our slot, divided by PyTorch's."""
    match _class_name(rule), slot:
        case "RMSProp", "trace":
            return float(group["lr"])
        case "Rprop", "step_scale":
            return 1 / float(group["lr"]) if group["lr"] else 0.0
        case "AMSGrad", "nu_max" if rule.bias_correction_nu and step:
            return 1 / (1 - float(group["betas"][1]) ** step)
    return 1.0


def _keys(rule: Any, name: str) -> dict[str, str]:
    """PyTorch's name for each slot of one parameter."""
    setup = setup_of(rule)
    keys, specs, parameter = peer_of(rule).keys, setup.specs[name], setup.parameters[name]
    check_convertible(name, parameter, [spec.shape for spec in specs.values()])
    if "v_row" in specs:  # Adafactor factors the two longest axes here, and the last two there
        rank, keys = len(parameter.shape), {}
        for slot in ("v_row", "v_col"):
            (averaged,) = set(range(rank)) - set(specs[slot].axes)
            if averaged >= rank - 2:
                keys[slot] = "row_var" if averaged == rank - 1 else "col_var"
    if unknown := specs.keys() - keys.keys():
        raise TypeError(
            f"PyTorch has nothing like {type(rule).__name__}'s {min(unknown)} of {name}."
        )
    return {slot: keys[slot] for slot in specs}


def _class_name(rule: Component) -> str:
    """The name under which `_PEERS` has the rule."""
    name = built_in(rule, _PEERS)
    if name is None:
        raise TypeError(f"PyTorch has no {type(rule).__name__}. Both have: {', '.join(_PEERS)}.")
    return name
