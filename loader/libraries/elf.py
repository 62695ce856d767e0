"""Read a shared library as the dynamic linker will, without running or trusting any of it.

Only the program headers and what they lead to are used: sections may have been stripped.
"""

import platform
import struct
from collections.abc import Iterator
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opstage.errors import LoadError

HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SEGMENT = struct.Struct("<IIQQQQQQ")
ENTRY = struct.Struct("<qQ")
SYMBOL = np.dtype(
    {
        "names": ["name", "info", "other", "section", "value", "size"],
        "formats": ["<u4", "u1", "u1", "<u2", "<u8", "<u8"],
    }
)
PT_LOAD, PT_DYNAMIC, PT_NOTE, PT_PHDR = 1, 2, 4, 6
STB_LOCAL, STB_GLOBAL, STB_WEAK, STB_GNU_UNIQUE = 0, 1, 2, 10
STT_OBJECT = 1

_MACHINES = {3: "x86", 21: "ppc64", 22: "s390x", 40: "arm", 62: "x86_64", 183: "aarch64"}
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the library with `git lfs pull`",
    b"!<arch>": "a static archive; link it with -shared",
    b"MZ": "a Windows library; build it for Linux",
    b"\xcf\xfa\xed\xfe": "a macOS library; build it for Linux",
    b"\xca\xfe\xba\xbe": "a macOS library; build it for Linux",
    b"PK\x03\x04": "a zip archive; give the library inside it",
}
_DF_1_PIE = 0x08000000
# Far above what a linker writes. They bound the work that a damaged file can ask for.
_MAX_ENTRIES = 4096
_MAX_STRING = 1 << 16
_MAX_ADDRESS = 1 << 47


class Tag(IntEnum):
    """The kinds of entry in the dynamic table that matter here."""

    NEEDED = 1
    PLTRELSZ = 2
    HASH = 4
    STRTAB = 5
    SYMTAB = 6
    RELA = 7
    RELASZ = 8
    STRSZ = 10
    SONAME = 14
    RPATH = 15
    JMPREL = 23
    RUNPATH = 29
    GNU_HASH = 0x6FFFFEF5
    VERSYM = 0x6FFFFFF0
    FLAGS_1 = 0x6FFFFFFB
    VERNEED = 0x6FFFFFFE


class Segment(NamedTuple):
    type: int
    flags: int
    offset: int
    address: int
    physical: int
    file_size: int
    memory_size: int
    align: int


