"""Read a package's zip, believing nothing in it until it has been checked."""

import hashlib
import io
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from opstage.errors import LoadError
from opstage.loader.documents import check_limit
from opstage.loader.files import Reader
from opstage.loader.packages.manifest import (
    MANIFEST_NAME,
    MAX_ENTRIES,
    MAX_INDEX_BYTES,
    Entry,
    check_path,
    decode_manifest,
)

MAX_EXPANSION = 100
"""How many times its own size a package may unpack to, beyond `_FREE_BYTES`."""
_FREE_BYTES = 64 << 20
_BLOCK = 1 << 20
_HEADER_BYTES = 30


class Archive:
    """A zip whose directory and manifest agree and are within the limits."""

    def __init__(self, reader: Reader) -> None:
        self.label = label = reader.name
        if not reader.head().startswith(b"PK"):
            if starts_with_manifest(reader.head()):
                raise self.altered("its first bytes are not a zip's")
            what = reader.other_format() or ("not a zip archive" if reader.size else "empty")
            raise LoadError(f"{label} is {what}")
        self._reader = reader
        self._zip = open_zip(reader)
        check_limit(label, "entries", len(self._zip.infolist()), MAX_ENTRIES)
        sizes: dict[str, int] = {}
        for info in self._zip.infolist():
            self._check_entry(info)
            if info.filename in sizes:
                raise self.altered(f"it has two entries named {info.filename!r}")
            if not info.is_dir():
                sizes[info.filename] = info.file_size
        if MANIFEST_NAME not in sizes:
            raise LoadError(f"{label} is a zip without a {MANIFEST_NAME}; use `opstage pack`")
        check_limit(label, "bytes of manifest", sizes.pop(MANIFEST_NAME), MAX_INDEX_BYTES)
        self.manifest = decode_manifest(b"".join(self._blocks(MANIFEST_NAME)), label)

        listed = self.manifest.entries()
        for entry in listed:
            if sizes.get(entry.path) != entry.size:
                raise self.altered(f"{entry.path!r} is missing, or not of the listed size")
        if extra := sizes.keys() - {entry.path for entry in listed}:
            raise self.altered(f"its manifest does not list {min(extra)!r}")
        room = _FREE_BYTES + MAX_EXPANSION * reader.size
        check_limit(label, "bytes when unpacked", sum(entry.size for entry in listed), room)

    def blocks(self, entry: Entry) -> Iterator[bytes]:
        """An entry's bytes. They are verified only once the last has been taken."""
        digest, size = hashlib.sha256(), 0
        for block in self._blocks(entry.path):
            digest.update(block)
            size += len(block)
            yield block
        if (digest.hexdigest(), size) != (entry.sha256, entry.size):
            raise self.altered(f"{entry.path!r} does not have the listed SHA-256")

    def read(self, entry: Entry) -> bytes:
        return b"".join(self.blocks(entry))

    def start_of(self, entry: Entry) -> int | None:
        """Where the verified bytes of an entry lie in the zip. None if they are compressed."""
        info = self._zip.getinfo(entry.path)
        if info.compress_type != zipfile.ZIP_STORED:
            return None
        for _ in self.blocks(entry):
            pass
        end = info.header_offset + _HEADER_BYTES  # It ends with the lengths of what follows it.
        return end + int(sum(struct.unpack("<HH", self._reader.read(end - 4, end))))

    def altered(self, fault: str) -> LoadError:
        return LoadError(f"{self.label} was altered or damaged: {fault}; get a fresh copy")

    def _blocks(self, path: str) -> Iterator[bytes]:
        with _zip_errors(self.label, "was altered or damaged"), self._zip.open(path) as file:
            while block := file.read(_BLOCK):
                yield block

    def _check_entry(self, info: zipfile.ZipInfo) -> None:
        name = info.orig_filename
        check_path(self.label, name)
        if stat.S_ISLNK(info.external_attr >> 16):
            raise LoadError(f"{self.label} has a link, which may point outside it: {name!r}")
        if info.flag_bits & 1 or info.compress_type not in (
            zipfile.ZIP_STORED,
            zipfile.ZIP_DEFLATED,
        ):
            raise self.altered(f"{name!r} is encrypted, or compressed other than by deflate")


def starts_with_manifest(head: bytes) -> bool:
    """Whether the manifest is named where a zip names its first entry, whatever is damaged."""
    return head[26:28] == len(MANIFEST_NAME).to_bytes(2, "little") and head[30:].startswith(
        MANIFEST_NAME.encode()
    )


def open_zip(reader: Reader) -> zipfile.ZipFile:
    with _zip_errors(reader.name, "is truncated or damaged"):
        return zipfile.ZipFile(_File(reader))


@contextmanager
def _zip_errors(label: str, fault: str) -> Iterator[None]:
    try:
        yield
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        NotImplementedError,
        OSError,
        ValueError,
    ) as error:
        raise LoadError(f"{label} {fault} ({error}); get a fresh copy") from error


class _File(io.RawIOBase):
    """A reader as a file. `zipfile` takes its directory in one read, so that is limited here."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._at = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        target = offset + (0, self._at, self._reader.size)[whence]
        if not 0 <= target <= self._reader.size:
            raise OSError("an offset lies outside the file")
        self._at = target
        return target

    def read(self, size: int = -1) -> bytes:
        start = self._at
        self._at = self._reader.size if size < 0 else min(start + size, self._reader.size)
        check_limit(self._reader.name, "bytes of zip directory", self._at - start, MAX_INDEX_BYTES)
        return self._reader.read(start, self._at)
