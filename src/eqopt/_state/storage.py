"""The user's choice of how state is held."""

import dataclasses
import operator
from typing import Any, Literal

import numpy as np

from .._model.selectors import Selector, as_selector
from .codecs import CODECS


@dataclasses.dataclass(frozen=True)
class Storage:
    """How an optimizer stores its state. The formulas stay the same, but rounding may differ.

    Attributes:
        state_dtype: `"bfloat16"` or `"int8"` compresses the parameter-sized state arrays of rules
            and transforms, for parameters of 4,096 elements or more. A step with int8
            state has no derivative.
        rounding: How updates reach half-precision weights. `"compensated"` keeps 16
            more bits per weight, so small steps add up as on float32 weights.
            `"stochastic"` is unbiased and keeps nothing. `"nearest"` drops any step
            below half the weight's spacing.
        pack: Keep the state of small parameters of equal shape in shared buffers,
            which makes a step cheaper to launch.
        seed: The seed of all stochastic rounding, and of `leaf.key`.
        shard_over: The name of a mesh axis to split the state over, even where the
            parameters are replicated (ZeRO-1).
        exact: A selector for parameters whose state `state_dtype` does not compress.
        fuse: On a CPU, make elementwise updates in one pass over memory, with eqopt's
            compiled kernel. Results can differ from XLA's by rounding. `summary()` says
            which parameters are fused.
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
