"""The user's choice of how state is stored."""

import dataclasses
import operator
from typing import Any, Literal

import numpy as np

from .._model.selectors import Selector, as_selector
from .codecs import CODECS


@dataclasses.dataclass(frozen=True)
class Storage:
    """How an optimizer stores its state. Pass it as `init(model, storage=...)`.

    The update's formulas stay the same, but their results may be rounded differently.

    Attributes:
        state_dtype: `"bfloat16"` or `"int8"` compresses state that has its parameter's shape, such
            as Adam's moments, for parameters of 4,096 entries or more. A step with int8 state
            cannot be differentiated.
        rounding: How updated half-precision weights are rounded. `"compensated"` stores 16 more
            bits for each weight, so small steps add up as they would in float32. `"stochastic"` is
            unbiased, and needs no memory. `"nearest"` loses any step that is below half the gap to
            the next half-precision value.
        pack: Stack the state of small parameters of equal shape into shared arrays. A jitted step
            then has fewer arguments, and less overhead for each call.
        seed: The seed of all stochastic rounding, and of the noise that optimizers draw.
        shard_over: The name of a mesh axis to split the state over, even where the parameters are
            replicated (ZeRO-1).
        exact: A selector for parameters whose state `state_dtype` does not compress.
        fuse: On a CPU, make elementwise updates in one pass over memory, with eqopt's compiled
            kernel. Results can differ from XLA's by rounding. `summary()` says which parameters are
            fused.
    """

    state_dtype: Any = None  # a name or a dtype, which is kept as a name
    rounding: Literal["compensated", "stochastic", "nearest"] = "compensated"
    pack: bool = False
    seed: int = 0
    _: dataclasses.KW_ONLY
    shard_over: str | None = None
    exact: Selector = None
    fuse: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.state_dtype, str | None):
            object.__setattr__(self, "state_dtype", np.dtype(self.state_dtype).name)
        if self.state_dtype == "float32":
            object.__setattr__(self, "state_dtype", None)
        object.__setattr__(self, "exact", as_selector(self.exact))
        object.__setattr__(self, "seed", operator.index(self.seed))
        self._require("state_dtype", None, *CODECS)
        self._require("rounding", "compensated", "stochastic", "nearest")
        self._require("pack", False, True)
        self._require("fuse", False, True)

    def _require(self, field: str, *choices: Any) -> None:
        if (value := getattr(self, field)) not in choices:
            raise ValueError(f"Storage's {field} must be one of {choices}, not {value!r}.")


DEFAULT_STORAGE = Storage()
