"""The built-in schedules."""

import abc
from collections.abc import Iterable
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from .._math import dtype_of, widest_real_dtype
from .._protocol.fields import label_of, option
from .._protocol.hyper import (
    Domain,
    Hyper,
    HyperLike,
    OptionalHyper,
    domains,
    hyper,
    required_hyper,
)
from .._protocol.settings import AbstractSchedule
from . import _arguments as arguments
from . import _curves as curves

_VALUE = Domain()
_BOUNDARY = Domain(at_least=0, integer=True)


class _AbstractFormula(AbstractSchedule):
    """A built-in schedule. Its fields are cast to common dtypes before `_value` runs."""

    def __check_init__(self) -> None:
        for name in domains(self):
            arguments.refuse_schedule(label_of(self, name), getattr(self, name))

    def __call__(self, step: ArrayLike) -> Array:
        """The value for the update with index `step`, counted from 0, or for an array of them."""
        return _evaluate(self, jnp.asarray(step))

    def __hash__(self) -> int:
        # Arrays have no hash, and jax.jit(schedule) needs one.
        return hash(tuple(np.asarray(x).tobytes() for x in jax.tree.leaves(self)))

    @abc.abstractmethod
    def _value(self, step: Array) -> Array:
        """Step counts on `self` have the dtype of `step`; its values share one float dtype."""


@jax.jit(inline=True)
def _evaluate(schedule: _AbstractFormula, step: Array) -> Array:
    def is_float(x: Array) -> bool:
        return jnp.issubdtype(x.dtype, jnp.floating)

    def is_inner_schedule(x: Any) -> bool:
        return x is not schedule and callable(x)

    dtypes = [x.dtype for x in jax.tree.leaves(schedule) if is_float(x)]
    value_dtype = widest_real_dtype(dtypes or [dtype_of(0.0)])
    # Whole steps stay integers, since float32 cannot tell them apart beyond 2**24.
    step_dtype = dtype_of(0.0 if is_float(step) else 0)

    def cast(x: Any) -> Any:
        if is_inner_schedule(x):
            return x
        return x.astype(value_dtype if is_float(x) else step_dtype)

    step = jnp.maximum(step.astype(step_dtype), 0)
    return jax.tree.map(cast, schedule, is_leaf=is_inner_schedule)._value(step)


class Constant(_AbstractFormula):
    """The same value at every step.

    Example:
        ```python
        opt = eqopt.Adam(eqopt.schedules.Constant(1e-3)).init(model)
        ```
    """

    value: Hyper = required_hyper()

    def _value(self, step: Array) -> Array:
        return self.value * jnp.ones_like(step, self.value.dtype)

    def _levels(self) -> tuple[Any, ...]:
        return (self.value,)


class Linear(_AbstractFormula):
    """A straight line, up or down, that reaches `end_value` at `decay_steps` and stays there.

    Example:
        ```python
        warmup = eqopt.schedules.Linear(0.0, decay_steps=500, end_value=1e-3)
        opt = eqopt.Adam(warmup).init(model)
        ```
    """

    init_value: Hyper = required_hyper()
    _: KW_ONLY  # other libraries disagree on the order of these two
    decay_steps: Hyper = required_hyper(at_least=0, integer=True)
    end_value: Hyper = required_hyper()

    def _value(self, step: Array) -> Array:
        return curves.line(self.init_value, self.end_value, step, self.decay_steps)

    def _levels(self) -> tuple[Any, ...]:
        return self.init_value, self.end_value


class PolynomialDecay(_AbstractFormula):
    r"""A polynomial decay that reaches `end_value` at `decay_steps` and stays there.

    $$v_t = v_\text{end} + (v_0 - v_\text{end}) (1 - \min(t, T) / T)^p$$

    Example:
        ```python
        schedule = eqopt.schedules.PolynomialDecay(1e-3, 10_000, 1e-5, power=2)
        opt = eqopt.Adam(schedule).init(model)
        ```
    """

    init_value: Hyper = required_hyper()
    decay_steps: Hyper = required_hyper(at_least=0, integer=True)
    end_value: Hyper = required_hyper()
    power: Hyper = hyper(1.0, at_least=0)

    def _value(self, step: Array) -> Array:
        weight = curves.share_left(step, self.decay_steps, self.power.dtype) ** self.power
        return weight * self.init_value + (1 - weight) * self.end_value

    def _levels(self) -> tuple[Any, ...]:
        return self.init_value, self.end_value


