import hashlib
import os
import struct

import msgspec
import pytest

from opstage.errors import LoadError
from opstage.loader.libraries import bundle as bundles
from opstage.loader.libraries.bundle import Bundle, OpNote, make_bundle
from opstage.loader.libraries.library import open_library
from opstage.loader.libraries.recipe import Library
from tests.loader.libraries.samples import (
    ORIGIN,
    answering,
    build,
    bundle_of,
    call,
    helped,
    helper,
    opened,
    place,
)


def noted(abi):
    return build(
        rf"""
        #define NOTE(id, text) __attribute__((section(".note.opstage"), aligned(4), used)) \
          static const struct {{ unsigned a, b, c; char d[8]; unsigned e; char f[sizeof text]; }} \
          id = {{8, 4 + sizeof text, 1, "opstage", {abi}, text}};
        NOTE(one, "demo\0Scale\0float32 -> float32")
        NOTE(two, "demo\0Abs\0T -> T")
        __attribute__((constructor)) static void begin(void) {{ __builtin_trap(); }}
        """
    )


def patched(offset, layout, value):
    data = bytearray(answering(1).read_bytes())
    struct.pack_into(layout, data, offset, value)
    return bytes(data)


def test_the_digest_is_that_of_the_bytes_wherever_they_came_from(tmp_path):
    data = answering(1).read_bytes()
    ways = [answering(1), str(place(answering(1), tmp_path / "é b.so")), data, bytearray(data)]
    assert {bundle_of(way).digest for way in ways} == {hashlib.sha256(data).hexdigest()}


def test_a_bundle_crosses_msgpack_and_is_made_again_from_its_parts():
    bundle = bundle_of(helped(helper(3)), deps=[helper(3)], keep_loaded=True)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(bundle), type=Bundle) == bundle
    again = make_bundle([(part.name, part.data) for part in bundle.parts])
    assert (again.digest, again.parts) == (bundle.digest, bundle.parts)
    with opened(again) as held:
        assert call(held) == 3


def test_a_dependency_is_part_of_the_digest_however_it_is_found(tmp_path):
    root = place(helped(helper(1), "-Wl,-rpath,${ORIGIN}/lib"), tmp_path / "libop.so")
    alone = bundle_of(root)
    listed, other = (bundle_of(root, deps=[helper(value)]) for value in (1, 2))
    place(helper(1), tmp_path / "lib" / "libhelper.so")
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "link.so").symlink_to(root)
    assert bundle_of(root).digest == bundle_of(tmp_path / "links/link.so").digest == listed.digest
    assert len({alone.digest, listed.digest, other.digest}) == 3


def test_a_search_path_to_the_librarys_own_folder_counts_as_origin(tmp_path):
    root = place(helped(helper(1), f"-Wl,-rpath,{tmp_path}"), tmp_path / "libop.so")
    place(helper(1), tmp_path / "libhelper.so")
    assert [part.name for part in bundle_of(root).parts] == ["libop.so", "libhelper.so"]


def test_the_c_runtime_is_never_private(tmp_path):
    root = place(answering(1, ORIGIN), tmp_path / "libop.so")
    place(helper(1), tmp_path / "libc.so.6")
    assert len(bundle_of(root).parts) == 1


def test_a_source_is_built_and_linked_to_its_deps(tmp_path):
    (tmp_path / "op.c").write_text("int help(void); int answer(void) { return help() + 1; }")
    with opened(tmp_path / "op.c", deps=[helper(4)]) as held:
        assert call(held) == 5


def test_deps_that_are_unneeded_or_ambiguous_are_named():
    with pytest.raises(LoadError, match="does not need its listed dependency"):
        bundle_of(answering(1), deps=[helper(1)])
    with pytest.raises(LoadError, match=r"two different dependencies for libhelper\.so"):
        bundle_of(helped(helper(1)), deps=[helper(1), helper(2)])
    assert len(bundle_of(helped(helper(1)), deps=[helper(1), helper(1)]).parts) == 2


def test_notes_and_exports_are_read_without_running_code():
    assert set(bundle_of(noted(1)).notes()) == {
        OpNote(1, "demo", "Scale", "float32 -> float32"),
        OpNote(1, "demo", "Abs", "T -> T"),
    }
    bundle = bundle_of(helped(helper(1)))
    assert [bundle.exports(name) for name in ("answer", "answe", "help")] == [True, False, False]


