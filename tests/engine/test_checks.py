"""A mismatched tree never runs, and the error says how to mend it."""

import os
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import eqopt
from eqopt._engine import checks
from eqopt._engine.step import driver
from tests.support import assert_same_bits, gradient_like, mlp

shapes = st.lists(st.integers(0, 3), max_size=3).map(tuple)
trees = st.recursive(
    shapes.map(lambda shape: np.ones(shape, np.float32)),
    lambda branches: st.one_of(
        st.lists(branches, min_size=1, max_size=3),
        st.lists(branches, min_size=1, max_size=3).map(tuple),
        st.dictionaries(st.sampled_from(["w", "bias", "head"]), branches, min_size=1),
    ),
    max_leaves=6,
)


def assert_names_the_changed_leaf(tree, data, change):
    paths, treedef = jax.tree.flatten_with_path(tree)
    index = data.draw(st.integers(0, len(paths) - 1))
    name = jax.tree_util.keystr(paths[index][0], simple=True, separator=".") or "params"
    changed = treedef.unflatten([change(x) if i == index else x for i, (_, x) in enumerate(paths)])
    opt = eqopt.SGD(0.1).init(tree)
    for grads, params in ((changed, tree), (tree, changed), (changed, changed)):
        with pytest.raises(TypeError) as caught:
            opt.step(grads, params)
        assert f"  {name}: " in str(caught.value)


@given(trees, st.data())
def test_any_change_of_shape_is_named(tree, data):
    def reshape(x):
        return np.ones(data.draw(shapes.filter(lambda shape: shape != x.shape)), np.float32)

    assert_names_the_changed_leaf(tree, data, reshape)


@given(trees, st.data())
def test_any_change_of_place_is_named(tree, data):
    moves = [lambda x: (x,), lambda x: {"moved": x}, lambda x: None]
    assert_names_the_changed_leaf(tree, data, data.draw(st.sampled_from(moves)))


@pytest.mark.parametrize("shape", [(3, 1), (1,), ()])
def test_a_broadcastable_gradient_is_refused(shape):
    params = {"w": jnp.ones(3)}
    with pytest.raises(TypeError) as caught:
        eqopt.Adam(0.1).init(params).step({"w": jnp.ones(shape)}, params)
    assert f"w: expected shape (3,), found {shape}" in str(caught.value)


def test_state_made_for_another_shape_is_refused():
    with pytest.raises(TypeError, match=r"params: expected shape \(2, 3\), found \(3,\)"):
        eqopt.Adam(0.1).init(jnp.ones((2, 3))).step(jnp.ones(3), jnp.ones(3))


def test_the_message_stays_short():
    opt, other = eqopt.SGD(0.1).init(mlp(depth=30)), mlp(width=9, depth=30)
    with pytest.raises(TypeError) as caught:
        opt.step(gradient_like(other), other)
    assert len(str(caught.value).splitlines()) == 7
    assert "carry=opt" in str(caught.value)


def test_swapped_arguments_are_spotted():
    model = mlp()
    with pytest.raises(TypeError, match="swapped"):
        eqopt.SGD(0.1).init(model).step(model, gradient_like(model))


def test_equal_names_at_other_paths_are_refused():
    params = {"a.b": jnp.ones(2)}
    with pytest.raises(TypeError, match=r"a\.b"):
        eqopt.SGD(0.1).init(params).step({"a": {"b": jnp.ones(2)}}, params)


@pytest.mark.parametrize("params", [jnp.array([1, 2]), {"a": 1, "b": [np.int32(2)]}])
def test_integers_alone_are_nothing_to_train(params):
    with pytest.raises(TypeError, match=r"nothing to train.*float"):
        eqopt.SGD(0.1).init(params)


def test_a_gradient_for_an_integer_leaf_is_refused():
    params = [jnp.array([1, 2]), jnp.ones(2)]
    opt = eqopt.SGD(0.1).init(params)
    with pytest.raises(TypeError, match="0: expected nothing"):
        opt.step([jnp.ones(2)] * 2, params)


@pytest.mark.parametrize(
    "tamper", [lambda x: x[None], lambda x: x.astype(jnp.bfloat16), lambda x: None]
)
def test_tampered_state_is_refused(tamper):
    params = {"w": jnp.ones(3)}
    opt = eqopt.MultiSteps(eqopt.Adam(0.1), 2).init(params)
    opt = eqx.tree_at(lambda o: o.inner.state["mu"]["w"], opt, replace_fn=tamper)
    with pytest.raises(TypeError, match="inner/mu/w"):
        opt.step(params, params)