class ExponentialDecay(_AbstractFormula):
    r"""Multiply by `decay_rate` over every `decay_steps` steps.

    $$v_t = v_0 \, r^{t / T}$$

    `staircase` rounds $t / T$ down. With a `decay_rate` above 1 the value grows, and stops at the
    largest finite float. `end_value` is a floor for a `decay_rate` below 1, and otherwise a
    ceiling.

    Example:
        ```python
        opt = eqopt.SGD(eqopt.schedules.ExponentialDecay(0.1, 1000, 0.5)).init(model)
        ```
    """

    init_value: Hyper = required_hyper()
    decay_steps: Hyper = required_hyper(at_least=1, integer=True)
    decay_rate: Hyper = required_hyper(above=0)
    staircase: bool = option(False)
    _: KW_ONLY
    end_value: OptionalHyper = hyper(None)

    def _value(self, step: Array) -> Array:
        start, rate = self.init_value, self.decay_rate
        periods = curves.periods(step, self.decay_steps, self.staircase, rate.dtype)
        fits = jnp.isfinite(start * rate**periods)
        value = start * rate ** jnp.where(fits, periods, 0)
        value = jnp.where(fits, value, jnp.sign(value) * jnp.finfo(value.dtype).max)
        if (end := self.end_value) is None:
            return value
        return jnp.where(rate < 1, jnp.maximum(value, end), jnp.minimum(value, end))

    def _levels(self) -> tuple[Any, ...]:
        return tuple(x for x in (self.init_value, self.end_value) if x is not None)


class InverseTimeDecay(_AbstractFormula):
    r"""Fall off as the inverse of the step.

    $$v_t = \frac{v_0}{1 + r \, t / T}$$

    $r$ is `decay_rate` and $T$ is `decay_steps`. `staircase` rounds $t / T$ down.

    Example:
        ```python
        opt = eqopt.SGD(eqopt.schedules.InverseTimeDecay(0.1, 1000, 0.5)).init(model)
        ```
    """

    init_value: Hyper = required_hyper()
    decay_steps: Hyper = required_hyper(at_least=1, integer=True)
    decay_rate: Hyper = required_hyper(at_least=0)
    staircase: bool = option(False)

    def _value(self, step: Array) -> Array:
        periods = curves.periods(step, self.decay_steps, self.staircase, self.decay_rate.dtype)
        return self.init_value / (1 + self.decay_rate * periods)

    def _levels(self) -> tuple[Any, ...]:
        return (self.init_value,)


class CosineDecay(_AbstractFormula):
    r"""Half a cosine wave that reaches `end_value` at `decay_steps` and stays there.

    $$v_t = v_\text{end} + (v_0 - v_\text{end}) \frac{1 + \cos(\pi \min(t, T) / T)}{2}$$

    `end_value` is the final value itself, whereas optax's `alpha` is a fraction of the initial
    value. `exponent` raises the fraction in the formula to a power.

    Example:
        ```python
        opt = eqopt.Adam(eqopt.schedules.CosineDecay(1e-3, 10_000)).init(model)
        ```
    """

    init_value: Hyper = required_hyper()
    decay_steps: Hyper = required_hyper(at_least=0, integer=True)
    end_value: Hyper = hyper(0.0)
    _: KW_ONLY
    exponent: OptionalHyper = hyper(None, above=0)

    def _value(self, step: Array) -> Array:
        return curves.cosine(self.init_value, self.end_value, step, self.decay_steps, self.exponent)

    def _levels(self) -> tuple[Any, ...]:
        return self.init_value, self.end_value


class WarmupCosine(_AbstractFormula):
    """A linear warm-up from 0 to the peak, then a cosine decay to `end_value` at `total_steps`.

    The total includes the warm-up. `exponent` is as for `CosineDecay`.

    Example:
        ```python
        schedule = eqopt.schedules.WarmupCosine(1e-3, warmup_steps=500, total_steps=10_000)
        opt = eqopt.AdamW(schedule).init(model)
        ```
    """

    peak_value: Hyper = required_hyper()
    warmup_steps: Hyper = required_hyper(at_least=0, integer=True)
    total_steps: Hyper = required_hyper(at_least=1, integer=True)
    end_value: Hyper = hyper(0.0)
    _: KW_ONLY
    exponent: OptionalHyper = hyper(None, above=0)

    def _check_together(self) -> None:
        arguments.check_within_total(self, "warmup_steps")

    def _value(self, step: Array) -> Array:
        peak, warmup = self.peak_value, self.warmup_steps
        length = self.total_steps - warmup
        fall = curves.cosine(peak, self.end_value, step - warmup, length, self.exponent)
        return jnp.where(step <= warmup, curves.line(0.0, peak, step, warmup), fall)

    def _levels(self) -> tuple[Any, ...]:
        return self.peak_value, self.end_value, *arguments.warmup_levels(self.warmup_steps)


