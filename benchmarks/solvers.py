"""The solvers beside their peers, in float64, with the same settings for every problem.

    python -m benchmarks.solvers accuracy   # a Poisson network: the error after a run
    python -m benchmarks.solvers race       # the same: the time to an error of 1e-3 and 1e-5
    python -m benchmarks.solvers bounds     # bounded problems, against SciPy's minima

Times leave out compilation. For NIST's regressions and curve fits, see `benchmarks.nist` and
`benchmarks.fits`.
"""

import argparse
import time
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix as optx
import scipy.optimize
from jax import Array

import eqopt

SOLVERS = {
    "LevenbergMarquardt()": eqopt.LevenbergMarquardt(),
    'BFGS(scaling="broyden")': eqopt.BFGS(scaling="broyden"),
    "BFGS()": eqopt.BFGS(),
    "LBFGS()": eqopt.LBFGS(),
}


def grid(ticks: np.ndarray) -> np.ndarray:
    return np.stack(np.meshgrid(ticks, ticks), axis=-1).reshape(-1, 2)


INSIDE, EVERYWHERE = grid(np.linspace(0, 1, 32)[1:-1]), grid(np.linspace(0, 1, 101))
EDGE = np.array([p for t in np.arange(30) / 30 for p in ((t, 0), (1, t), (1 - t, 1), (0, 1 - t))])


def network(seed: int) -> dict[str, Array]:
    rng, shapes = np.random.default_rng(seed), {"w": (64, 2), "b": (64,), "v": (64,), "c": ()}
    return {name: jnp.asarray(rng.normal(0, 0.1, shape)) for name, shape in shapes.items()}


def field(p: dict[str, Array], x: Array) -> Array:
    return jnp.tanh(x @ p["w"].T + p["b"]) @ p["v"] + p["c"]


def solution(x: np.ndarray) -> np.ndarray:
    return np.prod(np.sin(np.pi * x), axis=-1)


def poisson(p: dict[str, Array], _: None = None) -> tuple[Array, Array]:
    """-Δu = 2π² sin(πx) sin(πy) on the unit square, with u = 0 on its edge, weighted by 4."""

    def curvature(axis: int) -> Array:
        along = np.broadcast_to(np.eye(2)[axis], INSIDE.shape)

        def slope(x: Array) -> Array:
            return jax.jvp(lambda x: field(p, x), (x,), (along,))[1]

        return jax.jvp(slope, (INSIDE,), (along,))[1]

    inside = curvature(0) + curvature(1) + 2 * np.pi**2 * solution(INSIDE)
    return inside / len(INSIDE) ** 0.5, field(p, EDGE) * (4 / len(EDGE)) ** 0.5


@jax.jit
def error(p: dict[str, Array]) -> Array:
    truth = solution(EVERYWHERE)
    return jnp.linalg.norm(field(p, EVERYWHERE) - truth) / np.linalg.norm(truth)


def accuracy(quick: bool) -> None:
    loss = eqopt.LeastSquares(poisson)
    for name, opt in SOLVERS.items():
        steps = 5 if quick else 300 if isinstance(opt, eqopt.LevenbergMarquardt) else 3000
        solve = jax.jit(lambda p, opt=opt, n=steps: eqopt.minimize(opt, loss, p, max_steps=n))
        errors = [float(error(solve(network(seed)).params)) for seed in range(3)]
        seeds = ", ".join(f"{x:.1e}" for x in errors)
        print(f"{name}, {steps} steps: median {np.median(errors):.1e} ({seeds})", flush=True)


