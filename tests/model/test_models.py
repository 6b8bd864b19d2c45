"""Real Equinox models, with all that they hold besides weights."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

import eqopt
from tests.support import assert_close, assert_same_bits, gradient_like, mlp


class Everything(eqx.Module):
    tied: eqx.nn.Shared
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    blocks: eqx.nn.Linear
    permutation: jax.Array
    key: jax.Array

    def __init__(self, key):
        keys = jax.random.split(key, 5)
        pair = eqx.nn.Embedding(6, 8, key=keys[0]), eqx.nn.Linear(8, 6, key=keys[1])
        self.tied = eqx.nn.Shared(pair, lambda p: p[1].weight, lambda p: p[0].weight)
        self.norm = eqx.nn.BatchNorm(8, "batch", mode="batch")
        self.dropout = eqx.nn.Dropout(0.1)
        self.blocks = eqx.filter_vmap(lambda k: eqx.nn.Linear(8, 8, key=k))(keys[2:4])
        self.permutation = jnp.arange(8)[::-1]
        self.key = keys[4]

    def __call__(self, token, state):
        embed, head = self.tied()
        x, state = self.norm(embed(token)[self.permutation], state)
        x, _ = jax.lax.scan(lambda x, block: (x + jnp.tanh(block(x)), None), x, self.blocks)
        return head(self.dropout(x, key=self.key)), state


def test_the_full_recipe_trains_a_model_with_everything(lenient):
    def loss(model, state, tokens):
        logits, state = jax.vmap(model, (0, None), (0, None), axis_name="batch")(tokens, state)
        return -jnp.mean(jax.nn.log_softmax(logits)[tokens, (tokens + 1) % 6]), state

    @eqx.filter_jit(donate="all")
    def step(model, state, opt):
        model, opt, (value, state) = opt.descend(loss, model, state, jnp.arange(6), has_aux=True)
        return model, state, opt, value

    model, state = eqx.nn.make_with_state(Everything)(jax.random.key(0))
    spared = eqopt.Role.BIAS, eqopt.Role.NORM
    opt = eqopt.Groups(
        blocks=(eqopt.Role.MATRIX, eqopt.Muon(0.02)),
        rest=eqopt.AdamW(
            eqopt.schedules.WarmupCosine(0.05, 5, 100), weight_decay=0.1, no_decay=spared
        ),
    )
    opt = eqopt.SkipNonFinite(
        eqopt.MultiSteps(eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), opt), 2)
    ).init(model)
    for _ in range(200):
        model, state, opt, value = step(model, state, opt)
    assert value < 0.05
    fresh = Everything(jax.random.key(0))
    assert_same_bits((model.key, model.permutation), (fresh.key, fresh.permutation))


def test_what_a_state_index_holds_is_no_parameter():
    norm = eqx.nn.BatchNorm(2, "batch", mode="ema")
    assert set(eqopt.Adam(0.1).init(norm).state["mu"]) == {"weight", "bias"}
    assert set(eqopt.Adam(0.1).init((norm, eqx.nn.State(norm))).state["mu"]) == {
        "0.weight",
        "0.bias",
    }


class Learner(eqx.Module):
    weight: jax.Array
    inner_opt: eqopt.SGD

    def __init__(self):
        self.weight = jnp.ones(())
        self.inner_opt = eqopt.SGD(0.1, momentum=0.5).init({"weight": self.weight})

    def adapted_loss(self):
        params, _, _ = self.inner_opt.descend(
            lambda p: p["weight"] ** 2 / 2, {"weight": self.weight}
        )
        return params["weight"] ** 2 / 2  # (1 - rate)^2 weight^2 / 2


@pytest.mark.parametrize(
    "trainable", [None, "*", "*weight", Learner, eqopt.Role.OTHER, lambda m: m]
)
def test_a_held_optimizer_passes_through(trainable):
    model = Learner()
    opt = eqopt.SGD(1.0).init(model, trainable=trainable)
    new, _ = eqx.filter_jit(eqopt.SGD.step)(
        opt, eqx.filter_grad(Learner.adapted_loss)(model), model
    )
    assert_close(new.weight, 1 - 0.81, 1e-6)
    assert_same_bits(new.inner_opt, model.inner_opt)


@pytest.mark.parametrize(
    "trainable",
    [
        "inner_opt.learning_rate",
        "*.learning_rate",
        "inner_opt.*",
        eqopt.SGD,
        lambda m: m.inner_opt.learning_rate,
    ],
)
def test_a_held_optimizer_trains_when_named(trainable):
    model = Learner()
    new, _, _ = eqopt.SGD(0.1).init(model, trainable=trainable).descend(Learner.adapted_loss, model)
    assert_close((new.inner_opt.learning_rate, new.weight), (0.1 + 0.1 * 0.9, 1.0), 1e-6)


def test_a_model_that_holds_its_own_optimizer():
    class SelfTraining(eqx.Module):
        net: eqx.nn.MLP
        opt: eqopt.Adam

        @eqx.filter_jit
        def step(self):
            new, opt = self.opt.step(gradient_like(self), self)
            return SelfTraining(new.net, opt)

    model = SelfTraining(mlp(), eqopt.Adam(0.1))
    model = SelfTraining(model.net, model.opt.init(model)).step().step()
    assert_close(model.net.layers[0].bias, mlp().layers[0].bias - 0.2, 1e-5)
