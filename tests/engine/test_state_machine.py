"""Random stacks through random events, beside a model in plain NumPy.

EQOPT_RUNS=400 makes a long search of it.
"""

import os
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import eqopt

SHAPES = {"a": (2,), "b": (2,), "c": (2, 3)}
SWAP = {"a": "b", "b": "a"}
FACTORS = np.array([0.5, 2.0])
DEFAULTS = {"learning_rate": 0.1, "every_k": 2, "max_norm": 2.0, "sync_period": 3}

WRAPPERS = {
    "accumulate": lambda x: eqopt.MultiSteps(x, DEFAULTS["every_k"]),
    "average": lambda x: eqopt.AverageWeights(x, 0.7),
    "clip": lambda x: eqopt.Chain(eqopt.ClipByGlobalNorm(DEFAULTS["max_norm"]), x),
    "ema": lambda x: eqopt.Chain(eqopt.Ema(0.6), x),
    "guard": eqopt.SkipNonFinite,
    "lookahead": lambda x: eqopt.Lookahead(x, DEFAULTS["sync_period"], 0.4),
    "plateau": lambda x: eqopt.ReduceOnPlateau(x, factor=0.5, patience=0, rtol=0),
    "project": lambda x: eqopt.Projected(x, eqopt.projections.Box(-1, 1)),
    "rates": lambda x: eqopt.ScaleRates(x, {"b": FACTORS}),
    "scale": lambda x: eqopt.LossScale(x, init_scale=8, growth_interval=3),
}
OWNERS = {"every_k": "accumulate", "max_norm": "clip", "sync_period": "lookahead"}
RULES = {  # the parameters that Adam trains; SGD has the rest
    "adam": "abc",
    "sgd": "",
    "groups": "a",
}


def build(stack, rules, is_scheduled):
    rate = DEFAULTS["learning_rate"]
    rate = eqopt.schedules.ExponentialDecay(rate, 1, 0.9) if is_scheduled else rate
    adam = eqopt.AdamW(rate, b1=0.8, b2=0.9, eps=1e-3, weight_decay=0.1)
    sgd = eqopt.SGD(rate, momentum=0.5)
    opt = {"adam": adam, "sgd": sgd}.get(rules) or eqopt.Groups(first=("a", adam), rest=sgd)
    for name in reversed(stack):
        opt = WRAPPERS[name](opt)
    return opt


def is_accepted(stack):
    """test_stacks.py says which are not."""
    try:
        return build(stack, "sgd", False) is not None
    except TypeError:
        return False


