import math
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import schedules
from tests.support import assert_close, assert_same_bits, mlp

ONE = np.ones(2, np.float32)


@pytest.mark.parametrize(
    "values",
    [
        {"learning_rate": -1},
        {"learning_rate": math.nan},
        {"learning_rate": math.inf},
        {"learning_rate": jnp.array(-1.0)},
        {"learning_rate": np.array([0.1, 0.2])},
        {"b1": 1},
        {"b2": 1.5},
        {"b2": 1 - 1e-10},
    ],
)
def test_out_of_range(values):
    (name,) = values
    with pytest.raises(ValueError, match=f"Adam's {name} must be"):
        eqopt.Adam(**{"learning_rate": 0.1} | values)
    with pytest.raises(ValueError, match=f"Adam's {name} must be"):
        eqopt.MultiSteps(eqopt.Adam(0.1), 2).init(ONE).replace(**values)


@pytest.mark.parametrize(
    "build",
    [
        lambda: eqopt.Adam("0.1"),
        lambda: eqopt.Adam(None),
        lambda: eqopt.Adam(True),
        lambda: eqopt.Adam(0.1, beta1=0.9),
        lambda: eqopt.Adam(0.1, 0.9),
        lambda: eqopt.Adam(0.1, nesterov="no"),
        lambda: eqopt.Adam(schedules.Constant),
        lambda: eqopt.SkipNonFinite(eqopt.Adam),
        lambda: eqopt.MultiSteps(eqopt.ClipByGlobalNorm(1), 2),
    ],
)
def test_wrong_types(build):
    with pytest.raises(TypeError):
        build()


def test_a_rule_must_declare_its_fields():
    class Undeclared(eqopt.SGD.__base__):
        learning_rate: eqopt.Hyper = eqopt.hyper()
        decay: float = 0.9
        init_leaf = step_leaf = None

    with pytest.raises(TypeError, match=r"decay with eqopt\.hyper"):
        Undeclared(0.1)


def test_integers_and_half_precision_values_become_float32():
    opt = eqopt.Adam(1, b1=0, b2=jnp.array(0.5, jnp.bfloat16)).init(ONE)
    assert all(
        x.dtype == jnp.float32 and not x.weak_type for x in (opt.learning_rate, opt.b1, opt.b2)
    )
    assert_close(opt.step(ONE, ONE)[0], 0 * ONE, 1e-6)


def test_new_and_replaced_values_do_not_retrace():
    traces = []

    @eqx.filter_jit
    def step(opt):
        traces.append(None)
        return opt.step(ONE, ONE)[0]

    opts = [eqopt.Adam(rate).init(ONE) for rate in (0.1, 0.1, 0.2)]
    opts += [opts[0].replace(learning_rate=x) for x in (1, np.float64(0.5), jnp.array(0.25))]
    assert_close([step(opt)[0] for opt in opts], [0.9, 0.9, 0.8, 0.0, 0.5, 0.75], 1e-5)
    assert len(traces) == 1


def test_a_number_replaces_a_schedule_and_back():
    opt = eqopt.SGD(schedules.WarmupCosine(1.0, 10, 100)).init(ONE).replace(learning_rate=0.5)
    assert opt.metrics()["learning_rate"] == 0.5
    new, opt = opt.step(ONE, ONE)
    assert_same_bits(new, ONE / 2)
    assert opt.replace(learning_rate=lambda step: 2 * step).metrics()["learning_rate"] == 2


def test_any_hyperparameter_may_be_a_schedule_that_starts_at_zero():
    opt = eqopt.AdamW(1.0, weight_decay=lambda step: jnp.where(step == 0, 0.5, 0.25)).init(ONE)
    params, opt = opt.step(0 * ONE, ONE)
    assert_same_bits(opt.step(0 * ONE, params)[0], 0.5 * 0.75 * ONE)


def test_replace_reaches_through_wrappers_and_groups():
    groups = eqopt.Groups(first=("layers.0.*", eqopt.SGD(0.1)), rest=eqopt.AdamW(0.2))
    opt = eqopt.SkipNonFinite(eqopt.Chain(eqopt.ClipByGlobalNorm(1), groups)).init(mlp())
    new = jax.jit(lambda opt, x: opt.replace(group="first", learning_rate=x))(opt, 0.5).replace(
        max_norm=3, b1=0.5
    )
    assert (new.metrics()["first/learning_rate"], new.metrics()["rest/learning_rate"]) == (0.5, 0.2)
    assert (new.inner.transforms[0].max_norm, new.inner.inner.inner["rest"].b1) == (3, 0.5)
    for values, words in [
        ({"learning_rate": 1}, "ambiguous"),
        ({"learning_rat": 1}, "Did you mean learning_rate"),
        ({"group": "frist", "learning_rate": 1}, "first, rest"),
        ({"group": "first", "b1": 0.5}, "no hyperparameter b1"),
        ({"momentum": 0.9}, "decides the state"),
        ({"no_decay": "*"}, "option"),
    ]:
        with pytest.raises(TypeError, match=words):
            opt.replace(**values)


