"""The GPT-2 example: against `transformers`, and run as a user runs it."""

import re
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.numpy import load_file

from examples import gpt2
from tests.model.readings import roles_and_axes

SCRIPT = Path(gpt2.__file__).with_name("fine_tune_gpt2.py")
NAME = "distilbert/distilgpt2"
TEXT = "".join(f"The café's kettle number {i % 7} sings at dawn.\n" for i in range(40))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    return tmp_path / "text.txt"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], vocab_size=270, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    torch.manual_seed(0)
    sizes = {"vocab_size": 270, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def command(*args):
    return [sys.executable, "-W", "error::UserWarning", SCRIPT, *map(str, args)]


def run(*args):
    return subprocess.run(command(*args), capture_output=True, text=True, timeout=600)


def losses(result):
    """The held-out loss, by step."""
    assert result.returncode == 0, result.stderr
    return {int(n): float(x) for n, x in re.findall(r"after (\d+) steps: (\S+)", result.stdout)}


def test_logits_match_the_reference(lenient):
    folder = gpt2.folder_of(NAME)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = np.reshape(tokenizer.encode(TEXT).ids[:32], (2, 16))
    with torch.no_grad():
        reference = transformers.GPT2LMHeadModel.from_pretrained(folder).eval()
        expected = reference(torch.tensor(ids), labels=torch.tensor(ids))
    model = gpt2.load(folder)
    np.testing.assert_allclose(model(ids), expected.logits, rtol=0, atol=1e-3)  # they are near -100
    adapted = gpt2.with_adapters(model, 2, jax.random.key(0))
    np.testing.assert_allclose(gpt2.next_token_loss(adapted, ids), expected.loss, rtol=1e-5)


def test_the_trace_explains_every_array(tiny, lenient):
    model = gpt2.with_adapters(gpt2.load(tiny), 2, jax.random.key(0))
    expected = dict.fromkeys(["tokens", "positions"], "EMBEDDING in out")
    expected |= {"final_norm.gain": "NORM out", "final_norm.bias": "BIAS out"}
    for norm in "attention_norm", "mlp_norm":
        expected[f"blocks.{norm}.gain"] = "NORM stack out"
        expected[f"blocks.{norm}.bias"] = "BIAS stack out"
    for linear in "qkv", "attention_out", "mlp_in", "mlp_out":
        matrix = "MATRIX stack in 3*out" if linear == "qkv" else "MATRIX stack in out"
        expected |= {f"blocks.{linear}.weight": matrix, f"blocks.{linear}.lora_b": matrix}
        expected[f"blocks.{linear}.lora_a"] = "MATRIX stack in out"
        expected[f"blocks.{linear}.bias"] = "BIAS stack out"
    ids = np.zeros((2, 8), np.int32)
    assert roles_and_axes(model, trace=lambda m: gpt2.next_token_loss(m, ids)) == expected


def test_lora_teaches_the_real_model(text, tmp_path):
    out = tmp_path / "adapters.safetensors"
    loss = losses(run(text, "--lora=4", "--steps=4", "--batch=1", "--context=24", "--out", out))
    assert loss[4] < loss[0] - 0.05
    # Two bytes each for a weight and its remainder, and four for each moment.
    adapters = 6 * 4 * (768 + 2304 + 768 + 768 + 2 * (768 + 3072))
    assert 12 * adapters < out.stat().st_size < 13 * adapters


@pytest.mark.parametrize("mode", [[], ["--lora=2"]], ids=["full", "lora"])
def test_a_killed_run_ends_where_a_whole_one_does(mode, tiny, text, tmp_path):
    whole, broken = tmp_path / "whole.safetensors", tmp_path / "broken.safetensors"
    options = ["--model", tiny, "--steps=200", "--rate=3e-3", "--every=7", *mode, "--out"]
    loss = losses(run(text, *options, whole))
    assert loss[200] < loss[0] - 0.1

    with subprocess.Popen(command(text, *options, broken), stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not broken.exists():
            time.sleep(0.002)
        process.kill()
    text.write_text(TEXT, "utf-8-sig", newline="\r\n")  # the same text, as Notepad saves it
    resumed_at, end = losses(run(text, *options, broken))
    assert 0 < resumed_at < end == 200
    found, expected = (
        {key: x.tobytes() for key, x in load_file(path).items()} for path in (broken, whole)
    )
    assert found == expected

    if not mode:
        assert "another text or settings" in run(text, *options, broken, "--rate=1").stderr


@pytest.mark.parametrize(
    ("content", "cause"), [(TEXT.encode("cp1252"), "--encoding"), (b"", "holds 0 tokens")]
)
def test_an_unusable_text_names_the_cause(content, cause, tiny, text, tmp_path):
    text.write_bytes(content)
    result = run(text, "--model", tiny, "--out", tmp_path / "out")
    assert result.returncode == 1 and cause in result.stderr and "Traceback" not in result.stderr
