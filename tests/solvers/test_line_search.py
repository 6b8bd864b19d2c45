import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqopt
from tests.support import assert_close, assert_same_bits, default_promotion

SEARCHES = {
    "Backtracking": eqopt.Backtracking(eqopt.SGD(1.0), store_grad=True),
    "LBFGS": eqopt.LBFGS(),
}
each_search = pytest.mark.parametrize("template", SEARCHES.values(), ids=SEARCHES)


def bowl(x, centre=0.0):
    return jnp.sum((x - centre) ** 2)


def uneven(x):
    return jnp.sum(jnp.array([0.3, 2.0, 5.0]) * jnp.cosh(x - 0.25))


def unfiltered(model, x):
    weights, activation, count = model
    return uneven(count * weights - activation(x))


@eqx.filter_jit
def descent(template, loss, params, steps):
    """The parameters and the metrics after each step."""

    def step(carry, _):
        params, opt, _ = carry[1].descend(loss, carry[0])
        return (params, opt), (params, opt.metrics())

    return jax.lax.scan(step, (params, template.init(params)), length=steps)[1]


def report(opt):
    return tuple(opt.metrics()[k].item() for k in ("search_failed", "search_trials", "step_size"))


class Counted:
    """A loss that counts how often Python calls it and how often it runs."""

    def __init__(self, loss):
        self.loss, self.calls, self.runs = loss, 0, 0

    def __call__(self, *args):
        self.calls += 1
        jax.debug.callback(self.ran)
        return self.loss(*args)

    def ran(self):
        self.runs += 1


class Ascent(eqopt.AbstractRule):
    learning_rate: eqopt.Hyper = eqopt.hyper()

    def init_leaf(self, param, leaf):
        return {}

    def step_leaf(self, grad, param, state, leaf):
        return param + self.learning_rate * grad, {}


