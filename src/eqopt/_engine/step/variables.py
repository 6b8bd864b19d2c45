"""Keep what a loss writes into a Flax NNX module: batch statistics, and the state of its keys.

The loss gets a copy of the module, so without this its updates would be lost, and dropout would
draw the same mask at every step.
"""

from typing import Any

from ..._model.layout import Layout
from ..._model.paths import Flat
from .objective import LossCall, with_aux


def mutable_paths(model: Flat, layout: Layout) -> set[str]:
    """The leaves that sit in a Flax `Variable`, and that the optimizer does not train."""
    boxed = {site.path for site in model.structure.sites if site.box}
    if not boxed:
        return boxed
    return boxed - layout.paths_of(model.structure, layout.trainable)


def recording(call: LossCall, paths: set[str]) -> LossCall:
    """The call with `(aux, changes)` as its aux. `changes` holds the new leaves by path."""
    return call._replace(loss_fn=_RecordingLoss(call, paths), has_aux=True)


class _RecordingLoss:
    def __init__(self, call: LossCall, paths: set[str]):
        self._call = call
        self._paths = paths

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        before = self._leaves(model)
        value, aux = with_aux(self._call.loss_fn(model, *args, **kwargs), self._call.has_aux)
        changes = {path: x for path, x in self._leaves(model).items() if x is not before[path]}
        return value, (aux, changes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call.loss_fn, name)  # such as the residuals of a LeastSquares

    def _leaves(self, model: Any) -> dict[str, Any]:
        return {site.path: leaf for site, leaf in Flat(model) if site.path in self._paths}
