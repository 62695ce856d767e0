"""A command that is interrupted leaves no file of its own, beside its output or in TMPDIR."""

import os
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.support import model_of

# The real command, held for good at its first call of a function.
HELD = """
import os, signal, sys, threading
from opstage import cli
from opstage.loader.graph.copy import Graph

def hold(*_):
    print("held", flush=True)
    threading.Event().wait()

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
{function} = hold
cli.main(sys.argv[1:])
"""


@pytest.mark.parametrize(
    ("words", "function", "number", "status"),
    [
        ("pack m.onnx -o out/m.opstage", "os.fsync", signal.SIGINT, 130),
        ("pack m.onnx -o out/m.opstage", "os.fsync", signal.SIGTERM, -signal.SIGTERM),
        ("pack m.onnx -o out/m.opstage", "Graph.serialize", signal.SIGINT, 130),
        ("run m.onnx x.npy -o out/y.npy", "os.fsync", signal.SIGHUP, -signal.SIGHUP),
        ("run m.onnx x.npy -o out/y.npy", "Graph.serialize", signal.SIGTERM, -signal.SIGTERM),
    ],
)
def test_an_interrupted_command_leaves_nothing(tmp_path, words, function, number, status):
    model = onnx.load_from_string(model_of("g (float[1] x) => (float[n] y) { y = Mul(x, w) }"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(1 << 19, "f"), "w"))
    onnx.save(model, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", np.ones(1, "f"))
    (out := tmp_path / "out").mkdir()
    command = [sys.executable, "-c", HELD.format(function=function), *words.split()]
    environment = os.environ | {"TMPDIR": str(out), "OPSTAGE_CACHE": str(tmp_path / "cache")}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE) as child:
        assert child.stdout.readline() == b"held\n"
        during = [path for path in out.rglob("*") if path.is_file()]
        child.send_signal(number)
    assert during
    assert (child.returncode, os.listdir(out)) == (status, [])
