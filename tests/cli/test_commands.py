"""The frame of the `opstage` command, and run, build and include-dir."""

import io
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import anyio
import ml_dtypes
import numpy as np
import pytest

import opstage
from opstage import cli
from opstage.cli.options import spread
from tests.support import NEG, X, model_of, one_op, scale_library

PAIR = model_of(
    "g (float[n] a, float[n] b) => (float[n] sum, float[n] file) "
    "{ sum = Add(a, b) file = Sub(a, b) }"
)
DIGEST = "ab" * 32
ADDER = """
#include <opstage/op.hpp>
struct Add {
  void execute(opstage::Context& ctx) { ctx.output<float>(0, {1})[0] = ctx.input<float>(0)[0] + N; }
};
OPSTAGE_OP(Add, "demo", "Add", "float32 -> float32");
"""


def identity(type):
    return model_of(f"g ({type}[n] x) => ({type}[n] y) {{ y = Identity(x) }}")


class Shell:
    def __init__(self, capfd):
        self.capfd = capfd

    def ok(self, *words):
        status, (out, err) = cli.invoke([*map(str, words)]), self.capfd.readouterr()
        assert (status, err) == (0, "")
        return out

    def run(self, *words):
        return json.loads(self.ok("run", *words))

    def fails(self, *words, status=1, lines=1):
        got, (out, err) = cli.invoke([*map(str, words)]), self.capfd.readouterr()
        assert (got, out) == (status, "")
        assert err.startswith("opstage: ")
        assert lines in (None, len(err.splitlines())), err
        return err


@pytest.fixture
def shell(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("neg.onnx").write_bytes(NEG)
    Path("pair.onnx").write_bytes(PAIR)
    np.save("x.npy", X)
    return Shell(capfd)


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_every_command_has_help(shell, name):
    assert f"  {name} " in shell.ok()
    assert shell.ok(name, "--help").startswith(f"Usage: opstage {name} ")


@pytest.mark.parametrize("words", ["walk", "run", "run neg.onnx --fast", "run neg.onnx --ops"])
def test_wrong_usage_is_one_line_and_status_2(shell, words):
    assert "--help" in shell.fails(*words.split(), status=2)


def test_users_text_is_neither_markup_nor_terminal_codes(shell):
    assert r"[/bold]:smile:\x1b[2J.npy" in shell.fails("run", "m", "[/bold]:smile:\x1b[2J.npy")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("m --ops a.so b.so.1 c.cpp -o f", "m --ops=a.so --ops=b.so.1 --ops=c.cpp -o f"),
        ("--ops a --ops b m.onnx x.npy", "--ops=a --ops=b m.onnx x.npy"),
        ("--trust m.opstage", "--trust=all m.opstage"),
        ("--trust data", "--trust=all data"),
        (f"--trust {DIGEST} {DIGEST} m", f"--trust={DIGEST} --trust={DIGEST} m"),
        ("m --trust ab12ef3", "m --trust=ab12ef3"),
        ("-- --trust", "-- --trust"),
    ],
)
def test_lists_end_where_their_kind_does(typed, meant):
    assert spread(typed.split()) == meant.split()


def test_progress_shows_on_a_terminal_and_stays_out_of_the_result(shell):
    Path("neg.onnx").rename("[red].onnx")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "opstage", "run", "[red].onnx", "x.npy"]
    with open(ours, "rb", 0) as screen, open(theirs, "wb") as terminal:
        env = {**os.environ, "TERM": "xterm"}
        out = subprocess.check_output(command, stderr=terminal, env=env)
        assert b"Loading [red].onnx" in screen.read(4096)
    assert json.loads(out) == {"y": [0, -1, -2, -3]}


