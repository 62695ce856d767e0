"""A shortage in the system is the answer to one call, whichever request for a resource it meets."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SLOW = [pytest.mark.slow, pytest.mark.timeout(600)]

pytestmark = [pytest.mark.trio_only, pytest.mark.unsanitized]


@pytest.mark.parametrize(
    ("kind", "form", "least"),
    [
        ("threads", "cached", 10),
        ("allocations", "cached", 4),
        ("descriptors", "cached", 10),
        ("descriptors", "uncached", 20),
        pytest.param("threads", "isolated", 10, marks=SLOW),
        pytest.param("descriptors", "isolated", 20, marks=SLOW),
    ],
)
def test_each_call_works_or_fails_clearly_and_nothing_leaks(kind, form, least, tmp_path):
    library = tmp_path / "shortage.so"
    subprocess.run(["cc", "-shared", "-fPIC", HERE / "shortage.c", "-o", library], check=True)
    (tmp_path / "tmp").mkdir()
    places = {"LD_PRELOAD": library, "TMPDIR": tmp_path / "tmp", "OPSTAGE_CACHE": tmp_path}
    command = [sys.executable, "-m", "tests.life.short_life", kind, form]
    environment = os.environ | {name: str(path) for name, path in places.items()}
    assert int(subprocess.check_output(command, cwd=HERE.parents[1], env=environment)) >= least
