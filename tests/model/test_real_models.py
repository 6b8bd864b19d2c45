"""What real models need: declared axes and roles, masks, Flax modules, master weights."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqopt
from eqopt import SGD, Adam, AdamW, Role, schedules
from tests.support import assert_close, assert_same_bits, cast, gradient_like, mlp

NAMES = ["layers.0.weight", "layers.0.bias", "layers.1.weight", "layers.1.bias"]
PLAIN = {"qkv": np.ones((2, 4, 12), "f"), "tokens": np.ones((5, 4), "f"), "g": np.ones((2, 4), "f")}


def column(opt, name):
    return next(" ".join(row.split()) for row in opt.summary().splitlines() if row.startswith(name))


def trained(model, **choices):
    return set(Adam(0.1).init(model, **choices).state["mu"])


# Declared axes and roles


def test_the_summary_shows_what_was_declared():
    roles = [("tokens", Role.EMBEDDING), (lambda m: m["g"], Role.NORM)]
    opt = AdamW(0.1, no_decay=Role.NORM).init(PLAIN, axes={"qkv": "stack in 3*out"}, roles=roles)
    assert "MATRIX stack in 3*out declaration AdamW 0.1 0.0001 decayed" in column(opt, "qkv")
    assert "EMBEDDING in out declaration AdamW 0.1 0.0001 decayed" in column(opt, "tokens")
    assert "NORM stack out declaration AdamW 0.1 -" in column(opt, "g")


def test_declarations_reach_the_other_selectors_and_roles_have_the_last_word():
    axes = {"qkv": "stack in out", "tokens": "out in"}
    assert trained(PLAIN, axes=axes, trainable=Role.MATRIX) == {"qkv", "tokens"}
    roles = {"tokens": Role.EMBEDDING}
    assert trained(PLAIN, axes=axes, roles=roles, frozen=Role.MATRIX) == {"tokens", "g"}
    assert "EMBEDDING out in" in column(Adam(0.1).init(PLAIN, axes=axes, roles=roles), "tokens")


@pytest.mark.parametrize(
    ("text", "matrices"),
    [
        ("stack in 3*out", lambda x: [part.T for layer in x for part in np.split(layer, 3, 1)]),
        ("out stack in", lambda x: [x[:, i] for i in range(4)]),
        ("in in out", lambda x: [x.reshape(8, 12).T]),
        ("out out 2*in", lambda x: np.split(x.reshape(8, 12), 2, 1)),
    ],
)
def test_the_matrices_that_a_declaration_means(text, matrices):
    class Spy(eqopt.AbstractRule):
        learning_rate: eqopt.Hyper = eqopt.hyper(1.0)

        def init_leaf(self, param, leaf):
            found = leaf.axes.to_matrices(param)
            return {"matrices": found, "back": leaf.axes.from_matrices(found)}

        def step_leaf(self, grad, param, state, leaf):
            return param, state

    x = np.arange(96, dtype="f").reshape(2, 4, 12)
    state = Spy().init({"w": x}, axes={"w": text}).state
    assert_close((state["matrices"]["w"], state["back"]["w"]), (np.stack(matrices(x)), x), 0)


def test_stack_axes_need_not_lead():
    x = np.float32([[[3, 4], [30, 40]]])  # two layers, of norms 5 and 50
    opt = eqopt.LAMB(0.1).init(x, axes={"*": "in stack out"})
    moved = opt.step(np.ones_like(x), x)[0] - x
    assert_close(np.linalg.norm(moved, axis=(0, 2)), np.array([0.5, 5]), 1e-5)


@pytest.mark.parametrize(
    ("choices", "error", "message"),
    [
        ({"axes": {"qkv": "in out"}}, ValueError, r"qkv, of shape \(2, 4, 12\). Give one word"),
        ({"axes": {"qkv": "layer in out"}}, ValueError, "does not describe qkv"),
        ({"axes": {"qkv": "2*stack in out"}}, ValueError, "does not describe qkv"),
        ({"axes": {"qkv": "stack in 0*out"}}, ValueError, "does not describe qkv"),
        ({"axes": {"qkv": ("stack", "in", "out")}}, ValueError, "as in 'stack in 3\\*out'"),
        ({"axes": {"qkv": "stack in 5*out"}}, ValueError, "evenly"),
        ({"axes": {"qvk": "stack in out"}}, ValueError, "axes: 'qvk' matches no parameter.*qkv"),
        ({"axes": {"g": "in out", "?": "out in"}}, ValueError, "g is both"),
        ({"axes": "stack in out"}, TypeError, "dict with selectors for keys"),
        ({"axes": np.ones(2)}, TypeError, "dict with selectors for keys"),
        ({"roles": {"g": "norm"}}, TypeError, "g needs an eqopt.Role"),
        ({"roles": {Role.NORM: "g"}}, (TypeError, ValueError), "roles: "),
        ({"roles": {"g": Role.NORM, "?": Role.BIAS}}, ValueError, "g is both"),
    ],
)
def test_a_wrong_declaration(choices, error, message):
    with pytest.raises(error, match=message):
        SGD(0.1).init(PLAIN, **choices)


def test_declarations_may_agree_in_other_words():
    opt = SGD(0.1).init(PLAIN, axes={"g": "in  out", "?": "in 1*out"})
    assert "MATRIX in out" in column(opt, "g")


# Selectors


def first_layer(model, flag=True):
    mask = jax.tree.map(lambda _: False, model)
    return eqx.tree_at(lambda m: (m.layers[0].weight, m.layers[0].bias), mask, (flag, flag))


@pytest.mark.parametrize(
    "mask",
    [
        first_layer,
        lambda m: first_layer(m, np.True_),
        lambda m: first_layer(m, jnp.array(True)),
        lambda m: first_layer(eqx.filter(m, eqx.is_array)),
        lambda m: eqx.tree_at(lambda m: m.layers[0], jax.tree.map(lambda _: False, m), True),
        lambda m: (jax.tree.map(lambda _: False, m), first_layer(m)),
    ],
)
def test_a_tree_of_booleans_is_a_selector(mask):
    model = mlp()
    assert trained(model, trainable=mask(model)) == set(NAMES[:2])
    assert trained(model, frozen=mask(model)) == set(NAMES[2:])


def test_a_mask_goes_wherever_a_selector_does():
    params, mask = [1.0, {"w": 1.0}, 1.0], [False, {"w": True}, False]
    opt = eqopt.Groups(masked=(mask, SGD(0.5)), rest=AdamW(0.1, no_decay=[True, False, False]))
    opt = opt.replace(weight_decay=1.0).init(params, roles=[(mask, Role.BIAS)])
    assert_close(opt.step([0.0, {"w": 1.0}, 0.0], params)[0], [1, 0.5, 0.9], 1e-6)
    assert "BIAS" in column(opt, "1.w")


def test_a_mask_for_a_tuple_of_parameters():
    assert trained((1.0, 2.0, 3.0), frozen=(False, True, False)) == {"0", "2"}


@pytest.mark.parametrize("mask", [{"qkv": True}, dict.fromkeys([*PLAIN, "more"], True), [True]])
def test_a_mask_of_another_shape(mask):
    with pytest.raises(
        TypeError, match="frozen: the tree of booleans is not shaped like the model"
    ):
        SGD(0.1).init(PLAIN, frozen=mask)


@pytest.mark.parametrize(
    "selector",
    [
        3,
        True,
        b"layers",
        np.ones(3),
        ("layers.*", 3),
        {"layers": "frozen"},
        mlp(),
        mlp().layers[0],
        gradient_like(mlp()),
        lambda m: m.haed,
        lambda m: m.layers[7],
        lambda m: jax.tree.map(jnp.zeros_like, m),
        lambda m: 1 / 0,
        lambda name: name.endswith("bias"),
        lambda path, leaf: True,
        eqx.is_array,
    ],
)
def test_what_is_no_selector_gets_the_forms_that_work(selector):
    model = mlp()
    for use in (
        lambda: SGD(0.1).init(model, frozen=selector),
        lambda: SGD(0.1).init(model, trainable=selector),
        lambda: SGD(0.1).init(model, roles=[(selector, Role.BIAS)]),
        lambda: SGD(0.1).init(model, storage=eqopt.Storage(exact=selector)),
        lambda: AdamW(0.1, no_decay=selector).init(model),
        lambda: eqopt.Groups(some=(selector, SGD(0.1))).init(model),
        lambda: eqopt.ScaleRates(SGD(0.1), [(selector, 2)]).init(model),
    ):
        with pytest.raises(TypeError, match=r"Use a name .* a tree of booleans"):
            use()


# Flax NNX


@pytest.fixture
def nnx(lenient):
    return pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))


def flax_net(nnx):
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.linear = nnx.Linear(3, 2, rngs=rngs)
            self.norm = nnx.BatchNorm(2, momentum=0.5, rngs=rngs)
            self.dropout = nnx.Dropout(0.1, rngs=rngs)
            self.cache = nnx.Cache(jnp.ones(2))
            self.seen = nnx.Intermediate(jnp.ones(2))

        def __call__(self, x):
            return jnp.mean((self.dropout(self.norm(self.linear(x))) - 1) ** 2)

    return Net(nnx.Rngs(0)), 5 + jax.random.normal(jax.random.key(0), (8, 3))


def test_a_flax_module_trains_as_with_optax_and_its_statistics_pass_through(nnx):
    @nnx.jit
    def theirs(net, optimizer, x):
        optimizer.update(net, nnx.grad(lambda net: net(x))(net))

    @nnx.jit
    def ours(net, opt, x):
        return opt.step(nnx.grad(lambda net: net(x))(net), net)

    (net, x), (twin, _) = flax_net(nnx), flax_net(nnx)
    # The bias before the norm has a gradient of rounding noise, which eps keeps small.
    opt = AdamW(0.1, eps=0.1, weight_decay=0.5).init(net)
    optimizer = nnx.Optimizer(twin, optax.adamw(0.1, eps=0.1, weight_decay=0.5), wrt=nnx.Param)
    assert set(opt.state["mu"]) == {"linear.kernel", "linear.bias", "norm.scale", "norm.bias"}
    for _ in range(3):
        net, opt = ours(net, opt, x)
        theirs(twin, optimizer, x)
    assert_close(*(nnx.state(m, nnx.Not(nnx.RngKey)) for m in (net, twin)), 1e-5)


@pytest.mark.parametrize("trainable", ["*", "norm.*", lambda m: m, lambda m: m.norm])
def test_to_pick_a_flax_layer_is_not_to_pick_its_statistics(nnx, trainable):
    assert not {"norm.mean", "cache"} & trained(flax_net(nnx)[0], trainable=trainable)


def test_flax_statistics_train_when_named(nnx):
    net, _ = flax_net(nnx)
    for selector in ("norm.mean", "*.mean", lambda m: m.norm.mean):
        assert trained(net, trainable=selector) == {"norm.mean"}
    assert trained(net, trainable=nnx.BatchStat) == {"norm.mean", "norm.var"}
    assert trained(net, trainable=nnx.BatchNorm) == {"norm.scale", "norm.bias"}
    assert trained(net, frozen=nnx.BatchStat) == trained(net, trainable=nnx.Param)


def test_flax_state_partition_and_masks(nnx):
    net, x = flax_net(nnx)
    grads, state = nnx.grad(lambda net: net(x))(net), nnx.state(net)
    new, _ = SGD(1.0).init(state).step(grads, state)
    assert_close(new["norm"]["bias"], -grads["norm"]["bias"][...], 0)
    assert_same_bits(new["norm"]["var"], state["norm"]["var"])
    mask = jax.tree.map(lambda x: x.ndim == 1, net)
    assert trained(net, frozen=mask) == {"linear.kernel"}
    assert trained(net, trainable=mask) == {"linear.bias", "norm.scale", "norm.bias"}
    assert len(jax.tree.leaves(SGD(1.0).init(net).partition(net)[0])) == 4


def test_descend_on_a_flax_module(nnx):
    net, x = flax_net(nnx)
    net.eval()
    expected = net.norm.bias[...] - nnx.grad(lambda net: net(x))(net)["norm"]["bias"][...]
    new, _, _ = jax.jit(lambda net, opt: opt.descend(type(net).__call__, net, x))(
        net, SGD(1.0).init(net)
    )
    assert_close(new.norm.bias, expected, 1e-5)


# replace


def grouped():
    head = AdamW(schedules.WarmupCosine(0.1, 0, 10), weight_decay=0.3)
    body = eqopt.Groups(low=("a", AdamW(schedules.WarmupCosine(0.2, 0, 10))), rest=SGD(0.4))
    opt = eqopt.SkipNonFinite(eqopt.Groups(head=("c", head), body=(("a", "b"), body)))
    return opt.init(dict.fromkeys("abc", 1.0))


def rates(opt):
    keys = "head", "body/low", "body/rest"
    return pytest.approx([float(opt.metrics()[f"{key}/learning_rate"]) for key in keys])


def test_replace_in_each_group_that_a_glob_matches():
    opt = grouped()
    assert rates(opt.replace(group="*", learning_rate=0.5)) == [0.5, 0.5, 0.5]
    assert rates(opt.replace(group="body/*", learning_rate=0.5)) == [0.1, 0.5, 0.5]
    assert rates(opt.replace(group="b*", learning_rate=0.5)) == [0.1, 0.5, 0.5]
    assert rates(opt.replace(group="l*", learning_rate=0.5)) == [0.1, 0.5, 0.4]
    leaves = jax.tree.leaves(opt.replace(group="*", learning_rate=jnp.float32(0.5)))
    assert len(set(map(id, leaves))) == len(leaves)  # or they could not be donated


def test_a_glob_passes_over_groups_that_lack_the_name():
    opt = grouped().replace(group="*", peak_value=0.7, weight_decay=0.0)
    assert rates(opt) == [0.7, 0.7, 0.4]
    assert opt.inner.inner["head"].weight_decay == 0


def test_replace_reaches_into_a_schedule_without_a_retrace():
    old = eqopt.Chain(eqopt.ClipByGlobalNorm(9), SGD(schedules.WarmupCosine(0.1, 0, 10))).init(1.0)
    new = old.replace(peak_value=0.5)
    assert jax.tree.structure(new) == jax.tree.structure(old)
    assert jax.tree.map(jax.typeof, jax.tree.leaves(new)) == [
        *map(jax.typeof, jax.tree.leaves(old))
    ]
    assert_close(new.step(1.0, 1.0)[0], 0.5, 1e-7)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"peak_value": 1}, TypeError, r'ambiguous.*group="\*"'),
        ({"group": "*", "peek_value": 1}, TypeError, "Did you mean peak_value"),
        ({"group": "*", "nesterov": True}, TypeError, "is an option"),
        ({"group": "x*", "learning_rate": 1}, TypeError, "There are: body, body/low"),
        ({"group": ["head"], "learning_rate": 1}, TypeError, "There are: body, body/low"),
        ({"group": "body/rest", "b1": 0.5}, TypeError, "no hyperparameter b1 in group"),
        ({"group": "head", "peak_value": -1}, ValueError, "at least 0"),
        ({"group": "head", "peak_value": lambda step: 1}, TypeError, "not a schedule"),
        ({"group": "head", "peak_value": 1, "learning_rate": 1}, TypeError, "peak_value"),
    ],
)
def test_a_wrong_replacement(changes, error, message):
    with pytest.raises(error, match=message):
        grouped().replace(**changes)


# Weighted accumulation


def accumulated(opt, *batches):
    param, opt = jnp.zeros(()), opt.init(jnp.zeros(()))
    for grad, weight in batches:
        param, opt = opt.step(jnp.float32(grad), param, weight=weight, value=jnp.float32(2 * grad))
    return pytest.approx(-float(param))


def test_micro_batches_count_by_their_tokens():
    opt = eqopt.MultiSteps(SGD(1.0), 2)
    assert accumulated(opt, (1, 1), (5, 3)) == 4
    assert accumulated(opt, (1, 1), (5, 3), (2, np.int64(30)), (6, jnp.array(10))) == 4 + 3
    assert accumulated(opt, (1, None), (5, 3)) == 4
    assert accumulated(opt, (np.nan, 0), (5, 3)) == 5  # a batch of padding alone
    assert accumulated(opt, (np.nan, 0), (np.nan, 0)) == 0


@pytest.mark.slow
def test_weights_in_other_stacks():
    class ByValue(eqopt.AbstractTreeRule):
        needs = ("value",)

        def apply(self, grads, params, ctx):
            return {name: x - ctx.value for name, x in params.items()}, self

    opt = eqopt.MultiSteps(SGD(1.0), 2)
    assert accumulated(eqopt.SkipNonFinite(opt), (1, 1), (np.nan, 7), (5, 3)) == 4
    assert accumulated(eqopt.SkipNonFinite(opt), (1, 1), (np.nan, 0), (5, 3)) == 4
    assert accumulated(eqopt.MultiSteps(opt, 2), (1, 1), (5, 3), (9, 2), (9, 14)) == 8
    assert accumulated(eqopt.MultiSteps(SGD(1.0), 2, use_grad_mean=False), (1, 1), (5, 3)) == 16
    assert accumulated(eqopt.MultiSteps(ByValue(), 2), (1, 1), (5, 3)) == 8


def test_a_wrong_weight():
    with pytest.raises(TypeError, match="nothing accumulates"):
        accumulated(SGD(1.0), (1, 2))
    with pytest.raises(TypeError, match="weight must be a scalar"):
        accumulated(eqopt.MultiSteps(SGD(1.0), 2), (1, np.ones(2)))


# partition and master weights


def test_partition_is_that_of_equinox():
    model = mlp()
    opt = eqopt.Groups(some=(Role.BIAS, SGD(0.1)), rest=SGD(0.2))
    found = opt.init(model, frozen="layers.1.*").partition(model)
    assert eqx.tree_equal(found, eqx.partition(model, first_layer(model)))
    with pytest.raises(TypeError, match=r"not those that SGD\.init saw"):
        SGD(0.1).init(model).partition(mlp(width=3))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_goes_on_from_the_master_weights(dtype):
    full = mlp(width=2)
    half = cast(full, dtype)
    opt = SGD(2.0**-14).init(half, master=full)
    assert_close(opt.master_params(half), full, 1e-7)
    half, opt = opt.step(gradient_like(half), half)
    expected = eqx.apply_updates(full, gradient_like(full, -(2.0**-14)))
    assert_close(opt.master_params(half), expected, 1e-7)


def test_master_params_widens_frozen_weights_and_leaves_the_rest():
    model = {"a": jnp.ones(2, jnp.bfloat16), "b": jnp.ones(2, jnp.bfloat16), "n": jnp.arange(2)}
    found = SGD(0.1).init(model, frozen="b").master_params(model)
    assert_same_bits(found, {"a": jnp.ones(2), "b": jnp.ones(2), "n": jnp.arange(2)})


def test_a_wrong_master():
    half = cast(mlp(width=2), jnp.bfloat16)
    with pytest.raises(ValueError, match="must be master cast"):
        SGD(0.1).init(half, master=mlp(width=2, seed=1))
    with pytest.raises(TypeError, match="master is not shaped like the model"):
        SGD(0.1).init(half, master=mlp(width=3))
    with pytest.raises(ValueError, match="compensated"):
        SGD(0.1).init(half, master=mlp(width=2), storage=eqopt.Storage(rounding="nearest"))
