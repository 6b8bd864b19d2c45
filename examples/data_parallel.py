"""Data-parallel training in several processes, with sharded state and Orbax checkpoints.

Start it once per process. It resumes from the folder, on any number of devices:

    python examples/data_parallel.py checkpoints --port 9876 --processes 2 --process 0 &
    python examples/data_parallel.py checkpoints --port 9876 --processes 2 --process 1
"""

import argparse
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import eqopt


def loss_fn(model, batch):
    return jnp.mean((jax.vmap(model)(batch)[:, 0] - jnp.sin(batch[:, 0])) ** 2)


@eqx.filter_jit(donate="all-except-first")
def train_step(batch, model, opt):
    return opt.descend(loss_fn, model, batch)


def train(folder: Path, steps: int) -> float:
    mesh = Mesh(jax.devices(), ("data",))
    model = eqx.nn.MLP(4, 1, 16, 2, key=jax.random.key(0))
    weights, rest = eqx.partition(model, eqx.is_array)
    weights = jax.device_put(weights, NamedSharding(mesh, P()))
    opt = eqopt.AdamW(1e-2).init(weights, storage=eqopt.Storage(shard_over="data"))

    handler = ocp.StandardCheckpointHandler()
    with ocp.CheckpointManager(folder.absolute(), item_handlers=handler) as manager:
        if (latest := manager.latest_step()) is not None:
            # The keys are the file's, since carry and replace change them. The placement is ours.
            own, stored = opt.state_dict(), manager.item_metadata(latest)["opt"]
            entries = {
                k: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=own.get(k, opt.count).sharding)
                for k, x in stored.items()
            }
            like = {"weights": weights, "opt": entries}
            saved = manager.restore(latest, args=ocp.args.StandardRestore(like))
            weights, opt = saved["weights"], opt.load_state_dict(saved["opt"])

        model, loss = eqx.combine(weights, rest), jnp.nan
        for step in range(int(opt.count), steps):
            batch = np.random.default_rng(step).normal(size=(32, 4)).astype(np.float32)
            batch = jax.device_put(batch, NamedSharding(mesh, P("data")))
            model, opt, loss = train_step(batch, model, opt)

        state = {"weights": eqx.filter(model, eqx.is_array), "opt": opt.state_dict()}
        manager.save(steps, args=ocp.args.StandardSave(state))
    return float(loss)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--port", type=int, default=9876)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--process", type=int, default=0)
    args = parser.parse_args()
    if args.processes > 1:
        address = f"127.0.0.1:{args.port}"
        jax.distributed.initialize(
            address,
            args.processes,
            args.process,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    print(train(args.folder, args.steps))
