"""Real libraries in each situation where plain `dlopen` gives the wrong code, or a crash."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from opstage.errors import LoadError
from opstage.loader.libraries.library import key_of, open_library, resident
from opstage.loader.libraries.probe import Attempt
from tests.loader.libraries.samples import (
    ORIGIN,
    Gate,
    answering,
    build,
    bundle_of,
    call,
    copies,
    fresh,
    gated,
    helped,
    helper,
    is_running,
    no_new_copies,
    opened,
    place,
)

INLINE_STATIC = """
#include <memory>
inline int& shared() { static int value = VALUE; return value; }
extern "C" int answer() { return *std::make_shared<int>(shared()); }
"""
UNISTD = "-include", "unistd.h"
COUNTER = "static int count; int answer(void) { return ++count; }"


def test_two_builds_keep_their_own_inline_statics_and_both_unload():
    before = copies()
    one, two = (build(INLINE_STATIC, f"-DVALUE={n}", suffix=".cpp") for n in (1, 2))
    with opened(one) as first, opened(two) as second:
        assert (call(first), call(second)) == (1, 2)
        assert (first.close(), second.close()) == (None, None)
    assert no_new_copies(before)


def test_old_abi_strings_share_the_empty_string_with_libstdcxx():
    text = """#include <sstream>
    template class std::basic_string<char>;
    extern "C" int strings() { std::string s = std::ostringstream().str(); s += "ab";
                               std::string empty; std::istringstream in(s); in >> empty;
                               return empty.size(); }"""
    library = build(text, "-D_GLIBCXX_USE_CXX11_ABI=0", suffix=".cpp")
    assert bundle_of(library).exports("_ZNSs4_Rep20_S_empty_rep_storageE")
    with opened(library) as held:
        assert call(held, "strings") == 2
        assert held.close() is None


def test_neither_a_global_library_nor_libc_overrides_a_librarys_own_symbols():
    text = "int clash = {0}; int clashing(void) {{ return {0}; }} int step(void) {{ return {0}; }}"
    ctypes.CDLL(str(build(text.format(1))), os.RTLD_GLOBAL)
    library = build(text.format(2) + "int answer(void) { return clash * clashing() * step(); }")
    with opened(library) as held:
        assert call(held) == 8


@pytest.mark.parametrize("hashes", ["gnu", "sysv"])
@pytest.mark.parametrize("versions", [(), ["-Wl,--default-symver"]], ids=["plain", "versioned"])
def test_a_global_library_does_not_stand_in_for_a_private_dependency(hashes, versions):
    text = "int rival = {0}; int rivals(void) {{ return {0}; }}"
    ctypes.CDLL(str(build(text.format(1))), os.RTLD_GLOBAL)
    flags = f"-Wl,-soname,librival.so,--hash-style={hashes}", *versions
    dependency = build(text.format(3) + "int pid(void) { return getpid(); }", *flags, *UNISTD)
    library = build(
        """extern int rival; int rivals(void), pid(void);
           int getpid(void) { return 0; }  // The dependency was linked to the C library's.
           int answer(void) { return rival * rivals() * (pid() > 0); }""",
        dependency,
    )
    with opened(library, deps=[dependency]) as held:
        assert call(held) == 9
        assert held.close() is None


def test_a_symbol_that_only_the_host_has_is_found():
    ctypes.CDLL(str(build("int from_the_host(void) { return 9; }")), os.RTLD_GLOBAL)
    library = build("int from_the_host(void); int answer(void) { return from_the_host(); }")
    with opened(library) as held:
        assert call(held) == 9


def test_a_dependency_that_the_host_has_already_loaded_is_found(tmp_path):
    dependency = helper(6, "libhosts.so")
    ctypes.CDLL(str(dependency))
    with opened(helped(dependency)) as held:
        assert call(held) == 6


@pytest.mark.parametrize("overwrite", [os.replace, shutil.copyfile])
def test_a_file_replaced_while_loaded_disturbs_neither_version(tmp_path, overwrite):
    path = place(answering(1), tmp_path / "libop.so")
    with opened(path) as old:
        overwrite(place(answering(2), tmp_path / "new.so"), path)
        with opened(path) as new:
            assert (call(old), call(new)) == (1, 2)


def test_alternating_builds_always_answer_rightly_and_leave_nothing(tmp_path):
    builds, path, before = [answering(0), answering(1)], tmp_path / "libop.so", copies()
    for cycle in range(200):
        with opened(place(builds[cycle % 2], path)) as held:
            assert call(held) == cycle % 2
    assert no_new_copies(before)


def test_the_copy_cannot_be_written():
    before = copies()[1]
    with opened(fresh(answering(1))):
        (target,) = copies()[1] - before
        paths = (f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd"))
        (path,) = (path for path in paths if os.path.realpath(path) == target)
        with pytest.raises(PermissionError), open(path, "r+b", 0) as file:
            file.write(b"x")


@pytest.mark.parametrize("linker", ["bfd", "gold"])
def test_two_libraries_each_get_their_own_versioned_helper(tmp_path, linker):
    if not shutil.which(f"ld.{linker}"):
        pytest.skip(f"needs ld.{linker}")
    before, flag = copies(), f"-fuse-ld={linker}"
    one, two = (helper(n, "libhelper.so", "-Wl,--default-symver") for n in (1, 2))
    root = place(helped(one, ORIGIN, flag), tmp_path / "libop.so")
    place(one, tmp_path / "libhelper.so")
    with opened(root) as first, opened(root, deps=[two]) as second:
        assert (call(first), call(second)) == (1, 2)
    assert no_new_copies(before)


def test_a_loaded_library_is_not_handed_to_others_by_its_soname():
    dependency = helper(1, "libmine.so")
    with opened(dependency), pytest.raises(LoadError, match=r"libmine\.so.*deps="):
        open_library(bundle_of(helped(dependency)))


def test_the_parts_of_a_bundle_share_a_dependency_and_its_inline_statics():
    inline = 'inline int& n() { static int n; return n; } extern "C" '
    base = build(inline + "int base() { return ++n(); }", "-Wl,-soname,libb.so", suffix=".cpp")
    middle = build("int base(); int help() { return base(); }", base, "-Wl,-soname,libmid.so")
    text = "{ int base(); int help(); int answer() { base(); help(); return n(); } }"
    with opened(build(inline + text, middle, base, suffix=".cpp"), deps=[base, middle]) as held:
        assert call(held) == 2


def test_two_shared_helpers_of_one_name_are_refused_rather_than_confused(tmp_path):
    roots = []
    for value in (1, 2):
        dependency = place(helper(value, "libfar.so"), tmp_path / str(value) / "libfar.so")
        roots.append(helped(dependency, f"-Wl,-rpath,{dependency.parent}"))
    with opened(roots[0]) as first:
        assert call(first) == 1
    with pytest.raises(LoadError, match=r"another libfar\.so.*deps="):
        open_library(bundle_of(roots[1]))
    with opened(roots[1], deps=[dependency]) as second:
        assert call(second) == 2


def test_a_missing_symbol_is_named_with_the_part_that_needs_it():
    broken = build("int absent(); int help() { return absent(); }", "-Wl,-soname,libbroken.so")
    before = copies()
    with pytest.raises(LoadError, match=r"libbroken\.so: undefined symbol: absent"):
        open_library(bundle_of(helped(broken), deps=[broken]))
    assert no_new_copies(before)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("int* volatile nowhere = nullptr; *(volatile int*)nowhere = 1;", "SIGSEGV"),
        ('throw std::runtime_error("no licence file");', "SIGABRT(.|\n)*no licence file"),
        ("std::exit(0);", "exited with status 0"),
    ],
)
def test_a_constructor_that_fails_is_an_error_every_time(body, words):
    text = f"#include <cstdlib>\n#include <stdexcept>\nstruct S {{ S() {{ {body} }} }} s;"
    bundle, before = bundle_of(build(text, suffix=".cpp")), copies()
    for _ in range(2):
        with pytest.raises(LoadError, match=words):
            open_library(bundle)
    assert no_new_copies(before)


def test_a_hung_constructor_holds_up_nothing_and_dies_when_abandoned(tmp_path, monkeypatch):
    gate, attempt, before = Gate(tmp_path, monkeypatch), Attempt(), copies()
    with ThreadPoolExecutor() as pool:
        opening = pool.submit(open_library, bundle_of(fresh(gated())), attempt)
        child = gate.arrival()
        with opened(fresh(answering(3))) as other:
            assert call(other) == 3
        attempt.abandon()
        with pytest.raises(LoadError, match="abandoned"):
            opening.result()
    assert not Path(f"/proc/{child}").exists()
    assert no_new_copies(before)


def test_the_probe_dies_with_its_parent(tmp_path, monkeypatch):
    gate = Gate(tmp_path, monkeypatch)
    script = (
        "import sys; from opstage.loader.libraries import bundle, library\n"
        "library.open_library(bundle.read_bundle(bundle.Library(sys.argv[1])))"
    )
    with subprocess.Popen([sys.executable, "-c", script, gated()]) as parent:
        child = gate.arrival()
        parent.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 10
    while is_running(child):
        assert time.monotonic() < deadline


def test_bytes_are_probed_once_and_opened_once_while_held(tmp_path, monkeypatch):
    log = tmp_path / "log"
    monkeypatch.setenv("LOAD_LOG", str(log))
    library = build(
        """#include <stdio.h>
        #include <stdlib.h>
        #include <unistd.h>
        __attribute__((constructor)) static void begin(void) {
          FILE* log = fopen(getenv("LOAD_LOG"), "a"); fprintf(log, "%d ", getpid()); fclose(log);
        }"""
    )
    bundle = bundle_of(fresh(library))
    for _ in range(2):
        with ThreadPoolExecutor(8) as pool:
            holds = list(pool.map(open_library, [bundle] * 8))
        assert [held.close() is None for held in holds] == [False] * 7 + [True]
    assert [int(pid) == os.getpid() for pid in log.read_text().split()] == [False, True, True]


def test_an_openmp_library_unloads_and_its_threads_live_on():
    text = """int answer(void) { int n = 0;
      _Pragma("omp parallel num_threads(2) reduction(+:n)") n += 1;
      return n; }"""
    for _ in range(3):
        with opened(build(text, "-fopenmp")) as held:
            assert call(held) == 2
            assert held.close() is None
        assert "libgomp" in Path("/proc/self/maps").read_text()


def test_a_library_that_left_a_thread_stays_and_is_leased_again():
    text = """#include <pthread.h>
    #include <unistd.h>
    static int count;
    static void* idle(void* unused) { for (;;) sleep(1); }
    int answer(void) { pthread_t t; if (!count) pthread_create(&t, 0, idle, 0); return ++count; }"""
    bundle = bundle_of(fresh(build(text)))
    for expected in (1, 2):
        with opened(bundle) as held:
            assert call(held) == expected
            assert "threads" in held.close()


def test_a_thread_started_through_a_shared_library_is_noticed():
    starter = build(
        "#include <pthread.h>\nvoid start(void* (*f)(void*)) { pthread_t t; pthread_create(&t, 0, f, 0); }",  # noqa: E501
        "-Wl,-soname,libstarter.so",
    )
    ctypes.CDLL(str(starter))
    text = """#include <unistd.h>
    void start(void* (*f)(void*));
    static void* idle(void* unused) { for (;;) sleep(1); }
    __attribute__((constructor)) static void begin(void) { start(idle); }"""
    assert "starts a thread" in open_library(bundle_of(build(text, starter))).close()


def closed_while_a_thread_that_called_it_lives(bundle):
    held, reasons = open_library(bundle), []
    thread = threading.Thread(target=lambda: reasons.extend([call(held), held.close()]))
    thread.start()
    thread.join()
    deadline = time.monotonic() + 10  # Its destructors run after Python has let go of it.
    while Path(f"/proc/self/task/{thread.native_id}").exists():
        assert time.monotonic() < deadline
    return reasons[1]


def test_a_library_that_left_a_pthread_key_destructor_stays():
    text = """#include <pthread.h>
    static pthread_key_t key;
    static void gone(void* value) {}
    int answer(void) { pthread_key_create(&key, gone); return pthread_setspecific(key, &key); }"""
    assert "pthread_key" in closed_while_a_thread_that_called_it_lives(bundle_of(build(text)))


def test_a_thread_local_destructor_keeps_a_library_only_until_it_has_run():
    text = """struct S { volatile int n = 0; ~S() { n = 0; } };
    extern "C" int answer() { thread_local S s; return ++s.n; }"""
    bundle, before = bundle_of(build(text, suffix=".cpp")), copies()
    assert "thread_local" in closed_while_a_thread_that_called_it_lives(bundle)
    assert key_of(bundle) in resident()
    with opened(answering(4)) as other:  # Whose descriptor must not revive the stuck copy's name.
        assert call(other) == 4
    assert key_of(bundle) not in resident()
    assert no_new_copies(before)


def test_a_library_whose_destructor_crashes_is_never_unloaded(monkeypatch):
    text = """#include <stdlib.h>
    __attribute__((destructor)) static void end(void) { if (getenv("CRASH_ON_CLOSE")) abort(); }"""
    monkeypatch.setenv("CRASH_ON_CLOSE", "1")
    assert "destructors" in open_library(bundle_of(build(text))).close()


def test_keep_loaded_keeps_a_library_and_its_state():
    library = fresh(build(COUNTER))
    counts = []
    for keep_loaded in (False, False, True, False, False):
        with opened(library, keep_loaded=keep_loaded) as held:
            counts.append(call(held))
    assert counts == [1, 1, 1, 2, 3]
    assert resident()[key_of(bundle_of(library))] == "keep_loaded=True"


def test_in_place_lets_a_library_open_its_neighbour(tmp_path):
    text = """#include <dlfcn.h>
    int answer(void) { void* h = dlopen("libnear.so", RTLD_NOW); if (!h) return -1;
                       int n = ((int (*)(void))dlsym(h, "help"))(); dlclose(h); return n; }"""
    path = place(build(text, ORIGIN, "-ldl"), tmp_path / "libop.so")
    place(helper(7, "libnear.so"), tmp_path / "libnear.so")
    with opened(path) as private, opened(path, in_place=True) as real:
        assert (call(private), call(real)) == (-1, 7)
        assert key_of(bundle_of(path, in_place=True)) in resident()
        assert real.close() is None
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_in_place_loads_a_new_file_and_refuses_a_changed_one(tmp_path):
    path = place(answering(1), tmp_path / "libop.so")
    stale = bundle_of(path, in_place=True)
    with opened(stale) as old:
        os.replace(place(answering(2), tmp_path / "new.so"), path)
        with opened(path, in_place=True) as new:
            assert (call(old), call(new)) == (1, 2)
            assert old.close() is None
            with open(path, "ab") as file:
                file.write(b"more")
            with pytest.raises(LoadError, match="overwritten"):
                open_library(bundle_of(path, in_place=True))
    with pytest.raises(LoadError, match="has changed"):
        open_library(stale)


def test_the_debug_switch_loads_real_files_that_outlast_the_lease(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSTAGE_DEBUG_LIBRARIES", str(tmp_path / "debug"))
    dependency = helper(8)
    with opened(fresh(helped(dependency)), deps=[dependency]) as held:
        assert call(held) == 8
        files, maps = list((tmp_path / "debug").iterdir()), Path("/proc/self/maps").read_text()
        assert [str(file) in maps for file in files] == [True, True]
        assert held.close() is None
    assert all(file.exists() for file in files)


def test_onnxruntime_extensions_loads():
    extensions = pytest.importorskip("onnxruntime_extensions")
    bundle = bundle_of(extensions.get_library_path())
    assert bundle.exports("RegisterCustomOps")
    assert bundle.notes() == []
    with opened(bundle) as held:
        assert held.handle.symbol("RegisterCustomOps")
        assert held.close() is None
