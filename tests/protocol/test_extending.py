"""What the built-ins can do, a user can do with public names alone."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import SGD
from tests.support import assert_close, assert_same_bits, random_problem, trajectory

ONE = jnp.array(1.0)


class Dion(eqopt.AbstractMatrixRule):
    """Ahn et al., Dion: Distributed orthonormalized updates, 2025. Algorithm 1."""

    mu: eqopt.Hyper = eqopt.hyper(0.95, at_least=0, below=1)
    rank: int = eqopt.option(2, at_least=1)

    exact_slots = ("momentum", "basis")

    def init_matrices(self, param, leaf):
        batch, _, cols = leaf.axes.matrix_shape
        basis = jnp.tile(jnp.eye(cols, self.rank, dtype=param.dtype), (batch, 1, 1))
        return {"momentum": jnp.zeros_like(param), "basis": basis}

    def step_matrices(self, grad, param, state, leaf):
        b = leaf.axes.to_matrices(state["momentum"] + grad)
        p, _ = jnp.linalg.qr(b @ state["basis"])
        r = b.mT @ p
        momentum = leaf.axes.from_matrices(b - (1 - self.mu) * p @ r.mT)
        q = r / (jnp.linalg.norm(r, axis=1, keepdims=True) + 1e-12)
        _, rows, cols = b.shape
        moved = self.moved(param, (rows / cols) ** 0.5 * p @ q.mT, leaf)
        return moved, {"momentum": momentum, "basis": q}


def test_dion_follows_its_paper_on_each_layer_of_a_stack(x64):
    params, grads = random_problem(np.float64, {"w": (2, 3, 5)}, steps=6)
    path, _ = trajectory(Dion(0.1, weight_decay=0.2), params, grads, axes={"w": "stack in out"})
    for layer in range(2):
        x, m, q = np.asarray(params["w"][layer]).T, 0, np.eye(3, 2)
        for g in np.asarray(grads["w"][:, layer]):
            b = m + g.T
            p = np.linalg.qr(b @ q).Q
            r = b.T @ p
            m, q = b - 0.05 * p @ r.T, r / np.linalg.norm(r, axis=0)
            x = x - 0.1 * (np.sqrt(5 / 3) * p @ q.T + 0.2 * x)
        assert_close(path["w"][-1, layer].T, x, 1e-10)


def test_dion_refuses_what_muon_refuses():
    with pytest.raises(TypeError, match="Dion has to know which axes"):
        Dion(0.1).init(jnp.ones((2, 3)))
    with pytest.raises(TypeError, match="bias: Dion updates matrices"):
        Dion(0.1).init(eqx.nn.Linear(2, 3, key=jax.random.key(0)))


class ConjugateGradients(eqopt.AbstractWolfeSolver):
    """Polak and Ribière's method, which restarts wherever its direction would lead uphill."""

    curv_rtol: eqopt.Hyper = eqopt.hyper(0.1, above=0, below=1)

    exact_slots = ("grad", "last_grad", "last_direction")

    def init_leaf(self, param, leaf):
        zeros = jnp.zeros_like(param)
        return super().init_leaf(param, leaf) | {"last_grad": zeros, "last_direction": zeros}

    def direction(self, grads, params, ctx):
        old, last, dot = (
            ctx.slot(self, "last_grad"),
            ctx.slot(self, "last_direction"),
            eqopt.tree.vdot,
        )
        beta = (dot(grads, grads) - dot(grads, old)) / dot(old, old)
        is_downhill = beta * dot(grads, last) < dot(grads, grads)
        beta = jnp.where((self.history_length > 0) & (beta > 0) & is_downhill, beta, 0)
        return {name: beta * last[name] - grad for name, grad in grads.items()}

    def learn(self, step, ctx):
        return ctx.with_slots(self, last_grad=step.grads, last_direction=step.direction)


def rosenbrock(p):
    return (1 - p["x"]) ** 2 + 100 * (p["y"] - p["x"] ** 2) ** 2


