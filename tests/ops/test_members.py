"""A member of a C++ op is called, or the build fails and says what form it needs."""

import random
import re

import pytest

import opstage
from opstage.loader.ops.signature import OP_TYPES, OpSignature
from tests.support import X, build, one_op

pytestmark = pytest.mark.trio_only

PRELUDE = """#include <mutex>
using opstage::Attributes, opstage::Constants, opstage::Context, opstage::Shapes;
#define BODY public: float k = 0; std::mutex immovable; \\
  void execute(Context& ctx) { ctx.output<float>(0, {1})[0] = k; }
"""
CALLED = [
    "{ BODY OP() = default; OP(Attributes&) { k = 5; } }",
    "{ BODY OP() = default; OP(Attributes&&) { k = 5; } }",
    "{ BODY OP() = default; OP(Attributes) { k = 5; } }",
    "{ BODY OP(Attributes&) {} OP(const Attributes&) { k = 5; } }",
    "{ BODY OP() { k = 5; } explicit OP(bool) {} private: OP(int, int); }",
    "{ BODY void prepare(float to = 5) { k = to; } }",
    "{ BODY void prepare() { prepare(5); } private: void prepare(float to) { k = to; } }",
    "{ BODY template <int To = 5> void prepare() { k = To; } }",
    "final { BODY void prepare() { k = 5; } }",
    "final { BODY OP() { k = 5; } }",
    "{ BODY void prepare(const Constants& given) { k = 5 + given.has(0); } }",
    "{ BODY void prepare() {} void prepare(Constants&) { k = 5; } }",
    "final { BODY void prepare(Constants) { k = 5; } }",
    "{ BODY void prepare() { prepare(5); } template <class T> void prepare(T to) { k = to; } }",
]
REFUSED = [
    ("execute", "{}"),
    ("execute", "{ void execute(Context&) {} }"),
    ("execute", "{ public: void execute(Context) {} }"),
    ("execute", "{ public: void execute(Context*) {} }"),
    ("prepare", "{ void prepare(const Constants&) {} BODY }"),
    ("constructor", "{ BODY OP(int) {} }"),
    ("serialize", "{ BODY std::string serialize(); void deserialize(std::string_view); }"),
    ("deserialize", "{ BODY std::string serialize() const; void deserialize(std::string&); }"),
    ("prepare", "{ void prepare() {} BODY }"),
    ("prepare", "{ protected: void prepare() {} BODY }"),
    ("prepare", ": Prepared { BODY }"),
    ("prepare", "{ BODY void prepare(int) {} void prepare(Context&) {} }"),
    ("prepare", "{ BODY template <class T> void prepare(T) {} }"),
    ("prepare", "final { void prepare() {} BODY }"),
    ("constructor", "{ OP(const Attributes&) {} BODY OP() = default; }"),
    ("constructor", "{ OP(Attributes&&) {} BODY OP() = default; }"),
    ("constructor", "{ BODY OP() = default; OP(const Attributes*) {} }"),
    ("constructor", "final { OP(const Attributes&) {} BODY OP() = default; }"),
    ("infer_shapes", "{ static void infer_shapes(const Attributes&, Shapes&) {} BODY }"),
    ("infer_shapes", "{ BODY void infer_shapes(const Attributes&, Shapes&) {} }"),
    ("serialize", "{ std::string serialize() const; BODY }"),
    ("deserialize", "{ void deserialize(std::string_view); BODY }"),
    ("execute_cuda", "{ void execute_cuda(Context&) {} BODY }"),
    ("thread_safe", "{ static constexpr bool thread_safe = true; BODY }"),
    ("thread_safe", "{ BODY static constexpr bool thread_safe() { return false; } }"),
    ("row_wise", "final { static constexpr bool row_wise = true; BODY }"),
    ("row_wise", "{ BODY bool row_wise = true; }"),
]


def source(classes):
    return "".join(
        f"class Op{n} {body.replace('OP', f'Op{n}')};\n"
        f'OPSTAGE_OP(Op{n}, "demo", "Op{n}", "float32 -> float32");\n'
        for n, body in classes
    )


