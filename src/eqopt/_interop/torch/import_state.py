"""Take over the state of a PyTorch optimizer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._math import raise_if_any, some
from ..._protocol.component import AnyComponent
from ..transplant import count_to_resume_at, transplanted
from .layouts import check_layouts_can_be_told, checked_names, rules_by_name
from .rules import check_group, from_torch

_SOURCE = "PyTorch's state"


def import_torch_state(
    opt: AnyComponent,
    state_dict: Mapping[str, Any],
    names: Sequence[str],
    *,
    count: int | None = None,
) -> AnyComponent:
    """Return a copy of `opt` that holds the moments and counts of a PyTorch optimizer.

    `opt` keeps its hyperparameters.

    Args:
        opt: An optimizer fresh from `init`, with any wrappers and groups.
        state_dict: What the PyTorch optimizer's `state_dict()` gives, as tensors or arrays.
        names: eqopt's name for each of PyTorch's parameters, in their order, group after group.
        count: The number of updates so far, for schedules. It is required if `opt` has a schedule
            and the state has no count, as with SGD.

    Raises:
        TypeError: Some of the state has no place in `opt`, or some state that its rule needs is
            missing.
        ValueError: PyTorch ran with a setting that eqopt lacks, such as `dampening`.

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
    rules, names = rules_by_name(opt), checked_names(names, opt)
    check_layouts_can_be_told(rules)
    groups = state_dict["param_groups"]
    members = [(group, index) for group in groups for index in group["params"]]
    if len(members) != len(names):
        raise ValueError(f"PyTorch has {len(members)} parameters, but names lists {len(names)}.")
    _check_order(names, [name for group in groups for name in group.get("param_names", ())])

    states = {str(index): state for index, state in state_dict["state"].items()}
    arrays, steps = {}, {}
    for name, (group, index) in zip(names, members, strict=True):
        state = states.pop(str(index), {})
        theirs = {key: _as_array(x) for key, x in state.items() if x is not None}
        step = int(theirs.pop("step")) if "step" in theirs else None
        if name not in rules:
            # Adagrad makes state for every parameter at once, whether or not it will train.
            if theirs and step != 0:
                raise TypeError(
                    f"PyTorch has state for {name}, which is frozen. Freeze it later, with carry=."
                )
            continue
        check_group(group)
        if theirs:  # otherwise it has never had a gradient
            prefix, rule = rules[name]
            steps[prefix, name] = step
            for slot, x in from_torch(name, rule, theirs, group, step).items():
                arrays[f"{prefix}{slot}/{name}"] = x
    if states:
        raise ValueError(f"{_SOURCE} {some(sorted(states))} is in none of its groups.")

    found = max((step for step in steps.values() if step is not None), default=None)
    if not steps and any(rule.state for _, rule in rules.values()):
        found = 0  # a rule that keeps state has none only before its first step
    count = count_to_resume_at(opt, count, found, _SOURCE)
    ages = {key: count if step is None else step for key, step in steps.items()}
    return transplanted(opt, arrays, ages, count, _SOURCE)


def _check_order(names: list[str], their_names: list[str]) -> None:
    """PyTorch knows its parameters' names if it was given `named_parameters()`."""
    if len(their_names) != len(names):
        return
    positions = {name: position for position, name in enumerate(their_names)}
    raise_if_any(
        "names is in another order than PyTorch's param_names",
        [
            f"{name}: is number {position} in names, and {positions[name]} in PyTorch"
            for position, name in enumerate(names)
            if positions.get(name, position) != position
        ],
        "List the names in PyTorch's order. If it really names the parameters otherwise, remove "
        "param_names from its groups.",
    )


def _as_array(x: Any) -> np.ndarray:
    if hasattr(x, "detach"):  # a tensor, whose bfloat16 NumPy cannot take
        x = x.float() if "bfloat16" in str(x.dtype) else x
        x = x.numpy(force=True)
    return np.array(x)
