"""The cache makes a load quicker, and nothing that happens to it changes an answer."""

import errno
import mmap
import os
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper, numpy_helper

import opstage
from opstage.loader.store import upkeep
from opstage.loader.store.cache import Cache, parse_size
from tests.loader.graphs import minilm, noise, parse, run
from tests.loader.store.tenants import (
    INPUTS,
    MATRIX,
    answer,
    disk,
    expected,
    files,
    forbid,
    saved,
    tenant,
)
from tests.support import build, scale_library

pytestmark = [pytest.mark.trio_only, pytest.mark.usefixtures("cache")]
OPTIMISE = "opstage.actors.executor.assembly.optimise"
PARSE = "opstage.actors.executor.assembly.open_graph"
X = {"x": noise(2, 600, seed=1)}
IDS = np.array([[101, 7592, 2088, 102]])
TOKENS = {"input_ids": IDS, "attention_mask": IDS * 0 + 1, "token_type_ids": IDS * 0}


def folded():
    """The optimiser replaces its weights."""
    text = """g (float[1, 256, 4, 4] x) => (float[1, 256, 2, 2] y) {
        c = Conv(x, w)  y = BatchNormalization(c, s, b, b, s) }"""
    weights = {"w": noise(256, 256, 3, 3), "s": noise(256) ** 2 + 1, "b": noise(256)}
    return parse(text, **weights), {"x": noise(1, 256, 4, 4)}


def in_a_branch():
    model = parse(
        """g (float[n, 600] x, bool c) => (float[n, 600] y) {
        a = MatMul(x, w)
        y = If(c) <then_branch = t () => (float[n, 600] o) { o = MatMul(a, k) },
                   else_branch = e () => (float[n, 600] p) { p = MatMul(a, w) }> }""",
        w=noise(600, 600),
    )
    branch = model.graph.node[1].attribute[0].g
    branch.initializer.append(numpy_helper.from_array(noise(600, 600, seed=2), "k"))
    return model, X | {"c": np.array(True)}


def in_constants():
    """Both branches, and a function, have a constant of the same name."""
    model = parse("""
        g (float[n, 600] x, bool c) => (float[n, 600] y) {
            w = Constant()  m = MatMul(x, w)  a = local.F(m)
            y = If(c) <
                then_branch = t () => (float[n, 600] o) { k = Constant() o = MatMul(a, k) },
                else_branch = e () => (float[n, 600] p) { k = Constant() p = MatMul(a, k) }>
        }
        <domain: "local", opset_import: ["": 21]> F (p) => (q) { k = Constant() q = MatMul(p, k) }
    """)
    bodies = model.graph, model.functions[0], *(a.g for a in model.graph.node[3].attribute)
    for seed, body in enumerate(bodies):
        value = numpy_helper.from_array(noise(600, 600, seed=seed) / 25)
        body.node[0].attribute.append(helper.make_attribute("value", value))
    return model, X | {"c": np.array(False)}


def in_nibbles():
    text = """g (float[n, 600] x) => (float[n, 4000] y) {
        w = DequantizeLinear(q, s)  y = MatMul(x, w) }"""
    q = (noise(600, 4000) * 2).astype(ml_dtypes.int4)
    return parse(text, q=q, s=np.float32(0.5)), X


def recurrent():
    text = """g (float[3, 1, 256] x) => (float[3, 1, 1, 256] y) {
        a, h = LSTM<hidden_size = 256>(x, w, r)  y = GRU<hidden_size = 256>(h, u, u) }"""
    weights = {"w": noise(1, 1024, 256), "r": noise(1, 1024, 256, seed=1), "u": noise(1, 768, 256)}
    return parse(text.replace("[3, 1, 1,", "[1, 1, 1,"), **weights), {"x": noise(3, 1, 256)}


def with_a_default():
    text = "g (float[n, 600] x, float[600, 600] w) => (float[n, 600] y) { y = MatMul(x, w) }"
    return parse(text, w=noise(600, 600)), X


