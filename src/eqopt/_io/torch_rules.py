"""Which of PyTorch's rules are ours, and how their state and settings translate."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from .._engine.leaf import describe
from .._engine.part import Part
from .._engine.tunable import scheduled
from .transplant import built_in

Arrays = dict[str, np.ndarray]


class _Peer(NamedTuple):
    """PyTorch's counterpart of a rule."""

    keys: dict[str, str]  # its name for each of our slots
    settings: Callable[[Any], dict[str, Any]]  # its group's settings, from the rule
    demands: dict[str, Any]  # the values of our settings that it has no others for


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


_MOMENTS = {"mu": "exp_avg", "nu": "exp_avg_sq"}
_PLAIN = {"eps_root": 0, "nesterov": False}
_PEERS = {
    "SGD": _Peer({"trace": "momentum_buffer"}, _sgd, {}),
    "Adam": _Peer(_MOMENTS, _adam, _PLAIN),
    "AdamW": _Peer(_MOMENTS, _adam, _PLAIN),
    "LazyAdam": _Peer(_MOMENTS, _adam, _PLAIN),
    "RAdam": _Peer(_MOMENTS, _adam, _PLAIN),
    "NAdam": _Peer(_MOMENTS, lambda x: _adam(x) | {"momentum_decay": 4e-3}, _PLAIN),
    "Adamax": _Peer({"mu": "exp_avg", "nu": "exp_inf"}, _adam, {}),
    "AMSGrad": _Peer(
        _MOMENTS | {"nu_max": "max_exp_avg_sq"},
        lambda x: _adam(x) | {"amsgrad": True},
        _PLAIN | {"bias_correction_mu": True, "bias_correction_nu": True},
    ),
    "RMSProp": _Peer(
        {"nu": "square_avg", "mu": "grad_avg", "trace": "momentum_buffer"},
        _rmsprop,
        {"eps_in_sqrt": False, "nesterov": False, "bias_correction": False},
    ),
    "Adagrad": _Peer({"sum_of_squares": "sum"}, _adagrad, {}),
    "Adadelta": _Peer(
        {"e_g": "square_avg", "e_x": "acc_delta"}, lambda x: {"rho": x.rho, "eps": x.eps}, {}
    ),
    "Rprop": _Peer({"prev_sign": "prev", "step_scale": "step_size"}, _rprop, {}),
    "Adafactor": _Peer(
        {"v": "variance", "v_row": "row_var", "v_col": "col_var"},
        _adafactor,
        {"weight_decay_rate": 0, "decay_offset": 0, "multiply_by_parameter_scale": True},
    ),
    "Muon": _Peer({"mu": "momentum_buffer"}, _muon, {"ns_coeffs": "standard"}),
}
_WITHOUT_COUPLED_DECAY = {"AdamW", "Adafactor", "LazyAdam", "Muon", "Rprop"}


def from_torch(name: str, rule: Any, theirs: Arrays, group: Mapping, step: int | None) -> Arrays:
    """One parameter's slots, from its state in PyTorch."""
    keys, specs = _keys(rule, name), rule._plan.specs[name]
    theirs.pop("mu_product", None)  # NAdam's, which follows from the step
    # SGD's sum and Muon's mean go by one key, so only their groups tell them apart.
    other = {"SGD": "ns_steps", "Muon": "dampening"}.get(_kind(rule))
    if theirs.keys() != set(keys.values()) or other in group:
        raise TypeError(
            f"PyTorch's state for {name}, {sorted(theirs)}, is not that of this "
            f"{type(rule).__name__}, which takes {sorted(keys.values())}. Use the same rule, "
            "with the same options."
        )
    slots = {}
    for slot, key in keys.items():
        x, shape = theirs[key] * _unit(rule, slot, group, step), specs[slot].shape
        # An Equinox convolution's bias has further axes of length one.
        is_alike = [n for n in x.shape if n != 1] == [n for n in shape if n != 1]
        slots[slot] = x.reshape(shape) if is_alike else x
    return slots | ({"prev_sign": np.sign(slots["prev_sign"])} if "prev_sign" in slots else {})


