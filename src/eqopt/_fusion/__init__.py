"""Run elementwise array work in one pass over memory, through an optional C++ kernel.

`region.fused` wraps a function in one primitive. Only when that is lowered, for one CPU
device, is its jaxpr looked at: `graph` flattens it, `operations` says what the kernel can do,
`loops` finds results that can be made together, `program` assembles their instructions, and
`calls` hands them to the `library`. Anywhere else the jaxpr runs as if it had not been wrapped.
"""

from .library import why_missing
from .loops import is_worth_a_call
from .region import fused, fused_results

__all__ = ["fused", "fused_results", "is_worth_a_call", "why_missing"]
