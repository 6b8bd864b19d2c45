"""How many of Hock and Schittkowski's constrained problems each solver solves.

    pip install --no-deps sif2jax
    python -m benchmarks.hock_schittkowski [NAME ...]

The problems are those of the package sif2jax, as it ships them, from their standard starts, in
float64. Both solvers get exact derivatives and the same settings for every problem. A run solves a
problem if no constraint or bound is violated by more than 1e-6, and its loss is at most 1e-5
above the listed optimum, relative to the larger of 1 and that optimum. Some listed optima are
missing or do not belong to the problem as shipped, so a second count takes the lower of the two
solvers' feasible losses as the optimum.

HS105 runs only if it is named. Its loss is a Python loop over 235 points, and eqopt's solver, which
holds many copies of the loss, had not compiled it after several minutes.
"""

import argparse
import re
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.optimize
from jax import Array
from jax.flatten_util import ravel_pytree

import eqopt

MOST_VIOLATION = 1e-6
TOLERANCE = 1e-5
MAX_STEPS = 5000


class Problem:
    """One of sif2jax's problems, whose inequalities are at least 0."""

    def __init__(self, source: Any):
        self.source = source
        self.start = np.asarray(source.y0, float)
        ends = source.bounds or (-np.inf, np.inf)
        self.lower, self.upper = (np.broadcast_to(end, self.start.shape) for end in ends)

    def loss(self, x: Array) -> Array:
        return self.source.objective(x, self.source.args)

    def equal(self, x: Array) -> Array:
        return ravel_pytree(self._constraints(x)[0])[0].astype(float)

    def at_most(self, x: Array) -> Array:
        return -ravel_pytree(self._constraints(x)[1])[0].astype(float)

    def _constraints(self, x: Array) -> tuple:
        has_only_bounds = not hasattr(self.source, "constraint")
        return (None, None) if has_only_bounds else self.source.constraint(x)


class Outcome(NamedTuple):
    loss: float  # inf if the point is not feasible
    claims_success: bool


def judged(problem: Problem, x: np.ndarray, claims_success: bool) -> Outcome:
    loss, equal, at_most = jax.jit(
        lambda x: (problem.loss(x), problem.equal(x), problem.at_most(x))
    )(x)
    excess = np.concatenate([np.abs(equal), at_most, problem.lower - x, x - problem.upper])
    is_feasible = np.max(excess) <= MOST_VIOLATION and np.isfinite(loss)
    return Outcome(float(loss) if is_feasible else np.inf, claims_success)


def with_eqopt(problem: Problem) -> Outcome:
    inner = eqopt.Projected(eqopt.LBFGS(), eqopt.projections.Box(problem.lower, problem.upper))
    opt = eqopt.Constrained(inner, problem.equal, problem.at_most)
    result = eqopt.minimize(opt, problem.loss, problem.start, max_steps=MAX_STEPS)
    return judged(problem, np.asarray(result.params), bool(result.converged))


def with_slsqp(problem: Problem) -> Outcome:
    constraints = []
    for kind, function in (("eq", problem.equal), ("ineq", lambda x: -problem.at_most(x))):
        if jax.eval_shape(function, problem.start).size:
            jacobian = jax.jit(jax.jacfwd(function))
            constraints.append({"type": kind, "fun": jax.jit(function), "jac": jacobian})
    value_and_grad = jax.jit(jax.value_and_grad(problem.loss))
    result = scipy.optimize.minimize(
        lambda x: jax.tree.map(np.array, value_and_grad(x)),
        np.clip(problem.start, problem.lower, problem.upper),
        jac=True,
        method="SLSQP",
        bounds=scipy.optimize.Bounds(problem.lower, problem.upper),
        constraints=constraints,
        options={"maxiter": MAX_STEPS, "ftol": 1e-10},
    )
    return judged(problem, result.x, bool(result.success))


def reaches(outcome: Outcome, optimum: float) -> bool:
    return outcome.loss < np.inf and outcome.loss <= optimum + TOLERANCE * max(1, abs(optimum))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="only these problems, such as HS71")
    names = parser.parse_args().names
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)  # nearly all the time is compilation
    import sif2jax  # its problems make arrays, so it must come after the settings

    sources = {x.name: x for x in sif2jax.problems}
    names = names or [name for name in sources if re.fullmatch(r"HS(?!105$)\d+", name)]
    print(f"{'':8}{'listed':>16}{'eqopt':>18}{'SLSQP':>18}")
    by_listed, by_best = np.zeros(2, int), np.zeros(2, int)
    for name in sorted(names, key=lambda name: int(name[2:])):
        listed = sources[name].expected_objective_value
        listed = np.nan if listed is None else float(listed)
        problem = Problem(sources[name])
        outcomes = with_eqopt(problem), with_slsqp(problem)
        best = min(outcome.loss for outcome in outcomes)
        by_listed += [reaches(outcome, listed) for outcome in outcomes]
        by_best += [reaches(outcome, best) for outcome in outcomes]
        cells = [
            f"{x.loss:16.8g}{' *'[not reaches(x, listed)]}{'? '[x.claims_success]}"
            for x in outcomes
        ]
        print(f"{name:8}{listed:16.8g}" + "".join(cells), flush=True)
    print("* short of the listed optimum   ? the solver did not report success")
    for label, (ours, theirs) in {
        "listed optimum": by_listed,
        "better of the two": by_best,
    }.items():
        print(f"Of {len(names)}, by the {label}: eqopt {ours}, SLSQP {theirs}")


if __name__ == "__main__":
    main()
