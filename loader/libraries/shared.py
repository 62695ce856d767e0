"""The libraries that a bundle shares with the rest of the process."""

import ctypes
import filecmp
import functools
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from opstage import _core
from opstage.errors import LoadError
from opstage.loader.libraries.bundle import RUNTIMES, expand_origin
from opstage.loader.libraries.elf import STT_OBJECT, Elf, Tag

CXX_RUNTIME = "libstdc++.so.6"
_RTLD_DI_LINKMAP = 2
_HIDDEN_VERSION = 0x8000

# These wait for glibc's load lock. Called through ctypes, they do so without the GIL.
libc = ctypes.CDLL(None, use_errno=True)
libc.dlopen.restype = libc.dlsym.restype = ctypes.c_void_p

_pinned: dict[str, tuple[str, tuple[int, ...]]] = {}
"""For each name that was found through a library's own search path: the file, and its version."""


def locate(elf: Elf, needed: str, origin: str | None) -> str:
    """What to open to get the library that `elf` would get for `needed`."""
    folders = elf.search_path
    if Tag.RUNPATH in elf.tags:
        folders = [*filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")), *folders]
    paths = [needed] if "/" in needed else [f"{folder}/{needed}" for folder in folders]
    found = next(filter(os.path.isfile, (expand_origin(p, origin or "$") for p in paths)), None)
    if found and needed in _pinned:
        first, version = _pinned[needed]
        if _version(found) != version and not (
            _version(first) == version and filecmp.cmp(first, found)
        ):
            raise LoadError(
                f"library {elf.name} needs {found}, but this process already shares another "
                f"{needed}, read from {first}; list it in Library(deps=[...]) for a private copy"
            )
    return _loaded(needed) or found or needed


def pin(libraries: Iterable[tuple[str, str]]) -> None:
    """Open each needed name's file for good, before the library that needs it.

    Then its threads outlive that library safely, and it cannot bind to that library's symbols,
    which would keep it loaded.
    """
    for needed, path in libraries:
        fresh = "/" in path and not RUNTIMES.fullmatch(needed) and not _loaded(needed)
        # One that cannot stand alone is left to open with the library, or to be named in its error.
        with suppress(_core.Error):
            _core.Library(path, pinned=True).close()
            if fresh:
                _pinned[needed] = path, _version(path)


def provider_of(symbol: str) -> str | None:
    """The file from which the process offers `symbol` to every library, if it does."""
    address, place = libc.dlsym(None, symbol.encode()), (ctypes.c_char_p * 4)()
    if address and libc.dladdr(ctypes.c_void_p(address), place):
        return os.fsdecode(place[0] or b"")  # dli_fname
    return None


@functools.cache
def cxx_variables() -> frozenset[bytes]:
    """The variables that libstdc++ defines, and that everything linked to it must share."""
    pin([(CXX_RUNTIME, CXX_RUNTIME)])
    if (path := _loaded(CXX_RUNTIME)) is None:
        return frozenset()
    elf = Elf(Path(path).read_bytes(), path)
    variables = elf.exported & (elf.symbols["info"] & 15 == STT_OBJECT)
    if elf.versions is not None:
        variables &= elf.versions & _HIDDEN_VERSION == 0
    return frozenset(elf.names(variables))


def _loaded(name: str) -> str | None:
    """The path of the library that the process already knows by this name."""
    handle = ctypes.c_void_p(libc.dlopen(os.fsencode(name), os.RTLD_LAZY | os.RTLD_NOLOAD))
    if not handle:
        return None
    link_map = ctypes.POINTER(ctypes.c_char_p)()
    libc.dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(link_map))
    path = os.fsdecode(link_map[1])  # l_name
    libc.dlclose(handle)
    return path


def _version(path: str) -> tuple[int, ...]:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
    return ()