@pytest.mark.parametrize(
    "knobs",
    [{}, {"slope_rtol": 0.4, "decrease_factor": 0.5, "increase_factor": 3, "max_learning_rate": 2}],
)
def test_follows_optax(knobs, x64):
    def rosenbrock(x):
        return jnp.sum(10 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    tx = optax.chain(optax.sgd(0.05), optax.scale_by_backtracking_linesearch(15, **knobs))

    def step(carry, _):
        x, state = carry
        value, grad = jax.value_and_grad(rosenbrock)(x)
        updates, state = tx.update(grad, state, x, value=value, grad=grad, value_fn=rosenbrock)
        return (x + updates, state), (x + updates, state[1].info.num_linesearch_steps)

    x = jnp.array([-1.2, 1.0, 0.5])
    with default_promotion():
        expected, trials = jax.lax.scan(step, (x, tx.init(x)), length=100)[1]
    path, metrics = descent(eqopt.Backtracking(eqopt.SGD(0.05), **knobs), rosenbrock, x, 100)
    assert_close(path, expected, 1e-10)
    assert metrics["search_trials"].tolist() == trials.tolist()
    assert trials.max() > 3


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_non_finite_trial_shrinks_the_step(bad):
    def walled(x):
        return jnp.sum(jnp.where(x > 0, x**2, bad))

    x = jnp.ones(3)
    x, opt, _ = eqopt.Backtracking(eqopt.SGD(1.0)).init(x).descend(walled, x)
    assert_close(x, np.full(3, 1 - 2 * 0.8**4), 1e-6)
    assert opt.metrics()["search_trials"] == 5


@pytest.mark.parametrize(
    "inner",
    [eqopt.SGD(1e6), Ascent(1e-3)],
    ids=["far too long", "uphill"],
)
def test_a_failure_leaves_the_parameters(inner):
    x = jnp.array([1.0, -0.0, 3.0])
    opt = eqopt.Backtracking(inner, 3, True).init(x)
    new, opt, _ = opt.descend(bowl, x)
    assert_same_bits(new, x)
    assert report(opt) == (True, 4, 0)
    assert_close(eqopt.value_and_grad_from_state(bowl)(x, state=opt), (10.0, 2 * x), 0)


def test_recovers_from_a_step_that_is_far_too_long():
    path, metrics = descent(eqopt.Backtracking(eqopt.SGD(1e20)), bowl, jnp.ones(3), 60)
    assert metrics["search_failed"][0]
    assert bowl(path[-1]) < 1e-3


def test_momentum_turns_round_and_the_loss_never_rises():
    template = eqopt.Backtracking(eqopt.SGD(0.2, momentum=0.9))
    path, metrics = descent(template, bowl, jnp.ones(3), 60)
    assert metrics["search_failed"].any()
    assert (np.diff(jax.vmap(bowl)(path)) <= 0).all()
    assert bowl(path[-1]) < 1e-4


@pytest.mark.slow
@each_search
def test_recovers_after_many_failures(template):
    @jax.jit
    def step(x, opt, is_walled):
        return opt.descend(lambda y: jnp.where(is_walled & (y != x).any(), np.nan, uneven(y)), x)

    x = start = jnp.array([1.0, 0.0, 1.0])
    opt = template.init(x)
    for _ in range(50):
        x, opt, _ = step(x, opt, True)
        assert opt.metrics()["search_failed"]
    assert_same_bits(x, start)
    for _ in range(3):
        x, opt, _ = step(x, opt, False)
    assert uneven(x) < uneven(start) - 0.5


@pytest.mark.parametrize("template", [eqopt.Backtracking(eqopt.Adam(0.1)), eqopt.LBFGS()])
def test_a_non_finite_gradient_changes_nothing_but_the_report(template):
    x = jnp.ones(3)
    x, opt, _ = template.init(x).descend(uneven, x)
    new, after, _ = opt.descend(lambda x: jnp.sqrt(bowl(x, jax.lax.stop_gradient(x))), x)
    assert_same_bits(new, x)
    assert after.metrics()["search_failed"]
    before = opt.state_dict()
    changed = {k for k, v in after.state_dict().items() if not np.array_equal(v, before[k])}
    assert changed <= {"search_failed", "search_trials", "step_size", "value_bits"}


@each_search
def test_a_non_finite_pair_is_not_stored(template):
    x = jnp.ones(3)
    x, opt, _ = template.init(x).descend(uneven, x)
    x, opt, _ = opt.descend(bowl, x, np.nan)
    assert eqopt.value_and_grad_from_state(bowl)(x, state=opt)[0] == bowl(x)


def test_an_ascent_that_rounding_hides_is_refused():
    x = jnp.ones(3)
    opt = eqopt.Backtracking(Ascent(1e-3), 3, True).init(x)
    new, _, _ = opt.descend(lambda x: 1e9 + bowl(x), x)
    assert_same_bits(new, x)


def test_a_guard_inside_sees_the_bad_gradient():
    x = jnp.ones(3)
    opt = eqopt.Backtracking(eqopt.LossScale(eqopt.SGD(0.1), init_scale=8)).init(x)
    _, opt, _ = opt.descend(bowl, x, np.inf)
    assert (opt.metrics()["loss_scale"], opt.count) == (4, 0)


@each_search
def test_a_zero_gradient_is_no_failure(template):
    x = jnp.zeros(3)
    new, opt, _ = template.init(x).descend(bowl, x)
    assert_same_bits(new, x)
    assert (report(opt), opt.count) == ((False, 0, 0), 1)


def test_a_warmup_from_zero_gets_going():
    template = eqopt.Backtracking(eqopt.SGD(lambda count: 0.1 * count.astype(float)))
    assert_close(descent(template, bowl, jnp.ones(()), 3)[0], np.array([1, 0.8, 0.48]), 1e-6)


def test_trials_meet_the_inner_constraints():
    inner = eqopt.Projected(eqopt.SGD(0.25), eqopt.projections.NonNegative())
    x = jnp.ones(3)
    opt = eqopt.Backtracking(inner, max_learning_rate=1.5).init(x)
    x, _, _ = opt.descend(bowl, x, jnp.array([-3.0, 3.0, 1.0]))
    assert x.tolist() == [0, 2.5, 1]


def test_small_steps_add_up_in_half_precision():
    def loss(x):
        return x.astype(jnp.float32)

    path, _ = descent(eqopt.Backtracking(eqopt.SGD(1e-3)), loss, jnp.ones((), jnp.bfloat16), 100)
    assert path[-1] == jnp.bfloat16(0.9)


@each_search
def test_the_new_data_are_used(template):
    x = jnp.zeros(3)
    x, opt, _ = template.init(x).descend(bowl, x, 1.0)
    new, _, loss = opt.descend(bowl, x, -5.0)
    assert loss == bowl(x, -5.0)
    assert bowl(new, -5.0) < loss / 2


@each_search
def test_step_points_to_descend(template):
    with pytest.raises(TypeError, match="descend"):
        template.init(jnp.ones(2)).step(jnp.ones(2), jnp.ones(2))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda: eqopt.MultiSteps(eqopt.SGD(0.1), 2),
        lambda: eqopt.Lookahead(eqopt.SGD(0.1)),
        lambda: eqopt.AverageWeights(eqopt.SGD(0.1), 0.9),
        lambda: eqopt.ScheduleFreeSGD(0.1),
    ],
)
def test_refuses_what_it_would_break(wrap):
    inner = wrap()
    with pytest.raises(TypeError, match=f"{type(inner).__name__} cannot go inside Backtracking"):
        eqopt.Backtracking(inner)


