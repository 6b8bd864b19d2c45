"""What the engine lends a part while one of its hooks runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._math import (
    Count,
    Flag,
    Named,
    Scalar,
    all_finite,
    collectives,
    noise,
    run_if,
    times,
    widened,
)
from .._model.layout import Param
from .._model.paths import Flat, Structure
from .._state.plan import decode, encode
from . import phases, weights
from .fields import altered
from .formula import Formula
from .leaf import Leaf, describe, seed_of
from .objective import Objective
from .returns import Run
from .stack import having
from .walk import Walk

if TYPE_CHECKING:
    from .part import AnyPart, Part


@dataclasses.dataclass(frozen=True)
class Context:
    """The `ctx` that hooks receive. Only the engine makes one.

    Its dicts go by parameter name, and hold arrays of at least float32.

    Attributes:
        weight: What `step` was given as `weight=`, or `None`.
        rates: The factors that outer parts put on single parameters' learning rates.
        bounds: The `(lower, upper)` arrays that an outer part asks a solver to stay within,
            for the parameters that have any.
        shards: The named axes over which `Distributed` says that the parameters are split.
    """

    _part: Part
    _step: Count  # what schedules see
    _structure: Structure | None = None
    _: dataclasses.KW_ONLY
    weight: Scalar | None = None
    rates: Named = dataclasses.field(default_factory=dict)
    bounds: Mapping[str, tuple[Array, Array]] = dataclasses.field(default_factory=dict)
    shards: tuple[Hashable, ...] = ()
    _rate: Scalar | None = None  # a factor on all learning rates
    _value: Scalar | None = None
    _objective: Objective | None = None
    _true_grads: Named | None = None  # those of the loss, whatever a wrapper has made of them
    _inputs: tuple[Named, Any] = ({}, {})  # the gradients and parameters that the hook took
    _number: Count | None = None  # of the update under way, if it is not yet counted
    _init: Callable | None = None
    _runs: list[Run] = dataclasses.field(default_factory=list)

    def run(
        self,
        inner: AnyPart,
        grads: Named,
        params: Named,
        when: Flag = True,
        *,
        value: Scalar | None = None,
        weight: Scalar | None = None,
        rates: Scalar | Named | None = None,
        bounds: Mapping[str, tuple[Array, Array]] | None = None,
        shards: tuple[Hashable, ...] | None = None,
    ) -> tuple[Named, AnyPart, Flag]:
        """Run a part within: its new parameters, itself, and whether it made an update.

        A transform gives gradients in place of parameters. A part that has only some of
        the parameters takes and returns those.

        Args:
            inner: The part.
            grads: Its gradients.
            params: Its parameters.
            when: If false, nothing runs and nothing changes.
            value: The loss that `grads` belong to, if it is not this part's.
            weight: Likewise their weight.
            rates: A factor on every learning rate within, or a dict of arrays by name, each
                with its parameter's rank.
            bounds: What parts within see as `ctx.bounds`.
            shards: What they see as `ctx.shards`.
        """
        changes: dict[str, Any] = {"weight": weight, "bounds": bounds, "shards": shards}
        changes = {key: x for key, x in changes.items() if x is not None}
        if value is not None:
            changes |= {"_value": widened(value), "_true_grads": grads}
        else:
            self._check_inputs_of_search(inner, grads, params)
        if isinstance(rates, Mapping):
            rates = {n: x * self.rates[n] if n in self.rates else x for n, x in rates.items()}
            changes["rates"] = self.rates | rates
        elif rates is not None:
            rate = widened(rates)
            changes["_rate"] = rate if self._rate is None else times(self._rate, rate)
        result = phases.advance_if(when, inner, grads, params, dataclasses.replace(self, **changes))
        if result[1] is not inner:
            self._runs.append(Run(inner, *result[1:]))
        return result

    def map(
        self, part: AnyPart, formula: Formula, *inputs: Any, when: Flag = True
    ) -> tuple[Named, AnyPart]:
        """Call `formula(part, *inputs, state, leaf) -> (array, state)` for each parameter.

        Args:
            part: The part whose slots and hyperparameters the formula gets.
            formula: An unbound method. Its array is shaped like its first input.
            *inputs: Dicts by name, or scalars that are common to all parameters.
            when: If false, the first input and `part` come back as they are.
        """
        if hasattr(formula, "__func__"):
            raise TypeError("ctx.map takes a method from the class, as in Smooth.blend, not self.")

        def body(carry: tuple) -> tuple:
            walk = Walk(altered(part, state=carry[1]), formula, self._count_of(part))
            return walk.over(carry[0], *inputs[1:])

        results, state = run_if(when, body, (part._layout.pick(inputs[0]), part.state))
        leaves = jax.tree.leaves(state), jax.tree.leaves(part.state)
        if when is True and any(new is not old for new, old in zip(*leaves, strict=True)):
            self._runs.append(Run(part.state, state, True))
        return results, altered(part, state=state)

    def slot(self, part: Part, slot: str) -> Named:
        """One of a part's slots, unpacked and decompressed, for the parameters that have it."""
        plan = part._plan
        held = plan.unpacked(part.state).items()
        return {name: decode(x[slot], plan.specs[name][slot]) for name, x in held if slot in x}

    def with_slots(self, part: AnyPart, **slots: Named) -> AnyPart:
        """A copy of `part` that holds new values in these slots."""
        plan, count = part._plan, self._count_of(part)
        held = plan.unpacked(part.state)
        for slot, named in slots.items():
            for name, x in named.items():
                if (spec := plan.specs[name].get(slot)) is None:
                    raise TypeError(f"{type(part).__name__} has no slot {slot} for {name}.")
                label = f"{slot}/{name}"
                salt = noise.salt(plan.storage.seed, count, label) if spec.held_as else None
                held[name][slot] = encode(x, spec, salt)
        return altered(part, state=plan.packed(held))

    def leaf(self, part: Part, name: str) -> Leaf:
        """What `part`'s formulas are told about one parameter."""
        count = self._count_of(part)
        if name in part._plan.cohorts:
            count = count - part._joined[part._plan.cohorts[name]]
        return describe(part, name, count, seed_of(part, name))

    def norm(self, named: Named) -> Scalar:
        """The joint norm of arrays by name, across `shards` too."""
        return collectives.norm_across(named, self._inputs[1] or {}, self.shards)

    def all_finite(self, arrays: Iterable[Array]) -> Flag:
        """Whether there is no inf or NaN, on any of the `shards`."""
        return collectives.everywhere(all_finite(arrays), self.shards)

    @property
    def parameters(self) -> Mapping[str, Param]:
        """All the model's parameters, each with `shape`, `dtype`, `role`, `axes` and `frozen`."""
        return self._part._layout.params

    def scheduled(self, inner: AnyPart) -> AnyPart:
        """A part within, with the hyperparameters that it would run with now."""
        return phases.as_it_runs(inner, self)

    @property
    def value(self) -> Scalar:
        """The loss that the gradients belong to. It needs `needs = ("value",)`."""
        self._require("value", "loss", "residuals")
        assert self._value is not None
        return self._value

    def loss(self, params: Named) -> Scalar:
        """The loss at other parameters. It needs `needs = ("loss",)`."""
        return self._objective_for("loss", "residuals").value(params)

    def value_and_grad(
        self, params: Named | None = None, *, known: tuple[Scalar, Named] | None = None
    ) -> tuple[Scalar, Named]:
        """The loss and its gradient at `params`, or else where this step began.

        Args:
            params: Where to evaluate them.
            known: The pair, if a search has found it behind `stop_gradient`. It gets its
                derivatives back, and the loss runs only if somebody asks for those.
        """
        objective = self._objective_for("loss", "residuals")
        if params is None:
            return self.value, self._true_grads or {}
        if known is None:
            return objective.value_and_grad(params)
        return objective.with_derivatives(known, params)

    def hvp(self, vector: Named) -> Named:
        """The Hessian of the loss in this part's parameters, times `vector`. It needs `"hvp"`."""
        objective, params = self._objective_for("hvp", "loss"), self._inputs[1]
        vector = {name: jnp.asarray(vector[name], x.dtype) for name, x in params.items()}
        return jax.jvp(lambda x: objective.value_and_grad(x)[1], (params,), (vector,))[1]

    def residuals(self, params: Named) -> PyTree:
        """The residuals of a `LeastSquares` loss. It needs `needs = ("residuals",)`."""
        return self._objective_for("residuals").residuals(params)

    @property
    def loss_scale(self) -> Scalar | None:
        """What to multiply the loss by before differentiating it oneself, under `LossScale`."""
        return None if self._objective is None else self._objective.scale

    def rounded(
        self, params: Named, how: Literal["nearest", "stochastic", "kept"] = "nearest"
    ) -> Named:
        """`params` with only the bits that half-precision weights can hold.

        `"kept"` leaves the bits that compensated rounding would keep beside them.
        """
        if how == "stochastic":
            rounded = weights.randomly_rounded(self._part, params, purpose="uphill/")
            return {name: x.astype(params[name].dtype) for name, x in rounded.items()}
        if how == "kept" and weights.compensated(self._part):
            return params
        return weights.visible_params(self._part._layout, params)

    def constrain(self, inner: Part, params: Named) -> Named:
        """`params` within the constraints that `inner` and the parts in it promise."""
        return phases.through("constrain", inner, params, self)

    def evaluate(self, inner: Part, params: Named) -> Named:
        """The weights that `inner` would have one evaluate with."""
        return phases.through("evaluate", inner, params, self)

    def as_model(self, named: Mapping[str, Any]) -> PyTree:
        """`named` in the shape of the model, with `None` elsewhere, for a user's function."""
        assert self._structure is not None
        return self._part._layout.as_tree(self._structure, named)

    def as_named(self, tree: PyTree) -> Named:
        """Undo `as_model`."""
        return self._part._layout.pick(self._part._layout.read(Flat(tree)))

    def init(self, inner: AnyPart, names: Collection[str]) -> AnyPart:
        """In a `start` hook: a part within, initialised for some of the parameters only."""
        if self._init is None:
            raise TypeError("ctx.init belongs in a start hook.")
        return self._init(inner, names)

    def _count_of(self, part: Part) -> Count:
        return part.count if self._number is None else self._number

    def _require(self, *needs: str) -> None:
        if not having(self._part, *needs):
            raise TypeError(f'{type(self._part).__name__} must declare needs = ("{needs[0]}",).')

    def _objective_for(self, *needs: str) -> Objective:
        self._require(*needs)
        assert self._objective is not None
        return self._objective

    def _check_inputs_of_search(self, inner: Part, *inputs: Named) -> None:
        pairs = zip(inputs, self._inputs, strict=True)
        if (searches := having(inner, "searches")) and any(
            x is not old.get(name) for new, old in pairs for name, x in new.items()
        ):
            raise TypeError(
                f"{type(self._part).__name__} hands {type(searches[0]).__name__} other gradients "
                "or parameters than it took, which a search of the loss cannot use. If they "
                "belong together, pass their loss too: ctx.run(..., value=loss)."
            )
