"""Whole-tree rules, wrappers and typed state, as a user writes them."""

import functools
import gc
import weakref
from typing import NotRequired, TypedDict

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import Array, Float, Inexact

import eqopt
from eqopt import SGD, Storage
from tests.support import assert_close, assert_same_bits

ONE = jnp.array(1.0)


class Polyak(eqopt.AbstractTreeRule):
    learning_rate: eqopt.Hyper = eqopt.hyper(1.0, at_least=0)
    needs = ("value",)

    def apply(self, grads, params, ctx):
        rate = jnp.minimum(self.learning_rate, ctx.value / eqopt.tree.vdot(grads, grads))
        return {name: p - rate * grads[name] for name, p in params.items()}, self


class Smooth(eqopt.AbstractWrapper):
    decay: eqopt.Hyper = eqopt.hyper(0.5, at_least=0, below=1)
    calls: jax.Array = eqopt.tracked(0)

    def init_leaf(self, param, leaf):
        return {"velocity": jnp.zeros_like(param)}

    def blend(self, moved, param, state, leaf):
        velocity = self.decay * state["velocity"] + (1 - self.decay) * (moved - param)
        return param + velocity, {"velocity": velocity}

    def apply(self, grads, params, ctx):
        moved, inner, applied = ctx.run(self.inner, grads, params)
        params, opt = ctx.map(self, Smooth.blend, moved, params, when=applied)
        return params, opt.evolve(inner=inner, calls=self.calls + 1)


class Newton(eqopt.AbstractTreeRule):
    """Exact where the Hessian is diagonal."""

    needs = ("hvp",)

    def apply(self, grads, params, ctx):
        curvature = ctx.hvp(jax.tree.map(jnp.ones_like, params))
        return {name: p - grads[name] / curvature[name] for name, p in params.items()}, self


def rule(init, step, state=None, **members):
    """A rule's class from its two functions."""
    base = eqopt.AbstractRule if state is None else eqopt.AbstractRule[state]

    class Rule(base):
        learning_rate: eqopt.Hyper = eqopt.hyper(1.0)
        exact_slots = members.get("exact_slots", ())

        def init_leaf(self, param, leaf):
            return init(param)

        def step_leaf(self, grad, param, state, leaf):
            return step(param, state, leaf)

    return Rule()


def test_a_rule_that_needs_the_value_nests_anywhere():
    plain = Polyak().init(ONE)
    assert plain.step(2 * ONE, ONE, value=1.0)[0] == 0.5
    assert plain.descend(jnp.square, ONE)[0] == 0.5
    with pytest.raises(TypeError, match="value=loss"):
        plain.step(ONE, ONE)

    stack = eqopt.MultiSteps(eqopt.Chain(eqopt.ClipByValue(4), eqopt.Groups(rest=Polyak())), 2)
    p, opt = ONE, eqopt.LossScale(stack, init_scale=8, backoff_factor=1).init(ONE)
    for grad, value in ((2.0, 1.0), (1.0, jnp.nan), (10.0, 3.0)):
        p, opt = opt.step(8 * grad * ONE, p, value=value)
    assert (p, opt.count, opt.metrics()["skipped"]) == (1 - 2 / 16 * 4, 1, 1)


def test_curvature_nests_anywhere_but_in_an_accumulation():
    params = {"a": ONE, "b": ONE}
    opt = eqopt.LossScale(eqopt.Groups(a=("a", Newton()), rest=SGD(0.0))).init(params)
    new, *_ = opt.descend(lambda p: 3 * (p["a"] - 5) ** 2 + p["a"] * p["b"] * 6, params)
    assert new == {"a": 4, "b": 1}
    with pytest.raises(TypeError, match="cannot go inside MultiSteps"):
        eqopt.MultiSteps(Newton(), 2)


def test_a_wrapper_keeps_its_state_its_schedule_and_its_count():
    template = Smooth(eqopt.MultiSteps(SGD(1.0), 2), eqopt.schedules.Constant(0.5))
    p, opt = ONE, template.init(ONE)
    for _ in range(4):
        p, opt = opt.step(ONE, p)
    assert (p, opt.count, opt.metrics()["calls"]) == (1 - 0.5 - 0.75, 2, 4)
    assert isinstance(opt.decay, eqopt.schedules.Constant)
    assert_same_bits(template.init(ONE).load_state_dict(opt.state_dict()), opt)
    assert_same_bits(template.init(ONE, carry=opt), opt)


