"""What a model records, and what `opstage specialize` makes of it."""

import hashlib
import json
import re
import shutil
import struct
import subprocess

import msgspec
import numpy as np
import pytest

import opstage
from opstage import LoadError, cli
from opstage.loader.libraries.fingerprint import fingerprint
from opstage.loader.static.kernels import read_manifest
from opstage.loader.static.profile import Constant, canonical, constants_of, read_profile
from tests.loader.making import (
    HERE,
    MARKED,
    added,
    compile_plainly,
    make_kernels,
    write_profile,
)
from tests.support import NEG, Gate, X, build, model_of, one_op

costly = pytest.mark.trio_only
OTHER_NAN = struct.unpack("<f", struct.pack("<I", 0x7FC00001))[0]


async def profile_of(model, path):
    await model.save_shape_profile(path)
    return json.loads(path.read_bytes())["signatures"]


async def test_equal_call_shapes_are_merged_and_the_hottest_come_first(tmp_path):
    graph = """g (float[n] x, int64[2] i) => (float[n] y) {
        a = demo.Mark<k=1>(x)  b = demo.Mark<k=1>(a)  y = demo.Mark<k=2.5>(b, "", i) }"""
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(model_of(graph), ops=[MARKED])
        assert await profile_of(model, tmp_path / "p") == []
        for size in (3, 3, 3, 5):
            await model.run({"x": np.zeros(size, np.float32), "i": [1, 2]})
        found = await profile_of(model, tmp_path / "p")
        (library,) = await runtime.libraries()
    assert [
        (s["count"], s["inputs"][0]["shape"], s["attributes"]["k"]["values"]) for s in found
    ] == [
        (6, [3], [1]),
        (3, [3], [2.5]),
        (2, [5], [1]),
        (1, [5], [2.5]),
    ]
    assert found[1]["inputs"][1:] == [None, {"type": "int64", "shape": [2]}]
    assert {(s["name"], s["library"]["digest"]) for s in found} == {("Mark", library.digest)}


@costly
async def test_a_profile_is_bounded_and_still_finds_a_late_favourite(tmp_path):
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(one_op("Mark"), ops=[MARKED])
        for size in [*range(1, 2000), *[2500] * 200]:
            await added(model, size)
        found = await profile_of(model, tmp_path / "p")
    assert len(found) == 64
    assert found[0]["inputs"][0]["shape"] == [2500]


async def test_python_ops_are_recorded_and_built_in_ones_are_not(tmp_path):
    (gate := Gate()).open()
    async with opstage.open_runtime() as runtime:
        models = await runtime.load(gate.model, ops=[gate.op]), await runtime.load(NEG)
        for model in models:
            await model.run({"x": X})
        (found,) = await profile_of(models[0], tmp_path / "p")
        assert (found["name"], found["library"]) == ("Gate", None)
        assert await profile_of(models[1], tmp_path / "p") == []
        with pytest.raises(TypeError, match="path-like"):
            await models[0].save_shape_profile(3)
        with pytest.raises(OSError, match="no/p"):
            await models[0].save_shape_profile(tmp_path / "no/p")