def test_static_fields_and_inference_mode_do_not_matter():
    def build():
        return [mlp(), eqx.nn.Dropout(0.5), eqx.nn.BatchNorm(2, "batch", mode="batch")]

    model = eqx.nn.inference_mode(build())
    new, _ = eqopt.SGD(1.0).init(build()).step(gradient_like(build()), model)
    assert_same_bits(new[0].layers[0].bias, model[0].layers[0].bias - 1)


def test_gradients_may_have_another_width():
    params = jnp.ones(2)
    new, _ = eqopt.SGD(0.5).init(params).step(jnp.ones(2, jnp.bfloat16), params)
    assert_same_bits(new, jnp.full(2, 0.5, jnp.float32))


@pytest.mark.parametrize(
    "result",
    [
        lambda param, trace: (param, {}),
        lambda param, trace: (param, {"trace": trace, "more": trace}),
        lambda param, trace: (param, {"trace": trace.sum()}),
        lambda param, trace: (param, {"trace": trace.astype(jnp.bfloat16)}),
        lambda param, trace: (param[None], {"trace": trace}),
        lambda param, trace: param,
    ],
)
def test_a_rule_that_returns_other_state_is_refused(result):
    class Broken(eqopt.AbstractRule):
        learning_rate: eqopt.Hyper = eqopt.hyper(at_least=0)

        def init_leaf(self, param, leaf):
            return {"trace": jnp.zeros_like(param)}

        def step_leaf(self, grad, param, state, leaf):
            return result(param, state["trace"])

    params = {"w": jnp.ones(3)}
    with pytest.raises(TypeError, match=r"(?s)Broken.step_leaf (must return a pair|.*w: )"):
        Broken(0.1).init(params).step(params, params)


def test_jaxtyping_refuses_a_shape_by_itself(monkeypatch):
    monkeypatch.setattr(checks, "check_grads", lambda *_: None)
    params = {"only_here": jnp.ones(3)}
    with pytest.raises(TypeError, match="Type-check error"):
        eqopt.SGD(0.1).init(params).step({"only_here": jnp.ones(1)}, params)


def test_checks_run_once_per_trace_however_deep_the_stack(monkeypatch):
    calls = []
    monkeypatch.setattr(driver, "_check_step", lambda *args, **_: calls.append(None))
    params = {"counted": jnp.ones(3)}
    opt = eqopt.SkipNonFinite(eqopt.MultiSteps(eqopt.SGD(0.1), 2)).init(params)
    for _ in range(3):
        params, opt = opt.step(params, params)
    assert len(calls) == 1


def test_the_compiled_step_holds_nothing_but_the_update():
    params = jnp.ones(3)
    program = jax.jit(eqopt.SGD.step).lower(eqopt.SGD(0.1).init(params), params, params).as_text()
    assert "custom_call" not in program and "compare" not in program


def test_mismatches_raise_with_assertions_and_jaxtyping_off():
    script = "import eqopt, numpy as np; p = np.ones(3); eqopt.SGD(0.1).init(p).step(p[:1], p)"
    env = os.environ | {"JAXTYPING_DISABLE": "1"}
    run = subprocess.run(
        [sys.executable, "-O", "-c", script], env=env, capture_output=True, text=True
    )
    assert "TypeError: The gradients do not match" in run.stderr


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda opt, p: opt.init(p, storage="int8"), "storage"),
        (lambda opt, p: opt.init(p, frozen=3), "frozen"),
        (lambda opt, p: opt.init(p, carry=opt), "no state yet"),
        (lambda opt, p: opt.init(p).descend(p, jnp.sum), "loss_fn"),
        (lambda opt, p: opt.init(p).descend(lambda p: (p.sum(), 1), p), "has_aux=True"),
        (lambda opt, p: opt.init(p).descend(jnp.sum, p, has_aux=True), "pair"),
        (lambda opt, p: opt.init(p).observe(1.0), "ReduceOnPlateau"),
        (lambda opt, p: opt.init(p).eval_params(p[:1]), "expected shape"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(TypeError, match=words):
        call(eqopt.SGD(0.1), jnp.ones(3))


def test_example_arguments_must_come_in_a_tuple():
    with pytest.raises(TypeError, match=r"args=\(batch,\)"):
        eqopt.SGD(0.1).init(jnp.ones(2), args=jnp.ones((1, 2)))
