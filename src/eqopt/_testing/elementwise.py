"""Check that a rule or a transform with `elementwise = True` treats each entry by itself."""

from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array

from .._base import AbstractTransform, AbstractWrapper, Carry, Context
from .._math import Named
from .._protocol.hooks import promises
from .._protocol.nesting import components, having
from .._rules.classic.sgd import SGD
from .._wrappers.composing.chain import Chain
from .problem import STEPS, array, init, require_close

# A chessboard. One run scales the other entries, which must have no effect on these.
_KEPT = np.indices((3, 4)).sum(0) % 2 == 0


class _LearningRateByRow(AbstractWrapper):
    moves_weights = False

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self]:
        rates = {"w": np.array([[1], [0.5], [0.25]], np.float32)}
        params, inner, _ = ctx.run(self.inner, grads, params, rates=rates)  # pyright: ignore[reportArgumentType]
        return params, self.evolve(inner=inner)


def check_elementwise(template: Any) -> None:
    for _, component in components(template):
        is_formula = component._is_per_parameter and not having(component, "whole_tree")
        if is_formula and promises(component, "elementwise"):
            rule: Any = component
            if isinstance(component, AbstractTransform):
                rule = Chain(component, SGD(0.1))
            _check(_LearningRateByRow(rule), type(component).__name__)


def _check(template: Any, name: str) -> None:
    def step(carry: tuple, grad: Array) -> tuple[tuple, None]:
        params, opt = carry
        return opt.step({"w": grad}, params), None

    @jax.jit
    def run(w: Array, grads: Array) -> Array:
        # A fresh row gives the parameter a count for each row.
        carry = Carry(init(template, {"w": w}), rows={"w": np.array([0, 1, -1])}, drop=True)
        start = {"w": w}, init(template, {"w": w}, carry=carry)
        (params, opt), _ = jax.lax.scan(step, start, grads)
        return opt.eval_params(params)["w"]

    w, grads = np.asarray(array(3, 4)), np.asarray(array(STEPS, 3, 4, seed=1))
    factor = np.where(_KEPT, 1, -100).astype(np.float32)
    try:
        found, expected = run(w * abs(factor), grads * factor[None]), run(w, grads)
    except (TypeError, ValueError) as error:
        raise AssertionError(
            f"{name} fails when each row has its own learning rate and count: {error}"
        ) from error
    what = f"entries under {name}, when only the others changed"
    require_close({"w": np.asarray(found)[_KEPT]}, {"w": np.asarray(expected)[_KEPT]}, what, 1e-6)