def test_a_wrapper_that_moves_weights_keeps_constraints_and_refuses_owners():
    class Overshoot(eqopt.AbstractWrapper):
        def apply(self, grads, params, ctx):
            moved, inner, _ = ctx.run(self.inner, grads, params)
            return jax.tree.map(lambda a, b: 3 * a - 2 * b, moved, params), self.evolve(inner=inner)

    bounded = eqopt.Projected(SGD(0.5), eqopt.projections.NonNegative())
    assert Overshoot(bounded).init(ONE).step(ONE, ONE)[0] == 0
    with pytest.raises(TypeError, match="cannot go inside Overshoot"):
        Overshoot(eqopt.ScheduleFreeSGD())


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda self, params, inner: params, "must return a pair"),
        (lambda self, params, inner: (params, self), "dropped the state"),
        (lambda self, params, inner: ({}, self.evolve(inner=inner)), "params: expected shape"),
        (lambda self, params, inner: (params, self.evolve(iner=inner)), "no field iner"),
        (lambda self, params, inner: (params, self.evolve(inner=inner, calls=0.5)), "calls"),
    ],
)
def test_what_a_hook_returns_is_checked(result, message):
    class Faulty(eqopt.AbstractWrapper):
        calls: jax.Array = eqopt.tracked(0)

        def apply(self, grads, params, ctx):
            return result(self, *ctx.run(self.inner, grads, params)[:2])

    with pytest.raises(TypeError, match=message):
        Faulty(SGD(1.0)).init(ONE).step(ONE, ONE)


def test_private_tracked_state_is_any_tree_and_no_metric():
    class Remembers(eqopt.AbstractTreeRule):
        _first: dict = eqopt.tracked(None)

        def start(self, params, ctx):
            return self.evolve(_first={"rows": jnp.arange(3)})

        def apply(self, grads, params, ctx):
            return params, self

    opt = Remembers().init(ONE)
    assert (set(opt.state_dict()), set(opt.metrics())) == ({"count", "first.rows"}, {"count"})


def test_keys_differ_by_parameter_update_and_seed_but_not_by_packing():
    def noise(param, state, leaf):
        return jax.random.normal(leaf.key, param.shape), state

    template = rule(lambda p: {"unused": jnp.zeros_like(p)}, noise)
    params = {"a": jnp.zeros(2), "b": jnp.zeros(2)}
    first, opt = template.init(params).step(params, params)
    second, _ = opt.step(params, params)
    reseeded, _ = template.init(params, storage=Storage(seed=1)).step(params, params)
    assert len(set(np.ravel(jax.tree.leaves((first, second, reseeded))))) == 12
    packed = template.init(params, storage=Storage(pack=True)).load_state_dict(opt.state_dict())
    assert_same_bits(packed.step(params, params)[0], second)


class Factored(TypedDict):
    left: Float[Array, "rows rank"]
    right: NotRequired[Float[Array, "rank cols"]]
    mu: Inexact[Array, "*shape"]


FITTING = {"left": jnp.zeros((2, 5)), "right": jnp.zeros((5, 3)), "mu": jnp.zeros((2, 3))}
MATRIX = {"w": jnp.ones((2, 3))}


@pytest.mark.parametrize(
    ("slots", "message"),
    [
        (FITTING | {"mu": jnp.zeros(3)}, r"mu is declared as Inexact.*\*shape.*\(3,\)"),
        (FITTING | {"right": jnp.zeros((4, 3))}, r"right is declared as .*rank cols.*\(4, 3\)"),
        (FITTING | {"left": jnp.zeros((2, 5), int)}, "left is declared as Float.*int32"),
        (FITTING | {"nu": ONE}, "nu is not declared"),
        ({"left": FITTING["left"]}, "mu is declared as .* missing"),
    ],
)
def test_declared_state_is_enforced(slots, message):
    with pytest.raises(TypeError, match=f"(?s)^w: .*{message}"):
        rule(lambda _: slots, None, Factored).init(MATRIX)
    opt = rule(lambda _: FITTING, lambda p, *_: (p, slots), Factored).init(MATRIX)
    with pytest.raises(TypeError, match=f"w: {message}"):
        opt.step(MATRIX, MATRIX)


