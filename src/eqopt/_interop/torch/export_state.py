"""Hand a run over to a PyTorch optimizer."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ..._base import AbstractOptimizer, AbstractWrapper
from ..._checkpoint.entries import entries
from ..._engine.inspect.rates import rate_factors_of
from ..._engine.leaves import selectors_picking
from ..._math import raise_if_any
from ..._protocol.component import Component, setup_of
from ..._protocol.hooks import UPDATE_METHODS, overrides
from ..._protocol.nesting import tags_of
from ..._protocol.settings import Kind, kind_of, scheduled
from ..transplant import built_in, in_running_order
from .layouts import check_layouts_can_be_told, checked_names, rules_by_name
from .rules import peer_of, to_torch

# What these do to a step is either in the exported settings, or is the training loop's job in
# PyTorch: clipping, skipping bad steps, and averaging over devices.
_EXPORTABLE = (
    *("Chain", "Groups", "Monitor", "Distributed", "ScaleRates", "AddDecayedWeights"),
    *("ClipByGlobalNorm", "ClipByValue", "AdaptiveClip", "ZeroNans"),
)


def export_torch_state(opt: AbstractOptimizer, names: Sequence[str]) -> dict[str, Any]:
    """Return the moments, counts and current hyperparameters, for PyTorch's `load_state_dict`.

    Consecutive parameters in `names` that have the same hyperparameters form one of its
    `param_groups`. Arrays are copies: tensors if the program has imported PyTorch, and NumPy's
    otherwise. Clipping, the skipping of steps, accumulation, averages of the weights and the loss
    scale are not exported, since in PyTorch they belong to the training loop. If PyTorch's rule
    uses a different formula from eqopt's, a warning says how they differ.

    Args:
        opt: The optimizer, with any wrappers and groups.
        names: eqopt's name for each of PyTorch's parameters, in their order, group after group.

    Raises:
        TypeError: PyTorch has no place for some of the state, or for a wrapper or transform that
            changes the step.
    """
    rules, names = rules_by_name(opt), checked_names(names, opt)
    check_layouts_can_be_told(rules)
    stack = [component for _, component in in_running_order(opt)]
    raise_if_any(
        "PyTorch has no place for",
        _obstacles(stack),
        "To export the rest, carry it into an optimizer without these: "
        "template.init(model, carry=eqopt.Carry(opt, drop=True)).",
    )
    arrays = entries(opt, decoded=True)
    factors = rate_factors_of(opt)
    distinct_rules = dict(rules.values()).values()  # one for each prefix
    ages = {}
    for rule in distinct_rules:
        ages |= setup_of(rule).ages(rule.count)

    state, groups = {}, {}
    for index, name in enumerate(names):
        if name not in rules:
            continue
        prefix, rule = rules[name]
        groups[index] = _settings(name, rule, factors[name], stack)
        slots = {s: np.array(arrays[f"{prefix}{s}/{name}"]) for s in setup_of(rule).specs[name]}
        if theirs := to_torch(name, rule, slots, groups[index], np.asarray(ages[name])):
            state[index] = {key: _as_tensor(x) for key, x in theirs.items()}
    for rule in distinct_rules:
        _notice_other_formula(rule)
    return {"state": state, "param_groups": _merged(groups, len(names))}


def _obstacles(stack: list[Component]) -> Iterator[str]:
    for component in stack:
        name = type(component).__name__
        if component.has_pending_gradients():
            yield "the gradients accumulated so far. Export right after an update"
        elif kind_of(component) is Kind.TRANSFORM and component.state:
            yield f"the state of {name}"
        elif not _is_exportable(component):
            yield f"{name}, which changes the step"


def _is_exportable(component: Component) -> bool:
    """Whether PyTorch would take the same steps, given the export and the usual training loop."""
    if overrides(component, "gradient") or overrides(component, "constrain"):
        return False
    if not tags_of(component).isdisjoint({"guards", "accumulates"}):
        return True
    if isinstance(component, AbstractWrapper) and type(component).apply is AbstractWrapper.apply:
        return True  # it only scales learning rates, or observes
    for cls in type(component).__mro__:
        if cls.__module__.startswith("eqopt."):
            break
        if not UPDATE_METHODS.isdisjoint(vars(cls)):
            return False  # a user's class with a formula of its own
    return kind_of(component) is Kind.RULE or built_in(component, _EXPORTABLE) is not None


def _settings(name: str, rule: Any, factor: np.ndarray, stack: list[Component]) -> dict[str, Any]:
    """PyTorch's settings for one parameter, with the factors and the decay that others add."""
    peer, now = peer_of(rule), scheduled(rule, rule.count)
    if factor.min() != factor.max():
        raise TypeError(f"{name} has several learning rates, and PyTorch allows only one.")
    decay = _decay(now, name)
    for component in stack:
        if built_in(component, ["AddDecayedWeights"]) and name in setup_of(component).trainable:
            added = _decay(scheduled(component, rule.count), name)
            if added and not peer.has_coupled_decay:
                raise TypeError(
                    f"PyTorch's {type(rule).__name__} cannot add weight decay to the gradient, as "
                    "AddDecayedWeights does. Carry the state into an optimizer without it."
                )
            decay += added
    ratio = peer.step_ratio(now)
    learning_rate = float(now.learning_rate) * factor.max() * ratio
    if ratio:  # PyTorch multiplies the decay by its learning rate, and that product must not change
        decay /= ratio
    settings = peer.settings(now) | {"lr": learning_rate, "weight_decay": decay, "maximize": False}
    return jax.tree.map(lambda x: np.asarray(x).item(), settings)


def _decay(component: Any, name: str) -> float:
    if "no_decay" in selectors_picking(component, name):
        return 0.0
    return float(getattr(component, "weight_decay", 0))


def _notice_other_formula(rule: Any) -> None:
    peer, now = peer_of(rule), scheduled(rule, rule.count)
    reasons = [] if peer.difference is None else [peer.difference]
    for option, value in peer.fixed.items():
        if getattr(now, option, value) != value:
            reasons.append(f"it has only {option}={value}")
    if peer.eps_matters(now):
        reasons.append("it adds eps in another place")
    if reasons:
        warnings.warn(
            f"PyTorch's {type(rule).__name__} will take other steps: {', and '.join(reasons)}.",
            stacklevel=3,
        )


def _merged(groups: dict[int, dict[str, Any]], length: int) -> list[dict[str, Any]]:
    """Neighbours with equal settings share a group. A frozen parameter joins the one before."""
    settings = next(iter(groups.values()), {})
    merged = [settings | {"params": []}]
    for index in range(length):
        if groups.get(index, settings) != settings:
            settings = groups[index]
            merged.append(settings | {"params": []})
        merged[-1]["params"].append(index)
    return merged


def _as_tensor(x: np.ndarray) -> Any:
    torch = sys.modules.get("torch")  # its load_state_dict takes no NumPy array
    return x if torch is None else torch.from_numpy(x)
