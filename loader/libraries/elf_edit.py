"""The edits that make a copy of a library private, as patches to write over its bytes."""

import mmap
import struct
from collections.abc import Mapping, Set

import numpy as np
from numpy.typing import NDArray

from opstage.loader.libraries.elf import (
    ENTRY,
    PT_LOAD,
    PT_PHDR,
    SEGMENT,
    STB_GLOBAL,
    STB_GNU_UNIQUE,
    STB_WEAK,
    STT_OBJECT,
    Elf,
    Segment,
    Tag,
    round_up,
)

Patch = tuple[int, bytes | memoryview]
"""An offset in the file, which may be past its end, and the bytes to write there."""

_STV_PROTECTED = 3
_UNVERSIONED = 1
# Memory crosses between libraries, so all must go on using the process's allocator. The first
# four are the starts of every `operator new` and `operator delete`.
_ALLOCATORS = [b"_Znw", b"_Zna", b"_Zdl", b"_Zda"] + [
    name + b"\0"
    for name in b"malloc calloc realloc reallocarray free aligned_alloc posix_memalign memalign "
    b"valloc pvalloc malloc_usable_size".split()
]


def allocators(elf: Elf) -> NDArray[np.bool_]:
    """Which of its exports are the process's to provide."""
    found = np.zeros(len(elf.symbols), bool)
    for prefix in _ALLOCATORS:
        found[elf.starting(prefix, elf.exported)] = True
    return found


def edit_symbols(
    elf: Elf, imported: Set[bytes], shared: Set[bytes], renamed: Mapping[int, bytes]
) -> list[Patch]:
    """Bind the library's references to its own definitions, whatever else the process has loaded.

    Its copies of the variables in `imported` give way to the shared library's. Symbols in
    `shared` are left to the usual lookup, so that the parts of one bundle agree on them. The
    names in `renamed` are to follow the string table, where `edit_names` puts them.
    """
    symbols = elf.symbols.copy()
    binding, kind = symbols["info"] >> 4, symbols["info"] & 15

    # glibc keeps one definition of a unique symbol for the process, and never unloads its library.
    unique = binding == STB_GNU_UNIQUE
    symbols["info"][unique] = STB_WEAK << 4 | kind[unique]

    own = elf.exported & (symbols["other"] & 3 == 0) & ~allocators(elf)
    if shared:
        own[own] = [name not in shared for name in elf.names(own)]

    patches: list[Patch] = []
    if imported:
        inline = np.flatnonzero(elf.exported & (kind == STT_OBJECT) & (binding != STB_GLOBAL))
        for index, name in zip(inline.tolist(), elf.names(inline), strict=True):
            if name in imported:
                own[index] = False
                symbols[index] = (symbols["name"][index], STB_GLOBAL << 4 | STT_OBJECT, 0, 0, 0, 0)
                if Tag.VERSYM in elf.tags:
                    at = elf.offset(elf.tags[Tag.VERSYM] + 2 * index, 2)
                    patches.append((at, struct.pack("<H", _UNVERSIONED)))

    end = len(elf.strings)
    for index, name in renamed.items():
        symbols["name"][index], end = end, end + len(name) + 1
    if renamed and Tag.GNU_HASH not in elf.tags:
        # The new names keep only their GNU hashes. So the older table becomes one chain.
        table = np.array([1, len(symbols), len(symbols) - 1, 0, *range(len(symbols) - 1)], "<u4")
        patches.append((elf.offset(elf.tags[Tag.HASH], table.nbytes), table.tobytes()))

    symbols["other"][own] |= _STV_PROTECTED
    return [*patches, (elf.offset(elf.tags[Tag.SYMTAB], 0), symbols.view(np.uint8).data)]


def edit_names(elf: Elf, paths: Mapping[str, bytes], renamed: Mapping[int, bytes]) -> list[Patch]:
    """Point each needed name in `paths` at its path, and drop the library's own name.

    glibc would hand this copy to any other library that asked for that name.
    """
    entries = [entry for entry in elf.dynamic if entry[0] != Tag.SONAME]
    patches: list[Patch] = []
    if paths or renamed:
        # Names cannot change in place, since the linker lets one be the tail of another.
        added, index = b"".join(name + b"\0" for name in renamed.values()), {}
        for name, path in paths.items():
            index[name] = len(elf.strings) + len(added)
            added += path + b"\0"
        address, patches = _append(elf, [elf.strings.data, added])
        moved: dict[int, int] = {Tag.STRTAB: address, Tag.STRSZ: len(elf.strings) + len(added)}
        entries = [
            (tag, index.get(elf.text(value), value) if tag == Tag.NEEDED else moved.get(tag, value))
            for tag, value in entries
        ]
        # glibc aborts if a version requirement names a library that is not among the needed.
        for offset, old in elf.version_needs():
            patches.append((offset, struct.pack("<I", index.get(elf.text(old), old))))
    table = b"".join(ENTRY.pack(*entry) for entry in entries)
    return [*patches, (elf.dynamic_offset, table.ljust(ENTRY.size * len(elf.dynamic), b"\0"))]


def _append(elf: Elf, pieces: list[bytes | memoryview]) -> tuple[int, list[Patch]]:
    """Add a read-only segment with a longer program header table, then `pieces`: their address."""
    end = max(s.address + s.memory_size for s in elf.segments if s.type == PT_LOAD)
    offset, address = round_up(len(elf.data), mmap.PAGESIZE), round_up(end, mmap.PAGESIZE)
    table_size = SEGMENT.size * (len(elf.segments) + 1)
    size = table_size + sum(map(len, pieces))
    segments = [
        Segment(PT_PHDR, 4, offset, address, address, table_size, table_size, 8)
        if segment.type == PT_PHDR
        else segment
        for segment in elf.segments
    ]
    segments.append(Segment(PT_LOAD, 4, offset, address, address, size, size, mmap.PAGESIZE))
    patches: list[Patch] = [
        (32, struct.pack("<Q", offset)),  # e_phoff
        (56, struct.pack("<H", len(segments))),  # e_phnum
    ]
    for piece in (b"".join(SEGMENT.pack(*segment) for segment in segments), *pieces):
        patches.append((offset, piece))
        offset += len(piece)
    return address + table_size, patches