def test_minimize_drives_conjugate_gradients_to_convergence(x64):
    result = eqopt.minimize(ConjugateGradients(), rosenbrock, {"x": -1.2, "y": 1.0})
    assert result.converged and result.steps < 100  # steepest descent takes thousands
    assert_close(result.params, {"x": 1, "y": 1}, 1e-8)


@pytest.mark.slow
def test_conjugate_gradients_keep_to_bounds(x64):
    opt = eqopt.Projected(ConjugateGradients(), eqopt.projections.Box(-2, 0.5), on="x")
    result = eqopt.minimize(opt, rosenbrock, {"x": -1.2, "y": 1.0})
    assert result.converged
    assert_close(result.params, {"x": 0.5, "y": 0.25}, 1e-8)


class Accumulate(eqopt.AbstractWrapper):
    """Hands `inner` the weighted mean of every `every_k` gradients."""

    every_k: eqopt.Hyper = eqopt.hyper(at_least=1, integer=True)
    waiting: jax.Array = eqopt.tracked(0)
    _total: jax.Array = eqopt.tracked(0.0)

    traits = ("accumulates",)
    exact_slots = ("sum",)
    moves_weights = False

    def init_leaf(self, param, leaf):
        return {"sum": jnp.zeros_like(param)}

    def has_pending_gradients(self):
        return self.waiting > 0

    def apply(self, grads, params, ctx):
        weight = 1.0 if ctx.weight is None else ctx.weight
        sums = {name: x + weight * grads[name] for name, x in ctx.slot(self, "sum").items()}
        waiting, total = self.waiting + 1, self._total + weight
        is_full = waiting >= self.every_k
        means = {name: x / total for name, x in sums.items()}
        params, inner, applied = ctx.run(self.inner, means, params, when=is_full)
        sums, waiting, total = jax.tree.map(
            lambda x: jnp.where(is_full, 0, x), (sums, waiting, total)
        )
        opt = ctx.with_slots(self, sum=sums)
        return params, opt.evolve(inner=inner, waiting=waiting, _total=total), applied


@pytest.mark.parametrize("accumulator", [Accumulate, eqopt.MultiSteps])
def test_a_users_accumulator_is_treated_as_multi_steps_is(accumulator, tmp_path):
    template = eqopt.SkipNonFinite(eqopt.AverageWeights(accumulator(SGD(1.0), 2), None))
    p, opt = template.init(0 * ONE).step(ONE, 0 * ONE, weight=1)
    p, opt = opt.step(jnp.nan * ONE, p, weight=7)  # the guard drops this micro-batch alone

    with pytest.raises(TypeError, match="accumulated so far"):
        eqopt.export_torch_state(opt, ["params"])
    with pytest.raises(ValueError, match="accumulated gradients"):
        eqopt.SkipNonFinite(eqopt.AverageWeights(SGD(1.0), None)).init(p, carry=opt)
    eqopt.save(tmp_path / "run", opt)
    p, opt = eqopt.load(tmp_path / "run", template.init(p)).step(5 * ONE, p, weight=3)

    assert (p, opt.eval_params(p), opt.count, opt.skipped) == (-4, -4, 1, 1)
    assert eqopt.export_torch_state(opt, ["params"])["param_groups"][0]["lr"] == 1
    for refused in (
        lambda: accumulator(eqopt.LBFGS(), 2),
        lambda: eqopt.Groups(rest=template.inner),
    ):
        with pytest.raises(TypeError, match="cannot go inside"):
            refused()


class FixedScale(eqopt.AbstractWrapper):
    moves_weights = False

    def loss_factor(self):
        return jnp.array(1024.0)


def test_a_users_loss_scale():
    p = jnp.float16(1.0)
    opt = FixedScale(SGD(2.0**24)).init(p)
    assert opt.descend(lambda p: p.astype(jnp.float32) * 2.0**-26, p)[0] == 0.75
    with pytest.raises(TypeError, match="a loss has one scale"):
        eqopt.LossScale(FixedScale(SGD(1.0)))


