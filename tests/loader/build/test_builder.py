import ctypes
import logging
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from opstage.errors import LoadError
from opstage.loader.build.builder import build_ops, get_include, is_source
from opstage.loader.store.upkeep import size_of


@pytest.fixture(autouse=True)
def compiles(tmp_path, monkeypatch):
    """An empty cache and a working folder. Returns a count of the C compiler's runs."""
    log, wrapper = tmp_path / "log", tmp_path / "logging-cc"
    wrapper.write_text(f'#!/bin/sh\necho "$@" >> "{log}"\nexec cc "$@"\n')
    wrapper.chmod(0o755)
    log.touch()
    (tmp_path / "my $ource #1").mkdir()
    monkeypatch.chdir(tmp_path / "my $ource #1")
    monkeypatch.setenv("CC", str(wrapper))
    monkeypatch.setenv("OPSTAGE_CACHE", str(tmp_path / "cache"))
    write("op.c", '#include "value.h"\nint answer(void) { return VALUE; }')
    write("value.h", "#define VALUE 1")
    return lambda: log.read_text().count(" -c ")


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return name


def answer(*arguments):
    return ctypes.CDLL(str(build_ops(*arguments))).answer()


def test_the_cache_goes_by_content(compiles):
    first = build_ops("op.c")
    Path("op.c").touch()
    shutil.copytree(".", "../copy")
    assert build_ops(["op.c"]) == build_ops("../copy/op.c") == first
    assert compiles() == 1
    write("value.h", "#define VALUE 2")
    assert (answer("op.c"), answer("../copy/op.c")) == (2, 1)
    write("op.c", "int answer(void) { return N; }")
    assert (answer("op.c", ["-DN=3"]), answer("op.c", ["-DN=4"])) == (3, 4)
    assert compiles() == 4


def test_another_compiler_builds_again(tmp_path, compiles):
    build_ops("op.c")
    with open(tmp_path / "logging-cc", "a") as file:
        file.write("# upgraded\n")
    build_ops("op.c")
    assert compiles() == 2


def test_a_new_header_that_hides_the_old_is_noticed():
    Path("value.h").unlink()
    write("include/value.h", "#define VALUE 5")
    assert answer("op.c", ["-I", "include"]) == 5
    write("value.h", "#define VALUE 6")
    assert answer("op.c", ["-I", "include"]) == 6


def test_a_header_edited_during_the_build_is_not_cached_as_built(tmp_path):
    header, done = Path("value.h").absolute(), tmp_path / "done"
    edit = f"[ -e {done} ] || {{ touch {done}; echo '#define VALUE 7' > '{header}'; }}"
    write(tmp_path / "logging-cc", f'#!/bin/sh\ncc "$@"\n{edit}\n')
    assert answer("op.c") == 7


def test_a_changed_archive_is_linked_again():
    write("op.c", "int help(void); int answer(void) { return help(); }")
    for value in (1, 2):
        write("help.c", f"int help(void) {{ return {value}; }}")
        subprocess.run("cc -fPIC -c help.c && ar rcs libhelp.a help.o", shell=True, check=True)
        assert answer("op.c", ["-L.", "-lhelp"]) == answer("op.c", ["libhelp.a"]) == value


def test_a_changed_archive_that_no_flag_leads_to_is_linked_again(monkeypatch, compiles):
    write("op.c", "int help(void); int answer(void) { return help(); }")
    monkeypatch.setenv("LIBRARY_PATH", str(Path("installed").absolute()))
    for value in (1, 2):
        write("installed/help.c", f"int help(void) {{ return {value}; }}")
        command = "cc -fPIC -c help.c && ar rcs libhelp.a help.o"
        subprocess.run(command, shell=True, check=True, cwd="installed")
        assert answer("op.c", ["-lhelp"]) == answer("op.c", ["-lhelp"]) == value
    assert compiles() == 2


def test_changed_weights_are_embedded_again(compiles):
    write("value.h", r'#define EMBED(file) __asm__(".data\nw: .incbin \"" file "\"\n.text")')
    write(
        "op.c",
        '#include "value.h"\nEMBED("w.bin");\n'
        'extern char w[] __attribute__((visibility("hidden")));\n'
        "int answer(void) { return w[0]; }",
    )
    for value in (1, 2):
        write("weights/w.bin", chr(value))
        assert answer("op.c", ["-Iweights"]) == answer("op.c", ["-Iweights"]) == value
    assert compiles() == 2


def test_c_and_cxx_mix():
    write("half.c", "int half(int class) { return class / 2; }")
    write("op.cpp", 'extern "C" { int half(int); int answer() { return half(*new int(8)); } }')
    assert answer(["half.c", "op.cpp"], ["-std=c++20", "-Werror"]) == 4


