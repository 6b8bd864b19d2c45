"""How many of NIST's nonlinear least-squares problems each solver solves.

    python -m benchmarks.nist FOLDER [--methods lbfgs]
    python -m benchmarks.nist FOLDER --errors   # the digits of eqopt.fit's values and errors

FOLDER holds the 27 `.dat` files of the nonlinear regression set in the Statistical Reference
Datasets of the US National Institute of Standards and Technology (NIST), from
https://www.itl.nist.gov/div898/strd/nls/nls_main.shtml. Each has two starting points and
certified parameters. Runs are in float64, with the same settings for all problems. One counts as
solved if every parameter is within 1e-4 of its certified value, relatively.

Least-squares solvers get the residuals and exact derivatives: eqopt at its defaults, its peers
at tight tolerances. Each run of the residual function is one evaluation, whether it gives
values, a Jacobian or a second derivative. Each L-BFGS gets the loss, for 2,000 iterations.
"""

import argparse
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.numpy import arctan, cos, exp, pi, sin

import eqopt

ITERATIONS = 2000
TOLERANCE = 1e-4

Loss = Callable[[Array], Array]
Solver = Callable[[Loss], Callable[[np.ndarray], Array | np.ndarray]]


def saturation(b: Array, x: Array) -> Array:
    return b[0] * (1 - exp(-b[1] * x))


def chwirut(b: Array, x: Array) -> Array:
    return exp(-b[0] * x) / (b[1] + b[2] * x)


def enso(b: Array, x: Array) -> Array:
    def wave(period: Array | int, even: Array, odd: Array) -> Array:
        return even * cos(2 * pi * x / period) + odd * sin(2 * pi * x / period)

    return b[0] + wave(12, b[1], b[2]) + wave(b[3], b[4], b[5]) + wave(b[6], b[7], b[8])


def gauss(b: Array, x: Array) -> Array:
    def peak(height: Array, centre: Array, width: Array) -> Array:
        return height * exp(-((x - centre) ** 2) / width**2)

    return b[0] * exp(-b[1] * x) + peak(b[2], b[3], b[4]) + peak(b[5], b[6], b[7])


def cubic_ratio(b: Array, x: Array) -> Array:
    return (b[0] + b[1] * x + b[2] * x**2 + b[3] * x**3) / (
        1 + b[4] * x + b[5] * x**2 + b[6] * x**3
    )


def lanczos(b: Array, x: Array) -> Array:
    return b[0] * exp(-b[1] * x) + b[2] * exp(-b[3] * x) + b[4] * exp(-b[5] * x)


MODELS: dict[str, Callable[..., Array]] = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": saturation,
    "Chwirut1": chwirut,
    "Chwirut2": chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1": gauss,
    "Gauss2": gauss,
    "Gauss3": gauss,
    "Hahn1": cubic_ratio,
    "Kirby2": lambda b, x: (b[0] + b[1] * x + b[2] * x**2) / (1 + b[3] * x + b[4] * x**2),
    "Lanczos1": lanczos,
    "Lanczos2": lanczos,
    "Lanczos3": lanczos,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": saturation,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x1, x2: b[0] - b[1] * x1 * exp(-b[2] * x2),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
    "Thurber": cubic_ratio,
}


class Problem(NamedTuple):
    name: str
    residuals: Loss
    starts: np.ndarray
    certified: np.ndarray
    certified_loss: float
    deviations: np.ndarray
    predictors: tuple[np.ndarray, ...]
    response: np.ndarray

    def loss(self, b: Array) -> Array:
        return jnp.sum(self.residuals(b) ** 2)


def read_problem(folder: Path, name: str) -> Problem:
    lines = (folder / f"{name}.dat").read_text().splitlines()
    header = lines[40:60]
    table = np.loadtxt([line.partition("=")[2] for line in header if "=" in line]).T
    (residual,) = (line.split()[-1] for line in header if line.startswith("Residual Sum"))
    response, *predictors = np.loadtxt(lines[60:]).T
    response = np.log(response) if name == "Nelson" else response

    def residuals(b: Array) -> Array:
        return MODELS[name](b, *predictors) - response

    return Problem(
        name, residuals, table[:2], table[2], float(residual), table[3], tuple(predictors), response
    )


class Digits(NamedTuple):
    """The fewest digits in which any parameter agrees with NIST's."""

    values: float
    deviations: float


def certified_digits(problem: Problem) -> Iterator[Digits]:
    """Those of `eqopt.fit`, from each starting point."""

    def digits(found: Array, certified: np.ndarray) -> float:
        error = np.max(abs(np.asarray(found) / certified - 1))
        return float(-np.log10(np.maximum(error, 1e-11)))  # NIST certifies 11

    def model(b: Array, predictors: tuple) -> Array:
        return MODELS[problem.name](b, *predictors)

    for start in problem.starts:
        fit = eqopt.fit(model, start, problem.predictors, problem.response)
        yield Digits(digits(fit.params, problem.certified), digits(fit.stderr, problem.deviations))


def show_digits(folder: Path) -> None:
    print(f"{'digits':<14}{'values':>12}{'deviations':>12}")
    rows = []
    for name in MODELS:
        for start, row in enumerate(certified_digits(read_problem(folder, name)), 1):
            print(f"{f'{name} {start}':<14}{row.values:12.1f}{row.deviations:12.1f}", flush=True)
            rows.append(row)
    values, deviations = np.array(rows).T
    print(f"{'fewest':<14}{np.min(values):12.1f}{np.min(deviations):12.1f}")
    print(f"{np.sum((values >= 4) & (deviations >= 3))} of {len(rows)} reach 4 and 3 digits")


