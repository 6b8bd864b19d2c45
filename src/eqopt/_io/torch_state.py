"""Move optimizer state in from PyTorch and out to it, without importing PyTorch."""

import collections
import itertools
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._engine import AbstractOptimizer
from .._engine.leaf import describe
from .._engine.part import AnyPart, Part
from .._engine.stack import ages, tags
from .._engine.tunable import kind_of, scheduled
from .._math import some
from .._model.mismatch import complain
from .transplant import built_in, in_running_order, transplanted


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
    return {"eps": rule.eps**0.5, "lr_decay": 0, "initial_accumulator_value": start}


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


def import_torch_state(
    opt: AnyPart, state_dict: Mapping[str, Any], names: Sequence[str]
) -> AnyPart:
    """`opt` with the moments and counts of a PyTorch optimizer. It keeps its hyperparameters.

    Args:
        opt: An optimizer fresh from `init`, with any wrappers and groups.
        state_dict: What the PyTorch optimizer's `state_dict()` gives, as tensors or arrays.
        names: eqopt's name for each of PyTorch's parameters, in their order, group after group.

    Raises:
        TypeError: Some of the state has no place in `opt`, or a slot of its rule gets nothing.

    Example:
        ```python
        params = {"weight": jnp.ones((2, 3)), "bias": jnp.zeros(2)}
        _, old = eqopt.Adam(1e-3).init(params).step(params, params)
        state_dict = eqopt.export_torch_state(old, ["weight", "bias"])
        opt = eqopt.SkipNonFinite(eqopt.AdamW(1e-3)).init(params)
        opt = eqopt.import_torch_state(opt, state_dict, ["weight", "bias"])
        ```
    """
    if not (isinstance(state_dict, Mapping) and {"state", "param_groups"} <= state_dict.keys()):
        raise TypeError("state_dict must be what a PyTorch optimizer's state_dict() gives.")
    rules, names = _rules(opt), _checked(names, opt)
    slots = [(group, index) for group in state_dict["param_groups"] for index in group["params"]]
    if len(slots) != len(names):
        raise ValueError(f"PyTorch has {len(slots)} parameters, but names lists {len(names)}.")
    states = {str(index): x for index, x in state_dict["state"].items()}
    arrays, steps = {}, {}
    for name, (group, index) in zip(names, slots, strict=True):
        theirs = {k: _as_array(x) for k, x in states.pop(str(index), {}).items() if x is not None}
        if not theirs:
            continue  # it has never had a gradient
        if name not in rules:
            raise TypeError(
                f"PyTorch has state for {name}, which is frozen. Import, then freeze it with carry=."
            )
        prefix, rule = rules[name]
        steps[prefix, name] = step = int(theirs.pop("step")) if "step" in theirs else None
        for slot, x in _imported(rule, name, theirs, group, step).items():
            arrays[f"{prefix}{slot}/{name}"] = x
    if states:
        raise ValueError(f"PyTorch's state {some(sorted(states))} is in none of its groups.")
    known = {key: step for key, step in steps.items() if step is not None}
    count = max(known.values(), default=None if steps or not _has_moments(rules) else 0)
    known = dict.fromkeys(steps, int(opt.count) if count is None else count) | known
    return transplanted(opt, arrays, known, count, "PyTorch's state")


def export_torch_state(opt: AbstractOptimizer, names: Sequence[str]) -> dict[str, Any]:
    """The moments, counts and current hyperparameters, for PyTorch's `load_state_dict`.

    Neighbours in `names` that have the same hyperparameters form one of its `param_groups`.
    Arrays are copies: tensors if the program has imported PyTorch, and NumPy's otherwise.
    What wrappers keep, such as an average of the weights or a loss scale, stays behind.

    Args:
        opt: The optimizer, with any wrappers and groups.
        names: eqopt's name for each of PyTorch's parameters, in their order, group after group.

    Raises:
        TypeError: PyTorch has no place for some of the state.
    """
    rules, names, stack = _rules(opt), _checked(names, opt), in_running_order(opt)
    complain(
        "PyTorch has no place for", _strays(stack), "Only the state of its own rules can move."
    )
    if not rules:
        raise TypeError("This optimizer trains nothing.")
    arrays, state, settings = opt.state_dict(), {}, []
    steps = {
        name: x
        for _, rule in dict(rules.values()).items()
        for name, x in ages(rule, rule.count).items()
    }
    for index, name in enumerate(names):
        if name not in rules:
            settings.append(settings[-1] if settings else None)
            continue
        prefix, rule = rules[name]
        settings.append(group := _group(stack, rule, name))
        slots = {
            slot: np.array(arrays[f"{prefix}{slot}/{name}"]) for slot in rule._plan.specs[name]
        }
        if theirs := _exported(rule, name, slots, group, np.asarray(steps[name])):
            state[index] = {key: _as_tensor(x) for key, x in theirs.items()}
    first = next(filter(None, settings))
    runs = itertools.groupby(range(len(names)), lambda index: settings[index] or first)
    return {"state": state, "param_groups": [group | {"params": list(run)} for group, run in runs]}