class DataParallel(eqopt.AbstractWrapper):
    def replica_axes(self):
        return ("i",)


def test_a_users_replicas():
    step = jax.pmap(lambda grad: DataParallel(SGD(1.0)).init(ONE).step(grad, ONE)[0], "i")
    assert step(jnp.array([1.0, 3.0])).tolist() == [-1, -1]


class HalfRate(eqopt.AbstractWrapper):
    moves_weights = False

    def rate_factors(self, parameters):
        return {name: jnp.array(0.5) for name in parameters}


def test_a_users_rate_factors_reach_the_step_and_the_export():
    opt = HalfRate(SGD(1.0)).init(ONE)
    assert opt.step(ONE, ONE)[0] == 0.5
    assert eqopt.export_torch_state(opt, ["params"])["param_groups"][0]["lr"] == 0.5


def test_every_hook_runs_on_a_subclass_of_a_built_in_rule():
    class Hooked(eqopt.SGD):
        heard: jax.Array = eqopt.tracked(None)
        last: jax.Array = eqopt.tracked(0.0)

        def start(self, params, ctx):
            return self.evolve(heard=params["params"] + 6)

        def gradient(self, grads, params, ctx):
            return {"params": 2 * grads["params"]}

        def record(self, params, applied, ctx):
            return self.evolve(last=params["params"])

        def evaluate(self, params, ctx):
            return {"params": params["params"] + 10}

        def listen(self, value):
            return self.evolve(heard=self.heard + value)

        def report(self, metrics):
            return metrics | {"twice": 2 * self.heard}

    p, opt = Hooked(0.25).init(ONE).step(ONE, ONE)
    metrics = opt.observe(1.0).metrics()
    assert (p, opt.eval_params(p), metrics["last"], metrics["twice"]) == (0.5, 10.5, 0.5, 16)


def test_a_rule_for_one_parameter_keeps_its_own_constraint():
    class Positive(eqopt.SGD):
        def constrain(self, params, ctx):
            return {name: jnp.maximum(x, 0) for name, x in params.items()}

    assert Positive(3.0).init(ONE).step(ONE, ONE)[0] == 0


def test_a_hook_runs_on_a_transform():
    class Counted(eqopt.Scale):
        def report(self, metrics):
            return metrics | {"seen": self.count}

    _, opt = eqopt.Chain(Counted(1.0), SGD(0.1)).init(ONE).step(ONE, ONE)
    assert opt.metrics()["seen"] == 1


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"traits": ("gaurds",)}, "'gaurds'.*Did you mean 'guards'"),
        ({"traits": "guards"}, "must be a tuple"),
        ({"needs": ("valeu",)}, "Did you mean 'value'"),
        ({"refuses": {"serches": "no"}}, "Did you mean 'searches'"),
        ({"start": lambda self, param: {}}, r"name of a hook.*start\(self, params, ctx\)"),
        ({"report": 3}, "name of a hook"),
        ({"__annotations__": {"start": int}}, "field called start"),
    ],
)
def test_a_name_that_would_be_misread_is_refused_when_the_class_is_defined(members, message):
    with pytest.raises(TypeError, match=message):
        type("Faulty", (eqopt.AbstractWrapper,), members)


def test_an_apply_that_would_never_run_is_refused():
    with pytest.raises(TypeError, match="would never run"):
        type("Faulty", (eqopt.Adam,), {"apply": lambda self, grads, params, ctx: None})


