"""`Distributed`, under `pmap` and under `shard_map` with and without `check_vma`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import eqopt
from eqopt import SGD, Distributed
from tests.support import assert_close

WAYS = ["pmap", "unchecked", "checked"]


def on_two(way, function, shared, split):
    """`function(shared, own)` on each of two devices, with the results stacked."""
    if way == "pmap":
        return jax.pmap(function, "i", in_axes=(None, 0))(shared, split)

    def one(shared, split):
        result = function(shared, jax.tree.map(lambda x: x[0], split))
        return jax.tree.map(lambda x: x[None], result)

    specs = {"in_specs": (P(), P("i")), "out_specs": P("i"), "check_vma": way == "checked"}
    return jax.jit(jax.shard_map(one, mesh=Mesh(jax.devices()[:2], "i"), **specs))(shared, split)


def loss(p, target):
    return (p - target) ** 2 / 2


@pytest.mark.parametrize("way", WAYS)
def test_replicas_take_the_mean_step(way):
    def run(p, target):
        opt = Distributed(SGD(0.5), replicas="i").init(p)
        descended, _, value = opt.descend(loss, p, target)
        own_value, grad = jax.value_and_grad(loss)(p, target)
        return descended, opt.step(grad, p, value=own_value)[0], value

    # The gradients are 1 and -3, and the losses 0.5 and 4.5.
    found = on_two(way, run, jnp.array(1.0), jnp.array([0.0, 4.0]))
    assert_close(found, tuple(np.full(2, x) for x in (1.5, 1.5, 2.5)), 0)


def test_a_loss_that_was_averaged_already_is_not_divided_again():
    def run(p, target, passes_value=True):
        value, grad = jax.value_and_grad(lambda p: jax.lax.pmean(loss(p, target), "i"))(p)
        opt = Distributed(SGD(0.5), replicas="i").init(p)
        return opt.step(grad, p, value=value if passes_value else None)[0]

    arguments = jnp.array(1.0), jnp.array([0.0, 4.0])
    assert_close(on_two("checked", run, *arguments), np.full(2, 1.5), 0)
    with pytest.raises(TypeError, match="value=loss"):
        on_two("checked", lambda *xs: run(*xs, passes_value=False), *arguments)


def test_replicas_that_each_hold_a_copy():
    def run(_, own):
        return Distributed(SGD(0.5), replicas="i").init(own[0]).descend(loss, *own)[0]

    found = on_two("checked", run, None, (jnp.ones(2), jnp.array([0.0, 4.0])))
    assert_close(found, np.full(2, 1.5), 0)


@pytest.mark.parametrize("way", WAYS[1:])
def test_a_search_sees_the_mean_loss(way):
    def run(p, target):
        search = eqopt.Backtracking(SGD(1.0), store_grad=True)
        p, opt, _ = Distributed(search, replicas="i").init(p).descend(loss, p, target)
        return p, opt.inner.state["grad"]["params"]

    found = on_two(way, run, jnp.array(1.0), jnp.array([0.0, 4.0]))
    assert_close(found, (np.full(2, 2.0), np.zeros(2)), 0)


def test_replicas_are_weighted():
    def run(p, own):
        opt = Distributed(eqopt.MultiSteps(SGD(1.0), 1), replicas="i").init(p)
        return opt.step(own[0], p, weight=own[1])[0]

    found = on_two("pmap", run, jnp.array(0.0), (jnp.array([1.0, 5.0]), jnp.array([1, 3])))
    assert_close(found, np.full(2, -4.0), 0)


@pytest.mark.parametrize("way", WAYS[1:])
def test_all_shards_skip_together(way):
    def run(_, own):
        opt = Distributed(eqopt.LossScale(SGD(1.0), init_scale=8), shards="i").init(own[1])
        p, opt = opt.step(*own)
        return p, opt.metrics()["loss_scale"]

    found = on_two(way, run, None, (jnp.array([jnp.inf, 8.0]), jnp.ones(2)))
    assert_close(found, (np.ones(2), np.full(2, 4.0)), 0)


@pytest.mark.parametrize("way", WAYS)
def test_a_replicated_parameter_counts_once_in_the_norm(way):
    def run(shared, own):
        grads = {"shared": shared, "own": own}
        opt = Distributed(eqopt.Chain(eqopt.ClipByGlobalNorm(1), SGD(13.0)), shards="i")
        new, opt = opt.init(grads).step(grads, grads)
        return new, opt.metrics()["grad_norm"]

    new, norm = on_two(way, run, jnp.array(12.0), jnp.array([3.0, 4.0]))
    assert_close((new, norm), ({"shared": np.zeros(2), "own": np.zeros(2)}, np.full(2, 13)), 1e-5)


def test_what_would_be_wrong_is_refused():
    skipping = eqopt.MultiSteps(SGD(1.0), 2, should_skip=eqopt.skip_not_finite)
    by_width = eqopt.ScaleRatesByWidth(SGD(0.1), 4)
    for inner in (by_width, eqopt.LAMB(0.1), eqopt.Cautious(SGD(1.0)), eqopt.Prodigy(), skipping):
        Distributed(inner, replicas="i")
        with pytest.raises(TypeError, match="cannot go inside Distributed"):
            Distributed(inner, shards="i")
    with pytest.raises(TypeError, match=r"Distributed\(LossScale"):
        eqopt.LossScale(Distributed(SGD(1.0), replicas="i"))
    with pytest.raises(ValueError, match="both"):
        Distributed(SGD(1.0), replicas="i", shards=["i"])