def test_different_attributes_are_never_recorded_alike():
    large = np.arange(1000, dtype=np.float32)
    values = [
        *(
            0,
            1,
            -(2**63),
            2**63 - 1,
            1.0,
            0.0,
            -0.0,
            0.1,
            1e-45,
            np.inf,
            -np.inf,
            np.nan,
            OTHER_NAN,
        ),
        *("", "1", "ff", "é\0", b"\xff", "a" * 5000, "a" * 5001, "0x7fc00000"),
        *([], [1], [1.0], ["1"], ["ab", "c"], ["a", "bc"], [b"\xff"], [np.nan, 1.0]),
        *(np.ones(1, kind) for kind in ("u1", "i1", "u8", "?", "f2", "f8", "c8")),
        *(np.array([-1], "i1"), np.array([255], "u1"), np.ones((1, 1), "f4"), np.ones(0, "f4")),
        *(large, large[::-1], large.reshape(10, 100), [large], [large, large]),
    ]
    recorded = [canonical(constants_of({"a": value})["a"]) for value in values]
    assert len(set(recorded)) == len(values)
    assert max(map(len, recorded)) < 200
    assert [canonical(msgspec.json.decode(text, type=Constant)) for text in recorded] == recorded


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_survives_editors_and_json_tools(tmp_path, encoding):
    typed = {"a": {"type": "float32", "shape": [2], "values": [2, 0.1]}}
    path = write_profile(tmp_path / "p", "Mark", attributes=typed)
    text = json.dumps(json.loads(path.read_text()) | {"note": "é"}, indent=2, ensure_ascii=False)
    path.write_text(text, encoding, newline="\r\n")
    (sample,) = read_profile(str(path)).signatures
    assert canonical(sample.attributes) == canonical(constants_of({"a": [2.0, 0.1]}))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"format": 1', '"format": 2', "upgrade opstage"),
        ('"format": 1', '"format" 1', "line 1"),
        ("float32", "float", "not an element type"),
        ("[4]", '["4; exit(1)"]', r"signatures\[0\].inputs\[0\].shape"),
        ("[4]", "[-4]", "shape"),
        ("[4]", "[4294967296, 4294967296]", "no tensor"),
        ("Mark", r"\ud800", "not valid"),
        ("{}", '{"a": {"type": "int64", "shape": [], "values": ["1; exit(1)"]}}', "not a value"),
        ("{}", '{"a": {"type": "float32", "shape": [], "values": [1e99]}}', "not a value"),
        ("{}", '{"a": {"type": "int64", "shape": [2], "values": [1]}}', "do not fill"),
        ("{}", "[" * 100_000, "not valid"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_profile_is_explained(tmp_path, old, new, words):
    path = write_profile(tmp_path / "p", "Mark")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(LoadError, match=words):
        read_profile(str(path))


@costly
async def test_the_command_compiles_the_hottest_call_shapes(tmp_path, capfd):
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(one_op("Mark"), ops=[MARKED])
        for size in (1, 2, 2, 3, 3, 3):
            await added(model, size)
        await model.save_shape_profile(tmp_path / "p")
        words = "specialize", MARKED, "--profile", tmp_path / "p", "-o", tmp_path / "a/b"
        assert cli.invoke([*map(str, words), "--top", "2", "--flags", "-DMARK=7"]) == 0
        out, err = capfd.readouterr()
        assert ("demo::Mark(float32[3]), seen 3 times" in out, err) == (True, "")
        await runtime.reselect_static_kernels(tmp_path / "a/b")
        assert [await added(model, size) for size in (1, 2, 3)] == [0, 7, 7]
    made = read_manifest(str(min((tmp_path / "a/b").glob("*.json"))))
    assert {"-DMARK=7", "-march=native"} <= set(made.built_from.flags)
    assert made.built_from.files["marked.c"] == hashlib.sha256(MARKED.read_bytes()).hexdigest()
    assert "opstage/op.h" in made.built_from.files
    assert re.search(r"\d+\.\d+", made.built_from.compiler)
    assert made.cpu_features


@costly
def test_what_cannot_be_specialized_writes_nothing(tmp_path):
    for names, flags, words in [
        ((), (), "no calls"),
        (("Other",), (), "defines .*demo::Mark.*only demo::Other"),
        (("Mark",), ("-DMARK=)",), r"no kernel can be made for demo::Mark\(float32\[4\]\)"),
    ]:
        with pytest.raises(LoadError, match=words):
            make_kernels(write_profile(tmp_path / "p", *names), tmp_path / "k", *flags)
    assert not (tmp_path / "k").exists()


@costly
@pytest.mark.parametrize(
    "flags",
    [
        "-O2 -g -s",
        "-O3 -DNDEBUG -Wl,-soname,libop.so.1",
        pytest.param("-O3 -march=native", marks=pytest.mark.slow),
        pytest.param("", marks=pytest.mark.slow),
    ],
)
async def test_a_kernel_fits_a_library_that_its_author_compiled(tmp_path, flags):
    source = tmp_path / "op.c"
    source.write_text(
        f"{MARKED.read_text()}\n#include <assert.h>\nvoid check(int n) {{ assert(n); }}"
    )
    library = compile_plainly("op.c", tmp_path / "op.so", *flags.split(), cwd=tmp_path)
    async with opstage.open_runtime() as runtime:
        await added(model := await runtime.load(one_op("Mark"), ops=[library]))
        await model.save_shape_profile(tmp_path / "p")
        assert make_kernels(tmp_path / "p", tmp_path / "k", source=source).warnings == []
        await runtime.reselect_static_kernels(tmp_path / "k")
        assert await added(model) == 1
    (made,) = (read_manifest(str(path)) for path in (tmp_path / "k").glob("*.json"))
    assert ("-DNDEBUG" in made.built_from.flags) == ("-DNDEBUG" in flags)


@costly
@pytest.mark.slow
def test_a_cpp_library_that_uses_libm_is_built_as_its_author_would(tmp_path):
    (source := tmp_path / "op.cpp").write_text("""
        #include <opstage/op.hpp>
        struct Op {
          void execute(opstage::Context& ctx) {
            ctx.output<float>(0, {1})[0] = __builtin_expf(ctx.input<float>(0)[0]);
          }
        };
        OPSTAGE_OP(Op, "demo", "Op", "float32 -> float32");""")
    theirs = compile_plainly(source, tmp_path / "op.so", "-O2", "-std=c++17")
    ours = opstage.build_ops(source)
    assert fingerprint(ours.read_bytes(), "ours") == fingerprint(theirs.read_bytes(), "theirs")


@costly
def test_a_profiles_text_never_becomes_a_flag(tmp_path):
    profile = json.loads(write_profile(tmp_path / "p", "Mark").read_text())
    soname = f"a,-Map,{tmp_path / 'written'}"
    library = {"name": "a.so", "digest": "0" * 64, "fingerprint": "0" * 64, "soname": soname}
    profile["signatures"][0]["library"] = library
    (tmp_path / "p").write_text(json.dumps(profile))
    (warning,) = make_kernels(tmp_path / "p", tmp_path / "k", "-O0").warnings
    assert ("stale for a.so" in warning, (tmp_path / "written").exists()) == (True, False)


@costly
@pytest.mark.slow
def test_every_kind_of_static_variable_is_refused(tmp_path):
    (source := tmp_path / "op.cpp").write_text("""
        #include <opstage/op.hpp>
        static float initialised = 2;
        thread_local float local;
        const char* const constant[] = {"a", "b"};
        struct Op {
          static inline float member;
          void execute(opstage::Context& ctx) {
            static float inner = 1;
            ctx.fail(constant[++initialised + ++local + ++member + ++inner > 9]);
          }
        };
        OPSTAGE_OP(Op, "demo", "Op", "float32 -> float32");""")
    profile = write_profile(tmp_path / "p", "Op")
    with pytest.raises(LoadError, match="allow_statics=True") as caught:
        make_kernels(profile, tmp_path / "k", source=source)
    names = re.search(r"variables \((.*)\), and", str(caught.value))[1].split(", ")
    assert {name.split(":")[-1] for name in names} == {"initialised", "local", "member", "inner"}


@pytest.mark.parametrize(("flags", "words"), [([], "table"), (["-s"], "stripped")])
def test_a_private_dependency_that_may_have_state_needs_the_users_word(tmp_path, flags, words):
    dep = build("static int table; int help(void) { return ++table; }", *flags, suffix=".c")
    profile, output = write_profile(tmp_path / "p", "Mark"), tmp_path / "k"
    with pytest.raises(LoadError, match=rf"libop\.so has static variables \(.*{words}"):
        make_kernels(profile, output, deps=[dep])
    assert not output.exists()
    assert make_kernels(profile, output, deps=[dep], allow_statics=True).kernels


@costly
def test_stripping_keeps_a_fingerprint_and_any_other_code_changes_it(tmp_path):
    plain, other = opstage.build_ops(MARKED), opstage.build_ops(MARKED, ["-DBIAS=2"])
    subprocess.run(["strip", plain, "-o", tmp_path / "a"], check=True)
    prints = [fingerprint(path.read_bytes(), "a") for path in (plain, tmp_path / "a", other)]
    assert prints[0] == prints[1] != prints[2]


@costly
async def test_a_kernel_of_an_edited_source_waits_for_its_own_library(tmp_path):
    source, header = tmp_path / "op.c", tmp_path / "bias.h"
    source.write_text(f'#include "bias.h"\n{MARKED.read_text()}')
    header.write_text("#define BIAS 10")
    async with opstage.open_runtime() as runtime:
        await added(model := await runtime.load(one_op("Mark"), ops=[source]))
        await model.save_shape_profile(tmp_path / "p")
        make_kernels(tmp_path / "p", tmp_path / "k", source=source)
        header.write_text("#define BIAS 20")
        (warning,) = make_kernels(tmp_path / "p", tmp_path / "k", "-O2", source=source).warnings
        assert "rejected as stale" in warning
        report = await runtime.reselect_static_kernels(tmp_path / "k")
        assert (len(report.selected), await added(model)) == (1, 11)
        assert [each.kind for each in report.rejected] == ["stale"]
        await model.swap(one_op("Mark"))
        assert await added(model) == 21


@costly
def test_specializing_again_replaces_the_kernel(tmp_path):
    source, profile = shutil.copy(MARKED, tmp_path), write_profile(tmp_path / "p", "Mark")
    ((_, first),) = make_kernels(profile, tmp_path / "k", source=source).kernels
    with open(source, "a") as file:
        file.write("float shared_table[8];")
    make_kernels(profile, tmp_path / "k", source=source, allow_statics=True)
    assert (first.exists(), len(list((tmp_path / "k").iterdir()))) == (False, 2)


@costly
async def test_shapes_and_attributes_are_constants_and_text_stays_text(tmp_path):
    text = '"); exit(1); //\n#error ??/ \\ {0} é\0.'
    attributes = {
        "least": -(2**63),
        "scale": 0.1,
        "nan": np.nan,
        "taps": [1.0, -0.0],
        "text": text,
        "table": np.array([[3, 4]], np.uint8),
        "large": list(range(1000)),
        text.replace("\0", ""): b"\xff",
    }
    source = HERE / "static/constants.cpp"
    async with opstage.open_runtime() as runtime:
        graph = one_op("Constants", "float32 -> float64", **attributes)
        model, x = await runtime.load(graph, ops=[source]), np.ones((2, 3), np.float32)
        generic = (await model.run({"x": x}))["y"]
        await model.save_shape_profile(tmp_path / "p")
        assert make_kernels(tmp_path / "p", tmp_path / "k", source=source).warnings == []
        assert (await runtime.reselect_static_kernels(tmp_path / "k")).rejected == []
        static = (await model.run({"x": x}))["y"]
    expected = [-(2.0**63), np.float32(0.1), np.nan, -0.0, sum(text.encode()), 4, 999, 5]
    assert generic[0].tobytes() == static[0].tobytes() == np.array(expected, float).tobytes()
    assert generic[1].tolist() == [0] * 8
    assert static[1].tolist() == [1, 1, 0, 1, 1, 1, 0, 0]
