"""How many of NIST's nonlinear least-squares problems each L-BFGS solves.

    python -m benchmarks.nist FOLDER

FOLDER holds the 27 `.dat` files of the nonlinear regression set in the Statistical Reference
Datasets of the US National Institute of Standards and Technology (NIST), from
https://www.itl.nist.gov/div898/strd/nls/nls_main.shtml. Each has two starting points and
certified parameters. A run minimises the sum of squared residuals for 2,000 iterations in
float64, with the same settings for all problems. It counts as solved if every parameter is
within 1e-4 of its certified value, relatively.
"""

import argparse
from collections.abc import Callable, Iterator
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
    loss: Loss
    starts: np.ndarray
    certified: np.ndarray
    certified_loss: float


def read_problem(folder: Path, name: str) -> Problem:
    lines = (folder / f"{name}.dat").read_text().splitlines()
    header = lines[40:60]
    table = np.loadtxt([line.partition("=")[2] for line in header if "=" in line]).T
    (residual,) = (line.split()[-1] for line in header if line.startswith("Residual Sum"))
    response, *predictors = np.loadtxt(lines[60:]).T
    response = np.log(response) if name == "Nelson" else response

    def loss(b: Array) -> Array:
        return jnp.sum((MODELS[name](b, *predictors) - response) ** 2)

    return Problem(name, loss, table[:2], table[2], float(residual))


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


SOLVERS: dict[str, Solver] = {"eqopt": with_eqopt, "optax": with_optax, "SciPy": with_scipy}


def errors(problem: Problem, solver: Solver) -> Iterator[float]:
    """The largest relative error of any parameter, from each starting point."""
    solve = solver(problem.loss)
    for start in problem.starts:
        yield float(np.max(np.abs(np.asarray(solve(start)) / problem.certified - 1)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if missing := [name for name in MODELS if not (folder / f"{name}.dat").is_file()]:
        parser.error(f"{folder} lacks {missing[0]}.dat; --help says where to get the files.")
    jax.config.update("jax_enable_x64", True)

    print(f"{'largest error':<14}" + "".join(f"{name:>11} " for name in SOLVERS))
    solved = np.zeros(len(SOLVERS), int)
    for name in MODELS:
        problem = read_problem(folder, name)
        table = np.array([list(errors(problem, solver)) for solver in SOLVERS.values()]).T
        solved += np.sum(table <= TOLERANCE, axis=0)
        for start, row in enumerate(table, 1):
            cells = (f"{error:11.1e}{' ' if error <= TOLERANCE else '*'}" for error in row)
            print(f"{f'{name} {start}':<14}" + "".join(cells), flush=True)
    print(f"{f'solved of {2 * len(MODELS)}':<14}" + "".join(f"{n:11} " for n in solved))
    print("* not solved")


if __name__ == "__main__":
    main()
