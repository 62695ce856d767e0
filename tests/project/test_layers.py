"""Imports and includes point down only."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = ("actors", "device", "loader")
ORDER = {
    "": "_core errors text < values < options < device loader < actors < *",
    "loader": "files together < store < documents build graph < libraries proof < packages"
    " precision < hub kept ops < static",
    "device": "cpus stats traces values < batching ort precision sequences < cuda resources"
    " < backends",
    "actors": "events options < base spec < download loader pause records < device < static"
    " < executor < isolation < sleep < versions < model",
    "actors/isolation": "wire < host worker",
    "actors/sleep": "room stored < sleeper",
}
"""The parts of each package, lowest first. A part may import only from those before a "<" that is
before it. "*" stands for all the others, which count as one part."""
CORE_ORDER = "base < cuda tuned < memory < schedule < ops < ort < bindings"
FOREIGN = {
    r"\bOrt[A-Z]\w+|ort/api\.hpp": {"ort", "bindings"},
    r"\bnanobind\b|\bnb::|Python\.h|\bPy[A-Z_]\w+": {"bindings"},
}
"""ONNX Runtime's types, and Python's, with the folders of the core that may name them."""
# Ray Serve is always asyncio, and the HTTP server has fast paths there.
ASYNCIO_FRONT_ENDS = {
    "src/opstage/ray.py",
    "src/opstage/serving/connection.py",
    "src/opstage/serving/disconnect.py",
    "src/opstage/serving/sequences.py",
    "src/opstage/serving/server.py",
}


def nodes(layer, root=ROOT):
    paths = sorted((root / layer).rglob("*.py"))
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_bytes())):
            yield f"{path.relative_to(root)}:{getattr(node, 'lineno', 1)}", node


def imports(layer, root=ROOT):
    """Where each import is, and the parts of its full name. A relative one starts with ""."""
    for place, node in nodes(layer, root):
        if isinstance(node, ast.Import | ast.ImportFrom):
            origin = isinstance(node, ast.ImportFrom) and f"{'.' * node.level}{node.module or ''}."
            yield from ((place, f"{origin or ''}{name.name}".split(".")) for name in node.names)


def points_down(order, user, used):
    """False too for a part that has no place in the order yet."""
    ranks = {name: rank for rank, names in enumerate(order.split("<")) for name in names.split()}
    user, used = (name if name in ranks else "*" for name in (user, used))
    return user in ranks and used in ranks and (user == used or ranks[used] < ranks[user])


def upward_imports(root):
    for place, (top, *used) in (each for at in (*LAYERS, "src") for each in imports(at, root)):
        user = place.removeprefix("src/opstage/").partition(".py:")[0].split("/")
        for depth, (own, other) in enumerate(zip(user, used, strict=False)):
            if top == "opstage" and own != other:  # Where the two paths part.
                order = ORDER.get("/".join(user[:depth]))
                if order and not points_down(order, own, other):
                    yield f"{place} imports {'.'.join(used[: depth + 1])}"
                break


def upward_includes(root):
    for path in sorted((root / "native/src").rglob("*.?pp")):
        place = path.relative_to(root / "native/src")
        folder, code = place.parts[0], re.sub(r"//.*", "", path.read_text())
        for used in re.findall(r'#\s*include\s*"([^"/]*)', code):
            if not points_down(CORE_ORDER, folder, used):
                yield f"{place} includes {used}"
        for pattern, folders in FOREIGN.items():
            if folder not in folders and (found := re.search(pattern, code)):
                yield f"{place} names {found[0]}"


def test_imports_point_down():
    assert list(upward_imports(ROOT)) == []


def test_includes_point_down():
    assert list(upward_includes(ROOT)) == []


@pytest.mark.parametrize(
    ("file", "line", "fault"),
    [
        ("loader/graph/x.py", "from opstage.loader.ops import registry", "imports loader.ops"),
        ("loader/graph/x.py", "import opstage.loader.build.builder", "imports loader.build"),
        ("loader/x.py", "from opstage.loader import files", "imports loader.files"),
        ("device/ort/x.py", "def f(): from opstage.loader import files", "imports loader"),
        ("actors/base/x.py", "from opstage import Model", "imports Model"),
        ("actors/isolation/host/x.py", "import opstage.actors.isolation.worker", "worker"),
        ("native/src/memory/x.hpp", '#include "ops/node.hpp"', "includes ops"),
        ("native/src/base/x.hpp", '#include "../ops/node.hpp"', "includes .."),
        ("native/src/ops/x.hpp", "struct OrtValue;", "names OrtValue"),
        ("native/src/ort/x.cpp", "#include <Python.h>", "names Python.h"),
    ],
)
def test_the_check_finds_what_points_up(tmp_path, file, line, fault):
    for folder in *LAYERS, "src", "native/src":
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "__init__.py").touch()
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(line)
    (found,) = *upward_imports(tmp_path), *upward_includes(tmp_path)
    assert found.endswith(fault)


@pytest.mark.parametrize("layer", [*LAYERS, "src"])
def test_imports_are_absolute_and_stay_in_the_wheel(layer):
    outside = {"", "bench", "examples", "tests", *LAYERS}
    assert [place for place, parts in imports(layer) if parts[0] in outside] == []


@pytest.mark.parametrize("layer", ["device", "loader"])
def test_the_lower_layers_have_no_async(layer):
    loops = {"anyio", "asyncio", "trio", "uvloop"}
    assert [place for place, node in nodes(layer) if isinstance(node, ast.AsyncFunctionDef)] == []
    assert [place for place, parts in imports(layer) if parts[0] in loops] == []


def test_one_file_of_the_runtime_knows_which_loop_is_running():
    found = (found for layer in ("actors", "src") for found in imports(layer))
    files = {place.split(":")[0] for place, parts in found if parts[0] in ("asyncio", "trio")}
    assert files - ASYNCIO_FRONT_ENDS == {"actors/base/wakeup.py"}