def test_carry_does_not_mistake_a_users_slot_for_a_built_ins():
    class Unrelated(eqopt.AbstractRule):
        learning_rate: eqopt.Hyper = eqopt.hyper(0.1)

        def init_leaf(self, param, leaf):
            return {"trace": jnp.zeros_like(param)}

        def step_leaf(self, grad, param, state, leaf):
            return param, state

    class Related(eqopt.SGD):
        pass

    _, old = SGD(0.1, momentum=0.9).init(ONE).step(ONE, ONE)
    with pytest.raises(ValueError, match="SGD's state"):
        Unrelated().init(ONE, carry=old)
    assert Unrelated().init(ONE, carry=eqopt.Carry(old, drop=True)).state["trace"]["params"] == 0
    assert_same_bits(Related(0.1, momentum=0.9).init(ONE, carry=old).state, old.state)


class Noting(eqopt.Scale):
    noted: jax.Array = eqopt.tracked(0.0)

    def gradient(self, grads, params, ctx):
        return {name: 2 * grad for name, grad in grads.items()}

    def record(self, params, applied, ctx):
        return self.evolve(noted=self.step_size)


def test_a_transform_by_itself_runs_its_hooks():
    grad, transform = Noting(3.0).init(ONE).update(ONE, ONE)
    assert (grad, transform.noted) == (6, 3)
    with pytest.raises(TypeError, match="needs the parameters"):
        transform.update(ONE)


def test_a_transform_records_with_the_hyperparameters_of_its_update():
    opt = eqopt.Chain(Noting(lambda step: step.astype(float)), eqopt.MultiSteps(SGD(1.0), 4)).init(
        ONE
    )
    for _ in range(8):
        _, opt = opt.step(ONE, ONE)
    assert opt.metrics()["noted"] == 1


def test_only_a_wrapper_is_trusted_to_skip_itself():
    class Rule(SGD):
        skips_itself = True  # which step_leaf cannot honour, since it gets no context

    p, opt = eqopt.SkipNonFinite(Rule(0.1)).init(ONE).step(jnp.nan * ONE, ONE)
    assert (p, opt.count) == (1, 0)


def test_a_whole_tree_rule_does_not_ignore_a_factor_on_one_learning_rate():
    class Halved(eqopt.AbstractWrapper):
        moves_weights = False

        def rate_factors(self, parameters):
            return dict.fromkeys(parameters, ONE / 2)

    with pytest.raises(TypeError, match="PolyakSGD takes one step for all parameters"):
        Halved(eqopt.PolyakSGD()).init(ONE).step(ONE, ONE, value=1.0)


def test_a_transforms_constraint_holds_after_a_step():
    class AtLeastHalf(eqopt.Scale):
        def constrain(self, params, ctx):
            return {name: jnp.maximum(x, 0.5) for name, x in params.items()}

    p, _ = eqopt.Chain(AtLeastHalf(1.0), SGD(1.0)).init(ONE).step(ONE, ONE)
    assert p == 0.5
    with pytest.raises(TypeError, match="nothing may move them"):
        eqopt.Chain(AtLeastHalf(1.0), eqopt.ScheduleFreeSGD(1.0))


def test_a_transform_has_no_learning_rate_to_scale():
    class Halved(eqopt.Scale):
        def rate_factors(self, parameters):
            return ONE / 2

    with pytest.raises(TypeError, match="would have no effect"):
        Halved(1.0)


@pytest.mark.parametrize("by_name", [True, False])
def test_a_rules_own_rate_factors_reach_the_decay_under_a_modifier(by_name):
    class Halved(eqopt.AdamW):
        def rate_factors(self, parameters):
            return dict.fromkeys(parameters, ONE / 2) if by_name else ONE / 2

    p, _ = eqopt.Cautious(Halved(1.0, weight_decay=0.5)).init(ONE).step(ONE, ONE)
    assert p == pytest.approx(1 - 0.5 * (1 + 0.5), rel=1e-4)


def test_a_modifier_whose_hook_would_be_bypassed_is_refused():
    class Halved(eqopt.Cautious):
        def rate_factors(self, parameters):
            return ONE / 2

    with pytest.raises(TypeError, match=r"Halved\.rate_factors would never run"):
        eqopt.CautiousDecay(Halved(eqopt.AdamW(1.0)))
