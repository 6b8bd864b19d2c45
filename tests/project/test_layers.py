"""The source is in layers, with no import cycle, and the built-ins use only what a user could."""

import ast
import graphlib
import inspect
import re
from pathlib import Path

import jax.numpy as jnp
import pytest

import eqopt
from eqopt import _base

SOURCE = Path(eqopt.__file__).parent
METHODS = {"_rules", "_transforms", "_wrappers"}
LAYERS = [{"_math"}, {"_model"}, {"_state"}, {"_devices"}, {"_kernel"}, {"_protocol"}, {"_engine"}]
LAYERS += [{"_checkpoint"}, {"_base"}, {"schedules", "projections", "tree", "utils"}, METHODS]
LAYERS += [{"_losses"}, {"_solvers"}, {"_interop"}, {"_testing"}, {"presets", "testing"}]
LEVELS = {folder: level for level, folders in enumerate(LAYERS) for folder in folders}


def module_name(path):
    return path.relative_to(SOURCE.parent).with_suffix("").as_posix().replace("/", ".")


MODULES = {module_name(path): ast.parse(path.read_bytes()) for path in SOURCE.rglob("*.py")}


def imports(module, modules=MODULES):
    """Each module of ours that one imports, anywhere in it, with the name that it takes."""
    for node in ast.walk(modules[module]):
        if isinstance(node, ast.Import):
            found = [(alias.name, None) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = module.split(".")[: -node.level] if node.level else []
            base = ".".join([*package, *filter(None, [node.module])])
            found = [(base, alias.name) for alias in node.names]
        else:
            continue
        for base, name in found:
            candidates = f"{base}.{name}", f"{base}.{name}.__init__", base, f"{base}.__init__"
            if target := next((x for x in candidates if x in modules), None):
                yield target, name


def folder_at(module, depth):
    return ".".join(module.split(".")[: depth + 1])


def check_for_cycles(modules, depth):
    """Between files, or at a lesser depth between the folders that hold them."""
    graph = graphlib.TopologicalSorter()
    for module in modules:
        targets = {folder_at(target, depth) for target, _ in imports(module, modules)}
        graph.add(folder_at(module, depth), *targets - {folder_at(module, depth)})
    graph.prepare()


@pytest.mark.parametrize("depth", [1, 2, 3, 4])
def test_there_is_no_import_cycle(depth):
    check_for_cycles(MODULES, depth)


def test_a_cycle_under_type_checking_would_be_noticed():
    sources = {
        "eqopt.a.x": "from ..b.y import Y",
        "eqopt.b.y": "if TYPE_CHECKING:\n from ..a import z",
    }
    modules = {name: ast.parse(text) for name, text in (sources | {"eqopt.a.z": ""}).items()}
    check_for_cycles(modules, depth=2)
    with pytest.raises(graphlib.CycleError):
        check_for_cycles(modules, depth=1)


def top(module):
    return module.split(".")[1]


def test_each_folder_imports_only_from_the_layers_below():
    against = [
        (module, target)
        for module in MODULES.keys() - {"eqopt.__init__"}
        for target, _ in imports(module)
        if LEVELS[top(target)] > LEVELS[top(module)]
    ]
    assert against == []


def test_the_kernel_is_reached_through_its_seam():
    for module in MODULES:
        reached = {target for target, _ in imports(module) if top(target) == "_kernel"}
        assert top(module) == "_kernel" or reached <= {"eqopt._kernel.__init__"}


def is_built_in(module):
    is_solver = top(module) == "_solvers" and not module.startswith("eqopt._solvers.driver")
    return top(module) in {*METHODS, "presets"} or is_solver


def test_built_ins_import_only_the_public_protocol():
    public = {name for name in vars(_base) if getattr(eqopt, name, None) is vars(_base)[name]}
    annotations = {"Inner", "Need", "Refusals", "Trait"}
    for module in filter(is_built_in, MODULES):
        for target, name in imports(module):
            if top(target) not in {*METHODS, "_solvers", "_math", *eqopt.__all__}:
                assert target == "eqopt._base.__init__", module
                assert name in {*public, *annotations, "as_pairs"}, module


def test_built_ins_touch_no_private_member_of_the_engine():
    classes = eqopt.AbstractRule, eqopt.AbstractWrapper
    private = {name for cls in classes for name in (*dir(cls), *cls.__dataclass_fields__)}
    assert "_setup" in private
    of_context = {*dir(eqopt.Context), *eqopt.Context.__dataclass_fields__}
    for module in filter(is_built_in, MODULES):
        for node in ast.walk(MODULES[module]):
            if isinstance(node, ast.Attribute):
                assert not (re.match("_[a-z]", node.attr) and node.attr in private), module
                assert ast.unparse(node.value) != "ctx" or node.attr in of_context, module


def test_only_the_two_notices_warn():
    warning = {module for module, tree in MODULES.items() if "warnings.warn" in ast.unparse(tree)}
    assert warning == {"eqopt._checkpoint.migrations", "eqopt._interop.torch.export_state"}


@pytest.mark.parametrize("size", [3, 10_000], ids=["plain", "fused"])
def test_a_gradient_passes_at_most_twelve_frames_through_a_chain(size):
    frames = []

    class Watched(eqopt.SGD):
        def step_leaf(self, grad, param, state, leaf):
            frames.extend(x for x in inspect.stack(0) if x.filename.startswith(str(SOURCE)))
            return super().step_leaf(grad, param, state, leaf)

    params = jnp.ones(size)
    eqopt.Chain(eqopt.ClipByValue(1), Watched(0.1)).init(params).step(params, params)
    assert 0 < len(frames) + 1 <= 12  # with step_leaf itself
