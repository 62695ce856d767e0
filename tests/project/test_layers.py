"""Each layer imports only from those below it."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED = {"_core", "errors", "options", "text", "values"}
MAY_IMPORT = {
    "actors": {"actors", "device", "loader", *SHARED},
    "device": {"device", *SHARED},
    "loader": {"loader", *SHARED},
}
# Ray Serve is always asyncio, and the HTTP server has fast paths there.
ASYNCIO_FRONT_ENDS = {
    "src/opstage/ray.py",
    "src/opstage/serving/connection.py",
    "src/opstage/serving/disconnect.py",
    "src/opstage/serving/server.py",
}


def nodes(layer):
    paths = sorted((ROOT / layer).rglob("*.py"))
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_bytes())):
            yield f"{path.relative_to(ROOT)}:{getattr(node, 'lineno', 1)}", node


def imports(layer):
    """Where each import is, and the parts of its full name. A relative one starts with ""."""
    for place, node in nodes(layer):
        if isinstance(node, ast.Import | ast.ImportFrom):
            origin = isinstance(node, ast.ImportFrom) and f"{'.' * node.level}{node.module or ''}."
            yield from ((place, f"{origin or ''}{name.name}".split(".")) for name in node.names)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_from_below(layer):
    ours = [(place, parts) for place, parts in imports(layer) if parts[0] == "opstage"]
    assert ours
    assert [(place, p) for place, p in ours if not MAY_IMPORT[layer] & {*p[1:2]}] == []


@pytest.mark.parametrize("layer", [*MAY_IMPORT, "src"])
def test_imports_are_absolute_and_stay_in_the_wheel(layer):
    outside = {"", "bench", "examples", "tests", *MAY_IMPORT}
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
