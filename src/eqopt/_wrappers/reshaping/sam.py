"""Sharpness-aware minimisation."""

import jax.numpy as jnp

from ..._base import AbstractWrapper, Context, Hyper, Inner, hyper
from ..._math import Named, divide, scaled_global_norm, select, times


class SAM(AbstractWrapper[Inner]):
    r"""Give `inner` the gradient from a nearby point where the loss is highest.

    $$g \leftarrow \nabla L\left(\theta + \rho \frac{g}{\lVert g \rVert}\right)$$

    Both passes happen inside one `descend`, and the perturbed weights never leave it.
    The loss and `aux` that it returns are those of the first pass. Half-precision weights
    are perturbed by stochastic rounding, which is unbiased.

    Foret et al., [Sharpness-aware minimization for efficiently improving
    generalization](https://arxiv.org/abs/2010.01412), 2021.

    Example:
        ```python
        opt = eqopt.SAM(eqopt.SGD(0.1, momentum=0.9), rho=0.05).init(model)
        model, opt, loss = opt.descend(loss_fn, model, batch)
        ```
    """

    rho: Hyper = hyper(0.05, at_least=0)

    needs = ("loss",)
    moves_weights = False
    refuses = {"searches": "a line search needs the gradient of the loss that it searches"}

    def gradient(self, grads: Named, params: Named, ctx: Context) -> Named:
        # This is the norm of `scale * grads`, which neither overflows nor underflows.
        length, scale = scaled_global_norm(grads.values())
        step_size = times(self.rho, divide(jnp.ones_like(length), length))
        uphill = {}
        for name, param in ctx.rounded(params).items():
            uphill[name] = param + times(step_size, times(scale, grads[name]))
        # In half precision, rounding to the nearest would undo most of so small a move.
        _, sharp = ctx.value_and_grad(ctx.rounded(uphill, "stochastic"))
        # A guard must see a bad first gradient, whatever the second turns out to be.
        return select(jnp.isfinite(length), sharp, grads)
