"""Sharpness-aware minimisation."""

import jax.numpy as jnp

from .._core.annotations import Named
from .._core.control import select
from .._core.hyper import Hyper, hyper
from .._core.numerics import divide, scaled_global_norm, times
from .._core.objective import Objective
from .._core.part import Trait
from .._core.weights import nearest_params, randomly_rounded
from .._core.wrapper import AbstractWrapper, refuse


class SAM(AbstractWrapper):
    r"""Hand `inner` the gradient from a nearby point where the loss is highest.

    $$g \leftarrow \nabla L\left(\theta + \rho \frac{g}{\lVert g \rVert}\right)$$

    Both passes happen inside one `descend`, and the perturbed weights never leave it.
    The loss and `aux` that it returns are those of the first pass. Half-precision weights
    are perturbed by stochastic rounding, which is right on average.

    Foret et al., [Sharpness-aware minimization for efficiently improving
    generalization](https://arxiv.org/abs/2010.01412), 2021.

    Example:
        ```python
        opt = eqopt.SAM(eqopt.SGD(0.1, momentum=0.9), rho=0.05).init(model)
        model, opt, loss = opt.descend(loss_fn, model, batch)
        ```
    """

    rho: Hyper = hyper(0.05, at_least=0)

    def __check_init__(self) -> None:
        refuse(
            self, Trait.SEARCHES, "a line search needs the gradient of the loss that it searches"
        )

    def _traits(self) -> Trait:
        return Trait.NEEDS_LOSS

    def _gradient(self, grads: Named, params: Named, objective: Objective) -> Named:
        length, scale = scaled_global_norm(grads.values())
        reach = times(self._at(self.count).rho, divide(jnp.ones_like(length), length))
        uphill = {
            name: x.astype(params[name].dtype) + times(reach, times(scale, grads[name]))
            for name, x in nearest_params(self._layout, params).items()
        }
        # In half precision, rounding to the nearest would undo most of so small a move.
        uphill = randomly_rounded(self, uphill, purpose="uphill/")
        # A guard must see a bad first gradient, whatever the second turns out to be.
        grads = select(jnp.isfinite(length), objective.value_and_grad(uphill)[1], grads)
        return super()._gradient(grads, params, objective)
