"""The layers of Flax NNX and linen, and paramax's wrappers, with and without a trace."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import Role
from tests.model.readings import readings, roles_and_axes
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("lenient")

KEY = jax.random.key(0)
IDS = np.zeros((2, 5), np.int32)
X = np.arange(6, dtype=np.float32).reshape(3, 2)


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))


def tied_net(nnx):
    """A net with one variable in two places, and a loss whose gradient is 3."""

    class Net(nnx.Module):
        def __init__(self):
            self.second = self.first = nnx.Param(jnp.asarray(X))

    def loss(net):
        return jnp.sum(net.first[...]) + 2 * jnp.sum(net.second[...])

    return Net(), loss


def nnx_net(nnx):
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(7, 4, rngs=rngs)
            self.conv = nnx.Conv(4, 4, (3,), feature_group_count=2, rngs=rngs)
            self.up = nnx.ConvTranspose(4, 6, (3,), use_bias=False, rngs=rngs)
            self.back = nnx.ConvTranspose(6, 4, (3,), transpose_kernel=True, rngs=rngs)
            self.norm = nnx.BatchNorm(4, use_bias=False, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(2, 4, 6, decode=False, rngs=rngs)
            self.stack = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(
                jax.random.split(KEY, 3)
            )
            self.lora = nnx.LoRA(4, 2, 4, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)
            self.head = nnx.Linear(4, 7, use_bias=False, rngs=rngs)

        def __call__(self, ids):
            x = self.norm(self.back(self.up(self.conv(self.embed(ids)))))
            x += self.attention(x)
            run = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
            return self.head(self.dropout(self.lora(run(x, self.stack))))

    return nnx.eval_shape(lambda: Net(nnx.Rngs(0)))


ATTENTION = {"attention.out.kernel": "MATRIX in in out", "attention.out.bias": "BIAS out"}
for projection in "query", "key", "value":
    ATTENTION[f"attention.{projection}.kernel"] = "MATRIX in out out"
    ATTENTION[f"attention.{projection}.bias"] = "BIAS out out"
NNX_NET = ATTENTION | {
    "embed.embedding": "EMBEDDING in out",
    "conv.kernel": "MATRIX in in 2*out",
    "conv.bias": "BIAS out",
    "up.kernel": "MATRIX in in out",
    "back.kernel": "MATRIX in out in",
    "back.bias": "BIAS out",
    "norm.scale": "NORM out",
    "stack.kernel": "MATRIX stack in out",
    "stack.bias": "BIAS stack out",
    "lora.lora_a": "MATRIX in out",
    "lora.lora_b": "MATRIX in out",
    "head.kernel": "MATRIX in out",
}


def test_nnx_layers_are_read_by_their_class_and_the_trace_agrees(nnx):
    net = nnx_net(nnx)
    assert readings(net) == {name: (text, "layer") for name, text in NNX_NET.items()}
    traced = NNX_NET | {"head.kernel": "HEAD in out"}
    assert roles_and_axes(net, trace=lambda net: net(IDS)) == traced

    graph, params, rest = nnx.split(net, nnx.Param, ...)
    rest = jax.tree.map(lambda x: KEY if x.dtype == KEY.dtype else jnp.ones(x.shape, x.dtype), rest)
    found = roles_and_axes(params, trace=lambda p: nnx.merge(graph, p, rest, copy=True)(IDS))
    assert found == traced


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.Dense(4, name="dense")(nn.RMSNorm(name="norm")(x)), None


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x = nn.Conv(4, (3,), name="conv")(nn.Embed(7, 4, name="embed")(ids))
        x += nn.SelfAttention(2, qkv_features=6, name="attention")(nn.LayerNorm(name="norm")(x))
        stack = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        x, _ = stack(name="stack")(x, None)
        boxed = nn.with_partitioning(nn.initializers.normal(), (None, None))
        return nn.Dense(7, use_bias=False, kernel_init=boxed, name="head")(x)


def test_linen_layers_are_read_by_their_names_where_the_rank_is_the_usual_one():
    params = jax.eval_shape(LinenNet().init, KEY, IDS)["params"]
    by_name = {
        "embed.embedding": "EMBEDDING in out",
        "conv.bias": "BIAS out",
        "attention.out.bias": "BIAS out",
        "norm.scale": "NORM out",
        "norm.bias": "NORM out",
        "head.kernel.value": "MATRIX in out",
    }
    found = readings(params)
    assert {name: text for name, (text, source) in found.items() if source != "-"} == by_name

    found = roles_and_axes(params, trace=lambda p: LinenNet().apply({"params": p}, IDS))
    assert found == by_name | ATTENTION | {
        "conv.kernel": "MATRIX in in out",
        "stack.dense.kernel": "MATRIX stack in out",
        "stack.dense.bias": "BIAS stack out",
        "stack.norm.scale": "NORM stack out",
        "head.kernel.value": "HEAD in out",
    }


def test_names_count_only_in_a_dict_that_holds_exactly_one_layers():
    model = {"kernel": X, "bias": X[0], "noise": X[0], "prior": {"loc": X[0], "scale": X[1]}}
    assert {source for _, source in readings(model).values()} == {"-"}


def test_the_trace_overrides_a_mere_name():
    model = {"a": {"kernel": X}, "b": {"scale": X[:, 0]}}
    found = roles_and_axes(
        model, trace=lambda p: p["a"]["kernel"] @ X[0] * jnp.exp(p["b"]["scale"])
    )
    assert found == {"a.kernel": "HEAD out in", "b.scale": "OTHER out"}


def test_only_a_param_trains_unless_more_is_asked_for(nnx):
    class Count(nnx.Variable):
        pass

    class Net(nnx.Module):
        def __init__(self):
            self.weight, self.count, self.table = nnx.Param(X[0]), Count(X[0]), jnp.asarray(X)

    net = Net()
    assert set(readings(net)) == {"weight"}
    assert set(readings(net, trainable=(nnx.Param, Count, "table"))) == {"weight", "count", "table"}
    new, _ = eqopt.SGD(1.0).init(net).step(net, net)
    assert_close((new.weight[...], new.count[...], new.table), (0 * X[0], X[0], X), 0)
    with pytest.raises(TypeError, match="trainable='count'"):
        eqopt.SGD(1.0).init(nnx.state(net, Count))


@pytest.mark.parametrize("how", ["nnx.grad", "jax.grad", "descend", "transformed", "nnx.jit"])
def test_a_shared_variable_stays_shared_and_gets_its_whole_gradient(nnx, how):
    net, loss = tied_net(nnx)
    opt = eqopt.SGD(1.0).init(net, trace=loss)
    clip = eqopt.ClipByGlobalNorm(100.0).init(net)
    steps = {
        "nnx.grad": lambda: opt.step(nnx.grad(loss)(net), net),
        "jax.grad": lambda: opt.step(jax.grad(loss)(net), net),
        "descend": lambda: opt.descend(loss, net),
        "transformed": lambda: opt.step(clip.update(jax.grad(loss)(net))[0], net),
        "nnx.jit": lambda: nnx.jit(lambda net, opt: opt.descend(loss, net))(net, opt),
    }
    new = steps[how]()[0]
    assert new.first is new.second
    assert_close(new.first[...], X - 3, 0)
    assert "second" not in opt.summary()


def test_tree_arithmetic_refuses_a_gradient_that_is_split_between_places(nnx):
    net, loss = tied_net(nnx)
    for other, expected in [(nnx.grad(loss)(net), X + 3), (eqopt.tree.zeros_like(net), X)]:
        assert_close(eqopt.tree.add_scalar_mul(net, 1, other).second[...], expected, 0)
    with pytest.raises(TypeError, match=r"nnx\.grad"):
        eqopt.tree.add_scalar_mul(net, 1, jax.grad(loss)(net))


def test_layers_that_share_their_keys_still_do_after_any_rebuilding(nnx):
    class Net(nnx.Module):
        def __init__(self):
            self.scale = nnx.Param(jnp.ones(()))
            self.second = self.first = nnx.Rngs(0)

    net = Net()
    net.first()
    solved = eqopt.minimize(eqopt.LBFGS(), lambda net: (net.scale[...] - 2) ** 2, net).params
    for new in solved, eqopt.tree.cast(net, jnp.float16), eqopt.tree.zeros_like(net):
        assert new.first.default.count is new.second.default.count
        assert new.first.default.count[...] == 1


def test_non_trainable_is_frozen_and_other_wrappers_are_traced():
    paramax = pytest.importorskip("paramax")
    fixed, normed = (eqx.nn.Linear(2, 2, key=key) for key in jax.random.split(KEY))
    normed = eqx.tree_at(lambda x: x.weight, normed, replace_fn=paramax.WeightNormalization)
    model = [paramax.non_trainable(fixed), normed]

    def forward(model):
        fixed, normed = paramax.unwrap(model)
        return normed(fixed(X[0]))

    found = roles_and_axes(model, trace=forward)
    assert (found["0.weight.tree"], found["1.weight.weight"]) == ("MATRIX out in", "HEAD out in")
    arrays = eqx.filter(model, eqx.is_array)
    assert_close(
        eqopt.tree.add_scalar_mul(arrays, -1, arrays), jax.tree.map(jnp.zeros_like, arrays), 0
    )
    for trainable in None, "*":
        opt = eqopt.AdamW(0.1, no_decay=Role.BIAS).init(model, trainable=trainable)
        assert set(opt.state["mu"]) == {"1.bias", "1.weight.weight", "1.weight.scale.args.0"}


def test_scion_takes_no_axis_of_a_general_linear_layer_for_a_kernel_position(nnx):
    kernel = jax.random.normal(KEY, (2, 2, 3))
    layer = nnx.LinearGeneral(
        (2, 2), 3, axis=(-2, -1), use_bias=False, kernel_init=lambda *_: kernel, rngs=nnx.Rngs(0)
    )
    new, _ = eqopt.Scion(1.0).init(layer).step(nnx.state(layer), layer)
    flat = {"w": kernel.reshape(4, 3)}
    expected, _ = eqopt.Scion(1.0).init(flat, axes={"w": "in out"}).step(flat, flat)
    assert_close(new.kernel[...].reshape(4, 3), expected["w"], 1e-5)


def test_the_batch_statistics_of_linen_train_only_if_they_are_named():
    variables = nn.BatchNorm(use_running_average=True).init(KEY, X)
    ones = jax.tree.map(jnp.ones_like, variables)
    for trainable, mean in ((None, 0), ("*", -1)):
        new, _ = eqopt.SGD(1.0).init(variables, trainable=trainable).step(ones, variables)
        assert new["params"]["bias"].tolist() == [-1, -1]
        assert new["batch_stats"]["mean"].tolist() == [mean, mean]


@pytest.mark.parametrize("head", ["head", "head.*", lambda model: model["head"]])
def test_a_shared_variable_is_picked_through_any_of_its_places(nnx, head):
    shared = nnx.Param(jnp.ones(()))
    model = {"body": {"w": shared}, "head": {"w": shared, "b": nnx.Param(jnp.ones(()))}}
    assert set(eqopt.Adam(0.1).init(model, trainable=head).state["mu"]) == {"body.w", "head.b"}
    assert not eqopt.Adam(0.1).init(model, frozen=head).state


def test_state_from_a_run_that_trained_the_batch_statistics_still_loads():
    variables = {"params": {"w": jnp.ones(2)}, "batch_stats": {"mean": jnp.ones(2)}}
    _, old = eqopt.Adam(0.1).init(variables, trainable="*").step(variables, variables)
    with pytest.warns(UserWarning, match="batch_stats.mean"):
        assert eqopt.Adam(0.1).init(variables).load_state_dict(old.state_dict()).count == 1
