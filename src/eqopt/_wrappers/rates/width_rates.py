"""Learning rates that follow the width of each layer."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, Self

import jax.numpy as jnp

from ..._base import (
    AbstractWrapper,
    Context,
    Hyper,
    Inner,
    Leaf,
    Parameter,
    Role,
    Selector,
    hyper,
    required_hyper,
    selector,
)
from ..._math import Named
from ..refusals import WHOLE_TREE


class ScaleRatesByWidth(AbstractWrapper[Inner]):
    r"""Lower the learning rate of wider matrices, so that one value suits every width.

    $$\eta \leftarrow \eta \, (n_0 / n)^p$$

    $n_0$ is `base_width` and $p$ is `exponent`. $n$ is a matrix's number of inputs, or the
    length of an embedding's rows, which are the inputs of a tied output layer. Biases, norms
    and other vectors keep their learning rate. As with `ScaleRates`, decoupled weight decay is
    scaled with the learning rate. An exponent of 1 is muP's rule for Adam.

    Yang et al., [Tensor programs V](https://arxiv.org/abs/2203.03466), 2022.

    Attributes:
        exclude: A selector for further parameters that keep their learning rate.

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

    # It is not `elementwise`: one shard of a parameter does not tell its width.
    moves_weights = False
    refuses = WHOLE_TREE

    def start(self, params: Named, ctx: Context) -> Self:
        for name, parameter in self._matrices({n: ctx.parameters[n] for n in params}).items():
            parameter.axes.require_known(type(self).__name__, name)
        return self

    def skips_zero_rows(self, leaf: Leaf) -> bool:
        return True

    def rate_factors(self, parameters: Mapping[str, Parameter]) -> Named:
        factors = {}
        for name, parameter in self._matrices(parameters).items():
            _, outputs, inputs = parameter.axes.matrix_shape
            width = outputs if parameter.role is Role.EMBEDDING else inputs
            if width:
                factor = (self.base_width / width) ** self.exponent
                factors[name] = jnp.reshape(factor, (1,) * len(parameter.shape))
        return factors

    def _matrices(self, parameters: Mapping[str, Parameter]) -> dict[str, Parameter]:
        """The parameters whose learning rate follows their width."""
        excluded: Any = self.exclude or ()
        found = {}
        for name, parameter in parameters.items():
            is_vector = parameter.role in (Role.BIAS, Role.NORM) or not parameter.axes.inputs
            if not is_vector and name not in excluded:
                found[name] = parameter
        return found