def test_every_built_in_with_slots_declares_them():
    classes = (getattr(eqopt, name) for name in eqopt.__all__ if not name.startswith("Abstract"))
    stateful = [
        cls
        for cls in classes
        if getattr(cls, "init_leaf", None) not in (None, eqopt.AbstractWrapper.init_leaf)
    ]
    assert len(stateful) > 40
    assert [cls for cls in stateful if cls._state_type is None] == []


def test_a_slot_named_remainder_is_refused_beside_remainders():
    template = rule(lambda p: {"remainder": jnp.zeros_like(p)}, None)
    template.init(ONE)
    with pytest.raises(TypeError, match="Rename the slot"):
        template.init(ONE.astype(jnp.bfloat16))


def test_a_misspelt_exact_slot():
    with pytest.raises(TypeError, match="exact_slots names mue"):
        rule(lambda _: FITTING, None, Factored, exact_slots=("mue",)).init(MATRIX)
    untyped = rule(lambda _: FITTING, None, exact_slots=("mue",))
    untyped.init(MATRIX)
    with pytest.raises(TypeError, match="exact_slots names mue"):
        untyped.init(MATRIX, storage=Storage("int8"))


def test_a_rule_reads_its_selectors_and_calls_a_rule_that_it_holds():
    class Graft(eqopt.AbstractRule):
        learning_rate: eqopt.Hyper = eqopt.hyper()
        donor: eqopt.AbstractRule = eqx.field(default_factory=lambda: SGD(1.0))
        spared: eqopt.Selector = eqopt.selector()

        def init_leaf(self, param, leaf):
            return self.donor.init_leaf(param, leaf)

        def step_leaf(self, grad, param, state, leaf):
            moved, state = self.donor.step_leaf(grad, param, state, leaf)
            return param if leaf.selected("spared") else moved, state

    params = {"a": ONE, "b": ONE}
    opt = Graft(1.0, eqopt.Adam(eqopt.schedules.Constant(0.25)), spared="b").init(params)
    assert_close(opt.step(params, params)[0], {"a": 0.75, "b": 1}, 1e-5)


def test_arguments_in_their_usual_forms():
    with pytest.raises(TypeError, match=r"'1e-3'.*must be a number"):
        eqopt.Adam("1e-3")
    params = {"a": ONE, "b": ONE}
    opt = SGD(0.5, momentum=0.5, nesterov=np.True_)
    opt = opt.init(params, frozen={"b"}, storage=Storage(state_dtype="float32"))
    assert opt.step(params, params)[0] == {"a": 0.25, "b": 1}


def constant(step, value):
    return value


def test_equal_partials_share_one_compilation():
    traces = []

    @jax.jit
    def step(opt):
        traces.append(None)
        return opt.step(ONE, ONE)[0]

    for value in (0.5, 0.5, 0.5, 0.25):
        assert step(SGD(functools.partial(constant, value=value)).init(ONE)) == 1 - value
    assert len(traces) == 2


def test_a_dropped_optimizer_frees_its_state():
    _, opt = eqopt.Adam(functools.partial(jnp.minimum, 1)).init(ONE).step(ONE, ONE)
    slot = weakref.ref(opt.state["mu"]["params"])
    del opt
    gc.collect()
    assert slot() is None


def test_a_typed_rule_may_have_an_apply_of_its_own():
    class Own(eqopt.SGD, eqopt.AbstractRule[Factored]):
        def apply(self):
            raise AssertionError

        def init_leaf(self, param, leaf):
            return FITTING

        def step_leaf(self, grad, param, state, leaf):
            return param - grad, state

    assert not Own(1.0).init(MATRIX).step(MATRIX, MATRIX)[0]["w"].any()
