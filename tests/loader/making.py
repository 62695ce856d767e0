"""Libraries, profiles and kernels for the tests of packages and static kernels."""

import json
import platform
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import opstage
from opstage.loader.build.compilers import language_of
from opstage.loader.libraries.recipe import Library
from opstage.loader.static import specialize
from opstage.loader.static.profile import read_profile

HERE = Path(__file__).parent
MARKED, TABLE = HERE / "static/marked.c", HERE / "packages/table.c"
FROZEN_PACKAGE = HERE / "packages/format1.opstage"
FROZEN_KERNEL = HERE / "static/format1"
on_x86_64 = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="the frozen libraries are for x86-64"
)
_scratch = tempfile.TemporaryDirectory(prefix="opstage-tests-")


def write_profile(path, *names, shape=(4,), attributes=None):
    """A profile, as one might type it, of `demo` ops with one float32 input."""
    signatures = [
        {
            "domain": "demo",
            "name": name,
            "inputs": [{"type": "float32", "shape": shape}],
            "attributes": attributes or {},
            "count": 1,
            "library": None,
        }
        for name in names
    ]
    path.write_text(json.dumps({"format": 1, "model": "m", "signatures": signatures}))
    return path


def make_kernels(profile, output, *flags, source=MARKED, top=16, deps=(), **options):
    return specialize.make_kernels(
        Library(source, deps, flags=flags), read_profile(str(profile)), output, top, **options
    )


@cache
def kernels(*flags, op="Mark"):
    """A directory, not to be changed, with one kernel of marked.c for inputs of shape [4]."""
    folder = Path(tempfile.mkdtemp(dir=_scratch.name))
    make_kernels(write_profile(folder / "profile.json", op), folder, *flags)
    return folder


def frozen_kernels(folder):
    """The frozen kernel is kept as a .bin, since tools leave a .so out of source archives."""
    shutil.copyfile(FROZEN_KERNEL / "shift.kernel.json", folder / "shift.kernel.json")
    shutil.copyfile(FROZEN_KERNEL / "shift.bin", folder / "shift.so")
    return folder


async def added(model, size=4):
    """What a model adds to its input."""
    return float((await model.run({"x": np.zeros(size, np.float32)}))["y"][0])


def compile_plainly(source, output, *flags, cwd=None):
    """A library as its author would build it, without opstage."""
    compiler = language_of(Path(source)).compiler()
    common = ["-shared", "-fPIC", f"-I{opstage.get_include()}"]
    subprocess.run([*compiler, *common, source, *flags, "-o", output], cwd=cwd, check=True)
    return output


def python(script, *arguments):
    """The command that runs a script in another process."""
    return [sys.executable, "-c", script, *map(str, arguments)]
