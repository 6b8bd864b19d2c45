"""`init(trace=)` reads roles and axes from the computation, and is never wrong about one."""

import gc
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
from eqopt import Role
from tests.model.architectures import ARCHITECTURES
from tests.model.readings import readings, roles_and_axes
from tests.support import assert_close

KEY = jax.random.key(0)
X = np.ones((3, 4), np.float32)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_array_of(name, lenient):
    architecture = ARCHITECTURES[name]
    found = readings(architecture.model, trace=architecture.function)
    found = {name: None if source == "-" else text for name, (text, source) in found.items()}
    assert found == {name: text for name, (_, text) in architecture.arrays.items()}


# Random Equinox models, beside the same computation on bare arrays.

SIZES = st.integers(1, 5)
LAYERS = {
    "linear": lambda n, m: (eqx.nn.Linear(n, m, key=KEY), m, lambda f, x: jax.vmap(f)(x)),
    "conv": lambda n, m: (eqx.nn.Conv1d(n, m, 3, padding=1, key=KEY), m, lambda f, x: f(x.T).T),
    "grouped": lambda n, m: (
        eqx.nn.Conv1d(n, n * m, 1, groups=n, key=KEY),
        n * m,
        lambda f, x: f(x.T).T,
    ),
    "transposed": lambda n, m: (eqx.nn.ConvTranspose1d(n, m, 2, key=KEY), m, lambda f, x: f(x.T).T),
    "norm": lambda n, m: (eqx.nn.RMSNorm(n, use_bias=False), n, lambda f, x: jax.vmap(f)(x)),
    "attention": lambda n, m: (
        eqx.nn.MultiheadAttention(2, n, qk_size=m, vo_size=m, use_query_bias=True, key=KEY),
        n,
        lambda f, x: x + f(x, x, x),
    ),
    "recurrent": lambda n, m: (
        eqx.nn.LSTMCell(n, m, key=KEY),
        m,
        lambda f, x: jax.lax.scan(lambda s, x: (f(x, s),) * 2, (jnp.zeros(m),) * 2, x)[1][0],
    ),
}


@pytest.mark.slow
@given(st.lists(st.tuples(st.sampled_from(list(LAYERS)), SIZES), max_size=4), SIZES)
def test_the_trace_of_bare_arrays_agrees_with_their_layers(plan, width):
    calls = []

    def build():
        layers, size = [eqx.nn.Embedding(7, width, key=KEY)], width
        calls[:] = [lambda f, x: jax.vmap(f)(x)]
        for kind, next_size in [*plan, ("linear", 3)]:
            layer, size, call = LAYERS[kind](size, next_size)
            layers.append(layer)
            calls.append(call)
        return layers

    def forward(layers):
        x = np.arange(6)
        for layer, call in zip(layers, calls, strict=True):
            x = jnp.tanh(call(layer, x))
        return x

    model = eqx.filter_eval_shape(build)
    arrays, rest = eqx.partition(model, lambda x: isinstance(x, jax.ShapeDtypeStruct))
    leaves, treedef = jax.tree.flatten(arrays)
    with jax.numpy_rank_promotion("allow"):
        bare = readings(leaves, trace=lambda x: forward(eqx.combine(treedef.unflatten(x), rest)))
        by_layers = readings(model, trace=forward)
    assert [text for text, _ in bare.values()] == [text for text, _ in by_layers.values()]
    assert [x for x, _ in by_layers.values() if x.startswith("HEAD")] == ["HEAD out in"]


# Declarations, layers and the trace together.


def mixed():
    return {
        "gru": eqx.nn.GRUCell(4, 2, use_bias=False, key=KEY),
        "norm": eqx.nn.LayerNorm(2),
        "bare": jnp.ones((2, 4)),
        "backwards": eqx.nn.Linear(3, 4, use_bias=False, key=KEY),
        "last": eqx.nn.Linear(3, 2, use_bias=False, key=KEY),
        "unused": eqx.nn.Linear(2, 2, use_bias=False, key=KEY),
        "spare": jnp.ones((2, 2)),
    }


def mixed_forward(model):
    x = model["norm"](model["gru"](X[0], jnp.zeros(2)))
    return model["last"](x @ model["bare"] @ model["backwards"].weight)


