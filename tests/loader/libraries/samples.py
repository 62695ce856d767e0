"""Small real libraries, built through the cache and called through ctypes."""

import ctypes
import itertools
import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from opstage.loader.build.builder import build_ops
from opstage.loader.libraries.bundle import Bundle, read_bundle
from opstage.loader.libraries.library import open_library
from opstage.loader.libraries.recipe import Library

ORIGIN = "-Wl,-rpath,$ORIGIN"
_serials = itertools.count()


def build(text, *flags, suffix=".c"):
    """The cached library that this source makes."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, f"test{suffix}")
        source.write_text(text)
        return build_ops(source, ["-Wl,--no-as-needed", *map(str, flags)])


def answering(value, *flags):
    return build(f"int answer(void) {{ return {value}; }}", *flags)


def helper(value, soname="libhelper.so", *flags):
    return build(f"int help(void) {{ return {value}; }}", f"-Wl,-soname,{soname}", *flags)


def helped(dependency, *flags):
    return build("int help(void); int answer(void) { return help(); }", dependency, *flags)


def place(library, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copyfile(library, path))


def fresh(library):
    """The same code under a digest that this process has never seen."""
    return library.read_bytes() + b"%d" % next(_serials)


def bundle_of(library, **options):
    return library if isinstance(library, Bundle) else read_bundle(Library(library, **options))


@contextmanager
def opened(library, **options):
    held = open_library(bundle_of(library, **options))
    try:
        yield held
    finally:
        held.close()


def call(held, name="answer"):
    address = held.handle.symbol(name)
    assert address, f"no symbol {name}"
    return ctypes.CFUNCTYPE(ctypes.c_int)(address)()


def copies():
    """The private copies that are mapped, and those that have a descriptor."""
    mapped = {
        line.split()[5]
        for line in Path("/proc/self/maps").read_text().splitlines()
        if "memfd:opstage" in line
    }
    targets = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return mapped, {target for target in targets if "memfd:opstage" in target}


def no_new_copies(before):
    return all(now <= then for now, then in zip(copies(), before, strict=True))


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


def gated():
    """A library that reports to a FIFO, then waits to read from another.

    Its constructor does so if $GATE_OPEN names their folder, and its destructor if $GATE_CLOSE
    does; only in the process $GATE_PID, if that is set.
    """
    return build(
        r"""
        #include <fcntl.h>
        #include <stdio.h>
        #include <stdlib.h>
        #include <unistd.h>
        static void wait_at(const char* folder) {
          char path[4096];
          if (!folder || (getenv("GATE_PID") && atoi(getenv("GATE_PID")) != getpid())) return;
          snprintf(path, sizeof path, "%s/arrived", folder);
          int file = open(path, O_WRONLY);
          dprintf(file, "%d", getpid());
          close(file);
          snprintf(path, sizeof path, "%s/go", folder);
          close(open(path, O_RDONLY));
        }
        __attribute__((constructor)) static void begin(void) { wait_at(getenv("GATE_OPEN")); }
        __attribute__((destructor)) static void end(void) { wait_at(getenv("GATE_CLOSE")); }
        int answer(void) { return 5; }
        """
    )


class Gate:
    """The test's side of `gated`."""

    def __init__(self, folder, monkeypatch, variable="GATE_OPEN", host_only=False):
        self.folder = folder
        os.mkfifo(folder / "arrived")
        os.mkfifo(folder / "go")
        monkeypatch.setenv(variable, str(folder))
        if host_only:
            monkeypatch.setenv("GATE_PID", str(os.getpid()))

    def arrival(self):
        """Wait for a process to reach the gate, and return its number."""
        return int((self.folder / "arrived").read_text())

    def open(self):
        (self.folder / "go").write_text("")