@each_search
def test_the_loss_is_traced_twice_and_runs_once_a_trial(template):
    loss, x = Counted(uneven), jnp.ones(3)
    _, opt, _ = jax.jit(lambda x, opt: opt.descend(loss, x))(x, template.init(x))
    jax.effects_barrier()
    assert (loss.calls, loss.runs) == (2, 1 + opt.metrics()["search_trials"])


@each_search
def test_eager_steps_compile_nothing_new(template, caplog):
    x = jnp.ones(3)
    x, opt, _ = template.init(x).descend(uneven, x)
    with jax.log_compiles():
        opt.descend(uneven, x)
    assert not caplog.records


@pytest.mark.slow
@each_search
def test_vmap_equals_each_run(template):
    def run(x):
        x, opt, _ = template.init(x).descend(uneven, x)
        return x, opt.metrics()

    starts = jnp.array([[1.0, 1.0, 1.0], [0.3, 0.2, 0.25], [0.25, 0.25, 0.25]])
    expected = jax.tree.map(lambda *xs: np.stack(xs), *map(run, starts))
    assert_close(jax.jit(jax.vmap(run))(starts), expected, 1e-5)
    assert len(set(expected[1]["search_trials"])) == 3


@pytest.mark.slow
@each_search
def test_explicitly_sharded_parameters(template):
    def loss(x):
        return jnp.sum(jnp.cosh(x - 0.3))

    x = jnp.arange(4.0)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Explicit,))):
        sharded = jax.device_put(x, jax.P("data"))
        new, opt, _ = jax.jit(lambda x, opt: opt.descend(loss, x))(sharded, template.init(sharded))
    assert new.sharding == opt.state["grad"]["params"].sharding == sharded.sharding
    assert loss(np.asarray(new)) < loss(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda rate: eqopt.Backtracking(eqopt.SGD(rate), store_grad=True),
        lambda rate: eqopt.LBFGS(rate),
    ],
    ids=SEARCHES,
)
def test_derivatives_equal_finite_differences(make, x64):
    def final_loss(rate, centre):
        def loss(x):
            return uneven(x - centre)

        def step(carry, _):
            x, opt = carry
            pair = eqopt.value_and_grad_from_state(loss)(x, state=opt)
            return opt.descend(loss, x, value_and_grad=pair)[:2], None

        x = jnp.ones(3)
        return uneven(jax.lax.scan(step, (x, make(rate).init(x)), length=3)[0][0])

    h, evaluate = 1e-6, jax.jit(jax.value_and_grad(final_loss, (0, 1)))
    expected = [
        (evaluate(0.7 + a, 0.1 + b)[0] - evaluate(0.7 - a, 0.1 - b)[0]) / (2 * h)
        for a, b in ((h, 0), (0, h))
    ]
    assert_close(evaluate(0.7, 0.1)[1], expected, 1e-7)