def test_a_layer_overrides_the_trace_which_adds_the_head_and_splits(lenient):
    assert readings(mixed(), trace=mixed_forward) == {
        "backwards.weight": ("MATRIX out in", "layer"),
        "bare": ("MATRIX in out", "trace"),
        "gru.weight_ih": ("MATRIX 3*out in", "layer"),
        "gru.weight_hh": ("MATRIX 3*out in", "layer"),
        "last.weight": ("HEAD out in", "trace"),
        "norm.weight": ("NORM out", "layer"),
        "norm.bias": ("NORM out", "layer"),
        "spare": ("OTHER ?", "-"),
        "unused.weight": ("MATRIX out in", "layer"),
    }


@pytest.mark.parametrize(
    ("name", "declared", "expected"),
    [
        ("last.weight", {"roles": {Role.HEAD: Role.MATRIX}}, "MATRIX out in"),
        ("bare", {"roles": {"bare": Role.HEAD}}, "HEAD in out"),
        ("bare", {"roles": {"bare": Role.OTHER}}, "OTHER in out"),
        ("bare", {"roles": {"bare": Role.NORM}}, "NORM stack out"),
        ("bare", {"axes": {"bare": "out in"}}, "MATRIX out in"),
    ],
)
def test_a_declaration_overrides_both(name, declared, expected, lenient):
    assert readings(mixed(), trace=mixed_forward, **declared)[name] == (expected, "declaration")


def test_a_declared_matrix_does_not_take_the_axes_of_another_role():
    found = roles_and_axes({"a": X}, trace=lambda p: jnp.exp(p["a"]) * X, roles={"a": Role.MATRIX})
    assert found == {"a": "MATRIX ?"}


def test_a_shared_embedding_is_tied():
    model = eqx.nn.Shared(
        (eqx.nn.Embedding(5, 4, key=KEY), eqx.nn.Linear(4, 5, use_bias=False, key=KEY)),
        lambda m: m[1].weight,
        lambda m: m[0].weight,
    )
    found = roles_and_axes(model, trace=lambda m: m()[1](m()[0](jnp.array(1))))
    assert list(found.values()) == ["EMBEDDING in out"]


def test_muon_takes_the_step_of_the_traced_axes_also_through_optax():
    model = {"w": jax.random.normal(KEY, (4, 16))}
    expected, _ = eqopt.Muon(1.0).init(model, axes={"w": "in out"}).step(model, model)
    found, _ = eqopt.Muon(1.0).init(model, trace=lambda p: X @ p["w"]).step(model, model)
    assert_close(found, expected, 0)
    tx = eqopt.to_optax(eqopt.Muon(1.0), trace=lambda p: X @ p["w"])
    assert_close(
        eqx.apply_updates(model, tx.update(model, tx.init(model), model)[0]), expected, 1e-6
    )


def test_scion_steps_a_dense_kernel_as_the_matrix_that_it_is():
    def stepped(w, function):
        return eqopt.Scion(1.0).init(w, trace=function).step(w, w)[0]

    w = jax.random.normal(KEY, (2, 2, 3))
    found = stepped(w, lambda w: jnp.einsum("thk,hkd->td", X.reshape(3, 2, 2), w))
    assert_close(found.reshape(4, 3), stepped(w.reshape(4, 3), lambda w: X @ w), 1e-5)


def test_hyperball_leaves_the_head_to_the_rule():
    model = {"w": jnp.ones((4, 4)), "head": jnp.ones((4, 2))}
    opt = eqopt.Hyperball(eqopt.SGD(0.5)).init(model, trace=lambda p: X @ p["w"] @ p["head"])
    new, _ = opt.step(model, model)
    assert_close(new, {"w": model["w"], "head": 0.5 * model["head"]}, 1e-6)