class WarmupStableDecay(_AbstractFormula):
    """A linear warm-up from 0, a plateau, and a linear decay to `end_value` at `total_steps`.

    The last `decay_steps` of the total are the decay. Nothing before them depends on the
    total, so a run can be extended from any checkpoint on the plateau.

    Hägele et al., [Scaling laws and compute-optimal training beyond fixed training
    durations](https://arxiv.org/abs/2405.18392), 2024.

    Example:
        ```python
        schedule = eqopt.schedules.WarmupStableDecay(1e-3, 500, 10_000, decay_steps=2000)
        opt = eqopt.AdamW(schedule).init(model)
        ```
    """

    peak_value: Hyper = required_hyper()
    warmup_steps: Hyper = required_hyper(at_least=0, integer=True)
    total_steps: Hyper = required_hyper(at_least=1, integer=True)
    decay_steps: Hyper = required_hyper(at_least=0, integer=True)
    end_value: Hyper = hyper(0.0)

    def _check_together(self) -> None:
        arguments.check_within_total(self, "warmup_steps", "decay_steps")

    def _value(self, step: Array) -> Array:
        peak, warmup = self.peak_value, self.warmup_steps
        plateau_end = self.total_steps - self.decay_steps
        fall = curves.line(peak, self.end_value, step - plateau_end, self.decay_steps)
        return jnp.where(step <= warmup, curves.line(0.0, peak, step, warmup), fall)

    def _levels(self) -> tuple[Any, ...]:
        return self.peak_value, self.end_value, *arguments.warmup_levels(self.warmup_steps)


class OneCycle(_AbstractFormula):
    """A cosine to the peak at `warmup_steps`, then another to `end_value` at `total_steps`.

    The defaults are those of `optax.cosine_onecycle_schedule`. A "peak" below the two
    ends gives the matching cycle for momentum.

    Smith and Topin, [Super-convergence](https://arxiv.org/abs/1708.07120), 2017.

    Attributes:
        warmup_steps: 30% of `total_steps` by default, rounded down.
        init_value: `peak_value / 25` by default.
        end_value: `peak_value / 250_000` by default.

    Example:
        ```python
        schedule = eqopt.schedules.OneCycle(0.1, 10_000)
        momentum = eqopt.schedules.OneCycle(0.85, 10_000, init_value=0.95, end_value=0.95)
        opt = eqopt.SGD(schedule, momentum=momentum).init(model)
        ```
    """

    peak_value: Hyper = required_hyper()
    total_steps: Hyper = required_hyper(at_least=1, integer=True)
    _: KW_ONLY
    warmup_steps: OptionalHyper = hyper(None, at_least=0, integer=True)
    init_value: OptionalHyper = hyper(None)
    end_value: OptionalHyper = hyper(None)

    def _check_together(self) -> None:
        if self.warmup_steps is not None:
            arguments.check_within_total(self, "warmup_steps")

    def _value(self, step: Array) -> Array:
        peak, total, warmup = self.peak_value, self.total_steps, self.warmup_steps
        if warmup is None:
            warmup = total // 10 * 3 + total % 10 * 3 // 10  # 3 * total could overflow
        start = peak / 25 if self.init_value is None else self.init_value
        end = peak / 250_000 if self.end_value is None else self.end_value
        fall = curves.cosine(peak, end, step - warmup, total - warmup)
        return jnp.where(step <= warmup, curves.cosine(start, peak, step, warmup), fall)

    def _levels(self) -> tuple[Any, ...]:
        return tuple(x for x in (self.peak_value, self.init_value, self.end_value) if x is not None)


