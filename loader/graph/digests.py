"""Know a model that has been read before, without parsing it or working out its digest again.

Its files are always read. One passes for the same only if it is the same inode, with the same times
and the same checksum. A checksum alone could be forged, and times alone can miss a change.
"""

from contextlib import suppress

import msgspec
from xxhash import xxh3_128

from opstage.errors import LoadError
from opstage.loader.files import Reader
from opstage.loader.graph.copy import ModelSource, open_data, open_model
from opstage.loader.store.cache import Cache
from opstage.loader.store.keys import key_of

_BLOCK = 256 << 10
"""It stays in the CPU's cache from the read to the checksum."""


class _Seen(msgspec.Struct, frozen=True):
    digest: str
    marks: dict[str, tuple[str, str]]
    """The version and checksum of each external-data location, and under "" of the model."""


class Sighting:
    """A model's files, as they are now. Blocks."""

    def __init__(self, source: ModelSource, cache: Cache) -> None:
        self.digest: str | None = None
        """What `Graph.digest` gave for them, if they are known."""
        self._cache = cache
        self._wanted = cache.root is not None and not isinstance(source.graph, bytes)
        self._checksums: dict[str, str] = {}
        self._marks: dict[str, tuple[str, str]] = {}
        if not self._wanted:
            return
        with open_model(source) as reader:
            seen = cache.read(key_of("digest", reader.version()), _Seen)
            if not seen or self._mark(reader) != seen.marks[""]:
                return
        with suppress(LoadError):  # A load that needs the file reports it.
            for location in filter(None, seen.marks):
                with open_data(source, location) as reader:
                    if self._mark(reader) != seen.marks[location]:
                        return
            self.digest = seen.digest

    def before_reading(self, location: str, reader: Reader) -> None:
        """For `open_graph`. A file that changes after this will not pass for what was read."""
        if self._wanted:
            self._marks[location] = self._mark(reader)

    def remember(self, digest: str) -> None:
        if self._marks:
            self._cache.write(key_of("digest", self._marks[""][0]), _Seen(digest, self._marks))

    def _mark(self, reader: Reader) -> tuple[str, str]:
        if (version := reader.version()) not in self._checksums:
            checksum = xxh3_128()
            for start in range(0, reader.size, _BLOCK):
                checksum.update(reader.read(start, min(start + _BLOCK, reader.size)))
            self._checksums[version] = checksum.hexdigest()
        return version, self._checksums[version]
