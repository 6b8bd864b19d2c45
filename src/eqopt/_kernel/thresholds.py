"""When a call of the kernel saves more than it costs."""

from collections.abc import Iterable

# Both are counted in array entries.
_LEAST_WORK = 4096
_COST_OF_AN_ARRAY = 256


def is_worth_a_call(sizes: Iterable[int]) -> bool:
    return sum(size + _COST_OF_AN_ARRAY for size in sizes) >= _LEAST_WORK


def is_worth_a_call_without_donation(sizes: Iterable[int]) -> bool:
    """Without donation the kernel has to start from copies, which only a large array repays."""
    return any(size >= _LEAST_WORK for size in sizes)