def to_torch(name: str, rule: Any, slots: Arrays, group: Mapping, step: np.ndarray) -> Arrays:
    """One parameter's state in PyTorch, from its slots."""
    keys, param = _keys(rule, name), rule._layout.params[name]
    if step.min() != step.max():
        raise TypeError(f"The rows of {name} have different ages, and PyTorch keeps one step.")
    if param.dtype.kind == "c" and any(x.dtype.kind != "c" for x in slots.values()):
        raise TypeError(f"{name} is complex, and PyTorch keeps moments for each of its two parts.")
    count, has_step = int(step.max()), _kind(rule) not in ("SGD", "Muon")
    if not slots or (has_step and not count):
        return {}  # PyTorch makes fresh state itself
    theirs = {}
    for slot, key in keys.items():
        if not (unit := _unit(rule, slot, group, count)):
            raise ValueError(f"{name}'s {slot} cannot be converted at a learning rate of 0.")
        missing = set(range(len(param.shape))) - set(rule._plan.specs[name][slot].axes)
        x = np.asarray(slots[slot] / unit, slots[slot].dtype)
        theirs[key] = np.expand_dims(x, tuple(missing)) if key.endswith("_var") else x
    if _kind(rule) == "NAdam":
        fades = 1 - 0.5 * 0.96 ** (group["momentum_decay"] * np.arange(1, count + 1))
        theirs["mu_product"] = np.asarray(np.prod(group["betas"][0] * fades))
    if has_step:
        theirs["step"] = np.asarray(count, np.float32 if count <= 2**24 else np.float64)
    return theirs


def group_for(name: str, rule: Any, stack: list[tuple[str, Any]]) -> dict[str, Any]:
    """PyTorch's settings for one parameter, with the rates and decay that other parts add."""
    peer, now = _PEERS[_kind(rule)], scheduled(rule, rule.count)
    rate, decay = np.asarray(now.learning_rate), _decay(now, name)
    demands = [f"{key}={x}" for key, x in peer.demands.items() if getattr(now, key, x) != x]
    for part in (part for _, part in stack if name in part._layout.trainable):
        match built_in(part, ("ReduceOnPlateau", "ScaleRates", "AddDecayedWeights")):
            case "ReduceOnPlateau":
                rate = rate * np.asarray(part.plateau_scale)
            case "ScaleRates":
                rate = rate * np.asarray(
                    part._rates({name: part._layout.params[name]}).get(name, 1)
                )
            case "AddDecayedWeights" if _kind(rule) in _WITHOUT_COUPLED_DECAY:
                demands.append("no AddDecayedWeights")
            case "AddDecayedWeights":
                decay += _decay(scheduled(part, rule.count), name)
    if demands:
        warnings.warn(
            f"PyTorch will take other steps, since it has {type(rule).__name__} only with "
            f"{', '.join(demands)}. Construct it so here too.",
            stacklevel=3,
        )
    if rate.min() != rate.max():
        raise TypeError(f"The entries of {name} have different rates, and PyTorch has one.")
    settings = peer.settings(now) | {"lr": rate.max(), "weight_decay": decay, "maximize": False}
    return jax.tree.map(lambda x: np.asarray(x).item(), settings)


def _decay(part: Any, name: str) -> float:
    return float(getattr(part, "weight_decay", 0)) * describe(part, name, None).decays


def _unit(rule: Any, slot: str, group: Mapping, step: Any) -> float:
    """Our slot, divided by PyTorch's."""
    match _kind(rule), slot:
        case "RMSProp", "trace":
            return float(group["lr"])
        case "Rprop", "step_scale":
            return 1 / float(group["lr"]) if group["lr"] else 0.0
        case "AMSGrad", "nu_max" if rule.bias_correction_nu and step:
            return 1 / (1 - float(group["betas"][1]) ** step)
    return 1.0


def _keys(rule: Any, name: str) -> dict[str, str]:
    keys, specs = _PEERS[_kind(rule)].keys, rule._plan.specs[name]
    if "v_row" in specs:  # our rows lie along the longest axis, and PyTorch's along the last
        rank = len(rule._layout.params[name].shape)
        by_axis = {rank - 1: "row_var", rank - 2: "col_var"}
        means = {s: min(set(range(rank)) - set(specs[s].axes)) for s in ("v_row", "v_col")}
        keys = {slot: by_axis[axis] for slot, axis in means.items() if axis in by_axis}
    if unknown := specs.keys() - keys.keys():
        raise TypeError(
            f"PyTorch has nothing like {type(rule).__name__}'s {min(unknown)} of {name}."
        )
    return {slot: keys[slot] for slot in specs}


def _kind(rule: Part) -> str:
    if (kind := built_in(rule, _PEERS)) is None:
        raise TypeError(f"PyTorch has no {type(rule).__name__}. Both have: {', '.join(_PEERS)}.")
    return kind
