"""Whatever the bytes, reading and editing end in a result or a `LoadError`."""

import functools
import re
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opstage.errors import LoadError
from opstage.loader.libraries.bundle import make_bundle
from opstage.loader.libraries.clashes import new_names
from opstage.loader.libraries.elf import ENTRY, PT_LOAD, Elf
from opstage.loader.libraries.elf_edit import edit_names, edit_symbols
from tests.loader.libraries.samples import build, helped, helper
from tests.loader.libraries.test_bundle import noted


@functools.cache
def samples():
    versioned = helper(1, "libhelper.so", "-Wl,--default-symver")
    hidden = '#include <stdio.h>\n__attribute__((constructor)) static void f() { puts(""); }'
    inline = "inline int& n() { static int n; return n; } int f() { return n(); }"
    return [
        helped(versioned, "-Wl,-soname,libop.so"),
        helped(versioned, "-Wl,--hash-style=sysv"),
        build(hidden, "-Wl,--hash-style=gnu"),
        build(inline, suffix=".cpp"),
        noted(1),
    ]


def edited(elf):
    data = bytearray(elf.data)
    paths = {name: b"/private/" + name.encode() for name in elf.needed[:1]}
    renamed, _ = new_names([elf, elf], [set(), set()], set())
    patches = edit_symbols(elf, {b"_ZZ1nvE1n"}, {b"answer"}, renamed)
    for offset, patch in patches + edit_names(elf, paths, renamed):
        assert offset + len(patch) < 3 * len(elf.data) + (1 << 17)
        data += bytes(max(0, offset - len(data)))
        data[offset : offset + len(patch)] = patch
    return bytes(data)


@functools.cache
def tables(sample):
    """A sample's bytes, and the offsets of those that are parsed."""
    data = samples()[sample].read_bytes()
    elf = Elf(data, "sample")
    first = next(segment for segment in elf.segments if segment.type == PT_LOAD)
    dynamic = range(elf.dynamic_offset, elf.dynamic_offset + ENTRY.size * (len(elf.dynamic) + 1))
    return data, [*range(first.file_size), *dynamic]


def check_bytes(data):
    try:
        bundle = make_bundle([("libfuzz.so", data)])
        bundle.notes()
        bundle.exports("answer")
        edited(Elf(data, "libfuzz.so"))
    except LoadError as error:
        assert "libfuzz.so" in str(error)


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.integers(0, 4), st.randoms(use_true_random=True))
def test_damage_is_only_ever_a_load_error(sample, random):
    original, offsets = tables(sample)
    data = bytearray(original)
    for _ in range(random.randint(1, 6)):
        width = random.choice([1, 2, 4, 8])
        value = random.choice([0, 1, -1, 1 << 8 * width - 1, len(data), random.getrandbits(12)])
        at = random.choice(offsets) // width * width
        data[at : at + width] = (value % (1 << 8 * width)).to_bytes(width, "little")
    check_bytes(bytes(data))


@pytest.mark.skipif(not shutil.which("readelf"), reason="needs readelf")
@pytest.mark.parametrize("sample", range(5))
def test_symbols_and_edits_agree_with_readelf(sample, tmp_path):
    def readelf(*arguments):
        return subprocess.check_output(["readelf", "-W", *arguments], text=True)

    elf = Elf(samples()[sample].read_bytes(), "sample")
    listed = re.findall(
        r"^ +\d+:(?: +\S+){6} *([^@\s]*)", readelf("--dyn-syms", samples()[sample]), re.M
    )
    assert [name.decode() for name in elf.names(slice(None))] == listed

    (tmp_path / "edited.so").write_bytes(data := edited(elf))
    assert Elf(data, "edited").needed == [f"/private/{elf.needed[0]}", *elf.needed[1:]]
    report = readelf("--dyn-syms", "--dynamic", tmp_path / "edited.so")
    assert "UNIQUE" not in report
    assert "SONAME" not in report
