"""Compile an op's source again for a profile's hot call shapes. Blocks, and runs none of it.

A kernel may stand in only for a library of the same code. That is shown by building the source in
the ordinary way too: a library with the fingerprint of such a build was made from this source.
"""

import hashlib
import itertools
import os
import platform
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from opstage import _core
from opstage.errors import LoadError
from opstage.loader.build.builder import compile_folder, find_source, get_include
from opstage.loader.build.compilers import compile_library, join_flags
from opstage.loader.build.diagnostics import show_warnings
from opstage.loader.documents import write_document
from opstage.loader.files import atomically, scratch_folder
from opstage.loader.libraries.bundle import op_notes
from opstage.loader.libraries.elf import Elf
from opstage.loader.libraries.fingerprint import fingerprint
from opstage.loader.libraries.recipe import Library, build_flags
from opstage.loader.static import kernels
from opstage.loader.static.kernel_header import kernel_header
from opstage.loader.static.profile import OpCall, Origin, Profile, Sample, canonical
from opstage.loader.static.variables import check_no_variables
from opstage.text import readable

TOP = 16
"""How many call shapes get kernels, unless the user says."""
_USUAL_FLAGS = ",-O3,-O3 -DNDEBUG,-O3 -march=native,-O0,-DNDEBUG,-march=native,-O1,-Os".split(",")
"""What a library was probably built with, if no -O is given."""
_INHERITED_FLAGS = ("-O3", "-DNDEBUG")
_KERNEL_FLAGS = ("-march=native", "-fno-semantic-interposition")
_CLANG_FLAGS = ("-mllvm", "-inline-threshold=5000", "-Qunused-arguments")
"""Clang's `flatten` inlines one level, which does not carry the constants far enough."""
_STRIPPING = ("-s", "-Wl,-s", "-Wl,--strip-all", "-Wl,-x", "-Wl,--discard-all")
"""They change no code, and would hide the names of static variables."""
_NAME = re.compile(r"\w[\w.+-]*", re.ASCII)


@dataclass(frozen=True)
class Outcome:
    kernels: list[tuple[Sample, Path]]
    warnings: list[str]


@dataclass(frozen=True)
class _Build:
    flags: list[str]
    path: Path
    fingerprint: str
    included: set[str]
    warnings: str


def make_kernels(
    recipe: Library, profile: Profile, output: Path, top: int, allow_statics: bool = False
) -> Outcome:
    """Write kernels for the `top` most frequent call shapes of the ops that a library defines."""
    if not (sources := recipe.sources):
        raise LoadError(
            f"cannot specialize {', '.join(recipe.files) or 'a library given as bytes'}: give its "
            "source, whose name ends in .c, .cpp, .cc, .cxx or .cu"
        )
    if output.exists() and not output.is_dir():
        raise LoadError(f"cannot write kernels in {output}: it is not a directory")
    with scratch_folder() as scratch, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        compiler = _Compiler(recipe, scratch)
        plain = compiler.build([])
        show_warnings(sources[0], plain.warnings)
        hot = _hottest(profile, plain, sources)[:top]
        if not allow_statics:
            check_no_variables(recipe, plain.path)
        warnings, builds, inherited = [], [plain], []
        if library := next((sample.library for sample in hot if sample.library), None):
            builds = compiler.reproduce(library, plain, pool)
            if builds[-1].fingerprint == library.fingerprint:
                inherited = [flag for flag in builds[-1].flags if flag in _INHERITED_FLAGS]
            else:
                warnings.append(_not_its_source(library.name))
        alike = (b for b in builds if ("-DNDEBUG" in b.flags) == ("-DNDEBUG" in inherited))
        libraries = tuple(sorted({build.fingerprint for build in alike}))
        calls = [OpCall(s.domain, s.name, s.inputs, s.attributes) for s in hot]
        made = list(pool.map(lambda call: compiler.kernel(call, libraries, inherited), calls))
        built_from = compiler.provenance([*builds, *made], inherited)
        output.mkdir(parents=True, exist_ok=True)
        paths = [
            _install(output, call, build.path.read_bytes(), libraries, built_from, compiler.recipe)
            for call, build in zip(calls, made, strict=True)
        ]
    return Outcome(list(zip(hot, paths, strict=True)), warnings)