def half():
    text = "g (float16[n, 600] x) => (float16[n, 1000] y) { y = MatMul(x, w) }"
    return parse(text, w=noise(600, 1000).astype("f2")), {"x": X["x"].astype("f2")}


def four_bit(seed=0):
    text = """g (float[n, 1024] x) => (float[n, 2048] y) { y = com.microsoft.MatMulNBits
        <K = 1024, N = 2048, bits = 4, block_size = 32, accuracy_level = 4>(x, w, s) }"""
    w = np.random.default_rng(0).integers(0, 256, (2048, 32, 16), np.uint8)
    return parse(text, w=w, s=noise(2048, 32, seed=seed)), {"x": noise(2, 1024)}


def quantized():
    return onnx.load(minilm("model_quantized")), TOKENS


@pytest.fixture
def path(tmp_path):
    return saved(tmp_path / "m.onnx", tenant())


def models(cache):
    return upkeep.measure(cache).models


@pytest.mark.parametrize(
    "make",
    [
        folded,
        in_a_branch,
        in_constants,
        in_nibbles,
        recurrent,
        with_a_default,
        half,
        four_bit,
        quantized,
    ],
)
async def test_answers_are_the_same_cold_warm_and_without(make, tmp_path, monkeypatch, caplog):
    caplog.set_level("DEBUG", "opstage")
    model, inputs = make()
    path = saved(tmp_path / "m.onnx", model)
    cold = await answer(path, inputs)
    with monkeypatch.context() as patch:
        forbid(patch, PARSE)
        assert_array_equal(await answer(path, inputs), cold)
    monkeypatch.setenv("OPSTAGE_CACHE", "off")
    assert_array_equal(await answer(path, inputs), cold)
    assert_allclose(cold, run(model, **inputs)[0], rtol=1e-3, atol=1e-3)
    assert "optimised graph" not in caplog.text


@pytest.mark.parametrize("most", [0, 1 << 30])
async def test_a_graph_that_is_not_saved_optimised_loads_cold_and_warm(monkeypatch, most):
    monkeypatch.setattr("opstage.loader.graph.copy._MOST_NESTED", most)
    monkeypatch.setattr("opstage.device.ort.sessions.SessionMaker.save_optimised", lambda *_: False)
    model, inputs = in_constants()
    for _ in range(2):
        given = await answer(model.SerializeToString(), inputs)
        assert_allclose(given, run(model, **inputs)[0], atol=1e-4)
        forbid(monkeypatch, OPTIMISE)


async def test_four_bit_models_that_differ_in_their_scales_keep_their_own():
    async with opstage.open_runtime(threads=2) as runtime:
        made = [four_bit(seed) for seed in range(3)]
        loaded = [await runtime.load(model.SerializeToString()) for model, _ in made]
        for ours, (model, inputs) in zip(loaded, made, strict=True):
            assert_allclose((await ours.run(inputs))["y"], run(model, **inputs)[0], atol=1e-3)


async def test_a_warm_load_neither_parses_nor_proves_nor_tries(monkeypatch):
    async def status():
        async with opstage.open_runtime(threads=2) as runtime:
            model = await runtime.load(minilm(), batching=opstage.Batching(pad="sequence_length"))
            return (await model.stats()).batching, model.inputs, model.outputs

    cold = await status()
    assert cold[0].padding == "passed"
    forbid(monkeypatch, PARSE, "opstage.actors.executor.trial.Trial._round")
    assert await status() == cold


async def test_a_copy_under_another_name_or_as_bytes_is_not_optimised_again(path, monkeypatch):
    first = await answer(path)
    forbid(monkeypatch, OPTIMISE)
    for source in shutil.copy(path, path.with_name("copy.onnx")), path.read_bytes():
        assert_array_equal(await answer(source), first)