def test_a_later_abi_is_refused_with_both_versions_and_the_file(tmp_path):
    with pytest.raises(LoadError, match=r"libnew\.so.*version 99.*version 2;"):
        bundle_of(place(noted(99), tmp_path / "libnew.so"))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: b"", "empty"),
        (lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        (lambda: b"!<arch>\n", "static archive"),
        (lambda: b"hello", "not an ELF"),
        (lambda: patched(4, "B", 1), "32-bit"),
        (lambda: patched(16, "<H", 1), "object file"),
        (lambda: patched(18, "<H", 22), "s390x architecture"),
    ],
)
def test_a_file_that_is_not_a_library_for_this_machine_says_what_it_is(tmp_path, make, words):
    (tmp_path / "libop.so").write_bytes(make())
    with pytest.raises(LoadError, match=rf"libop\.so.*{words}"):
        bundle_of(tmp_path / "libop.so")


def test_a_packages_library_for_another_machine_can_be_read_but_not_loaded():
    bundle = make_bundle([("libop.so", patched(18, "<H", 22))])
    assert bundle.exports("answer")
    with pytest.raises(LoadError, match="s390x"):
        open_library(bundle)


def test_a_file_cut_anywhere_is_called_truncated():
    data = answering(1).read_bytes()
    for length in [*range(1, len(data), 37), len(data) - 1]:
        with pytest.raises(LoadError, match="truncated"):
            bundle_of(data[:length])


def test_what_is_not_a_file_is_refused_at_once(tmp_path):
    for name in ("fifo.so", "fifo.c"):
        os.mkfifo(tmp_path / name)
        with pytest.raises(LoadError, match="not a regular file"):
            bundle_of(tmp_path / name)
    with pytest.raises(LoadError, match="directory"):
        bundle_of(tmp_path)
    with pytest.raises(LoadError, match=r"gone\.so: No such file"):
        bundle_of(tmp_path / "gone.so")


def test_a_file_past_the_size_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "huge.so", "wb") as file:
        file.truncate(100 * bundles.MAX_BYTES)
    with pytest.raises(LoadError, match="limit is 2 GiB"):
        bundle_of(tmp_path / "huge.so")


def test_dependencies_load_up_to_the_depth_limit_and_no_further(tmp_path):
    link = build("int link;", helper(1, "libnext00.so"), ORIGIN).read_bytes()

    def chain(depth):
        for n in range(depth):
            data = link.replace(b"libnext00", b"libnext%02d" % (n + 1))
            (tmp_path / f"libnext{n:02}.so").write_bytes(data)
        place(answering(6), tmp_path / f"libnext{depth:02}.so")
        return tmp_path / "libnext00.so"

    with opened(chain(bundles.MAX_DEPTH)) as held:
        assert call(held) == 6
    with pytest.raises(LoadError, match="more than 16 deep"):
        bundle_of(chain(bundles.MAX_DEPTH + 1))


def test_dependencies_load_up_to_the_count_limit_and_no_further(tmp_path):
    names = [f"libd{n}.so" for n in range(bundles.MAX_DEPENDENCIES + 1)]
    for name in names:
        place(answering(2), tmp_path / name)
    root = build("int root;", f"-L{tmp_path}", *(f"-l:{name}" for name in names), ORIGIN)
    with pytest.raises(LoadError, match="more than 64 private"):
        bundle_of(place(root, tmp_path / "libop.so"))
    with pytest.raises(LoadError, match="more than 64 private"):
        bundle_of(root, deps=[tmp_path / name for name in names])
    (tmp_path / names[0]).unlink()
    assert len(bundle_of(tmp_path / "libop.so").parts) == 65


def test_bad_arguments_are_plain_errors():
    with pytest.raises(TypeError, match="path or bytes"):
        Library(3)
    with pytest.raises(TypeError, match=r"deps=\['b.so'\]"):
        Library("a.so", deps="b.so")
    with pytest.raises(ValueError, match="needs a path"):
        Library(b"", in_place=True)
    assert repr(Library(bytes(9), keep_loaded=True)) == "Library(<9 bytes>, keep_loaded=True)"