async def test_every_public_form_of_a_constructor_or_prepare_is_called():
    library = build(PRELUDE + source(enumerate(CALLED)), "-O0", "-Wall", "-Wextra", "-Werror")
    async with opstage.open_runtime() as runtime:
        for number, body in enumerate(CALLED):
            model = await runtime.load(one_op(f"Op{number}"), ops=[library])
            assert (await model.run({"x": X}))["y"].tolist() == [5], body


def test_a_member_that_cannot_be_used_gets_one_error_that_names_it():
    classes = [(n, body) for n, (_, body) in enumerate(REFUSED)]
    text = PRELUDE + "struct Prepared { void prepare() {} };\n" + source(classes)
    with pytest.raises(opstage.LoadError) as caught:
        build(text, "-fsyntax-only", "-fno-diagnostics-show-caret")
    named = re.findall(r"error.*an op's (\w+) must be public", str(caught.value))
    assert named == [member for member, _ in REFUSED]
    assert str(caught.value).count(" error: ") == len(REFUSED)


def test_a_status_that_nothing_would_read_is_refused():
    forms = [
        ("execute", "{ public: int execute(Context&); }"),
        ("execute_cuda", "{ BODY int execute_cuda(Context&); }"),
        ("prepare", "{ BODY bool prepare(); }"),
        ("prepare", "{ BODY bool prepare(const Constants&); }"),
        ("infer_shapes", "{ BODY static bool infer_shapes(const Attributes&, Shapes&); }"),
        (
            "deserialize",
            "{ BODY std::string serialize() const; int deserialize(std::string_view); }",
        ),
    ]
    with pytest.raises(opstage.LoadError) as caught:
        build(PRELUDE + source(enumerate(body for _, body in forms)), "-fsyntax-only")
    named = re.findall(r" error: .*an op's (\w+) must return void", str(caught.value))
    assert sorted(named) == sorted(member for member, _ in forms)
    assert str(caught.value).count(" error: ") == len(forms)


def test_serialize_needs_deserialize():
    text = source([(0, '{ BODY std::string serialize() const { return ""; } }')])
    with pytest.raises(opstage.LoadError, match="serialize and deserialize go together"):
        build(PRELUDE + text, "-fsyntax-only")


def signatures():
    """Good ones, and each with a piece changed."""
    rng, good = random.Random(1), ["T , U ? , bool ... -> T ? , U ; T : int8 | bool ; U : string ;"]
    good += ["-> bool", *(f"{name} -> {name}" for name in OP_TYPES)]
    pieces = [*good[0].split(), "", "V", "t", "float", "int4", "complex64", "T_1"]
    yield from good
    for _ in range(150):
        words = rng.choice(good[:1] * 20 + good).split()
        words[rng.randrange(len(words))] = rng.choice(pieces)
        yield rng.choice(["", " "]).join(words)


def test_the_build_refuses_the_signatures_that_a_load_would_with_one_error_each():
    def loads(text):
        try:
            return bool(OpSignature.parse(text))
        except ValueError:
            return False

    texts = list(signatures())
    ops = [f'OPSTAGE_OP(Op, "demo", "Op", "{text}");' for text in texts]
    with pytest.raises(opstage.LoadError) as caught:
        text = "\n".join([PRELUDE + "struct Op { BODY };\n#line 1", *ops])
        build(text, "-fsyntax-only", "-fno-diagnostics-show-caret")
    said = str(caught.value)
    refused = [
        texts[int(n) - 1] for n in re.findall(r"op\.cpp:(\d+):\d+: +required from here", said)
    ]
    assert refused == [text for text in texts if not loads(text)]
    assert said.count(" error: ") == said.count("failed: a signature") == len(refused) > 50


def test_a_c_function_of_the_wrong_type_fails_the_build():
    text = """static void run(void* self, opstage_context* ctx) {}
    OPSTAGE_C_OP(op, "demo", "Op", "-> bool", .execute = run);"""
    with pytest.raises(opstage.LoadError, match=r"error: .*incompatible"):
        build(text, suffix=".c")
