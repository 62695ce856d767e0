"""Which compiler takes a source, and the command lines that make a library of it."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from opstage.errors import LoadError
from opstage.text import readable


class BuildError(LoadError):
    included: Set[str] = frozenset()
    """The files that were read before the compiler gave up, as far as it said."""
    inputs: Sequence[str] = ()
    """The user's files and folders in which a change may mend the build."""


class Compiled(NamedTuple):
    included: set[str]
    """Every file that the compiler read."""
    embedded: set[str]
    """The archives that the linker read, and the files that `.incbin` brought in."""
    warnings: str


class Language(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    variable: str
    """The environment variable that names its compiler."""
    programs: tuple[str, ...]
    """The compilers to look for otherwise."""
    flags: tuple[str, ...]
    """What it is compiled and linked with, before the user's flags."""
    foreign: str
    """A pattern for the flags that are meant for another language's sources."""

    def compiler(self) -> list[str]:
        chosen = shlex.split(os.environ.get(self.variable, ""))
        for program in chosen[:1] or self.programs:
            if path := shutil.which(program):
                return [os.path.abspath(path), *chosen[1:]]
        raise LoadError(
            f"no {self.name} compiler was found (tried {', '.join(chosen[:1] or self.programs)}); "
            f"install one or set ${self.variable}, or give a library that is already built"
        )

    def command(self, flags: Sequence[str]) -> tuple[list[str], list[str]]:
        """The start of a command line, and those of the user's flags that apply."""
        start = [*self.compiler(), *self.flags]
        if self.name == "CUDA" and not any(map(_ARCHITECTURE.match, [*start, *flags])):
            start.append(_EVERY_GPU)
        return start, [flag for flag in flags if not re.match(self.foreign, flag)]


_COMMON = ("-O2", "-g", "-fPIC", "-Wall")
_LIBM = ("-Wl,--push-state,--as-needed,-lm,--pop-state",)
"""Only if it is used, so that the bytes are those that a plain `cc -shared` gives."""
_ARCHITECTURE = re.compile(r"-(arch|code|gencode)\b|--(gpu-architecture|gpu-code|generate-code)")
_EVERY_GPU = "-arch=all-major"
"""Alone, nvcc builds for one old GPU. Any other must compile that code again as it loads, which a
driver older than the toolkit cannot do. A library may be packed, so this machine's GPU is no guide.
"""
_NVCC_ONLY = (
    r"-(arch|code|gencode|ccbin|rdc|cudart|maxrregcount|Xcompiler|Xptxas)=|-(G|lineinfo)$"
    r"|--?(use_fast_math|expt-|extended-lambda|gpu-|generate-|default-stream)"
)
LANGUAGES = (
    Language("C", (".c",), "CC", ("cc", "gcc", "clang"), _COMMON, rf"-std=\w+\+\+|{_NVCC_ONLY}"),
    Language(
        "C++",
        (".cpp", ".cc", ".cxx", ".c++", ".C"),
        "CXX",
        ("c++", "g++", "clang++"),
        (*_COMMON, "-std=c++17"),
        rf"-std=(c|gnu)\d|{_NVCC_ONLY}",
    ),
    Language(
        "CUDA",
        (".cu",),
        "CUDACXX",
        ("nvcc",),
        ("--forward-unknown-to-host-compiler", *_COMMON, "-std=c++17"),
        r"-std=(c|gnu)\d",
    ),
)
"""The last of these that a library uses links it."""

_JOINTS = dict.fromkeys(("-I", "-L", "-l"), "") | dict.fromkeys(
    ("-arch", "-code", "-gencode", "-ccbin", "-cudart", "-Xcompiler", "-Xptxas"), "="
)
_FOR_LINKER = re.compile(r"-(?!lineinfo$)[lL]|-Wl,|[^-].*\.(a|o|so[.\d]*)$")
_TRACED_ARCHIVE = re.compile(r"^(?:trace: )?(.*\.a)(?:\(.*\))?$", re.M)
"""A line of a linker's `--trace`. Some add the member that they took, and mold adds a prefix."""


def language_of(path: Path) -> Language | None:
    return next((language for language in LANGUAGES if path.suffix in language.suffixes), None)


def join_flags(flags: Sequence[str]) -> list[str]:
    """Spell `-L dir` as `-Ldir`, and so on, so that each flag can be judged alone."""
    words = iter(flags)
    return [word + _JOINTS[word] + next(words, "") if word in _JOINTS else word for word in words]


def paths_in(flags: Sequence[str], cwd: str) -> Iterator[str]:
    """The files and folders that `flags` name, and the archives that their `-l`s may mean."""
    folders = [flag[2:] for flag in flags if flag.startswith("-L")]
    for flag in flags:
        if flag.startswith("-l"):
            names = [flag[3:]] if flag[2:3] == ":" else [f"lib{flag[2:]}.{x}" for x in ("so", "a")]
            paths = [os.path.join(folder, name) for folder in folders for name in names]
        elif flag.startswith(("-D", "-U")):
            continue
        else:
            whole = re.sub(r"^(-[ILB]|-isystem|-iquote|-idirafter|-include|@)", "", flag)
            paths = [*dict.fromkeys([whole, *re.split("[,=]", whole)])]
        yield from (path for path in paths if path and os.path.exists(os.path.join(cwd, path)))


def compile_library(
    sources: Sequence[tuple[Path, Language]], flags: Sequence[str], output: Path, cwd: str
) -> Compiled:
    """Build `output`, with scratch files beside it."""
    objects, said, included, embedded = [], list[str](), set[str](), set[str]()
    try:
        for number, (source, language) in enumerate(sources):
            target, rule = (output.with_name(f"{number}.{suffix}") for suffix in "od")
            start, own = language.command([flag for flag in flags if not _FOR_LINKER.match(flag)])
            rest = ["-MD", "-MT", "x", "-MF", str(rule), "-c", str(source), "-o", str(target)]
            try:
                said += _run(language, [*start, *own, *rest], cwd, f"compile {source}")
            except BuildError:
                included |= _prerequisites(rule, cwd) if rule.exists() else set()
                raise
            included |= (read := _prerequisites(rule, cwd))
            if _may_embed(read):
                text, _ = _run(language, [*start, *own, "-E", str(source)], cwd, f"read {source}")
                embedded |= _embedded_by(text, flags, cwd)
            objects.append(str(target))
        linker = max((language for _, language in sources), key=LANGUAGES.index)
        start, own = linker.command(flags)
        what = f"link {', '.join(str(source) for source, _ in sources)}"
        libm = _LIBM if linker.name == "C" else ()  # A C++ driver adds it, after its own library.
        rest = ["-shared", *objects, *own, *libm, "-Wl,--trace", "-o", str(output)]
        trace, words = _run(linker, [*start, *rest], cwd, what)
        said.append(words)
        embedded |= {os.path.join(cwd, path) for path in _TRACED_ARCHIVE.findall(trace)}
    except BuildError as error:
        error.included = included
        raise
    warnings = readable("\n".join(filter(None, said)))
    return Compiled(included, {*filter(os.path.isfile, embedded)}, warnings)


def _may_embed(files: Set[str]) -> bool:
    for path in files:
        with suppress(OSError):  # The builder finds out that it has gone.
            if b".incbin" in Path(path).read_bytes():
                return True
    return False


def _embedded_by(preprocessed: str, flags: Sequence[str], cwd: str) -> set[str]:
    """Where the assembler may find each file. A compiler leaves these out of its make rule."""
    joined = re.sub(r'(?<!\\)"(?:\s*^# \d.*$)*\s*"', "", preprocessed, flags=re.M)
    names = re.findall(r'\.incbin\s*\\?"(.*?)\\?"', joined)
    folders = ["", *paths_in([flag.replace("-Wa,-I", "-I") for flag in flags], cwd)]
    return {os.path.join(cwd, folder, name) for folder in folders for name in names}


def _prerequisites(file: Path, cwd: str) -> set[str]:
    """The paths in a make rule, as compilers escape them."""
    rule = os.fsdecode(file.read_bytes())
    words = re.findall(r"(?:\\[ #]|\S)+", rule.replace("\\\n", " ").partition("\n")[0])[1:]
    names = {re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in words} - {":"}
    return {os.path.join(cwd, name) for name in names}


def _for_nvcc(word: str) -> str:
    """nvcc gives its steps to a shell: linker flags as they are, the rest in double quotes."""
    if word.startswith("-Wl,"):
        return re.sub(r"[^\w,=./:+-]", r"\\\g<0>", word)
    if re.search("[$`]" if word.startswith("-") else '[$`"]', word):
        raise LoadError(f'nvcc would let a shell expand {word!r}; do without its $, ` and "')
    return word


def _run(language: Language, command: list[str], cwd: str, what: str) -> tuple[str, str]:
    """Its standard output and its standard error."""
    done = subprocess.run(
        [*map(_for_nvcc, command)] if language.name == "CUDA" else command,
        cwd=cwd,
        # Under a preloaded AddressSanitizer, the compiler's own leaks would fail the build.
        env={**os.environ, "ASAN_OPTIONS": "detect_leaks=0"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    output, words = os.fsdecode(done.stdout).strip(), readable(done.stderr).strip()
    if done.returncode:
        words = words or readable(output) or f"{command[0]} ended with status {done.returncode}"
        raise BuildError(f"could not {what}:\n{words}")
    return output, words
