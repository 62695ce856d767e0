"""A library and its private dependencies as checked bytes, named by their digest. Runs no code."""

import hashlib
import os
import re
import stat
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from opstage import _core
from opstage.errors import LoadError
from opstage.loader.build.builder import Build, build
from opstage.loader.build.diagnostics import show_warnings
from opstage.loader.libraries.elf import Elf, Tag, link_name
from opstage.loader.libraries.recipe import Library, build_flags
from opstage.loader.together import together
from opstage.text import readable

MAX_BYTES = 2 << 30
"""The most that a library and its private dependencies may hold together."""
MAX_DEPENDENCIES = 64
MAX_DEPTH = 16

RUNTIMES = re.compile(
    r"(ld-linux.*|lib(c|m|mvec|dl|rt|util|pthread|stdc\+\+|gcc_s|gomp|omp|iomp5|[alt]san|ubsan"
    r"|python[\d.]+t?|onnxruntime|cuda))\.so[.\d]*"
)
"""Libraries of which a process should have one, even if a copy lies beside the library."""


class OpNote(msgspec.Struct, frozen=True):
    """What a library's file says about one of its ops."""

    abi: int
    domain: str
    name: str
    signature: str


class Part(msgspec.Struct, frozen=True):
    """One file of a bundle, unedited."""

    name: str
    """A file name without a folder; for a dependency, the one that it is needed by."""
    digest: str
    data: bytes

    def __repr__(self) -> str:
        return f"Part({self.name!r}, {self.digest[:12]}, {len(self.data)} bytes)"


class Bundle(msgspec.Struct, frozen=True):
    """All that it takes to load a library, in this process or another."""

    name: str
    """What errors call it: the path as the user gave it."""
    digest: str
    parts: tuple[Part, ...]
    """The library, then its private dependencies."""
    keep_loaded: bool = False
    in_place: str | None = None
    """The file to load, if there is to be no private copy."""

    def notes(self) -> list[OpNote]:
        """The ops that the library declares. One for ONNX Runtime declares none."""
        return op_notes(Elf(self.parts[0].data, self.name))

    def exports(self, symbol: str) -> bool:
        """Whether the library itself defines `symbol`."""
        return Elf(self.parts[0].data, self.name).exports(symbol)


def read_bundle(
    library: Library,
    on_search: Callable[[str], None] = lambda _: None,
    on_build: Callable[[Build], None] | None = None,
) -> Bundle:
    """Read and check a library and its private dependencies, building it if need be. Blocks.

    `on_search` gets each path at which an unlisted dependency is about to be looked for.
    `on_build` gets the build of a source. Without it, the build's warnings are shown.
    """

    def built() -> str:
        made = build(library.sources, build_flags(library), library.cwd)
        on_build(made) if on_build else show_warnings(library.sources[0], made.warnings)
        return os.fspath(made.library)

    _check_count(len(library.deps), repr(library))
    given = library.path if isinstance(library.path, bytes) else library.files[0]
    content = built() if library.sources else given
    # Otherwise a crowd of loads would hold a copy each, until the loader had answered them.
    deps = tuple(os.fspath(dep) for dep in library.deps)
    key = given, content, deps, library.keep_loaded, library.in_place, on_search
    try:
        return together(key, lambda: _read(library, content, _Files(on_search)))
    except LoadError:
        if content == given or os.path.exists(content):
            raise
    return _read(library, built(), _Files(on_search))  # Its build has just been pruned.


def _read(library: Library, content: str | bytes, files: "_Files") -> Bundle:
    if isinstance(content, bytes):
        _check_size(len(content), "given as bytes")
        digest = hashlib.sha256(content).hexdigest()
        name = f"lib{digest[:12]}.so"
        root, path = _File(name, Elf(content, name), digest=digest), None
    else:
        name, path = readable(library.files[0]), content
        root = files.read(path, name)
    if library.in_place and path:
        _check(root.elf)
        root.elf.check_machine()
        part = root.part()
        return Bundle(name, part.digest, (part,), library.keep_loaded, os.path.realpath(path))
    given = [files.read(os.fspath(dep), readable(os.fspath(dep))) for dep in library.deps]
    found = _gather(root, given, files.beside)
    for file in found:
        file.elf.check_machine()
    return _bundle(name, found, library.keep_loaded)


def make_bundle(parts: Sequence[tuple[str, bytes]], keep_loaded: bool = False) -> Bundle:
    """Check the names and bytes of a library and, after it, its private dependencies. Blocks.

    They may be for another architecture: that is refused only when the bundle is loaded.
    """
    if not parts:
        raise ValueError("a bundle needs at least one part")
    name = parts[0][0]
    _check_count(len(parts) - 1, name)
    _check_size(sum(len(data) for _, data in parts), name)
    root, *given = (_File(os.path.basename(part), Elf(data, part)) for part, data in parts)
    return _bundle(name, _gather(root, given, lambda *_: None), keep_loaded)