class CosineRestarts(_AbstractFormula):
    r"""Cosine decays toward `end_value`, one after another without end.

    $$v = v_\text{end} + r^k (v_0 - v_\text{end}) \frac{1 + \cos(\pi s / (m^k T))}{2}$$

    That is step $s$ of cycle $k$, both counted from 0.

    Loshchilov and Hutter, [SGDR: Stochastic gradient descent with warm
    restarts](https://arxiv.org/abs/1608.03983), 2017.

    Attributes:
        decay_steps: $T$, the length of the first cycle.
        length_factor: $m$, a whole number. Each cycle is this many times as long as the last.
        decay_rate: $r$. Each cycle is this many times as high as the last.
        exponent: As for `CosineDecay`.

    Example:
        ```python
        schedule = eqopt.schedules.CosineRestarts(0.1, 1000, length_factor=2)
        opt = eqopt.SGD(schedule, momentum=0.9).init(model)
        ```
    """

    init_value: Hyper = required_hyper()
    decay_steps: Hyper = required_hyper(at_least=1, integer=True)
    end_value: Hyper = hyper(0.0)
    _: KW_ONLY
    length_factor: Hyper = hyper(1, at_least=1, integer=True)
    decay_rate: Hyper = hyper(1.0, above=0, at_most=1)
    exponent: OptionalHyper = hyper(None, above=0)

    def _value(self, step: Array) -> Array:
        dtype, first, factor = self.init_value.dtype, self.decay_steps, self.length_factor
        cycle, start = curves.cycle_and_start(step // first, factor)
        done = (step - start * first).astype(dtype)
        # As a float, because the last cycle can end beyond the largest integer.
        length = first.astype(dtype) * ((factor - 1).astype(dtype) * start.astype(dtype) + 1)
        height = self.decay_rate ** cycle.astype(dtype)
        peak = height * self.init_value + (1 - height) * self.end_value
        return curves.cosine(peak, self.end_value, done, length, self.exponent)

    def _levels(self) -> tuple[Any, ...]:
        return self.init_value, self.end_value


class PiecewiseConstant(_AbstractFormula):
    """`values[0]` up to and including step `boundaries[0]`, then `values[1]`, and so on.

    At a boundary the earlier value still holds, as in `jax.example_libraries` and
    TensorFlow. `Join` switches a step sooner, as optax does.

    Example:
        ```python
        schedule = eqopt.schedules.PiecewiseConstant([3000, 6000], [0.1, 0.01, 0.001])
        opt = eqopt.SGD(schedule).init(model)
        ```
    """

    boundaries: tuple[Any, ...]
    values: tuple[Any, ...]

    def __init__(self, boundaries: Iterable[ArrayLike], values: Iterable[ArrayLike]):
        self.boundaries = arguments.numbers(label_of(self, "boundaries"), boundaries, _BOUNDARY)
        self.values = arguments.numbers(label_of(self, "values"), values, _VALUE)

    def _check_together(self) -> None:
        arguments.check_boundaries(self, "values")

    def _value(self, step: Array) -> Array:
        value = self.values[0] * jnp.ones_like(step, self.values[0].dtype)
        for boundary, later in zip(self.boundaries, self.values[1:], strict=True):
            value = jnp.where(step > boundary, later, value)
        return value

    def _levels(self) -> tuple[Any, ...]:
        return self.values


class Join(_AbstractFormula):
    """Several schedules in turn. Each starts at its boundary, from its own step 0.

    Args:
        schedules: Schedules, numbers or plain functions of the step.
        boundaries: The step at which each schedule after the first begins.

    Example:
        ```python
        from eqopt.schedules import ExponentialDecay, Join, Linear

        warmup = Linear(0.0, decay_steps=500, end_value=1e-3)
        phases = [warmup, 1e-3, ExponentialDecay(1e-3, 1000, 0.5)]
        opt = eqopt.Adam(Join(phases, boundaries=[500, 5000])).init(model)
        ```
    """

    schedules: tuple[Any, ...]
    boundaries: tuple[Any, ...]

    def __init__(self, schedules: Iterable[HyperLike], boundaries: Iterable[ArrayLike]):
        phases = arguments.sequence(label_of(self, "schedules"), schedules, _VALUE)
        self.schedules = tuple(x if callable(x) else Constant(x) for x in phases)
        self.boundaries = arguments.numbers(label_of(self, "boundaries"), boundaries, _BOUNDARY)

    def _check_together(self) -> None:
        arguments.check_boundaries(self, "schedules")

    def _value(self, step: Array) -> Array:
        # No schedule is given a step outside its phase, where a NaN would spoil the derivatives.
        held = [jnp.where(step < end, step, end - 1) for end in self.boundaries] + [step]
        values = [
            self._phase_value(index, jnp.maximum(held[index] - start, 0))
            for index, start in enumerate((0, *self.boundaries))
        ]
        dtype = widest_real_dtype(x.dtype for x in values)
        value = values[0].astype(dtype)
        for boundary, later in zip(self.boundaries, values[1:], strict=True):
            value = jnp.where(step >= boundary, later.astype(dtype), value)
        return value

    def _phase_value(self, index: int, step: Array) -> Array:
        label = label_of(self, f"schedules[{index}]")
        schedule = self.schedules[index]

        def value(step: Array) -> Any:
            return _VALUE.evaluate(label, schedule, step)

        if isinstance(schedule, _AbstractFormula):
            return value(step)
        return jnp.vectorize(value)(step)  # a user's schedule may take only a scalar

    def _levels(self) -> tuple[Any, ...]:
        known = [x for x in self.schedules if isinstance(x, AbstractSchedule)]
        return tuple(level for schedule in known for level in schedule._levels())
