"""The public names, and the core's stubs."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import opstage
from opstage import _core

STUBS = ast.parse((Path(opstage.__file__).parent / "_core.pyi").read_bytes())
CLASSES = {node.name: node for node in STUBS.body if isinstance(node, ast.ClassDef)}


def public(names):
    return {name for name in names if not name.startswith("_")}


def test_the_export_list_is_every_public_name():
    exported = {name: getattr(opstage, name) for name in opstage.__all__}
    names = {name for name, value in vars(opstage).items() if not inspect.ismodule(value)}
    assert len(exported) == len(opstage.__all__)
    assert public(names) - exported.keys() == set()


def test_importing_needs_no_extra_and_leaves_the_engine_alone():
    code = "import sys, opstage.cli; opstage.cli.invoke(['--help']); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1]
    optional = {
        "huggingface_hub",
        "onnxruntime",
        "prometheus_client",
        "ray",
        "starlette",
        "trio",
        "httptools",
        "uvloop",
    }
    assert "opstage._core" in loaded.split()
    assert optional & set(loaded.split()) == set()


def declared(scope):
    """What a module or class declares in the stubs, by name."""
    named = (n for n in scope.body if isinstance(n, ast.ClassDef | ast.FunctionDef | ast.AnnAssign))
    return {node.target.id if hasattr(node, "target") else node.name: node for node in named}


def arguments(function):
    """How many it takes, and how many of those have defaults."""
    args = function.args
    every = [*args.posonlyargs, *args.args, *args.kwonlyargs]
    return len(every), len(args.defaults) + sum(map(bool, args.kw_defaults))


@pytest.mark.parametrize("name", ["the module", *sorted(public(CLASSES))])
def test_the_stubs_match_the_core(name):
    real = getattr(_core, name) if name in CLASSES else _core
    stubs = declared(CLASSES.get(name, STUBS))
    assert public(stubs) == public(vars(real))
    for member, stub in stubs.items():
        value = inspect.getattr_static(real, member, None)
        if isinstance(stub, ast.FunctionDef):
            decorators = {ast.unparse(decorator) for decorator in stub.decorator_list}
            assert isinstance(value, property) == ("property" in decorators), member
        if len(overloads := getattr(value, "__nb_signature__", ())) == 1:
            # nanobind spells a default as a backslash and a number, and arrays in its own way.
            text = overloads[0][0].replace("\\=", "").replace("\\", "").partition(" -> ")[0]
            text = re.sub(r"ndarray\[.*?\]", "ndarray", text)
            assert arguments(stub) == arguments(ast.parse(f"{text}: ...").body[0]), member
