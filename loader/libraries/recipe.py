"""`Library`: where a native library comes from, and how it is built and loaded."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse

from opstage.errors import LoadError
from opstage.loader.build.builder import check_flags, is_source
from opstage.loader.files import StrPath
from opstage.options import as_list
from opstage.text import readable


@dataclass(frozen=True, repr=False)
class Library:
    """A native library, with options. Where a library is wanted, a bare path does as well."""

    path: StrPath | bytes | Sequence[StrPath]
    """A shared library or its bytes; or a C, C++ or CUDA source to build, or a list of them."""
    deps: Sequence[StrPath] = ()
    """Shared libraries that it needs, of which it gets copies of its own."""
    keep_loaded: bool = False
    """Never unload it: for a library that cannot clean up after itself."""
    in_place: bool = False
    """Load the file itself, not a private copy: for a library that looks for files beside it."""
    flags: Sequence[str] = ()
    """For the compiler and the linker."""
    cwd: StrPath | None = None
    """The folder that relative paths in `flags` start from, if not the working one."""

    def __post_init__(self) -> None:
        if isinstance(self.path, bytearray | memoryview):
            object.__setattr__(self, "path", bytes(self.path))
        if hasattr(self.path, "__opstage_op__"):
            raise TypeError(f"list a Python op as its class, not an instance; got {self.path!r}")
        if isinstance(self.path, list | tuple):
            if not self.path or not all(map(is_source, self.path)):
                raise TypeError(
                    f"a library is a path or bytes, or a list of C, C++ and CUDA sources, not "
                    f"{self.path!r:.200}"
                )
            object.__setattr__(self, "path", tuple(self.path))
        elif not isinstance(self.path, str | bytes | os.PathLike):
            raise TypeError(f"a library is a path or bytes, not {type(self.path).__name__}")
        object.__setattr__(self, "deps", tuple(as_list("deps", self.deps)))
        object.__setattr__(self, "flags", tuple(check_flags(self.flags)))
        for dep in self.deps:
            if not isinstance(dep, str | os.PathLike):
                raise TypeError(f"each of deps is a path, not {type(dep).__name__}")
        # The scheme may have been joined to a folder, as the paths in a TOML file are.
        for path in (path for path in listed_paths(self) if "hf:" in path.split("/")):
            raise ValueError(
                f"{path!r} is an address on the hub, and opstage fetches no code; if you trust "
                "the library, download it yourself and give its path"
            )
        if not isinstance(self.cwd, str | os.PathLike | None):
            raise TypeError(f"cwd is the path of a folder, not {type(self.cwd).__name__}")
        if self.flags and not self.sources:
            raise ValueError(
                f"flags are for a source, and {', '.join(self.files) or 'this library'} is built "
                "already; give its source, or drop flags"
            )
        if self.in_place and isinstance(self.path, bytes):
            raise ValueError("in_place=True needs a path, not bytes")
        if self.in_place and self.deps:
            raise ValueError(
                "a library loaded in place has no private dependencies; drop deps=, and link it "
                "with -Wl,-rpath,'$ORIGIN' so that it finds them itself"
            )

    @property
    def files(self) -> list[str]:
        """The paths in `path`."""
        if isinstance(self.path, str | os.PathLike):
            return [os.fsdecode(self.path)]
        return [] if isinstance(self.path, bytes) else [*map(os.fsdecode, self.path)]

    @property
    def sources(self) -> list[str]:
        """The same, if they are to be built."""
        return [*filter(is_source, self.files)]

    def __repr__(self) -> str:
        path = f"<{len(self.path)} bytes>" if isinstance(self.path, bytes) else repr(self.path)
        options = [f"{key}={value!r}" for key, value in vars(self).items() if value]
        return f"Library({', '.join([path, *(o for o in options if not o.startswith('path='))])})"


def listed_paths(library: Library) -> list[str]:
    return [*library.files, *map(os.fsdecode, library.deps)]


def build_flags(library: Library) -> list[str]:
    return [*library.flags, *link_flags(library.deps)]


def link_flags(deps: Sequence[StrPath]) -> list[str]:
    for dep in filterfalse(os.path.isfile, deps):
        raise LoadError(
            f"cannot find the dependency {readable(os.fspath(dep))}; give the path of a .so file, "
            "or link a library that is installed with a flag such as -lz"
        )
    flags = ["-Wl,--no-as-needed"] if deps else []
    for folder, name in (os.path.split(os.path.abspath(dep)) for dep in deps):
        flags += [f"-L{folder}", f"-l:{name}"]
    return flags


def anchored(library: Library) -> Library:
    """The same library, whatever the working directory is later."""
    paths = [*map(os.path.abspath, library.files)]
    return replace(
        library,
        path=paths[0] if len(paths) == 1 else paths or library.path,
        deps=[*map(os.path.abspath, library.deps)],
        cwd=os.path.abspath(library.cwd or ".") if library.flags else None,
    )
