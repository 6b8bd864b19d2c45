"""GPT-2 in Equinox, with its layers stacked, and optional low-rank adapters."""

import dataclasses
import json
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from jaxtyping import Array, Float, Int, PRNGKeyArray
from safetensors.numpy import load_file

FILES = ["config.json", "model.safetensors", "tokenizer.json"]
ASSUMED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class Linear(eqx.Module):
    weight: Float[Array, "*layers inputs outputs"]
    bias: Float[Array, "*layers outputs"]
    lora_a: Float[Array, "*layers inputs rank"] | None = None
    lora_b: Float[Array, "*layers rank outputs"] | None = None

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        y = x @ self.weight + self.bias
        return y if self.lora_a is None else y + x @ self.lora_a @ self.lora_b


class Norm(eqx.Module):
    gain: Float[Array, "*layers width"]
    bias: Float[Array, "*layers width"]
    eps: float = eqx.field(static=True)

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        unit = jax.nn.standardize(x.astype(jnp.float32), epsilon=self.eps)
        return unit.astype(x.dtype) * self.gain + self.bias


class Block(eqx.Module):
    attention_norm: Norm
    qkv: Linear
    attention_out: Linear
    mlp_norm: Norm
    mlp_in: Linear
    mlp_out: Linear
    heads: int = eqx.field(static=True)

    def __call__(self, x: Float[Array, "batch time width"]) -> Float[Array, "batch time width"]:
        qkv = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], 3, self.heads, -1)
        attended = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
        x += self.attention_out(attended.reshape(x.shape))
        return x + self.mlp_out(jax.nn.gelu(self.mlp_in(self.mlp_norm(x))))


class GPT2(eqx.Module):
    tokens: Float[Array, "vocabulary width"]  # the output layer too
    positions: Float[Array, "context width"]
    blocks: Block  # each of its arrays has a leading axis of layers
    final_norm: Norm

    def __call__(self, ids: Int[Array, "batch time"]) -> Float[Array, "batch time vocabulary"]:
        x = self.tokens[ids] + self.positions[: ids.shape[1]]
        x, _ = jax.lax.scan(lambda x, block: (block(x), None), x, self.blocks)
        return jnp.matmul(self.final_norm(x), self.tokens.T, preferred_element_type=jnp.float32)


def next_token_loss(model: GPT2, ids: Int[Array, "batch time"]) -> Float[Array, ""]:
    log_probs = jax.nn.log_softmax(model(ids[:, :-1]))
    return -jnp.mean(jnp.take_along_axis(log_probs, ids[:, 1:, None], axis=-1))


def with_adapters(model: GPT2, rank: int, key: PRNGKeyArray) -> GPT2:
    """LoRA on every linear layer. It starts as the same function, since `lora_b` is zero."""

    def linears(model: GPT2) -> list[Linear]:
        return [x for x in vars(model.blocks).values() if isinstance(x, Linear)]

    def adapted(linear: Linear, key: PRNGKeyArray) -> Linear:
        layers, inputs, outputs = linear.weight.shape
        a = jax.random.normal(key, (layers, inputs, rank)) / inputs**0.5
        return dataclasses.replace(linear, lora_a=a, lora_b=jnp.zeros((layers, rank, outputs)))

    keys = jax.random.split(key, len(linears(model)))
    return eqx.tree_at(linears, model, list(map(adapted, linears(model), keys)))


def folder_of(name: str) -> Path:
    """A folder as it is, or else that of the Hugging Face model of this name."""
    folder = Path(name).expanduser()
    return folder if folder.is_dir() else Path(snapshot_download(name, allow_patterns=FILES))


def load(folder: Path) -> GPT2:
    """The model in a folder that `transformers` wrote, in float32."""
    config = json.loads((folder / "config.json").read_bytes())
    for key, value in ASSUMED.items():
        if config.get(key, value) != value:
            raise ValueError(f"Only {key}={value!r} is implemented, not {config[key]!r}.")
    saved = load_file(folder / "model.safetensors")
    saved = {key.removeprefix("transformer."): x for key, x in saved.items()}
    eps = config["layer_norm_epsilon"]

    def stacked(layer: str) -> list[np.ndarray]:
        prefixes = [f"h.{i}.{layer}." for i in range(config["n_layer"])]
        return [np.stack([saved[x + part] for x in prefixes]) for part in ("weight", "bias")]

    blocks = Block(
        attention_norm=Norm(*stacked("ln_1"), eps),
        qkv=Linear(*stacked("attn.c_attn")),
        attention_out=Linear(*stacked("attn.c_proj")),
        mlp_norm=Norm(*stacked("ln_2"), eps),
        mlp_in=Linear(*stacked("mlp.c_fc")),
        mlp_out=Linear(*stacked("mlp.c_proj")),
        heads=config["n_head"],
    )
    final_norm = Norm(saved["ln_f.weight"], saved["ln_f.bias"], eps)
    model = GPT2(saved["wte.weight"], saved["wpe.weight"], blocks, final_norm)
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), model)
