"""Know a model that has been read before, without parsing it or working out its digest again.

Its files are always read. One passes for the same only if it is the same inode, with the same times
and the same checksum. A checksum alone could be forged, and times alone can miss a change.
"""

import msgspec
from xxhash import xxh3_128

from opstage.errors import LoadError
from opstage.loader.files import Reader
from opstage.loader.graph.copy import Graph, ModelSource, open_data, open_model
from opstage.loader.store.cache import Cache
from opstage.loader.store.keys import key_of


class _Seen(msgspec.Struct, frozen=True):
    digest: str
    data: dict[str, str]
    """The mark of each external-data location."""


class Sighting:
    """A model's files, as they are now. Blocks."""

    def __init__(self, source: ModelSource, cache: Cache) -> None:
        self.digest: str | None = None
        """What `Graph.digest` gave for them, if they are known."""
        self._source, self._cache, self._key = source, cache, ""
        if cache.root is None or isinstance(source.graph, bytes):
            return
        with open_model(source) as reader:
            self._mark = _mark(reader)
        self._key = key_of("digest", self._mark)
        if (seen := cache.read(self._key, _Seen)) and seen.data == self._data(list(seen.data)):
            self.digest = seen.digest

    def remember(self, graph: Graph, digest: str) -> None:
        """Note the digest of the graph that has just been read from them."""
        if not self._key:
            return
        marks = self._data(graph.locations) or {}
        if graph.versions == [mark.partition(" ")[0] for mark in (self._mark, *marks.values())]:
            self._cache.write(self._key, _Seen(digest, marks))

    def _data(self, locations: list[str]) -> dict[str, str] | None:
        marks = {}
        try:
            for location in locations:
                with open_data(self._source, location) as reader:
                    marks[location] = _mark(reader)
        except LoadError:  # A load that needs the file reports it.
            return None
        return marks


def _mark(reader: Reader) -> str:
    version, checksum = reader.version(), xxh3_128()
    for block in reader.blocks(0, reader.size):
        checksum.update(block)
    return f"{version} {checksum.hexdigest()}"
