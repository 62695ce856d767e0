"""One runtime's weights, each kept once however many models lease it. Everything here blocks.

A lease holds a blob in either of two ways, or in both:

- *Mapped*, in memory, for sessions to borrow. The process has one mapping of each.
- *Kept*, as a file in the store's own folder. That is a hard link to the cache's file where it can
  be, so it takes no room, and yet outlives the cache. It takes no mapping and no descriptor.
"""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from opstage import _core
from opstage.errors import ClosedError
from opstage.loader.store.blobs import name_of, open_checked
from opstage.loader.store.cache import Cache, link_or_copy, write_new
from opstage.loader.store.families import Families, Family
from opstage.loader.store.folder import PrivateFolder


class MissingBlobError(OSError):
    """No sound copy of it is left."""


@dataclass(eq=False)
class _Entry:
    """It lives for as long as a lease refers to it."""

    name: str
    lock: threading.Lock = field(default_factory=threading.Lock)
    keepers: int = 0
    mappers: int = 0
    blob: _core.Blob | None = None


class Store:
    def __init__(self, cache: Cache, scratch: str | None = None, host: str | None = None) -> None:
        """A worker has its folder made in `scratch`, and links to the files in its `host`'s."""
        self.cache = cache
        self.families = Families()
        self.folder = PrivateFolder(scratch)
        self._host = host
        self._lock = threading.Lock()
        self._entries: WeakValueDictionary[str, _Entry] = WeakValueDictionary()

    def entry(self, name: str) -> _Entry:
        with self._lock:
            return self._entries.setdefault(name, _Entry(name))

    def others(self, name: str) -> Iterator[Path]:
        """Where other processes would have it, and so share its pages."""
        with suppress(OSError):
            yield self.cache.part("blobs") / name
        if self._host:
            yield Path(self._host, name)


class WeightLease:
    """One model's hold on the store, empty at first. Any thread may use it."""

    def __init__(self, store: Store) -> None:
        self.cache = store.cache
        self.plain_sizes: Mapping[str, int] = {}
        self.packed_sizes: Mapping[str, int] = {}
        self.own_size = 0
        """What the model has in memory when it is awake. Its load fills in all three."""
        self.family: Family | None = None
        self._store = store
        self._lock = threading.RLock()
        self._kept: dict[str, _Entry] = {}
        self._mapped: dict[str, _Entry] = {}
        self._used = self._released = False

    @property
    def kept(self) -> Collection[str]:
        return set(self._kept)

    @property
    def folder(self) -> Path:
        """Where each blob that is kept has a file of its name."""
        return self._store.folder.path

    def add(self, blocks: Callable[[], Iterable[bytes]]) -> str:
        """Keep these bytes, and give their name. They are read again only if they are new."""
        self._keep(name := name_of(blocks()), blocks)
        return name

    def keep(self, name: str, *, check: bool = True) -> Path:
        """Keep a blob that has a file already. Without `check`, a kept file is taken as sound."""
        return self._keep(name, None, check)

    def map(self, name: str, *, check: bool = True) -> _core.Blob:
        """Without `check`, a kept file is taken as sound."""
        with self._using(name) as entry:
            entry.blob = entry.blob or self._open(entry, check)
            if name not in self._mapped:
                self._mapped[name] = entry
                entry.mappers += 1
            return entry.blob

    def read(self, name: str) -> NDArray[np.uint8]:
        """A copy of a blob's bytes."""
        with self._using(name) as entry:
            blob = entry.blob or self._open(entry)
            return np.frombuffer(blob.view(), np.uint8).copy()

    def join(self, environment: _core.Environment) -> Family:
        """Join the family that has most of its packed matrices, or found one."""
        with self._lock:
            self._check()
            self.family = self.family or self._store.families.join(environment, self.packed_sizes)
            return self.family

    def keep_only(self, names: Collection[str]) -> None:
        with self._lock:
            for name in self._kept.keys() - set(names):
                entry = self._kept.pop(name)
                with entry.lock:
                    entry.keepers -= 1
                    if not entry.keepers:
                        self._remove_file(name)

    def unmap(self) -> None:
        """Give up all that is in memory, once the sessions have closed. What is kept stays."""
        with self._lock:
            if self.family:
                self._store.families.leave(self.family)
                self.family = None
            while self._mapped:
                _, entry = self._mapped.popitem()
                with entry.lock:
                    entry.mappers -= 1
                    if entry.blob and not entry.mappers:
                        entry.blob.close()
                        entry.blob = None

    def revoke(self) -> bool:
        """Have a load that still runs fail at its next step. Returns whether to call `release`."""
        self._released = True
        return self._used

    def release(self) -> None:
        """Give up everything, for good."""
        self.revoke()
        self.unmap()
        self.keep_only(())

    @contextmanager
    def _using(self, name: str) -> Iterator[_Entry]:
        entry = self._store.entry(name)
        with self._lock, entry.lock:
            self._check()
            yield entry

    def _check(self) -> None:
        self._used = True
        if self._released:
            raise ClosedError("the model's weights have been released")

    def _open(self, entry: _Entry, check: bool = True) -> _core.Blob:
        for path in self._store.others(entry.name):
            with suppress(OSError):
                if blob := open_checked(path):
                    return blob
        if entry.keepers and not check:
            return _core.Blob(str(self.folder / entry.name))
        if entry.keepers and (blob := open_checked(self.folder / entry.name)):
            return blob
        raise MissingBlobError(f"the stored weights {entry.name[:12]} are missing or damaged")

    def _keep(
        self, name: str, blocks: Callable[[], Iterable[bytes]] | None, check: bool = True
    ) -> Path:
        with self._using(name) as entry:
            if first := not entry.keepers:
                self._store.folder.enter()
            try:
                if first or (check and not open_checked(self.folder / name)):
                    self._make_file(name, blocks)
            except BaseException:
                if first:
                    self._remove_file(name)
                raise
            if name not in self._kept:
                self._kept[name] = entry
                entry.keepers += 1
            return self.folder / name

    def _make_file(self, name: str, blocks: Callable[[], Iterable[bytes]] | None) -> None:
        path = self.folder / name
        for other in self._store.others(name):
            with suppress(OSError):
                if open_checked(other):
                    link_or_copy(other, path)
                    # A copy may have been cut short, by a change to the original.
                    if path.stat().st_nlink > 1 or open_checked(path):
                        return
            path.unlink(missing_ok=True)
        if blocks:
            write_new(path, blocks())
            if open_checked(path):
                return
            raise MissingBlobError("it changed while it was being read")
        raise MissingBlobError(f"the stored weights {name[:12]} are missing or damaged")

    def _remove_file(self, name: str) -> None:
        with suppress(OSError):
            (self.folder / name).unlink()
        self._store.folder.leave()


def weigh(leases: Collection[WeightLease]) -> int:
    """The bytes of weights that these models have in memory together, with shared bytes once.

    One that is asleep counts as if it had woken, and shared all that it could with the others.
    """
    families = {lease.family for lease in leases if lease.family}
    total = sum(sum(family.sizes.values()) for family in families)
    packed = {name for family in families for name in family.sizes}
    shared: dict[str, int] = {}
    for lease in leases:
        total += lease.own_size
        shared.update(lease.plain_sizes)
        if family := lease.family:
            total += sum(size for n, size in lease.packed_sizes.items() if n not in family.sizes)
        else:
            shared.update((n, size) for n, size in lease.packed_sizes.items() if n not in packed)
    return total + sum(shared.values())
