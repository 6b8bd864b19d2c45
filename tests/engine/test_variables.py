"""`descend` keeps what the loss writes into a Flax NNX module."""

import jax
import jax.numpy as jnp
import pytest

import eqopt
from tests.support import assert_close

nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
pytestmark = pytest.mark.usefixtures("lenient")


def network():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), nnx.BatchNorm(8, rngs=rngs))


def loss(model):
    y = model(jnp.arange(32.0).reshape(4, 8))
    return jnp.sum(y**3), y


def by_descend(model, opt):
    model, opt, (_, y) = opt.descend(loss, model, has_aux=True)
    return model, opt, y


def by_flax(model, opt):
    grads, y = nnx.grad(loss, has_aux=True)(model)
    return *opt.step(grads, model), y


def run(step):
    model, outputs = network(), []
    opt = eqopt.SGD(0.01).init(model)
    for _ in range(3):
        model, opt, y = step(model, opt)
        outputs.append(y)
    return outputs, jax.tree.leaves(nnx.state(model, (nnx.BatchStat, nnx.RngCount)))


def test_dropout_and_batch_statistics_move_on_as_under_nnx_grad():
    assert_close(run(nnx.jit(by_descend)), run(nnx.jit(by_flax)), 1e-5)


class Noisy(nnx.Module):
    def __init__(self, rngs):
        self.rngs, self.scale = rngs, nnx.Param(jnp.ones(()))

    def __call__(self):
        return self.scale * jax.random.uniform(self.rngs())


def draws(count):
    rngs = nnx.Rngs(0)
    return jnp.stack([jax.random.uniform(rngs()) for _ in range(count)])


@pytest.mark.parametrize("method", ["descend", "descend under jax.jit", "step"])
def test_layers_that_share_a_key_draw_different_numbers(method):
    def both(model):
        numbers = jnp.stack([model["a"](), model["b"]()])
        return numbers.sum(), numbers

    def descend(model, opt):
        return opt.descend(both, model, has_aux=True)

    rngs = nnx.Rngs(0)
    model, drawn = {"a": Noisy(rngs), "b": Noisy(rngs)}, []
    opt = eqopt.SGD(0.0).init(model)
    for _ in range(2):
        if method == "descend":
            model, opt, (_, numbers) = descend(model, opt)
        elif method == "descend under jax.jit":
            model, opt, (_, numbers) = jax.jit(descend)(model, opt)
        else:
            _, numbers = both(model)
            model, opt = opt.step(jax.tree.map(lambda x: x, model), model)
        drawn.append(numbers)
    assert_close(jnp.concatenate(drawn), draws(4), 1e-6)


@pytest.mark.parametrize("has_state", [True, False])
@pytest.mark.parametrize("size", [None, 1], ids=["whole", "microbatched"])
def test_keys_that_are_passed_as_an_argument_move_on(size, has_state):
    def noisy(model, x, rngs):
        numbers = jnp.stack([jax.random.uniform(rngs()) for _ in x])
        return jnp.mean(model.scale * x * numbers), numbers

    loss_fn = noisy if size is None else eqopt.microbatched(noisy, size, has_aux=True)
    model, rngs, drawn = Noisy(nnx.Rngs(1) if has_state else None), nnx.Rngs(0), []
    opt = eqopt.SGD(0.0).init(model)
    for _ in range(2):
        model, opt, (_, numbers) = opt.descend(loss_fn, model, jnp.ones(2), rngs, has_aux=True)
        drawn.append(numbers)
    assert_close(jnp.concatenate(drawn), draws(4), 1e-6)


def test_a_variable_that_the_loss_replaces_is_refused():
    def counting(model):
        model.calls = nnx.BatchStat(model.calls[...] + 1)
        return model.scale[...]

    model = Noisy(None)
    model.calls = nnx.BatchStat(jnp.zeros(()))
    with pytest.raises(TypeError, match=r"self\.calls\[\.\.\.\] = value"):
        eqopt.SGD(0.1).init(model).descend(counting, model)


def test_a_bare_array_is_kept_whether_the_loss_or_a_flax_transform_assigns_it():
    @nnx.remat
    def counting(model):
        model.calls += 1
        return model.scale * model.constant

    model = Noisy(None)
    model.calls, model.constant = jnp.zeros(()), jnp.array(3.0)
    model, _, _ = eqopt.SGD(1.0).init(model).descend(counting, model)
    assert (model.calls, model.constant, model.scale[...]) == (1, 3, -2)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        nnx.remat,
        nnx.jit,
        lambda f: lambda model, x: nnx.vmap(f, in_axes=(None, 0))(model, x).mean(),
    ],
)
def test_microbatched_refuses_to_lose_a_bare_array_that_the_loss_changes(transform):
    def reading(model, x):
        return model.scale * model.constant * x.mean()

    def counting(model, x):
        model.calls += 1
        return reading(model, x)

    model, x = Noisy(None), jnp.arange(4.0)
    model.calls, model.constant = jnp.zeros(()), jnp.array(3.0)
    assert eqopt.microbatched(transform(reading), 2)(model, x) == 4.5
    with pytest.raises(TypeError, match=r"plain attributes.*\n  calls\nHold"):
        eqopt.microbatched(transform(counting), 2)(model, x)


def test_load_shares_the_variables_that_like_shares(tmp_path):
    def build():
        rngs = nnx.Rngs(0)
        model = {"a": Noisy(rngs), "b": Noisy(rngs)}
        model["b"].scale = model["a"].scale
        return model

    eqopt.save(tmp_path / "model", build())
    model = eqopt.load(tmp_path / "model", build())
    assert model["a"].scale is model["b"].scale
    assert_close(jnp.stack([model["a"](), model["b"]()]), draws(2), 1e-6)


def test_load_keeps_two_models_apart_although_like_holds_one_twice(tmp_path):
    def build(scale):
        model = {"a": Noisy(nnx.Rngs(0)), "b": Noisy(None)}
        model["a"].scale = model["b"].scale = nnx.Param(jnp.array(scale))
        return model

    eqopt.save(tmp_path / "models", [build(1.0), build(2.0)])
    models = eqopt.load(tmp_path / "models", [build(0.0)] * 2)
    assert [model["a"].scale[...] for model in models] == [1, 2]
    assert all(model["a"].scale is model["b"].scale for model in models)


def test_a_batch_that_a_guard_skips_leaves_the_statistics_finite():
    @nnx.jit
    def step(model, opt, x):
        return opt.descend(lambda model: model(x).sum(), model)[:2]

    model = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
    opt = eqopt.SkipNonFinite(eqopt.SGD(0.1)).init(model)
    for first in (jnp.nan, 2.0):
        model, opt = step(model, opt, jnp.array([[first], [6.0]]))
    assert opt.skipped == 1
    assert (model.mean[0], model.var[0]) == (0.5 * 4, 0.5 * 1 + 0.5 * 4)


def test_an_nnx_optimizer_resumes_from_a_checkpoint(tmp_path):
    def build(learning_rate):
        model, tx = Noisy(None), eqopt.to_optax(eqopt.SGD(learning_rate, momentum=0.5))
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model.scale[...])(model))
        return model, optimizer

    eqopt.save(tmp_path / "run", step(*build(1.0)))
    model, _ = step(*eqopt.load(tmp_path / "run", build(1.0)))
    assert model.scale[...] == 1 - 1 - 1.5
    with pytest.raises(TypeError, match="other hyperparameters"):
        eqopt.load(tmp_path / "run", build(2.0))