def race(quick: bool) -> None:
    """Each solver advances in short bursts, and the error is taken off the clock."""
    loss, start = eqopt.LeastSquares(poisson), network(0)
    goals, limit = (1e-3, 1e-5), 1 if quick else 30

    def ours(opt: eqopt.AbstractOptimizer) -> tuple:
        def step(p: dict, opt: eqopt.AbstractOptimizer) -> tuple:
            if isinstance(opt, eqopt.LevenbergMarquardt):
                return opt.descend(loss, p)[:2]
            pair = eqopt.value_and_grad_from_state(loss)(p, state=opt)
            return opt.descend(loss, p, value_and_grad=pair)[:2]

        return step, opt.init(start), 1 if isinstance(opt, eqopt.LevenbergMarquardt) else 20

    def optax_step(p: dict, state: optax.OptState) -> tuple:
        value, grad = optax.value_and_grad_from_state(loss)(p, state=state)
        updates, state = optax.lbfgs().update(grad, state, p, value=value, grad=grad, value_fn=loss)
        return optax.apply_updates(p, updates), state

    def with_optimistix() -> tuple:
        fn = eqx.filter_closure_convert(lambda p, _: (poisson(p), None), start, None)
        solver, tags = optx.LevenbergMarquardt(rtol=1e-14, atol=1e-14), frozenset()
        state = solver.init(fn, start, None, {}, jax.eval_shape(poisson, start), None, tags)
        state, static = eqx.partition(state, eqx.is_array)

        def step(p: dict, state: object) -> tuple:
            p, state, _ = solver.step(fn, p, None, {}, eqx.combine(state, static), tags)
            return p, eqx.filter(state, eqx.is_array)

        return step, state, 1

    def times_to_goals(step: Callable, state: object, burst: int) -> list[float]:
        advance = jax.jit(lambda *x: jax.lax.fori_loop(0, burst, lambda _, x: step(*x), x))
        carry, elapsed, reached = (start, state), 0.0, {}
        jax.block_until_ready(advance(*advance(*carry)))
        while elapsed < limit and len(reached) < len(goals):
            began = time.perf_counter()
            carry = jax.block_until_ready(advance(*carry))
            elapsed += time.perf_counter() - began
            reached = {goal: elapsed for goal in goals if error(carry[0]) <= goal} | reached
        return [reached.get(goal, np.inf) for goal in goals]

    peers = {
        "optax.lbfgs": times_to_goals(optax_step, optax.lbfgs().init(start), 20),
        "Optimistix's Levenberg-Marquardt": times_to_goals(*with_optimistix()),
    }
    mine = {name: times_to_goals(*ours(SOLVERS[name])) for name in list(SOLVERS)[:2]}
    for name, times in (peers | mine).items():
        for i, (goal, seconds) in enumerate(zip(goals, times, strict=True)):
            line = f"{seconds:.2f} s" if seconds < np.inf else f"not within {limit} s"
            for peer, theirs in peers.items() if name in mine and seconds < np.inf else ():
                ratio = (limit if theirs[i] == np.inf else theirs[i]) / seconds
                line += f", {'over ' * (theirs[i] == np.inf)}{ratio:.1f}x {peer}"
            print(f"{name} to {goal:.0e}: {line}")


def rosenbrock(x: Array) -> Array:
    return jnp.concatenate([10 * (x[1:] - x[:-1] ** 2), 1 - x[:-1]])


def bounds(quick: bool) -> None:
    """Non-negative least squares against `nnls`, and Rosenbrock in a box against L-BFGS-B."""
    rng, count, n = np.random.default_rng(0), 3 if quick else 20, 20
    mixing = np.eye(n) + 0.3 * np.ones((n, n))  # correlated columns, so that bounds interact
    linear = [(rng.normal(size=(40, n)) @ mixing, rng.normal(size=40)) for _ in range(count)]
    boxes = [(rng.uniform(0, 0.5, n), rng.uniform(0.8, 3, n)) for _ in range(count)]
    valley, start = eqopt.LeastSquares(rosenbrock), np.full(n, 0.6)
    pair, options = jax.jit(jax.value_and_grad(valley)), {"ftol": 0, "gtol": 0}

    def nonnegative(opt: eqopt.AbstractOptimizer, a: Array, b: Array) -> eqopt.Result:
        opt = eqopt.Projected(opt, eqopt.projections.NonNegative())
        return eqopt.minimize(opt, eqopt.LeastSquares(lambda x: a @ x - b), np.ones(n))

    def boxed(opt: eqopt.AbstractOptimizer, lower: Array, upper: Array) -> eqopt.Result:
        opt = eqopt.Projected(opt, eqopt.projections.Box(lower, upper))
        return eqopt.minimize(opt, valley, start)

    def l_bfgs_b(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        box = scipy.optimize.Bounds(lower, upper)
        return scipy.optimize.minimize(pair, start, jac=True, bounds=box, options=options).x

    for peer, solve, problems, exact in (
        ("nnls", nonnegative, linear, [scipy.optimize.nnls(*x)[0] for x in linear]),
        ("L-BFGS-B", boxed, boxes, [l_bfgs_b(*x) for x in boxes]),
    ):
        for name, opt in SOLVERS.items():
            compiled = jax.jit(solve)
            results = [compiled(opt, *x) for x in problems]
            gap = np.max(abs(np.array([x.params for x in results]) - exact))
            converged, steps = np.array([(x.converged, x.steps) for x in results]).T
            print(
                f"{name}: within {gap:.0e} of {peer}, {converged.sum()} of {count} converged, "
                f"median {np.median(steps):.0f} steps",
                flush=True,
            )


def main() -> None:
    works = {work.__name__: work for work in (accuracy, race, bounds)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", choices=works)
    parser.add_argument("--quick", action="store_true", help="only see that it runs")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    works[options.work](options.quick)


if __name__ == "__main__":
    main()