def _imported(rule: Any, name: str, theirs: dict, group: Mapping, step: int | None) -> dict:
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


def _exported(rule: Any, name: str, slots: dict, group: dict, step: np.ndarray) -> dict:
    keys, param = _keys(rule, name), rule._layout.params[name]
    if step.min() != step.max():
        raise TypeError(f"The rows of {name} have different ages, and PyTorch keeps one step.")
    if param.dtype.kind == "c" and any(x.dtype.kind != "c" for x in slots.values()):
        raise TypeError(f"{name} is complex, and PyTorch keeps moments for each of its two parts.")
    if not (slots and (count := int(step.max()))):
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
    if _kind(rule) in ("SGD", "Muon"):
        return theirs
    return theirs | {"step": np.asarray(count, np.float32 if count <= 2**24 else np.float64)}


def _unit(rule: Any, slot: str, group: Mapping, step: Any) -> float:
    """Our slot, divided by PyTorch's."""
    match _kind(rule), slot:
        case "RMSProp", "trace":
            return float(group["lr"])
        case "Rprop", "step_scale":
            rate = float(scheduled(rule, rule.count).learning_rate)
            return 1 / rate if rate else 0.0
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


def _group(stack: list[tuple[str, Any]], rule: Any, name: str) -> dict[str, Any]:
    """PyTorch's settings for one parameter, with the rates and decay that other parts add."""
    peer, now = _PEERS[_kind(rule)], scheduled(rule, rule.count)
    if odd := [f"{k}={x}" for k, x in peer.demands.items() if getattr(now, k, x) != x]:
        message = f"PyTorch will take other steps, since it has {type(rule).__name__} only with"
        warnings.warn(
            f"{message} {', '.join(odd)}. Set that here, or use `state` alone.", stacklevel=3
        )
    rate, decay = np.asarray(now.learning_rate), 0.0
    for _, part in stack:
        kind = built_in(part, ("ReduceOnPlateau", "ScaleRates", "AddDecayedWeights"))
        if name not in part._layout.trainable:
            continue
        if kind == "ReduceOnPlateau":
            rate = rate * np.asarray(part.plateau_scale)
        elif kind == "ScaleRates":
            rate = rate * np.asarray(part._rates({name: part._layout.params[name]}).get(name, 1))
        elif (
            (kind or part is rule)
            and hasattr(part, "weight_decay")
            and describe(part, name, None).decays
        ):
            decay += float(scheduled(part, rule.count).weight_decay)
    if rate.min() != rate.max():
        raise TypeError(f"The entries of {name} have different rates, and PyTorch has one.")
    settings = peer.settings(now) | {"lr": rate.max(), "weight_decay": decay, "maximize": False}
    return {key: _as_python(x) for key, x in settings.items()}


def _strays(stack: list[tuple[str, Any]]) -> Iterator[str]:
    for _, part in stack:
        if kind_of(part) == "transform" and part.state:
            yield f"the state of {type(part).__name__}"
        if "accumulates" in tags(part) and getattr(part, "mini_step", 0):
            yield f"the gradients that {type(part).__name__} has gathered; export when mini_step is 0"


def _rules(opt: Part) -> dict[str, tuple[str, Any]]:
    """The rule that trains each parameter, with its prefix."""
    rules = (x for x in in_running_order(opt) if kind_of(x[1]) == "rule")
    return {name: (prefix, rule) for prefix, rule in rules for name in rule._layout.trainable}


def _has_moments(rules: dict[str, tuple[str, Any]]) -> bool:
    return any(rule.state for _, rule in rules.values())


def _kind(rule: Part) -> str:
    if (kind := built_in(rule, _PEERS)) is None:
        raise TypeError(f"PyTorch has no {type(rule).__name__}. Both have: {', '.join(_PEERS)}.")
    return kind


def _checked(names: Sequence[str], opt: Part) -> list[str]:
    if isinstance(names, str | set | frozenset):
        raise TypeError("names must be a list, in the order of PyTorch's parameters.")
    names, layout = list(names), opt._layout
    lines = [f"{name}: is no parameter" for name in names if name not in layout.params]
    lines += [f"{name}: is missing" for name in layout.trainable.keys() - set(names)]
    lines += [f"{name}: comes twice" for name, n in collections.Counter(names).items() if n > 1]
    complain("names does not fit the model", lines, "opt.summary() lists the names.")
    return names


def _as_array(x: Any) -> np.ndarray:
    if hasattr(x, "detach"):
        x = (x.float() if "bfloat16" in str(x.dtype) else x).numpy(force=True)
    return np.array(x)


def _as_tensor(x: np.ndarray) -> Any:
    torch = sys.modules.get("torch")  # its load_state_dict takes no NumPy array
    return x if torch is None else torch.from_numpy(x)


def _as_python(x: Any) -> Any:
    return (
        tuple(map(_as_python, x)) if isinstance(x, tuple) else x.item() if hasattr(x, "item") else x
    )
