"""`fit` and large least-squares problems beside their peers, in float64.

    python -m benchmarks.fits single    # one small fit: the first call, and later ones
    python -m benchmarks.fits batch     # 10,000 small fits under vmap
    python -m benchmarks.fits bundle    # a bundle adjustment, whose Jacobian is never held
    python -m benchmarks.fits network   # a physics-informed network, point by point

eqopt runs at its defaults. Its times include the errors of the parameters, and its peers' do not.
"""

import argparse
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import scipy.optimize
import scipy.sparse
from jax import Array

import eqopt

from . import timing

START = {"height": 1.0, "rate": 1.0, "level": 0.0}
OPTIMISTIX = optx.LevenbergMarquardt(rtol=1e-8, atol=1e-8)


def decay(p: dict, t: Array) -> Array:
    return p["height"] * jnp.exp(-p["rate"] * t) + p["level"]


def decay_residuals(p: dict, data: tuple[Array, Array]) -> Array:
    t, y = data
    return decay(p, t) - y


def noisy_decays(count: int, points: int) -> tuple[np.ndarray, np.ndarray]:
    rng, t = np.random.default_rng(0), np.linspace(0, 4, points)
    height, rate, level = rng.uniform([1, 0.5, -1], [3, 2, 1], (count, 3)).T[..., None]
    return t, height * np.exp(-rate * t) + level + rng.normal(0, 0.05, (count, points))


def with_eqopt(t: Array, y: Array) -> tuple[dict, dict]:
    result = eqopt.fit(decay, START, t, y)
    return result.params, result.stderr


def with_optimistix(t: Array, y: Array) -> dict:
    return optx.least_squares(decay_residuals, OPTIMISTIX, START, (t, y), throw=False).value


FITTERS = {"eqopt": with_eqopt, "Optimistix": with_optimistix}


def timer(function: Callable[[], Any], calls: int = 1) -> timing.Timer:
    return timing.looping(lambda _: (function(),), None, calls=calls)


def compare(work: str, times: dict[str, list[float]]) -> None:
    (_, ours), (peer, theirs) = times.items()
    print(timing.Comparison(work, peer, ours, theirs).row(), flush=True)


def first_call(name: str) -> float:
    """Call this in a fresh process."""
    jax.config.update("jax_enable_x64", True)
    t, (y,) = noisy_decays(1, 200)
    jnp.ones(1).block_until_ready()  # starts the back end
    began = time.perf_counter()
    jax.block_until_ready(FITTERS[name](t, y))
    return time.perf_counter() - began


def single(quick: bool) -> None:
    def in_a_fresh_process(name: str) -> timing.Timer:
        code = f"from benchmarks.fits import first_call; print(first_call({name!r}))"
        return lambda: float(subprocess.check_output([sys.executable, "-c", code]))

    print(timing.HEADER)
    timers = {name: in_a_fresh_process(name) for name in FITTERS}
    compare("the first fit", timing.interleave(timers, 1 if quick else 3))
    t, (y,) = noisy_decays(1, 200)
    timers = {name: timer(lambda fit=fit: fit(t, y), 50) for name, fit in FITTERS.items()}
    compare("a later fit", timing.interleave(timers, 3 if quick else 9))


def batch(quick: bool) -> None:
    t, data = noisy_decays(500 if quick else 10_000, 50)
    batched = {name: jax.jit(jax.vmap(fit, (None, 0))) for name, fit in FITTERS.items()}
    (ours, _), theirs = (fit(t, data) for fit in batched.values())
    print(f"The two agree to {max(np.max(abs(ours[name] - theirs[name])) for name in START):.0e}")
    timers = {name: timer(lambda fit=fit: fit(t, data)) for name, fit in batched.items()}
    print(timing.HEADER)
    compare(f"{len(data):,} fits", timing.interleave(timers, 3 if quick else 5))


class Scene(NamedTuple):
    """Each sighting is of one point by one camera."""

    cameras: np.ndarray
    points: np.ndarray
    pixels: np.ndarray


def projected(cameras: Any, points: Any, xp: Any = jnp) -> Any:
    """A camera is a rotation, as Cayley's vector, and then a shift."""
    turn, shift = cameras[:, :3], cameras[:, 3:]
    across = xp.cross(turn, points)
    rotated = points + 2 * (across + xp.cross(turn, across)) / (1 + xp.sum(turn**2, 1))[:, None]
    seen = rotated + shift
    return 500 * seen[:, :2] / seen[:, 2:]


def sighting_errors(p: dict, scene: Scene, xp: Any = jnp) -> Any:
    return projected(p["cameras"][scene.cameras], p["points"][scene.points], xp) - scene.pixels


