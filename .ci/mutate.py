"""Break each central guarantee in a copy of the tree, and confirm that its tests then fail.

usage: python .ci/mutate.py [WORDS OF A MUTATION'S NAME]
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from opstage import _core

ROOT = Path(__file__).resolve().parent.parent
# An editable install adds a finder that comes before the path, and would lead back to the original.
SITE = "import sys\nsys.meta_path[:] = [f for f in sys.meta_path if 'ScikitBuild' not in repr(f)]\n"


class Mutation(NamedTuple):
    file: str
    edits: dict[str, str]
    tests: str
    """Arguments for pytest."""


MUTATIONS = {
    "free before join: ops go before their background work": Mutation(
        "device/resources.py",
        {"self.core.join()": "self.core.join(); [node.destroy() for node in self.nodes]"},
        "tests/actors/test_shutdown.py -k background_work",
    ),
    "free before join: streams go before their work": Mutation(
        "device/resources.py",
        {"stream.join()": "pass"},
        "tests/actors/test_shutdown.py -k background_work",
    ),
    "free before join: nothing waits for a run past the deadline": Mutation(
        "device/resources.py",
        {"self.core.join()": "pass"},
        "tests/actors/test_shutdown.py -k frees_nothing",
    ),
    "skip the digest check: a package's files": Mutation(
        "loader/packages/archive.py",
        {"(digest.hexdigest(), size) != (entry.sha256, entry.size)": "size != entry.size"},
        "tests/loader/packages/test_package.py -k verified",
    ),
    "skip the digest check: trust": Mutation(
        "loader/packages/package.py",
        {"if untrusted:": "if untrusted and not allowed:"},
        "tests/loader/packages/test_package.py -k trust",
    ),
    "skip the digest check: a static kernel": Mutation(
        "loader/static/kernels.py",
        {"hashlib.sha256(data).hexdigest() != manifest.sha256": "False"},
        "tests/loader/static/test_reselect.py -k rejected",
    ),
    "skip the digest check: a stored tensor": Mutation(
        "loader/store/blobs.py",
        {"path.name.endswith(xxh3_64_hexdigest(blob.view()))": "True"},
        "tests/loader/store/test_cache.py -k damaged_file",
    ),
    "skip the digest check: a model's files, if their times are the same": Mutation(
        "loader/graph/digests.py",
        {"= checksum.hexdigest()": "= ''"},
        "tests/loader/store/test_cache.py -k every_time",
    ),
    "share a registry": Mutation(
        "loader/ops/registry.py",
        {
            "Offer] = {}": "Offer] = globals().setdefault('shared', {})",
            "if first is not offer:": "if False:",
        },
        "tests/loader/ops/test_registry.py -k one_name",
    ),
    "drop a waiter's deadline: a load's timeout": Mutation(
        "actors/versions.py",
        {"move_on_after(options.timeout)": "move_on_after(None)"},
        "tests/actors/test_loader.py -k times_out_alone",
    ),
    "drop a waiter's deadline: the loader goes on waiting for it": Mutation(
        "actors/loader.py",
        {"lambda: self.tell(_Left(entry, reply))": "None"},
        "tests/actors/test_loader.py -k last_waiter",
    ),
    "drop a waiter's deadline: an ask cannot be cancelled": Mutation(
        "actors/base/actor.py",
        {"await wakeup.park(reply)": "with anyio.CancelScope(shield=1): await wakeup.park(reply)"},
        "tests/properties/test_leases.py",
    ),
}


def mutated(mutation):
    text = (ROOT / mutation.file).read_text()
    for old, new in mutation.edits.items():
        if text.count(old) != 1:
            raise LookupError(f"{mutation.file} must have {old!r} once; update the mutation")
        text = text.replace(old, new)
    return text


def pytest(copy, tests, timeout):
    """The status, and the first failure. A hang ends the process, and so fails too."""
    command = "-B -m pytest -xq --tb=no -p no:cacheprovider --timeout-method=thread".split()
    done = subprocess.run(
        [sys.executable, *command, f"--timeout={timeout}", *tests.split()],
        cwd=copy,
        env=os.environ | {"PYTHONPATH": str(copy / "src")},
        capture_output=True,
        text=True,
    )
    failed = (line.split()[1] for line in done.stdout.splitlines() if line.startswith("FAILED"))
    ending = "a hang" if "+ Timeout +" in done.stdout else f"status {done.returncode}"
    return done.returncode, next(failed, f"{ending} in {tests}")


def main(words):
    chosen = {name: each for name, each in MUTATIONS.items() if " ".join(words) in name}
    if not chosen:
        return f"no mutation has that name; they are: {'; '.join(MUTATIONS)}"
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "opstage")
        unwanted = shutil.ignore_patterns(".*", "dist", "__pycache__", "_core.*.so")
        shutil.copytree(
            ROOT,
            copy,
            symlinks=True,
            ignore=lambda at, names: (
                unwanted(at, names) | ({"build"} if at == str(ROOT) else set())
            ),
        )
        shutil.copy(_core.__file__, copy / "src" / "opstage")
        (copy / "src" / "sitecustomize.py").write_text(SITE)
        for name, mutation in chosen.items():
            began = time.monotonic()
            if status := pytest(copy, mutation.tests, 120)[0]:
                return f"`pytest {mutation.tests}` has status {status} before any mutation"
            file = copy / mutation.file
            original = file.read_text()
            file.write_text(mutated(mutation))
            status, failure = pytest(copy, mutation.tests, 10 + 3 * (time.monotonic() - began))
            file.write_text(original)
            # Any other ending is pytest's own trouble, and proves nothing.
            caught = status < 0 or (status == 1 and not failure.startswith("status"))
            missed += not caught
            print(f"{name}\n    {'caught by' if caught else 'NOT CAUGHT:'} {failure}", flush=True)
    return f"{missed} of {len(chosen)} mutations were not caught" if missed else None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
