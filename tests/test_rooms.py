"""Each folder of the source imports only from those before it."""

import ast
import re
from pathlib import Path

import pytest

import eqopt
from eqopt import _engine

SOURCE = Path(eqopt.__file__).parent
METHODS = {"_rules", "_transforms", "_wrappers", "_search"}
ROOMS = [{"_math"}, {"_model"}, {"_state"}, {"_fusion"}, {"_engine"}, {"_schedules"}, METHODS]
ROOMS += [{"_solve"}, {"_io"}, {"_testing"}]
LEVELS = {room: level for level, rooms in enumerate(ROOMS) for room in rooms}
FILES = {path: ast.parse(path.read_bytes()) for path in sorted(SOURCE.glob("_*/*.py"))}
OF_METHODS = [path for path in FILES if path.parent.name in METHODS]


def imports(path):
    """The modules of other folders that a file imports, with the names that it takes."""
    for node in ast.walk(FILES[path]):
        if isinstance(node, ast.ImportFrom) and node.level == 2:
            names = [alias.name for alias in node.names]
            yield from [(node.module, names)] if node.module else ((name, []) for name in names)


def test_imports_go_one_way():
    against = [
        (path.name, module)
        for path in FILES
        for module, _ in imports(path)
        if LEVELS.get(module.split(".")[0], LEVELS["_schedules"]) > LEVELS[path.parent.name]
    ]
    assert against == []


def test_methods_import_only_the_public_protocol():
    public = {name for name in vars(_engine) if getattr(eqopt, name, None) is vars(_engine)[name]}
    for path in OF_METHODS:
        for module, names in imports(path):
            room = module.split(".")[0]
            if room not in METHODS | {"_math", *eqopt.__all__}:
                assert (module, set(names) - public - {"Inner", "as_pairs"}) == ("_engine", set())


def test_methods_touch_no_private_member_of_the_engine():
    classes = eqopt.AbstractRule, eqopt.AbstractWrapper
    of_parts = {name for cls in classes for name in (*dir(cls), *cls.__dataclass_fields__)}
    assert {"_layout", "_plan"} <= of_parts
    touched = [
        (path.name, ast.unparse(node))
        for path in OF_METHODS
        for node in ast.walk(FILES[path])
        if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr)
        if node.attr in of_parts or ast.unparse(node.value) == "ctx"
    ]
    assert touched == []


@pytest.mark.parametrize("cls", [eqopt.Adam, eqopt.AdamW, eqopt.SGD])
def test_rules_are_shallow(cls):
    assert sum(base.__module__.startswith("eqopt") for base in cls.__mro__[1:]) <= 3
