"""The share of a matrix rule's arithmetic that falls on each of N simulated devices.

    python -m benchmarks.mesh

FLOPs are by XLA's cost analysis of one step, which counts the busiest device, takes a
loop's body once, and leaves out LAPACK's factorisations. A figure is N times the share, so
1 is a perfect division.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import eqopt

RULES = eqopt.Muon, eqopt.NorMuon, eqopt.WhitenedMuon, eqopt.SOAP, eqopt.Shampoo
MODELS = {
    "16 equal matrices": [(256, 256)] * 16,
    "A transformer of 4 blocks": [(768, 256), (256, 256), (1024, 256), (256, 1024)] * 4,
    "12 scanned blocks": [(12, 768, 256), (12, 256, 256), (12, 1024, 256), (12, 256, 1024)],
}


def compiled_step(rule, shapes, mesh=None, sharded=False):
    """`sharded` splits the rows of every matrix over all the devices."""

    def param(shape):
        if mesh is None:
            return jnp.zeros(shape)
        spec = P(*[None] * (len(shape) - 2), mesh.axis_names) if sharded else P()
        return jnp.zeros(shape, device=NamedSharding(mesh, spec))

    params = list(map(param, shapes))
    step = jax.jit(lambda grads, params, opt: opt.step(grads, params))
    opt = rule.init(params, axes={"*": "... out in"})
    return step.lower(params, params, opt).compile()


def flops(*args, **kwargs) -> float:
    return compiled_step(*args, **kwargs).cost_analysis()["flops"]


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    columns = list(itertools.product((4, 8), (False, True)))
    names = (f"{n} devices, {'sharded' if sharded else 'replicated'}" for n, sharded in columns)
    print(f"| Model | Rule | {' | '.join(names)} |\n|---|---|{'--:|' * len(columns)}")
    for (model, shapes), rule in itertools.product(MODELS.items(), RULES):
        alone, cells = flops(rule(0.02), shapes), []
        for n, sharded in columns:
            mesh = Mesh(np.array(jax.devices("cpu")[:n]), ("x",), axis_types=(AxisType.Auto,))
            cells.append(f"{n * flops(rule(0.02), shapes, mesh, sharded) / alone:.2f}")
        print(f"| {model} | {rule.__name__} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