def random_scene(cameras: int, points: int, views: int = 6) -> tuple[dict, Scene]:
    """A perturbed start, and sightings with one pixel of noise."""
    rng = np.random.default_rng(0)
    poses = np.hstack([rng.normal(0, 0.2, (cameras, 3)), rng.normal([0, 0, 10], 1, (cameras, 3))])
    truth = {"cameras": poses, "points": rng.uniform(-2, 2, (points, 3))}
    seen_by = np.concatenate([rng.choice(cameras, views, replace=False) for _ in range(points)])
    scene = Scene(seen_by, np.repeat(np.arange(points), views), np.zeros((points * views, 2)))
    pixels = sighting_errors(truth, scene, np) + rng.normal(size=scene.pixels.shape)
    start = {"cameras": rng.normal(poses, 0.01), "points": rng.normal(truth["points"], 0.1)}
    return start, scene._replace(pixels=pixels)


def sparse_scipy(start: dict, scene: Scene) -> float:
    """With the settings of SciPy's own tutorial on bundle adjustment."""
    split = start["cameras"].size

    def residuals(x: np.ndarray) -> np.ndarray:
        p = {"cameras": x[:split].reshape(-1, 6), "points": x[split:].reshape(-1, 3)}
        return sighting_errors(p, scene, np).ravel()

    of_cameras = 6 * scene.cameras[:, None] + np.arange(6)
    of_points = split + 3 * scene.points[:, None] + np.arange(3)
    columns = np.repeat(np.hstack([of_cameras, of_points]), 2, axis=0)
    rows = np.repeat(np.arange(len(columns)), 9)
    sparsity = scipy.sparse.csr_matrix((np.ones(rows.size), (rows, columns.ravel())))
    x = np.concatenate([start["cameras"].ravel(), start["points"].ravel()])
    options = {"jac_sparsity": sparsity, "x_scale": "jac", "ftol": 1e-4}
    return 2 * scipy.optimize.least_squares(residuals, x, **options).cost


def bundle(quick: bool) -> None:
    start, scene = random_scene(35, 1500 if quick else 4000)
    loss = eqopt.LeastSquares(sighting_errors)

    def ours(max_steps: int) -> eqopt.Result:
        opt = eqopt.LevenbergMarquardt()
        return eqopt.minimize(opt, loss, start, args=(scene,), max_steps=max_steps)

    final = jax.block_until_ready(ours(1000))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux counts in KiB
    goal = sparse_scipy(start, scene)
    unknowns = sum(x.size for x in start.values())
    print(f"{unknowns:,} unknowns and {scene.pixels.size:,} residuals; SciPy ends at {goal:.4f}")
    status = eqopt.Status(int(final.status)).name
    print(f"eqopt ends at {final.loss:.4f} after {final.steps} steps ({status}), in {peak:.2f} GB")
    steps = next(n for n in range(1, int(final.steps) + 1) if ours(n).loss <= goal)

    print(timing.HEADER)
    for work, most in {f"to SciPy's loss, in {steps} steps": steps, "to the end": 1000}.items():
        timers = {
            "eqopt": timer(lambda most=most: ours(most).loss),
            "SciPy": timer(lambda: sparse_scipy(start, scene)),
        }
        compare(work, timing.interleave(timers, 1 if quick else 3))


def network(quick: bool) -> None:
    """-Δu = 2π² sin(πx) sin(πy) on the unit square, with u = 0 on its edge."""

    def grid(ticks: np.ndarray) -> np.ndarray:
        return np.stack(np.meshgrid(ticks, ticks), axis=-1).reshape(-1, 2)

    def solution(x: Array) -> Array:
        return jnp.prod(jnp.sin(jnp.pi * x), axis=-1)

    def equation(u: Callable, x: Array) -> Array:
        return jnp.trace(jax.hessian(u)(x)) + 2 * jnp.pi**2 * solution(x)

    def boundary(u: Callable, x: Array) -> Array:
        return 5 * u(x)

    inside, everywhere = grid(np.linspace(0, 1, 22)[1:-1]), grid(np.linspace(0, 1, 101))
    sides = [((t, 0), (1, t), (1 - t, 1), (0, 1 - t)) for t in np.arange(25) / 25]
    edge = np.reshape(sides, (-1, 2))
    model = eqx.nn.MLP(2, "scalar", 50, 3, jnp.tanh, key=jax.random.key(0))
    weights = sum(x.size for x in jax.tree.leaves(eqx.filter(model, eqx.is_array)))
    print(f"{weights:,} weights and {len(inside) + len(edge)} points")

    loss, opt = eqopt.LeastSquares.pointwise(equation, boundary), eqopt.LevenbergMarquardt()
    began, truth = time.perf_counter(), solution(everywhere)
    for _ in range(1 if quick else 30):
        result = eqopt.minimize(opt, loss, model, args=(inside, edge), max_steps=10)
        model, opt = result.params, result.opt
        error = jnp.linalg.norm(jax.vmap(model)(everywhere) - truth) / jnp.linalg.norm(truth)
        print(
            f"step {opt.count}: error {error:.1e}, {time.perf_counter() - began:.0f} s", flush=True
        )
        if error <= 1e-5:
            break


def main() -> None:
    works = {work.__name__: work for work in (single, batch, bundle, network)}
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