def test_the_same_source_gives_the_same_bytes_from_any_folder(tmp_path, monkeypatch):
    source = Path("op.c").absolute()
    first = build_ops(source).read_bytes()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPSTAGE_CACHE", "another")
    assert build_ops(source).read_bytes() == first


def test_a_damaged_build_is_replaced():
    library = build_ops("op.c")
    good = library.read_bytes()
    library.write_bytes(good[:100])
    assert build_ops("op.c").read_bytes() == good


@pytest.mark.parametrize("manifest", ["", "[]", '{"headers": 1}', '{"headers": {"files": [1]}}'])
def test_a_build_with_a_damaged_manifest_is_replaced(compiles, manifest):
    build_ops("op.c").with_name("manifest.json").write_text(manifest)
    assert (answer("op.c"), compiles()) == (1, 2)


@pytest.mark.parametrize("cache", ["off", "op.c/below-a-file"])
def test_without_a_cache_a_build_lasts_as_long_as_the_process(monkeypatch, compiles, cache):
    monkeypatch.setenv("OPSTAGE_CACHE", cache)
    script = (
        "import ctypes, opstage; path = opstage.build_ops('op.c'); "
        "print(ctypes.CDLL(opstage.build_ops('op.c')).answer(), path)"
    )
    value, path = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert (value, compiles()) == ("1", 1)
    assert not Path(path).parents[2].exists()


def test_a_build_outlives_the_deletion_of_the_cache(tmp_path):
    write(tmp_path / "logging-cc", f'#!/bin/sh\nrm -rf {tmp_path}/cache\nexec cc "$@"\n')
    assert answer("op.c") == 1


def test_the_least_recently_used_build_goes_first(monkeypatch):
    first, second = (build_ops("op.c", [f"-DN={n}"]) for n in (1, 2))
    for age, library in enumerate((second, first), 1):
        os.utime(library.parents[1], (0, time.time() - age))
    build_ops("op.c", ["-DN=1"])
    monkeypatch.setenv("OPSTAGE_CACHE_LIMIT", str(int(2.5 * size_of(first.parents[1]))))
    third = build_ops("op.c", ["-DN=3"])
    assert [library.exists() for library in (first, second, third)] == [True, False, True]


def test_many_threads_and_processes_compile_once(compiles):
    script = "from opstage.loader.build.builder import build_ops; print(build_ops('op.c'), end='')"
    with ThreadPoolExecutor(50) as pool:
        command = [sys.executable, "-c", script]
        others = [pool.submit(subprocess.check_output, command, text=True) for _ in range(2)]
        paths = set(map(str, pool.map(build_ops, ["op.c"] * 200)))
    assert len(paths | {other.result() for other in others}) == compiles() == 1


def test_errors_have_the_compilers_words():
    with pytest.raises(LoadError, match=r"(?s)bad\.c:1.*misspelt"):
        build_ops(write("bad.c", "int f(void) { return misspelt; }"))
    with pytest.raises(LoadError, match=r"(?s)could not link.*nowhere"):
        build_ops("op.c", ["-lnowhere"])


def test_what_cannot_be_built_says_why(monkeypatch):
    with pytest.raises(LoadError, match=r"gone\.c: No such file"):
        build_ops("gone.c")
    with pytest.raises(LoadError, match=r"ends in \.c"):
        build_ops("value.h")
    with pytest.raises(TypeError, match="list of strings"):
        build_ops("op.c", "-O3")
    monkeypatch.setenv("OPSTAGE_CACHE_LIMIT", "plenty")
    with pytest.raises(LoadError, match="OPSTAGE_CACHE_LIMIT is 'plenty'"):
        build_ops("op.c")
    monkeypatch.delenv("OPSTAGE_CACHE_LIMIT")
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", ".")
    with pytest.raises(LoadError, match=r"no C compiler.*\$CC"):
        build_ops("op.c")


def test_the_headers_are_on_the_include_path():
    assert Path(get_include(), "opstage", "op.h").is_file()
    assert answer(write("op.c", "#include <opstage/op.h>\nint answer(void) { return 1; }")) == 1


def test_sources_are_known_by_suffix():
    given = ["a.c", Path("a.cpp"), "a.so", b"a.c", 3]
    assert [is_source(path) for path in given] == [True, True, False, False, False]


def test_warnings_are_logged_from_the_cache_too(compiles, caplog):
    write("op.c", "int answer(void) { int idle; return 1; }")
    for _ in range(2):
        build_ops("op.c")
    assert (compiles(), ["idle" in message for message in caplog.messages]) == (1, [True, True])


def test_warnings_are_printed_if_logging_is_not_set_up(monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.getLogger("opstage"), "handlers", [logging.NullHandler()])
    build_ops("op.c")
    assert capsys.readouterr().err == ""
    build_ops(write("op.c", "int answer(void) { int idle; return 1; }"))
    assert "idle" in capsys.readouterr().err
