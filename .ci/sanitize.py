"""Build the core with sanitizers, and run the tests that exercise it under them.

usage: python .ci/sanitize.py [address | thread] [PYTEST ARGUMENTS | --only-build]

The builds go to build/sanitize/, and the installed core is left as it is. The tests' own ops are
instrumented too. A report from any process fails the run, even if every test passes.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HERE = ROOT / ".ci" / "sanitize"
SANITIZERS = {"address": ("address,undefined", "libasan.so"), "thread": ("thread", "libtsan.so")}
# The thread and the first frame outside the sanitizer, for an access and for a thread's creation.
FRAME = r".*\n(?:.*\(libtsan\.so.*\n)*(.*)"
ACCESS = re.compile(r"(?:ead|rite) of size \d+ at \w+ by (?:thread )?(\w+)" + FRAME)
CREATION = re.compile(r"Thread (T\d+) .*created by" + FRAME)
# The threads that we start for the engine's pools.
CREW = re.compile(r"Thread (T\d+) .*created by.*\n(?: +#.*\n)*? +#.*Crew::start")
GLIBC = re.compile(r"ThreadSanitizer: data race.*_dl_deallocate_tls", re.DOTALL)
HARMLESS = re.compile(r"failed to allocate|ThreadSanitizer: reported \d+ warnings|^=+$")
TESTS = [
    "tests/actors/test_events.py",
    "tests/actors/test_shutdown.py",
    "tests/device",
    "tests/examples/test_two_streams.py",
    "tests/life/test_many_runtimes.py",
    "tests/schedule/test_batching.py",
    "tests/tuned",
]


def build(flags, folder):
    path = os.pathsep.join((sysconfig.get_path("scripts"), os.environ["PATH"]))
    cmake = shutil.which("cmake", path=path) or sys.exit("cmake is missing; run: make sanitize")
    # No optimisation: it would cost more time in the build than it saves in the tests.
    defines = f"-DOPSTAGE_SANITIZE={flags}", f"-DPython_EXECUTABLE={sys.executable}"
    subprocess.run([cmake, "-S", ROOT, "-B", folder, *defines], check=True)
    jobs = str(len(os.sched_getaffinity(0)))
    subprocess.run([cmake, "--build", folder, "--parallel", jobs], check=True)
    return folder / f"_core{sysconfig.get_config_var('EXT_SUFFIX')}"


def environment(flags, runtime, core, reports):
    cc, cxx = os.environ.get("CC", "cc"), os.environ.get("CXX", "c++")
    # Python does not link libstdc++, and a sanitizer needs it at start-up to pass exceptions on.
    preloaded = [
        subprocess.check_output([*cxx.split(), f"-print-file-name={name}"], text=True).strip()
        for name in (runtime, "libstdc++.so")
    ]
    common = f"log_path='{reports / 'report'}' allocator_may_return_null=1"
    return os.environ | {
        "SANITIZED_CORE": str(core),
        "PYTHONPATH": ":".join(filter(None, (f"{HERE}:{ROOT}", os.getenv("PYTHONPATH")))),
        "PYTHONMALLOC": "malloc",
        "OPENBLAS_NUM_THREADS": "1",  # NumPy's threads are not instrumented either.
        "LD_PRELOAD": " ".join(preloaded),
        "CC": f"env -u LD_PRELOAD {cc} -g1 -fsanitize={flags}",
        "CXX": f"env -u LD_PRELOAD {cxx} -g1 -fsanitize={flags}",
        # Python frees little at exit. The tests count blocks, threads and descriptors themselves.
        "ASAN_OPTIONS": f"{common} detect_leaks=0 detect_stack_use_after_return=1",
        "UBSAN_OPTIONS": f"{common} print_stacktrace=1 halt_on_error=1",
        "TSAN_OPTIONS": f"{common} exitcode=0",
    }


def is_clean(name, arguments):
    flags, runtime = SANITIZERS[name]
    core = build(flags, ROOT / "build" / "sanitize" / name)
    if arguments == ["--only-build"]:
        return True

    def run(*command):
        with tempfile.TemporaryDirectory() as reports:
            variables = environment(flags, runtime, core, Path(reports))
            status = subprocess.call([sys.executable, *command], cwd=ROOT, env=variables)
            texts = (path.read_text() for path in Path(reports).iterdir())
            return status, [r for text in texts for r in text.split("=" * 18 + "\n") if is_ours(r)]

    if not any("native_node.cpp" in report for report in run(HERE / "canary.py")[1]):
        sys.exit(f"{flags}: the canary's fault was not reported, so a clean run would mean nothing")
    marks = "not slow and not gpu and not unsanitized"
    status, found = run("-m", "pytest", "-n", "auto", "-m", marks, *(arguments or TESTS))
    print(*found, f"{flags}: pytest's status is {status}, with {len(found)} reports", sep="\n")
    return status == 0 and not found


def is_ours(report):
    """Leaves out a warning that tests provoke, the engine's races, and one of glibc's.

    glibc frees an ended thread's variables on any later thread, under a lock that goes unseen.
    """
    harmless = all(not line or HARMLESS.search(line) for line in report.splitlines())
    return not (harmless or is_the_engines(report) or GLIBC.search(report))


def is_the_engines(report):
    """ONNX Runtime is not instrumented, so the atomics that order its accesses go unseen.

    Its access counts only on a thread of ours, against one that is known not to be its own: it
    hands work to its own threads by atomics alone. A suppressions file cannot say this. It would
    match any frame of a stack, and ONNX Runtime is below every op.
    """
    engine, accesses = "(libonnxruntime.so", ACCESS.findall(report)
    its_threads = {thread for thread, frame in CREATION.findall(report) if engine in frame}
    its_threads.update(CREW.findall(report))
    threads = {thread for thread, frame in accesses if engine in frame}
    others = [frame for _, frame in accesses if engine not in frame and "failed to" not in frame]
    return bool(threads & its_threads or (threads and not others))


if __name__ == "__main__":
    arguments = sys.argv[1:]
    names = [arguments.pop(0)] if arguments and arguments[0] in SANITIZERS else SANITIZERS
    results = [is_clean(name, arguments) for name in names]
    sys.exit(not all(results))