@pytest.mark.parametrize("external", [False, True])
async def test_a_change_that_leaves_every_time_as_it_was_is_noticed(tmp_path, external):
    options = {"save_as_external_data": True, "location": "data"} if external else {}
    path = saved(tmp_path / "m.onnx", tenant(), **options)
    old, new = (tenant(n).graph.initializer[-1].raw_data for n in (0, 1))
    with open(tmp_path / "data" if external else path, "r+b") as file:
        # Only the first write to a page of a mapping moves the file's times.
        with mmap.mmap(file.fileno(), 0) as view:
            start = view.find(old)
            view[start : start + MATRIX] = old
            await answer(path)
            view[start : start + MATRIX] = new
        assert_array_equal(await answer(path), expected(tenant(1)))


async def test_an_entry_is_for_one_engine_cpu_and_set_of_options(path, cache, monkeypatch):
    await answer(path)
    await answer(path, max_queue=5, priority="low")
    assert models(cache) == 1
    await answer(path, session=opstage.SessionOptions("basic"))
    await answer(path, session=opstage.SessionOptions(config={"session.x64quantprecision": "1"}))
    await answer(path, static_shapes={"ids": [3]})
    await answer(path, batching=opstage.Batching())
    for fact, other in ("processor", ["older"]), ("_checksum", "rebuilt"), ("_our_code", "newer"):
        monkeypatch.setattr(f"opstage.loader.store.keys.{fact}", lambda *_, other=other: other)
        await answer(path)
    assert models(cache) == 8
    assert disk(cache) < 5 * MATRIX


async def test_ops_get_their_attributes_and_their_own_library(tmp_path, cache, monkeypatch):
    libraries = [scale_library(bias) for bias in (0, 1)]
    text = """g (float[n, 600] x) => (float[n, 600] y) {
        a = MatMul(x, w)  y = demo.Scale<factor = 2.0>(a) }"""
    model = parse(text, w=np.eye(600, dtype=np.float32))
    model.graph.node[1].attribute.append(
        helper.make_attribute("unused", numpy_helper.from_array(noise(2000)))
    )
    path = saved(tmp_path / "m.onnx", model)
    for warm in False, True:
        forbid(monkeypatch, *[PARSE] * warm)
        for bias, library in enumerate(libraries):
            assert_array_equal(await answer(path, X, ops=[library]), 2 * X["x"] + bias)
    assert models(cache) == 2


async def test_an_op_that_now_gives_another_shape_is_believed(tmp_path, monkeypatch):
    library = build(
        """
        #include <cstdlib>
        struct Wide {
          static int64_t size() { return std::atoi(std::getenv("WIDE")); }
          static void infer_shapes(const opstage::Attributes&, opstage::Shapes& shapes) {
            shapes.set_output(0, {size()});
          }
          void execute(opstage::Context& ctx) { ctx.output<float>(0, {size()}); }
        };
        OPSTAGE_OP(Wide, "demo", "Wide", "float32 -> float32");
        """
    )
    text = """g (float[n, 600] x) => (int64[1] y, float[n, 600] a, float[?] b) {
        a = MatMul(x, w)  b = demo.Wide(a)  y = Shape(b) }"""
    path = saved(tmp_path / "m.onnx", parse(text, w=noise(600, 600)))
    for size in 3, 4, 4:
        monkeypatch.setenv("WIDE", str(size))
        assert await answer(path, X, ops=[library]) == [size]


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def to_folder(path):
    path.unlink()
    path.mkdir()


@pytest.mark.parametrize("damage", [flip, lambda p: os.truncate(p, 20), Path.unlink, to_folder])
async def test_any_damaged_file_is_a_miss_and_is_made_again(path, cache, damage, monkeypatch):
    right = await answer(path)
    for victim in files(cache):
        victim.chmod(0o600)
        damage(victim)
        assert_array_equal(await answer(path), right)
        if victim.is_dir():
            victim.rmdir()
            await answer(path)
        with monkeypatch.context() as patch:
            forbid(patch, OPTIMISE)
            assert_array_equal(await answer(path), right)


