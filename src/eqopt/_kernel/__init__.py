"""Run elementwise array work in one pass over memory, through an optional C++ kernel.

This file is the only way in. It imports the rest of the folder on first use, because that relies
on names that JAX does not promise to keep. If one has moved, steps run on XLA.

`region.fused` wraps a function in one primitive. Its jaxpr is looked at only when that is lowered
for one CPU device: `graph` flattens it, `operations` says what the kernel can do, `loops` finds
results that can be made together, `program` assembles their instructions, and `calls` hands them
to the `library`. Anywhere else the jaxpr runs as if it had not been wrapped.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._math import Tree
from . import library
from .thresholds import is_worth_a_call, is_worth_a_call_without_donation

__all__ = [
    "fused_results",
    "fusing",
    "is_worth_a_call",
    "is_worth_a_call_without_donation",
    "why_missing",
]


def why_missing() -> str | None:
    """Why the kernel cannot run here, or `None` if it can. The first call registers it with XLA."""
    region = _region()
    return region if isinstance(region, str) else library.why_missing()


def fusing(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """`function`, with the kernel doing what it can of the work. Ask `why_missing` first.

    The function must return a new value for its last argument, with the same structure.
    """
    region: Any = _region()
    return functools.partial(region.fused, function)


def fused_results(function: Callable[..., Tree], *arguments: Any) -> Tree:
    """For each array that `function` returns, whether the kernel would help to compute it."""
    region: Any = _region()
    return region.fused_results(function, *arguments)


@functools.cache
def _region() -> ModuleType | str:
    try:
        from . import region
    except (ImportError, AttributeError) as error:
        return f"this version of JAX lacks a name that the kernel needs ({error})"
    return region