class Elf:
    """A checked shared library. Whatever is wrong with it is a `LoadError` that has its name."""

    def __init__(self, data: bytes, name: str) -> None:
        self.data = data
        self.name = name
        self.machine, self.segments = self._read_header()
        self.dynamic_offset, self.dynamic = self._read_dynamic()
        self.tags = dict(self.dynamic)
        if self.tags.get(Tag.FLAGS_1, 0) & _DF_1_PIE:
            raise LoadError(f"library {name} is a program; link it with -shared")
        if not {Tag.STRTAB, Tag.STRSZ, Tag.SYMTAB} <= self.tags.keys():
            raise self.damaged("it has no symbol table")
        self.strings = self._array(self.tags[Tag.STRTAB], "u1", self.tags[Tag.STRSZ])
        self._strings_offset = self.offset(self.tags[Tag.STRTAB], 0)
        if not len(self.strings) or self.strings[-1]:
            raise self.damaged("its string table has no end")
        self.symbols = self._array(self.tags[Tag.SYMTAB], SYMBOL, self._count_symbols())
        if (self.symbols["name"] >= len(self.strings)).any():
            raise self.damaged("a symbol's name lies outside the string table")
        self.needed = self._texts(Tag.NEEDED)
        self.soname = next(iter(self._texts(Tag.SONAME)), None)
        paths = self._texts(Tag.RUNPATH) or self._texts(Tag.RPATH)
        self.search_path = [folder for path in paths for folder in path.split(":") if folder]

    def damaged(self, what: str) -> LoadError:
        return LoadError(f"library {self.name} is damaged: {what}; build or copy it again")

    def check_machine(self) -> None:
        """Refuse a library that this processor cannot run."""
        if self.machine != platform.machine():
            raise LoadError(
                f"library {self.name} was built for the {self.machine} architecture, and this "
                f"machine is {platform.machine()}; build it for this machine"
            )

    def offset(self, address: int, size: int) -> int:
        """Where in the file the `size` bytes at `address` are."""
        for s in self.segments:
            if s.type == PT_LOAD and 0 <= address - s.address <= s.file_size - max(size, 1):
                return s.offset + address - s.address
        raise self.damaged("one of its tables lies outside its segments")

    def string(self, index: int) -> bytes:
        start = self._strings_offset + index
        end = self._strings_offset + min(len(self.strings), index + _MAX_STRING)
        if index >= len(self.strings) or (end := self.data.find(0, start, end)) < 0:
            raise self.damaged("a name lies outside the string table")
        return self.data[start:end]

    def text(self, index: int) -> str:
        return link_name(self.string(index))

    @cached_property
    def exported(self) -> NDArray[np.bool_]:
        """Which symbols this library defines for others."""
        defined: NDArray[np.bool_] = self.symbols["section"] != 0
        defined &= self.symbols["info"] >> 4 != STB_LOCAL
        return defined

    @cached_property
    def versions(self) -> NDArray[np.uint16] | None:
        """Each symbol's version number, if the library has versions."""
        if Tag.VERSYM not in self.tags:
            return None
        return self._array(self.tags[Tag.VERSYM], "<u2", len(self.symbols))

    def names(self, which: NDArray[Any]) -> list[bytes]:
        """The names of the symbols that a mask or an array of indices selects."""
        return [self.string(index) for index in self.symbols["name"][which].tolist()]

    def starting(self, prefix: bytes, among: NDArray[np.bool_]) -> NDArray[np.intp]:
        """The symbols whose names start so. End `prefix` with a NUL to match a whole name."""
        found = np.flatnonzero(among)
        starts = self.symbols["name"][found].astype(np.intp)
        for position, byte in enumerate(prefix):
            if not len(found):
                break
            same = self.strings.take(starts + position, mode="clip") == byte
            found, starts = found[same], starts[same]
        return found

    def exports(self, symbol: str) -> bool:
        return len(self.starting(symbol.encode() + b"\0", self.exported)) > 0

    def version_needs(self) -> Iterator[tuple[int, int]]:
        """For each library whose versions this one needs: where its name is given, and the name."""
        address = self.tags.get(Tag.VERNEED)
        if address is None:
            return
        for _ in range(_MAX_ENTRIES):
            offset = self.offset(address, 16)
            name, _, step = struct.unpack_from("<III", self.data, offset + 4)
            yield offset + 4, name
            if not step:
                return
            address += step
        raise self.damaged("its list of versions has no end")

    def version_numbers(self, offset: int) -> list[int]:
        """What `versions` calls those of one library, given its offset from `version_needs`."""
        count, _, step = struct.unpack_from("<HII", self.data, offset - 2)
        at, numbers = offset - 4, []
        for _ in range(min(count, _MAX_ENTRIES)):
            if (at := at + step) + 16 > len(self.data):
                raise self.damaged("its list of versions has no end")
            number, step = struct.unpack_from("<6xH4xI", self.data, at)
            numbers.append(number)
        return numbers

    def notes(self, owner: bytes, kind: int) -> Iterator[bytes]:
        """The contents of each note of this owner and type."""
        budget = 16 * _MAX_ENTRIES
        for segment in self.segments:
            if segment.type != PT_NOTE:
                continue
            at, end = segment.offset, segment.offset + segment.file_size
            while at + 12 <= end:
                name_size, size, found = struct.unpack_from("<III", self.data, at)
                if (budget := budget - 1) < 0:
                    raise self.damaged("its notes have no end")
                if not name_size:  # Padding: a compiler may align one note more than the rest.
                    at += 4
                    continue
                # Notes are packed to four bytes, but for GNU's properties, whose sizes suit both.
                body = at + 12 + round_up(name_size, 4)
                if body + size > end:
                    raise self.damaged("a note runs past its segment")
                if found == kind and self.data[at + 12 : at + 12 + name_size] == owner + b"\0":
                    yield self.data[body : body + size]
                at = body + round_up(size, 4)

    def _read_header(self) -> tuple[str, list[Segment]]:
        data, name = self.data, self.name
        if not data:
            raise LoadError(f"library {name} is empty; build or copy it again")
        if not b"\x7fELF".startswith(data[:4]):
            other = "not an ELF shared library; give a .so file, or a C or C++ source"
            what = next((v for k, v in _IMPOSTORS.items() if data.startswith(k)), other)
            raise LoadError(f"library {name} is {what}")
        self._check_length(HEADER.size)
        ident, kind, machine, _, _, table, _, _, _, size, count, *_ = HEADER.unpack_from(data)
        if ident[4:6] != b"\x02\x01":
            raise LoadError(
                f"library {name} was built for a 32-bit or big-endian architecture, and this "
                f"machine is {platform.machine()}; build it for this machine"
            )
        if kind != 3:
            what = {1: "an object file", 2: "a program"}.get(kind, "not a shared library")
            raise LoadError(f"library {name} is {what}; link it with -shared")
        if size != SEGMENT.size or count > _MAX_ENTRIES // 16:
            raise self.damaged("its program headers are malformed")
        self._check_length(table + size * count)
        segments = [Segment(*s) for s in SEGMENT.iter_unpack(data[table : table + size * count])]
        end = 0
        for segment in segments:
            if segment.file_size:
                self._check_length(segment.offset + segment.file_size)
            if segment.type == PT_LOAD:
                start, end, previous = segment.address, segment.address + segment.memory_size, end
                if start < previous or end > _MAX_ADDRESS or segment.file_size > end - start:
                    raise self.damaged("its segments overlap or are out of range")
        # Nothing reads the section table, but it comes last: without it, a copy was cut short.
        sections, size, count = struct.unpack_from("<Q10xHH", data, 40)
        self._check_length(sections + size * count)
        return _MACHINES.get(machine, f"number {machine}"), segments

    def _check_length(self, length: int) -> None:
        if length > len(self.data):
            raise LoadError(
                f"library {self.name} is truncated: it has {len(self.data)} bytes and needs at "
                f"least {length}; build or copy it again"
            )

    def _read_dynamic(self) -> tuple[int, list[tuple[int, int]]]:
        tables = [s for s in self.segments if s.type == PT_DYNAMIC and s.file_size]
        if len(tables) != 1:
            raise self.damaged("it must have one dynamic table")
        size = min(tables[0].file_size // ENTRY.size, _MAX_ENTRIES) * ENTRY.size
        offset = self.offset(tables[0].address, size)
        entries: list[tuple[int, int]] = []
        for tag, value in ENTRY.iter_unpack(self.data[offset : offset + size]):
            if not tag:
                return offset, entries
            entries.append((tag, value))
        raise self.damaged("its dynamic table has no end")

    def _array(self, address: int, dtype: str | np.dtype[Any], count: int) -> NDArray[Any]:
        if not count:
            return np.empty(0, dtype)
        offset = self.offset(address, np.dtype(dtype).itemsize * count)
        return np.frombuffer(self.data, dtype, count, offset)

    def _texts(self, wanted: Tag) -> list[str]:
        return [self.text(value) for tag, value in self.dynamic if tag == wanted]

    def _count_symbols(self) -> int:
        # No entry gives the symbol table's length; the hash table implies it.
        if Tag.GNU_HASH not in self.tags:
            if Tag.HASH not in self.tags:
                raise self.damaged("it has no symbol hash table")
            return int(self._array(self.tags[Tag.HASH], "<u4", 2)[1])
        address = self.tags[Tag.GNU_HASH]
        buckets, first, filters, _ = self._array(address, "<u4", 4).tolist()
        address += 16 + 8 * filters
        last = int(self._array(address, "<u4", buckets).max(initial=0))
        if last < max(first, 1):  # Nothing is exported, so only relocations refer to symbols.
            for table, size in ((Tag.RELA, Tag.RELASZ), (Tag.JMPREL, Tag.PLTRELSZ)):
                count = self.tags.get(size, 0) // 24
                words = self._array(self.tags.get(table, 0), "<u4", 6 * count)
                last = max(last, int(words[3::6].max(initial=0)))
            return last + 1
        for index in range(last, last + _MAX_ENTRIES):
            if self.data[self.offset(address + 4 * (buckets + index - first), 4)] & 1:
                return index + 1
        raise self.damaged("its symbol hash table has no end")


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def link_name(name: bytes) -> str:
    """A library's name as packages store it, and as their digests cover it."""
    return name.decode(errors="replace")
