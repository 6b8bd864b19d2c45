"""Time rivals in turn within one process, so that each meets the same machine."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

Timer = Callable[[], float]  # one measurement, in seconds


@dataclasses.dataclass(frozen=True)
class Comparison:
    work: str
    peer: str
    ours: list[float]
    theirs: list[float]

    @property
    def speedup(self) -> tuple[float, float, float]:
        """The quartiles of the peer's time over ours, round by round."""
        return tuple(np.percentile(np.divide(self.theirs, self.ours), [25, 50, 75]))

    def row(self) -> str:
        low, median, high = self.speedup
        times = " | ".join(_duration(np.median(x)) for x in (self.ours, self.theirs))
        return f"| {self.work} | {self.peer} | {times} | {median:.2f}x | {low:.2f} to {high:.2f} |"


HEADER = "| Work | Peer | eqopt | Peer's time | Speed-up | Quartiles |\n|---|---|--:|--:|--:|--:|"


def looping(step: Callable[..., tuple], *carry: Any, calls: int) -> Timer:
    """Seconds per call of `carry = step(*carry)`, once it is compiled and warm."""

    def measure() -> float:
        nonlocal carry
        start = time.perf_counter()
        for _ in range(calls):
            carry = step(*carry)
        jax.block_until_ready(carry)
        return (time.perf_counter() - start) / calls

    measure()
    return measure


def interleave(timers: dict[str, Timer], rounds: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in timers}
    for i in range(rounds):
        for name in reversed(timers) if i % 2 else timers:
            times[name].append(timers[name]())
    return times


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"
