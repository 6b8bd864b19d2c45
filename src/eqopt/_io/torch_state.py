"""Move optimizer state in from PyTorch and out to it, without importing PyTorch."""

import collections
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._engine import AbstractOptimizer
from .._engine.part import AnyPart, Part
from .._engine.stack import ages, tags
from .._engine.tunable import kind_of
from .._math import some
from .._model.mismatch import complain
from .torch_rules import from_torch, group_for, to_torch
from .transplant import in_running_order, transplanted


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
                f"PyTorch has state for {name}, which is frozen. Freeze it later, with carry=."
            )
        prefix, rule = rules[name]
        steps[prefix, name] = step = int(theirs.pop("step")) if "step" in theirs else None
        for slot, x in from_torch(name, rule, theirs, group, step).items():
            arrays[f"{prefix}{slot}/{name}"] = x
    if states:
        raise ValueError(f"PyTorch's state {some(sorted(states))} is in none of its groups.")
    known = {key: step for key, step in steps.items() if step is not None}
    has_moments = any(rule.state for _, rule in rules.values())  # then no state means no step
    count = max(known.values(), default=None if steps or not has_moments else 0)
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
    arrays, state, groups, steps = opt.state_dict(), {}, {}, {}
    for rule in dict(rules.values()).values():
        steps |= ages(rule, rule.count)
    for index, name in enumerate(names):
        if name in rules:
            prefix, rule = rules[name]
            groups[index] = group_for(name, rule, stack)
            slots = {s: np.array(arrays[f"{prefix}{s}/{name}"]) for s in rule._plan.specs[name]}
            if theirs := to_torch(name, rule, slots, groups[index], np.asarray(steps[name])):
                state[index] = {key: _as_tensor(x) for key, x in theirs.items()}
    return {"state": state, "param_groups": _merged(groups, len(names))}


def _merged(groups: dict[int, dict[str, Any]], length: int) -> list[dict[str, Any]]:
    """Neighbours with equal settings share a group. A frozen one joins the group before it."""
    runs = [(next(iter(groups.values()), {}), [])]
    for index in range(length):
        if index in groups and groups[index] != runs[-1][0]:
            runs.append((groups[index], []))
        runs[-1][1].append(index)
    return [settings | {"params": indices} for settings, indices in runs]


def _strays(stack: list[tuple[str, Any]]) -> Iterator[str]:
    for _, part in stack:
        if kind_of(part) == "transform" and part.state:
            yield f"the state of {type(part).__name__}"
        if "accumulates" in tags(part) and getattr(part, "mini_step", 0):
            yield "the gradients gathered so far. Export when mini_step is 0"


def _rules(opt: Part) -> dict[str, tuple[str, Any]]:
    """The rule that trains each parameter, with its prefix."""
    rules = (x for x in in_running_order(opt) if kind_of(x[1]) == "rule")
    return {name: (prefix, rule) for prefix, rule in rules for name in rule._layout.trainable}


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
