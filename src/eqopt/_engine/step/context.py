"""The engine's `Context`, which carries one step down through a stack."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..._devices import collectives
from ..._math import (
    Count,
    Flag,
    Named,
    Scalar,
    all_finite,
    increment,
    is_traced,
    run_if,
    times,
    widened,
    widest_real_dtype,
)
from ..._math.bounds import Bounds
from ..._model.parameter import Parameter
from ..._model.paths import Flat, Structure
from ..._protocol.component import AnyComponent, Component, Outcome, setup_of
from ..._protocol.context import Formula
from ..._protocol.fields import altered
from ..._protocol.hooks import overrides, promises
from ..._protocol.leaf import Leaf
from ..._protocol.nesting import children, having, tags_of
from ..._protocol.settings import Kind, kind_of, scheduled
from ..._state.plan import decode, encode
from .. import weights
from ..leaves import leaf_of
from .loop import for_each_parameter
from .loss_context import LossContext
from .returns import StateChange, checked_arrays


def mixed_dtypes() -> Any:
    """Allow standard dtype promotion in a hook, which sees parameters of all dtypes at once."""
    return jax.numpy_dtype_promotion("standard")


@dataclasses.dataclass(frozen=True)
class StepContext(LossContext):
    """The `ctx` of one component in one step. `Context` documents the methods that hooks use.

    Attributes:
        schedule_step: The count at which the component's schedules are evaluated. For a transform,
            that is the count of the optimizer around it.
        structure: The structure of the user's model.
        grads: The gradients that the hook received.
        update_number: The number of the current update, from 1. It is `None` outside `_advance`.
        common_rate: A factor for all learning rates.
        initialise: Implements `ctx.init`, during `init`.
        state_changes: What `ctx.run` and `ctx.map` have returned, to check that the hook keeps it.
    """

    schedule_step: Count
    structure: Structure | None = None
    _: dataclasses.KW_ONLY
    grads: Named = dataclasses.field(default_factory=dict)
    update_number: Any = None
    common_rate: Scalar | None = None
    initialise: Callable[..., Any] | None = None
    state_changes: list[StateChange] = dataclasses.field(default_factory=list)

    def for_hook(self, component: Component, **changes: Any) -> Self:
        """The context for a hook of this component, or of one inside it."""
        changes = {"update_number": None, "state_changes": [], "when": True} | changes
        step = self._step_of(component)
        return dataclasses.replace(self, component=component, schedule_step=step, **changes)

    def for_update(self, component: Component, grads: Named, params: Named | None) -> Self:
        """The context in which a component within this one applies a gradient."""
        setup = setup_of(component)
        ctx = self.for_hook(
            component,
            grads=setup.pick(grads),
            params=None if params is None else setup.pick(params),
            update_number=increment(component.count),
        )
        if overrides(component, "rate_factors"):
            with mixed_dtypes():
                ctx = ctx._with_rates(ctx.scheduled(component).rate_factors(setup.trainable))
        if overrides(component, "replica_axes"):
            ctx = dataclasses.replace(ctx, replicas=component.replica_axes())
        if ctx.objective is not None and ctx.objective.advice is not None:
            advice = ctx.objective.advice.on_the_current_mesh()
            bounds = {**advice.bounds, **ctx.bounds}
            ctx = dataclasses.replace(ctx, bounds=bounds, units=advice.units)
        if ctx.objective is not None and {"searches", "loss"} <= tags_of(component):
            # A line search evaluates the loss in several places, which can share one trace.
            is_tracing = is_traced((ctx.loss_value, ctx.params, component))
            if is_tracing:
                ctx = dataclasses.replace(ctx, objective=ctx.objective.traced_once())
        return ctx

    def run(
        self,
        inner: Any,
        grads: Named,
        params: Named,
        when: Flag = True,
        *,
        value: Scalar | None = None,
        weight: Scalar | None = None,
        rates: Scalar | Named | None = None,
        bounds: Bounds | None = None,
        shards: tuple[Hashable, ...] | None = None,
    ) -> tuple[Named, Any, Flag]:
        given = {"weight": weight, "bounds": bounds, "shards": shards}
        changes: dict[str, Any] = {key: x for key, x in given.items() if x is not None}
        if value is None:
            self._check_inputs_of_search(inner, grads, params)
        else:
            changes |= {"loss_value": widened(value), "loss_grads": grads}
        ctx = dataclasses.replace(self._with_rates(rates), **changes)

        if when is True:
            outcome = inner._advance(ctx.for_update(inner, grads, params))
        elif is_traced(when) and _skips_itself(inner):
            own = ctx.for_update(inner, grads, params)
            outcome = inner._advance(dataclasses.replace(own, when=when))
        else:
            outcome = ctx._advance_if(when, inner, grads, params)
        if outcome.component is not inner:
            self.state_changes.append(StateChange(inner, outcome.component, outcome.applied))
        return outcome

    def map(
        self, part: Any, formula: Formula, *inputs: Any, when: Flag = True
    ) -> tuple[Named, Any]:
        if hasattr(formula, "__func__"):
            raise TypeError(
                "ctx.map takes a method from the class. Write MyWrapper.method, not self.method."
            )
        first, *others = inputs

        def update(carry: tuple) -> tuple:
            arrays, state = carry
            count = self._count_of(part)
            return for_each_parameter(altered(part, state=state), formula, (arrays, *others), count)

        arrays, state = run_if(when, update, (setup_of(part).pick(first), part.state))
        pairs = zip(jax.tree.leaves(state), jax.tree.leaves(part.state), strict=True)
        if when is True and any(new is not old for new, old in pairs):
            self.state_changes.append(StateChange(part.state, state, True))
        return arrays, altered(part, state=state)

    def slot(self, part: Any, slot: str) -> Named:
        setup, found = setup_of(part), {}
        for name, slots in setup.plan.unpacked(part.state).items():
            if slot in slots:
                found[name] = decode(slots[slot], setup.specs[name][slot])
        return found

    def with_slots(self, part: Any, **slots: Named) -> Any:
        setup = setup_of(part)
        held = setup.plan.unpacked(part.state)
        for slot, arrays in slots.items():
            for name, array in arrays.items():
                spec, salt = setup.specs[name].get(slot), None
                if spec is None:
                    raise TypeError(f"{type(part).__name__} has no slot {slot} for {name}.")
                if spec.codec:
                    salt = setup.salt(self._count_of(part), f"{slot}/{name}")
                held[name][slot] = encode(array, spec, salt)
        return altered(part, state=setup.plan.packed(held))

    def leaf(self, part: Any, name: str) -> Leaf:
        count, joined = self._count_of(part), setup_of(part).joined_at(name)
        return leaf_of(part, name, count if joined is None else count - joined)

    def norm(self, named: Named) -> Scalar:
        return collectives.norm_across(named, self.params or {}, self.shards)

    def all_finite(self, arrays: Iterable[Array]) -> Flag:
        return collectives.everywhere(all_finite(arrays), self.shards)

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return setup_of(self.component).parameters

    def scheduled(self, inner: Any) -> Any:
        now = scheduled_at(inner, self._step_of(inner))
        learning_rate = vars(now).get("learning_rate")
        if kind_of(inner) is not Kind.RULE or self.common_rate is None or learning_rate is None:
            return now
        return altered(now, learning_rate=times(self.common_rate, learning_rate))

    def rounded(
        self, params: Named, how: Literal["nearest", "stochastic", "kept"] = "nearest"
    ) -> Named:
        setup = setup_of(self.component)
        if how == "stochastic":
            return {
                name: weights.randomly_rounded(self.component, name, x, "uphill/").astype(x.dtype)
                for name, x in params.items()
            }
        if how == "kept" and weights.compensated(setup):
            return params
        return weights.visible_params(setup.layout, params)

    def constrain(self, inner: Any, params: Named) -> Named:
        for child in children(inner).values():
            params = self.constrain(child, params)
        if not overrides(inner, "constrain"):
            return params
        return params | self._call_on_weights(inner, "constrain", params)

    def evaluate(self, inner: Any, params: Named) -> Named:
        for child in children(inner).values():
            params = self.evaluate(child, params)
        if "averages" not in tags_of(inner):
            return params
        return params | self._call_on_weights(inner, "evaluate", params)

    def as_model(self, named: Mapping[str, Any]) -> PyTree:
        assert self.structure is not None
        return setup_of(self.component).layout.as_tree(self.structure, named)

    def as_named(self, tree: PyTree) -> Named:
        layout = setup_of(self.component).layout
        return layout.pick(layout.read(Flat(tree)))

    def init(self, inner: Any, names: Collection[str]) -> Any:
        if self.initialise is None:
            raise TypeError("ctx.init belongs in a start hook.")
        return self.initialise(inner, names)

    def _advance_if(self, flag: Flag, inner: Component, grads: Named, params: Named) -> Outcome:
        """StateChange `inner` only if `flag` is set. Every skipped step is skipped here."""
        is_transform = kind_of(inner) is Kind.TRANSFORM

        def advance(before: Outcome) -> Outcome:
            # The arrays that it replaces must come through `before`, to be updated in place.
            if is_transform:
                ctx = self.for_update(before.component, before.arrays, params)
            else:
                ctx = self.for_update(before.component, grads, before.arrays)
            after = before.component._advance(ctx)
            return after._replace(applied=jnp.asarray(after.applied, bool))

        unchanged = setup_of(inner).pick(grads if is_transform else params)
        # A guard seldom skips a step, but a wrapper that accumulates skips most of them.
        is_usual = "guards" in self.component.traits and "accumulates" not in self.component.traits
        skipped = Outcome(unchanged, inner, jnp.array(False))
        return run_if(flag, advance, skipped, is_usual=is_usual)

    def _call_on_weights(self, component: Component, hook: str, params: Named) -> Named:
        own = setup_of(component).pick(params)
        now = scheduled_at(component, component.count)
        with mixed_dtypes():
            returned = getattr(now, hook)(own, self.for_hook(component))
        return checked_arrays(component, hook, returned, own)

    def _with_rates(self, factors: Scalar | Named | None) -> Self:
        """The context with further factors for the learning rate."""
        if factors is None:
            return self
        if isinstance(factors, Mapping):
            rates = dict(self.rates)
            for name, factor in factors.items():
                rates[name] = factor * rates[name] if name in rates else factor
            return dataclasses.replace(self, rates=rates)
        common = widened(factors)
        if self.common_rate is not None:
            common = times(self.common_rate, common)
        return dataclasses.replace(self, common_rate=common)

    def _step_of(self, component: Component) -> Count:
        return self.schedule_step if kind_of(component) is Kind.TRANSFORM else component.count

    def _count_of(self, component: Component) -> Count:
        return component.count if self.update_number is None else self.update_number

    def _check_inputs_of_search(self, inner: Component, grads: Named, params: Named) -> None:
        searches = having(inner, "searches")
        if searches and not (_is_part_of(grads, self.grads) and _is_part_of(params, self.params)):
            raise TypeError(
                f"{type(self.component).__name__} hands {type(searches[0]).__name__} other "
                "gradients or parameters than it took, so a line search would start from the wrong "
                "loss. If they belong together, pass their loss too: ctx.run(..., value=loss)."
            )


def scheduled_at(component: AnyComponent, step: Count) -> AnyComponent:
    """A copy with its schedules evaluated, in the precision of its widest parameter."""
    dtypes = {parameter.dtype for parameter in setup_of(component).trainable.values()}
    return scheduled(component, step, widest_real_dtype(dtypes))


def _skips_itself(component: Component) -> bool:
    """Only a wrapper can: the engine advances the count of a rule or transform that it runs."""
    return kind_of(component) is Kind.WRAPPER and promises(component, "skips_itself")


def _is_part_of(arrays: Named, others: Named | None) -> bool:
    return others is not None and all(x is others.get(name) for name, x in arrays.items())