def test_replace_refuses_a_value_that_only_init_reads():
    template = eqopt.LossScale(eqopt.SGD(0.1))
    assert template.replace(init_scale=8).init(ONE).metrics()["loss_scale"] == 8
    with pytest.raises(TypeError, match="only by init"):
        template.init(ONE).replace(init_scale=8)


def test_the_count_saturates():
    top = 2**31 - 1
    opt = eqopt.Adam(0.1).init(ONE)
    opt = opt.load_state_dict(opt.state_dict() | {"count": np.int32(top - 1)})
    for _ in range(3):
        new, opt = opt.step(ONE, ONE)
    assert opt.count == top and np.all(new < 1)


def test_every_leaf_has_a_buffer_of_its_own():
    rate, params = jnp.array(0.1, jnp.float32), {"a": jnp.ones(2), "b": jnp.ones(2)}
    rule = eqopt.Adam(rate, eps=rate)
    template = eqopt.Lookahead(eqopt.Groups(a=("a", rule), rest=rule))
    first = template.init(params)
    others = template.init(params, carry=first), first.load_state_dict(first.state_dict())
    leaves = jax.tree.leaves((rate, params, first, others))
    assert len({x.unsafe_buffer_pointer() for x in leaves}) == len(leaves)


def test_repr_is_short():
    assert repr(eqopt.SGD(0.1, momentum=0.9).init(mlp(depth=20))) == (
        "SGD(learning_rate=0.1, momentum=0.9, nesterov=False, state=<42 arrays>)"
    )


def test_importing_and_constructing_start_no_backend_and_import_no_optax():
    script = """
import sys, eqopt, jax
rate = eqopt.schedules.WarmupCosine(1e-3, 10, 100)
groups = eqopt.Groups(hidden=(eqopt.Role.MATRIX, eqopt.Muon(rate)), rest=eqopt.AdamW(1e-3))
opt = eqopt.MultiSteps(eqopt.Chain(eqopt.ClipByGlobalNorm(1), groups), 4)
repr(eqopt.LossScale(eqopt.Projected(opt, eqopt.projections.Box(0, 1))).replace(b1=0.5))
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend exists
assert jax.device_count("cpu") == 3 and "optax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_metrics_outlive_a_donated_optimizer():
    opt = eqopt.SGD(0.5).init(ONE)
    metrics = opt.metrics()
    jax.jit(lambda opt: opt.step(ONE, ONE)[1], donate_argnums=0)(opt)
    assert metrics == {"count": 0, "learning_rate": 0.5}


def test_a_vector_put_in_by_hand_is_refused():
    opt = eqx.tree_at(lambda opt: opt.learning_rate, eqopt.SGD(0.1).init(ONE), jnp.ones(2))
    with pytest.raises(TypeError, match="learning_rate: expected shape"):
        opt.step(ONE, ONE)


def test_equinox_prints_no_internals():
    assert len(eqx.tree_pformat([eqopt.SGD(0.1).init(mlp(depth=20))])) < 200


def test_a_plain_schedule_may_close_over_a_traced_value():
    def outcome(rate):
        opt = eqopt.SkipNonFinite(eqopt.SGD(lambda step: rate / (1 + step.astype(float)))).init(ONE)
        return opt.step(ONE, ONE)[0].sum()

    assert jax.grad(jax.jit(outcome))(0.1) == -2


def test_a_users_rule_can_offer_no_decay_and_optional_values():
    class Shrink(eqopt.AbstractRule):
        learning_rate: eqopt.Hyper = eqopt.hyper()
        limit: eqopt.OptionalHyper = eqopt.hyper(None)
        no_decay: eqopt.Selector = eqopt.selector()

        def init_leaf(self, param, leaf):
            return {}

        def step_leaf(self, grad, param, state, leaf):
            return (param - self.learning_rate * param if leaf.decays else param), state

    params = {"a": 1.0, "b": 1.0}
    for no_decay, b in ((None, 0.5), ("b", 1)):
        assert Shrink(0.5, no_decay=no_decay).init(params).step(params, params)[0] == {
            "a": 0.5,
            "b": b,
        }


def test_sizes_may_be_numpy_integers():
    assert type(eqopt.LBFGS(memory_size=np.int64(5)).memory_size) is int
