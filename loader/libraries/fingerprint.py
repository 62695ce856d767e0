"""Name a library by its code, whatever path it was built from and whether it was stripped."""

import hashlib
import struct

from opstage.loader.libraries.elf import HEADER, PT_LOAD, Elf

_GNU_BUILD_ID = 3


def fingerprint(data: bytes, name: str) -> str:
    """The SHA-256 of all that the dynamic linker maps, but for what describes the rest of the file.

    That is the ELF header, which locates the sections, and the build ID, which covers them.
    """
    elf, digest = Elf(data, name), hashlib.sha256()
    build_id = next(elf.notes(b"GNU", _GNU_BUILD_ID), b"")
    note = struct.pack("<III", 4, len(build_id), _GNU_BUILD_ID) + b"GNU\0" + build_id
    digest.update(elf.machine.encode())
    for segment in elf.segments:
        if segment.type == PT_LOAD:
            mapped = memoryview(data)[
                max(segment.offset, HEADER.size) : segment.offset + segment.file_size
            ]
            digest.update(mapped if segment.offset else bytes(mapped).replace(note, b"", 1))
    return digest.hexdigest()