class Model:
    """The same stack. A wrapper is a method, which calls `inner` for those within it."""

    def __init__(self, stack, rules, is_scheduled, frozen):
        self.stack, self.rules, self.is_scheduled = stack, rules, is_scheduled
        self.trained = [name for name in SHAPES if name not in frozen]
        self.hyper, self.count = dict(DEFAULTS), 0
        self.slots = {}  # by (part, parameter)
        self.shared = {"accumulate": (0, 0.0), "plateau": (1.0, np.inf), "scale": (8.0, 0)}

    def take_over(self, old):
        """Returns the slots that are lost, though the parameter may still need them."""
        self.count = old.count
        self.shared |= {x: old.shared[x] for x in self.shared if x in old.stack and x in self.stack}
        for (part, name), x in old.slots.items():
            if name in self.trained and part in (*self.stack, self.rule_of(name)):
                self.slots[part, name] = x
        lost = old.slots.keys() - self.slots.keys()
        return {(part, name) for part, name in lost if name in self.trained or part == "average"}

    def rule_of(self, name):
        return "adam" if name in RULES[self.rules] else "sgd"

    def step(self, grads, params, weight):
        self.weight = weight
        grads, own = ({name: x[name] for name in self.trained} for x in (grads, params))
        with np.errstate(invalid="ignore"):
            moved = self.run(self.stack, grads, own, dict.fromkeys(own, 1.0))
        if moved is not None and "average" in self.stack:
            for name, x in moved.items():
                self.slots["average", name] = [x, *self.slots.get(("average", name), [])]
        return params | (moved or {})

    def evaluate(self, params):
        if "average" not in self.stack:
            return params
        found = {name: params[name] for name in self.trained}
        for name in self.trained:
            if path := self.slots.get(("average", name)):
                found[name] = np.average(path, 0, 0.7 ** np.arange(len(path)))
        return params | self.constrain(self.stack, found)

    def observe(self, value):
        scale, best = self.shared["plateau"]
        self.shared["plateau"] = (scale, value) if value < best else (scale / 2, best)

    def constrain(self, stack, params):
        return {n: np.clip(x, -1, 1) for n, x in params.items()} if "project" in stack else params

    def run(self, stack, grads, params, rates):
        """The new weights, or None if there was no update."""
        if not stack:
            return self.descend(grads, params, rates)

        def inner(grads=grads, rates=rates):
            return self.run(stack[1:], grads, params, rates)

        return getattr(self, stack[0])(inner, grads, params, rates)

    def descend(self, grads, params, rates):
        rate = self.hyper["learning_rate"] * (0.9**self.count if self.is_scheduled else 1)
        self.count += 1
        moved = {}
        for name, g in grads.items():
            key, p = (self.rule_of(name), name), params[name]
            if key[0] == "sgd":
                step = self.slots[key] = 0.5 * self.slots.get(key, 0) + g
            else:
                m, v, t = self.slots.get(key, (0, 0, 0))
                m, v, t = self.slots[key] = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g**2, t + 1
                step = m / (1 - 0.8**t) / (np.sqrt(v / (1 - 0.9**t)) + 1e-3) + 0.1 * p
            moved[name] = p - rate * rates[name] * step
        return moved

    def accumulate(self, inner, grads, params, rates):
        waiting, total = self.shared["accumulate"]
        waiting, total = self.shared["accumulate"] = waiting + 1, total + self.weight
        for name, g in grads.items():
            key = "accumulate", name
            self.slots[key] = self.slots.get(key, 0) + self.weight * g
        if waiting < self.hyper["every_k"]:
            return None
        self.shared["accumulate"] = 0, 0.0
        return inner({name: self.slots.pop(("accumulate", name)) / total for name in grads})

    def average(self, inner, *_):
        return inner()

    def clip(self, inner, grads, *_):
        norm = np.sqrt(sum(np.sum(g**2) for g in grads.values()))
        return inner(
            {n: g / np.maximum(1, norm / self.hyper["max_norm"]) for n, g in grads.items()}
        )

    def ema(self, inner, grads, *_):
        for name, g in grads.items():
            self.slots["ema", name] = [g, *self.slots.get(("ema", name), [])]
        paths = {name: self.slots["ema", name] for name in grads}
        return inner({n: np.average(x, 0, 0.6 ** np.arange(len(x))) for n, x in paths.items()})

    def guard(self, inner, grads, *_):
        return inner() if is_finite(grads) else None

    def lookahead(self, inner, grads, params, rates):
        if (fast := inner()) is None:
            return None
        slow = {name: self.slots.setdefault(("lookahead", name), x) for name, x in params.items()}
        if self.count % self.hyper["sync_period"]:
            return fast
        within = self.stack[self.stack.index("lookahead") :]
        slow = self.constrain(within, {n: x + 0.4 * (fast[n] - x) for n, x in slow.items()})
        self.slots |= {("lookahead", name): x for name, x in slow.items()}
        return slow

    def plateau(self, inner, grads, params, rates):
        return inner(rates={name: self.shared["plateau"][0] * x for name, x in rates.items()})

    def project(self, inner, *_):
        return (moved := inner()) and self.constrain(["project"], moved)

    def rates(self, inner, grads, params, rates):
        return inner(rates={name: x * FACTORS if name == "b" else x for name, x in rates.items()})

    def scale(self, inner, grads, *_):
        scale, streak = self.shared["scale"]
        if not is_finite(grads):
            self.shared["scale"] = max(scale / 2, 2.0**-7), 0
            return None
        self.shared["scale"] = (2 * scale, 0) if streak == 2 else (scale, streak + 1)
        return inner()


def is_finite(grads):
    return all(np.isfinite(g).all() for g in grads.values())


