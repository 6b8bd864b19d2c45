"""Divide independent pieces of work among the devices of a mesh."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Int, PyTree


class Job(NamedTuple):
    """A call of `function(common, piece)` for each piece along the first axis of `pieces`."""

    function: Callable[[Any, Any], Any]
    common: PyTree
    pieces: PyTree
    cost: float  # of one piece, relative to those of other jobs

    @property
    def length(self) -> int:
        return len(jax.tree.leaves(self.pieces)[0])


def divided(jobs: Sequence[Job], mesh: Any) -> list[PyTree]:
    """The stacked results of each job. A piece is computed whole, on one device."""
    shares = _shares(jobs, mesh.size)
    kinds, kind_of_device = np.unique(shares, axis=0, return_inverse=True)
    # Every device has as many seats for a job's pieces as the one that takes most.
    seats = shares.max(axis=0)
    is_taken = [(np.arange(x.max()) < x[:, None]).ravel() for x in shares.T]

    def work(share: np.ndarray, commons: list, seated: list) -> list:
        calls = (functools.partial(job.function, x) for job, x in zip(jobs, commons, strict=True))
        return list(map(_on_first, calls, seated, share, seats))

    def on_device(commons: list, seated: list) -> list:
        kind = jnp.asarray(kind_of_device.ravel())[lax.axis_index(mesh.axis_names)]
        return lax.switch(kind, [functools.partial(work, x) for x in kinds], commons, seated)

    def seat(job: Job, is_taken: np.ndarray) -> PyTree:
        return _take(job.pieces, np.maximum(np.cumsum(is_taken) - 1, 0), job.length)

    split = P(mesh.axis_names)
    results = jax.shard_map(
        on_device, mesh=mesh, in_specs=(P(), split), out_specs=split, check_vma=False
    )([job.common for job in jobs], list(map(seat, jobs, is_taken)))
    return [_take(x, np.flatnonzero(at), len(at)) for x, at in zip(results, is_taken, strict=True)]


def _shares(jobs: Sequence[Job], devices: int) -> Int[np.ndarray, "devices jobs"]:
    """Deal whole rounds, and then each piece left over, dearest first, to the least busy."""
    costs = np.array([job.cost for job in jobs], float)
    shares = np.tile([job.length // devices for job in jobs], (devices, 1))
    for j in np.argsort(-costs, kind="stable"):
        for _ in range(jobs[j].length % devices):
            shares[np.argmin(shares @ costs), j] += 1
    return shares


def _on_first(function: Callable, pieces: PyTree, count: int, seats: int) -> PyTree:
    """`function` of the first `count` pieces, and zeros for the other seats."""
    if count == 0:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(jax.vmap(function), pieces))
    results = jax.vmap(function)(jax.tree.map(lambda x: x[:count], pieces))
    return jax.tree.map(
        lambda x: jnp.pad(x, [(0, seats - count)] + [(0, 0)] * (x.ndim - 1)), results
    )


def _take(tree: PyTree, indices: np.ndarray, length: int) -> PyTree:
    return tree if len(indices) == length else jax.tree.map(lambda x: x[indices], tree)