def with_eqopt(loss: Loss) -> Callable:
    def step(_: int, carry: tuple) -> tuple:
        params, opt = carry
        return opt.descend(loss, params)[:2]

    return jax.jit(lambda b: lax.fori_loop(0, ITERATIONS, step, (b, eqopt.LBFGS().init(b)))[0])


def with_optax(loss: Loss) -> Callable:
    tx = optax.lbfgs()

    def step(_: int, carry: tuple) -> tuple:
        params, state = carry
        value, grad = jax.value_and_grad(loss)(params)
        updates, state = tx.update(grad, state, params, value=value, grad=grad, value_fn=loss)
        return optax.apply_updates(params, updates), state

    return jax.jit(lambda b: lax.fori_loop(0, ITERATIONS, step, (b, tx.init(b)))[0])


def with_scipy(loss: Loss) -> Callable:
    from scipy.optimize import minimize

    value_and_grad = jax.jit(jax.value_and_grad(loss))
    # Without its tolerances, it too goes on for as long as it can.
    options = {"maxiter": ITERATIONS, "maxfun": 100 * ITERATIONS, "ftol": 0, "gtol": 0}
    return lambda b: minimize(value_and_grad, b, jac=True, method="L-BFGS-B", options=options).x


def fit_with_eqopt(residuals: Loss) -> Callable:
    loss = eqopt.LeastSquares(residuals)
    return jax.jit(lambda b: eqopt.minimize(eqopt.LevenbergMarquardt(), loss, b).params)


def fit_with_optimistix(residuals: Loss) -> Callable:
    import optimistix as optx

    solver = optx.LevenbergMarquardt(rtol=1e-12, atol=1e-12)
    fit = functools.partial(optx.least_squares, max_steps=10_000, throw=False)
    return jax.jit(lambda b: fit(lambda b, _: residuals(b), solver, b).value)


def fit_with_scipy(method: str, residuals: Loss) -> Callable:
    from scipy.optimize import least_squares

    function, jacobian = jax.jit(residuals), jax.jit(jax.jacfwd(residuals))
    options = {"method": method, "ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "max_nfev": 10_000}
    return lambda b: least_squares(function, b, jacobian, **options).x


METHODS: dict[str, dict[str, Solver]] = {
    "least-squares": {
        "eqopt": fit_with_eqopt,
        "SciPy trf": functools.partial(fit_with_scipy, "trf"),
        "SciPy lm": functools.partial(fit_with_scipy, "lm"),
        "Optimistix": fit_with_optimistix,
    },
    "lbfgs": {"eqopt": with_eqopt, "optax": with_optax, "SciPy": with_scipy},
}


class Counted:
    """A function that counts how often it runs, compiled or not."""

    def __init__(self, function: Loss):
        self.function, self.runs = function, 0

    def __call__(self, b: Array) -> Array:
        jax.debug.callback(self._count)
        return self.function(b)

    def _count(self) -> None:
        self.runs += 1


def errors(problem: Problem, solve: Callable) -> Iterator[float]:
    """The largest relative error of any parameter, from each starting point."""
    for start in problem.starts:
        yield float(np.max(np.abs(np.asarray(solve(start)) / problem.certified - 1)))


def runs(problem: Problem, solver: Solver, counts: bool) -> Iterator[tuple[float, int]]:
    """The error and the number of evaluations, from each starting point."""
    counted = Counted(problem.residuals)
    for error in errors(problem, solver(counted if counts else problem.loss)):
        jax.effects_barrier()
        yield error, counted.runs
        counted.runs = 0


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--methods", choices=METHODS, default="least-squares")
    parser.add_argument("--errors", action="store_true", help="check eqopt.fit's errors instead")
    options = parser.parse_args()
    folder, solvers, counts = options.folder, METHODS[options.methods], options.methods != "lbfgs"
    if missing := [name for name in MODELS if not (folder / f"{name}.dat").is_file()]:
        parser.error(f"{folder} lacks {missing[0]}.dat; --help says where to get the files.")
    jax.config.update("jax_enable_x64", True)
    if options.errors:
        return show_digits(folder)

    def show(label: str, cells: Iterable[object]) -> None:
        print(f"{label:<22}" + "".join(f"{x!s:>16}" for x in cells), flush=True)

    show("largest error", solvers)
    rows = []
    for name in MODELS:
        problem = read_problem(folder, name)
        columns = (runs(problem, solver, counts) for solver in solvers.values())
        for start, row in enumerate(zip(*columns, strict=True), 1):
            cells = (f"{e:.1e}{' *'[not e <= TOLERANCE]}" + f"{n:6}" * counts for e, n in row)
            show(f"{name} {start}", cells)
            rows.append(row)
    found, evaluations = np.array(rows).T
    show(f"solved of {len(rows)}", np.sum(found <= TOLERANCE, axis=1))
    if counts:
        show("evaluations, in all", np.sum(evaluations, axis=1).astype(int))
        show("evaluations, median", np.median(evaluations, axis=1))
    print("* not solved")


if __name__ == "__main__":
    main()
