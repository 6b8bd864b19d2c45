"""Learning rates that follow the width of each layer."""

from dataclasses import KW_ONLY
from typing import Any, Self

import jax.numpy as jnp

from .._engine import (
    AbstractWrapper,
    Context,
    Hyper,
    Inner,
    Role,
    Selector,
    hyper,
    required_hyper,
    selector,
)
from .._math import Flag, Named
from .scale_rates import ScaleRates


class ScaleRatesByWidth(AbstractWrapper[Inner]):
    r"""Lower the learning rate of wider matrices, so that one rate holds across widths.

    $$\eta \leftarrow \eta \, (n_0 / n)^p$$

    $n_0$ is `base_width` and $p$ is `exponent`. $n$ is a matrix's number of inputs, or the
    length of an embedding's rows, which are the inputs of a tied output layer. Biases, norms
    and other vectors keep their rate. As with `ScaleRates`, decoupled decay follows the rate.
    An exponent of 1 is muP's rule for Adam.

    Yang et al., [Tensor programs V](https://arxiv.org/abs/2203.03466), 2022.

    Attributes:
        exclude: A selector for further parameters that keep their rate.

    Example:
        ```python
        opt = eqopt.ScaleRatesByWidth(eqopt.Adam(1e-2), 64, exclude=eqopt.Role.EMBEDDING)
        opt = opt.init(model)
        ```
    """

    base_width: Hyper = required_hyper(above=0)
    _: KW_ONLY
    exponent: Hyper = hyper(1.0, at_least=0)
    exclude: Selector = selector()

    moves_weights, elementwise = False, True
    refuses = ScaleRates.refuses

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self, Flag]:
        excluded: Any = self.exclude or ()
        rates = {
            name: jnp.reshape((self.base_width / width) ** self.exponent, (1,) * x.ndim)
            for name, x in params.items()
            if name not in excluded and (width := _width(ctx.parameters[name]))
        }
        moved, inner, applied = ctx.run(self.inner, grads, params, rates=rates)
        return moved, self.evolve(inner=inner), applied


def _width(parameter: Any) -> int | None:
    if parameter.role in (Role.BIAS, Role.NORM) or not parameter.axes.inputs:
        return None
    _, outputs, inputs = parameter.axes.matrix_shape
    return outputs if parameter.role is Role.EMBEDDING else inputs
