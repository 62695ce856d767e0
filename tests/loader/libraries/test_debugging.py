"""Debuggers and profilers show the source lines of an op that a model is running."""

import os
import shutil
import subprocess
import sys

import pytest

import opstage

SOURCE = """#include <opstage/op.h>
#include <stdlib.h>
static opstage_status* buggy_op(void* self, opstage_context* ctx) {
  FAULT;
  opstage_api->output(ctx, 0, NULL, 0);
  return NULL;
}
OPSTAGE_C_OP(op, "demo", "Buggy", "-> float32", .execute = buggy_op);
"""
SCRIPT = """
import asyncio, sys, opstage
async def main():
    async with opstage.open_runtime() as runtime:
        graph = opstage.op_model("demo", "Buggy", "-> float32")
        await (await runtime.load(graph, ops=[sys.argv[1]])).run({})
asyncio.run(main())
"""


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def output_of(command, **env):
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    return done.stdout + done.stderr


@pytest.fixture
def running(tmp_path):
    """The command that runs an op with this line 4."""

    def command(fault, *flags):
        (tmp_path / "buggy.c").write_text(SOURCE.replace("FAULT", fault))
        return [sys.executable, "-c", SCRIPT, opstage.build_ops(tmp_path / "buggy.c", flags)]

    return command


@pytest.mark.slow
@needs("gdb")
def test_gdb_stops_at_a_breakpoint_in_an_op(running):
    steps = ["set breakpoint pending on", "break buggy.c:4", "run", "backtrace 1"]
    gdb = ["gdb", "-nx", "-batch", *(word for step in steps for word in ("-ex", step)), "--args"]
    said = output_of([*gdb, *running("volatile int local = 1")], DEBUGINFOD_URLS="")
    assert any(line.startswith("#0") and "buggy.c:4" in line for line in said.splitlines()), said


@pytest.mark.parametrize(
    "memory", ["malloc(4)", "opstage_api->output(ctx, 0, NULL, 0)->data"], ids=["heap", "output"]
)
def test_address_sanitizer_names_the_line_of_an_overflow(running, memory):
    runtimes = [
        output_of(["cc", f"-print-file-name={n}"]).strip() for n in ("libasan.so", "libstdc++.so")
    ]
    if not os.path.isabs(runtimes[0]):
        pytest.skip("needs AddressSanitizer")
    command = running(f"volatile int* volatile p = {memory}; p[1] = 0", "-fsanitize=address")
    said = output_of(command, LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0")
    assert "WRITE of size 4" in said
    assert any("in buggy_op" in line and "buggy.c:4" in line for line in said.splitlines()), said


@pytest.mark.slow
@needs("perf")
def test_perf_names_the_hot_line_with_the_debug_switch(running, tmp_path):
    data = tmp_path / "perf.data"
    record = ["perf", "record", "-N", "-e", "cpu-clock:u", "-F", "200", "-o", data]
    if subprocess.run([*record, "true"], capture_output=True).returncode:
        pytest.skip("perf may not record here")
    command = running("for (volatile long i = 0; i < 300000000; ++i) continue")
    output_of([*record, *command], OPSTAGE_DEBUG_LIBRARIES=str(tmp_path / "debug"))
    report = ["perf", "report", "-i", data, "--stdio", "--symbols=buggy_op", "--sort=sym,srcline"]
    assert "buggy.c:4" in output_of(report, DEBUGINFOD_URLS="")
