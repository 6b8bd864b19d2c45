"""Train a classifier on scikit-learn's handwritten digits."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import eqopt

STEPS, BATCH_SIZE = 2000, 64


def loss_fn(model, batch):
    images, labels = batch
    log_probs = jax.nn.log_softmax(jax.vmap(model)(images))
    return -jnp.mean(log_probs[jnp.arange(len(labels)), labels])


@eqx.filter_jit(donate="all-except-first")
def train_step(batch, model, opt):
    loss, grads = eqx.filter_value_and_grad(loss_fn)(model, batch)
    model, opt = opt.step(grads, model)
    return model, opt, loss


def held_out_accuracy() -> float:
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    images, test_images, labels, test_labels = train_test_split(
        images, labels, test_size=0.25, stratify=labels, random_state=0
    )

    model = eqx.nn.MLP(64, 10, 128, 2, key=jax.random.key(0))
    rate = eqopt.schedules.WarmupCosine(3e-3, warmup_steps=100, total_steps=STEPS)
    opt = eqopt.AdamW(rate, weight_decay=0.1, no_decay=eqopt.Role.BIAS).init(model)

    rng = np.random.default_rng(0)
    for step in (progress := trange(STEPS, desc="training")):
        picked = rng.choice(len(images), BATCH_SIZE, replace=False)
        model, opt, loss = train_step((images[picked], labels[picked]), model, opt)
        if step % 100 == 0:
            progress.set_postfix(loss=f"{loss:.4f}")

    return float(jnp.mean(jax.vmap(model)(test_images).argmax(-1) == test_labels))


if __name__ == "__main__":
    print(f"held-out accuracy: {held_out_accuracy():.1%}")
