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
    """The stacked results of each job. Each piece is computed whole, on one device."""
    shares = _shares(jobs, mesh.size)
    # Devices with the same share of each job run the same branch of a `switch`.
    distinct_shares, branch_of_device = np.unique(shares, axis=0, return_inverse=True)
    # shard_map needs arrays of one shape on all devices, so each is padded to the largest share.
    padded_lengths = shares.max(axis=0)
    # For each job, which entries of its padded array hold a piece, device after device.
    masks = [(np.arange(counts.max()) < counts[:, None]).ravel() for counts in shares.T]

    def work(share: np.ndarray, commons: list, pieces: list) -> list:
        results = []
        for i, job in enumerate(jobs):
            function = functools.partial(job.function, commons[i])
            results.append(_on_first(function, pieces[i], share[i], padded_lengths[i]))
        return results

    def on_device(commons: list, pieces: list) -> list:
        branch = jnp.asarray(branch_of_device.ravel())[lax.axis_index(mesh.axis_names)]
        branches = [functools.partial(work, share) for share in distinct_shares]
        return lax.switch(branch, branches, commons, pieces)

    def padded(job: Job, mask: np.ndarray) -> PyTree:
        # The padding repeats the piece before it.
        return _take(job.pieces, np.maximum(np.cumsum(mask) - 1, 0), job.length)

    def unpadded(results: PyTree, mask: np.ndarray) -> PyTree:
        return _take(results, np.flatnonzero(mask), len(mask))

    split = P(mesh.axis_names)
    on_all_devices = jax.shard_map(
        on_device, mesh=mesh, in_specs=(P(), split), out_specs=split, check_vma=False
    )
    results = on_all_devices([job.common for job in jobs], list(map(padded, jobs, masks)))
    return list(map(unpadded, results, masks))


def _shares(jobs: Sequence[Job], devices: int) -> Int[np.ndarray, "devices jobs"]:
    """How many pieces of each job each device gets.

    All devices get equally many. Each piece that is left over, costliest first, then goes to the
    device with the least work.
    """
    costs = np.array([job.cost for job in jobs], float)
    shares = np.tile([job.length // devices for job in jobs], (devices, 1))
    for j in np.argsort(-costs, kind="stable"):
        for _ in range(jobs[j].length % devices):
            shares[np.argmin(shares @ costs), j] += 1
    return shares


def _on_first(function: Callable, pieces: PyTree, count: int, padded_length: int) -> PyTree:
    """`function` of the first `count` pieces, padded with zeros."""
    if count == 0:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(jax.vmap(function), pieces))
    results = jax.vmap(function)(jax.tree.map(lambda x: x[:count], pieces))
    return jax.tree.map(
        lambda x: jnp.pad(x, [(0, padded_length - count)] + [(0, 0)] * (x.ndim - 1)), results
    )


def _take(tree: PyTree, indices: np.ndarray, length: int) -> PyTree:
    return tree if len(indices) == length else jax.tree.map(lambda x: x[indices], tree)
