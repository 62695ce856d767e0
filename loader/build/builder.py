"""Build op libraries from source, once for each content.

A *recipe* is all that is known before compiling: sources, flags and compilers. Its folder in the
cache has one *build* for each set of headers met, with a manifest of their digests. Archives and
embedded files count as headers.
"""

import errno
import fcntl
import functools
import hashlib
import json
import os
import platform
import re
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from opstage.errors import LoadError
from opstage.loader.build.compilers import (
    BuildError,
    Language,
    compile_library,
    join_flags,
    language_of,
    paths_in,
)
from opstage.loader.build.diagnostics import show_warnings
from opstage.loader.files import StrPath, scratch_folder
from opstage.loader.store.cache import Cache
from opstage.loader.store.folder import PrivateFolder
from opstage.loader.store.keys import processor
from opstage.loader.store.upkeep import size_of
from opstage.loader.together import together, turn
from opstage.options import as_list

_SEARCH_PATHS = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "LD_RUN_PATH")
_TRIES = 3
_ROOM = 64 << 20
"""With less free than this, a compiler's failure may be the disk's."""
_own_folders: list[PrivateFolder] = []


class Build(NamedTuple):
    library: Path
    inputs: list[str]
    """The user's files that it was made from: sources, headers, and those that flags name."""
    warnings: str


def get_include() -> str:
    """The folder to give a compiler's `-I`, so that it finds `<opstage/op.hpp>`."""
    return str(Path(__file__).absolute().parents[2] / "include")


def is_source(path: object) -> bool:
    """Whether this is the path of a file that `build_ops` compiles, going by its suffix."""
    return isinstance(path, str | os.PathLike) and language_of(Path(path)) is not None


def build_ops(sources: StrPath | Sequence[StrPath], flags: Sequence[str] = ()) -> Path:
    """Compile C, C++ and CUDA sources into one op library, and give its cached path. Blocks.

    `flags` go to the compiler and the linker, after `-O2 -g -fPIC -Wall` and, except for C,
    `-std=c++17`. Nothing is compiled unless a flag, the compiler or a file it read has changed.
    """
    words = check_flags(flags)
    paths = [sources] if isinstance(sources, str | os.PathLike) else as_list("sources", sources)
    if not paths:
        raise ValueError("build_ops needs at least one source")
    made = build(paths, words)
    show_warnings(paths[0], made.warnings)
    return made.library


def check_flags(flags: Sequence[str]) -> list[str]:
    if isinstance(flags, str | bytes):
        raise TypeError(f"flags is a list of strings; write flags={flags.split()!r}")
    words = as_list("flags", flags)
    for word in words:
        if not isinstance(word, str | os.PathLike):
            raise TypeError(f"each of flags is a string, not {word!r:.100}")
    return [*map(os.fspath, words)]


def build(sources: Sequence[StrPath], flags: list[str], cwd: StrPath | None = None) -> Build:
    """Find or make a build. Relative paths in `flags` start from `cwd`."""
    try:
        cache = Cache.from_environment()
        recipe = functools.partial(_Recipe, [*map(find_source, sources)], flags, cwd)
        with suppress(OSError):  # It is off, full or read-only, or was deleted meanwhile.
            return _build_in_cache(recipe, cache)
        with turn(_own_folder):
            folder = _own_folder(os.getpid())
        return _build(recipe, folder)[0]
    except (OSError, ValueError) as error:
        raise LoadError(f"could not build {sources[0]}: {error}") from error


def compile_folder(flags: Sequence[str], cwd: StrPath | None) -> str:
    """Debug information records where the compiler ran, so that is fixed unless a flag needs it."""
    named = paths_in(flags, os.fspath(cwd or ""))
    return "/" if all(map(os.path.isabs, named)) else os.path.abspath(cwd or ".")


def is_cached(library: Path) -> bool:
    """Whether a library from `build_ops` will outlast this process."""
    return (root := Cache.from_environment().root) is not None and library.is_relative_to(root)


def _build_in_cache(recipe: Callable[[Path], "_Recipe"], cache: Cache) -> Build:
    with suppress(OSError):  # A read-only cache may have the build already.
        cache.part("ops", make=True)
    made, new = _build(recipe, cache.part("ops"))
    with suppress(OSError):
        os.utime(made.library.parents[1])  # It has just been used.
        if new and cache.count(size_of(made.library.parent)):
            cache.make_room()
    made.library.stat()  # It is gone if it is larger than the limit.
    return made


@functools.cache
def _own_folder(_process: int) -> Path:
    """For builds that the cache cannot take. It lasts as long as the process."""
    _own_folders.append(folder := PrivateFolder(None))
    folder.enter()
    return folder.path


def _build(recipe_in: Callable[[Path], "_Recipe"], root: Path) -> tuple[Build, bool]:
    """The build, and whether it is new."""
    for _ in range(_TRIES):
        recipe = recipe_in(root)
        if made := recipe.find():
            return made, False
        if made := together((recipe.folder, *recipe.places), recipe.build):
            return made, True
    raise LoadError(f"could not build {recipe.sources[0][0]}: its files keep changing; try again")


def find_source(given: StrPath) -> tuple[Path, Language]:
    path = Path(given).absolute()
    if (language := language_of(path)) is None:
        raise LoadError(f"cannot build {given}: a source's name ends in .c, .cpp, .cc, .cxx or .cu")
    if not path.is_file():
        what = "it is not a regular file" if path.exists() else "No such file or directory"
        raise LoadError(f"cannot build {given}: {what}")
    return path, language


