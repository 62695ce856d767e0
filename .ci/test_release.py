"""Build the source archive, and the wheel from it, and use them as a user would.

Each install is into a new environment outside the checkout. The files are left in dist/.
The install from git compiles the core again, so it is marked slow and has a target of its own.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.project.pages import run_page

ROOT = Path(__file__).parents[1]
DIST = ROOT / "dist"
pytestmark = pytest.mark.timeout(1200)

PROGRAM = """
import asyncio
import sys
from pathlib import Path

import opstage


async def main() -> None:
    assert Path(opstage.__file__).is_relative_to(sys.prefix)
    async with opstage.open_runtime() as runtime:
        graph = opstage.op_model("", "Neg", "float32 -> float32")
        model = await runtime.load(graph, isolate=True)
        print((await model.run({"x": [1, 2]}))["y"].tolist())


asyncio.run(main())
"""


def run(*command, **options):
    return subprocess.check_output(command, text=True, **options)


@pytest.fixture(scope="module")
def built():
    """The source archive, and the manylinux wheel."""
    shutil.rmtree(DIST, ignore_errors=True)
    run(sys.executable, "-m", "build", "--outdir", DIST, ROOT)  # The wheel comes from the archive.
    (plain,) = DIST.glob("*.whl")
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    run(sys.executable, "-m", "auditwheel", "repair", "--wheel-dir", DIST, plain, env=env)
    plain.unlink()
    return (*DIST.glob("*.tar.gz"), *DIST.glob("*.whl"))


def tracked(*folders):
    return set(run("git", "ls-files", *folders, cwd=ROOT).splitlines())


def test_the_archive_has_every_source_and_no_build(built):
    with tarfile.open(built[0]) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {name for name in tracked() if not (ROOT / name).is_symlink()} - names == set()
    assert [name for name in names if name.endswith((".so", ".pyc")) or ".venv" in name] == []


def test_the_wheel_has_the_code_types_headers_and_one_binary(built):
    assert "manylinux" in built[1].name
    with zipfile.ZipFile(built[1]) as wheel:
        names = {name for name in wheel.namelist() if not name.endswith("/")}
    sources = tracked("src", "actors", "device", "loader", "native/include")
    wanted = {
        f"opstage/{name.removeprefix('src/opstage/').removeprefix('native/')}"
        for name in sources
        if not (ROOT / name).is_symlink()
    }
    assert {"opstage/py.typed", "opstage/_core.pyi", "opstage/include/opstage/op.hpp"} <= wanted
    assert wanted - names == set()
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)
    (binary,) = (name for name in names - wanted if ".dist-info/" not in name)
    assert binary.startswith("opstage/_core.")


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """The `bin` folder of a new environment."""
    run(sys.executable, "-m", "venv", tmp_path / "env")
    monkeypatch.setenv("OPSTAGE_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "env" / "bin"


def follow_the_tutorial(programs, url):
    run(programs / "pip", "install", "--quiet", f"opstage[hub,serve] @ {url}", "pytest-trio")
    (folder := Path("tutorial")).mkdir()
    status, output = run_page(ROOT / "docs/tutorial.md", folder, programs / "python", timeout=600)
    assert status == 0, output


def test_the_wheel_works_with_no_extra_and_runs_the_tutorial(built, programs):
    run(programs / "pip", "install", "--quiet", built[1], "mypy")
    Path("program.py").write_text(PROGRAM)
    assert run(programs / "python", "program.py") == "[-1.0, -2.0]\n"
    assert run(programs / "opstage", "--version").startswith("opstage 0.")
    assert Path(run(programs / "opstage", "include-dir").strip(), "opstage/op.h").is_file()
    run(programs / "mypy", "--strict", "program.py")
    follow_the_tutorial(programs, built[1].as_uri())


@pytest.mark.slow
def test_an_install_from_git_runs_the_tutorial(programs, monkeypatch):
    monkeypatch.setenv("SKBUILD_CMAKE_BUILD_TYPE", "None")  # The wheel has tried the optimiser.
    # The pip that comes with Python 3.11 refuses a URL that has no host.
    follow_the_tutorial(programs, ROOT.as_uri().replace("file://", "git+file://localhost"))
