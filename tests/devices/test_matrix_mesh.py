"""The matrix rules step each matrix as if alone, and under a mesh on one device."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import eqopt
from benchmarks.mesh import compiled_step, flops
from tests.support import assert_close, random_problem, trajectory

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
RULES = [eqopt.Muon, eqopt.NorMuon, *map(slow, (eqopt.WhitenedMuon, eqopt.SOAP, eqopt.Shampoo))]
COLLECTIVE = re.compile(r" (all-reduce|all-gather|all-to-all|collective-permute)(?:-start)?\(")


def make_mesh(kind=AxisType.Auto):
    return Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("x", "y"), axis_types=(kind, kind))


# For each text, a shape and where its (out, in) matrices are.
DECLARED = {
    "stack in 3*out": ((2, 4, 15), lambda x: [m.T for w in x for m in np.split(w, 3, 1)]),
    "out stack 2*in": ((5, 2, 8), lambda x: [m for i in (0, 1) for m in np.split(x[:, i], 2, 1)]),
    "in in out stack": ((2, 2, 5, 2), lambda x: [x[..., i].reshape(4, 5).T for i in (0, 1)]),
}


@pytest.mark.parametrize("rule", RULES)
def test_declared_layers_and_splits_step_as_if_alone(rule):
    shapes = {text: shape for text, (shape, _) in DECLARED.items()}
    params, grads = random_problem(shapes=dict(enumerate(shapes.values())), steps=12)

    def matrices(tree):
        cuts = (cut for _, cut in DECLARED.values())
        return np.array([m for i, cut in enumerate(cuts) for m in cut(np.asarray(tree[i]))])

    def by_step(tree):
        return np.array(
            [matrices({i: np.asarray(x)[t] for i, x in tree.items()}) for t in range(12)]
        )

    path, _ = trajectory(rule(0.01), params, grads, axes={str(i): x for i, x in enumerate(shapes)})
    alone = jax.jit(lambda p, g: trajectory(rule(0.01, outputs_last=False), p, g)[0])
    expected = list(map(alone, matrices(params), by_step(grads).swapaxes(0, 1)))
    assert_close(by_step(path), np.stack(expected, 1), 1e-5)


def test_a_scanned_kernel_is_a_stack_if_declared_and_otherwise_in_doubt():
    grad = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
    grads = np.geomspace(1, 1e-3, 12, dtype=np.float32)[:, None, None] * grad
    params, rule = jnp.zeros(grads.shape), eqopt.Muon(1.0, outputs_last=True)
    new, _ = rule.init(params, axes={"params": "stack in out"}).step(grads, params)
    assert_close(new, np.stack([rule.init(params[0]).step(grad, params[0])[0]] * 12), 1e-4)
    with pytest.raises(TypeError, match="has to know which axes"):
        rule.init(params)


@pytest.mark.parametrize(
    ("rule", "kind", "storage"),
    [
        (eqopt.Muon, AxisType.Explicit, eqopt.Storage()),
        (eqopt.NorMuon, AxisType.Auto, eqopt.Storage(pack=True)),
        slow(eqopt.SOAP, AxisType.Auto, eqopt.Storage(shard_over="x")),
        slow(eqopt.Shampoo, AxisType.Explicit, eqopt.Storage("int8")),
    ],
)
def test_results_and_shardings_are_unchanged(rule, kind, storage):
    shapes = {"a": (4, 4), "b": (4, 4), "c": (4, 4), "fused": (2, 4, 12), "tall": (6, 4)}
    specs = {"a": P("x", "y"), "b": P(), "c": P(), "fused": P("x"), "tall": P(None, ("x", "y"))}
    params, grads = random_problem(shapes=shapes, steps=12)
    inner = rule(0.01, weight_decay=0.1, no_decay="a", outputs_last=False)
    template = eqopt.SkipNonFinite(eqopt.ScaleRates(inner, {"fused": jnp.array([0.5, 2]), "b": 3}))
    step = jax.jit(lambda grads, params, opt: opt.step(grads, params))

    def train(place, **options):
        new = place(params)
        opt = template.init(new, axes={"fused": "stack in 3*out"}, **options)
        for t in range(12):
            new, opt = step(place({name: np.asarray(x)[t] for name, x in grads.items()}), new, opt)
        return new

    shardings = {name: NamedSharding(make_mesh(kind), spec) for name, spec in specs.items()}
    found = train(lambda tree: jax.device_put(tree, shardings), storage=storage)
    assert_close(found, train(lambda tree: tree), 1e-5)
    assert all(x.sharding.is_equivalent_to(shardings[name], x.ndim) for name, x in found.items())


@pytest.mark.parametrize(
    ("rule", "kind", "sharded"),
    [
        (eqopt.Muon, AxisType.Auto, False),
        (eqopt.Muon, AxisType.Explicit, True),
        slow(eqopt.NorMuon, AxisType.Auto, True),
        slow(eqopt.SOAP, AxisType.Explicit, False),
        slow(eqopt.Shampoo, AxisType.Auto, True),
    ],
)
def test_devices_divide_the_work_even_where_no_shape_has_a_matrix_for_each(rule, kind, sharded):
    shapes = [(2, 128, 96), (96, 128), (96, 128)]
    share = flops(rule(0.01), shapes, make_mesh(kind), sharded) / flops(rule(0.01), shapes)
    assert share < 1.5 / 4  # shape by shape it would be 2 / 4


def test_a_device_orthogonalises_whole_matrices_without_collectives():
    text = compiled_step(eqopt.Muon(0.01), [(8, 8)] * 4, make_mesh(), sharded=True).as_text()
    iterations = [body for body in text.split("\n\n") if " dot(" in body]
    assert iterations and not any(map(COLLECTIVE.search, iterations))
    assert set(re.findall(r"f32\[([\d,]+)\]\S* dot\(", text)) == {"8,8"}


@pytest.mark.slow
def test_sweeps_and_derivatives_pass_through_the_division():
    params, grads = random_problem(shapes={"a": (3, 4, 4), "b": (4, 2)}, steps=2)

    @jax.jit
    def slopes(params, grads):
        def outcome(rate, beta):
            path, _ = trajectory(eqopt.Muon(rate, beta=beta, outputs_last=False), params, grads)
            return sum(jnp.sum(x[-1] ** 2) for x in path.values())

        return jax.vmap(jax.grad(outcome, (0, 1)))(jnp.array([0.1, 0.2]), jnp.array([0.5, 0.9]))

    placed = jax.device_put((params, grads), NamedSharding(make_mesh(), P()))
    assert_close(slopes(*placed), slopes(params, grads), 1e-4)


def on_two_devices(tree):
    return jax.device_put(tree, NamedSharding(Mesh(jax.devices()[:2], "x"), P()))


def test_a_factor_of_zero_holds_a_matrix_against_a_nan_on_a_mesh_too():
    params = on_two_devices({"w": jnp.ones((4, 4)), "v": jnp.ones((4, 4))})
    opt = eqopt.ScaleRates(eqopt.Muon(0.1), {"w": 0}).init(params, axes={"*": "out in"})
    new, _ = opt.step(jax.tree.map(lambda x: x * jnp.nan, params), params)
    assert np.all(new["w"] == 1) and np.isnan(new["v"]).all()


class NoisyMuon(eqopt.Muon):
    def matrix_axes(self, slot, leaf):
        return leaf.axes

    def step_matrices(self, grad, param, state, leaf):
        noise = jax.random.normal(leaf.key, grad.shape)
        return super().step_matrices(grad + noise, param, state, leaf)


def test_a_matrix_rule_draws_the_same_noise_on_a_mesh():
    def stepped(params):
        return NoisyMuon(0.1).init(params, axes={"*": "... in out"}).step(params, params)[0]

    params = {"a": jnp.ones((3, 4)), "b": jnp.ones((3, 4)), "stack": jnp.ones((2, 3, 4))}
    assert_close(stepped(on_two_devices(params)), stepped(params), 1e-5)
