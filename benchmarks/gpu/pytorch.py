"""The same work in PyTorch, with its fused optimizers."""

import time
from collections.abc import Callable

import jax
import numpy as np
import torch
from torch import nn
from torch.nn import functional

from ..cases import lookups
from ..timing import Timer
from ..transformer import Size

Step = Callable[[], None]

DEVICE = {"cpu": "cpu", "gpu": "cuda" if torch.cuda.is_available() else None}.get(
    jax.default_backend()
)
if DEVICE == "cuda":
    torch.set_float32_matmul_precision("high")  # TF32, which is JAX's default
else:
    torch.set_num_threads(1)  # its idle threads would spin while JAX is timed


class Block(nn.Module):
    def __init__(self, size: Size):
        super().__init__()
        width, self.heads = size.width, size.heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(3))
        self.out = nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        h = self.attention_norm(x)
        q, k, v = (f(h).unflatten(2, (self.heads, -1)).transpose(1, 2) for f in self.qkv)
        h = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(h.transpose(1, 2).flatten(2))
        return x + self.down(self.up(self.mlp_norm(x)).relu())


class Transformer(nn.Module):
    """`benchmarks.transformer`'s plain style."""

    def __init__(self, size: Size, vocabulary: int):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, size.width)
        self.positions = nn.Embedding(size.context, size.width)
        self.blocks = nn.Sequential(*(Block(size) for _ in range(size.depth)))
        self.norm, self.head = nn.RMSNorm(size.width), nn.Linear(size.width, vocabulary)

    def forward(self, batch):
        x = self.blocks(self.tokens(batch[:, :-1]) + self.positions.weight)
        return functional.cross_entropy(
            self.head(self.norm(x)).flatten(0, 1), batch[:, 1:].flatten()
        )


def updater(name: str, model: Transformer) -> Step:
    params = list(model.parameters())
    if name == "Muon":
        hidden = [x for x in model.blocks.parameters() if x.ndim == 2]
        rest = [x for x in params if not any(x is y for y in hidden)]
        opts = torch.optim.Muon(hidden, 0.02), torch.optim.AdamW(rest, fused=True)
    else:
        opts = (torch.optim.AdamW(params, fused=True),)

    def update():
        if name == "guarded AdamW":
            norm = nn.utils.clip_grad_norm_(params, 1.0)
            # This is how GradScaler has a fused optimizer skip a step without waiting for the host.
            opts[0].found_inf = (~norm.isfinite()).float()
        for opt in opts:
            opt.step()

    return update


def transformer_steps(name: str, size: Size, vocabulary: int, batch: np.ndarray) -> dict[str, Step]:
    with torch.device(DEVICE):
        model, tokens = Transformer(size, vocabulary), torch.tensor(batch)
    update = updater(name, model)

    def whole_step():
        model.zero_grad()
        model(tokens).backward()
        update()

    whole_step()  # which leaves gradients for the bare update
    return {"Update": update, "Whole step": whole_step}


def sparse_step(rows: int) -> Step:
    with torch.device(DEVICE):
        table, head = nn.Embedding(rows, 32, sparse=True), nn.Linear(32, 1)
        ids = torch.tensor(lookups(rows))
    sparse = torch.optim.SparseAdam(table.parameters(), 1e-2)
    dense = torch.optim.Adam(head.parameters(), 1e-2, fused=True)

    def step():
        (head(table(ids).sum(1)) - 1).square().mean().backward()
        for opt in (sparse, dense):
            opt.step()
            opt.zero_grad()

    return step


def timer(step: Step, calls: int) -> Timer:
    """Like `looping`, it waits for the device only after the last call."""

    def measure() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            step()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    measure()
    return measure