def read_file(path: str, name: str, already: int = 0) -> bytes:
    """Read a library's file, unless that and `already` bytes would pass the limit."""
    try:
        # Without O_NONBLOCK, opening a FIFO waits for a writer.
        with open(path, "rb", 0, opener=lambda p, mode: os.open(p, mode | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise LoadError(f"library {name} is not a regular file; give a .so file")
            _check_size(already + status.st_size, name)
            return file.readall()
    except OSError as error:
        raise LoadError(f"cannot read library {name}: {error.strerror}") from error


def expand_origin(path: str, origin: str) -> str:
    return re.sub(r"\$ORIGIN\b|\$\{ORIGIN\}", lambda _: origin, path)


@dataclass(eq=False)
class _File:
    name: str
    elf: Elf
    origins: tuple[str, ...] = ()
    """The folder it was named in and, if that was a link, the one that it is in."""
    digest: str = ""

    def part(self) -> Part:
        self.digest = self.digest or hashlib.sha256(self.elf.data).hexdigest()
        return Part(self.name, self.digest, self.elf.data)


class _Files:
    """Reads the files of one bundle, within its limit."""

    def __init__(self, on_search: Callable[[str], None]) -> None:
        self._total = 0
        self._on_search = on_search

    def read(self, path: str, name: str) -> _File:
        data = read_file(path, name, self._total)
        self._total += len(data)
        origins = os.path.realpath(os.path.dirname(path)), os.path.dirname(os.path.realpath(path))
        return _File(link_name(os.fsencode(os.path.basename(path))), Elf(data, name), origins)

    def beside(self, needed: str, chain: Sequence[_File]) -> _File | None:
        """Find what the last of `chain` needs, through $ORIGIN or a path to its own folder."""
        if RUNTIMES.fullmatch(os.path.basename(needed)):
            return None
        # The older DT_RPATH also serves a library's dependencies; DT_RUNPATH does not.
        inherited = [] if Tag.RUNPATH in chain[-1].elf.tags else chain[-2::-1]
        for file in (chain[-1], *(f for f in inherited if Tag.RUNPATH not in f.elf.tags)):
            paths = [needed] if "/" in needed else [f"{d}/{needed}" for d in file.elf.search_path]
            for path, origin in ((path, origin) for path in paths for origin in file.origins):
                found = expand_origin(path, origin)
                private = found != path or os.path.realpath(os.path.dirname(path)) == origin
                if private:
                    self._on_search(found)
                    if os.path.exists(found):
                        return self.read(found, readable(found))
        return None


def _gather(
    root: _File, given: list[_File], search: Callable[[str, Sequence[_File]], _File | None]
) -> list[_File]:
    """The root and its private dependencies, in the order that the dynamic linker searches them."""
    chains = [[root]]
    known = {root.elf.soname or root.name}
    for chain in chains:
        _check(chain[-1].elf)
        for needed in chain[-1].elf.needed:
            if (name := os.path.basename(needed)) in known:
                continue
            matches = [file for file in given if name in (file.name, file.elf.soname)]
            for other in matches[1:]:
                if other.part().digest != matches[0].part().digest:
                    raise LoadError(
                        f"library {root.elf.name} has two different dependencies for {name}: "
                        f"{matches[0].elf.name} and {other.elf.name}; list one"
                    )
            given = [file for file in given if file not in matches]
            if file := matches[0] if matches else search(needed, chain):
                file.name = name
                known |= {name, file.elf.soname or name}
                chains.append([*chain, file])
                _check_count(len(chains) - 1, root.elf.name)
                if len(chain) > MAX_DEPTH:
                    raise LoadError(
                        f"library {root.elf.name} has private dependencies more than {MAX_DEPTH} "
                        "deep, which is the limit; link some of them statically"
                    )
    if given:
        raise LoadError(
            f"library {root.elf.name} does not need its listed dependency {given[0].elf.name} (it "
            f"needs {', '.join(root.elf.needed) or 'nothing'}); link to it, or drop it from deps="
        )
    return [chain[-1] for chain in chains]


def _bundle(name: str, files: list[_File], keep_loaded: bool) -> Bundle:
    _check_size(sum(len(file.elf.data) for file in files), name)
    root, *deps = parts = tuple(file.part() for file in files)
    digest = root.digest
    if deps:  # A dependency's name decides who gets it, so it is part of the identity.
        lines = [digest, *(f"{part.digest} {part.name}" for part in deps)]
        digest = hashlib.sha256("\0".join(lines).encode()).hexdigest()
    return Bundle(name, digest, parts, keep_loaded)


def op_notes(elf: Elf) -> list[OpNote]:
    notes = []
    for note in elf.notes(b"opstage", 1):
        abi, texts = int.from_bytes(note[:4], "little"), note[4:].split(b"\0", 3)
        if len(texts) < 4 and abi <= _core.ABI_VERSION:
            raise elf.damaged("an op's note is cut short")
        notes.append(OpNote(abi, *map(readable, (*texts, b"", b"")[:3])))
    return list(dict.fromkeys(notes))


def _check(elf: Elf) -> None:
    abi = max((note.abi for note in op_notes(elf)), default=0)
    if abi > _core.ABI_VERSION:
        raise LoadError(
            f"library {elf.name} was built for op ABI version {abi}, and this opstage has version "
            f"{_core.ABI_VERSION}; upgrade opstage, or build the library with this one's headers"
        )


def _check_size(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise LoadError(
            f"library {name} is too large: {size} bytes, counting private dependencies, and the "
            f"limit is {MAX_BYTES >> 30} GiB; strip it, or install large dependencies system-wide"
        )


def _check_count(count: int, name: str) -> None:
    if count > MAX_DEPENDENCIES:
        raise LoadError(
            f"library {name} has more than {MAX_DEPENDENCIES} private dependencies, which is the "
            "limit; link some of them statically"
        )