def draw(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape) for name, shape in SHAPES.items()}


seeds = st.integers(0, 999)
stacks = st.lists(st.sampled_from(list(WRAPPERS)), min_size=1, max_size=4, unique=True)
recipes = st.tuples(stacks.filter(is_accepted), st.sampled_from(list(RULES)), st.booleans())
freezes = st.sampled_from([(), ("a",), ("b",), ("b", "c")])
storages = st.builds(eqopt.Storage, pack=st.booleans())


def with_any(*parts):
    return precondition(lambda self: set(parts) & set(self.model.stack))


class Training(RuleBasedStateMachine):
    @initialize(recipe=recipes, frozen=freezes, storage=storages)
    def start(self, recipe, frozen, storage):
        self.params, self.expected = draw(1000), draw(1000)
        self.model, self.frozen = Model(*recipe, frozen), frozen
        self.opt = self.fresh(storage)

    def fresh(self, storage, carry=None):
        self.template = build(self.model.stack, self.model.rules, self.model.is_scheduled)
        return self.init(storage, carry)

    def init(self, storage, carry=None):
        frozen = self.frozen or None
        return self.template.init(self.params, frozen=frozen, storage=storage, carry=carry)

    def apply(self, grads, weight=None):
        weight = weight if "accumulate" in self.model.stack else None
        scale = self.model.shared["scale"][0] if "scale" in self.model.stack else 1
        scaled = {name: scale * g for name, g in grads.items()}
        self.params, self.opt = self.opt.step(scaled, self.params, weight=weight)
        self.expected = self.model.step(grads, self.expected, weight or 1)

    @rule(seed=seeds, steps=st.integers(1, 5), weight=st.sampled_from([None, 3.0]))
    def train(self, seed, steps, weight):
        for i in range(steps):
            self.apply(draw(seed + i), weight)

    @with_any("guard", "scale")
    @rule(seed=seeds, name=st.sampled_from("abc"), value=st.sampled_from([np.nan, np.inf]))
    def bad_batch(self, seed, name, value):
        grads = draw(seed)
        grads[name].flat[0] = value
        self.apply(grads)

    @rule(seed=seeds)
    def overwrite_weights(self, seed):
        self.params, self.expected = draw(seed), draw(seed)

    @with_any("plateau")
    @rule(value=st.integers(0, 5))
    def observe(self, value):
        self.opt = self.opt.observe(float(value))
        self.model.observe(value)

    @rule(rate=st.sampled_from([0.0, 0.03, 0.3]))
    def replace_rate(self, rate):
        group = "*" if self.model.rules == "groups" else None
        self.opt = self.opt.replace(group=group, learning_rate=rate)
        self.model.hyper["learning_rate"], self.model.is_scheduled = rate, False

    @with_any(*OWNERS.values())
    @rule(data=st.data(), value=st.integers(1, 4))
    def replace_other(self, data, value):
        name = data.draw(st.sampled_from([k for k, x in OWNERS.items() if x in self.model.stack]))
        self.opt = self.opt.replace(**{name: value})
        self.model.hyper[name] = value

    @rule(recipe=st.none() | recipes, frozen=freezes, storage=storages, seed=seeds)
    def carry(self, recipe, frozen, storage, seed):
        old, is_unchanged = self.model, recipe is None and set(frozen) <= set(self.frozen)
        recipe = recipe or (old.stack, old.rules, old.is_scheduled)
        self.model, self.frozen = Model(*recipe, frozen), frozen
        lost = self.model.take_over(old)
        try:
            self.opt = self.fresh(storage, carry=self.opt)
        except ValueError as error:
            assert "carry would drop" in str(error) and not is_unchanged, error
            self.opt = self.fresh(storage, carry=eqopt.Carry(self.opt, drop=True))
        else:
            assert not lost, f"{lost} went in silence"
        self.agrees()
        self.apply(draw(seed))

    @rule(seed=seeds)
    def restart(self, seed):
        self.opt = self.fresh(eqopt.Storage(), eqopt.Carry(self.opt, restart=True))
        self.model.count, self.model.hyper = 0, dict(DEFAULTS)
        self.apply(draw(seed))

    @precondition(lambda self: self.model.rules != "groups" and not self.frozen)
    @rule(storage=storages, seed=seeds)
    def swap_names(self, storage, seed):
        self.opt = self.fresh(storage, eqopt.Carry(self.opt, rename=SWAP))
        self.model.slots = {(x, SWAP.get(n, n)): y for (x, n), y in self.model.slots.items()}
        self.model.hyper = dict(DEFAULTS)
        self.apply(draw(seed))

    @rule(storage=storages, through_file=st.booleans(), seed=seeds)
    def resume(self, storage, through_file, seed):
        if through_file:
            with tempfile.TemporaryDirectory() as folder:
                eqopt.save(path := Path(folder, "run"), (self.params, self.opt))
                self.params, self.opt = eqopt.load(path, (draw(0), self.init(storage)))
        else:
            self.opt = self.init(storage).load_state_dict(self.opt.state_dict())
        self.apply(draw(seed))

    @rule(storage=storages, seed=seeds)
    def reverse_rows(self, storage, seed):
        self.opt = self.fresh(storage, eqopt.Carry(self.opt, rows={"c": [1, 0]}))
        self.params = self.params | {"c": self.params["c"][::-1]}
        self.expected = self.expected | {"c": self.expected["c"][::-1]}
        for key in [key for key in self.model.slots if key[1] == "c"]:
            slots = self.model.slots[key]
            self.model.slots[key] = jax.tree.map(lambda x: x[::-1] if np.ndim(x) else x, slots)
        self.model.hyper = dict(DEFAULTS)
        self.apply(draw(seed))

    def forget_the_wrappers(self):
        """Another library's state has only the moments of the rules."""
        old = self.model
        self.model = Model(old.stack, old.rules, old.is_scheduled, self.frozen)
        self.model.count = old.count
        self.model.slots = {key: x for key, x in old.slots.items() if key[0] in ("adam", "sgd")}

    @rule(storage=storages, seed=seeds)
    def through_pytorch(self, storage, seed):
        stack, (waiting, _) = set(self.model.stack), self.model.shared["accumulate"]
        has_rates_by_entry = "rates" in stack and "b" not in self.frozen
        if stack & {"ema", "lookahead", "project"} or has_rates_by_entry or waiting:
            with pytest.raises(TypeError, match=r"PyTorch (has|allows)"):
                eqopt.export_torch_state(self.opt, list(SHAPES))
            return
        state_dict = eqopt.export_torch_state(self.opt, list(SHAPES))
        fresh, count = self.fresh(storage), self.model.count
        self.opt = eqopt.import_torch_state(fresh, state_dict, list(SHAPES), count=count)
        self.forget_the_wrappers()
        self.apply(draw(seed))

    @rule(storage=storages, seed=seeds)
    def from_optax(self, storage, seed):
        self.forget_the_wrappers()
        states = []
        for name in self.model.trained:
            zeros = np.zeros(SHAPES[name])
            if self.model.rule_of(name) == "sgd":
                states.append(optax.TraceState({name: self.model.slots.get(("sgd", name), zeros)}))
            else:
                mu, nu, age = self.model.slots.get(("adam", name), (zeros, zeros, 0))
                states.append(optax.ScaleByAdamState(np.int32(age), {name: mu}, {name: nu}))
        self.opt = eqopt.import_optax_state(self.fresh(storage), states, count=self.model.count)
        self.apply(draw(seed))

    @invariant()
    def agrees(self):
        assert int(self.opt.count) == self.model.count
        found = jax.device_get((self.params, self.opt.eval_params(self.params)))
        expected = self.expected, self.model.evaluate(self.expected)
        for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-9, equal_nan=False)


@pytest.mark.parametrize("runs", [6, pytest.param(30, marks=pytest.mark.slow)], ids=["few", "many"])
def test_training_follows_the_model(runs, x64):
    runs = int(os.environ.get("EQOPT_RUNS", runs))
    # Shrinking would compile for minutes, and twenty events can be read as they are.
    options = settings(max_examples=runs, stateful_step_count=20, phases=[Phase.generate])
    run_state_machine_as_test(Training, settings=options)