@pytest.mark.parametrize(
    ("template", "compiled"), [(SEARCHES["Backtracking"], False), (SEARCHES["LBFGS"], True)]
)
def test_the_stored_pair_replaces_an_evaluation(template, compiled, x64):
    model, loss = (jnp.ones(3), jnp.cos, 2), Counted(unfiltered)
    x = jnp.arange(3.0)
    value_and_grad = eqopt.value_and_grad_from_state(loss)
    value_and_grad = eqx.filter_jit(value_and_grad) if compiled else value_and_grad
    opt = template.init(model)
    for _ in range(2):
        pair = value_and_grad(model, x, state=opt)
        expected = eqx.filter_value_and_grad(unfiltered)(model, x)
        assert jax.tree.structure(pair) == jax.tree.structure(expected)
        assert_close(pair, expected, 1e-12)
        model, opt, _ = opt.descend(unfiltered, model, x, value_and_grad=pair)
    jax.effects_barrier()
    assert (loss.calls, loss.runs) == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "rounding"),
    [(SEARCHES["Backtracking"], "stochastic"), (SEARCHES["LBFGS"], "compensated")],
)
def test_the_stored_pair_has_the_types_of_jax_grad(template, rounding, lenient, x64):
    def loss(p):
        terms = abs(p["complex"] - 1j) ** 2, 0.7 * (p["half"].astype(jnp.float32) - 0.3) ** 2
        return sum(map(jnp.sum, terms)) * p["frozen"]

    params = {
        "complex": jnp.array([3 + 4j], jnp.complex64),
        "half": jnp.arange(32, dtype=jnp.bfloat16) / 7,
        "frozen": jnp.float32(1.1),
    }
    opt = template.init(params, frozen="frozen", storage=eqopt.Storage(rounding=rounding))
    new, opt, before = jax.jit(lambda p, opt: opt.descend(loss, p))(params, opt)
    value, grads = jax.value_and_grad(loss)(new)
    expected = value, grads | {"frozen": None}
    pair = eqopt.value_and_grad_from_state(loss)(new, state=opt)
    assert value < before
    assert jax.tree.map(lambda x: x.dtype, pair) == jax.tree.map(lambda x: x.dtype, expected)
    assert_close(pair, expected, 2e-5)


def test_the_pair_and_the_optimizer_can_both_be_donated():
    x = jnp.ones(3)
    x, opt, _ = SEARCHES["Backtracking"].init(x).descend(uneven, x)
    pair = eqopt.value_and_grad_from_state(uneven)(x, state=opt)
    buffers = [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves((x, opt, pair))]
    assert len(set(buffers)) == len(buffers)


def test_the_stored_gradient_is_unscaled():
    x = jnp.ones(3)
    x, opt, _ = eqopt.LossScale(SEARCHES["Backtracking"]).init(x).descend(uneven, x)
    pair = eqopt.value_and_grad_from_state(bowl)(x, state=opt)
    assert_close(pair, jax.value_and_grad(uneven)(x), 1e-6)


@pytest.mark.slow
@each_search
def test_carry_keeps_the_pair_for_the_same_parameters_only(template):
    def loss(p):
        return uneven(p["a"] + p.get("b", 1.0))

    def is_reused(params, opt):
        return eqopt.value_and_grad_from_state(lambda p: -loss(p))(params, state=opt)[0] > 0

    p = {"a": jnp.ones(3), "b": jnp.ones(3)}
    p, opt, _ = template.init(p).descend(loss, p)
    assert is_reused(p, template.init(p, carry=opt))
    for other in ({"a": p["a"]}, p | {"c": jnp.ones(2)}):
        assert not is_reused(other, template.init(other, carry=eqopt.Carry(opt, drop=True)))
    unused = eqopt.Carry(eqopt.Backtracking(eqopt.SGD(1.0)).init(p), drop=True)
    assert not is_reused(p, template.init(p, carry=unused))


def test_state_must_hold_one_search_that_stores():
    x = jnp.ones(2)
    storing, plain = SEARCHES["Backtracking"], eqopt.Backtracking(eqopt.SGD(1.0))

    def read(state):
        return eqopt.value_and_grad_from_state(bowl)(x, state=state)

    assert read({"opt": storing.init(x), "others": (x, eqopt.Adam(0.1).init(x))})[0] == 2
    for several in (eqopt.Backtracking(plain).init(x), [storing.init(x), eqopt.LBFGS().init(x)]):
        with pytest.raises(KeyError, match="several line searches"):
            read(several)
    for none in (plain.init(x), eqopt.Adam(0.1).init(x), None):
        with pytest.raises(ValueError, match="store_grad=True"):
            read(none)
    with pytest.raises(ValueError, match="Lookahead moves the weights"):
        read(eqopt.Lookahead(storing).init(x))
    with pytest.raises(TypeError, match="no state yet"):
        read(storing)
    with pytest.raises(TypeError, match="not those that"):
        read(storing.init(jnp.ones(3)))