class _Compiler:
    def __init__(self, library: Library, scratch: Path) -> None:
        self._given = library.sources
        self._sources = list(dict.fromkeys(map(find_source, library.sources)))
        flags = join_flags(build_flags(library))
        self._flags = [flag for flag in flags if flag not in _STRIPPING]
        self._cwd = compile_folder(flags, library.cwd)
        self._scratch = scratch
        self._started = time.time_ns()
        self._versions = [
            _output_of(*language.compiler(), "--version").partition("\n")[0]
            for language in dict.fromkeys(language for _, language in self._sources)
        ]
        clang = all("clang" in version for version in self._versions)
        self._kernel_flags = [*_KERNEL_FLAGS, *(_CLANG_FLAGS if clang else ())]
        self.recipe = [
            *(ascii(os.path.realpath(path)) for path, _ in self._sources),
            *map(ascii, flags),
        ]
        """What stays the same when the source is edited."""

    def build(self, flags: list[str], header: str | None = None) -> _Build:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        every = [f"-I{get_include()}", *self._flags, *flags, "-g0"]
        if header:
            (folder / "call.h").write_text(header)
            every.append(f"-include{folder / 'call.h'}")
        path = folder / "library.so"
        included, _, warnings = compile_library(self._sources, every, path, self._cwd)
        included = {file for file in included if not file.startswith(f"{folder}/")}
        code = fingerprint(path.read_bytes(), self._given[0])
        return _Build(flags, path, code, included, warnings)

    def reproduce(self, library: Origin, plain: _Build, pool: Executor) -> list[_Build]:
        """Ordinary builds, of which the last has the library's code if any has."""
        builds = [plain]
        if plain.fingerprint != library.fingerprint:
            for build in pool.map(self.build, self._other_ways(library, plain)):
                builds.append(build)
                if build.fingerprint == library.fingerprint:
                    break  # Dropping the iterator cancels the builds that have not begun.
        return builds

    def _other_ways(self, library: Origin, plain: _Build) -> Iterator[list[str]]:
        """Flags that change a library's bytes, and not what its source computes."""
        given = any(flag.startswith("-O") for flag in self._flags)
        extras: list[list[str]] = [[]]
        folder, code = os.path.join(self._sources[0][0].parent, ""), plain.path.read_bytes()
        if os.fsencode(folder) in code and "=" not in folder:  # It has __FILE__, as assert does.
            names = dict.fromkeys(["", os.path.join(os.path.dirname(self._given[0]), "")])
            extras += ([f"-fmacro-prefix-map={folder}={n}"] for n in names if n != folder)
        soname = [f"-Wl,-soname,{library.soname}"] if _NAME.fullmatch(library.soname) else []
        for level, extra in itertools.product([""] if given else _USUAL_FLAGS, extras):
            if flags := [*level.split(), *extra, *soname]:
                yield flags

    def kernel(self, call: OpCall, libraries: Sequence[str], inherited: list[str]) -> _Build:
        soname = kernels.seal(call, libraries, kernels.cpu_features())
        flags = [*inherited, *self._kernel_flags, f"-Wl,-soname,{soname}"]
        try:
            return self.build(flags, kernel_header(call))
        except LoadError as error:
            raise LoadError(f"no kernel can be made for {call}: {error}") from None

    def provenance(self, builds: Sequence[_Build], inherited: list[str]) -> kernels.BuiltFrom:
        """Also makes sure that all the builds read the same files."""
        files = {}
        sources = {str(path) for path, _ in self._sources}
        folders = [f"{get_include()}/", os.path.join(self._sources[0][0].parent, "")]
        for path in sorted({file for build in builds for file in build.included}):
            folder = next((each for each in folders if path.startswith(each)), "")
            if folder or path in sources or not path.startswith("/usr/"):
                name = readable(path.removeprefix(folder))
                files[name] = hashlib.sha256(Path(path).read_bytes()).hexdigest()
            if self._started < os.stat(path).st_ctime_ns <= time.time_ns():
                raise LoadError(f"{path} changed while kernels were being built; try again")
        language = self._sources[0][1]
        _, own = language.command([*self._flags, *inherited, *self._kernel_flags])
        flags = tuple(map(readable, [*language.flags, *own]))
        return kernels.BuiltFrom(files, "; ".join(self._versions), flags)


def _hottest(profile: Profile, build: _Build, sources: Sequence[str]) -> list[Sample]:
    notes = op_notes(Elf(build.path.read_bytes(), sources[0]))
    defined = {f"{note.domain}::{note.name}" for note in notes}
    if not profile.signatures:
        raise LoadError("the profile has no calls; run the model before saving its profile")
    ranked = sorted(profile.signatures, key=lambda sample: -sample.count)
    hot = {sample.key(): sample for sample in reversed(ranked) if sample.op in defined}
    if not hot:
        recorded = ", ".join(sorted({sample.op for sample in profile.signatures})[:20])
        raise LoadError(
            f"{', '.join(sources)} defines {', '.join(sorted(defined)) or 'no opstage op'}, and "
            f"the profile has only {recorded}; give the source of one of those"
        )
    return [sample for sample in ranked if hot.get(sample.key()) is sample]


def _install(
    output: Path,
    call: OpCall,
    data: bytes,
    libraries: tuple[str, ...],
    built_from: kernels.BuiltFrom,
    recipe: list[str],
) -> Path:
    """Replace the last kernel of this recipe and call shape, by one rename of its manifest."""
    identity = hashlib.sha256(call.key() + canonical(recipe)).hexdigest()[:12]
    stem = re.sub(r"\W", "_", call.name, flags=re.ASCII)[:64] + f"-{identity}"
    digest = hashlib.sha256(data).hexdigest()
    path, index = output / f"{stem}.{digest[:8]}.so", output / f"{stem}{kernels.SUFFIX}"
    manifest = kernels.KernelManifest(
        kernels.FORMAT,
        path.name,
        digest,
        call,
        libraries,
        _core.ABI_VERSION,
        platform.machine(),
        kernels.cpu_features(),
        built_from,
    )
    with atomically(path) as file:
        file.write(data)
    write_document(index, manifest)
    for old in set(output.glob(f"{stem}.????????.so")) - {path}:
        old.unlink(missing_ok=True)
    return path


def _not_its_source(library: str) -> str:
    return (
        f"these kernels will be rejected as stale for {library} as it was profiled, because this "
        "source does not build to the same code. If the source or opstage has changed since, load "
        "a new build of it; otherwise, give the flags, the deps and the $CXX that the library was "
        "built with"
    )


def _output_of(*command: str | Path) -> str:
    return readable(subprocess.run(command, capture_output=True).stdout)