def test_a_failure_is_the_process_status(shell):
    done = subprocess.run([sys.executable, "-m", "opstage", "run", "no.onnx"], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (1, b"", 1)
    assert b"no.onnx" in done.stderr


def test_every_way_to_give_inputs_has_one_answer(shell, monkeypatch):
    np.savez_compressed("both.npz", a=X, b=X * 2)
    np.save("lr=2.npy", (X * 2).astype(">f4"))
    text = json.dumps({"a": X.tolist(), "b": (X * 2).tolist()}, indent=1)
    Path("windows.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    Path("powershell.json").write_text(text, encoding="utf-16")
    Path("a.json").write_text("[0, 1, 2, 3]")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    ways = "both.npz|windows.json|powershell.json|-|b=lr=2.npy a=x.npy|lr=2.npy a=a.json"
    for way in ways.split("|"):
        assert shell.run("pair.onnx", *way.split()) == {
            "sum": [0, 3, 6, 9],
            "file": [0, -1, -2, -3],
        }


@pytest.mark.parametrize("name", ["y.json", "y.npy", "y.npz"])
@pytest.mark.parametrize(
    ("type", "values"),
    [
        ("float", [float("nan"), float("inf"), float("-inf"), -0.0, float(np.float32(0.1))]),
        ("bfloat16", [float("nan"), float(ml_dtypes.bfloat16(0.1))]),
        ("int64", [2**63 - 1, -(2**63)]),
        ("bool", [True, False]),
        ("string", ["", "déjà\n東京"]),
    ],
)
def test_values_survive_every_format(shell, name, type, values):
    Path("same.onnx").write_bytes(identity(type))
    Path("in.json").write_text(json.dumps(values))
    Path("back.onnx").write_bytes(
        model_of(f"g ({type}[n] y) => ({type}[n] z) {{ z = Identity(y) }}")
    )
    assert shell.ok("run", "same.onnx", "in.json", "-o", name) == ""
    assert repr(shell.run("back.onnx", name)) == repr({"z": values})


def test_outputs_are_written_for_numpy(shell):
    shell.ok("run", "pair.onnx", "a=x.npy", "b=x.npy", "-o", "all.npz")
    with np.load("all.npz") as written:
        assert {name: written[name].sum() for name in written} == {"sum": 12, "file": 0}
    shell.ok("run", "pair.onnx", "a=x.npy", "b=x.npy", "--only", "sum", "-o", "x.npy")
    np.testing.assert_array_equal(np.load("x.npy"), X * 2, strict=True)


def test_maps_go_in_and_out_as_objects(shell):
    graph = """g (map(int64, float) m) => (seq(map(string, float)) y) {
        v = ai.onnx.ml.DictVectorizer<int64_vocabulary = [7, -1]>(m)
        y = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b"]>(v) }"""
    Path("maps.onnx").write_bytes(model_of(graph))
    Path("m.json").write_text('{"m": {"-1": 0.5, "7": 2}}')
    assert shell.run("maps.onnx", "m.json") == {"y": [{"a": 2, "b": 0.5}]}
    assert "'y' is not a tensor" in shell.fails("run", "maps.onnx", "m.json", "-o", "y.npz")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("neg.onnx", "input 'x' is missing"),
        ("neg.onnx no.npy", "no.npy: No such file"),
        ("neg.onnx xx=x.npy", "did you mean 'x'"),
        ("neg.onnx x=x.npy x=x.npy", "'x' is given twice"),
        ("neg.onnx x.npy --only z", "no output 'z'"),
        ("neg.onnx x.npy -o no/y.npy", "no/y.npy: No such file"),
        ("neg.onnx x.npy --ops no.so", "no.so"),
        ("x.npy x.npy", "x.npy"),
        ("pair.onnx x.npy", "NAME=FILE"),
        ("pair.onnx a=x.npy b=x.npy -o x.npy", "--only"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_lost(shell, words, said):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert said in shell.fails("run", *words.split())
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_the_engines_own_failure_is_one_line(shell):
    graph = "g (float[n] x) => (float[3] y) <int64[1] to = {3}> { y = Reshape(x, to) }"
    Path("reshape.onnx").write_bytes(model_of(graph))
    assert "cannot be reshaped" in shell.fails("run", "reshape.onnx", "x.npy")


def test_a_bad_input_file_is_named(shell):
    np.save("pickle.npy", np.array([{}]))
    np.savez("whole.npz", x=X)
    files = {
        "empty.npy": b"",
        "short.npy": Path("x.npy").read_bytes()[:-1],
        "header.npy": Path("x.npy").read_bytes().replace(b"(4,)", b"((4,"),
        "huge.npy": Path("x.npy")
        .read_bytes()
        .replace(b"(4,), }" + b" " * 14, b"(%d,), }" % 10**14),
        "short.npz": Path("whole.npz").read_bytes()[:-30],
        "empty.json": b"",
        "comma.json": b'{"x": [1, 2,]}',
        "twice.json": b'{"x": [1], "x": [2]}',
        "range.json": b"[1e999]",
        "latin.json": b'["\xe9"]',
        "deep.json": b"[" * 100_000,
    }
    for name, data in files.items():
        Path(name).write_bytes(data)
    for name in [*files, "pickle.npy"]:
        assert name in shell.fails("run", "neg.onnx", name)
    assert "is empty" in shell.fails("run", "neg.onnx", "empty.json")


def test_a_package_runs_only_when_trusted(shell):
    async def pack():
        await opstage.pack(one_op(factor=2.0), ops=[scale_library()], output="m.opstage")

    anyio.run(pack)
    refusal = shell.fails("run", "m.opstage", "x.npy")
    digest = refusal.split("(")[1].split(")")[0]
    for wrong in (DIGEST, digest[:12], ""):
        assert "trust" in shell.fails("run", "m.opstage", "x.npy", "--trust", wrong)
    assert shell.run("--trust", "m.opstage", "x.npy") == {"y": [0, 2, 4, 6]}
    assert shell.run("m.opstage", "--trust", DIGEST, digest, "x.npy") == {"y": [0, 2, 4, 6]}


def test_a_built_library_runs(shell):
    Path("add.cpp").write_text(ADDER)
    Path("add.onnx").write_bytes(one_op("Add"))
    flags = "--flags=-O0 -DN='(2 + 3)'"
    cached = Path(shell.ok("build", "add.cpp", flags).strip())
    assert shell.ok("build", "add.cpp", flags, "-o", "libadd.so") == "libadd.so\n"
    assert Path("libadd.so").read_bytes() == cached.read_bytes()
    assert shell.run("--ops", "libadd.so", scale_library(), "add.onnx", "x.npy") == {"y": [5]}


def test_a_compile_error_is_followed_by_the_compilers_words(shell):
    Path("bad.c").write_text("int f(void) { return misspelt; }")
    first, *rest = shell.fails("build", "bad.c", "-o", "libbad.so", lines=None).splitlines()
    assert "bad.c" in first
    assert "misspelt" in "".join(rest)
    assert not Path("libbad.so").exists()


def test_build_does_not_write_over_a_source(shell):
    Path("a.c").write_text("int a;")
    assert "named like a source" in shell.fails("build", "a.c", "-o", "a.c", status=2)


def test_include_dir_holds_the_headers(shell):
    folder = Path(shell.ok("include-dir").removesuffix("\n"), "opstage")
    assert {"op.h", "op.hpp"} <= {path.name for path in folder.iterdir()}


def test_commands_take_a_recipe_and_print_its_warnings(shell):
    Path("helper.c").write_text("float helper(void) { return 5; }")
    Path("op.c").write_text("""#include <opstage/op.h>
    float helper(void);
    static opstage_status* run(void* self, opstage_context* ctx) {
      *(float*)opstage_api->output(ctx, 0, (int64_t[]){1}, 1)->data = helper() + N;
      return NULL;
    }
    OPSTAGE_C_OP(op, "demo", "Scale", "float32 -> float32", .execute = run);""")
    Path("op.onnx").write_bytes(one_op())
    Path("in.json").write_text("[0]")
    shell.ok("build", "helper.c", "-o", "libhelper.so")
    recipe = "--flags=-DN=2", "--deps", "libhelper.so"
    shell.ok("pack", "op.onnx", "--ops", "op.c", *recipe, "-o", "op.opstage")
    shell.ok("build", "op.c", *recipe, "-o", "op.so")
    assert shell.run("op.onnx", "in.json", "--ops", "op.c", *recipe) == {"y": [7]}
    assert shell.run("op.onnx", "in.json", "--ops", "op.so", *recipe[1:]) == {"y": [7]}
    assert shell.run("op.opstage", "in.json", "--trust") == {"y": [7]}
    given = "op.onnx", "--ops", "op.c", *recipe, "--json"
    assert cli.invoke(["compare", *given, "in.json", "--seconds=0"]) == 0
    assert [each["errors"] for each in json.loads(shell.capfd.readouterr().out)] == [{"y": 0}] * 4
    assert cli.invoke(["inspect", *given, "--precision=int8"]) == 0
    assert json.loads(shell.capfd.readouterr().out)["precision"]["requested"] == "int8"
    assert "dependency z; give the path" in shell.fails("build", "op.c", "--deps", "z")
    assert "no source" in shell.fails("run", "op.onnx", "--ops", "op.so", *recipe, status=2)
    Path("helper.c").write_text("static int idle;")
    assert cli.invoke(["build", "helper.c"]) == 0
    assert shell.capfd.readouterr().err.count("opstage: warning: building helper.c") == 1
