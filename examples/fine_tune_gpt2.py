"""Fine-tune a pretrained GPT-2 on a text file, in full with layer-wise rates or with LoRA.

Stop it at any time. The same command goes on from the last checkpoint, and ends bit for bit
where an uninterrupted run does. It needs the extra `gpt2`.
"""

import argparse
import sys
import zlib
from pathlib import Path

import equinox as eqx
import gpt2
import jax
import numpy as np
from tokenizers import Tokenizer
from tqdm import tqdm

import eqopt
from eqopt import Role

LAYER_DECAY = 0.8
FEWEST_TOKENS = 20  # the tenth that is held out needs two


def recipe(model: gpt2.GPT2, args: argparse.Namespace) -> eqopt.AbstractOptimizer:
    rate = eqopt.schedules.WarmupCosine(args.rate, args.steps // 10, args.steps)
    adamw = eqopt.AdamW(rate, weight_decay=0.01, no_decay=(Role.BIAS, Role.NORM))
    if args.lora:
        factors = {"*.lora_b": 4}  # LoRA+: the half that starts at zero learns faster
    else:
        depth = len(model.blocks.qkv.weight)
        factors = {
            "blocks.*": LAYER_DECAY ** np.arange(depth)[::-1],
            Role.EMBEDDING: LAYER_DECAY**depth,
        }
    clipped = eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), eqopt.ScaleRates(adamw, factors))
    return eqopt.SkipNonFinite(clipped)


@eqx.filter_jit(donate="all-except-first")
def train_step(ids, model, opt):
    return opt.descend(gpt2.next_token_loss, model, ids)


def fine_tune(args: argparse.Namespace, model: gpt2.GPT2, tokens: np.ndarray) -> None:
    training, held_out = np.split(tokens, [-(len(tokens) // 10)])
    context = min(args.context, len(model.positions))

    def batch(tokens: np.ndarray, step: int) -> np.ndarray:
        """A function of the step alone, so that there is nothing to save."""
        windows = np.lib.stride_tricks.sliding_window_view(tokens, min(context + 1, len(tokens)))
        return windows[np.random.default_rng(step).integers(len(windows), size=args.batch)]

    def report(model: gpt2.GPT2, step: int) -> None:
        loss = np.mean([jax.jit(gpt2.next_token_loss)(model, batch(held_out, i)) for i in range(4)])
        print(f"held-out loss after {step} steps: {loss:.4f}")

    master = gpt2.with_adapters(model, args.lora, jax.random.key(0)) if args.lora else model
    model = eqopt.tree.cast(master, args.dtype)
    trainable = "*.lora_?" if args.lora else None
    example = batch(training, 0)
    opt = recipe(model, args).init(
        model, trainable=trainable, master=master, trace=lambda m: gpt2.next_token_loss(m, example)
    )

    # Only what trains is saved, with a mark of the run that it belongs to.
    settings = [x for key, x in vars(args).items() if key not in ("text", "out", "every")]
    mark, done = zlib.crc32(repr(settings).encode() + tokens.tobytes()), 0
    if args.out.exists():
        if eqopt.load(args.out, (mark, ..., ..., ...))[0] != mark:
            sys.exit(f"{args.out} is of a run with another text or settings. Pick another --out.")
        trained, rest = opt.partition(model)
        _, done, trained, opt = eqopt.load(args.out, (mark, done, trained, opt))
        model = eqx.combine(trained, rest)

    report(model, done)
    progress = tqdm(range(done + 1, args.steps + 1), "training", args.steps, initial=done)
    for step in progress:
        model, opt, loss = train_step(batch(training, step), model, opt)
        progress.set_postfix(loss=f"{loss:.3f}", skipped=int(opt.metrics()["skipped"]))
        if step % args.every == 0 or step == args.steps:
            eqopt.save(args.out, (mark, step, opt.partition(model)[0], opt))
    if done < args.steps:
        report(model, args.steps)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", type=Path, help="the file to train on; its last tenth is held out")
    add("--encoding", default="utf-8-sig", help="of that file (UTF-8)")
    add("--model", default="distilbert/distilgpt2", help="a name or a folder (%(default)s)")
    add("--lora", type=positive, metavar="RANK", help="train adapters of this rank alone")
    add("--dtype", default="bfloat16", choices=["bfloat16", "float32"], help="(%(default)s)")
    add("--rate", type=float, default=2e-4, help="the peak learning rate (%(default)s)")
    add("--steps", type=positive, default=200, help="(%(default)s)")
    add("--batch", type=positive, default=4, help="sequences in a step (%(default)s)")
    add("--context", type=positive, default=128, help="most tokens in a sequence (%(default)s)")
    add("--out", type=Path, default="gpt2.safetensors", help="the checkpoint (%(default)s)")
    add("--every", type=positive, default=50, help="steps between checkpoints (%(default)s)")
    args = parser.parse_args()
    args.out = args.out.expanduser()

    try:
        text = args.text.read_text(args.encoding)
    except (UnicodeError, LookupError) as error:
        sys.exit(f"Cannot decode {args.text} ({error}). Give its --encoding: utf-16, cp1252, ...")
    except OSError as error:
        sys.exit(f"Cannot read {args.text}: {error.strerror}.")
    if "\0" in text:
        sys.exit(f"{args.text} holds NUL bytes. If it is text, give its --encoding: utf-16-le, ...")
    try:
        folder = gpt2.folder_of(args.model)
        tokenizer = Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
        model = gpt2.load(folder)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load the model {args.model}: {error}")
    tokenizer.no_truncation()
    tokens = np.array(tokenizer.encode(text).ids, np.int32)
    if len(tokens) < FEWEST_TOKENS:
        sys.exit(f"{args.text} holds {len(tokens)} tokens, but {FEWEST_TOKENS} are needed.")
    fine_tune(args, model, tokens)


if __name__ == "__main__":
    main()