async def test_a_note_under_another_key_is_not_read(path, cache):
    await answer(path)
    (first,) = cache.glob("*/notes/model-*")
    await answer(other := saved(path.with_name("other.onnx"), tenant(1)))
    (second,) = set(cache.glob("*/notes/model-*")) - {first}
    first.replace(second)
    assert_array_equal(await answer(other), expected(tenant(1)))


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
async def test_a_cache_that_takes_no_more_leaves_no_half_files(path, cache, monkeypatch, code):
    def copy(source, target):
        Path(target).write_bytes(b"the start")
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("opstage.loader.store.cache.link_or_copy", copy)
    for _ in range(2):
        assert_array_equal(await answer(path), expected(tenant()))
    assert (models(cache), files(cache / upkeep.FORMAT / "blobs")) == (0, [])


async def test_a_cache_that_cannot_be_made_is_done_without(path, monkeypatch):
    monkeypatch.setenv("OPSTAGE_CACHE", f"{path}/below-a-file")
    assert_array_equal(await answer(path), expected(tenant()))


async def test_a_cache_on_another_file_system_than_tmpdir_works(path, scratch, monkeypatch):
    def link(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", link)
    cold = await answer(path)
    forbid(monkeypatch, PARSE, "shutil.copy")
    assert_array_equal(await answer(path), cold)
    assert list(scratch.iterdir()) == []


async def test_the_cache_may_be_deleted_while_models_run(path, cache):
    async with opstage.open_runtime(threads=2) as runtime:
        first = await runtime.load(path)
        shutil.rmtree(cache)
        second = await runtime.load(path)
        for model in first, second:
            assert_array_equal((await model.run(INPUTS))["y"], expected(tenant()))
    assert models(cache) == 1


async def test_only_its_user_can_read_it(path, cache):
    before = os.umask(0)
    try:
        await answer(path)
    finally:
        os.umask(before)
    assert {entry.stat().st_mode & 0o077 for entry in (cache, *cache.rglob("*"))} == {0}


async def test_a_cache_that_others_can_write_to_is_not_used(path, cache, caplog, monkeypatch):
    await answer(path)
    (cache / upkeep.FORMAT).chmod(0o777)
    forbid(
        monkeypatch, "opstage.loader.store.cache.decode_note", "opstage.loader.store.cache._place"
    )
    assert_array_equal(await answer(path), expected(tenant()))
    assert caplog.text.count("other users can write to it") == 1


async def test_the_least_recently_used_model_goes_first(cache, monkeypatch):
    monkeypatch.setenv("OPSTAGE_CACHE_LIMIT", "10MiB")
    sources = [tenant(base=base).SerializeToString() for base in range(3)]
    for index in 0, 1, 0, 2:
        await answer(sources[index])
        assert disk(cache) <= 10 << 20
    assert models(cache) == 2
    forbid(monkeypatch, OPTIMISE)
    for index in 0, 2:
        await answer(sources[index])


@pytest.mark.parametrize(
    "setting", ["OPSTAGE_CACHE_LIMIT=1MB", "OPSTAGE_CACHE_LIMIT=0", "OPSTAGE_CACHE=off"]
)
async def test_nothing_is_kept_that_does_not_fit(cache, tmp_path, monkeypatch, setting):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(*setting.split("="))
    assert_array_equal(await answer(tenant().SerializeToString()), expected(tenant()))
    assert files(cache, tmp_path) == []


def test_where_it_lives(monkeypatch):
    monkeypatch.delenv("OPSTAGE_CACHE")
    monkeypatch.setenv("HOME", "/home/someone")
    for given, base in ("/var/cache", "/var/cache"), ("relative", "/home/someone/.cache"):
        monkeypatch.setenv("XDG_CACHE_HOME", given)
        assert Cache.from_environment() == Cache(Path(base, "opstage"), 10 << 30)


def test_sizes_are_read_as_people_write_them():
    sizes = [parse_size("x", text) for text in ("12", "2kb", " 1.5 GiB", "3M")]
    assert sizes == [12, 2000, 3 << 29, 3_000_000]
    with pytest.raises(ValueError, match="x is '-1GB', which is not a size"):
        parse_size("x", "-1GB")
