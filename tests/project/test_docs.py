"""Every Python block in the docs and the docstrings runs, and prints or raises what it shows."""

import inspect
import re
import textwrap
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

import eqopt
from tests.project.test_public_api import public_objects
from tests.support import gradient_like, mlp, quick_first

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
BLOCK = re.compile(
    r"^( *)```python\n(.*?)^\1```\n?(?:\n```text\n(.*?)\n```)?", re.DOTALL | re.MULTILINE
)
EXAMPLES = {
    name: doc
    for name, value in public_objects()
    if "```python" in (doc := inspect.getdoc(value) or "")
}


def run_blocks(text, namespace, capsys):
    blocks = BLOCK.findall(text)
    assert len(blocks) == text.count("```python")
    for _, code, shown in blocks:
        if shown.startswith("TypeError: "):
            with pytest.raises(TypeError) as caught:
                exec(code, namespace)
            assert f"TypeError: {caught.value}".split() == shown.split()
        else:
            exec(textwrap.dedent(code), namespace)
            assert shown in capsys.readouterr().out


@pytest.mark.parametrize("name", quick_first(PAGES, {"README.md", "index.md", "writing.md"}))
def test_page(name, tmp_path, monkeypatch, capsys, lenient):
    monkeypatch.chdir(tmp_path)
    run_blocks(PAGES[name].read_text(encoding="utf-8"), {"__name__": "page"}, capsys)


@pytest.mark.parametrize("name", quick_first(EXAMPLES, {"AdamW", "Groups", "save"}))
def test_docstring(name, tmp_path, monkeypatch, capsys, lenient):
    def loss_fn(model, batch):
        return jnp.mean(jax.vmap(model)(batch) ** 2)

    monkeypatch.chdir(tmp_path)
    model, batch = mlp(), jnp.ones((4, 3))
    given = {"model": model, "grads": gradient_like(model), "batch": batch, "loss_fn": loss_fn}
    run_blocks(
        EXAMPLES[name],
        given | {"eqopt": eqopt, "eqx": eqx, "jax": jax, "jnp": jnp, "__name__": "example"},
        capsys,
    )


def test_every_rule_has_a_row_in_the_table_of_methods():
    table = (ROOT / "docs" / "methods.md").read_text(encoding="utf-8")
    rules = [
        name for name, value in public_objects() if "._rules." in getattr(value, "__module__", "")
    ]
    assert (
        len(rules) > 30
        and [name for name in rules if "." not in name and f"`{name}`" not in table] == []
    )