@pytest.mark.parametrize("storage", [eqopt.Storage(pack=False), eqopt.Storage(pack=True)])
def test_what_is_read_only_through_stop_gradient_trains_but_does_not_decay(storage):
    def loss(p):
        target = jax.lax.stop_gradient(jnp.tanh(X @ p["teacher"]))
        return jnp.sum((X @ p["student"] + X @ jax.lax.stop_gradient(p["fixed"]) - target) ** 2)

    model = {name: jnp.ones((4, 2)) for name in ("student", "teacher", "fixed")}
    assert roles_and_axes(model, trace=loss)["teacher"] == "OTHER out out"
    # Lion moves each entry by its learning rate, besides the decay.
    opt = eqopt.Lion(0.25, weight_decay=0.5).init(model, trace=loss, storage=storage)
    new, _ = opt.step(model, model)
    assert {name: x[0, 0] for name, x in new.items()} == {
        "student": 0.625,
        "teacher": 0.75,
        "fixed": 0.75,
    }
    assert opt.summary().count("decayed") == 1


def test_frozen_arrays_are_read_too_and_python_floats_are_parameters():
    model = {"w": X.T, "head": X, "offset": 0.5}
    found = roles_and_axes(
        model, trace=lambda p: X @ p["w"] @ p["head"] + p["offset"], frozen=Role.HEAD
    )
    assert found == {"w": "MATRIX in out", "head": "HEAD in out", "offset": "BIAS -"}


def test_it_works_under_jit_and_vmap_with_a_traced_batch():
    def init(w, x):
        return eqopt.Muon(0.1).init({"w": w}, trace=lambda p: x @ p["w"])

    opt = jax.eval_shape(jax.jit(jax.vmap(init)), np.ones((2, 4, 5)), np.ones((2, 3, 4)))
    assert opt.count.shape == (2,)


def test_a_derivative_around_init_is_not_one_within_the_trace():
    def forward(p):
        _ = X @ p["w"] @ p["dead"]
        return X @ p["w"]

    def outer(w):
        found = roles_and_axes({"w": w, "dead": X}, trace=forward)
        assert found == {"w": "HEAD in out", "dead": "OTHER ?"}
        return w.sum()

    jax.grad(outer)(X.T)


def test_it_runs_no_arithmetic_and_traces_once():
    calls = []

    def forward(p):
        calls.append("traced")
        jax.debug.callback(lambda: calls.append("run"))
        return X @ p

    eqopt.SGD(0.1).init(X.T, trace=forward)
    assert calls == ["traced"]


@pytest.mark.parametrize("switch", [gc.enable, gc.disable])
def test_the_garbage_collector_is_left_as_it_was_even_after_an_error(switch):
    switch()
    try:
        with pytest.raises(ValueError, match="depends on its argument"):
            eqopt.SGD(0.1).init(X, trace=lambda p: None)
        assert gc.isenabled() == (switch is gc.enable)
    finally:
        gc.enable()


def test_a_trace_that_fails_raises_its_own_error_with_a_note():
    with pytest.raises(KeyError, match="missing") as caught:
        eqopt.SGD(0.1).init({"w": X}, trace=lambda p: p["missing"])
    assert any("init was tracing" in note for note in caught.value.__notes__)


def test_a_trace_must_be_a_function_of_the_model():
    model = {"w": X}
    with pytest.raises(TypeError, match="function of the model"):
        eqopt.SGD(0.1).init(model, trace=X)
    for function in lambda p: X.T @ model["w"], lambda p: None:
        with pytest.raises(ValueError, match="depends on its argument"):
            eqopt.SGD(0.1).init(model, trace=function)


def test_no_layer_knows_that_it_is_the_head():
    with pytest.raises(ValueError, match=r"output layer.*trace="):
        eqopt.SGD(0.1).init(eqx.nn.MLP(2, 2, 2, 1, key=KEY), frozen=Role.HEAD)


@pytest.mark.slow
def test_neither_flax_nor_paramax_is_imported():
    program = (
        "import sys, eqopt, numpy as np;"
        "eqopt.SGD(1.0).init({'kernel': np.eye(2)}, trace=lambda p: np.ones(2) @ p['kernel']);"
        "assert not {'flax', 'paramax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("rule", [eqopt.FTRL, eqopt.ProximalAdagrad])
def test_penalties_spare_what_is_read_only_through_stop_gradient(rule):
    def loss(p):
        return jnp.sum(X @ jax.lax.stop_gradient(p))

    fixed = jnp.ones((4, 2))
    new, _, _ = rule(0.1, l1=0.5, l2=0.5).init(fixed, trace=loss).descend(loss, fixed)
    assert new.tolist() == fixed.tolist()