class _Recipe:
    def __init__(
        self,
        sources: list[tuple[Path, Language]],
        flags: list[str],
        cwd: StrPath | None,
        root: Path,
    ) -> None:
        self.sources = list(dict.fromkeys(sources))
        self.flags = [f"-I{get_include()}", *join_flags(flags)]
        self.name = f"lib{sources[0][0].stem}.so"
        self.places = list(dict.fromkeys(path.parent for path, _ in sources))
        self.cwd = compile_folder(self.flags, cwd)
        named = paths_in(self.flags, os.fspath(cwd or ""))
        self.named = [os.path.join(self.cwd, path) for path in named]
        self.folder = root / self._key()

    def find(self) -> Build | None:
        """The build whose headers are as they were, if there is one."""
        for manifest in self.folder.glob("*/manifest.json"):
            library = manifest.with_name(self.name)
            try:
                made = json.loads(manifest.read_bytes())
                same = made["headers"] == self._state(made["headers"]["files"])
                if same and made["library"] == _digest(str(library)):
                    return Build(library, self._inputs(made["headers"]["files"]), made["warnings"])
            except (OSError, ValueError, LookupError, TypeError, AttributeError):
                continue  # A header is gone, or the manifest is damaged.
        return None

    def build(self) -> Build | None:
        self.folder.mkdir(0o700, exist_ok=True)
        with open(self.folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                return self.find() or self._compile()
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # A forked child may have the descriptor too.

    def _compile(self) -> Build | None:
        """None if an input changed meanwhile, since there is no telling which version was read."""
        with scratch_folder(self.folder) as scratch:
            output, started = scratch / self.name, time.time_ns()
            try:
                included, embedded, warnings = compile_library(
                    self.sources, self.flags, output, self.cwd
                )
            except BuildError as error:
                if shutil.disk_usage(scratch).free < _ROOM:  # That raises if the folder has gone.
                    raise OSError(errno.ENOSPC, str(error)) from error
                if _edited(error.included, started):
                    return None
                # A header that is missing may appear in any of these.
                folders = [*map(str, self.places), *filter(os.path.isdir, self.named[1:])]
                error.inputs = [*self._inputs(error.included), *folders]
                raise
            included |= embedded
            headers = self._state(names := sorted(map(self._relative, included)))
            if _edited(included, started) or self._key() != self.folder.name:
                return None
            ready, final = scratch / "ready", self.folder / _hash(headers)
            ready.mkdir()
            made = {"headers": headers, "library": _digest(str(output)), "warnings": warnings}
            output.rename(ready / self.name)
            (ready / "manifest.json").write_text(json.dumps(made))
            shutil.rmtree(final, ignore_errors=True)  # Only a damaged build can be there.
            return Build(ready.rename(final) / self.name, self._inputs(names), warnings)

    def _inputs(self, headers: Iterable[str]) -> list[str]:
        """These and the files that flags name, but for the system's and our own."""
        own = tuple(os.path.join(path, "") for path in (*map(str, self.places), *self.named[1:]))
        others = "/usr/", os.path.join(get_include(), "")
        paths = [
            p for p in map(self._absolute, headers) if p.startswith(own) or not p.startswith(others)
        ]
        return [*paths, *filter(os.path.isfile, self.named)]

    def _key(self) -> str:
        commands = [language.command(self.flags) for _, language in self.sources]
        programs = {
            shutil.which(word) for start, _ in commands for word in start if word[:1] != "-"
        }
        return _hash(
            [(path.name, self.places.index(path.parent)) for path, _ in self.sources],
            [_digest(str(path)) for path, _ in self.sources],
            commands,
            [(s.st_size, s.st_mtime_ns) for s in map(os.stat, sorted(filter(None, programs)))],
            [_digest(path) for path in self.named if os.path.isfile(path)],
            [self.cwd, platform.machine(), *map(os.environ.get, _SEARCH_PATHS)],
            _processor() if any(flag.endswith("=native") for flag in self.flags) else "",
        )

    def _relative(self, path: str) -> str:
        """Name a header by its source's folder, so that a copy of that folder is found built."""
        if not any(path.startswith(os.path.join(named, "")) for named in self.named):
            for number, place in enumerate(self.places):
                if path.startswith(f"{place}/"):
                    return f"{number}{path.removeprefix(str(place))}"
        return path

    def _absolute(self, header: str) -> str:
        number, _, rest = header.partition("/")
        return f"{self.places[int(number)]}/{rest}" if number else header

    def _state(self, headers: Iterable[str]) -> dict[str, object]:
        """The headers' digests, and the names in the user's folders that could hide one of them."""
        files = {header: _digest(self._absolute(header)) for header in headers}
        words = {word for header in files for word in header.split("/")[-2:]}
        folders = [*self.places, *map(Path, filter(os.path.isdir, self.named))]
        return {"files": files, "near": [sorted(words & {*os.listdir(f)}) for f in folders]}


def _edited(paths: Iterable[str], since: int) -> bool:
    return any(since < os.stat(path).st_ctime_ns <= time.time_ns() for path in paths)


def _hash(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


def _digest(path: str) -> str:
    status = os.stat(path)
    # Timestamps are coarse: a file that has only just changed may change again and look the same.
    settled = time.time_ns() - status.st_ctime_ns > 2e9
    read = _read_digest if settled else _read_digest.__wrapped__
    return read(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@functools.lru_cache(4096)
def _read_digest(path: str, *version: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.cache
def _processor() -> list[str]:
    """What `-march=native` and `-arch=native` mean here; machines may share a cache."""
    gpus = "".join(map(Path.read_text, Path("/proc/driver/nvidia/gpus").glob("*/information")))
    return processor() + sorted(set(re.findall(r"^Model:.*", gpus, re.M)))
