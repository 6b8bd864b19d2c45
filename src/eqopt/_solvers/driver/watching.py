"""Report the steps of a compiled run on the host, to a user's callback or a progress bar."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
from jaxtyping import Array
from tqdm import tqdm

from ..._math import Flag
from ..._math.program import Same
from ..._model.paths import Flat
from ..._protocol.component import setup_of
from .loop import Run


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Callback:
    """A user's callback and the rest of their model, in a form that can pass through jit."""

    arrays: list
    others: tuple[Same, ...] = dataclasses.field(metadata={"static": True})
    treedef: Any = dataclasses.field(metadata={"static": True})
    function: Same = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, function: Callable[..., object], model: Flat) -> Self:
        arrays, others = eqx.partition(model.leaves, eqx.is_array)
        return cls(arrays, tuple(map(Same, others)), model.treedef, Same(function))

    def __call__(self, is_new: Flag, run: Run) -> None:
        layout = setup_of(run.opt).layout
        others = [other.held for other in self.others]
        function, treedef = self.function.held, self.treedef

        def on_host(is_new: Array, step: Array, loss: Array, arrays: list, params: dict) -> None:
            if is_new:
                model = Flat(treedef.unflatten(eqx.combine(arrays, others)))
                function(int(step), float(loss), layout.write(model, params))

        point = run.point
        jax.debug.callback(on_host, is_new, run.steps, point.value, self.arrays, point.params)


class _Bar:
    """The progress bar. It is global, because compiled code is reused from one call to the next."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def advance(self, is_new: Array, step: Array, max_steps: Array, loss: Array) -> None:
        if not is_new:
            return
        if self._bar is None:
            self._bar = tqdm(total=int(max_steps), desc="minimize", unit="step")
        self._bar.set_postfix(loss=f"{float(loss):.6g}", refresh=False)
        self._bar.update(max(int(step) - self._bar.n, 0))  # under vmap, it follows the longest run

    def close(self, _: Array) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None


_BAR = _Bar()


def show_progress(is_new: Flag, run: Run, max_steps: Any) -> None:
    jax.debug.callback(_BAR.advance, is_new, run.steps, max_steps, run.point.value)


def end_progress(run: Run) -> None:
    jax.debug.callback(_BAR.close, run.steps)  # the argument makes it wait for the run
