"""Optimizers that average weights."""

from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array

from .._core.annotations import Count, Flag, Named, Scalar, Slots
from .._core.control import run_if, select
from .._core.hyper import Hyper, OptionalHyper, hyper
from .._core.leaf import Leaf
from .._core.moments import debias
from .._core.numerics import times
from .._core.objective import Context
from .._core.part import Trait
from .._core.wrapper import AbstractWrapper, refuse_owners_of_weights


class AverageWeights(AbstractWrapper):
    r"""Keep a running average of the weights after each update, for `eval_params`.

    $$\bar\theta_t = \frac{1 - d}{1 - d^t} \sum_{i=1}^{t} d^{t-i} \theta_i$$

    $d$ is `decay`. With `decay=None` all updates weigh the same, as in SWA. Training
    itself is unchanged, and skipped steps and micro-steps do not count.

    Izmailov et al., [Averaging weights leads to wider optima and better
    generalization](https://arxiv.org/abs/1803.05407), 2018.

    Example:
        ```python
        opt = eqopt.AverageWeights(eqopt.AdamW(1e-3), 0.999).init(model)
        model, opt = opt.step(grads, model)
        averaged_model = opt.eval_params(model)
        ```
    """

    decay: OptionalHyper = hyper(at_least=0, below=1, optional=True)

    def _traits(self) -> Trait:
        return Trait.AVERAGES

    def _init_leaf(self, param: Array, leaf: Leaf) -> Slots:
        return {"average": jnp.zeros_like(param)}

    def _record(self, params: Named, applied: Flag) -> Self:
        opt = super()._record(params, applied)
        decay = self._at(jnp.maximum(self.count - 1, 0)).decay
        ages = self._ages(self.count)

        def blend(average: Named) -> Named:
            return {
                name: x + _weight(decay, ages[name], x.real.dtype) * (params[name] - x)
                for name, x in average.items()
            }

        return opt._with_slots(average=run_if(applied, blend, self._slot("average")))

    def _evaluation(self, params: Named) -> Named:
        ages, average = self._ages(self.count), self._slot("average")
        return {name: select(ages[name] > 0, average[name], x) for name, x in params.items()}


def _weight(decay: Scalar | None, age: Count, dtype: Any) -> Scalar:
    """The share of the newest weights in the average."""
    if decay is None:
        return 1 / age.astype(dtype)
    return (1 - decay.astype(dtype)) * debias(decay.astype(dtype), age)


class Lookahead(AbstractWrapper):
    r"""Every `sync_period` updates, pull slow weights toward the model's and restart there.

    $$\phi \leftarrow \phi + \alpha (\theta - \phi), \qquad \theta \leftarrow \phi$$

    $\alpha$ is `slow_step_size`. The model holds the fast weights $\theta$, and the
    slow ones are `state["slow"]`.

    Zhang et al., [Lookahead optimizer](https://arxiv.org/abs/1907.08610), 2019.

    Example:
        ```python
        opt = eqopt.Lookahead(eqopt.Adam(1e-3), sync_period=5).init(model)
        ```
    """

    sync_period: Hyper = hyper(5, at_least=1, integer=True)
    slow_step_size: Hyper = hyper(0.5, above=0, at_most=1)

    def __check_init__(self) -> None:
        refuse_owners_of_weights(self)

    def _traits(self) -> Trait:
        return Trait.MOVES_WEIGHTS | Trait.KEEPS_WEIGHTS

    def _init_leaf(self, param: Array, leaf: Leaf) -> Slots:
        return {"slow": param}

    def _apply(self, grads: Named, params: Named, context: Context) -> tuple[Named, Self, Flag]:
        now, slow = self._at(self.count), self._slot("slow")
        fast, inner, applied = self.inner._apply(grads, params, context)
        pulled = {name: x + times(now.slow_step_size, fast[name] - x) for name, x in slow.items()}
        pulled = inner._feasible(pulled)
        syncs = applied & (inner.count % now.sync_period == 0)
        opt = self._with(inner=inner)._with_slots(slow=select(syncs, pulled, slow))
        return select(syncs, pulled, fast), opt, applied
